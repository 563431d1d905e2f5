"""Deep-learning operators in pure Python, compiled through LLVM for the CPU at hand.

The names in `__all__` are the public interface. Submodules other than `optim` are internal.
"""

from demitasse import optim
from demitasse.eager.functions import (
    embedding_bag,
    quantize_rows,
    reduce_back,
    reduce_front,
    reduce_padded,
    segment_broadcast,
    segment_reduce,
    segment_softmax,
    segment_top_k,
)
from demitasse.eager.quantized_rows import QuantizedRows
from demitasse.eager.segments import Segments
from demitasse.eager.sparse_rows import SparseRows
from demitasse.eager.transforms import Pullback, infer, vjp
from demitasse.errors import Error
from demitasse.jit.pool import get_num_threads, set_num_threads
from demitasse.jit.target import cpu_target
from demitasse.ops.inference import Inference
from demitasse.ops.spec import Spec

__version__ = "0.1.0"

__all__ = [
    "Error",
    "Inference",
    "Pullback",
    "QuantizedRows",
    "Segments",
    "SparseRows",
    "Spec",
    "cpu_target",
    "embedding_bag",
    "get_num_threads",
    "infer",
    "optim",
    "quantize_rows",
    "reduce_back",
    "reduce_front",
    "reduce_padded",
    "segment_broadcast",
    "segment_reduce",
    "segment_softmax",
    "segment_top_k",
    "set_num_threads",
    "vjp",
]
