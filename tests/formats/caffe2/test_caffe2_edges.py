"""Where Caffe2 is wrong or crashes, and the operators whose results cannot be recorded."""

import logging
import math
import os

import numpy as np
import pytest
from caffe2.python import core, utils, workspace

from demitasse.caffe2.runtime.subjects import subject_of
from demitasse.jit import compiler
from demitasse.testing import check_gradient
from tests.formats.caffe2.caffe2_cases import CASES, i32, i64
from tests.formats.caffe2.record_caffe2 import operator_of

INF, NAN = np.inf, np.nan


def f32(*values):
    return np.array(values, np.float32)


def subject(kind, count, outputs=1, **arguments):
    names = [f"y{n}" for n in range(outputs)] if isinstance(outputs, int) else outputs
    op = core.CreateOperator(kind, [f"x{n}" for n in range(count)], names, **arguments)
    return subject_of(op, None, core.GradientRegistry.GetGradientForOp)


def run(kind, *inputs, **more):
    return subject(kind, len(inputs), **more).run(*inputs)[0]


def slopes(kind, *inputs, **more):
    op = subject(kind, len(inputs), **more)
    return op.gradient([np.ones_like(op.run(*inputs)[0])], *inputs)


@pytest.mark.parametrize(
    ("kind", "inputs", "arguments", "expected"),
    [
        ("ReduceBackSum", [f32([1, 2], [3, 4]), i32(0, 2)], {}, [0, 7]),
        ("ReduceBackMax", [f32([1, 2], [3, 4]), i32(0, 1)], {}, [0, 3]),
        ("ReduceFrontMean", [i32([1, 2], [3, 4]), i32(0, 2)], {}, [0, 3]),
        ("ReduceFrontSumGradient", [np.int64(4), i64(2, 3)], {}, [4, 4]),
        ("ReduceFrontSumGradient", [np.int64(4), i64(3)], {}, [4]),
        ("ReduceFrontMeanGradient", [i32(49, -50), i32(*[[0, 0]] * 49)], {}, [[1, -1]] * 49),
        ("Range", [i32(5), i32(0), i32(-2)], {}, [5, 3, 1]),
        ("Range", [i32(0), i32(1), i32(-2)], {}, []),
        ("Range", [i32(-(2**31)), i32(2**31 - 1), i32(2**31 - 1)], {}, [-(2**31), -1, 2**31 - 2]),
        ("Range", [f32(NAN)], {}, []),
        (
            "MaxPool",
            [f32([[1, 2, 3, 4, 5]])],
            {"kernel": 1, "stride": 3, "legacy_pad": 3},
            [[[1, 4]]],
        ),
        ("SortedSegmentRangeMax", [f32(-INF, -INF, NAN, 1), i32(0, 0, 1, 1)], {}, [-INF, NAN]),
        ("SortedSegmentRangeLogSumExp", [f32(INF, 1), i32(0, 0)], {}, [INF]),
        ("LengthsMax", [f32(1, NAN, 3), i32(3)], {}, [NAN]),
        ("Max", [f32(1, NAN), f32(NAN, 1)], {}, [NAN, NAN]),
        ("TopK", [f32(1, 3, 2, NAN)], {"k": 2, "outputs": 2}, [NAN, 3]),
        ("FloatToHalf", [f32(NAN, 1e6)], {"clip": 1}, [NAN, 65504]),
        ("UniqueUniformFill", [f32(0), i32(1, 7, 9)], {"min": 1, "max": 2}, [2]),
        ("Div", [i32(-(2**31), -7), i32(-1, 2)], {}, [-(2**31), -3]),
        ("Relu", [f32(NAN, -INF, INF)], {}, [NAN, 0, INF]),
        *((kind, [f32(NAN, -INF, INF)], {}, [NAN, 0, INF]) for kind in ("Gelu", "Swish", "Mish")),
        *((kind, [f32(NAN, -INF, INF)], {}, [NAN, -1, 1]) for kind in ("Tanh", "Softsign")),
    ],
)
def test_the_right_value(kind, inputs, arguments, expected):
    np.testing.assert_array_equal(run(kind, *inputs, **arguments), expected)


def test_gradients_at_zero():
    zeros = np.zeros((1, 1, 2, 2), np.float32)
    assert not slopes("LpPool", zeros, kernel=2)[0].any()
    assert not slopes("Pow", zeros, exponent=0.0)[0].any()
    assert [each.tolist() for each in slopes("Pow", f32(0, 0), f32(0, 2))] == [[0, 0], [0, 0]]
    assert not slopes("ReduceL2", zeros)[0].any()


ROWS, ONE = np.ones((3, 2), np.float32), f32(1)


@pytest.mark.parametrize(
    ("kind", "inputs", "arguments", "message"),
    [
        ("ReduceBackSum", [ROWS, i32(1, 2, 2 * 10**9)], {}, r"lengths\[2\] is 2000000000"),
        ("ReduceFrontMax", [ROWS, i32(-1, 1)], {}, r"lengths\[0\] is -1"),
        ("ReduceFrontSumGradient", [f32(1, 2), i64(2, 3)], {}, "dy has shape"),
        ("Range", [i64(2**62)], {}, "too large for memory"),
        ("SparseLengthsPositionalWeightedSum", [ROWS, ONE, i32(0, 1), i32(2)], {}, "has 1 row"),
        ("UnsortedSegmentSumGradient", [ROWS, i32(0, 3)], {}, r"ids\[1\] is 3"),
        (
            "SparseLengthsWeightedSumWithMainInputGradient",
            [ONE, ROWS[:1], i32(1), ROWS, i64(2**40)],
            {"outputs": 2},
            r"indices\[0\] is 1099511627776",
        ),
        ("ScatterWeightedSum", [ROWS, ONE, i32(3), ROWS[:1], ONE], {"outputs": ["x0"]}, "3 rows"),
        ("ScatterAssign", [ROWS, i32(0), ROWS[:1]], {}, "changes in place"),
        ("Max", [ROWS, ONE], {}, r"xs\[1\] has shape \(1,\)"),
        ("LengthsSum", [ROWS, i32(4, -1)], {}, "lengths cannot be negative"),
        ("LengthsWeightedSum", [f32(1, 2), ONE, i32(2)], {}, "weights has shape"),
        ("SortedSegmentSum", [ROWS, i32(0, 0, 2)], {}, r"ids\[2\] is 2, but ids must start at 0"),
        ("SortedSegmentSum", [ROWS, i32(1, 1, 1)], {}, r"ids\[0\] is 1"),
        ("UnsortedSegmentSum", [ROWS, i32(0, 0, 0)], {"num_segments": 0}, "0 segments"),
        ("Div", [i32(1), i32(0)], {}, "b holds 0"),
        ("Add", [ROWS, i32(1)], {}, "b has dtype int32"),
        ("Add", [np.ones((2, 3, 4, 5)), np.ones((3, 1, 5))], {"broadcast": 1}, "must match a"),
        ("Gather", [ROWS, i32(-4)], {}, r"indices\[0\] is -4"),
        ("BatchGather", [ROWS, i32(-1)], {}, r"indices\[0\] is -1"),
        ("Conv", [np.ones((1, 1, 2, 2), "f")] * 2, {}, "the argument kernel must be given"),
        ("MaxPool", [np.ones((1, 1, 2, 2), "f")], {"kernel": 1.5}, "kernel is 1.5, but must be"),
        ("LabelCrossEntropy", [ROWS, i32(0, 2, 0)], {}, r"labels\[1\] is 2, but x has 2 classes"),
        ("NanCheck", [f32(0, INF)], {}, r"x\[1\] is inf"),
        ("UniqueUniformFill", [ROWS], {"min": 1, "max": 5}, "6 values are asked for"),
        ("FC", [ROWS], {}, "the number of inputs is 1, but its schema has 3"),
    ],
)
def test_a_clear_error(kind, inputs, arguments, message):
    with pytest.raises(RuntimeError, match=message):
        run(kind, *inputs, **arguments)


def spoiled(rng, array):
    array, way = np.array(array), rng.integers(6)
    if way == 0 and array.dtype.kind == "i" and array.size:
        limits = np.iinfo(array.dtype)
        array.flat[rng.integers(array.size)] = rng.choice([-1, 7, limits.min, limits.max])
        return array
    if way == 1:
        return array.astype(
            rng.choice(["bool", "int64", "float32", "S"]) if array.dtype != "O" else "O"
        )
    if way == 2 or not array.ndim:
        return array[None] if rng.random() < 0.5 else array.ravel()
    axis = rng.integers(array.ndim)
    return (
        array.repeat(2, axis) if way == 3 else array.take(range(way - 4)[: array.shape[axis]], axis)
    )


@pytest.mark.parametrize("name", CASES)
def test_spoiled_blobs_give_a_result_or_a_runtime_error(name):
    """Forward and backward. Every array ends against a page that cannot be touched."""
    case, op = CASES[name], operator_of(CASES[name])
    rng = np.random.default_rng([int(os.environ.get("DEMITASSE_TEST_SEED", "0")), *name.encode()])
    given = [f"{y}_grad" if n in case.losses else None for n, y in enumerate(case.outputs)]
    backward = core.GradientRegistry.GetGradientForOp(op, given)[0] if case.losses else []
    workspace.blobs.update(zip(case.names, case.inputs, strict=True))
    for each in op, *backward:
        for blob in each.input:
            sound = dict(workspace.blobs)
            workspace.FeedBlob(blob, spoiled(rng, sound[blob]))
            before = dict(workspace.blobs)
            try:
                workspace.RunOperatorOnce(each)
            except RuntimeError as error:
                assert each.type in str(error)  # noqa: PT017
                for kept, value in before.items():
                    np.testing.assert_array_equal(workspace.FetchBlob(kept), value)
            workspace.blobs.update(sound)
        workspace.RunOperatorOnce(each)
        if each is op:
            workspace.blobs.update({g: workspace.FetchBlob(g[:-5]) for g in filter(None, given)})


def test_gradients_that_caffe2_lacks():
    rng = np.random.default_rng(0)
    factors = [rng.normal(size=(2, 1, 3, 2)), rng.normal(size=(3, 3, 4))]
    statistics = [rng.normal(size=(2, 2, 3)), *rng.random((4, 2))]
    for wrt in 0, 1:
        check_gradient(subject("BatchMatMul", 2, broadcast=1, trans_a=1), factors, wrt)
        check_gradient(subject("SpatialBN", 5, is_test=1), statistics, wrt)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_activations_are_accurate_near_zero_and_in_their_tails(dtype, each_target):
    x = np.concatenate([np.geomspace(1e-20, 9, 200), -np.geomspace(1e-20, 9, 200)]).astype(dtype)
    exact, eps = x.astype(np.longdouble), np.finfo(dtype).eps
    np.testing.assert_allclose(run("Tanh", x), np.tanh(exact).astype(float), 4 * eps)
    np.testing.assert_allclose(run("Elu", x[200:]), np.expm1(exact[200:]).astype(float), 4 * eps)
    np.testing.assert_allclose(run("Log1p", x[:200]), np.log1p(exact[:200]).astype(float), 4 * eps)
    gelu = [each * math.erfc(-each / math.sqrt(2)) / 2 for each in x.tolist()]
    assert (abs(run("Gelu", x) / gelu - 1) < eps * (30 + 2 * x * x)).all()


def test_scatters_apply_repeated_indices_in_turn(threads):
    rng = np.random.default_rng(0)
    table, indices = rng.random((300, 70), np.float32), rng.integers(0, 300, 5000)
    rows, added, assigned = rng.random((5000, 70), np.float32), table.copy(), table.copy()
    for index, row in zip(indices, rows, strict=True):
        added[index] += row
        assigned[index] = row
    for count in 1, 3:
        threads(count)
        got = run("ScatterWeightedSum", table, ONE, indices, rows, ONE, outputs=["x0"])
        np.testing.assert_array_equal(got, added)
        np.testing.assert_array_equal(
            run("ScatterAssign", table, indices, rows, outputs=["x0"]), assigned
        )


@pytest.mark.parametrize(
    ("kind", "arguments", "mean", "std"),
    [
        ("UniformFill", {"min": 1.0, "max": 3.0}, 2, 2 / 12**0.5),
        ("Float16UniformFill", {"min": -1.0, "max": 0.0}, -0.5, 12**-0.5),
        ("UniformIntFill", {"min": 3, "max": 4}, 3.5, 0.5),
        ("UniqueUniformFill", {"min": 1, "max": 40_000}, 20_000.5, 40_000 / 12**0.5),
        ("GaussianFill", {"mean": 5.0, "std": 2.0}, 5, 2),
        ("XavierFill", {}, 0, 400**-0.5),
        ("MSRAFill", {}, 0, (2 / 1000) ** 0.5),
    ],
)
def test_random_fillers(kind, arguments, mean, std):
    seeded = subject(kind, 0, shape=[100, 40, 10], random_seed=1, **arguments)
    (first,), (second,) = seeded.run(), seeded.run()
    assert abs(first.mean(dtype=float) - mean) < 0.02 * std
    assert abs(first.std(dtype=float) / std - 1) < 0.02
    assert (first != second).any()
    assert (run(kind, shape=[100, 40, 10], random_seed=1, **arguments) == first).all()
    assert (run(kind, shape=[100, 40, 10], **arguments) != first).any()


def test_dropout():
    op, x = subject("Dropout", 1, 2, ratio=0.25, is_test=0, random_seed=0), np.ones(10_000, "f")
    y, mask = op.run(x)
    assert abs(mask.mean() - 0.75) < 0.02
    np.testing.assert_allclose(y, mask / 0.75)


def test_stylizer_noise():
    pixels = np.zeros((1, 50, 50, 4), np.uint8)
    y = run(
        "PackedInt8BGRANHWCToNCHWCStylizerPreprocess",
        pixels,
        f32(0, 0, 0),
        noise_std=5.0,
        random_seed=0,
    )
    assert abs(y.std() - 5) < 0.2


def test_print(tmp_path, caplog):
    workspace.ResetWorkspace(tmp_path / "root")
    workspace.FeedBlob("../x %s", i32(1, 2, 3))
    with caplog.at_level(logging.INFO, "demitasse.caffe2"):
        workspace.RunOperatorMultiple(
            core.CreateOperator("Print", "../x %s", [], limit=2, every_n=2), 3
        )
    assert caplog.messages == ["../x %s, int32 (3,): 1, 2"] * 2
    workspace.RunOperatorOnce(core.CreateOperator("Print", "../x %s", [], to_file=1))
    (file,) = tmp_path.rglob("*.log")
    assert (file.parent.name, file.read_text(encoding="utf-8")) == (
        "root",
        "../x %s, int32 (3,): 1, 2, 3\n",
    )


@pytest.mark.skipif(
    "DEMITASSE_TEST_HUGE" not in os.environ, reason="needs 9 GB: set DEMITASSE_TEST_HUGE"
)
@pytest.mark.usefixtures("plain_allocations")
def test_more_than_two_billion_elements():
    half, net = 2**30 + 5, core.Net("huge")
    zeros, ones = (
        net.ConstantFill([], 1, shape=[half], value=v, dtype=core.DataType.INT8) for v in (0, 1)
    )
    joined, sizes = net.Concat([zeros, ones], 2, axis=0)
    negated = net.Negative(joined, joined)
    tail = net.Slice(negated, 1, starts=[2**31 + 8], ends=[-1])
    total = net.SumElements(net.Cast(negated, 1, to="float16"), 1, average=1)
    workspace.RunNetOnce(net)
    assert workspace.FetchBlob(sizes).tolist() == [half, half]
    assert workspace.FetchBlob(tail).tolist() == [-1, -1]
    assert workspace.FetchBlob(total) == -0.5


def test_an_input_cannot_grow_in_place():
    with pytest.raises(RuntimeError, match=r"'x0' cannot change in place from shape \(1,\)"):
        run("Add", f32(1), f32(5, 7), outputs=["x0"])


def test_an_odd_power_in_place_has_the_right_gradient():
    (slope,) = slopes("Pow", f32(-3, 2), outputs=["x0"], exponent=3.0)
    np.testing.assert_allclose(slope, [27, 12], rtol=1e-5)


@pytest.mark.parametrize(
    ("kind", "inputs"), [("Pow", ["x"]), ("Mul", ["x", "x"]), ("BatchGather", ["x", "i"])]
)
def test_no_gradient_is_made_from_an_input_that_is_lost(kind, inputs):
    net = core.Net("lost")
    getattr(net, kind)(inputs, "x", exponent=2.0 if kind == "Pow" else None)
    with pytest.raises(RuntimeError, match="overwrites in place"):
        core.GradientRegistry.GetBackwardPass(net.Proto().op, ["x"])


@pytest.mark.parametrize(
    ("kind", "inputs", "shape"),
    [("ConstantFill", [], [1] * 70), ("Reshape", [f32()], [0, 2**62, 2**62])],
)
def test_a_shape_beyond_numpy_names_the_operator(kind, inputs, shape):
    with pytest.raises(RuntimeError, match=kind):
        run(kind, *inputs, outputs=1 + len(inputs), shape=shape)


def test_text_that_is_no_utf8_is_refused():
    with pytest.raises(RuntimeError, match="UTF-8"):
        workspace.FetchBlob(b"\xff")
    with pytest.raises(RuntimeError, match="UTF-8"):
        workspace.FeedBlob("x", np.array(["\udc80"]))


def test_the_sum_of_integers_is_never_an_average():
    assert run("SumElementsInt", i32(2, 4), arg=[utils.MakeArgument("average", 1)]) == 6
    with pytest.raises(RuntimeError, match="no argument average"):
        run("SumElementsInt", i32(2, 4), average=1)


def test_inference_takes_blobs_of_unstated_type_for_what_is_needed():
    net = core.Net("untyped")
    net.SparseLengthsSum(["table", net.FlattenToVec("ids", "flat"), "lengths"], "bags")
    net.SoftmaxWithLoss(["bags", "labels"], ["odds", "loss"])
    given = {"table": [9, 4], "ids": [5, 1], "lengths": [2], "labels": [2]}
    shapes, _ = workspace.InferShapesAndTypes([net], given)
    assert (shapes["bags"], shapes["loss"]) == ([2, 4], [])
    with pytest.raises(RuntimeError, match="must hold integers"):
        workspace.InferShapesAndTypes([net], given, blob_types={"ids": core.DataType.FLOAT})


@pytest.mark.parametrize(
    ("kind", "inputs", "outputs"),
    [
        ("LayerNormGradient", [f32([1, 2]), f32([1, 2]), f32([1]), i32([1]), f32([1, 2])], 1),
        ("RowWiseSparseAdagrad", [f32(1), f32(1), i32(0), f32(1), f32(1), i32(2)], ["x0", "x1"]),
    ],
)
def test_a_divisor_must_hold_floats(kind, inputs, outputs):
    with pytest.raises(RuntimeError, match="has dtype int32"):
        run(kind, *inputs, outputs=outputs, counter_halflife=5 if "Adagrad" in kind else None)


def test_strings_are_refused_by_any_operator_that_computes():
    strings, x = np.array([[b"a", b"b"]], object), f32([1, 2])
    with pytest.raises(RuntimeError, match="has dtype object, but must hold real numbers"):
        run("LayerNormGradient", strings, x, f32([1]), f32([1]), x)


def test_a_new_beta_compiles_no_new_kernel():
    x = np.linspace(-2, 3, 6, dtype=np.float32).reshape(1, 6, 1, 1)

    def misses(beta):
        net = core.Net("normalized")
        net.AddGradientOperators([net.LRN("x", "y", size=1, alpha=1.0, beta=beta)])
        workspace.FeedBlob("x", x)
        workspace.RunNetOnce(net)
        y, dx = workspace.FetchBlobs(["y", "x_grad"])
        np.testing.assert_allclose(y, x / (base := 1 + x * x) ** beta, 1e-5)
        np.testing.assert_allclose(dx, (1 - 2 * beta * x * x / base) / base**beta, 1e-4, 1e-6)
        return compiler.load.cache_info().misses

    assert misses(0.31) == misses(0.37)
