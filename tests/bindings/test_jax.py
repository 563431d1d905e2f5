"""`demitasse.jax` gives what NumPy does, under `jit`, `grad` and `vmap`."""

import array
import gc
import inspect
import tracemalloc
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads

import demitasse as dm
import demitasse.jax as dj
from demitasse.ir.dtypes import is_float
from tests.support.calls import OPERATORS, drawn, example
from tests.support.processes import run_python

NAMES = [name for name in dj.__all__ if name != "Segments"]
X, IDS = np.sin(np.arange(12, dtype=np.float32)).reshape(6, 2), np.array([2, 0, 2, 3, 0, 2])


@pytest.fixture
def x64():
    jax.config.update("jax_enable_x64", True)
    yield
    jax.config.update("jax_enable_x64", False)


def assert_same(got, expected):
    for ours, theirs in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
        assert isinstance(ours, jax.Array)
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        np.testing.assert_array_equal(np.asarray(ours, float), np.asarray(theirs, float))


#: The arrays whose values decide a size, and so are not traced.
SIZING = {
    "dynamic_partition": ["partitions"],
    "dynamic_stitch": ["indices"],
    "non_max_suppression": ["boxes", "scores"],
}


def prepared(name, call):
    """The operator as a function of the arrays that may be traced, and those."""
    call = dict(call)
    if name == "segment_broadcast" and "ids" not in call:
        lengths = call.pop("lengths") if "lengths" in call else np.diff(call.pop("offsets"))
        call["ids"] = dm.Segments.from_lengths(lengths).ids
    elif "ids" in call and name != "segment_broadcast":
        given = {key: call[key] for key in ("ids", "num_segments", "ignore_id") if key in call}
        call["num_segments"] = dm.Segments.from_ids(**given).num_segments
    arrays = {
        key: jax.tree.map(jnp.asarray, x)
        for key, x in call.items()
        if any(isinstance(y, np.ndarray) for y in jax.tree.leaves(x))
        and key not in SIZING.get(name, ())
    }
    return lambda arrays: getattr(dj, name)(**call | arrays), arrays


def floats(result):
    return [x for x in jax.tree.leaves(result) if is_float(x.dtype)]


def test_jax_has_every_operator():
    assert set(NAMES) == set(OPERATORS) - {"quantize_rows"}
    for name in NAMES:
        assert inspect.signature(getattr(dj, name)) == inspect.signature(getattr(dm, name))


@pytest.mark.parametrize(("seed", "dtype"), [(0, np.float32), (1, np.float64), (2, jnp.bfloat16)])
@pytest.mark.parametrize("name", NAMES)
def test_random_calls(name, seed, dtype, x64):
    call = drawn(name, dtype, seed)
    ours, arrays = prepared(name, call)
    expected, pullback = dm.vjp(getattr(dm, name), **call)
    assert_same(ours(arrays), expected)
    assert_same(jax.jit(ours)(arrays), expected)
    rng = np.random.default_rng(0)
    if not (grads := [rng.normal(size=x.shape).astype(x.dtype) for x in floats(expected)]):
        return
    slopes = pullback(grads if len(grads) > 1 or type(expected) is list else grads[0])

    def pull(arrays, grads):
        leaves = {key: arrays[key] for key in slopes}
        return jax.vjp(lambda x: floats(ours(arrays | x)), leaves)[1](grads)[0]

    assert_same(pull(arrays, [*map(jnp.asarray, grads)]), slopes)
    assert_same(jax.jit(pull)(arrays, grads), slopes)


@pytest.mark.parametrize("name", [name for name in NAMES if name != "non_max_suppression"])
def test_vmap_of_every_operator_and_its_gradient(name, x64):
    ours, arrays = prepared(name, example(name))
    key = next(iter(arrays))

    def loss(x):
        return sum(jnp.sin(y).sum() for y in floats(ours(arrays | {key: x})))

    samples = [arrays[key], jax.tree.map(lambda x: x / 2, arrays[key])]
    function, batch = jax.value_and_grad(loss), jax.tree.map(lambda *x: jnp.stack(x), *samples)
    expected = jax.tree.map(lambda *x: np.stack(x), *map(function, samples))
    jax.tree.map(
        partial(np.testing.assert_allclose, atol=1e-9), jax.vmap(function)(batch), expected
    )


@pytest.mark.parametrize("name", SIZING)
def test_a_size_cannot_depend_on_a_traced_value(name, x64):
    call = example(name)
    with pytest.raises(ValueError, match=f"{name}: the size of the result depends on values"):
        jax.jit(lambda given: getattr(dj, name)(**call | given))({k: call[k] for k in SIZING[name]})


LOSSES = {
    "segment_reduce": lambda x, i: dj.segment_reduce(x, "var", ids=i, num_segments=4, fill_value=0),
    "embedding_bag": lambda x, i: dj.embedding_bag(
        x, i, "mean", lengths=[2, 4], weights=x[:, 0] + 2
    ),
    "reduce_front": lambda x, i: dj.reduce_front(x, "prod", lengths=i[:2] + 1),
    "reduce_back": lambda x, i: dj.reduce_back(x, "logsumexp"),
    "reduce_padded": lambda x, i: dj.reduce_padded(x, "max", lengths=i % 3),
    "segment_softmax": lambda x, i: dj.segment_softmax(x, ids=i, num_segments=4),
    "segment_broadcast": lambda x, i: dj.segment_broadcast(x, ids=i),
    "segment_top_k": lambda x, i: dj.segment_top_k(x, 2, ids=i, num_segments=4)[0],
}


@pytest.mark.parametrize("name", LOSSES)
def test_two_derivatives_against_finite_differences(name, x64):
    check_grads(lambda x: LOSSES[name](x, jnp.asarray(IDS)), [jnp.asarray(X, float)], 2, ["rev"])


@pytest.mark.parametrize("axes", [(0, None), (0, 0)])
@pytest.mark.parametrize("name", LOSSES)
def test_vmap_of_grad_under_jit(name, axes):
    function = jax.value_and_grad(lambda x, ids: jnp.sin(LOSSES[name](x, ids)).sum())
    batches = np.stack([X, -X, X[::-1]]), np.stack([IDS, IDS[::-1], IDS // 2])
    given = [batch[0] if axis is None else batch for batch, axis in zip(batches, axes, strict=True)]
    got = jax.jit(jax.vmap(function, axes))(*given)
    for i in range(3):
        sample = [x if axis is None else x[i] for x, axis in zip(given, axes, strict=True)]
        for ours, theirs in zip(got, function(*map(jnp.asarray, sample)), strict=True):
            np.testing.assert_allclose(ours[i], theirs, rtol=1e-5, atol=1e-6)


def test_nested_and_empty_vmaps():
    rows, ids = np.stack([X, -X]), np.stack([IDS, IDS[::-1], IDS // 2])
    nested = jax.vmap(jax.vmap(LOSSES["segment_broadcast"], (None, 0)), (0, None))
    assert_same(nested(rows, ids), rows[:, ids])
    assert_same(nested(rows[:0], ids), rows[:0, ids])


def test_it_agrees_with_jax_inside_a_scan():
    def trained(segment_sum):
        def step(x, _):
            return x - 0.1 * jax.grad(lambda x: jnp.square(segment_sum(x)).sum())(x), None

        return jax.lax.scan(step, X, length=3)[0]

    ours = trained(jax.checkpoint(lambda x: dj.segment_reduce(x, ids=IDS, num_segments=4)))
    np.testing.assert_allclose(ours, trained(lambda x: jax.ops.segment_sum(x, IDS, 4)), atol=1e-6)


def test_results_are_32_bit_unless_jax_allows_more():
    def function(x):
        return [dj.reduce_front(x, reduce) for reduce in ("sum", "mean", "argmax")]

    expected = [np.int32(9), np.float32(1.5), np.int32(3)]
    assert_same(function(jnp.asarray(IDS)), expected)
    assert_same(jax.jit(function)(IDS), expected)


def test_constants_decide_sizes_and_are_captured():
    ids, segments = IDS.copy(), dj.Segments.from_ids(IDS)
    expected = dm.segment_reduce(X, ids=ids)
    function = jax.jit(lambda x: dj.segment_reduce(x, ids=ids))
    assert_same(function(X), expected)
    ids[:] = 0
    assert_same(function(X), expected)
    assert_same(jax.jit(lambda x: dj.segment_reduce(x, segments=segments))(X), expected)
    repeated = jax.jit(lambda x: dj.segment_broadcast(x, lengths=IDS))(X)
    assert_same(repeated, X.repeat(IDS, 0))


def test_grad_alone_needs_no_num_segments():
    got = jax.grad(lambda x: dj.segment_reduce(x, "mean", ids=jnp.asarray(IDS)).sum())(X)
    np.testing.assert_allclose(got[:, 0], 1 / np.bincount(IDS)[IDS])


def test_a_quantized_table():
    table = dm.quantize_rows(X)
    got = jax.jit(lambda bags: dj.embedding_bag(table, bags, "sum"))(IDS.reshape(2, 3))
    assert_same(got, dm.embedding_bag(table, IDS.reshape(2, 3), "sum"))


@pytest.mark.parametrize(
    "options",
    [
        {"ids": IDS[:5], "num_segments": 4},
        {"lengths": X[0]},
        {"reduce": "median", "lengths": [6]},
        {},
    ],
)
def test_bad_arguments_get_the_messages_of_numpy(options):
    with pytest.raises(dm.Error) as expected:
        dm.segment_reduce(X, **options)
    for transform in lambda f: f, jax.jit, jax.grad:
        with pytest.raises(expected.type) as got:
            transform(lambda x: dj.segment_reduce(x, **options))(jnp.asarray(X))
        assert got.value.args == expected.value.args
        assert got.value.operator == "segment_reduce"


def test_bad_values():
    def function(x, ids):
        return dj.segment_reduce(x, ids=ids, num_segments=3)

    text = r"segment_reduce: ids\[3\] is 3, but there are 3 segments"
    with pytest.raises(IndexError, match=text):
        function(jnp.asarray(X), jnp.asarray(IDS))
    with pytest.raises(jax.errors.JaxRuntimeError, match=text):
        jax.jit(function)(X, IDS).block_until_ready()
    assert_same(jax.jit(function)(X, IDS // 2), dm.segment_reduce(X, ids=IDS // 2, num_segments=3))


@pytest.mark.parametrize(
    ("function", "text"),
    [
        (lambda x, i: dj.segment_reduce(x, ids=i), "num_segments must be given"),
        (lambda x, i: dj.segment_broadcast(x, lengths=i), "depends on values"),
        (lambda x, i: dj.reduce_front(x, out=X[0]), "cannot be written to"),
        (lambda x, i: dj.embedding_bag(x, i[None], "sum", sparse_grad=True), "only dense"),
    ],
)
def test_what_jax_cannot_do(function, text):
    with pytest.raises(dm.Error, match=text):
        jax.jit(function)(X, IDS)


def test_a_program_for_another_device_is_refused():
    traced = jax.jit(jax.vmap(dj.reduce_front)).trace(X)
    with pytest.raises(dm.Error, match="reduce_front: x is on cuda, but must be in the CPU's"):
        traced.lower(lowering_platforms=("cuda",))


def test_large_calls_finish_on_one_core_and_pytorch_is_not_loaded():
    """Compiled programs call back on XLA's own threads, which must not wait for each other."""
    run_python("""
        import os, sys
        if hasattr(os, "sched_setaffinity"):
            os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        import jax, numpy as np, demitasse.jax as dj

        def loss(x, ids):
            return sum(dj.segment_reduce(x * n, ids=ids, num_segments=9).sum() for n in (1, 2, 3))

        step, x = jax.jit(jax.value_and_grad(loss)), np.ones((100_000, 16), "f")
        for _, grad in [step(x, np.arange(len(x)) % 9) for _ in range(8)]:
            assert (np.asarray(grad) == 6).all()
        assert "torch" not in sys.modules
    """)


@pytest.mark.parametrize("outer", [lambda f: f, jax.jit, jax.checkpoint])
def test_one_jitted_function_differentiated_for_different_arguments(outer):
    x, w = jnp.array([1.0, 3, 2]), jnp.array([5.0, 6, 7])

    @jax.jit
    def dot(x, w):
        return dj.segment_reduce(x, weights=w, lengths=[3])[0]

    both = jax.grad(outer(lambda a, b: dot(a, w) + dot(x, b)), (0, 1))
    for _ in range(2):
        assert_same(both(x, w), (np.asarray(w), np.asarray(x)))
        assert_same(jax.grad(dot, 0)(x, w), np.asarray(w))
        assert_same(jax.grad(dot, 1)(x, w), np.asarray(x))


def test_on_several_devices():
    source = Path(__file__).with_name("on_devices.py").read_text(encoding="utf-8")
    assert run_python(source).stdout.count("passed") == source.count("\ndef check_")


@pytest.mark.parametrize("outer", [lambda f: f, jax.grad, lambda f: jax.grad(jax.jit(f))])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("segment_reduce", {"ids": IDS}),
        ("segment_softmax", {"ids": IDS}),
        ("segment_broadcast", {"lengths": IDS}),
        ("segment_broadcast", {"offsets": np.cumsum([0, *IDS])}),
    ],
)
def test_concrete_arrays_that_a_jitted_function_closes_over_decide_sizes(name, options, outer):
    def loss(given):
        return outer(lambda x: jnp.sin(getattr(dj, name)(x, **given)).sum())

    concrete = jax.tree.map(jnp.asarray, options)
    np.testing.assert_allclose(jax.jit(loss(concrete))(X), loss(options)(X), 1e-5, 1e-6)


@pytest.mark.parametrize("outer", [lambda f: f, jax.jit])
@pytest.mark.parametrize("kind", [np.array, jnp.array])
def test_second_derivatives_where_values_decide_a_size(kind, outer):
    x, counts = jnp.array([1.0, 2, 3]), kind([0, 3, 3])

    def curvature(function):
        slope = jax.grad(lambda x: (function(x) ** 2).sum() / 2)
        return outer(jax.grad(lambda x: slope(x).sum()))(x).tolist()

    assert curvature(lambda x: dj.segment_reduce(x, ids=counts)) == [1, 2, 2]
    assert curvature(lambda x: dj.segment_reduce(x, "max", ids=counts)) == [1, 0, 1]
    assert curvature(lambda x: dj.segment_broadcast(x, lengths=counts)) == [0, 3, 3]


@pytest.mark.parametrize("outer", [lambda f: f, jax.jit])
def test_gradients_reach_the_pieces_of_a_list(outer):
    def loss(a, b, w):
        return dj.segment_reduce([a, b, a], weights=(w, 2.0, w), lengths=[3]).sum()

    got = outer(jax.grad(loss, (0, 1, 2)))(jnp.array([1.0, 2]), jnp.array([3.0, 4]), 5.0)
    assert_same(got, [np.float32([10, 10]), np.float32([2, 2]), np.float32(6)])
    with pytest.raises(dm.Error, match="segment_reduce: data cannot be read as an array"):
        outer(loss)(jnp.ones(2), jnp.ones(3), 5.0)


@pytest.mark.parametrize("outer", [lambda f: f, jax.jit])
@pytest.mark.parametrize("kind", [list, np.array, lambda x: array.array("i", x)])
def test_a_pullback_is_of_the_call_that_was_made(kind, outer):
    x, ids, ddof = np.float32([1, 3, 2, 6]), kind([0, 0, 1, 1]), np.array(0)
    _, pullback = jax.vjp(outer(lambda x: dj.segment_reduce(x, "var", ids=ids, ddof=ddof)), x)
    jax.block_until_ready(_)
    ids[1], ids[2], ddof[...] = 1, 0, 1
    if outer is not jax.jit:  # Which may itself share the memory of its arguments.
        x[:] = 0
    assert_same(pullback(jnp.ones(2)), [np.float32([-1, 1, -2, 2])])


@pytest.mark.parametrize("outer", [lambda f: f, jax.jit])
@pytest.mark.parametrize(("reduce", "is_read"), [("sum", False), ("mean", False), ("max", True)])
def test_a_pullback_keeps_only_what_it_reads(reduce, is_read, outer):
    _, pullback = jax.vjp(outer(lambda x: dj.segment_reduce(2 * x, reduce, ids=IDS)), X)
    assert (X.shape in [np.shape(each) for each in jax.tree.leaves(pullback)]) == is_read
    expected = dm.vjp(dm.segment_reduce, X, reduce, ids=IDS)[1](X[:4])["data"]
    assert_same(pullback(X[:4]), [2 * expected])


def test_no_closure_holds_the_arguments():
    def total(x):
        return dj.segment_reduce(2 * x, ids=IDS).sum()

    x = jnp.ones((len(IDS), 37))
    _, pullback = jax.vjp(total, x)
    gc.collect()
    assert [each is x for each in jax.live_arrays() if each.shape == x.shape] == [True]
    with jax.checking_leaks():
        assert_same(jax.jit(jax.grad(total))(x), pullback(1.0)[0])


@pytest.mark.parametrize("outer", [lambda f: f, jax.jit])
@pytest.mark.parametrize("kind", [np.array, dm.quantize_rows])
@pytest.mark.parametrize(("bags", "padding_idx"), [([[9, 70], [5, 9]], 5), ([[-1, -1]] * 2, -1)])
def test_a_constant_table_is_not_copied_whole(bags, padding_idx, kind, outer):
    table = kind(np.random.default_rng(0).normal(size=(1 << 18, 32)).astype(np.float32))
    options = {"padding_idx": padding_idx}
    values = table if kind is np.array else table.data
    out, pullback = dm.vjp(dm.embedding_bag, table, bags, "sum", weights=X[:2], **options)
    expected, bags = pullback(out, ["weights"])["weights"], jnp.asarray(bags)

    def run():
        pooled = outer(lambda w: dj.embedding_bag(table, bags, "sum", weights=w, **options))
        return jax.vjp(pooled, jnp.asarray(X[:2]))

    run()  # Which compiles.
    tracemalloc.start()
    try:
        (got, pullback), peak = run(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < values.nbytes / 4
    values[...] = 0
    assert_same([got, pullback(out)], [out, expected])


def test_a_bad_index_into_a_constant_table_is_worded_for_the_whole():
    with pytest.raises(IndexError, match=r"indices\[0, 1\] is 6, but table has 6 rows"):
        jax.grad(lambda w: dj.embedding_bag(X, [[0, 6]], "sum", weights=w).sum())(X[:1])


@pytest.mark.parametrize("reduce", ["sum", "mean"])
@pytest.mark.parametrize("padding_idx", [None, 2])
def test_a_jitted_pullback_keeps_the_quantized_rows_that_it_read(reduce, padding_idx):
    table = dm.quantize_rows(np.random.default_rng(0).normal(size=(5, 4)).astype(np.float32))
    indices, weights = np.int32([[4, 2, 0], [1, 1, 3]]), np.float32([[1, 2, 3], [4, 5, 6]])
    options = {"reduce": reduce, "padding_idx": padding_idx}
    out, pullback = dm.vjp(dm.embedding_bag, table, indices, weights=weights, **options)
    expected = pullback(out)["weights"]
    bag = jax.jit(lambda i, w: dj.embedding_bag(table, i, weights=w, **options))
    _, pullback = jax.block_until_ready(jax.vjp(lambda w: bag(indices, w), jnp.array(weights)))
    table.data[:] = 0
    np.testing.assert_allclose(pullback(out)[0], expected, rtol=1e-5, atol=1e-6)


def test_a_pullback_keeps_quantized_rows_that_are_all_reduced():
    table = dm.quantize_rows(np.float32([[0, 255], [0, 510]]))
    out, pullback = jax.vjp(lambda w: dj.segment_reduce(table, lengths=[2], weights=w), jnp.ones(2))
    table.data[:] = 0
    assert pullback(jnp.ones_like(out))[0].tolist() == [255, 510]
