"""Distances

Each compares two arrays of one shape, and gives a number for each item of their first axis.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from demitasse import ir
from demitasse.caffe2.operators.common import fitted, matrix, pullback
from demitasse.caffe2.runtime.schema import operator, register
from demitasse.errors import BadValue
from demitasse.ir.dtypes import floating
from demitasse.ir.values import Value
from demitasse.kernels import formula as f
from demitasse.kernels.formula import Formula
from demitasse.ops.axes import summed
from demitasse.ops.elementwise import evaluated
from demitasse.ops.movement import padded, tile


def _by_row(formula: Callable[..., Formula], a: Value, b: Value) -> Any:
    b = fitted(b, a.shape, "b")
    rows = {name: matrix(x, min(x.ndim, 1)) for name, x in [("a", a), ("b", b)]}
    count = rows["a"].shape[0]
    return ir.reshape(summed(formula, rows, (count, 1), floating(a.dtype, "a")), [count])


def _cosine(a: Value, b: Value) -> Any:
    dot = partial(_by_row, Formula.__mul__)

    def quotient(ab: Formula, aa: Formula, bb: Formula) -> Formula:
        return ab / f.sqrt(f.maximum(aa, 1e-12)) / f.sqrt(f.maximum(bb, 1e-12))

    return evaluated(quotient, ab=dot(a, b), aa=dot(a, a), bb=dot(b, b))


def _register(name: str, function: Callable[..., Any], doc: str) -> None:
    def forward(a: Value, b: Value) -> Any:
        return function(a, b)

    def backward(a: Value, b: Value, dy: Value) -> list[Value]:
        return pullback(function, dy, a=a, b=b)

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


class Widening(NamedTuple):
    pad_value: float = 0.0
    replicate: bool = False


def _widened(x: Value, width: int, rule: Widening) -> Value:
    if (size := x.shape[1]) == width or not rule.replicate:
        fill = ir.constant(rule.pad_value, floating(x.dtype, "an input"))
        return padded(x, {1: (0, width - size)}, "constant", fill)
    if not size or width % size:
        raise BadValue(f"a row of {size} cannot be repeated to fill one of {width}")
    return tile(x, 1, width // size)


@operator("DotProductWithPadding")
def _padded_dot(a: Value, b: Value, *, rule: Widening) -> Any:
    """`DotProduct`, after the shorter rows are padded or repeated to the length of the others."""
    a, b = (matrix(x, min(x.ndim, 1)) for x in (a, b))
    width = ir.maximum(a.shape[1], b.shape[1])
    return _by_row(Formula.__mul__, _widened(a, width, rule), _widened(b, width, rule))


@operator("DotProductWithPaddingGradient", "da db")
def _padded_dot_gradient(a: Value, b: Value, dy: Value, *, rule: Widening) -> list[Value]:
    return pullback(partial(_padded_dot, rule=rule), dy, a=a, b=b)
