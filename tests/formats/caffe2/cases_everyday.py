"""Everyday functions, sequences, features, further tables and further optimizers."""

import numpy as np

from tests.formats.caffe2.caffe2_cases import (
    INDICES,
    LENGTHS,
    UNRECORDED,
    WORDS,
    case,
    f,
    flat,
    fused,
    i32,
    i64,
    ints,
    positive,
    update,
)

MASK = np.array([True, False, False, True, True])

for kind in "Sinh", "Cosh", "Atan", "Erf", "Softplus", "Selu":
    case(kind, f(4))
for kind in "Tan", "Asin", "Acos":
    case(kind, f(4) / 2.5)
case("Logit", np.float32([0.02, 0.3, 0.6, 1.5]), eps=0.1)
case("ThresholdedRelu", np.float32([-1, 0.2, 0.7, 2]), alpha=0.5)
flat("Floor", np.float32([-1.5, 0.2, 2.7, -0.3]))
flat("Ceil", np.float32([-1.5, 0.2, 2.7, -0.3]))
flat("Mod", i32(-7, 7, 6, 0), divisor=3)
flat("Mod", i64(-7, 2**60 + 1, -6), divisor=3, sign_follow_divisor=1)
flat("Mod", i64(-7, 7, 6), divisor=-3, sign_follow_divisor=1)
flat("IsNaN", f(4))
flat("ScaleBlobs", f(4), f(2), outputs=2, scale=1.5)
flat("Glu", f(4, 2), dim=0)
flat("ConvRelu", f(1, 1, 3, 3), f(2, 1, 2, 2), f(2), kernel=2)
flat("SumRelu", f(4), f(4))
flat("Xor", MASK, MASK[::-1])
flat("Where", MASK, f(5), f(5))
flat("Where", MASK[:3], WORDS, WORDS[::-1], broadcast_on_rows=1)
flat("RowMul", f(3, 2), f(3))
case("SquareRootDivide", f(3, 2), LENGTHS)
case("Mean", f(4), f(4), f(4))
flat("SumInt", ints(4), ints(4))
flat("ReduceTailSum", f(3, 2))
case("DotProductWithPadding", f(2, 3), f(2, 1), pad_value=0.5)
case("DotProductWithPadding", f(1, 2), f(1, 4), replicate=1)

flat("DepthConcat", ints(2, 1), ints(2, 3), outputs=2)
flat("DepthSplit", ints(2, 4), outputs=2)
case("PrependDim", f(4), dim_size=2)
flat("MergeDim", f(2, 2))
case("Expand", f(3, 1), i64(2, -1, 2))
flat("NumpyTile", ints(2, 3), i64(2, 1))
case("SpaceToBatch", f(2, 1, 3, 2), pad=1, pad_t=0)
case("BatchToSpace", f(8, 1, 2, 1), pad_t=1)
case("FlexibleTopK", f(2, 4), i64([1], [3]), outputs=2)
update("Scatter", ints(2, 4), i64([3, 0], [1, 1]), ints(2, 2), state=1)
flat("BooleanMaskLengths", LENGTHS, MASK)
flat("BooleanUnmask", MASK, ints(3), ~MASK, ints(2))
flat("RemoveDataBlocks", ints(5, 2), INDICES)
flat("RangeFill", shape=[2, 3])
flat("GivenTensorByteStringToUInt8Fill", shape=[2, 2], values=[b"\x00\xffab"])

_widths = {"padding_width": 1, "end_padding_width": 2}
case("AddPadding", f(5, 2), LENGTHS, f(2), f(2), outputs=2, **_widths)
flat("AddPadding", f(5, 2), LENGTHS)
case("RemovePadding", f(7, 2), i32(3, 4), outputs=2, **_widths)
flat("GatherPadding", ints(7, 2), i32(3, 4), **_widths)
flat("PadEmptySamples", i32(0, 3, 0), ints(3), WORDS, outputs=3)
case("PackRNNSequence", f(5, 2), LENGTHS)
flat("UnpackRNNSequence", f(4, 3, 1), LENGTHS)
update("VariableLengthSequencePadding", f(3, 2, 1), i32(1, 3), state=1)
case("LengthsTile", f(3, 2), LENGTHS)
flat("LengthsSplit", i32(9, 4, 0), n_split=3)
flat("GatherRanges", ints(6), i32([[0, 1], [2, 3]], [[5, 0], [1, 1]], [[0, 0], [4, 2]]), outputs=2)
flat("FindDuplicateElements", INDICES)
_best = np.eye(3, dtype=np.float32)[[[1, 2], [1, 0], [0, 2], [1, 1]]]
flat("CTCGreedyDecoder", _best, i32(4, 3), outputs=2)

flat("OneHot", INDICES, i64(4))
flat("SegmentOneHot", LENGTHS, INDICES, i64(4))
case("BatchSparseToDense", LENGTHS, INDICES, f(5), dense_last_dim=4, default_value=0.5)
case("BatchDenseToSparse", LENGTHS, INDICES, f(3, 4))
flat("BatchOneHot", i64([2, 3], [4, 1], [2, 5]), i32(2, 3), i64(2, 4, 1, 3, 5))
_edges = np.float32([0.5, 2, 1, 1, 3])
flat("BatchBucketOneHot", np.float32([[2, 1], [0, 4], [3, 2]]), i32(2, 3), _edges)
flat("BatchBucketize", np.float32([[1, 0, 2], [4, 0, 0]]), i32(2, 0), _edges, i32(2, 3))
flat("Bucketize", np.float32([[0, 1], [1.5, 9]]), boundaries=[0.5, 1.0, 2.0])
flat("BatchBoxCox", f(2, 3), np.float32([0, 0.5, 2]), positive(3))
flat("SinusoidPositionEncoding", i32([1, 1], [7, 7], [2, 2]), embedding_size=5, amplitude=2.0)
flat("Find", INDICES, i64(1, 9, 3, -1), missing_value=-5)
flat("IsMemberOf", INDICES, value=[0, 3])
_picked = {"mask": [3, 7, 1], "return_presence_mask": 1}
case("SparseToDenseMask", i64(3, 3, 1, 0, 7), f(5, 2), f(2), LENGTHS, outputs=2, **_picked)

case("Moments", f(3, 2), outputs=2, losses=(0, 1), axes=[0], keepdims=0)
case("BatchMoments", f(2, 3, 1, 2), outputs=2, losses=(0, 1))
case("LpNorm", f(4))
case("LpNorm", f(4), p=1, average=1)
case("Normalize", f(2, 3))
flat("NormalizeL1", f(2, 3))
case("RMSNorm", f(2, 3), f(3), f(3), outputs=2, eps=0.1)
flat("IntegralImage", f(1, 1, 2, 3))
flat("Histogram", f(4), np.float32([-1, 0.5, 3, -4]), bin_edges=[-3.0, -1.0, 0.5, 3.0])

case("MarginRankingCriterion", f(4), f(4), i32(1, -1, -1, 1), margin=0.5)
case("CosineEmbeddingCriterion", np.float32([0.3, 0.9, -0.4]), i32(1, -1, -1), margin=0.5)
case("BernoulliJSD", positive(4) / 2.5, positive(4) / 2.5)
_pixels = f(1, 3, 2, 2), i32([[2, -1], [0, 0]]), positive(1, 2, 2)
case("SpatialSoftmaxWithLoss", *_pixels, outputs=2, losses=(1,))
flat("Perplexity", positive(4) / 2.5)
flat("MultiClassAccuracy", f(5, 3), i32(0, 2, 2, 0, 2), outputs=2)

flat("TT", f(1, 6), f(4), f(20), inp_sizes=[2, 3], out_sizes=[2, 2], tt_ranks=[1, 2, 1])
_cores = f(2, 1, 2, 2), f(3, 2, 1, 2), f(2, 2, 2, 1)
_sizes = {"factor_i": [2, 3, 2], "factor_j": [2, 1, 2], "ranks": [1, 2, 2, 1], "emb_size": 4}
case("TTSparseLengthsSum", *_cores, i64(11, 0, 7, 2, 7), LENGTHS, outputs=4, **_sizes)

flat("StringPrefix", WORDS, length=1)
flat("StringSuffix", WORDS, length=1)
flat("StringStartsWith", WORDS, prefix="b")
flat("StringEndsWith", WORDS, suffix="c")
flat("StringEquals", WORDS, text="d")
flat("StringJoin", WORDS, axis=1, delimiter="-")
flat("StringJoin", f(3))

_places = i32(1, -1, 2, 0)
for _bits in 8, 4, 2:
    _table = fused(3, 2, np.float32 if _bits == 8 else np.float16)
    for _how in "Sum", "Mean", "WeightedSum":
        _more = [f(5)] * (_how == "WeightedSum")
        flat(
            f"SparseLengths{_how}{_bits}BitRowwiseSparse", _table, *_more, INDICES, LENGTHS, _places
        )
for _bits in 4, 2:
    flat(f"FloatToFused{_bits}BitFakeRowwiseQuantized", f(2, 5))
    flat(f"HalfToFused{_bits}BitFakeRowwiseQuantized", f(2, 5).astype(np.float16))
flat("SparseLengthsSumSparseLookup", INDICES, LENGTHS, _places, f(5), outputs=3)
flat("FloatToRowwiseQuantized8Bits", np.float32([[1, -2, 0.3], [4, 4, 4]]), outputs=2)
_codes = ints(4, 3).astype(np.uint8)
flat("Rowwise8BitQuantizedToFloat", _codes, f(4, 2) / 100)
for _how in "Sum", "Mean", "WeightedSum", "WeightedMean":
    _more = [f(5)] * ("Weighted" in _how)
    flat(f"SparseLengths{_how}8BitsRowwise", _codes, *_more, INDICES, LENGTHS, f(4, 2) / 100)

_lr, _rows = np.float32([-0.1]), i64(3, 0, 3)
update("GFtrl", f(2, 3), positive(2, 3, 2), f(2, 3) / 50, alpha=0.5, lambda1=1.0)
_moments = f(4, 3), f(4, 3), positive(4, 3)
update("DecayAdagrad", *_moments, f(4, 3), _lr, i64(3), state=3, weight_decay=0.1)
update("SmartDecaySparseAdam", *_moments, i64(5, 0, 0, 2), _rows, f(3, 3), _lr, i64(5), state=4)
update(
    "RowWiseCounter", i64(1, 2, 3, 4), np.float64([1, 0, 0, 2]), _rows, i64(7), counter_halflife=2
)
for _normalized in 0, 1:
    flat("LearningRateAdaption", _lr, f(4), f(4), lr_alpha=0.3, normalized_lr_adaption=_normalized)
_tuned = f(4), f(4), -_lr, np.float32([0.5]), f(3), f(4) / 9, positive(4), positive(5) / 2
update("YellowFin", *_tuned, f(4), i64(5), state=8, beta=0.8, curv_win_width=3)
update("SparseNormalize", f(4, 3), _rows, state=1, norm=1.5)
update("Float16SparseNormalize", f(4, 3).astype(np.float16), i64(2), state=1, use_max_norm=0)
for _p in 1.0, 2.0:
    update("SparseLpRegularizer", f(4, 3), _rows, state=1, p=_p, reg_lambda=0.4)
flat("EnsureClipped", f(4), min=-0.5, max=1.0)
flat("WeightScale", f(4), i64(5), stepsize=3, upper_bound_iter=9, scale=0.5)
flat("ClipTensorByScaling", f(4), np.float32([3]), np.float32([0.5]), threshold=2.0)

# test_caffe2_everyday.py runs these.
UNRECORDED |= {
    *("NegateGradient", "EnforceFinite", "WeightedSample", "WeightedMultiSampling"),
    *("Accumulate", "AccumulateHistogram", "LastNWindowCollector"),
    *("IntegralImageGradient", "AliasWithName"),
    *("StatRegistryCreate", "StatRegistryUpdate", "StatRegistryExport"),
    # Caffe2 has these for a GPU alone.
    *("SparseLengthsMax", "FP16MomentumSGDUpdate", "FP32MomentumSGDUpdate"),
}
