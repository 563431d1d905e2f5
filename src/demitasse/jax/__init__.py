"""Demitasse's operators on JAX arrays, under the same names and with the same arguments.

The names in `__all__` are the public interface. Submodules are internal.
"""

from demitasse.jax.functions import *
from demitasse.ops.sorted_segments import Segments

# `make generate` writes the rest.
__all__ = [
    "Segments", "add_n", "attention", "avg_pool", "axpy", "batch_norm", "check_numerics", "col2im",
    "conv", "conv_transpose", "crop_and_resize", "cross_entropy", "depthwise_conv",
    "dynamic_partition", "dynamic_stitch", "embedding_bag", "fake_quantize", "gather", "gelu",
    "gemm", "group_norm", "gru", "im2col", "instance_norm", "layer_norm", "local_response_norm",
    "locally_connected", "log_softmax", "lp_pool", "lstm", "matmul", "max_pool",
    "non_max_suppression", "pad", "reduce_back", "reduce_front", "reduce_padded", "relu", "resize",
    "rms_norm", "segment_broadcast", "segment_reduce", "segment_softmax", "segment_top_k",
    "separable_conv", "sincos", "softmax", "sum_squares", "top_k", "transpose", "upsample",
    "weighted_cross_entropy",
]  # fmt: skip
