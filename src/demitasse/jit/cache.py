"""Object code on disk.

An entry is the SHA-256 of its key and its code, then the code. Whatever goes wrong in reading
one is a miss: LLVM never sees bytes that were not checked. Entries are executable code, so
only those that no other user (but root) could have written are read.
"""

from __future__ import annotations

import hashlib
import os
import re
import stat
import sys
import warnings
from contextlib import suppress
from functools import cache
from pathlib import Path

import llvmlite

from demitasse.jit import llvm

_DIGEST_BYTES = 32
_LARGEST_ENTRY = 64 << 20
_warned: set[Path] = set()


def directory() -> Path:
    chosen = os.environ.get("DEMITASSE_CACHE_DIR")
    if chosen:
        return Path(os.path.expanduser(chosen))
    import platformdirs

    return Path(platformdirs.user_cache_dir("demitasse", appauthor=False))


def entries() -> dict[Path, int]:
    """The size of each file that the cache has written, abandoned drafts among them."""
    found = {}
    for path in directory().glob("*"):
        if re.fullmatch(r"[0-9a-f]{40}\.(o|[0-9a-f]{16}\.tmp)", path.name):
            with suppress(FileNotFoundError):
                found[path] = path.lstat().st_size
    return found


@cache
def _generator() -> bytes | None:
    """A digest of all that turns a description into code, or None if there is no source."""
    package = Path(__file__).parent.parent
    files = sorted([*package.glob("jit/*.py"), *package.glob("kernels/**/*.py")])
    digest = hashlib.sha256(f"{llvmlite.__version__} {llvm.version()}".encode())
    for file in files:
        digest.update(file.read_bytes())
    return digest.digest() if files else None


def key_for(description: str) -> str | None:
    """The name of the entry for a piece of code, or None if none can be trusted."""
    generator = _generator()
    if generator is None:
        return None
    return hashlib.sha256(generator + description.encode()).hexdigest()[:40]


def _checksum(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()


def _is_private(info: os.stat_result) -> bool:
    if sys.platform == "win32":
        return True
    shared = info.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    return info.st_uid in (os.geteuid(), 0) and not shared


def read(key: str) -> bytes | None:
    # Without O_NONBLOCK, a pipe in an entry's place would hang the call.
    flags = os.O_RDONLY | getattr(os, "O_NONBLOCK", 0) | getattr(os, "O_BINARY", 0)
    with suppress(OSError):
        descriptor = os.open(directory() / f"{key}.o", flags)
        try:
            info = os.fstat(descriptor)
            if stat.S_ISREG(info.st_mode) and _is_private(info):
                entry = os.read(descriptor, min(info.st_size, _LARGEST_ENTRY))
                code = entry[_DIGEST_BYTES:]
                if entry[:_DIGEST_BYTES] == _checksum(key, code):
                    return code
        finally:
            os.close(descriptor)
    return None


def write(key: str, code: bytes) -> None:
    folder = directory()
    draft = folder / f"{key}.{os.urandom(8).hex()}.tmp"
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        # Readable by others if the folder is, so that root can build a cache into an image.
        with open(draft, "xb", opener=lambda path, flags: os.open(path, flags, 0o644)) as file:
            file.write(_checksum(key, code) + code)
        os.replace(draft, folder / f"{key}.o")
    except OSError as error:
        with suppress(OSError):
            draft.unlink()
        if folder not in _warned:
            _warned.add(folder)
            warnings.warn(
                f"Demitasse's kernel cache in {folder} cannot grow ({error.strerror}), so each "
                "process will compile the kernels that it lacks. Set DEMITASSE_CACHE_DIR to a "
                "writable folder to keep them.",
                RuntimeWarning,
                stacklevel=2,
            )
