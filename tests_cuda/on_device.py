"""Calls of `demitasse.torch` on the device, from and to NumPy arrays."""

import numpy as np
import torch

import demitasse as dm
import demitasse.torch as dt
from demitasse.cuda import presence
from demitasse.cuda.tensors import wrap
from tests.support.checks import assert_close, dense, results, seeded
from tests.support.tensors import flat, tensor

DEVICE = presence.device(0)


def placed(value, rng=None, grad=False):
    """With a generator, at times in another layout."""
    if isinstance(value, dict):
        return {name: placed(each, rng, grad) for name, each in value.items()}
    if isinstance(value, list):
        return [placed(each, rng, grad) for each in value]
    if isinstance(value, dm.QuantizedRows):
        return dt.QuantizedRows(placed(value.data), value.bits, value.shape[1])
    if not isinstance(value, np.ndarray):
        return value
    x, layout = tensor(value).to(DEVICE), 0 if rng is None else rng.integers(5)
    if layout == 1:
        x = x.permute(turned := [*range(x.ndim)][::-1]).contiguous().permute(turned)
    elif layout == 2:
        roomy = x.new_empty([2 * size for size in x.shape])
        x = roomy[(slice(1, None, 2),) * x.ndim].copy_(x)
    return x.requires_grad_(grad and x.is_floating_point())


def fetched(x):
    assert x.device == DEVICE
    return wrap(x.detach().to_dense()).download()


def call(name, rng=None, **arguments):
    """Its results as a list."""
    return [*map(fetched, flat(getattr(dt, name)(**placed(arguments, rng))))]


def assert_as_on_the_cpu(name, slack=2, **arguments):
    """NaN and infinities must be in the same places."""
    got, expected = call(name, **arguments), flat(getattr(dm, name)(**arguments))
    for ours, theirs in zip(got, expected, strict=True):
        assert ours.dtype == theirs.dtype
        assert_close(ours, theirs.astype(float) if ours.dtype.kind in "fV" else theirs, slack=slack)
    return got


def assert_gradients_as_on_the_cpu(name, rng, arguments, slack=4):
    out, pullback = dm.vjp(getattr(dm, name), **arguments)
    every, out = out, results(out)[0]
    upstream = np.asarray(rng.normal(size=out.shape)).astype(out.dtype)
    given = placed(arguments, rng, grad=True)
    found = flat(getattr(dt, name)(**given))[0]
    expected = pullback(seeded(every, upstream))
    if not found.requires_grad:
        assert not any(dense(grad).any() for grad in expected.values())
        return
    grads = torch.autograd.grad(found, [given[key] for key in expected], placed(upstream, rng))
    for ours, theirs in zip(grads, expected.values(), strict=True):
        assert ours.is_sparse == isinstance(theirs, dm.SparseRows)
        if ours.is_sparse:
            np.testing.assert_array_equal(fetched(ours.indices()[0]), theirs.indices)
        precision = out.dtype if theirs.shape and out.itemsize < ours.itemsize else None
        assert_close(fetched(ours), dense(theirs).astype(float), precision, slack)
