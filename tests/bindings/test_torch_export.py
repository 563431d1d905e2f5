"""Exported programs are files that people keep: they name only registered operators and values."""

import zipfile
from pathlib import Path

import pytest
import torch
from torch.export import Dim

import demitasse.torch as dt
from demitasse.torch import scatter
from tests.support.calls import OPERATORS, example
from tests.support.processes import run_python
from tests.support.tensors import assert_same, gradients, split, tensors

SCHEMAS = Path(__file__).parents[1] / "torch_schemas.txt"
SEGMENTS = {"segments": dt.Segments.from_ids([1, 0, 1, 0])}


def test_schemas_are_those_that_stored_programs_use():
    """A line of the file may only gain arguments with defaults, at its end."""
    found = {str(s) for s in torch._C._jit_get_all_schemas() if s.name.startswith("demitasse::")}
    forward = {text for text in found if "_backward(" not in text}
    assert sorted(forward) == SCHEMAS.read_text(encoding="utf-8").splitlines()
    for text in forward:
        name, _, rest = text.partition("(")
        arguments, _, results = rest.rpartition(" -> ")
        backward = f"{name}_backward(Tensor?[] grads, str wrt, {arguments} -> Tensor[]"
        assert (backward in found) == (results != "()")


class Everything(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.functions = {name: split(name, tensors(example(name)))[0] for name in OPERATORS}

    def forward(self, given):
        return {name: function(given[name]) for name, function in self.functions.items()}


class Recommender(torch.nn.Module):
    def __init__(self, pairs):
        super().__init__()
        self.bag = dt.EmbeddingBag(9, 4, mode="logsumexp", padding_idx=0)
        self.register_buffer("packed", dt.quantize_rows(torch.randn(9, 4), 4).data)
        self.pairs = pairs

    def forward(self, indices, starts, users):
        x = self.bag(indices, starts).clamp(min=-9)
        x = x + dt.embedding_bag(dt.QuantizedRows(self.packed, 4, 4), users[:, None], "sum")
        x = dt.segment_reduce(x, "max", axis=1, fill_value=-torch.inf, **self.pairs)
        return scatter.scatter_mean(x, users, 0), scatter.scatter_max(x, users, 0, dim_size=9)


def batch(bags, size):
    return torch.randint(9, (bags * size,)), torch.arange(bags) * size, torch.randint(9, (bags,))


def export_recommender(pairs=SEGMENTS, strict=False):
    torch.manual_seed(0)
    net, bags = Recommender(pairs), Dim("bags")
    sizes = {0: Dim("entries")}, {0: bags}, {0: bags}
    return net, torch.export.export(net, batch(3, 2), dynamic_shapes=sizes, strict=strict)


def test_strict_export_refuses_what_it_would_lose():
    with pytest.raises(Exception, match="strict export needs a tensor"):
        export_recommender(strict=True)


@pytest.mark.parametrize(("pairs", "strict"), [(SEGMENTS, False), ({"lengths": [2, 2]}, True)])
def test_an_exported_program_takes_other_sizes_and_trains(pairs, strict):
    (net, program), given = export_recommender(pairs, strict), batch(7, 5)
    module = program.module()
    got, expected = module(*given), net(*given)
    assert_same(got, expected)
    assert_same(gradients(got, module.bag.weight), gradients(expected, net.bag.weight))


def test_a_new_process_runs_saved_programs(tmp_path):
    given = ({name: split(name, tensors(example(name)))[1] for name in OPERATORS},)
    everything = Everything()
    cases = {
        "everything": (everything, torch.export.export(everything, given), given),
        "recommender": (*export_recommender(), batch(7, 5)),
    }
    for name, (_, program, inputs) in cases.items():
        torch.export.save(program, tmp_path / f"{name}.pt2")
        torch.save(inputs, tmp_path / f"{name}.in")
        with zipfile.ZipFile(tmp_path / f"{name}.pt2") as archive:
            stored = b"".join(map(archive.read, archive.namelist()))
        assert b'"use_pickle": true' not in stored
        assert b"as_custom_obj" not in stored
    targets = {str(node.target) for node in cases["everything"][1].graph.nodes}
    assert {f"demitasse.{name}.default" for name in OPERATORS} <= targets

    run_python(f"""
        import os, torch, demitasse.torch
        os.chdir({str(tmp_path)!r})
        for name in {list(cases)}:
            module = torch.export.load(name + ".pt2").module()
            torch.save(module(*torch.load(name + ".in")), name + ".out")
    """)
    for name, (net, _, inputs) in cases.items():
        assert_same(torch.load(tmp_path / f"{name}.out"), net(*inputs))


def test_what_the_stored_arguments_mean():
    """Calls as a stored program makes them, with results worked out by hand."""
    ops, x = torch.ops.demitasse, torch.tensor([[[1.0, 2, 4]]])
    assert ops.max_pool(x, kernel_size=[2], padding="[[1, 0]]")[0].tolist() == [[[1, 4]]]
    assert ops.conv(x, x[..., :2], padding="causal").tolist() == [[[2, 5, 10]]]
    assert ops.axpy(None, x, x, alpha_scalar=2).tolist() == [[[3, 6, 12]]]

    scale_2_low_1 = torch.tensor([2, 1]).half().view(torch.uint8)
    packed = torch.cat([torch.tensor([0x53], dtype=torch.uint8), scale_2_low_1])[None]
    bag = torch.tensor([[0]])
    got = ops.embedding_bag(packed, bag, reduce="sum", packed_bits=4, packed_width=2)
    assert got.tolist() == [[7, 11]]

    a, b, g, h = (torch.tensor([[value]]) for value in (2.0, 3.0, 5.0, 7.0))
    assert [each.item() for each in ops.matmul_backward([g], "a,b", a, b)] == [15, 10]
    assert [each.item() for each in ops.matmul_backward([g, h], "a;b,grads[0]", a, b)] == [35, 21]


@pytest.mark.parametrize(
    ("grads", "wrt"),
    [([], "a"), ([None], "c"), ([None], ""), ([None], "a;b"), ([torch.ones(3)], "a")],
)
def test_a_damaged_program_is_refused(grads, wrt):
    with pytest.raises(ValueError, match=r"matmul: (wrt is|grads\[0\] has shape)"):
        torch.ops.demitasse.matmul_backward(grads, wrt, torch.ones(2, 2), torch.ones(2, 2))
