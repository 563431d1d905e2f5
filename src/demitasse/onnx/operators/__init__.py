"""Importing this fills the table of operators."""

from demitasse.onnx.operators import (  # noqa: F401
    binary,
    casts,
    control,
    indexing,
    linear,
    losses,
    makers,
    normalization,
    optimizers,
    recurrent,
    reductions,
    resize,
    selection,
    sequences,
    shapes,
    unary,
    windows,
)
from demitasse.onnx.registry import OPERATORS

__all__ = ["OPERATORS"]
