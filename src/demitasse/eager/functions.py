"""Every public operator, as a function of NumPy arrays."""

from typing import Any

from demitasse.eager.arrays import NumPyArray
from demitasse.eager.front import publish
from demitasse.eager.quantized_rows import QuantizedRows
from demitasse.ops import arithmetic, boxes, movement, partition, quantize, selection
from demitasse.ops import convolution as convolutions
from demitasse.ops import images as columns
from demitasse.ops import images as resample
from demitasse.ops import linear as matrices
from demitasse.ops import pooling as pools
from demitasse.ops import reductions as functions
from demitasse.ops import segments as broadcast
from demitasse.ops import segments as rankings
from demitasse.ops import segments as shares

#: An array, or with indices a pair of them.
Either: type[Any] = object

segment_reduce = publish(functions.segment_reduce, NumPyArray)
embedding_bag = publish(functions.embedding_bag, NumPyArray)
reduce_front = publish(functions.reduce_front, NumPyArray)
reduce_back = publish(functions.reduce_back, NumPyArray)
reduce_padded = publish(functions.reduce_padded, NumPyArray)
segment_softmax = publish(shares.segment_softmax, NumPyArray)
segment_broadcast = publish(broadcast.segment_broadcast, NumPyArray)
segment_top_k = publish(rankings.segment_top_k, tuple[NumPyArray, NumPyArray])
quantize_rows = publish(quantize.quantize_rows, QuantizedRows)

conv = publish(convolutions.conv, NumPyArray)
conv_transpose = publish(convolutions.conv_transpose, NumPyArray)
depthwise_conv = publish(convolutions.depthwise_conv, NumPyArray)
separable_conv = publish(convolutions.separable_conv, NumPyArray)
locally_connected = publish(convolutions.locally_connected, NumPyArray)
max_pool = publish(pools.max_pool, Either)
avg_pool = publish(pools.avg_pool, NumPyArray)
lp_pool = publish(pools.lp_pool, NumPyArray)
upsample = publish(resample.upsample, NumPyArray)
im2col = publish(columns.im2col, NumPyArray)
col2im = publish(columns.col2im, NumPyArray)

matmul = publish(matrices.matmul, NumPyArray)
gemm = publish(matrices.gemm, NumPyArray)
top_k = publish(selection.top_k, tuple[NumPyArray, NumPyArray])
transpose = publish(movement.transpose, NumPyArray)
check_numerics = publish(movement.check_numerics, NumPyArray)
softmax = publish(arithmetic.softmax, NumPyArray)
sincos = publish(arithmetic.sincos, tuple[NumPyArray, NumPyArray])
sum_squares = publish(arithmetic.sum_squares, NumPyArray)
axpy = publish(arithmetic.axpy, NumPyArray)
add_n = publish(arithmetic.add_n, NumPyArray)
weighted_cross_entropy = publish(arithmetic.weighted_cross_entropy, NumPyArray)
fake_quantize = publish(arithmetic.fake_quantize, NumPyArray)
local_response_norm = publish(arithmetic.local_response_norm, NumPyArray)
dynamic_partition = publish(partition.dynamic_partition, list[NumPyArray])
dynamic_stitch = publish(partition.dynamic_stitch, NumPyArray)
non_max_suppression = publish(boxes.non_max_suppression, NumPyArray)
crop_and_resize = publish(boxes.crop_and_resize, NumPyArray)
