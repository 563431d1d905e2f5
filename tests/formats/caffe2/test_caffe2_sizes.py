"""Every operator with sizes that are known only at run time, and graphs that operators share."""

from contextlib import suppress

import numpy as np
import pytest
from caffe2.python import core, workspace

import demitasse as dm
from demitasse.caffe2.runtime.backward import gradient_of
from demitasse.caffe2.runtime.nodes import NetOperator
from demitasse.caffe2.runtime.workspaces import Workspace
from demitasse.ir.nodes import Expect, GuardFailure
from demitasse.runtime import counters
from demitasse.runtime.compiler import Request
from tests.formats.caffe2.caffe2_cases import CASES, f, i32, i64, upstream
from tests.formats.caffe2.record_caffe2 import operator_of

#: Traced again for other values: of the first weight, as one of 1 spares a pass; of the scales.
READ_VALUES = ("ScatterWeightedSum", "ResizeNearest", "UpsampleBilinear")
#: They have a size that an argument or a rule fixes, or an input with an entry for each axis.
FIX_A_SIZE = ("Conv", "LC", "BRGNCHW", "PackedInt8", "MakeTwoClass", "Reshape", "Slice", "Split")
FIX_A_SIZE += ("ConstantFill", "ReduceFront", "ReduceBack", *READ_VALUES[1:])
#: A box has four sides.
FIX_A_SIZE += ("RoI", "GenerateProposals", "BBox", "BoxWith", "Collect", "Distribute", "Heatmap")
#: A window that covers its image has a graph of its own.
FIX_A_SIZE += ("MaxPool", "AveragePool", "Im2Col")
#: Their inputs hold a shape, pairs or triples, or have sizes that arguments give.
FIX_A_SIZE += ("Expand", "NumpyTile", "GatherRanges", "TT", "GFtrl", "YellowFin", "Rowwise8Bit")
FIX_A_SIZE += ("SparseToDenseMask", *(x.kind for x in CASES.values() if "8BitsRowwise" in x.kind))


def bound(op, arrays):
    """A new operator, with the function that runs it, in a workspace of its own."""
    node, own = NetOperator(op), Workspace()
    node.device_option.random_seed = 0
    for name, array in zip(op.input, arrays, strict=True):
        own.feed_blob(name, array)
    return node, node.bind(own)


def bits(arrays):
    return [(x.shape, x.dtype, x.tolist() if x.dtype.hasobject else x.tobytes()) for x in arrays]


def exact(op, arrays):
    node, run = bound(op, arrays)
    run()
    return [blob.value for blob in node.outputs]


def doubled(arrays):
    """For each size, the arrays with all axes of that size repeated."""
    for size in sorted({size for x in arrays for size in x.shape} - {0, 1}):
        yield [np.tile(x, [1 + (n == size) for n in x.shape]) for x in arrays]


def assert_is_general(op, arrays):
    node, _ = bound(op, arrays)
    if node.schema.runner is not None:
        return
    request = Request(arrays).describe(arrays)
    tracer, compiled, _ = node._compiler.build(request, node._define, range(len(request.sizes)))
    reads = any(type(x.primitive) is Expect for x in tracer.graph.nodes) or not tracer.is_reusable
    assert not reads or op.type.startswith(READ_VALUES)
    guards = [x for x in tracer.graph.scope.guards.values() if len(x.size.terms) == 1]
    assert not [x.low for x in guards if x.low == x.high > 1] or op.type.startswith(FIX_A_SIZE)

    def general(arrays):
        given = Request(arrays := [np.array(x) for x in arrays]).describe(arrays)
        return compiled.assemble(compiled.executable.run(given))

    assert bits(general(arrays)) == bits(exact(op, arrays))
    for larger in doubled(arrays) if op.type != "Dropout" else ():  # Its generator has moved on.
        with suppress(GuardFailure):
            try:
                found = general(larger)
            except dm.Error:
                with pytest.raises(dm.Error):
                    exact(op, larger)
            else:
                assert bits(found) == bits(exact(op, larger))


@pytest.mark.parametrize("name", CASES)
def test_a_graph_for_any_sizes_gives_the_usual_bits(name):
    case, leaks = CASES[name], counters.leaks
    ops, blobs = [operator_of(case)], dict(zip(case.names, map(np.array, case.inputs), strict=True))
    given = [f"d{y}" if n in case.losses else None for n, y in enumerate(case.outputs)]
    for op in ops + (gradient_of(ops[0], given)[0] if case.losses else []):
        op.device_option.random_seed = 0
        assert_is_general(op, arrays := [blobs[name] for name in op.input])
        blobs.update(zip(op.output, exact(op, arrays), strict=True))
        for y, dy in zip(case.outputs, given, strict=True):
            if dy and op is ops[0]:
                blobs[dy] = upstream(blobs[y])
    assert counters.leaks == leaks


@pytest.mark.parametrize(
    ("kind", "inputs", "outputs", "arguments"),
    [
        ("Reshape", lambda n: [f(n, 6), i64(2, n, -1)], 2, {}),
        ("Slice", lambda n: [f(40, 3), i32(n - 9, 1), i32(n, -1)], 1, {}),
        ("SliceGradient", lambda n: [f(40), i32(n - 9), i32(n), f(9)], 1, {}),
        ("Split", lambda n: [f(2, 40), i32(n, 40 - n)], 2, {}),
        ("SplitByLengths", lambda n: [f(2, 40), i32(n, 0, 1, 39 - n)], 2, {}),
        ("Tile", lambda n: [f(2, 3), i32(n), i32(1)], 1, {}),
        ("TopK", lambda n: [f(2, 40), i64(n)], 3, {}),
        ("Range", lambda n: [i32(3), i32(n)], 1, {}),
        ("Unique", lambda n: [np.arange(40) % n], 2, {}),
        ("BooleanMask", lambda n: [f(40, 2), np.arange(40) < n], 2, {}),
        ("PackSegments", lambda n: [i32(n, 40 - n), f(40, 2)], 2, {}),
        ("UnpackSegments", lambda n: [i32(n, 2), f(2, 40, 2)], 1, {}),
        ("SegmentIdsToLengths", lambda n: [i32(0, 1, n)], 1, {}),
        ("LengthsRangeFill", lambda n: [i32(2, n)], 1, {}),
        ("UniformIntFill", lambda n: [i64(n, 2), i32(n), i32(n)], 1, {"input_as_shape": 1}),
        ("ConstantFill", lambda n: [i64(n, 2), f()], 1, {"input_as_shape": 1, "dtype": "double"}),
    ],
)
def test_sizes_that_are_read_from_a_blob_need_no_new_trace(kind, inputs, outputs, arguments):
    calls = [inputs(n) for n in (21, 30, 22, 31, 25, 26, 23)]
    names = [f"x{n}" for n in range(len(calls[0]))], [f"y{n}" for n in range(outputs)]
    op = core.CreateOperator(kind, *names, **arguments)
    (node, run), found, traces = bound(op, calls[0]), [], []
    for arrays in calls:
        for blob, array in zip(node.inputs, arrays, strict=True):
            blob.feed(array)
        run()
        found.append(bits([blob.value for blob in node.outputs]))
        traces.append(counters.traces)
    assert traces[1] == traces[-1]
    assert found == [bits(exact(op, arrays)) for arrays in calls]


@pytest.mark.parametrize("kind", ["XavierFill", "MSRAFill", "GaussianFill", "UniformFill"])
def test_random_fills_follow_the_shape_of_their_input(kind):
    op, leaks = core.CreateOperator(kind, "x", "y"), counters.leaks
    node, run = bound(op, [f(1)])
    for shape in (300, 200), (210, 310), (120, 900):
        node.inputs[0].feed(x := np.zeros(shape))
        run()
        assert node.outputs[0].value.shape == shape
        assert node.outputs[0].value.std() == pytest.approx(exact(op, [x])[0].std(), 0.03)
    assert counters.leaks == leaks


def once(kind, inputs, output, **arguments):
    workspace.RunOperatorOnce(core.CreateOperator(kind, inputs, output, **arguments))
    return workspace.FetchBlob(output).tolist()


def test_equal_operators_that_run_once_share_a_graph():
    workspace.blobs.update({"a": np.float32([1, 2]), "b": np.float32([3, 4])})
    assert once("Scale", "a", "y", scale=2.0) == [2, 4]
    traces = counters.traces
    assert once("Scale", "b", "z", scale=2.0) == [6, 8]
    assert counters.traces == traces
    assert once("Scale", "b", "z", scale=3.0) == [9, 12]


def test_an_update_in_place_is_not_taken_for_one_that_copies():
    for outputs in "pm", "qn", "pm":
        workspace.blobs.update({name: np.float32([1]) for name in "pmgl"})
        workspace.RunOperatorOnce(core.CreateOperator("Adagrad", [*"pmgl"], [*outputs]))
        assert workspace.FetchBlob("m") == (2 if outputs == "pm" else 1)


def test_random_operators_that_run_once_have_their_own_generators():
    options = [core.DeviceOption(0, random_seed=seed) for seed in (1, 2, 1)]
    a, b, c = (once("GaussianFill", [], "y", shape=[4], device_option=x) for x in options)
    assert a == c != b


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_unique_takes_any_integers(dtype):
    random, limits = np.random.default_rng(0), np.iinfo(dtype)
    for low, high in (0, 1), (0, 50), (-50, 50), (0, 2**29), (0, limits.max >> 6), (0, limits.max):
        for count in 0, 1, 70, 5000:
            workspace.FeedBlob(
                "x", x := random.choice(random.integers(low, high, 90, dtype), count)
            )
            workspace.RunOperatorOnce(core.CreateOperator("Unique", "x", ["y", "places"]))
            values, places = np.unique(x, return_inverse=True)
            assert bits(workspace.FetchBlobs(["y", "places"])) == bits([values, places.astype("i")])
