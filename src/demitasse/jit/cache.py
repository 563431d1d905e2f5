"""Object code on disk.

An entry is the SHA-256 of its key and its code, then the code. Whatever goes wrong in reading
one is a miss: no byte is run that was not checked. Entries are executable code, so
only those that no other user (but root) could have written are read.

An entry's modification time is that of its last use, and the least recently used are evicted.
"""

from __future__ import annotations

import hashlib
import os
import re
import stat
import sys
import time
import warnings
from contextlib import suppress
from functools import cache
from pathlib import Path

import llvmlite

_DIGEST_BYTES = 32
_LARGEST_ENTRY = 64 << 20
#: Some 10,000 kernels. Eviction leaves three quarters of it.
_MOST_BYTES = 64 << 20
#: A process measures the folder at its first write, and again when it has written so much.
_BYTES_BETWEEN_SWEEPS = 1 << 20
#: In seconds: a use is noted, and a draft is taken for abandoned, after this long.
_A_WHILE = 3600
#: Windows cannot replace a file that is open. Its reader has the same code, or will write it too.
_IN_USE = (PermissionError,) if sys.platform == "win32" else ()
_warned: set[Path] = set()
#: For each folder, the bytes written since it was measured.
_unmeasured: dict[Path, int] = {}


def directory() -> Path | None:
    """None for a user who has no home and has named no other."""
    chosen = os.environ.get("DEMITASSE_CACHE_DIR")
    if chosen:
        return Path(os.path.expanduser(chosen))
    import platformdirs

    try:
        folder = Path(platformdirs.user_cache_dir("demitasse", appauthor=False))
    except RuntimeError:
        return None
    return folder if folder.is_absolute() else None


def entries() -> dict[Path, int]:
    """The size of each file that the cache has written, abandoned drafts among them."""
    return {path: info.st_size for path, info in _files().items()}


def _files() -> dict[Path, os.stat_result]:
    found, folder = {}, directory()
    for path in [] if folder is None else folder.glob("*"):
        if re.fullmatch(r"[0-9a-f]{40}\.(o|[0-9a-f]{16}\.tmp)", path.name):
            with suppress(FileNotFoundError, *_IN_USE):  # Another process is deleting it.
                found[path] = path.lstat()
    return found


@cache
def _generator() -> bytes | None:
    """A digest of all that turns a description into code, if that can be told.

    It is our source, or the zip file or frozen program that holds it.
    """
    package = Path(__file__).parent.parent
    files = sorted([*package.glob("jit/*.py"), *package.glob("kernels/**/*.py")])
    digest = hashlib.sha256(llvmlite.__version__.encode())
    for file in files:
        digest.update(file.read_bytes())
    if not files:
        frozen = sys.executable if getattr(sys, "frozen", False) else None
        if (bundle := getattr(__spec__.loader, "archive", frozen)) is None:
            return None
        info = os.stat(bundle)
        digest.update(repr((bundle, info.st_size, info.st_mtime_ns)).encode())
    return digest.digest()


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
    if (folder := directory()) is None:
        return None
    with suppress(OSError):
        descriptor = os.open(path := folder / f"{key}.o", flags)
        try:
            info = os.fstat(descriptor)
            if stat.S_ISREG(info.st_mode) and _is_private(info):
                entry = os.read(descriptor, min(info.st_size, _LARGEST_ENTRY))
                code = entry[_DIGEST_BYTES:]
                if entry[:_DIGEST_BYTES] == _checksum(key, code):
                    if info.st_mtime < time.time() - _A_WHILE:
                        with suppress(OSError):
                            os.utime(path)
                    return code
        finally:
            os.close(descriptor)
    return None


def write(key: str, code: bytes) -> None:
    if (folder := directory()) is None:
        return
    draft = folder / f"{key}.{os.urandom(8).hex()}.tmp"
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        # Readable by others if the folder is, so that root can build a cache into an image.
        with open(draft, "xb", opener=lambda path, flags: os.open(path, flags, 0o644)) as file:
            file.write(_checksum(key, code) + code)
        with suppress(*_IN_USE):
            os.replace(draft, folder / f"{key}.o")
        _unmeasured[folder] = _unmeasured.get(folder, _BYTES_BETWEEN_SWEEPS) + len(code)
        if _unmeasured[folder] >= _BYTES_BETWEEN_SWEEPS:
            _unmeasured[folder] = 0
            _evict()
    except OSError as error:
        if folder not in _warned:
            _warned.add(folder)
            warnings.warn(
                f"Demitasse's kernel cache in {folder} cannot grow ({error.strerror}), so each "
                "process will compile the kernels that it lacks. Set DEMITASSE_CACHE_DIR to a "
                "writable folder to keep them.",
                RuntimeWarning,
                stacklevel=2,
            )
    finally:
        with suppress(OSError):
            draft.unlink()


def _evict() -> None:
    found, abandoned = _files(), time.time() - _A_WHILE
    total = sum(info.st_size for info in found.values())
    excess = total - _MOST_BYTES * 3 // 4 if total > _MOST_BYTES else 0
    for path, info in sorted(found.items(), key=lambda entry: entry[1].st_mtime):
        if info.st_mtime < abandoned if path.suffix == ".tmp" else excess > 0:
            with suppress(OSError):
                path.unlink()
                excess -= info.st_size
