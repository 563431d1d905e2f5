"""What ONNX Runtime's optimizer and quantizer write, but for attention and `qlinear`'s."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np

from demitasse import ir
from demitasse.errors import BadType, BadValue
from demitasse.ir.arguments import choice, integer
from demitasse.ir.dtypes import FLOAT32, UINT8, is_float
from demitasse.ir.values import Value
from demitasse.kernels.formula import Formula
from demitasse.onnx.operators.common import at_least, converted, exact, mapped, shaped, single
from demitasse.onnx.operators.linear import product
from demitasse.onnx.operators.quantization import (
    factor,
    for_factor,
    quantize_to_fit,
    requantized,
    scaled,
    spread,
)
from demitasse.onnx.registry import OPERATORS, NodeContext, microsoft
from demitasse.ops import activations, levels
from demitasse.ops.nibbles import packed_product
from demitasse.ops.normalization import by_rows


def _biased(x: Value, bias: Value | None) -> Value:
    if bias is None:
        return x
    return mapped(Formula.__add__, None, [x, shaped(bias, at_least(x, 1).shape[-1:], "bias")])


@microsoft("FusedMatMul", "TT", "T")
def _fused_matmul(
    a: Value,
    b: Value,
    *,
    alpha: float = 1,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Value:
    def turned(x: Value, matrix: int, batch: int) -> Value:
        axes = [*range(1, x.ndim - 1), 0, x.ndim - 1] if batch and x.ndim > 2 else [*range(x.ndim)]
        return x.permuted([*axes[:-2], *axes[:-3:-1]] if matrix else axes)

    y = product(turned(a, transA, transBatchA), turned(b, transB, transBatchB))
    return y if alpha == 1 else mapped(Formula.__mul__, None, [y, ir.constant(alpha, exact(y))])


#: The activations that a layer may have fused, with the defaults of their settings.
_ACTIVATIONS: dict[str, dict[str, float]] = {
    **{name: {} for name in ("HardSwish", "Relu", "Sigmoid", "Softplus", "Softsign", "Tanh")},
    "Clip": {"min": -math.inf, "max": math.inf},
    "Elu": {"alpha": 1},
    "HardSigmoid": {"alpha": 0.2, "beta": 0.5},
    "LeakyRelu": {"alpha": 0.01},
    "Selu": {"alpha": 1.67326319217681884765625, "gamma": 1.05070102214813232421875},
    "ThresholdedRelu": {"alpha": 1},
}


def _activated(x: Value, name: str, settings: Mapping[str, float | None]) -> Value:
    if not name:
        return x
    defaults = _ACTIVATIONS[choice(name, "activation", (*_ACTIVATIONS,))]
    given = {key: each for key, each in settings.items() if key in defaults and each is not None}
    result: Value = OPERATORS[name](x, **defaults | given)
    return result


@microsoft("FusedConv", "TTTT", "T")
def _fused_conv(
    x: Value,
    weight: Value,
    bias: Value | None = None,
    residual: Value | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] | None = None,
    group: int = 1,
    kernel_shape: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Value:
    window = {"auto_pad": auto_pad, "kernel_shape": kernel_shape, "pads": pads, "group": group}
    y = OPERATORS["Conv"](x, weight, bias, dilations=dilations or 1, strides=strides or 1, **window)
    if residual:
        y = mapped(Formula.__add__, None, [y, shaped(residual, y.shape, "Z")])
    settings = zip(_ACTIVATIONS.get(activation, ()), activation_params, strict=False)
    return _activated(y, activation, dict(settings))


@microsoft("FusedGemm", "TTT", "T")
def _fused_gemm(
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    alpha: float = 1,
    beta: float = 1,
    transA: int = 0,
    transB: int = 0,
    site: NodeContext,
) -> Value:
    y = OPERATORS["Gemm"](a, b, c, alpha=alpha, beta=beta, transA=transA, transB=transB, site=site)
    settings = {"alpha": activation_alpha, "beta": activation_beta, "gamma": activation_gamma}
    return _activated(y, activation, settings)


@microsoft("Gelu", "TT", "T")
@microsoft("BiasGelu", "TT", "T")
def _gelu(x: Value, bias: Value | None = None) -> Value:
    return mapped(activations.gelu, None, [_biased(x, bias)])


@microsoft("FastGelu", "TT", "T")
def _fast_gelu(x: Value, bias: Value | None = None) -> Value:
    return mapped(activations.gelu_by_tanh, None, [_biased(x, bias)])


@microsoft("QuickGelu", "T", "T")
def _quick_gelu(x: Value, *, alpha: float = 1.702) -> Value:
    result: Value = OPERATORS["Swish"](x, alpha=alpha)
    return result


def _skipped(x: Value, skip: Value, bias: Value | None) -> Value:
    return mapped(Formula.__add__, None, [_biased(x, bias), skip.broadcast(at_least(x, 1).shape)])


@microsoft("SkipLayerNormalization", "TTTTT", "TFFT")
def _skip_norm(
    x: Value,
    skip: Value,
    gamma: Value,
    beta: Value | None = None,
    bias: Value | None = None,
    *,
    epsilon: float = 1e-12,
) -> list[Value]:
    y, mean, _, inverse = by_rows(
        total := _skipped(x, skip, bias), x.ndim - 1, gamma, beta, epsilon
    )
    return [y, converted(mean, FLOAT32), converted(inverse, FLOAT32), total]


@microsoft("MatMulNBits", "TQTAIT", "T")
def _matmul_bits(
    a: Value,
    codes: Value,
    scales: Value,
    zeros: Value | None = None,
    g_idx: None = None,
    bias: Value | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    accuracy_level: int = 0,
    bits: Literal[4] = 4,
    weight_prepacked: Literal[0] = 0,
) -> Value:
    if codes.dtype != UINT8:
        raise BadType(f"B has dtype {codes.dtype}, but must have dtype uint8")
    if block_size < 16 or block_size & block_size - 1:
        raise BadValue(f"block_size is {block_size}, but must be a power of 2 from 16 on")
    shape = integer(N, "N", 0), -(-integer(K, "K", 0) // block_size)

    def holding(x: Value, name: str, *shape: int) -> Value:
        if x.size != math.prod(shape):
            raise BadValue(f"{name} has shape {x.shape}, but must hold as much as {shape}")
        return ir.reshape(x, shape)

    def unpacked(x: Any) -> Any:
        return np.stack([x & 15, x >> 4], 2).reshape(N, 2 * x.shape[1])[:, : shape[1]]

    codes, scales = holding(codes, "B", *shape, block_size // 2), holding(scales, "scales", *shape)
    if zeros is None:
        zeros = ir.constant(8, UINT8).broadcast(shape)
    elif zeros.dtype == UINT8:
        zeros = ir.host(
            unpacked, [holding(zeros, "zero_points", N, (shape[1] + 1) // 2)], shape, UINT8
        )
    elif not is_float(zeros.dtype):
        raise BadType(f"zero_points has dtype {zeros.dtype}, but must hold uint8 or floats")
    y = packed_product(a, K, codes, scales, holding(zeros, "zero_points", *shape))
    return _biased(converted(y, a.dtype), bias)


@microsoft("QGemm", "PFPQFQIFR", "R")
def _quantized_gemm(
    a: Value,
    a_scale: Value,
    a_zero: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value,
    c: Value | None = None,
    scale: Value | None = None,
    zero: Value | None = None,
    *,
    alpha: float = 1,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    if a.ndim != 2 or b.ndim != 2 or bool(scale) != bool(zero):
        raise BadValue("A and B must have 2 axes, and y_scale and y_zero_point go together")
    a, b = (x.permuted([1, 0]) if turns else x for x, turns in ((a, transA), (b, transB)))
    sums = levels.matmul(factor(a, single(a_zero, "a_zero_point"), -2), factor(b, b_zero, -1))
    if c:
        sums = mapped(Formula.__add__, None, [sums, converted(c, FLOAT32).broadcast(sums.shape)])
    scales = [
        mapped(lambda x: x * alpha, None, [single(a_scale, "a_scale")]),
        spread(b_scale, b, 1),
    ]
    return requantized(sums, scales, scale, zero) if scale and zero else scaled(sums, *scales)


@microsoft("MatMulIntegerToFloat", "PQFFPQF", "F")
def _matmul_to_floats(
    a: Value,
    b: Value,
    a_scale: Value,
    b_scale: Value,
    a_zero: Value | None = None,
    b_zero: Value | None = None,
    bias: Value | None = None,
) -> Value:
    """Unlike the scale of `QLinearMatMul`, that of `a` broadcasts to the result."""
    rows = ir.reshape(a, (1, a.size)) if a.ndim == 1 else a
    sums = levels.matmul(factor(rows, a_zero, -2), factor(at_least(b, 2), b_zero, -1))
    a_scale = ir.reshape(a_scale, ()) if a_scale.size == 1 else a_scale.broadcast(sums.shape)
    y = _biased(scaled(sums, a_scale.unrepeated(), for_factor(b_scale, b, -1)), bias)
    return y.picked(y.ndim - 2, 0) if a.ndim == 1 else y


@microsoft("DynamicQuantizeMatMul", "FQFQF", "F")
def _dynamic_matmul(
    a: Value, b: Value, b_scale: Value, b_zero: Value | None = None, bias: Value | None = None
) -> Value:
    stored, scale, zero = quantize_to_fit(a)
    result: Value = _matmul_to_floats(stored, b, scale, b_scale, zero, b_zero, bias)
    return result


@microsoft("DynamicQuantizeLSTM", "FQQFIFFFFQFQ", "FFF")
def _quantized_lstm(
    x: Value,
    w: Value,
    r: Value,
    bias: Value | None = None,
    lengths: Value | None = None,
    first_h: Value | None = None,
    first_c: Value | None = None,
    peepholes: Value | None = None,
    w_scale: Value | None = None,
    w_zero: Value | None = None,
    r_scale: Value | None = None,
    r_zero: Value | None = None,
    *,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    activations: Sequence[str] = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    input_forget: int = 0,
) -> Any:
    """Only the weights are quantized, where ONNX Runtime also rounds each step's inputs."""

    def floats(stored: Value, scale: Value | None, zero: Value | None) -> Value:
        if not (scale and zero and stored.ndim == 3):
            raise BadValue("W and R must have 3 axes, and each its scale and zero point")
        directions, _, gates = stored.shape
        shape = (directions, gates) if scale.ndim > 1 else (directions,)
        terms = [
            ir.reshape(shaped(y, shape, "a scale or zero point"), (*shape, 1, 1)[:3])
            for y in (zero, scale)
        ]
        return mapped(
            lambda x, zero, scale: (x - zero) * scale,
            None,
            [stored.permuted([0, 2, 1]), *terms],
            FLOAT32,
        )

    return OPERATORS["LSTM"](
        *(x, floats(w, w_scale, w_zero), floats(r, r_scale, r_zero)),
        *(bias, lengths, first_h, first_c, peepholes),
        activation_alpha=activation_alpha,
        activation_beta=activation_beta,
        activations=activations,
        clip=clip,
        direction=direction,
        hidden_size=hidden_size,
        input_forget=input_forget,
    )
