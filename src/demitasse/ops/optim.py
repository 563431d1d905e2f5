"""Optimizer steps: one operator, `Descend`, and a rule for each optimizer."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from demitasse.errors import BadType, BadValue
from demitasse.jit.types import F64
from demitasse.kernels import formula as f
from demitasse.kernels.cpu.operands import POSITION
from demitasse.kernels.cpu.update import TABLE
from demitasse.kernels.formula import Formula
from demitasse.ops import update_rules as rules
from demitasse.ops.arguments import bounded, integer
from demitasse.ops.containers import SparseGradient
from demitasse.ops.dtypes import FLOAT64, floating, real
from demitasse.ops.operator import Array, ArrayLike, Arrays, Front, Movement
from demitasse.ops.plan import Plan, Tensor
from demitasse.ops.revise import revise_rows
from demitasse.ops.sparse import check_rows, check_sparse
from demitasse.ops.spec import Cost, Spec, bytes_of, total

#: A running mean stops once its steps round away. With these, that is within 5% of its goal.
_MOST_DECAY = {"bfloat16": 0.9, "float16": 0.99}


def sgd(
    front: Front, /, param: Array, grad: ArrayLike, *, lr: float, weight_decay: float = 0
) -> None:
    """`param -= lr * grad`, in place.

    Here and in the other optimizers, `grad` may be `SparseRows`: then only its rows of `param`
    and of the state change. `weight_decay * param` is first added to the gradient.
    """
    _descend(front, "sgd", {"param": param}, grad, lr, weight_decay)


def adagrad(
    front: Front,
    /,
    param: Array,
    grad: ArrayLike,
    moment: Array,
    *,
    lr: float,
    eps: float = 1e-10,
    weight_decay: float = 0,
) -> None:
    """`moment += grad**2`, then `param -= lr * grad / (sqrt(moment) + eps)`, in place.

    `moment` has the shape of `param`, and starts as zeros.
    """
    targets = {"param": param, "moment": moment}
    _descend(front, "adagrad", targets, grad, lr, weight_decay, bounded(eps, "eps", 0))


def rowwise_adagrad(
    front: Front,
    /,
    param: Array,
    grad: ArrayLike,
    moment: Array,
    *,
    lr: float,
    eps: float = 1e-10,
    weight_decay: float = 0,
) -> None:
    """As `adagrad`, with one `moment` for each row, which gains the row's mean of `grad**2`."""
    targets = {"param": param, "moment": moment}
    _descend(front, "rowwise_adagrad", targets, grad, lr, weight_decay, bounded(eps, "eps", 0))


def adam(
    front: Front,
    /,
    param: Array,
    grad: ArrayLike,
    moment1: Array,
    moment2: Array,
    *,
    lr: float,
    step: int,
    beta1: float = 0.9,
    beta2: float = 0.999,
    eps: float = 1e-8,
    weight_decay: float = 0,
) -> None:
    """One step of Adam, in place. `step` counts from 1, and corrects the moments' bias.

    The moments have the shape of `param`, and start as zeros. A sparse gradient leaves the
    moments of other rows as they are, without decay.
    """
    step, settings = integer(step, "step", 1), [bounded(eps, "eps", 0)]
    for name, given in ("beta1", beta1), ("beta2", beta2):
        beta = bounded(given, name, 0, below=1)
        settings += beta, 1 - beta, 1 / (1 - beta**step)
    dtype = front.array(moment1, "moment1").dtype
    if dtype.itemsize == 2 and settings[1] > (most := _MOST_DECAY.get(dtype.name, 1)):
        rule = f"must be at most {most} for a moment1 of dtype {dtype.name}, which would stall"
        raise BadValue(f"beta1 is {beta1}, but {rule}")
    targets = {"param": param, "moment1": moment1, "moment2": moment2}
    _descend(front, "adam", targets, grad, lr, weight_decay, *settings)


def _descend(
    front: Front, rule: str, targets: dict[str, Any], grad: Any, lr: Any, decay: Any, *more: float
) -> None:
    settings = [bounded(lr, "lr"), bounded(decay, "weight_decay", 0), *more]
    if isinstance(grad, SparseGradient):
        shape, indices, grad = grad._shape, front.integers(grad._indices, "grad"), grad._values
    else:
        shape, indices = None, None
    op = Descend(rule, tuple(targets), settings[1] != 0, shape)
    inputs = front.array(grad, "grad"), indices, front.array(settings, "settings")
    front.update(op, (*targets.values(), *inputs), op.names)


#: Each rule, and its flops for an element.
_RULES: dict[str, tuple[Callable[..., list[Formula]], int]] = {
    "sgd": (lambda grad: [grad], 2),
    "adagrad": (rules.adagrad, 7),
    "rowwise_adagrad": (rules.rowwise_adagrad, 5),
    "adam": (rules.adam, 14),
}


@dataclass(frozen=True)
class Descend(Movement):
    """Inputs: the parameter and its state, the gradient, its rows if sparse, and the settings.

    The settings are an array because they change from step to step, and the plan should not.
    """

    rule: str
    names: tuple[str, ...]
    decays: bool
    #: That of a sparse gradient, were it dense.
    dense_shape: tuple[int, ...] | None

    def shapes(self, inputs: Arrays) -> Sequence[Spec]:
        param, *state, grad, indices, _ = inputs
        real(grad.dtype, "grad")
        shape = tuple(param.shape)
        given = tuple(grad.shape) if self.dense_shape is None else self.dense_shape
        if given != shape:
            raise BadValue(f"grad has shape {given}, but param has shape {shape}")
        if indices is not None:
            check_sparse(indices, grad, shape)
        by_row = self.rule == "rowwise_adagrad"
        if by_row and not shape:
            raise BadValue("param has shape (), but must have rows")
        for name, array in zip(self.names[1:], state, strict=True):
            if name != "moment1" and array.dtype.name in _MOST_DECAY:
                raise BadType(
                    f"{name} has dtype {array.dtype.name}, but must be float32 or float64: "
                    "half precision is too small for squares, whose sum would stop growing"
                )
            if tuple(array.shape) != (wanted := shape[:1] if by_row else shape):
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
        flops = (_RULES[self.rule][1] + 2 * self.decays) * math.prod(grad.shape)
        return Cost(flops, total(touched, bytes_of(grad, indices)), touched, bytes_of(targets[0]))

    def plan(self, plan: Plan, inputs: Arrays, outputs: Sequence[Tensor]) -> None:
        *targets, grad, indices, settings = inputs
        lookup = None if indices is None else check_rows(plan, indices, targets[0].shape[0]).lookup
        numbers = [settings.buffer.bytes_on(8 * i) for i in range(settings.size)]
        if self.rule == "rowwise_adagrad":
            numbers.append(plan.constant(F64, math.prod(grad.shape[1:])))
        operands = [*((target, TABLE) for target in targets), (grad, POSITION)]
        operands += [(Tensor((), (), FLOAT64, number), POSITION) for number in numbers]
        revise_rows(plan, self.formulas(len(numbers)), operands, grad.shape, lookup)

    def formulas(self, settings: int) -> tuple[Formula, ...]:
        """The new parameter and state, from those, the gradient and so many settings."""
        count = len(self.names)
        param, *state = map(f.operand, range(count))
        slope, rate, decay, *more = map(f.operand, range(count, count + 1 + settings))
        slope = slope + decay * param if self.decays else slope
        direction, *state = _RULES[self.rule][0](slope, *state, *more)
        return param - rate * direction, *state
