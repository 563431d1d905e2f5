"""`UpdateBuilder`: one fused update of a parameter and its state, whole or in some rows."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from demitasse import ir
from demitasse.caffe2.operators.common import holding, with_rank
from demitasse.caffe2.runtime.schema import OperatorContext
from demitasse.errors import BadValue
from demitasse.ir.arguments import plural
from demitasse.ir.dtypes import (
    FLOAT32,
    FLOAT64,
    dtype_of,
    floating,
    real,
    require_integers,
    working,
)
from demitasse.ir.values import Value
from demitasse.kernels.formula import Formula
from demitasse.ops.axes import summed
from demitasse.ops.elementwise import pointwise
from demitasse.ops.updates import revise


def iteration(count: Value) -> Value:
    require_integers(count.dtype, "iter")
    return holding(count, (), "iter")


def total_of(formula: Callable[..., Formula], **arrays: Value) -> Value:
    """The sum of a formula over all elements, in float32 at least."""
    name, first = next(iter(arrays.items()))
    total: Value = summed(formula, arrays, (), dtype_of(working(floating(first.dtype, name))))
    return total


class UpdateBuilder:
    """Its methods name the operands of the formula in order: first those that change."""

    def __init__(self, site: OperatorContext, param: Value, indices: Value | None) -> None:
        self.site, self.indices = site, indices
        self.dtype = floating(param.dtype, "param")
        if indices is None:
            self.rows, self.width, self.positions = 1, param.size, 1
        else:
            with_rank(param, "param", 1)
            self.rows, self.width = param.shape[0], math.prod(param.shape[1:])
            self.positions = indices.size
        self.tables: dict[str, Value] = {}
        self.results: dict[str, Value] = {}
        self.others: dict[str, Value] = {}

    def owned(self, x: Value, output: int) -> Value:
        """An input if this output replaces it, or else a copy, which may be changed."""
        proto = self.site.proto
        is_replaced = proto.input[x.slot : x.slot + 1] == proto.output[output : output + 1]
        return x if is_replaced else ir.copy(x)

    def table(self, name: str, x: Value, output: int, by_row: bool = False) -> Value:
        """An input that has a row for each of the parameter's. Gives the output."""
        floating(x.dtype, name)
        x = self.owned(x, output)
        self.tables[name] = holding(x, (self.rows, 1 if by_row else self.width), name)
        return x

    def widened(self, name: str, x: Value) -> Value:
        """State in float32 at least. Small gains would be lost in integers or in half precision."""
        if real(x.dtype, name) in (FLOAT32, FLOAT64):
            return x
        wide: Value = pointwise(lambda x: x, {name: x}, dtype_of(working(self.dtype)))
        return wide

    def state(self, name: str, x: Value, output: int, by_row: bool = False) -> Value:
        """A `table` of the optimizer's own."""
        return self.table(name, self.widened(name, x), output, by_row)

    def result(self, name: str, x: Value) -> Value:
        """An array like the gradient, which is overwritten. Results follow the tables."""
        floating(x.dtype, name)
        self.results[name] = holding(x, (self.positions, self.width), name)
        self.require_rows(name, x)
        return x

    def new_result(self, name: str, like: Value) -> Value:
        return self.result(name, ir.empty(like.shape, self.dtype))

    def grad(self, grad: Value, rows: int | None = None) -> None:
        """It has a row for each index, or else so many `rows` along its first axis."""
        floating(grad.dtype, "grad")
        shape = (self.positions if rows is None else rows, self.width)
        self.others["grad"] = holding(grad, shape, "grad")
        self.require_rows("grad", grad, None if rows is None else 1)

    def require_rows(self, name: str, x: Value, axes: int | None = None) -> None:
        """After its first axes, by default those of the indices, `x` is as wide as `param`."""
        if self.indices is None or not x.size:
            return
        axes = self.indices.ndim if axes is None else axes
        if math.prod(x.shape[axes:]) != self.width:
            wanted = f"{plural(self.width, 'element')} from axis {axes} on, as a row of param has"
            raise BadValue(f"{name} has shape {x.shape}, but must have {wanted}")

    def column(self, name: str, x: Value) -> None:
        """A number for each index."""
        self.others[name] = holding(x, (self.positions, 1), name)

    def numbers(self, **numbers: Value | float) -> None:
        """They are operands, so that another setting does not need another kernel."""
        for name, number in numbers.items():
            if isinstance(number, Value):
                self.others[name] = holding(number, (), name)
            else:
                is_double = working(self.dtype).bits == 64
                self.others[name] = ir.constant(number, "f8" if is_double else "f4")

    def run(self, rule: Callable[..., Sequence[Formula]], segments: Value | None = None) -> None:
        operands = self.tables, self.others, self.indices, segments, self.results
        revise(rule, *operands)
