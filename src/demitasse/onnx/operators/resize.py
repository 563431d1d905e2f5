"""`Resize` and `Upsample`, an axis at a time: each result is a gather, or a weighted bag."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import astuple, dataclass
from typing import Any, NamedTuple

import numpy as np

from demitasse import ir
from demitasse.errors import BadValue
from demitasse.ir.arguments import choice
from demitasse.ir.dtypes import FLOAT64, INT64, is_float
from demitasse.ir.values import Value
from demitasse.kernels import formula as f
from demitasse.onnx.operators.binary import where
from demitasse.onnx.operators.common import along, axes_among, converted, exact, mapped, numbers
from demitasse.onnx.operators.unary import rounded
from demitasse.onnx.registry import NodeContext, operator
from demitasse.ops.images import upsample
from demitasse.ops.movement import take
from demitasse.ops.reductions import embedding_bag

_ROUNDINGS: dict[str, Any] = {
    "round_prefer_floor": lambda at: np.ceil(at - 0.5),
    "round_prefer_ceil": lambda at: np.floor(at + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


@dataclass(frozen=True)
class _Axis:
    size: int
    count: int
    scale: float
    #: The part of it to take, from 0 to 1.
    start: float = 0
    end: float = 1

    def places(self, rule: str) -> Any:
        """Where each result lies in the input."""
        size, count, scale, start, end = astuple(self)
        at, length = np.arange(count, dtype=float), size * scale
        centred = (at + 0.5) / scale - 0.5
        match rule:
            case "half_pixel":
                return centred
            case "half_pixel_symmetric":
                return centred + size / 2 * (1 - count / length)
            case "pytorch_half_pixel":
                return centred * (count > 1)
            case "tf_half_pixel_for_nn":
                return centred + 0.5
            case "asymmetric":
                return at / scale
            case "align_corners":
                return at * (size - 1) / (count - 1) if count > 1 else at
            case "tf_crop_and_resize":
                share = at / (count - 1) if count > 1 else at + 0.5
                return (start + share * (end - start)) * (size - 1)
        raise BadValue(f"the coordinate_transformation_mode {rule!r} is unknown")


class _Filter(NamedTuple):
    #: The coefficient of a cubic, or None for a linear one.
    cubic: float | None
    antialias: bool
    excludes_outside: bool

    def taps(self, axis: _Axis, places: Any) -> tuple[Any, Any]:
        """The indices and the weights of each result. An index of -1 stands for a weight of 0."""
        squeeze = min(axis.scale, 1) if self.antialias else 1
        reach = math.ceil((1 if self.cubic is None else 2) / squeeze)
        ir.declare(axis.count * reach * 64)
        indices = np.floor(places).astype(INT64)[:, None] + np.arange(1 - reach, reach + 1)
        gaps = np.abs(indices - places[:, None]) * squeeze
        if (a := self.cubic) is None:
            weights = np.maximum(1 - gaps, 0)
        else:
            near, far = ((a + 2) * gaps - a - 3) * gaps**2 + 1, a * (gaps - 1) * (gaps - 2) ** 2
            weights = np.where(gaps < 1, near, far * (gaps < 2))
        if self.excludes_outside:
            weights *= (indices >= 0) & (indices < axis.size)
        totals = weights.sum(1, keepdims=True)
        weights /= np.where(totals, totals, 1)
        return np.where(weights, indices.clip(0, axis.size - 1), -1), weights


def _targets(
    sizes: Sequence[int], scales: list[float], counts: list[int], policy: str
) -> list[tuple[int, float]]:
    """The size of the result and the scale, on each axis that is resized."""
    if bool(scales) == bool(counts) or len(scales or counts) != len(sizes):
        raise BadValue(
            f"it needs either scales or sizes, with an entry for each of {len(sizes)} axes"
        )
    is_from_nothing = any(count and not size for count, size in zip(counts, sizes, strict=False))
    if is_from_nothing or min(counts, default=0) < 0 or not all(0 < x < math.inf for x in scales):
        raise BadValue(f"axes of sizes {list(sizes)} cannot be resized by or to {scales or counts}")
    if scales:  # The product is rounded as the scale was, so that 0.7 of 10 is 7.
        return [(int(np.float32(a * b)), b) for a, b in zip(sizes, scales, strict=True)]
    scales = [count / size if size else 1 for count, size in zip(counts, sizes, strict=True)]
    if choice(policy, "the policy", ("stretch", "not_larger", "not_smaller")) == "stretch":
        return list(zip(counts, scales, strict=True))
    scale = min(scales) if policy == "not_larger" else max(scales)
    return [(int(size * scale + 0.5), scale) for size in sizes]


def _whole_factors(axes: Sequence[_Axis], places: Sequence[Any], mode: str) -> list[int] | None:
    """Those of the spatial axes, if `upsample` gives the same result."""
    factors = [axis.count // axis.size for axis in axes]
    if not (3 <= len(axes) <= 5 and factors[:2] == [1, 1] and min(factors) > 0):
        return None
    for axis, factor, at in zip(axes, factors, places, strict=True):
        steps = np.arange(axis.size * factor)
        if not np.array_equal(
            at, steps // factor if mode == "nearest" else (steps + 0.5) / factor - 0.5
        ):
            return None
    return factors[2:]


@operator("Resize", "Upsample")
def _resize(
    x: Value,
    roi: Value | None = None,
    scales: Any = None,
    sizes: Value | None = None,
    *,
    mode: str,
    antialias: int = 0,
    axes: Sequence[int] | None = None,
    coordinate_transformation_mode: str = "asymmetric",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0,
    keep_aspect_ratio_policy: str = "stretch",
    nearest_mode: str = "",
    site: NodeContext,
) -> Value:
    rule, mode = (
        coordinate_transformation_mode,
        choice(mode, "mode", ("nearest", "linear", "cubic")),
    )
    chosen = axes_among(x.ndim, axes or range(x.ndim))
    if site.version < 11 and roi:
        roi, scales = None, roi
    given = ([] if each is None else numbers(each) for each in (scales, sizes))
    targets = _targets(
        [x.shape[n] for n in chosen], next(given), next(given), keep_aspect_ratio_policy
    )
    crops = rule == "tf_crop_and_resize"
    box = numbers(roi) if roi and crops else [0] * len(chosen) + [1] * len(chosen)
    if len(box) != 2 * len(chosen) or not all(map(math.isfinite, box)):
        raise BadValue(f"roi is {box}, but must have two finite entries for each axis")
    every = [_Axis(size, size, 1) for size in x.shape]
    for n, target, start, end in zip(chosen, targets, box, box[len(chosen) :], strict=False):
        every[n] = _Axis(x.shape[n], *target, start, end)
    if 0 in (shape := [axis.count for axis in every]):
        return ir.constant(np.empty(shape, x.dtype))
    ir.declare(64 * sum(axis.count for axis in every))
    is_kept = [axis == _Axis(axis.size, axis.size, 1) for axis in every]
    places = [
        each.places("asymmetric" if kept else rule)
        for each, kept in zip(every, is_kept, strict=True)
    ]
    inside = [(at >= 0) & (at <= axis.size - 1) for axis, at in zip(every, places, strict=True)]
    if mode == "nearest":
        for n, axis in enumerate(every):
            rounding = nearest_mode or ("floor" if axis.scale >= 1 else "ceil")
            # The error of a float32 scale must not tip a place that is meant to be on a border.
            at, halves = places[n], np.rint(places[n] * 2) / 2
            at = np.where(abs(at - halves) <= (abs(at) + 1) * 2**-23, halves, at)
            nearest = _ROUNDINGS[choice(rounding, "nearest_mode", tuple(_ROUNDINGS))](at)
            places[n] = nearest.clip(0, axis.size - 1)
    is_plain = mode != "cubic" and is_float(x.dtype) and not crops
    if is_plain and (factors := _whole_factors(every, places, mode)):
        result: Value = upsample(x, factors, mode=mode)
        return result
    y = x if mode == "nearest" or is_float(x.dtype) else converted(x, FLOAT64)
    kernel = _Filter(
        cubic_coeff_a if mode == "cubic" else None, bool(antialias), bool(exclude_outside)
    )
    for n in sorted((n for n in chosen if not is_kept[n]), key=lambda n: every[n].scale):
        if mode == "nearest":
            y = take(y, ir.constant(places[n], INT64), n)
        else:
            indices, weights = kernel.taps(every[n], places[n].clip(-2, every[n].size + 1))
            shares = ir.constant(weights, exact(y))
            y = embedding_bag(y, indices, "sum", weights=shares, axis=n, padding_idx=-1)
    for n in chosen if crops else ():
        mask = along(ir.constant(inside[n]), n, y.ndim)
        y = where(mask, y, ir.constant(extrapolation_value, y.dtype))
    if y.dtype == x.dtype:
        return y
    limits = np.iinfo(x.dtype)
    return mapped(lambda y: f.clip(rounded(y), limits.min, limits.max), None, [y], x.dtype)
