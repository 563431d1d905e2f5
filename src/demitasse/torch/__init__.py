"""Demitasse's operators on PyTorch tensors, under the same names and with the same arguments.

Importing this registers them as `torch.ops.demitasse`. The names in `__all__` are the public
interface. Submodules other than `optim` and `scatter` are internal.
"""

from demitasse.ops.sorted_segments import Segments
from demitasse.torch import optim, scatter
from demitasse.torch.functions import *
from demitasse.torch.modules import EmbeddingBag
from demitasse.torch.quantized_rows import QuantizedRows

# `make generate` writes the rest.
__all__ = [
    "EmbeddingBag", "QuantizedRows", "Segments", "add_n", "avg_pool", "axpy", "check_numerics",
    "col2im", "conv", "conv_transpose", "crop_and_resize", "depthwise_conv", "dynamic_partition",
    "dynamic_stitch", "embedding_bag", "fake_quantize", "gemm", "im2col", "local_response_norm",
    "locally_connected", "lp_pool", "matmul", "max_pool", "non_max_suppression", "optim",
    "quantize_rows", "reduce_back", "reduce_front", "reduce_padded", "scatter", "segment_broadcast",
    "segment_reduce", "segment_softmax", "segment_top_k", "separable_conv", "sincos", "softmax",
    "sum_squares", "top_k", "transpose", "upsample", "weighted_cross_entropy",
]  # fmt: skip
