"""Int8 tensors: integers that stand for `scale * (integer - zero_point)`.

The two numbers are part of the dtype, as the name of its one field. So such a tensor goes wherever
an array does, a trace knows them, and no other operator can take its integers for values.
"""

from __future__ import annotations

import re
from typing import Any, NamedTuple

import numpy as np

from demitasse.errors import BadType, BadValue
from demitasse.ir.dtypes import DType, NumPyArray

_FIELD = re.compile(r"scale=([\d.e+-]+) zero_point=(-?\d+)")


class Int8Tensor(NamedTuple):
    data: NumPyArray
    scale: float
    zero_point: int


def dtype_for(stored: DType, scale: float, zero: int) -> DType:
    if not 0 < scale < np.inf:
        raise BadValue(f"Y_scale is {scale}, but must be above 0 and finite")
    if not np.iinfo(stored).min <= zero <= np.iinfo(stored).max:
        raise BadValue(f"Y_zero_point is {zero}, which {stored} cannot hold")
    return np.dtype([(f"scale={scale!r} zero_point={zero}", stored)])


def parts_of(dtype: Any, name: str) -> tuple[DType, float, int]:
    """The dtype of the integers, the scale and the zero point."""
    if not (found := _FIELD.fullmatch(" ".join(dtype.names or ()))):
        raise BadType(f"{name} has dtype {dtype}, but must be an Int8 tensor, as from Int8Quantize")
    return dtype[0], float(found[1]), int(found[2])


def is_int8(value: Any) -> bool:
    return isinstance(value, np.ndarray) and bool(value.dtype.names)


def split(array: NumPyArray, name: str) -> Int8Tensor:
    stored, scale, zero = parts_of(array.dtype, name)
    return Int8Tensor(array.view(stored), scale, zero)
