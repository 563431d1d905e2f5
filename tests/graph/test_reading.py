"""What a gradient is said not to read can change, and the gradient stays the same."""

import numpy as np
import pytest

import demitasse as dm
from demitasse.ir.dtypes import is_float
from demitasse.ops.calls import Call
from demitasse.ops.registry import DEFINITIONS
from tests.support.checks import RECORDS

BY_NAME = {public.__name__: each for public, each in DEFINITIONS.items()}
X, IDS = np.arange(8.0).reshape(4, 2), np.array([1, 0, 1, 3])
BAG = {"table": X, "indices": IDS, "lengths": np.array([3, 1]), "weights": np.ones(4)}


@pytest.mark.parametrize(
    ("op", "arguments", "wrt", "expected"),
    [
        (dm.segment_reduce, {"data": X, "ids": IDS}, "data", "ids"),
        (dm.segment_reduce, {"data": X, "ids": IDS, "reduce": "mean"}, "data", "ids"),
        (dm.segment_reduce, {"data": X, "ids": IDS, "reduce": "var"}, "data", "data ids"),
        (dm.embedding_bag, BAG | {"reduce": "sum"}, "table", "indices lengths weights"),
        (dm.embedding_bag, BAG | {"reduce": "sum"}, "weights", "table indices lengths"),
        (dm.matmul, {"a": X, "b": X.T.copy()}, "a", "b"),
        (dm.transpose, {"x": X}, "x", ""),
    ],
)
def test_a_pullback_and_a_call_agree_on_what_is_read(op, arguments, wrt, expected):
    arrays = {name: x for name, x in arguments.items() if isinstance(x, np.ndarray)}
    pullback = dm.vjp(op, **arguments)[1]
    read = {pullback._names[each.array] for each in pullback._watched([wrt])}
    found = [name for name in arrays if name in read]
    assert found == expected.split()

    options = {name: x for name, x in arguments.items() if name not in arrays}
    specs = [dm.Spec(x.shape, x.dtype) for x in arrays.values()]
    call = Call(BY_NAME[op.__name__], options, [*arrays])
    unread = call.unread(specs, [name == wrt for name in arrays])
    assert [name for n, name in enumerate(arrays) if n not in unread] == expected.split()


def _with_nothing_empty(name):
    """Nothing is said of what an empty call leaves unread."""
    rng = np.random.default_rng([0, *name.encode()])
    while True:
        options = RECORDS[name].draw(rng, np.dtype("f4"))
        names = [key for key, value in options.items() if isinstance(value, np.ndarray)]
        arrays, call = [options.pop(key) for key in names], Call(BY_NAME[name], options, names)
        if all(x.size for x in [*arrays, *call.results(arrays)]):
            return call, arrays


@pytest.mark.parametrize("name", RECORDS)
def test_what_is_unread_may_hold_anything(name):
    call, arrays = _with_nothing_empty(name)
    grads = [x if is_float(x.dtype) else None for x in call.results(arrays)]
    for number in [n for n, x in enumerate(arrays) if is_float(x.dtype)]:
        wanted = [n == number for n in range(len(arrays))]
        unread = call.unread([dm.Spec(x.shape, x.dtype) for x in arrays], wanted)
        spoilt = [np.full_like(x, 77) if n in unread else x for n, x in enumerate(arrays)]
        derivative = call.derivative(len(grads), wanted)
        (got,), (expected,) = (derivative.results([*x, *grads]) for x in (spoilt, arrays))
        np.testing.assert_array_equal(got, expected)
