"""Demitasse's operators on PyTorch tensors, under the same names and with the same arguments.

Importing this registers them as `torch.ops.demitasse`. The names in `__all__` are the public
interface. Submodules other than `optim` and `scatter` are internal.
"""

from demitasse.ops.sorted_segments import Segments
from demitasse.torch import optim, scatter
from demitasse.torch.functions import *
from demitasse.torch.installing import install, uninstall
from demitasse.torch.modules import EmbeddingBag
from demitasse.torch.quantized_rows import QuantizedRows
from demitasse.torch.tables import TableBatchedEmbeddingBag

# `make generate` writes the rest.
__all__ = [
    "EmbeddingBag", "QuantizedRows", "Segments", "TableBatchedEmbeddingBag", "add_n", "attention",
    "avg_pool", "axpy", "batch_norm", "check_numerics", "col2im", "conv", "conv_transpose",
    "crop_and_resize", "cross_entropy", "depthwise_conv", "dynamic_partition", "dynamic_stitch",
    "embedding_bag", "fake_quantize", "gather", "gelu", "gemm", "group_norm", "gru", "im2col",
    "install", "instance_norm", "layer_norm", "local_response_norm", "locally_connected",
    "log_softmax", "lp_pool", "lstm", "matmul", "max_pool", "non_max_suppression", "optim", "pad",
    "quantize_rows", "reduce_back", "reduce_front", "reduce_padded", "relu", "resize", "rms_norm",
    "scatter", "segment_broadcast", "segment_reduce", "segment_softmax", "segment_top_k",
    "separable_conv", "sincos", "softmax", "sum_squares", "top_k", "transpose", "uninstall",
    "upsample", "weighted_cross_entropy",
]  # fmt: skip
