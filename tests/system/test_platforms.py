"""What differs between operating systems, and the tool that emulates others."""

import ast
import os
import re
import stat
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

from demitasse.errors import TooLarge
from demitasse.runtime import allocator, drafts

ROOT = Path(__file__).parents[2]
#: For each function that may open a file as text, the position of its encoding.
ENCODING_AT = {"read_text": 0, "write_text": 1, "open": 3, "fdopen": 3, "TextIOWrapper": 1}


def lacks_an_encoding(call):
    name = getattr(call.func, "attr", getattr(call.func, "id", None))
    if name not in ENCODING_AT or any(each.arg == "encoding" for each in call.keywords):
        return False
    words = [*call.args, *(each.value for each in call.keywords)]
    modes = re.findall(r"'([rwxabt+]{1,3})'", " ".join(map(ast.unparse, words)))
    if name == "open" and isinstance(call.func, ast.Attribute):
        owner = ast.unparse(call.func.value)
        if re.fullmatch(r"os|lmdb|tarfile|archive|.*Image|.*pillow", owner):
            return False
    is_binary = name.endswith("open") and any("b" in mode for mode in modes)
    return not is_binary and len(call.args) <= ENCODING_AT[name]


def lines_with_no_encoding(source):
    calls = (node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Call))
    return [call.lineno for call in calls if lacks_an_encoding(call)]


def test_every_text_file_has_an_encoding():
    """The default is a code page on Windows, so the fault cannot be seen elsewhere."""
    bad = "p.read_text()", "p.write_text('b')", "open(p)", "p.open('w')"
    good = "p.read_text('utf-8')", "open(p, encoding='ascii')", "p.open('rb')", "os.open(p, 0)"
    assert lines_with_no_encoding("\n".join(bad + good)) == [1, 2, 3, 4]
    found = []
    for folder in "src", "tests", "tests_cuda", "tools", "docs", "examples", "stress":
        for path in (ROOT / folder).rglob("*.py"):
            if any(f"{name}(".encode() in path.read_bytes() for name in ENCODING_AT):
                found += [f"{path}:{line}" for line in lines_with_no_encoding(path.read_bytes())]
    assert found == []


def test_the_size_of_a_result_is_bounded_without_an_attempt():
    allocator.room_for([((1 << 26,), np.dtype(np.uint8))])
    with pytest.raises(TooLarge, match=r"it needs 65,536\.0 GiB"):
        allocator.room_for([((1 << 46,), np.dtype(np.uint8))])


@pytest.mark.parametrize("obstacle", ["reader", "read-only"])
def test_a_file_that_windows_will_not_replace_stays_whole_and_alone(tmp_path, obstacle):
    (path := tmp_path / "file").write_bytes(b"old")
    expected = b"old"
    with open(path if obstacle == "reader" else os.devnull, "rb"):
        if obstacle == "read-only":
            path.chmod(stat.S_IREAD)
        with suppress(*[PermissionError] * (sys.platform == "win32")):
            with drafts.replacing(path) as file:
                file.write(b"new")
            expected = b"new"
    assert (path.read_bytes(), os.listdir(tmp_path)) == (expected, ["file"])


@pytest.mark.skipif(sys.platform == "win32", reason="the emulators do not run there")
@pytest.mark.parametrize(
    ("platform", "present", "advice"),
    [
        ("arm", "wine", "qemu-aarch64 is not on the PATH: install the system's package qemu-user"),
        ("windows", "qemu-aarch64", "wine is not on the PATH: install the system's package wine"),
        ("windows", "wine", "micromamba is not on the PATH: install"),
    ],
)
def test_emulation_says_what_to_install(tmp_path, platform, present, advice):
    (tmp_path / present).touch(0o755)
    program = (
        f"import os; os.environ['PATH'] = {str(tmp_path)!r}; import tools.emulate as e; e.main()"
    )
    command = [sys.executable, "-c", program, tmp_path / "folder", platform, "-V"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert (done.returncode, done.stderr[: len(advice)]) == (1, advice)
    assert os.listdir(tmp_path) == [present]


def test_the_tests_that_are_chosen_for_emulation_exist():
    lists = "".join(path.read_text("utf-8") for path in ROOT.glob("tests/emulated/*.txt"))
    chosen = re.findall(r"^(tests/.*\.py)(?:::(\w+))?", lists, re.MULTILINE)
    assert len(chosen) > 20
    for file, name in chosen:
        assert f"def {name + '(' if name else 'test_'}" in (ROOT / file).read_text("utf-8")
