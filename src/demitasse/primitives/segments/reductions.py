"""The twelve reductions: for each, its kernel, dtypes, value when empty, cost and slope."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Literal, NamedTuple, TypeAlias, get_args

import numpy as np

from demitasse.errors import BadType
from demitasse.ir.dtypes import INT64, DType, inexact, is_float, widened, working
from demitasse.jit.types import F64, Type, type_of
from demitasse.kernels import formula as f
from demitasse.kernels.cpu import reducers
from demitasse.kernels.formula import Formula
from demitasse.primitives.segments.gather_apply import SegmentFormulas

Ties: TypeAlias = Literal["first", "split", "all"]
TIES = get_args(Ties)


class ReducerOptions(NamedTuple):
    reduce: str
    ddof: float
    ties: str


# Slopes: each row's gradient, from the terms of the rows `x` and of their segment's gradient `g`.


def _sum(terms: SegmentFormulas, x: Formula, g: Formula, options: ReducerOptions) -> Formula:
    return g


def _mean(terms: SegmentFormulas, x: Formula, g: Formula, options: ReducerOptions) -> Formula:
    return g * (1 / terms.count())


def _extreme(terms: SegmentFormulas, x: Formula, g: Formula, options: ReducerOptions) -> Formula:
    if options.ties == "first":
        return f.where(f.is_position(terms.reduce(x, "arg" + options.reduce)), g, 0)
    wins = f.same(x, terms.reduce(x, options.reduce))
    share = g if options.ties == "all" else g / terms.reduce(f.where(wins, 1, 0))
    return f.where(wins, share, 0)


def _product(terms: SegmentFormulas, x: Formula, g: Formula, options: ReducerOptions) -> Formula:
    return g * terms.product_of_others(x)


def _log_sum_exp(
    terms: SegmentFormulas, x: Formula, g: Formula, options: ReducerOptions
) -> Formula:
    peak = terms.reduce(x, "max")
    share = f.exp_below(x, peak)
    return f.where(f.same(peak, -math.inf), 0, g / terms.reduce(share) * share)


def _spread(terms: SegmentFormulas, x: Formula, g: Formula, options: ReducerOptions) -> Formula:
    count = terms.count()
    rough = x - f.stop_gradient(terms.reduce(x) / count)
    deviation = rough - terms.reduce(rough) / count  # The second mean is the first one's error.
    freedom = count - terms.number(options.ddof)
    if options.reduce == "var":
        slope = g * deviation * (2 / freedom)
    else:
        squares = terms.reduce(deviation * deviation)
        slope = f.where(f.same(squares, 0), 0, g * deviation / f.sqrt(squares * freedom))
    return f.where(f.greater(freedom, 0), slope, 0)


def weighted_slopes(
    terms: SegmentFormulas,
    x: Formula,
    w: Formula,
    g: Formula,
    options: ReducerOptions,
    of_weights: bool,
) -> tuple[Formula, Formula]:
    """Those of the rows and of their weights `w`. The second is right only if asked for."""
    if options.reduce == "sum":
        return g * w, g * x
    weight = terms.reduce(w)
    share, is_empty = 1 / weight, f.same(weight, 0)
    of_rows = f.where(is_empty, 0, g * (w / weight))
    if not of_weights:
        return of_rows, f.ZERO
    return of_rows, f.where(is_empty, 0, g * (x - terms.reduce(x * w) * share) * share)


# Dtypes of results.


def _unchanged(dtype: DType) -> DType:
    return dtype


def _integer(dtype: DType) -> DType:
    return INT64


class Reduction(NamedTuple):
    kernel: Callable[[ReducerOptions], reducers.Reducer]
    dtype: Callable[[DType], DType]
    empty: float
    #: The kernel gives `empty` by itself.
    empty_is_free: bool
    #: For each element reduced.
    flops: int
    slope: Callable[[SegmentFormulas, Formula, Formula, ReducerOptions], Formula] | None
    #: How many arrays the slope keeps, each with a number for every segment and column.
    statistics: int = 0


REDUCTIONS = {
    "sum": Reduction(lambda o: reducers.Sum(), widened, 0, True, 1, _sum),
    "mean": Reduction(lambda o: reducers.Mean(), inexact, 0, True, 1, _mean),
    "max": Reduction(lambda o: reducers.Max(), _unchanged, 0, False, 1, _extreme, 2),
    "min": Reduction(lambda o: reducers.Min(), _unchanged, 0, False, 1, _extreme, 2),
    "prod": Reduction(lambda o: reducers.ScaledProduct(), widened, 1, True, 1, _product, 7),
    "logsumexp": Reduction(
        lambda o: reducers.LogSumExp(), inexact, -math.inf, True, 4, _log_sum_exp, 2
    ),
    "logmeanexp": Reduction(
        lambda o: reducers.LogSumExp(mean=True), inexact, -math.inf, False, 4, _log_sum_exp, 2
    ),
    "var": Reduction(
        lambda o: reducers.Variance(float(o.ddof), False), inexact, math.nan, False, 4, _spread, 2
    ),
    "std": Reduction(
        lambda o: reducers.Variance(float(o.ddof), True), inexact, math.nan, False, 4, _spread, 3
    ),
    "argmax": Reduction(lambda o: reducers.ArgBest(largest=True), _integer, -1, False, 1, None),
    "argmin": Reduction(lambda o: reducers.ArgBest(largest=False), _integer, -1, False, 1, None),
    "count": Reduction(lambda o: reducers.Count(), _integer, 0, True, 0, None),
}


def result_dtype(
    reduce: str, terms: DType, asked: DType | None, rows: int, weighted: bool
) -> DType:
    """The dtype of the reduction of `rows` terms. One asked for must make sense."""
    natural = REDUCTIONS[reduce].dtype(terms)
    if asked is None or asked == natural:
        return natural
    if reduce in ("argmax", "argmin", "count"):
        fits = asked.kind in "iu" and type_of(asked).highest >= rows - (reduce != "count")
        if fits or (reduce == "count" and is_float(asked)):
            return asked
        raise BadType(
            f"dtype is {asked}, but {reduce} of {rows} rows needs an integer that holds them"
        )
    whole = reduce in ("sum", "prod") or (reduce == "mean" and not weighted)
    whole |= reduce in ("max", "min") and np.can_cast(terms, asked)
    if is_float(asked) or (whole and not is_float(terms) and asked.kind != "b"):
        return asked
    raise BadType(f"dtype is {asked}, which cannot hold the {reduce} of {terms} values")


def working_type(reduce: str, terms: DType, result: DType) -> Type:
    """The lane type that a reduction computes in."""
    if reduce in ("var", "std"):  # In float32, a large mean would swamp a small spread.
        return F64
    if reduce == "prod" and is_float(result):
        return F64
    if reduce in ("argmax", "argmin", "count"):
        return working(terms)
    if is_float(result):
        return working(inexact(terms), result)
    return working(terms) if reduce in ("max", "min") else working(widened(terms))
