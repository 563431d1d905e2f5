"""`load`: from a file to a `Model`. Each format's code is imported when it is met."""

from __future__ import annotations

import io
import os
from pathlib import Path
from types import ModuleType
from typing import Any, Protocol, TypeAlias

from demitasse.errors import BadType, BadValue, TooLarge
from demitasse.ir.source import SourceGraph, listing
from demitasse.jit import llvm
from demitasse.runtime.files import File, InMemory, is_beside, read_bytes
from demitasse.runtime.model import Model

#: An ONNX model starts with the tag of its IR version. No Caffe2 net does.
_ONNX_START = b"\x08"
_NET_SUFFIXES = (".pb", ".pbtxt", ".prototxt")


class Readable(Protocol):
    def read(self) -> bytes: ...


class Message(Protocol):
    def SerializeToString(self) -> bytes: ...


Source: TypeAlias = str | os.PathLike[str] | bytes | bytearray | memoryview | Readable | Message


def load(path: Source, init: Source | None = None) -> Model:
    """Read an ONNX model, or a Caffe2 predict net with its init net.

    Args:
        path: An ONNX file; a predict net, binary or text; or a folder that holds either. Or else
            such a file's bytes, a binary file object, a `ModelProto` or a `NetDef`.
        init: The init net, in any of those forms. By default, the one beside the predict net.
    """
    return Model(read_graph(path, init), _restore=restore)


def restore(source: str, kind: str, *parts: Any) -> Model:
    """Pickles name this function, and hold its arguments."""
    reader = _onnx_reader(source) if kind == "onnx" else _caffe2_reader()
    return Model(reader.restored(source, *parts)._replace(stored=(kind, *parts)), _restore=restore)


def read_graph(path: Source, init: Source | None = None) -> SourceGraph:
    file, init_file = _file(path, "path"), None if init is None else _file(init, "init")
    if isinstance(file, Path) and os.path.isdir(file):
        models = [each for each in _files(file) if each.suffix.lower() == ".onnx"]
        if len(models) > 1:
            raise BadValue(f"{file} holds several models: {listing([x.name for x in models])}")
        if not models:
            return _read_folder(file, init_file)
        file = models[0]
    if read_bytes(file, 1) == _ONNX_START or file.name.lower().endswith(".onnx"):
        if init_file is not None:
            raise BadValue(f"{file} is an ONNX model, which has no init net")
        graph: SourceGraph = _onnx_reader(str(file)).read_model(file)
    else:
        nets = _nets(file.parent) if isinstance(file, Path) else []
        beside = [each for each in nets if isinstance(file, Path) and is_beside(each, file)]
        graph = _caffe2_reader().read_pair(file, init_file, beside)
    return graph


def _read_folder(folder: Path, init: File | None) -> SourceGraph:
    """With no telling names, any file may be a net."""
    nets = _nets(folder)
    tried = nets if len(nets) > 1 else _files(folder)
    graph: SourceGraph = _caffe2_reader().read_folder(folder, tried, init, nets)
    return graph


def _onnx_reader(source: str) -> ModuleType:
    try:
        with llvm.lock:
            from demitasse.onnx import reading
    except ModuleNotFoundError as error:
        need = f"the package {error.name}: pip install onnx"
        raise BadValue(f"{source} is an ONNX model, which needs {need}") from None
    return reading


def _caffe2_reader() -> ModuleType:
    with llvm.lock:
        from demitasse.caffe2.runtime import files
    return files


def _file(given: Any, name: str) -> File:
    called = "the model" if name == "path" else "the init net"
    if isinstance(given, str | os.PathLike):
        if "\0" in (text := os.fsdecode(given)) or not text:
            raise BadValue(f"load: {name} is {text!r}, which is no path")
        return Path(text)
    if isinstance(given, bytes | bytearray | memoryview):
        return InMemory(called, bytes(given))
    if hasattr(given, "SerializePartialToString"):
        return InMemory(called, _serialized(given, called))
    if isinstance(given, io.TextIOBase):
        raise BadType(f"load: {name} was opened for text, but must be opened as 'rb'")
    if not (hasattr(given, "read") and isinstance(data := given.read(), bytes)):
        kinds = "a path, bytes, a binary file or a protobuf message"
        raise BadType(f"load: {name} is a {type(given).__name__}, but must be {kinds}")
    # A member of an archive has a name too, which says nothing of the files around it.
    if isinstance(raw := getattr(given, "raw", given), io.FileIO) and isinstance(raw.name, str):
        return InMemory(raw.name, data, Path(raw.name))
    return InMemory(called, data)


def _serialized(message: Any, called: str) -> bytes:
    from google.protobuf.message import EncodeError

    try:
        data: bytes = message.SerializePartialToString()
    except (EncodeError, ValueError):
        advice = "save it with external data, and load the file"
        raise TooLarge(f"{called} is past protobuf's limit of 2 GiB: {advice}") from None
    return data


def _nets(folder: Path) -> list[Path]:
    return [each for each in _files(folder) if each.suffix.lower() in _NET_SUFFIXES]


def _files(folder: Path) -> list[Path]:
    try:
        return sorted(x for x in folder.iterdir() if x.is_file() and not x.name.startswith("."))
    except OSError:
        return []
