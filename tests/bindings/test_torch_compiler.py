"""The back end of `torch.compile`, beside eager PyTorch."""

import copy
import logging
import math

import pytest

import demitasse as dm
from demitasse.runtime import counters

torch = pytest.importorskip("torch")
from torch import nn  # noqa: E402
from torch.nn import functional as F  # noqa: E402

from demitasse.torch.compiler import regions  # noqa: E402

NODES, EDGES = 23, 157


@pytest.fixture(autouse=True)
def report(caplog):
    """Gives what the logger has said. No region may fail."""
    torch.compiler.reset()
    torch.manual_seed(0)
    caplog.set_level(logging.INFO, regions.logger.name)
    yield lambda start: [text.partition(start)[2] for text in caplog.messages if start in text]
    warned = [x.getMessage() for x in caplog.get_records("call") if x.levelno >= logging.WARNING]
    # PyTorch 2.9 says this when its CUDA build finds no GPU.
    assert not [text for text in warned if not text.startswith("No CUDA runtime is found")]


def compiled(function, **options):
    return torch.compile(function, backend="demitasse", **options)


def with_gradients(function, arguments, parameters=()):
    arguments = [x.detach().requires_grad_() if _is_float(x) else x for x in arguments]
    results = function(*arguments)
    results = list(results) if isinstance(results, tuple | list) else [results]
    floats = [y for y in results if y.requires_grad]
    seeds = [
        torch.arange(y.numel(), dtype=y.dtype).add(n).sin().view(y.shape)
        for n, y in enumerate(floats)
    ]
    wanted = [*filter(_is_float, arguments), *parameters]
    return *results, *torch.autograd.grad(floats, wanted, seeds, allow_unused=True)


def _is_float(x):
    return torch.is_tensor(x) and x.is_floating_point()


def check(function, *arguments, ours=None, tolerance=2e-5):
    twin = copy.deepcopy(function) if isinstance(function, nn.Module) else function
    parameters = getattr(function, "parameters", tuple), getattr(twin, "parameters", tuple)
    expected = with_gradients(twin, arguments, [*parameters[1]()])
    found = with_gradients(ours or compiled(function), arguments, [*parameters[0]()])
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance, equal_nan=True)
    if twin is not function:
        torch.testing.assert_close(function.state_dict(), twin.state_dict())


def edges(nodes=NODES, count=EDGES):
    """The last node has none."""
    return torch.randint(nodes - 1, (2, count))


def summed(messages, ids, count):
    return messages.new_zeros(count, *messages.shape[1:]).index_add(0, ids, messages)


def spread(ids, like):
    return ids.view(-1, *[1] * (like.ndim - 1)).expand_as(like)


def edge_softmax(x, ids, count):
    zeros = x.new_zeros(count, *x.shape[1:])
    peaks = zeros.scatter_reduce(0, spread(ids, x), x.detach(), "amax", include_self=False)
    powers = (x - peaks.index_select(0, ids)).exp()
    sums = x.new_zeros(count, *x.shape[1:]).scatter_add(0, spread(ids, x), powers)
    return powers / (sums + 1e-16).index_select(0, ids)


def formulas(x, y):
    unary = torch.neg, torch.abs, torch.relu, torch.exp, torch.tanh, torch.sigmoid, torch.sign
    unary += torch.reciprocal, torch.rsqrt, torch.log, torch.sqrt, torch.floor, torch.round
    unary += F.leaky_relu, F.elu, F.softplus, torch.isnan, torch.isinf, torch.erf, torch.log1p
    unary += (lambda x: F.gelu(x, approximate="tanh"),)
    binary = torch.add, torch.sub, torch.mul, torch.div, torch.maximum, torch.minimum
    binary += torch.eq, torch.ne, torch.lt, torch.le, torch.gt, torch.ge
    numbers = x * 0, 0 / x, 1 - x, x.add(y, alpha=0), x.clamp(-1, 0), x**2, x**-1, x.bool()
    masks = torch.where(x > y, x, 0.5), x.masked_fill(~(y < 1) & (x != 0) | (x == 1), 7)
    return *[f(x) for f in unary], *[f(x, y) for f in binary], *numbers, *masks


def test_formulas_treat_special_values_as_pytorch_does(report):
    values = torch.tensor([-math.inf, -2.5, -1, 0, 0.5, 1, 3, math.inf, math.nan])
    x, y = values[:, None].repeat(1, len(values)), values
    torch.testing.assert_close(compiled(formulas)(x, y), formulas(x, y), equal_nan=True)
    assert report("left to PyTorch: ") == ["nothing"]


def activations(x, y):
    units = F.relu, F.leaky_relu, F.gelu, F.silu, F.elu, F.softplus, F.hardswish, torch.tanh
    return *[f(x) for f in units], x.sigmoid() / (y.abs() + 1), torch.maximum(x, y), F.normalize(x)


def dtypes(x, whole):
    scalar = torch.tensor(0.1, dtype=torch.float64)
    compared = whole > 0.5, whole == (1 << 60) + 1, x > 0.1, x >= scalar, whole.int() < x
    return (
        *compared,
        whole / 3,
        whole * x,
        x * scalar,
        x.double() * 3,
        (x * 4).long(),
        (x > 0).sum(0),
        whole.sum(dtype=torch.bool),
    )


def moves(x, y):
    parts = x.split(2, 1), x.unbind(0)[1:3], x[1:-1, ::2] * 2, x[:, 1:] + 1, x[-1] * x.t()[0, :4]
    joined = torch.cat([x, y.expand(2, -1)]), torch.stack([y, y * y], 1), x.repeat(2, 1, 3)
    sums = x.sum(), x.mean(0), x.sum(-1, keepdim=True), x.amax(1), x.view(2, 3, 4).sum((0, 2))
    return *parts[0], *parts[1], *parts[2:], *joined, *sums, x * torch.arange(7, -1, -2)


def products(x, w):
    linear = F.linear(x, w, w[:, 0]).relu()
    return linear, x.view(2, 3, 4) @ w[:2, :, None], x @ w[0], torch.addmm(x[:, :1], x, w.t())


def losses(x, classes, weights):
    weights = weights.detach().abs()
    ways = [
        {"reduction": how, "weight": w} for how in ("mean", "sum", "none") for w in (None, weights)
    ]
    found = [F.cross_entropy(x, classes, ignore_index=2, **way) for way in ways]
    binary = F.binary_cross_entropy_with_logits(x, x.sigmoid().detach().flip(0))
    return *found, binary, F.mse_loss(x, x.detach() * 2), x.softmax(0), x.log_softmax(0)


def lookups(x, ids):
    scattered = [
        x[:3].scatter_reduce(0, spread(ids % 3, x), x, how, include_self=has_self)
        for how in ("sum", "mean", "amax", "amin")
        for has_self in (True, False)
    ]
    found = x[ids - 3], x[:, ids.view(2, 3) % 4], F.embedding(ids.view(3, 2), x, padding_idx=1)
    return *found, *scattered, x.index_add(1, ids[:4] % 4, x, alpha=2)


def floats(*shape):
    return torch.randn(shape)


KINDS = {
    activations: (lambda: (floats(6, 4), floats(4)), {"gelu"}),
    dtypes: (lambda: (torch.tensor([0.1, -0.7, 2]), torch.tensor([0, 1, 1 << 60])), set()),
    moves: (lambda: (floats(6, 4), floats(4)), set()),
    products: (lambda: (floats(6, 4), floats(5, 4)), set()),
    losses: (lambda: (floats(6, 4), torch.tensor([0, 2, 1, 3, 3, 2]), floats(4)), {"flip"}),
    lookups: (lambda: (floats(6, 4), torch.tensor([0, 1, 1, 4, 3, 0])), {"remainder"}),
}


@pytest.mark.parametrize("function", KINDS, ids=lambda function: function.__name__)
def test_operators_and_their_gradients(function, report):
    make, left = KINDS[function]
    check(function, *make())
    names = {name.split()[0] for name in report("left to PyTorch: ")[0].split("; ")}
    assert names - {"nothing"} <= left


@pytest.mark.parametrize("training", [True, False])
def test_norms(training, report):
    norms = nn.BatchNorm1d(6), nn.LayerNorm([6, 5]), nn.BatchNorm1d(6, affine=False)
    model = nn.Sequential(*norms, nn.Linear(5, 20), nn.LayerNorm(20, bias=False)).train(training)
    for parameter in model.parameters():
        nn.init.normal_(parameter)
    check(model, floats(7, 6, 5) + 3, tolerance=2e-4)
    assert "norm" not in report("left to PyTorch: ")[0]


def gated(x, y, index, features):
    sources, targets = index
    gate = (x.index_select(0, targets) - 2 * y[sources]).sigmoid()
    return summed(gate * (x[sources] + features).tanh(), targets, len(x))


def attention(x, y, index, features):
    sources, targets = index
    queries, keys = (z.view(len(z), -1, 8) for z in (x, y))
    scores = (queries.index_select(0, targets) * keys.index_select(0, sources)).sum(-1)
    shares = edge_softmax(F.leaky_relu(scores), targets, len(x))
    return summed(shares.unsqueeze(-1) * keys.index_select(0, sources), targets, len(x))


def largest(x, y, index, features):
    gaps = x.index_select(0, index[0]) - y.index_select(0, index[1])
    return torch.zeros_like(x).scatter_reduce(
        0, spread(index[1], gaps), gaps, "amax", include_self=False
    )


def shared_weights(x, y, index, features):
    """A vector for all edges, as in GATv2, and one number for all their features."""
    sources, targets = index
    messages = F.leaky_relu(x[sources] + y[targets]).view(-1, 4, 8)
    scores = (messages * y[:1].view(1, 4, 8)).sum(-1, keepdim=True).sigmoid()
    return summed((scores * x.view(-1, 4, 8)[sources] * y[1, 0]).tanh(), targets, len(x))


@pytest.mark.parametrize("layer", [gated, attention, largest, shared_weights])
def test_a_message_is_never_stored(layer, monkeypatch):
    made, features, calls = [], floats(EDGES, 32), torch.zeros(())
    monkeypatch.setattr(regions, "_report", lambda graph: made.extend(graph.nodes))

    def counted(*given):
        calls.add_(1)  # As a batch norm writes to its buffers.
        return layer(*given, features)

    check(counted, floats(NODES, 32), floats(NODES, 32), edges())
    assert max(x.size for node in made for x in node.outputs) < EDGES * 32
    assert any(type(node.primitive).__name__ == "Softmax" for node in made) == (layer is attention)


def test_what_only_resembles_a_softmax_stays_as_it_is():
    def others(x, ids):
        zeros, index = x.new_zeros(NODES, 3), spread(ids[0], x)
        peaks = zeros.scatter_reduce(0, index, x.detach(), "amax", include_self=False)

        def shares(sum_by, more):
            powers = (x - peaks.index_select(0, ids[0])).exp()
            sums = x.new_zeros(NODES, 3).scatter_add(0, spread(sum_by, x), powers) + more
            return powers, powers / sums.index_select(0, ids[0])

        return *shares(ids[0], 1e-16), shares(ids[1], 1e-16)[1], shares(ids[0], 0.5)[1]

    check(others, floats(EDGES, 3), edges(), tolerance=1e-3)


def test_a_softmax_of_an_infinity_is_nan():
    def shares(x, ids):
        return x.softmax(1), x.log_softmax(1), edge_softmax(x, ids, 3)

    inf = math.inf
    x = torch.tensor([[inf, 1, 2], [0, 1, -inf], [-inf, -inf, -inf], [inf, inf, 0], [1, 2, 3]])
    check(shares, x, torch.tensor([0, 0, 1, 2, 2]))


@torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True)  # Needed by PyTorch 2.9.
def test_a_mask_may_leave_nothing_to_reduce(report):
    mean = compiled(lambda x: (x[x[:, 0] > 0] * 2).mean(0), fullgraph=True)
    assert mean(torch.ones(3, 2)).tolist() == [2, 2]
    assert mean(-torch.ones(3, 2)).isnan().all()
    assert "mean" not in report("left to PyTorch: ")[0]
    with pytest.raises((RuntimeError, IndexError)):
        compiled(lambda x: x[x > 0].max(), fullgraph=True)(-torch.ones(3))


def test_integers_are_compared_with_floats_in_the_default_dtype():
    torch.set_default_dtype(torch.float64)
    try:
        found = compiled(lambda x: x > 2**24 + 0.5)(torch.tensor([2**24, 2**24 + 1]))
    finally:
        torch.set_default_dtype(torch.float32)
    assert found.tolist() == [False, True]


def test_sizes_may_change(report):
    ours = compiled(attention, dynamic=True)
    for number, (nodes, count) in enumerate([(20, 90), (31, 140), (27, 111), (25, 129), (33, 99)]):
        before = counters.traces
        check(attention, floats(nodes, 16), floats(nodes, 16), edges(nodes, count), None, ours=ours)
        assert number < 2 or counters.traces == before
    assert len(report("left to PyTorch: ")) == 2


def test_the_bits_do_not_depend_on_threads():
    arguments, ours, found = (
        (floats(900, 64), floats(900, 64), edges(900, 9000), None),
        compiled(attention),
        [],
    )
    before = dm.get_num_threads()
    for threads in 1, 2, 5, before:
        dm.set_num_threads(threads)
        found.append(with_gradients(ours, arguments))
    for each in found[1:]:
        torch.testing.assert_close(each, found[0], rtol=0, atol=0)


@pytest.mark.parametrize(("row", "value"), [(0, NODES), (1, NODES), (0, -1), (1, 1 << 40)])
def test_a_bad_index_raises(row, value):
    index = edges()
    index[row, 77] = value
    with pytest.raises(IndexError, match=rf"\[77\] is {value}, but"):
        compiled(attention)(floats(NODES, 32), floats(NODES, 32), index, None)


def test_a_scatter_of_another_dtype_raises():
    ours = compiled(lambda x, ids: torch.zeros(4).index_add(0, ids, x))
    with pytest.raises(RuntimeError, match="same scalar type"):
        ours(torch.ones(2, dtype=torch.float64), torch.tensor([0, 1]))


def test_an_operator_that_we_lack_runs_between_ours(report):
    def mixed(x, index):
        running = (x * 2).index_select(0, index[0]).cumsum(0).bfloat16().float()
        return summed(running * x.index_select(0, index[0]), index[1], NODES).t().exp().t().view(-1)

    check(mixed, floats(NODES, 4) / 20, edges())
    assert report("left to PyTorch: ")[0] == "cumsum; _to_copy (2 times); exp"
    assert "index_select + mul + index_add" in report("fused: ")


def test_results_alias_and_inputs_change_as_in_pytorch():
    def step(x, table, ids):
        found, doubled = table.index_select(0, ids) * x, x * 2
        table.mul_(3)
        return found, doubled, doubled[1], x.clone(), x.t()

    x, table, ids = floats(3, 20).requires_grad_(), floats(5, 20), torch.tensor([4, 0, 4])
    before = table.clone()
    found, doubled, row, copied, turned = compiled(step)(x, table, ids)
    torch.testing.assert_close(table, before * 3)
    torch.testing.assert_close(torch.autograd.grad(found.sum(), x)[0], before[ids])
    assert row.data_ptr() == doubled[1].data_ptr()
    assert copied.data_ptr() != turned.data_ptr() == x.data_ptr()


@pytest.mark.parametrize("way", ["two inputs", "unfold", "split"])
def test_a_table_may_change_through_memory_that_it_shares(way):
    def step(x, table, other, ids):
        if way != "two inputs":
            table = other.view(-1).unfold(0, 20, 20) if way == "unfold" else other.split(3)[0]
        found = table[ids].tanh() * x
        other.mul_(3)
        return found

    x, memory, ids = floats(3, 20).requires_grad_(), floats(5, 20), torch.tensor([2, 0, 2])
    expected = memory[ids].tanh()
    found = compiled(step)(x, memory[:3], memory, ids)
    torch.testing.assert_close(torch.autograd.grad(found.sum(), x)[0], expected)


def test_a_result_may_be_freed_between_two_graphs(plain_allocations):
    def broken(x):
        freed = x.exp()
        torch._dynamo.graph_break()
        return freed + 1

    traced, ours = [], compiled(lambda x: broken(x) * 2, dynamic=True)
    with torch._dynamo.convert_frame.register_bytecode_hook(lambda code, _: traced.append(code)):
        ours(torch.zeros(1 << 16))
    assert {code.co_filename for code in traced} == {__file__}


def test_dropout_follows_the_seed_and_its_own_mask():
    ours = compiled(lambda x: (F.dropout(x, 0.25), F.dropout(x, 0.25)))
    x = torch.ones(300, 301, requires_grad=True)

    def draw(seed):
        torch.manual_seed(seed)
        return ours(x)

    first, second = draw(1)
    torch.testing.assert_close(first.unique(), torch.tensor([0, 4 / 3]))
    torch.testing.assert_close(torch.autograd.grad(first.sum(), x)[0], first)
    assert (first == 0).float().mean() == pytest.approx(0.25, abs=0.01)
    for other in second, first.roll(1), ours(x)[0], draw(2)[0]:
        assert ((first == 0) & (other == 0)).float().mean() == pytest.approx(1 / 16, abs=0.005)
    assert torch.equal(draw(1)[0], first)


def test_a_region_that_fails_is_left_to_pytorch(monkeypatch, caplog):
    monkeypatch.setattr(regions, "translated", lambda *_: 1 / 0)
    ours = compiled(lambda x: x.exp() + 1)
    assert [ours(torch.zeros(2)).tolist() for _ in range(2)] == [[2, 2]] * 2
    assert len([text for text in caplog.messages if "division by zero" in text]) == 1
    caplog.records.clear()
