"""`Save` and `Load`: Caffe2's bytes, atomic saves, and damaged files."""

import base64
import json
import os
import signal
import struct
import subprocess
import sys

import numpy as np
import pytest
from caffe2.proto import caffe2_pb2
from caffe2.python import core, workspace

from demitasse.runtime import drafts
from tests.formats.caffe2.caffe2_training import SAVED, checkpoint
from tests.formats.caffe2.record_caffe2 import RECORDING

THEIRS = base64.b64decode(json.loads(RECORDING.read_text(encoding="utf-8"))["checkpoint"])


@pytest.fixture
def path(tmp_path):
    workspace.ResetWorkspace()
    return tmp_path / "model.minidb"


def run(kind, path, names=(), **arguments):
    blobs = (names, []) if kind == "Save" else ([], names)
    place = {"db": str(path), "db_type": "minidb", "absolute_path": 1}
    workspace.RunOperatorOnce(core.CreateOperator(kind, *blobs, **place | arguments))


def records(data):
    found = {}
    while data:
        key, value = struct.unpack_from("<ii", data)
        found[data[8 : 8 + key]] = caffe2_pb2.BlobProto.FromString(data[8 + key : 8 + key + value])
        found[data[8 : 8 + key]].DiscardUnknownFields()
        data = data[8 + key + value :]
    return found


@pytest.mark.parametrize("writer", [lambda: THEIRS, checkpoint], ids=["theirs", "ours"])
def test_a_checkpoint_opens_whole(path, writer):
    path.write_bytes(writer())
    workspace.ResetWorkspace()
    run("Load", path, load_all=1)
    assert sorted(workspace.Blobs()) == sorted([*SAVED, "mutex"])
    for name, value in SAVED.items():
        np.testing.assert_array_equal(workspace.FetchBlob(name), value, strict=True)
    counting = core.CreateOperator("AtomicIter", ["mutex", "number"], "number")
    workspace.RunOperatorOnce(counting)
    assert workspace.FetchBlob("number") == 2**40 + 1


#: Written by the first release. It must open in every later one.
SEALED = (
    "BAAAADkAAAB3IyUwCgF3EgZUZW5zb3IaHQgDEAEaCAAAgD8AAABAOgF3QgIIAFoECAAQAngA+n8MAQAAAAAAAAAA"
    "g6q6BAAAADUAAAB3IyUxCgF3EgZUZW5zb3IaGQgDEAEaBAAAQEA6AXdCAggAWgQIAhADeAD6fwwAAAAAAAAAAFWN"
    "HlA="
)


def test_a_file_of_the_first_release_opens(path):
    path.write_bytes(base64.b64decode(SEALED))
    run("Load", path, ["w"])
    assert workspace.FetchBlob("w").tolist() == [1, 2, 3]


def test_our_records_are_caffe2s_but_for_a_field_that_it_skips():
    assert records(checkpoint()) == records(THEIRS)


def test_names_can_be_changed_both_ways(path):
    workspace.blobs.update({"gpu_0/w": np.int32([1]), "gpu_0/b": np.int32([2])})
    run("Save", path, ["gpu_0/w", "gpu_0/b"], strip_prefix="gpu_0/")
    run("Load", path, ["cpu/w"], add_prefix="cpu/")
    run("Load", path, ["bias", "more"], source_blob_names=["b", "absent"], allow_incomplete=1)
    assert [workspace.FetchBlob(name).item() for name in ("cpu/w", "bias")] == [1, 2]
    with pytest.raises(RuntimeError, match=r"\['absent'\] cannot be found"):
        run("Load", path, ["bias", "more"], source_blob_names=["w", "absent"])
    assert workspace.FetchBlob("bias") == 2


def test_any_cut_or_flipped_bit_is_refused_by_name_and_changes_no_blob(path):
    whole = checkpoint()
    workspace.ResetWorkspace()
    workspace.FeedBlob("floats", np.float32([9]))
    for place in range(len(whole)):
        flipped = whole[:place] + bytes([whole[place] ^ 1 << place % 8]) + whole[place + 1 :]
        for data in whole[:place], flipped:
            path.write_bytes(data)
            with pytest.raises(RuntimeError, match=r"model\.minidb"):
                run("Load", path, load_all=1)
    assert workspace.Blobs() == ["floats"]
    assert workspace.FetchBlob("floats").tolist() == [9]


def test_a_file_of_caffe2s_that_lacks_a_chunk_is_refused(path):
    kept = {k: v.SerializeToString() for k, v in records(THEIRS).items() if k != b"floats#%1"}
    path.write_bytes(b"".join(struct.pack("<ii", len(k), len(v)) + k + v for k, v in kept.items()))
    with pytest.raises(RuntimeError, match=r"'floats' has shape \(2, 3\), but 4 values"):
        run("Load", path, load_all=1)
    assert workspace.Blobs() == []


SAVER = """
import resource, signal, sys, numpy as np
from demitasse.caffe2.python import core, workspace
workspace.FeedBlob("w", np.ones(10**5, np.float32))
save = core.CreateOperator("Save", "w", [], db=sys.argv[1], db_type="minidb", absolute_path=1)
signal.signal(signal.SIGXFSZ, getattr(signal, sys.argv[2]))
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (10**5, 10**5))
workspace.RunOperatorOnce(save)
"""


@pytest.mark.skipif(os.name != "posix", reason="needs a limit on file sizes")
@pytest.mark.parametrize("is_killed", [False, True])
def test_a_full_disk_or_a_kill_leaves_the_earlier_file(path, is_killed):
    path.write_bytes(THEIRS)
    command = [sys.executable, "-B", "-c", SAVER, path, "SIG_DFL" if is_killed else "SIG_IGN"]
    ended = subprocess.run(command, capture_output=True, text=True)
    assert path.read_bytes() == THEIRS
    if is_killed:
        assert ended.returncode == -signal.SIGXFSZ
        assert len(list(path.parent.iterdir())) == 2
        workspace.FeedBlob("w", np.float32([1]))
        run("Save", later := path.with_name("later"), ["w"])
        assert set(path.parent.iterdir()) == {path, later}
    else:
        assert f"cannot save to {path}" in ended.stderr
        assert list(path.parent.iterdir()) == [path]


def test_a_save_leaves_a_live_draft_and_other_files_alone(path):
    others = [path.with_name(name) for name in ("film.part", ".notes.part")]
    for each in others:
        each.write_bytes(b"mine")
    workspace.FeedBlob("w", np.float32([1]))
    with drafts.replacing(path) as file:
        file.write(b"slow")
        run("Save", path, ["w"])
    assert path.read_bytes() == b"slow"
    assert set(path.parent.iterdir()) == {path, *others}


def options_of(*rules):
    return caffe2_pb2.SerializationOptions(
        options=[caffe2_pb2.BlobSerializationOptions(**rule) for rule in rules]
    )


def test_the_first_option_to_match_a_name_sets_its_chunks(path):
    given = dict.fromkeys(["a", "ab", "b", "c"], np.arange(10, dtype=np.float32) / 3)
    workspace.blobs.update(given)
    options = options_of(
        {"blob_name_regex": "a", "chunk_size": 4},
        {"blob_name_regex": "a.*", "chunk_size": -1},
        {"blob_name_regex": "b", "float_format": "FLOAT_BFLOAT16"},
    )
    run("Save", path, list(given), options=options, chunk_size=5)
    assert b" ".join(records(path.read_bytes())) == b"a#%0 a#%1 a#%2 ab#%0 b#%0 c#%0 c#%1"
    workspace.ResetWorkspace()
    run("Load", path, load_all=1)
    for name, value in given.items():
        np.testing.assert_array_equal(workspace.FetchBlob(name), value)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (options_of({"blob_name_regex": "("}), r"blob_name_regex is '\('"),
        (b"\xff", "must be a SerializationOptions"),
        (7, "must be a SerializationOptions"),
    ],
)
def test_bad_options_write_nothing(path, options, message):
    workspace.FeedBlob("a", np.float32([1]))
    with pytest.raises(RuntimeError, match=message):
        run("Save", path, ["a"], options=options)
    assert not list(path.parent.iterdir())
