"""A backward pass keeps only what it reads, and gives the gradient of the call that was made."""

import array
import contextlib
import tracemalloc
from collections import OrderedDict

import numpy as np
import pytest
import torch
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import demitasse as dm
import demitasse.torch as dt
from demitasse.torch import saving
from demitasse.torch import scatter as ts
from tests.support.tensors import assert_same, compile_whole, gradients, upstream

X, IDS = torch.arange(12.0).sin().reshape(6, 2), torch.tensor([2, 0, 2, 3, 0, 2])
pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit.script")


def compiled(function):
    torch.compiler.reset()
    return compile_whole(function, dynamic=True, backend="aot_eager")


def profiled(function):
    def run(*args):
        with torch.autograd.profiler.profile():
            return function(*args)

    return run


def mapped(function):
    return lambda x, *args: torch.vmap(lambda x: function(x, *args))(x[None])[0]


ROUTES = [lambda function: function, profiled, mapped, compiled]
each_route = pytest.mark.parametrize("route", ROUTES, ids=["eager", "profiled", "vmap", "compile"])


@contextlib.contextmanager
def noting_saved():
    """The bytes of each storage that autograd keeps, by address."""
    kept = {}

    def note(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        yield kept


@each_route
@pytest.mark.parametrize("reduce", ["sum", "mean"])
def test_a_linear_reduction_keeps_only_its_index(route, reduce):
    x = X.clone().requires_grad_()
    function = route(lambda x, ids: dt.segment_reduce(x, reduce, ids=ids))
    with noting_saved() as kept:
        result = function(x, IDS)
    assert kept == {IDS.data_ptr(): IDS.nbytes}
    counts = IDS.bincount()[IDS, None] if reduce == "mean" else 1
    torch.testing.assert_close(gradients(result, x)[0], upstream(result)[IDS] / counts)


@pytest.mark.parametrize("wanted", ["a", "b", "ab"])
def test_a_product_keeps_the_other_factor(wanted):
    a, b = X.clone().requires_grad_("a" in wanted), X.T.clone().requires_grad_("b" in wanted)
    with noting_saved() as kept:
        result = dt.matmul(a, b)
    assert set(kept) == {{"a": b, "b": a}[name].data_ptr() for name in wanted}
    torch.testing.assert_close(gradients(result, [a, b]), gradients(a @ b, [a, b]))


@pytest.mark.parametrize("empty", [(0, 2), (6, 0)], ids=str)
@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (dt.layer_norm, lambda x: functional.layer_norm(x, [2])),
        (lambda x: dt.cross_entropy(x, x.exp()), lambda x: functional.cross_entropy(x, x.exp())),
    ],
    ids=["layer_norm", "cross_entropy"],
)
def test_an_empty_call_does_not_decide_what_later_ones_keep(ours, theirs, empty, monkeypatch):
    monkeypatch.setattr(saving, "_known", OrderedDict())
    ours(torch.ones(empty, requires_grad=True)).sum().backward()
    x = X.double().requires_grad_()
    torch.testing.assert_close(gradients(ours(x), x), gradients(theirs(x), x))


def test_a_margin_of_0_is_no_empty_call():
    with noting_saved() as kept:
        dt.pad(X.clone().requires_grad_(), (1, 0), "edge")
    assert not kept


def test_a_partition_keeps_only_its_labels():
    x, labels = X.clone().requires_grad_(), IDS % 3
    with noting_saved() as kept:
        parts = dt.dynamic_partition(x, labels, 3)
    assert set(kept) == {labels.data_ptr()}
    assert_same(gradients(parts, x), gradients([x[labels == n] for n in range(3)], x))


def plain_sum(src, index, dim, dim_size):
    return src.new_zeros(dim_size, src.shape[1]).scatter_add(0, index[:, None].expand_as(src), src)


def gin(add, h, weights, sources, targets):
    for weight in weights:
        h = ((h + add(h[sources], targets, 0, dim_size=h.shape[0])) @ weight).relu()
    return h


@pytest.mark.parametrize("route", [ROUTES[0], compiled], ids=["eager", "compile"])
def test_a_graph_net_keeps_no_more_than_with_pytorchs_sum(route):
    generator = torch.Generator().manual_seed(0)
    h, *weights = (torch.randn(n, 8, generator=generator).requires_grad_() for n in (20, 8, 8))
    edges, found = torch.randint(20, (2, 400), generator=generator), []
    for add in ts.scatter_sum, plain_sum:
        with noting_saved() as kept:
            result = route(gin)(add, h, weights, *edges)
        found.append((sum(kept.values()), gradients(result, [h, weights])))
    assert found[0][0] <= found[1][0]
    torch.testing.assert_close(found[0][1], found[1][1], rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize(
    "route", [*ROUTES, lambda f: lambda x: checkpoint(f, x, use_reentrant=False)]
)
def test_a_source_may_change_in_place(route):
    def layer(add, x):
        h = x.sin()
        h += add(h, IDS, 0, dim_size=4)[IDS]
        return h.square()

    x, found = X.double().requires_grad_(), []
    for function in route(lambda x: layer(ts.scatter_sum, x)), lambda x: layer(plain_sum, x):
        slopes = gradients(function(x), x, create_graph=route is not compiled)
        found.append([slopes, gradients(slopes, x)])
    torch.testing.assert_close(*found)


@pytest.mark.parametrize("options", [{"mode": "sum"}, {"mode": "max", "padding_idx": 2}], ids=str)
def test_a_bag_with_max_norm_is_called_twice(options):
    found = []
    for kind in dt.EmbeddingBag, torch.nn.EmbeddingBag:
        bag = kind(6, 2, max_norm=0.5, _weight=X.clone(), **options)
        result = bag(IDS.view(2, 3)) * bag(IDS.view(2, 3) + 2)
        found.append([result, gradients(result, bag.weight)])
    torch.testing.assert_close(*found)


@pytest.mark.parametrize("dim", [0, 1])
def test_an_extreme_of_inferred_size_does_not_keep_its_source(dim):
    x = X.clone().requires_grad_()
    source = x.transpose(0, dim) * 1
    values, winners = ts.scatter_max(source, IDS, dim)
    expected = torch.zeros(7, 2).scatter(0, winners.transpose(0, dim), 1)[:6]
    source.zero_()
    assert torch.equal(torch.autograd.grad(values.sum(), x)[0], expected)


def test_what_is_read_may_not_change():
    x = X.clone().requires_grad_() * 1
    result = dt.segment_reduce(x, "var", ids=IDS)
    x += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


class Exporter:
    def __init__(self, array):
        self._array = array

    def __dlpack__(self, **options):
        return self._array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self._array.__dlpack_device__()


@pytest.mark.parametrize("route", ROUTES[:3])
@pytest.mark.parametrize("kind", ["memmap", "array", "buffer", "dlpack", "tuple of arrays"])
def test_ids_in_any_container_may_be_refilled(route, kind, tmp_path):
    memory = np.memmap(tmp_path / "ids", np.int64, "w+", shape=6)
    if kind == "array":
        memory = np.frombuffer(ids := array.array("q", bytes(48)), np.int64)
    elif kind == "tuple of arrays":
        ids = tuple([memory[n, ...] for n in range(6)])
    else:
        ids = {"memmap": memory, "buffer": memory.data, "dlpack": Exporter(memory)}[kind]
    memory[:], x = IDS, X.clone().requires_grad_()
    result = route(lambda x: dt.segment_reduce(x, ids=ids, num_segments=4))(x)
    memory[:] = 1
    assert_same(gradients(result, x), upstream(result)[IDS])


@each_route
def test_numpy_arrays_may_be_refilled(route):
    x, ids, places = X.clone().requires_grad_(), IDS.numpy().copy(), np.array([3, 1, 0, 2])

    def function(x):
        return dt.dynamic_stitch([places], [dt.segment_reduce(x, ids=ids, num_segments=4)])

    result = route(function)(x)
    expected = upstream(result)[places][IDS]
    ids[:], places[:] = 1, [0, 1, 2, 3]
    assert_same(gradients(result, x), expected)


def test_options_may_change():
    x, skip, axes = X.clone().requires_grad_(), torch.tensor(2), [1, 0]
    result = dt.transpose(dt.segment_reduce(x, ids=IDS, ignore_id=skip), axes)
    skip -= 2
    axes.reverse()
    assert_same(gradients(result, x), upstream(result).T[IDS] * (IDS != 2)[:, None])


@each_route
@pytest.mark.parametrize("rows", [4, 9])
@pytest.mark.parametrize("kind", ["array", "bytes", "quantized"])
def test_a_table_may_change(route, rows, kind):
    """It has fewer rows than the call gathers, or more."""
    memory = table = values = upstream(torch.empty(rows, 2)).numpy()
    if kind != "array":
        table = dm.quantize_rows(table)
        memory, values = table.data, table.dequantize()
        if kind == "bytes":
            table = dt.QuantizedRows(memory, 8, 2)

    def bags(weights, table=table):
        return dt.embedding_bag(table, IDS.view(2, 3), "mean", weights=weights, padding_idx=3)

    weights = torch.arange(1.0, 7).view(2, 3).requires_grad_()
    got, expected = route(bags)(weights), bags(weights, torch.tensor(values))
    memory[:] = 0
    torch.testing.assert_close(*([x, gradients(x, weights)] for x in (got, expected)))


def test_a_large_table_is_not_copied(plain_allocations):
    table, weights = np.ones((100_000, 8), np.float32), torch.ones(1, 6, requires_grad=True)

    def step():
        dt.embedding_bag(table, IDS[None], "sum", weights=weights).sum().backward()

    step()
    tracemalloc.start()
    step()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < table.nbytes / 10


def test_a_bad_index_into_a_constant_table():
    with pytest.raises(IndexError, match=r"embedding_bag: indices\[0, 1\] is 6, but table has 6"):
        dt.embedding_bag(X.numpy(), [[0, 6]], "sum", weights=torch.ones(2, requires_grad=True))


@pytest.mark.parametrize("route", [ROUTES[0], profiled, compiled])
@pytest.mark.parametrize("kind", [list, tuple, torch.nn.ParameterList])
def test_lists_of_tensors_keep_their_gradients(route, kind):
    rows, weights = ([torch.nn.Parameter(x.clone()) for x in each] for each in (X, X[:, 0]))
    given = kind(rows), kind(weights), [kind(weights[:2]), [weights[2], X[3, 0]]]

    def function(rows, weights, nested):
        total = dt.segment_reduce(rows, weights=weights, lengths=[6])
        return dt.matmul(dt.add_n([total, total]), nested)

    got = route(function)(*given)
    matrix = torch.stack([*weights[:3], X[3, 0]]).view(2, 2)
    expected = 2 * torch.stack(weights)[None] @ torch.stack(rows) @ matrix
    torch.testing.assert_close(*([x, gradients(x, [rows, weights])] for x in (got, expected)))


def test_a_list_of_tensors_and_numbers_within_a_list_of_arrays():
    w = torch.tensor(2.0, dtype=torch.float64, requires_grad=True)
    result = dt.add_n([[w, 1.0], [w * w, w]])
    assert result.tolist() == [6, 3]
    assert torch.autograd.grad(result.sum(), w)[0].item() == 6


def test_a_gradient_is_never_dropped():
    x, w = X.clone().requires_grad_(), torch.tensor(2.0, requires_grad=True)
    endless = []
    endless.append(endless)
    for call, text in [
        (lambda: dt.gemm(x, X.T, alpha=w), "alpha is"),
        (lambda: dt.reduce_front(x, fill_value=w), "fill_value is"),
        (lambda: dt.local_response_norm(x, 1, beta=w), "beta is"),
        (lambda: dt.reduce_front(x, weights=dict.fromkeys([w]).keys()), "weights"),
        (lambda: dt.reduce_front([x, w]), r"x holds shapes \(6, 2\) on cpu and \(\)"),
        (lambda: dt.reduce_front(endless), "x is nested more deeply"),
        (lambda: dt.optim.sgd([w], [w], lr=1), "param is a list"),
    ]:
        with pytest.raises(dm.Error, match=text):
            call()


@pytest.mark.parametrize("route", [ROUTES[0], profiled, compiled])
@pytest.mark.parametrize("is_sparse", [False, True])
def test_every_write_is_noticed(route, is_sparse):
    if is_sparse and route is compiled:
        route = lambda function: torch.compile(function, backend="aot_eager")  # noqa: E731
    written = [X.abs() for _ in range(4)]
    results = [x * torch.ones((), requires_grad=True) for x in written]

    def write(param, moment1, moment2, out, grad):
        dt.optim.adam(param, grad, moment1, moment2, lr=1, step=1)
        dt.segment_broadcast(X, ids=IDS, out=out)

    route(write)(*written, X.to_sparse(1) if is_sparse else X)
    for result in results:
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            result.sum().backward()


@pytest.mark.parametrize("route", ROUTES[:2])
def test_a_step_reaches_a_strided_numpy_array(route):
    param = np.zeros((2, 6), np.float32).T
    route(lambda: dt.optim.sgd(param, X, lr=1))()
    assert_same(-X, param)


@pytest.mark.parametrize("reduce", ["min", "max"])
def test_an_extreme_of_a_scatter_keeps_only_positions(reduce):
    x = X.clone().requires_grad_()
    expected = gradients(dt.segment_reduce(x, reduce, ids=IDS, num_segments=9), x)
    with noting_saved() as kept:
        result = ts.scatter(hidden := x + 0, IDS, 0, dim_size=9, reduce=reduce)
    assert sum(kept.values()) == IDS.nbytes + 4 * result.numel()
    hidden.zero_()
    torch.testing.assert_close(gradients(result, x), expected)


def test_an_option_in_a_tensor_is_read_at_each_call():
    table, skipped, kernel = torch.tensor([[1.0], [2]]), torch.tensor(0), torch.tensor(1)
    for kept in 2, 1:
        assert dt.embedding_bag(table, [[0, 1]], "sum", padding_idx=skipped).item() == kept
        assert dt.max_pool(table.T[None], (kernel,)).shape == (1, 1, kept)
        skipped += 1
        kernel += 1
