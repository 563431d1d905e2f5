"""Every public operator."""

# `make generate` writes the rest.
from demitasse.ops.arithmetic import (
    add_n,
    axpy,
    fake_quantize,
    local_response_norm,
    sincos,
    softmax,
    sum_squares,
    weighted_cross_entropy,
)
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
from demitasse.ops.movement import check_numerics, transpose
from demitasse.ops.partition import dynamic_partition, dynamic_stitch
from demitasse.ops.pooling import avg_pool, lp_pool, max_pool
from demitasse.ops.quantize import quantize_rows
from demitasse.ops.reductions import (
    embedding_bag,
    reduce_back,
    reduce_front,
    reduce_padded,
    segment_reduce,
)
from demitasse.ops.segments import segment_broadcast, segment_softmax, segment_top_k
from demitasse.ops.selection import top_k

__all__ = [
    "add_n", "avg_pool", "axpy", "check_numerics", "col2im", "conv", "conv_transpose",
    "crop_and_resize", "depthwise_conv", "dynamic_partition", "dynamic_stitch", "embedding_bag",
    "fake_quantize", "gemm", "im2col", "local_response_norm", "locally_connected", "lp_pool",
    "matmul", "max_pool", "non_max_suppression", "quantize_rows", "reduce_back", "reduce_front",
    "reduce_padded", "segment_broadcast", "segment_reduce", "segment_softmax", "segment_top_k",
    "separable_conv", "sincos", "softmax", "sum_squares", "top_k", "transpose", "upsample",
    "weighted_cross_entropy",
]  # fmt: skip
