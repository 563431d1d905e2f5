"""Replicas

[`data_parallel_model`](caffe2-parallel.md) and `memonger` add most of these.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from demitasse import ir
from demitasse.caffe2.operators.common import alike, holding, is_nhwc, with_rank
from demitasse.caffe2.runtime import collectives
from demitasse.caffe2.runtime.nodes import NetOperator
from demitasse.caffe2.runtime.schema import operator
from demitasse.ir.dtypes import floating
from demitasse.ir.tracer import Unknown
from demitasse.ir.values import Value
from demitasse.ops.axes import summed
from demitasse.ops.elementwise import exact_dtype
from demitasse.ops.normalization import affine_gradients


def _channels(x: Value, order: str) -> list[int]:
    """The shape that has an entry for each channel, and broadcasts to that of `x`."""
    with_rank(x, "x", 2)
    floating(x.dtype, "x")
    axis = x.ndim - 1 if is_nhwc(order) else 1
    return [size if number == axis else 1 for number, size in enumerate(x.shape)]


@operator("ChannelStats", "sums squares")
def _channel_sums(x: Value, *, order: str = "NCHW") -> list[Value]:
    """The sum and the sum of squares of each channel, for `SpatialBN` with `num_batches`."""
    shape, dtype = _channels(x, order), exact_dtype(x)
    sums = summed(lambda x: x, {"x": x}, shape, dtype)
    squares = summed(lambda x: x * x, {"x": x}, shape, dtype)
    return [ir.reshape(each, [each.size]) for each in (sums, squares)]


@operator("ChannelBackpropStats", "dscale dbias")
def _channel_gradients(
    x: Value, mean: Value, inverse_std: Value, dy: Value, *, order: str = "NCHW"
) -> list[Value]:
    """One batch's share in the gradients of the scale and the bias of `SpatialBN`."""
    alike(x=x, dy=dy)
    shape = _channels(x, order)
    statistics = holding(mean, shape, "mean"), holding(inverse_std, shape, "inverse_std")
    return [ir.reshape(each, [each.size]) for each in affine_gradients(dy, x, *statistics, shape)]


@operator("NCCLAllreduce", "ys...", runner=collectives.summing)
def _allreduce(*xs: Value) -> Any:
    """For each input the sum of all, on the device where that input is."""
    raise Unknown


def _freeing(node: NetOperator) -> Callable[[], None]:
    def run() -> None:
        for blob in node.outputs:
            blob.store(None)

    return run


@operator("Free", "blobs...", runner=_freeing, in_place="blobs")
def _free(*blobs: Value) -> Any:
    """Let go of what the blobs hold."""
    raise Unknown
