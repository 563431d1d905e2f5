"""Comparisons of a call, and of its derivatives, with the reference."""

import tracemalloc

import ml_dtypes
import numpy as np

import demitasse as dm
from demitasse.runtime import allocator
from tests.ops import (
    records,
    records_dense,
    records_irregular,
    records_layers,
    records_recurrent,
    records_windows,
)
from tests.ops.records import FLOATS, pick
from tests.ops.records_irregular import UPDATED
from tests.ops.reference import dequantize
from tests.support import guards

_FAMILIES = records, records_windows, records_dense, records_layers, records_recurrent
RECORDS = {r.name: r for family in _FAMILIES for r in family.RECORDS}
ALL_RECORDS = RECORDS | {r.name: r for r in records_irregular.RECORDS}
SEGMENT_ARGUMENTS = ("lengths", "offsets", "ids", "num_segments", "ignore_id")


def reference_of(name):
    return getattr(RECORDS[name].reference, name)


def results(value):
    return value if isinstance(value, tuple) else (value,)


def assert_close(got, expected, dtype=None, slack=1):
    """Within one rounding to the dtype, plus some roundings in the type that it computes in."""
    dtype = np.dtype(dtype or got.dtype)
    assert got.shape == np.shape(expected)
    if dtype not in FLOATS:
        np.testing.assert_array_equal(got, expected)
        return
    working = 1e-13 if dtype == np.float64 else 4e-6
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=1)
    rounding = float(ml_dtypes.finfo(dtype).eps)
    np.testing.assert_allclose(
        got.astype(float), expected, rtol=rounding * slack, atol=working * scale * slack
    )


def function_of(record):
    return getattr(dm.optim if record.name in UPDATED else dm, record.name)


def expected_of(record, arguments):
    with np.errstate(all="ignore"):
        return getattr(record.reference, record.name)(**arguments)


def arrays_of(result):
    if isinstance(result, dm.QuantizedRows):
        return [dequantize(result.data, result.bits, result.shape[1]).astype(np.float32)]
    return list(result) if isinstance(result, tuple | list) else [result]


def compare(got, expected, slack=1):
    for ours, theirs in zip(arrays_of(got), arrays_of(expected), strict=True):
        assert_close(ours.astype(ours.dtype.newbyteorder("=")), theirs, slack=slack)


def scrambled(rng, arguments):
    """The same call, with arrays in odd layouts, and at times with `Segments`."""
    arguments = dict(arguments)
    for name, value in arguments.items():
        if isinstance(value, np.ndarray):
            arguments[name] = guards.laid_out(value, pick(rng, [*guards.LAYOUTS, *["end"] * 7]))
            arguments[name].flags.writeable = False
    is_segment_op = "x" not in arguments and set(arguments) & set(SEGMENT_ARGUMENTS)
    if is_segment_op and rng.random() < 0.3:
        given = {name: arguments.pop(name) for name in SEGMENT_ARGUMENTS if name in arguments}
        way = next(iter(given))
        arguments["segments"] = getattr(dm.Segments, f"from_{way}")(**given)
    return arguments


def check_values(name, arguments, given=None):
    got = getattr(dm, name)(**(given or arguments))
    expected = reference_of(name)(**arguments)
    for ours, theirs in zip(results(got), results(expected), strict=True):
        assert ours.dtype.isnative
        assert_close(ours, theirs)
    return got


def on_any_threads(threads, call):
    """The results of a call, which must have the same bits on any number of threads."""
    found = []
    for count in 1, 2, 7:
        threads(count)
        found.append(results(call()))
    for other in found[1:]:
        assert [r.tobytes() for r in other] == [r.tobytes() for r in found[0]]
    return found[0]


def peak_bytes(call):
    """The most memory that a call holds at once, results and scratch together."""
    call()
    with guards.allocating_with(allocator.allocate_aligned):
        tracemalloc.start()
        try:
            call()
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()


def _finite(array):
    return np.where(np.isfinite(array), array, 0)


def slope(function, arguments, name, direction, step=1e-6):
    """The derivative of a function along one direction, by central differences."""
    ahead, behind = (
        function({**arguments, name: arguments[name] + sign * step * direction}) for sign in (1, -1)
    )
    return (ahead - behind) / (2 * step)


def dense(grad):
    return grad.to_dense() if isinstance(grad, dm.SparseRows) else grad


def seeded(out, first):
    """What a pullback takes, if only the first result has a gradient that is not 0."""
    others = [np.zeros_like(x) for x in results(out)[1:] if x.dtype in FLOATS]
    return [first, *others] if others else first


def check_gradients(rng, name, arguments, given=None):
    """For float64 arguments, with a random upstream gradient, along a random direction."""
    out, pullback = dm.vjp(getattr(dm, name), **(given or arguments))
    upstream = rng.normal(size=results(out)[0].shape)
    grads = pullback(seeded(out, guards.laid_out(upstream, pick(rng, guards.LAYOUTS))))

    def loss(moved):
        return (_finite(results(reference_of(name)(**moved))[0]) * upstream).sum()

    floats = {k for k, v in arguments.items() if isinstance(v, np.ndarray) and v.dtype.kind == "f"}
    assert set(grads) == floats
    for key, grad in grads.items():
        assert (grad.shape, dense(grad).dtype) == (arguments[key].shape, np.float64)
        direction = rng.normal(size=grad.shape)
        terms = dense(grad) * direction
        expected = slope(loss, arguments, key, direction)
        assert abs(terms.sum() - expected) <= 1e-6 * (1 + np.abs(terms).sum()), key


def check_second_derivatives(rng, name, arguments):
    """Against differences of the first, which `check_gradients` holds to the reference."""
    op = getattr(dm, name)
    out, pullback = dm.vjp(op, **arguments)
    upstream = rng.normal(size=results(out)[0].shape)
    grads, second = dm.vjp(pullback, seeded(out, upstream))
    probes = {key: rng.normal(size=grad.shape) for key, grad in grads.items()}

    def loss(moved):
        moved = dict(moved)
        grad_out = seeded(out, moved.pop("grad_out"))
        return sum((g * probes[k]).sum() for k, g in dm.vjp(op, **moved)[1](grad_out).items())

    found = second(probes)
    assert set(found) == {*grads, "grad_out"}
    for key, grad in found.items():
        grad = grad[0] if isinstance(grad, list) else grad
        direction = rng.normal(size=grad.shape)
        terms = grad * direction
        expected = slope(loss, {**arguments, "grad_out": upstream}, key, direction)
        assert abs(terms.sum() - expected) <= 1e-5 * (1 + np.abs(terms).sum()), key
