"""The format of a checkpoint, which every later release must read. docs/distributed.md has it.

A manifest is not trusted. It can name no path but a folder beside it, and its sizes are compared
with those of the files before anything is allocated.
"""

from __future__ import annotations

import json
import os
import re
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from demitasse.distributed.collective import Collective
from demitasse.distributed.updates import OPTIMIZERS, state_layouts
from demitasse.errors import BadType, BadValue
from demitasse.ir.dtypes import DType, as_dtype

NAME, FORMAT, VERSION = "manifest.json", "demitasse.ShardedTable", 1
#: The folder of one save, and all that a save puts in it.
FOLDER = re.compile(r"shards-[0-9a-f]{16}")
FILE = re.compile(r"(table|moment[12]?)-[0-9]+\.npy|manifest\.json")

_DTYPES = ("float16", "bfloat16", "float32", "float64")
_MOST_BYTES = 64 << 20


class Manifest(NamedTuple):
    folder: str
    shape: tuple[int, int]
    dtype: str
    shards: int
    optimizer: str | None
    step: int
    #: For each array, the CRC-32 of the values in each shard's file.
    crc32: dict[str, list[int]]

    @property
    def layouts(self) -> dict[str, tuple[tuple[int, ...], DType]]:
        """The shape of a row and the dtype of each array."""
        width, dtype = self.shape[1], as_dtype(self.dtype, "dtype")
        return {"table": ((width,), dtype), **state_layouts(self.optimizer, width, dtype)}

    def text(self) -> bytes:
        fields = {"format": FORMAT, "version": VERSION, **self._asdict()}
        return json.dumps(fields, indent=1).encode() + b"\n"


def shared_path(call: Collective, path: Any) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise BadType(f"path is a {type(path).__name__}, but must be a string or a path")
    if not os.fspath(path):
        raise BadValue("path is empty, but must name a folder")
    call.agree(path=Path(path))
    call.vote()
    return Path(path)


@contextmanager
def reporting(action: str, path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        reason = error.strerror or error
        raise BadValue(f"cannot {action} {error.filename or path}: {reason}") from None


def file_name(array: str, shard: int) -> str:
    return f"{array}-{shard}.npy"


def stored(dtype: DType) -> DType:
    """That of a file. The .npy format has no bfloat16."""
    return np.dtype("<u2") if dtype.name == "bfloat16" else dtype.newbyteorder("<")


def opened(path: Path) -> BinaryIO:
    """A link could lead out of the checkpoint, and a pipe would never end."""
    if not stat.S_ISREG(path.lstat().st_mode):
        raise BadValue(f"{path} is not a regular file")
    return path.open("rb")


def fields_in(path: Path) -> dict[str, Any]:
    """Those of a table's manifest, of any version."""
    with opened(path) as file:
        text = file.read(_MOST_BYTES)
    try:
        fields = json.loads(text)
    except (ValueError, RecursionError):
        fields = None
    if not isinstance(fields, dict) or fields.get("format") != FORMAT:
        raise BadValue(f"{path} is damaged, or is not the manifest of a table")
    return fields


def read(path: Path) -> Manifest:
    fields = fields_in(path)

    def field(name: str, is_valid: Callable[[Any], Any], rule: str) -> Any:
        if name not in fields or not is_valid(fields[name]):
            found = f"{name} {fields[name]!r:.60}" if name in fields else f"no {name}"
            raise BadValue(f"{path} has {found}, but {rule}")
        return fields[name]

    def is_count(value: Any, least: int = 0) -> bool:
        return type(value) is int and least <= value < 1 << 62

    def are_counts(value: Any, length: int) -> bool:
        return type(value) is list and len(value) == length and all(map(is_count, value))

    field("version", lambda x: is_count(x) and x == VERSION, f"this release reads {VERSION}")
    manifest = Manifest(
        field("folder", lambda x: type(x) is str and FOLDER.fullmatch(x), "a save makes no such"),
        tuple(field("shape", lambda x: are_counts(x, 2) and x[1], "needs rows and columns")),
        field("dtype", _DTYPES.__contains__, f"needs one of {', '.join(_DTYPES)}"),
        field("shards", lambda x: is_count(x, 1), "needs a positive integer"),
        field("optimizer", (None, *OPTIMIZERS).__contains__, "this release knows no such"),
        field("step", is_count, "needs a count"),
        {},
    )

    def is_complete(sums: Any) -> bool:
        has_arrays = type(sums) is dict and sums.keys() == manifest.layouts.keys()
        return has_arrays and all(are_counts(each, manifest.shards) for each in sums.values())

    rule = f"needs one for each shard of {', '.join(manifest.layouts)}"
    return manifest._replace(crc32=field("crc32", is_complete, rule))
