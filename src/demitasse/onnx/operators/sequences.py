"""Sequences of tensors, and optionals."""

from __future__ import annotations

from typing import Any

from demitasse import ir
from demitasse.errors import BadIndex, BadType, BadValue
from demitasse.ir.arguments import axis_of, integer
from demitasse.ir.dtypes import INT64
from demitasse.ir.source import Nothing, Tensors, count_work
from demitasse.ir.values import Value
from demitasse.onnx.operators.common import axis_in, number, one_size, sizes, stacked
from demitasse.onnx.operators.shapes import cut
from demitasse.onnx.registry import Stacked, operator
from demitasse.ops.movement import concatenate


def _place(items: Tensors, position: Value | None, more: int = 0) -> int:
    """By default the last of as many places as there are items, and `more`."""
    place: int = number(position, "position") if position else len(items) + more - 1
    if not -len(items) <= place < len(items) + more:
        raise BadIndex(f"position is {place}, but the sequence has {len(items)} tensors")
    return place + len(items) * (place < 0)


@operator("SequenceEmpty", "SequenceConstruct")
def _construct(*items: Value, dtype: int = 1) -> Tensors:
    return Tensors(items)


@operator("SequenceInsert")
def _insert(items: Tensors, x: Value, position: Value | None = None) -> Tensors:
    if items and items[0].dtype != x.dtype:
        raise BadType(f"a tensor of {x.dtype} cannot join a sequence of {items[0].dtype}")
    place = _place(items, position, 1)
    return Tensors((*items[:place], x, *items[place:]))


@operator("SequenceErase")
def _erase(items: Tensors, position: Value | None = None) -> Tensors:
    place = _place(items, position)
    return Tensors((*items[:place], *items[place + 1 :]))


@operator("SequenceAt")
def _at(items: Tensors, position: Value) -> Value:
    return items[_place(items, position)]


@operator("SequenceLength")
def _length(items: Tensors) -> Value:
    return ir.constant(len(items), INT64)


def _joined(whole: Value, axis: int, new_axis: int) -> Value:
    """The slices along the first axis."""
    axis = axis_of(axis, whole.ndim - (not new_axis), "the result")
    whole = whole.permuted([*range(1, axis + 1), 0, *range(axis + 1, whole.ndim)])
    if new_axis:
        return whole
    shape = whole.shape
    return ir.reshape(whole, (*shape[:axis], shape[axis] * shape[axis + 1], *shape[axis + 2 :]))


@operator("ConcatFromSequence")
def _concat(items: Tensors, *, axis: int, new_axis: int) -> Value:
    if isinstance(items, Stacked) and items.whole.shape[0] > 0:
        return _joined(items.whole, axis, new_axis)
    if not items:
        raise BadValue("the sequence is empty")
    axis = axis_of(axis, items[0].ndim + bool(new_axis), "the result")
    if new_axis:
        return stacked(items, axis)
    whole: Value | None = items[0]
    for item in items[1:]:
        whole = whole.followed_by(item, axis) if whole and whole.ndim == item.ndim else None
    return whole or concatenate(items, axis)


@operator("SplitToSequence")
def _split(x: Value, split: Value | None = None, *, axis: int, keepdims: int) -> Tensors:
    size = x.shape[axis := axis_in(x, axis)]
    if split and split.ndim:
        return Tensors(cut(x, axis, sizes(split)))
    each = integer(one_size(split, "split"), "split", 1) if split else 1
    count_work(count := ir.pin(-(-size // each)))
    pieces = [x.sliced(axis, slice(n * each, (n + 1) * each)) for n in range(count)]
    return Tensors(pieces if split or keepdims else [piece.picked(axis, 0) for piece in pieces])


@operator("SequenceMap")
def _map(items: Tensors, *others: Any, body: Any) -> list[Tensors]:
    lists = [x if isinstance(x, Tensors) else [x] * len(items) for x in (items, *others)]
    if any(len(each) != len(items) for each in lists):
        raise BadValue(f"its sequences have lengths {[*map(len, lists)]}, but must have one")
    results = [body(*given) for given in zip(*lists, strict=True)]
    return [Tensors(each[n] for each in results) for n in range(len(body.body.outputs))]


@operator("Optional")
def _optional(x: Any = None, *, type: Any = None) -> Any:
    return Nothing() if x is None else x


@operator("OptionalHasElement")
def _has_element(x: Any = None) -> Value:
    return ir.constant(not (x is None or isinstance(x, Nothing)), bool)


@operator("OptionalGetElement")
def _element(x: Any) -> Any:
    if isinstance(x, Nothing):
        raise BadValue("the optional is empty")
    return x
