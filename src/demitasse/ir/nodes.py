"""Nodes, and the primitives that a graph itself needs. None of those has a kernel."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from demitasse.ir.primitive import Arrays, Movement
from demitasse.ir.spec import Cost, Spec, bytes_of
from demitasse.ir.values import Value


class GuardFailure(Exception):
    """Something that a trace assumed does not hold in this run."""


class Node(NamedTuple):
    primitive: Any
    inputs: Sequence[Any]
    outputs: Sequence[Value]
    #: Those of a model's own nodes whose work it does.
    origin: tuple[Any, ...] = ()
    #: Its outputs existed before it. No pass moves a node across it.
    in_place: bool = False
    #: What its `vjp` takes after its inputs.
    residuals: Sequence[Value] = ()

    @property
    def values(self) -> list[Value]:
        return [x for x in (*self.inputs, *self.outputs) if x is not None]

    @property
    def late_sizes(self) -> Sequence[Any]:
        """The inputs of the scope that are known only once it has run."""
        return getattr(self.primitive, "late_sizes", ())

    @property
    def has_kernel(self) -> bool:
        return not isinstance(self.primitive, Copy | Empty | Require | HostCall)

    @property
    def has_effect(self) -> bool:
        return self.in_place or not self.outputs or bool(self.late_sizes)

    def cost(self) -> Cost:
        cost: Cost = self.primitive.cost(self.inputs)
        return cost


@dataclass(frozen=True)
class Copy(Movement):
    #: It may share the memory of its input, wherever all who read it can do with strides.
    is_lazy: bool = False

    def shapes(self, inputs: Arrays) -> Sequence[Spec]:
        return [Spec(inputs[0].shape, inputs[0].dtype)]

    def vjp(self, inputs: Arrays, grads: Arrays, wanted: Sequence[bool]) -> Arrays:
        return grads


@dataclass(frozen=True)
class Empty(Movement):
    spec: Spec

    def shapes(self, inputs: Arrays) -> Sequence[Spec]:
        return [self.spec]

    def cost(self, inputs: Arrays) -> Cost:
        return Cost(0, 0)


@dataclass(frozen=True)
class Require(Movement):
    """It does nothing but keep the nodes that make its input."""

    def shapes(self, inputs: Arrays) -> Sequence[Spec]:
        return []


@dataclass(frozen=True)
class HostCall(Movement):
    """A NumPy function of the inputs and then of `sizes`, which gives a list of new arrays."""

    function: Callable[..., Sequence[Any]]
    specs: tuple[Spec, ...]
    sizes: tuple[Any, ...] = ()
    flops: int = 0
    #: It may give other results for the same inputs.
    is_random: bool = False
    #: If the shapes of its outputs depend on values, all their sizes in turn.
    late_sizes: tuple[Any, ...] = ()
    shapes_are_late: bool = False

    def shapes(self, inputs: Arrays) -> Sequence[Spec]:
        return self.specs

    def cost(self, inputs: Arrays) -> Cost:
        return Cost(self.flops, bytes_of(*inputs), bytes_of(*self.specs))


@dataclass(frozen=True)
class SizeArray(HostCall):
    """An array of `sizes`, which a trace can read back. In a model, a kernel writes it."""


@dataclass(frozen=True)
class ReadSize(Require):
    """The entries of its input become sizes. The guards on those are tested after it."""

    late_sizes: tuple[Any, ...]


@dataclass(frozen=True)
class Expect(Require):
    """A guard on the bytes of its input."""

    expected: bytes
