"""`torch.jit.script` and `torch.fx`, and the stand-in under the name `torch_scatter`."""

import importlib
import inspect
import io
import pickle
import sys

import pytest
import torch
from torch import Tensor
from torch.testing import assert_close

import demitasse as dm
import demitasse.torch as dt
from demitasse.torch import functions, scatter

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.*deprecated")
IDS = torch.tensor([0, 0, 2, 2])
ROWS = torch.tensor([[1.0, 8], [3, 6], [5, 4], [7, 2]])


@pytest.fixture
def as_torch_scatter(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch_scatter", scatter)
    yield
    for name in [name for name in sys.modules if name.startswith("torch_scatter.")]:
        del sys.modules[name]


@pytest.mark.parametrize(
    "path",
    [
        "scatter.scatter",
        "segment_coo.segment_coo",
        "segment_csr.segment_csr",
        "segment_csr.gather_csr",
        "composite.scatter_std",
        "composite.std.scatter_std",
        "composite.softmax.scatter_log_softmax",
        "composite.logsumexp.scatter_logsumexp",
    ],
)
def test_a_submodule_has_the_functions_and_hides_none(as_torch_scatter, path):
    module, _, name = path.rpartition(".")
    function = getattr(scatter, name)
    for package in "torch_scatter", "demitasse.torch.scatter":
        assert getattr(importlib.import_module(f"{package}.{module}"), name) is function
    assert getattr(scatter, name) is function
    assert inspect.isfunction(function)


def test_broadcast():
    for broadcast in scatter.utils.broadcast, torch.jit.script(scatter.utils.broadcast):
        other, index = torch.empty(2, 4, 3), torch.arange(8).view(2, 4)
        assert_close(broadcast(IDS, other, -2), IDS[None, :, None].expand(2, 4, 3))
        assert_close(broadcast(index, other, 1), index[..., None].expand(2, 4, 3))


@pytest.mark.parametrize("name", scatter.__all__)
def test_each_scatter_function_is_scripted_and_traced_by_fx(name):
    function = getattr(scatter, name)
    index = torch.tensor([0, 2, 2, 4]) if name.endswith("csr") else IDS
    src = ROWS[:3] if name == "gather_csr" else ROWS.T if name.startswith("scatter") else ROWS
    assert_close(torch.jit.script(function)(src, index), function(src, index))
    traced = torch.fx.symbolic_trace(lambda src, index: function(src, index))
    assert [node.target for node in traced.graph.nodes] == ["src", "index", function, "output"]


def test_each_operator_is_scripted():
    for name in {*functions.__all__} - {"quantize_rows"}:
        assert f"demitasse_script::{name}" in str(torch.jit.script(getattr(dt, name)).graph)


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.randn(2, 2, 3))

    def forward(self, x: Tensor, ids: Tensor) -> Tensor:
        y = dt.conv(x.t()[None], self.weight, padding=1, stride=[1])
        y = dt.max_pool(y, 3, stride=1, padding="same")[0].t()
        y = dt.add_n([y, dt.axpy(0.5, x, y), dt.top_k(x, 2)[0]])
        total = dt.segment_reduce(y, "mean", ids=ids, num_segments=x.size(0), dtype=torch.float64)
        return total + scatter.scatter_max(y, ids, 0, dim_size=x.size(0))[0]


def saved_and_loaded(module):
    torch.jit.save(torch.jit.script(module), file := io.BytesIO())
    return torch.jit.load(io.BytesIO(file.getvalue()))


def pickled_graph(module):
    traced = torch.fx.symbolic_trace(module)
    assert not traced.graph.eliminate_dead_code()
    return pickle.loads(pickle.dumps(traced))


@pytest.mark.parametrize("convert", [saved_and_loaded, pickled_graph])
def test_a_model_keeps_its_values_and_gradients(convert):
    model = Net()
    converted = convert(model)
    for rows in 4, 3, 4:  # TorchScript optimizes a graph after its first runs.
        results = [each(ROWS[:rows], IDS[:rows]) for each in (converted, model)]
        assert_close(*results)
        seed, weights = torch.randn_like(results[0]), (converted.weight, model.weight)
        assert_close(*[torch.autograd.grad(*x, seed) for x in zip(results, weights, strict=True)])


def test_a_script_keeps_a_call_that_only_writes():
    @torch.jit.script
    def twice(x: Tensor, ids: Tensor) -> Tensor:
        out = torch.ones(3, 2)
        scatter.scatter_add(x, ids, 0, out)
        scatter.scatter_add(x, ids, 0, out)
        return out

    for _ in range(3):
        assert twice(ROWS, IDS).tolist() == [[9, 29], [1, 1], [25, 13]]


def test_errors_are_kept():
    with pytest.raises(RuntimeError, match=r"ids\[2\] is 2"):
        torch.jit.script(scatter.scatter)(ROWS, IDS, 0, None, 2)
    with pytest.raises(dm.Error, match=r"ids\[2\] is 2"):
        torch.fx.symbolic_trace(lambda x: x + scatter.scatter(ROWS, IDS, 0, None, 2))


def test_fx_follows_a_size_alone():
    traced = torch.fx.symbolic_trace(lambda n: dt.segment_reduce(ROWS, ids=IDS, num_segments=n))
    assert traced(4).tolist() == [[4, 14], [0, 0], [12, 6], [0, 0]]
