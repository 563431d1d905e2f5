"""A program that one of our `python -m` commands runs sees what it would under `python`."""

import subprocess
import sys

import pytest

PROGRAM = """
import atexit, pickle, sys

class Model: ...

print(__name__, __file__, sys.argv, __package__, __spec__ and __spec__.name, type(__builtins__))
print(sys.path[0], type(__loader__).__name__)
atexit.register(lambda: print(pickle.dumps(Model())))
"""


@pytest.mark.parametrize("program", ["jobs/train.py", "-m jobs.train", "-m jobs", "jobs"])
def test_as_under_python(program, tmp_path):
    (folder := tmp_path / "jobs").mkdir()
    for name in "train.py", "__main__.py":
        (folder / name).write_text(PROGRAM, encoding="utf-8")
    theirs, ours = (
        subprocess.run(
            [sys.executable, *front, *program.split(), "--flag"],
            cwd=tmp_path,
            capture_output=True,
            text=True,
            check=True,
        )
        for front in ([], ["-m", "demitasse.caffe2"])
    )
    assert (ours.stdout, ours.stderr) == (theirs.stdout, "")
