"""Attention that a file spells out becomes one kernel, and gives what its nodes would."""

import io
import warnings

import numpy as np
import pytest
import torch

import demitasse as dm
from demitasse.runtime import counters
from tests.formats.onnx.onnx_models import assert_close, compiled, floats, steps_of

SPELT = """g (q, k, v, mask) => (y) {{ s = MatMul(q, k) t = Mul(s, scale) m = Add(t, mask)
    p = Softmax<axis={axis}>(m) {guard} y = MatMul(w, v) }}"""
PLAIN, GUARD = "w = Identity(p)", "bad = IsNaN(p) w = Where(bad, zero, p)"


class Layer(torch.nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.kind, self.into, self.out = kind, torch.nn.Linear(32, 96), torch.nn.Linear(32, 32)

    def forward(self, x, kept):
        parts = self.into(x).reshape(*x.shape[:2], 3, 4, 8).permute(2, 0, 3, 1, 4)
        options = {"causal": {"is_causal": True}, "mask": {"attn_mask": kept[:, None, None]}}
        y = torch.nn.functional.scaled_dot_product_attention(
            *parts.unbind(), **options.get(self.kind, {})
        )
        return self.out(y.transpose(1, 2).reshape(x.shape)) * kept[..., None]


@pytest.mark.parametrize("dynamo", [False, True])
@pytest.mark.parametrize("kind", ["plain", "causal", "mask"])
def test_as_pytorch_exports_it(kind, dynamo):
    def inputs(batch, steps):
        return torch.tensor(floats(batch, steps, 32)), torch.tensor(floats(batch, steps) > -0.5)

    layer, axes = Layer(kind).eval(), {0: "batch", 1: "steps"}
    options = {
        "input_names": ["x", "kept"],
        "output_names": ["y"],
        "dynamo": dynamo,
        "verbose": False,
    }
    options["dynamic_shapes" if dynamo else "dynamic_axes"] = {"x": axes, "kept": axes}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        made = torch.onnx.export(
            layer, inputs(2, 5), None if dynamo else (file := io.BytesIO()), **options
        )
    model, traces = dm.load(made.model_proto if dynamo else file.getvalue()), []
    for x, kept in inputs(2, 7), inputs(3, 40), inputs(2, 130), inputs(5, 17):
        found = model.run({"x": x.numpy(), "kept": kept.numpy()})["y"]
        assert_close(found, layer(x, kept).detach().numpy())
        traces.append(counters.traces)
    assert traces[1] == traces[-1]
    assert "Attention" in (steps := steps_of(model))
    assert not {"Softmax", "Transpose"} & {*steps}


@pytest.mark.parametrize("guard", [PLAIN, GUARD])
@pytest.mark.parametrize("queries", [1, 5])
def test_infinities_and_nan(each_target, guard, queries):
    """Asking for the weights too keeps the nodes apart."""
    model = compiled(SPELT.format(axis=-1, guard=guard), scale=np.float32(0.5), zero=np.float32(0))
    mask = np.zeros((6, 1, 200), "f")
    mask[0], mask[1, :, :150], mask[2, :, [3, 170]], mask[3, :, 120] = (
        -np.inf,
        -np.inf,
        np.inf,
        np.nan,
    )
    mask[4], mask[4, :, 7] = -np.inf, np.nan
    feeds = {"q": floats(6, queries, 9), "k": floats(9, 200), "v": floats(6, 200, 3), "mask": mask}
    fused = model.run(feeds)["y"]
    assert steps_of(model) == ["Attention"]
    assert_close(fused, model.run(feeds, ["y", "p"])["y"])
    assert np.isnan(fused).any((1, 2)).tolist() == [
        guard == PLAIN and n in (0, 3, 4) for n in range(6)
    ]


def test_a_softmax_over_the_queries_is_no_attention():
    model = compiled(SPELT.format(axis=0, guard=PLAIN), scale=np.float32(1))
    q, k, v = floats(4, 3), floats(3, 4), floats(4, 2)
    powers = np.exp(q @ k)
    found = model.run({"q": q, "k": k, "v": v, "mask": np.float32(0)})["y"]
    assert_close(found, powers / powers.sum(0) @ v)


@pytest.mark.parametrize("side", [2**31 - 1, 2**32, 2**63 - 1])
@pytest.mark.parametrize("queries", [1, 3])
def test_a_window_wider_than_the_keys_hides_none(side, queries):
    options = f"right_window_size={side}, qk_matmul_output_mode=3, scale=1.0"
    model = compiled(f"g (q, k) => (y, p) {{ y, a, b, p = Attention<{options}>(q, k, k) }}", 25)
    q, k = floats(1, 2, queries, 4), floats(1, 2, 5, 4)
    powers = np.exp(q @ k.swapaxes(2, 3))
    found, weights = model.run({"q": q, "k": k}), powers / powers.sum(3, keepdims=True)
    assert_close(found["p"], weights)
    assert_close(found["y"], weights @ k)


def test_the_results_have_the_dtype_of_the_queries():
    model = compiled("g (q, v) => (y, b, s) { y, a, b, s = Attention(q, q, v) }", 23)
    found = model.run({"q": floats(1, 2, 3, 4), "v": np.ones((1, 2, 3, 2))})
    assert [x.dtype for x in found.values()] == ["f4", "f8", "f4"]
    assert_close(found["y"], np.ones((1, 2, 3, 2), "f"))
