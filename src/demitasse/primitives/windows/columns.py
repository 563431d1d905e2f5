"""`Unfold`: every window's elements side by side, and the adjoint."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from demitasse import ir
from demitasse.ir.dtypes import DType, real, working
from demitasse.ir.geometry import (
    Geometry,
)
from demitasse.ir.primitive import Array, Arrays
from demitasse.ir.spec import Cost, Spec, bytes_of
from demitasse.kernels import formula as f
from demitasse.kernels.cpu.stencil import StencilRule
from demitasse.plans.plan import Plan, Tensor
from demitasse.plans.strided import Strided, copy, padded
from demitasse.plans.windows import stencils
from demitasse.plans.windows.margins import margins, windows


class Unfold(NamedTuple):
    geometry: Geometry
    adjoint: bool
    dtype: DType

    def _sizes(self, given: Array) -> dict[str, int]:
        others = given.shape[:2] if self.adjoint else self.geometry.batch_and_channels(given.shape)
        return self.geometry.sizes() | dict(zip("ng", others, strict=True))

    @property
    def _labels(self) -> list[str]:
        return ["n", "g", *self.geometry.spatial("k"), *self.geometry.spatial("y")]

    def shapes(self, inputs: Arrays) -> Sequence[Spec]:
        sizes = self._sizes(inputs[0])
        labels = self.geometry.labels("x") if self.adjoint else self._labels
        return [Spec([sizes[str(label)] for label in labels], self.dtype)]

    def cost(self, inputs: Arrays) -> Cost:
        flops = math.prod(inputs[0].shape) * self.adjoint
        return Cost(flops, bytes_of(*inputs), bytes_of(*self.shapes(inputs)))

    def plan(self, plan: Plan, inputs: Arrays, outputs: Sequence[Tensor]) -> None:
        geometry, sizes = self.geometry, self._sizes(inputs[0])
        pair = (outputs[0], inputs[0]) if self.adjoint else (inputs[0], outputs[0])
        images = Strided.of(pair[0], geometry.labels("x"), sizes)
        columns = Strided.of(pair[1], self._labels, sizes)
        if self.adjoint:
            rule = StencilRule(working(self.dtype, inputs[0].dtype), f.operand(0))
            planar = geometry._replace(channels_last=False)
            stencils.slide(plan, planar, sizes, True, rule, [columns], [images])
        elif outputs[0].size:
            geometry, starts = geometry.trimmed("ky")
            if geometry != self.geometry:
                copy(plan, sizes, Strided.zeros(plan), columns)
            columns, sizes = columns.at(starts), sizes | geometry.sizes()
            if ranges := margins(geometry):
                order = ["n", "g", *geometry.spatial("x")]
                images = padded(plan, images.buffer.type, order, sizes, images, ranges)
            copy(plan, sizes, windows(geometry, images), columns)

    def vjp(self, inputs: Arrays, grads: Arrays, wanted: Sequence[bool]) -> Arrays:
        dtype = real(inputs[0].dtype, "an argument")
        return ir.apply(self._replace(adjoint=not self.adjoint, dtype=dtype), grads)
