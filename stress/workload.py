"""Jobs through every interface that keeps state, at new sizes in each call.

Small integers make their answers exact.
"""

import threading

import numpy as np
from caffe2.python import core, workspace
from numpy.testing import assert_array_equal  # Now, or a fork might meet it half imported.

import demitasse as dm
from demitasse.caffe2.runtime.workspaces import Workspace
from tests.formats.onnx.onnx_models import compiled
from tests.ops import reference_windows

#: A thread that sets `rng` here draws its sizes from that.
caller = threading.local()


def small(rng, *shape):
    return rng.integers(-3, 4, shape).astype(np.float32)


def upto(most):
    """A size for one call. Threads and forked children each draw their own."""
    return int(np.random.default_rng(getattr(caller, "rng", None)).integers(most // 8, most)) + 1


def _bags(rng, width):
    table, indices = small(rng, 500, width), rng.integers(0, 500, (400, 30))
    indices[7, 3] = 499
    sums, peaks = table[indices].sum(1), table[indices].max(1)

    def job():
        some = indices[: upto(400)]
        assert_array_equal(dm.embedding_bag(table, some, "sum"), sums[: len(some)])
        assert_array_equal(dm.embedding_bag(table, some, "max"), peaks[: len(some)])
        try:
            message = repr(dm.embedding_bag(table, some + 1, "sum"))
        except IndexError as error:
            message = str(error)
        assert f"indices{np.argwhere(some == 499)[0].tolist()} is 500" in message

    return job


def _gradient(rng, width):
    table, indices = small(rng, 5000, width), rng.integers(0, 5000, (400, 30))
    upstream = small(rng, 400, width)

    def job():
        some, expected = indices[: upto(400)], table.copy()
        np.subtract.at(expected, some, upstream[: len(some), None])
        pullback = dm.vjp(dm.embedding_bag, table, some, "sum", sparse_grad=True)[1]
        dm.optim.sgd(moved := table.copy(), pullback(upstream[: len(some)])["table"], lr=1)
        assert_array_equal(moved, expected)

    return job


def _convolution(rng, width):
    x, weight = small(rng, 2, width, 24, 24), small(rng, 8, width, 2, 3)
    expected = reference_windows.conv(x, weight)

    def job():
        rows, columns = upto(24), upto(24)
        found = dm.conv(x[..., :rows, :columns], weight)
        assert_array_equal(found, expected[..., : rows - 1, : columns - 2])

    return job


def _model(rng, width):
    """One model for all callers."""
    x, w = small(rng, 600, 64), small(rng, 64, width)
    model = compiled("g (float[N,64] x) => (float[] y) { t = MatMul(x, w) y = Relu(t) }", w=w)
    expected = np.maximum(x @ w, 0)

    def job():
        rows = upto(600)
        assert_array_equal(model.run({"x": x[:rows]})["y"], expected[:rows])

    return job


def _net(rng, width):
    """Its branches run at once. Each caller borrows a workspace, which a child inherits."""
    x, w, net = small(rng, 1000, 256), small(rng, 256, width), core.Net("branches")
    net.Sum([net.MatMul(["x", "w"], f"y{n}") for n in range(3)], "y")
    net.Proto().type, expected, idle = "dag", 3 * x @ w, []

    def job():
        try:
            place, created = idle.pop()
        except IndexError:
            (place := Workspace()).feed_blob("x", x)
            place.feed_blob("w", w)
            created = place.create_net(net)
        try:
            place.feed_blob("x", x[: (rows := upto(1000))])
            place.feed_blob("y", 0)
            created.run()
            assert_array_equal(place.fetch_blob("y"), expected[:rows])
        finally:
            idle.append((place, created))

    return job


def _predictor(rng, width):
    """One for all callers. Its init net is run anew each time, as that draws random numbers."""
    x, init, net = small(rng, 2000, 64), core.Net("init"), core.Net("predict")
    init.UniformFill([], "w", shape=[64, width], min=2.0, max=2.0)
    net.AddExternalOutput(net.MatMul([net.AddExternalInput("x"), "w"], "y"))
    predictor, expected = workspace.Predictor(init, net), x @ np.full((64, width), 2)

    def job():
        Workspace().run_net(init)
        rows = upto(2000)
        assert_array_equal(predictor.run([x[:rows]])[0], expected[:rows])

    return job


def jobs(rng):
    """Functions that raise unless their results are right. The width decides their kernels."""
    width = int(rng.integers(2, 100))
    makers = _bags, _gradient, _convolution, _model, _net, _predictor
    return [make(rng, width) for make in makers]
