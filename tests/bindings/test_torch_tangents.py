"""Forward mode, Hessians, and the second derivatives of pools."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.func import hessian, jacfwd, jvp
from torch.nn import functional
from torch.testing import assert_close

import demitasse.torch as dt
from demitasse.torch import scatter
from tests.support.calls import OPERATORS, example
from tests.support.tensors import flat, tensors, upstream

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit.script")
X, IDS = torch.arange(12.0).double().sin().reshape(6, 2), torch.tensor([2, 0, 2, 3, 0, 2])


@pytest.mark.parametrize("name", sorted({*OPERATORS} - {"quantize_rows", "non_max_suppression"}))
def test_a_tangent_is_the_transpose_of_the_gradient(name):
    torch.manual_seed(0)
    given = tensors(example(name), grad=True)
    leaves = [x for x in flat(given) if x.requires_grad]
    tangents = {id(x): torch.randn_like(x) for x in leaves}

    def dual(x):
        if isinstance(x, list):
            return [*map(dual, x)]
        return forward_ad.make_dual(x, tangents[id(x)]) if id(x) in tangents else x

    with forward_ad.dual_level():
        results = flat(getattr(dt, name)(**{key: dual(x) for key, x in given.items()}))
        pairs = [forward_ad.unpack_dual(y) for y in results if y.is_floating_point()]
    seeds = [upstream(y) for y, _ in pairs]
    grads = torch.autograd.grad([y for y, _ in pairs], leaves, seeds)
    forward = sum((tangent * seed).sum() for (_, tangent), seed in zip(pairs, seeds, strict=True))
    reverse = sum((grad * x).sum() for grad, x in zip(grads, tangents.values(), strict=True))
    assert_close(forward, reverse)


def ours(x):
    return dt.segment_reduce(x, "logsumexp", ids=IDS, num_segments=4)[2].sin().sum()


def theirs(x):
    return x[IDS == 2].logsumexp(0).sin().sum()


WAYS = {
    "forward over reverse": lambda f: hessian(f)(X),
    "forward over forward": lambda f: jacfwd(jacfwd(f))(X),
    "reverse over forward": lambda f: torch.func.jacrev(jacfwd(f))(X),
    "vectorized": lambda f: torch.autograd.functional.hessian(f, X, vectorize=True),
    "vectorized forward": lambda f: torch.autograd.functional.hessian(
        f, X, vectorize=True, outer_jacobian_strategy="forward-mode"
    ),
}


@pytest.mark.parametrize("way", WAYS)
def test_hessians(way):
    assert_close(WAYS[way](ours), hessian(theirs)(X))


@pytest.mark.parametrize("name", ["sum", "mean", "mul", "max", "std", "softmax", "logsumexp"])
def test_the_stand_in(name):
    def function(x):
        return flat(getattr(scatter, f"scatter_{name}")(x, IDS, 0))[0]

    x = X.clone().requires_grad_()
    assert torch.autograd.gradcheck(function, x, check_forward_ad=True, fast_mode=True)


@pytest.mark.parametrize("option", ["sparse", "scale_grad_by_freq"])
def test_options_for_the_gradient_leave_a_tangent_alone(option):
    bag = dt.EmbeddingBag(6, 2, mode="sum", **{option: True})

    def function(table):
        return torch.func.functional_call(bag, {"weight": table}, IDS[None])

    assert_close(jvp(function, (X,), (X.cos(),))[1], X.cos()[IDS].sum(0, keepdim=True))


def shared_maxima(x):
    return x.unfold(2, 3, 2).unfold(3, 3, 2).amax((-2, -1))


POOLS = {
    "max": (lambda x: dt.max_pool(x, 3, stride=2), lambda x: functional.max_pool2d(x, 3, 2)),
    "split": (lambda x: dt.max_pool(x, 3, stride=2, ties="split"), shared_maxima),
    "l2": (lambda x: dt.lp_pool(x, 3, stride=2), lambda x: functional.lp_pool2d(x, 2, 3, 2)),
    "l4": (lambda x: dt.lp_pool(x, 3, stride=2, p=4), lambda x: functional.lp_pool2d(x, 4, 3, 2)),
}  # fmt: skip


@pytest.mark.parametrize("pool", POOLS)
def test_second_derivatives_of_pools(pool):
    x = torch.arange(70.0).double().sin().mul(3).round().reshape(1, 2, 5, 7).requires_grad_()
    found = []
    for function in POOLS[pool]:
        y = function(x)
        (slope,) = torch.autograd.grad(y.sin(), x, upstream(y), create_graph=True)
        found.append(torch.autograd.grad(slope, x, upstream(x)))
    assert_close(*found)


def test_an_infinite_tangent_of_a_loser_is_not_seen():
    x, tangent = torch.tensor([[[1.0, 2, 0]]]), torch.tensor([[[torch.inf, 3, 4]]])
    assert jvp(lambda x: dt.max_pool(x, 2), (x,), (tangent,))[1].item() == 3
