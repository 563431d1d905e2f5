"""ATen's views, arithmetic on sizes, and operators that only fill or move."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any

import torch

from demitasse import ir
from demitasse.ir.dtypes import DType
from demitasse.ir.values import Value
from demitasse.ops.movement import concatenate, padded, tile
from demitasse.ops.series import arange
from demitasse.torch.compiler.pointwise import converted, number
from demitasse.torch.compiler.table import Kind, aten, is_surely

for _function in operator.add, operator.sub, operator.mul, operator.floordiv, operator.neg:
    aten(_function, kind=Kind.FREE)(_function)
aten(torch.sym_sum, kind=Kind.FREE)(
    lambda *sizes: sum(sizes[0] if isinstance(sizes[0], Sequence) else sizes)
)


@aten("sym_size.int", kind=Kind.FREE)
def _size(x: Value, dim: int) -> int:
    return x.shape[dim]


@aten("alias", "detach", kind=Kind.VIEW)
def _alias(x: Value) -> Value:
    return x


@aten("view", "_unsafe_view", kind=Kind.VIEW)
def _view(x: Value, shape: Sequence[int]) -> Value:
    sizes = [size for size in shape if ir.varies(size) or size >= 0]
    rest = x.size // math.prod(sizes) if len(sizes) < len(shape) else 0
    return ir.reshape(x, [size if ir.varies(size) or size >= 0 else rest for size in shape])


@aten("unsqueeze", kind=Kind.VIEW)
def _unsqueeze(x: Value, dim: int) -> Value:
    dim %= x.ndim + 1
    return ir.reshape(x, (*x.shape[:dim], 1, *x.shape[dim:]))


@aten("squeeze", "squeeze.dim", "squeeze.dims", kind=Kind.VIEW)
def _squeeze(x: Value, dim: Any = None) -> Value:
    dims = range(x.ndim) if dim is None else [dim] if isinstance(dim, int) else dim
    axes = {axis % max(x.ndim, 1) for axis in dims}
    return ir.reshape(x, [n for axis, n in enumerate(x.shape) if axis not in axes or n != 1])


@aten("expand", kind=Kind.VIEW)
def _expand(x: Value, shape: Sequence[int], implicit: bool = False) -> Value:
    pairs = enumerate(shape, -len(shape))
    return x.broadcast([n if ir.varies(n) or n >= 0 else x.shape[axis] for axis, n in pairs])


@aten("permute", kind=Kind.VIEW)
def _permute(x: Value, dims: Sequence[int]) -> Value:
    return x.permuted([dim % x.ndim for dim in dims])


@aten("t", "transpose.int", kind=Kind.VIEW)
def _transpose(x: Value, first: int = 0, second: int = -1) -> Value:
    if axes := list(range(x.ndim)):
        axes[first], axes[second] = axes[second], axes[first]
    return x.permuted(axes)


@aten("select.int", kind=Kind.VIEW)
def _select(x: Value, dim: int, index: int) -> Value:
    return x.picked(dim % x.ndim, index)


@aten("slice.Tensor", kind=Kind.VIEW)
def _slice(x: Value, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Value:
    end = None if type(end) is int and end >= ir.LIMIT else end
    return x.sliced(dim % x.ndim, slice(start, end, step))


@aten("unbind.int", kind=Kind.VIEW)
def _unbind(x: Value, dim: int = 0) -> list[Value]:
    return [_select(x, dim, place) for place in range(ir.pin(x.shape[dim]))]


@aten("split_with_sizes", kind=Kind.VIEW)
def _split_by_sizes(x: Value, sizes: Sequence[int], dim: int = 0) -> list[Value]:
    starts = [sum(sizes[:count]) for count in range(len(sizes))]
    return [x.narrowed(dim % x.ndim, a, a + n) for a, n in zip(starts, sizes, strict=True)]


@aten("split.Tensor", kind=Kind.VIEW)
def _split(x: Value, size: int, dim: int = 0) -> list[Value]:
    count = ir.pin(-(-x.shape[dim] // size))
    return [_slice(x, dim, n * size, (n + 1) * size) for n in range(count)]


@aten("full", kind=Kind.FREE)
def _full(shape: Sequence[int], value: Any, *, dtype: DType) -> Value:
    return number(value, dtype).broadcast(shape)


@aten("full_like", "fill.Scalar", kind=Kind.FREE)
def _full_like(x: Value, value: Any, *, dtype: DType) -> Value:
    return _full(x.shape, value, dtype=dtype)


@aten("scalar_tensor", kind=Kind.FREE)
def _scalar(value: Any, *, dtype: DType) -> Value:
    return number(value, dtype)


def _register_constant(name: str, value: int) -> None:
    free = Kind.FREE
    aten(name, kind=free)(lambda shape, dtype: _full(shape, value, dtype=dtype))
    aten(f"{name}_like", kind=free)(lambda x, dtype: _full(x.shape, value, dtype=dtype))


_register_constant("zeros", 0)
_register_constant("ones", 1)


@aten(
    "arange",
    "arange.start",
    "arange.start_step",
    covers=lambda *bounds: not any(isinstance(x, float) for x in bounds),
)
def _arange(*bounds: int, dtype: DType) -> Value:
    start, stop, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    found: Value = arange(-((start - stop) // step), start, step, dtype)
    return found


@aten("repeat")
def _repeat(x: Value, counts: Sequence[int]) -> Value:
    x = ir.reshape(x, (*[1] * (len(counts) - x.ndim), *x.shape))
    for axis, count in enumerate(counts):
        x = tile(x, axis, count)
    return x


@aten("cat")
def _cat(pieces: Sequence[Value], dim: int = 0, *, dtype: DType) -> Value:
    return concatenate([converted(x, dtype) for x in pieces], dim % pieces[0].ndim)


@aten("slice_backward", covers=lambda grad, shape, dim, start, end, step: is_surely(step == 1))
def _unslice(grad: Value, shape: Sequence[int], dim: int, start: int, end: int, step: int) -> Value:
    dim, size = dim % grad.ndim, shape[dim]
    before = ir.maximum(start + size, 0) if start < 0 else ir.minimum(start, size)
    margins = {dim: (before, size - before - grad.shape[dim])}
    return padded(grad, margins, "constant", number(0, grad.dtype))


@aten("select_scatter")
def _with_slice(x: Value, part: Value, dim: int, index: int) -> Value:
    dim, size = dim % x.ndim, x.shape[dim]
    index += size if index < 0 else 0
    middle = _unsqueeze(converted(part, x.dtype), dim)
    return concatenate([x.narrowed(dim, 0, index), middle, x.narrowed(dim, index + 1, size)], dim)
