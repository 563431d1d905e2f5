"""`im2col` and its adjoint, `col2im`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from demitasse.errors import BadValue
from demitasse.kernels import formula as f
from demitasse.kernels.cpu.stencil import Rule
from demitasse.ops.arguments import per_axis
from demitasse.ops.dtypes import DType, real, widened, working
from demitasse.ops.operator import Array, ArrayLike, Arrays, Front
from demitasse.ops.plan import Plan, Tensor
from demitasse.ops.spec import Cost, Spec, bytes_of
from demitasse.ops.strided import Strided, copy, padded
from demitasse.ops.windows import stencils
from demitasse.ops.windows.geometry import (
    Geometry,
    Padding,
    PerAxis,
    Window,
    axes_of,
    geometry_of,
    hashable,
    is_channels_last,
)


def im2col(
    front: Front,
    /,
    x: ArrayLike,
    kernel: PerAxis,
    *,
    stride: PerAxis = 1,
    padding: Padding = "valid",
    dilation: PerAxis = 1,
    layout: str = "channels_first",
) -> Array:
    """The elements of every window, as `[batch, channels, kernel..., windows...]` in any layout.

    >>> dm.im2col([[[1, 2, 3]]], 2).tolist()
    [[[[1, 2], [2, 3]]]]
    """
    x = front.array(x, "x")
    window = Window(kernel, stride=stride, padding=padding, dilation=dilation)
    op = Columns(geometry_of(window, x.shape, layout), False, real(x.dtype, "x"))
    return front.apply(op, (x,))[0]


def col2im(
    front: Front,
    /,
    columns: ArrayLike,
    output_size: PerAxis,
    *,
    kernel: PerAxis | None = None,
    stride: PerAxis = 1,
    padding: Padding = "valid",
    dilation: PerAxis = 1,
    layout: str = "channels_first",
) -> Array:
    """The adjoint of `im2col`: images of the given spatial size, in which overlaps add.

    The columns tell the kernel; one that is given must agree.
    """
    columns = front.array(columns, "columns")
    shape = tuple(columns.shape)
    rank = 0 if len(shape) % 2 else len(shape) // 2 - 1
    if rank not in (1, 2, 3):
        rule = "must be [batch, channels, kernel..., windows...] for 1 to 3 spatial axes"
        raise BadValue(f"columns has shape {shape}, but {rule}")
    last = is_channels_last(layout, rank, "columns", shape)
    kernel = shape[2 : 2 + rank] if kernel is None else kernel
    window = Window(kernel, stride=stride, padding=padding, dilation=dilation)
    size = per_axis(hashable(output_size), "output_size", rank, 0)
    axes = axes_of(window, size, "output_size")
    if shape != (wanted := (*shape[:2], *(a.kernel for a in axes), *(a.count for a in axes))):
        raise BadValue(f"columns has shape {shape}, but output_size {size} needs {wanted}")
    op = Columns(Geometry(axes, last), True, widened(real(columns.dtype, "columns")))
    return front.apply(op, (columns,))[0]


def windows(geometry: Geometry, images: Strided) -> Strided:
    """Padded images, by window and tap in place of element."""
    elements, strides = geometry.spatial("x"), {}
    for number, (axis, label) in enumerate(zip(geometry.axes, elements, strict=True)):
        images = images.at({label: -axis.before})
        strides[f"y{number}"] = axis.stride * images.stride(label)
        strides[f"k{number}"] = axis.dilation * images.stride(label)
    return images.without(elements).also(strides)


def margins(geometry: Geometry) -> dict[str, range]:
    """For each axis of the images, the elements that windows read; or nothing if none pads."""
    if all(axis.reach.start >= 0 and axis.reach.stop <= axis.size for axis in geometry.axes):
        return {}
    return dict(zip(geometry.spatial("x"), (axis.reach for axis in geometry.axes), strict=True))


class Columns(NamedTuple):
    geometry: Geometry
    adjoint: bool
    dtype: DType

    def _sizes(self, given: Array) -> dict[str, int]:
        others = given.shape[:2] if self.adjoint else self.geometry.batch_and_channels(given.shape)
        return self.geometry.sizes() | dict(zip("ng", others, strict=True))

    @property
    def _labels(self) -> list[str]:
        return ["n", "g", *self.geometry.spatial("k"), *self.geometry.spatial("y")]

    def shapes(self, inputs: Arrays) -> Sequence[Spec]:
        sizes = self._sizes(inputs[0])
        labels = self.geometry.labels("x") if self.adjoint else self._labels
        return [Spec([sizes[str(label)] for label in labels], self.dtype)]

    def cost(self, inputs: Arrays) -> Cost:
        flops = math.prod(inputs[0].shape) * self.adjoint
        return Cost(flops, bytes_of(*inputs), bytes_of(*self.shapes(inputs)))

    def plan(self, plan: Plan, inputs: Arrays, outputs: Sequence[Tensor]) -> None:
        geometry, sizes = self.geometry, self._sizes(inputs[0])
        pair = (outputs[0], inputs[0]) if self.adjoint else (inputs[0], outputs[0])
        images = Strided.of(pair[0], geometry.labels("x"), sizes)
        columns = Strided.of(pair[1], self._labels, sizes)
        if self.adjoint:
            rule = Rule(working(self.dtype, inputs[0].dtype), f.operand(0))
            planar = geometry._replace(channels_last=False)
            stencils.slide(plan, planar, sizes, True, rule, [columns], [images])
        elif outputs[0].size:
            geometry, starts = geometry.trimmed("ky")
            if geometry != self.geometry:
                copy(plan, sizes, Strided.zeros(plan), columns)
            columns, sizes = columns.at(starts), sizes | geometry.sizes()
            if ranges := margins(geometry):
                order = ["n", "g", *geometry.spatial("x")]
                images = padded(plan, images.buffer.type, order, sizes, images, ranges)
            copy(plan, sizes, windows(geometry, images), columns)

    def gradient(
        self, front: Front, inputs: Arrays, grads: Arrays, wanted: Sequence[bool]
    ) -> Arrays:
        dtype = real(inputs[0].dtype, "an argument")
        return front.apply(self._replace(adjoint=not self.adjoint, dtype=dtype), grads)
