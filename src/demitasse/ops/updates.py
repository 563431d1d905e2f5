"""Arrays replaced in place by formulas."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from demitasse import ir
from demitasse.ir.primitive import Array
from demitasse.kernels import formula as f
from demitasse.kernels.formula import Formula
from demitasse.primitives.updates import InplaceUpdate


def revise(
    function: Callable[..., Sequence[Formula]],
    targets: Mapping[str, Array],
    others: Mapping[str, Array],
    indices: Array | None = None,
    segments: Array | None = None,
    results: Mapping[str, Array] | None = None,
) -> None:
    """Set the targets to `function(*targets, *others)`.

    The first target is a matrix, and so is each other array, with sizes of 1 to broadcast, or it
    has shape (). With `indices`, the other arrays have a row for each, and repeated ones are
    applied in turn. With `segments` too, the first of the others has a row for each segment.
    `results` are further targets, which have a row for each index.
    """
    tables, targets = len(targets), {**targets, **(results or {})}
    names = (*targets, *others)
    formulas = tuple(function(*map(f.operand, range(len(names)))))
    inputs = [*targets.values(), *others.values(), indices, segments]
    ir.update(InplaceUpdate(formulas, names, tables), inputs, list(targets))
