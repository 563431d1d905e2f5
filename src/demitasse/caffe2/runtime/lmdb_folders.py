"""LMDB databases, each a folder with a file `data.mdb`, through the package `lmdb`.

That package lets a process open a database only once, and a program may use it too. So one is open
here only for the length of a call.
"""

from __future__ import annotations

import gc
import os
import sys
import threading
import weakref
from collections.abc import Generator, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

from demitasse.caffe2.runtime.lmdb_pages import Pages
from demitasse.caffe2.runtime.records import Bookmark, Record, label, version_of
from demitasse.errors import BadValue
from demitasse.jit import llvm
from demitasse.runtime import drafts

IS_SORTED = True
_DATA, _LONGEST_KEY = "data.mdb", 511

#: Held while a database is open, which none then is in a forked child.
_lock = threading.RLock()
if sys.platform != "win32":
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )
#: Those that the program has open itself.
_borrowed: weakref.WeakValueDictionary[Path, Any] = weakref.WeakValueDictionary()


@cache
def _package() -> Any:
    try:
        with llvm.lock:
            import lmdb
            import lmdb.verify
    except ModuleNotFoundError:
        raise BadValue("LMDB needs the package lmdb: pip install 'lmdb>=3'") from None
    return lmdb


def exists(path: Path) -> bool:
    return (path / _DATA).is_file()


def _is_at(environment: Any, path: Path) -> bool:
    with suppress(_package().Error, OSError):
        return os.path.samefile(environment.path(), path)
    return False


def _the_programs_own(path: Path) -> Any:
    """The package has no way to ask for it, so it is looked for among the live objects."""
    if path in _borrowed and _is_at(found := _borrowed[path], path):
        return found
    holders, kind = gc.get_objects(), _package().Environment
    frame: Any = sys._getframe(1)
    while frame := frame.f_back:
        holders.append(list(frame.f_locals.values()))
    for each in gc.get_referents(*holders):
        if type(each) is kind and _is_at(each, path):
            _borrowed[path] = each
            return each
    raise BadValue("the program has it open through the package lmdb, and must close it first")


@lru_cache(256)
def _damage(path: Path, version: Any) -> str:
    """The end of a sentence about it, if there is any. A page that nothing uses does no harm."""
    try:
        faults = [fault for fault in _package().verify.verify(str(path)) if "a leak" not in fault]
    except _package().verify.VerifyError as error:
        return f": {error}"
    with (path / _DATA).open("rb") as file:
        pages = Pages(file)
        if not (faults or pages.headers_agree()):
            faults = ["pages 0 and 1 are not those of two transactions in a row"]
        record = pages.first_damage(faults)
    return f" at {record}" * bool(record) + f": {'; '.join(faults[:3])}" if faults else ""


def _sound_version(path: Path) -> tuple[int, ...]:
    """LMDB trusts its file, and a damaged one would kill the process. So each is checked once."""
    if not exists(path):
        path.stat()
        raise BadValue(f"it is not a folder with a file {_DATA}")
    if damage := _damage(path, version := version_of((path / _DATA).stat())):
        raise BadValue(f"{_DATA} is damaged or cut short{damage}")
    return version


@contextmanager
def _opened(path: Path, **options: Any) -> Iterator[Any]:
    lmdb = _package()
    try:
        with _lock:
            try:
                environment = own = lmdb.open(str(path), create=False, **options)
            except lmdb.Error as error:
                if "already open" not in str(error):
                    raise
                environment, own = _the_programs_own(path), None
            try:
                yield environment
            finally:
                if own is not None:
                    own.close()
    except lmdb.Error as error:
        raise BadValue(str(error).removeprefix(f"{path}: ")) from None


def scan(path: Path, start: Bookmark) -> Generator[Record]:
    """An address is the least key that the next record may have: the last key, and a zero."""
    version, least = _sound_version(path), start.address
    with _opened(path, readonly=True, lock=False) as environment, environment.begin() as reading:
        cursor, version = reading.cursor(), (*version, reading.id())
        if number := start.number if start.version == version else 0:
            # The check of the pages does not show that their index leads to the right ones.
            if not cursor.set_key(key := least[:-1]):
                raise BadValue(f"{_DATA} is damaged: its index has lost {label(number - 1, key)}")
            has_more = cursor.next_nodup()
        else:
            has_more = cursor.first()
            while has_more and (cursor.key() < least if least else number < start.number):
                number, has_more = number + 1, cursor.next()
        while has_more:
            key, value = cursor.item()
            yield Record(key, value, Bookmark(number := number + 1, version, key + b"\0"))
            has_more = cursor.next()


def check(key: bytes, value: bytes) -> None:
    if not 0 < len(key) <= _LONGEST_KEY:
        raise BadValue(f"the key {key[:80]!r} has {len(key)} bytes, not 1 to {_LONGEST_KEY}")


def _put(environment: Any, pairs: list[tuple[bytes, bytes]]) -> None:
    while True:
        try:
            with environment.begin(write=True) as writing:
                writing.cursor().putmulti(pairs)
            return
        except _package().MapFullError:
            environment.set_mapsize(2 * environment.info()["map_size"])


def replace(path: Path, pairs: Iterable[tuple[bytes, bytes]]) -> None:
    """A new folder is hidden until it is whole."""
    lmdb, is_new = _package(), not path.exists()
    if not (is_new or path.is_dir()):
        raise BadValue("it is not a folder")
    folder = path.with_name(f".{path.name}.part") if is_new else path
    folder.mkdir(exist_ok=True)
    try:
        with drafts.replacing(folder / _DATA) as draft:
            with lmdb.open(draft.name, subdir=False, lock=False, sync=False) as environment:
                for pair in pairs:
                    _put(environment, [pair])
        if is_new:
            folder.rename(path)
    except lmdb.Error as error:
        raise BadValue(str(error)) from None
    finally:
        if is_new:
            with suppress(OSError):
                folder.rmdir()


def add(path: Path, pairs: Iterable[tuple[bytes, bytes]]) -> None:
    """All of them or none. A key that is there already gets the new value."""
    with _opened(path) as environment:
        _put(environment, list(pairs))
