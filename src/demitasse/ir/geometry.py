"""Where windows lie: `Window` as users give it, and `Geometry` for an input of a known size."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, NamedTuple, TypeAlias, get_args

import numpy as np

from demitasse.errors import BadValue, error_context
from demitasse.ir.arguments import choice, flag, integer, per_axis
from demitasse.ir.dtypes import DType
from demitasse.ir.spec import Shaped, Spec
from demitasse.jit.sizes import exceeds, maximum, pin

#: For each axis of an array, its label. A tuple splits it into several, the outermost first.
Labels: TypeAlias = Sequence[str | tuple[str, ...]]

PerAxis: TypeAlias = int | Sequence[int]
#: The sizes of a result, and margins, which may be nested in pairs. A new value traces nothing.
Counts: TypeAlias = int | Sequence[int]
Margins: TypeAlias = int | Sequence[int] | Sequence[Sequence[int]]
Factors: TypeAlias = float | Sequence[float]
PaddingName: TypeAlias = Literal["valid", "same", "same_lower", "same_centered", "causal"]
Padding: TypeAlias = PaddingName | int | Sequence[int] | Sequence[Sequence[int]]
Layout: TypeAlias = Literal[
    "channels_first", "channels_last", "NCW", "NWC", "NCHW", "NHWC", "NCDHW", "NDHWC"
]

PADDINGS = get_args(PaddingName)


class Interval(NamedTuple):
    """As a `range`, whose ends may be known only at run time."""

    start: int
    stop: int

    @property
    def size(self) -> int:
        return self.stop - self.start


class Axis(NamedTuple):
    """`count` windows over `size` elements: y reads `y * stride + tap * dilation - before`."""

    size: int
    count: int  # type: ignore[assignment]
    kernel: int
    stride: int
    dilation: int
    before: int
    after: int

    @property
    def reach(self) -> Interval:
        """From the first element that a window reads to the last."""
        extent = (self.count - 1) * self.stride + (self.kernel - 1) * self.dilation + 1
        return Interval(-self.before, extent - self.before)

    def live(self, side: str) -> Interval:
        """The taps (k) or the windows (y) from the first that may read an element to the last."""
        windows, taps = (self.count, self.stride), (self.kernel, self.dilation)
        (number, step), (others, other_step) = (taps, windows) if side == "k" else (windows, taps)
        # The guards of `min` and `max` nearly always hold, and leave the sizes as they were.
        first = max(0, -(((others - 1) * other_step - self.before) // step))
        stop = min(number, (self.size - 1 + self.before) // step + 1)
        first = min(first, number - 1)
        return Interval(first, max(stop, first + 1))

    def has_empty_window(self) -> bool:
        def is_empty(window: int) -> bool:
            start = window * self.stride - self.before
            if self.dilation == 1:
                return start + self.kernel <= 0 or start >= self.size or self.size <= 0
            tap = maximum(-(start // self.dilation), 0)
            return tap >= self.kernel or start + tap * self.dilation >= self.size

        # Between the first and the last, only a dilation that steps over the input can miss it.
        inner = range(pin(min(self.count, self.size + 1)) if self.dilation > self.size else 0)
        return self.count > 0 and any(map(is_empty, [0, self.count - 1, *inner]))


class Geometry(NamedTuple):
    """Its labels are x0, x1... for elements, y0, y1... for windows and k0, k1... for taps."""

    axes: tuple[Axis, ...]
    channels_last: bool

    @property
    def is_global(self) -> bool:
        """There is one window, and it is the whole image."""
        return all(
            a.count == 1 and a.kernel == a.size == a.reach.size and not a.before for a in self.axes
        )

    def trimmed(self, sides: str) -> tuple[Geometry, dict[str, int]]:
        """Without the taps (k) or windows (y) at either end that read only padding.

        Also gives where the labels now start. One of each always stays.
        """
        axes, starts = [], {}
        for number, axis in enumerate(self.axes):
            for side in sides:
                live, step = axis.live(side), axis.dilation if side == "k" else axis.stride
                axis = axis._replace(**{"kernel" if side == "k" else "count": live.size})
                axis = axis._replace(before=axis.before - live.start * step)
                starts[f"{side}{number}"] = live.start
            axes.append(axis)
        return self._replace(axes=tuple(axes)), starts

    def spatial(self, side: str) -> list[str]:
        return [f"{side}{axis}" for axis in range(len(self.axes))]

    def labels(self, side: str, channels: str | tuple[str, ...] = "g") -> Labels:
        """Those of a batch of images on the side `x` or `y`."""
        spatial = self.spatial(side)
        return ["n", *spatial, channels] if self.channels_last else ["n", channels, *spatial]

    def sizes(self) -> dict[str, int]:
        return {
            f"{side}{number}": size
            for number, axis in enumerate(self.axes)
            for side, size in zip("xyk", axis, strict=False)
        }

    def sizes_for(self, images: Shaped) -> dict[str, int]:
        """With n and g, from a batch of images on either side."""
        return self.sizes() | dict(zip("ng", self.batch_and_channels(images.shape), strict=True))

    def spec(self, side: str, images: Shaped, dtype: DType) -> Spec:
        """A batch on one side, with as many images and channels as another."""
        sizes = self.sizes_for(images)
        return Spec([sizes[str(label)] for label in self.labels(side)], dtype)

    def links(self, *counts: int) -> int:
        """The pairs of a window and a tap, times some counts of images and channels."""
        return math.prod([*counts, *(axis.count * axis.kernel for axis in self.axes)])

    def batch_and_channels(self, shape: Sequence[int]) -> tuple[int, int]:
        return shape[0], shape[-1 if self.channels_last else 1]


@dataclass(frozen=True)
class Window:
    """The geometry of a convolution, a transposed convolution or a pool.

    >>> window = dm.Window(3, stride=2, padding="same")
    >>> window.output_size((224, 15)), window.pads((224, 15))
    ((112, 8), ((0, 1), (1, 1)))

    The arguments mean what they do in `conv`, `conv_transpose` and `max_pool`, but `stride` is 1
    by default here, where a pool's is its kernel.
    """

    kernel: PerAxis
    _: KW_ONLY
    stride: PerAxis = 1
    padding: Padding = "valid"
    dilation: PerAxis = 1
    ceil_mode: bool = False
    transposed: bool = False
    output_padding: PerAxis = 0

    def __post_init__(self) -> None:
        for name in "kernel", "stride", "padding", "dilation", "output_padding":
            object.__setattr__(self, name, hashable(getattr(self, name)))
        given = self.kernel, self.stride, self.dilation, self.output_padding, self.padding
        with error_context("Window"):
            _options(self, next((len(each) for each in given if isinstance(each, tuple | list)), 1))

    def output_size(self, input_size: PerAxis) -> tuple[int, ...]:
        """The spatial sizes of the result, from those of the input."""
        with error_context("Window.output_size"):
            axes = axes_of(self, _input_size(input_size))
        return tuple([axis.size if self.transposed else axis.count for axis in axes])

    def pads(self, input_size: PerAxis) -> tuple[tuple[int, int], ...]:
        """The padding before and after each axis; if transposed, what is cropped from each end."""
        with error_context("Window.pads"):
            return tuple([(a.before, a.after) for a in axes_of(self, _input_size(input_size))])


Window.__module__ = "demitasse"  # Only now, as `dataclass` looks for KW_ONLY in the module.


def hashable(value: Any) -> Any:
    """Sequences as tuples, so that options can key a cache."""
    if type(value) is int or type(value) is str:
        return value
    if isinstance(value, np.ndarray) and value.size <= 6:
        value = value.tolist()
    if not isinstance(value, list | tuple | range) or len(value) > 6:
        return value
    # Within a tuple a cache would take 2.0 for 2. A list cannot be cached, and is checked afresh.
    is_exact = not any(isinstance(x, float | bool | np.floating) for x in value)
    return tuple(map(hashable, value)) if is_exact else list(value)


def _input_size(given: Any) -> tuple[int, ...]:
    given = hashable(given)
    return per_axis(given, "input_size", len(given) if isinstance(given, tuple) else 1, 0)


def _options(window: Window, rank: int) -> list[tuple[int, int, int, Any, int]]:
    """For each axis, the checked kernel, stride, dilation, padding and output padding."""
    kernels, strides, dilations = (
        per_axis(getattr(window, name), name, rank, 1) for name in ("kernel", "stride", "dilation")
    )
    extras = per_axis(window.output_padding, "output_padding", rank, 0)
    paddings, transposed = paddings_of(window.padding, rank), flag(window.transposed, "transposed")
    if any(extras) and (not transposed or isinstance(paddings[0], str)):
        rule = "goes only with a transposed window whose padding is valid or given in numbers"
        raise BadValue(f"output_padding is {window.output_padding}, but {rule}")
    if flag(window.ceil_mode, "ceil_mode") and transposed:
        raise BadValue("ceil_mode is True, but a transposed window has no such mode")
    return list(zip(kernels, strides, dilations, paddings, extras, strict=True))


def axes_of(window: Window, sizes: Sequence[int], subject: str = "the input") -> tuple[Axis, ...]:
    """For a transposed window, the axes of the convolution that it is the adjoint of."""
    transposed, ceil_mode, axes = window.transposed, bool(window.ceil_mode), []
    for number, (size, options) in enumerate(zip(sizes, _options(window, len(sizes)), strict=True)):
        kernel, stride, dilation, padding, extra = options
        extent = (kernel - 1) * dilation + 1
        if isinstance(padding, str):
            size = size * stride if transposed else size
            count, before, after = _named(padding, size, stride, extent)
            if transposed and padding == "causal":
                before, after = 0, extent - stride
        elif transposed:
            count, (before, after) = size, padding
            size = stride * (count - 1) + extent - before - after + extra
            if size < 1:
                raise BadValue(
                    f"spatial axis {number} of {subject} has size {count}, which with padding "
                    f"{padding} gives a result of size {size}"
                )
        else:
            before, after = padding
            # With ceil_mode the last window may overhang by less than a stride, even the only one.
            overhang = stride - 1 if ceil_mode and size + before > 0 else 0
            if (room := size + before + after - extent) < -overhang:
                raise BadValue(
                    f"the kernel spans {extent} on spatial axis {number}, but {subject} has size "
                    f"{size} there, {size + before + after} with padding"
                )
            count = room // stride + 1
            if ceil_mode and stride > 1:
                count += exceeds(room % stride, 0) * exceeds(size + before, count * stride)
        if maximum(size, count * stride, extent, before, -before, after, -after) >= 1 << 40:
            raise BadValue(f"the windows of spatial axis {number} reach too far for memory")
        axes.append(Axis(size, count, kernel, stride, dilation, before, after))
    return tuple(axes)


def _named(name: str, size: int, stride: int, extent: int) -> tuple[int, int, int]:
    count = -(-size // stride)
    total = (count - 1) * stride + extent - size
    if name == "causal":
        return count, extent - 1, 0
    if name == "same_centered":
        before = maximum(total, 0) // 2 - maximum(-total, 0) // 2
        return count, before, total - before
    total = total if extent >= stride else maximum(total, 0)
    before = (total + int(name == "same_lower")) // 2
    return count, before, total - before


def paddings_of(padding: Any, rank: int) -> list[str | tuple[int, int]]:
    if isinstance(padding, str):
        return [(0, 0) if choice(padding, "padding", PADDINGS) == "valid" else padding] * rank
    if not isinstance(padding, tuple | list) or (rank == 1 and len(padding) == 2):
        padding = (padding,) * rank
    pairs = [each if isinstance(each, tuple | list) else (each, each) for each in padding]
    if len(pairs) != rank or any(len(pair) != 2 for pair in pairs):
        rule = f"must be a name, an integer, or one or a pair for each of {rank} spatial axes"
        raise BadValue(f"padding is {padding}, but {rule}")
    return [(integer(a, "padding", 0), integer(b, "padding", 0)) for a, b in pairs]


def is_channels_last(layout: Any, rank: int, name: str, shape: Sequence[int]) -> bool:
    """Check a layout for an array with `rank` spatial axes."""
    if rank not in (1, 2, 3):
        rule = "must have a batch axis, a channel axis and 1 to 3 spatial axes"
        raise BadValue(f"{name} has shape {tuple(shape)}, but {rule}")
    if choice(layout, "layout", get_args(Layout))[0] == "N" and len(layout) != rank + 2:
        raise BadValue(f"layout is {layout}, but {name} has shape {tuple(shape)}")
    return bool(layout.endswith(("C", "last")))


def geometry_of(window: Window, shape: Sequence[int], layout: Any) -> Geometry:
    """For a batch of images called x."""
    last = is_channels_last(layout, len(shape) - 2, "x", shape)
    subject = f"x (shape {tuple(shape)}, {layout})"
    return Geometry(axes_of(window, shape[1:-1] if last else shape[2:], subject), last)
