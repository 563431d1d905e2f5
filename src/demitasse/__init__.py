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
from demitasse.ops.inference import Inference, infer
from demitasse.ops.linear import gemm, matmul
from demitasse.ops.movement import check_numerics, transpose
from demitasse.ops.partition import dynamic_partition, dynamic_stitch
from demitasse.ops.pooling import avg_pool, lp_pool, max_pool
from demitasse.ops.quantize import quantize_rows
from demitasse.ops.quantized_rows import QuantizedRows
from demitasse.ops.reductions import (
    embedding_bag,
    reduce_back,
    reduce_front,
    reduce_padded,
    segment_reduce,
)
from demitasse.ops.segments import segment_broadcast, segment_softmax, segment_top_k
from demitasse.ops.selection import top_k
from demitasse.ops.sorted_segments import Segments
from demitasse.ops.sparse_rows import SparseRows
from demitasse.ops.transforms import Pullback, vjp
from demitasse.runtime.model import Model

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
