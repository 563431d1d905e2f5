"""`Reduce`: the operator behind every segment, bag, back and padded reduction."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from demitasse import ir
from demitasse.errors import BadValue, brief
from demitasse.ir import arguments, dtypes
from demitasse.ir.containers import Packing, Sparse
from demitasse.ir.dtypes import DType
from demitasse.ir.primitive import Array, Arrays
from demitasse.ir.ragged import HAS_ROWS, WHOLE, Grouping, IndexBounds, Ragged
from demitasse.ir.spec import Cost, Spec, bytes_of, elements, total
from demitasse.jit.types import Type, type_of
from demitasse.kernels import formula as f
from demitasse.kernels.cpu import reducers
from demitasse.kernels.cpu.evaluate import Summand
from demitasse.kernels.cpu.operands import POSITION, SEGMENT
from demitasse.kernels.formula import Formula
from demitasse.plans.plan import Plan, Tensor
from demitasse.plans.segments import schedules
from demitasse.plans.segments.walks import Walker
from demitasse.primitives.segments import reductions
from demitasse.primitives.segments.gather_apply import SegmentFormulas, elementwise
from demitasse.primitives.segments.reductions import REDUCTIONS, ReducerOptions
from demitasse.primitives.segments.scratch import column_blocks


class Reduce(NamedTuple):
    """Inputs: data, weights, the three arrays of the grouping, and indices.

    One more may follow, which only the gradient reads: the positions of the first maxima or minima.
    """

    options: ReducerOptions
    grouping: Grouping
    axis: int
    span: int = 1
    #: An integer, or a float in hexadecimal, so that equal operators mean equal bits.
    fill: int | str | None = None
    dtype: DType | None = None
    #: What the caller calls the data.
    name: str = "data"
    packing: Packing | None = None
    padding_idx: int | None = None
    sparse_grad: bool = False

    def shapes(self, inputs: Arrays) -> Sequence[Spec]:
        ragged, weights = self.ragged(inputs), inputs[1]
        if weights is not None:
            self._check_weights(ragged, tuple(weights.shape))
        for positions in inputs[6:]:
            dtypes.require_integers(positions.dtype, "positions")
            if tuple(positions.shape) != (shape := ragged.reduced_shape):
                raise BadValue(
                    f"positions has shape {positions.shape}, but must have shape {shape}"
                )
        dtype = self.dtypes(inputs, ragged)[1]
        if self.fill is not None or dtype.kind == "u":
            self.empty_value(dtype)
        return [Spec(ragged.reduced_shape, dtype)]

    def cost(self, inputs: Arrays) -> Cost:
        (data, weights, *others), ragged = inputs, self.ragged(inputs)
        flops = (
            REDUCTIONS[self.options.reduce].flops + (weights is not None) + 2 * bool(self.packing)
        )
        rows = elements(ragged.shape, data.dtype.itemsize)
        if self.packing:
            rows = ragged.rows * self.packing.row_bytes
        return Cost(
            elements(ragged.shape, flops),
            total(0 if self.options.reduce == "count" else rows, bytes_of(weights, *others)),
            bytes_of(*self.shapes(inputs)),
            bytes_of(data) if ragged.links else 0,
        )

    def plan(self, plan: Plan, inputs: Arrays, outputs: Sequence[Tensor]) -> None:
        (data, weights), options, ragged = inputs[:2], self.options, self.ragged(inputs)
        walker, place = Walker(plan, ragged, structure_of(inputs)), place_of(ragged)
        if plan.keeps_outputs or walker.ids is not None:  # Rows may be visited late, or never.
            walker.check_links()
        weight = f.ONE if weights is None else walker.operand(weights, POSITION)
        if self.packing is None:
            terms = [walker.operand(data, place) * weight]
        else:
            codes, scale, low = walker.packed(data, place, self.packing)
            terms = [codes * (scale * weight), low * weight]

        reduction, (given, result) = REDUCTIONS[options.reduce], self.dtypes(inputs, ragged)
        is_weighted_mean = options.reduce == "mean" and weights is not None
        reducer = reducers.WeightedMean() if is_weighted_mean else reduction.kernel(options)
        type = reductions.working_type(options.reduce, given, result)
        if options.reduce == "prod" and not type.is_float:
            reducer = reducers.Prod()
        summand = Summand(
            tuple(terms), type, walker.position_type, weight if is_weighted_mean else None
        )
        is_free = self.fill is None and reduction.empty_is_free and not is_weighted_mean
        schedules.reduce_rows(
            walker, reducer, summand, outputs[0], None if is_free else self.empty_value(result)
        )

    def with_residual(self, inputs: Arrays, out: Any) -> Arrays | None:
        reduce, _, ties = self.options
        is_missing = reduce in ("max", "min") and ties == "first" and len(inputs) == 6
        if not (is_missing and dtypes.is_float(inputs[0].dtype)):
            return None
        (result,) = ir.apply(self, inputs, out)
        options, dtype = (
            ReducerOptions("arg" + reduce, 0, ties),
            dtypes.counting(self.ragged(inputs).rows),
        )
        op = self._replace(options=options, fill=None, dtype=dtypes.dtype_of(dtype))
        return result, *ir.apply(op, inputs)

    def vjp(self, inputs: Arrays, grads: Arrays, wanted: Sequence[bool]) -> Arrays:
        inputs, residuals = inputs[:6], inputs[6:]
        (data, weights), reduction = inputs[:2], REDUCTIONS[self.options.reduce]
        if (rule := reduction.slope) is None:
            if not self.sparse_grad:
                return ()
            none = elementwise(lambda: f.ZERO, [], Spec((0, *data.shape[1:]), data.dtype))
            return [Sparse(ir.integers([], "indices"), none, data.shape)]
        if weights is not None:
            return self._weighted_gradient(inputs, grads[0], wanted)
        if residuals:
            terms, x, g, firsts = self._terms(inputs, grads[0], *residuals)
            return [self._collected(terms, f.where(f.is_position(firsts), g, 0), x, data)]
        ragged, rows = self.ragged(inputs), None

        def of_columns(data: Array, grad: Array, bounds: Array) -> Array:
            nonlocal rows
            terms, x, g = self._terms((data, None, bounds, *inputs[3:]), grad)
            if not self.sparse_grad:
                return terms.collect(rule(terms, x, g, self.options), x)
            rows, values = terms.collect_rows(rule(terms, x, g, self.options), x)
            return values

        segments = ragged.rows if ragged.is_mostly_empty else ragged.segments
        each = reduction.statistics * segments * self.working_type(inputs, ragged).size
        results = [grads[0]] if self.sparse_grad else [grads[0], data]
        found = column_blocks(ragged, each, (data, grads[0], inputs[2]), results, of_columns)
        return [Sparse(rows, found, data.shape) if self.sparse_grad else found]

    def _weighted_gradient(self, inputs: Arrays, grad: Array, wanted: Sequence[bool]) -> Arrays:
        terms, x, g = self._terms(inputs, grad)
        w = terms.at(inputs[1], POSITION)
        of_data, of_weights = reductions.weighted_slopes(terms, x, w, g, self.options, wanted[1])
        found = terms.collect(of_weights, w) if wanted[1] else None
        return [self._collected(terms, of_data, x, inputs[0]) if wanted[0] else None, found]

    def _collected(self, terms: SegmentFormulas, slope: Formula, x: Formula, data: Array) -> Any:
        if self.sparse_grad:
            return Sparse(*terms.collect_rows(slope, x), data.shape)
        return terms.collect(slope, x)

    def _terms(self, inputs: Arrays, *like_result: Array) -> tuple[Any, ...]:
        """With the leaves for the data, and for arrays such as the result's gradient."""
        ragged = self.ragged(inputs)
        terms, place = (
            SegmentFormulas(ragged, structure_of(inputs), self.working_type(inputs, ragged)),
            SEGMENT,
        )
        if self.options.reduce != "sum":
            terms, place = terms.occupied()
        x = terms.at(inputs[0], place_of(ragged), self.packing)
        return terms, x, *[terms.at(array, place) for array in like_result]

    def working_type(self, inputs: Arrays, ragged: Ragged) -> Type:
        return reductions.working_type(self.options.reduce, *self.dtypes(inputs, ragged))

    def ragged(self, inputs: Arrays) -> Ragged:
        data, _, bounds, _, _, indices = inputs[:6]
        shape, name = tuple(data.shape), self.name
        if self.packing:
            shape = (shape[0], self.packing.width)
        axis = (
            self.axis if self.grouping.is_whole else arguments.axis_of(self.axis, len(shape), name)
        )
        if axis and (self.packing or self.sparse_grad):
            what = "quantized rows" if self.packing else "sparse_grad"
            raise BadValue(f"axis is {self.axis}, but must be 0 with {what}")
        if indices is None:
            return Ragged.checked(shape, axis, self.span, self.grouping, bounds, subject=name)
        dtypes.require_integers(indices.dtype, "indices")
        if len(indices.shape) != 1 and self.grouping.kind != "even":
            rule = f"must be 1-D with {self.grouping.kind}"
            raise BadValue(f"indices has shape {tuple(indices.shape)}, but {rule}")
        link = IndexBounds("indices", shape[axis], self.padding_idx, name + HAS_ROWS)
        shape = (*shape[:axis], math.prod(indices.shape), *shape[axis + 1 :])
        return Ragged.checked(shape, axis, 1, self.grouping, bounds, (link,), "indices")

    def _check_weights(self, ragged: Ragged, shape: tuple[int, ...]) -> None:
        if self.options.reduce not in ("sum", "mean"):
            raise BadValue(
                f"reduce is {self.options.reduce!r}, but weights go only with sum and mean"
            )
        if len(shape) == len(ragged.shape):
            fits = all(size in (1, full) for size, full in zip(shape, ragged.shape, strict=True))
        else:
            fits = shape == (ragged.rows,)
        if not fits:
            raise BadValue(
                f"weights has shape {shape}, but must have shape {(ragged.rows,)}, "
                f"or {ragged.shape} with any sizes set to 1"
            )

    def dtypes(self, inputs: Arrays, ragged: Ragged) -> tuple[DType, DType]:
        """Those of the terms, and of the result."""
        data, weights = inputs[:2]
        given = dtypes.FLOAT32 if self.packing else dtypes.real(data.dtype, self.name)
        if weights is not None:
            given = dtypes.promoted(given, dtypes.real(weights.dtype, "weights"))
        return given, reductions.result_dtype(
            self.options.reduce, given, self.dtype, ragged.rows, weights is not None
        )

    def empty_value(self, dtype: DType) -> float:
        """The value of an empty segment, as a word or a float that the dtype holds exactly."""
        fill = REDUCTIONS[self.options.reduce].empty if self.fill is None else self.fill
        value, type = float.fromhex(fill) if isinstance(fill, str) else fill, type_of(dtype)
        if type.is_float and (isinstance(value, float) or abs(value) < 1 << 1023):
            with np.errstate(over="ignore"):
                return float(np.float64(value).astype(dtype))
        if type.is_float or not (type.lowest <= value <= type.highest and value == int(value)):
            raise BadValue(
                f"fill_value is {brief(value)}, which a result of dtype {dtype} cannot hold"
            )
        return int(value) - (1 << 64 if value >= 1 << 63 else 0)


def structure_of(inputs: Arrays) -> Arrays:
    return inputs[2:5] if inputs[5] is None else inputs[2:6]


def place_of(ragged: Ragged) -> str:
    return "0" if ragged.links else POSITION


def over_axes(
    reduce: str, axis: int, span: int, ties: str = "first", dtype: DType | None = None
) -> Reduce:
    """For other operators: the reduction of `span` axes from `axis` on."""
    return Reduce(ReducerOptions(reduce, 0.0, ties), WHOLE, axis, span, None, dtype, "x")
