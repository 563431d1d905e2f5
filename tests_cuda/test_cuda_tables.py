"""`TableBatchedEmbeddingBag` on the device, against the CPU's kernels."""

import copy

import pytest
import torch
from on_device import DEVICE

import demitasse as dm
import demitasse.torch as dt
from demitasse.torch import devices

SHAPES = [(2, 4), (50, 20), (7, 6)]


def batch(rng, hot=0):
    """With so many more lookups of one row, whose run then spans whole blocks."""
    lengths = rng.integers(0, 4, (3, 4))
    lengths[0, 1] += hot
    indices = [
        rng.integers(0, rows, n) for (rows, _), n in zip(SHAPES, lengths.sum(1), strict=True)
    ]
    indices[0][3 : 3 + hot] = 1
    indices = torch.cat([*map(torch.from_numpy, indices)])
    offsets = torch.tensor([0, *lengths.cumsum()], dtype=torch.int32)
    return indices, offsets, torch.from_numpy(rng.normal(size=len(indices))).float()


def trained(bags, device, indices, offsets, weights, lookups=1):
    """The result, the weights' gradient, the tables' gradients and the state after one pass."""
    bags = copy.deepcopy(bags).to(device)
    weights = weights if weights is None else weights.to(device).clone().requires_grad_()
    out = sum(bags(indices.to(device), offsets.to(device), weights) for _ in range(lookups))
    out.backward(torch.arange(out.numel(), device=device).sin().view_as(out).to(out.dtype))
    grads = [x.grad for x in (weights, *bags.tables) if x is not None and x.grad is not None]
    return [x.detach().cpu() for x in (out, *grads, *bags.state_dict().values())]


def both(monkeypatch, watched, bags, *given):
    found = trained(bags, DEVICE, *given)
    count = len(watched)
    monkeypatch.setattr(devices, "IS_INTERPRETED", False)
    expected = trained(bags, "cpu", *given)
    assert 0 < count == len(watched)
    return found, expected


@pytest.mark.parametrize(
    ("optimizer", "mode", "hot", "lookups"),
    [
        ("sgd", "sum", 0, 2),
        ("adagrad", "mean", 0, 1),
        ("rowwise_adagrad", "sum", 0, 1),
        ("adam", "mean", 0, 1),
        (None, "mean", 135, 1),
    ],
)
def test_a_pass_gives_what_the_cpu_does(optimizer, mode, hot, lookups, rng, monkeypatch, watched):
    torch.manual_seed(0)
    bags = dt.TableBatchedEmbeddingBag(SHAPES, optimizer, 0.1, mode=mode, weight_decay=0.5)
    bags.tables[2].requires_grad_(optimizer != "adam")
    indices, offsets, weights = batch(rng, hot)
    if hot:
        indices[:3] = 1
    given = indices, offsets, None if optimizer == "adagrad" else weights, lookups
    torch.testing.assert_close(*both(monkeypatch, watched, bags, *given), rtol=2e-5, atol=2e-5)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_halves_are_rounded_by_the_cpus_random_bits(dtype, rng, monkeypatch, watched):
    torch.manual_seed(0)
    bags = dt.TableBatchedEmbeddingBag(SHAPES, "sgd", 2**-9, dtype=dtype)
    found, expected = both(monkeypatch, watched, bags, *batch(rng)[:2], None)
    torch.testing.assert_close(found[1:], expected[1:], rtol=0, atol=0)
    assert not torch.equal(found[-2], bags.tables[1])


@pytest.mark.parametrize(
    ("indices", "offsets"),
    [
        ([1, 50, 0], [0, 1, 2, 3]),
        ([1, 0, -1], [0, 1, 2, 3]),
        ([1, 0, 0], [0, 9, 2, 3]),
        ([1, 0, 0], [1, 1, 2, 3]),
        ([1, 0, 0], [0, 1, 2, 2]),
        ([1], [0]),
    ],
)
def test_bad_input_has_the_cpus_words(indices, offsets, monkeypatch):
    bags, given = dt.TableBatchedEmbeddingBag(SHAPES), [*map(torch.tensor, (indices, offsets))]
    with pytest.raises(dm.Error) as found:
        copy.deepcopy(bags).to(DEVICE)(*[x.to(DEVICE) for x in given])
    monkeypatch.setattr(devices, "IS_INTERPRETED", False)
    with pytest.raises(found.type) as expected:
        bags(*given)
    assert str(found.value) == str(expected.value)


@pytest.mark.parametrize("count", [0, 2])
@pytest.mark.parametrize("optimizer", ["sgd", None])
def test_a_batch_with_no_indices(count, optimizer, waits):
    bags = dt.TableBatchedEmbeddingBag(SHAPES, optimizer).to(DEVICE)
    indices, offsets = (
        torch.zeros(n, dtype=torch.int64, device=DEVICE) for n in (0, 3 * count + 1)
    )
    out = bags(indices, offsets)
    assert (out.tolist(), len(waits)) == ([[0] * 30] * count, 1)
    out.sum().backward()
