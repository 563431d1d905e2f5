"""Distances

Each compares two arrays of one shape, and gives a number for each item of their first axis.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from demitasse.caffe2.operators.common import fitted, matrix, pullback
from demitasse.caffe2.runtime.schema import register
from demitasse.graph.trace import Trace
from demitasse.graph.values import Value
from demitasse.ir.dtypes import floating
from demitasse.ir.primitive import Front
from demitasse.kernels import formula as f
from demitasse.kernels.formula import Formula
from demitasse.ops.axes import summed
from demitasse.ops.elementwise import evaluated


def _by_row(formula: Callable[..., Formula], front: Front, a: Value, b: Value) -> Any:
    b = fitted(front, b, a.shape, "b")
    rows = {name: matrix(front, x, min(x.ndim, 1)) for name, x in [("a", a), ("b", b)]}
    count = rows["a"].shape[0]
    return front.reshape(summed(front, formula, rows, (count, 1), floating(a.dtype, "a")), [count])


def _cosine(front: Front, a: Value, b: Value) -> Any:
    dot = partial(_by_row, Formula.__mul__, front)

    def quotient(ab: Formula, aa: Formula, bb: Formula) -> Formula:
        return ab / f.sqrt(f.maximum(aa, 1e-12)) / f.sqrt(f.maximum(bb, 1e-12))

    return evaluated(front, quotient, ab=dot(a, b), aa=dot(a, a), bb=dot(b, b))


def _register(name: str, function: Callable[..., Any], doc: str) -> None:
    def forward(front: Trace, a: Value, b: Value) -> Any:
        return function(front, a, b)

    def backward(front: Trace, a: Value, b: Value, dy: Value) -> list[Value]:
        return pullback(front, function, dy, a=a, b=b)

    register(name, forward, doc=doc)
    register(f"{name}Gradient", backward, "da db")


_register("DotProduct", partial(_by_row, Formula.__mul__), "The sum of `a * b`.")
_register("L1Distance", partial(_by_row, lambda a, b: abs(a - b)), "The sum of `|a - b|`.")
_register(
    "SquaredL2Distance",
    partial(_by_row, lambda a, b: (a - b) ** 2 * 0.5),
    "Half the sum of `(a - b)²`.",
)
_register("CosineSimilarity", _cosine, "The cosine of the angle between `a` and `b`.")
