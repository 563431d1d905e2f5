"""The checks. A wrong operator raises `AssertionError`, and a wrong use of a check `dm.Error`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from demitasse.errors import BadValue
from demitasse.ir.dtypes import NumPyArray
from demitasse.testing.subjects import Subject, as_list


def _copies(inputs: Iterable[Any]) -> list[Any]:
    """So that neither an operator nor a reference can change what the other sees."""
    return [each.copy() if isinstance(each, np.ndarray) else each for each in inputs]


def _compare(got: Any, expected: Any, what: str, rtol: float, atol: float) -> None:
    got, expected = np.asarray(got), np.asarray(expected)
    if got.shape != expected.shape and (got.size, expected.size) != (1, 1):
        raise AssertionError(f"{what} has shape {got.shape}, but {expected.shape} is expected")
    if got.dtype.kind in "OSUbiu":
        np.testing.assert_array_equal(got, expected.reshape(got.shape), f"{what} is wrong")
    else:
        wanted = expected.reshape(got.shape).astype(float)
        np.testing.assert_allclose(
            got.astype(float), wanted, rtol, atol, err_msg=f"{what} is wrong"
        )


def check_inference(
    subject: Subject, inputs: Sequence[Any], outputs: Sequence[Any], required: bool
) -> None:
    specs = as_list(subject.infer(*inputs)) if subject.infer else [None] * len(outputs)
    if len(specs) != len(outputs):
        raise AssertionError(f"there are {len(outputs)} outputs, but {len(specs)} are inferred")
    for number, (spec, output) in enumerate(zip(specs, outputs, strict=True)):
        if spec is None:
            if required:
                raise AssertionError(f"the shape of output {number} is not inferred")
            continue
        sizes = zip(spec.shape, output.shape, strict=False)
        if len(spec.shape) != output.ndim or any(a not in (None, b) for a, b in sizes):
            raise AssertionError(
                f"output {number} has shape {output.shape}, but {spec} is inferred"
            )
        if spec.dtype != output.dtype:
            raise AssertionError(
                f"output {number} has dtype {output.dtype}, but {spec} is inferred"
            )


def gradients(subject: Subject, grads: list[Any], inputs: Sequence[Any]) -> list[Any]:
    if subject.gradient is None:
        raise BadValue("the subject has no gradient to check")
    found = subject.gradient(_copies(grads), *_copies(inputs))
    found = [found] if hasattr(found, "indices") else as_list(found)
    if len(found) > len(inputs):
        raise AssertionError(f"there are {len(inputs)} inputs, but {len(found)} gradients")
    return [*found, *[None] * (len(inputs) - len(found))]


def densified(grad: Any, like: NumPyArray) -> NumPyArray:
    if not hasattr(grad, "indices"):
        return np.asarray(grad)
    total = np.zeros(like.shape)
    np.add.at(total, grad.indices, grad.values)
    return total


def check_reference(
    subject: Subject,
    inputs: Sequence[Any],
    reference: Callable[..., Any],
    *,
    threshold: float = 1e-4,
    atol: float | None = None,
    outputs: Iterable[int] | None = None,
    gradient_reference: Callable[..., Any] | None = None,
    gradient_of: int | None = None,
    require_inferred: bool = False,
) -> list[Any]:
    """Compare the outputs with a reference's and with what is inferred for them, and give them.

    Args:
        subject: The operator.
        inputs: What it and the reference are called with.
        reference: Gives the right outputs.
        threshold: The relative error allowed, for gradients too. Integers must be exact.
        atol: The absolute error allowed. By default, `threshold`.
        outputs: The numbers of the outputs to compare. By default, all.
        gradient_reference: From an output's gradient, the reference's outputs and the inputs, to
            each input's gradient: an array, `(values, indices)` or None.
        gradient_of: The number of that output. Its value serves as its gradient.
        require_inferred: Whether an output whose shape is not inferred is a failure.
    """
    if (gradient_reference is None) != (gradient_of is None):
        raise BadValue("a gradient reference and the output that it is for must be given together")
    limits = threshold, threshold if atol is None else atol
    got, expected = as_list(subject.run(*_copies(inputs))), as_list(reference(*_copies(inputs)))
    if outputs is None and len(got) != len(expected):
        raise AssertionError(f"there are {len(got)} outputs, but the reference has {len(expected)}")
    for number in range(len(got)) if outputs is None else outputs:
        _compare(got[number], expected[number], f"output {number}", *limits)
    check_inference(subject, inputs, got, require_inferred)
    if gradient_reference is None or gradient_of is None:
        return got
    grads = [each if number == gradient_of else None for number, each in enumerate(got)]
    found = gradients(subject, grads, inputs)
    wanted = list(gradient_reference(got[gradient_of].copy(), expected, _copies(inputs)))
    if len(wanted) != len(inputs):
        raise BadValue(f"there are {len(inputs)} inputs, but {len(wanted)} reference gradients")
    for number, (grad, right) in enumerate(zip(found, wanted, strict=True)):
        what = f"the gradient of input {number}"
        if (grad is None) != (right is None):
            raise AssertionError(f"{what} is {'missing' if grad is None else 'not expected'}")
        if isinstance(right, tuple) and np.array_equal(getattr(grad, "indices", -1), right[1]):
            _compare(grad.values, right[0], what, *limits)
        elif grad is not None:
            right = _Rows(*right) if isinstance(right, tuple) else right
            _compare(
                densified(grad, inputs[number]), densified(right, inputs[number]), what, *limits
            )
    return got


class _Rows(NamedTuple):
    values: Any
    indices: Any


def slopes(
    subject: Subject,
    inputs: Sequence[Any],
    wrt: int,
    outputs: Iterable[int],
    stepsize: float,
    seed: int | None,
) -> tuple[NumPyArray, NumPyArray]:
    """The operator's gradient of one input, and that by central differences.

    Without a seed, each output is its own gradient: the loss is half the sum of their squares.
    """
    if not 0 <= wrt < len(inputs) or not (outputs := list(outputs)) or not stepsize > 0:
        raise BadValue("a gradient check needs one of the inputs, some outputs and a positive step")
    x, results = np.array(inputs[wrt], order="C"), as_list(subject.run(*_copies(inputs)))
    grads: list[Any] = [None] * len(results)
    random = np.random.default_rng(seed or 0)
    for number in outputs:
        y = results[number]
        grads[number] = y if seed is None else random.uniform(-1, 1, y.shape).astype(y.dtype)
    if (grad := gradients(subject, grads, inputs)[wrt]) is None:
        raise AssertionError(f"input {wrt} has no gradient")

    def terms(place: int, step: float) -> tuple[float, NumPyArray]:
        moved = _copies([*inputs[:wrt], x, *inputs[wrt + 1 :]])
        moved[wrt].flat[place] += step
        at, found = float(moved[wrt].flat[place]), as_list(subject.run(*moved))
        ys = {n: np.asarray(found[n], float) for n in outputs}
        return at, np.concatenate(
            [(y * (y / 2 if seed is None else grads[n])).ravel() for n, y in ys.items()]
        )

    estimate = np.zeros(x.shape)
    for place in range(x.size):
        (high, above), (low, below) = terms(place, stepsize), terms(place, -stepsize)
        change = (above - below).sum() if above.size == below.size else above.sum() - below.sum()
        estimate.flat[place] = change / (high - low or 2 * stepsize)
    return densified(grad, x), estimate


def check_gradient(
    subject: Subject,
    inputs: Sequence[Any],
    wrt: int = 0,
    *,
    outputs: Iterable[int] = (0,),
    threshold: float = 5e-3,
    stepsize: float = 1e-2,
    seed: int | None = 0,
) -> None:
    """Compare the gradient of input `wrt` with central differences, element by element.

    The `outputs` get random gradients, or with `seed=None` their own values. `threshold` bounds
    both the absolute and the relative error.
    """
    grad, estimate = slopes(subject, inputs, wrt, outputs, stepsize, seed)
    if grad.shape != estimate.shape:
        raise AssertionError(f"input {wrt} has shape {estimate.shape}, its gradient {grad.shape}")
    _compare(grad, estimate, f"the gradient of input {wrt}", threshold, threshold)


def check_agreement(
    subjects: Sequence[Subject],
    inputs: Sequence[Any],
    *,
    outputs: Iterable[int] | None = None,
    threshold: float = 1e-4,
) -> None:
    """Run several forms of an operator, as on different devices, and compare with the first."""
    if not subjects:
        raise BadValue("check_agreement needs a subject")
    first, *others = (as_list(subject.run(*_copies(inputs))) for subject in subjects)
    for number in range(len(first)) if outputs is None else outputs:
        for place, results in enumerate(others, 1):
            _compare(
                results[number],
                first[number],
                f"output {number} of subject {place}",
                threshold,
                threshold,
            )
