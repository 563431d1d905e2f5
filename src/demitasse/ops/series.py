"""Ranges of integers, running totals, and updates that take effect in turn."""

from __future__ import annotations

from collections.abc import Callable

from demitasse import ir
from demitasse.ir.dtypes import INT64, DType
from demitasse.ir.primitive import Array
from demitasse.kernels.formula import Formula, operand
from demitasse.primitives.series import Accumulate, Arange, ScatterRows


def arange(count: int, first: int = 0, step: int = 1, dtype: DType = INT64) -> Array:
    """`count` integers, in any dtype. All three may be sizes."""
    return ir.apply(Arange(count, first, step, dtype), [])[0]


def accumulate(x: Array, axis: int, multiplies: bool = False) -> Array:
    """Running sums or products, for a model: it has no gradient."""
    return ir.apply(Accumulate(axis, multiplies), [x])[0]


def scatter_rows(
    rows: Array, places: Array, updates: Array, merge: Callable[..., Formula]
) -> Array:
    """A copy in which the row at each place in turn becomes `merge(row, update)`, for a model."""
    return ir.apply(ScatterRows(merge(operand(0), operand(1))), [rows, places, updates])[0]
