"""Deep-learning operators in pure Python, compiled through LLVM for the CPU at hand.

The names in `__all__` are the public interface. Other modules are internal unless the manual
names them.
"""

from demitasse import optim
from demitasse.errors import Error
from demitasse.ir.geometry import Window
from demitasse.ir.spec import Spec
from demitasse.jit.pool import get_num_threads, set_num_threads
from demitasse.jit.target import cpu_target
from demitasse.loading import load
from demitasse.ops.inference import Inference, infer
from demitasse.ops.public import *
from demitasse.ops.quantized_rows import QuantizedRows
from demitasse.ops.sorted_segments import Segments
from demitasse.ops.sparse_rows import SparseRows
from demitasse.ops.transforms import Pullback, vjp
from demitasse.runtime.model import Model

__version__ = "0.1.0"

# `make generate` writes the rest.
__all__ = [
    "Error", "Inference", "Model", "Pullback", "QuantizedRows", "Segments", "SparseRows", "Spec",
    "Window", "add_n", "attention", "avg_pool", "axpy", "batch_norm", "check_numerics", "col2im",
    "conv", "conv_transpose", "cpu_target", "crop_and_resize", "cross_entropy", "depthwise_conv",
    "dynamic_partition", "dynamic_stitch", "embedding_bag", "fake_quantize", "gather", "gelu",
    "gemm", "get_num_threads", "group_norm", "gru", "im2col", "infer", "instance_norm",
    "layer_norm", "load", "local_response_norm", "locally_connected", "log_softmax", "lp_pool",
    "lstm", "matmul", "max_pool", "non_max_suppression", "optim", "pad", "quantize_rows",
    "reduce_back", "reduce_front", "reduce_padded", "relu", "resize", "rms_norm",
    "segment_broadcast", "segment_reduce", "segment_softmax", "segment_top_k", "separable_conv",
    "set_num_threads", "sincos", "softmax", "sum_squares", "top_k", "transpose", "upsample", "vjp",
    "weighted_cross_entropy",
]  # fmt: skip
