"""The files that commands read arrays from and write results to."""

from __future__ import annotations

import os
import zipfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np

from demitasse.cli.images import Coding
from demitasse.cli.options import named, next_input, no_such_input
from demitasse.errors import BadValue
from demitasse.ir.dtypes import NumPyArray
from demitasse.ir.source import SourceGraph, blaming
from demitasse.runtime import drafts
from demitasse.runtime.files import decoded, read_bytes, size_of

_ARRAY_STARTS = b"\x93NUMPY", b"PK\x03\x04"
#: A zip file has 16 bits for the bytes of a name.
_LONGEST_NAME = 16_000


def _stored(path: Path) -> Any:
    """An array, a dict of them, or None for a file of another kind."""
    size_of(path)
    with path.open("rb") as file:
        if not file.read(6).startswith(_ARRAY_STARTS):
            return None
        file.seek(0)
        try:
            found = np.load(file, allow_pickle=False)
            return found if isinstance(found, np.ndarray) else dict(found)
        except Exception as error:  # NumPy, its header parser and zipfile each have their own.
            raise BadValue(f"{path} is cut off or holds no plain arrays: {error}") from None


def read_inputs(
    graph: SourceGraph, texts: Sequence[str], coding: Coding
) -> tuple[dict[str, NumPyArray], Coding, list[Path]]:
    """The arrays, the coding of the last image, and the files. Unnamed ones fill inputs in turn."""
    arrays, loose, paths, used = dict[str, NumPyArray](), [], [], coding

    def give(name: str, path: Path, array: Any) -> None:
        nonlocal used
        if name in arrays:
            raise BadValue(f"the input {name!r} is given twice")
        arrays[name] = (
            (used := coding.completed(graph, name)).read(path) if array is None else array
        )

    for text in texts:
        name, rest = named(text, [*graph.inputs, *graph.weights])
        if name is None and "=" in text and not os.path.exists(text):
            raise no_such_input(text.partition("=")[0], graph)
        paths.append(path := Path(rest))
        if isinstance(found := _stored(path), dict):
            if name is None and [*found] != ["arr_0"]:
                for key, array in found.items():
                    give(key, path, array)
                continue
            if name not in found and len(found) != 1:
                raise BadValue(f"{path} holds no array called {name!r}")
            found = found[name] if name in found else found.popitem()[1]
        if name is None:
            loose.append((path, found))
        else:
            give(name, path, found)
    for path, found in loose:
        give(next_input(graph, arrays, str(path)), path, found)
    return arrays, used, paths


def read_labels(path: Path) -> list[str]:
    """One to a line. Blank lines count, but for those at the end."""
    data = read_bytes(path)
    with blaming(lambda: str(path)):
        text = decoded(data).rstrip()
    return [line.strip() for line in text.split("\n")] if text else []


def check_target(path: Path | None, sources: Iterable[Path | None]) -> None:
    """Before any long work."""
    if path is None:
        return
    if not path.parent.is_dir() or (path.exists() and not path.is_file()):
        raise BadValue(f"{path} cannot be written: it must be a file in a folder that exists")
    if path.exists() and any(x and path.samefile(x) for x in sources):
        raise BadValue(f"{path} is part of a model or is an input, and would be lost")


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """The file changes only once all of it is written."""
    try:
        with drafts.replacing(path) as file:
            yield file
    except OSError as error:
        raise BadValue(f"{path} cannot be written: {error.strerror or error}") from None


def storable(array: NumPyArray) -> NumPyArray:
    """In a dtype that NumPy reads back without pickles or other packages."""
    if array.dtype.hasobject:
        return array.astype(str if all(isinstance(x, str) for x in array.flat) else bytes)
    return array.astype(np.float32) if array.dtype.name == "bfloat16" else array


def write_arrays(file: IO[bytes], arrays: Mapping[str, NumPyArray]) -> None:
    """As `numpy.savez`, which would take some names for its own options."""
    with zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            if (
                "\0" in name
                or len(name) > _LONGEST_NAME
                or ".." in name.replace("\\", "/").split("/")[:-1]
            ):
                raise BadValue(
                    f"the output {name!r} has a name that an .npz file cannot hold safely"
                )
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, storable(array), allow_pickle=False)
