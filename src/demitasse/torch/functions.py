"""Every public operator, as a function of tensors."""

from torch import Tensor

import demitasse as dm
from demitasse.torch.front import bind
from demitasse.torch.quantized_rows import QuantizedRows

segment_reduce = bind(dm.segment_reduce, Tensor)
embedding_bag = bind(dm.embedding_bag, Tensor)
reduce_front = bind(dm.reduce_front, Tensor)
reduce_back = bind(dm.reduce_back, Tensor)
reduce_padded = bind(dm.reduce_padded, Tensor)
segment_softmax = bind(dm.segment_softmax, Tensor)
segment_broadcast = bind(dm.segment_broadcast, Tensor)
segment_top_k = bind(dm.segment_top_k, tuple[Tensor, Tensor])
quantize_rows = bind(dm.quantize_rows, QuantizedRows)

conv = bind(dm.conv, Tensor)
conv_transpose = bind(dm.conv_transpose, Tensor)
depthwise_conv = bind(dm.depthwise_conv, Tensor)
separable_conv = bind(dm.separable_conv, Tensor)
locally_connected = bind(dm.locally_connected, Tensor)
max_pool = bind(dm.max_pool, object)
avg_pool = bind(dm.avg_pool, Tensor)
lp_pool = bind(dm.lp_pool, Tensor)
upsample = bind(dm.upsample, Tensor)
im2col = bind(dm.im2col, Tensor)
col2im = bind(dm.col2im, Tensor)

matmul = bind(dm.matmul, Tensor)
gemm = bind(dm.gemm, Tensor)
top_k = bind(dm.top_k, tuple[Tensor, Tensor])
transpose = bind(dm.transpose, Tensor)
check_numerics = bind(dm.check_numerics, Tensor)
softmax = bind(dm.softmax, Tensor)
sincos = bind(dm.sincos, tuple[Tensor, Tensor])
sum_squares = bind(dm.sum_squares, Tensor)
axpy = bind(dm.axpy, Tensor)
add_n = bind(dm.add_n, Tensor)
weighted_cross_entropy = bind(dm.weighted_cross_entropy, Tensor)
fake_quantize = bind(dm.fake_quantize, Tensor)
local_response_norm = bind(dm.local_response_norm, Tensor)
dynamic_partition = bind(dm.dynamic_partition, list[Tensor])
dynamic_stitch = bind(dm.dynamic_stitch, Tensor)
non_max_suppression = bind(dm.non_max_suppression, Tensor)
crop_and_resize = bind(dm.crop_and_resize, Tensor)
