"""Keypoints"""

from __future__ import annotations

from demitasse import ir
from demitasse.caffe2.operators.common import with_rank
from demitasse.caffe2.runtime.schema import operator
from demitasse.errors import BadValue
from demitasse.ir.dtypes import FLOAT64, INT64, floating
from demitasse.ir.values import Value
from demitasse.kernels import formula as f
from demitasse.kernels.formula import Formula
from demitasse.ops import regions
from demitasse.ops.axes import find_extreme, summed
from demitasse.ops.elementwise import parameter, pointwise
from demitasse.ops.movement import take_along


def _beside(
    peak: Formula, down: Formula, right: Formula, height: Formula, width: Formula
) -> Formula:
    """The number of a pixel near another, in an image that is mirrored about its edges."""
    row = f.floor(peak / width)
    y, x = (
        size - 1 - abs(size - 1 - abs(at))
        for at, size in [(row + down, height), (peak - row * width + right, width)]
    )
    return y * width + x


def _summit(patch: list[Formula]) -> tuple[Formula, Formula, Formula]:
    """The top of the quadratic through 3 by 3 pixels: x and y from their middle, and its value."""
    middle = patch[4]
    gx, gy = ((patch[4 + step] - patch[4 - step]) * 0.5 for step in (1, 3))
    xx, yy = (patch[4 - step] - middle * 2 + patch[4 + step] for step in (1, 3))
    xy = (patch[8] - patch[6] - patch[2] + patch[0]) * 0.25
    determinant = xx * yy - xy * xy
    is_flat = f.greater(f.term(1e-4), abs(determinant))
    x, y = (f.where(is_flat, 0, n / determinant) for n in (gy * xy - gx * yy, gx * xy - gy * xx))
    shrink = 1.5 / f.maximum(f.maximum(abs(x), abs(y)), 1.5)
    x, y = x * shrink, y * shrink
    return x, y, middle + gx * x + gy * y + (xx * x * x + yy * y * y) * 0.5 + xy * x * y


@operator("HeatmapMaxKeypoint", "keypoints")
def _keypoints(heatmaps: Value, rois: Value, *, should_output_softmax: bool = False) -> Value:
    """The peak of each map over its box, to less than a pixel, as `[box, 4, map]`.

    The four are x, y, the score, and 0 or the softmax at the highest pixel.
    """
    with_rank(heatmaps, "heatmaps", 4, 4)
    (count, maps, *image), boxes = heatmaps.shape, regions.split(rois)[0]
    if boxes.shape[0] != count or ir.minimum(*image) < 2:
        rule = f"must have maps of 2 by 2 or more for each of {boxes.shape[0]} rois"
        raise BadValue(f"heatmaps has shape {heatmaps.shape}, but {rule}")
    dtype = floating(heatmaps.dtype, "heatmaps")
    lines = ir.reshape(heatmaps, (count, maps, image[0] * image[1]))
    peak = ir.reshape(find_extreme(lines, "argmax", 2), (count, maps, 1))
    sizes = {n: parameter(x, n, FLOAT64) for n, x in zip(("height", "width"), image, strict=True)}
    steps = {"down": ir.constant(sorted([-1, 0, 1] * 3)), "right": ir.constant([-1, 0, 1] * 3)}
    patch = take_along(lines, pointwise(_beside, {"peak": peak} | steps | sizes, INT64), 2)
    terms = {"heatmaps": lines, "top": ir.narrow(patch, 2, 4, 5)}
    total = summed(f.exp_below, terms, peak.shape, dtype) if should_output_softmax else peak

    def keypoint(which: Formula, *terms: Formula) -> Formula:
        peak, total, height, width, x1, y1, x2, y2, *patch = terms
        (x, y, score), row = _summit(patch), f.floor(peak / width)
        x = x1 + (peak - row * width + x + 0.5) * f.maximum(x2 - x1, 1) / width
        y = y1 + (row + y + 0.5) * f.maximum(y2 - y1, 1) / height
        found = 1 / total if should_output_softmax else f.ZERO
        for number, each in enumerate([x, y, score]):
            found = f.where(f.same(which, number), each, found)
        return found

    terms = {"which": ir.constant(range(4)), "peak": peak, "total": total} | sizes
    terms |= {f"rois[:, {n}]": ir.reshape(boxes.picked(1, n), (count, 1, 1)) for n in range(4)}
    terms |= {f"pixel {n}": ir.narrow(patch, 2, n, n + 1) for n in range(9)}
    result: Value = pointwise(keypoint, terms, dtype)
    return result.permuted([0, 2, 1])
