"""`Resize` and `Upsample`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, get_args

import numpy as np

from demitasse import ir
from demitasse.errors import BadValue
from demitasse.ir.arguments import choice
from demitasse.ir.values import Value
from demitasse.kernels import formula as f
from demitasse.onnx.operators import common
from demitasse.onnx.operators.binary import where
from demitasse.onnx.operators.common import along, axes_among, mapped, numbers
from demitasse.onnx.registry import NodeContext, operator
from demitasse.ops.elementwise import rounded
from demitasse.ops.resize import Method, Mode, ResizedAxis, Rounding, resample, scaled_size


def _lines(
    sizes: Sequence[int], scales: list[float], counts: list[int], policy: str
) -> list[ResizedAxis]:
    if bool(scales) == bool(counts) or len(scales or counts) != len(sizes):
        raise BadValue(
            f"it needs either scales or sizes, with an entry for each of {len(sizes)} axes"
        )
    is_wrong = any(b < 0 or (b and not a) for a, b in zip(sizes, counts, strict=False))
    if is_wrong or not all(0 < x < math.inf for x in scales):
        raise BadValue(f"axes of sizes {list(sizes)} cannot be resized by or to {scales or counts}")
    if scales:
        return [ResizedAxis(a, scaled_size(a, b), b) for a, b in zip(sizes, scales, strict=True)]
    lines = list(map(ResizedAxis.to, sizes, counts))
    if choice(policy, "the policy", ("stretch", "not_larger", "not_smaller")) == "stretch":
        return lines
    over, under = lines[0].over, lines[0].under
    for line in lines[1:]:
        if (line.over * under < over * line.under) == (policy == "not_larger"):
            over, under = line.over, line.under
    return [
        ResizedAxis(size, (2 * size * over + under) // (2 * under), over, under) for size in sizes
    ]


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
    rule, mode = coordinate_transformation_mode, choice(mode, "mode", get_args(Mode))
    if nearest_mode and mode == "nearest":
        choice(nearest_mode, "nearest_mode", get_args(Rounding))
    chosen = axes_among(x.ndim, axes or range(x.ndim))
    if site.version < 11 and roi:
        roi, scales = None, roi
    given = [] if scales is None else numbers(scales), common.sizes(sizes) if sizes else []
    found = _lines([x.shape[n] for n in chosen], *given, keep_aspect_ratio_policy)
    crops = rule == "tf_crop_and_resize"
    box = numbers(roi) if roi and crops else [0] * len(chosen) + [1] * len(chosen)
    if len(box) != 2 * len(chosen) or not all(map(math.isfinite, box)):
        raise BadValue(f"roi is {box}, but must have two finite entries for each axis")
    lines = {
        n: line._replace(start=start, end=end)
        for n, line, start, end in zip(chosen, found, box, box[len(chosen) :], strict=False)
    }
    method = Method(mode, rule, nearest_mode, bool(antialias), bool(exclude_outside), cubic_coeff_a)
    y: Value = resample(x, lines, method)
    for n, line in lines.items():
        if crops and y.size and not line.is_kept:
            mask = along(line.inside(rule), n, y.ndim)
            y = where(mask, y, ir.constant(extrapolation_value, y.dtype))
    if y.dtype == x.dtype:
        return y
    limits = np.iinfo(x.dtype)
    return mapped(lambda y: f.clip(rounded(y), limits.min, limits.max), None, [y], x.dtype)
