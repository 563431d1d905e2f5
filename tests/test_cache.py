import os
import sys

import pytest
from processes import run_python

from demitasse.jit import cache

COUNT_COMPILES = """
import demitasse as dm
from demitasse.jit import llvm
compiled, emit = [], llvm.emit_object
llvm.emit_object = lambda *arguments: compiled.append(1) or emit(*arguments)
assert dm.segment_reduce([1.0, 2, 3], lengths=[2, 1]).tolist() == [3, 3]
print(len(compiled))
"""


def compiles(folder, **environment):
    return int(run_python(COUNT_COMPILES, DEMITASSE_CACHE_DIR=folder, **environment).stdout)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("DEMITASSE_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_a_second_process_compiles_nothing_and_a_damaged_entry_is_made_again(folder):
    first = compiles(folder)
    assert first == len(list(folder.iterdir())) > 0
    assert compiles(folder) == 0
    for entry in folder.iterdir():
        entry.write_bytes(entry.read_bytes()[:200] + bytes(range(256)) * 4)
    assert compiles(folder) == first
    assert compiles(folder) == 0


def test_any_damage_is_a_miss(folder):
    code = bytes(range(100))
    cache.write("key", code)
    cache.write("other", code)
    entry = folder / "key.o"
    whole = entry.read_bytes()
    assert cache.read("key") == code
    flipped = [whole[:i] + bytes([whole[i] ^ 1]) + whole[i + 1 :] for i in range(len(whole))]
    cut = [whole[:i] for i in range(len(whole))]
    for damaged in *flipped, *cut, whole + b"\0", (folder / "other.o").read_bytes():
        entry.write_bytes(damaged)
        assert cache.read("key") is None
    entry.unlink()
    entry.mkdir()
    assert cache.read("key") is None


@pytest.mark.skipif(sys.platform == "win32", reason="it needs POSIX files")
def test_only_private_regular_files_are_read(folder):
    cache.write("key", b"code")
    assert folder.stat().st_mode & 0o077 == 0
    (folder / "key.o").chmod(0o666)
    assert cache.read("key") is None
    os.mkfifo(folder / "pipe.o")
    assert cache.read("pipe") is None


def test_a_cache_that_cannot_be_made_warns_once(folder):
    folder.write_text("a file in the way")
    done = run_python(COUNT_COMPILES, PYTHONWARNINGS="always")
    assert int(done.stdout) > 1
    assert done.stderr.count("cannot grow") == 1


def test_a_read_only_cache_is_used(folder, monkeypatch):
    def refuse(*arguments, **options):
        raise OSError(30, "Read-only file system")

    cache.write("old", b"code")
    monkeypatch.setattr(os, "replace", refuse)
    with pytest.warns(RuntimeWarning, match="cannot grow .Read-only file system"):
        cache.write("new", b"code")
    assert (cache.read("old"), os.listdir(folder)) == (b"code", ["old.o"])
