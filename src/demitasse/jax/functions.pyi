# `make generate` writes this file.
from collections.abc import Sequence
from typing import Any, Literal, Protocol, SupportsFloat, SupportsIndex, TypeAlias, overload

import numpy as np
import numpy.typing as npt
import jax
from demitasse.ops.quantized_rows import QuantizedRows
from demitasse.ir.geometry import PaddingName
from demitasse.ops.sorted_segments import Segments
from demitasse.ops.sparse_rows import SparseRows

class _DLPack(Protocol):
    def __dlpack_device__(self) -> Any: ...

_ArrayLike: TypeAlias = npt.ArrayLike | _DLPack | Sequence[_ArrayLike]
_PerAxis: TypeAlias = SupportsIndex | Sequence[SupportsIndex]

_avg_pool_layout: TypeAlias = Literal["channels_first", "channels_last", "NCW", "NWC", "NCHW", "NHWC", "NCDHW", "NDHWC"]
_conv_weight_layout: TypeAlias = Literal["OIK", "OKI", "IOK", "IKO", "KIO", "KOI"]
_conv_algorithm: TypeAlias = Literal["auto", "direct"]
_crop_and_resize_mode: TypeAlias = Literal["linear", "nearest"]
_cross_entropy_reduction: TypeAlias = Literal["mean", "sum", "none"]
_embedding_bag_reduce: TypeAlias = Literal["sum", "mean", "max", "min", "prod", "logsumexp", "logmeanexp", "var", "std", "argmax", "argmin", "count"]
_embedding_bag_ties: TypeAlias = Literal["first", "split", "all"]
_gelu_approximate: TypeAlias = Literal["none", "tanh"]
_gru_direction: TypeAlias = Literal["forward", "reverse", "bidirectional"]
_pad_mode: TypeAlias = Literal["constant", "edge", "reflect", "wrap"]
_resize_mode: TypeAlias = Literal["nearest", "linear", "cubic"]
_resize_coordinates: TypeAlias = Literal["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"]
_resize_rounding: TypeAlias = Literal["round_prefer_ceil", "round_prefer_floor", "floor", "ceil"]
_upsample_mode: TypeAlias = Literal["nearest", "linear"]

def add_n(arrays: Sequence[_ArrayLike]) -> jax.Array: ...
def attention(query: _ArrayLike, key: _ArrayLike, value: _ArrayLike, mask: _ArrayLike | None = None,
    *, causal: bool | np.bool_ = False, scale: SupportsFloat | None = None) -> jax.Array: ...
def avg_pool(x: _ArrayLike, kernel: _PerAxis, *, stride: _PerAxis | None = None,
    padding: PaddingName | _PerAxis | Sequence[_PerAxis] = "valid", dilation: _PerAxis = 1,
    ceil_mode: bool | np.bool_ = False, layout: _avg_pool_layout = "channels_first",
    count_include_pad: bool | np.bool_ = False) -> jax.Array: ...
def axpy(alpha: _ArrayLike, x: _ArrayLike, y: _ArrayLike) -> jax.Array: ...
def batch_norm(x: _ArrayLike, scale: _ArrayLike | None = None, bias: _ArrayLike | None = None, *,
    mean: _ArrayLike | None = None, variance: _ArrayLike | None = None, eps: SupportsFloat = 1e-05,
    layout: _avg_pool_layout = "channels_first") -> jax.Array: ...
def check_numerics(x: _ArrayLike, message: str = "") -> jax.Array: ...
def col2im(columns: _ArrayLike, output_size: _PerAxis, *, kernel: _PerAxis | None = None,
    stride: _PerAxis = 1, padding: PaddingName | _PerAxis | Sequence[_PerAxis] = "valid",
    dilation: _PerAxis = 1, layout: _avg_pool_layout = "channels_first") -> jax.Array: ...
def conv(x: _ArrayLike, weight: _ArrayLike, bias: _ArrayLike | None = None, *, stride: _PerAxis = 1,
    padding: PaddingName | _PerAxis | Sequence[_PerAxis] = "valid", dilation: _PerAxis = 1,
    groups: SupportsIndex = 1, layout: _avg_pool_layout = "channels_first",
    weight_layout: _conv_weight_layout | None = None,
    algorithm: _conv_algorithm = "auto") -> jax.Array: ...
def conv_transpose(x: _ArrayLike, weight: _ArrayLike, bias: _ArrayLike | None = None, *,
    stride: _PerAxis = 1, padding: PaddingName | _PerAxis | Sequence[_PerAxis] = "valid",
    dilation: _PerAxis = 1, groups: SupportsIndex = 1, layout: _avg_pool_layout = "channels_first",
    weight_layout: _conv_weight_layout | None = None, algorithm: _conv_algorithm = "auto",
    output_padding: _PerAxis = 0) -> jax.Array: ...
def crop_and_resize(images: _ArrayLike, boxes: _ArrayLike, box_indices: _ArrayLike,
    crop_size: _PerAxis, *, mode: _crop_and_resize_mode = "linear",
    fill_value: SupportsFloat = 0) -> jax.Array: ...
def cross_entropy(logits: _ArrayLike, targets: _ArrayLike, weights: _ArrayLike | None = None, *,
    axis: SupportsIndex | None = None, ignore_index: SupportsIndex | None = None,
    label_smoothing: SupportsFloat = 0,
    reduction: _cross_entropy_reduction = "mean") -> jax.Array: ...
def depthwise_conv(x: _ArrayLike, weight: _ArrayLike, bias: _ArrayLike | None = None, *,
    stride: _PerAxis = 1, padding: PaddingName | _PerAxis | Sequence[_PerAxis] = "valid",
    dilation: _PerAxis = 1, layout: _avg_pool_layout = "channels_first",
    weight_layout: _conv_weight_layout | None = None,
    algorithm: _conv_algorithm = "auto") -> jax.Array: ...
def dynamic_partition(data: _ArrayLike, partitions: _ArrayLike,
    num_partitions: SupportsIndex) -> list[jax.Array]: ...
def dynamic_stitch(indices: Sequence[_ArrayLike], data: Sequence[_ArrayLike]) -> jax.Array: ...
def embedding_bag(table: _ArrayLike | QuantizedRows, indices: _ArrayLike,
    reduce: _embedding_bag_reduce, *, lengths: _ArrayLike | None = None,
    offsets: _ArrayLike | None = None, ids: _ArrayLike | None = None,
    segments: Segments | None = None, num_segments: SupportsIndex | None = None,
    weights: _ArrayLike | None = None, axis: SupportsIndex = 0,
    fill_value: SupportsFloat | None = None, padding_idx: SupportsIndex | None = None,
    ignore_id: SupportsIndex | None = None, ddof: SupportsFloat = 0,
    ties: _embedding_bag_ties = "first", sparse_grad: bool | np.bool_ = False,
    dtype: jax.typing.DTypeLike | None = None) -> jax.Array: ...
def fake_quantize(x: _ArrayLike, low: _ArrayLike, high: _ArrayLike, *, bits: SupportsIndex = 8,
    narrow_range: bool | np.bool_ = False) -> jax.Array: ...
def gather(data: _ArrayLike, indices: _ArrayLike, axis: SupportsIndex = 0) -> jax.Array: ...
def gelu(x: _ArrayLike, *, approximate: _gelu_approximate = "none") -> jax.Array: ...
def gemm(a: _ArrayLike, b: _ArrayLike, c: _ArrayLike | None = None, *, alpha: SupportsFloat = 1,
    beta: SupportsFloat = 1, trans_a: bool | np.bool_ = False,
    trans_b: bool | np.bool_ = False) -> jax.Array: ...
def group_norm(x: _ArrayLike, groups: SupportsIndex, scale: _ArrayLike | None = None,
    bias: _ArrayLike | None = None, *, eps: SupportsFloat = 1e-05,
    layout: _avg_pool_layout = "channels_first") -> jax.Array: ...
def gru(x: _ArrayLike, weight_ih: _ArrayLike, weight_hh: _ArrayLike,
    bias_ih: _ArrayLike | None = None, bias_hh: _ArrayLike | None = None,
    h0: _ArrayLike | None = None, *, lengths: _ArrayLike | None = None,
    direction: _gru_direction = "forward") -> tuple[jax.Array, jax.Array]: ...
def im2col(x: _ArrayLike, kernel: _PerAxis, *, stride: _PerAxis = 1,
    padding: PaddingName | _PerAxis | Sequence[_PerAxis] = "valid", dilation: _PerAxis = 1,
    layout: _avg_pool_layout = "channels_first") -> jax.Array: ...
def instance_norm(x: _ArrayLike, scale: _ArrayLike | None = None, bias: _ArrayLike | None = None, *,
    eps: SupportsFloat = 1e-05, layout: _avg_pool_layout = "channels_first") -> jax.Array: ...
def layer_norm(x: _ArrayLike, scale: _ArrayLike | None = None, bias: _ArrayLike | None = None, *,
    axis: SupportsIndex = -1, eps: SupportsFloat = 1e-05) -> jax.Array: ...
def local_response_norm(x: _ArrayLike, depth: SupportsIndex, *, bias: SupportsFloat = 1,
    alpha: SupportsFloat = 1, beta: SupportsFloat = 0.5, axis: SupportsIndex = -1) -> jax.Array: ...
def locally_connected(x: _ArrayLike, weight: _ArrayLike, bias: _ArrayLike | None = None, *,
    stride: _PerAxis = 1, padding: PaddingName | _PerAxis | Sequence[_PerAxis] = "valid",
    dilation: _PerAxis = 1, groups: SupportsIndex = 1, layout: _avg_pool_layout = "channels_first",
    weight_layout: _conv_weight_layout | None = None,
    algorithm: _conv_algorithm = "auto") -> jax.Array: ...
def log_softmax(x: _ArrayLike, axis: SupportsIndex = -1) -> jax.Array: ...
def lp_pool(x: _ArrayLike, kernel: _PerAxis, *, stride: _PerAxis | None = None,
    padding: PaddingName | _PerAxis | Sequence[_PerAxis] = "valid", dilation: _PerAxis = 1,
    ceil_mode: bool | np.bool_ = False, layout: _avg_pool_layout = "channels_first",
    p: SupportsFloat = 2) -> jax.Array: ...
def lstm(x: _ArrayLike, weight_ih: _ArrayLike, weight_hh: _ArrayLike,
    bias: _ArrayLike | None = None, h0: _ArrayLike | None = None, c0: _ArrayLike | None = None, *,
    lengths: _ArrayLike | None = None, peepholes: _ArrayLike | None = None,
    direction: _gru_direction = "forward",
    cell_clip: SupportsFloat | None = None) -> tuple[jax.Array, jax.Array, jax.Array]: ...
def matmul(a: _ArrayLike, b: _ArrayLike) -> jax.Array: ...
@overload
def max_pool(x: _ArrayLike, kernel: _PerAxis, *, stride: _PerAxis | None = None,
    padding: PaddingName | _PerAxis | Sequence[_PerAxis] = "valid", dilation: _PerAxis = 1,
    ceil_mode: bool | np.bool_ = False, layout: _avg_pool_layout = "channels_first",
    return_indices: Literal[False] = False, ties: _embedding_bag_ties = "first") -> jax.Array: ...
@overload
def max_pool(x: _ArrayLike, kernel: _PerAxis, *, stride: _PerAxis | None = None,
    padding: PaddingName | _PerAxis | Sequence[_PerAxis] = "valid", dilation: _PerAxis = 1,
    ceil_mode: bool | np.bool_ = False, layout: _avg_pool_layout = "channels_first",
    return_indices: Literal[True],
    ties: _embedding_bag_ties = "first") -> tuple[jax.Array, jax.Array]: ...
@overload
def max_pool(x: _ArrayLike, kernel: _PerAxis, *, stride: _PerAxis | None = None,
    padding: PaddingName | _PerAxis | Sequence[_PerAxis] = "valid", dilation: _PerAxis = 1,
    ceil_mode: bool | np.bool_ = False, layout: _avg_pool_layout = "channels_first",
    return_indices: bool | np.bool_ = False,
    ties: _embedding_bag_ties = "first") -> jax.Array | tuple[jax.Array, jax.Array]: ...
def non_max_suppression(boxes: _ArrayLike, scores: _ArrayLike,
    max_output_size: SupportsIndex | None = None, *,
    iou_threshold: SupportsFloat = 0.5) -> jax.Array: ...
def pad(x: _ArrayLike, padding: _PerAxis | Sequence[_PerAxis], mode: _pad_mode = "constant", *,
    fill_value: _ArrayLike = 0) -> jax.Array: ...
def reduce_back(x: _ArrayLike, reduce: _embedding_bag_reduce = "sum", *,
    num_dims: SupportsIndex = 1, lengths: _ArrayLike | None = None,
    weights: _ArrayLike | None = None, fill_value: SupportsFloat | None = None,
    ddof: SupportsFloat = 0, ties: _embedding_bag_ties = "first",
    dtype: jax.typing.DTypeLike | None = None) -> jax.Array: ...
def reduce_front(x: _ArrayLike, reduce: _embedding_bag_reduce = "sum", *,
    num_dims: SupportsIndex = 1, lengths: _ArrayLike | None = None,
    weights: _ArrayLike | None = None, fill_value: SupportsFloat | None = None,
    ddof: SupportsFloat = 0, ties: _embedding_bag_ties = "first",
    dtype: jax.typing.DTypeLike | None = None) -> jax.Array: ...
def reduce_padded(x: _ArrayLike, reduce: _embedding_bag_reduce = "sum", *, lengths: _ArrayLike,
    weights: _ArrayLike | None = None, fill_value: SupportsFloat | None = None,
    ddof: SupportsFloat = 0, ties: _embedding_bag_ties = "first",
    dtype: jax.typing.DTypeLike | None = None) -> jax.Array: ...
def relu(x: _ArrayLike) -> jax.Array: ...
def resize(x: _ArrayLike, size: _PerAxis | None = None, *,
    factor: SupportsFloat | Sequence[SupportsFloat] | None = None, mode: _resize_mode = "nearest",
    coordinates: _resize_coordinates = "half_pixel",
    rounding: _resize_rounding = "round_prefer_ceil", antialias: bool | np.bool_ = False,
    exclude_outside: bool | np.bool_ = False, cubic_coefficient: SupportsFloat = -0.75,
    layout: _avg_pool_layout = "channels_first") -> jax.Array: ...
def rms_norm(x: _ArrayLike, scale: _ArrayLike | None = None, *, axis: SupportsIndex = -1,
    eps: SupportsFloat = 1e-05) -> jax.Array: ...
def segment_broadcast(values: _ArrayLike, *, lengths: _ArrayLike | None = None,
    offsets: _ArrayLike | None = None, ids: _ArrayLike | None = None,
    segments: Segments | None = None, num_segments: SupportsIndex | None = None,
    ignore_id: SupportsIndex | None = None, axis: SupportsIndex = 0) -> jax.Array: ...
def segment_reduce(data: _ArrayLike | QuantizedRows, reduce: _embedding_bag_reduce = "sum", *,
    lengths: _ArrayLike | None = None, offsets: _ArrayLike | None = None,
    ids: _ArrayLike | None = None, segments: Segments | None = None,
    num_segments: SupportsIndex | None = None, indices: _ArrayLike | None = None,
    weights: _ArrayLike | None = None, axis: SupportsIndex = 0,
    fill_value: SupportsFloat | None = None, padding_idx: SupportsIndex | None = None,
    ignore_id: SupportsIndex | None = None, ddof: SupportsFloat = 0,
    ties: _embedding_bag_ties = "first", sparse_grad: bool | np.bool_ = False,
    dtype: jax.typing.DTypeLike | None = None) -> jax.Array: ...
def segment_softmax(data: _ArrayLike | QuantizedRows, *, lengths: _ArrayLike | None = None,
    offsets: _ArrayLike | None = None, ids: _ArrayLike | None = None,
    segments: Segments | None = None, num_segments: SupportsIndex | None = None,
    ignore_id: SupportsIndex | None = None, axis: SupportsIndex = 0, log: bool | np.bool_ = False,
    dtype: jax.typing.DTypeLike | None = None) -> jax.Array: ...
def segment_top_k(data: _ArrayLike | QuantizedRows, k: SupportsIndex, *,
    lengths: _ArrayLike | None = None, offsets: _ArrayLike | None = None,
    ids: _ArrayLike | None = None, segments: Segments | None = None,
    num_segments: SupportsIndex | None = None,
    ignore_id: SupportsIndex | None = None) -> tuple[jax.Array, jax.Array]: ...
def separable_conv(x: _ArrayLike, weight: _ArrayLike, pointwise_weight: _ArrayLike,
    bias: _ArrayLike | None = None, *, stride: _PerAxis = 1,
    padding: PaddingName | _PerAxis | Sequence[_PerAxis] = "valid", dilation: _PerAxis = 1,
    layout: _avg_pool_layout = "channels_first", weight_layout: _conv_weight_layout | None = None,
    algorithm: _conv_algorithm = "auto") -> jax.Array: ...
def sincos(x: _ArrayLike) -> tuple[jax.Array, jax.Array]: ...
def softmax(x: _ArrayLike, axis: SupportsIndex = -1) -> jax.Array: ...
def sum_squares(x: _ArrayLike) -> jax.Array: ...
def top_k(x: _ArrayLike, k: SupportsIndex, *, axis: SupportsIndex = -1,
    largest: bool | np.bool_ = True) -> tuple[jax.Array, jax.Array]: ...
def transpose(x: _ArrayLike, axes: Sequence[SupportsIndex] | None = None) -> jax.Array: ...
def upsample(x: _ArrayLike, factor: _PerAxis, *, layout: _avg_pool_layout = "channels_first",
    mode: _upsample_mode = "nearest") -> jax.Array: ...
def weighted_cross_entropy(logits: _ArrayLike, targets: _ArrayLike,
    pos_weight: _ArrayLike = 1) -> jax.Array: ...

__all__ = ["add_n", "attention", "avg_pool", "axpy", "batch_norm", "check_numerics", "col2im",
    "conv", "conv_transpose", "crop_and_resize", "cross_entropy", "depthwise_conv",
    "dynamic_partition", "dynamic_stitch", "embedding_bag", "fake_quantize", "gather", "gelu",
    "gemm", "group_norm", "gru", "im2col", "instance_norm", "layer_norm", "local_response_norm",
    "locally_connected", "log_softmax", "lp_pool", "lstm", "matmul", "max_pool",
    "non_max_suppression", "pad", "reduce_back", "reduce_front", "reduce_padded", "relu", "resize",
    "rms_norm", "segment_broadcast", "segment_reduce", "segment_softmax", "segment_top_k",
    "separable_conv", "sincos", "softmax", "sum_squares", "top_k", "transpose", "upsample",
    "weighted_cross_entropy"]
