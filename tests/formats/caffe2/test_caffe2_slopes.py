"""Every operator's gradient against differences of its results, or else a refusal.

Each is also run in place, and with all its blobs overwritten later in the net.
"""

import itertools

import numpy as np
import pytest
from caffe2.python import core, workspace

from demitasse.caffe2.runtime.errors import NetError
from demitasse.caffe2.runtime.schema import schemas
from tests.formats.caffe2.caffe2_cases import CASES, Case, i32, upstream

_rng = np.random.default_rng(0)


def f(*shape):
    return _rng.uniform(0.3, 2, shape).astype(np.float32)


def more(kind, *inputs, outputs=1, **arguments):
    return Case(kind, inputs, [f"y{n}" for n in range(outputs)], arguments, ())


#: Calls that the recorded ones lack, mostly as Caffe2's gradient of them is wrong or missing.
MORE = [
    more("PackSegments", i32(3, 0, 1), f(4, 2), max_length=2),
    more("PackSegments", i32(3, 0, 1), f(4, 2), max_length=5),
    more("UnpackSegments", i32(2, 0, 1), f(3, 4, 2)),
    more("UnpackSegments", i32(5, 0, 1), f(3, 2, 2), max_length=2),
    more("LengthsPad", f(3), i32(1, 2), target_length=4),
    more("LeakyRelu", f(6) - 1.1, alpha=-0.5),
    more("Elu", f(6) - 1.1, alpha=-0.5),
    more("WeightedSum", f(3), f(1), f(3), f(1)),
    more("ReduceFrontWeightedSum", f(2, 3, 2), f(6), num_reduce_dim=2),
    more("ReduceFrontWeightedSum", f(3), f(3)),
    more("UnsortedSegmentWeightedSum", f(3), f(3), i32(1, 0, 1)),
    more("CrossEntropy", f(3), f(3)),
    more("SoftmaxWithLoss", f(2, 3), f(2, 3), outputs=2, label_prob=1, scale=2.0),
    more("SoftmaxWithLoss", f(2, 3), f(2, 3), f(2), outputs=2, label_prob=1),
    more("SoftmaxWithLoss", f(2, 3) * 90, i32(2, 0), f(2), outputs=2, average_by_batch_size=1),
    more("SigmoidCrossEntropyWithLogits", f(3), f(3)),
    more("ConstantFill", f(2, 2), f(1)),
    more("Unique", f(3)),
    more("UniformFill", f(3), np.float32(1), np.float32(2), random_seed=0),
    more("BatchMatMul", f(2, 3, 2), f(3, 2), broadcast=1, trans_a=1),
    more("Gather", f(2, 3), i32(-1, 0), axis=1, wrap_indices=1),
    more("Pow", f(3) - 1.1, exponent=3.0),
    more("Pow", f(3), exponent=-0.5),
    more("Transpose", f(2, 3)),
    more("Cast", f(3), to=1, from_type=1),
    *(more(kind, f(2), random_seed=0) for kind in ("CopyCPUToGPU", "CopyGPUToCPU", "XavierFill")),
]
#: With a loss on any output, or on one of those numbered.
REFUSED = {
    **dict.fromkeys(["ReplaceNaN", "LengthsGather", "SumSqrElements", "SumReduceLike"]),
    **dict.fromkeys(["SparseLengthsPositionalWeightedSum", "ScatterAssign", "ScatterWeightedSum"]),
    **dict.fromkeys(["Range", "Unique", "UniformFill"]),
    **dict.fromkeys(["ChannelStats", "ChannelBackpropStats"]),
    **dict.fromkeys(
        ["GenerateProposals", "BBoxTransform", "BoxWithNMSLimit", "HeatmapMaxKeypoint"]
    ),
    **dict.fromkeys(["CollectRpnProposals", "DistributeFpnProposals"]),
    "CollectAndDistributeFpnRpnProposals": None,
    "GroupNorm": {1, 2},
    "InstanceNorm": {1, 2},
    "SpatialBN": {1, 2, 3, 4},
    "LRN": {1},
    **dict.fromkeys(["BatchBoxCox", "NormalizeL1", "Perplexity", "TT"]),
    **dict.fromkeys(["ConvRelu", "SumRelu", "SparseLengthsSumSparseLookup"]),
    **{x.kind: None for x in CASES.values() if "8Bits" in x.kind or "8BitQuantized" in x.kind},
    **{f"SparseLengthsWeightedSum{bits}BitRowwiseSparse": None for bits in (2, 4, 8)},
    "RMSNorm": {1},
    "SpatialSoftmaxWithLoss": {0},
    "TTSparseLengthsSum": {1, 2},
}
UPDATES = ("adagrad", "optimizers", "regularizers")
#: The inputs for which a program has said that it wants no gradient.
DECLINED = {"StopGradient": "x0", "Conv1D": "x0", "RoIAlign": "x1", "RoIPool": "x1"}
SMOOTH = {
    name: case
    for name, case in (CASES | {f"{x.kind}-more{n}": x for n, x in enumerate(MORE)}).items()
    if any(np.asarray(x).dtype.kind == "f" for x in case.inputs)
}


def is_float(x):
    return x.dtype.kind == "f"


def point(case):
    """The inputs, moved off any ties and edges."""
    rng, inputs = np.random.default_rng(2), dict(zip(case.names, case.inputs, strict=True))
    for name, x in inputs.items():
        if is_float(x) and not (name == "x1" and case.kind == "ResizeNearest"):
            usual = np.where(abs(x) < 1000, x, 1)
            inputs[name] = np.asarray(
                usual + (rng.permutation(x.size).reshape(x.shape) + 2) / 97, x.dtype
            )
    return inputs


def results(case, inputs):
    workspace.blobs.update(inputs)
    workspace.RunOperatorOnce(
        core.CreateOperator(case.kind, inputs, case.outputs, **case.arguments)
    )
    return workspace.FetchBlobs(case.outputs)


def gradient_net(case, inputs, seeds, outputs, overwrites=False):
    """The operator reads copies of its sources, which are losses too, with gradients of zeros."""
    net, fed, losses = core.Net("slopes"), {}, {}
    for name, x in inputs.items():
        fed[f"source_{name}"] = x
        net.Copy(f"source_{name}", name)
        if is_float(x):
            dtype = np.float32 if case.kind == "SparseLengthsSum" else x.dtype  # Not half.
            losses[f"source_{name}"], fed[f"d_{name}"] = f"d_{name}", np.zeros_like(x, dtype)
    net.extend_ops([core.CreateOperator(case.kind, inputs, outputs, **case.arguments)])
    for n, seed in seeds.items():
        losses[net.Copy(outputs[n], f"loss{n}")], fed[f"seed{n}"] = f"seed{n}", seed
    for name in dict.fromkeys([*inputs, *outputs]) if overwrites else ():
        net.ConstantFill([], name, shape=[7], value=np.nan)
    return net, fed, net.AddGradientOperators(losses)


def gradients(case, inputs, *options):
    net, fed, grads = gradient_net(case, inputs, *options)
    workspace.ResetWorkspace()
    workspace.blobs.update(fed)
    workspace.RunNetOnce(net)
    floats = [name for name, x in inputs.items() if is_float(x)]
    return {name: workspace.FetchBlob(grads[f"source_{name}"]) for name in floats}


def check_by_differences(case, inputs, seeds, found):
    def loss(name, x):
        ys = results(case, inputs | {name: np.asarray(x, inputs[name].dtype)})
        return sum(
            np.vdot(np.float64(seed), np.float64(ys[n]).clip(-1e6)) for n, seed in seeds.items()
        )

    is_half = any(x.dtype == np.float16 for x in [*inputs.values(), *seeds.values()])
    size = 2.0 ** (-3 if is_half else -9)
    for name, grad in found.items():
        x = inputs[name]
        assert grad.shape == x.shape
        if DECLINED.get(case.kind) == name or (name, case.kind) == ("x1", "ResizeNearest"):
            assert not grad.any()
            continue
        steps = np.eye(x.size).reshape(x.size, *x.shape) * size
        slopes = [(loss(name, x + step) - loss(name, x - step)) / (2 * size) for step in steps]
        limit = 2e-2 if is_half else 3e-3 * max([1, *map(abs, slopes)])
        np.testing.assert_allclose(grad.ravel(), slopes, atol=limit, err_msg=name)


@pytest.mark.parametrize("name", SMOOTH)
def test_each_gradient_is_right_or_refused(name):
    case = SMOOTH[name]
    inputs = point(case)
    ys = results(case, inputs)
    seeds = {n: upstream(y) for n, y in enumerate(ys) if is_float(y)}
    refused = REFUSED.get(case.kind, ())
    is_slope = case.kind.endswith("Gradient") and case.kind != "StopGradient"
    if is_slope or schemas()[case.kind].family.endswith(UPDATES):
        refused = None
    for n in [n for n in seeds if refused is None or n in refused]:
        with pytest.raises(NetError, match=f"cannot differentiate {case.kind}"):
            gradient_net(case, inputs, {n: seeds.pop(n)}, case.outputs)
    if not seeds:
        return
    found = gradients(case, inputs, seeds, case.outputs)
    check_by_differences(case, inputs, seeds, found)
    for n in seeds if len(seeds) > 1 and case.kind != "LSTMUnit" else ():
        alone = {n: seeds[n]}
        check_by_differences(case, inputs, alone, gradients(case, inputs, alone, case.outputs))

    variants = [(case.outputs, True)]
    for x, n in itertools.product([x for x in inputs if x not in case.outputs][:5], seeds):
        if case.kind not in ("Add", "Sub", "Mul", "Div") or inputs[x].shape == ys[n].shape:
            variants.append(([*case.outputs[:n], x, *case.outputs[n + 1 :]], False))
    for variant in variants:
        for x, grad in gradients(case, inputs, seeds, *variant).items():
            np.testing.assert_allclose(grad, found[x], 1e-4, 1e-5, err_msg=f"{x} with {variant}")
