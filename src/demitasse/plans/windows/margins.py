"""Windows that reach into the padding of an image."""

from __future__ import annotations

import math

from demitasse.ir.geometry import Axis, Geometry, Interval
from demitasse.jit.sizes import all_positive
from demitasse.kernels.cpu.margins import Box, Transposed, flag_non_finite, resum_nans
from demitasse.kernels.cpu.tasks import Partition
from demitasse.plans.plan import Plan
from demitasse.plans.strided import Sizes, Strided, merged


def mend(
    plan: Plan,
    geometry: Geometry,
    sizes: Sizes,
    arrays: tuple[Strided, Strided, Strided | None, Strided],
    is_depthwise: bool,
) -> None:
    """After `x` was made from `y`, `w` and a bias.

    As products, one element of each phase has met all the weights, so only those are looked at.
    """
    y, w, bias, x = arrays
    elements, windows, taps = map(geometry.spatial, "xyk")
    pairs = zip(elements, geometry.axes, strict=True)
    firsts = {"n": 1} | {label: min(axis.stride, axis.size) for label, axis in pairs}
    probe, flag = w if is_depthwise else x, plan.flag()
    shape, (steps,) = merged(probe.order(), {**sizes, **firsts}, probe)
    plan.launch(flag_non_finite, 1, Box(probe.buffer, tuple(steps)), tuple(shape), flag)

    def box(array: Strided, *labels: str) -> Box:
        return Box(array.buffer, tuple(map(array.stride, labels)))

    job = Transposed(
        tuple([sizes[label] for label in "ngio"]),
        tuple([axis[:6] for axis in geometry.axes]),
        box(x, *"ngi", *elements),
        box(w, *"gio", *taps),
        box(y, *"ngo", *windows),
        box(bias or Strided.zeros(plan), *"gi"),
    )
    cut = Partition.of(math.prod(sizes[label] for label in [*"ngi", *elements]), 1 << 12)
    with plan.when(flag):
        plan.launch(resum_nans, cut.tasks, cut, job)


def windows(geometry: Geometry, images: Strided) -> Strided:
    """Padded images, by window and tap in place of element."""
    elements, strides = geometry.spatial("x"), {}
    for number, (axis, label) in enumerate(zip(geometry.axes, elements, strict=True)):
        images = images.at({label: -axis.before})
        strides[f"y{number}"] = axis.stride * images.stride(label)
        strides[f"k{number}"] = axis.dilation * images.stride(label)
    return images.without(elements).also(strides)


def margins(geometry: Geometry) -> dict[str, Interval]:
    """For each axis of the images, the elements that windows read; or nothing if none pads."""
    rooms = [room for a in geometry.axes for room in (a.reach.start, a.size - a.reach.stop)]
    if all_positive(*[room + 1 for room in rooms]):
        return {}
    return dict(zip(geometry.spatial("x"), map(_with_slack, geometry.axes), strict=True))


def _with_slack(axis: Axis) -> Interval:
    """To the end of the padding if that is near, so that a margin is as wide at every size."""
    slack = axis.size + axis.after - axis.reach.stop
    is_near = 0 <= slack < min(axis.stride, axis.kernel)
    return Interval(axis.reach.start, axis.reach.stop + slack) if is_near else axis.reach
