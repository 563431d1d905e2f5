"""`lstm` and `gru` against PyTorch's layers, and what their records cannot show."""

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import demitasse as dm
import demitasse.torch as dt
from demitasse.primitives.einsum import Einsum
from demitasse.runtime import cache
from tests.ops import reference_recurrent as reference
from tests.support.checks import assert_close, on_any_threads

RNG = np.random.default_rng(0)
X, IH, HH = (RNG.normal(size=shape) for shape in [(5, 3, 2), (24, 2), (24, 6)])


@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
def test_packed_sequences_and_all_gradients_as_in_pytorch(kind):
    torch.manual_seed(0)
    layer, lengths = getattr(torch.nn, kind)(2, 6, bidirectional=True).double(), [2, 5, 1]
    x = torch.tensor(X, requires_grad=True)
    firsts = [torch.randn(2, 3, 6).double().requires_grad_() for _ in range(1 + (kind == "LSTM"))]
    packed = pack_padded_sequence(x, lengths, enforce_sorted=False)
    y, lasts = layer(packed, firsts if kind == "LSTM" else firsts[0])
    theirs = [pad_packed_sequence(y)[0], *(lasts if kind == "LSTM" else [lasts])]
    w, r, *biases = map(torch.stack, zip(*layer.all_weights, strict=True))
    op, biases = (dt.lstm, [sum(biases)]) if kind == "LSTM" else (dt.gru, biases)
    ours = op(x, w, r, *biases, *firsts, lengths=torch.tensor(lengths), direction="bidirectional")
    torch.testing.assert_close(list(ours), theirs)
    seeds, leaves = [torch.randn_like(each) for each in theirs], [x, *firsts, *layer.parameters()]
    torch.testing.assert_close(*(torch.autograd.grad(y, leaves, seeds) for y in (ours, theirs)))


def test_the_gradient_of_the_recurrent_weights_is_one_product(monkeypatch):
    seen, plan = [], Einsum.plan

    def planning(self, made, inputs, outputs):
        seen.append((outputs[0].shape, [x.shape for x in inputs]))
        plan(self, made, inputs, outputs)

    cache.clear()
    monkeypatch.setattr(Einsum, "plan", planning)
    out, pullback = dm.vjp(dm.lstm, X, IH, HH)
    pullback(out)
    assert [inputs for shape, inputs in seen if shape == HH.shape] == [[(5, 3, 6), (5, 3, 24)]]


def test_padding_may_hold_anything():
    spoilt, found = X.copy(), []
    spoilt[2:, 0] = np.nan
    for x in X, spoilt:
        out, pullback = dm.vjp(dm.lstm, x, IH, HH, lengths=[2, 5, 4], direction="reverse")
        found.append([each.tobytes() for each in (*out, *pullback(out).values())])
    assert found[0] == found[1]


@pytest.mark.parametrize(("size", "batch"), [(40, 100), (600, 2)])
def test_any_number_of_threads_gives_the_same_bits(threads, size, batch):
    x, w, r = (RNG.normal(size=s) for s in [(4, batch, 3), (3 * size, 3), (3 * size, size)])
    ours = on_any_threads(threads, lambda: dm.gru(x, w, r / size))
    assert_close(ours[0], reference.gru(x, w, r / size)[0])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"x": X[0]}, r"x has shape \(3, 2\), but must be 3-D"),
        ({"weight_ih": IH[1:]}, r"weight_ih has shape \(23, 2\), but must have shape \(24, 2\)"),
        ({"weight_hh": HH[:0, :0]}, "weight_hh .* must not be empty"),
        ({"h0": np.ones((6, 3))}, r"h0 has shape \(6, 3\), but must have shape \(3, 6\)"),
        ({"direction": "bidirectional"}, "weight_hh .* must be 3-D"),
        ({"direction": "up"}, "direction is 'up'"),
        ({"lengths": [1, 6, 1]}, r"lengths\[1\] is 6, but must be from 0 to 5"),
        ({"lengths": [1, -1, 1]}, r"lengths\[1\] is -1"),
        ({"lengths": [1, 1]}, r"lengths has shape \(2,\)"),
        ({"lengths": [1.0, 1, 1]}, "lengths has dtype float64"),
        ({"cell_clip": -1.0}, "cell_clip is -1.0"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(dm.Error, match=f"lstm: {message}"):
        dm.lstm(**{"x": X, "weight_ih": IH, "weight_hh": HH} | arguments)
