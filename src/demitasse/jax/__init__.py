"""Demitasse's reductions on JAX arrays, under the same names and with the same arguments.

The names in `__all__` are the public interface. Submodules are internal.
"""

from jax import Array as _Array

import demitasse as _numpy
from demitasse.jax.front import bind as _bind
from demitasse.ops.sorted_segments import Segments

__all__ = [
    "Segments",
    "embedding_bag",
    "reduce_back",
    "reduce_front",
    "reduce_padded",
    "segment_broadcast",
    "segment_reduce",
    "segment_softmax",
    "segment_top_k",
]

segment_reduce = _bind(_numpy.segment_reduce, _Array)
embedding_bag = _bind(_numpy.embedding_bag, _Array)
reduce_front = _bind(_numpy.reduce_front, _Array)
reduce_back = _bind(_numpy.reduce_back, _Array)
reduce_padded = _bind(_numpy.reduce_padded, _Array)
segment_softmax = _bind(_numpy.segment_softmax, _Array)
segment_broadcast = _bind(_numpy.segment_broadcast, _Array)
segment_top_k = _bind(_numpy.segment_top_k, tuple[_Array, _Array])
