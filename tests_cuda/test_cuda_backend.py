"""The back end of `torch.compile` on the device, beside eager PyTorch on the CPU."""

import logging
import math

import pytest
import torch
from on_device import DEVICE
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional as F

from demitasse.torch.compiler import regions, table
from tests.bindings import test_torch_compiler as cases


@pytest.fixture(autouse=True)
def no_region_fails(caplog):
    torch.compiler.reset()
    torch.manual_seed(0)
    caplog.set_level(logging.INFO, regions.logger.name)
    yield
    assert not [x.getMessage() for x in caplog.get_records("call") if x.levelno >= logging.WARNING]


def on_device(function, **options):
    compiled = cases.compiled(function, **options)

    def run(*given):
        results = compiled(*[x if x is None else x.to(DEVICE) for x in given])
        return [x.cpu() for x in results] if isinstance(results, tuple) else results.cpu()

    return run


@pytest.mark.parametrize("layer", [cases.gated, cases.attention, cases.largest])
def test_a_layer_stores_no_message_and_waits_once(layer, monkeypatch, waits):
    made = []
    monkeypatch.setattr(regions, "_report", lambda graph: made.extend(graph.nodes))
    features, x, y, edges = cases.floats(1, 32), *cases.floats(2, 6, 32), cases.edges(6, 21)
    cases.check(layer, x, y, edges, features, ours=on_device(layer))
    assert max(x.size for node in made for x in node.outputs) < 21 * 32
    assert len(waits) == 1


def functions(x, ids):
    rows = x.index_select(0, ids)
    units = torch.sigmoid, torch.tanh, torch.expm1, torch.log1p, torch.floor, torch.sin, torch.cos
    return *[unit(rows) for unit in (*units, F.silu, F.mish, torch.erf)], F.softplus(rows)


def test_the_rarer_functions_at_small_large_and_special_values():
    values = [-math.inf, -200, -20, -1, -0.3, -1e-6, 0, 1e-20, 1e-4, 0.9, 3, 80, math.inf, math.nan]
    given = torch.tensor(values), torch.arange(len(values))
    found, expected = on_device(functions)(*given), functions(*given)
    torch.testing.assert_close(found, [*expected], rtol=2e-6, atol=1e-37, equal_nan=True)


@pytest.mark.parametrize("length", [1, 140])
def test_an_edge_softmax_of_infinities_is_nan(length, small_tiles):
    x = torch.tensor([[math.inf, 1], [0, 1], [-math.inf, 2], *[[-math.inf, 0]] * length])
    ids = torch.tensor([0, 0, 1, *[1] * length])
    found = on_device(lambda x, ids: cases.edge_softmax(x, ids, 3))(x, ids)
    torch.testing.assert_close(found, cases.edge_softmax(x, ids, 3), equal_nan=True)


def test_negative_indices_wrap_and_bad_ones_are_named():
    gather, x = on_device(lambda x, ids: x[ids] * 2), torch.arange(3.0)
    assert gather(x, torch.tensor([-1, 0])).tolist() == [4, 0]
    with pytest.raises(IndexError, match=r"index .*\[1\] is -4, but"):
        gather(x, torch.tensor([1, -4]))


def test_a_graph_of_cuda_tensors_keeps_its_products_and_cpu_tensors_in_pytorch():
    def step(x, ids, scale):
        return (x @ x).index_select(0, ids).exp(), scale.exp()

    with FakeTensorMode():
        x, ids = torch.ones(3, 3, device="cuda"), torch.ones(5, dtype=torch.int64, device="cuda")
        graph = make_fx(step)(x, ids, torch.ones(2)).graph
    assert table.device_of(graph) == x.device
    ours = [node.name for node in graph.nodes if table.kind_of(node)]
    assert ours == ["index_select", "exp"]
