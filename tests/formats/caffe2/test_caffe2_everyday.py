"""The everyday operators where no recording can tell: state, chance, bad input, Caffe2's faults."""

import types

import numpy as np
import pytest
from caffe2.python import core, model_helper, optimizer, utils, workspace
from caffe2.python.modeling.initializers import Initializer, PseudoFP16Initializer

import demitasse as dm
from tests.formats.caffe2.caffe2_cases import CASES, fused, i32, i64
from tests.formats.caffe2.test_caffe2_edges import INF, NAN, f32, run, slopes

ROWS, CODES = np.ones((3, 2), np.float32), np.ones((3, 10), np.uint8)


@pytest.fixture(autouse=True)
def _empty_workspace():
    workspace.ResetWorkspace()


def once(kind, inputs, outputs, **arguments):
    workspace.RunOperatorOnce(core.CreateOperator(kind, inputs, outputs, **arguments))
    return [workspace.FetchBlob(name).tolist() for name in outputs]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_inverse_trigonometry_is_accurate_everywhere(dtype):
    small = np.concatenate([np.geomspace(1e-30, 1, 99), 1 - np.geomspace(1e-7, 1, 99)])
    for kind, x in ("Asin", small), ("Acos", small), ("Atan", [*small, *1 / small[:99], INF]):
        x = np.concatenate([x, np.negative(x)]).astype(dtype)
        exact = getattr(np, f"arc{kind[1:]}")(x.astype(np.longdouble)).astype(float)
        np.testing.assert_allclose(run(kind, x), exact, 5 * np.finfo(dtype).eps)
    assert np.isnan(run("Asin", np.array([1.1, NAN], dtype))).all()


@pytest.mark.parametrize(
    ("kind", "inputs", "arguments", "expected"),
    [
        ("IsNaN", [f32(NAN, INF, 0)], {}, [1, 0, 0]),
        ("Where", [np.array([True, False]), f32(1, NAN), f32(NAN, INF)], {}, [1, INF]),
        ("SinusoidPositionEncoding", [i32([0])], {"embedding_size": 3}, [[[0, 1, 0]]]),
        ("Bucketize", [f32(NAN, -INF, INF, 2)], {"boundaries": [1.0, 2.0, 2.0]}, [0, 0, 3, 1]),
        ("Histogram", [f32(NAN, 1, 2, INF)], {"bin_edges": [1.0, 2.0]}, [1]),
        ("SparseLengthsMax", [f32(1, 5, 3), i64(2, 0, 1), i32(2, 0, 1)], {}, [3, 0, 5]),
        ("AddPadding", [f32(), i32(0, 0), np.float32(7)], {}, [7] * 4),
        (
            "SparseLengthsSum8BitRowwiseSparse",
            [CODES[:0], i64(1), i32(1), i32(-1, -1)],
            {},
            [[0, 0]],
        ),
        ("AliasWithName", [f32(2)], {"arg": [utils.MakeArgument("name", "score")]}, [2]),
    ],
)
def test_the_right_value(kind, inputs, arguments, expected):
    np.testing.assert_array_equal(run(kind, *inputs, **arguments), expected)


def test_gradients_that_no_recording_has():
    assert slopes("NegateGradient", f32(3, 4))[0].tolist() == [-1, -1]
    assert slopes("ThresholdedRelu", f32(-2, -0.5, 1), alpha=-1.0)[0].tolist() == [0, 1, 1]
    assert slopes("IntegralImage", f32([[[5, 6], [7, 8]]]))[0].tolist() == [[[[4, 2], [2, 1]]]]
    workspace.blobs.update({"table": f32([1], [5], [3]), "ids": i64(2, 0, 1), "lengths": i32(2, 1)})
    net = core.Net("largest")
    grad = net.AddGradientOperators([net.SparseLengthsMax(["table", "ids", "lengths"])])["table"]
    workspace.RunNetOnce(net)
    assert (grad.indices, workspace.FetchBlob(grad.values).tolist()) == ("ids", [[1], [0], [1]])


def test_a_tensor_train_keeps_the_rows_of_a_batch_apart():
    (x, *others), arguments = CASES["TT-1"].inputs, CASES["TT-1"].arguments
    alone = [run("TT", each, *others, **arguments)[0] for each in (x, x[:, ::-1])]
    together = run("TT", np.concatenate([x, x[:, ::-1]]), *others, **arguments)
    np.testing.assert_allclose(together, alone, 1e-5)


@pytest.mark.parametrize(
    ("kind", "inputs", "arguments", "message"),
    [
        ("EnforceFinite", [f32(1, INF)], {"outputs": 0}, r"x\[1\] is inf"),
        ("Mod", [i32(1)], {"divisor": 0}, "at least 1"),
        ("OneHot", [i64(0, 3), i64(3)], {}, r"indices\[1\] is 3"),
        ("Expand", [ROWS, i64(2, 2)], {}, "must broadcast"),
        ("Where", [np.array([True]), ROWS, ROWS], {}, "mask has shape"),
        ("AddPadding", [ROWS, i32(2, 2)], {}, "add up to 4"),
        ("RemovePadding", [ROWS, i32(2, 1)], {}, r"padding\)\[1\] is -1"),
        ("GatherPadding", [ROWS, i32(2, 1)], {}, r"padding\)\[1\] is -1"),
        ("GatherRanges", [f32(1, 2), i32([[1, 2]])], {"outputs": 2}, "is 2, but"),
        ("Scatter", [ROWS, i64([2]), f32([1])], {}, "is 2, but"),
        ("BatchSparseToDense", [i32(1), i64(-1), f32(1)], {"dense_last_dim": 2}, "is -1"),
        ("BooleanUnmask", [np.array([True, False]), f32(1)], {}, "no mask is true at place 1"),
        ("Bucketize", [ROWS], {"boundaries": [2.0, 1.0]}, "sorted"),
        ("FlexibleTopK", [ROWS, i64(1, 3, 1)], {"outputs": 2}, "k is 3"),
        ("SpatialSoftmaxWithLoss", [ROWS[None, None], i32(*[1] * 6)], {"outputs": 2}, "1 class"),
        ("SparseLengthsSum8BitRowwiseSparse", [CODES, i64(1), i32(1), i32(0, 3)], {}, "is 3"),
        ("SparseLengthsSum8BitRowwiseSparse", [CODES, i64(1), i32(1), i32(0, -2)], {}, "is -2"),
        ("WeightedSample", [f32([1, -1])], {}, "not negative"),
        ("SpaceToBatch", [ROWS[None, None]], {}, "do not fill"),
    ],
)
def test_bad_input_is_refused(kind, inputs, arguments, message):
    with pytest.raises(RuntimeError, match=message):
        run(kind, *inputs, **arguments)


@pytest.mark.parametrize(
    ("name", "number", "bad"),
    [("SmartDecaySparseAdam-1", 4, i64(0, 1, 4)), ("YellowFin-1", 9, i64(0))],
)
def test_a_refused_step_changes_nothing(name, number, bad):
    case = CASES[name]
    workspace.blobs.update(given := dict(zip(case.names, case.inputs, strict=True)))
    workspace.FeedBlob(case.names[number], bad)
    with pytest.raises(RuntimeError, match=r" is -?\d, but"):
        once(case.kind, case.names, case.outputs, **case.arguments)
    for blob in case.outputs:
        np.testing.assert_array_equal(workspace.FetchBlob(blob), given[blob])


def test_a_model_reads_fused_rows_through_a_view():
    net, table = core.Net("turned"), fused(3, 2, np.float32)
    rows = net.Transpose("columns", "rows")
    net.Fused8BitRowwiseQuantizedToFloat(rows, "all")
    net.SparseLengthsSumFused8BitRowwise([rows, "ids", "lengths"], "bags")
    model = dm.load(net.Proto())
    found = model.run({"columns": table.T.copy(), "ids": i64(2), "lengths": i32(1)})
    expected = dm.QuantizedRows(table).dequantize()
    np.testing.assert_allclose(found["all"], expected, 1e-6)
    np.testing.assert_allclose(found["bags"], expected[2:], 1e-6)


def test_samples_follow_their_weights():
    weights, seeded = f32(1, 0, 3, 0), core.DeviceOption(0, random_seed=1)
    workspace.blobs.update({"rows": np.tile(weights, (4000, 1)), "totals": weights.cumsum()})
    places, values = once("WeightedSample", ["rows", "rows"], ["i", "y"], device_option=seeded)
    assert values == weights[places].tolist()
    (more,) = once("WeightedMultiSampling", "totals", ["i"], num_samples=4000, device_option=seeded)
    for each in places, more:
        assert set(each) == {0, 2}
        assert each.count(2) == pytest.approx(3000, abs=120)


def test_totals_carry_over_from_run_to_run():
    net = core.Net("totals")
    net.Accumulate("x", "sum", gamma=0.5)
    net.AccumulateHistogram("x", ["now", "ever"], lower_bound=0.0, upper_bound=4.0, num_buckets=2)
    workspace.CreateNet(net, input_blobs=["x"])
    for x, expected in [
        (f32(-2, 2), [[-2, 2], [1, 0, 1, 0], [1, 0, 1, 0]]),
        (f32(0, 4), [[-1, 5], [0, 1, 0, 1], [1, 1, 1, 1]]),
        (f32(3), [[3], [0, 0, 1, 0], [1, 1, 2, 1]]),
    ]:
        workspace.FeedBlob("x", x)
        workspace.RunNet(net)
        assert [y.tolist() for y in workspace.FetchBlobs(["sum", "now", "ever"])] == expected


def test_a_window_keeps_the_last_rows():
    workspace.CreateBlob("window")
    workspace.RunOperatorOnce(core.CreateOperator("CreateMutex", [], "lock"))
    workspace.blobs.update({"next": np.array(0, np.int32), "seen": np.array(0, np.int64)})
    inputs, outputs = ["window", "next", "x", "lock", "seen"], ["window", "next", "seen"]
    for x, expected in [
        (i32(1, 2), [[1, 2], 2, 2]),
        (i32(3, 4), [[4, 2, 3], 1, 4]),
        (i32(5, 6, 7, 8, 9), [[7, 8, 9], 0, 9]),
    ]:
        workspace.FeedBlob("x", x)
        assert once("LastNWindowCollector", inputs, outputs, num_to_collect=3) == expected


def test_named_counts():
    net, outputs = core.Net("counts"), ["keys", "amounts", "times"]
    workspace.blobs.update({"k": np.array([b"a", b"b", b"a"], object), "n": i64(1, 2, 4)})
    net.StatRegistryUpdate(["k", "n", net.StatRegistryCreate([], "own")], [])
    workspace.RunNetOnce(net)
    assert once("StatRegistryExport", "own", outputs)[:2] == [[b"a", b"b"], [5, 2]]
    assert once("StatRegistryExport", "own", outputs)[1] == [0, 0]
    once("StatRegistryExport", [], outputs)
    workspace.RunOperatorOnce(core.CreateOperator("CreateMutex", [], "lock"))
    workspace.FeedBlob("steps", i64(7))
    once("AtomicIter", ["lock", "steps"], ["steps"])
    counts = dict(zip(*once("StatRegistryExport", [], outputs)[:2], strict=True))
    assert counts[b"atomic_iter/stats/steps/num_iter"] == 1


def weights_after(steps, build, *args, initializer=Initializer, **kwargs):
    """Of a parameter that starts at 1 and whose gradient is always 1."""
    model = model_helper.ModelHelper("model")
    w = model.create_param("w", [2], initializer("ConstantFill", value=1.0))
    convert = model.net.Copy if initializer is Initializer else model.net.HalfToFloat
    model.AddGradientOperators([convert(w, "y")])
    build(model, *args, **kwargs)
    workspace.RunNetOnce(model.param_init_net)
    workspace.CreateNet(model.net)
    workspace.RunNet(model.net, steps)
    return workspace.FetchBlob("w")


@pytest.mark.parametrize(
    ("initializer", "dtype"), [(Initializer, "float32"), (PseudoFP16Initializer, "float16")]
)
def test_sgd_with_weight_decay_in_one_step(initializer, dtype):
    settings = {"momentum": 0.5, "nesterov": False, "weight_decay": 1.0, "initializer": initializer}
    w = weights_after(2, optimizer.build_fp16_sgd, 0.25, **settings)
    assert (w.dtype, w.tolist()) == (dtype, [1 - 0.5 - (0.25 + 0.375)] * 2)


def test_adagrad_scales_its_weights():
    scaling = types.SimpleNamespace(stepsize=2, upper_bound_iter=9, scale=0.5, to_aux=True)
    w = weights_after(1, optimizer.build_adagrad, 0.25, epsilon=0.0, weight_scale=scaling)
    assert (w.tolist(), workspace.FetchBlob("w_squared_sum").tolist()) == ([0.375] * 2, [0.5] * 2)
