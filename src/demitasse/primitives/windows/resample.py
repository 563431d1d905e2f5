"""Windows with fixed weights: `avg_pool`, `upsample`, and the adjoint of each."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from demitasse import ir
from demitasse.ir.dtypes import DType, dtype_of, real, working
from demitasse.ir.geometry import Axis, Geometry
from demitasse.ir.primitive import Arrays
from demitasse.ir.ragged import Grouping, Ragged
from demitasse.ir.spec import Cost, Spec, bytes_of
from demitasse.ir.strides import contiguous_strides
from demitasse.jit.sizes import maximum, pin, varies
from demitasse.jit.types import Type
from demitasse.kernels import formula as f
from demitasse.kernels.cpu.copy import store_reciprocal
from demitasse.kernels.cpu.operands import POSITION
from demitasse.kernels.cpu.stencil import StencilRule
from demitasse.plans.plan import Plan, Tensor
from demitasse.plans.segments.schedules import spread_rows
from demitasse.plans.segments.walks import Walker
from demitasse.plans.strided import Sizes, Strided, copy
from demitasse.plans.windows import stencils
from demitasse.primitives.segments.reduce import over_axes


class Resample(NamedTuple):
    """A weighted sum over each window, or if `adjoint` over the windows at each element.

    - `mean` divides by the elements in a window, and `padded mean` counts the padding too.
    - `linear` has a triangle of weights, scaled to total 1 at each element.
    """

    geometry: Geometry
    kind: Literal["sum", "mean", "padded mean", "linear"]
    adjoint: bool
    dtype: DType

    @property
    def repeats(self) -> bool:
        """Each result is a copy of one element, as in nearest upsampling."""
        return (self.kind, self.adjoint) == ("sum", True) and all(
            (a.kernel, a.dilation, a.before, a.size) == (a.stride, 1, 0, a.count * a.stride)
            for a in self.geometry.axes
        )

    def shapes(self, inputs: Arrays) -> Sequence[Spec]:
        return [self.geometry.spec("x" if self.adjoint else "y", inputs[0], self.dtype)]

    def cost(self, inputs: Arrays) -> Cost:
        links = self.geometry.links(*self.geometry.batch_and_channels(inputs[0].shape))
        flops = links * (2 if self.kind == "linear" else self.kind != "sum" or not self.adjoint)
        return Cost(flops, bytes_of(*inputs), bytes_of(*self.shapes(inputs)))

    def plan(self, plan: Plan, inputs: Arrays, outputs: Sequence[Tensor]) -> None:
        geometry, type = self.geometry, working(self.dtype, inputs[0].dtype)
        if geometry.is_global and "mean" in self.kind:
            self._plan_global(plan, type, inputs[0], outputs[0])
            return
        sizes = geometry.sizes_for(inputs[0])
        source, target = "yx" if self.adjoint else "xy"
        fields = [Strided.of(inputs[0], geometry.labels(source), sizes)]
        out = Strided.of(outputs[0], geometry.labels(target), sizes)

        def field(array: Strided) -> f.Formula:
            fields.append(array)
            return f.operand(len(fields) - 1)

        weight, scale, side = None, f.ONE, "x" if self.kind == "linear" else "y"
        if self.kind == "linear" and outputs[0].size:
            weights = functools.reduce(np.multiply.outer, map(triangle, geometry.axes))
            weight = int(field(_table(plan, type, weights, *geometry.spatial("k"))).number)
        if self.kind != "sum" and outputs[0].size:
            factors, common = [], 1.0
            for axis, label in zip(geometry.axes, geometry.spatial(side), strict=True):
                totals, middle = self._few_totals(axis)
                if len(set(totals.tolist())) == 1:
                    common *= totals[0]
                else:
                    factors.append(field(_stretched(plan, type, 1 / totals, middle, label, sizes)))
            factors += [field(_table(plan, type, 1 / common))] * int(common != 1)
            scale = functools.reduce(operator.mul, factors, f.ONE)
        term, finish = f.operand(0), f.operand(len(fields))
        term, finish = (term * scale, finish) if side == source else (term, finish * scale)
        rule = StencilRule(type, term, "copy" if self.repeats else "sum", weight, finish)
        stencils.slide(plan, geometry, sizes, self.adjoint, rule, fields, [out])

    def _plan_global(self, plan: Plan, type: Type, given: Tensor, out: Tensor) -> None:
        """The mean of whole images is a reduction, and its adjoint a broadcast."""
        axis, span = 1 if self.geometry.channels_last else 2, len(self.geometry.axes)
        if not self.adjoint:
            kept = self.geometry.batch_and_channels
            means = out._replace(shape=kept(out.shape), strides=kept(out.strides))
            over_axes("mean", axis, span, dtype=self.dtype).plan(
                plan, [given, *[None] * 5], [means]
            )
            return
        walker = Walker(plan, Ragged(out.shape, 0, 0, Grouping("whole", 1)), (None, None, None))
        size = math.prod(out.shape[axis : axis + span])
        if varies(size):
            plan.launch(store_reciprocal, 1, size, buffer := plan.scratch(type, 1))
        else:
            buffer = plan.constant(type, 1 / size)
        share = given._replace(shape=(1,) * len(out.shape), dtype=dtype_of(type), buffer=buffer)
        spread_rows(
            walker, walker.operand(given, POSITION) * walker.operand(share, POSITION), type, out
        )

    def _few_totals(self, axis: Axis) -> tuple[NDArray[Any], int]:
        """Those of a short axis with the same ends, and the place of one that the rest repeat."""
        is_padded, before = self.kind == "padded mean", pin(axis.before)
        if self.kind == "linear":
            middle, kept = before, 2
        elif (is_padded or before <= 0) and axis.reach.stop <= axis.size + axis.after * is_padded:
            return np.array([float(pin(axis.kernel))]), 0
        else:
            middle = max(-(-before // pin(axis.stride)), 0)
            kept = middle + 3 + (maximum(axis.after, 0) - 2) // axis.stride
        fewer = maximum(axis.count - kept, 0)
        short = axis._replace(size=axis.size - fewer * axis.stride, count=axis.count - fewer)
        return self.totals(Axis(*map(pin, short))), middle

    def totals(self, axis: Axis) -> NDArray[Any]:
        """What to divide by, at each place of an axis."""
        if self.kind == "linear":
            totals = np.ones(axis.size)
            edge = 1 - triangle(axis)[axis.kernel - axis.before :]  # Less a missing neighbour.
            totals[: axis.before], totals[axis.size - axis.before :] = edge, edge[::-1]
            return totals
        is_padded = self.kind == "padded mean"
        low, high = -axis.before * is_padded, axis.size + axis.after * is_padded
        starts = np.arange(axis.count, dtype=np.int64) * axis.stride - axis.before
        first, end = (
            np.clip(-((starts - edge) // axis.dilation), 0, axis.kernel) for edge in (low, high)
        )
        return np.asarray(end - first, float)

    def vjp(self, inputs: Arrays, grads: Arrays, wanted: Sequence[bool]) -> Arrays:
        dtype = real(inputs[0].dtype, "an argument")
        return ir.apply(self._replace(adjoint=not self.adjoint, dtype=dtype), grads)


def _table(plan: Plan, type: Type, values: Any, *labels: str) -> Strided:
    strides = contiguous_strides(np.shape(values), type.size)
    return Strided(plan.constant(type, values), dict(zip(labels, strides, strict=True)))


def _stretched(
    plan: Plan, type: Type, values: NDArray[Any], middle: int, label: str, sizes: Sizes
) -> Strided:
    """A table along a label, in which the value at `middle` takes all the further places."""
    middle = min(middle, len(values) - 1)
    if not varies(more := sizes[label] - len(values)):
        return _table(plan, type, np.insert(values, middle, np.full(more, values[middle])), label)
    short, table = _table(plan, type, values, label), Strided.scratch(plan, type, [label], sizes)
    pieces = [
        (short, 0, middle),
        (short.at({label: middle}).without([label]), middle, more),
        (short.at({label: middle}), middle + more, len(values) - middle),
    ]
    for source, start, size in pieces:
        copy(plan, {label: size}, source, table.at({label: start}), loose=label)
    return table


def triangle(axis: Axis) -> NDArray[Any]:
    distances = np.abs(np.arange(axis.kernel) - (axis.kernel - 1) / 2)
    return np.asarray(1 - distances / axis.stride)
