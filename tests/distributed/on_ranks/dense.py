"""Data-parallel training, for NumPy and for Caffe2."""

import doctest
import itertools
import os
from pathlib import Path

import ml_dtypes
import numpy as np
from common import ON_LAST, RANK, SIZE, WORLD, assert_close, assert_same, on_last, refused

import demitasse as dm
import demitasse.caffe2
from demitasse.distributed import allreduce, broadcast

demitasse.caffe2.install()

from caffe2.python import core, workspace  # noqa: E402


def arrays_of(rank):
    rng = np.random.default_rng(rank)
    return {
        "matrix": rng.normal(size=(7, 9)).astype(np.float32).T,
        "double": rng.normal(size=5).astype(">f8"),
        "none": np.empty((0, 3), np.float32),
        "scalar": np.float32(rank),
        "counts": np.int8([100, -100, rank]),
        "mask": np.array([True, rank == 0]),
    }


def check_allreduce():
    mine, everyone = arrays_of(RANK), list(map(arrays_of, range(SIZE)))
    for reduce, size in itertools.product(["sum", "mean"], [8, 100, 1 << 20]):
        got = allreduce(mine, reduce, bucket_bytes=size)
        assert list(got) == list(mine)
        for name, array in got.items():
            assert_close(array, getattr(np, reduce)([each[name] for each in everyone], 0), 1e-6)
            assert_same(mine[name], everyone[RANK][name])
            assert WORLD.allgather(array.tobytes()) == [array.tobytes()] * SIZE
    assert allreduce([]) == []
    large = np.float16([60000])  # The sum of two is beyond its range.
    assert_same(allreduce((large,), "mean")[0], large)
    terms = np.array([[256], [1], [1]], ml_dtypes.bfloat16)  # One by one, each 1 would be lost.
    assert_same(allreduce([terms[RANK]])[0], np.float32(terms[:SIZE]).sum(0).astype(terms.dtype))


def check_small_arrays_share_buckets():
    class Noting(type(WORLD)):
        def Allreduce(self, source, target, op):
            sizes.extend([target.nbytes] * (target.dtype == np.float32))
            super().Allreduce(source, target, op)

    sizes = []
    allreduce([np.ones(10, np.float32)] * 60, comm=Noting(WORLD), bucket_bytes=1000)
    assert sizes == [1000, 1000, 400]


def check_broadcast():
    for root in range(SIZE):
        for name, array in broadcast(arrays_of(RANK), root).items():
            expected = np.asarray(arrays_of(root)[name])
            assert_same(array, expected.astype(expected.dtype.newbyteorder("=")))
    half = np.full(3, RANK + 1, ml_dtypes.bfloat16)
    assert_same(broadcast([half])[0], np.ones_like(half))


def check_bad_arrays():
    x = np.ones(3)
    for kind, text, call in [
        (TypeError, "arrays is a ndarray, but must be a list", lambda: allreduce(on_last(x, [x]))),
        (TypeError, r"arrays\[0\] has dtype complex", lambda: allreduce([x * on_last(1j, 1)])),
        (TypeError, r"arrays\['b'\] is None", lambda: broadcast({"b": on_last(None, x)})),
        (ValueError, "reduce is 'max'", lambda: allreduce([x], on_last("max", "sum"))),
        (ValueError, "bucket_bytes is 0", lambda: allreduce([x], bucket_bytes=on_last(0, 8))),
        (IndexError, f"root is 3, but comm has {SIZE}", lambda: broadcast([x], on_last(3, 0))),
    ]:
        with refused(kind, f"^(allreduce|broadcast): {text}.*{ON_LAST}"):
            call()


def check_caffe2_operators():
    def tensor(rank):
        return np.float32([[1, 2, 3], [4, 5, 6]]) * (rank + 1)

    workspace.RunOperatorOnce(core.CreateOperator("MPICreateCommonWorld", [], "world"))
    for kind in "simple", "dag":
        net = core.Net(kind)
        net.Proto().type, net.Proto().num_workers = kind, 4
        net.MPIAllreduce(["world", "x"], "sum")
        net.MPIAllgather(["world", "x"], "all")
        net.MPIBroadcast(["world", "copy"], "copy", root=SIZE - 1)
        net.MPIAllreduce(["world", "counts"], "counts")
        for name, value in ("x", tensor(RANK)), ("copy", tensor(RANK)), ("counts", np.int32([1])):
            workspace.FeedBlob(name, value)
        workspace.CreateNet(net)
        workspace.RunNet(net, 3)
        assert_same(workspace.FetchBlob("x"), tensor(RANK))
        assert_same(workspace.FetchBlob("sum"), sum(map(tensor, range(SIZE))))
        assert_same(workspace.FetchBlob("all"), np.vstack(list(map(tensor, range(SIZE)))))
        assert_same(workspace.FetchBlob("copy"), tensor(SIZE - 1))
        assert_same(workspace.FetchBlob("counts"), np.int32([SIZE**3]))


def check_caffe2_worlds_are_freed():
    """MPICH has room for about 2,000 communicators."""
    net = core.Net("worlds")
    net.MPICreateCommonWorld([], "world")
    workspace.CreateNet(net)
    workspace.RunNet(net)
    first = workspace.C.Workspace.current.blobs["world"].value.comm
    assert first.size == SIZE
    workspace.RunNet(net)
    assert not first


def check_bad_caffe2_operators():
    x = np.ones(2, np.float32)
    for kind, blobs, odd, arguments, text in [
        ("MPIAllreduce", ["world", "x"], b"text", {}, "x must be a tensor"),
        ("MPIAllreduce", ["x", "x"], x, {}, "world must come from MPICreateCommonWorld"),
        ("MPIAllgather", ["world", "x"], np.array(1.0), {}, r"x has shape \(\), but must have"),
        ("MPIBroadcast", ["world", "x"], x, {"root": 3}, "root is 3"),
        ("MPIBroadcast", ["world", "copy"], x, {}, "x changes in place"),
        *[("MPIAllgather", ["world", "x"], x[:1], {}, r"x is float32 \(2,\) on")] * (SIZE > 1),
    ]:
        workspace.FeedBlob("x", on_last(odd, x))
        with refused(RuntimeError, f"^{kind}: {text}"):
            try:
                workspace.RunOperatorOnce(core.CreateOperator(kind, blobs, "x", **arguments))
            except dm.Error as error:  # The later lines describe this rank's own blobs.
                raise type(error)(str(error).splitlines()[0]) from None
        assert np.array_equal(workspace.FetchBlob("x"), on_last(odd, x))


def check_the_manual(folder):
    page = Path(__file__).parents[3] / "docs" / "distributed.md"
    text = page.read_text(encoding="utf-8")
    folder.mkdir(exist_ok=True)
    os.chdir(folder)
    test = doctest.DocTestParser().get_doctest(text.replace("```", "\n"), {}, page.name, "", 0)
    failed, attempted = doctest.DocTestRunner().run(test)
    assert failed == 0 < attempted
