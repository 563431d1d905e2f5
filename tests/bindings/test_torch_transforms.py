"""The registered operators under `opcheck`, two derivatives, `vmap`, autocast and `compile`."""

import shutil

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import demitasse as dm
import demitasse.torch as dt
from tests.support.calls import OPERATORS, example
from tests.support.checks import RECORDS
from tests.support.tensors import (
    assert_same,
    compile_whole,
    flat,
    gradients,
    split,
    tensors,
    upstream,
)

X, IDS = torch.arange(12.0).sin().reshape(6, 2), torch.tensor([2, 0, 2, 3, 0, 2])
#: PyTorch calls its own deprecated functions when it loads its compiler, or its forward mode.
pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit.script")
HAS_COMPILER = any(map(shutil.which, ["g++", "clang++", "cl"]))
#: A cached graph would outlive a change to our rules.
INDUCTOR = {"fx_graph_cache": False, "compile_threads": 1}
SECOND_ORDER = [name for name, record in RECORDS.items() if record.has_second_derivatives]


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


class Recorder(TorchDispatchMode):
    """Notes the calls of our operators."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "demitasse":
            self.calls.append((op, args, kwargs))
        return op(*args, **kwargs or {})


# PyTorch 2.14 warns of its own copies of the arguments.
@pytest.mark.filterwarnings("ignore:The .grad attribute of a Tensor that is not a leaf")
@pytest.mark.parametrize("name", OPERATORS)
def test_opcheck(name):
    given = tensors(example(name), grad=True)
    with Recorder() as recorder:
        slopes = gradients(getattr(dt, name)(**given), given)
    forward, *backward = recorder.calls
    assert len(backward) == bool(slopes)
    assert set(torch.library.opcheck(*forward).values()) == {"SUCCESS"}
    for call in backward:
        checks = "test_schema", "test_autograd_registration", "test_faketensor"
        assert set(torch.library.opcheck(*call, test_utils=checks).values()) == {"SUCCESS"}


@pytest.mark.parametrize(("name", "state"), [("sgd", 0), ("adagrad", 1), ("adam", 2)])
def test_opcheck_of_updates(name, state):
    args = X.clone(), X, *[X.abs() for _ in range(state)]
    kwargs = {"lr": 0.5, "step": 3} if name == "adam" else {"lr": 0.5}
    found = torch.library.opcheck(getattr(torch.ops.demitasse, name).default, args, kwargs)
    assert set(found.values()) == {"SUCCESS"}


@pytest.mark.parametrize("name", SECOND_ORDER)
def test_two_derivatives_against_finite_differences(name):
    given = tensors(example(name), grad=True)
    leaves = {key: x for key, x in given.items() if torch.is_tensor(x) and x.requires_grad}

    def function(*values):
        return flat(getattr(dt, name)(**given | dict(zip(leaves, values, strict=True))))[0]

    assert torch.autograd.gradcheck(function, flat(leaves), fast_mode=True)
    assert torch.autograd.gradgradcheck(function, flat(leaves), fast_mode=True)


def test_hessian_by_function_transforms():
    def ours(x):
        return dt.segment_reduce(x, "logsumexp", ids=IDS, num_segments=4)[2].sum()

    def theirs(x):
        return x[IDS == 2].logsumexp(0).sum()

    got, expected = (torch.func.jacrev(torch.func.jacrev(f))(X.double()) for f in (ours, theirs))
    torch.testing.assert_close(got, expected)


def test_the_registered_operator_itself_under_function_transforms():
    def ours(x):
        return torch.ops.demitasse.reduce_front(x, reduce="logsumexp").sum()

    functions = ours, lambda x: x.logsumexp(0).sum()
    got, expected = (torch.func.jacrev(torch.func.grad(f))(X.double()) for f in functions)
    torch.testing.assert_close(got, expected)


def test_a_pullback_that_outlives_its_transform():
    result, pullback = torch.func.vjp(lambda x: dt.segment_reduce(x, ids=IDS), X)
    assert_same(pullback(result), result[IDS])


def test_functionalize():
    got = torch.func.functionalize(lambda x: dt.reduce_front(x.clone().mul_(2)))(X)
    assert_same(got, dt.reduce_front(X * 2))


def samples(x):
    """Three that differ, if they may and give results of one shape."""
    return [x, x * 1.25, x * 0.5] if x.is_floating_point() else [x] * 3


@pytest.mark.parametrize("everything", [False, True])
@pytest.mark.parametrize("name", OPERATORS)
def test_vmap(name, everything):
    """Over the first array, along its last axis, or over all of them."""
    function, given = split(name, tensors(example(name)))
    leaves, tree = torch.utils._pytree.tree_flatten(given)
    count = len(leaves) if everything else 1

    def of_leaves(*mapped):
        return flat(function(tree.unflatten([*mapped, *leaves[count:]])))

    batches = [samples(x) for x in leaves[:count]]
    stacked = [
        torch.stack(batch, -1).requires_grad_(batch[0].is_floating_point()) for batch in batches
    ]
    got = torch.vmap(of_leaves, -1)(*stacked)
    each = [of_leaves(*[x[..., i] for x in stacked]) for i in range(3)]
    expected = [torch.stack(results) for results in zip(*each, strict=True)]
    torch.testing.assert_close(got, expected)
    torch.testing.assert_close(gradients(got, stacked), gradients(expected, stacked))


@pytest.mark.parametrize("axes", [(0, 1), (0, None), (None, 0)])
def test_vmap_of_one_tensor_along_two_axes(axes):
    x = upstream(torch.empty(3, 3))
    torch.testing.assert_close(*(torch.vmap(f, axes)(x, x) for f in (dt.matmul, torch.matmul)))


def test_vmap_of_no_samples():
    assert torch.vmap(lambda x: dt.segment_reduce(x, lengths=[1, 5]))(X[None][:0]).shape == (
        0,
        2,
        2,
    )


def test_gradients_for_each_sample():
    def loss(table, ids):
        return dt.segment_reduce(table, "max", ids=ids, num_segments=4).square().sum()

    batch = torch.stack([IDS, IDS.flip(0), IDS * 0])
    got = torch.vmap(torch.func.grad(loss), (None, 0))(X, batch)
    assert_same(got, torch.stack([torch.func.grad(loss)(X, ids) for ids in batch]))


def test_vmap_speaks_of_one_sample():
    with pytest.raises(ValueError, match="segment_reduce: ids is for 6 rows, but data has 2 rows"):
        torch.vmap(lambda x: dt.segment_reduce(x, ids=IDS))(X)
    with pytest.raises(ValueError, match=r"shapes \(4, 2\) and \(1, 2\), but under vmap must"):
        torch.vmap(lambda ids: dt.segment_reduce(X, ids=ids))(torch.stack([IDS, IDS * 0]))


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("matmul", torch.bfloat16),
        ("conv", torch.bfloat16),
        ("embedding_bag", torch.float32),
        ("segment_softmax", torch.float32),
    ],
)
def test_autocast(name, dtype):
    def cast(arguments, dtype):
        return {k: v.to(dtype) if flat(v) and v.requires_grad else v for k, v in arguments.items()}

    given = cast(tensors(example(name), grad=True), torch.float32)
    with torch.autocast("cpu"):
        got = getattr(dt, name)(**given)
        assert getattr(dt, name)(**tensors(example(name))).dtype == torch.float64
    expected = getattr(dt, name)(**cast(given, dtype))
    assert_same([got, gradients(got, given)], [expected, gradients(expected, given)])


def test_autocast_computes_a_loss_in_float32():
    with torch.autocast("cpu"):
        assert dt.weighted_cross_entropy(X.bfloat16(), X.bfloat16()).dtype == torch.float32


def attention(x, weight, sources, targets):
    rows = dt.matmul(x, weight)
    scores = dt.segment_broadcast(rows[:, 0], ids=sources).tanh()
    shares = dt.segment_softmax(scores, ids=targets, num_segments=len(x))
    return dt.segment_reduce(
        rows, indices=sources, ids=targets, num_segments=len(x), weights=shares
    )


def graph(nodes, edges):
    generator = torch.Generator().manual_seed(nodes)
    x, weight = (torch.randn(n, 3, generator=generator, requires_grad=True) for n in (nodes, 3))
    return x, weight, *torch.randint(nodes, (2, edges), generator=generator)


def test_one_compiled_graph_serves_all_sizes():
    compiled = compile_whole(attention, dynamic=True, backend="aot_eager")
    compiled(*graph(5, 11))
    with torch.compiler.set_stance("fail_on_recompile"):
        for given in graph(9, 40), graph(3000, 7):
            got, expected = compiled(*given), attention(*given)
            assert_same([got, gradients(got, given)], [expected, gradients(expected, given)])


def test_every_operator_compiles():
    calls = {name: split(name, tensors(example(name), grad=True)) for name in OPERATORS}
    given = {name: arrays for name, (_, arrays) in calls.items()}

    def net(given):
        return [function(given[name]) for name, (function, _) in calls.items()]

    backend = {"options": INDUCTOR} if HAS_COMPILER else {"backend": "aot_eager"}
    results = compile_whole(net, **backend)(given), net(given)
    assert_same(*([x, gradients(x, given, materialize_grads=True)] for x in results))


@pytest.mark.skipif(not HAS_COMPILER, reason="Inductor needs a C++ compiler")
def test_inductor_beside_its_own_kernels():
    def net(x, weight, sources, targets, images):
        pooled = dt.max_pool(dt.conv(images, weight[..., None, None]).relu(), 2)
        return attention(x, weight, sources, targets) * 2, pooled

    images = upstream(torch.empty(2, 3, 4, 4)).contiguous(memory_format=torch.channels_last)
    given = *graph(5, 11), images.requires_grad_()
    got, expected = compile_whole(net, options=INDUCTOR)(*given), net(*given)
    torch.testing.assert_close(got, expected)
    torch.testing.assert_close(gradients(got, given), gradients(expected, given))


SEGMENTS, PACKED = dt.Segments.from_ids(IDS), dt.quantize_rows(X, 4)
SPELLINGS = {
    "a size from values": lambda x: dt.segment_reduce(x, ids=IDS).sum(0),
    "rows from values": lambda x: dt.segment_broadcast(x, lengths=IDS).sum(0),
    "a list": lambda x: dt.segment_reduce(x, "mean", lengths=[2, 0, 4], dtype=torch.float64),
    "segments": lambda x: dt.segment_reduce(x, "max", segments=SEGMENTS),
    "quantized rows": lambda x: dt.segment_reduce(PACKED, lengths=[6], weights=x[:, 0]),
    "out": lambda x: dt.reduce_front(x, out=torch.empty(2)),
    "autocast": torch.autocast("cpu")(lambda x: dt.matmul(x, x.T)),
    "vmap": torch.vmap(lambda x: dt.segment_softmax(x, lengths=[2])),
    "grad": torch.func.grad(lambda x: dt.reduce_front(x, "prod").sum()),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_other_arguments_compile(name):
    x = X.clone().requires_grad_()
    got = compile_whole(SPELLINGS[name], backend="aot_eager")(x)
    expected = SPELLINGS[name](x)
    assert_same([got, gradients(got, x)], [expected, gradients(expected, x)])


def test_an_update_compiles():
    def step(param, moment):
        dt.optim.adagrad(param, X, moment, lr=0.5)

    got, expected = ([X.clone(), X.abs()] for _ in range(2))
    compile_whole(step, backend="aot_eager")(*got)
    step(*expected)
    assert_same(got, expected)
    assert not got[0].equal(X)


def test_a_sparse_gradient_in_a_compiled_net():
    def net(table):
        return dt.embedding_bag(table, IDS.reshape(2, 3), "sum", sparse_grad=True).tanh()

    table = X.clone().requires_grad_()
    (got,), (expected,) = (
        gradients(f(table), table) for f in (compile_whole(net, backend="aot_eager"), net)
    )
    assert got.is_sparse
    assert_same(got, expected)


def test_frames_that_the_compiler_has_given_up_on():
    """It goes on to compile whatever they call, which must not reach the kernels' own Python."""

    def net(x, reduce):
        return dt.segment_reduce(x, reduce, ids=IDS, num_segments=4)

    compiled = torch.compile(net, backend="eager")
    with torch._dynamo.config.patch(recompile_limit=1):
        for reduce in "sum", "mean", "max", "min", "prod", "var", "logsumexp", "count":
            assert_same(compiled(X, reduce), net(X, reduce))


# PyTorch warns itself of this whenever it resumes after a break.
@pytest.mark.filterwarnings("ignore:The .grad attribute of a Tensor that is not a leaf")
def test_graph_breaks_leave_our_own_code_uncompiled():
    """The compiler would warn of what it met there."""

    def step(table):
        bags = dt.segment_reduce(table, indices=IDS, ids=IDS, sparse_grad=True)
        (grad,) = torch.autograd.grad(bags, table, bags)
        dt.optim.sgd(table, grad, lr=0.5)

    got, expected = (X.clone().requires_grad_() for _ in range(2))
    torch.compile(step, backend="aot_eager")(got)
    step(expected)
    assert_same(got, expected)


def test_bad_values_in_a_compiled_net():
    compiled = compile_whole(attention, backend="aot_eager")
    x, weight, sources, targets = graph(5, 11)
    targets[4] = 5
    with pytest.raises(dm.Error, match=r"segment_softmax: ids\[4\] is 5, but there are 5 segments"):
        compiled(x, weight, sources, targets)
