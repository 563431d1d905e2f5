"""Products with weights of four bits, which stay packed."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from demitasse import ir
from demitasse.errors import BadValue
from demitasse.ir.dtypes import FLOAT32, UINT8
from demitasse.ir.values import Value
from demitasse.ops.movement import padded
from demitasse.primitives.nibbles import BLOCK_UNIT, NibbleProduct

#: For weights whose scales are the same all along the depth.
_USUAL_BLOCK = 128


def packed_product(a: Value, depth: int, codes: Value, scales: Value, zeros: Value) -> Value:
    """`a @ weights.T`. The weights are as `NibbleProduct` takes them, but for their last block."""
    if not a.ndim or a.shape[-1] != depth:
        raise BadValue(f"a has shape {a.shape}, but the weights are for rows of {depth}")
    rows, rest = (
        ir.reshape(a, (math.prod(a.shape[:-1]), depth)),
        2 * math.prod(codes.shape[1:]) - depth,
    )
    rows = padded(rows, {1: (0, rest)}, "constant", ir.constant(0, a.dtype))
    (y,) = ir.apply(NibbleProduct(), [rows, codes, scales, zeros])
    result: Value = ir.reshape(y, (*a.shape[:-1], codes.shape[0]))
    return result


class _Stored(NamedTuple):
    codes: Value
    scales: Value
    zeros: Value
    block: int


class _Dequantized(dict[int, _Stored]):
    """By the slot of the floats."""


def remember(floats: Value, codes: Value, scales: Value, zeros: Value, block: int) -> None:
    """That a matrix was made from codes of four bits, in blocks of rows or else by columns."""
    is_by_row = not block and any(x.ndim and x.shape[0] > 1 for x in (scales, zeros))
    is_plain = floats.dtype == scales.dtype == FLOAT32 and floats.size and not block % BLOCK_UNIT
    if is_plain and not is_by_row and ir.tracer().is_weight(floats):
        ir.tracer().memo(_Dequantized)[floats.slot] = _Stored(codes, scales, zeros, block)


def matmul(a: Value, b: Value) -> Value | None:
    """Unless `b` is not such a matrix."""
    stored = ir.tracer().memo(_Dequantized).get(b.slot)
    if stored is None or a.dtype != FLOAT32 or not ir.tracer().graph.is_whole(b):
        return None
    depth, width = b.shape
    block = min(stored.block or _USUAL_BLOCK, -(-depth // BLOCK_UNIT) * BLOCK_UNIT)
    blocks, shift = -(-depth // block), 8 * (stored.codes.dtype != UINT8)

    def pack(codes: Any) -> Any:
        rows = np.pad((codes.T + shift).astype(UINT8), [(0, 0), (0, -depth % block)])
        return (rows[:, ::2] | rows[:, 1::2] << 4).reshape(width, blocks, block // 2)

    codes = ir.host(pack, [stored.codes], (width, blocks, block // 2), UINT8)
    zeros = ir.host(lambda x: x + shift, [stored.zeros], stored.zeros.shape, UINT8)
    scales, zeros = (x.broadcast((blocks, width)).permuted([1, 0]) for x in (stored.scales, zeros))
    return packed_product(a, depth, codes, scales, zeros)
