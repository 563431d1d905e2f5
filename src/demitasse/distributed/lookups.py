"""`ShardedLookup`: one call of `embedding_bag` on a sharded table, forward and backward."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from demitasse.distributed.claims import Claim
from demitasse.distributed.collective import Collective
from demitasse.distributed.routes import Route, RoutedTerms
from demitasse.distributed.shards import Shard
from demitasse.errors import BadType, BadValue
from demitasse.ir.dtypes import INT64, DType, NumPyArray, dtype_of, is_float, real
from demitasse.ir.interpreter import using
from demitasse.ir.spec import Spec
from demitasse.kernels.cpu import reducers
from demitasse.kernels.cpu.operands import POSITION
from demitasse.kernels.formula import Formula
from demitasse.ops.calls import seed
from demitasse.ops.reductions import bag_of
from demitasse.ops.sparse_rows import SparseRows
from demitasse.primitives.segments import reductions
from demitasse.runtime.arrays import as_array
from demitasse.runtime.evaluator import EVALUATOR


class ShardedLookup:
    def __init__(
        self, call: Collective, shard: Shard, indices: Any, reduce: str, **options: Any
    ) -> None:
        """Check the arguments as `dm.embedding_bag` does, and send the indices to their owners."""
        table = Spec(shard.shape, shard.table.dtype)
        if (weights := options.pop("weights", None)) is not None:
            weights = as_array(weights, "weights")
        with using(EVALUATOR):
            op, inputs = bag_of(table, indices, reduce, weights=weights, **options)
        (self._out,), ragged = op.shapes(inputs), op.ragged(inputs)
        self._op, self._shard, self._type = op, shard, op.working_type(inputs, ragged)
        #: Each argument that has a gradient.
        self._arguments: dict[str, Any] = {"table": table}
        if (flat := inputs[1]) is not None:
            if flat.ndim != 1:
                raise BadValue(f"weights has shape {flat.shape}, but must have that of indices")
            if is_float(flat.dtype):
                self._arguments["weights"] = Spec(weights.shape, real(flat.dtype, "weights"))
            flat = _converted(flat, dtype_of(self._type))
        call.agree(**op.options._asdict(), weights=None if flat is None else "given")
        call.agree(dtype=self._out.dtype)
        has_winners = reduce in ("max", "min", "argmax", "argmin")
        self._route = Route(call, ragged, inputs[2:], flat, has_winners)
        self._claim: Claim | None = None

    @using(EVALUATOR)
    def forward(self, call: Collective) -> NumPyArray:
        terms, options, dtype = self._terms(call), self._op.options, self._out.dtype
        reducer, weight = reductions.REDUCTIONS[options.reduce].kernel(options), None
        formula, fill = terms.rows, self._op.empty_value(dtype)
        if (weights := self._route.served_weights) is not None:
            formula *= (w := terms.at(weights, POSITION))
            if options.reduce == "mean":
                reducer, weight = reducers.WeightedMean(), w
        exact = fill.hex() if isinstance(fill, float) else fill
        return terms.result(formula, reducer, dtype, exact, weight)

    def claim_rows(self) -> None:
        """Before the table can change, if `backward` may follow."""
        if self._reads_rows(with_weights=self._route.served_weights is not None):
            self._claim = self._shard.claims.add(self._shard.table, self._route.served_rows)

    def _reads_rows(self, with_weights: bool) -> bool:
        reduce = self._op.options.reduce
        has_slope = reductions.REDUCTIONS[reduce].slope is not None
        return with_weights or (has_slope and reduce not in ("sum", "mean"))

    def _rows_as_they_were(self, terms: RoutedTerms, with_weights: bool) -> Formula:
        if (claim := self._claim) is None or not self._reads_rows(with_weights):
            return terms.rows
        if claim.is_stale:
            rule = "the table has been updated since its first call: call vjp again"
            raise BadValue(f"this pullback reads the table's rows, but {rule}")
        return terms.rows if claim.kept is None else terms.at(claim.kept, POSITION)

    @using(EVALUATOR)
    def backward(self, call: Collective, grad_out: Any, wrt: Any) -> dict[str, Any]:
        names, grad = self._wanted(wrt), seed(self._out, as_array(grad_out, "grad_out"), "grad_out")
        weights = self._route.served_weights
        # Integers have no gradient, but another rank's weights may be floats, as `[]` is.
        with_weights = "weights" in names or (wrt is None and weights is not None)
        call.agree(wrt=sorted({*names, *["weights"] * with_weights}))
        terms, options, table = self._terms(call), self._op.options, self._shard.table
        if (rule := reductions.REDUCTIONS[options.reduce].slope) is None or not names:
            none = np.empty(0, INT64), np.empty((0, table.shape[1]), table.dtype)
            return {name: SparseRows._of(*none, table.shape) for name in names}
        x = self._rows_as_they_were(terms, with_weights)
        g, found = terms.of_bags(_converted(grad, dtype_of(self._type))), {}
        if weights is None:
            of_rows = rule(terms, x, g, options)
        else:
            w, like = terms.at(weights, POSITION), self._arguments.get("weights")
            of_rows, of_weights = reductions.weighted_slopes(terms, x, w, g, options, with_weights)
            if with_weights:
                served: Any = terms.collect(of_weights, w)
                flat = self._route.collect(call, served)
                if like:
                    found["weights"] = _converted(flat, like.dtype).reshape(like.shape)
        if "table" in names:
            rows, sums = terms.collect_rows(of_rows, terms.rows)
            found["table"] = SparseRows._of(rows, sums, table.shape)
        if self._claim is not None:
            self._claim.has_run = True
        return {name: found[name] for name in names}

    def _terms(self, call: Collective) -> RoutedTerms:
        return RoutedTerms(call, self._route, self._shard.table, self._type)

    def _wanted(self, wrt: Any) -> list[str]:
        if wrt is not None and not isinstance(wrt, Iterable):
            raise BadType(f"wrt is {wrt!r}, but must be a list of names")
        names = list(self._arguments if wrt is None else [wrt] if isinstance(wrt, str) else wrt)
        for name in names:
            if not isinstance(name, str) or name not in self._arguments:
                known = ", ".join(self._arguments)
                raise BadValue(
                    f"wrt names {name!r}, but the arguments with a gradient are: {known}"
                )
        return names


def _converted(array: NumPyArray, dtype: DType) -> NumPyArray:
    """What is out of range becomes infinite or 0 in silence, as it does in a kernel."""
    if array.dtype == dtype:
        return array
    with np.errstate(all="ignore"):
        return array.astype(dtype)
