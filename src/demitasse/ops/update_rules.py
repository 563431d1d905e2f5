"""The optimizers' arithmetic. A rule gives the direction to descend in, then the new state."""

from __future__ import annotations

from demitasse.kernels import formula as f
from demitasse.kernels.formula import Formula, Term


def scaled(numerator: Formula, squares: Formula, eps: Formula) -> Formula:
    """`numerator / (sqrt(squares) + eps)`; with `eps` of 0, an untouched entry stays put."""
    divisor = f.sqrt(squares) + eps
    return f.where(f.same(divisor, 0), 0, numerator / divisor)


def mean_square(grad: Formula, width: Term) -> Formula:
    return f.across(grad * grad) / width


def adagrad(grad: Formula, moment: Formula, eps: Formula) -> list[Formula]:
    squares = moment + grad * grad
    return [scaled(grad, squares, eps), squares]


def rowwise_adagrad(grad: Formula, moment: Formula, eps: Formula, width: Formula) -> list[Formula]:
    squares = moment + mean_square(grad, width)
    return [grad * scaled(f.ONE, squares, eps), squares]


def adam(
    grad: Formula, mean: Formula, squares: Formula, *settings: Formula, width: Term | None = None
) -> list[Formula]:
    """With a `width`, a row has one entry of `squares`."""
    eps, keep1, take1, unbias1, keep2, take2, unbias2 = settings
    gain = take2 * grad * grad if width is None else take2 * mean_square(grad, width)
    mean, squares = keep1 * mean + take1 * grad, keep2 * squares + gain
    return [scaled(mean * unbias1, squares * unbias2, eps), mean, squares]


def amsgrad(
    grad: Formula, mean: Formula, squares: Formula, peak: Formula, *settings: Formula
) -> list[Formula]:
    eps, _, _, unbias1, _, _, unbias2 = settings
    _, mean, squares = adam(grad, mean, squares, *settings)
    peak = f.maximum(peak, squares)
    return [scaled(mean * unbias1, peak * unbias2, eps), mean, squares, peak]


def momentum(
    step: Formula, velocity: Formula, keep: Formula, nesterov: bool, take: Term = 1
) -> list[Formula]:
    """If `step` includes the learning rate, so does the direction."""
    new = keep * velocity + step * take
    return [keep * new + step if nesterov else new, new]


def adadelta(
    grad: Formula, squares: Formula, steps: Formula, keep: Formula, eps: Formula
) -> list[Formula]:
    take = f.ONE - keep
    squares = keep * squares + take * grad * grad
    step = f.sqrt(steps + eps) / f.sqrt(squares + eps) * grad
    return [step, squares, keep * steps + take * step * step]


def ftrl_sums(
    squares: Formula, linear: Formula, grad: Formula, param: Formula, alpha: Formula
) -> list[Formula]:
    total = squares + grad * grad
    return [total, linear + grad - (f.sqrt(total) - f.sqrt(squares)) / alpha * param]


def ftrl(
    param: Formula, squares: Formula, linear: Formula, grad: Formula, *settings: Formula
) -> list[Formula]:
    """Unlike the others, it gives the new parameter itself."""
    alpha, beta, l1, l2 = settings
    total, linear = ftrl_sums(squares, linear, grad, param, alpha)
    shrunk = (f.sign(linear) * l1 - linear) / ((beta + f.sqrt(total)) / alpha + l2)
    is_small = f.same(f.maximum(abs(linear), l1), l1)
    return [f.where(is_small, 0, shrunk), total, linear]
