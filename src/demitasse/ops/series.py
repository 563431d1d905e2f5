"""Ranges of integers, and running totals."""

from __future__ import annotations

from demitasse import ir
from demitasse.ir.dtypes import INT64, DType
from demitasse.ir.primitive import Array
from demitasse.primitives.series import Accumulate, Arange


def arange(count: int, first: int = 0, step: int = 1, dtype: DType = INT64) -> Array:
    """`count` integers, in any dtype. All three may be sizes."""
    return ir.apply(Arange(count, first, step, dtype), [])[0]


def accumulate(x: Array, axis: int, multiplies: bool = False) -> Array:
    """Running sums or products, for a model: it has no gradient."""
    return ir.apply(Accumulate(axis, multiplies), [x])[0]
