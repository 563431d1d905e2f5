"""From one element type to another."""

from __future__ import annotations

import numpy as np

from demitasse import ir
from demitasse.errors import BadType
from demitasse.ir.dtypes import FLOAT32, INT64, NIBBLES, DType, is_float
from demitasse.ir.values import Value
from demitasse.kernels import formula as f
from demitasse.onnx.operators.common import (
    BOOL,
    converted,
    mapped,
)
from demitasse.onnx.registry import operator
from demitasse.onnx.tensors import dtype_from
from demitasse.ops import levels


def in_bytes(x: Value) -> Value:
    """Integers of four bits as those of eight, and others as they are."""
    dtype = NIBBLES.get(x.dtype.name)
    return x if dtype is None else ir.host(np.asarray, [x], x.shape, dtype)


def _cast(x: Value, dtype: DType) -> Value:
    if x.dtype == dtype:
        return x
    if x.dtype.hasobject or dtype.hasobject:
        raise BadType("casts from and to strings are not supported")
    if x.dtype.name in NIBBLES:
        return _cast(in_bytes(x), dtype)
    if dtype.name in NIBBLES:
        return ir.host(np.asarray, [x], x.shape, dtype)
    if dtype == FLOAT32 and (sums := levels.as_floats(x)):
        return sums
    if dtype == BOOL:
        return mapped(lambda x: f.where(f.same(x, 0), 0, 1), np.asarray, [x], BOOL)
    if is_float(x.dtype) and not is_float(dtype) and dtype != np.uint64:
        x = mapped(lambda x: x, None, [x], INT64)  # It saturates, and a narrower integer wraps.
    elif is_float(x.dtype) and not is_float(dtype):
        return mapped(None, np.asarray, [x], dtype)
    return converted(x, dtype)


# `saturate` and `round_mode` concern only 8-bit floats.
@operator("Cast")
def _cast_to(x: Value, *, to: int, saturate: int = 1, round_mode: str = "") -> Value:
    return _cast(x, dtype_from(to))


@operator("CastLike")
def _cast_like(x: Value, like: Value, *, saturate: int = 1, round_mode: str = "") -> Value:
    return _cast(x, like.dtype)


@operator("BitCast")
def _bit_cast(x: Value, *, to: int) -> Value:
    dtype = dtype_from(to)
    bits = [4 if each.name in NIBBLES else 8 * each.itemsize for each in (x.dtype, dtype)]
    if bits[0] != bits[1] or x.dtype.hasobject or dtype.hasobject:
        raise BadType(f"the bits of {x.dtype} cannot be those of {dtype}")
    return ir.host(
        lambda x: x.view(np.uint8) != 0 if dtype == BOOL else x.view(dtype).copy(),
        [x],
        x.shape,
        dtype,
    )
