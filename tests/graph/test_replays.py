"""A call that is repeated from its notes gives what it would if it were worked out again."""

import inspect
import pickle
from unittest import mock

import numpy as np
import pytest

import demitasse as dm
from demitasse.eager import replays
from demitasse.eager.arrays import address_of
from demitasse.eager.calls import Call, Definition
from demitasse.eager.front import DEFINITIONS, NUMPY
from demitasse.ir.dtypes import is_float
from demitasse.ops.tape import Tape
from tests.support.checks import RECORDS

BY_NAME = {public.__name__: Definition(function) for public, function in DEFINITIONS.items()}
X = np.arange(8.0).reshape(4, 2)


def outcome(call, arrays):
    """The results, which are checked, and whether they came from a replay."""
    asked, layouts = [], [*map(replays.layout_of, arrays)]
    got = replays.results(
        call, layouts, [*map(address_of, arrays)], lambda: asked.append(1) or arrays
    )
    for ours, theirs in zip(got, call.results(NUMPY, arrays), strict=True):
        assert (ours.shape, ours.dtype, ours.tobytes()) == (
            theirs.shape,
            theirs.dtype,
            theirs.tobytes(),
        )
    return got, not asked


def is_replayed(name, options, **arrays):
    return outcome(Call(BY_NAME[name], options, [*arrays]), [*arrays.values()])[1]


@pytest.mark.parametrize("name", RECORDS)
def test_other_values_in_other_memory(name):
    dtypes = np.float32, "bfloat16", np.float16
    rng = np.random.default_rng([0, *name.encode()])
    options = RECORDS[name].draw(rng, np.dtype(dtypes[len(name) % 3]))
    names = [key for key, value in options.items() if isinstance(value, np.ndarray)]
    arrays, call = [options.pop(key).copy() for key in names], Call(BY_NAME[name], options, names)
    results, wanted = outcome(call, arrays)[0], [is_float(x.dtype) for x in arrays]
    for each, given in (call, arrays), (call.derivative(len(results), wanted), [*arrays, *results]):
        outcome(each, given)
        others = [np.array(-np.flip(x) if is_float(x.dtype) else x, order="C") for x in given]
        assert outcome(each, others)[1] or min(x.size for x in given) == 0


def test_a_size_from_values_is_checked():
    ids = [[0, 1, 1, 2], [2, 2, 0, 1], [0, 9, 9, 2], [0, 0, 0, 0]]
    found = [is_replayed("segment_reduce", {}, data=X, ids=np.array(each)) for each in ids]
    assert found == [False, True, False, False]


def test_a_fault_is_worded_from_the_values_at_hand():
    is_replayed("segment_reduce", {}, data=X, lengths=np.array([1, 3]))
    with pytest.raises(ValueError, match=r"segment_reduce: lengths\[1\] is -1"):
        is_replayed("segment_reduce", {}, data=X, lengths=np.array([5, -1]))


def test_options_that_are_only_equal_stay_apart():
    for fill in 0.0, -0.0:
        assert not is_replayed("segment_reduce", {"lengths": [4, 0], "fill_value": fill}, data=X)
    is_replayed("transpose", {"axes": (1, 0)}, x=X)
    with pytest.raises(TypeError, match="must be an integer"):
        is_replayed("transpose", {"axes": (1.0, 0)}, x=X)


def test_segments_are_read_afresh():
    made = [dm.Segments.from_ids(ids) for ids in ([1, 0, 1, 0], [1, 1, 0, 1], [0, 0, 1, 1])]
    found = [is_replayed("segment_reduce", {"segments": each}, data=X) for each in made]
    assert found == [False, True, False]


def test_one_array_in_two_places():
    for x, y in (X, X), (X, X[:]), (X, -X):
        is_replayed("axpy", {"alpha": 2}, x=x, y=y)
    assert is_replayed("axpy", {"alpha": 2}, x=-X, y=X)


def test_a_reshape_that_copies_is_done_again():
    bags = np.array([[0, 1], [2, 3]])
    for weights in X[:2].T, X[2:].T:
        assert not is_replayed(
            "embedding_bag", {"reduce": "sum"}, table=X, indices=bags, weights=weights
        )


def test_they_are_bounded(monkeypatch):
    monkeypatch.setattr(replays, "_MOST_REPLAYS", 2)
    for rows in range(1, 5):
        is_replayed("reduce_front", {}, x=X[:rows])
    assert len(replays._replays) == 2


def pulled(op, *arguments, grad, wrt=None, **options):
    """A pullback's gradients as lists, and whether its rules were skipped."""
    pullback, backward = dm.vjp(op, *arguments, **options)[1], Tape.backward
    with mock.patch.object(Tape, "backward", autospec=True, side_effect=backward) as spy:
        grads = pullback(np.array(grad, float), wrt)
    return {name: each.tolist() for name, each in grads.items()}, not spy.called


def test_a_pullback_is_repeated_on_other_values():
    def slopes(data, lengths, **options):
        grads, was_replayed = pulled(
            dm.segment_reduce, np.array(data, float), "max", lengths=lengths, grad=[2, 4], **options
        )
        return grads["data"], was_replayed

    assert slopes([1, 5, 3], [2, 1], ties="first") == ([0, 2, 4], False)
    assert slopes([7, 3, 3], [1, 2], ties="first") == ([2, 4, 0], True)
    assert slopes([7, 3, 3], [1, 2], ties="split") == ([2, 2, 2], False)


def test_pullbacks_to_different_arguments_stay_apart():
    a, b = np.array([[1.0]]), np.array([[3.0]])
    first, second = list(inspect.signature(dm.matmul).parameters)[:2]
    assert pulled(dm.matmul, a, b, grad=[[2]], wrt=[first]) == ({first: [[6]]}, False)
    assert pulled(dm.matmul, a, b, grad=[[2]], wrt=[second]) == ({second: [[2]]}, False)
    assert pulled(dm.matmul, b, b, grad=[[5]], wrt=[second, second]) == ({second: [[15]]}, True)


@pytest.mark.parametrize("name", RECORDS)
def test_each_pullback_repeats_as_it_would_be_worked_out(name):
    op = next(public for public in DEFINITIONS if public.__name__ == name)
    options = RECORDS[name].draw(np.random.default_rng([1, *name.encode()]), np.dtype(np.float32))

    def gradients(sign):
        given = {
            key: np.array(sign * x, order="C")
            if isinstance(x, np.ndarray) and is_float(x.dtype)
            else x
            for key, x in options.items()
        }
        out, pullback = dm.vjp(op, **given)
        return pickle.dumps(pullback(out[0] if isinstance(out, tuple) else out))

    gradients(1)
    repeated = gradients(-1)
    replays._replays.clear()
    assert repeated == gradients(-1)
