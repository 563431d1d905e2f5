"""Optimizers that keep more

They tune their own rates, count the steps that a row has missed, or treat columns as groups.
The conventions are those of the other optimizers.
"""

from __future__ import annotations

import itertools
import math
from typing import Any, NamedTuple

import numpy as np

from demitasse import ir
from demitasse.caffe2.operators.common import converted_to, flattened, holding, matrix, with_rank
from demitasse.caffe2.operators.optimizers import Ftrl
from demitasse.caffe2.operators.updating import UpdateBuilder, iteration, total_of
from demitasse.caffe2.runtime.schema import OperatorContext, operator
from demitasse.errors import BadType
from demitasse.ir.arguments import bounded, integer
from demitasse.ir.dtypes import FLOAT32, FLOAT64, INT64, NumPyArray, floating
from demitasse.ir.values import Value
from demitasse.kernels import formula as f
from demitasse.kernels.formula import Formula
from demitasse.ops import update_rules as rules
from demitasse.ops.axes import summed
from demitasse.ops.elementwise import evaluated, exact_dtype
from demitasse.ops.movement import check_range, concatenate
from demitasse.ops.updates import revise


@operator("GFtrl", "param nz")
def _group_ftrl(
    param: Value,
    nz: Value,
    grad: Value,
    alpha: Value | None = None,
    *,
    settings: Ftrl,
    site: OperatorContext,
) -> list[Value]:
    """`Ftrl` whose `lambda1` acts on whole columns of `param`, so that they vanish together."""
    with_rank(param, "param", 1)
    w, nz = matrix(param), UpdateBuilder(site, param, None).widened("nz", nz)
    pairs = holding(nz, (*w.shape, 2), "nz")
    rate = holding(alpha, (), "alpha") if alpha else settings.alpha
    old = {"n": pairs.picked(2, 0), "z": pairs.picked(2, 1), "grad": holding(grad, w.shape, "grad")}
    n, z = (
        evaluated(lambda *x, k=k: rules.ftrl_sums(*x)[k], **old, param=w, alpha=rate)
        for k in (0, 1)
    )

    def weight(_: Formula, n: Formula, z: Formula, squares: Formula, *rest: Formula) -> Formula:
        rows, alpha, beta, l1, l2 = rest
        limit, norm = l1 * f.sqrt(rows), f.sqrt(squares)
        shrunk = z * (limit / norm - 1) / ((beta + f.sqrt(n)) / alpha + l2)
        return f.where(f.same(f.maximum(norm, limit), limit), 0, shrunk)

    squares = summed(lambda z: z * z, {"z": z}, w.shape[1:], exact_dtype(z))
    numbers = {"rows": w.shape[0]} | settings._asdict() | {"alpha": rate}
    w = evaluated(weight, param=w, n=n, z=z, squares=squares, **numbers)
    pairs = concatenate([ir.reshape(x, (x.size, 1)) for x in (n, z)], 1)
    return [ir.reshape(w, param.shape), ir.reshape(pairs, nz.shape)]


@operator("DecayAdagrad", "param moment1 moment2")
def _decay_adagrad(
    param: Value,
    moment1: Value,
    moment2: Value,
    grad: Value,
    lr: Value,
    iter: Value,
    *,
    beta1: float = 0.9,
    beta2: float = 0.999,
    epsilon: float = 1e-5,
    weight_decay: float = 0.0,
    bias_correction_first: bool = True,
    site: OperatorContext,
) -> list[Value]:
    """Adagrad on a running mean of gradients, with weight decay apart. `beta2` has no effect."""
    step = UpdateBuilder(site, param, None)
    outputs = [step.table("param", param, 0), step.state("moment1", moment1, 1)]
    outputs.append(step.state("moment2", moment2, 2))
    step.grad(grad)
    lag = np.float64(beta1 * bias_correction_first)
    unbias = ir.host(lambda t: 1 / (1 - lag ** (t + 1.0)), [iteration(iter)], (), FLOAT64)
    step.numbers(lr=lr, keep=beta1, take=1 - beta1, unbias=unbias, eps=epsilon, wd=weight_decay)

    def rule(w: Formula, m: Formula, h: Formula, g: Formula, *numbers: Formula) -> list[Formula]:
        lr, keep, take, unbias, eps, wd = numbers
        m, h = keep * m + take * g, h + g * g
        return [w + lr * (rules.scaled(m * unbias, h, eps) + wd * w), m, h]

    step.run(rule)
    return outputs


def _gaps(step: UpdateBuilder, last_seen: Value, iter: Value, more: int) -> None:
    """Stamp the rows with `iter + more`, and give `step` a column of the ages of the old stamps."""
    if last_seen.dtype != INT64:
        raise BadType(f"last_seen has dtype {last_seen.dtype}, but must be int64")
    stamps = {"last_seen": holding(last_seen, (step.rows, 1), "last_seen")}
    gaps = {"gaps": ir.empty((step.positions, 1), INT64)}
    rule = lambda seen, _, t: [t + more, f.maximum(t + more - seen, 0)]  # noqa: E731
    revise(rule, stamps, {"iter": iteration(iter)}, step.indices, results=gaps)
    step.column("gaps", gaps["gaps"])


_SMART = "param moment1 moment2 last_seen"


@operator("SmartDecaySparseAdam", _SMART, inputs=f"{_SMART} indices grad lr iter", in_place=_SMART)
def _smart_adam(
    *inputs: Value,
    beta1: float = 0.9,
    beta2: float = 0.999,
    epsilon: float = 1e-5,
    site: OperatorContext,
) -> list[Value]:
    """`SparseAdam` without bias correction, in which a row makes up for the steps it missed."""
    param, moment1, moment2, last_seen, indices, grad, lr, count = inputs
    step = UpdateBuilder(site, param, indices)
    outputs = [step.table("param", param, 0), step.state("moment1", moment1, 1)]
    outputs += [step.state("moment2", moment2, 2), last_seen]
    step.grad(grad)
    step.numbers(lr=lr, b1=bounded(beta1, "beta1", 0, 1), b2=bounded(beta2, "beta2", 0, 1))
    step.numbers(epsilon=epsilon)
    _gaps(step, last_seen, count, 1)

    def rule(w: Formula, m: Formula, v: Formula, g: Formula, *others: Formula) -> list[Formula]:
        lr, b1, b2, eps, gap = others
        keep1, keep2 = (f.where(f.same(gap, 0), 1, f.exp(gap * f.log(b))) for b in (b1, b2))
        missed = m * f.where(f.greater(gap, 1), (b1 - keep1) / (f.ONE - b1), 0)
        m, v = keep1 * m + (f.ONE - b1) * g, keep2 * v + (f.ONE - b2) * g * g
        return [w + lr * rules.scaled(m + missed, v, eps), m, v]

    step.run(rule)
    return outputs


@operator("RowWiseCounter", "last_seen counts", in_place="last_seen counts")
def _count_rows(
    last_seen: Value,
    counts: Value,
    indices: Value,
    iter: Value,
    *,
    counter_halflife: int = -1,
    site: OperatorContext,
) -> list[Value]:
    """Count the updates of each row. Old ones fade with a half-life, without which it is idle."""
    if counter_halflife > 0:
        counts = counts if counts.dtype == FLOAT64 else converted_to(counts, FLOAT32)
        step = UpdateBuilder(site, flattened(counts), indices)
        counts = step.table("counts", counts, 1)
        step.numbers(rate=-math.log(2) / counter_halflife)
        _gaps(step, last_seen, iter, 0)
        step.run(lambda count, rate, gap: [count * f.exp(rate * gap) + 1])
    return [last_seen, counts]


@operator("LearningRateAdaption", "rate")
def _adapt(
    lr: Value,
    grad: Value,
    direction: Value,
    *,
    lr_alpha: float = 0.01,
    normalized_lr_adaption: bool = True,
) -> Any:
    """`lr * (1 - lr_alpha * cosine)` of the two arrays, or else `lr - lr_alpha * dot product`."""
    floating(lr.dtype, "lr")
    a, b = flattened(grad), holding(direction, [grad.size], "direction")

    def rate(lr: Formula, by: Formula, ab: Formula, aa: Formula, bb: Formula) -> Formula:
        cosine = ab / f.maximum(f.sqrt(aa), 1e-12) / f.maximum(f.sqrt(bb), 1e-12)
        return lr - by * (lr * cosine if normalized_lr_adaption else ab)

    pairs = {"ab": (a, b), "aa": (a, a), "bb": (b, b)}
    dots = {name: total_of(Formula.__mul__, grad=x, other=y) for name, (x, y) in pairs.items()}
    return evaluated(rate, lr=lr, by=lr_alpha, **dots)


class Tuner(NamedTuple):
    beta: float = 0.999
    curv_win_width: int = 20
    epsilon: float = 1e-6
    zero_debias: bool = True

    def tuned(self, t: Any, squares: Any, drift: Any, *state: NumPyArray) -> NumPyArray:
        """The rate, the momentum, the window and the memory after a step, in one vector.

        `squares` and `drift` are the squared norms of the gradient and of its running mean.
        The memory has running means: of the gradient's norm and its square, of the logarithms of
        the least and the greatest recent curvature, and of the distance to the optimum.
        """
        lr, mu, window, memory = (x.astype(float).ravel() for x in state)
        unbias = 1 / (1 - np.float64(self.beta) ** t) if self.zero_debias else 1
        take, eps = 1 - self.beta, self.epsilon
        squares = np.maximum(squares, eps)
        window[(t - 1) % window.size] = np.log(squares)
        memory[:4] += take * (
            [np.sqrt(squares), squares, window[:t].min(), window[:t].max()] - memory[:4]
        )
        memory[4] += take * (memory[0] / memory[1] - memory[4])
        if t > 1:
            low, high = np.maximum(np.exp(memory[2:4] * unbias), eps)
            variance = memory[1] * unbias - drift * unbias**2
            # The root of the momentum is 1 + y, for the real y with y³ + p y + p = 0.
            p = (memory[4] * unbias * low) ** 2 / (2 * np.maximum(variance, eps))
            w = np.cbrt(-(np.sqrt(p * p + 4 / 27 * p**3) + p) / 2)
            spread = np.sqrt(high / low)
            root = max(min(1 + w - p / (3 * w), 1 - 1e-6), (spread - 1) / (spread + 1))
            lr, mu = lr + take * ((1 - root) ** 2 / low - lr), mu + take * (root * root - mu)
        return np.concatenate([lr, mu, window, memory])


_FIN = "param moment lr mu window mean squares memory"


@operator("YellowFin", _FIN, inputs=f"{_FIN} grad iter")
def _yellow_fin(
    *inputs: Value, tuner: Tuner, nesterov: bool = False, site: OperatorContext
) -> list[Value]:
    """A step with momentum, after which `lr` and `mu` are tuned. `iter` counts from 1.

    `lr` is positive, as the step is subtracted.
    """
    param, moment, lr, mu, window, mean, squares, memory, grad, count = inputs
    sizes, count = [1, 1, integer(tuner.curv_win_width, "curv_win_width", 1), 5], iteration(count)
    small = {"lr": lr, "mu": mu, "window": window, "memory": memory}
    step = UpdateBuilder(site, param, None)
    for (name, x), size in zip(small.items(), sizes, strict=True):
        holding(x, [size], name)
        small[name] = step.widened(name, x)
    check_range(evaluated(lambda t: t - 1, t=count), "(iter - 1)", 2**62, "the limit is {last}")
    large = [step.table("param", param, 0), step.state("moment", moment, 1)]
    large += [step.state("mean", mean, 5), step.state("squares", squares, 6)]
    step.grad(grad)
    step.numbers(lr=small["lr"], mu=small["mu"], take=1 - bounded(tuner.beta, "beta", 0, 1))

    def rule(w: Formula, m: Formula, a: Formula, s: Formula, *others: Formula) -> list[Formula]:
        g, lr, mu, take = others
        change, m = rules.momentum(lr * g, m, mu, nesterov)
        return [w - change, m, a + take * (g - a), s + take * (g * g - s)]

    step.run(rule)
    norms = [total_of(lambda x: x * x, x=x) for x in (grad, step.tables["mean"])]
    given = [count, *norms, *small.values()]
    tuned, found = ir.host(tuner.tuned, given, [sum(sizes)], small["lr"].dtype), []
    for x, end, size in zip(small.values(), itertools.accumulate(sizes), sizes, strict=True):
        found.append(ir.reshape(ir.narrow(tuned, 0, end - size, end), x.shape))
    return [*large[:2], *found[:3], *large[2:], found[3]]
