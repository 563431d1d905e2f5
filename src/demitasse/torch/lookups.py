"""One lookup in many tables, as autograd keeps it until the backward pass."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from threading import RLock
from typing import Any, TypeAlias
from weakref import WeakSet

import torch
from torch import Tensor

from demitasse.errors import BadValue
from demitasse.ops.tables import Backward, Keep, Pool
from demitasse.torch import devices, state
from demitasse.torch.checks import named

NAME = "TableBatchedEmbeddingBag"
#: Completes a backward pass with the tables and the state that the lookup saw, and runs it.
Finish: TypeAlias = Callable[[Backward, dict[str, Tensor | None]], list[Tensor]]


class Readers(WeakSet["Lookup"]):
    """The lookups whose weights' gradient has yet to read the tables. A copy has none."""

    def __init__(self) -> None:
        super().__init__()
        #: Held through a backward pass, and through a lookup that one will read again.
        self.lock = RLock()
        #: The backward pass that took the last step.
        self._last_pass = -1

    def __reduce__(self) -> Any:
        return Readers, ()

    def release(self, flat: Tensor) -> None:
        """Before the tables change, give each a copy of its rows."""
        self._last_pass = state.backward_pass()
        while self:
            self.pop().keep_rows(flat)

    def check_unchanged(self) -> None:
        """A checkpoint repeats a lookup within the backward pass, and must get the same rows."""
        if 0 <= state.backward_pass() <= self._last_pass:
            raise BadValue(
                "a checkpoint repeats a lookup, but the step of a later one has changed the "
                "tables; look them up outside the checkpoint, or use optimizer=None"
            )


@dataclass(eq=False)
class Lookup:
    pool: Pool
    tables: Sequence[Tensor]
    #: The numbers of those that require grad.
    trained: tuple[int, ...]
    #: The backward pass gives them gradients, and takes no step.
    gives_gradients: bool
    is_sparse: bool
    readers: Readers
    finish: Finish
    #: These three serve the weights' gradient.
    _versions: list[int] = field(default_factory=list)
    _entries: dict[str, Tensor] = field(default_factory=dict)
    _rows: Tensor | None = None

    def record(self, given: Mapping[str, Tensor | None]) -> Tensor:
        # A step gives the tables no gradient, so one may stand for all.
        leaves = self.tables if self.gives_gradients else [self.tables[n] for n in self.trained[:1]]
        return _Recorded.apply(self, given, given["per_sample_weights"], *leaves)  # type: ignore[no-any-return]

    def will_read(self, offsets: Tensor, pairs: Tensor) -> None:
        self._versions = state.versions_of(self.tables)
        self._entries = {"offsets": offsets, "pairs": pairs}
        self.readers.add(self)

    def keep_rows(self, flat: Tensor) -> None:
        if self._versions == state.versions_of(self.tables):
            given = {"tables": flat} | self._entries
            (self._rows,) = devices.compute_function(Keep(self.pool.tables), given)

    def gradients(self, grad: Tensor, saved: Sequence[Tensor], weighs: bool) -> list[Tensor | None]:
        """That of the weights, and then those of the leaves."""
        offsets, pairs, scales = (*saved, None)[:3]
        given = {"grad": grad, "offsets": offsets, "pairs": pairs, "scales": scales}
        given["rows"] = self._rows
        if weighs and self._rows is None and self._versions != state.versions_of(self.tables):
            reason = "the gradient of per_sample_weights reads them"
            raise BadValue(f"the tables have changed since the forward pass, but {reason}")
        if weighs and not state.keeps_graph():
            self.readers.discard(self)
            self._entries, self._rows = {}, None
        layout, is_mean = self.pool.tables, self.pool.is_mean
        results = self.finish(Backward(layout, is_mean, weighs, self.trained), given)
        found: list[Tensor | None] = [results.pop(0) if weighs else None]
        if not self.gives_gradients:
            return found + [None] * bool(self.trained)
        grads = self._sparse(*results) if results else [None] * len(self.tables)
        return found + (
            grads if self.is_sparse else [x if x is None else x.to_dense() for x in grads]
        )

    def _sparse(self, rows: Tensor, values: Tensor, starts: Tensor) -> list[Tensor | None]:
        at_row, at_value = [x[1:] for x in starts.T.tolist()]
        parts = rows.tensor_split(at_row), values.tensor_split(at_value), self.tables
        return [
            devices.sparse_tensor(rows, values.view(-1, table.shape[1]), table.shape)
            if table.requires_grad
            else None
            for rows, values, table in zip(*parts, strict=True)
        ]


class _Recorded(state.SingleLevelFunction):  # type: ignore[misc]
    """It saves copies of the indices, offsets and weights, so their buffers may be refilled."""

    @staticmethod
    def forward(ctx: Any, lookup: Lookup, given: Any, weights: Any, *leaves: Tensor) -> Tensor:
        ctx.lookup, ctx.weighs = lookup, weights is not None and weights.requires_grad
        if ctx.weighs:
            with lookup.readers.lock:
                out, *recorded = devices.compute_function(lookup.pool, given)
                lookup.will_read(*recorded[:2])
        else:
            out, *recorded = devices.compute_function(lookup.pool, given)
        ctx.save_for_backward(*recorded)
        return out

    @staticmethod
    @state.untraced
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grad = grad.to_dense() if grad.is_sparse else grad
        if torch.is_grad_enabled() and ctx.weighs and ctx.lookup.trained:
            # Each gradient depends on the other's tensor, so it must not pass for a constant.
            grad = grad.detach().requires_grad_()
        return None, None, *_gradients(ctx, grad)


@torch.autograd.function.once_differentiable
def _gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    lookup, saved = ctx.lookup, ctx.saved_tensors
    with lookup.readers.lock:
        return (*named(NAME, lookup.gradients, grad, saved, ctx.weighs),)
