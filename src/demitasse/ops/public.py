"""Every public operator."""

# `make generate` writes the rest.
from demitasse.ops.arithmetic import (
    add_n,
    axpy,
    fake_quantize,
    gelu,
    relu,
    sincos,
    softmax,
    sum_squares,
)
from demitasse.ops.attention import attention
from demitasse.ops.boxes import crop_and_resize, non_max_suppression
from demitasse.ops.convolution import (
    conv,
    conv_transpose,
    depthwise_conv,
    locally_connected,
    separable_conv,
)
from demitasse.ops.images import col2im, im2col, upsample
from demitasse.ops.linear import gemm, matmul
from demitasse.ops.losses import cross_entropy, log_softmax, weighted_cross_entropy
from demitasse.ops.movement import check_numerics, gather, pad, transpose
from demitasse.ops.normalization import (
    batch_norm,
    group_norm,
    instance_norm,
    layer_norm,
    local_response_norm,
    rms_norm,
)
from demitasse.ops.partition import dynamic_partition, dynamic_stitch
from demitasse.ops.pooling import avg_pool, lp_pool, max_pool
from demitasse.ops.quantize import quantize_rows
from demitasse.ops.recurrent import gru, lstm
from demitasse.ops.reductions import (
    embedding_bag,
    reduce_back,
    reduce_front,
    reduce_padded,
    segment_reduce,
)
from demitasse.ops.resize import resize
from demitasse.ops.segments import segment_broadcast, segment_softmax, segment_top_k
from demitasse.ops.selection import top_k

__all__ = [
    "add_n", "attention", "avg_pool", "axpy", "batch_norm", "check_numerics", "col2im", "conv",
    "conv_transpose", "crop_and_resize", "cross_entropy", "depthwise_conv", "dynamic_partition",
    "dynamic_stitch", "embedding_bag", "fake_quantize", "gather", "gelu", "gemm", "group_norm",
    "gru", "im2col", "instance_norm", "layer_norm", "local_response_norm", "locally_connected",
    "log_softmax", "lp_pool", "lstm", "matmul", "max_pool", "non_max_suppression", "pad",
    "quantize_rows", "reduce_back", "reduce_front", "reduce_padded", "relu", "resize", "rms_norm",
    "segment_broadcast", "segment_reduce", "segment_softmax", "segment_top_k", "separable_conv",
    "sincos", "softmax", "sum_squares", "top_k", "transpose", "upsample", "weighted_cross_entropy",
]  # fmt: skip
