"""`Convolve`: a convolution and its two transposes, as one operator."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple, TypeAlias

from demitasse import ir
from demitasse.ir.dtypes import DType, dtype_of, real, working
from demitasse.ir.geometry import Geometry, Labels
from demitasse.ir.primitive import Array, Arrays
from demitasse.ir.spec import Cost, Spec, bytes_of
from demitasse.kernels.formula import Formula
from demitasse.plans.epilogues import Epilogue, finish_in_place
from demitasse.plans.plan import Plan, Tensor
from demitasse.plans.strided import Strided, copy
from demitasse.plans.windows.convolutions import ConvPlanner
from demitasse.primitives.movement import Transpose
from demitasse.primitives.segments.reduce import over_axes

Role: TypeAlias = Literal["x", "w", "y"]
ROLES: tuple[Role, ...] = ("x", "w", "y")


class Convolve(NamedTuple):
    """Any one of the images x, the weights w and the windows' results y, from the other two.

    The sum of `y * conv(x, w)` is linear in each, and this is its gradient in the `result`. So
    the gradients of each are the other two. Inputs: those two in order, and a bias.

    Beside the geometry's labels, n counts images, g groups, and i and o the channels of a group.
    """

    geometry: Geometry
    #: The sizes of n, g, i and o.
    counts: tuple[int, int, int, int]
    #: With labels of windows in them, the weights are not shared between windows.
    weight_labels: Labels
    result: Role
    dtype: DType
    may_transform: bool

    def sizes(self) -> dict[str, int]:
        return self.geometry.sizes() | dict(zip("ngio", self.counts, strict=True))

    def labels(self, role: Role) -> Labels:
        if role == "w":
            return self.weight_labels
        return self.geometry.labels(role, ("g", "i" if role == "x" else "o"))

    @property
    def given(self) -> list[Role]:
        return [role for role in ROLES if role != self.result]

    @property
    def local(self) -> list[str]:
        return [label for label in self.geometry.spatial("y") if label in self.weight_labels]

    def shapes(self, inputs: Arrays) -> Sequence[Spec]:
        sizes = self.sizes()
        axes = [[axis] if isinstance(axis, str) else axis for axis in self.labels(self.result)]
        return [Spec([math.prod(sizes[label] for label in axis) for axis in axes], self.dtype)]

    def cost(self, inputs: Arrays) -> Cost:
        (result,) = self.shapes(inputs)
        additions = 0 if inputs[2] is None else math.prod(size or 0 for size in result.shape)
        weights = dict(zip(self.given, inputs, strict=False)).get("w")
        flops = 2 * self.geometry.links(*self.counts) + additions
        return Cost(flops, bytes_of(*inputs), bytes_of(result), bytes_of(weights, inputs[2]))

    def plan(
        self,
        plan: Plan,
        inputs: Arrays,
        outputs: Sequence[Tensor],
        finish: Formula | None = None,
        extras: Arrays = (),
    ) -> None:
        sizes, bias = self.sizes(), inputs[2]
        then = Epilogue.of(finish, extras, self.labels(self.result), sizes)
        tensors = dict(zip([*self.given, self.result], [*inputs[:2], *outputs], strict=True))
        x, w, y = (Strided.of(tensors[role], self.labels(role), sizes) for role in ROLES)
        w = w.also({label: w.stride(label) for label in "gio"})
        if bias is not None:
            channels = ("g", "o" if self.result == "y" else "i")
            bias = Strided.of(bias, [*self.local, channels], sizes)
        result, is_empty = {"x": x, "w": w, "y": y}[self.result], 0 in sizes.values()
        # Padding is copied, so none is kept that would only be multiplied.
        geometry, starts = (self.geometry, {}) if is_empty else self.geometry.trimmed("ky")
        live = sizes | geometry.sizes()
        is_partial = is_empty or any(live[label] < sizes[label] for label in result.strides)
        if is_partial:
            copy(plan, sizes, bias or Strided.zeros(plan), result)
        is_fused = self.result == "y" and not is_partial
        w, y, bias = w.at(starts), y.at(starts), bias and bias.at(starts)
        type = working(
            self.dtype, *(tensor.dtype for tensor in tensors.values() if self.result == "w")
        )
        planner = ConvPlanner(plan, type, geometry, live, self.may_transform)
        if is_empty:
            pass
        elif self.result == "w":
            planner.weights(x, y, w)
        elif self.result == "y":
            planner.forward(x, w, bias, y, then if is_fused else None)
        else:
            planner.adjoint(y, w, bias, x)
        finish_in_place(plan, sizes, result, None if is_fused else then)

    def vjp(self, inputs: Arrays, grads: Arrays, wanted: Sequence[bool]) -> Arrays:
        arrays = dict(zip([*self.given, self.result], [*inputs[:2], *grads], strict=True))

        def of(role: Role) -> Array:
            op = self._replace(result=role, dtype=real(arrays[role].dtype, "an argument"))
            return ir.apply(op, [*(arrays[other] for other in op.given), None])[0]

        found = [of(role) if want else None for role, want in zip(self.given, wanted, strict=False)]
        return [*found, self._of_bias(grads[0], inputs[2]) if wanted[2] else None]

    def _of_bias(self, grad: Array, bias: Array) -> Array:
        rank, dtype = len(self.geometry.axes), real(bias.dtype, "bias")

        def total(array: Array, axis: int, span: int, dtype: DType) -> Array:
            return ir.apply(over_axes("sum", axis, span, dtype=dtype), (array, *[None] * 5))[0]

        if self.geometry.channels_last:
            return total(grad, 0, 1 if self.local else 1 + rank, dtype)
        if self.local:
            return ir.apply(Transpose((*range(1, 1 + rank), 0)), [total(grad, 0, 1, dtype)])[0]
        return total(total(grad, 2, rank, dtype_of(working(dtype, grad.dtype))), 0, 1, dtype)
