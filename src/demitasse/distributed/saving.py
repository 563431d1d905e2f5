"""Writing a checkpoint, so that a crash at any moment leaves the old one or the new one.

The shards go into a new folder, and reach the disk. Then rank 0 puts a new manifest in the place
of the old, which is the commit. Only when that too is on the disk does the old folder go.
"""

from __future__ import annotations

import os
import secrets
import sys
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from demitasse.distributed import manifests
from demitasse.distributed.collective import Collective
from demitasse.distributed.manifests import Manifest, reporting
from demitasse.distributed.memory import chunks, raw
from demitasse.distributed.shards import Shard
from demitasse.errors import BadValue
from demitasse.ir.dtypes import NumPyArray

LOCK = ".demitasse-lock"


def save(call: Collective, shard: Shard, path: Any) -> None:
    root, name = manifests.shared_path(call, path), f"shards-{secrets.token_hex(8)}"
    with ExitStack() as held, ExitStack() as undo:
        # Rank 0 may clear up only after a vote, when no other is still writing.
        with call.together(), reporting("write", root):
            if call.rank == 0:
                _make_folders(root)
                held.enter_context(_locked(root))
                _make_room(root)
                (root / name).mkdir()
                undo.callback(_remove, root / name)
            folder = root / call.gather(name)[0]
            if not folder.is_dir():
                raise BadValue(f"{root} is not the folder that rank 0 sees, but all must share it")
            own = {
                array: _write(folder / manifests.file_name(array, call.rank), values)
                for array, values in {"table": shard.table, **shard.state}.items()
            }
            sums = call.gather(own)
        if call.rank != 0:
            return
        crc32 = {array: [each[array] for each in sums] for array in own}
        facts = shard.shape, shard.table.dtype.name, call.size, shard.optimizer, shard.step
        with reporting("write", root):
            with _durable(folder / manifests.NAME) as file:
                file.write(Manifest(name, *facts, crc32).text())
            _sync(folder)
            _sync(root)
            undo.pop_all()  # A rename that reports an error, or is interrupted, may have been made.
            os.replace(folder / manifests.NAME, root / manifests.NAME)
            _sync(root)
        for other in _saves_in(root) - {name}:
            _remove(root / other)


def _make_room(root: Path) -> None:
    """Remove what killed saves left, or a disk with room for two could never take another."""
    unused = _saves_in(root)
    if os.path.lexists(root / manifests.NAME):
        fields = manifests.fields_in(root / manifests.NAME)  # Or it is not ours to replace.
        if fields.get("version") != manifests.VERSION or str(fields.get("folder")) not in unused:
            return  # It may need any of them.
        unused.remove(fields["folder"])
    if unused:
        _sync(root)  # A save may have died before its commit reached the disk.
    for other in unused:
        _remove(root / other)


def _saves_in(root: Path) -> set[str]:
    with suppress(OSError):
        return set(filter(manifests.FOLDER.fullmatch, os.listdir(root)))
    return set()


def _write(path: Path, array: NumPyArray) -> int:
    """Gives the checksum."""
    dtype, checksum = manifests.stored(array.dtype), 0
    header = {"descr": dtype.str, "fortran_order": False, "shape": array.shape}
    with reporting("write", path), _durable(path) as file:
        np.lib.format.write_array_header_1_0(file, header)
        for part in chunks(array.nbytes, 1):
            file.write(data := raw(array)[part].data)
            checksum = zlib.crc32(data, checksum)
    return checksum


@contextmanager
def _durable(path: Path) -> Iterator[BinaryIO]:
    with path.open("xb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())


def _make_folders(path: Path) -> None:
    if not path.is_dir():
        _make_folders(path.absolute().parent)
        path.mkdir(exist_ok=True)
        _sync(path.absolute().parent)


def _remove(folder: Path) -> None:
    """Only what a save makes, and through no link. What stays does no harm."""
    with suppress(OSError):
        if not folder.is_symlink():
            for file in folder.iterdir():
                if manifests.FILE.fullmatch(file.name):
                    file.unlink()
            folder.rmdir()


if sys.platform == "win32":  # It cannot open a folder.

    def _sync(folder: Path) -> None:
        pass

    @contextmanager
    def _locked(folder: Path) -> Iterator[None]:
        yield

else:
    import errno
    import fcntl

    @contextmanager
    def _descriptor(path: Path, flags: int) -> Iterator[int]:
        descriptor = os.open(path, flags, 0o666)
        try:
            yield descriptor
        finally:
            os.close(descriptor)

    def _sync(folder: Path) -> None:
        with _descriptor(folder, os.O_RDONLY) as descriptor:
            try:
                os.fsync(descriptor)
            except OSError as error:
                if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Not all file systems can.
                    raise

    @contextmanager
    def _locked(folder: Path) -> Iterator[None]:
        """Two saves at once would each remove the other's shards.

        NFS can lock only a file that is open for writing, and so not the folder itself.
        """
        path = folder / LOCK
        with _descriptor(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW) as descriptor:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                is_ours = os.path.samestat(os.fstat(descriptor), path.lstat())
            except OSError as error:  # Not all file systems have locks.
                is_ours = error.errno not in (errno.EAGAIN, errno.ENOENT, errno.ESTALE)
            if not is_ours:
                raise BadValue(f"another save to {folder} is under way")
            try:
                yield
            finally:
                with suppress(OSError):
                    path.unlink()
