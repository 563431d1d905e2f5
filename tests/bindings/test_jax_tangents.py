"""Forward mode in JAX, and its combinations with the other transforms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import demitasse as dm
import demitasse.jax as dj
from tests.support.calls import OPERATORS, example

X, IDS = np.sin(np.arange(12, dtype=np.float32)).reshape(6, 2), np.array([2, 0, 2, 3, 0, 2])


@pytest.fixture
def x64():
    jax.config.update("jax_enable_x64", True)
    yield
    jax.config.update("jax_enable_x64", False)


def is_float(value):
    return all(getattr(x, "dtype", None) == np.float64 for x in jax.tree.leaves(value) or [0])


@pytest.mark.parametrize("name", sorted({*OPERATORS} - {"quantize_rows", "non_max_suppression"}))
def test_a_tangent_is_the_transpose_of_the_gradient(name, x64):
    arguments, rng = example(name), np.random.default_rng(0)
    floats = {key: x for key, x in arguments.items() if is_float(x)}
    tangents = jax.tree.map(lambda x: rng.normal(size=x.shape), floats)
    found = jax.jvp(lambda given: getattr(dj, name)(**arguments | given), [floats], [tangents])
    moved = [np.asarray(x) for x in jax.tree.leaves(found[1]) if is_float(x)]
    seeds = [rng.normal(size=x.shape) for x in moved]
    result, pullback = dm.vjp(getattr(dm, name), **arguments)
    grads = pullback(seeds if len(seeds) > 1 or type(result) is list else seeds[0])
    grads = jax.tree.leaves({key: grads[key] for key in floats})
    forward = sum(map(np.vdot, moved, seeds))
    assert_allclose(forward, sum(map(np.vdot, grads, jax.tree.leaves(tangents))), atol=1e-9)


def ours(x, w):
    sums = dj.segment_reduce(x, ids=IDS, weights=w, num_segments=4)
    return jnp.sin(dj.softmax(sums)[:, 0] * dj.max_pool(x.T[None], 3).sum()).sum()


def theirs(x, w):
    sums = jax.ops.segment_sum(x * w[:, None], IDS, 4)
    return jnp.sin(jax.nn.softmax(sums)[:, 0] * x.reshape(2, 3, 2).max(1).sum()).sum()


def over_samples(f):
    return lambda x, w: jax.vmap(f, (0, None))(jnp.stack([x, x[::-1]]), w).prod()


WAYS = {
    "forward over reverse": lambda f: jax.hessian(f, (0, 1)),
    "compiled": lambda f: jax.jit(jax.hessian(f, (0, 1))),
    "forward over forward": lambda f: jax.jacfwd(jax.jacfwd(f), 1),
    "reverse over forward": lambda f: jax.jacrev(jax.jacfwd(jax.jit(f)), 1),
    "shared by samples": lambda f: jax.hessian(over_samples(f), 1),
    "linearized": lambda f: lambda x, w: jax.linearize(f, x, w)[1](x + 1, w),
}


@pytest.mark.parametrize("way", WAYS)
def test_transforms_compose(way):
    found, expected = (jax.tree.leaves(WAYS[way](f)(X, X[:, 0] + 2)) for f in (ours, theirs))
    for pair in zip(found, expected, strict=True):
        assert_allclose(*pair, atol=2e-4, rtol=1e-3)
