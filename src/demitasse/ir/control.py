"""Loops and branches whose bodies are traced once, and hold nothing but kernels."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from demitasse.ir import context as ir
from demitasse.ir.dtypes import DType
from demitasse.ir.graph import needed_by
from demitasse.ir.nodes import Copy, Empty, HostCall, Node, SizeArray
from demitasse.ir.primitive import Arrays, Movement
from demitasse.ir.spec import Cost, Spec, total
from demitasse.ir.tracer import Unknown
from demitasse.ir.values import Value

#: From what is carried and a slice of each scanned array, the next carries and what to stack.
Step: TypeAlias = Callable[[Sequence[Value], Sequence[Value]], tuple[Arrays, Arrays]]


@dataclass(frozen=True, eq=False)
class Body:
    """A function of whole slots. Its numbers for them mean nothing outside it."""

    inputs: Sequence[Value]
    nodes: Sequence[Node]
    outputs: Sequence[Value]

    def inlined(
        self, values: Sequence[Value], new: Callable[[Sequence[int], DType], Value]
    ) -> tuple[list[Node], list[Value]]:
        """Its nodes and its outputs for some inputs, in new slots."""
        wholes = [*self.inputs, *(x for node in self.nodes for x in node.outputs)]
        slots = {x.slot: new(x.shape, x.dtype).slot for x in wholes}

        def moved(arrays: Arrays) -> list[Any]:
            return [x and replace(x, slot=slots[x.slot]) for x in arrays]

        pairs = zip(values, moved(self.inputs), strict=True)
        nodes = [Node(Copy(is_lazy=True), [value], [own]) for value, own in pairs]
        nodes += [x._replace(inputs=moved(x.inputs), outputs=moved(x.outputs)) for x in self.nodes]
        return nodes, moved(self.outputs)

    def __call__(self, *values: Value) -> list[Value]:
        nodes, outputs = self.inlined(values, ir.tracer().new)
        for node in nodes:
            ir.tracer().add(node)
        return outputs

    def cost(self) -> Cost:
        costs = [node.cost() for node in self.nodes if node.has_kernel]
        return Cost(*map(total, Cost(), Cost(), *costs))


@dataclass(frozen=True, eq=False)
class Scan(Movement):
    """Inputs: what is carried, the arrays that are scanned, and what the body captures.

    Outputs: the last carries, and the body's further outputs of all turns, on a new first axis.
    """

    body: Body
    count: int
    carried: int
    scanned: int

    def parts(self, inputs: Arrays) -> tuple[Arrays, Arrays, Arrays]:
        end = self.carried + self.scanned
        return inputs[: self.carried], inputs[self.carried : end], inputs[end:]

    def shapes(self, inputs: Arrays) -> Sequence[Spec]:
        outputs = enumerate(self.body.outputs)
        return [Spec((self.count,) * (n >= self.carried) + x.shape, x.dtype) for n, x in outputs]

    def cost(self, inputs: Arrays) -> Cost:
        *work, parameters = self.body.cost()
        return Cost(*[None if x is None else x * self.count for x in work], parameters)  # type: ignore[call-arg]


@dataclass(frozen=True, eq=False)
class While(Scan):
    """It stacks nothing, and stops early once the first carry, which is one bool, is false."""

    def cost(self, inputs: Arrays) -> Cost:
        return Cost(None, None, None)


@dataclass(frozen=True, eq=False)
class Cond(Movement):
    """Inputs: one bool, and what each body captures in turn."""

    yes: Body
    no: Body

    def shapes(self, inputs: Arrays) -> Sequence[Spec]:
        return [Spec(x.shape, x.dtype) for x in self.yes.outputs]

    def cost(self, inputs: Arrays) -> Cost:
        return Cost(None, None, None)


@dataclass(frozen=True)
class Enter(Movement):
    """After the last passes: the nodes up to the matching `Leave` run `count` times.

    Both nodes read each slot that must last through all turns.
    """

    counter: Any
    count: int
    #: Unless it is None, a turn starts only if the first input, which is one bool, equals it.
    wanted: bool | None
    work: Cost

    def cost(self, inputs: Arrays) -> Cost:
        return self.work


@dataclass(frozen=True)
class Leave(Movement):
    pass


def traced(function: Callable[..., Arrays], specs: Sequence[Any]) -> tuple[Body, list[Value]]:
    """A body, and the values that it takes after its own. If it needs Python, `Unknown`."""
    tracer = ir.tracer()
    with tracer.apart() as found:
        inputs = [tracer.new(x.shape, x.dtype) for x in specs]
        outputs = function(*inputs)
    if not all(isinstance(x, Value) for x in outputs):
        raise Unknown
    inner, before = {x.slot for x in inputs}, list[Node]()
    nodes: list[Node] = []
    for node in needed_by(found, outputs):
        is_free = bool(node.outputs) and all(x is None or x.slot not in inner for x in node.inputs)
        if is_free and all(map(tracer.is_fixed, node.outputs)):
            before.append(node)
        elif node.in_place or any(x.dtype.hasobject for x in node.values):
            raise Unknown
        elif type(node.primitive) is SizeArray:
            before.append(node)
        elif isinstance(node.primitive, HostCall | Empty):
            raise Unknown
        else:
            nodes.append(node)
            inner.update(x.slot for x in node.outputs)
    if any(x.dtype.hasobject for x in (*inputs, *outputs)):
        raise Unknown
    for node in before:  # A fault in a constant must not fail the runs that never reach it.
        if all(tracer.is_fixed(x) and x.size <= 1024 for x in node.values):
            tracer.compute(node.outputs[0])
    tracer.graph.nodes += [node._replace(origin=tuple(tracer.within[:1])) for node in before]
    captured: dict[Value, Value] = {}

    def own(x: Any) -> Any:
        if x is not None and x.slot not in inner and x not in captured:
            captured[x] = tracer.new(x.shape, x.dtype)
        return captured.get(x, x)

    nodes = [node._replace(inputs=list(map(own, node.inputs))) for node in nodes]
    outputs = list(map(own, outputs))
    return Body([*inputs, *captured.values()], nodes, outputs), list(captured)


def _are_alike(ours: Sequence[Value], theirs: Sequence[Value]) -> bool:
    return [(x.dtype, x.shape) for x in ours] == [(x.dtype, x.shape) for x in theirs]


def scan(
    step: Step, carried: Arrays, scanned: Arrays, count: int, kind: type[Scan] = Scan
) -> tuple[Sequence[Value], Sequence[Value]]:
    """The last carries and the stacks. It raises `Unknown` if the loop needs Python."""
    kept = len(carried)
    specs = [*carried, *(Spec(x.shape[1:], x.dtype) for x in scanned)]
    body, captured = traced(lambda *x: [y for z in step(x[:kept], x[kept:]) for y in z], specs)
    if not _are_alike(body.outputs[:kept], carried) or (kind is While and body.outputs[kept:]):
        raise Unknown
    outputs = ir.apply(kind(body, count, kept, len(scanned)), [*carried, *scanned, *captured])
    return outputs[:kept], outputs[kept:]


def cond(condition: Value, yes: Callable[[], Arrays], no: Callable[[], Arrays]) -> Sequence[Value]:
    """It raises `Unknown` if the choice needs Python."""
    (first, ours), (second, theirs) = traced(yes, ()), traced(no, ())
    if not _are_alike(first.outputs, second.outputs):
        raise Unknown
    return ir.apply(Cond(first, second), [condition, *ours, *theirs])


def flipped(x: Value) -> Value:
    """With its turns in reverse order."""
    last = (x.shape[0] - 1) * x.strides[0]
    return replace(x, strides=(-x.strides[0], *x.strides[1:]), offset=x.offset + last, is_view=True)
