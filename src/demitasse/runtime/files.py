"""Reading the files of a model, with an error for each way in which they go missing."""

from __future__ import annotations

import io
import os
import stat
from pathlib import Path
from typing import BinaryIO, NamedTuple, TypeAlias

import webencodings

from demitasse.errors import BadValue, TooLarge

#: Protobuf can hold no more.
_LARGEST_MESSAGE = 2**31 - 1
_LFS_POINTER = b"version https://git-lfs"


class InMemory(NamedTuple):
    """A file's bytes, which the caller has read."""

    name: str
    data: bytes
    #: Where they were read from, if that is known.
    path: Path | None = None

    def __str__(self) -> str:
        return self.name


File: TypeAlias = Path | InMemory


def _size_and_start(file: File) -> tuple[int, bytes]:
    if isinstance(file, InMemory):
        return len(file.data), file.data[: len(_LFS_POINTER)]
    try:
        if not stat.S_ISREG((info := file.stat()).st_mode):  # A pipe could hang a reader.
            raise BadValue(f"{file} is not a regular file")
        with file.open("rb") as stream:
            return info.st_size, stream.read(len(_LFS_POINTER))
    except (OSError, UnicodeError) as error:
        raise BadValue(f"{file} cannot be read: {getattr(error, 'strerror', error)}") from None


def size_of(path: File, may_be_empty: bool = False) -> int:
    size, start = _size_and_start(path)
    if not start and not may_be_empty:
        raise BadValue(f"{path} is empty")
    if start == _LFS_POINTER:
        raise BadValue(f"{path} is a Git LFS pointer: fetch the file itself with `git lfs pull`")
    return size


def opened(path: File) -> BinaryIO:
    """A protobuf file."""
    if size_of(path) > _LARGEST_MESSAGE:
        raise TooLarge(f"{path} is larger than protobuf's limit of 2 GiB")
    return io.BytesIO(path.data) if isinstance(path, InMemory) else path.open("rb")


def read_bytes(path: File, count: int = -1) -> bytes:
    with opened(path) as file:
        return file.read(count)


def decoded(data: bytes) -> str:
    """A text file's bytes: UTF-8, or UTF-16 after a byte order mark. Lines end in `\\n`."""
    advice = "save it as UTF-8"
    try:
        text, _ = webencodings.decode(data, "utf-8", errors="strict")
    except UnicodeDecodeError as error:
        line, byte = error.object.count(b"\n", 0, error.start) + 1, error.object[error.start]
        cause = f"line {line} has the byte {byte:#04x}, which is not valid {error.encoding.upper()}"
        raise BadValue(f"{cause}: {advice}") from None
    if "\0" in text:
        raise BadValue(f"it has NUL characters, as UTF-32 and unmarked UTF-16 do: {advice}")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def is_beside(path: Path, model: Path) -> bool:
    """Whether a file is within the folder of a model, once links are followed.

    If the model is itself a link, as in a download cache, the folder that it leads to counts too.
    """
    found = Path(os.path.realpath(path))
    homes = os.path.realpath(model.parent), os.path.dirname(os.path.realpath(model))
    return any(found.is_relative_to(home) for home in homes)
