"""Windows that stay within a channel: pooling, upsampling, depthwise convolution, col2im.

Each *target* element folds a formula over the *sources* that its *taps* reach. In the adjoint of
a window, the sources are the windows that cover the target, so nothing is ever scattered.

Batch and channel axes are windows of one tap, so both layouts are one kernel. Lanes run along
the last axis. The axis before it is unrolled, so that neighbouring targets share their loads.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from demitasse.jit.builder import Kernel
from demitasse.jit.memory import Pointer
from demitasse.jit.shuffles import interleaved
from demitasse.jit.types import BOOL, I32, U32, U64, Type, VectorShape
from demitasse.jit.values import Int, KernelValue, accumulate, is_nan, join, maximum, minimum, where
from demitasse.kernels.cpu.copy import Planes
from demitasse.kernels.cpu.evaluate import evaluate
from demitasse.kernels.cpu.operands import Columns, each_run, unravel
from demitasse.kernels.cpu.reducers import ADD, LARGEST
from demitasse.kernels.cpu.tasks import Partition
from demitasse.kernels.formula import Formula


class Tap(NamedTuple):
    """A source, the target that it goes to, and the tap that takes it there."""

    source: Any
    target: Any
    tap: Any


@dataclass(frozen=True)
class Taps:
    """What is fixed at compile time about one axis."""

    kernel: int = 1
    stride: int = 1
    dilation: int = 1
    adjoint: bool = False
    #: In an adjoint, how far the first target is past the start of a window.
    phase: int = 0
    #: How many windows a tile takes.
    windows: int = 1
    #: Each target is its own source.
    is_plain: bool = False
    #: If set, the last tile of rows steps back over the one before, and these sources always exist.
    sure: range | None = None

    @property
    def steps(self) -> tuple[int, int]:
        """The sources, and the targets, from one window to the next."""
        return (1, self.stride) if self.adjoint else (self.stride, 1)

    def links(self, windows: int) -> list[Tap]:
        """Those of some consecutive windows, by rising source."""
        found = []
        for target, tap in itertools.product(range(windows * self.steps[1]), range(self.kernel)):
            if not self.adjoint:
                found.append(Tap(target * self.stride + tap * self.dilation, target, tap))
            elif (reach := target + self.phase - tap * self.dilation) % self.stride == 0:
                found.append(Tap(reach // self.stride, target, tap))
        return sorted(found)

    @property
    def loaded(self) -> range:
        """The sources that a tile loads if this is the last axis, which takes whole strides."""
        reach, step = [link.source for link in self.links(1)], self.steps[0]
        return range(min(reach), max(reach) // step * step + self.windows * step)


class Line(NamedTuple):
    taps: Taps
    sources: Int
    targets: Int
    #: Added to every source of a link.
    origin: Int

    def corner(self, window: Any) -> tuple[Any, Any]:
        """The first source and target of a window."""
        return window * self.taps.steps[0] + self.origin, window * self.taps.steps[1]


class StencilArray(NamedTuple):
    """An array, or without a pointer the offsets themselves."""

    pointer: Pointer | None
    #: For each axis, a `Tap` of the bytes that each coordinate moves by, or of None.
    steps: tuple[Tap, ...]
    #: For an array beyond the cache, how many bytes ahead to prefetch it, unless that is 0.
    ahead: Int | None = None
    #: In place of a pointer. The first two axes are then the images and the blocks of channels.
    planes: Planes | None = None

    def for_thread(self, k: Kernel) -> StencilArray:
        return self._replace(pointer=self.planes.own.mine(k)) if self.planes else self

    @property
    def has_sources(self) -> bool:
        return any(steps.source is not None for steps in self.steps)


@dataclass(frozen=True)
class StencilRule:
    type: Type
    term: Formula
    #: `copy` is a sum of one term, which keeps the sign of a zero.
    fold: Literal["sum", "copy", "max", "argmax"] = "sum"
    #: The number of a field that multiplies each term.
    weight: int | None = None
    #: The result, from the fields and then the fold.
    finish: Formula | None = None
    position_type: Type = I32


class Stencil(NamedTuple):
    lines: tuple[Line, ...]
    fields: tuple[StencilArray, ...]
    #: The flat spatial position, for `argmax` and `is_position`.
    position: StencilArray
    rule: StencilRule
    #: Which tiles may have lanes that are out of range.
    masked: Literal["none", "edges", "all"]
    #: The last tile of lanes steps back over the one before, as a masked store can be very slow.
    overlaps: bool

    def lanes_from(self, k: Kernel, tile: Int) -> tuple[KernelValue, KernelValue]:
        line = self.lines[-1]
        window, taps = k.value(tile * line.taps.windows), line.taps
        last = k.value(line.targets) // taps.steps[1] - taps.windows
        return line.corner(k.min(window, last) if self.overlaps else window)


def _moved(links: Sequence[Tap], steps: Sequence[Tap]) -> Any:
    pairs = zip(itertools.chain(*links), itertools.chain(*steps), strict=True)
    return sum(coordinate * step for coordinate, step in pairs if step is not None)


class _Tile:
    """Some windows of the last two axes, at one link of each other axis."""

    def __init__(
        self, k: Kernel, s: Stencil, outer: Sequence[Tap], row: Int, tile: Int, masked: bool
    ) -> None:
        self._k, self._s, self._outer, self._masked = k, s, outer, masked
        self._lanes = s.lines[-1].taps.windows
        rows = s.lines[-2]
        window = k.value(row * rows.taps.windows)
        if rows.taps.sure is not None:
            window = k.min(window, k.value(rows.targets) // rows.taps.steps[1] - rows.taps.windows)
        self._first = rows.corner(window), s.lanes_from(k, tile)
        self._known: dict[Any, KernelValue] = {}

    def links(self) -> list[tuple[Tap, Tap]]:
        rows, lanes = (line.taps for line in self._s.lines[-2:])
        pairs = itertools.product(rows.links(rows.windows), lanes.links(1))
        return sorted(pairs, key=lambda pair: (pair[0].source, pair[1].source))

    def _once(self, key: Any, make: Callable[[], KernelValue]) -> KernelValue:
        if key not in self._known:
            self._known[key] = make()
        return self._known[key]

    def _key(self, field: StencilArray, links: Sequence[Tap]) -> tuple[Any, ...]:
        """The coordinates that a field changes with."""
        steps, coordinates = itertools.chain(*field.steps[-2:]), itertools.chain(*links)
        return tuple(c if s is not None else None for s, c in zip(steps, coordinates, strict=True))

    def _offset(self, field: StencilArray, row: Tap, lane: Tap) -> KernelValue:
        """In bytes, without the source and the target of the last axis."""
        outer = self._k.value(_moved(self._outer, field.steps[:-2]))
        return self._within(field, row, lane) + outer

    def _within(self, field: StencilArray, row: Tap, lane: Tap) -> KernelValue:
        """The part of that which the last two axes give."""
        k, line, (source, target) = self._k, self._s.lines[-2], self._first[0]
        source, target = source + row.source, target + row.target
        if row.source not in (line.taps.sure or ()):
            source = maximum(k.min(source, line.sources - 1), 0)
        if line.taps.sure is None:
            target = k.min(target, line.targets - 1)
        return k.value(
            _moved([Tap(source, target, row.tap), Tap(0, 0, lane.tap)], field.steps[-2:])
        )

    def _inside(self, side: int, start: int, lanes: int, step: int = 1) -> KernelValue | None:
        """Which of some sources (side 0) or targets (side 1) of the last axis exist."""
        if not self._masked or (side == 1 and self._s.overlaps):
            return None
        k, line = self._k, self._s.lines[-1]
        first, size = self._first[1][side] + start, (line.sources, line.targets)[side]
        # In 32 bits, counted from the first lane that exists.
        reach = lanes * step
        low, high = (
            minimum(maximum(edge - first, 0), reach).to(I32) for edge in (k.value(0), size)
        )
        return (k.iota(VectorShape(lanes), I32) * step - low).view(U32) < (high - low).view(U32)

    def load(self, field: StencilArray, row: Tap, lane: Tap) -> KernelValue:
        return self._once(
            (id(field), self._key(field, (row, lane))), lambda: self._load(field, row, lane)
        )

    def _load(self, field: StencilArray, row: Tap, lane: Tap) -> KernelValue:
        k, offset, steps = self._k, self._offset(field, row, lane), field.steps[-1]
        side = 0 if steps.source is not None else 1 if steps.target is not None else None
        if field.pointer is None:
            type = self._s.rule.position_type
            if side is None:
                return offset.to(type)
            first, step = self._first[1][side] + int(lane[side]), self._s.lines[-1].taps.steps[side]
            return k.iota(VectorShape(self._lanes), type) * step + (offset + first).to(type)
        if side is None:
            return field.pointer.bytes_on(offset).load()
        step = self._s.lines[-1].taps.steps[side] if self._lanes > 1 else 1
        start, size = int(lane[side] - lane[side] % step), self._lanes * step
        mask = self._inside(side, start, size)
        # All the loads share one moving offset. A counter for each would not fit in registers.
        along = self._first[1][side] * field.pointer.type.size
        moving = self._once(
            id(field), lambda: k.opaque(along + _moved(self._outer, field.steps[:-2]))
        )
        pointer = field.pointer.bytes_on(self._within(field, row, lane)).bytes_on(moving)
        span = (pointer + start).load(VectorShape(size), mask)
        return span if step == 1 else span.shuffle(range(lane[side] - start, size, step))

    def prefetch(self, fields: Sequence[StencilArray]) -> None:
        """As many bytes as this tile adds, so that a row of tiles asks for memory in order."""
        for field in fields:
            if field.pointer is None or field.ahead is None:
                continue
            sides = [int(steps.source is None) for steps in field.steps[-2:]]
            rows, lanes = (
                line.taps.windows * line.taps.steps[side]
                for line, side in zip(self._s.lines[-2:], sides, strict=True)
            )
            corner = field.pointer.bytes_on(self._offset(field, Tap(0, 0, 0), Tap(0, 0, 0)))
            start = corner.bytes_on(field.ahead) + self._first[1][sides[1]] * rows
            with self._k.when((self._k.value(field.ahead) > 0) & self._is_first_reader(field)):
                for line in range(0, rows * lanes * start.type.size, start.target.cache_line):
                    start.bytes_on(line).prefetch(far=True)

    def _is_first_reader(self, field: StencilArray) -> KernelValue:
        """No earlier tile has been at the field's place on the other axes."""
        is_first = self._k.value(True, BOOL)
        for link, steps, line in zip(self._outer, field.steps, self._s.lines, strict=False):
            taps, tap = line.taps, self._k.value(link.tap)
            if steps.source is not None:
                is_first &= tap == 0 if taps.adjoint else tap >= taps.kernel - taps.stride
        return is_first

    def position(self, row: Tap, lane: Tap) -> KernelValue:
        return self.load(self._s.position, row, lane)

    def evaluate(self, formula: Formula, row: Tap, lane: Tap, *more: KernelValue) -> KernelValue:
        fields = self._s.fields
        return evaluate(
            self._k,
            formula,
            self._s.rule.type,
            lambda n: self.load(fields[n], row, lane) if n < len(fields) else more[0],
            lambda type: self.position(row, lane).to(type),
        )

    def among_sources(
        self, row: Tap, lane: Tap, value: KernelValue, otherwise: float
    ) -> KernelValue:
        """A value where the link's source exists."""
        rows, lanes = self._s.lines[-2:]
        inside = self._inside(0, lane.source, self._lanes, lanes.taps.steps[0])
        value = value if inside is None else where(inside, value, otherwise)
        if row.source in (rows.taps.sure or ()):
            return join([value])  # No longer a product, or it would round unlike a masked one.
        source = self._first[0][0] + row.source
        return where(source.view(U64) < self._k.value(rows.sources, U64), value, otherwise)

    def among_targets(self, value: KernelValue) -> KernelValue:
        inside = self._inside(1, 0, self._lanes)
        return value if inside is None else where(inside, value, 0)

    def term(self, row: Tap, lane: Tap, otherwise: float) -> KernelValue:
        term, fields = self._s.rule.term, self._s.fields
        used = [fields[n] for n in term.operands()]
        used += [self._s.position] * any(x.operation == "is_position" for x in term.parts())
        key = row.source, lane.source, *(self._key(field, (row, lane)) for field in used)
        return self._once(
            key, lambda: self.among_sources(row, lane, self.evaluate(term, row, lane), otherwise)
        )

    def store(
        self,
        field: StencilArray,
        row: int,
        values: Sequence[KernelValue],
        adds: bool = False,
        taps: tuple[int, ...] = (0, 0),
    ) -> None:
        """Write a row of the tile, given a vector for each target of a window."""
        k, offset = self._k, self._offset(field, Tap(0, row, taps[0]), Tap(0, 0, taps[1]))
        if field.pointer is None:
            raise TypeError("a field without memory cannot be written")
        pointer, mask = field.pointer.bytes_on(offset), None
        value = interleaved([value.spread(VectorShape(self._lanes)) for value in values])
        if field.steps[-1].target is None:
            value = value.across(operator.add)
        else:
            pointer, mask = pointer + self._first[1][1], self._inside(1, 0, value.form.lanes)
        rows = self._s.lines[-2]
        with k.when(rows.taps.sure is not None or self._first[0][1] + row < rows.targets):
            if adds:
                value = value.to(pointer.type) + pointer.load(value.form, mask)
            pointer.store(value, mask)


def _with_masks_if_needed(k: Kernel, s: Stencil, tile: Int, body: Callable[[bool], None]) -> None:
    if s.masked != "edges":
        body(s.masked == "all")
        return
    line = s.lines[-1]
    (source, target), loaded = s.lanes_from(k, tile), line.taps.loaded
    is_inside = (source + loaded.start >= 0) & (source + loaded.stop <= line.sources)
    with k.when(is_inside & (target + line.taps.windows * line.taps.steps[1] <= line.targets)):
        body(False)
    with k.otherwise():
        body(True)


@contextmanager
def _each_link(k: Kernel, line: Line, target: Int, backward: bool) -> Iterator[Tap]:
    """Loop over the links of one target of an axis that is not unrolled."""
    taps, target = line.taps, k.value(target)
    if taps.is_plain:
        yield Tap(target, target, 0)
        return
    skips = taps.adjoint and taps.dilation == 1
    first = (target + taps.phase) % taps.stride if skips else 0
    with k.range(first, taps.kernel, taps.stride if skips else 1) as tap:
        tap = taps.kernel - 1 - tap if backward else tap
        reach = target + taps.phase - tap * taps.dilation
        source = (
            reach // taps.stride if taps.adjoint else target * taps.stride + tap * taps.dilation
        )
        source += line.origin
        exists = source.view(U64) < k.value(line.sources, U64)
        with k.when(exists & (reach % taps.stride == 0) if taps.adjoint and not skips else exists):
            yield Tap(source, target, tap)


@contextmanager
def _outer_links(
    k: Kernel, s: Stencil, item: Sequence[Int], backward: bool = False
) -> Iterator[list[Tap]]:
    with ExitStack() as loops:
        pairs = zip(s.lines[:-2], item, strict=True)
        yield [loops.enter_context(_each_link(k, line, at, backward)) for line, at in pairs]


@contextmanager
def _each_tile(
    k: Kernel,
    s: Stencil,
    rows: tuple[KernelValue, KernelValue],
    tiles: tuple[KernelValue, KernelValue],
) -> Iterator[tuple[KernelValue, KernelValue]]:
    if s.masked == "all":  # Rows are short, and the masks can be made once for all of them.
        with k.range(*tiles) as tile, k.range(*rows) as row:
            yield row, tile
    else:
        with k.range(*rows) as row, k.range(*tiles) as tile:
            yield row, tile


def slide(
    k: Kernel,
    s: Stencil,
    cuts: tuple[Partition, Partition, Partition],
    *outputs: StencilArray,
) -> None:
    """The cuts are of the other axes together, and of the tiles of the last two.

    If arrays are `Planes`, a task is one block of one image.
    """
    s = s._replace(fields=tuple([field.for_thread(k) for field in s.fields]))
    out, *positions = [output.for_thread(k) for output in outputs]

    def turn(arrays: Sequence[StencilArray], back: bool) -> None:
        for planes in filter(None, [array.planes for array in arrays]):
            place = unravel(task, [line.targets for line in s.lines[:2]])
            planes.turn(k, place, s.lines[-1].targets, k.target.lanes(s.rule.type), back)

    with k.tasks() as task:
        turn(s.fields, back=False)
        numbers = unravel(task, [cut.shares for cut in cuts])
        items, rows, tiles = (cut.share(k, n) for cut, n in zip(cuts, numbers, strict=True))
        with k.range(*items) as number:
            item = unravel(number, [line.targets for line in s.lines[:-2]])
            with _each_tile(k, s, rows, tiles) as (row, tile):
                _with_masks_if_needed(
                    k, s, tile, lambda masked: _fold(k, s, item, row, tile, masked, out, positions)
                )
        turn([out, *positions], back=True)


def _fold(
    k: Kernel,
    s: Stencil,
    item: Sequence[Int],
    row: Int,
    tile: Int,
    masked: bool,
    out: StencilArray,
    positions: Sequence[StencilArray],
) -> None:
    rule, (rows, lanes) = s.rule, (line.taps for line in s.lines[-2:])
    monoid, seeks = LARGEST if "max" in rule.fold else ADD, rule.fold == "argmax"
    identity = -0.0 if rule.fold == "copy" else monoid.identity(rule.type)
    form = VectorShape(lanes.windows)
    slots = list(itertools.product(range(rows.windows * rows.steps[1]), range(lanes.steps[1])))
    totals = {slot: k.var(k.value(identity, rule.type).spread(form)) for slot in slots}
    firsts = {slot: k.var(k.value(0, rule.position_type).spread(form)) for slot in slots * seeks}
    # In going backward, each of several equals replaces the one after it.
    with _outer_links(k, s, item, backward=seeks) as outer:
        here = _Tile(k, s, outer, row, tile, masked)
        here.prefetch([field for field in s.fields if field.has_sources])
        for link in here.links()[:: -1 if seeks else 1]:
            slot, term = (link[0].target, link[1].target), here.term(*link, identity)
            total = totals[slot]
            if seeks:
                wins = here.among_sources(*link, (term >= total.value) | is_nan(term), False)
                total.value = where(wins, term, total.value)
                firsts[slot].value = where(wins, here.position(*link), firsts[slot].value)
            elif rule.weight is not None:
                weight = here.load(s.fields[rule.weight], *link).to(rule.type)
                total.value = accumulate(total.value, term * weight)
            else:
                total.value = monoid.step(total.value, term)

    here = _Tile(k, s, [Tap(at, at, 0) for at in item], row, tile, masked)
    here.prefetch([field for field in (*s.fields, out, *positions) if not field.has_sources])
    for r, group in itertools.groupby(slots, lambda slot: slot[0]):
        targets = [slot[1] for slot in group]
        values = [totals[r, t].value for t in targets]
        if rule.finish is not None:
            links = [(Tap(0, r, 0), Tap(0, t, 0)) for t in targets]
            values = [
                here.evaluate(rule.finish, *at, v) for at, v in zip(links, values, strict=True)
            ]
        here.store(out, r, values)
        for field in positions:
            here.store(field, r, [firsts[r, t].value for t in targets])


def correlate(
    k: Kernel,
    s: Stencil,
    cuts: tuple[Partition, Partition, Partition],
    out: StencilArray,
    size: Int,
) -> None:
    """For each tap, the sum of the term times the weight: the gradient of depthwise weights.

    Each task sums into its own `size` elements of `out`. The first cut shares out the other
    axes together with the pieces that the other two cuts make.
    """
    units, rows, tiles = cuts
    if out.pointer is None or s.rule.weight is None:
        raise TypeError("a correlation needs a weight and memory for its result")
    weights, zero = s.fields[s.rule.weight], k.value(0, s.rule.type)
    form, keeps_lanes = VectorShape(s.lines[-1].taps.windows), out.steps[-1].target is not None
    pairs = list(itertools.product(*(range(line.taps.kernel) for line in s.lines[-2:])))
    with k.tasks() as task:
        mine = out.pointer + task * size

        def clear(run: Columns) -> None:
            (mine + run.first).store(zero.spread(run.form))

        each_run(k, 0, size, form.lanes, clear)
        with k.range(*units.share(k, task)) as unit:
            sizes = [*(line.targets for line in s.lines[:-2]), rows.shares, tiles.shares]
            *item, band, strip = unravel(unit, sizes)
            start, stop = tiles.share(k, strip)
            apart = k.range(start, stop if keeps_lanes else start + 1)
            with apart as first, _outer_links(k, s, item) as outer:
                totals = {pair: k.var(zero.spread(form)) for pair in pairs}
                with k.range(first, first + 1 if keeps_lanes else stop) as tile:

                    def add(masked: bool) -> None:
                        with k.range(*rows.share(k, band)) as row:
                            here = _Tile(k, s, outer, row, tile, masked)
                            here.prefetch(s.fields)
                            for link in here.links():
                                total = totals[link[0].tap, link[1].tap]
                                term = here.among_targets(here.term(*link, 0))
                                weight = here.load(weights, *link).to(s.rule.type)
                                total.value = accumulate(total.value, term * weight)

                    _with_masks_if_needed(k, s, tile, add)
                here = _Tile(k, s, outer, 0, first, s.masked != "none")
                for pair, total in totals.items():
                    here.store(out._replace(pointer=mine), 0, [total.value], True, pair)
