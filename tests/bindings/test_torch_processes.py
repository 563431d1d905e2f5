"""Beside PyTorch's threads, and in its worker processes."""

import multiprocessing
import subprocess
import sys

import pytest
import torch

import demitasse.torch as dt
from tests.support.tensors import assert_same, gradients

LOADER = """
import sys

import torch

torch.set_num_threads(3)

import demitasse as dm
import demitasse.torch as dt
from demitasse.torch import scatter


class Graphs(torch.utils.data.Dataset):
    def __len__(self):
        return 2

    def __getitem__(self, number):
        threads, generator = torch.get_num_threads(), torch.Generator().manual_seed(number)
        x = torch.randint(99, (50_000, 16), generator=generator).float().requires_grad_()
        ids = torch.randint(500, (50_000,), generator=generator)
        pooled = scatter.scatter_mean(x, ids, 0)
        pooled.backward(pooled.detach())
        assert torch.get_num_threads() == threads
        return pooled.detach(), dt.reduce_front(x.grad)


if __name__ == "__main__":
    dm.set_num_threads(2)
    expected = [Graphs()[number] for number in range(2)]  # So both pools run before a fork.
    assert torch.get_num_threads() == 3
    assert not {"torch._dynamo", "jax"} & set(sys.modules)
    for method in sys.argv[1:]:
        options = {"multiprocessing_context": method, "timeout": 120}
        loader = torch.utils.data.DataLoader(Graphs(), None, num_workers=1, **options)
        torch.testing.assert_close(list(loader), expected, rtol=0, atol=0)
        print(method)
"""


def test_data_loader_workers_and_thread_counts(tmp_path):
    methods = sorted({"fork", "spawn"} & set(multiprocessing.get_all_start_methods()))
    (script := tmp_path / "load.py").write_text(LOADER, encoding="utf-8")
    command = [sys.executable, script, *methods]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.stdout.split() == methods, done.stderr


COUNTS = """
import sys, numpy as np, torch, demitasse as dm

assert dm.get_num_threads() == 3  # A spawned worker asks too, before it is one.


def counts(_):
    found = [dm.get_num_threads()]
    dm.matmul(*np.ones((2, 300, 300), np.float32))
    found.append(dm.jit.pool._workers is None)
    dm.set_num_threads(2)
    return [*found, dm.get_num_threads()]


if __name__ == "__main__":
    for method in sys.argv[1:]:
        options = {"multiprocessing_context": method, "timeout": 120, "collate_fn": counts}
        (found,) = torch.utils.data.DataLoader([0], num_workers=1, **options)
        assert found == [1, True, 2], (method, found)
    assert dm.get_num_threads() == 3 and "demitasse.torch" not in sys.modules
"""


def test_a_data_loaders_worker_uses_one_thread_unless_it_is_told_otherwise(tmp_path, monkeypatch):
    monkeypatch.delenv("DEMITASSE_NUM_THREADS", raising=False)
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    (script := tmp_path / "count.py").write_text(COUNTS, encoding="utf-8")
    command = [sys.executable, script, *multiprocessing.get_all_start_methods()]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr


TEAM = """
import _thread, os, torch, demitasse as dm, demitasse.torch as dt
from demitasse.jit import pool

# Each call of LLVM has a thread of its own, which ends some time after it has answered.
passing, start = set(), _thread.start_new_thread
note = lambda: passing.add(_thread.get_native_id())
_thread.start_new_thread = lambda work, _: start(lambda: [note(), work()], ())

def lasting():
    return set(map(int, os.listdir("/proc/self/task"))) - passing

def check():
    assert torch.equal(dt.matmul(a, a), expected)

dm.set_num_threads(2), torch.set_num_threads(3)
a = torch.randint(9, (300, 300)).float()
expected, tiny = a @ a, torch.full((1 << 20,), 1e-40)
torch.set_flush_denormal(True)
assert dt.add_n([tiny, tiny]).view(torch.int32).all()
before = lasting()
check()
assert pool._workers is None
assert lasting() == before
if not (child := os.fork()):
    os._exit(int(dt.matmul(a, a).numpy().tobytes() != expected.numpy().tobytes()))
assert os.waitpid(child, 0)[1] == 0
torch.set_num_threads(1)
check()
assert pool._workers.threads == 2
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only there is the team found")
def test_calls_run_on_pytorchs_threads_if_it_has_enough():
    done = subprocess.run([sys.executable, "-c", TEAM], capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr


def test_training_repeats_bit_for_bit_on_any_threads(threads):
    generator = torch.Generator().manual_seed(0)
    x, scores = (torch.randn(*s, generator=generator) for s in [(2000, 16), (100_000,)])
    sources, targets = torch.randint(2000, (2, 100_000), generator=generator)
    leaves, outcomes = [x.requires_grad_(), scores.requires_grad_()], []
    for count in 1, 4:
        threads(count)
        shares = dt.segment_softmax(scores, ids=targets)
        result = dt.segment_reduce(x, indices=sources, ids=targets, weights=shares)
        outcomes.append([result, gradients(result, leaves)])
    assert_same(*outcomes)
