"""Matrix products"""

from __future__ import annotations

from functools import partial
from typing import Any

from demitasse import ir
from demitasse.caffe2.operators.common import cut_at, holding, matrix, pullback, with_rank
from demitasse.caffe2.runtime.backward import Backward
from demitasse.caffe2.runtime.schema import operator, register
from demitasse.errors import BadValue
from demitasse.ir.dtypes import floating
from demitasse.ir.values import Value
from demitasse.ops.elementwise import evaluated
from demitasse.ops.linear import contract, gemm, matmul


def _register_fc(name: str, is_transposed: bool) -> None:
    def forward(x: Value, w: Value, b: Value, *, axis: int = 1, axis_w: int = 1) -> Any:
        rows, weights = matrix(x, axis), matrix(w, axis_w, "w")
        width, depth = weights.shape[::-1] if is_transposed else weights.shape
        if rows.shape[1] != depth:
            given = f"x has shape {x.shape}, so rows of {rows.shape[1]} from axis {axis}"
            raise BadValue(f"{given}, but w has shape {w.shape}, which is for rows of {depth}")
        floating(w.dtype, "w"), floating(b.dtype, "b"), floating(x.dtype, "x")
        labels = "mk", "kn" if is_transposed else "nk", "mn"
        y = contract(rows, weights, labels, holding(b, [width], "b"))
        return ir.reshape(y, (*x.shape[: cut_at(x, axis)], width))

    def backward(x: Value, w: Value, dy: Value, *, axis: int = 1, axis_w: int = 1) -> list[Value]:
        width = matrix(w, axis_w, "w").shape[is_transposed]
        dy = holding(dy, (*x.shape[: cut_at(x, axis)], width), "dy")
        b = ir.placeholder([width], w.dtype)
        return pullback(
            lambda w, b, x: forward(x, w, b, axis=axis, axis_w=axis_w), dy, w=w, b=b, x=x
        )

    doc = f"`x @ w{'' if is_transposed else '.T'} + b`, with both cut into matrices."
    register(name, forward, doc=doc)
    register(f"{name}Gradient", backward, "dw db dx?")


_register_fc("FC", False)
_register_fc("FCTransposed", True)


def _product_gradient(backward: Backward) -> None:
    """The gradient of each factor is a product of the other and of the result's gradient."""
    if backward.argument("broadcast"):
        backward.emit("BatchMatMulGradient", "a b dy", "da db")
        return
    turned = {name: bool(backward.argument(f"trans_{name}")) for name in "ab"}
    for own, other in "ab", "ba":
        factors = [("dy", turned[own]), (other, turned[other] == turned[own])]
        factors = factors if (own == "a") != turned[own] else factors[::-1]
        inputs, arguments = [name for name, _ in factors], dict[str, Any]()
        for side, (name, is_turned) in zip("ab", factors, strict=True):
            arguments |= {f"trans_{side}": 1} if is_turned else {}
            if name == other and backward.op.type == "MatMul":
                arguments[f"axis_{side}"] = backward.argument(f"axis_{other}", 1)
        inputs += [own] * (backward.op.type == "MatMul")
        backward.emit(backward.op.type, " ".join(inputs), f"d{own}", inherits=False, **arguments)


@operator("MatMul", gradient=_product_gradient)
def _matmul(
    a: Value,
    b: Value,
    like: Value | None = None,
    *,
    axis_a: int = 1,
    axis_b: int = 1,
    trans_a: bool = False,
    trans_b: bool = False,
) -> Any:
    """The product of two arrays cut into matrices at their axes, in the shape of any `like`."""
    factors = matrix(a, axis_a, "a"), matrix(b, axis_b, "b")
    y = gemm(*factors, trans_a=trans_a, trans_b=trans_b)
    return y if like is None else holding(y, like.shape, "the product")


def _turned(x: Value, is_turned: bool) -> Value:
    axes = [*range(x.ndim - 2), x.ndim - 1, x.ndim - 2]
    return x.permuted(axes) if is_turned and x.ndim > 1 else x


def _batched(a: Value, b: Value) -> Any:
    y = matmul(a, b)
    return ir.reshape(y, y.shape or [1])


@operator("BatchMatMul", gradient=_product_gradient)
def _batch_matmul(
    a: Value,
    b: Value,
    *,
    trans_a: bool = False,
    trans_b: bool = False,
    broadcast: bool = False,
) -> Any:
    """Products over the last two axes. The others must be the same, unless they `broadcast`."""
    if not broadcast and min(a.ndim, b.ndim) > 1 and a.shape[:-2] != b.shape[:-2]:
        raise BadValue(f"a has shape {a.shape} and b has shape {b.shape}, which needs broadcast=1")
    return _batched(_turned(a, trans_a), _turned(b, trans_b))


@operator("BatchMatMulGradient", "da db")
def _batch_gradient(
    a: Value, b: Value, dy: Value, *, trans_a: bool = False, trans_b: bool = False
) -> list[Value]:
    """The gradient of `BatchMatMul` with `broadcast`."""
    found = pullback(_batched, dy, a=_turned(a, trans_a), b=_turned(b, trans_b))
    return list(map(_turned, found, (trans_a, trans_b)))


@operator("ElementwiseLinear")
def _elementwise(x: Value, w: Value, b: Value, *, axis: int = 1) -> Any:
    """`x * w + b`, with a weight and a bias for each element of the axes from `axis` on."""
    with_rank(x, "x", 1)
    floating(x.dtype, "x")
    shape = x.shape[cut_at(x, axis) :]
    w, b = holding(w, shape, "w"), holding(b, shape, "b")
    return evaluated(lambda x, w, b: x * w + b, x=x, w=w, b=b)


@operator("ElementwiseLinearGradient", "dx dw db")
def _elementwise_gradient(dy: Value, x: Value, w: Value, *, axis: int = 1) -> Any:
    b = ir.placeholder(w.shape, w.dtype)
    return pullback(partial(_elementwise, axis=axis), dy, x=x, w=w, b=b)
