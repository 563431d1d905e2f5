"""Nodes pass float16 and bfloat16 results to each other in float32, as in ONNX Runtime.

Exported models count on it: the squares in a norm that is written out overflow float16.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from demitasse.ir.dtypes import DType
from demitasse.ir.values import is_half
from demitasse.ops.halves import is_rounded

#: These do not read the elements, hand them on, or are about the precision that they have.
_AS_STORED = {
    *("EyeLike", "RandomNormalLike", "RandomUniformLike", "Shape", "Size"),
    *("Identity", "If", "Loop", "Scan", "SequenceConstruct", "SequenceInsert", "SplitToSequence"),
    *("DequantizeLinear", "QuantizeLinear", "IsInf", "Range", "BitCast", "QLinearMatMul"),
    *("com.microsoft.DequantizeLinear", "com.microsoft.QuantizeLinear"),
    *("Optional", "OptionalGetElement", "OptionalHasElement", "SequenceMap"),
}
#: These only move or choose elements, so a table or a cache of halves is not widened for them.
_EXACT = {
    *("ArgMax", "ArgMin", "Cast", "CastLike", "Compress", "Concat", "DepthToSpace", "Expand"),
    *("Flatten", "Gather", "GatherElements", "GatherND", "GlobalMaxPool", "MaxPool", "NonZero"),
    *("OneHot", "Pad", "ReduceMax", "ReduceMin", "Reshape", "ReverseSequence", "Scatter"),
    *("ScatterElements", "ScatterND", "Slice", "SpaceToDepth", "Split", "Squeeze", "Tile", "TopK"),
    *("Transpose", "Trilu", "Unique", "Unsqueeze", "Where", "TensorScatter"),
}


def to_widen(kind: str, inputs: Sequence[Any], attributes: Mapping[str, Any]) -> dict[int, DType]:
    """The places of the inputs that a node takes in float32, with their own dtypes."""
    read = () if kind in _AS_STORED else inputs[:1] if kind == "CastLike" else inputs
    halves = {place: x.dtype for place, x in enumerate(read) if is_half(x)}
    is_exact = kind in _EXACT and attributes.get("reduction", "none") == "none"
    if is_exact and not any(is_rounded(inputs[place]) for place in halves):
        return {}
    return halves
