"""ONNX files."""

from __future__ import annotations

from pathlib import Path

from google.protobuf.message import DecodeError

from demitasse.errors import BadValue
from demitasse.ir.source import SourceGraph
from demitasse.onnx.lowering import lower
from demitasse.onnx.standard import ModelProto
from demitasse.runtime.files import read_bytes


def read_model(path: Path) -> SourceGraph:
    try:
        model = ModelProto.FromString(read_bytes(path))
    except (DecodeError, UnicodeError):
        raise BadValue(f"{path} is cut off, is nested too deeply, or is no ONNX model") from None
    return lower(model, str(path), path)
