"""Regularizers

Those that take `indices` change only these rows, in place, and ignore `grad`.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from demitasse import ir
from demitasse.caffe2.operators.common import holding
from demitasse.caffe2.operators.updating import UpdateBuilder, iteration
from demitasse.caffe2.runtime.schema import OperatorContext, operator
from demitasse.errors import BadValue
from demitasse.ir.arguments import bounded, integer
from demitasse.ir.dtypes import floating
from demitasse.ir.values import Value
from demitasse.kernels import formula as f
from demitasse.kernels.formula import Formula
from demitasse.ops.elementwise import evaluated

_LARGEST = float(np.finfo(np.float32).max)


def _revised(
    rule: Any, site: OperatorContext, param: Value, indices: Value | None, **numbers: Any
) -> Value:
    step = UpdateBuilder(site, param, indices)
    param = step.table("param", param, 0)
    step.numbers(**numbers)
    step.run(lambda *operands: [rule(*operands)])
    return param


@operator("SparseNormalize Float16SparseNormalize", "param", in_place="param")
def _normalize(
    param: Value,
    indices: Value,
    grad: Value | None = None,
    *,
    use_max_norm: bool = True,
    norm: float = 1.0,
    site: OperatorContext,
) -> Value:
    """Scale rows to this Euclidean norm, or with `use_max_norm` only those that exceed it."""

    def rule(w: Formula, norm: Formula) -> Formula:
        size = f.sqrt(f.across(w * w))
        factor = norm / (size + 1e-12)
        return w * (f.where(f.greater(size, norm), factor, 1) if use_max_norm else factor)

    return _revised(rule, site, param, indices, norm=bounded(norm, "norm", 0))


@operator("SparseLpRegularizer", "param", in_place="param")
def _shrink(
    param: Value,
    indices: Value,
    grad: Value | None = None,
    *,
    p: float = 2.0,
    reg_lambda: float = 1e-5,
    site: OperatorContext,
) -> Value:
    """Move rows toward 0: by the share `reg_lambda`, or for `p=1` by that much."""
    if p not in (1, 2):
        raise BadValue(f"p is {p}, but must be 1 or 2")

    def rule(w: Formula, by: Formula) -> Formula:
        return w * (f.ONE - by) if p == 2 else w - f.clip(w, -by, by)

    return _revised(rule, site, param, indices, by=bounded(reg_lambda, "reg_lambda", 0))


@operator("EnsureClipped", "param")
def _clip(
    param: Value,
    indices: Value | None = None,
    grad: Value | None = None,
    *,
    min: float = -_LARGEST,
    max: float = _LARGEST,
    site: OperatorContext,
) -> Value:
    """Keep a parameter, or some of its rows, from `min` to `max`."""
    return _revised(f.clip, site, param, indices, low=min, high=max)


@operator("WeightScale", "param")
def _rescale(
    param: Value,
    iter: Value,
    *,
    stepsize: int = 2**63 - 1,
    upper_bound_iter: int = 2**63 - 1,
    scale: float = 1.0,
    site: OperatorContext,
) -> Value:
    """Scale a parameter if `iter + 1` is a multiple of `stepsize` below `upper_bound_iter`."""
    integer(stepsize, "stepsize", 1)

    def factor(count: Any) -> float:
        return scale if (t := int(count) + 1) % stepsize == 0 and t < upper_bound_iter else 1

    by = ir.host(factor, [iteration(iter)], (), "float32")
    return _revised(Formula.__mul__, site, param, None, by=by)


@operator("ClipTensorByScaling")
def _clip_by_scaling(
    x: Value, norm: Value, factor: Value | None = None, *, threshold: float
) -> Any:
    """`x * limit / norm` if `norm` is above the limit, which is `threshold * factor`."""
    floating(x.dtype, "x")

    def clipped(x: Formula, norm: Formula, factor: Formula, threshold: Formula) -> Formula:
        return f.where(f.greater(norm, limit := threshold * factor), x * (limit / norm), x)

    terms = {
        "norm": holding(norm, (), "norm"),
        "factor": holding(factor, (), "factor") if factor else 1,
    }
    return evaluated(clipped, x=x, **terms, threshold=bounded(threshold, "threshold", 0))
