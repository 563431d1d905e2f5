"""The nets of the cases, for whichever `caffe2` is imported."""

from functools import partial

import numpy as np
from caffe2.python import core, workspace

from benchmarks.caffe2 import TINY


def _floats(rng, *shape):
    return rng.random(shape, np.float32) - np.float32(0.5)


def _segments(rng, kind, rows, width, bags, length):
    """The blobs, each as a list of the values that it takes in turn."""
    total = bags * length
    lengths = (1 + rng.multinomial(total - bags, np.full(bags, 1 / bags))).astype(np.int32)
    ids = np.repeat(np.arange(bags, dtype=np.int32), lengths)
    data = _floats(rng, rows if "Sparse" in kind else total, width)
    if "Fused" in kind:
        workspace.FeedBlob("table", data)
        bits = kind.split("Fused")[1][0]
        workspace.RunOperatorOnce(
            core.CreateOperator(f"FloatToFused{bits}BitRowwiseQuantized", "table", "table8")
        )
        data = workspace.FetchBlob("table8")
    blobs = {"x": [data]}
    if "Weighted" in kind:
        blobs["weights"] = [_floats(rng, total)]
    if "Sparse" in kind:
        blobs["indices"] = list(rng.integers(0, rows, (16, total)))
    blobs["bounds"] = [
        lengths if "Lengths" in kind else rng.permutation(ids) if "Unsorted" in kind else ids
    ]
    return blobs, {}


def _ordered(order, array):
    return [np.ascontiguousarray(array if order == "NCHW" else np.moveaxis(array, 1, -1))]


def _convolution(rng, order, batch, given, made, size, kernel, stride, groups):
    x, w = (
        _floats(rng, batch, given, size, size),
        _floats(rng, made, given // groups, kernel, kernel),
    )
    blobs = {"x": _ordered(order, x), "w": _ordered(order, w), "b": [_floats(rng, made)]}
    return blobs, {
        "kernel": kernel,
        "stride": stride,
        "pad": kernel // 2,
        "group": groups,
        "order": order,
    }


def _pool(rng, order, batch, channels, size, kernel, stride):
    window = {"kernel": kernel, "stride": stride, "pad": (kernel - 1) // 2}
    arguments = window if kernel else {"global_pooling": 1}
    return {"x": _ordered(order, _floats(rng, batch, channels, size, size))}, arguments | {
        "order": order
    }


def _tiny(rng, kind):
    matrix, image = _floats(rng, 4, 4), _floats(rng, 1, 4, 4, 4)
    inputs, arguments = {
        "Relu": ([matrix], {}),
        "Add": ([matrix] * 2, {}),
        "FC": ([matrix, matrix, matrix[0]], {}),
        "SparseLengthsSum": ([matrix, np.arange(4), np.int32([1, 3])], {}),
        "Conv": ([image, _floats(rng, 4, 4, 1, 1)], {"kernel": 1}),
        "MaxPool": ([image], {"kernel": 2}),
        "Concat": ([matrix] * 2, {}),
        "Reshape": ([matrix], {"shape": [-1, 2]}),
    }[kind]
    return {f"x{number}": [each] for number, each in enumerate(inputs)}, arguments


def _created(case, blobs, arguments, engine):
    """A net for each turn, and the blobs to compare."""
    nets, outputs = [], ["y", "more"] if case.kind in ("Concat", "Reshape") else ["y"]
    for turn in range(max(map(len, blobs.values()))):
        net, inputs = (
            core.Net("net"),
            [f"{name}_{turn % len(each)}" for name, each in blobs.items()],
        )
        op = core.CreateOperator(case.kind, inputs, outputs, engine=engine, **arguments)
        ops, results = [op] * (TINY if case.family == "tiny" else 1), ["y"]
        if case.backward:
            workspace.RunOperatorOnce(op)
            workspace.FeedBlob(
                "y_grad", _floats(np.random.default_rng(1), *workspace.FetchBlob("y").shape)
            )
            ops, grads = core.GradientRegistry.GetGradientForOp(op, ["y_grad"])
            results = [g.values if isinstance(g, tuple) else g for g in grads if g]
        net.Proto().op.extend(ops)
        if case.family == "tiny":
            net.Proto().type, net.Proto().num_workers = case.variant, 2
        workspace.CreateNet(net)
        nets.append(net.Name())
    return nets, results


def _run(nets, results, repeat):
    workspace.RunNet(nets[repeat % len(nets)])
    return None if repeat else workspace.FetchBlobs(results)


def ways(case, engines=("",)):
    workspace.ResetWorkspace()
    rng = np.random.default_rng(0)
    if case.family in ("segments", "tiny"):
        blobs, arguments = (_tiny if case.family == "tiny" else _segments)(
            rng, case.kind, *case.sizes
        )
    else:
        make = _convolution if case.family == "convolution" else _pool
        blobs, arguments = make(rng, case.variant, *case.sizes)
    for name, values in blobs.items():
        for turn, value in enumerate(values):
            workspace.FeedBlob(f"{name}_{turn}", value)
    return {
        engine or "default": partial(_run, *_created(case, blobs, arguments, engine))
        for engine in engines
    }
