"""Resizing, an axis at a time: each result is a gather, or a weighted bag."""

from __future__ import annotations

from collections.abc import Mapping
from fractions import Fraction
from typing import Any, Literal, NamedTuple, TypeAlias, get_args

import numpy as np

from demitasse import ir
from demitasse.errors import BadValue, brief
from demitasse.ir.arguments import bounded, choice, flag, per_axis, plural
from demitasse.ir.dtypes import FLOAT64, INT64, DType, inexact, is_float, real, working
from demitasse.ir.geometry import Counts, Factors, Layout, is_channels_last
from demitasse.ir.primitive import Array, ArrayLike
from demitasse.ir.spec import Symbolic
from demitasse.kernels import formula as f
from demitasse.kernels.formula import Formula
from demitasse.ops.elementwise import ceil, exact_dtype, parameter, pointwise, rounded
from demitasse.ops.images import upsample
from demitasse.ops.movement import take, transpose
from demitasse.ops.reductions import embedding_bag
from demitasse.ops.registry import op
from demitasse.ops.series import arange
from demitasse.primitives.rows import RowFormulas, RowResult

Mode: TypeAlias = Literal["nearest", "linear", "cubic"]
Coordinates: TypeAlias = Literal[
    "half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"
]
Rounding: TypeAlias = Literal["round_prefer_ceil", "round_prefer_floor", "floor", "ceil"]

_ROUNDINGS: dict[str, Any] = {
    "round_prefer_floor": lambda at: ceil(at - 0.5),
    "round_prefer_ceil": lambda at: f.floor(at + 0.5),
    "floor": f.floor,
    "ceil": ceil,
}
_CENTRED = "half_pixel", "half_pixel_symmetric", "pytorch_half_pixel"


@op(batching="first", keeps_format=True)
def resize(
    x: ArrayLike,
    size: Counts | None = None,
    *,
    factor: Factors | None = None,
    mode: Mode = "nearest",
    coordinates: Coordinates = "half_pixel",
    rounding: Rounding = "round_prefer_ceil",
    antialias: bool = False,
    exclude_outside: bool = False,
    cubic_coefficient: float = -0.75,
    layout: Layout = "channels_first",
) -> Array:
    """Resample the spatial axes to any size, as ONNX's `Resize` does.

    >>> dm.resize([[[0.0, 3, 6]]], 4, mode="linear", coordinates="align_corners").round(2)
    array([[[0., 2., 4., 6.]]])

    The defaults give PyTorch's `nearest-exact`, `bilinear` and `bicubic`. Its `nearest` is
    `coordinates="asymmetric", rounding="floor"`. Its antialiasing, and Pillow's, also take
    `exclude_outside=True` and `cubic_coefficient=-0.5`.

    Args:
        x: A batch of images with 1 to 3 spatial axes.
        size: That of the result, for all spatial axes or for each. Give this or `factor`.
        factor: What to multiply the size by, for all spatial axes or for each. It rounds down.
        mode: Take the nearest element, or interpolate between two or four on each axis.
        coordinates: Where result `i` lies in `x`. half_pixel: at `(i + 0.5) / factor - 0.5`.
            half_pixel_symmetric: the same, but centred if the size was rounded.
            pytorch_half_pixel: the same, but at 0 for a size of 1. align_corners: the first and
            the last elements match. asymmetric: at `i / factor`.
        rounding: Which element is the nearest.
        antialias: Widen the filter where an axis shrinks, so that every element counts.
        exclude_outside: Leave out what lies beyond the ends. By default, the ends repeat.
        cubic_coefficient: The slope of the cubic filter at a distance of 1.
        layout: Where the channels are, as in `conv`.

    Returns:
        Images in the same layout and dtype. Integers that are interpolated give float64.
    """
    x = ir.array(x, "x")
    x = x if real(x.dtype, "x") == x.dtype else pointwise(lambda x: x, {"x": x}, real(x.dtype, "x"))
    rank = x.ndim - 2
    first = 2 - is_channels_last(layout, rank, "x", x.shape)
    sizes = x.shape[first : first + rank]
    if (size is None) == (factor is None):
        raise BadValue("exactly one of size and factor must be given")
    if factor is None:
        lines = list(map(ResizedAxis.to, sizes, per_axis(size, "size", rank, 0)))
    else:
        factors = factor if isinstance(factor, tuple | list) else [factor] * rank
        if len(factors) != rank:
            axes = plural(rank, "spatial axis", "spatial axes")
            raise BadValue(
                f"factor is {brief(factor)}, but must be one number or one each for {axes}"
            )
        lines = list(map(_by_factor, sizes, factors))
    method = Method(
        choice(mode, "mode", get_args(Mode)),
        choice(coordinates, "coordinates", get_args(Coordinates)),
        choice(rounding, "rounding", get_args(Rounding)),
        flag(antialias, "antialias"),
        flag(exclude_outside, "exclude_outside"),
        bounded(cubic_coefficient, "cubic_coefficient"),
    )
    y = resample(x, dict(enumerate(lines, first)), method)
    return transpose(x, range(x.ndim)) if y is x else y


def _by_factor(size: int, factor: Any) -> ResizedAxis:
    """As the simplest fraction that it stands for, so that 0.29 of 100 is 29."""
    if not 2**-30 <= (number := bounded(factor, "factor")) <= 2**30:
        raise BadValue(f"factor is {brief(factor)}, but must be from 2**-30 to 2**30")
    ratio = Fraction(number).limit_denominator(1 << 30)
    return ResizedAxis(
        size, size * ratio.numerator // ratio.denominator, ratio.numerator, ratio.denominator
    )


def scaled_size(size: int, scale: float) -> int:
    """`int(size * scale)` in float32, as model files reckon it: 0.7 of 10 is 7."""
    over, under = float(np.float32(scale)).as_integer_ratio()
    if under < 4:
        return size * over // under
    half_step = (1 << (size * over).bit_length()) >> 25
    return (size * over + ir.minimum(half_step, under // 4)) // under


class ResizedAxis(NamedTuple):
    """An axis of `size` that becomes one of `count`."""

    size: int
    count: int  # type: ignore[assignment]
    #: The scale is their quotient. They are integers, or else a float32 and 1.
    over: Any
    under: int = 1
    #: The part of it to take, from 0 to 1.
    start: float = 0
    end: float = 1

    @classmethod
    def to(cls, size: int, count: int) -> ResizedAxis:
        return cls(size, count, count, size) if size else cls(size, count, 1)

    @property
    def is_kept(self) -> bool:
        return (self.count, self.over, self.start, self.end) == (self.size, self.under, 0, 1)

    def places(self, rule: str, taps: int = 1) -> tuple[RowFormulas, Formula, Formula, Formula]:
        """A row for each result, its place in the input, the last place and the scale."""
        rows = RowFormulas((self.count, taps), [1], working(FLOAT64))
        at = rows.at(ir.reshape(arange(self.count, dtype=FLOAT64), (self.count, 1)))
        size, count, over, under, start, end = (
            rows.at(parameter(n, "size", FLOAT64)) for n in self
        )
        scale = over / under
        centred = (at + 0.5) / scale - 0.5
        match rule:
            case "half_pixel":
                place = centred
            case "half_pixel_symmetric":
                place = centred + size / 2 * (f.ONE - count / (size * scale))
            case "pytorch_half_pixel":
                place = f.where(f.greater(count, 1), centred, 0)
            case "tf_half_pixel_for_nn":
                place = centred + 0.5
            case "asymmetric":
                place = at / scale
            case "align_corners":
                place = at * (size - 1) / f.maximum(count - 1, 1)
            case "tf_crop_and_resize":
                share = f.where(f.greater(count, 1), at / (count - 1), 0.5)
                place = (start + share * (end - start)) * (size - 1)
            case _:
                raise BadValue(f"the coordinate_transformation_mode {rule!r} is unknown")
        return rows, rows.let(place), size - 1, scale

    def inside(self, rule: str) -> Array:
        """Whether each result lies within the input."""
        rows, place, last, _ = self.places(rule)
        is_inside = f.where(f.same(f.clip(place, 0, last), place), 1, 0)
        return rows.arrays(RowResult(is_inside, np.dtype(bool), False))[0]


class Method(NamedTuple):
    mode: str
    coordinates: str
    #: By default, down where an axis grows and up where it shrinks.
    rounding: str = ""
    antialias: bool = False
    excludes_outside: bool = False
    cubic: float = -0.75

    def nearest(self, line: ResizedAxis) -> Array:
        rows, place, last, _ = line.places(self.coordinates)
        rounding = _ROUNDINGS[self.rounding or ("floor" if line.over >= line.under else "ceil")]
        # The error of the scale must not tip a place that is meant to be on a border.
        error, border = 2.0 ** (-23 if type(line.over) is float else -48), rounded(place * 2) / 2
        is_apart = f.greater(abs(place - border), (abs(place) + 1) * error)
        index = f.clip(rounding(rows.let(f.where(is_apart, place, border))), 0, last)
        return ir.reshape(rows.arrays(RowResult(index, INT64, False))[0], [line.count])

    def taps(self, line: ResizedAxis, dtype: DType) -> Any:
        """The indices and the weights of each result. An index of -1 stands for a weight of 0."""
        reach = 2 if self.mode == "cubic" else 1
        if widens := self.antialias and line.over < line.under:
            reach = -(-reach * line.under // line.over)
            reach = int(reach) if type(reach) is float else reach
        ir.declare(line.count * reach * 64)
        rows, place, last, scale = line.places(self.coordinates, 2 * reach)
        place = rows.let(f.clip(place, -2, last + 2))
        index = f.floor(place) + rows.at(arange(2 * reach, 1 - reach, dtype=FLOAT64))
        gap = abs(index - place) * (scale if widens else 1)
        weight = f.maximum(f.ONE - gap, 0)
        if self.mode == "cubic":
            a = rows.at(parameter(self.cubic, "cubic_coefficient", FLOAT64))
            near, far = ((a + 2) * gap - a - 3) * gap**2 + 1, a * (gap - 1) * (gap - 2) ** 2
            weight = f.where(
                f.greater(f.ONE, gap), near, f.where(f.greater(f.term(2), gap), far, 0)
            )
        within = f.clip(index, 0, last)
        weight = f.where(f.same(within, index), weight, 0) if self.excludes_outside else weight
        total = rows.sum(weight)
        share = weight / rows.let(f.where(f.same(total, 0), 1, total))
        return rows.arrays(
            RowResult(f.where(f.same(weight, 0), -1, within), INT64), RowResult(share, dtype)
        )

    def whole_factor(self, line: ResizedAxis) -> int:
        """That for which `upsample` gives the same result, or 0."""
        if line.is_kept:
            return 1
        if self.mode == "nearest" and self.rounding in ("", "floor"):
            fits = self.coordinates in ("asymmetric", "tf_half_pixel_for_nn")
        else:
            is_rounded = self.mode == "nearest" and self.rounding != "ceil"
            fits = self.coordinates in _CENTRED and (is_rounded or self.mode == "linear")
        if not fits or line.count % line.size:
            return 0
        factor = ir.pin(line.count // line.size)
        return factor if line.over == factor * line.under else 0


def resample(x: Array, lines: Mapping[int, ResizedAxis], method: Method) -> Array:
    """Resize some axes. Integers that are interpolated give float64."""
    dtype = x.dtype if method.mode == "nearest" else inexact(x.dtype)
    every = [lines.get(axis, ResizedAxis(size, size, 1)) for axis, size in enumerate(x.shape)]
    if 0 in (shape := [line.count for line in every]):
        return ir.placeholder(shape, dtype)
    if 0 in x.shape:
        raise BadValue(f"x has shape {x.shape}, and an empty axis cannot be resized to {(*shape,)}")
    if any(isinstance(size, Symbolic) and not ir.varies(size) for size in (*shape, *x.shape)):
        return ir.placeholder(shape, dtype)  # Another library's tracer asks only for the shape.
    ir.declare(64 * sum(shape))
    changed = [axis for axis, line in enumerate(every) if not line.is_kept]
    if is_float(x.dtype) and 3 <= x.ndim <= 5 and changed and 0 not in changed:
        first = 1 if 1 in changed else 2
        if changed[-1] < first + x.ndim - 2:
            factors = [method.whole_factor(line) for line in every[first : first + x.ndim - 2]]
            layout: Any = "channels_last" if first == 1 else "channels_first"
            if all(factors):
                return upsample(x, factors, mode=method.mode, layout=layout)  # type: ignore[arg-type]
    changed.sort(key=lambda axis: every[axis].count >= every[axis].size)
    for axis in changed:
        if method.mode == "nearest":
            x = take(x, method.nearest(every[axis]), axis)
        else:
            indices, weights = method.taps(every[axis], exact := exact_dtype(x))
            options: Any = {"weights": weights, "dtype": dtype if axis == changed[-1] else exact}
            x = embedding_bag(x, indices, "sum", axis=axis, padding_idx=-1, **options)
    return x if x.dtype == dtype else pointwise(lambda x: x, {"x": x}, dtype)
