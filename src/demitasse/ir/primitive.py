"""What a primitive is."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Protocol, TypeAlias

from demitasse.errors import BadType, BadValue
from demitasse.ir.dtypes import real
from demitasse.ir.spec import Cost, Shaped, Spec, bytes_of

#: An interpreter's own kind of array. As a parameter of an operator, one that is written to.
Array: TypeAlias = Any
#: One entry for each input of a primitive; None for an input that is absent, or has no gradient.
Arrays: TypeAlias = Sequence[Any]

# These sort the parameters of an operator. A new value of any of them traces nothing.

#: What a caller may pass for an array: a nested list, a DLPack object and so on.
ArrayLike: TypeAlias = Any
#: The first parameter, if quantized rows may stand for it.
Table: TypeAlias = Any
#: One for which sparse rows may stand.
Gradient: TypeAlias = Any
#: One that has no gradient, and holds integers if it is an empty list.
Indices: TypeAlias = Any
#: If it is a Python number, it has no gradient and widens nothing.
ArrayOrNumber: TypeAlias = Any
#: An integer that is a size of the result.
Count: TypeAlias = int
#: An integer that is only computed with, as every `float` is.
Ordinal: TypeAlias = int


class Primitive(Protocol):
    """An immutable set of options and sizes, with four rules. Equal ones share their plans.

    If a small array would spare its gradient from reading a large input, it may have a method
    `with_residual(inputs, out)`. That gives the outputs and then this array, or else None. Autodiff
    calls it in place of `apply`, and hands the residual to `vjp` as a last input.

    A fused one has `decompose(inputs)`, its meaning in simpler primitives. Another back end runs
    that, and it is differentiated if the primitive has no `vjp` of its own.
    """

    def shapes(self, inputs: Arrays) -> Sequence[Spec]:
        """Check all that shapes and dtypes can show, and describe the outputs."""

    def cost(self, inputs: Arrays) -> Cost:
        """The work, for inputs that `shapes` accepts."""

    def plan(self, plan: Any, inputs: Arrays, outputs: Arrays) -> None:
        """Launch the kernels that fill the outputs, for tensors that `shapes` accepts."""

    def vjp(self, inputs: Arrays, grads: Arrays, wanted: Sequence[bool]) -> Arrays:
        """The gradients of the leading inputs, by applying other primitives."""


class Movement:
    """A base for primitives that do no arithmetic."""

    def shapes(self, inputs: Arrays) -> Sequence[Spec]:
        raise NotImplementedError

    def cost(self, inputs: Arrays) -> Cost:
        return Cost(0, bytes_of(*inputs), bytes_of(*self.shapes(inputs)))

    def plan(self, plan: Any, inputs: Arrays, outputs: Arrays) -> None:
        raise NotImplementedError

    def vjp(self, inputs: Arrays, grads: Arrays, wanted: Sequence[bool]) -> Arrays:
        raise BadValue(f"{type(self).__name__} has no gradient")


def check_out(out: Shaped, result: Spec) -> None:
    sizes = zip(out.shape, result.shape, strict=False)
    if len(out.shape) != len(result.shape) or any(b not in (a, None) for a, b in sizes):
        raise BadValue(f"out has shape {out.shape}, but the result has shape {result.shape}")
    if real(out.dtype, "out") != result.dtype:
        raise BadType(f"out has dtype {out.dtype}, but the result has dtype {result.dtype}")
