"""A graph of ATen operators, cut into *regions* that we run and the operators between them."""

from __future__ import annotations

import logging
import operator
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from functools import cache, partial
from typing import Any

from torch.fx import Graph, GraphModule, Node, map_arg

from demitasse import passes
from demitasse.cuda.arrays import LateIndexError
from demitasse.errors import BadIndex, TooLarge
from demitasse.ir.source import SourceNode, follow
from demitasse.passes.folding import fold_constants
from demitasse.passes.gathers import fuse_gathers, share_sorts
from demitasse.passes.views import fold_views, own_outputs
from demitasse.runtime.compiler import Compiler
from demitasse.runtime.evaluator import EVALUATOR
from demitasse.runtime.staging import BuildOptions
from demitasse.torch.compiler.internals import FakeTensor, written_by
from demitasse.torch.compiler.joint import repeated
from demitasse.torch.compiler.table import Kind, device_of, example, is_on_gpu, kind_of, translated
from demitasse.torch.devices import DeviceRoute, Route, cuda

logger = logging.getLogger("demitasse.torch.compiler")

#: These cost nothing, so they are made wherever they are needed: in a region, or by PyTorch.
_LOOSE = Kind.VIEW, Kind.FREE
#: The others serve only the CPU's products and its native runs.
_FOR_GPUS = fold_views, fold_constants, fuse_gathers, share_sorts, own_outputs


def _name(node: Any) -> str:
    return str(getattr(node.target, "overloadpacket", node.target).__name__)


def _report(graph: Any) -> None:
    """The last pass. It changes nothing."""
    if logger.isEnabledFor(logging.INFO):
        kernels = [[x.kind for x in node.origin if x.kind != "getitem"] for node in graph.nodes]
        fused = Counter([" + ".join(kinds) for kinds in kernels if len(kinds) > 1])
        logger.info("fused: %s", _listed(fused))
        logger.debug("%s", graph)


def _listed(counts: Counter[str]) -> str:
    return (
        "; ".join(f"{name} ({n} times)" if n > 1 else name for name, n in counts.items())
        or "nothing"
    )


class Region:
    """It takes its tensors and then its sizes."""

    __name__ = "region"

    def __init__(
        self, nodes: Sequence[Node], inputs: Sequence[Node], outputs: Sequence[Node]
    ) -> None:
        self.inputs = sorted(inputs, key=lambda x: type(example(x)) is not FakeTensor)
        self.outputs, self._nodes, self._has_warned = outputs, nodes, False
        names = [x.name for x in self.inputs if type(example(x)) is FakeTensor]
        self._route: Route | DeviceRoute
        if is_on_gpu(graph := nodes[0].graph):
            options = BuildOptions(is_model=True, passes=(*_FOR_GPUS, _report))
            compilers = cache(partial(cuda().DeviceCompiler, options=options))
            self._route = DeviceRoute(compilers, (), self._traced, names, device_of(graph))
        else:
            options = BuildOptions(is_model=True, passes=(*passes.FOR_STEPS, _report))
            self._route = Route(Compiler(EVALUATOR, options), (), self._traced, names)

    def __call__(self, *given: Any) -> Any:
        count = len(self._route.names)
        try:
            return self._route.run(given[:count], given[count:])
        except (BadIndex, LateIndexError, TooLarge):
            raise
        except Exception as error:  # If the fault is the caller's, PyTorch words it.
            results = self._in_pytorch(given)
            if not self._has_warned:
                logger.warning("left to PyTorch: a region that failed with %r", error)
            self._has_warned = True
            return results

    def _traced(self, arrays: Sequence[Any], sizes: Sequence[int], _: Any) -> list[Any]:
        values = dict(zip([x.name for x in self.inputs], [*arrays, *sizes], strict=True))
        follow([*map(_source_node, self._nodes)], values)
        return [values[x.name] for x in self.outputs]

    def _in_pytorch(self, given: Sequence[Any]) -> list[Any]:
        values = dict(zip(self.inputs, given, strict=True))
        for node in self._nodes:
            args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
            values[node] = node.target(*args, **kwargs)  # type: ignore[operator]
        return [values[x] for x in self.outputs]


def _source_node(node: Node) -> SourceNode:
    inputs = node.all_input_nodes

    def define(*values: Any) -> list[Any]:
        return [translated(node, dict(zip(inputs, values, strict=True)).__getitem__)]

    return SourceNode(_name(node), node.name, tuple([x.name for x in inputs]), (node.name,), define)


def _levels(nodes: Iterable[Node]) -> dict[Node, int]:
    """PyTorch's nodes of each level run, in their order, and then our region of that level."""
    levels, ready, level = dict[Node, int](), dict[Node, int](), 0
    for node in nodes:
        kind, inputs = kind_of(node), node.all_input_nodes
        ready[node] = max([ready[x] for x in inputs], default=0)
        if kind is None:
            writes = bool(written_by(node))
            levels[node] = ready[node] = level = max(level + writes, ready[node])
        elif kind not in _LOOSE:
            levels[node] = levels[inputs[0]] if node.target is operator.getitem else level
            ready[node] = levels[node] + 1
    return levels


def _regions(nodes: Sequence[Node], levels: dict[Node, int]) -> dict[int, Region]:
    wanted, cheap, regions = defaultdict[int, set[Node]](set), repeated(nodes), {}

    def want(needed: Iterable[Node]) -> None:
        for node in needed:
            if kind_of(node) in _LOOSE:
                want(node.all_input_nodes)
            elif kind_of(node) is not None:
                wanted[levels[node]].add(node)

    want([x for node in nodes if kind_of(node) is None for x in node.all_input_nodes])
    for level in range(max(levels.values()), -1, -1):
        members, inputs, pending = set[Node](), set[Node](), [*wanted[level]]
        while pending:
            kind = kind_of(node := pending.pop())
            if kind is None or not (kind in _LOOSE or node in cheap or levels[node] == level):
                inputs.add(node)
            elif node not in members:
                members.add(node)
                pending += node.all_input_nodes
        want(inputs)
        if members:
            regions[level] = Region(*map(sorted, (members, inputs, wanted[level])))
    return regions


def lowered(module: GraphModule) -> GraphModule:
    """The same function, which calls regions."""
    nodes, graph, made = list(module.graph.nodes), Graph(), dict[Node, Node]()
    levels = _levels(nodes)
    regions, theirs = _regions(nodes, levels), [x for x in nodes if kind_of(x) is None]

    def outside(node: Node) -> Node:
        if node not in made:
            made[node] = graph.node_copy(node, outside)
        return made[node]

    def call_regions(before: float) -> None:
        for level in sorted(x for x in regions if x < before):
            region = regions.pop(level)
            results = graph.call_function(region, (*map(outside, region.inputs),))
            for number, node in enumerate(region.outputs):
                made[node] = graph.call_function(operator.getitem, (results, number))

    left = [x for x in theirs if x.op == "call_function" and x.target is not operator.getitem]
    logger.info("left to PyTorch: %s", _listed(Counter(map(_name, left))))
    for node in theirs:
        call_regions(levels[node] + (node.op == "output"))
        outside(node)
    return GraphModule(module, graph)
