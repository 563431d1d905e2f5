"""`OptimizerStep`."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from demitasse.errors import BadType, BadValue
from demitasse.ir.dtypes import FLOAT64, floating, real
from demitasse.ir.primitive import Arrays, Movement
from demitasse.ir.spec import Cost, Spec, bytes_of, total
from demitasse.jit.sizes import pin
from demitasse.jit.types import F64
from demitasse.kernels import formula as f
from demitasse.kernels.cpu.operands import POSITION
from demitasse.kernels.cpu.update import TABLE
from demitasse.kernels.formula import Formula
from demitasse.plans.plan import Plan, Tensor
from demitasse.plans.updates import revise_rows
from demitasse.primitives.sparse import check_rows, check_sparse

#: A running mean stops once its steps round away. With these, that is within 5% of its goal.
MOST_DECAY = {"bfloat16": 0.9, "float16": 0.99}


@dataclass(frozen=True)
class OptimizerStep(Movement):
    """Inputs: the parameter and its state, the gradient, its rows if sparse, and the settings.

    The settings are an array because they change from step to step, and the plan should not.
    """

    #: From the gradient, the state and the settings: the direction and the new state.
    rule: Callable[..., list[Formula]]
    #: For each element.
    flops: int
    #: The state has one number for each row.
    by_row: bool
    names: tuple[str, ...]
    decays: bool
    #: That of a sparse gradient, were it dense.
    dense_shape: tuple[int, ...] | None
    #: The gradient is negated.
    ascends: bool = False
    #: The decay goes past the rule, as in AdamW.
    decouples: bool = False

    def shapes(self, inputs: Arrays) -> Sequence[Spec]:
        param, *state, grad, indices, _ = inputs
        real(grad.dtype, "grad")
        shape = tuple(param.shape)
        given = tuple(grad.shape) if self.dense_shape is None else self.dense_shape
        if given != shape:
            raise BadValue(f"grad has shape {given}, but param has shape {shape}")
        if indices is not None:
            check_sparse(indices, grad, shape)
        if self.by_row and not shape:
            raise BadValue("param has shape (), but must have rows")
        for name, array in zip(self.names[1:], state, strict=True):
            if name != "moment1" and array.dtype.name in MOST_DECAY:
                raise BadType(
                    f"{name} has dtype {array.dtype.name}, but must be float32 or float64: "
                    "half precision is too small for squares, whose sum would stop growing"
                )
            if tuple(array.shape) != (wanted := shape[:1] if self.by_row else shape):
                raise BadValue(
                    f"{name} has shape {tuple(array.shape)}, but must have shape {wanted}"
                )
        return [
            Spec(array.shape, floating(array.dtype, name))
            for name, array in zip(self.names, inputs, strict=False)
        ]

    def cost(self, inputs: Arrays) -> Cost:
        *targets, grad, indices, _ = inputs
        rows = tuple(grad.shape[:1])
        touched = bytes_of(*(Spec(rows + tuple(a.shape[1:]), a.dtype) for a in targets))
        flops = (self.flops + 2 * self.decays) * math.prod(grad.shape)
        return Cost(flops, total(touched, bytes_of(grad, indices)), touched, bytes_of(targets[0]))

    def plan(self, plan: Plan, inputs: Arrays, outputs: Sequence[Tensor]) -> None:
        *targets, grad, indices, settings = inputs
        lookup = None if indices is None else check_rows(plan, indices, targets[0].shape[0]).lookup
        numbers = [settings.buffer.bytes_on(8 * i) for i in range(settings.size)]
        if self.by_row:
            numbers.append(plan.constant(F64, pin(math.prod(grad.shape[1:]))))
        operands = [*((target, TABLE) for target in targets), (grad, POSITION)]
        operands += [(Tensor((), (), FLOAT64, number), POSITION) for number in numbers]
        revise_rows(plan, self.formulas(len(numbers)), operands, grad.shape, lookup)

    def formulas(self, settings: int) -> tuple[Formula, ...]:
        """The new parameter and state, from those, the gradient and so many settings."""
        count = len(self.names)
        param, *state = map(f.operand, range(count))
        slope, rate, decay, *more = map(f.operand, range(count, count + 1 + settings))
        slope, shrink = -slope if self.ascends else slope, decay * param * self.decays
        direction, *state = self.rule(slope if self.decouples else slope + shrink, *state, *more)
        direction = direction + shrink if self.decouples else direction
        return param - rate * direction, *state
