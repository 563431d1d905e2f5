"""`MaxPool`, `LpPool` and the stencils of their gradients."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from demitasse import ir
from demitasse.ir.dtypes import DType, counting, dtype_of, real, working
from demitasse.ir.geometry import Geometry
from demitasse.ir.primitive import Array, Arrays
from demitasse.ir.spec import Cost, Spec, bytes_of
from demitasse.jit.types import F64, Type
from demitasse.kernels import formula as f
from demitasse.kernels.cpu.stencil import StencilRule
from demitasse.plans.plan import Plan, Tensor
from demitasse.plans.strided import Strided
from demitasse.plans.windows import stencils
from demitasse.primitives.segments.gather_apply import elementwise

_A, _B, _C, _D, _E = map(f.operand, range(5))
_IF_FIRST = f.where(f.is_position(_B), _A, 0)


def _cost(geometry: Geometry, each: int, inputs: Arrays, outputs: Sequence[Spec]) -> Cost:
    links = geometry.links(*geometry.batch_and_channels(inputs[0].shape))
    return Cost(links * each, bytes_of(*inputs), bytes_of(*outputs))


class Slide(NamedTuple):
    """Any rule of a stencil, as a step of a gradient. `sides` has x or y for each input."""

    geometry: Geometry
    rule: StencilRule
    sides: str
    adjoint: bool
    dtype: DType
    #: Fields after the inputs, which are the same everywhere. A new value needs no new kernel.
    numbers: tuple[float, ...] = ()

    def shapes(self, inputs: Arrays) -> Sequence[Spec]:
        return [self.geometry.spec("x" if self.adjoint else "y", inputs[0], self.dtype)]

    def cost(self, inputs: Arrays) -> Cost:
        return _cost(self.geometry, len(self.rule.term.steps()) + 1, inputs, self.shapes(inputs))

    def plan(self, plan: Plan, inputs: Arrays, outputs: Sequence[Tensor]) -> None:
        geometry, sizes = self.geometry, self.geometry.sizes_for(inputs[0])
        pairs = zip([*inputs, *outputs], self.sides + ("x" if self.adjoint else "y"), strict=True)
        *fields, out = (Strided.of(tensor, geometry.labels(side), sizes) for tensor, side in pairs)
        fields += [Strided(plan.constant(self.rule.type, [each]), {}) for each in self.numbers]
        stencils.slide(plan, geometry, sizes, self.adjoint, self.rule, fields, [out])

    def vjp(self, inputs: Arrays, grads: Arrays, wanted: Sequence[bool]) -> Arrays:
        """A field's is another stencil over the same links, which ends on that field's side."""
        if self.rule.finish is not None:
            return self._through_finish(self.rule.finish, inputs, grads[0], wanted)
        count, found = len(inputs), list[Any]()
        later = {n: f.operand(n + (n >= count)) for n in self.rule.term.operands()}
        term, sides = self.rule.term.replace(later), self.sides + ("x" if self.adjoint else "y")
        for number, (x, want) in enumerate(zip(inputs, wanted, strict=True)):
            slope = f.derivative(term, f.operand(number)) if want else f.ZERO
            if slope == f.ZERO:
                found.append(None)
                continue
            rule = replace(self.rule, term=_times(slope, f.operand(count)))
            dtype = real(x.dtype, "x")
            op = Slide(self.geometry, rule, sides, sides[number] == "x", dtype, self.numbers)
            found += ir.apply(op, [*inputs, grads[0]])
        return found

    def _through_finish(
        self, finish: f.Formula, inputs: Arrays, grad: Array, wanted: Sequence[bool]
    ) -> Arrays:
        """A finish reads only the fold and the inputs that lie on the result's side."""
        fold = self._replace(rule=replace(self.rule, finish=None), dtype=dtype_of(self.rule.type))
        fields = [*inputs, *[None] * len(self.numbers), *ir.apply(fold, inputs)]
        used = sorted(finish.operands())

        def gradient(number: int, like: Array) -> Array | None:
            if (slope := f.derivative(finish, f.operand(number))) == f.ZERO:
                return None
            return elementwise(
                lambda g, *xs: g * slope.replace(dict(zip(used, xs, strict=True))),
                [grad, *[fields[n] for n in used]],
                like,
            )

        found = [*fold.vjp(inputs, [gradient(len(fields) - 1, fields[-1])], wanted)]
        for n, x in enumerate(inputs):
            if wanted[n] and (own := gradient(n, x)) is not None:
                both = [found[n], own]
                found[n] = own if found[n] is None else elementwise(f.Formula.__add__, both, x)
        return found


def _times(slope: f.Formula, grad: f.Formula) -> f.Formula:
    """Where a choice makes the slope 0, so is the product, even with an infinite gradient."""
    if slope.operation != "where":
        return slope * grad
    condition, yes, no = slope.arguments
    return f.where(condition, _times(yes, grad), _times(no, grad))


class MaxPool(NamedTuple):
    geometry: Geometry
    ties: str
    #: The dtypes of its outputs after the values, each of which holds the winners' positions.
    indices: tuple[DType, ...]

    def with_residual(self, inputs: Arrays, out: None) -> Arrays | None:
        op = self._replace(indices=(*self.indices, dtype_of(self._positions)))
        return ir.apply(op, inputs) if self.ties == "first" else None

    @property
    def _positions(self) -> Type:
        return counting(math.prod(axis.size for axis in self.geometry.axes))

    def shapes(self, inputs: Arrays) -> Sequence[Spec]:
        dtypes = [real(inputs[0].dtype, "x"), *self.indices]
        return [self.geometry.spec("y", inputs[0], dtype) for dtype in dtypes]

    def cost(self, inputs: Arrays) -> Cost:
        return _cost(self.geometry, 1, inputs, self.shapes(inputs))

    def plan(self, plan: Plan, inputs: Arrays, outputs: Sequence[Tensor]) -> None:
        geometry, (x,), sizes = self.geometry, inputs, self.geometry.sizes_for(inputs[0])
        results = [Strided.of(output, geometry.labels("y"), sizes) for output in outputs]
        fold: Any = "argmax" if self.indices else "max"
        rule = StencilRule(working(x.dtype), _A, fold, position_type=self._positions)
        fields = [Strided.of(x, geometry.labels("x"), sizes)]
        stencils.slide(plan, geometry, sizes, False, rule, fields, results)

    def vjp(self, inputs: Arrays, grads: Arrays, wanted: Sequence[bool]) -> Arrays:
        x, grad, geometry = inputs[0], grads[0], self.geometry
        type, dtype = working(x.dtype), real(x.dtype, "x")
        if self.ties == "first":
            firsts = inputs[1]  # The residual.
            rule = StencilRule(type, _IF_FIRST, position_type=self._positions)
            return ir.apply(Slide(geometry, rule, "yy", True, dtype), (grad, firsts))
        (peaks,) = ir.apply(self._replace(indices=()), inputs)
        if self.ties == "split":
            rule = StencilRule(type, f.where(f.same(_A, _B), 1, 0), finish=_C / _D)
            (grad,) = ir.apply(
                Slide(geometry, rule, "xyy", False, dtype_of(type)), (x, peaks, grad)
            )
        rule = StencilRule(type, f.where(f.same(_A, _B), _C, 0))
        return ir.apply(Slide(geometry, rule, "xyy", True, dtype), (x, peaks, grad))


def _ratio(x: f.Formula, bound: f.Formula) -> f.Formula:
    """`abs(x) / bound`, but 1 where both are 0 or infinite."""
    return f.where(f.same(abs(x), bound), 1, abs(x) / bound)


class LpPool(NamedTuple):
    geometry: Geometry
    p: float
    dtype: DType

    @property
    def _type(self) -> Type:
        """A power multiplies the error of its base by p."""
        return F64 if self.p > 16 else working(self.dtype)

    @property
    def rule(self) -> StencilRule:
        """Powers are taken relative to a second field, the window's peak. The third is `p`."""
        power, root = f.exponent(self.p, _C), f.exponent(1 / self.p, 1 / _C)
        return StencilRule(self._type, _ratio(_A, _B) ** power, finish=_B * _D**root)

    def shapes(self, inputs: Arrays) -> Sequence[Spec]:
        return [self.geometry.spec("y", inputs[0], self.dtype)]

    def cost(self, inputs: Arrays) -> Cost:
        return _cost(self.geometry, 3, inputs, self.shapes(inputs))

    def plan(self, plan: Plan, inputs: Arrays, outputs: Sequence[Tensor]) -> None:
        geometry, sizes, type = self.geometry, self.geometry.sizes_for(inputs[0]), self._type
        x = Strided.of(inputs[0], geometry.labels("x"), sizes)
        out = Strided.of(outputs[0], geometry.labels("y"), sizes)
        peaks = Strided.scratch(plan, type, list(out.strides), sizes)
        stencils.slide(
            plan, geometry, sizes, False, StencilRule(type, abs(_A), "max"), [x], [peaks]
        )
        p = Strided(plan.constant(type, [self.p]), {})
        stencils.slide(plan, geometry, sizes, False, self.rule, [x, peaks, p], [out])

    def vjp(self, inputs: Arrays, grads: Arrays, wanted: Sequence[bool]) -> Arrays:
        (x,), type = inputs, self._type
        (norms,) = ir.apply(self._replace(dtype=dtype_of(type)), inputs)
        rule = StencilRule(
            type, _C * _ratio(_A, _B) ** f.exponent(self.p - 1, _D), finish=_E * f.sign(_A)
        )
        if self.p == 2:  # With no `abs`, so that the second derivative is right at 0.
            rule = StencilRule(type, _C * f.where(f.same(abs(_A), _B), f.sign(_A), _A / _B))
        op = Slide(self.geometry, rule, "xyy", True, real(x.dtype, "x"), (self.p - 1,))
        return ir.apply(op, (x, norms, grads[0]))
