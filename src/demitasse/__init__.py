"""Deep-learning operators in pure Python, compiled through LLVM for the CPU at hand.

The names in `__all__` are the public interface. Other modules are internal unless the manual
names them.
"""

from demitasse import optim
from demitasse.eager.functions import (
    add_n,
    avg_pool,
    axpy,
    check_numerics,
    col2im,
    conv,
    conv_transpose,
    crop_and_resize,
    depthwise_conv,
    dynamic_partition,
    dynamic_stitch,
    embedding_bag,
    fake_quantize,
    gemm,
    im2col,
    local_response_norm,
    locally_connected,
    lp_pool,
    matmul,
    max_pool,
    non_max_suppression,
    quantize_rows,
    reduce_back,
    reduce_front,
    reduce_padded,
    segment_broadcast,
    segment_reduce,
    segment_softmax,
    segment_top_k,
    separable_conv,
    sincos,
    softmax,
    sum_squares,
    top_k,
    transpose,
    upsample,
    weighted_cross_entropy,
)
from demitasse.eager.quantized_rows import QuantizedRows
from demitasse.eager.segments import Segments
from demitasse.eager.sparse_rows import SparseRows
from demitasse.eager.transforms import Pullback, infer, vjp
from demitasse.errors import Error
from demitasse.graph.model import Model
from demitasse.ir.geometry import Window
from demitasse.ir.spec import Spec
from demitasse.jit.pool import get_num_threads, set_num_threads
from demitasse.jit.target import cpu_target
from demitasse.loading import load
from demitasse.ops.inference import Inference

__version__ = "0.1.0"

__all__ = [
    "Error",
    "Inference",
    "Model",
    "Pullback",
    "QuantizedRows",
    "Segments",
    "SparseRows",
    "Spec",
    "Window",
    "add_n",
    "avg_pool",
    "axpy",
    "check_numerics",
    "col2im",
    "conv",
    "conv_transpose",
    "cpu_target",
    "crop_and_resize",
    "depthwise_conv",
    "dynamic_partition",
    "dynamic_stitch",
    "embedding_bag",
    "fake_quantize",
    "gemm",
    "get_num_threads",
    "im2col",
    "infer",
    "load",
    "local_response_norm",
    "locally_connected",
    "lp_pool",
    "matmul",
    "max_pool",
    "non_max_suppression",
    "optim",
    "quantize_rows",
    "reduce_back",
    "reduce_front",
    "reduce_padded",
    "segment_broadcast",
    "segment_reduce",
    "segment_softmax",
    "segment_top_k",
    "separable_conv",
    "set_num_threads",
    "sincos",
    "softmax",
    "sum_squares",
    "top_k",
    "transpose",
    "upsample",
    "vjp",
    "weighted_cross_entropy",
]
