"""Saving and loading, also where the disk fails or the files are not what they should be."""

import errno
import fcntl
import io
import json
import os
import signal
import stat
import sys
import zlib
from contextlib import contextmanager, nullcontext

import ml_dtypes
import numpy as np
from common import IS_LAST, ON_LAST, RANK, SIZE, WORLD, assert_same, on_last, own, patched, refused
from lookups import TABLE
from mpi4py import MPI

from demitasse.distributed import ShardedTable, memory, saving

FOLDER = "shards-0123456789abcdef"


@contextmanager
def between_barriers():
    """Gives whether this is the rank to change files."""
    WORLD.Barrier()
    yield RANK == 0
    WORLD.Barrier()


def train(table, optimizer):
    """With a batch on one rank only, the bits do not depend on how many there are."""
    indices = np.arange(30 * (table.comm.rank == 0)).reshape(-1, 1)
    out, pullback = table.vjp(indices, "sum")
    table.update(pullback(out)["table"], optimizer, lr=0.1)
    return table


def assert_alike(table, whole):
    """`whole` is on one rank."""
    assert (table.shape, table.optimizer, table.step) == (whole.shape, whole.optimizer, whole.step)
    assert list(table.state) == list(whole.state)
    for name, array in {"table": whole.shard, **whole.state}.items():
        assert_same(table.state.get(name, table.shard), array[table.rows])


def write_version_1(root, arrays, shards, **fields):
    """From the manual alone. Every later release must load this, so never change it."""
    (root / FOLDER).mkdir(parents=True)
    sums = {name: [] for name in arrays}
    for name, array in arrays.items():
        for shard in range(shards):
            np.save(root / FOLDER / f"{name}-{shard}.npy", array[shard::shards].copy())
            sums[name].append(zlib.crc32(array[shard::shards].tobytes()))
    manifest = {"format": "demitasse.ShardedTable", "version": 1, "folder": FOLDER}
    manifest |= {"shape": arrays["table"].shape, "dtype": "float32", "shards": shards}
    manifest |= {"optimizer": None, "step": 0, "crc32": sums} | fields
    (root / "manifest.json").write_text(json.dumps(manifest), encoding="utf-8")


def check_version_1_on_any_number_of_shards(folder):
    bits = np.arange(41 * 3, dtype="<u2").reshape(41, 3) + 16000
    adam = {"table": TABLE, "moment1": TABLE + 1, "moment2": TABLE**2}
    for shards, arrays, fields in [
        *[(shards, adam, {"optimizer": "adam", "step": 9}) for shards in (1, 2, 3, 4, 6, 7)],
        (5, {"table": TABLE[:2], "moment": TABLE[2:4]}, {"optimizer": "adagrad"}),
        (8, {"table": np.float64(TABLE)}, {"dtype": "float64", "optimizer": "sgd"}),
        (
            9,
            {"table": bits, "moment": TABLE[:, 0]},
            {"dtype": "bfloat16", "optimizer": "rowwise_adagrad"},
        ),
    ]:
        with between_barriers() as is_first:
            if is_first:
                write_version_1(folder / str(shards), arrays, shards, **fields)
        with patched(memory, "CHUNK_BYTES", 250):
            table = ShardedTable.load(folder / str(shards))
        assert (table.optimizer, table.step) == (fields["optimizer"], fields.get("step", 0))
        assert table.dtype.name == fields.get("dtype", "float32")
        assert ["table", *table.state] == list(arrays)
        for name, array in arrays.items():
            assert_same(table.state.get(name, table.shard).view(array.dtype), own(array))


def check_a_save_is_version_1(folder):
    table = train(ShardedTable.from_array(TABLE.astype(ml_dtypes.bfloat16)), "rowwise_adagrad")
    with patched(memory, "CHUNK_BYTES", 250):
        table.save(folder / "new" / "table")
    manifest = json.loads((folder / "new/table/manifest.json").read_text(encoding="utf-8"))
    arrays = {"table": table.shard.view("<u2"), "moment": table.state["moment"]}
    assert arrays["moment"].dtype == np.float32
    for name, array in arrays.items():
        assert_same(
            np.load(folder / "new/table" / manifest["folder"] / f"{name}-{RANK}.npy"), array
        )
    assert manifest == {
        "format": "demitasse.ShardedTable",
        "version": 1,
        "folder": manifest["folder"],
        "shape": [41, 12],
        "dtype": "bfloat16",
        "shards": SIZE,
        "optimizer": "rowwise_adagrad",
        "step": 1,
        "crc32": {name: WORLD.allgather(zlib.crc32(x.tobytes())) for name, x in arrays.items()},
    }


def check_training_goes_on_with_other_ranks(folder):
    whole = train(ShardedTable.from_array(TABLE, MPI.COMM_SELF), "adam")
    train(ShardedTable.from_array(TABLE), "adam").save(folder)
    fewer = WORLD.Split(IS_LAST)
    table = ShardedTable.load(folder, fewer)
    assert_alike(table, whole)
    train(table, "adam")
    with between_barriers():
        if not IS_LAST or SIZE == 1:
            table.save(str(folder))
    assert_alike(train(ShardedTable.load(folder), "adam"), train(train(whole, "adam"), "adam"))


def check_only_our_own_files_go(folder):
    table, kept = ShardedTable.from_array(TABLE), folder / "shards-0000000000000000"
    theirs = [folder / "table-0.npy", kept / "notes.txt", folder / "elsewhere" / "table-0.npy"]
    with between_barriers() as is_first:
        if is_first:
            for path in *theirs, kept / "table-7.npy":
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_text("theirs", encoding="utf-8")
            (folder / "shards-1111111111111111").symlink_to(folder / "elsewhere")
    table.save(folder)
    table.save(folder)
    latest = json.loads((folder / "manifest.json").read_text(encoding="utf-8"))["folder"]
    others = {"manifest.json", "table-0.npy", "elsewhere", kept.name, "shards-1111111111111111"}
    assert set(os.listdir(folder)) == {latest, *others}
    assert os.listdir(kept) == ["notes.txt"]
    assert [path.read_text(encoding="utf-8") for path in theirs] == ["theirs"] * 3
    with between_barriers() as is_first:
        if is_first:
            (folder / "manifest.json").write_text('{"name": "an app"}', encoding="utf-8")
    with refused(ValueError, "manifest.json is damaged, or is not the manifest of a table"):
        table.save(folder)
    assert (folder / "manifest.json").read_text(encoding="utf-8") == '{"name": "an app"}'


def check_the_order_of_a_commit(folder):
    table, events = train(ShardedTable.from_array(TABLE), "adagrad"), []
    table.save(folder)
    fsync, replace = os.fsync, os.replace
    if RANK == 0:  # As if a save had died just after its commit, which is not yet on the disk.
        (folder / FOLDER).mkdir()

    def noting(function, name):
        return lambda *arguments: (events.append(name(*arguments)), function(*arguments))

    def synced(descriptor):
        found = os.fstat(descriptor)
        is_root = os.path.samestat(found, folder.stat())
        return "root" if is_root else "folder" if stat.S_ISDIR(found.st_mode) else "file"

    with (
        patched(os, "fsync", noting(fsync, synced)),
        patched(os, "replace", noting(replace, lambda *paths: "commit")),
        patched(saving, "_remove", noting(saving._remove, lambda path: "remove")),
    ):
        table.save(folder)
    committing = ["file", "folder", "root", "commit", "root", "remove"]
    assert events == ["root", "remove"] * (RANK == 0) + ["file"] * 2 + committing * (RANK == 0)


def check_a_failed_save_loses_nothing(folder):
    table, fsync, left = ShardedTable.from_array(TABLE), os.fsync, [0]
    table.save(folder)
    before = sorted(folder.rglob("*"))
    table.shard[...] = 0

    def failing(descriptor):
        left[0] -= 1
        if left[0] == 0:
            raise OSError(errno.ENOSPC, "No space left on device")
        fsync(descriptor)

    # The last rank's shard, and then all that rank 0 writes before the commit.
    for rank, left[0] in (SIZE - 1, 1), (0, 2), (0, 3), (0, 4):
        with patched(os, "fsync", failing, rank == RANK):
            with refused(ValueError, "^ShardedTable.save: cannot write .*: No space left"):
                table.save(folder)
        assert sorted(folder.rglob("*")) == before
        assert_same(ShardedTable.load(folder).to_array(), TABLE)
    with refused(ValueError, "cannot write .*manifest.json"):
        table.save(folder / "manifest.json" / "table")
    with refused(TypeError, f"path is a NoneType, but must be a string or a path{ON_LAST}"):
        table.save(on_last(None, folder))
    with refused(ValueError, "path is empty"):
        table.save("")
    with saving._locked(folder) if RANK == 0 else nullcontext():
        with refused(ValueError, "another save to .* is under way"):
            table.save(folder)
    if SIZE > 1:
        with refused(ValueError, "path is .* on rank 0, but .*other on rank"):
            table.save(on_last(folder / "other", folder))
        before = os.getcwd()
        os.chdir(on_last(folder.parent, folder))
        with refused(ValueError, f"is not the folder that rank 0 sees, but all must .*{ON_LAST}"):
            table.save("relative")
        os.chdir(before)
    assert_same(ShardedTable.load(folder).to_array(), TABLE)


def check_a_killed_save_takes_no_room_from_the_next(folder):
    """Or a disk with room for two checkpoints could never take another."""
    table, write, found = ShardedTable.from_array(TABLE), saving._write, []
    table.save(folder)

    def counting(*arguments):
        found.append(len(list(folder.glob("shards-*"))))
        return write(*arguments)

    # A manifest that this release cannot follow may need any of the folders.
    for change, expected in ({}, 2), ({"version": 2}, 3), ({"folder": ["lost"]}, 3):
        with between_barriers() as is_first:
            if is_first:
                (folder / FOLDER).mkdir()
                (folder / FOLDER / "table-0.npy").write_text("half", encoding="utf-8")
                manifest = folder / "manifest.json"
                manifest.write_text(
                    json.dumps(json.loads(manifest.read_text(encoding="utf-8")) | change),
                    encoding="utf-8",
                )
        with patched(saving, "_write", counting):
            table.save(folder)
        assert (found.pop(), len(list(folder.glob("shards-*")))) == (expected, 1)


def check_saves_keep_apart_on_nfs(folder):
    """There, only a file that is open for writing can be locked against other machines."""
    table, flock = ShardedTable.from_array(TABLE), fcntl.flock
    table.save(folder)

    def remote(descriptor, operation):
        if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY:
            raise OSError(errno.EBADF, "Bad file descriptor")
        flock(descriptor, operation)

    def overtaken(descriptor, operation):
        """One save ends and another starts, after this one has opened the lock."""
        (folder / saving.LOCK).unlink()
        (folder / saving.LOCK).touch()
        flock(descriptor, operation)

    def absent(descriptor, operation):
        raise OSError(errno.ENOLCK, "No locks available")

    with patched(fcntl, "flock", remote), saving._locked(folder) if RANK == 0 else nullcontext():
        for _ in range(2):  # One that is refused leaves the lock alone.
            with refused(ValueError, "another save to .* is under way"):
                table.save(folder)
    with patched(fcntl, "flock", overtaken), refused(ValueError, "another save to .* is under"):
        table.save(folder)
    with patched(fcntl, "flock", absent):
        table.save(folder)
    assert len(os.listdir(folder)) == 2


def npy(array, **options):
    np.save(file := io.BytesIO(), array, **options)
    return file.getvalue()


def check_damaged_checkpoints(folder):
    def edit(change):
        return lambda path: path.write_bytes(change(path.read_bytes()))

    def link(path):
        path.symlink_to(path.rename(folder / path.name))

    def pipe(path):
        path.unlink()
        os.mkfifo(path)

    shard, part, vast = f"{FOLDER}/table-1.npy", TABLE[1::2], [1 << 40, 12]
    cases = [
        ({}, "manifest.json", os.unlink, "cannot read .*manifest.json: No such file"),
        ({}, "manifest.json", edit(lambda x: x[:50]), "manifest.json is damaged"),
        ({}, "manifest.json", edit(lambda x: b"[" * 100_000), "manifest.json is damaged"),
        ({}, "manifest.json", edit(lambda x: x.replace(b"step", b"x")), "has no step"),
        ({}, "manifest.json", pipe, "is not a regular file"),
        ({}, shard, os.unlink, "cannot read .*table-1.npy: No such file"),
        ({}, shard, edit(lambda x: x[:-1]), "it has 1,087 bytes, but must have 1,088"),
        ({}, shard, edit(lambda x: x[:-1] + b"\1"), "table-1.npy is damaged: its checksum"),
        ({}, shard, edit(lambda x: b""), r"must be a .npy file of float32 \(20, 12\)"),
        ({}, shard, edit(lambda x: x.replace(b"}", b"(", 1)), "must be a .npy file"),
        ({}, shard, edit(lambda x: npy(part.astype(object))), "must be a .npy file"),
        ({}, shard, edit(lambda x: npy(np.asfortranarray(part))), "must be a .npy file"),
        ({}, shard, pipe, "is not a regular file"),
        ({}, shard, link, "is not a regular file"),
        ({}, FOLDER, link, "is a link, but must be a folder"),
        ({"version": 2}, None, None, "has version 2, but this release reads 1"),
        ({"folder": f"../0/{FOLDER}"}, None, None, "has folder '../0"),
        ({"folder": [FOLDER]}, None, None, "has folder"),
        ({"shape": vast}, None, None, r"must be a .npy file of float32 \(549755813888, 12\)"),
        ({"shape": [1 << 40, 0]}, None, None, "has shape"),
        ({"shape": [41, True]}, None, None, "has shape"),
        ({"dtype": "object"}, None, None, "has dtype 'object'"),
        ({"optimizer": {}}, None, None, "has optimizer {}"),
        ({"optimizer": "adam"}, None, None, "needs one for each shard of table, moment1, moment2"),
        ({"step": -1}, None, None, "has step -1"),
        ({"crc32": {"../table": [0, 0]}}, None, None, "has crc32"),
        ({}, "manifest.json", edit(lambda x: x.replace(b's": 2', b's": 99999999999')), "has crc32"),
    ]
    for number, (fields, name, damage, text) in enumerate(cases):
        with between_barriers() as is_first:
            if is_first:
                write_version_1(folder / str(number), {"table": TABLE}, 2, **fields)
                if damage:
                    damage(folder / str(number) / name)
        with refused(ValueError, f"^ShardedTable.load: .*{text}"):
            ShardedTable.load(folder / str(number))


def killed_in_a_save(folder):
    """Saves tables of 1 and then of 2, and dies in the second where the folder's name says."""
    rank, calls = map(int, folder.parent.name.split("-"))
    table, fsync, left = ShardedTable.from_array(np.ones_like(TABLE)), os.fsync, [calls]
    table.save(folder)
    table.shard[...] = 2

    def dying(descriptor):
        left[0] -= 1
        if left[0] == 0:
            print("dying", file=sys.stderr, flush=True)
            os.kill(os.getpid(), signal.SIGKILL)
        fsync(descriptor)

    with patched(os, "fsync", dying, rank == RANK):
        table.save(folder)


def after_the_kills(folder):
    for root in sorted(folder.parent.glob("*/killed_in_a_save")):
        assert len(list(root.glob("shards-*"))) == 2
        table = ShardedTable.load(root)
        (value,) = np.unique(table.to_array())
        table.save(root)
        assert len(list(root.glob("shards-*"))) == 1
        if RANK == 0:
            print(f"{root.parent.name} holds {value:.0f}")
