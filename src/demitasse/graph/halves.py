"""Values of float16 and bfloat16, which a model works on through twins in float32."""

from __future__ import annotations

from dataclasses import replace

from demitasse.graph.values import Value
from demitasse.ir.dtypes import is_float


def is_half(x: object) -> bool:
    return isinstance(x, Value) and x.dtype.itemsize == 2 and is_float(x.dtype)


def alike(view: Value, whole: Value) -> Value:
    """The same view of a slot that has the same shape, and any dtype."""
    old, new = view.dtype.itemsize, whole.dtype.itemsize
    strides, offset = tuple([x // old * new for x in view.strides]), view.offset // old * new
    return replace(view, slot=whole.slot, dtype=whole.dtype, strides=strides, offset=offset)
