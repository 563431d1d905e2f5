import os
import shutil
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import demitasse as dm
from demitasse.jit import cache, compiler
from tests.support.processes import run_python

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


def test_a_process_whose_kernels_are_cached_does_not_load_llvm(folder):
    program = COUNT_COMPILES + "import sys; print('llvmlite.binding' in sys.modules)"
    assert [run_python(program).stdout.split()[1] for _ in range(2)] == ["True", "False"]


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
    folder.write_text("a file in the way", encoding="utf-8")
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


def test_an_entry_that_is_being_read_is_no_cause_for_a_warning(folder):
    cache.write("key", b"code")
    with (folder / "key.o").open("rb"):
        cache.write("key", b"code")
    assert (cache.read("key"), os.listdir(folder)) == (b"code", ["key.o"])


def test_the_least_recently_used_entries_and_abandoned_drafts_are_evicted(folder, monkeypatch):
    keys = [f"{number:040x}" for number in range(10)]
    for age, key in enumerate(keys):
        cache.write(key, bytes(968))
        os.utime(folder / f"{key}.o", (0, time.time() - 86400 * (age + 1)))
    old, live, other = (
        folder / f"{keys[0]}.{end}" for end in ("0" * 16 + ".tmp", "f" * 16 + ".tmp", "txt")
    )
    for path in old, live, other:
        path.touch()
    os.utime(old, (0, 0))
    os.utime(other, (0, 0))
    assert cache.read(keys[9])
    monkeypatch.setattr(cache, "_MOST_BYTES", 8000)
    monkeypatch.setattr(cache, "_BYTES_BETWEEN_SWEEPS", 2000)
    cache.write("a" * 40, bytes(968))
    assert [bool(cache.read(key)) for key in keys] == [True] * 4 + [False] * 5 + [True]
    assert [path.exists() for path in (old, live, other)] == [False, True, True]


@pytest.mark.skipif(sys.platform == "win32", reason="it needs POSIX accounts")
def test_a_user_with_no_home_has_no_cache(tmp_path, monkeypatch):
    for name in "HOME", "XDG_CACHE_HOME", "DEMITASSE_CACHE_DIR":
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("pwd.getpwuid", {}.__getitem__)
    monkeypatch.chdir(tmp_path)
    cache.write("key", b"code")
    assert (cache.read("key"), cache.entries(), os.listdir()) == (None, {}, [])


def test_a_zipped_package_keeps_its_kernels(folder, tmp_path):
    package = Path(dm.__file__).parent
    bundle = shutil.make_archive(str(tmp_path / "bundle"), "zip", package.parent, package.name)
    assert compiles(folder, PYTHONPATH=bundle) > 0
    assert compiles(folder, PYTHONPATH=bundle) == 0
    os.utime(bundle, (0, 0))
    assert compiles(folder, PYTHONPATH=bundle) > 0


X, BAGS = np.linspace(-2, 3, 96, dtype=np.float32).reshape(2, 3, 4, 4), {"lengths": [2, 0]}


@pytest.mark.parametrize(
    "call",
    [
        lambda n: dm.vjp(dm.lp_pool, X, 2, p=2 + n),
        lambda n: dm.vjp(dm.local_response_norm, X, 1, bias=n, alpha=n, beta=n),
        lambda n: dm.vjp(dm.segment_reduce, X, "max", **BAGS, fill_value=n),
        lambda n: dm.vjp(dm.gemm, X[0, 0], X[0, 1], X[1, 0], alpha=n, beta=n),
        lambda n: dm.vjp(dm.axpy, n, X, X),
        lambda n: dm.vjp(dm.weighted_cross_entropy, X, X, n),
        lambda n: dm.vjp(dm.fake_quantize, X, -n, n),
        lambda n: dm.vjp(dm.crop_and_resize, X, [[0, 0, 1.0, 2]], [0], 2, fill_value=n),
        lambda n: (dm.non_max_suppression(X[0, 0], X[0, 1, 0], iou_threshold=n), None),
        lambda n: dm.vjp(dm.reduce_back, X, "std", ddof=n),
    ],
)
def test_a_new_number_compiles_no_new_kernel(call):
    def misses(numbers):
        for number in numbers:
            out, pullback = call(number)
            if pullback:
                pullback(out)
        return compiler.load.cache_info().misses

    assert misses([0.29, 0.31]) == misses([0.37, 0.73])  # The second call makes the general graph.
