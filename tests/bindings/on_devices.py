"""`demitasse.jax` on four CPU devices, beside JAX's own operators. `test_jax.py` runs this.

The number of devices is fixed when JAX starts, so this is a program of its own.
"""

import itertools
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import demitasse.jax as dj

set_mesh = getattr(jax.sharding, "use_mesh", None) or jax.set_mesh  # By JAX's release.
jax.config.update("jax_num_cpu_devices", 4)
GRID = jax.make_mesh((2, 2), ("a", "b"), axis_types=(AxisType.Auto,) * 2)
TYPED = jax.make_mesh((2, 2), ("a", "b"), axis_types=(AxisType.Explicit,) * 2)
TABLE = np.sin(np.arange(16, dtype=np.float32)).reshape(8, 2)
BAGS = np.array([[0, 1], [2, 3], [1, 1], [3, 0]], np.int32)
WEIGHTS = np.cos(np.arange(8, dtype=np.float32)).reshape(4, 2)


def ours(table, weights, bags):
    return dj.embedding_bag(table, bags, "sum", weights=weights)


def theirs(table, weights, bags):
    return (table[bags] * weights[..., None]).sum(1)


def two_orders(function):
    """The result, the gradients of a loss, and those of a penalty on its gradients."""
    slopes = jax.grad(lambda *given: jnp.sin(function(*given)).sum(), (0, 1))
    curves = jax.grad(lambda *given: sum((x**2).sum() for x in slopes(*given)), (0, 1))
    return lambda *given: (function(*given), slopes(*given), curves(*given))


def assert_close(got, expected):
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-5)


def laid_out(mesh, *specs):
    pairs = zip((TABLE, WEIGHTS, BAGS), specs, strict=True)
    return [jax.device_put(x, NamedSharding(mesh, spec)) for x, spec in pairs]


def check_shard_map():
    """A replicated table, a sharded one, and both kinds of axis at once."""
    layouts = [
        ((P(), P("a"), P("a")), P("a")),
        ((P("a"), P(), P()), P("a")),
        ((P(None, "b"), P("a"), P("a")), P("a", "b")),
    ]
    for (inputs, output), check_vma in itertools.product(layouts, (True, False)):
        mapped = partial(
            jax.shard_map, mesh=GRID, in_specs=inputs, out_specs=output, check_vma=check_vma
        )
        got, expected = (jax.jit(two_orders(mapped(f))) for f in (ours, theirs))
        assert_close(got(TABLE, WEIGHTS, BAGS), expected(TABLE, WEIGHTS, BAGS))


def check_a_gradient_taken_within_shard_map_is_summed_over_the_shards():
    def step(table, weights, bags):
        return jax.grad(lambda t: jax.lax.psum(ours(t, weights, bags).sum(), "a"))(table)

    mapped = jax.shard_map(step, mesh=GRID, in_specs=(P(), P("a"), P("a")), out_specs=P())
    expected = jax.grad(lambda table: theirs(table, WEIGHTS, BAGS).sum())(jnp.asarray(TABLE))
    assert_close(jax.jit(mapped)(TABLE, WEIGHTS, BAGS), expected)


def check_shard_map_without_jit():
    mapped = jax.shard_map(ours, mesh=GRID, in_specs=(P(), P("a"), P("a")), out_specs=P("a"))
    got, expected = (
        jax.value_and_grad(lambda table, f=f: jnp.sin(f(table, WEIGHTS, BAGS)).sum())
        for f in (mapped, theirs)
    )
    assert_close(got(jnp.asarray(TABLE)), expected(jnp.asarray(TABLE)))


def check_results_that_vary_cannot_pass_for_replicated():
    mapped = jax.shard_map(dj.reduce_front, mesh=GRID, in_specs=P("a"), out_specs=P())
    with np.testing.assert_raises_regex(ValueError, "replicat"):
        jax.jit(mapped)(TABLE)


def check_vmap_and_constants_within_shard_map():
    ids = jax.device_put(jnp.array([1, 0, 1, 1]), NamedSharding(GRID, P()))

    def run(segment_sum):
        def body(x, scale):
            return jax.vmap(segment_sum, 1, 1)(x) * scale * segment_sum(ids)[:, None]

        mapped = jax.shard_map(body, mesh=GRID, in_specs=(P("a"), P()), out_specs=P("a"))
        return jax.jit(two_orders(mapped))(TABLE, 0.5)

    expected = run(lambda x: jax.ops.segment_sum(x, ids, 2))
    assert_close(run(lambda x: dj.segment_reduce(x, ids=ids)), expected)


def check_vmap_of_shard_map_over_a_mesh_axis():
    if jax.__version_info__ < (0, 10):  # Its own operators then refuse unmapped arguments here.
        return
    mapped = partial(jax.shard_map, mesh=GRID, in_specs=(P(), P("a"), P("a")), out_specs=P("a"))
    got, expected = (
        jax.jit(two_orders(jax.vmap(f, (None, 0, None), spmd_axis_name=name)))
        for f, name in [(mapped(ours), "b"), (theirs, None)]
    )
    given = TABLE, np.stack([WEIGHTS, -2 * WEIGHTS]), BAGS
    assert_close(got(*given), expected(*given))


def check_pmap():
    batches = WEIGHTS[:, None], BAGS[:, None]
    got, expected = (jax.pmap(two_orders(f), in_axes=(None, 0, 0)) for f in (ours, theirs))
    assert_close(got(TABLE, *batches), expected(TABLE, *batches))


def check_sharded_inputs():
    expected = jax.jit(two_orders(theirs))(TABLE, WEIGHTS, BAGS)
    for mesh, transform in itertools.product((GRID, TYPED), (jax.jit, lambda f: f)):
        given = laid_out(mesh, P("b"), P("a"), P("a"))
        with set_mesh(mesh):
            got = transform(two_orders(ours))(*given)
        assert_close(got, expected)
        assert all(x.devices() == set(jax.devices()) for x in jax.tree.leaves(got))
        if mesh is TYPED:
            assert [*map(jax.typeof, got[1])] == [*map(jax.typeof, given[:2])]


def check_vmap_over_an_explicit_axis():
    table, weights, bags = laid_out(TYPED, P("b"), P("a"), P("a"))
    got, expected = (jax.vmap(two_orders(f), (None, 0, 0)) for f in (ours, theirs))
    assert_close(
        jax.jit(got)(table, weights[:, None], bags[:, None]),
        jax.jit(expected)(TABLE, WEIGHTS[:, None], BAGS[:, None]),
    )


def check_results_stay_on_the_device_of_their_inputs():
    last = jax.devices()[-1]
    table, weights = jax.device_put(TABLE, last), jnp.asarray(WEIGHTS)
    found = [
        two_orders(ours)(table, weights, BAGS),
        jax.jit(ours)(table, weights, BAGS),
        jax.vmap(dj.reduce_front)(table),
        dj.segment_top_k(TABLE, 1, lengths=jax.device_put(np.array([3, 5]), last)),
    ]
    assert [x.devices() for x in jax.tree.leaves(found)] == [{last}] * 9
    assert not ours(TABLE, weights, BAGS).committed


if __name__ == "__main__":
    for title, check in list(globals().items()):
        if title.startswith("check_"):
            check()
            print("passed", title)
