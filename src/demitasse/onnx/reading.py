"""ONNX files."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from google.protobuf.message import DecodeError

from demitasse.errors import BadValue
from demitasse.ir.dtypes import NumPyArray
from demitasse.ir.source import SourceGraph
from demitasse.onnx import wire
from demitasse.onnx.lowering import lower
from demitasse.onnx.standard import ModelProto
from demitasse.onnx.tensors import TensorReader
from demitasse.runtime.files import File, opened, size_of


def read_model(file: File) -> SourceGraph:
    try:
        with opened(file) as stream:
            rest, taken = wire.split(stream, size_of(file))
        model = ModelProto.FromString(rest)
    except (DecodeError, UnicodeError):
        raise BadValue(f"{file} is cut off, is nested too deeply, or is no ONNX model") from None
    reader = TensorReader(file if isinstance(file, Path) else file.path)
    reader.supply(model.graph.initializer, taken)
    graph, held = lower(model, str(file), reader), reader.take_out()
    return graph._replace(stored=("onnx", model.SerializeToString(), held))


def restored(source: str, data: bytes, held: Sequence[NumPyArray]) -> SourceGraph:
    """From what a graph has `stored`."""
    return lower(ModelProto.FromString(data), source, TensorReader(held=held))
