"""Every public operator, on tensors."""

# `make generate` writes the rest.
from demitasse.ops import public
from demitasse.torch.binding import bind

add_n = bind(public.add_n)
attention = bind(public.attention)
avg_pool = bind(public.avg_pool)
axpy = bind(public.axpy)
batch_norm = bind(public.batch_norm)
check_numerics = bind(public.check_numerics)
col2im = bind(public.col2im)
conv = bind(public.conv)
conv_transpose = bind(public.conv_transpose)
crop_and_resize = bind(public.crop_and_resize)
cross_entropy = bind(public.cross_entropy)
depthwise_conv = bind(public.depthwise_conv)
dynamic_partition = bind(public.dynamic_partition)
dynamic_stitch = bind(public.dynamic_stitch)
embedding_bag = bind(public.embedding_bag)
fake_quantize = bind(public.fake_quantize)
gather = bind(public.gather)
gelu = bind(public.gelu)
gemm = bind(public.gemm)
group_norm = bind(public.group_norm)
gru = bind(public.gru)
im2col = bind(public.im2col)
instance_norm = bind(public.instance_norm)
layer_norm = bind(public.layer_norm)
local_response_norm = bind(public.local_response_norm)
locally_connected = bind(public.locally_connected)
log_softmax = bind(public.log_softmax)
lp_pool = bind(public.lp_pool)
lstm = bind(public.lstm)
matmul = bind(public.matmul)
max_pool = bind(public.max_pool)
non_max_suppression = bind(public.non_max_suppression)
pad = bind(public.pad)
quantize_rows = bind(public.quantize_rows)
reduce_back = bind(public.reduce_back)
reduce_front = bind(public.reduce_front)
reduce_padded = bind(public.reduce_padded)
relu = bind(public.relu)
resize = bind(public.resize)
rms_norm = bind(public.rms_norm)
segment_broadcast = bind(public.segment_broadcast)
segment_reduce = bind(public.segment_reduce)
segment_softmax = bind(public.segment_softmax)
segment_top_k = bind(public.segment_top_k)
separable_conv = bind(public.separable_conv)
sincos = bind(public.sincos)
softmax = bind(public.softmax)
sum_squares = bind(public.sum_squares)
top_k = bind(public.top_k)
transpose = bind(public.transpose)
upsample = bind(public.upsample)
weighted_cross_entropy = bind(public.weighted_cross_entropy)

__all__ = [
    "add_n", "attention", "avg_pool", "axpy", "batch_norm", "check_numerics", "col2im", "conv",
    "conv_transpose", "crop_and_resize", "cross_entropy", "depthwise_conv", "dynamic_partition",
    "dynamic_stitch", "embedding_bag", "fake_quantize", "gather", "gelu", "gemm", "group_norm",
    "gru", "im2col", "instance_norm", "layer_norm", "local_response_norm", "locally_connected",
    "log_softmax", "lp_pool", "lstm", "matmul", "max_pool", "non_max_suppression", "pad",
    "quantize_rows", "reduce_back", "reduce_front", "reduce_padded", "relu", "resize", "rms_norm",
    "segment_broadcast", "segment_reduce", "segment_softmax", "segment_top_k", "separable_conv",
    "sincos", "softmax", "sum_squares", "top_k", "transpose", "upsample", "weighted_cross_entropy",
]  # fmt: skip
