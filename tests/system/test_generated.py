"""What `make generate` writes: that it is fresh, complete, and right for a type checker."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import demitasse as dm
from demitasse.ops.registry import DEFINITIONS
from tools import reference

ROOT = Path(__file__).parents[2]
THINGS = reference.public_things(dm)
OPERATORS = [name for name, thing in THINGS.items() if thing in DEFINITIONS]


def python(root, *arguments):
    environment = os.environ | {"PYTHONPATH": str(root / "src"), "MYPYPATH": str(root / "src")}
    command = [sys.executable, *arguments]
    return subprocess.run(command, cwd=root, env=environment, capture_output=True, text=True)


def test_generated_files_are_fresh():
    done = python(ROOT, "-m", "tools.generate", "--check")
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("name", OPERATORS)
def test_an_operator_is_documented(name):
    """test_examples.py runs the example."""
    described = reference.describers(name, THINGS)
    assert [parameter for parameter, describer in described.items() if describer is None] == []
    listed = {each for key in reference.entries(THINGS[name]) for each in key.split(", ")}
    assert listed <= {*described, "..."}
    assert "\n\nReturns:\n" in "\n\n".join(reference.paragraphs(THINGS[name]))
    assert re.search(rf">>> .*dm\.(optim\.)?{name}\b", THINGS[name].__doc__)


def test_the_contributors_composite_takes_one_file(tmp_path):
    for part in "src", "tools":
        shutil.copytree(ROOT / part, tmp_path / part)
    for part in "docs/api.md", "tests/torch_schemas.txt":
        (tmp_path / part).parent.mkdir()
        shutil.copy(ROOT / part, tmp_path / part)
    guide = (ROOT / "CONTRIBUTING.md").read_text(encoding="utf-8")
    source, record = re.findall(r"```python\n(# (?:src|tests)/.*?)```", guide, re.DOTALL)
    (tmp_path / source.split()[1]).write_text(source, encoding="utf-8")
    assert "is stale" in python(tmp_path, "-m", "tools.generate", "--check").stderr
    assert python(tmp_path, "-m", "tools.generate").returncode == 0
    assert "### swiglu" in (tmp_path / "docs/api.md").read_text(encoding="utf-8")
    use = f"""
import sys; sys.path.append({str(ROOT)!r})
{record}
import doctest, jax, numpy as np, torch
import demitasse as dm, demitasse.jax as dj, demitasse.torch as dt
from tests.support import checks
checks.RECORDS["swiglu"] = RECORDS[0]._replace(reference=sys.modules[__name__])
rng = np.random.default_rng(1)
checks.check_values("swiglu", call := draw(rng, np.dtype(float)))
checks.check_gradients(rng, "swiglu", call)
doctest.run_docstring_examples(dm.swiglu, globals())
dt.swiglu(x := torch.ones(2, requires_grad=True), x).sum().backward()
np.testing.assert_allclose(x.grad, jax.jit(jax.grad(lambda x: dj.swiglu(x, x).sum()))(np.ones(2)))
"""
    done = python(tmp_path, "-c", use)
    assert (done.returncode, done.stdout) == (0, ""), done.stderr


#: For each line, what mypy must say of it. `A` is the type of the namespace's arrays.
LINES = {
    'm.segment_reduce(x, "max", lengths=[1])': None,
    'm.segment_reduce(x, reduce="maxx", lengths=[1])': "arg-type",
    'm.conv(x, x, padding="same", stride=(np.int32(1), 2))': None,
    "m.conv(x, x, padding=[(1, 0), (0, 1)])": None,
    'm.conv(x, x, padding="sme")': "arg-type",
    'm.max_pool(x, 2, padding="sme")': "arg-type",
    "assert_type(m.top_k(x, k=np.int64(2)), tuple[A, A])": None,
    "m.top_k(x, k=2.5)": "arg-type",
    "assert_type(m.max_pool(x, 2), A)": None,
    "assert_type(m.max_pool(x, 2, return_indices=True), tuple[A, A])": None,
    "assert_type(m.max_pool(x, 2, return_indices=flag), A | tuple[A, A])": None,
    "assert_type(m.gemm([[1.0]], x, alpha=np.float32(2)), A)": None,
    "assert_type(m.add_n([x, x]), A)": None,
    "assert_type(m.add_n([x, x]), int)": "assert-type",
    "m.matmull(x, x)": "attr-defined",
}
ARRAYS = {"": "np.typing.NDArray[Any]", ".torch": "torch.Tensor", ".jax": "jax.Array"}
#: All of PyTorch and JAX, or of Demitasse, would take mypy a minute to read.
STAND_INS = {
    "torch.pyi": "class Tensor:\n  def __dlpack_device__(self) -> object: ...\nclass dtype: ...",
    "jax.pyi": "from typing import Any\n"
    "class Array:\n  def __dlpack_device__(self) -> object: ...\n"
    "def __getattr__(name: str) -> Any: ...",
    "mypy.ini": "[mypy]\nstrict = True\nfollow_imports = silent\n"
    "[mypy-demitasse.*.*]\nfollow_imports = skip\n"
    "[mypy-demitasse,demitasse.ops.public,demitasse.ir.geometry,demitasse.torch,demitasse.jax,"
    "demitasse.torch.functions,demitasse.jax.functions,demitasse.torch.quantized_rows,"
    "demitasse.ops.quantized_rows]\nfollow_imports = silent",
}


def test_types(tmp_path):
    pytest.importorskip("mypy")
    for name, text in STAND_INS.items():
        (tmp_path / name).write_text(text, encoding="utf-8")
    files = [tmp_path / f"use{number}.py" for number in range(len(ARRAYS))]
    for file, (namespace, array) in zip(files, ARRAYS.items(), strict=True):
        head = f"import jax, numpy as np, numpy.typing, torch, demitasse{namespace} as m; "
        head += f"from typing_extensions import Any, assert_type; A = {array}; x: A; flag: bool"
        file.write_text("\n".join([head, *LINES]), encoding="utf-8")
    options = "--config-file", tmp_path / "mypy.ini", "--cache-dir", os.devnull
    stand_ins = tmp_path / "torch.pyi", tmp_path / "jax.pyi"
    said = python(ROOT, "-m", "mypy", *options, *files, *stand_ins).stdout
    expected = [(str(number), code) for number, code in enumerate(LINES.values(), 2) if code]
    for file in files:
        assert re.findall(rf"{file.name}:(\d+): error: .*\[([\w-]+)\]", said) == expected, said
