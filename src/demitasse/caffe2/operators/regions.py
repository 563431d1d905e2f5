"""Regions of interest

A row of `rois` is `(image, x1, y1, x2, y2)`, or a box alone if it is in the first image. It counts
as a constant in gradients. The result has `pooled_h` by `pooled_w` bins for each.
"""

from __future__ import annotations

import math
from functools import partial
from typing import Any, NamedTuple

from demitasse import ir
from demitasse.caffe2.operators.common import alike, is_nhwc, pullback, with_rank
from demitasse.caffe2.runtime.schema import operator
from demitasse.errors import BadValue
from demitasse.ir.arguments import bounded, integer
from demitasse.ir.dtypes import INT64, floating
from demitasse.ir.values import Value
from demitasse.kernels import formula as f
from demitasse.kernels.formula import Formula
from demitasse.ops import regions
from demitasse.ops.elementwise import parameter, pointwise
from demitasse.ops.movement import check_range
from demitasse.ops.reductions import segment_reduce
from demitasse.ops.series import arange


class Bins(NamedTuple):
    pooled_h: int = 1
    pooled_w: int = 1
    spatial_scale: float = 1.0

    def of(self, rois: Value) -> regions.Regions:
        bins = integer(self.pooled_h, "pooled_h", 1), integer(self.pooled_w, "pooled_w", 1)
        scale = bounded(self.spatial_scale, "spatial_scale", 0)
        return regions.Regions(*regions.split(rois), bins, scale)


def _channels_first(x: Value, order: str, name: str = "x") -> Value:
    with_rank(x, name, 4, 4)
    return x.permuted([0, 3, 1, 2]) if is_nhwc(order) else x


def _in_order(y: Value, order: str) -> Value:
    return y.permuted([0, 2, 3, 1]) if is_nhwc(order) else y


@operator("RoIAlign")
def roi_align(
    x: Value,
    rois: Value,
    *,
    bins: Bins,
    sampling_ratio: int = -1,
    aligned: bool = False,
    order: str = "NCHW",
) -> Value:
    """The mean of linear samples in each bin: `sampling_ratio` each way, or one for each pixel.

    If it is `aligned`, pixels have their centres at halves.
    """
    y = regions.align(_channels_first(x, order), bins.of(rois), max(sampling_ratio, 0), aligned)
    return _in_order(y, order)


@operator("RoIAlignGradient", "dx")
def _align_gradient(
    x: Value,
    rois: Value,
    dy: Value,
    *,
    bins: Bins,
    sampling_ratio: int = -1,
    aligned: bool = False,
    order: str = "NCHW",
) -> list[Value]:
    options: Any = {"sampling_ratio": sampling_ratio, "aligned": aligned, "order": order}
    return pullback(partial(roi_align, rois=rois, bins=bins, **options), dy, x=x)


@operator("RoIPool", "y places?")
def _pool(x: Value, rois: Value, *, bins: Bins, order: str = "NCHW") -> list[Value]:
    """The max of the pixels that each bin touches and its place in the image, or else 0 and -1."""
    return [_in_order(y, order) for y in regions.largest(_channels_first(x, order), bins.of(rois))]


@operator("RoIPoolGradient", "dx")
def _pool_gradient(
    x: Value, rois: Value, places: Value, dy: Value, *, order: str = "NCHW"
) -> Value:
    alike(places=places, dy=dy)
    shape, (_, images) = _channels_first(x, order).shape, regions.split(rois)
    places, dy = (_channels_first(y, order, "dy") for y in (places, dy))
    if dy.shape[:2] != (wanted := (images.size, shape[1])):
        raise BadValue(f"dy has {dy.shape[:2]} regions and channels, but must have {wanted}")
    regions.check_images(images, shape[0])
    check_range(places, "places", area := math.prod(shape[2:]), "an image has {bound} pixels", -1)

    def element(place: Formula, image: Formula, channel: Formula, *sizes: Formula) -> Formula:
        return f.where(f.greater(place, -1), (image * sizes[0] + channel) * sizes[1] + place, -1)

    terms = {"places": places, "images": ir.reshape(images, (images.size, 1, 1, 1))}
    terms["channel"] = ir.reshape(arange(shape[1]), (shape[1], 1, 1))
    terms |= {n: parameter(size, n, INT64) for n, size in [("channels", shape[1]), ("area", area)]}
    ids, dtype = ir.reshape(pointwise(element, terms, INT64), [dy.size]), floating(dy.dtype, "dy")
    dx: Value = segment_reduce(
        ir.reshape(dy, [dy.size]), ids=ids, num_segments=x.size, ignore_id=-1, dtype=dtype
    )
    return _in_order(ir.reshape(dx, shape), order)
