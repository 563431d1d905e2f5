"""What may stand for an array, the containers, `vjp` and `infer`."""

import ctypes
import inspect
import pickle
import typing

import ml_dtypes
import numpy as np
import pytest

import demitasse as dm
from demitasse import Spec
from demitasse.ops import registry
from tests.support.processes import run_python

X = np.arange(12, dtype=np.float32).reshape(6, 2)


class Foreign:
    """An array of another library, known only through DLPack."""

    def __init__(self, array, device=1, is_bfloat=False):
        self.array, self.kind, self.is_bfloat = array, device, is_bfloat

    def __dlpack_device__(self):
        return self.kind, 0

    def __dlpack__(self, **options):
        capsule = self.array.__dlpack__()
        if self.is_bfloat:
            signature = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
            tensor = signature(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
            ctypes.c_uint8.from_address(tensor + 20).value = 4
        return capsule


def test_dlpack():
    got = dm.segment_reduce(Foreign(X), lengths=Foreign(np.array([5, 1])))
    assert got.tolist() == [[20, 25], [10, 11]]
    halves = Foreign(X.astype(ml_dtypes.bfloat16).view(np.uint16), is_bfloat=True)
    got = dm.reduce_front(halves)
    assert (got.dtype, got.tolist()) == (ml_dtypes.bfloat16, [30, 36])
    with pytest.raises(ValueError, match="must be in the CPU's memory"):
        dm.reduce_front(Foreign(X, device=2))


def test_out_may_overlap_the_input():
    data = X.copy()
    dm.segment_reduce(data, ids=[2, 2, 1, 1, 0, 0], out=data[:3])
    assert data[:3].tolist() == [[18, 20], [10, 12], [2, 4]]
    data = np.zeros((6, 2))
    dm.segment_softmax(data, lengths=[2, 4], out=data)
    assert data[:, 0].tolist() == [0.5, 0.5, 0.25, 0.25, 0.25, 0.25]


def test_nothing_is_remembered_of_an_array():
    data, ids = X.copy(), np.array([0, 1, 0, 1, 0, 1])
    first = dm.segment_reduce(data, ids=ids)
    data[:], ids[0] = 1, 1
    assert dm.segment_reduce(data, ids=ids).tolist() == [[2, 2], [4, 4]]
    assert first.tolist() == [[12, 15], [18, 21]]


def test_segments_from_every_description():
    made = [
        dm.Segments.from_lengths([2, 0, 3, 0]),
        dm.Segments.from_offsets([0, 2, 2, 5, 5]),
        dm.Segments.from_starts([0, 2, 2, 5], 5),
        dm.Segments.from_ids([0, 0, 2, 2, 2], 4),
    ]
    for segments in made + pickle.loads(pickle.dumps(made)):
        assert (segments.num_segments, segments.num_rows) == (4, 5)
        assert (segments.lengths.tolist(), segments.ids.tolist()) == ([2, 0, 3, 0], [0, 0, 2, 2, 2])
        assert dm.segment_reduce([1, 2, 3, 4, 5], segments=segments).tolist() == [3, 0, 12, 0]


def test_segments_own_their_data():
    ids = np.array([2, 9, 0, 2], np.int32)
    segments = dm.Segments.from_ids(ids, ignore_id=9)
    ids[:] = segments.ids[:] = 1000
    for each in segments, pickle.loads(pickle.dumps(segments)):
        assert dm.segment_reduce([1, 2, 3, 4], segments=each).tolist() == [3, 0, 5]
        assert each.ids.tolist() == [2, -1, 0, 2]
    with pytest.raises(AttributeError, match="immutable"):
        segments.num_rows = 3
    with pytest.raises(ValueError, match="segments is for 4 rows, but data has 6 rows"):
        dm.segment_reduce(X, segments=segments)


@pytest.mark.parametrize(
    ("way", "arguments", "text"),
    [
        ("lengths", ([1, -1],), r"lengths\[1\] is -1"),
        ("offsets", ([0, 3, 2],), r"offsets\[2\] is 2"),
        ("starts", ([1], 2), r"starts\[0\] is 1"),
        ("starts", ([0, 3], 2), "total is 2"),
        ("ids", ([0, 3], 2), r"ids\[1\] is 3"),
    ],
)
def test_bad_segments(way, arguments, text):
    with pytest.raises(dm.Error, match=rf"Segments\.from_{way}: .*{text}"):
        getattr(dm.Segments, f"from_{way}")(*arguments)


def test_pickles_name_only_the_public_interface():
    """So that what one release stores, every later one can open."""
    things = [
        dm.Segments.from_lengths([1]),
        dm.Segments.from_ids([1, 0]),
        dm.quantize_rows(X),
        dm.SparseRows([1], [[2.0]], (3, 1)),
        Spec((1, None), "float32"),
    ]
    stored = pickle.dumps(things)
    assert b"demitasse." not in stored
    assert [repr(thing) for thing in pickle.loads(stored)] == [repr(thing) for thing in things]


def test_sparse_gradient():
    arguments = {"padding_idx": 0, "sparse_grad": True}
    _, pullback = dm.vjp(dm.embedding_bag, X, [[5, 1, 0], [1, 1, 3]], "sum", **arguments)
    grad = pullback(np.float32([[1, 2], [10, 20]]))["table"]
    assert (grad.indices.tolist(), grad.shape) == ([1, 3, 5], X.shape)
    assert grad.values.tolist() == [[21, 42], [10, 20], [1, 2]]
    assert grad.to_dense()[:, 0].tolist() == [0, 21, 0, 10, 0, 1]
    with pytest.raises(ValueError, match="must rise"):
        dm.SparseRows([1, 1], np.ones((2, 2)), X.shape)


@pytest.mark.parametrize("reduce", ["count", "argmax"])
def test_sparse_gradient_of_an_integer_result_is_empty(reduce):
    out, pullback = dm.vjp(dm.embedding_bag, X, [[0, 1]], reduce, sparse_grad=True)
    grad = pullback(out)["table"]
    assert (grad.values.shape, grad.to_dense().tolist()) == ((0, 2), (0 * X).tolist())


def test_pullback_computes_what_is_asked():
    data = np.array([1.0, 2])
    _, pullback = dm.vjp(dm.segment_reduce, data, lengths=[2], weights=data)
    assert list(pullback([1.0])) == ["data", "weights"]
    assert {k: g.tolist() for k, g in pullback([2.0], wrt=["data"]).items()} == {"data": [2, 4]}


def test_infer():
    table, indices, lengths = Spec((100, 16), "float32"), Spec(10, "int32"), Spec(3, "int32")
    found = dm.infer(dm.embedding_bag, table, indices, "sum", lengths=lengths)
    assert found.outputs == [Spec((3, 16), "float32")]
    assert (found.flops, found.bytes_read, found.bytes_written) == (160, 640 + 40 + 12, 192)
    assert found.param_bytes == 6400


def test_infer_leaves_open_what_depends_on_values():
    found = dm.infer(dm.segment_reduce, Spec((10, 4), "int8"), ids=Spec(10, "int64"))
    assert (found.outputs, found.bytes_written) == ([Spec((None, 4), "int64")], None)
    found = dm.infer(dm.segment_broadcast, X, lengths=Spec(6, "int64"))
    assert found.outputs == [Spec((None, 2), "float32")]


def test_infer_checks_shapes_and_allocates_nothing():
    vast = Spec((10**12, 10**3), "bfloat16")
    assert dm.infer(dm.reduce_front, vast).bytes_read == 2 * 10**15
    assert dm.infer(dm.optim.sgd, vast, vast, lr=1).outputs == [vast]
    with pytest.raises(ValueError, match="segment_reduce: ids is for 3 rows"):
        dm.infer(dm.segment_reduce, vast, ids=Spec(3, "int32"))


def test_signatures_are_the_public_ones():
    assert list(inspect.signature(dm.embedding_bag).parameters)[:3] == [
        "table",
        "indices",
        "reduce",
    ]
    assert all(typing.get_type_hints(function) for function in registry.DEFINITIONS)
    assert pickle.loads(pickle.dumps(dm.segment_reduce)) is dm.segment_reduce


def test_import_loads_no_compiler_and_no_extras():
    loaded = run_python("import sys, demitasse; print(*sys.modules)").stdout.split()
    assert not {"llvmlite.binding", "torch", "jax", "mpi4py", "rich", "ml_dtypes"} & set(loaded)
