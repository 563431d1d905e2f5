"""Primitives that copy an array."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from demitasse import ir
from demitasse.errors import BadValue, Error
from demitasse.ir.dtypes import DType, is_float, real
from demitasse.ir.primitive import Array, Arrays, Movement
from demitasse.ir.spec import Spec
from demitasse.ir.values import Value
from demitasse.kernels.cpu.copy import check_finite
from demitasse.plans import integers
from demitasse.plans.plan import Plan, Reader, Tensor
from demitasse.plans.strided import Strided, copy
from demitasse.primitives.segments.gather_apply import elementwise


def copy_permuted(plan: Plan, x: Tensor, out: Tensor, axes: Iterable[int]) -> None:
    sizes = {str(axis): size for axis, size in enumerate(x.shape)}
    source, target = Strided.of(x, list(sizes), sizes), Strided.of(out, list(map(str, axes)), sizes)
    copy(plan, sizes, source, target)


@dataclass(frozen=True)
class Transpose(Movement):
    axes: tuple[int, ...]

    def shapes(self, inputs: Arrays) -> Sequence[Spec]:
        (x,) = inputs
        return [Spec([x.shape[axis] for axis in self.axes], real(x.dtype, "x"))]

    def plan(self, plan: Plan, inputs: Arrays, outputs: Sequence[Tensor]) -> None:
        copy_permuted(plan, inputs[0], outputs[0], self.axes)

    def vjp(self, inputs: Arrays, grads: Arrays, wanted: Sequence[bool]) -> Arrays:
        inverse = tuple([self.axes.index(axis) for axis in range(len(self.axes))])
        return [cast(ir.apply(Transpose(inverse), grads)[0], inputs[0])]


@dataclass(frozen=True)
class Unslice(Movement):
    """Zeros, but for the input in a view of them: the gradient of that view."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    dtype: DType

    def shapes(self, inputs: Arrays) -> Sequence[Spec]:
        return [Spec(self.shape, self.dtype)]

    def plan(self, plan: Plan, inputs: Arrays, outputs: Sequence[Tensor]) -> None:
        (x,), (out,) = inputs, outputs
        copy(
            plan,
            {"all": out.size},
            Strided.zeros(plan),
            Strided(out.buffer, {"all": self.dtype.itemsize}),
        )
        view = Tensor(x.shape, self.strides, out.dtype, out.buffer.bytes_on(self.offset))
        copy_permuted(plan, x, view, range(len(x.shape)))

    def vjp(self, inputs: Arrays, grads: Arrays, wanted: Sequence[bool]) -> Arrays:
        grad = cast(grads[0], Spec(self.shape, self.dtype))
        view = Value(0, inputs[0].shape, self.dtype, self.strides, self.offset, True)
        return [view.through(grad) or view.through(ir.copy(grad))]


@dataclass(frozen=True)
class CheckFinite(Movement):
    message: str = ""
    #: What was broken, where x is only a sign of it.
    rule: str = ""

    def shapes(self, inputs: Arrays) -> Sequence[Spec]:
        return [Spec(inputs[0].shape, real(inputs[0].dtype, "x"))]

    def plan(self, plan: Plan, inputs: Arrays, outputs: Sequence[Tensor]) -> None:
        (x,), (out,) = inputs, outputs
        copy_permuted(plan, x, out, range(len(x.shape)))

        def fault(position: int, read: Reader) -> Error:
            where = np.unravel_index(position, (values := read(x)).shape)
            place = f"[{', '.join(map(str, where))}]" if where else ""
            text = f"x{place} is {float(values[where])}, but must be finite"
            text = self.rule + (f", but is not at {place}" if where else "") if self.rule else text
            return BadValue(f"{text}: {self.message}" if self.message else text)

        if is_float(x.dtype):
            cut = integers.cut(x.size)
            plan.launch(check_finite, cut.tasks, cut, out.buffer, faults=[fault])

    def vjp(self, inputs: Arrays, grads: Arrays, wanted: Sequence[bool]) -> Arrays:
        return [elementwise(lambda grad: grad, grads, inputs[0])]


def cast(array: Array, like: Array) -> Array:
    """An array in the dtype of another of its shape."""
    is_alike = array.dtype == real(like.dtype, "an argument")
    return array if is_alike else elementwise(lambda x: x, [array], like)
