"""Attention, its rotary embeddings and its cache."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Literal

from demitasse import ir
from demitasse.errors import BadValue
from demitasse.ir.arguments import choice, integer
from demitasse.ir.dtypes import INT32, INT64, is_float
from demitasse.ir.values import Value
from demitasse.kernels import formula as f
from demitasse.kernels.formula import Formula
from demitasse.onnx.operators.common import (
    BOOL,
    along,
    axis_in,
    converted,
    counting,
    exact,
    flipped,
    mapped,
    shaped,
    stacked,
)
from demitasse.onnx.operators.linear import product
from demitasse.onnx.registry import NodeContext, contributed, operator
from demitasse.ops.attention import Heads, masked, usual_scale
from demitasse.ops.movement import check_range, concatenate, padded, resized, take
from demitasse.ops.series import arange, scatter_rows


def _split_heads(x: Value, heads: int | None, name: str) -> Value:
    """As `[batch, heads, steps, features]`."""
    if x.ndim == 4:
        return x
    if x.ndim != 3 or x.shape[2] % (count := integer(heads or 0, name, 1)):
        raise BadValue(f"an input of shape {x.shape} cannot be split into {heads} heads")
    return ir.reshape(x, (*x.shape[:2], count, x.shape[2] // count)).permuted([0, 2, 1, 3])


def _joined_heads(x: Value) -> Value:
    batch, heads, steps, features = x.shape
    return ir.reshape(x.permuted([0, 2, 1, 3]), (batch, steps, heads * features))


def _window(
    queries: int, keys: int, offset: Value, sides: Sequence[int], ends: Value | None
) -> Value:
    """The keys that each query sees, where a side of -1 is open."""

    def formula(query: Formula, key: Formula, offset: Formula, *ends: Formula) -> Formula:
        gap, seen = key - query - offset, f.ONE
        for distance, most in zip((-gap, gap), sides, strict=True):
            seen = f.where(f.greater(distance, most), 0, seen) if most >= 0 else seen
        return f.where(f.greater(ends[0], key), seen, 0) if ends else seen

    places = counting(queries if max(sides) >= 0 else 1, 2, 4), counting(keys, 3, 4)
    return mapped(formula, None, [*places, offset, *filter(None, [ends])], BOOL)


@operator("Attention")
def _attention(
    query: Value,
    key: Value,
    value: Value,
    mask: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    lengths: Value | None = None,
    *,
    is_causal: int,
    qk_matmul_output_mode: int,
    softcap: float,
    kv_num_heads: int | None = None,
    left_window_size: int = -1,
    q_num_heads: int | None = None,
    right_window_size: int = -1,
    scale: float | None = None,
    softmax_precision: int = 0,
    site: NodeContext,
) -> list[Value]:
    q = _split_heads(query, q_num_heads, "q_num_heads")
    k, v = (_split_heads(x, kv_num_heads, "kv_num_heads") for x in (key, value))
    if bool(past_key) != bool(past_value) or (past_key and lengths):
        raise BadValue("past_key and past_value go together, and without nonpad_kv_seqlen")
    past = 0
    if past_key and past_value:
        k, v = concatenate([past_key, k], 2), concatenate([past_value, v], 2)
        past = past_key.shape[2]
    queries, keys, masks = q.shape[2], k.shape[2], list[Value]()
    if mask:
        mask = mask if is_float(mask.dtype) or mask.dtype == BOOL else converted(mask, exact(q))
        if mask.ndim and mask.shape[-1] < keys:
            fill = ir.constant(0 if mask.dtype == BOOL else -math.inf, mask.dtype)
            mask = padded(mask, {mask.ndim - 1: (0, keys - mask.shape[-1])}, "constant", fill)
        masks.append(mask)
    sides = (
        integer(left_window_size, "left_window_size", -1),
        0 if is_causal else integer(right_window_size, "right_window_size", -1),
    )
    reach = None
    if 0 <= sides[1] < ir.LIMIT and not lengths:  # Kernels count on a reach within the keys.
        reach = past + (sides[1] and ir.minimum(sides[1], keys))
    if lengths or sides[0] >= 0:
        ends = lengths and along(shaped(lengths, q.shape[:1], "nonpad_kv_seqlen"), 0, 4)
        offset = (
            mapped(Formula.__sub__, None, [ends, ir.constant(queries, INT64)])
            if ends
            else ir.constant(past, INT64)
        )
        masks.append(_window(queries, keys, offset, sides, ends))
    factor = usual_scale(q, exact(q)) if scale is None else ir.constant(scale, exact(q))

    def heads(stage: int) -> Heads:
        def score(dots: Formula, factor: Formula, *given: Formula) -> Formula:
            found = (
                f.tanh(dots * factor / softcap) * softcap
                if softcap > 0 and stage
                else dots * factor
            )
            for each, array in zip(given, masks, strict=False):
                found = masked(found, each, array)
            return found

        return Heads(q, k, v, score, [factor, *masks * (stage > 1)])

    y = converted(heads(3).attended(reach, query.ndim == 3), query.dtype)
    results = [_joined_heads(y) if query.ndim == 3 else y, k, v]
    if any(site.wanted[3:]):
        stage = int(choice(str(qk_matmul_output_mode), "qk_matmul_output_mode", [*"0123"]))
        scores = heads(stage).scores(reach if stage > 1 else None, stage == 3)
        results.append(converted(scores, query.dtype))
    return results


def _kept(mask: Value, batch: int, keys: int) -> Value:
    """ONNX Runtime's `mask_index`: lengths, ends and then starts, or a number for each key."""
    if mask.ndim == 1:
        bounds = ir.reshape(mask, (2 if mask.size == 2 * batch else 1, batch, 1, 1, 1))
        end, start = (
            bounds.picked(0, 0),
            bounds.picked(0, 1) if bounds.shape[0] > 1 else ir.constant(0, INT32),
        )

        def formula(key: Formula, start: Formula, end: Formula) -> Formula:
            return f.where(f.greater(start, key), 0, f.where(f.greater(end, key), 1, 0))

        return mapped(formula, None, [counting(keys, 3, 4), start, end], INT32)
    if mask.ndim > 3 or not mask.ndim:
        raise BadValue(f"mask_index has shape {mask.shape}, but must have 1 to 3 axes")
    return ir.reshape(mask, resized(mask.shape, 0, mask.shape[0], *[1] * (4 - mask.ndim)))


@contributed("com.microsoft.Attention", "TTTITT", "TT")
def _projected_attention(
    x: Value,
    weights: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    past: Value | None = None,
    shifts: Value | None = None,
    *,
    num_heads: int,
    do_rotary: Literal[0] = 0,
    mask_filter_value: float = -10000,
    past_present_share_buffer: Literal[0] = 0,
    qkv_hidden_sizes: Sequence[int] = (),
    scale: float = 0,
    unidirectional: int = 0,
    site: NodeContext,
) -> list[Value]:
    if x.ndim != 3 or weights.ndim != 2:
        raise BadValue("the input must have 3 axes, and the weights 2")
    widths, parts = qkv_hidden_sizes or [weights.shape[1] // 3] * 3, product(x, weights)
    if len(widths) != 3 or sum(widths) != weights.shape[1]:
        raise BadValue(f"weights of shape {weights.shape} do not hold parts of widths {widths}")
    if bias:
        parts = mapped(Formula.__add__, None, [parts, shaped(bias, weights.shape[1:], "bias")])
    q, k, v = (
        _split_heads(
            parts.narrowed(2, sum(widths[:n]), sum(widths[: n + 1])), num_heads, "num_heads"
        )
        for n in range(3)
    )
    if past:
        shaped(past, (2, *k.shape[:2], past.shape[-2] if past.ndim > 1 else 0, k.shape[3]), "past")
        k, v = (concatenate([past.picked(0, n), each], 2) for n, each in enumerate((k, v)))
    kept = [_kept(mask, x.shape[0], k.shape[2])] if mask else []

    def score(dots: Formula, factor: Formula, *others: Formula) -> Formula:
        found = dots * factor + (others[-1] if shifts else 0)
        return (
            found + f.where(f.greater(others[0], 0), f.ZERO, mask_filter_value) if kept else found
        )

    factor = ir.constant(scale, exact(q)) if scale else usual_scale(q, exact(q))
    heads = Heads(q, k, v, score, [factor, *kept, *filter(None, [shifts])])
    y = _joined_heads(heads.attended(k.shape[2] - q.shape[2] if unidirectional else None, True))
    return [y, stacked([k, v], 0)] if any(site.wanted[1:]) else [y]


@operator("RotaryEmbedding")
def _rotary(
    given: Value,
    cos: Value,
    sin: Value,
    positions: Value | None = None,
    *,
    interleaved: int,
    rotary_embedding_dim: int,
    num_heads: int | None = None,
) -> Value:
    x = _split_heads(given, num_heads, "num_heads")
    order = [0, 2, 1, 3] if given.ndim == 3 else [0, 1, 2, 3]
    turned = integer(rotary_embedding_dim, "rotary_embedding_dim", 0) or x.shape[3]
    if turned % 2 or turned > x.shape[3]:
        raise BadValue(f"it cannot turn {turned} of {x.shape[3]} features, two by two")
    steps, axis = (x.shape[0], x.shape[2]), 4 if interleaved else 3
    cos, sin = (
        ir.reshape(
            shaped(
                take(each, positions) if positions else each, (*steps, turned // 2), "cos and sin"
            ),
            (steps[0], 1, steps[1], *((turned // 2, 1) if interleaved else (1, turned // 2))),
        ).permuted([*order, 4])
        for each in (cos, sin)
    )
    x = x.permuted(order)
    pairs = (turned // 2, 2) if interleaved else (2, turned // 2)
    halves = ir.reshape(x.narrowed(3, 0, turned), (*x.shape[:3], *pairs))
    terms = [halves, cos, flipped(halves, axis), sin, along(ir.constant([-1, 1], x.dtype), axis, 5)]
    y = mapped(lambda x, cos, other, sin, sign: x * cos + other * sign * sin, None, terms)
    y = ir.reshape(y, (*x.shape[:3], turned))
    y = y if turned == x.shape[3] else concatenate([y, x.narrowed(3, turned, x.shape[3])], 3)
    return ir.reshape(y, given.shape)


@operator("TensorScatter")
def _write_cache(
    cache: Value, update: Value, starts: Value | None = None, *, axis: int, mode: str
) -> Value:
    axis, is_ring = axis_in(cache, axis), choice(mode, "mode", ("linear", "circular")) == "circular"
    room, count = cache.shape[axis], update.shape[axis_in(update, axis)]
    if not axis or count > room:
        raise BadValue(f"{count} steps cannot be written along axis {axis} of shape {cache.shape}")
    shaped(update, resized(cache.shape, axis, count), "update")
    first = shaped(starts, cache.shape[:1], "write_indices") if starts else ir.constant([0], INT64)
    lines, length = math.prod(cache.shape[:axis]), ir.constant(room, INT64)

    def place(first: Formula, step: Formula, room: Formula) -> Formula:
        return first + step - (f.quotient(first + step, room) * room if is_ring else 0)

    places = mapped(
        place, None, [along(first, 0, axis + 1), counting(count, axis, axis + 1), length]
    )
    check_range(places, "write_indices", room, "the cache has {bound} steps")
    offsets = ir.reshape(arange(lines, 0, room), (*cache.shape[:axis], 1))
    rows = ir.reshape(cache, (lines * room, *cache.shape[axis + 1 :]))
    found = scatter_rows(
        rows, mapped(Formula.__add__, None, [offsets, places]), update, lambda _, new: new
    )
    result: Value = ir.reshape(found, cache.shape)
    return result
