"""`GatherApplyReduce`: a formula at every position, kept there or reduced over segments.

Every gradient of a segment operator is a few contractions, and so is every gradient of a
contraction. `SegmentFormulas` is the notation that gradient rules are written in.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from demitasse import ir
from demitasse.ir.containers import Packing
from demitasse.ir.dtypes import DType, counting, dtype_of, is_float, real, working
from demitasse.ir.primitive import Array, Arrays
from demitasse.ir.ragged import Grouping, Ragged
from demitasse.ir.spec import Cost, Spec, bytes_of, elements
from demitasse.jit.sizes import maximum
from demitasse.jit.types import Type
from demitasse.kernels import formula as f
from demitasse.kernels.cpu import reducers
from demitasse.kernels.cpu.evaluate import Summand
from demitasse.kernels.cpu.operands import POSITION, SEGMENT
from demitasse.kernels.formula import ZERO, Formula
from demitasse.plans.epilogues import spread
from demitasse.plans.plan import Plan, Tensor
from demitasse.plans.segments import schedules
from demitasse.plans.segments.walks import Walker
from demitasse.primitives.segments.sorting import DistinctRows, labels_of, without_gaps

_REDUCERS: dict[str, reducers.Reducer] = {
    "sum": reducers.Sum(),
    "mean": reducers.Mean(),
    "count": reducers.Count(),
    "prod": reducers.ScaledProduct(),
    "max": reducers.Max(),
    "min": reducers.Min(),
    "argmax": reducers.ArgBest(largest=True),
    "argmin": reducers.ArgBest(largest=False),
}


class Source(NamedTuple):
    """Where an operand's row for a position is: `SEGMENT`, `POSITION`, or a link's number."""

    place: str
    packing: Packing | None = None


class GatherApplyReduce(NamedTuple):
    """Inputs: one array for each source, then the arrays of `ragged`."""

    formula: Formula
    sources: tuple[Source, ...]
    ragged: Ragged
    type: Type
    #: How segments are reduced, or None to keep a row for each position.
    reducer: str | None
    out: Spec
    #: The result of an empty segment, if it is not the reducer's own.
    fill: float | None = None

    def shapes(self, inputs: Arrays) -> Sequence[Spec]:
        return [self.out]

    def cost(self, inputs: Arrays) -> Cost:
        steps = len(self.formula.steps()) + (self.reducer is not None)
        read = bytes_of(*inputs[len(self.sources) :]) or 0
        for array, (place, _) in zip(inputs, self.sources, strict=False):
            size, is_gathered = bytes_of(array) or 0, place not in (SEGMENT, POSITION)
            read += (
                size * self.ragged.rows // maximum(array.shape[self.ragged.axis], 1)
                if is_gathered
                else size
            )
        return Cost(elements(self.ragged.shape, steps), read, bytes_of(self.out))

    def plan(self, plan: Plan, inputs: Arrays, outputs: Sequence[Tensor]) -> None:
        walker = Walker(plan, self.ragged, inputs[len(self.sources) :])
        operands = {}
        for number, (tensor, (place, packing)) in enumerate(
            zip(inputs, self.sources, strict=False)
        ):
            if packing is None:
                operands[number] = walker.operand(tensor, place)
            else:
                codes, scale, low = walker.packed(tensor, place, packing)
                operands[number] = codes * scale + low
        formula = self.formula.replace(operands)
        if self.reducer is None:
            schedules.spread_rows(walker, formula, self.type, outputs[0])
        else:
            summand = Summand((formula,), self.type, walker.position_type)
            schedules.reduce_rows(walker, _REDUCERS[self.reducer], summand, outputs[0], self.fill)

    def vjp(self, inputs: Arrays, grads: Arrays, wanted: Sequence[bool]) -> Arrays:
        if not is_float(self.out.dtype):
            return ()
        terms = SegmentFormulas(self.ragged, inputs[len(self.sources) :], self.type)
        leaves = [terms.at(x, *source) for x, source in zip(inputs, self.sources, strict=False)]
        slope = terms.at(grads[0], SEGMENT if self.reducer else POSITION)
        if self.reducer == "prod":
            slope *= terms.product_of_others(self.formula)
        elif self.reducer not in (None, "sum"):  # The others are used only as constants.
            return ()
        return [
            terms.collect(slope * f.derivative(self.formula, leaf), leaf) if want else None
            for leaf, want in zip(leaves, wanted, strict=False)
        ]


@dataclass(frozen=True)
class Elementwise:
    """A formula of inputs that have the result's rank, and broadcast to it."""

    formula: Formula
    type: Type
    out: Spec

    def shapes(self, inputs: Arrays) -> Sequence[Spec]:
        return [self.out]

    def cost(self, inputs: Arrays) -> Cost:
        flops = elements(self.out.shape, len(self.formula.steps()))
        return Cost(flops, bytes_of(*inputs), bytes_of(self.out))

    def plan(self, plan: Plan, inputs: Arrays, outputs: Sequence[Tensor]) -> None:
        spread(plan, self.formula, self.type, inputs, outputs[0])

    def vjp(self, inputs: Arrays, grads: Arrays, wanted: Sequence[bool]) -> Arrays:
        return self.general(len(inputs)).vjp([*inputs, None, None, None], grads, wanted)

    def general(self, operands: int) -> GatherApplyReduce:
        """The same, for inputs that end with three absent ones."""
        ragged = Ragged(tuple(self.out.shape), 0, 0, Grouping("whole", 1))  # type: ignore[arg-type]
        sources = (Source(POSITION),) * operands
        return GatherApplyReduce(self.formula, sources, ragged, self.type, None, self.out)


class SegmentFormulas:
    """Formulas over some arrays, on one arrangement of rows."""

    def __init__(self, ragged: Ragged, structure: Arrays, type: Type) -> None:
        self._ragged, self._structure, self._type = ragged, structure, type
        self._arrays: list[Array] = []
        self._sources: list[Source] = []

    def occupied(self) -> tuple[SegmentFormulas, str]:
        """New terms that keep nothing for most empty segments, and the place of the segments."""
        ragged = self._ragged
        if not ragged.is_mostly_empty:
            return self, SEGMENT
        ids = labels_of(ragged, self._structure)
        grouping, arrays = without_gaps(ragged, ids)
        closed = ragged._replace(grouping=grouping, links=(*ragged.links, ragged.id_link))
        structure = [*arrays, *self._structure[3:], ids]
        return SegmentFormulas(closed, structure, self._type), str(len(ragged.links))

    def at(self, array: Array, place: str, packing: Packing | None = None) -> Formula:
        """An array's row for each position."""
        self._arrays.append(array)
        self._sources.append(Source(place, packing))
        return f.operand(len(self._arrays) - 1)

    def number(self, value: float) -> Formula:
        """Any but 0 and 1 is an operand, so that a new one needs no new kernel."""
        if value in (0, 1):
            return f.term(value)
        shape = (1,) * len(self._ragged.shape)
        return self.at(ir.constant(np.full(shape, value, dtype_of(self._type))), POSITION)

    def reduce(self, formula: Formula, reducer: str = "sum") -> Formula:
        """For each position, the reduction of a formula over its segment."""
        ragged = self._narrowed(formula)
        counts = reducer in ("count", "argmax", "argmin")
        dtype = dtype_of(counting(ragged.rows) if counts else self._type)
        return self.at(
            self._contract(formula, ragged, reducer, ragged.reduced_shape, dtype), SEGMENT
        )

    def count(self) -> Formula:
        return self.reduce(f.ONE, "count")

    def product_of_others(self, x: Formula) -> Formula:
        """For each position, the product of the rest of its segment.

        Dividing the whole product by `x` would fail at zero and infinity, so those are set aside,
        and where the whole leaves the range, so there it is found from logarithms.
        """
        is_zero, is_finite = f.same(x, 0), f.is_finite(x)
        ordinary = f.where(is_zero, 1, f.where(is_finite, x, 1))
        product, size = self.reduce(ordinary, "prod"), f.log(abs(ordinary))
        sign = f.stop_gradient(self.reduce(f.sign(ordinary), "prod") * f.sign(ordinary))
        is_in_range = f.same(f.clip(abs(product), 1e-300, 1e300), abs(product))
        others = f.where(is_in_range, product / ordinary, sign * f.exp(self.reduce(size) - size))

        own_infinity = f.where(is_finite, 1, x)
        is_lone = f.same(self.reduce(f.where(is_finite, 0, 1)), f.where(is_finite, 0, 1))
        own_sign = f.where(f.greater(own_infinity, 0), 1, -1)
        infinity = f.stop_gradient(
            f.where(is_lone, 1, self.reduce(own_infinity, "prod") * own_sign)
        )

        zero = f.where(is_zero, x, 0)
        other_zeros = self.reduce(f.where(is_zero, 1, 0)) - f.where(is_zero, 1, 0)
        # The one other zero stays in as a factor, so that second derivatives see it.
        factor = f.where(f.same(other_zeros, 1), self.reduce(zero) - zero, 0)
        vanishing = f.clip(others, -1e308, 1e308) * factor
        return f.where(f.same(other_zeros, 0), others, vanishing) * infinity

    def spread(self, formula: Formula, dtype: DType) -> Array:
        """A formula as an array, with a row for each position."""
        return self._contract(formula, self._ragged, None, self._ragged.shape, dtype)

    def collect_rows(self, formula: Formula, leaf: Formula) -> tuple[Array, Array]:
        """As `collect` for a gathered table: the rows that were read, and the sum for each."""
        number = int(leaf.number)
        turned, rows = self._turned(int(self._sources[number].place), sparse=True)
        ragged, dtype = turned._ragged, real(self._arrays[number].dtype, "an argument")
        return rows, turned._contract(formula, ragged, "sum", ragged.reduced_shape, dtype)

    def collect(self, formula: Formula, leaf: Formula) -> Array | None:
        """Sum a formula into an array like a leaf's: each term goes where the leaf was read."""
        if formula == ZERO:
            return None
        like, (place, _) = self._arrays[int(leaf.number)], self._sources[int(leaf.number)]
        ragged, shape, dtype = self._ragged, tuple(like.shape), real(like.dtype, "an argument")
        if place not in (SEGMENT, POSITION):
            return self._turned(int(place), sparse=False)[0].collect(formula, leaf)
        span = slice(ragged.axis, ragged.axis + ragged.span)
        if place == POSITION and (
            len(shape) != len(ragged.shape) or shape[span] == ragged.row_shape
        ):
            return self._contract(formula, ragged, None, shape, dtype)
        # The leaf is shared by a segment's rows, or broadcast over rows: so a sum is the lesser.
        if place == SEGMENT or all(size == 1 for size in shape[span]):
            reducer, partial = "sum", ragged.reduced_shape
        else:
            reducer, partial = None, (*shape[: span.start], *ragged.row_shape, *shape[span.stop :])
        one_row = ragged.with_rows([1] * ragged.span)
        is_final = (partial if len(partial) == len(shape) else one_row) == shape
        exact = dtype if is_final else dtype_of(self._type)
        total = self._contract(formula, ragged, reducer, partial, exact)
        if len(partial) < len(shape):
            total = ir.reshape(total, one_row)
        return sum_to(total, shape, dtype)

    def _contract(
        self, formula: Formula, ragged: Ragged, reducer: str | None, shape: Any, dtype: DType
    ) -> Array:
        used = sorted(formula.operands())
        formula = formula.replace({old: f.operand(new) for new, old in enumerate(used)})
        sources = tuple([self._sources[number] for number in used])
        # A link that gives no row and skips none would only be read to be checked again.
        places, links = {source.place for source in sources}, ragged.links
        kept = [n for n, link in enumerate(links) if str(n) in places or link.skip is not None]
        moves = {str(old): str(new) for new, old in enumerate(kept)}
        sources = tuple([Source(moves.get(place, place), packing) for place, packing in sources])
        ragged = ragged._replace(links=tuple([links[n] for n in kept]))
        structure = [*self._structure[:3], *[self._structure[3 + n] for n in kept]]
        arrays, out = [self._arrays[n] for n in used], Spec(shape, dtype)
        is_plain = (reducer, ragged.span, ragged.links) == (None, 0, ()) and all(
            x is None for x in structure
        )
        is_plain = is_plain and set(sources) <= {Source(POSITION)} and ragged.shape == out.shape
        if is_plain and all(len(x.shape) == len(shape) for x in arrays):
            return ir.apply(Elementwise(formula, self._type, out), arrays)[0]
        op = GatherApplyReduce(formula, sources, ragged, self._type, reducer, out)
        return ir.apply(op, [*arrays, *structure])[0]

    def _narrowed(self, formula: Formula) -> Ragged:
        """The same rows, with size 1 in each axis along which a formula cannot change."""
        ragged, varies = self._ragged, [False] * len(self._ragged.kept)
        if ragged.grouping.is_whole and self._structure[0] is not None:
            varies = [ragged.grouping.kind == "whole" or a == 0 for a in range(len(varies))]
        for number in formula.operands():
            kept = tuple(self._arrays[number].shape)
            if not (self._sources[number].place == SEGMENT and ragged.grouping.is_whole):
                if len(kept) != len(ragged.shape):
                    continue
                kept = kept[: ragged.axis] + kept[ragged.axis + ragged.span :]
            varies = [v or size != 1 for v, size in zip(varies, kept, strict=True)]
        kept = tuple([size if v else 1 for size, v in zip(ragged.kept, varies, strict=True)])
        return ragged._replace(
            shape=(*kept[: ragged.axis], *ragged.row_shape, *kept[ragged.axis :])
        )

    def _turned(self, number: int, sparse: bool) -> tuple[SegmentFormulas, Array | None]:
        """The same terms, grouped by the rows that a link names; the segments become a link.

        If `sparse`, only the rows that it does name are segments, and these are given too.
        """
        ragged = self._ragged
        ids, lookups = labels_of(ragged, self._structure), list(self._structure[3:])
        link, links, rows = ragged.links[number], list(ragged.links), None
        if sparse:
            veto = None if ragged.grouping.ignore_id is None else ids
            distinct = DistinctRows(link, ragged.id_link)
            rows, offsets, order, count = ir.apply(distinct, (lookups[number], veto))
            (count,) = ir.read_sizes(count)
            rows, offsets = ir.first(rows, count), ir.first(offsets, count + 1)
            grouping, structure = Grouping("segments", rows.shape[0]), [None, offsets, order]
            moves = {SEGMENT: str(len(links))}
            links.append(ragged.id_link)
            lookups.append(ids)
        else:
            grouping, structure = (
                Grouping("ids", link.bound, link.skip),
                [lookups[number], None, None],
            )
            moves = {SEGMENT: str(number), str(number): SEGMENT}
            links[number], lookups[number] = ragged.id_link, ids
        ragged = ragged._replace(
            grouping=grouping, links=tuple(links), ids_as=None if sparse else link
        )
        turned = SegmentFormulas(ragged, [*structure, *lookups], self._type)
        for array, (place, packing) in zip(self._arrays, self._sources, strict=True):
            turned.at(array, moves.get(place, place), packing)
        return turned, rows


def _over_axes(shape: Sequence[int], axis: int, span: int, type: Type) -> SegmentFormulas:
    ragged = Ragged(tuple(shape), axis, span, Grouping("whole", 1))
    return SegmentFormulas(ragged, (None, None, None), type)


def elementwise(function: Callable[..., Formula], arrays: Arrays, like: Array) -> Array:
    """A formula of arrays of one shape, in the shape and dtype of `like`."""
    dtype = real(like.dtype, "an argument")
    terms = _over_axes(like.shape, 0, 0, working(dtype, *(a.dtype for a in arrays)))
    return terms.spread(function(*(terms.at(array, POSITION) for array in arrays)), dtype)


def sum_over(
    function: Callable[..., Formula],
    arrays: Arrays,
    shape: Sequence[int],
    axis: int,
    span: int,
    dtype: DType,
    reducer: str = "sum",
) -> Array:
    """A formula of arrays that broadcast to `shape`, summed over `span` axes from `axis` on."""
    terms = _over_axes(shape, axis, span, working(dtype, *(a.dtype for a in arrays)))
    formula, ragged = function(*(terms.at(array, POSITION) for array in arrays)), terms._ragged
    return terms._contract(formula, ragged, reducer, ragged.kept, dtype)


def without_axes(shape: Sequence[int], axes: Collection[int]) -> tuple[int, ...]:
    """The shape that a reduction leaves."""
    return tuple([1 if axis in axes else size for axis, size in enumerate(shape)])


def runs_of(shape: Sequence[int], axes: Collection[int]) -> list[range]:
    """Ranges of neighbouring axes to reduce together, the one that shrinks the array most first."""
    sized = [axis for axis, size in enumerate(shape) if size != 1]
    groups = [
        list(g) for is_reduced, g in itertools.groupby(sized, axes.__contains__) if is_reduced
    ]
    runs = [range(group[0], group[-1] + 1) for group in groups]
    return sorted(runs, key=lambda run: -math.prod(shape[run.start : run.stop]))


def reduce_over(
    function: Callable[..., Formula],
    arrays: Arrays,
    shape: Sequence[int],
    axes: Collection[int],
    dtype: DType,
    reducer: str = "sum",
) -> Array:
    """As `sum_over`, for any axes, which stay with size 1."""
    if not (runs := runs_of(shape, axes)):
        return elementwise(function, arrays, Spec(shape, dtype))
    for run in runs:
        kind = dtype if run == runs[-1] else dtype_of(working(dtype))
        total = sum_over(function, arrays, shape, run.start, len(run), kind, reducer)
        shape, function = without_axes(shape, run), lambda x: x
        arrays = [ir.reshape(total, shape)]
    return arrays[0]


def sum_to(array: Array, shape: tuple[int, ...], dtype: DType) -> Array:
    """Sum over the axes in which `shape` has size 1: the gradient of a broadcast."""
    axes = [axis for axis, size in enumerate(array.shape) if size != shape[axis]]
    for axis in axes:
        kind = dtype if axis == axes[-1] else array.dtype
        total = sum_over(lambda x: x, [array], array.shape, axis, 1, kind)
        array = ir.reshape(total, (*array.shape[:axis], 1, *array.shape[axis + 1 :]))
    return array
