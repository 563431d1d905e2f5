"""`load`: from a path to a `Model`. Each format's code is imported when it is met."""

from __future__ import annotations

import os
from pathlib import Path

from demitasse.errors import BadType, BadValue
from demitasse.ir.source import SourceGraph, listing
from demitasse.jit import llvm
from demitasse.runtime.files import is_beside, read_bytes
from demitasse.runtime.model import Model

#: An ONNX model starts with the tag of its IR version. No Caffe2 net does.
_ONNX_START = b"\x08"
_NET_SUFFIXES = (".pb", ".pbtxt", ".prototxt")


def load(path: str | os.PathLike[str], init: str | os.PathLike[str] | None = None) -> Model:
    """Read an ONNX model, or a Caffe2 predict net with its init net.

    Args:
        path: An ONNX file; a predict net, binary or text; or a folder that holds either.
        init: The init net. By default, the one beside the predict net.
    """
    return Model(read_graph(path, init))


def read_graph(
    path: str | os.PathLike[str], init: str | os.PathLike[str] | None = None
) -> SourceGraph:
    file, init_file = _path(path, "path"), None if init is None else _path(init, "init")
    is_folder = os.path.isdir(file)
    if is_folder and (models := [each for each in _files(file) if each.suffix.lower() == ".onnx"]):
        if len(models) > 1:
            raise BadValue(f"{file} holds several models: {listing([x.name for x in models])}")
        file, is_folder = models[0], False
    if not is_folder and (read_bytes(file, 1) == _ONNX_START or file.suffix.lower() == ".onnx"):
        if init_file is not None:
            raise BadValue(f"{file} is an ONNX model, which has no init net")
        try:
            with llvm.lock:
                from demitasse.onnx.reading import read_model
        except ModuleNotFoundError as error:
            need = f"the package {error.name}: pip install onnx"
            raise BadValue(f"{file} is an ONNX model, which needs {need}") from None
        return read_model(file)

    with llvm.lock:
        from demitasse.caffe2.runtime import files

    others = _files(file if is_folder else file.parent)
    nets = [each for each in others if each.suffix.lower() in _NET_SUFFIXES]
    if is_folder:
        # With no telling names, any file may be a net.
        return files.read_folder(file, nets if len(nets) > 1 else others, init_file, nets)
    return files.read_pair(file, init_file, [each for each in nets if is_beside(each, file)])


def _path(given: object, name: str) -> Path:
    if not isinstance(given, str | os.PathLike):
        raise BadType(f"load: {name} is a {type(given).__name__}, but must be a path")
    if "\0" in (text := os.fsdecode(given)) or not text:
        raise BadValue(f"load: {name} is {text!r}, which is no path")
    return Path(text)


def _files(folder: Path) -> list[Path]:
    try:
        return sorted(x for x in folder.iterdir() if x.is_file() and not x.name.startswith("."))
    except OSError:
        return []
