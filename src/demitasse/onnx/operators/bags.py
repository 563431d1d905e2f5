"""The loops that PyTorch's two exporters write for `EmbeddingBag`, as one segment reduction.

As in PyTorch, the offsets must then rise from 0, and an empty bag gives zeros.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from demitasse import ir
from demitasse.ir.dtypes import INT64, is_float
from demitasse.ir.source import Tensors
from demitasse.ir.values import Value
from demitasse.kernels.formula import Formula
from demitasse.onnx.bodies import Closure
from demitasse.onnx.operators.common import along, from_the_start, mapped
from demitasse.onnx.patterns import (
    Found,
    Pattern,
    Producers,
    argument,
    branch,
    either,
    holds,
    node,
    number,
    outer,
)
from demitasse.onnx.registry import Stacked
from demitasse.onnx.tensors import FLOAT_CODES
from demitasse.ops.movement import take
from demitasse.ops.reductions import segment_reduce


def _on_axis(kind: str, x: Pattern, axis: int, **attributes: Any) -> Pattern:
    """Later opsets have the axes as an input."""
    as_input = node(kind, x, number(axis), **attributes)
    return either(as_input, node(kind, x, axes=[axis], **attributes))


def _scripted() -> Sequence[Pattern]:
    """The outputs of the body that the TorchScript exporter writes."""
    start, end = (
        _on_axis("Unsqueeze", node("Gather", outer(name), argument(0), axis=0), 0)
        for name in ("starts", "ends")
    )
    indices, weights = (
        node("Slice", outer(x), start, end, number(0)) for x in ("indices", "weights")
    )
    rows = node("Gather", outer("table"), indices, axis=0)
    rows = either(rows, node("Mul", rows, _on_axis("Unsqueeze", weights, 1)))
    ways = {x.lower(): _on_axis(f"Reduce{x}", rows, 0, keepdims=0) for x in ("Sum", "Mean", "Max")}
    return either(number(1), argument(1)), either(**ways)


def _exported(counts_first: bool) -> Sequence[Pattern]:
    """Those that `torch.export` leads to. It counts the bags itself, and treats the last apart."""
    place = node("Reshape", bag := argument(3 - counts_first), number(-1))
    after, beyond = node("Add", place, number(1)), node("Add", place, number(2))
    start, end = (
        node("Slice", outer("offsets"), *pair) for pair in ((place, after), (after, beyond))
    )
    # What follows from sizes that the file leaves open is computed within the body.
    size = either(outer("size"), node("Shape", outer("indices"), start=0, end=1))
    last = either(outer("last"), node("Sub", outer("count"), number(1)))
    rows, rest = (node("Slice", outer("rows"), start, stop) for stop in (end, size))
    is_last, left = node("Equal", bag, last), node("Sub", size, start)
    total = _on_axis("ReduceSum", rows, 0, keepdims=1)
    count = either(*(node("Cast", left, to=code) for code in FLOAT_CODES))
    last_mean = branch(node("Greater", left, number(0)), node("Div", total, count), total)
    reduced = either(
        sum=total,
        mean=branch(is_last, last_mean, _on_axis("ReduceMean", rows, 0, keepdims=1)),
        max=_on_axis("ReduceMax", branch(is_last, rest, rows), 0, keepdims=1),
    )
    row, following = (
        branch(node("Equal", start, end), outer("zeros"), reduced),
        node("Add", bag, number(1)),
    )
    carried = node("SequenceInsert", argument(2 + counts_first), row), following
    return node("Less", following, outer("count")), *carried[:: -1 if counts_first else 1]


_SCRIPTED, _EXPORTED = _scripted(), [_exported(False), _exported(True)]


def _match(body: Closure, patterns: Sequence[Pattern], inputs: int) -> Found:
    scope, found, outputs = Producers(body.body, body), Found(), body.body.outputs
    if (len(body.body.inputs), len(outputs)) != (inputs, len(patterns)):
        return {}
    pairs = zip(patterns, outputs, strict=True)
    return found if all(pattern(scope, name, found) for pattern, name in pairs) else {}


def _from_script(count: Value, body: Closure) -> Sequence[Any]:
    if not (found := _match(body, _SCRIPTED, 2)):
        return []
    starts, ends, table, indices = map(found.__getitem__, ("starts", "ends", "table", "indices"))
    weights = found.get("weights")
    if not (starts.ndim == indices.ndim == 1 and table.ndim == 2 and is_float(table.dtype)):
        return []
    if weights and (weights.shape, weights.dtype) != (indices.shape, table.dtype):
        return []
    offsets = replace(starts, shape=(ends.size + 1,), is_view=True)
    is_shifted = ends.elements == offsets.narrowed(0, 1, offsets.size).elements
    if not (is_shifted and ends.size and holds(count, ends.size)):
        return []
    rows = take(table, from_the_start(indices, table.shape[0]))
    if weights:
        rows = mapped(Formula.__mul__, None, [rows, along(weights, 0, 2)])
    return [segment_reduce(rows, found["choice"], offsets=offsets)]


def _from_export(carried: Sequence[Any], body: Closure) -> Sequence[Any]:
    """The two values that the loop carries come in either order."""
    counts_first = isinstance(carried[0], Value)
    items, first = carried[:: -1 if counts_first else 1]
    if items != Tensors() or not (isinstance(first, Value) and holds(first, 0)):
        return []
    if not (found := _match(body, _EXPORTED[counts_first], 4)):
        return []
    rows, offsets, zeros = found["rows"], found["offsets"], found["zeros"]
    if rows.ndim != 2 or offsets.ndim != 1 or not is_float(rows.dtype):
        return []
    if zeros.shape != (1, rows.shape[1]) or not ir.is_fixed(zeros) or ir.read(zeros).any():
        return []
    # With `include_last_offset`, the size has been appended to offsets that end with it.
    counts = [n for n in (offsets.size - 1, offsets.size - 2) if holds(found["count"], n)]
    if not (counts and (count := counts[0]) > 0):
        return []
    wanted = {"last": count - 1, "size": rows.shape[0]}
    if not all(holds(found[name], n) for name, n in wanted.items() if name in found):
        return []
    if "indices" in found and found["indices"].shape[:1] != rows.shape[:1]:
        return []
    bags = segment_reduce(rows, found["choice"], offsets=offsets.narrowed(0, 0, count + 1))
    results = Stacked(ir.reshape(bags, (count, 1, *bags.shape[1:]))), ir.constant(count, INT64)
    return results[:: -1 if counts_first else 1]


def as_bags(
    count: Value | None, going: Any, carried: Sequence[Any], body: Closure
) -> Sequence[Any]:
    """The outputs of the loop, or none if it is not such a one."""
    if going is None or not holds(going, 1):
        return []
    if count is None:
        return _from_export(carried, body) if len(carried) == 2 else []
    return [] if carried else _from_script(count, body)
