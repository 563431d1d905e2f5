"""What an operator is, and what it asks of the front that runs it.

A public function such as `segment_reduce` is written once, over a `Front`: it sorts its
arguments into an `Primitive` (the options) and inputs (the arrays), and applies one to the
other. Given the NumPy front it computes; given a `Tape` it also records how to differentiate;
given the front of `infer` it only reckons.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Protocol, TypeAlias

from demitasse.errors import BadType, BadValue
from demitasse.ir.containers import Packing
from demitasse.ir.dtypes import real
from demitasse.ir.spec import Cost, Shaped, Spec, bytes_of

#: A front's own kind of array. Rules may read its `shape` and `dtype`, and nothing else.
Array: TypeAlias = Any
#: What a caller may pass for an array: a nested list, a DLPack object and so on.
ArrayLike: TypeAlias = Any
#: One entry for each input of an operator; None for an input that is absent, or has no gradient.
Arrays: TypeAlias = Sequence[Any]


class Primitive(Protocol):
    """An immutable set of options, with four rules. Equal operators share their plans.

    If a small array would spare its gradient from reading a large input, it may have a method
    `with_residual(front, inputs, out)`. That gives the outputs and then this array, or else None. A
    tape calls it in place of `apply`, and hands the residual to the gradient as a last input.
    """

    def shapes(self, inputs: Arrays) -> Sequence[Spec]:
        """Check all that shapes and dtypes can show, and describe the outputs."""

    def cost(self, inputs: Arrays) -> Cost:
        """The work, for inputs that `shapes` accepts."""

    def plan(self, plan: Any, inputs: Arrays, outputs: Arrays) -> None:
        """Launch the kernels that fill the outputs, for tensors that `shapes` accepts."""

    def vjp(self, front: Front, inputs: Arrays, grads: Arrays, wanted: Sequence[bool]) -> Arrays:
        """The gradients of the leading inputs, by applying other operators.

        It may use the inputs but not the outputs, which belong to the caller by then.
        """


class Front(Protocol):
    def array(self, value: Any, name: str) -> Array:
        """The argument called `name` as an array, with no copy if it is one already."""

    def integers(self, value: Any, name: str) -> Array:
        """As `array`, for an argument that can have no gradient. An empty list holds integers."""

    def apply(self, op: Primitive, inputs: Arrays, out: Any = None) -> Sequence[Array]:
        """The outputs of an operator. `out`, if given, becomes the only one."""

    def update(self, op: Primitive, inputs: Arrays, names: Sequence[str]) -> None:
        """Apply an operator whose outputs are its leading inputs, which are called `names`."""

    def count(self, op: Primitive, inputs: Arrays) -> int | None:
        """The one integer that an operator gives, or None if values cannot be read."""

    def values(self, array: Array) -> list[int] | None:
        """The entries of a 1-D array of integers, or None if values cannot be read."""

    def reshape(self, array: Array, shape: Sequence[int]) -> Array: ...

    def narrow(self, array: Array, axis: int, start: int, stop: int) -> Array:
        """A range of one axis, with no copy."""

    def first(self, array: Array, count: Array, more: int = 0) -> Array:
        """The first `count + more` entries of a 1-D array; `count` is a 0-D one."""

    def sparse_rows(self, indices: Array, values: Array, shape: Sequence[int]) -> Any:
        """A sparse gradient, as the front's users expect one."""

    def packed_table(self, array: Array, packing: Packing) -> Any:
        """Quantized rows, as the front's users expect them."""


class Movement:
    """A base for operators: by default they only move bytes, and have no gradient."""

    def shapes(self, inputs: Arrays) -> Sequence[Spec]:
        raise NotImplementedError

    def cost(self, inputs: Arrays) -> Cost:
        return Cost(0, bytes_of(*inputs), bytes_of(*self.shapes(inputs)))

    def vjp(self, front: Front, inputs: Arrays, grads: Arrays, wanted: Sequence[bool]) -> Arrays:
        return ()


def check_out(out: Shaped, result: Spec) -> None:
    sizes = zip(out.shape, result.shape, strict=False)
    if len(out.shape) != len(result.shape) or any(b not in (a, None) for a, b in sizes):
        raise BadValue(f"out has shape {out.shape}, but the result has shape {result.shape}")
    if real(out.dtype, "out") != result.dtype:
        raise BadType(f"out has dtype {out.dtype}, but the result has dtype {result.dtype}")
