"""Rewrites of PyTorch's own graphs. A *joint* one holds the forward pass and then the backward."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Graph, Node

from demitasse.passes.gathers import NARROW
from demitasse.torch.compiler import internals
from demitasse.torch.compiler.dense import seeded_dropout
from demitasse.torch.compiler.indexing import softmax_by_ids
from demitasse.torch.compiler.table import Kind, example, is_on_gpu, is_plain, is_surely, kind_of

aten = torch.ops.aten
_SAME = aten.detach.default, aten.alias.default
_FILLS = {aten.new_zeros.default: [0], aten.new_ones.default: [1], aten.new_full.default: []}
_ON_CPU: Any = {"device": torch.device("cpu")}
_RESHAPES = aten.view.default, aten.expand.default, aten.unsqueeze.default


def _written(nodes: Sequence[Node]) -> set[Node]:
    """The tensors that the graph changes in place, and all that share their memory."""
    changed = {internals.memory_of(x) for node in nodes for x in internals.written_by(node)}
    return {x for x in nodes if internals.memory_of(x) in changed} if changed else set()


def repeated(nodes: Sequence[Node]) -> set[Node]:
    """Those that each of their readers should compute again, as they fuse with it.

    They are gathers, and formulas of gathered rows unless those are narrow and read a stored array.
    """
    #: For each, the arrays as large as itself that it reads.
    stored, unsafe = dict[Node, set[Node]](), _written(nodes)
    for node in nodes:
        kind, inputs = kind_of(node), node.all_input_nodes
        if unsafe.intersection(inputs):
            continue
        if kind is Kind.GATHER:
            stored[node] = set()
        elif kind is Kind.VIEW and inputs[0] in stored:
            stored[node] = stored[inputs[0]]
        elif kind is Kind.POINTWISE and stored.keys() & inputs:
            shape = example(node).shape
            large = [x for x in inputs if x in stored or _has_shape(x, shape)]
            reads = set[Node]().union(*[stored.get(x, {x}) for x in large])
            if len(reads) <= (0 if is_surely(math.prod(shape[1:]) <= NARROW) else 1):
                stored[node] = reads
    return {*stored}


def _has_shape(node: Node, shape: Any) -> bool:
    own = getattr(example(node), "shape", ())
    return len(own) == len(shape) and all(map(is_surely, map(lambda a, b: a == b, own, shape)))


def _forward(graph: Any, outputs: int | None) -> set[Node]:
    """The nodes that the first outputs need."""
    pending, found = [*graph.output_node().args[0][:outputs]], set[Node]()
    while pending:
        if isinstance(node := pending.pop(), Node) and node not in found:
            found.add(node)
            pending += node.all_input_nodes
    return found


def repeat_in_backward(graph: Graph, outputs: int) -> None:
    """The backward pass gets its own copies of nodes whose results are not worth saving."""
    nodes, needed = list(graph.nodes), _forward(graph, outputs)
    last = max(n for n, x in enumerate(nodes) if x in needed or internals.is_forward(x) or not n)
    written, forward = _written(nodes), nodes[: last + 1]
    cheap = repeated(nodes).intersection(forward)
    for node in forward:
        is_view = kind_of(node) is Kind.VIEW and node not in written
        if is_view or _is(node, aten.full.default) or _is_needless_copy(node):
            cheap.add(node)
    copies: dict[Node, Node] = {}

    def copy(node: Node) -> Node:
        if node in cheap and node not in copies:
            copies[node] = internals.copy_for_backward(node, copy)
        return copies.get(node, node)

    for node in nodes[last + 1 : -1]:
        with graph.inserting_before(node):
            for each in node.all_input_nodes:
                node.replace_input_with(each, copy(each))


def _is_needless_copy(node: Any) -> bool:
    """Of a result that no one outside the graph can change."""
    if not _is(node, aten.clone.default) or kind_of(source := node.args[0]) in (None, Kind.VIEW):
        return False
    return all(
        x.op != "output" and (kind_of(x) is not Kind.VIEW or x.target in _SAME)
        for x in source.users
    )


def _source(node: Any, through: Any = _SAME) -> Any:
    while isinstance(node, Node) and node.target in through:
        node = node.args[0]
    return node


def _is(node: Any, *targets: Any) -> bool:
    return isinstance(node, Node) and node.target in targets and kind_of(node) is not None


def _by_ids(node: Any) -> tuple[int, Node] | None:
    """The axis of a gather or a scatter of whole slices, and its line of ids."""
    index, axis = node.args[2], node.args[1] % example(node).ndim
    ids, rows = _source(index, _RESHAPES), example(index).shape[axis % example(index).ndim]
    return (axis, ids) if _has_shape(ids, [rows]) else None


def _are_same(a: Any, b: Any) -> bool:
    """Two nodes that take one view of one array count as the same."""
    if isinstance(a, tuple | list) and isinstance(b, tuple | list):
        return len(a) == len(b) and all(map(_are_same, a, b))
    if not (isinstance(a, Node) and isinstance(b, Node)) or a is b:
        return bool(a == b)
    return kind_of(a) is Kind.VIEW and a.target is b.target and _are_same(a.args, b.args)


def simplify(graph: Graph, outputs: int | None = None) -> None:
    """The forward pass gives the first `outputs`."""
    for node in list(graph.nodes):
        if node.target in _FILLS and example(node.args[0]).layout is torch.strided:
            # It reads only the dtype and device of its first argument, which need not be stored.
            made = example(node)
            node.args = *node.args[1:], *_FILLS[node.target]
            node.target, node.kwargs = (
                aten.full.default,
                {"dtype": made.dtype, "device": made.device},
            )
        elif node.target is aten.native_batch_norm_backward.default and node.args[7]:
            node.args = *node.args[:3], None, None, *node.args[5:]  # Running statistics, unread.
        elif _is(node, aten.t.default) and _is(inner := node.args[0], aten.t.default):
            product = inner.args[0]
            if _is(product, aten.mm.default) and len(product.users) == len(inner.users) == 1:
                node.replace_all_uses_with(product)
    forward = {*_forward(graph, outputs), graph.output_node()}
    for quotient in graph.find_nodes(op="call_function", target=aten.div.Tensor):
        if quotient in forward and _is(quotient, aten.div.Tensor):
            _fuse_softmax(quotient, forward)
    graph.eliminate_dead_code(lambda node: kind_of(node) is None)


def _fuse_softmax(quotient: Any, forward: set[Node]) -> None:
    """`e / sums(e)[ids]`, where `e = exp(x - maxima(x)[ids])`, becomes one operator.

    Another number in place of the maxima changes no gradient. With the log of the sum of `exp(x)`,
    `e` is the softmax and the divisor is 1, so the backward pass holds as it is.
    """
    (powers, divisor), gathers = quotient.args, (aten.index_select.default, aten.gather.default)
    if not (_is(powers, aten.exp.default) and _is(divisor, *gathers)):
        return
    gap, sums = powers.args[0], (padded := divisor.args[0])
    if _is(padded, aten.add.Tensor) and type(padded.args[1]) is float and not padded.kwargs:
        sums = padded.args[0] if 1 + padded.args[1] == 1 else None
    if not (_is(sums, aten.scatter_add.default) and _is(gap, aten.sub.Tensor) and not gap.kwargs):
        return
    (x, peak), zeros, shape = gap.args, sums.args[0], example(powers).shape
    if not (_is(peak, *gathers) and _is(peaks := peak.args[0], aten.scatter_reduce.two)):
        return
    lines = [*map(_by_ids, (peak, peaks, sums, divisor))]
    conditions = (
        (peaks.args[4], peaks.kwargs.get("include_self")) == ("amax", False),
        _source(peaks.args[3]) is _source(x) and sums.args[3] is powers,
        _is(zeros, aten.full.default) and zeros.args[1] == 0,
        _has_shape(peaks, example(sums).shape),
        all(line and _are_same(lines[0], line) for line in lines),
        {*powers.users} & forward == {quotient, sums},
        all(len({*y.users} & forward) == 1 for y in (sums, padded, divisor)),
        all(y.target is aten.div.Tensor and y.args[0] is not divisor for y in divisor.users),
    )
    if all(conditions) and all(_has_shape(y.args[0], shape) for y in divisor.users):
        powers.target, powers.args = softmax_by_ids, (x, *(lines[0] or ()), peaks.args[0])
        for user in list(divisor.users):
            user.target, user.args = aten.clone.default, user.args[:1]


def _is_dropout(node: Any) -> bool:
    if node.target is not aten.native_dropout.default or node.args[2] is False:
        return False
    chance = node.args[1]
    return type(chance) is float and 0 < chance < 1 and is_plain(node) and example(node)[0].ndim


def seed_dropouts(graph: Graph) -> None:
    """One draw from PyTorch's generator gives every dropout its seed."""
    found: list[Any] = [] if is_on_gpu(graph) else [*filter(_is_dropout, graph.nodes)]
    if found:
        with graph.inserting_before(found[0]):
            seeds = graph.call_function(aten.randint.default, (1 << 62, [len(found)]), _ON_CPU)
        seeds.meta["val"] = example(found[0].args[0]).new_empty(len(found), dtype=torch.int64)
    for number, node in enumerate(found):
        node.target, node.args = seeded_dropout, (*node.args[:2], seeds, number)
