"""Writing a file so that it changes all at once, through a draft beside it.

A writer holds a lock on its draft, which the system drops if the process dies. So a draft that can
be locked is abandoned, and the next writer in that folder removes it.
"""

from __future__ import annotations

import os
import re
import secrets
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

_DRAFT = re.compile(r"\..{1,40}\.[0-9a-f]{12}\.part", re.DOTALL)

if sys.platform == "win32":
    #: There an open file can be neither removed nor renamed, so a live draft is closed briefly.
    _GRACE_SECONDS = 60

    def _claim(file: BinaryIO, draft: Path) -> bool:
        return True

    def _copy_mode(target: Path, draft: Path) -> None:
        """The only mode is read-only, with which a draft that is refused could not be removed."""

    def _remove_if_abandoned(draft: str) -> None:
        if time.time() - os.path.getmtime(draft) > _GRACE_SECONDS:
            os.unlink(draft)

    def _publish(file: BinaryIO, draft: Path, target: Path) -> None:
        file.close()
        draft.replace(target)

else:
    import fcntl
    from shutil import copymode as _copy_mode

    def _claim(file: BinaryIO, draft: Path) -> bool:
        """False if another writer removed it before it was locked."""
        with suppress(OSError):  # Where there are no locks, no draft is removed.
            fcntl.flock(file, fcntl.LOCK_EX)
        return draft.exists()

    def _remove_if_abandoned(draft: str) -> None:
        descriptor = os.open(draft, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
            os.unlink(draft)
        finally:
            os.close(descriptor)

    def _publish(file: BinaryIO, draft: Path, target: Path) -> None:
        draft.replace(target)
        with suppress(OSError):  # Not every file system can sync a folder.
            folder = os.open(target.parent, os.O_RDONLY)
            try:
                os.fsync(folder)
            finally:
                os.close(folder)


def _remove_abandoned(folder: Path) -> None:
    """Those of any file, as each checkpoint of a run may have a name of its own."""
    with suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            if _DRAFT.fullmatch(entry.name) and entry.is_file(follow_symlinks=False):
                with suppress(OSError):
                    _remove_if_abandoned(entry.path)


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """The file changes only once the new one is whole on the disk, and keeps its permissions."""
    target = Path(os.path.realpath(path))
    _remove_abandoned(target.parent)
    while True:
        draft = target.with_name(f".{target.name[:40]}.{secrets.token_hex(6)}.part")
        try:
            with draft.open("xb") as file:
                if not _claim(file, draft):
                    continue
                with suppress(OSError):
                    _copy_mode(target, draft)
                yield file
                file.flush()
                os.fsync(file.fileno())
                _publish(file, draft, target)
                return
        finally:
            with suppress(OSError):
                draft.unlink()
