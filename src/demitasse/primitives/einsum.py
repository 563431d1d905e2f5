"""`Einsum`: every matrix product."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from demitasse import ir
from demitasse.errors import BadValue
from demitasse.ir.dtypes import DType, real, working
from demitasse.ir.primitive import Arrays, Primitive
from demitasse.ir.spec import Cost, Spec, bytes_of
from demitasse.jit.sizes import all_positive
from demitasse.kernels.formula import Formula
from demitasse.plans import gemm
from demitasse.plans.epilogues import Epilogue, finish_in_place
from demitasse.plans.plan import Plan, Tensor
from demitasse.plans.strided import Strided, copy, laid_out, merged
from demitasse.primitives.segments.reduce import over_axes


class Einsum(NamedTuple):
    """The product of two inputs, summed over the labels that the output lacks.

    Each label is in two of the three arrays at least. An empty one marks an axis of size 1.
    A third input, if there is one, is added along the output's last axis.
    """

    a: tuple[str, ...]
    b: tuple[str, ...]
    out: tuple[str, ...]
    dtype: DType

    def sizes(self, inputs: Arrays) -> dict[str, int]:
        a, b = (
            dict(zip(axes, x.shape, strict=True))
            for axes, x in zip((self.a, self.b), inputs, strict=False)
        )
        if any(label and size != b.get(label, size) for label, size in a.items()):
            raise BadValue(
                f"a has shape {tuple(inputs[0].shape)} and b has shape {tuple(inputs[1].shape)}, "
                f"but the axes to sum over must match: they have sizes {a['k']} and {b['k']}"
            )
        return a | b | {"": 1}

    def shapes(self, inputs: Arrays) -> Sequence[Spec]:
        sizes = self.sizes(inputs)
        return [Spec([sizes[label] for label in self.out], self.dtype)]

    def cost(self, inputs: Arrays) -> Cost:
        sizes = self.sizes(inputs)
        flops = 2 * math.prod(sizes.values())
        flops += len(inputs[2:]) * math.prod(sizes[label] for label in self.out)
        return Cost(flops, bytes_of(*inputs), bytes_of(*self.shapes(inputs)))

    def plan(
        self,
        plan: Plan,
        inputs: Arrays,
        outputs: Sequence[Tensor],
        finish: Formula | None = None,
        extras: Arrays = (),
    ) -> None:
        sizes, type = self.sizes(inputs), working(self.dtype, *(x.dtype for x in inputs))
        labels = [label for label, size in sizes.items() if size != 1]
        tensors = zip([*inputs[:2], *outputs], (self.a, self.b, self.out), strict=True)
        a, b, c = (Strided.of(tensor, axes, sizes).only(labels) for tensor, axes in tensors)
        bias = Strided.of(inputs[2], self.out[-1:], sizes).only(labels) if inputs[2:] else None
        then = Epilogue.of(finish, extras, self.out, sizes)
        if 0 in sizes.values():
            copy(plan, sizes, bias or Strided.zeros(plan), c)
            finish_in_place(plan, sizes, c, then)
            return
        # Lanes go along the result's innermost axis that only one factor has.
        lone = [label for label in c.order() if (label in a.strides) != (label in b.strides)]
        column = lone[-1] if lone else ""
        if column in a.strides:
            a, b = b, a
        b, c = (x.also({column: x.stride(column)}) for x in (b, c))
        depth = [label for label in a.order() if label not in c.strides]
        steps = merged(depth, sizes, a)[1][0][-1:]
        # Each step of a far stride would fetch a new line, and they would crowd into few sets.
        is_far = bool(steps) and all_positive(abs(steps[0]) - 1023, sizes[column] - 64)
        if is_far or not a.holds(type):
            order = [label for label in a.order() if label in c.strides]
            a = laid_out(plan, type, order + depth, sizes, a)
        gemm.plan(plan, type, sizes, a, b, c, column, bias, then)

    def vjp(self, inputs: Arrays, grads: Arrays, wanted: Sequence[bool]) -> Arrays:
        (a, b, *bias), (grad,) = inputs, grads
        steps: list[tuple[Primitive, Arrays]] = [
            (Einsum(self.out, self.b, self.a, real(a.dtype, "a")), (grad, b)),
            (Einsum(self.a, self.out, self.b, real(b.dtype, "b")), (a, grad)),
        ]
        if bias:
            total = over_axes("sum", 0, len(self.out) - 1, dtype=real(bias[0].dtype, "bias"))
            steps.append((total, (grad, *[None] * 5)))
        return [ir.apply(*s)[0] if want else None for s, want in zip(steps, wanted, strict=True)]
