"""Calls of Caffe2 operators. `record_caffe2.py` stores what the real Caffe2 gives for each.

Each `cases_*.py` beside it adds more. The real one's Python 3.9 imports all these files too, so
they need only NumPy.
"""

import importlib
import itertools
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import numpy as np

_random = np.random.RandomState(0)  # Unlike the newer generators, it never changes.
_counts = Counter()
CASES = {}
#: Random or without a tensor for a result, and so tested in other ways.
UNRECORDED = set()


class Case(NamedTuple):
    kind: str
    inputs: tuple
    outputs: list
    arguments: dict
    #: The outputs that are given a gradient.
    losses: tuple

    @property
    def names(self):
        return [f"x{number}" for number in range(len(self.inputs))]


def case(kind, *inputs, outputs=1, losses=(0,), **arguments):
    names = [f"y{number}" for number in range(outputs)] if isinstance(outputs, int) else outputs
    _counts[kind] += 1
    CASES[f"{kind}-{_counts[kind]}"] = Case(kind, inputs, names, arguments, tuple(losses))


def flat(kind, *inputs, **more):
    """One that has no gradient."""
    case(kind, *inputs, losses=(), **more)


def f(*shape):
    return np.asarray(_random.uniform(-2, 2, shape), np.float32)


def positive(*shape):
    return np.asarray(_random.uniform(0.2, 2, shape), np.float32)


def shares(*shape):
    values = positive(*shape)
    return values / values.sum(-1, keepdims=True)


def i32(*values):
    return np.array(values, np.int32)


def i64(*values):
    return np.array(values, np.int64)


def ints(*shape):
    return _random.randint(-9, 9, shape).astype(np.int32)


def upstream(output):
    """The gradient that an output is given."""
    return np.cos(np.arange(1, output.size + 1) * 1.7).reshape(output.shape).astype(output.dtype)


def fused(rows, codes, dtype):
    trailer = np.concatenate([positive(rows, 1), f(rows, 1)], 1).astype(dtype).view(np.uint8)
    return np.concatenate([_random.randint(0, 256, (rows, codes)).astype(np.uint8), trailer], 1)


LENGTHS, SORTED, IDS = i32(2, 0, 3), i32(0, 0, 1, 1, 1), i32(3, 0, 3, 1, 0)
INDICES, TIED = i64(3, 1, 1, 0, 3), np.float32([[5, 1], [5, 2], [1, 7], [0, 7], [1, 3]])
WORDS = np.array([[b"a", b"bc"], [b"", b"d"], [b"e", b"f"]], object)

for reducer in "Sum", "Mean", "Max", "LogSumExp", "LogMeanExp":
    case(f"SortedSegmentRange{reducer}", TIED, SORTED)
for (family, bounds), reducer in itertools.product(
    [("SortedSegment", SORTED), ("UnsortedSegment", IDS), ("Lengths", LENGTHS)],
    ["Sum", "Mean", "WeightedSum"],
):
    weights = [f(5)] * (reducer == "WeightedSum")
    case(family + reducer, f(5, 2), *weights, bounds)
    case(f"Sparse{family}{reducer}", f(4, 2), *weights, INDICES, bounds)
    flat(
        f"Sparse{family}{reducer}Gradient",
        *weights,
        f(4 - (bounds is not IDS) - (bounds is SORTED), 2),
        bounds,
    )
    if family == "Lengths":
        flat(f"Lengths{reducer}Gradient", *weights, f(3, 2), bounds)
case("UnsortedSegmentMean", f(5, 1, 2), IDS, num_segments=6)
case("LengthsMax", TIED, LENGTHS)
case("LengthsWeightedSum", f(5, 2), f(5), LENGTHS, grad_on_weights=1)
case("SparseLengthsWeightedSum", f(4, 2), f(5), INDICES, LENGTHS, grad_on_weights=1)
flat(
    "SparseLengthsWeightedSumWithMainInputGradient",
    f(5),
    f(3, 2),
    LENGTHS,
    f(4, 2),
    INDICES,
    outputs=2,
)
flat("SparseLengthsPositionalWeightedSum", f(4, 2), f(3), INDICES, LENGTHS)
flat("SparseLengthsSum", np.float16([[2048], [1]]), i32(0, 1, 1), i32(3))
flat("SortedSegmentSum", f(0, 2), i32())

for kind in "RangeFill", "ToRanges", "ToOffsets", "ToSegmentIds", "ToWeights":
    flat(f"Lengths{kind}", LENGTHS)
flat("LengthsToOffsets", LENGTHS, include_last_offset=1)
flat("LengthsToShape", i32(3, 3))
flat("LengthsGather", f(5, 2), LENGTHS, i32(2, 0, 1, 0))
flat("SegmentIdsToLengths", i32(0, 0, 2), f(5))
flat("SegmentIdsToRanges", i32(1, 1, 3))
case("SplitByLengths", f(5, 2), i32(1, 1, 0, 3), outputs=2, losses=(0, 1), axis=0)
flat("LengthsPad", f(5, 2), LENGTHS, target_length=3, padding_value=-7.0)
case("LengthsTopK", f(5), LENGTHS, outputs=2, k=2)
case("PackSegments", LENGTHS, f(5, 2), outputs=2, return_presence_mask=1)
flat("PackSegments", LENGTHS, f(5), max_length=2, pad_minf=1)
flat("PackSegments", i32(1, 2), WORDS)
case("UnpackSegments", LENGTHS, f(3, 3, 2))
case("ReversePackedSegs", f(3, 3, 2), LENGTHS)
case("SequenceMask", f(3, 4), LENGTHS, mode="sequence", fill_val=-5.0)
case("SequenceMask", f(2, 3, 4), LENGTHS, mode="window", radius=1, axis=2, batch=0, fill_val=0.5)
case("SequenceMask", f(3, 3), mode="upperdiag", fill_val=0.5)
case("SequenceMask", f(3, 3, 2), LENGTHS, mode="sequence", repeat_from_axis=2, fill_val=0.5)

for end, reducer in itertools.product(["Front", "Back"], ["Sum", "Mean", "Max"]):
    case(f"Reduce{end}{reducer}", f(2, 3, 2), num_reduce_dim=2)
    case(f"Reduce{end}{reducer}", TIED[:2], i32(2, 1))
flat("ReduceFrontMean", i32([-3, 5], [-4, 2]))
flat("ReduceBackMeanGradient", f(2), i64(2, 3))
flat("ReduceFrontSumGradient", f(3), i64(2, 3))
case("ReduceFrontWeightedSum", f(3, 2), f(3))
case("SumElements", f(2, 3))
case("SumElements", f(2, 3), average=1)
flat("SumElementsInt", ints(2, 3))
flat("SumSqrElements", f(2, 3), average=1)
flat("SumReduceLike", f(2, 3, 2), f(3), axis=1)
for reducer in "Sum", "Mean", "Max", "Min", "L1", "L2":
    case(f"Reduce{reducer}", f(2, 3, 2), axes=[0, 2], keepdims=reducer < "Mean")
case("ReduceSum", f(2, 2))
case("RowwiseMax", f(2, 2, 3))
case("ColwiseMax", f(2, 2, 3))
flat("ArgMax", TIED, axis=0)
flat("ArgMin", TIED, keepdims=0)

case("FloatToHalf", np.float32([1 / 3, 2049, 1e5]))
flat("FloatToHalf", np.float32([-1e5, 0.1]), clip=1)
case("HalfToFloat", f(3).astype(np.float16))
flat("Float16ConstantFill", shape=[2], value=0.1)
for bits, tail in (8, ""), (8, "HalfScaleBias"), (4, ""), (2, ""):
    name, trailer = (
        f"Fused{bits}BitRowwiseQuantized{tail}",
        "f4" if (bits, tail) == (8, "") else "f2",
    )
    for spelling, dtype in ("Float", "f4"), ("HalfFloat" if bits == 8 else "Half", "f2"):
        flat(f"{spelling}To{name}", f(2, 4).astype(dtype))
        flat(f"{name}To{spelling}", fused(2, 2, trailer))
    for reducer in [] if tail else ["Sum", "Mean", "WeightedSum"]:
        weights = [f(5)] * (reducer == "WeightedSum")
        table = fused(4, 2, trailer)
        flat(f"SparseLengths{reducer}Fused{bits}BitRowwise", table, *weights, INDICES, LENGTHS)
flat("FloatToFused2BitRowwiseQuantized", f(2, 20), engine="GREEDY")
flat("GatherFused8BitRowwise", fused(4, 2, "f4"), INDICES)

for kind in "Add", "Sub", "Mul", "Div":
    case(kind, f(2, 1, 2), positive(3, 1))
    case(kind, f(2, 3, 2), positive(3), broadcast=1, axis=1)
    flat(kind, ints(4), i32(2, -2, 3, -4))
case("Add", f(1, 2, 1, 2), f(2), broadcast=1, axis_str="C")
flat("DivGradient", positive(2), f(2, 2), f(2, 2), outputs=2)
case("Pow", positive(3), exponent=2.5)
case("Pow", f(3), exponent=2.0)
case("Pow", positive(2, 2), f(2), broadcast=1)
for kind in "EQ", "NE", "LT", "LE", "GT", "GE":
    flat(kind, TIED, np.float32([5, 7]))
for kind in "And", "Or":
    flat(kind, f(2, 3) > 0, f(3) > 0)
for kind in "And", "Or", "Xor":
    flat(f"Bitwise{kind}", ints(2, 2), ints(2))
flat("Not", f(3) > 0)
for kind in "Sum", "Max", "Min":
    case(kind, f(3), f(3), f(3))
flat("Max", *f(10, 2))
case("WeightedSum", f(3), f(1), f(3), f(1), grad_on_w=1)
for kind in [
    "Sin",
    "Cos",
    "Sqr",
    "Abs",
    "Negative",
    "Exp",
    "Cube",
    "Relu",
    "Sigmoid",
    "Tanh",
    "Swish",
    "Mish",
    "Softsign",
]:
    case(kind, f(5))
for kind in "Log", "Log1p", "Sqrt", "Rsqrt", "Cbrt", "Reciprocal", "NanCheck":
    case(kind, positive(5))
for kind in "LeakyRelu", "Elu", "HardSigmoid":
    case(kind, f(5) * 2)
    case(kind, f(5) * 2, alpha=0.4)
case("Gelu", f(5))
case("Gelu", f(5), fast_gelu=1)
case("ReluN", f(5), n=1.0)
case("Scale", f(5), scale=-1.5)
case("Clip", f(5), min=-1.0, max=0.5)
flat("Sign", np.float32([-2, 0, 3, np.nan]))
flat("ReplaceNaN", np.float32([1, np.nan, np.inf]), value=4.0)
case("Cast", f(3), to=13, from_type=1)
for to in 2, 4, 5, "int64":
    flat("Cast", np.float32([1.5, -2.5, 0]), to=to)
case("PRelu", f(2, 2, 1, 2), f(2))
case("PRelu", f(1, 1, 2, 3), f(3), order="NHWC")
case("Softmax", f(2, 2, 2))
case("Dropout", f(4), outputs=2, ratio=0.0, is_test=0)
case("Dropout", f(4), is_test=1)

case("FC", f(2, 2, 2), f(3, 4), f(3))
case("FC", f(2, 2, 2), f(3, 2), f(3), axis=2)
case("FCTransposed", f(2, 4), f(4, 3), f(3))
for a, b in itertools.product([0, 1], repeat=2):
    case("MatMul", f(*[2, 3][:: 1 - 2 * a]), f(*[3, 2][:: 1 - 2 * b]), trans_a=a, trans_b=b)
    case(
        "BatchMatMul",
        f(2, *[2, 3][:: 1 - 2 * a]),
        f(2, *[3, 1][:: 1 - 2 * b]),
        trans_a=a,
        trans_b=b,
    )
case("MatMul", f(2, 1, 3), f(3, 1, 2), axis_a=2)
flat("BatchMatMul", f(2, 2, 3), f(3), broadcast=1)
case("ElementwiseLinear", f(2, 3), f(3), f(3))
for kind in "DotProduct", "CosineSimilarity", "L1Distance", "SquaredL2Distance":
    case(kind, f(2, 3), f(2, 3))

case("Conv", f(1, 2, 3, 4), f(2, 1, 2, 2), f(2), kernel=2, group=2, stride_h=1, stride_w=2)
case("Conv", f(1, 4, 3, 2), f(1, 2, 2, 2), kernel=2, order="NHWC", dilation=2, pad=1)
case("Conv2D", f(1, 1, 4, 4), f(1, 1, 3, 3), kernel=3, stride=2, legacy_pad=2)
case("Conv1D", f(1, 2, 4), f(1, 2, 2), f(1), kernels=[2], pads=[1, 0], no_gradient_to_input=1)
case("Conv3D", f(1, 1, 2, 2, 3), f(1, 1, 2, 1, 2), kernels=[2, 1, 2])
case("ConvTranspose", f(1, 2, 2, 2), f(2, 1, 2, 2), f(1), kernel=2, stride=2, adj=1, pad=1)
case("ConvTranspose", f(1, 1, 2, 2), f(2, 2, 2, 2), kernel=2, order="NHWC")
for kind in "LC", "LC2D":
    case(kind, f(2, 1, 2, 3), f(1, 2, 2, 1, 2, 2), f(1, 2, 2), kernels=[2, 2])
case("LC", f(1, 2, 3, 2), f(1, 2, 1, 2, 2, 2), kernels=[2, 2], order="NHWC")
case("LC1D", f(1, 1, 3), f(2, 1, 1, 2), kernels=[2])
case("LC3D", f(1, 1, 1, 1, 2), f(1, 1, 2, 1, 1, 1, 1, 1), kernels=[1, 1, 1])
for kind in "MaxPool", "AveragePool":
    case(kind, f(1, 1, 4, 4), kernel=3, stride=2, legacy_pad=3)
    case(kind, f(1, 2, 2, 2), global_pooling=1, order="NHWC")
    case(f"{kind}1D", f(1, 1, 4), kernels=[2], pads=[1, 1], strides=[2])
    case(f"{kind}2D", f(1, 3, 3, 1), kernel=2, stride=2, legacy_pad=2, order="NHWC")
    case(f"{kind}3D", f(1, 1, 2, 2, 3), kernels=[2, 1, 2])
case("MaxPool", np.float32([[[[5, 5], [1, 5]]]]), kernel=2)
case("AveragePool", f(1, 1, 4, 4), kernel=3, stride=2, pad=1, legacy_pad=3, count_include_pad=1)
case("LpPool", f(1, 1, 3, 3), kernel=2, p=3.0)
for order, shape in ("NCHW", (1, 2, 2, 3)), ("NHWC", (1, 2, 3, 2)):
    case("Im2Col", f(*shape), kernel=2, order=order)
    case("ResizeNearest", f(*shape), height_scale=1.5, width_scale=0.7, order=order)
    case(
        "ChannelShuffle",
        np.tile(f(*shape), [1, 3, 1, 1] if order == "NCHW" else 3),
        group=2,
        order=order,
    )
    for mode in "constant", "reflect", "edge":
        case("PadImage", f(*shape), pads=[1, 0, 0, 2], mode=mode, value=3.0, order=order)
    statistics = f(2), f(2), f(2), positive(2)
    saved = ["y0", "x3", "x4", "y3", "y4"]
    case("SpatialBN", f(*shape), *statistics, outputs=saved, is_test=0, order=order)
    flat("SpatialBN", f(*shape), *statistics, is_test=1, epsilon=0.1, order=order)
    case("InstanceNorm", f(*shape), f(2), f(2), outputs=3 if order == "NCHW" else 1, order=order)
    case("LRN", f(*shape), outputs=2, size=3, alpha=0.5, beta=0.75, order=order)
case("Col2Im", f(1, 4, 1, 2), f(1, 1, 2, 3), kernel=2)
case("ResizeNearest", f(1, 1, 2, 2), np.float32([2, 2]))
case("UpsampleBilinear", f(1, 1, 2, 3), height_scale=2.0, width_scale=1.5)
case("NCHW2NHWC", f(1, 2, 1, 3))
case("NHWC2NCHW", f(1, 2, 1, 3))
case("LayerNorm", f(2, 2, 2), outputs=3)
case("LayerNorm", f(2, 2, 3), f(3), f(3), outputs=3, axis=2, elementwise_affine=1)
flat(
    "PackedInt8BGRANHWCToNCHWCStylizerPreprocess",
    fused(2, 0, "f2")[None, None],
    f(3),
    noise_std=0.0,
)
flat("BRGNCHWCToPackedInt8BGRAStylizerDeprocess", f(1, 3, 1, 2) * 200, f(3))

case("Concat", f(2, 1), f(2, 2), outputs=2)
case("Concat", f(2), f(2), outputs=2, axis=-1, add_axis=1)
flat("Concat", WORDS, WORDS, outputs=2, axis=0)
case("Split", f(2, 3), outputs=2, losses=(0, 1), split=[1, 2])
case("Split", f(2, 2), outputs=2, losses=(0, 1), axis=0, add_axis=1)
case("Transpose", f(2, 1, 3), axes=[2, 0, 1])
case("Reshape", f(2, 3, 2), outputs=2, shape=[0, -1])
case("Reshape", f(2, 3), i32(3, 2), outputs=2)
case("Flatten", f(2, 1, 3), axis=2)
case("FlattenToVec", f(2, 2))
flat("ResizeLike", f(2, 3), f(3, 2))
case("ExpandDims", f(2), dims=[2, 0])
case("Squeeze", f(1, 2, 1), dims=[0, 2])
case("Slice", f(2, 4), starts=[0, 1], ends=[-1, -2])
case("Slice", f(3, 2), i32(1, 0), i32(3, -1))
case("Tile", f(2, 2), tiles=2, axis=1)
case("Tile", f(2, 1), i32(3), i32(0))
for kind in "Shape", "Size", "IsEmpty", "HasElements":
    flat(kind, f(2, 3))
flat("Shape", f(2, 3, 4), axes=[2, 0])
case("Gather", f(4, 2), INDICES)
case("Gather", f(4, 2), INDICES, dense_gradient=1)
case("Gather", f(2, 3), i32([2, 2], [0, 1]), axis=1, match_outer=1)
flat("Gather", WORDS, i32([-1], [0]))
case("BatchGather", f(2, 4), INDICES)
case("TopK", TIED, outputs=3, k=2, axis=0)
flat("TopK", f(2), i64(3), outputs=2)
flat("Unique", IDS, outputs=2)
flat("ScatterAssign", f(4, 2), INDICES, f(5, 2), outputs=["x0"])
flat("ScatterWeightedSum", f(4, 2), f(1), INDICES, f(5, 2), f(1), f(5, 2), f(1), outputs=["x0"])
case("SparseToDense", IDS, f(5, 2), f(6, 2))
flat("SparseToDense", IDS, ints(5))
case("BooleanMask", f(4), np.array([True, False, False, True]), outputs=2)
case("EnsureDense", f(2))

flat("Range", i32(4))
flat("Range", i64(7), i64(1), i64(-3))
flat("Range", np.float64(1), np.float64(1.3), np.float64(0.1))
flat("ConstantFill", f(2), extra_shape=[2], value=3)
flat("ConstantFill", i64(2, 1), input_as_shape=1, value=1.5)
flat("ConstantFill", shape=[2], dtype=4, value="word")
flat("ConstantFill", shape=[], dtype=5, value=True)
flat("DiagonalFill", shape=[2, 3], value=2.0)
flat("GivenTensorFill", shape=[2, 1], values=[0.1, 2.0])
for kind in "Int", "Int16", "Int64", "Bool":
    flat(f"GivenTensor{kind}Fill", shape=[2], values=[0, 1])
flat("GivenTensorDoubleFill", shape=[2], values=[0.5, 1.0])
flat("GivenTensorStringFill", shape=[2], values=["a", "é"])

case("AveragedLoss", f(2, 2))
case("LabelCrossEntropy", shares(2, 3), i32(2, 0))
case("CrossEntropy", shares(2, 3), shares(2, 3))
case("SoftmaxWithLoss", f(2, 3), i32(2, 0), outputs=2, losses=[1], scale=2.0)
case("SoftmaxWithLoss", f(2, 3), i32(2, 0), positive(2), outputs=2, losses=[1])
case(
    "SoftmaxWithLoss",
    f(2, 3),
    shares(2, 3),
    positive(2),
    outputs=2,
    losses=[1],
    label_prob=1,
    average_by_batch_size=1,
)
for options in {}, {"log_D_trick": 1}, {"unjoined_lr_loss": 1}:
    case("SigmoidCrossEntropyWithLogits", f(2, 3), shares(2, 3), **options)
case("WeightedSigmoidCrossEntropyWithLogits", f(2, 3), shares(2, 3), positive(2, 3))
case("MakeTwoClass", shares(3))
flat("Accuracy", TIED, i32(0, 1, 1, 0, 1))
flat("Accuracy", np.float32([[1, 1, 1], [1, 1, 1]]), i32(1, 2), top_k=2)

for kind in "Copy", "Alias":
    case(kind, f(2))
for kind in "CopyFromCPUInput", "EnsureCPUOutput", "StopGradient":
    flat(kind, f(2))
flat("CopyOnDeviceLike", f(2), f(1))


# Optimizers. Index 1 is repeated.

_lr, _rows, _count = np.float32([-0.3]), i64(1, 3, 1), i64(7)


def update(kind, *inputs, state=2, more=0, **arguments):
    flat(kind, *inputs, outputs=[f"x{n}" for n in range(state)] + ["a", "b"][:more], **arguments)


for _decay in 0.0, 0.1:
    update("Adagrad", f(2, 3), positive(2, 3), f(2, 3), _lr, weight_decay=_decay, decay=0.9)
    for _prefix, _shape in ("", (4, 3)), ("RowWise", (4,)):
        _kind, _bags = f"{_prefix}SparseAdagrad", i32(2, 0, 1)
        update(_kind, f(4, 3), positive(*_shape), _rows, f(3, 3), _lr, weight_decay=_decay)
        for _how, _end in itertools.product(("Sum", "Mean", "WeightedSum"), ("", "Approx")):
            # Caffe2 takes a weight by its place in the bag, which is right only for such weights.
            _weights = [f(2)[[0, 1, 0]]] * (_how == "WeightedSum")
            update(
                f"{_kind}FusedWithSparseLengths{_how}Gradient{_end}",
                *(f(4, 3), positive(*_shape), *_weights, _rows, f(3, 3), _lr, _bags),
                more=len(_weights),
                weight_decay=_decay,
            )
update("Adagrad", f(5), positive(5), f(5), _lr, more=2)
flat("Adagrad", f(5), positive(5), f(5), _lr, outputs=2)
update(
    "RowWiseSparseAdagrad",
    *(f(4, 3), positive(4), _rows, f(3, 3), _lr, np.float64([1, 2, 3, 0])),
    weight_decay=0.5,
    counter_halflife=5,
)
for _nesterov in 0, 1:
    _settings = {"momentum": 0.9, "nesterov": _nesterov}
    flat("MomentumSGD", f(5), f(5), _lr, outputs=2, **_settings)
    flat("MomentumSGDUpdate", f(5), f(5), _lr, f(5), outputs=["x0", "x1", "x3"], **_settings)
    _inputs = f(3, 2), f(4, 2), _lr, f(4, 2), _rows
    flat("SparseMomentumSGDUpdate", *_inputs, outputs=["y", "x1", "x3"], **_settings)
flat("RmsProp", f(5), positive(5), f(5), _lr, outputs=3, momentum=0.5)
for _more in 0, 1:
    update("Adam", f(5), f(5), positive(5), f(5), _lr, _count, state=3, more=_more)
    for _kind, _shape in ("SparseAdam", (4, 3)), ("RowWiseSparseAdam", (4,)):
        _state = f(4, 3), f(4, 3), positive(*_shape)
        update(_kind, *_state, _rows, f(3, 3), _lr, _count, state=3, more=_more, beta2=0.9)
for _at in 1, 30:
    _state = f(4, 3), f(4, 3), positive(4, 3)
    update("SparseAdam", *_state, _rows, f(3, 3), _lr, i64(_at), state=3, enableRAdam=1, beta2=0.9)
update("Adadelta", f(5), positive(5), positive(5), f(5), _lr, state=3)
update("SparseAdadelta", f(4, 3), positive(4, 3), positive(4, 3), _rows, f(3, 3), _lr, state=3)
update("Ftrl", f(6), positive(6, 2), f(6), lambda1=0.8)
update("SparseFtrl", f(4, 3), positive(4, 3, 2), _rows, f(3, 3), np.float32([0.5]))
update("Wngrad", f(5), positive(1), f(5), _lr, more=2)
update("SparseWngrad", f(4, 3), positive(1), _rows, f(3, 3), _lr)
update("Storm", f(5), f(5), positive(1), f(5), _lr, state=3)
update("SparseStorm", f(4, 3), f(4, 3), positive(1), f(3, 3), _rows, _lr, state=3)
for _param in f(5), np.zeros(5, np.float32):
    flat("Lars", _param, f(5), positive(1), positive(1), np.float32([9]))
update("Iter", i64(4), state=1)

_warm = {"constant_warmup_num_iter": 3, "linear_warmup_num_iter": 4}
for _policy, _settings in [
    ("fixed", {}),
    ("step", {"stepsize": 3, "gamma": 0.9}),
    ("exp", {"gamma": 0.9}),
    ("inv", {"gamma": 0.1, "power": 0.7}),
    ("poly", {"max_iter": 40, "power": 2.0}),
    ("alter", {"active_period": 3, "inactive_period": 4, "active_first": 0}),
    ("hill", {"num_iter": 4, "start_multiplier": 0.1, "gamma": 1.0, "power": 0.5}),
    ("slope", {"num_iter_1": 3, "multiplier_1": 1.0, "num_iter_2": 9, "multiplier_2": 0.5}),
    ("gate", {"num_iter": 5, "multiplier_1": 2.0, "multiplier_2": 3.0}),
    ("linearWarmup", {"num_iter": 9, "start_multiplier": 0.2}),
    ("constantWarmup", {"num_iter": 5}),
    ("pieceWarmup", {"m1": 0.1, "n1": 3, "m2": 0.2, "n2": 6, "m3": 0.3}),
    ("constantThenLinearWarmup", _warm),
    ("cyclical", {"stepsize": 4, "max_lr": 2.0, "decay": 0.9}),
    ("cosine", {"period": 4}),
    ("cosine", {"period": 4, "t_mult": 2.0}),
    ("compositeCyclical", {**_warm, "cyclical_step_size": 4, "cyclical_max_lr": 2.0}),
    ("compositeCosine", {**_warm, "cosine_period": 4}),
    (
        "composite",
        {"sub_policy_num_iters": [5, 5], "sub_policy_0_policy": "fixed"}
        | {"sub_policy_1_policy": "exp", "sub_policy_1_gamma": 0.9, "sub_policy_1_lr_scale": 2.0},
    ),
]:
    for _at in 2, 5, 21:
        flat("LearningRate", i64(_at), policy=_policy, base_lr=-0.5, **_settings)

# Recurrent cells. The second sequence has ended.

for _settings in {"forget_bias": 0.5}, {"drop_states": 1}, {"sequence_lengths": 0}:
    _clock = [i32(3, 1), i32(1)]["sequence_lengths" in _settings :]
    _states = f(1, 2, 3), f(1, 2, 3)
    case("LSTMUnit", *_states, f(1, 2, 12), *_clock, outputs=2, losses=(0, 1), **_settings)
    case("GRUUnit", f(1, 2, 3), f(1, 2, 9), *_clock, **_settings)

UNRECORDED |= {
    *("UniformFill", "UniformIntFill", "UniqueUniformFill", "Float16UniformFill", "GaussianFill"),
    *("XavierFill", "MSRAFill", "Print", "CreateMutex", "ZeroGradient", "BatchMatMulGradient"),
    "PowGradient",
    # The recording was made without a GPU.
    *("CopyCPUToGPU", "CopyGPUToCPU"),
    # test_caffe2_training.py and test_caffe2_checkpoints.py run these.
    *("AtomicIter", "RecurrentNetwork", "RecurrentNetworkGradient", "RecurrentNetworkBlobFetcher"),
    *("Save", "Load"),
    # test_distributed.py runs these.
    *("MPICreateCommonWorld", "MPIBroadcast", "MPIAllreduce", "MPIAllgather"),
}

for _file in sorted(Path(__file__).parent.glob("cases_*.py")):
    _random.seed(0)
    importlib.import_module(f"{__package__}.{_file.stem}")
