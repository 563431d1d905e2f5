"""Images

Resizing, padding and reordering batches of images.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from demitasse import ir
from demitasse.caffe2.operators.common import holding, is_nhwc, pullback, with_rank
from demitasse.caffe2.operators.geometry import WindowArguments
from demitasse.caffe2.runtime.backward import Backward, stops, through
from demitasse.caffe2.runtime.fitting import in_dtype
from demitasse.caffe2.runtime.schema import OperatorContext, operator, register
from demitasse.errors import BadValue
from demitasse.ir.arguments import bounded, choice, integer
from demitasse.ir.dtypes import FLOAT32, INT64, UINT8, floating
from demitasse.ir.values import Value
from demitasse.kernels import formula as f
from demitasse.ops.elementwise import parameter, pointwise
from demitasse.ops.images import upsample
from demitasse.ops.movement import padded, take
from demitasse.ops.resize import Method, ResizedAxis, resample, scaled_size
from demitasse.ops.series import arange


def _spatial(x: Value, order: str) -> range:
    with_rank(x, "x", 4, 4)
    return range(1, 3) if is_nhwc(order) else range(2, 4)


def _resized(size: int, scale: float) -> int:
    """In float32, as Caffe2 reckons it."""
    if not (0 < scale < 2**31 and (count := scaled_size(size, scale)) < 2**31):
        raise BadValue(f"a scale is {scale}, but must be above 0 and leave a size below 2**31")
    return count


def nearest(x: Value, scales: list[float], order: str, sizes: Sequence[int] = ()) -> Any:
    """The `sizes` of the result follow from the scales, unless they are given."""
    spatial = _spatial(x, order)
    sizes = sizes or [_resized(x.shape[n], scale) for n, scale in zip(spatial, scales, strict=True)]
    axes = list(zip(spatial, scales, sizes, strict=True))
    if all(scale == int(scale) for scale in scales):
        return upsample(x, list(map(int, scales)), layout="NHWC" if is_nhwc(order) else "NCHW")
    for axis, scale, count in reversed(axes):  # Its places round in float32, unlike `resize`'s.
        terms = {"at": arange(count, dtype=FLOAT32), "scale": ir.constant(scale, FLOAT32)}
        terms["last"] = parameter(x.shape[axis] - 1, "size", FLOAT32)
        places = pointwise(lambda at, scale, last: f.minimum(at / scale, last), terms, INT64)
        x = take(x, places, axis)
    return x


def _bilinear(x: Value, scales: list[float], order: str) -> Any:
    pairs = zip(_spatial(x, order), scales, strict=True)
    lines = {axis: ResizedAxis.to(x.shape[axis], _resized(x.shape[axis], s)) for axis, s in pairs}
    return resample(x, lines, Method("linear", "align_corners"))


def _register_resize(name: str, function: Any, doc: str) -> None:
    def factors(scales: Value | None, given: dict[str, float]) -> list[float]:
        if scales is None:
            return list(given.values())
        floating(scales.dtype, "scales")
        return list(ir.read(holding(scales, [2], "scales")).tolist())

    def forward(
        x: Value, scales: Value | None = None, *, order: str = "NCHW", **given: float
    ) -> Any:
        floating(x.dtype, "x")
        return function(x, factors(scales, given), order)

    def backward(
        dy: Value,
        x: Value,
        scales: Value | None = None,
        *,
        order: str = "NCHW",
        **given: float,
    ) -> list[Value]:
        both = factors(scales, given)
        return pullback(lambda x: function(x, both, order), dy, x=x)

    defaults = {"height_scale": 1.0, "width_scale": 1.0}
    register(name, forward, doc=doc, defaults=defaults)
    register(f"{name}Gradient", backward, "dx", defaults=defaults)


_register_resize("ResizeNearest", nearest, "Resize, taking the pixel at or before each place.")
_register_resize("UpsampleBilinear", _bilinear, "Resize linearly, with the corners aligned.")


def _margins(x: Value, window: WindowArguments, mode: str) -> dict[int, tuple[int, int]]:
    choice(mode, "mode", ("constant", "reflect", "edge"))
    return dict(zip(_spatial(x, window.order), window.margins(2), strict=True))


def _require_room(size: int, pads: tuple[int, int], mode: str) -> None:
    if size < {"constant": 0, "edge": 1, "reflect": max(pads) + 1}[mode] * any(pads):
        raise BadValue(f"an axis of size {size} cannot be padded by {pads} in mode {mode}")


@operator("PadImage")
def _pad(x: Value, *, window: WindowArguments, mode: str = "constant", value: float = 0.0) -> Value:
    """Pad with `value`, or in the mode reflect or edge."""
    margins = _margins(x, window, mode)
    for axis, pair in margins.items():
        _require_room(x.shape[axis], pair, mode)
    return padded(x, margins, mode, ir.constant(in_dtype(value, floating(x.dtype, "x"), "value")))


@operator("PadImageGradient", "dx")
def _pad_gradient(dy: Value, *, window: WindowArguments, mode: str = "constant") -> Value:
    shape, margins = list(dy.shape), _margins(dy, window, mode)
    for axis, pads in margins.items():
        shape[axis] -= sum(pads)
        _require_room(shape[axis], pads, mode)
        if mode == "constant":
            dy = ir.narrow(dy, axis, pads[0], pads[0] + shape[axis])
    if mode == "constant":
        return dy
    return pullback(partial(_pad, window=window, mode=mode), dy, x=ir.placeholder(shape, dy.dtype))[
        0
    ]


def _shuffled(x: Value, group: int, order: str, is_inverse: bool) -> Value:
    with_rank(x, "x", 2)
    axis = x.ndim - 1 if is_nhwc(order) else 1
    if x.shape[axis] % integer(group, "group", 1):
        raise BadValue(f"x has {x.shape[axis]} channels, which group, {group}, must divide")
    parts = [group, x.shape[axis] // group][:: -1 if is_inverse else 1]
    split = ir.reshape(x, (*x.shape[:axis], *parts, *x.shape[axis + 1 :]))
    swapped = split.permuted([*range(axis), axis + 1, axis, *range(axis + 2, split.ndim)])
    return ir.reshape(swapped, x.shape)


@operator("ChannelShuffle")
def _shuffle(x: Value, *, group: int = 1, order: str = "NCHW") -> Value:
    """Take the first channel of each group, then the second of each, and so on."""
    return _shuffled(x, group, order, False)


@operator("ChannelShuffleGradient", "dx")
def _unshuffle(dy: Value, *, group: int = 1, order: str = "NCHW") -> Value:
    return _shuffled(dy, group, order, True)


@operator("NCHW2NHWC", gradient=through("NHWC2NCHW", "dy"))
def _channels_last(x: Value) -> Value:
    """Move the channels to the last axis."""
    with_rank(x, "x", 3)
    return x.permuted([0, *range(2, x.ndim), 1])


@operator("NHWC2NCHW", gradient=through("NCHW2NHWC", "dy"))
def _channels_first(x: Value) -> Value:
    """Move the channels from the last axis to the second."""
    with_rank(x, "x", 3)
    return x.permuted([0, x.ndim - 1, *range(1, x.ndim - 1)])


def _require_channels(x: Value, axis: int, count: int) -> None:
    if x.ndim != 4 or x.shape[axis] != count:
        raise BadValue(f"x has shape {x.shape}, but must be images with {count} channels")


def _mean_gradient(backward: Backward) -> None:
    if backward.wants("mean"):
        total = backward.step("ReduceSum", *backward.blobs("dy"), axes=[0, 2, 3])
        backward.give("mean", backward.step("Negative", total))


@operator("PackedInt8BGRANHWCToNCHWCStylizerPreprocess", gradient=_mean_gradient)
def _preprocess(x: Value, mean: Value, *, site: OperatorContext, noise_std: float = 10.0) -> Any:
    """From pixels of four bytes to three float planes, less their means and with fixed noise."""
    _require_channels(x, 3, 4)
    planes = _channels_first(ir.narrow(x, 3, 0, 3))
    shape = planes.shape[1:] if bounded(noise_std, "noise_std", 0) else ()
    noise = ir.constant(site.random.normal(0, abs(noise_std), shape), FLOAT32)
    arrays = {"x": planes, "mean": holding(mean, (3, 1, 1), "mean"), "noise": noise}
    return pointwise(lambda x, mean, noise: x - mean + noise, arrays, FLOAT32)


@operator("BRGNCHWCToPackedInt8BGRAStylizerDeprocess", gradient=stops)
def _deprocess(x: Value, mean: Value) -> Value:
    """From three float planes, plus their means, to opaque pixels of four bytes."""
    _require_channels(x, 1, 3)
    arrays = {"x": x, "mean": holding(mean, (3, 1, 1), "mean")}
    levels = pointwise(lambda x, mean: f.clip(x + mean, 0, 255), arrays, FLOAT32)

    def pixels(planes: Any) -> Any:
        return np.stack(
            [*planes.astype(UINT8).swapaxes(0, 1), np.full_like(planes[:, 0], 255, UINT8)], -1
        )

    return ir.host(pixels, [levels], (x.shape[0], *x.shape[2:], 4), UINT8)
