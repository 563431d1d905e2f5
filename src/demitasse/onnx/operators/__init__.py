"""Importing this fills the table of operators."""

from demitasse.onnx.operators import (  # noqa: F401
    attention,
    binary,
    casts,
    control,
    decoding,
    indexing,
    linear,
    losses,
    makers,
    microsoft,
    normalization,
    optimizers,
    qlinear,
    quantization,
    recurrent,
    reductions,
    resize,
    sampling,
    selection,
    sequences,
    shapes,
    signals,
    unary,
    windows,
)
from demitasse.onnx.registry import OPERATORS, by_function_body, operator

operator(
    *("AffineGrid", "BlackmanWindow", "CausalConvWithState", "CenterCropPad", "GeGLU"),
    *("GroupedMatMul", "HammingWindow", "HannWindow", "LinearAttention", "LogCumSumExp", "Pack"),
    *("SwiGLU", "Unpack"),
)(by_function_body)

__all__ = ["OPERATORS"]
