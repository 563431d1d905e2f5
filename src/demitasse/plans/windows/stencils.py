"""Plans for windows that stay within a channel: the order of the axes, the tile and the tasks."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, NamedTuple

from demitasse.ir.geometry import Axis, Geometry
from demitasse.ir.strides import contiguous_strides
from demitasse.jit.program import Private, aligned
from demitasse.jit.sizes import all_positive, exceeds, is_open, maximum, minimum, pin
from demitasse.jit.target import Target
from demitasse.jit.types import F32, F64, U8
from demitasse.jit.values import known
from demitasse.kernels.cpu import stencil
from demitasse.kernels.cpu.copy import Planes
from demitasse.kernels.cpu.stencil import Line, Stencil, StencilArray, StencilRule, Tap, Taps
from demitasse.kernels.cpu.tasks import Partition
from demitasse.plans.gemm import evenly
from demitasse.plans.plan import TASK_ELEMENTS, Plan
from demitasse.plans.strided import Sizes, Strided, copy, laid_out, merged, summed_parts, writable

#: The longest kernel and stride that are unrolled.
_MOST_TAPS, _MOST_STRIDE = 11, 4
#: An array of more than so many second-level caches is prefetched.
_NEAR = 8
#: A longer sum than this would gather too much error in float32.
_MOST_TERMS = 256


class _Labelled(NamedTuple):
    line: Line
    labels: Tap


def _plain(label: str, size: int) -> _Labelled:
    return _Labelled(Line(Taps(is_plain=True), size, size, 0), Tap("", label, ""))


def _windowed(number: int, axis: Axis, adjoint: bool) -> _Labelled:
    kernel = pin(axis.kernel)
    taps = Taps(kernel, pin(axis.stride), axis.dilation if kernel > 1 else 1, adjoint)
    x, y, k = (f"{side}{number}" for side in "xyk")
    if not adjoint:
        return _Labelled(Line(taps, axis.size, axis.count, -axis.before), Tap(x, y, k))
    origin, phase = axis.before // axis.stride, pin(axis.before % axis.stride)
    return _Labelled(Line(replace(taps, phase=phase), axis.count, axis.size, origin), Tap(y, x, k))


def _unrolls(axis: _Labelled) -> bool:
    taps = axis.line.taps
    return taps.kernel <= _MOST_TAPS and taps.stride <= _MOST_STRIDE and taps.dilation < 1 << 20


def _with_sure_sources(line: Line) -> Line:
    """If tiles can be whole, and the padding is the usual half of a window at most."""
    taps, (count, rest) = line.taps, divmod(known(line.targets), line.taps.steps[1])
    if taps.is_plain or is_open(count):
        return line
    sources = [link.source for link in taps.links(taps.windows)]
    margin = -(-(taps.kernel - 1) * taps.dilation // (2 * taps.steps[1]))
    sure = range(min(sources) + margin, max(sources) + 1 - margin)
    first, last = (line.corner(window)[0] for window in (0, count - taps.windows))
    rooms = -rest, count - taps.windows, first + sure.start, known(line.sources) - last - sure.stop
    fits = all_positive(*[room + 1 for room in rooms])
    return line._replace(taps=replace(taps, sure=sure)) if fits else line


def _is_narrow(target: Target, geometry: Geometry, sizes: Sizes, lanes: int) -> bool:
    """Short rows are mostly edges. With enough taps, it pays to move the channels last."""
    axes, last = geometry.axes, geometry.axes[-1]
    taps = math.prod(a.kernel for a in axes if a.kernel > a.stride)
    # Edges cost less where masks are free, unless most lanes would be idle.
    each = 4 + 6 * target.masks_freely * exceeds(4 * last.size, lanes)
    return maximum(last.size, last.count) == 1 or all_positive(
        sizes["g"] + 1 - lanes, taps - each * -(-last.count // lanes)
    )


def _turned_channels(
    plan: Plan, geometry: Geometry, sizes: Sizes, rule: StencilRule, arrays: Sequence[Strided]
) -> int:
    """How many channels a task should move last for itself, if its planes are narrow and small."""
    lanes, images = plan.target.lanes(rule.type), _images(geometry, arrays)
    if geometry.channels_last or not _is_narrow(plan.target, geometry, sizes, lanes):
        return 0
    has_taps = any(label in x.strides for x in images for label in geometry.spatial("k"))
    if has_taps or sizes.get("o", 1) > 1 or sizes["g"] % lanes:
        return 0
    runs = [merged(_pixel_labels(geometry, x), sizes, x) for x in images]
    if any(steps != [[x.buffer.type.size]] for x, (_, steps) in zip(images, runs, strict=True)):
        return 0
    pixels = [shape[0] for shape, _ in runs]
    room = plan.target.l2_bytes // 64 // maximum(*pixels)
    if not all_positive(minimum(*pixels) + 1 - lanes, 4 * room + 1 - lanes):
        return 0
    return next((n for n in (4 * lanes, 2 * lanes) if sizes["g"] % n == 0 and n <= room), lanes)


def _pixel_labels(geometry: Geometry, x: Strided) -> list[str]:
    return [label for side in "xy" for label in geometry.spatial(side) if label in x.strides]


def _images(geometry: Geometry, arrays: Sequence[Strided]) -> list[Strided]:
    return [x for x in arrays if "g" in x.strides and _pixel_labels(geometry, x)]


def _in_blocks(x: Strided, channels: int) -> Strided:
    """The label b counts blocks of so many channels, and g those within one."""
    return x.also({"b": channels * x.stride("g")}) if "g" in x.strides else x


class _Layout:
    """The axes of one stencil in the kernel's order, and its arrays as the kernel sees them."""

    def __init__(
        self,
        plan: Plan,
        geometry: Geometry,
        sizes: Sizes,
        adjoint: bool,
        rule: StencilRule,
        plain: Sequence[str],
        most_windows: int,
        whole_tiles: bool = False,
    ) -> None:
        self._plan, self._sizes, self._rule, self._geometry = plan, sizes, rule, geometry
        #: By the identity of their arrays.
        self.turned: dict[int, StencilArray] = {}
        spatial = [_windowed(n, axis, adjoint) for n, axis in enumerate(geometry.axes)]
        others = [_plain(label, sizes[label]) for label in plain if label != "g"]
        if "o" not in plain and (times := pin(sizes.get("o", 1))) > 1:  # To sum over.
            others.append(_Labelled(Line(Taps(times), times, 1, 0), Tap("o", "", "")))
        channels, lanes = _plain("g", sizes["g"]), plan.target.lanes(rule.type)
        is_planar = _unrolls(spatial[-1]) and (not geometry.channels_last or sizes["g"] == 1)
        if is_planar and not _is_narrow(plan.target, geometry, sizes, lanes):
            axes = [others[0], channels, *others[1:], *spatial]
        else:
            axes = [*others, *spatial, channels]
        row, lane = axes[-2:]
        if row.line.taps.is_plain or not _unrolls(row):
            axes.insert(-1, row := _plain("", 1))

        def tiled(axis: _Labelled, most: int) -> _Labelled:
            count = -(-known(axis.line.targets) // axis.line.taps.steps[1])
            if axis is lane:
                windows = pin(minimum(most, 1 << (count - 1).bit_length()))
            elif whole_tiles:
                windows = next(n for n in range(most, 0, -1) if count % n == 0)
            else:
                windows = most if is_open(count) else pin(evenly(count, most))
            taps = replace(axis.line.taps, windows=windows)
            return axis._replace(line=axis.line._replace(taps=taps))

        # Each target needs a register, and the code grows with the links.
        slots = row.line.taps.steps[1] * lane.line.taps.steps[1]
        links = row.line.taps.kernel * lane.line.taps.kernel
        most = min(most_windows, plan.target.registers // 2 // slots, 80 // links)
        is_plain = lane.line.taps.is_plain
        if rule.weight is not None and links <= (4 if is_plain else 9):  # These stay in registers.
            most = min(most, (plan.target.registers - links - (7 if is_plain else 3)) // slots)
        # A long tile shares more loads, but reads memory further out of order.
        if row.line.taps.steps[0] > 1:
            most = min(most, 2 if is_plain else 4)
        # With a stride there are few loads to share, and it is better to take whole cache lines.
        is_strided = is_plain and row.line.taps.stride > 1
        if is_strided and plan.target.vector_bytes < plan.target.cache_line:
            lanes *= 2 if sizes["g"] >= 2 * lanes else 1
            most = min(most, plan.target.registers // 4 // slots)
        self.axes = [*axes[:-2], tiled(row, max(most, 1)), tiled(lane, lanes)]

    @property
    def lines(self) -> tuple[Line, ...]:
        return tuple([axis.line for axis in self.axes])

    def tiles(self, axis: int) -> int:
        line = self.axes[axis].line
        return -(-known(line.targets) // (line.taps.windows * line.taps.steps[1]))

    def _steps(self, strides: Sizes) -> tuple[Tap, ...]:
        return tuple([Tap(*map(strides.get, axis.labels)) for axis in self.axes])

    def field(self, array: Strided) -> StencilArray:
        steps = self._steps(array.strides)
        extent = maximum(0, *[self._sizes[k] * abs(step) for k, step in array.strides.items()])
        is_far = exceeds(extent, _NEAR * self._plan.target.l2_bytes)
        if not (is_open(is_far) or is_far):
            return StencilArray(array.buffer, steps)
        # An array is walked in the order of its memory, except within a tile.
        taps = self.axes[-2].line.taps
        tiles = [abs(step or 0) * n for step, n in zip(steps[-2], taps.steps, strict=False)]
        return StencilArray(
            array.buffer, steps, is_far * maximum(maximum(*tiles) * taps.windows, 4096)
        )

    def turn(self, images: Sequence[Strided]) -> None:
        """Each task is to have its own copy of one block of each, with the channels last."""
        labels = [[*_pixel_labels(self._geometry, x), "g"] for x in images]
        shapes = [[self._sizes[label] for label in each] for each in labels]
        rooms = [
            aligned(math.prod(n) * x.buffer.type.size) for x, n in zip(images, shapes, strict=True)
        ]
        start, stride = self._plan.private(U8, sum(rooms))
        for x, order, shape, room in zip(images, labels, shapes, rooms, strict=True):
            own, strides = (
                Private(start.cast(x.buffer.type), stride),
                contiguous_strides(shape, x.buffer.type.size),
            )
            planes = Planes(x.buffer, tuple(map(x.stride, "nbg")), math.prod(shape[:-1]), own)
            self.turned[id(x)] = StencilArray(
                None, self._steps(dict(zip(order, strides, strict=True))), planes=planes
            )
            start = start.bytes_on(room)

    def _readable(self, array: Strided) -> Strided:
        """With consecutive lanes."""
        for label in self.axes[-1].labels[:2]:
            if label in array.strides and not array.is_consecutive(label, self._sizes):
                order = array.order(label)
                return laid_out(self._plan, array.buffer.type, order, self._sizes, array)
        return array

    def stencil(self, fields: Sequence[Strided], may_overlap: bool) -> Stencil:
        lane, labels = self.axes[-1].line, self._geometry.spatial("x")
        flat = contiguous_strides([self._sizes[label] for label in labels], 1)
        position = StencilArray(None, self._steps(dict(zip(labels, flat, strict=True))))
        (count, rest), loaded = divmod(known(lane.targets), lane.taps.steps[1]), lane.taps.loaded
        overlaps = may_overlap and all_positive(1 - rest, count + 1 - lane.taps.windows)
        first, last = (lane.corner(window)[0] for window in (0, count - lane.taps.windows))
        ragged = 0 if overlaps else rest + count % lane.taps.windows
        rooms = first + loaded.start, known(lane.sources) - last - loaded.stop, -ragged
        exact = all_positive(*[room + 1 for room in rooms])
        masked: Any = "none" if exact else "all" if self.tiles(-1) <= 2 else "edges"
        readable = tuple([self.turned.get(id(x)) or self.field(self._readable(x)) for x in fields])
        *outer, rows, _ = self.lines
        lines = *outer, _with_sure_sources(rows) if may_overlap else rows, lane
        return Stencil(lines, readable, position, self._rule, masked, overlaps)


def slide(
    plan: Plan,
    geometry: Geometry,
    sizes: Sizes,
    adjoint: bool,
    rule: StencilRule,
    fields: Sequence[Strided],
    results: Sequence[Strided],
) -> None:
    """Write a rule's fold at each window, or if `adjoint` at each element.

    Results after the first take the positions that `argmax` finds.
    The labels are those of the geometry, n and g, and optionally o for a channel multiplier.
    """
    if 0 in sizes.values():
        for result in results:
            copy(plan, sizes, Strided.zeros(plan), result)
        return
    geometry, starts = geometry.trimmed("k")
    fields, sizes = [field.at(starts) for field in fields], {**sizes, **geometry.sizes()}
    terms = math.prod(-(-a.kernel // a.stride) if adjoint else a.kernel for a in geometry.axes)
    if rule.type is F32 and rule.fold == "sum" and terms > _MOST_TERMS:
        rule = replace(rule, type=F64)
    if block := _turned_channels(plan, geometry, sizes, rule, [*fields, *results]):
        sizes |= {"b": sizes["g"] // block, "g": block}
        fields, results = ([_in_blocks(x, block) for x in each] for each in (fields, results))
    plain = [label for label in "nbgo" if label in results[0].strides]
    most = 2 if rule.term.is_costly else plan.target.registers // 8 if rule.fold == "argmax" else 8
    layout = _Layout(plan, geometry, sizes, adjoint, rule, plain, most)
    if block:
        layout.turn(_images(geometry, [*fields, *results]))
    s = layout.stencil(fields, may_overlap=True)
    row, lane = (line.taps for line in layout.lines[-2:])
    outer = layout.lines[:-2]
    taps = math.prod(line.taps.kernel for line in layout.lines)
    work = 16 * taps * row.windows * row.steps[1] * lane.steps[1]
    budget = max(4 * TASK_ELEMENTS // (work + 128), 1)
    items, row_tiles = math.prod(known(line.targets) for line in outer), layout.tiles(-2)
    if block:
        budget = items // (sizes["n"] * sizes["b"]) * row_tiles * layout.tiles(-1)
    tiles = Partition.of(layout.tiles(-1), budget)
    rows = Partition.of(row_tiles, budget // layout.tiles(-1))
    cuts = Partition.of(items, budget // (layout.tiles(-1) * row_tiles)), rows, tiles
    with ExitStack() as copies:
        last = layout.axes[-1].labels.target
        outputs = [
            layout.turned.get(id(array))
            or layout.field(copies.enter_context(writable(plan, None, last, sizes, array)))
            for array in results
        ]
        plan.launch(stencil.slide, math.prod(cut.tasks for cut in cuts), s, cuts, *outputs)


def correlate(
    plan: Plan,
    geometry: Geometry,
    sizes: Sizes,
    rule: StencilRule,
    fields: Sequence[Strided],
    out: Strided,
) -> None:
    """Fill `out`, which has labels for taps and channels, with the sum over all windows."""
    layout = _Layout(plan, geometry, sizes, False, rule, ["n", "g", "o"], 8, whole_tiles=True)
    rows = Partition.of(layout.tiles(-2), _MOST_TERMS // layout.lines[-2].taps.windows)
    apart = layout.lines[-1].taps.is_plain  # Otherwise a piece's tiles all go into one sum.
    tiles = Partition.of(
        layout.tiles(-1), 64 if apart else _MOST_TERMS // known(layout.lines[-2].targets)
    )
    units = math.prod(known(line.targets) for line in layout.lines[:-2]) * rows.tasks * tiles.tasks
    size = math.prod(sizes[label] for label in out.strides)
    elements = math.prod(sizes[label] for label in ["n", "g", "o", *geometry.spatial("y")])
    parts = minimum(2 * elements // TASK_ELEMENTS, 2 * plan.target.l2_bytes // (8 * size), 64)
    parts = 1 << maximum(parts, 1).bit_length() - 1
    cuts = Partition.of(units, -(-units // parts)), rows, tiles
    s = layout.stencil(fields, may_overlap=False)
    with summed_parts(plan, F64, "g", sizes, cuts[0].tasks, out) as each:
        plan.launch(
            stencil.correlate, cuts[0].tasks, s, cuts, layout.field(each.without(["part"])), size
        )
