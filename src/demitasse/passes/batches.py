"""A large batch goes through several layers a few items at a time, so that it stays in cache."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from demitasse.ir.control import Enter
from demitasse.ir.graph import Graph, together
from demitasse.ir.nodes import Node
from demitasse.ir.spec import Cost, Spec, total
from demitasse.ir.values import Value
from demitasse.jit import target
from demitasse.jit.sizes import exceeds, is_same, maximum, minimum, terms_of
from demitasse.passes.control import block
from demitasse.primitives.epilogues import WithEpilogue
from demitasse.primitives.segments.gather_apply import Elementwise
from demitasse.primitives.windows.convolve import Convolve
from demitasse.primitives.windows.pools import MaxPool
from demitasse.primitives.windows.resample import Resample

#: The arrays of one node should fit in so many second-level caches: a share of the last level.
_CACHES = 16
#: Beyond this, launching the parts would cost more than they save.
_MOST_PARTS = 64
#: Each part reads the weights again, so an item must be so many times their size.
_WEIGHT_SHARE = 8


def _for_items(op: Any, count: int) -> Any:
    """The operator for a batch of another size, or None unless it treats each item apart."""
    if isinstance(op, WithEpilogue):
        return (inner := _for_items(op.op, count)) and replace(op, op=inner)
    if isinstance(op, Convolve) and op.result != "w":
        return op._replace(counts=(count, *op.counts[1:]))
    if isinstance(op, Elementwise) and op.out.shape:
        return replace(op, out=Spec((count, *op.out.shape[1:]), op.out.dtype))
    return op if isinstance(op, MaxPool | Resample) else None


def _batched(node: Node) -> list[int]:
    """The places, among its inputs and then its outputs, of the arrays that have the batch."""
    op, items = node.primitive, node.outputs[0].shape[0]
    op = op.op if isinstance(op, WithEpilogue) else op
    shared = (int(op.result == "y"), 2) if isinstance(op, Convolve) else ()
    arrays = enumerate([*node.inputs, *node.outputs])
    return [n for n, x in arrays if n not in shared and x.shape[0] == items]


def _bytes(node: Node) -> int:
    arrays = [*node.inputs, *node.outputs]
    return sum(arrays[n].nbytes for n in _batched(node))


def _largest(sizes: Iterable[int]) -> int:
    """By halves, since a long chain of expressions would be too deep to compile."""
    distinct = list({terms_of(size): size for size in sizes}.values())
    return maximum(
        *distinct if len(distinct) < 3 else map(_largest, (distinct[::2], distinct[1::2]))
    )


def _is_by_item(graph: Graph, x: Value) -> bool:
    """Each item of the view lies within the same item of its slot."""
    whole = graph.slots[x.slot]
    if (x.shape[:1], x.strides[:1]) != (whole.shape[:1], whole.strides[:1]):
        return False
    spans = [(size - 1) * step for size, step in zip(x.shape[1:], x.strides[1:], strict=True)]
    return minimum(*spans, whole.strides[0] - 1 - x.offset - sum(spans)) >= 0


def _is_splittable(node: Node) -> bool:
    """It adds no guard."""
    return _for_items(node.primitive, 1) is not None and not is_same(node.outputs[0].shape[0], 1)


def _items_to_split(graph: Graph, node: Node, written: set[int], room: int) -> int:
    """The size of its batch, or 0 if the node should stay whole."""
    if not _is_splittable(node) or _bytes(node) <= room // 2:
        return 0
    places, items = _batched(node), node.outputs[0].shape[0]
    arrays = [(n, x) for n, x in enumerate([*node.inputs, *node.outputs]) if x]
    if _WEIGHT_SHARE * sum(x.nbytes for n, x in arrays if n not in places) > _bytes(node) // items:
        return 0
    made = [(n, x) for n, x in arrays if x.slot in written]
    return items * all(n in places and _is_by_item(graph, x) for n, x in made)


def split_batches(graph: Graph) -> None:
    """An array that only such a run of nodes uses is never there whole."""
    room, nodes = _CACHES * target.host().l2_bytes, list[Node]()
    pairs = [x for x in itertools.pairwise(graph.nodes) if all(map(_is_splittable, x))]
    # All batches that are too small to split, or have one item, fall under this one guard.
    excesses = [
        minimum(node.outputs[0].shape[0] - 1, sum(x.nbytes for x in node.values) - room)
        for node in {id(node): node for pair in pairs for node in pair}.values()
    ]
    if _largest([0, *excesses]) <= 0:
        return
    written = {x.slot for node in graph.nodes for x in node.outputs}
    users: dict[int, set[int]] = defaultdict(set, {x.slot: {0} for x in graph.outputs})
    for node in graph.nodes:
        for x in node.values:
            users[x.slot].add(id(node))
    for items, group in itertools.groupby(
        graph.nodes, lambda x: _items_to_split(graph, x, written, room)
    ):
        run = list(group)
        if len(run) < 2 or items <= 1 or (most := _largest(map(_bytes, run))) <= room:
            nodes += run
            continue
        each = maximum(items * room // most, -(-items // _MOST_PARTS))
        inner = {x.slot for node in run for x in node.outputs if users[x.slot] <= {*map(id, run)}}
        whole, rest = divmod(items, each)
        nodes += _parts(graph, run, inner, 0, each, whole)
        if not is_same(rest, 0):
            nodes += _parts(graph, run, inner, items - rest, maximum(rest, 1), exceeds(rest, 0))
    graph.nodes = nodes


def _parts(
    graph: Graph, run: Sequence[Node], inner: set[int], start: int, each: int, count: int
) -> list[Node]:
    """A loop over `count` parts of `each` items."""
    wholes, turn = [graph.slots[slot] for slot in sorted(inner)], graph.scope.counter()
    slots = {x.slot: graph.new((each, *x.shape[1:]), x.dtype).slot for x in wholes}

    def narrowed(x: Value) -> Value:
        offset = x.offset + (0 if x.slot in slots else (start + turn * each) * x.strides[0])
        return Value(
            slots.get(x.slot, x.slot), (each, *x.shape[1:]), x.dtype, x.strides, offset, True
        )

    nodes: list[Any] = []
    for node in run:
        places, arity = _batched(node), len(node.inputs)
        arrays = [
            narrowed(x) if n in places else x for n, x in enumerate([*node.inputs, *node.outputs])
        ]
        op = _for_items(node.primitive, each)
        nodes.append(Node(op, arrays[:arity], arrays[arity:], origin=node.origin))
    work = Cost(total(*[node.cost().flops for node in nodes]) * count)  # type: ignore[operator]
    return block(Enter(turn, count, None, work), nodes, {*slots.values()}, together(*run))
