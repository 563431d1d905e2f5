"""The test kit passes what is right, and catches a wrong value, gradient or shape rule."""

import dataclasses

import numpy as np
import pytest
from caffe2.python import core, workspace
from caffe2.python import hypothesis_test_util as hu
from caffe2.python.device_checker import DeviceChecker
from caffe2.python.gradient_checker import NetGradientChecker
from hypothesis import given, settings
from hypothesis import strategies as st

import demitasse as dm
from demitasse.caffe2 import register_operator
from demitasse.testing import Subject, check_agreement, check_gradient, check_reference, strategies

X = np.float32([[0.5, -1, 2], [1.5, 0.25, -0.75]])
CUBE = {
    "forward": lambda x, scale=1: scale * x**3,
    "gradient": lambda x, dy, scale=1: scale * 3 * x**2 * dy,
    "shapes": lambda x, scale=1: x,
}


def check_cube(threshold=0.005, **planted):
    register_operator("TestCube", **CUBE | planted, replace=True)
    kit, op = hu.HypothesisTestCase(), core.CreateOperator("TestCube", "x", "y", scale=2.0)
    kit.assertReferenceChecks(
        hu.cpu_do, op, [X], lambda x: [2 * x**3], ensure_outputs_are_inferred=True
    )
    kit.assertGradientChecks(hu.cpu_do, op, [X], 0, [0], threshold=threshold, stepsize=1e-3)
    kit.assertDeviceChecks([hu.cpu_do] * 2, op, [X], [0])


@pytest.mark.parametrize(
    ("planted", "message"),
    [
        ({"forward": lambda x, scale: scale * x**3 + (x == 2) * x / 100}, "output 0 is wrong"),
        ({"forward": lambda x, scale: (scale * x**3).T}, r"output 0 has shape \(3, 2\)"),
        ({"gradient": lambda x, dy, scale: scale * 3.1 * x**2 * dy}, "the gradient of TestCube"),
        ({"shapes": lambda x, scale: dm.Spec((3, 2), x.dtype)}, r"has shape \(2, 3\), but Spec"),
        ({"shapes": lambda x, scale: dm.Spec(x.shape, "float64")}, "has dtype float32, but Spec"),
        ({"shapes": None}, "is not inferred"),
    ],
)
def test_a_planted_fault_is_caught(planted, message):
    check_cube()
    with pytest.raises(AssertionError, match=message):
        check_cube(**planted)


def test_the_threshold_reaches_the_gradient_checks():
    slightly_off = {"gradient": lambda x, dy, scale: scale * 3.1 * x**2 * dy}
    check_cube(threshold=0.1, **slightly_off)
    kit, op = hu.HypothesisTestCase(), core.CreateOperator("TestCube", "x", "y", scale=1)
    check = {
        "reference": lambda x: [x**3],
        "grad_reference": lambda g, ys, xs: [3 * xs[0] ** 2 * g],
    }
    kit.assertReferenceChecks(hu.cpu_do, op, [X], **check, output_to_grad="y", threshold=0.1)
    with pytest.raises(AssertionError, match="the gradient of input 0 is wrong"):
        kit.assertReferenceChecks(hu.cpu_do, op, [X], **check, output_to_grad="y")
    with pytest.raises(ValueError, match="must be given together"):
        kit.assertReferenceChecks(hu.cpu_do, op, [X], **check)


def test_devices_and_nets_that_disagree_are_caught():
    seeds = [core.DeviceOption(0, random_seed=seed) for seed in (1, 2)]
    nets = [core.Net("kit") for _ in range(3)]
    noise = core.CreateOperator("GaussianFill", [], "y", shape=[4])
    assert DeviceChecker(0.01, seeds[:1] * 2).CheckSimple(noise, [], [0])
    assert not DeviceChecker(0.01, seeds).CheckSimple(noise, [], [0])
    nets[0].Mul(["x", "x"], "y")
    nets[1].Sqr("x", "y")
    nets[2].Mul(["x", nets[2].StopGradient("x", "fixed")], "y")
    NetGradientChecker.CompareNets(nets[:2], [["y"]] * 2, [0], ["x"], {"x": X})
    with pytest.raises(AssertionError, match="output 1 of subject 2"):
        NetGradientChecker.CompareNets(nets, [["y"]] * 3, [0], ["x"], {"x": X})


def test_any_operator_can_be_a_subject():
    bag = Subject.of(dm.embedding_bag, "table", "indices", reduce="sum", sparse_grad=True)
    inputs = [X, np.array([[1, 1, 0]])]
    rows = {
        "gradient_of": 0,
        "gradient_reference": lambda g, ys, xs: [(g[[0] * 3], xs[1][0]), None],
    }
    check_reference(bag, inputs, lambda t, i: t[i].sum(1), require_inferred=True, **rows)
    check_gradient(bag, inputs)
    check_agreement([bag, Subject(lambda t, i: t[i].sum(1))], inputs)
    # Right for a gradient of ones, so only a random one can show it.
    misrouted = Subject(np.copy, lambda grads, x: grads[0][::-1])
    with pytest.raises(AssertionError, match="the gradient of input 0 is wrong"):
        check_gradient(misrouted, [X])
    with pytest.raises(AssertionError, match="input 0 has no gradient"):
        check_gradient(dataclasses.replace(bag, gradient=lambda *_: [None, None]), inputs)


def test_a_registered_operator():
    def pair(x, y):
        """Their sum and their quotient."""
        return x + y, x / y if y.all() else 1 / 0

    def gradient(x, y, of_sum, of_quotient):
        assert of_quotient is None
        return of_sum, None

    rules = {"shapes": lambda x, y: (x, y), "flops": lambda x, y: 12, "gradient": gradient}
    register_operator(
        "TestPair", pair, inputs=["x", "y"], outputs=["s", "q"], replace=True, **rules
    )
    net = core.Net("pair")
    grads = net.AddGradientOperators([net.TestPair(["x", "y"], 2)[0]])
    workspace.blobs.update(x=X, y=X)
    workspace.RunNetOnce(net)
    assert [workspace.FetchBlob(grads[name]).sum() for name in "xy"] == [6, 0]
    assert workspace.GetOperatorCost(net.Proto().op[0], ["x", "y"]) == (12, 48, 48)
    assert workspace.C.OpSchema.get("TestPair").doc == "Their sum and their quotient."
    workspace.FeedBlob("y", 0 * X)
    with pytest.raises(RuntimeError, match=r"TestPair, operator 0 .*ZeroDivisionError"):
        workspace.RunNetOnce(net)
    with pytest.raises(ValueError, match="Relu exists already"):
        register_operator("Relu", abs)


@settings(max_examples=30)
@given(st.integers(0, 9), st.data())
def test_strategies(rows, data):
    lengths = data.draw(strategies.lengths(rows, 2, 4))
    assert (lengths.sum(), lengths.dtype, 2 <= len(lengths) <= 4) == (rows, np.int32, True)
    ids = data.draw(strategies.segment_ids(rows, is_sorted=True))
    assert set(np.diff(ids, prepend=0)[1:]) <= {0, 1}
    assert (len(ids), ids[:1].sum()) == (rows, 0)
    table, indices, lengths = data.draw(hu.sparse_lengths_tensor(allow_empty=True))
    assert dm.embedding_bag(table, indices, "sum", lengths=lengths).shape[1:] == table.shape[1:]


def test_no_profile_has_a_deadline():
    assert settings.get_profile("dev").max_examples == 10
    assert settings.get_profile("dev").deadline is hu.settings(deadline=1).deadline is None


@pytest.mark.parametrize(
    ("got", "expected"), [(np.zeros((0, 2)), np.zeros((3, 0))), (np.int64([100001]), [100000.0])]
)
def test_empty_shapes_and_integers_are_exact(got, expected):
    with pytest.raises(AssertionError, match="output 0"):
        check_reference(Subject(lambda x: got), [X], lambda x: [expected])


def test_a_gradient_that_is_left_out_is_caught():
    with pytest.raises(AssertionError, match="input 1 is missing"):
        check_reference(
            Subject(np.multiply, lambda grads, a, b: [grads[0] * b]),
            [X, X],
            np.multiply,
            gradient_of=0,
            gradient_reference=lambda g, _, inputs: [g * inputs[1], g * inputs[0]],
        )
