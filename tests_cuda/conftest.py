"""These run on a GPU where there is one, and otherwise under Triton's interpreter.

That is chosen when Triton is imported, so they cannot share a process with the other tests.
"""

import importlib
import os
from importlib.util import find_spec

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
if find_spec("triton") is None:  # It has wheels for Linux alone.
    collect_ignore_glob = ["test_*.py"]
importlib.import_module("demitasse.caffe2").install()


@pytest.fixture(autouse=True)
def watched(monkeypatch):
    """What would go wrong on a GPU goes wrong here too, and new tensors start as garbage."""
    import watching
    from caffe2.python import workspace

    workspace.ResetWorkspace()
    torch.use_deterministic_algorithms(True)
    return watching.install(monkeypatch)


@pytest.fixture
def small_tiles(monkeypatch):
    """Small arrays then take many programs and turns, and long segments are cut."""
    from demitasse.cuda import integers, launches, schedules

    monkeypatch.setattr(launches, "TILE_ELEMENTS", 32)
    monkeypatch.setattr(schedules, "MOST_TURNS", 2)
    monkeypatch.setattr(schedules, "PIECE_TURNS", 2)
    monkeypatch.setattr(integers, "_BLOCK", 32)
    monkeypatch.setattr(integers, "_MOST_PROGRAMS", 2)


@pytest.fixture
def waits(monkeypatch):
    """Grows by one whenever our code brings values back to the host."""
    from demitasse.cuda import integers
    from demitasse.cuda.arrays import DeviceArray

    made = []
    for home, name in (integers, "fetch"), (DeviceArray, "download"):
        real = getattr(home, name)
        monkeypatch.setattr(home, name, lambda x, real=real: (made.append(real), real(x))[1])
    return made


@pytest.fixture
def rng(request):
    import numpy as np

    seed = int(os.environ.get("DEMITASSE_TEST_SEED", "0"))
    return np.random.default_rng([seed, *request.node.name.encode()])
