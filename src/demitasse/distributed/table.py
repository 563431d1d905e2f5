"""`ShardedTable`."""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import MappingProxyType
from typing import Any, NoReturn

from mpi4py import MPI
from numpy.typing import DTypeLike

from demitasse.distributed import loading, saving, shards, updates
from demitasse.distributed.collective import Collective, collective
from demitasse.distributed.lookups import ShardedLookup
from demitasse.distributed.shards import Shard
from demitasse.errors import BadType
from demitasse.ir.containers import SortedSegments
from demitasse.ir.dtypes import DType, NumPyArray
from demitasse.ir.primitive import ArrayLike
from demitasse.ops.sparse_rows import SparseRows

_numbers = itertools.count(1)


class ShardedTable:
    """An embedding table whose rows are spread over the ranks of a communicator.

    Rank `r` of `n` holds the rows `r`, `r + n`, `r + 2n` and so on, with their optimizer state.
    Every method is collective. Bad input on one rank raises the same error on all, and changes
    nothing. The properties need no other rank.
    """

    __module__ = "demitasse.distributed"
    _comm: MPI.Intracomm
    _shard: Shard
    _rows: range
    #: The same on every rank, so that a call on different tables is noticed.
    _name: str
    _lookups: int

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise BadType("ShardedTable: use from_array, from_seed or load")

    @classmethod
    def from_array(cls, table: ArrayLike, comm: MPI.Intracomm | None = None) -> ShardedTable:
        """Each rank copies its own rows of a floating-point matrix, which may be memory-mapped.

        `comm` is by default `MPI.COMM_WORLD`.
        """
        with collective(comm, "ShardedTable.from_array") as call:
            return cls._of(call, shards.cut_from(call, table))

    @classmethod
    def from_seed(
        cls,
        shape: Sequence[int],
        seed: int,
        *,
        distribution: str = "normal",
        scale: float = 1.0,
        dtype: DTypeLike = "float32",
        comm: MPI.Intracomm | None = None,
    ) -> ShardedTable:
        """A random table, which is the same on any number of ranks. Each draws only its own rows.

        It is `normal` with the standard deviation `scale`, or `uniform` from `-scale` to `scale`.
        """
        with collective(comm, "ShardedTable.from_seed") as call:
            return cls._of(call, shards.drawn(call, shape, seed, distribution, scale, dtype))

    @classmethod
    def load(cls, path: str | os.PathLike[str], comm: MPI.Intracomm | None = None) -> ShardedTable:
        """From the folder that `save` wrote, on any number of ranks."""
        with collective(comm, "ShardedTable.load") as call:
            return cls._of(call, loading.load(call, path))

    @classmethod
    def _of(cls, call: Collective, shard: Shard) -> ShardedTable:
        self = object.__new__(cls)
        self._comm, self._shard, self._lookups = call.comm, shard, 0
        self._rows = shards.owned(shard.shape[0], call.rank, call.size)
        self._name = f"number {call.gather(next(_numbers))[0]} of shape {shard.shape}"
        return self

    @contextmanager
    def _calling(self, method: str) -> Iterator[Collective]:
        with collective(self._comm, f"ShardedTable.{method}") as call:
            call.agree(**{"the table": self._name})
            yield call

    @property
    def shape(self) -> tuple[int, int]:
        """That of the whole table."""
        return self._shard.shape

    @property
    def dtype(self) -> DType:
        return self._shard.table.dtype

    @property
    def comm(self) -> MPI.Intracomm:
        return self._comm

    @property
    def rows(self) -> range:
        """The rows that this rank holds."""
        return self._rows

    @property
    def shard(self) -> NumPyArray:
        """Their values. This is the table's own memory, and may be written to."""
        return self._shard.claims.lend(self._shard.table)

    @property
    def optimizer(self) -> str | None:
        """The one that `update` has been given, if any."""
        return self._shard.optimizer

    @property
    def state(self) -> Mapping[str, NumPyArray]:
        """Its state for this rank's rows, under the names in `dm.optim`, as `shard` is."""
        return MappingProxyType({name: x.view() for name, x in self._shard.state.items()})

    @property
    def step(self) -> int:
        """How many updates that optimizer has made."""
        return self._shard.step

    def embedding_bag(
        self,
        indices: ArrayLike,
        reduce: str,
        *,
        lengths: ArrayLike | None = None,
        offsets: ArrayLike | None = None,
        ids: ArrayLike | None = None,
        segments: SortedSegments | None = None,
        num_segments: int | None = None,
        weights: ArrayLike | None = None,
        fill_value: float | None = None,
        padding_idx: int | None = None,
        ignore_id: int | None = None,
        ddof: float = 0,
        ties: str = "first",
        dtype: DTypeLike | None = None,
    ) -> NumPyArray:
        """`dm.embedding_bag` of the whole table, for this rank's batch, which may be empty.

        `weights` have the shape of `indices`. All ranks give them or none, and all give the same
        `reduce`, `ddof`, `ties` and `dtype`.
        """
        with self._calling("embedding_bag") as call:
            return ShardedLookup(
                call, self._shard, indices, reduce, lengths=lengths, offsets=offsets, ids=ids,
                segments=segments, num_segments=num_segments, weights=weights,
                fill_value=fill_value, padding_idx=padding_idx, ignore_id=ignore_id, ddof=ddof,
                ties=ties, dtype=dtype,
            ).forward(call)  # fmt: skip

    def vjp(
        self, indices: ArrayLike, reduce: str, **options: Any
    ) -> tuple[NumPyArray, Callable[..., dict[str, Any]]]:
        """Call `embedding_bag`, and give its result with a pullback, as `dm.vjp` does.

        `pullback(grad_out, wrt=None)` is collective too. Its `table` is a `dm.SparseRows` in the
        shape of `shard`: the gradient of this rank's rows, summed over the batches of all ranks.
        It is of the table and the arguments as they were at this call.
        """
        with self._calling("vjp") as call:
            if unknown := sorted(options.keys() - _OPTIONS):
                raise BadType(f"{unknown[0]} is not an argument of ShardedTable.embedding_bag")
            lookup = ShardedLookup(call, self._shard, indices, reduce, **options)
            out = lookup.forward(call)
            lookup.claim_rows()
        number = self._lookups = self._lookups + 1

        def pullback(grad_out: ArrayLike, wrt: Iterable[str] | None = None) -> dict[str, Any]:
            with self._calling("vjp") as call:
                call.agree(**{"the pullback": f"number {number}"})
                return lookup.backward(call, grad_out, wrt)

        return out, pullback

    def update(
        self, grad: SparseRows | Sequence[SparseRows], optimizer: str, **settings: float
    ) -> None:
        """One step of `sgd`, `adagrad`, `rowwise_adagrad` or `adam`, where the rows live.

        `grad` is a pullback's `table`, or a list of them to add up. `settings` are the optimizer's
        own in `dm.optim`, such as `lr`. The table keeps its state, and counts Adam's `step`.
        """
        with self._calling("update") as call:
            updates.update(call, self._shard, grad, optimizer, settings)

    def reset_optimizer(self) -> None:
        """Drop the optimizer's state, to start another or to save the table alone."""
        with self._calling("reset_optimizer") as call:
            call.vote()
            self._shard.optimizer, self._shard.state, self._shard.step = None, {}, 0

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the table and its optimizer state to a folder that all ranks share.

        A checkpoint that is already there stays whole until the new one is.
        """
        with self._calling("save") as call:
            saving.save(call, self._shard, path)

    def to_array(self) -> NumPyArray:
        """A copy of the whole table, on every rank."""
        with self._calling("to_array") as call:
            return shards.assembled(call, self._shard)

    def __reduce__(self) -> NoReturn:
        raise BadType("ShardedTable: one rank has only a part of it, so use save and not pickle")

    def __repr__(self) -> str:
        return f"ShardedTable({self.shape}, {self.dtype.name!r}, rows={self.rows})"


_OPTIONS = frozenset(ShardedTable.embedding_bag.__kwdefaults__ or ())
