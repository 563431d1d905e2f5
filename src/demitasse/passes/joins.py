"""Joins and transpositions that copy nothing, because their pieces are made in place."""

from __future__ import annotations

import itertools
from collections import defaultdict
from dataclasses import replace
from typing import Any

from demitasse.ir.graph import Graph
from demitasse.ir.nodes import Node
from demitasse.ir.values import Value
from demitasse.jit.sizes import is_same
from demitasse.jit.trees import key_of
from demitasse.passes.views import copying
from demitasse.primitives.einsum import Einsum
from demitasse.primitives.epilogues import WithEpilogue
from demitasse.primitives.movement import Transpose
from demitasse.primitives.pieces import Concatenate
from demitasse.primitives.segments.gather_apply import Elementwise
from demitasse.primitives.windows.convolve import Convolve
from demitasse.primitives.windows.pools import MaxPool
from demitasse.primitives.windows.resample import Resample

#: These write to any strides.
_PLACEABLE = Convolve, Einsum, WithEpilogue, Concatenate, MaxPool, Elementwise, Resample, Transpose


class _Homes:
    """Slots that have become parts of others."""

    def __init__(self, graph: Graph) -> None:
        self._homes: dict[int, Value] = {}
        self._views: dict[int, list[Value]] = defaultdict(list)
        for node in graph.nodes:
            for value in filter(None, node.inputs):
                self._views[value.slot].append(value)
        placeable = [node for node in graph.nodes if isinstance(node.primitive, _PLACEABLE)]
        self._free = {x.slot for node in placeable for x in node.outputs}
        self._free -= {value.slot for value in graph.outputs}

    def of(self, value: Any) -> Any:
        while value and value.slot in self._homes:
            value = value.through(self._homes[value.slot])
        return value

    def move(self, slot: int, home: Value) -> bool:
        views: list[Any] = [x.through(home) for x in self._views[slot]]
        if is_possible := slot in self._free and all(views):
            self._homes[slot] = home
            self._views[home.slot] += [home, *views]  # That slot may move in its turn.
            self._free.remove(slot)
        return is_possible


def share_joins(graph: Graph) -> None:
    """Nodes then write to views, so only a pass that expects that can follow."""
    homes, copies = _Homes(graph), dict[int, list[Node]]()
    # The last join first, since in a dense block each earlier one is a part of it.
    for number, node in reversed(list(enumerate(graph.nodes))):
        if isinstance(node.primitive, Transpose):
            home = _turned_back(graph, node)
            if home and homes.move(node.inputs[0].slot, homes.of(home)):
                copies[number] = []
        if not isinstance(op := node.primitive, Concatenate):
            continue
        (whole,), pieces, copies[number] = node.outputs, node.inputs, []
        ends = list(itertools.accumulate([x.shape[op.axis] for x in pieces], initial=0))
        parts = [whole.narrowed(op.axis, *pair) for pair in itertools.pairwise(ends)]
        span = replace(homes.of(pieces[0]), shape=whole.shape, is_view=True)
        pairs = list(zip(pieces, parts, strict=True))
        is_there = whole.size and all(_is_at(homes.of(x), part.through(span)) for x, part in pairs)
        if is_there and homes.move(whole.slot, span):
            continue
        for piece, part in pairs:
            is_movable = graph.is_whole(piece) and piece.dtype == whole.dtype and piece.size
            if not (is_movable and homes.move(piece.slot, homes.of(part))):
                copies[number].append(copying(piece, part, node.origin))
    graph.nodes = [
        each._replace(
            inputs=list(map(homes.of, each.inputs)), outputs=list(map(homes.of, each.outputs))
        )
        for number, node in enumerate(graph.nodes)
        for each in copies.get(number, [node])
    ]


def _turned_back(graph: Graph, copy: Node) -> Value | None:
    """Where a copy puts the slot that it reads, if it only reorders axes and leaves the last."""
    (view,), (target,) = copy.inputs, copy.outputs
    view, whole = view.permuted(copy.primitive.axes), graph.slots[view.slot]
    if view.ndim != whole.ndim or view.ndim < 3:
        return None
    places = [key_of(pair) for pair in zip(view.shape, view.strides, strict=True)]
    wanted = [key_of(pair) for pair in zip(whole.shape, whole.strides, strict=True)]
    # Axes of size 1 can be alike, and then any of them will do.
    order = list[int]()
    for place in wanted:
        order += [n for n, each in enumerate(places) if each == place and n not in order][:1]
    is_kept = len(order) == view.ndim and order[-1] == view.ndim - 1 and whole.shape[-1] > 1
    return target.permuted(order) if is_kept and is_same(view.offset, 0) else None


def _is_at(value: Value, place: Value | None) -> bool:
    return place is not None and (value.elements, value.dtype) == (place.elements, place.dtype)
