"""Every kernel compiles for Ampere and Hopper, in variants that take each of its branches."""

import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from on_device import DEVICE, placed
from triton.runtime import KernelInterface

import demitasse as dm
import demitasse.torch as dt
from demitasse.cuda import launches
from demitasse.kernels.cuda import recheck, reduce, select, spread, survey, tables, update


def rarer(x, ids):
    rows = torch.nn.functional.mish(x.index_select(0, ids)).sigmoid()
    return rows.erf().sin().floor()


def calls():
    from caffe2.python import core, workspace

    def ones(*shape, dtype=torch.float32):
        return torch.ones(shape, dtype=dtype, device=DEVICE)

    groups, indices = dt.Segments.from_lengths([16] * 16), ones(256, dtype=torch.int64)
    yield dt.embedding_bag(ones(16, 64), indices, "sum", segments=groups)
    yield dt.segment_reduce(ones(256, 64, dtype=torch.bfloat16), "max", segments=groups)
    lengths = placed(np.array([1] * 199 + [401]))
    for reducer in "argmin", "prod", "std":
        yield dt.segment_reduce(ones(600, dtype=torch.float16), reducer, lengths=lengths)
    yield dt.segment_softmax(
        ones(132, 8), ids=[1, 0, -1] * 44, num_segments=3, ignore_id=-1, log=True
    )
    yield dt.reduce_back(ones(2, 9), "logmeanexp", lengths=[3, 9])
    table, weights = placed(dm.quantize_rows(np.ones((3, 5)), 4)), ones(1, 2).requires_grad_()
    yield torch.autograd.grad(
        dt.embedding_bag(table, [[0, 2]], "mean", weights=weights).sum(), weights
    )
    yield dt.reduce_front(ones(2, 3, 4).transpose(1, 2), "max")
    yield dt.segment_broadcast(ones(2, 3), lengths=[2, 1])
    yield dt.top_k(ones(2, 40), 3), dt.top_k(ones(1, 2100, dtype=torch.float64), 40)
    ids, starts = placed(np.array([1, 0, 1])), placed(np.array([0, 1, 3]))
    for _ in range(2):  # The second time, they are checked and sorted with no wait.
        yield dt.segment_reduce(ones(3, 64), ids=ids, num_segments=2)
    yield torch.compile(rarer, backend="demitasse")(ones(2, 4), ids)
    shares = ones(3).requires_grad_()
    for optimizer in "rowwise_adagrad", None:
        bags = dt.TableBatchedEmbeddingBag([(2, 8), (2, 16)], optimizer, dtype=torch.float16)
        bags = bags.to(DEVICE)
        if optimizer:  # The step of the later lookup makes the earlier one keep its rows.
            yield (bags(ids, starts, shares) + bags(ids, starts, shares)).sum().backward()
        else:
            bags.mode, many = "mean", ones(128, dtype=torch.int64)
            yield bags(many, starts.clamp(max=1) * 128).sum().backward()
    with core.DeviceScope(core.DeviceOption(workspace.GpuDeviceType)):
        shapes = {"w": (3, 8), "h": 3, "i": 2, "g": (2, 8), "lr": 1}
        for name, shape in shapes.items():
            workspace.FeedBlob(name, np.ones(shape, np.int64 if name == "i" else np.float32))
        op = core.CreateOperator("RowWiseSparseAdagrad", [*shapes], ["w", "h"])
        yield workspace.RunOperatorOnce(op)


def compile_all(watched, capability, tmp_path):
    surveys = [each for each in watched if each[1] == "survey"]
    variants = {repr(each): each for each in watched if each not in surveys[1:-1]}
    (listed := tmp_path / "launches").write_bytes(pickle.dumps([*variants.values()]))
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, Path(__file__).with_name("compiling.py"), listed, str(capability)]
    done = subprocess.run(command, env=environment, capture_output=True, timeout=600)
    assert done.returncode == 0, done.stderr.decode()
    return pickle.loads(done.stdout)


@pytest.mark.parametrize("capability", [80, 90])
def test_every_kernel_compiles(capability, watched, tmp_path):
    list(calls())
    compiled = compile_all(watched, capability, tmp_path)
    source = "".join(
        file.read_text(encoding="utf-8") for file in Path(launches.__file__).parent.glob("*.py")
    )
    launched = {
        name
        for module in (recheck, reduce, select, spread, survey, tables, update)
        for name, value in vars(module).items()
        if isinstance(value, KernelInterface) and value.fn.__module__ == module.__name__
        if not name.startswith("_") and name in source
    }
    assert {name for name, _, _ in compiled} == launched
    for name, assembly, size in compiled:
        assert f".target sm_{capability}" in assembly
        assert size > 0
        atomics = [line for line in assembly.splitlines() if "atom." in line or "\tred." in line]
        # A histogram counts in integers, in its program's own memory.
        assert not atomics or (name == "count_digits" and all(".shared" in x for x in atomics))
    # The first two reductions read aligned rows, which must come 16 bytes at a time.
    for _, assembly, _ in [each for each in compiled if each[0] == "reduce_spans"][:2]:
        assert "ld.global.v4.b32" in assembly
    assert all("ld.global.v4.b32" in text for name, text, _ in compiled if name == "pool_bags")


def test_a_rocm_build_compiles_and_starts_kernels(watched, tmp_path):
    dt.segment_reduce(placed(np.ones((3, 4), np.float32)), offsets=placed(np.array([0, 1, 3])))
    compiled = compile_all(watched, "gfx942", tmp_path)
    assert [name for name, text, _ in compiled if "gfx942" in text] == ["survey", "reduce_spans"]


def test_a_product_fuses_nothing(watched, tmp_path):
    """Unlike the interpreter, the compiler makes `p - p` the rounding error of a product `p`."""
    x = torch.full([2000], 0.999, dtype=torch.float64, device=DEVICE)
    assert dt.reduce_back(x, "prod").item() == pytest.approx(0.999**2000)
    ((_, assembly, _),) = compile_all(watched, 90, tmp_path)
    assert "fma." not in assembly


def test_subnormal_numbers_are_not_flushed(watched, tmp_path):
    x = torch.tensor([1e-40, 1e30], device=DEVICE, requires_grad=True)
    dt.reduce_back(x, "prod").backward()
    assert x.grad.tolist() == pytest.approx([1e30, 1e-40], rel=1e-4, abs=0)
    assert not any(".ftz.f32" in assembly for _, assembly, _ in compile_all(watched, 90, tmp_path))
