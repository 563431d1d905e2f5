"""Other optimizers

Each is one pass over the parameter and its state. Those with `Momentum` in their name subtract the
step, and the others add it, so their `lr` is negative in training. The sparse ones work in place,
check every index first, and apply repeated ones in turn. State of integers or in half precision
becomes float32.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from demitasse import ir
from demitasse.caffe2.operators.common import holding
from demitasse.caffe2.operators.updating import UpdateBuilder, iteration, total_of
from demitasse.caffe2.runtime.schema import OperatorContext, operator, register
from demitasse.errors import BadValue
from demitasse.ir.dtypes import floating
from demitasse.ir.values import Value
from demitasse.kernels import formula as f
from demitasse.kernels.formula import Formula
from demitasse.ops import update_rules as rules
from demitasse.ops.elementwise import evaluated

Definition = Callable[..., list[Value]]


def _both(
    dense: str, sparse: str, inputs: str, state: str, more: str = ""
) -> Callable[[Definition], Definition]:
    """Register the forms of a definition that takes `indices`, or None, first."""

    def decorate(definition: Definition) -> Definition:
        names = inputs.split()
        place = names.index("indices")

        @functools.wraps(definition)
        def whole(*xs: Value, **keywords: Any) -> list[Value]:
            return definition(None, *xs, **keywords)

        @functools.wraps(definition)
        def in_rows(*xs: Value, **keywords: Any) -> list[Value]:
            return definition(xs[place], *xs[:place], *xs[place + 1 :], **keywords)

        outputs = more.format(state) or state
        register(dense, whole, outputs, inputs=inputs.replace("indices", ""))
        for name in sparse.split():
            register(name, in_rows, outputs, inputs=inputs, in_place=state)
        return definition

    return decorate


def _squares(x: Value, name: str) -> Value:
    return total_of(lambda x: x * x, **{name: x})


class Momentum(NamedTuple):
    momentum: float = 0.0
    nesterov: bool = False


@operator("MomentumSGD", "grad moment")
def _momentum_alone(
    grad: Value, moment: Value, lr: Value, *, settings: Momentum, site: OperatorContext
) -> list[Value]:
    """`moment = momentum * moment + lr * grad`. `grad` becomes the step."""
    step = UpdateBuilder(site, grad, None)
    outputs = [step.table("grad", grad, 0), step.state("moment", moment, 1)]
    step.numbers(lr=lr, keep=settings.momentum)
    step.run(lambda g, m, lr, keep: rules.momentum(lr * g, m, keep, settings.nesterov))
    return outputs


@_both(
    "MomentumSGDUpdate",
    "SparseMomentumSGDUpdate",
    "grad moment lr param indices",
    "moment param",
    "grad {}",
)
def _momentum(
    indices: Value | None, *inputs: Value, settings: Momentum, site: OperatorContext
) -> list[Value]:
    """`MomentumSGD`, and then `param -= grad`."""
    return _momentum_step(indices, inputs, settings, site)


@operator(
    "FP32MomentumSGDUpdate FP16MomentumSGDUpdate",
    "grad moment param",
    inputs="grad moment lr param",
)
def _decayed_momentum(
    *inputs: Value,
    settings: Momentum,
    weight_decay: float = 0.0,
    fp32_update: bool = False,
    site: OperatorContext,
) -> list[Value]:
    """`MomentumSGDUpdate` of `grad + weight_decay * param`. It never computes in half precision."""
    return _momentum_step(None, inputs, settings, site, weight_decay)


def _momentum_step(
    indices: Value | None,
    inputs: Sequence[Value],
    settings: Momentum,
    site: OperatorContext,
    decay: float = 0,
) -> list[Value]:
    grad, moment, lr, param = inputs
    step = UpdateBuilder(site, param, indices)
    param, moment = step.table("param", param, 2), step.state("moment", moment, 1)
    grad = step.result("grad", step.owned(grad, 0))
    step.numbers(lr=lr, keep=settings.momentum, **({"weight_decay": decay} if decay else {}))

    def rule(w: Formula, m: Formula, g: Formula, *numbers: Formula) -> list[Formula]:
        lr, keep, wd = (*numbers, f.ZERO)[:3]
        change, m = rules.momentum(lr * (g + wd * w), m, keep, settings.nesterov)
        return [w - change, m, change]

    step.run(rule)
    return [grad, moment, param]


@operator("RmsProp", "grad squares moment")
def _rms_prop(
    grad: Value,
    squares: Value,
    moment: Value,
    lr: Value,
    *,
    decay: float = 0.9,
    momentum: float = 0.0,
    epsilon: float = 1e-5,
    site: OperatorContext,
) -> list[Value]:
    """`MomentumSGD` of the gradient over the root of its running mean square."""
    step = UpdateBuilder(site, grad, None)
    outputs = [step.table("grad", grad, 0), step.state("squares", squares, 1)]
    outputs.append(step.state("moment", moment, 2))
    step.numbers(lr=lr, take=1 - decay, keep=momentum, epsilon=epsilon)

    def rule(g: Formula, s: Formula, m: Formula, *numbers: Formula) -> list[Formula]:
        lr, take, keep, eps = numbers
        s += take * (g * g - s)
        change, m = rules.momentum(lr * g / f.sqrt(eps + s), m, keep, False)
        return [change, s, m]

    step.run(rule)
    return outputs


class Adam(NamedTuple):
    beta1: float = 0.9
    beta2: float = 0.999
    epsilon: float = 1e-5
    enableRAdam: bool = False

    def at(self, count: Any) -> tuple[float, float, float]:
        """What is added to the root, and the factors of the two moments."""
        t, beta1, beta2 = count + np.float64(1), np.float32(self.beta1), np.float32(self.beta2)
        first, second, limit = 1 - beta1**t, 1 - beta2**t, 2 / np.float64(1 - beta2) - 1
        if not self.enableRAdam:
            return self.epsilon, np.sqrt(second) / first, 1
        if (length := limit - 2 * t * beta2**t / second) < 5:  # Too soon to trust the variance.
            return 1, 1 / first, 0
        ratio = (length - 4) * (length - 2) * limit / ((limit - 4) * (limit - 2) * length)
        return self.epsilon, np.sqrt(ratio) / first, 1 / second


@_both(
    "Adam",
    "SparseAdam RowWiseSparseAdam",
    "param moment1 moment2 indices grad lr iter",
    "param moment1 moment2",
    "{} direction?",
)
def _adam(
    indices: Value | None, *inputs: Value, settings: Adam, site: OperatorContext
) -> list[Value]:
    """`iter` counts from 0. `enableRAdam` rectifies it. `RowWise`: one `moment2` a row."""
    param, moment1, moment2, grad, lr, count = inputs
    step, by_row = UpdateBuilder(site, param, indices), site.proto.type.startswith("RowWise")
    outputs = [step.table("param", param, 0), step.state("moment1", moment1, 1)]
    outputs.append(step.state("moment2", moment2, 2, by_row))
    step.grad(grad)
    outputs += [step.new_result("direction", grad)] if site.outputs > 3 else []
    factors = ir.host(settings.at, [iteration(count)], [3], "float64")
    eps, unbias1, unbias2 = (ir.narrow(factors, 0, n, n + 1) for n in range(3))
    step.numbers(lr=lr, width=step.width, eps=eps)
    step.numbers(keep1=settings.beta1, take1=1 - settings.beta1, unbias1=unbias1)
    step.numbers(keep2=settings.beta2, take2=1 - settings.beta2, unbias2=unbias2)

    def rule(w: Formula, m: Formula, v: Formula, *others: Formula) -> list[Formula]:
        g, lr, width, *numbers = others[len(step.results) :]
        direction, m, v = rules.adam(g, m, v, *numbers, width=width if by_row else None)
        return [w + lr * direction, m, v, direction][: len(outputs)]

    step.run(rule)
    return outputs


@_both("Adadelta", "SparseAdadelta", "param squares steps indices grad lr", "param squares steps")
def _adadelta(
    indices: Value | None,
    *inputs: Value,
    epsilon: float = 1e-5,
    decay: float = 0.95,
    site: OperatorContext,
) -> list[Value]:
    """The state is the running mean square of the gradients, and that of the steps."""
    param, squares, steps, grad, lr = inputs
    step = UpdateBuilder(site, param, indices)
    outputs = [step.table("param", param, 0), step.state("squares", squares, 1)]
    outputs.append(step.state("steps", steps, 2))
    step.grad(grad)
    step.numbers(lr=lr, decay=decay, epsilon=epsilon)

    def rule(w: Formula, s: Formula, d: Formula, g: Formula, *numbers: Formula) -> list[Formula]:
        direction, *state = rules.adadelta(g, s, d, *numbers[1:])
        return [w + numbers[0] * direction, *state]

    step.run(rule)
    return outputs


class Ftrl(NamedTuple):
    alpha: float = 0.005
    beta: float = 1.0
    lambda1: float = 0.001
    lambda2: float = 0.001


@_both("Ftrl", "SparseFtrl", "param nz indices grad alpha?", "param nz")
def _ftrl(
    indices: Value | None, *inputs: Value, settings: Ftrl, site: OperatorContext
) -> list[Value]:
    """Follow the regularized leader. `nz` has two sums for each element of `param`."""
    param, nz, grad, *alpha = inputs
    step = UpdateBuilder(site, param, indices)
    param, nz = step.table("param", param, 0), step.owned(step.widened("nz", nz), 1)
    pairs = holding(nz, (step.rows, step.width, 2), "nz")
    step.tables.update(n=pairs.picked(2, 0), z=pairs.picked(2, 1))
    if grad.ndim == 1:  # Caffe2 takes a flat gradient for this update alone.
        step.grad(holding(grad, (step.positions, step.width), "grad"), step.positions)
    else:
        step.grad(grad)
    step.numbers(**settings._asdict() | dict(zip(["alpha"], alpha, strict=False)))
    step.run(rules.ftrl)
    return [param, nz]


@_both(
    "Wngrad",
    "SparseWngrad",
    "param b indices grad lr",
    "param b",
    "{} effective_lr? update?",
)
def _wngrad(
    indices: Value | None, *inputs: Value, epsilon: float = 1e-5, site: OperatorContext
) -> list[Value]:
    """The rate is `lr / (b + epsilon)`. The number `b` then gains `‖grad‖² / b`."""
    param, b, grad, lr = inputs
    step, floor = UpdateBuilder(site, param, indices), epsilon * (indices is None)
    b, lr = holding(step.widened("b", b), [1], "b"), holding(lr, [1], "lr")
    floating(lr.dtype, "lr")
    rate = ir.host(lambda lr, b: lr / (b + epsilon), [lr, b], [1], b.dtype)
    total = _squares(grad, "grad")
    b = ir.host(lambda b, total: b + total / (b + floor), [b, total], inputs[1].shape, b.dtype)
    outputs = [step.table("param", param, 0), b, rate]
    step.grad(grad)
    outputs += [step.new_result("update", grad)] if site.outputs > 3 else []
    step.numbers(rate=rate)
    step.run(lambda w, *x: [w + x[-2] * x[-1], x[-2] * x[-1]][: 1 + len(step.results)])
    return outputs


@_both(
    "Storm",
    "SparseStorm",
    "param moment total grad indices lr",
    "param moment total",
)
def _storm(
    indices: Value | None,
    *inputs: Value,
    momentum: float = 10.0,
    beta: float = 0.1,
    site: OperatorContext,
) -> list[Value]:
    """Recursive momentum. The rate falls with the cube root of the `total` of squared gradients."""
    param, moment, total, grad, lr = inputs
    step = UpdateBuilder(site, param, indices)
    dtype = (total := step.widened("total", total)).dtype
    terms = [holding(total, (), "total"), _squares(grad, "grad")]
    total = ir.host(np.add, terms, total.shape, dtype)
    floating((lr := holding(lr, (), "lr")).dtype, "lr")
    rate = ir.host(lambda lr, total: lr / np.cbrt(beta + total), [lr, total], (), dtype)
    outputs = [step.table("param", param, 0), step.state("moment", moment, 1), total]
    step.grad(grad)
    step.numbers(rate=rate, momentum=momentum)

    def rule(w: Formula, m: Formula, g: Formula, rate: Formula, c: Formula) -> list[Formula]:
        m = g + (f.ONE - c * rate * rate) * (m - g)
        return [w + rate * m, m]

    step.run(rule)
    return outputs


@operator("Lars", "factor")
def _lars(
    param: Value,
    grad: Value,
    weight_decay: Value,
    trust: Value,
    lr_max: Value,
    *,
    offset: float = 0.5,
    lr_min: float = 0.02,
) -> Any:
    """`trust / (‖grad‖ / ‖param‖ + weight_decay + offset)`, or 1 for zeros, within the bounds."""
    if param.size != grad.size or min(offset, lr_min) < 0 or math.isnan(offset):
        raise BadValue("grad must have the size of param, and offset and lr_min be 0 or more")

    def factor(w: Formula, g: Formula, wd: Formula, trust: Formula, *rest: Formula) -> Formula:
        high, low, offset = rest
        ratio = f.where(f.greater(w, 0), trust / (f.sqrt(g) / f.sqrt(w) + wd + offset), 1)
        return f.maximum(f.minimum(ratio, high), low)

    given = {"weight_decay": weight_decay, "trust": trust, "lr_max": lr_max}
    numbers = {name: holding(x, [1], name) for name, x in given.items()}
    norms = {name: _squares(x, name) for name, x in [("param", param), ("grad", grad)]}
    return evaluated(factor, **norms, **numbers, lr_min=lr_min, offset=offset)
