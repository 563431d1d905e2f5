"""Products and convolutions on the device: their precision, and what they leave alone."""

import numpy as np
import pytest
import torch
from on_device import assert_as_on_the_cpu, assert_gradients_as_on_the_cpu, call, placed
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

import demitasse.torch as dt
from demitasse.cuda import precision, products


def settings():
    cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
    return (
        *(cudnn.enabled, cudnn.deterministic, cudnn.benchmark),
        *(cudnn.conv.fp32_precision, matmul.fp32_precision),
        matmul.allow_fp16_reduced_precision_reduction,
        matmul.allow_bf16_reduced_precision_reduction,
    )


class Watching(TorchDispatchMode):
    """Notes each operator that PyTorch runs."""

    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.names.add(function.__name__)
        return function(*args, **kwargs or {})


@pytest.fixture
def products_made(monkeypatch):
    """The dtype of the operands of each, and the settings while it ran."""
    seen, bmm = [], torch.bmm

    def spy(a, b, **options):
        seen.append((a.dtype, settings()))
        return bmm(a, b, **options)

    monkeypatch.setattr(torch, "bmm", spy)
    return seen


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_pytorchs_settings_are_never_changed(dtype, products_made):
    def following():
        torch.backends.fp32_precision = "ieee"
        try:
            return settings()
        finally:
            torch.backends.fp32_precision = "none"

    before, inherited = settings(), following()
    x = placed(np.ones((2, 2, 3, 3))).to(dtype).requires_grad_()
    (dt.matmul(x, x).sum() + dt.conv(x, x, algorithm="direct").sum()).backward()
    assert [seen for _, seen in products_made] == [before] * 6
    assert (settings(), following()) == (before, inherited)


def test_tf32_costs_no_precision(products_made):
    a = np.full((16, 16), 1 + 2.0**-20, np.float32)
    call("matmul", a=a, b=a)
    torch.set_float32_matmul_precision("high")
    try:
        np.testing.assert_array_equal(call("matmul", a=a, b=np.eye(16, dtype=np.float32))[0], a)
    finally:
        torch.set_float32_matmul_precision("highest")
    assert [dtype for dtype, _ in products_made] == [torch.float32, torch.float64]


@pytest.mark.parametrize(("capability", "operands"), [(7, torch.float32), (8, torch.float16)])
def test_halves_are_summed_in_float32_on_a_gpu(capability, operands, products_made, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (capability, 0))
    with FakeTensorMode():
        a = torch.ones(2, 3, 3, dtype=torch.float16, device="cuda")
        assert precision.matrices(a, a).dtype == torch.float32
    assert products_made[0][0] == operands


@pytest.mark.parametrize("name", ["conv", "conv_transpose"])
def test_a_window_sees_only_its_own_values(name, rng):
    x = rng.normal(size=(16, 4, 12, 12)).astype(np.float32)
    weight, bias = rng.normal(size=(4, 4, 3, 3)).astype(np.float32), np.float32([0, 1, 2, 3])
    x[..., 6:, :] = 0
    (calm,) = call(name, x=x, weight=weight, bias=bias, padding=1)
    for spike in 1e9, np.inf, np.nan:
        x[..., 0, 0] = spike
        (got,) = call(name, x=x, weight=weight, bias=bias, padding=1)
        np.testing.assert_array_equal(got[..., 2:], calm[..., 2:])
        assert (got[..., 7:, :] == bias[:, None, None]).all()


def test_no_library_chooses_a_convolutions_algorithm(monkeypatch):
    """On the CPU, none would choose a transform, so the values could not tell."""
    watching, product = Watching(), products.product

    def watched(*arguments):
        with watching:
            return product(*arguments)

    monkeypatch.setattr(products, "product", watched)
    x = placed(np.ones((2, 2, 3, 3), np.float32), grad=True)
    dt.conv(x, x, padding=1).sum().backward()
    assert any("bmm" in name for name in watching.names)
    assert not any("conv" in name for name in watching.names)


@pytest.mark.parametrize(
    ("name", "padding", "expected"),
    [
        ("conv", 1, [np.nan, np.inf, np.inf, np.inf]),
        ("conv_transpose", 0, [np.inf, np.inf, np.inf, np.inf, 2, 1]),
    ],
)
def test_an_infinite_weight_spoils_only_the_sums_that_hold_it(name, padding, expected):
    x, weight = np.ones((1, 1, 4), np.float32), np.float32([[[np.inf, 1, 1]]])
    np.testing.assert_array_equal(call(name, x=x, weight=weight, padding=padding), [[[expected]]])


@pytest.mark.parametrize("name", ["conv", "conv_transpose", "locally_connected"])
def test_large_windows_go_a_few_taps_at_a_time(name, rng, monkeypatch):
    monkeypatch.setattr(products, "MOST_WINDOW_ELEMENTS", 0)
    shape = (3, 6, 4, 4, 3, 2) if name == "locally_connected" else (4, 2, 3, 2)
    arguments = {"x": rng.normal(size=(2, 4, 5, 5)), "weight": rng.normal(size=shape)}
    arguments |= {"stride": (2, 1), "padding": 1, "groups": 1 if len(shape) > 4 else 2}
    assert_as_on_the_cpu(name, **arguments)
    assert_gradients_as_on_the_cpu(name, rng, arguments)
