"""ONNX Runtime's `QLinear` operators: a standard one between dequantizing and quantizing."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from demitasse import ir
from demitasse.errors import BadType, BadValue
from demitasse.ir.dtypes import FLOAT32
from demitasse.ir.values import Value
from demitasse.kernels.formula import Formula
from demitasse.onnx.operators.common import at_least, mapped, single
from demitasse.onnx.operators.quantization import dequantize, quantize
from demitasse.onnx.registry import OPERATORS, NodeContext, microsoft
from demitasse.ops.axes import reduce_axes


def _floats(x: Value, scale: Value, zero: Value | None) -> Value:
    return dequantize(x, single(scale, "a scale"), zero and single(zero, "a zero point"))


def _stored(y: Value, scale: Value, zero: Value | None, like: Value) -> Value:
    zero = single(zero, "a zero point") if zero else ir.constant(0, like.dtype)
    return quantize(y, single(scale, "a scale"), zero)


def _quantized_pair(formula: Callable[..., Formula]) -> Callable[..., Value]:
    def define(
        a: Value,
        a_scale: Value,
        a_zero: Value | None = None,
        b: Value | None = None,
        b_scale: Value | None = None,
        b_zero: Value | None = None,
        scale: Value | None = None,
        zero: Value | None = None,
    ) -> Value:
        if not (b and b_scale and scale):
            raise BadValue("only its zero points may be left out")
        y = mapped(formula, None, [_floats(a, a_scale, a_zero), _floats(b, b_scale, b_zero)])
        return _stored(y, scale, zero, a)

    return define


microsoft("QLinearAdd", "QFQQFQFQ", "Q")(_quantized_pair(Formula.__add__))
microsoft("QLinearMul", "QFQQFQFQ", "Q")(_quantized_pair(Formula.__mul__))


@microsoft("QLinearGlobalAveragePool", "QFQFQ", "Q")
def _quantized_average(
    x: Value, x_scale: Value, x_zero: Value, scale: Value, zero: Value, *, channels_last: int = 0
) -> Value:
    axes = range(2 - bool(channels_last), at_least(x, 3).ndim - bool(channels_last))
    return _stored(reduce_axes(_floats(x, x_scale, x_zero), "mean", axes), scale, zero, x)


def _wrapped(
    kind: str,
    x: Value,
    ends: tuple[Value, Value | None, Value | None, Value | None],
    **attributes: object,
) -> Value:
    """The `ends` are the scales and the zero points of the input and of the result."""
    x_scale, x_zero, scale, zero = ends
    if not scale:
        raise BadValue("only its zero points may be left out")
    return _stored(OPERATORS[kind](_floats(x, x_scale, x_zero), **attributes), scale, zero, x)


@microsoft("QLinearSigmoid", "QFQFQ", "Q")
def _sigmoid(
    x: Value,
    x_scale: Value,
    x_zero: Value | None = None,
    scale: Value | None = None,
    zero: Value | None = None,
) -> Value:
    return _wrapped("Sigmoid", x, (x_scale, x_zero, scale, zero))


@microsoft("QLinearLeakyRelu", "QFQFQ", "Q")
def _leaky_relu(
    x: Value,
    x_scale: Value,
    x_zero: Value | None = None,
    scale: Value | None = None,
    zero: Value | None = None,
    *,
    alpha: float = 0.01,
) -> Value:
    return _wrapped("LeakyRelu", x, (x_scale, x_zero, scale, zero), alpha=alpha)


@microsoft("QLinearSoftmax", "QFQFQ", "Q")
def _softmax(
    x: Value,
    x_scale: Value,
    x_zero: Value | None = None,
    scale: Value | None = None,
    zero: Value | None = None,
    *,
    opset: int,
    axis: int = -1,
) -> Value:
    site = NodeContext(opset, (True,))
    return _wrapped("Softmax", x, (x_scale, x_zero, scale, zero), axis=axis, site=site)


@microsoft("QLinearAveragePool", "QFQFQ", "Q")
def _average_pool(
    x: Value,
    x_scale: Value,
    x_zero: Value | None = None,
    scale: Value | None = None,
    zero: Value | None = None,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    channels_last: int = 0,
    count_include_pad: int = 0,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
    site: NodeContext,
) -> Value:
    last = at_least(x, 3).ndim - 1
    y = _wrapped(
        "AveragePool",
        x.permuted([0, last, *range(1, last)]) if channels_last else x,
        (x_scale, x_zero, scale, zero),
        kernel_shape=kernel_shape,
        auto_pad=auto_pad,
        ceil_mode=ceil_mode,
        count_include_pad=count_include_pad,
        pads=pads,
        strides=strides or 1,
        site=site,
    )
    return y.permuted([0, *range(2, last + 1), 1]) if channels_last else y


@microsoft("QLinearConcat", "FQA", "Q")
def _concat(scale: Value, zero: Value, *inputs: Value, axis: int) -> Value:
    if not inputs or len(inputs) % 3 or not all(inputs):
        raise BadValue("each of its pieces must come with a scale and a zero point")
    triples = [inputs[first : first + 3] for first in range(0, len(inputs), 3)]
    if any([x.dtype for x in each] != [zero.dtype, FLOAT32, zero.dtype] for each in triples):
        raise BadType(f"its pieces and zero points must hold {zero.dtype}, and its scales float32")
    y = OPERATORS["Concat"](*[_floats(*each) for each in triples], axis=axis)
    return _stored(y, scale, zero, zero)


@microsoft("QLinearWhere", "BQFQQFQFQ", "Q")
def _where(
    condition: Value,
    x: Value,
    x_scale: Value,
    x_zero: Value,
    y: Value,
    y_scale: Value,
    y_zero: Value,
    scale: Value,
    zero: Value,
) -> Value:
    choices = _floats(x, x_scale, x_zero), _floats(y, y_scale, y_zero)
    return _stored(OPERATORS["Where"](condition, *choices), scale, zero, x)
