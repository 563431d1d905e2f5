"""`install()` and `python -m demitasse.torch`, as the import system sees them."""

import importlib
import importlib.util
import subprocess
import sys

import pytest

torch = pytest.importorskip("torch")

import demitasse.torch as dt  # noqa: E402

pytestmark = pytest.mark.skipif(
    importlib.util.find_spec("torch_scatter") is not None, reason="the real package is installed"
)

PROGRAM = """
import multiprocessing, sys
import torch, torch_scatter

def total():
    return torch_scatter.scatter(torch.ones(3), torch.tensor([0, 1, 1])).tolist()

if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        pending = pool.apply_async(eval, ["__import__('torch_scatter').scatter_max.__name__"])
        import torch_geometric as pyg
        out = pyg.nn.SimpleConv()(torch.ones(2, 4, requires_grad=True), torch.tensor([[0], [1]]))
        print(sys.argv[1:], total(), pending.get(120), out.grad_fn.name())
    print(pyg.typing.WITH_TORCH_SCATTER, type(pyg.__spec__.loader).__name__)
    sys.exit(4)
"""


@pytest.fixture(autouse=True)
def uninstalled():
    yield
    dt.uninstall()


def test_torch_scatter_comes_and_goes():
    before = [*sys.path], [*sys.meta_path]
    dt.install()
    dt.install()
    assert importlib.import_module("torch_scatter") is dt.scatter
    assert importlib.import_module("torch_scatter.composite").scatter_std is dt.scatter.scatter_std
    assert importlib.import_module("torch_scatter.scatter").scatter is dt.scatter.scatter
    broadcast = importlib.import_module("torch_scatter.utils").broadcast
    assert broadcast(torch.arange(2), torch.ones(2, 3), 0).tolist() == [[0, 0, 0], [1, 1, 1]]
    dt.uninstall()
    assert (sys.path, sys.meta_path) == before
    for name in "torch_scatter", "torch_scatter.composite":
        with pytest.raises(ModuleNotFoundError):
            importlib.import_module(name)


def test_a_real_torch_scatter_comes_first(tmp_path, monkeypatch):
    (tmp_path / "torch_scatter.py").write_text("IS_REAL = True", encoding="utf-8")
    monkeypatch.setattr(sys, "path", [*sys.path, str(tmp_path)])
    dt.install()
    try:
        real = importlib.import_module("torch_scatter")
        dt.uninstall()
        assert real.IS_REAL
        assert sys.modules["torch_scatter"] is real
    finally:
        sys.modules.pop("torch_scatter", None)


@pytest.mark.skipif(not importlib.util.find_spec("torch_geometric"), reason="it needs PyG")
def test_a_script_runs_unchanged_and_so_do_its_workers(tmp_path):
    (script := tmp_path / "train.py").write_text(PROGRAM, encoding="utf-8")
    command = [sys.executable, "-m", "demitasse.torch", script, "--flag"]
    done = subprocess.run(command, capture_output=True, text=True)
    lines = ["['--flag'] [1.0, 2.0] scatter_max _FusedBackward", "False SourceFileLoader"]
    assert (done.stdout.splitlines(), done.returncode) == (lines, 4), done.stderr
