"""Optimizer steps: one operator, `OptimizerStep`, and a rule for each optimizer."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

from demitasse import ir
from demitasse.errors import BadValue
from demitasse.ir.arguments import bounded, integer
from demitasse.ir.containers import SparseGradient
from demitasse.ir.primitive import Array, ArrayLike, Gradient, Ordinal
from demitasse.kernels.formula import Formula
from demitasse.ops import update_rules as rules
from demitasse.ops.registry import op
from demitasse.primitives.optimizer import MOST_DECAY, OptimizerStep


@op(module="demitasse.optim")
def sgd(param: Array, grad: Gradient, *, lr: float, weight_decay: float = 0) -> None:
    """`param -= lr * grad`, in place.

    >>> param = np.ones(2)
    >>> dm.optim.sgd(param, [1.0, -2], lr=0.5)
    >>> param
    array([0.5, 2. ])

    Args:
        param: A writable array of floats.
        grad: Of the shape of `param`. If it is `SparseRows`, only its rows change, of `param` and
            of any state.
        lr: The learning rate. A positive one descends.
        weight_decay: This multiple of `param` is first added to the gradient.

    Returns:
        None.
    """
    _descend("sgd", {"param": param}, grad, lr, weight_decay)


@op(module="demitasse.optim")
def adagrad(
    param: Array,
    grad: Gradient,
    moment: Array,
    *,
    lr: float,
    eps: float = 1e-10,
    weight_decay: float = 0,
) -> None:
    """`moment += grad**2`, then `param -= lr * grad / (sqrt(moment) + eps)`, in place.

    >>> param, moment = np.ones(2), np.zeros(2)
    >>> dm.optim.adagrad(param, [1.0, -2], moment, lr=0.5)
    >>> param, moment
    (array([0.5, 1.5]), array([1., 4.]))

    Args:
        moment: Of the shape of `param`, in float32 or float64. It starts as zeros.
        eps: Keeps the divisor above 0.
        ...: As in `sgd`.

    Returns:
        None.
    """
    targets = {"param": param, "moment": moment}
    _descend("adagrad", targets, grad, lr, weight_decay, bounded(eps, "eps", 0))


@op(module="demitasse.optim")
def rowwise_adagrad(
    param: Array,
    grad: Gradient,
    moment: Array,
    *,
    lr: float,
    eps: float = 1e-10,
    weight_decay: float = 0,
) -> None:
    """As `adagrad`, with one `moment` for each row, which gains the row's mean of `grad**2`.

    >>> param, moment = np.ones((1, 2)), np.zeros(1)
    >>> dm.optim.rowwise_adagrad(param, [[1.0, 7]], moment, lr=0.5)
    >>> param, moment
    (array([[0.9, 0.3]]), array([25.]))

    Args:
        moment: `[rows]`, in float32 or float64. It starts as zeros.
        ...: As in `adagrad`.

    Returns:
        None.
    """
    targets = {"param": param, "moment": moment}
    _descend("rowwise_adagrad", targets, grad, lr, weight_decay, bounded(eps, "eps", 0))


@op(module="demitasse.optim")
def adam(
    param: Array,
    grad: Gradient,
    moment1: Array,
    moment2: Array,
    *,
    lr: float,
    step: Ordinal,
    beta1: float = 0.9,
    beta2: float = 0.999,
    eps: float = 1e-8,
    weight_decay: float = 0,
) -> None:
    """One step of Adam, in place.

    >>> param, first, second = np.ones(2), np.zeros(2), np.zeros(2)
    >>> dm.optim.adam(param, [1.0, -2], first, second, lr=0.5, step=1)
    >>> param.round(3)
    array([0.5, 1.5])

    A sparse gradient leaves the moments of other rows as they are, without decay.

    Args:
        moment1, moment2: Running means of the gradient and of its square, of the shape of `param`.
            They start as zeros, and `moment2` is float32 or float64.
        step: Counts from 1, and corrects the moments' bias.
        beta1, beta2: The share of each moment that a step keeps, from 0 to below 1.
        ...: As in `adagrad`.

    Returns:
        None.
    """
    settings = adam_settings(step, beta1, beta2, eps)
    dtype = ir.array(moment1, "moment1").dtype
    if dtype.itemsize == 2 and settings[1] > (most := MOST_DECAY.get(dtype.name, 1)):
        rule = f"must be at most {most} for a moment1 of dtype {dtype.name}, which would stall"
        raise BadValue(f"beta1 is {beta1}, but {rule}")
    targets = {"param": param, "moment1": moment1, "moment2": moment2}
    _descend("adam", targets, grad, lr, weight_decay, *settings)


def adam_settings(step: int, beta1: float, beta2: float, eps: float) -> list[float]:
    step, settings = integer(step, "step", 1), [bounded(eps, "eps", 0)]
    for name, given in ("beta1", beta1), ("beta2", beta2):
        beta = bounded(given, name, 0, below=1)
        settings += beta, 1 - beta, 1 / (1 - beta**step)
    return settings


def step_of(
    rule: str, names: Iterable[str], decays: bool, shape: tuple[int, ...] | None = None
) -> OptimizerStep:
    return OptimizerStep(*_RULES[rule], rule == "rowwise_adagrad", tuple(names), decays, shape)


def descend_together(
    arrays: Sequence[ArrayLike],
    settings: ArrayLike,
    *,
    rule: str,
    names: tuple[str, ...],
    is_sparse: bool,
    decays: bool,
    ascends: bool,
    decouples: bool,
) -> None:
    """One step for several parameters, with checked settings.

    Each has an array for each of the `names`, then its gradient, then the rows of a sparse one.
    """
    count = len(names) + 1 + is_sparse
    for start in range(0, len(arrays), count):
        inputs: list[Any] = [*arrays[start : start + count], None][: len(names) + 2]
        step = step_of(rule, names, decays, tuple(inputs[0].shape) if is_sparse else None)
        ir.update(replace(step, ascends=ascends, decouples=decouples), [*inputs, settings], names)


def _descend(
    rule: str, targets: dict[str, Any], grad: Any, lr: Any, decay: Any, *more: float
) -> None:
    settings = [bounded(lr, "lr"), bounded(decay, "weight_decay", 0), *more]
    if isinstance(grad, SparseGradient):
        shape, indices, grad = grad._shape, ir.integers(grad._indices, "grad"), grad._values
    else:
        shape, indices = None, None
    primitive = step_of(rule, targets, settings[1] != 0, shape)
    inputs = ir.array(grad, "grad"), indices, ir.array(settings, "settings")
    ir.update(primitive, (*targets.values(), *inputs), primitive.names)


#: Each rule, and its flops for an element.
_RULES: dict[str, tuple[Callable[..., list[Formula]], int]] = {
    "sgd": (lambda grad: [grad], 2),
    "adagrad": (rules.adagrad, 7),
    "rowwise_adagrad": (rules.rowwise_adagrad, 5),
    "adam": (rules.adam, 14),
    "amsgrad": (rules.amsgrad, 15),
    "momentum": (lambda grad, mean, keep, take: rules.momentum(grad, mean, keep, False, take), 5),
    "nesterov": (lambda grad, mean, keep, take: rules.momentum(grad, mean, keep, True, take), 7),
}
