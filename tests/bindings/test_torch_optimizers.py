"""The optimizer classes, against PyTorch's."""

import copy
import pickle

import pytest
import torch
from torch.optim import lr_scheduler
from torch.testing import assert_close

import demitasse as dm
import demitasse.torch as dt
from demitasse.runtime.cache import counters

pytestmark = pytest.mark.filterwarnings("ignore:Sparse invariant checks")

SHAPES = [(6, 16), (3, 16), (16,)]
DENSE = [
    ("SGD", {"weight_decay": 0.1}),
    ("SGD", {"momentum": 0.9, "dampening": 0.3, "maximize": True}),
    ("SGD", {"momentum": 0.8, "nesterov": True}),
    ("Adagrad", {"lr_decay": 0.2, "initial_accumulator_value": 0.5, "eps": 0.1}),
    ("Adam", {"eps": 0.1}),
    ("Adam", {"betas": (0.5, 0.6), "amsgrad": True, "weight_decay": 0.1, "maximize": True}),
    ("AdamW", {"weight_decay": 0.3}),
]
SPARSE = [("SGD", {}), ("SGD", {"momentum": 0.9}), ("Adagrad", {}), ("SparseAdam", {"eps": 0.1})]


def made(library, name, shapes=SHAPES, dtype=torch.float32, **options):
    torch.manual_seed(0)
    first, *rest = [torch.nn.Parameter(torch.randn(shape).to(dtype)) for shape in shapes]
    groups = [{"params": [first], "lr": 0.3}, {"params": rest}]
    return getattr(library, name)(groups, lr=0.1, **options)


def pair(name, **options):
    return [made(library, name, **options) for library in (dt.optim, torch.optim)]


def params_of(optimizer):
    return [param for group in optimizer.param_groups for param in group["params"]]


def step(optimizers, turn, is_sparse=False):
    """At each turn one parameter has no gradient, so that their counts differ."""
    for optimizer in optimizers:
        torch.manual_seed(turn)
        for number, param in enumerate(params_of(optimizer)):
            grad = torch.randn(param.shape).to(param.dtype)
            if is_sparse:
                rows = torch.randint(len(param), (1, 3))
                grad = torch.sparse_coo_tensor(rows, grad[:3], param.shape)
            param.grad = None if number == turn % 3 else grad
        optimizer.step()


def assert_alike(ours, theirs):
    assert_close(params_of(ours), params_of(theirs))


@pytest.mark.parametrize(
    ("name", "options", "is_sparse"), [(*x, False) for x in DENSE] + [(*x, True) for x in SPARSE]
)
def test_steps_and_exchanged_state_dicts(name, options, is_sparse):
    both = ours, theirs = pair(name, **options)
    for turn in range(7):
        step(both, turn, is_sparse)
        assert_alike(ours, theirs)
        if turn == 3:
            mine, other = (copy.deepcopy(x.state_dict()) for x in both)
            assert mine["param_groups"] == other["param_groups"]
            assert_close(mine["state"], other["state"], check_layout=False)
            ours.load_state_dict(other), theirs.load_state_dict(mine)


@pytest.mark.parametrize("is_sparse", [False, True])
def test_rowwise_adagrad(is_sparse):
    optimizer = made(dt.optim, "RowwiseAdagrad", eps=0.1, initial_accumulator_value=1)
    expected = [param.detach().clone() for param in params_of(optimizer)]
    sums = [torch.ones(len(x)) for x in expected]
    for turn in range(4):
        step([optimizer], turn, is_sparse)
        optimizer = pickle.loads(pickle.dumps(old := optimizer))
        for param, x, total, lr in zip(
            params_of(old), expected, sums, [0.3, 0.1, 0.1], strict=True
        ):
            if param.grad is not None:
                grad = param.grad.to_dense().reshape(len(x), -1)
                total += grad.square().mean(1)
                x -= (lr * grad / (total.sqrt() + 0.1)[:, None]).view_as(x)
    assert_close(params_of(optimizer), expected)
    assert_close([optimizer.state[x]["sum"] for x in params_of(optimizer)], sums)


def test_a_number_takes_rowwise_steps():
    param = torch.nn.Parameter(torch.tensor(1.0))
    param.grad = torch.tensor(4.0)
    dt.optim.RowwiseAdagrad([param], lr=0.25).step()
    assert param.item() == 0.75


def test_a_scheduler_builds_nothing():
    both = pair("Adam")
    schedulers = [lr_scheduler.OneCycleLR(x, 0.5, total_steps=12) for x in both]
    for turn in range(11):
        before = counters.traces, counters.plans
        step(both, turn)
        assert turn < 6 or (counters.traces, counters.plans) == before
        for scheduler in schedulers:
            scheduler.step()
    assert_alike(*both)


def test_closure_hooks_and_a_new_group():
    losses, calls = [], []
    for optimizer in (both := pair("Adagrad", initial_accumulator_value=0.5)):
        optimizer.register_step_post_hook(lambda *_: calls.append(1))

        def closure(optimizer=optimizer):
            (loss := sum(x.square().sum() for x in params_of(optimizer))).backward()
            return loss

        with torch.no_grad():
            losses.append(optimizer.step(closure))
    assert_close(*losses)
    assert_alike(*both)
    assert len(calls) == 2
    both[0].add_param_group({"params": (late := torch.nn.Parameter(torch.zeros(16)))})
    late.grad = torch.full([16], 0.5**0.5)
    both[0].step()
    assert_close(late.data, -0.1 * late.grad)


def test_grad_scaler():
    ours, theirs = made(dt.optim, "SGD", fused=True), made(torch.optim, "SGD")
    for optimizer in ours, theirs:
        scaler = torch.amp.GradScaler("cpu")
        for factor in 1, torch.inf, 2:
            optimizer.zero_grad()
            scaler.scale(sum(x.sin().sum() for x in params_of(optimizer)) * factor).backward()
            scaler.step(optimizer), scaler.update()
    assert_alike(ours, theirs)


def test_halves_keep_their_state_in_float32():
    ours, fresh = (made(dt.optim, "Adam", dtype=torch.bfloat16) for _ in range(2))
    theirs = made(torch.optim, "Adam")
    for optimizer in ours, theirs:
        for param in params_of(optimizer):
            param.grad = torch.full_like(param, 1.5)
        optimizer.step()
    fresh.load_state_dict(ours.state_dict())
    assert_close(fresh.state_dict()["state"], theirs.state_dict()["state"], rtol=1e-6, atol=0)
    assert_close(params_of(ours), params_of(theirs), rtol=0.01, atol=0.01, check_dtype=False)


def test_many_parameters_in_any_layout():
    both = pair("Adam", shapes=[(3, 16)] * 20)
    for optimizer in both:
        param = params_of(optimizer)[-1]
        param.data = param.data.T.contiguous().T
    step(both, 0)
    assert_alike(*both)


def test_autograd_notices_a_step():
    optimizer = made(dt.optim, "SGD")
    loss = params_of(optimizer)[1].square().sum()
    step([optimizer], 0)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_compiled_step():
    ours, theirs = pair("Adam")
    ours.step = torch.compile(ours.step, backend="eager")
    for turn in range(2):
        step([ours, theirs], turn)
    assert_alike(ours, theirs)


def test_refusals():
    optimizer = made(dt.optim, "Adam")
    step([optimizer], 2)
    first = params_of(optimizer)[0]
    before, kept = first.clone(), optimizer.state[first]
    optimizer.param_groups[0]["lr"] = float("nan")
    with pytest.raises(dm.Error, match=r"^Adam: lr is nan"):
        optimizer.step()
    optimizer.param_groups[0]["lr"], kept["exp_avg"] = 1, torch.zeros(2)
    with pytest.raises(dm.Error, match=r"^Adam: exp_avg has shape \(2,\)"):
        optimizer.step()
    kept["exp_avg"] = torch.zeros(16).expand(6, 16)
    with pytest.raises(dm.Error, match="may overlap"):
        optimizer.step()
    assert torch.equal(first, before)
    assert kept["step"] == 1
    with pytest.raises(dm.Error, match="differentiable"):
        made(dt.optim, "SGD", differentiable=True).step()
    with pytest.raises(dm.Error, match="eps is -1"):
        made(dt.optim, "RowwiseAdagrad", eps=-1)


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
@pytest.mark.parametrize(("name", "options"), [DENSE[3], DENSE[4]])
def test_a_parameter_that_is_listed_twice_takes_two_steps(name, options):
    found = []
    for library in dt.optim, torch.optim:
        param = torch.nn.Parameter(torch.ones(16))
        optimizer = getattr(library, name)([param, param], lr=0.1, **options)
        step([optimizer], 1)
        found.append((param, optimizer.state[param]))
    assert_close(*found)


def test_settings_may_be_tensors():
    optimizers = pair("Adagrad", eps=torch.tensor(0.5), lr_decay=torch.tensor(0.25))
    step(optimizers, 0), step(optimizers, 1)
    assert_close(*map(params_of, optimizers))


def test_the_first_sum_of_a_half_is_not_rounded():
    optimizer = made(dt.optim, "Adagrad", dtype=torch.float16, initial_accumulator_value=1e-8)
    assert_close(optimizer.state[params_of(optimizer)[2]]["sum"] * 1e8, torch.ones(16))


def test_a_step_on_the_meta_device():
    param = torch.nn.Parameter(torch.ones(3, device="meta"))
    param.grad, optimizer = torch.ones_like(param), dt.optim.Adam([param])
    optimizer.step()
    assert optimizer.state[param]["step"] == 1
    assert optimizer.state[param]["exp_avg"].is_meta
