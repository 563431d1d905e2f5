"""`Tracer`: the interpreter that records a graph."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from functools import partial
from types import FunctionType
from typing import Any, Literal, TypeVar

import numpy as np

from demitasse.errors import BadValue, Error
from demitasse.ir.constants import Store, Weight
from demitasse.ir.dtypes import DType, NumPyArray
from demitasse.ir.graph import Evaluates, Graph
from demitasse.ir.interpreter import using
from demitasse.ir.limits import Budget
from demitasse.ir.nodes import Copy, Expect, HostCall, Node, ReadSize, SizeArray
from demitasse.ir.numbers import Number
from demitasse.ir.primitive import Arrays, Primitive, check_out
from demitasse.ir.randomness import repeatable
from demitasse.ir.spec import Spec
from demitasse.ir.values import Value
from demitasse.jit.sizes import Leak, Scope, Size, example_of, pin, terms_of
from demitasse.jit.trees import map_sizes, sizes_in

T = TypeVar("T")

#: A run compares values of up to this many bytes with those that its trace read.
_MOST_GUARDED = 1 << 16


class Unknown(Exception):
    """A shape depends on values that the trace does not have."""


class Tracer:
    """Make it the current interpreter with `using`."""

    def __init__(
        self,
        evaluator: Evaluates,
        scope: Scope | None = None,
        store: Store | None = None,
        unknown: Literal["raise", "none", "guess"] = "raise",
        stand_in: int | None = None,
    ) -> None:
        """`unknown` says what becomes of a size that depends on values which are not at hand.

        With none, the graph is *abstract*: only constants have true strides, and it asks as little
        as it can of sizes, which may be those of another library's tracer. A `stand_in` is then
        given in place of None.
        """
        self.graph = Graph(evaluator, scope or Scope(), store or Store())
        self._unknown, self.is_abstract = unknown, unknown == "none"
        self._stand_in, self.has_unknowns = stand_in, False
        #: Sizes that are read from arrays may differ between runs.
        self.generalises = False
        #: Its back end has kernels for fused primitives, which must otherwise be decomposed.
        self.fuses = True
        #: A run will notice if the values that were read have changed.
        self.is_reusable = True
        #: How many functions around this point are being differentiated.
        self.differentiating = 0
        #: How many bodies of loops and branches are around it. In those, only constants are read.
        self._nesting = 0
        #: For a model, its limits and the source nodes that are being traced.
        self.budget: Budget | None = None
        self.within: list[Any] = []
        #: The node that fills each slot.
        self.makers: dict[int, Node] = {}
        #: Each slot's array for the call at hand, or a function that gives it, where known.
        self._examples: dict[int, Any] = {}
        self._fixed: set[int] = set()
        self._stage, self._memos = 0, dict[Any, Any]()
        #: How many nodes that may draw each source node has had, and all of them together.
        self._turns, self._places = Counter[Any](), itertools.count()

    def memo(self, kind: Callable[[], T]) -> T:
        """The one object of a kind that belongs to this trace."""
        if kind not in self._memos:
            self._memos[kind] = kind()
        return self._memos[kind]  # type: ignore[no-any-return]

    @contextmanager
    def apart(self) -> Iterator[list[Node]]:
        """Gives a list that will hold the nodes of the block, which the graph then forgets."""
        nodes, found = self.graph.nodes, list[Node]()
        before = self._memos, self._turns, self.differentiating
        self._memos = {kind: copy(memo) for kind, memo in self._memos.items()}
        self.graph.nodes, self._turns, self.differentiating = found, self._turns.copy(), 0
        self._nesting += 1
        try:
            yield found
        finally:
            self._nesting -= 1
            self._memos, self._turns, self.differentiating = before
            self.graph.nodes = nodes

    # Values

    def new(self, shape: Sequence[Any], dtype: DType) -> Value:
        slots = self.graph.slots
        if self.is_abstract and not _are_plain(shape):
            slots.append(Value(len(slots), tuple(shape), dtype, (0,) * len(shape)))
            return slots[-1]
        if any([size is None for size in shape]):  # noqa: C419
            raise Unknown
        return self.graph.new(shape, dtype)

    def input(self, shape: Sequence[Any], dtype: DType, example: Any = None) -> Value:
        """The next array that a run is given. The example may be a function that gives it."""
        value = self.new(shape, dtype)
        self.graph.inputs.append(value.slot)
        if example is not None:
            self._examples[value.slot] = example
        return value

    def constant(self, values: Any, dtype: Any = None) -> Value:
        if not isinstance(values, np.ndarray | Weight) and sizes_in(values, (Size, Number)):
            like, entries = np.asarray(_examples_in(values), dtype), tuple(_leaves(values))
            kind = SizeArray if {*map(type, entries)} <= {Size, int} else HostCall
            specs = (Spec(like.shape, like.dtype),)
            return self.apply(kind(lambda *x: [np.array(x, like.dtype)], specs, entries), [])[0]
        array = values if isinstance(values, Weight) else np.asarray(values, dtype, order="C")
        value = self.new(array.shape, array.dtype)
        self._examples[value.slot] = array.array if isinstance(array, Weight) else array
        self.graph.constants[value.slot] = self.graph.store.given(array)
        self._fixed.add(value.slot)
        return value

    def array(self, value: Any, name: str) -> Value:
        if isinstance(value, Value):
            return value
        is_symbolic = type(value) is Number or (type(value) is list and Number in map(type, value))
        return self.constant(value if is_symbolic else self.graph.evaluator.array(value, name))

    def integers(self, value: Any, name: str) -> Value:
        is_traced = isinstance(value, Value)
        return value if is_traced else self.constant(self.graph.evaluator.integers(value, name))

    def is_fixed(self, value: Value) -> bool:
        return value.slot in self._fixed and not self.graph.varies(value)

    def is_weight(self, value: Value) -> bool:
        """Whether it would be fixed whatever the sizes of a model's inputs."""
        return self.is_fixed(value) and value.slot not in self.graph.derived

    def reshape(self, x: Value, shape: tuple[int, ...]) -> Value:
        if self.is_abstract and not (x.slot in self._fixed and _are_plain((*x.shape, *shape))):
            return Value(x.slot, shape, x.dtype, (0,) * len(shape), 0, True)
        if math.prod(shape) != x.size or any(size < 0 for size in shape):
            raise BadValue(f"an array of shape {x.shape} cannot take the shape {shape}")
        return x.reshaped(shape) or self.reshape(self.apply(Copy(), [x])[0], shape)

    def narrow(self, x: Value, axis: int, start: int, stop: int) -> Value:
        return x.narrowed(axis, start, stop)

    # Nodes

    def add(self, node: Node) -> Sequence[Value]:
        inner = [x._replace(define=None) for x in self.within[-1:]] if self._nesting else ()
        node = node._replace(origin=node.origin or tuple(inner or self.within[:1]))
        is_fixed = all(x is None or x.slot in self._fixed for x in node.inputs)
        is_fixed = is_fixed and not sizes_in((node.primitive, node.values), (Size, Number))
        if self.budget is not None:
            self.budget.charge(node, is_fixed)
        if any(x and x.slot in self.graph.derived for x in node.inputs):
            self.graph.derived.update([x.slot for x in node.outputs])
        for output in node.outputs:
            if node.in_place or not is_fixed or getattr(node.primitive, "is_random", False):
                self._fixed.discard(output.slot)
            else:
                self._fixed.add(output.slot)
            if not node.in_place:
                self.makers[output.slot] = node
        self.graph.nodes.append(node)
        return node.outputs

    def apply(self, primitive: Primitive, inputs: Arrays, out: Any = None) -> Sequence[Value]:
        if self.differentiating and (found := self._with_residual(primitive, inputs, out)):
            return found
        specs = primitive.shapes(inputs)
        if out is not None:
            check_out(out := self.array(out, "out"), specs[0])
            return self.add(Node(primitive, list(inputs), [out], in_place=True))
        return self.add(Node(primitive, list(inputs), [self.new(x.shape, x.dtype) for x in specs]))

    def _with_residual(self, primitive: Any, inputs: Arrays, out: Any) -> Sequence[Value] | None:
        if not hasattr(primitive, "with_residual"):
            return None
        nodes, start, depth = self.graph.nodes, len(self.graph.nodes), self.differentiating
        self.differentiating = 0
        try:
            found = primitive.with_residual(inputs, out)
        finally:
            self.differentiating = depth
        if found:
            nodes[start] = nodes[start]._replace(residuals=found[-1:])
        return found and found[:-1]  # type: ignore[no-any-return]

    def update(self, primitive: Primitive, inputs: Arrays, names: Sequence[str]) -> None:
        if self.budget is not None:  # A model's passes count on each slot being written once.
            raise Unknown
        if self.differentiating:
            raise BadValue("an update in place has no result to differentiate")
        targets = [self.array(x, name) for x, name in zip(inputs, names, strict=False)]
        primitive.shapes([*targets, *inputs[len(names) :]])
        starts = [(x.slot, terms_of(x.offset)) for x in targets if self.is_abstract or x.size]
        if len(set(starts)) < len(starts):
            raise BadValue(f"{' and '.join(names)} must not be the same array")
        written = {x.slot for x in targets}
        others = [
            self.apply(Copy(), [x])[0] if x and x.slot in written else x
            for x in inputs[len(names) :]
        ]
        self.add(Node(primitive, [*targets, *others], targets, in_place=True))

    def host(
        self,
        function: Callable[..., Any],
        inputs: Sequence[Value],
        spec: Spec,
        flops: int = 0,
        is_random: bool = False,
        sizes: Sequence[Any] = (),
    ) -> Value:
        function = self._callable(function, is_random)
        call = HostCall(lambda *given: [function(*given)], (spec,), (*sizes,), flops, is_random)
        return self.apply(call, inputs)[0]

    def _callable(self, function: Callable[..., Any], is_random: bool) -> Callable[..., Any]:
        if self.graph.scope.inputs and _closes_over_a_size(function, set()):
            raise Leak(f"{function} closes over a size, which it must take as an argument")
        if not (is_random and self.within):
            return function
        # Each call of a function has its own copies of the nodes, which differ only in `define`.
        node = self.within[-1]._replace(define=None)
        self._turns[node] += 1
        return repeatable(function, next(self._places), self._turns[node] - 1)

    # Values that decide shapes

    def compute(self, value: Value) -> NumPyArray:
        """The values for the call at hand, by running its nodes one by one. It adds no guard."""
        if self._nesting and not self.is_fixed(value):
            raise Unknown
        pending, slots = [value.slot], self._examples
        while pending:
            if (slot := pending[-1]) in slots:
                if callable(slots[slot]):
                    slots[slot] = np.asarray(slots[slot](), order="C")
                pending.pop()
            elif (node := self.makers.get(slot)) is None:
                raise Unknown
            elif missing := [
                x.slot for x in node.inputs if x and callable(slots.get(x.slot, callable))
            ]:
                pending += missing
            else:
                try:
                    self._run(node)
                except Error:
                    self._check_before(node)
                    raise
        return _examples_in(value).among(slots)

    def _run(self, node: Node) -> None:
        with using(None):
            self.graph.evaluator.run(_examples_in(node._replace(origin=())), self._examples)

    def _check_before(self, failed: Node) -> None:
        """Raise what a run would have met first: a check that the trace had no need to make."""
        for node in itertools.takewhile(lambda node: node is not failed, self.graph.nodes):
            slots = [self._examples.get(x.slot, callable) for x in node.inputs if x]
            if node.has_kernel and not node.outputs and not any(map(callable, slots)):
                self._run(node)

    def _whole(self, value: Value) -> NumPyArray:
        """For code that may copy it, and so spell out a broadcast."""
        if self.budget is not None and any(example_of(step) == 0 for step in value.strides):
            self.budget.declare(value.nbytes)
        return self.compute(value)

    def _late(self, examples: Sequence[int]) -> tuple[tuple[Any, ...], list[int]]:
        """New inputs of the scope, and what the trace should use for them."""
        self._stage += bool(examples)
        late = tuple([self.graph.scope.input(example, self._stage) for example in examples])
        return late, [size if self.generalises else pin(size) for size in late]

    def known_sizes(self, value: Value) -> list[int] | None:
        """Its entries in order, if it is a view of an array that was made from sizes."""
        node = self.makers.get(value.slot)
        if node is None or self.is_abstract or type(node.primitive) not in (SizeArray, Copy):
            return None
        sizes = self.known_sizes(node.inputs[0]) if node.inputs else list(node.primitive.sizes)
        if sizes is None or not value.is_view:
            return sizes
        if self.graph.varies(value) or value.size > _MOST_GUARDED:
            return None
        steps = [[n * b for n in range(a)] for a, b in zip(value.shape, value.strides, strict=True)]
        places = [value.offset + sum(x) for x in itertools.product(*steps)]
        return [sizes[place // value.dtype.itemsize] for place in places]

    def read_sizes(self, sizes: Value) -> list[Any]:
        if (known := self.known_sizes(sizes)) is not None:
            return known
        try:
            examples = self.compute(sizes).ravel().tolist()
        except Unknown:
            if self._unknown == "raise":
                raise
            self.apply(ReadSize(()), [sizes])
            self.has_unknowns = True
            return (
                [self._stand_in] * sizes.size if self.is_abstract else [*range(1, sizes.size + 1)]
            )
        if self.is_fixed(sizes) or any(abs(x) >= 1 << 59 for x in examples):
            return list(self.read(sizes).ravel().tolist())
        pin(sizes.size)
        late, found = self._late(examples)
        self.apply(ReadSize(late), [sizes])
        return found

    def read(self, value: Value) -> NumPyArray:
        """Read before any update."""
        value = map_sizes(pin, value)
        if (known := self.known_sizes(value)) is not None:
            return np.array([*map(pin, known)], value.dtype).reshape(value.shape)
        array = self._whole(value)
        if self.is_fixed(value):
            return array
        if array.dtype.hasobject or (array.nbytes > _MOST_GUARDED and self.budget is None):
            self.is_reusable = False
        else:
            self.apply(Expect(array.tobytes()), [value])
        return array

    def foreign(
        self, function: Callable[..., Sequence[Any]], inputs: Sequence[Value]
    ) -> list[Value]:
        if self._nesting:
            raise Unknown
        function, arrays = self._callable(function, True), [*map(self._whole, inputs)]
        with using(None):
            results = [np.asarray(x, order="C") for x in function(*arrays)]
        late, found = self._late([size for x in results for size in x.shape])
        sizes = iter(found)
        specs = tuple([Spec([next(sizes) for _ in x.shape], x.dtype) for x in results])
        outputs = self.apply(HostCall(function, specs, (), 0, True, late, True), inputs)
        self._examples |= {x.slot: array for x, array in zip(outputs, results, strict=True)}
        return list(outputs)


def _leaves(nested: Any) -> list[Any]:
    return [x for y in nested for x in _leaves(y)] if isinstance(nested, list | tuple) else [nested]


def _are_plain(sizes: Sequence[Any]) -> bool:
    return all(type(size) is int for size in sizes)


def _examples_in(tree: T) -> T:
    return map_sizes(lambda leaf: leaf.example, tree, (Size, Number))


def _closes_over_a_size(held: Any, seen: set[int]) -> bool:
    if isinstance(held, partial):
        parts = [held.func, *held.args, *held.keywords.values()]
    elif isinstance(held, FunctionType):
        parts = [cell.cell_contents for cell in held.__closure__ or ()]
        parts += [*(held.__defaults__ or ()), *(held.__kwdefaults__ or {}).values()]
    else:
        return bool(sizes_in(getattr(held, "__self__", held)))
    seen.add(id(held))
    return any(_closes_over_a_size(part, seen) for part in parts if id(part) not in seen)
