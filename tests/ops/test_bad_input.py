"""Bad input gets an error that says what is wrong, and changes nothing."""

import contextlib
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import demitasse as dm
from demitasse.jit import compiler
from tests.support import guards

X = np.ones((6, 4), np.float32)
SIX = {"lengths": [2, 4]}
BIG = 2**63 - 1

REDUCE = [
    ({}, ValueError, "exactly one of lengths, offsets, ids, segments, not none"),
    (SIX | {"ids": [0] * 6}, ValueError, "not lengths and ids"),
    ({"lengths": [2, -1, 5]}, ValueError, "lengths[1] is -1, but lengths cannot be negative"),
    ({"lengths": [2, 3]}, ValueError, "lengths add up to 5, but data has 6 rows"),
    ({"lengths": [2, 5]}, ValueError, "lengths add up to 7, but data has 6 rows"),
    ({"lengths": []}, ValueError, "lengths add up to 0"),
    ({"lengths": [BIG, BIG, 8]}, ValueError, "does not fit in 64 bits"),
    ({"lengths": np.array([2**64 - 1, 7], np.uint64)}, ValueError, "does not fit in 64 bits"),
    ({"lengths": np.array([2**31 - 1] * 2 + [8], np.int32)}, ValueError, "add up to 4294967302"),
    ({"lengths": [[2, 4]]}, ValueError, "lengths has shape (1, 2), but must be 1-D"),
    ({"lengths": [2.0, 4.0]}, TypeError, "lengths has dtype float64, but must hold integers"),
    ({"offsets": [1, 6]}, ValueError, "offsets[0] is 1, but offsets must start at 0"),
    ({"offsets": [0, 4, 3, 6]}, ValueError, "offsets[2] is 3, but offsets[1] is 4"),
    ({"offsets": [0, 2]}, ValueError, "use Segments.from_starts"),
    ({"offsets": [0, 7]}, ValueError, "offsets[1] is 7, but data has 6 rows"),
    ({"offsets": []}, ValueError, "offsets is empty"),
    ({"ids": [0, 1, 2, -1, 0, 0]}, IndexError, "ids[3] is -1, but ids cannot be negative"),
    ({"ids": [0, 0, 1, 1, 2, 3], "num_segments": 3}, IndexError, "ids[5] is 3, but there are 3"),
    ({"ids": [2, 0, 9, 1, 8, 0], "num_segments": 3}, IndexError, "ids[2] is 9"),
    ({"ids": [0] * 5}, ValueError, "ids is for 5 rows, but data has 6 rows"),
    ({"ids": [0.0] * 6}, TypeError, "ids has dtype float64"),
    ({"ids": [True] * 6}, TypeError, "ids has dtype bool"),
    ({"ids": [0] * 6, "num_segments": -1}, ValueError, "num_segments is -1"),
    ({"ids": [0] * 6, "num_segments": 2**45}, ValueError, "too large for memory"),
    ({"ids": [0] * 6, "num_segments": 2**70}, ValueError, "must fit in 64 bits"),
    ({"ids": [0] * 5 + [BIG]}, ValueError, "too large for memory"),
    ({"segments": [2, 4]}, TypeError, "must be a dm.Segments"),
    ({"indices": [0, 6, 1], "lengths": [3]}, IndexError, "indices[1] is 6, but data has 6 rows"),
    ({"indices": [0, -1], "lengths": [2]}, IndexError, "indices cannot be negative"),
    ({"indices": [-2], "lengths": [1], "padding_idx": -1}, IndexError, "indices[0] is -2"),
    ({"indices": [2**32], "ids": [0]}, IndexError, "indices[0] is 4294967296"),
    ({"indices": [0, 1], "lengths": [3]}, ValueError, "indices has 2 entries"),
    ({"indices": [0.5], "lengths": [1]}, TypeError, "indices has dtype float64"),
    (SIX | {"reduce": "median"}, ValueError, "reduce is 'median', but must be one of sum, mean"),
    (SIX | {"reduce": "max", "weights": [1] * 6}, ValueError, "only with sum and mean"),
    (SIX | {"weights": [1] * 5}, ValueError, "weights has shape (5,)"),
    (SIX | {"weights": np.ones((6, 2))}, ValueError, "weights has shape (6, 2)"),
    (SIX | {"axis": 2}, IndexError, "axis is 2, but data has 2 axes"),
    (SIX | {"axis": 0.0}, TypeError, "axis is 0.0, but must be an integer"),
    (SIX | {"ties": "last"}, ValueError, "ties is 'last'"),
    (SIX | {"ddof": -1}, ValueError, "ddof is -1"),
    (SIX | {"fill_value": "0"}, TypeError, "fill_value is '0'"),
    (SIX | {"reduce": "count", "fill_value": 0.5}, ValueError, "fill_value is 0.5"),
    (SIX | {"sparse_grad": True}, ValueError, "goes only with indices"),
    (SIX | {"ignore_id": 0}, ValueError, "goes only with ids"),
    (SIX | {"dtype": "int32"}, TypeError, "cannot hold the sum of float32 values"),
    (SIX | {"dtype": "coffee"}, TypeError, "not a NumPy dtype"),
    (SIX | {"dtype": "f4,("}, TypeError, "not a NumPy dtype"),
    (SIX | {"data": X.astype(complex)}, TypeError, "data has dtype complex128"),
    (SIX | {"data": ["a"] * 6}, TypeError, "data has dtype <U1"),
    (SIX | {"data": [[1], [2, 3]]}, ValueError, "data cannot be read as an array"),
    (SIX | {"data": None}, TypeError, "data is None"),
    (SIX | {"data": np.ma.masked_equal(X, 1)}, TypeError, "data has masked entries"),
    (SIX | {"out": np.empty((3, 4), "f")}, ValueError, "out has shape (3, 4)"),
    (SIX | {"out": np.empty((2, 4))}, TypeError, "out has dtype float64"),
    (SIX | {"out": [[0] * 4] * 2}, TypeError, "out is a list"),
    (SIX | {"out": np.frombuffer(bytes(32), "f").reshape(2, 4)}, ValueError, "read-only"),
    (SIX | {"out": np.broadcast_to(X[0], (2, 4))}, ValueError, "elements may overlap"),
]

OTHERS = [
    (dm.embedding_bag, (X, [[0, 1], [2, 6]], "sum"), {}, IndexError, "indices[1, 1] is 6"),
    (dm.embedding_bag, (X[:0], [[0]], "max"), {}, IndexError, "table has 0 rows"),
    (dm.embedding_bag, (X[:, :0], [[7]], "sum"), {}, IndexError, "indices[0, 0] is 7"),
    (dm.embedding_bag, (X, [[7]], "count"), {}, IndexError, "indices[0, 0] is 7"),
    (dm.embedding_bag, (X, [0, 1], "sum"), {}, ValueError, "exactly one of"),
    (dm.embedding_bag, (X, [[0] * 4] * 2, "sum"), {"weights": X[:1]}, ValueError, "indices has"),
    (dm.segment_reduce, ([300], "max"), {"ids": [0], "dtype": "i1"}, TypeError, "cannot hold"),
    (dm.vjp, ("reduce_back", X), {}, TypeError, "must be an operator"),
    (dm.segment_softmax, (X,), {"lengths": [7]}, ValueError, "lengths add up to 7"),
    (dm.segment_softmax, (1.0,), {"lengths": [1]}, IndexError, "data has 0 axes"),
    (dm.segment_broadcast, (X,), {"ids": [6]}, IndexError, "ids[0] is 6"),
    (dm.segment_broadcast, (X[:2],), {"lengths": [3, -1]}, ValueError, "lengths[1] is -1"),
    (dm.segment_broadcast, (X[:1],), {"lengths": [2**50]}, ValueError, "too large for memory"),
    (dm.segment_broadcast, (X,), {"lengths": [1]}, ValueError, "values has 6 rows"),
    (dm.segment_top_k, (X, -1), SIX, ValueError, "k is -1"),
    (dm.segment_top_k, (X, 2**50), SIX, ValueError, "too large for memory"),
    (dm.reduce_front, (X,), {"num_dims": 3}, ValueError, "num_dims is 3, but x has 2 axes"),
    (dm.reduce_front, (X,), {"lengths": [1, 2, 7, 0]}, ValueError, "lengths[2] is 7"),
    (dm.reduce_back, (X,), {"lengths": [1] * 4}, ValueError, "lengths has shape (4,)"),
    (dm.reduce_back, (X,), {"lengths": [1], "num_dims": 2}, ValueError, "must be 1"),
    (dm.reduce_padded, (X,), {"lengths": [1] * 5 + [-1]}, ValueError, "lengths[5] is -1"),
    (dm.reduce_padded, (X[0],), {"lengths": [1]}, ValueError, "a batch axis and a time axis"),
    (dm.quantize_rows, (X, 3), {}, ValueError, "bits is 3"),
    (dm.quantize_rows, (X[0],), {}, ValueError, "must be 2-D"),
    (dm.quantize_rows, ([[0, 1], [2, np.nan]],), {}, ValueError, "table[1, 1] is nan"),
    (dm.quantize_rows, ([[-1e6, 0]], 4), {}, ValueError, "must fit in float16"),
    (dm.set_num_threads, (0,), {}, ValueError, "n is 0"),
    (dm.set_num_threads, (1.5,), {}, TypeError, "n is 1.5"),
    (dm.vjp, (np.sum, X), {}, TypeError, "only Demitasse's operators"),
]
CASES = [(dm.segment_reduce, (), {"data": X} | kw, *rest) for kw, *rest in REDUCE] + OTHERS


@pytest.mark.parametrize(("op", "args", "kwargs", "kind", "text"), CASES, ids=[c[4] for c in CASES])
def test_message(op, args, kwargs, kind, text):
    with pytest.raises(kind) as caught:
        op(*args, **kwargs)
    assert isinstance(caught.value, dm.Error)
    assert str(caught.value).startswith(f"{op.__name__}: ")
    assert text in str(caught.value)


@pytest.mark.parametrize("width", [1, 20])
@pytest.mark.parametrize("reduce", ["sum", "logsumexp"])
@pytest.mark.parametrize("name", ["indices", "sorted ids", "ids"])
def test_the_first_fault_is_named_and_out_is_untouched(width, reduce, name, threads):
    rng, rows = np.random.default_rng(0), 150_000
    table, values = np.ones((rows, width), "f"), rng.integers(0, 1000, rows)
    values = np.sort(values) if name == "sorted ids" else values
    values[[70_001, 70_002, 149_000]] = rows, -1, -5
    arguments = {"ids": values, "num_segments": 1000}
    if name == "indices":
        arguments = {"indices": values, "lengths": [150] * 1000}
    out = np.full((1000, width), 7, "f")
    for count in 1, 4:
        threads(count)
        for destination in None, out:
            with pytest.raises(IndexError, match=rf"{name.split()[-1]}\[70001\] is {rows},"):
                dm.segment_reduce(table, reduce, out=destination, **arguments)
    assert (out == 7).all()


@pytest.mark.parametrize("op", [dm.segment_softmax, dm.segment_broadcast])
@pytest.mark.parametrize("ignore_id", [None, -1])
def test_other_operators_leave_out_untouched(op, ignore_id):
    out = np.full_like(X, 7)
    with pytest.raises(IndexError, match=r"ids\[5\] is 6"):
        op(X, ids=[1, 0, 2, 3, 4, 6], num_segments=6, ignore_id=ignore_id, out=out)
    assert (out == 7).all()


@pytest.mark.parametrize("sparse_grad", [False, True])
@pytest.mark.parametrize("reduce", ["sum", "max"])
def test_arguments_spoilt_before_the_pullback(sparse_grad, reduce):
    for name, text in ("indices", r"indices\[1\] is 99"), ("lengths", "lengths add up to 101"):
        arguments = {"indices": np.array([0, 1, 2]), "lengths": np.array([2, 1])}
        out, pullback = dm.vjp(dm.segment_reduce, X, reduce, sparse_grad=sparse_grad, **arguments)
        arguments[name][1] = 99
        with pytest.raises(dm.Error, match=f"{name} has changed"):
            pullback(out)
        # Another thread may write after that check.
        with mock.patch.object(dm.Pullback, "_watched"), pytest.raises(dm.Error, match=text):
            pullback(out)


def test_bad_pullback_arguments():
    out, pullback = dm.vjp(dm.segment_reduce, X, **SIX)
    with pytest.raises(ValueError, match=r"grad_out has shape \(6, 4\)"):
        pullback(X)
    with pytest.raises(ValueError, match="wrt names 'lengths'"):
        pullback(out, wrt=["lengths"])


@pytest.mark.parametrize("name", ["reduce", "axis", "ddof", "fill_value", "dtype", "ignore_id"])
@pytest.mark.parametrize("value", [10**5000, [10**5000], ["long"] * 10**4], ids=range(3))
def test_a_vast_value_is_described_in_few_words(name, value):
    with pytest.raises(dm.Error, match=f"{name} is (an integer of 16,610 bits|a list), "):
        dm.segment_reduce(X, **SIX, **{name: value})


@pytest.mark.parametrize(
    "options", [{"groups": -(10**5000)}, {"dilation": [10**5000]}], ids=range(2)
)
def test_a_vast_value_among_lists_is_refused(options):
    x = np.ones((1, 1, 3), np.float32)
    with pytest.raises(dm.Error, match=next(iter(options))):
        dm.conv(x, x, stride=[1], **options)


def test_vjp_keeps_its_arguments():
    data = X.copy()
    with pytest.raises(ValueError, match="out overlaps an argument"):
        dm.vjp(dm.segment_softmax, data, out=data, **SIX)
    assert (data == X).all()


def test_an_interrupted_compile_leaves_out_untouched(monkeypatch):
    def interrupt(variant):
        raise KeyboardInterrupt

    out, arguments = np.full(3, 7.0), {"ignore_id": -1, "num_segments": 2}
    dm.segment_softmax(np.ones(3), ids=[0, 1, -1], out=out.copy(), **arguments)
    monkeypatch.setattr(compiler, "load", interrupt)
    dm.segment_softmax(np.ones(3), ids=[1, -1, 0], out=out, **arguments)  # It needs no more code.
    assert out.tolist() == [1, 0, 1]


WILD = st.sampled_from([-(2**63), -(2**32), -1, 7, 2**31, 2**32 + 1, 2**62, BIG])
NUMBERS = st.lists(st.integers(0, 6) | WILD, max_size=7)


@settings(max_examples=300)
@given(
    way=st.sampled_from(["lengths", "offsets", "ids"]),
    bounds=NUMBERS,
    indices=st.none() | NUMBERS,
    reduce=st.sampled_from(["sum", "argmax"]),
    width=st.sampled_from([1, 4]),
)
def test_any_integers_are_refused_exactly_when_they_are_wrong(way, bounds, indices, reduce, width):
    rows = 6 if indices is None else len(indices)
    is_valid = all(0 <= i < 6 for i in indices or []) and {
        "lengths": min(bounds, default=0) >= 0 and sum(bounds) == rows,
        "offsets": bounds[:1] == [0] and bounds[-1] == rows and bounds == sorted(bounds),
        "ids": len(bounds) == rows and all(0 <= i < 7 for i in bounds),
    }[way]  # fmt: skip
    arguments = {way: guards.guarded(np.array(bounds, np.int64))}
    arguments["num_segments"] = 7 if way == "ids" else None
    arguments["indices"] = indices and guards.guarded(np.array(indices, np.int64))
    with contextlib.nullcontext() if is_valid else pytest.raises(dm.Error):
        dm.segment_reduce(guards.guarded(X[:, :width]), reduce, **arguments)


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
@pytest.mark.parametrize("place", [1, 7, 32_767, 32_768, 69_998])
def test_a_bad_offset_is_found_among_many(place, dtype):
    for value in -1, place - 2, 2**31 - 1:
        offsets = np.arange(70_000, dtype=dtype)
        offsets[place] = value
        with pytest.raises(ValueError, match=rf"offsets\[{place}\] is {value}\b"):
            dm.segment_reduce(np.ones(69_999), offsets=offsets)
