"""`TableBatchedEmbeddingBag`."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import compress, count
from multiprocessing.reduction import ForkingPickler
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from demitasse.errors import BadType, BadValue, brief, error_context
from demitasse.ir.arguments import bounded, choice, integer
from demitasse.ir.dtypes import NumPyArray
from demitasse.ir.tables import MOST_ROWS, Tables
from demitasse.ops.optim import adam_settings
from demitasse.ops.tables import STATE, Backward, Pool
from demitasse.torch import devices, state
from demitasse.torch.checks import named
from demitasse.torch.dtypes import numpy_dtype
from demitasse.torch.lookups import NAME, Lookup, Readers
from demitasse.torch.slabs import Slab, has_kernels
from demitasse.torch.stepping import number
from demitasse.torch.table_by_table import pool_each

_FLOATS = torch.float16, torch.bfloat16, torch.float32, torch.float64
_requires_grad = operator.attrgetter("requires_grad")


class TableBatchedEmbeddingBag(nn.Module):
    """Bags of many tables in one call, whose backward pass takes the optimizer's step.

    Args:
        shapes: The rows and the width of each table.
        optimizer: One of `demitasse.optim`'s, by name. With None, the tables get gradients.
        lr, eps, betas, weight_decay: The optimizer's settings. Each is an attribute, and may be
            changed between steps.
        mode: A mean divides by the length of the bag, whatever its weights.
        sparse: Whether those gradients are sparse. Clipping and `DistributedDataParallel` need
            dense ones.
        dtype: That of the tables. Steps on halves are rounded at random, so that small ones count.
        output_dtype: By default float32, or float64 if the tables are.
    """

    __module__ = "demitasse.torch"
    #: How many steps have been taken.
    steps: Tensor

    def __init__(
        self,
        shapes: Iterable[tuple[int, int]],
        optimizer: Literal["sgd", "adagrad", "rowwise_adagrad", "adam"] | None = "adagrad",
        lr: float = 0.01,
        eps: float = 1e-4,
        *,
        betas: tuple[float, float] = (0.9, 0.999),
        weight_decay: float = 0,
        mode: Literal["sum", "mean"] = "sum",
        sparse: bool = True,
        dtype: torch.dtype | None = None,
        output_dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.lr, self.eps, self.betas, self.weight_decay = lr, eps, betas, weight_decay
        with error_context(NAME):
            self._layout = layout = _layout_of(shapes)
            self._optimizer = None if optimizer is None else choice(optimizer, "optimizer", STATE)
            self.mode = choice(mode, "mode", ("sum", "mean"))
            if optimizer and not sparse:
                raise BadValue(f"sparse is False, but {optimizer!r} gives the tables no gradients")
            self.sparse = bool(sparse)
            dtype = _floating(dtype or torch.get_default_dtype(), "dtype")
            self.output_dtype = output_dtype and _floating(output_dtype, "output_dtype")
            self._settings(1)
        sizes: list[tuple[int, ...]] = [*zip(*layout, strict=True)]
        self._slab, self._names = Slab("tables", sizes), [*map(str, range(len(sizes)))]
        self.tables = nn.ParameterList(self._slab.empty(dtype))
        sizes = [size[:1] for size in sizes] if optimizer == "rowwise_adagrad" else sizes
        names = STATE[optimizer] if optimizer else ()
        self.state = nn.ModuleDict({name: _State(name, sizes, dtype) for name in names})
        if optimizer:
            self.register_buffer("steps", torch.zeros([], dtype=torch.int64))
        self._readers = Readers()
        self.reset_parameters()

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        ForkingPickler.register(cls, _sent)

    @property
    def optimizer(self) -> str | None:
        return self._optimizer

    def reset_parameters(self) -> None:
        """Draw the tables as `torch.nn.EmbeddingBag` does, and forget the optimizer's state."""
        for table in self.tables:
            nn.init.normal_(table)
        for buffer in self.buffers():
            buffer.zero_()

    def forward(
        self, indices: Tensor, offsets: Tensor, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        """`[batch, sum of widths]`, from `tables * batch + 1` offsets that go table by table."""
        if torch.compiler.is_dynamo_compiling() and not state.is_exporting():
            return state.outside_graph(self.forward, indices, offsets, per_sample_weights)  # type: ignore[no-any-return]
        return named(NAME, self._look_up, indices, offsets, per_sample_weights)  # type: ignore[no-any-return]

    def extra_repr(self) -> str:
        rate = f", lr={self.lr}" if self._optimizer else ""
        return f"mode={self.mode!r}, optimizer={self._optimizer!r}{rate}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        super()._apply(fn, recurse)
        named(NAME, lambda: self._slab.moved(self._tables()))
        return self

    def _load_from_state_dict(self, given: Any, prefix: str, metadata: Any, *more: Any) -> None:
        super()._load_from_state_dict(given, prefix, metadata, *more)
        if self._optimizer and metadata.get("assign_to_params_buffers"):
            self.steps = self.steps.clone()  # The tables will be copied too, as they are joined.

    def _tables(self) -> list[Tensor]:
        tables = state.parameters_named(self.tables, self._names)
        if len(self.tables) != len(tables) or type(None) in map(type, tables):
            kind = "parameters, with no pruning or parametrization in force"
            raise BadValue(f"tables must hold {len(tables)} {kind}")
        return tables

    def _look_up(self, indices: Tensor, offsets: Tensor, weights: Tensor | None) -> Tensor:
        given = {"indices": indices, "offsets": offsets, "per_sample_weights": weights}
        for name, tensor in given.items():
            if not (isinstance(tensor, Tensor) or (tensor is None and name[0] == "p")):
                raise BadType(f"{name} is a {type(tensor).__name__}, but must be a tensor")
        is_mean = choice(self.mode, "mode", ("sum", "mean")) == "mean"
        if state.is_exporting() or state.is_jit_tracing():
            return self._one_by_one(indices, offsets, weights, is_mean)
        tables = self._tables()
        trained = (*compress(count(), map(_requires_grad, tables)),)
        if state.is_transformed() or state.is_forward_mode() or not has_kernels(tables[0]):
            if self._optimizer and trained and torch.is_grad_enabled() and not tables[0].is_meta:
                raise BadValue(
                    f"optimizer is {self._optimizer!r}, which takes steps only on the CPU or a "
                    "CUDA device, outside torch.func and forward mode; None gives gradients"
                )
            return self._one_by_one(indices, offsets, weights, is_mean)
        flat = self._slab.joining(tables)
        records = (bool(trained) and torch.is_grad_enabled()) or state.needs_autograd([weights])
        dtype = self.output_dtype or torch.promote_types(flat.dtype, torch.float32)
        pool = Pool(self._layout, is_mean, numpy_dtype(dtype, "output_dtype"), records)
        given = {"tables": flat} | given
        if not records:
            return devices.compute_function(pool, given)[0]
        self._readers.check_unchanged()
        # `functional_call` puts the module's own tensors back before the backward pass.
        moments = {name: state.buffers_of(each) for name, each in self.state.items()}
        finish = partial(self._finish, tables, moments, self._optimizer and self.steps)
        gives = self._optimizer is None
        lookup = Lookup(pool, tables, trained, gives, self.sparse, self._readers, finish)
        return lookup.record(given)

    def _one_by_one(
        self, indices: Tensor, offsets: Tensor, weights: Tensor | None, is_mean: bool
    ) -> Tensor:
        is_sparse = self.sparse and not state.is_transformed()
        out = pool_each([*self.tables], indices, offsets, weights, is_mean, is_sparse)
        return out.to(self.output_dtype or out.dtype)

    def _settings(self, step: int) -> NumPyArray:
        numbers = [bounded(number(self.lr), "lr"), bounded(self.weight_decay, "weight_decay", 0)]
        if self._optimizer == "adam":
            if not (isinstance(self.betas, Sequence) and len(self.betas) == 2):
                raise BadType(f"betas is {brief(self.betas)}, but must be two numbers")
            numbers += adam_settings(step, *self.betas, self.eps)
        elif self._optimizer != "sgd":
            numbers.append(bounded(self.eps, "eps", 0))
        return np.array([*numbers, step], np.float64)

    def _finish(
        self,
        tables: list[Tensor],
        moments: dict[str, list[Tensor]],
        steps: Any,
        backward: Backward,
        given: dict[str, Tensor | None],
    ) -> list[Tensor]:
        given["tables"] = flat = self._slab.joining(tables)
        if self._optimizer is None or not backward.trained:
            return devices.compute_function(backward, given)
        self._readers.release(flat)
        for name, each in self.state.items():
            given[name] = each.joined(moments[name])  # type: ignore[operator]
        numbers = self._settings(step := int(steps) + 1)
        backward = replace(backward, optimizer=self._optimizer, decays=bool(numbers[1]))
        results = devices.compute_function(backward, given, numbers)
        steps.fill_(step)
        torch.autograd.graph.increment_version(tables)
        return results


def _sent(bags: TableBatchedEmbeddingBag) -> Any:
    """To another process. PyTorch would share the tables one by one, and joining them copies."""
    if all(table.is_cpu for table in bags.tables):
        bags.share_memory()
    return bags.__reduce_ex__(2)


ForkingPickler.register(TableBatchedEmbeddingBag, _sent)


class _State(nn.Module):
    """A tensor of the optimizer's for each table. It is never narrower than float32."""

    def __init__(self, name: str, shapes: Sequence[tuple[int, ...]], dtype: torch.dtype) -> None:
        super().__init__()
        self._slab = Slab(name, shapes)
        for place, part in enumerate(self._slab.empty(torch.promote_types(dtype, torch.float32))):
            self.register_buffer(str(place), part)

    def __len__(self) -> int:
        return len(state.buffers_of(self))

    def __iter__(self) -> Iterator[Tensor]:
        return self.buffers()

    def __getitem__(self, place: int) -> Tensor:
        return state.buffers_of(self)[place]  # type: ignore[no-any-return]

    def joined(self, tensors: list[Tensor]) -> Tensor:
        flat = self._slab.joining(tensors)
        if flat.itemsize < 4:
            raise BadType(f"the optimizer's state has dtype {flat.dtype}, which would stop growing")
        return flat

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        def keeping_digits(tensor: Tensor) -> Tensor:
            like = fn(tensor.new_empty(0))
            new = tensor.to(like.device, torch.float32) if like.itemsize < 4 else fn(tensor)
            if new is tensor or not (new.is_cpu and tensor.is_cpu):
                return new
            tensor.data = new  # As for a parameter, so that a step that is pending reaches it.
            return tensor

        super()._apply(keeping_digits, recurse)
        named(NAME, self._slab.moved, state.buffers_of(self))
        return self


def _layout_of(shapes: Iterable[tuple[int, int]]) -> Tables:
    try:
        pairs = [(rows, width) for rows, width in shapes]
    except (TypeError, ValueError):
        raise BadType(f"shapes is {brief(shapes)}, but must hold pairs of rows and width") from None
    if not pairs:
        raise BadValue("shapes is empty, but must describe a table")
    rows = [integer(pair[0], f"the row count of table {n}", 1) for n, pair in enumerate(pairs)]
    widths = [integer(pair[1], f"the width of table {n}", 1) for n, pair in enumerate(pairs)]
    if (most := max(rows)) > MOST_ROWS:
        raise BadValue(f"table {rows.index(most)} has {most} rows, but may have {MOST_ROWS}")
    return Tables(tuple(rows), tuple(widths))


def _floating(dtype: Any, name: str) -> torch.dtype:
    if dtype not in _FLOATS:
        raise BadType(
            f"{name} is {brief(dtype)}, but must be one of {', '.join(map(str, _FLOATS))}"
        )
    return dtype  # type: ignore[no-any-return]
