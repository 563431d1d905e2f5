"""Gathers, formulas of the gathered rows and reductions of those become one kernel.

So a graph net stores no message for each edge. A wide formula is computed again by each reader.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from demitasse.ir.dtypes import FLOAT32, FLOAT64, working
from demitasse.ir.graph import Graph, together
from demitasse.ir.nodes import Node
from demitasse.ir.ragged import HAS_ROWS, Grouping, IndexBounds, Ragged
from demitasse.ir.spec import Spec
from demitasse.ir.values import Value
from demitasse.jit.sizes import terms_of, varies
from demitasse.jit.types import Type, type_of
from demitasse.kernels import formula as f
from demitasse.kernels.cpu.operands import POSITION, SEGMENT
from demitasse.kernels.formula import Formula
from demitasse.primitives.segments.broadcast import Gather
from demitasse.primitives.segments.gather_apply import Elementwise, GatherApplyReduce, Source
from demitasse.primitives.segments.reduce import Reduce
from demitasse.primitives.segments.softmax import Softmax
from demitasse.primitives.segments.sorting import SortIds

#: These keep a formula quick to compile.
_MOST_STEPS, _MOST_OPERANDS = 160, 12
#: Rows of no more elements cost less to store than to compute again.
NARROW = 16


class _Read(NamedTuple):
    """An array's own rows, or those that some indices name."""

    array: Value
    indices: Value | None = None

    @property
    def key(self) -> Any:
        return self.array.elements, self.indices and self.indices.elements


class _Terms(NamedTuple):
    """What a slot holds, as a formula."""

    formula: Formula
    reads: Sequence[_Read]
    #: None for a bare gather.
    type: Type | None
    nodes: Sequence[Node]
    #: That of the formula. The slot may have fewer axes.
    shape: Sequence[int]

    @property
    def gathers(self) -> bool:
        return any(read.indices for read in self.reads)


def fuse_gathers(graph: Graph) -> None:
    if any(node.in_place for node in graph.nodes):
        return
    readers, known = defaultdict[int, list[Any]](list), dict[int, _Terms]()
    for node in graph.nodes:
        for slot in {x.slot for x in node.inputs if x}:
            readers[slot].append(node if _can_absorb(node) else None)
    for value in graph.outputs:
        readers[value.slot].append(None)

    nodes = list[Node]()
    for node in graph.nodes:
        op, made = node.primitive, [node]
        if isinstance(op, Gather) and op.axis == 0 and op.grouping.ignore_id is None:
            read, (out,) = _Read(*node.inputs[:2]), node.outputs
            known[out.slot] = _Terms(f.operand(0), [read], None, [node], out.shape)
        elif _can_absorb(node):
            made = [node := _with_split_axes(node, known)]
            (out,), terms = node.outputs, _absorbing(node, known)
            if _sums_rows(op):
                made = _summed_rows(graph, node, terms) if terms.gathers else made
            elif len(terms.nodes) > 1:
                made = [_node(node, terms)]
            is_exact = out.dtype.kind == "b" or type_of(out.dtype) is terms.type
            users = readers[out.slot]
            pays = len(users) == 1 or (terms.gathers and _is_worth_repeating(terms, out))
            if isinstance(op, Elementwise) and is_exact and all(users) and pays:
                known[out.slot] = terms
        nodes += made
    graph.nodes = nodes


def _sums_rows(op: Any) -> bool:
    return isinstance(op, Reduce) and op.grouping.is_whole and op.axis == 0


def _summed_rows(graph: Graph, node: Node, terms: _Terms) -> list[Node]:
    """Such as the gradient of a weight that all edges share. Any other axes are summed after."""
    op = node.primitive
    if op.span == 1:
        return [_node(node, terms)]
    rows = graph.node(op._replace(span=1), node.inputs, node.origin)
    rest = [*rows.outputs, *node.inputs[1:]]
    return [_node(rows, terms), node._replace(primitive=op._replace(span=op.span - 1), inputs=rest)]


def _is_wide(shape: Sequence[int]) -> bool:
    return varies(width := math.prod(shape[1:])) or width > NARROW


def _is_worth_repeating(terms: _Terms, out: Value) -> bool:
    stored = [x for x, indices in terms.reads if not indices and x.shape == out.shape]
    return _is_wide(out.shape) and len(stored) <= 2


def _can_absorb(node: Node) -> bool:
    op = node.primitive
    if not isinstance(op, Reduce):
        return isinstance(op, Elementwise)
    data, weights, _, *others = node.inputs
    if weights or any(others) or op.packing or data.dtype not in (FLOAT32, FLOAT64):
        return False
    if node.outputs[0].dtype != data.dtype:
        return False
    if op.grouping.is_whole:
        return op.options.reduce == "sum" and op.span > 0 and not node.inputs[2] and op.fill is None
    is_plain = op.grouping.kind == "ids" and op.grouping.ignore_id is None and op.axis == 0
    return is_plain and op.options.reduce in ("sum", "max", "min")


def _with_split_axes(node: Node, known: dict[int, _Terms]) -> Node:
    """In the shape of a formula that it reads flattened, such as one with an axis of heads."""
    op, (out,) = node.primitive, node.outputs
    is_formula = isinstance(op, Elementwise)
    if not (is_formula or (op.axis, op.span) == (0, 1)):
        return node
    shape = (out if is_formula else node.inputs[0]).shape
    for x in node.inputs[: None if is_formula else 1]:
        terms = known.get(x.slot)
        if not (terms and len(terms.shape) > len(shape) > 1 and x.shape == shape):
            continue
        fine = (*terms.shape,)
        if _seen(terms, x, shape) is not None or x.offset or not x.is_contiguous:
            continue
        if fine[0] != shape[0] or math.prod(fine[1:]) != math.prod(shape[1:]):
            continue
        rows = out.shape[: out.ndim - len(shape) + 1]
        split = replace(Value.filling(out.slot, (*rows, *fine[1:]), out.dtype), is_view=True)
        if not is_formula:
            return node._replace(inputs=[x.reshaped(fine), *node.inputs[1:]], outputs=[split])
        if all(views := [y.broadcast(shape).reshaped(fine) for y in node.inputs]):
            inputs = [y.unrepeated() for y in views if y]
            return Node(replace(op, out=Spec(fine, out.dtype)), inputs, [split], node.origin)
    return node


def _absorbing(node: Node, known: dict[int, _Terms]) -> _Terms:
    """The formula that a node computes or reduces, with those of its inputs in it."""
    op, reads, leaves, nodes = node.primitive, dict[Any, _Read](), [], [node]
    if isinstance(op, Elementwise):
        formula, type, inputs, shape = op.formula, op.type, node.inputs, node.outputs[0].shape
    else:
        formula, inputs = f.operand(0), node.inputs[:1]
        type, shape = working(inputs[0].dtype), inputs[0].shape
    room = _MOST_STEPS - len(formula.steps())
    for place, x in enumerate(inputs):
        terms, seen = known.get(x.slot), None
        if terms and terms.type in (None, type):
            length = len(terms.formula.steps())
            fits = len({*reads, *[y.key for y in terms.reads]}) + len(inputs[place + 1 :])
            if length <= room and fits <= _MOST_OPERANDS:
                seen = _seen(terms, x, shape)
        if terms and seen is not None:
            room, nodes = room - length, [*terms.nodes, *nodes]
        else:
            terms, seen = None, [_Read(x)]
        reads |= {read.key: read for read in seen}
        operands = [f.operand([*reads].index(read.key)) for read in seen]
        leaf = terms.formula.replace(dict(enumerate(operands))) if terms else operands[0]
        leaves.append(f.where(f.same(leaf, 0), 0, 1) if terms and x.dtype.kind == "b" else leaf)
    unique = [*{id(each): each for each in nodes}.values()]
    formula = formula.replace(dict(enumerate(leaves)))
    return _Terms(formula, [*reads.values()], type, unique, shape)


def _seen(terms: _Terms, view: Value, shape: Sequence[int]) -> list[_Read] | None:
    """The same view of each operand, if it keeps the rows and no formula would be repeated."""
    whole = Value.filling(view.slot, (*terms.shape,), view.dtype)
    if not whole.shape or not view.shape or view.shape[0] != shape[0]:
        return None
    is_repeated = any(step == 0 for n, step in zip(view.shape, view.strides, strict=True) if n != 1)
    if terms.type is not None and (is_repeated or view.shape != tuple(shape)):
        return None
    if view.elements == whole.elements:
        return [*terms.reads]
    if view.shape[0] != whole.shape[0] or view.strides[0] != whole.strides[0]:
        return None
    found = []
    for array, indices in terms.reads:
        size, unit, step = view.dtype.itemsize, array.dtype.itemsize, array.strides[0]
        strides = tuple([x // size * unit for x in view.strides[1:]])
        row = Value(0, view.shape[1:], array.dtype, strides, view.offset // size * unit, True)
        base = replace(array, shape=array.shape[1:], strides=array.strides[1:], is_view=True)
        if (moved := row.through(base.broadcast(whole.shape[1:]))) is None:
            return None
        sizes = moved.unrepeated().shape
        moved = replace(moved, shape=(array.shape[0], *sizes), strides=(step, *moved.strides))
        found.append(_Read(moved, indices))
    return found


def _node(node: Node, terms: _Terms) -> Node:
    op, (out,), origin = node.primitive, node.outputs, together(*terms.nodes)
    arrays, reducer, fill = [read.array for read in terms.reads], None, None
    shape, grouping, ids = out.shape, Grouping("even", 1), None
    if isinstance(op, Elementwise):
        if not terms.gathers:
            return Node(replace(op, formula=terms.formula), arrays, [out], origin)
    elif op.grouping.is_whole and not _sums_rows(op):
        shape = node.inputs[0].shape
        kept = (*shape[: op.axis], *[1] * op.span, *shape[op.axis + op.span :])
        out = Value.filling(out.slot, kept, out.dtype)
        out.is_view = True
    else:
        shape, grouping, ids = node.inputs[0].shape, op.ragged(node.inputs).grouping, node.inputs[2]
        reducer = op.options.reduce
        fill = None if reducer == "sum" and op.fill is None else op.empty_value(out.dtype)

    links: list[tuple[Value, int]] = []

    def source(array: Value, indices: Value | None) -> Source:
        if indices is None:
            return Source(POSITION)
        rows = array.shape[0]
        if ids and indices.elements == ids.elements and rows == grouping.count:
            return Source(SEGMENT)
        for number, (other, bound) in enumerate(links):
            if other.elements == indices.elements and bound == rows:
                return Source(str(number))
        links.append((indices, rows))
        return Source(str(len(links) - 1))

    sources = tuple([source(*read) for read in terms.reads])
    bounds = [IndexBounds("indices", rows, None, "data" + HAS_ROWS) for _, rows in links]
    ragged = Ragged(tuple(shape), 0, 1, grouping, tuple(bounds))
    type, spec = terms.type or working(out.dtype), Spec(out.shape, out.dtype)
    fused = GatherApplyReduce(terms.formula, sources, ragged, type, reducer, spec, fill)
    return Node(fused, [*arrays, ids, None, None, *[x for x, _ in links]], [out], origin)


def share_sorts(graph: Graph) -> None:
    """Nodes that would each sort the same ids get them sorted once."""
    groups = defaultdict[Any, list[tuple[int, int, Ragged]]](list)
    for number, node in enumerate(graph.nodes):
        if found := _sorting(node):
            ids, count = node.inputs[found[0]], found[1].segments
            groups[ids.elements, terms_of(count)].append((number, *found))
    sorts = {}
    for members in filter(lambda members: len(members) > 1, groups.values()):
        first, place, ragged = members[0]
        ids, origin = graph.nodes[first].inputs[place], graph.nodes[first].origin
        sorts[first] = graph.node(SortIds(Ragged(ids.shape, 0, 1, ragged.grouping)), [ids], origin)
        grouping = Grouping("segments", ragged.segments, None, ragged.rows)
        for number, place, ragged in members:
            op, inputs = graph.nodes[number].primitive, [*graph.nodes[number].inputs]
            inputs[place + 1 : place + 3] = sorts[first].outputs
            if isinstance(op, GatherApplyReduce):
                op = op._replace(ragged=ragged._replace(grouping=grouping))
            else:
                op = op._replace(grouping=grouping)
            graph.nodes[number] = graph.nodes[number]._replace(primitive=op, inputs=inputs)
    graph.nodes = [x for n, node in enumerate(graph.nodes) for x in (sorts.get(n), node) if x]


def _sorting(node: Node) -> tuple[int, Ragged] | None:
    """The place of the ids among its inputs, and its rows, if it is likely to sort them."""
    op = node.primitive
    if isinstance(op, GatherApplyReduce) and op.reducer:
        place, ragged, must = len(op.sources), op.ragged, op.formula.is_costly
    elif isinstance(op, Reduce | Softmax):
        must = isinstance(op, Softmax)
        place, ragged = 2 - must, op.ragged(node.inputs)
    else:
        return None
    is_plain = ragged.grouping.kind == "ids" and ragged.grouping.ignore_id is None
    return (place, ragged) if is_plain and (must or _is_wide((1, *ragged.kept))) else None
