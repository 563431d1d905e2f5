"""`ModelTrace`: a trace of a whole graph, in steps that the passes can work on."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

import numpy as np

from demitasse.eager.arrays import NumPyArray
from demitasse.errors import BadValue, TooLarge
from demitasse.graph.form import SourceGraph, SourceNode, blaming, naming, needed
from demitasse.graph.halves import alike
from demitasse.graph.randomness import repeatable
from demitasse.graph.steps import Foreign, Guard, Host, Native, Step
from demitasse.graph.trace import Trace, Unknown
from demitasse.graph.values import Value
from demitasse.ir.dtypes import FLOAT32, FLOAT64, DType
from demitasse.ir.primitive import Arrays, Primitive
from demitasse.ir.spec import Spec
from demitasse.jit.types import F32
from demitasse.kernels.cpu.operands import POSITION
from demitasse.kernels.formula import operand
from demitasse.primitives.elementwise import Elementwise
from demitasse.primitives.movement import Transpose
from demitasse.primitives.segments.gather_apply import GatherApplyReduce, Source

#: Limits on what a small file may ask for. Loops and functions count as they are unrolled.
MOST_AXES, MOST_STEPS, MOST_NESTING = 32, 100_000, 16
#: For the arrays that follow from a file alone, beyond a few times the bytes that it holds.
MOST_DECLARED_BYTES = 4 << 30
#: For the work on constants alone, beyond some for each byte that the file holds.
MOST_CONSTANT_FLOPS = 10**11
#: Any one array may pass the limit on bytes by so many times those of the inputs and weights.
_MOST_GROWTH = 4096
#: Constants of up to this many elements are not worth a kernel.
_FEW = 64
_Any = TypeVar("_Any")


class ModelTrace(Trace):
    def __init__(self, held_bytes: int = 0) -> None:
        super().__init__()
        #: The step that fills each slot, and the slots that do not depend on the inputs.
        self._makers: dict[int, Step] = {}
        self._fixed: set[int] = set()
        self._room, self._work = MOST_DECLARED_BYTES + 4 * held_bytes, 0
        self._given_bytes, self._flops_left = held_bytes, MOST_CONSTANT_FLOPS + 1000 * held_bytes
        self._within: list[SourceNode] = []
        #: How many steps that may draw each node has had, in all turns of loops and in all calls.
        self._turns, self._places = Counter[SourceNode](), itertools.count()
        #: Each slot that has been converted, by the new dtype.
        self._twins: dict[tuple[int, DType], Value] = {}
        #: The twins that lost by it, by the slots that they were made from.
        self._halves: dict[int, Value] = {}

    def input(self, given: NumPyArray | Spec) -> Value:
        self._given_bytes += (value := super().input(given)).nbytes
        return value

    def _new(self, shape: Any, dtype: Any, array: Any = None) -> Value:
        return _of_few_axes(super()._new(shape, dtype, array))

    def _add(self, step: Step) -> None:
        self.count_work()
        step = step._replace(nodes=tuple(self._within[:1]))
        if isinstance(step, Host) and step.is_random:
            step = step._replace(function=self._repeatable(step.function))
        is_fixed = all(map(self.is_fixed, filter(None, step.inputs)))
        for output in step.outputs:
            if output.nbytes > MOST_DECLARED_BYTES + _MOST_GROWTH * self._given_bytes:
                size, limit = f"{output.nbytes:,} bytes", f"{MOST_DECLARED_BYTES >> 30} GiB"
                raise TooLarge(f"a result of {size} from so little is past the limit of {limit}")
            self._makers[output.slot] = step
            if is_fixed:
                self.declare(output.nbytes)
                if not (isinstance(step, Foreign) or getattr(step, "is_random", False)):
                    self._fixed.add(output.slot)
        self._flops_left -= (step.cost().flops or 0) if is_fixed else 0
        if self._flops_left < 0:
            raise TooLarge(
                f"its constants take more than the limit of {MOST_CONSTANT_FLOPS:,} FLOPs"
            )
        super()._add(step)

    def _repeatable(self, function: Callable[..., Any]) -> Callable[..., Any]:
        # Each call of a function has its own copies of the nodes, which differ only in `define`.
        node = self._within[-1]._replace(define=None)
        self._turns[node] += 1
        return repeatable(function, next(self._places), self._turns[node] - 1)

    def count_work(self, steps: int = 1) -> None:
        self._work += steps
        if self._work > MOST_STEPS:
            raise TooLarge(f"the model takes more than the limit of {MOST_STEPS:,} steps")

    def declare(self, size: int) -> None:
        """Count bytes that will be allocated on the word of the file."""
        self._room -= size
        if self._room < 0:
            limit = f"{MOST_DECLARED_BYTES >> 30} GiB"
            raise TooLarge(
                f"its constants would take {size:,} bytes more, past the limit of {limit}"
            )

    def is_fixed(self, value: Value) -> bool:
        return value.slot in self._constants or value.slot in self._fixed

    def compute(self, value: Value) -> NumPyArray:
        """The values for the inputs at hand, by running the steps one by one."""
        pending, slots = [value.slot], self._slots
        while pending:
            if slots[slot := pending[-1]] is not None:
                pending.pop()
            elif (step := self._makers.get(slot)) is None:
                raise Unknown
            elif missing := [x.slot for x in step.inputs if x and slots[x.slot] is None]:
                pending += missing
            else:
                step.prepared()(slots)
        return value.among(slots)

    def read(self, value: Value) -> NumPyArray:
        if 0 in value.strides:
            self.declare(value.nbytes)
        array = self.compute(value)
        if array.dtype.hasobject:
            self.is_reusable &= self.is_fixed(value)
        elif not self.is_fixed(value):
            self._add(Guard((value,), array.tobytes()))
        return array

    def foreign(
        self, function: Callable[..., Sequence[Any]], inputs: Sequence[Value]
    ) -> list[Value]:
        """The results of a function of arrays, whose shapes may depend on any values."""
        function = self._repeatable(function)
        results = [np.asarray(x, order="C") for x in function(*map(self.compute, inputs))]
        outputs = [self._new(array.shape, array.dtype, array) for array in results]
        self._add(Foreign(function, inputs, outputs))
        return outputs

    def apply(self, op: Primitive, inputs: Arrays, out: Any = None) -> Sequence[Value]:
        if isinstance(op, GatherApplyReduce) and _is_pointwise(op, inputs):
            return super().apply(
                Elementwise(op.formula, op.type, op.out), inputs[: len(op.sources)]
            )
        return super().apply(op, inputs)

    def copy(self, array: Value) -> Value:
        if array.dtype.hasobject:
            return super().copy(array)
        return self.apply(Transpose(tuple(range(array.ndim))), [array])[0]

    def join(self, pieces: Sequence[Value], axis: int) -> Value:
        if not any(map(self.is_rounded, pieces)):
            return super().join(pieces, axis)
        whole = super().join([self.twin(x, FLOAT32) for x in pieces], axis)
        return self.twin(whole, pieces[0].dtype)

    def _joins_natively(self, pieces: Sequence[Value]) -> bool:
        """But sizes and the like are not worth a kernel."""
        return not all(self.is_fixed(x) and x.size <= _FEW for x in pieces)

    def update(self, op: Primitive, inputs: Arrays, names: Sequence[str]) -> None:
        """The passes count on each slot being written once."""
        raise Unknown

    # Halves

    def twin(self, x: Value, dtype: DType) -> Value:
        """A half in float32, or the reverse. Going back gives the original, so nothing is lost.

        The step that converts is dropped unless another reads its result.
        """
        if (x.slot, dtype) not in self._twins:
            whole = self._whole[x.slot]
            self.count_work(-1)  # The limit is on the steps that the file asks for.
            if self.is_fixed(whole) and whole.size <= _FEW:
                twin = self.host(np.asarray, [whole], whole.shape, dtype)
            else:
                (twin,) = self.apply(
                    Elementwise(operand(0), F32, Spec(whole.shape, dtype)), [whole]
                )
            self._twins |= {(x.slot, dtype): twin, (twin.slot, x.dtype): whole}
            if dtype.itemsize < x.dtype.itemsize:
                self._halves[x.slot] = twin
        return alike(x, self._twins[x.slot, dtype])

    def is_rounded(self, x: Value) -> bool:
        """Whether its twin holds more than it does."""
        return (
            twin := self._twins.get((x.slot, FLOAT32))
        ) is not None and twin.slot in self._halves

    def before_casts(self, x: Value) -> Value:
        """The half whose twin `x` is, as it is or in float64. Or else `x`."""
        step, source = self._makers.get(x.slot), x
        if isinstance(step, Native) and isinstance(step.op, Elementwise) and x.dtype == FLOAT64:
            is_cast = step.op.formula == operand(0) and step.inputs[0].shape == x.shape
            source = step.inputs[0] if is_cast and x == step.outputs[0] else x
        return alike(source, self._halves[source.slot]) if source.slot in self._halves else x

    # Graphs

    @contextmanager
    def within(self, node: SourceNode, inputs: Sequence[Any]) -> Iterator[None]:
        def culprit() -> str:
            pairs = zip(node.inputs, inputs, strict=True)
            given = [f"{name!r}, {x.dtype} {x.shape}" for name, x in pairs if isinstance(x, Value)]
            return naming(node) + f" of {'; '.join(given[:4])}" * bool(given)

        self._within.append(node)
        try:
            with blaming(culprit):
                self.count_work()
                if len(self._within) > MOST_NESTING:
                    raise BadValue(f"graphs are nested deeper than the limit of {MOST_NESTING}")
                yield
        finally:
            self._within.pop()

    def follow(self, nodes: Sequence[SourceNode], values: MutableMapping[str, Any]) -> None:
        """Add the outputs of some nodes to the values that have names."""
        for node in nodes:
            inputs = [values[name] if name else None for name in node.inputs]
            with self.within(node, inputs):
                if node.define is None:
                    raise BadValue("the operator is not supported")
                results = node.define(self, *inputs)
                for each in results:
                    _of_few_axes(each)
                if any(node.outputs[len(results) :]):
                    raise BadValue(f"it has {len(node.outputs)} outputs, but gives {len(results)}")
            values.update(zip(node.outputs, results, strict=False))


def _of_few_axes(value: _Any) -> _Any:
    if isinstance(value, Value) and value.ndim > MOST_AXES:
        raise BadValue(f"an array has {value.ndim} axes, but the limit is {MOST_AXES}")
    return value


def _is_pointwise(op: GatherApplyReduce, inputs: Arrays) -> bool:
    ragged, count = op.ragged, len(op.sources)
    return (
        (op.reducer, ragged.span, ragged.links, ragged.shape) == (None, 0, (), op.out.shape)
        and set(op.sources) <= {Source(POSITION)}
        and not any(inputs[count:])
        and all(x.ndim == len(ragged.shape) for x in inputs[:count])
    )


def begin(
    graph: SourceGraph, feeds: Mapping[str, NumPyArray | Spec]
) -> tuple[ModelTrace, dict[str, Any]]:
    """A trace, with a value for each feed and weight."""
    front = ModelTrace(sum(array.nbytes for array in graph.weights.values()))
    fed = {name: front.input(given) for name, given in feeds.items()}
    return front, {name: front.constant(x) for name, x in graph.weights.items()} | fed


def trace(
    graph: SourceGraph, feeds: Mapping[str, NumPyArray], outputs: Sequence[str]
) -> tuple[ModelTrace, list[Value]]:
    front, values = begin(graph, feeds)
    front.follow(needed(graph.nodes, outputs)[0], values)
    for name in outputs:
        if not isinstance(values[name], Value):
            raise BadValue(f"the output {name!r} is not a tensor")
    return front, [values[name] for name in outputs]


def evaluate(front: ModelTrace, value: Value) -> NumPyArray:
    """A row-major array, with errors blamed on the node that makes it."""
    maker = front._makers.get(value.slot)
    with blaming(partial(naming, *maker.nodes) if maker and maker.nodes else lambda: "an output"):
        return np.asarray(front.read(value), order="C")
