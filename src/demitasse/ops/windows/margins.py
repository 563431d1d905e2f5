"""The plan that keeps an infinite weight out of the margins of a transposed convolution."""

from __future__ import annotations

import math

from demitasse.kernels.cpu.margins import Box, Transposed, flag_non_finite, resum_nans
from demitasse.kernels.cpu.tasks import Cut
from demitasse.ops.plan import Plan
from demitasse.ops.strided import Sizes, Strided, merged
from demitasse.ops.windows.geometry import Geometry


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
    cut = Cut.of(math.prod(sizes[label] for label in [*"ngi", *elements]), 1 << 12)
    with plan.when(flag):
        plan.launch(resum_nans, cut.tasks, cut, job)
