"""Every public operator, as a function of NumPy arrays."""

from demitasse.eager.arrays import NumPyArray
from demitasse.eager.front import publish
from demitasse.eager.quantized_rows import QuantizedRows
from demitasse.ops import quantize
from demitasse.ops.segments import broadcast, functions, softmax, top_k

segment_reduce = publish(functions.segment_reduce, NumPyArray)
embedding_bag = publish(functions.embedding_bag, NumPyArray)
reduce_front = publish(functions.reduce_front, NumPyArray)
reduce_back = publish(functions.reduce_back, NumPyArray)
reduce_padded = publish(functions.reduce_padded, NumPyArray)
segment_softmax = publish(softmax.segment_softmax, NumPyArray)
segment_broadcast = publish(broadcast.segment_broadcast, NumPyArray)
segment_top_k = publish(top_k.segment_top_k, tuple[NumPyArray, NumPyArray])
quantize_rows = publish(quantize.quantize_rows, QuantizedRows)
