"""Checks of a sparse gradient: rows that are distinct, in order and in range."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from demitasse.errors import BadValue, Error
from demitasse.ir.dtypes import real, require_integers
from demitasse.ir.primitive import Arrays, Movement
from demitasse.ir.ragged import HAS_ROWS, IndexBounds
from demitasse.ir.spec import Shaped, Spec
from demitasse.kernels.cpu import sort
from demitasse.plans import integers
from demitasse.plans.integers import Linked
from demitasse.plans.plan import Plan, Reader, Tensor


def check_sparse(indices: Shaped, values: Shaped, shape: tuple[int, ...]) -> None:
    require_integers(indices.dtype, "indices")
    real(values.dtype, "values")
    if len(indices.shape) != 1:
        raise BadValue(f"indices has shape {indices.shape}, but must be 1-D")
    if not shape:
        raise BadValue("shape is (), but must have rows")
    if values.shape != (wanted := (*indices.shape, *shape[1:])):
        raise BadValue(f"values has shape {values.shape}, but must have shape {wanted}")


def check_rows(plan: Plan, indices: Tensor, rows: int) -> Linked:
    link = IndexBounds("indices", rows, None, "the gradient" + HAS_ROWS)
    linked, parts = Linked.of(plan, link, indices), integers.cut(indices.size)

    def out_of_order(position: int, read: Reader) -> Error:
        (name, value), (before, earlier) = (
            integers.entry("indices", indices, p, read) for p in (position, max(position - 1, 0))
        )
        return BadValue(f"{name} is {value}, but {before} is {earlier} and indices must rise")

    faults = [linked.fault, out_of_order]
    plan.launch(sort.check_rising, parts.tasks, parts, linked.lookup, faults=faults)
    return linked


@dataclass(frozen=True)
class CheckSparse(Movement):
    """Inputs: indices and values. It has no outputs."""

    shape: tuple[int, ...]

    def shapes(self, inputs: Arrays) -> Sequence[Spec]:
        check_sparse(inputs[0], inputs[1], self.shape)
        return []

    def plan(self, plan: Plan, inputs: Arrays, outputs: Sequence[Tensor]) -> None:
        check_rows(plan, inputs[0], self.shape[0])
