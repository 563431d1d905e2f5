"""With `install()`, PyTorch Geometric calls our kernels and gives what it gives without."""

import copy
import gc
import pickle
import warnings
import weakref
from unittest import mock

import pytest

torch = pytest.importorskip("torch")
with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    pyg = pytest.importorskip("torch_geometric")

from torch_geometric import EdgeIndex, Index, nn  # noqa: E402
from torch_geometric.nn.conv.gcn_conv import gcn_norm  # noqa: E402
from torch_geometric.utils import scatter, segment, softmax, spmm  # noqa: E402

import demitasse.torch as dt  # noqa: E402
from demitasse.torch import devices  # noqa: E402
from demitasse.torch.pyg import graphs, neighbours  # noqa: E402
from demitasse.torch.pyg.messages import MESSAGES  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:Sparse")
NODES, EDGES, WIDTH = 12, 40, 4


@pytest.fixture(autouse=True)
def calls(monkeypatch):
    """The names of what has run natively."""
    names, run = [], devices.Route.run

    def spy(route, *arguments):
        results = run(route, *arguments)
        names.append(route.key[0].name)
        return results

    monkeypatch.setattr(devices.Route, "run", spy)
    monkeypatch.setattr(neighbours, "_FEW_EDGES", 0)
    torch.manual_seed(0)
    yield names
    dt.uninstall()


def edges(sources=NODES, targets=NODES):
    """With repeated edges and self loops, and no edge into the last two nodes."""
    drawn = torch.stack([torch.randint(sources, (EDGES,)), torch.randint(targets - 2, (EDGES,))])
    drawn[:, 1], drawn[:, 2] = drawn[:, 0], 3
    return drawn


def floats(*shape, dtype=torch.float32):
    return torch.randn(shape, dtype=dtype, requires_grad=True)


def tied(*shape):
    return torch.randint(-1, 2, shape).float().requires_grad_()


def outcome(function, leaves):
    torch.manual_seed(1)
    result = function()
    if not result.requires_grad:
        return [result]
    seed = torch.randn(result.shape, dtype=result.dtype)
    return result, *torch.autograd.grad(result, leaves, seed, allow_unused=True)


def check(function, *leaves):
    dt.uninstall()
    expected = outcome(function, leaves)
    dt.install()
    for few in 0, 0, 10 * EDGES:  # As a new graph, as a known one, and as too small to keep.
        with mock.patch.object(neighbours, "_FEW_EDGES", few):
            found = outcome(function, leaves)
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4, equal_nan=True)


def check_layer(layer, *args, **kwargs):
    given = [x for each in args for x in (each if type(each) is tuple else [each])]
    leaves = [x for x in given if getattr(x, "requires_grad", False)]
    check(lambda: layer(*args, **kwargs), *leaves, *layer.parameters())


def check_refusal(function):
    dt.uninstall()
    with pytest.raises((ValueError, IndexError, RuntimeError, TypeError)) as expected:
        function()
    dt.install()
    for few in 0, 10 * EDGES:
        with (
            mock.patch.object(neighbours, "_FEW_EDGES", few),
            pytest.raises(expected.type) as found,
        ):
            function()
        assert str(found.value) == str(expected.value)


def weight():
    return (torch.rand(EDGES) + 0.5).requires_grad_()


def weighted():
    return [weight()]


#: How to build each, and its arguments after the rows and the edges.
LAYERS = {
    "APPNP": (lambda: nn.APPNP(2, 0.1, dropout=0.3), weighted),
    "ARMAConv": (lambda: nn.ARMAConv(WIDTH, WIDTH, num_stacks=2), weighted),
    "ChebConv": (lambda: nn.ChebConv(WIDTH, WIDTH, 3), list),
    "ClusterGCNConv": (lambda: nn.ClusterGCNConv(WIDTH, WIDTH, 0.5), list),
    "GATConv": (lambda: nn.GATConv(WIDTH, WIDTH, 2, dropout=0.4), list),
    "GATv2Conv": (lambda: nn.GATv2Conv(WIDTH, WIDTH, 2), list),
    "GatedGraphConv": (lambda: nn.GatedGraphConv(WIDTH, 2), weighted),
    "GCNConv": (lambda: nn.GCNConv(WIDTH, WIDTH), weighted),
    "GINConv": (lambda: nn.GINConv(torch.nn.Linear(WIDTH, WIDTH)), list),
    "GraphConv": (lambda: nn.GraphConv(WIDTH, WIDTH, "mean"), weighted),
    "LGConv": (nn.LGConv, list),
    "MFConv": (lambda: nn.MFConv(WIDTH, WIDTH), list),
    "MixHopConv": (lambda: nn.MixHopConv(WIDTH, WIDTH), list),
    "PDNConv": (lambda: nn.PDNConv(WIDTH, WIDTH, 2, 3), lambda: [floats(EDGES, 2)]),
    "RGCNConv": (lambda: nn.RGCNConv(WIDTH, WIDTH, 2), lambda: [torch.arange(EDGES) % 2]),
    "SAGEConv": (lambda: nn.SAGEConv(WIDTH, WIDTH), list),
    "SGConv": (lambda: nn.SGConv(WIDTH, WIDTH, 2), list),
    "SignedConv": (lambda: nn.SignedConv(WIDTH, WIDTH, True), lambda: [edges()]),
    "SimpleConv": (nn.SimpleConv, weighted),
    "SSGConv": (lambda: nn.SSGConv(WIDTH, WIDTH, 0.2, 2), weighted),
    "TAGConv": (lambda: nn.TAGConv(WIDTH, WIDTH), list),
    "WLConvContinuous": (nn.WLConvContinuous, weighted),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_stock_layer_is_fused(name, calls):
    build, more = LAYERS[name]
    check_layer(build(), floats(NODES, WIDTH), edges(), *more())
    assert "sum_neighbours" in calls


def test_layers_with_other_arguments_are_fused(calls):
    class Bare(nn.MessagePassing):
        def forward(self, x, edge_index):
            return self.propagate(edge_index, x=x)

    x, graph = floats(NODES, WIDTH), edges()
    for layer, *arguments in [
        (Bare(), x, graph),
        (nn.GCN2Conv(WIDTH, 0.1), x, floats(NODES, WIDTH), graph),
        (nn.LabelPropagation(2, 0.5), x, graph),
        (nn.models.linkx.SparseLinear(NODES, WIDTH), graph, weight()),
    ]:
        calls.clear()
        check_layer(layer, *arguments)
        assert "sum_neighbours" in calls


def test_every_known_message_is_one_of_pygs():
    classes = {"SparseLinear": nn.models.linkx.SparseLinear} | vars(nn)
    assert {classes[name.split(".")[0]].message.__qualname__ for name in MESSAGES} == {*MESSAGES}


@pytest.mark.parametrize("flow", ["source_to_target", "target_to_source"])
@pytest.mark.parametrize("aggr", ["sum", "mean", "max", "min"])
def test_reducers_flows_and_ties(aggr, flow, calls):
    check_layer(nn.SimpleConv(aggr, flow=flow), tied(NODES, WIDTH), edges())
    assert {"sum_neighbours", "extreme_neighbours_grad"} & {*calls}
    check_layer(nn.SimpleConv(aggr, flow=flow), tied(NODES, WIDTH), edges(), weight())


@pytest.mark.parametrize(
    ("kind", "options"), [(nn.SAGEConv, {}), (nn.GATConv, {"heads": 2})], ids=["SAGE", "GAT"]
)
def test_bipartite_graphs(kind, options, calls):
    layer, graph = kind((WIDTH, 3), WIDTH, **options), edges(NODES, 7)
    for second, size in (floats(7, 3), None), (None, (NODES, 7)), (None, None):
        calls.clear()
        check_layer(layer, (floats(NODES, WIDTH), second), graph, size=size)
        assert "sum_neighbours" in calls
    check_refusal(lambda: layer((floats(NODES, WIDTH), floats(7, 3)), graph, size=(NODES, 8)))


def test_attention_with_edge_features_and_its_weights(calls):
    layer = nn.GATConv(WIDTH, WIDTH, 2, edge_dim=3, negative_slope=0.3, flow="target_to_source")
    x, graph, features = floats(NODES, WIDTH), edges(), floats(EDGES, 3)
    check_layer(layer, x, graph, features)
    check(lambda: layer(x, graph, features, return_attention_weights=True)[1][1], x, features)
    assert "attention_grads" in calls


@pytest.mark.parametrize("kind", [nn.SAGEConv, nn.GATConv])
def test_narrow_indices_give_what_wide_ones_do(kind, calls):
    """PyTorch 2.13 itself has a wrong gradient for these."""
    layer, x, graph = kind(WIDTH, WIDTH), floats(NODES, WIDTH), edges()
    expected = outcome(lambda: layer(x, graph), [x])
    dt.install()
    torch.testing.assert_close(outcome(lambda: layer(x, graph.int()), [x]), expected)
    assert "sum_neighbours" in calls


def test_dtypes_and_layouts(calls):
    layer, graph = nn.SimpleConv(), edges()
    for x, index, *weights in [
        (floats(NODES, WIDTH, dtype=torch.float64), graph, weight()),
        (floats(NODES, WIDTH), graph.t().contiguous().t(), floats(EDGES, 1)),
        (floats(3, NODES, WIDTH), graph, weight()),
    ]:
        calls.clear()
        check_layer(layer, x, index, *weights)
        assert "sum_neighbours" in calls
    calls.clear()
    check_layer(layer, floats(NODES, WIDTH, dtype=torch.bfloat16), graph)
    check_layer(nn.SimpleConv("mean"), torch.randint(9, (NODES, WIDTH)), graph)
    check_layer(layer, floats(NODES, WIDTH), graph[:, :0])
    assert not calls


@pytest.mark.parametrize("kind", [nn.GCNConv, nn.SAGEConv, nn.GraphConv, nn.GATConv])
def test_other_forms_of_graph(kind, calls):
    layer, x = kind(WIDTH, WIDTH), floats(NODES, WIDTH)
    graph = EdgeIndex(pyg.utils.coalesce(edges()), sparse_size=(NODES, NODES))
    matrix = pyg.utils.to_torch_csr_tensor(graph.as_tensor(), size=(NODES, NODES))
    for form in graph, matrix:
        calls.clear()
        check_layer(layer, x, form)
        assert "sum_neighbours" in calls or (form is matrix and kind is nn.GATConv)
    check_layer(layer, x, graph.sort_by("col")[0])


@pytest.mark.parametrize("wrong", [NODES, -1, 2**32 + 1])
@pytest.mark.parametrize("end", [0, 1])
@pytest.mark.parametrize("kind", [nn.GCNConv, nn.SAGEConv, nn.GATConv])
def test_a_bad_edge_raises_as_in_pyg(kind, end, wrong):
    layer, x, graph = kind(WIDTH, WIDTH), floats(NODES, WIDTH), edges()
    graph[end, 5] = wrong
    check_refusal(lambda: layer(x, graph))


def test_a_bad_column_of_a_matrix_raises():
    dt.install()
    matrix = torch.sparse_csr_tensor([0, 1, 2], [0, 9], [1.0, 1], (2, 2), check_invariants=False)
    with pytest.raises(IndexError, match=r"spmm: .* is 9"):
        spmm(matrix, torch.ones(2, WIDTH))


@pytest.mark.parametrize("reduce", ["sum", "mean", "max", "amin"])
def test_scatter(reduce, calls):
    index = edges()[1]
    for x, ids, dim, size in [
        (tied(EDGES, WIDTH), index, 0, NODES),
        (tied(EDGES, WIDTH), Index(index), -2, None),
        (tied(WIDTH, EDGES), index, 1, NODES),
    ]:
        calls.clear()
        check(lambda: scatter(x, ids, dim, size, reduce), x)  # noqa: B023
        assert "reduce_rows" in calls
    x = tied(EDGES, WIDTH)
    check_refusal(lambda: scatter(x, index, 0, 2, reduce))
    check_refusal(lambda: scatter(x, index - 1, 0, NODES, reduce))
    check_refusal(lambda: scatter(x, index, 2, NODES, reduce))
    check_refusal(lambda: nn.aggr.MeanAggregation()(x, index, dim_size=2))


@pytest.mark.parametrize("reduce", ["sum", "mean", "max", "min"])
def test_segment(reduce, calls):
    x, ptr = tied(EDGES, WIDTH), torch.tensor([0, 0, 7, 7, 30, EDGES])
    check(lambda: segment(x, ptr, reduce), x)
    check(lambda: segment(x, ptr[3:], reduce).detach())
    infinite = x.detach().clone()
    infinite[0, 0], infinite[8, 1] = torch.inf, -torch.inf
    calls.clear()
    check(lambda: segment(infinite, ptr, reduce))
    assert "reduce_rows" in calls


def test_softmax(calls):
    x, index, ptr = floats(EDGES, WIDTH), edges()[1], torch.tensor([0, 0, 7, 7, 30, EDGES])
    for function in lambda: softmax(x, index).mul_(2), lambda: softmax(x, ptr=ptr):
        calls.clear()
        check(function, x)
        assert "softmax_rows" in calls
    check(lambda: softmax(x.t(), index, dim=-1), x)
    check(lambda: softmax(x.masked_fill(index[:, None] == 3, -torch.inf), index), x)
    check_refusal(lambda: softmax(x, index, num_nodes=2))


class Doubled(nn.SAGEConv):
    def message(self, x_j):
        return 2 * x_j


class Shifted(nn.SAGEConv):
    def aggregate(self, inputs, index, dim_size):
        return scatter(inputs, index, 0, dim_size) + 1


def explain(layer):
    layer.explain, layer._edge_mask = True, torch.randn(EDGES)


@pytest.mark.parametrize(
    "change",
    [
        lambda layer: Doubled(WIDTH, WIDTH),
        lambda layer: Shifted(WIDTH, WIDTH),
        lambda layer: setattr(layer, "message", lambda x_j: -x_j),
        lambda layer: setattr(layer, "update", torch.neg),
        lambda layer: nn.LGConv(decomposed_layers=2),
        lambda layer: layer.register_message_forward_hook(lambda _, given, out: -out),
        lambda layer: layer.register_aggregate_forward_hook(lambda _, given, out: -out),
        lambda layer: layer.register_propagate_forward_hook(lambda _, given, out: -out),
        lambda layer: layer.aggr_module.register_forward_hook(lambda _, given, out: -out),
        explain,
    ],
)
def test_a_changed_layer_takes_pygs_path(change, calls):
    changed = change(layer := nn.SAGEConv(WIDTH, WIDTH))
    layer = changed if isinstance(changed, nn.MessagePassing) else layer
    check_layer(layer, floats(NODES, WIDTH), edges())
    assert not {"sum_neighbours", "sum_unsorted"} & {*calls}


def test_compilers_and_transforms_see_only_pyg(calls):
    layer, x, graph = nn.GCNConv(WIDTH, WIDTH), floats(NODES, WIDTH), edges()
    attention, sage = nn.AGNNConv(), nn.SAGEConv(WIDTH, WIDTH)
    expected = [each(x, graph) for each in (layer, attention, sage, sage, sage, sage)]
    dt.install()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        found = [
            torch.jit.script(layer)(x, graph),
            torch.jit.script(attention)(x, graph),
            torch.jit.trace(sage, (x, graph), check_trace=False)(x, graph),
            torch.compile(sage, backend="eager", fullgraph=True)(x, graph),
            torch.export.export(sage, (x, graph)).module()(x, graph),
            torch.vmap(sage, (0, None))(x[None], graph)[0],
        ]
    torch.testing.assert_close(found, expected)
    assert not calls


def test_a_model_is_one_graph_before_and_after():
    layer, x, graph = nn.SAGEConv(WIDTH, WIDTH), floats(NODES, WIDTH), edges()
    expected = layer(x, graph)
    for change in dt.uninstall, dt.install, dt.uninstall:
        change()
        torch.compiler.reset()
        compiled = torch.compile(layer, backend="eager", fullgraph=True)
        torch.testing.assert_close(compiled(x, graph), expected)


@pytest.mark.parametrize("name", ["GCN", "SAGE", "GAT", "GATv2", "max"])
def test_second_and_batched_gradients(name):
    layer = nn.SimpleConv(name) if name == "max" else getattr(nn, f"{name}Conv")(WIDTH, WIDTH)
    x, graph, seeds = floats(NODES, WIDTH), edges(), torch.randn(3, NODES, WIDTH)
    more = weighted() if name == "GCN" else []

    def first(seed, **options):
        return torch.autograd.grad(layer(x, graph, *more).sin(), x, seed, **options)[0]

    check(lambda: first(seeds[0], create_graph=True), x, *more, *layer.parameters())
    check(lambda: first(seeds, is_grads_batched=True))


@pytest.mark.parametrize(("aggr", "more"), [("max", list), ("sum", weighted)])
def test_rows_may_change_before_the_backward_pass(aggr, more):
    layer, x, graph, weights = nn.SimpleConv(aggr), floats(NODES, WIDTH), edges(), more()
    check(lambda: (h := x + 1).add_(layer(h, graph, *weights)), x, *weights)


@pytest.mark.parametrize("kind", [nn.GCNConv, nn.SAGEConv, nn.GATConv])
def test_a_graph_is_sorted_once_until_it_changes_unseen(kind, calls):
    layer, x, graph = kind(WIDTH, WIDTH), floats(NODES, WIDTH), edges()
    changed = graph.clone()
    changed[:, -1] = torch.tensor([0, NODES - 1])
    expected = layer(x, changed)
    dt.install()
    with torch.inference_mode():
        layer(x, graph)
    for same in graph, graph.clone(), graph:
        layer(x, same).sum().backward()
    assert calls.count("sort_edges") == 2
    graph.numpy()[:] = changed.numpy()
    torch.testing.assert_close(layer(x, graph), expected)


def test_a_small_graph_takes_one_call_each_way_and_is_not_kept(calls, monkeypatch):
    monkeypatch.setattr(neighbours, "_FEW_EDGES", EDGES)
    dt.install()
    nn.SAGEConv(WIDTH, WIDTH)(floats(NODES, WIDTH), edges()).sum().backward()
    assert (calls, graphs._graphs) == (["sum_unsorted"] * 2, [])


def test_remembered_weights_are_private_and_follow_their_input():
    graph, weights = edges(), torch.rand(EDGES)
    expected = gcn_norm(graph, weights), gcn_norm(graph, weights + 1)
    dt.install()
    for _ in range(3):
        torch.testing.assert_close(found := gcn_norm(graph, weights), expected[0])
        for each in found:
            each.zero_()
    weights.data += 1
    torch.testing.assert_close(gcn_norm(graph, weights), expected[1])


def test_living_graphs_are_kept_and_past_batches_are_freed(calls):
    layer, x, living = nn.GATConv(WIDTH, WIDTH), floats(NODES, WIDTH), [edges() for _ in range(9)]
    dt.install()
    for graph in living * 2:
        layer(x, graph)
    assert calls.count("sort_edges") == len(living)
    gc.disable()
    try:
        layer(x, edges())
        past = [weakref.ref(graph) for graph in graphs._graphs[:3]]
        for _ in range(16):
            layer(x, edges())
        assert [graph() for graph in past] == [None] * 3
    finally:
        gc.enable()


def test_uninstall_restores_pyg_and_layers_stay_copyable(calls):
    code, x, graph = scatter.__code__, floats(NODES, WIDTH), edges()
    dt.install()
    dt.install()
    layer = pickle.loads(pickle.dumps(copy.deepcopy(nn.GCNConv(WIDTH, WIDTH))))
    with torch.profiler.profile():
        found = layer(x, graph)
    assert "sum_neighbours" in calls
    dt.uninstall()
    calls.clear()
    torch.testing.assert_close(layer(x, graph), found)
    assert (calls, graphs._graphs, scatter.__code__) == ([], [], code)


def test_another_version_is_left_alone(monkeypatch, caplog, calls):
    monkeypatch.setattr(pyg, "__version__", "2.80.0")
    check_layer(nn.GCNConv(WIDTH, WIDTH), floats(NODES, WIDTH), edges())
    assert not calls
    assert "2.80.0" in caplog.text


def test_weights_may_change_if_only_they_need_a_gradient():
    x, edge_index, leaf = floats(NODES, WIDTH).detach(), edges(), weight()

    def function():
        out = nn.SimpleConv()(x, edge_index, weights := leaf * 2)
        weights.add_(1)
        return out

    check(function, leaf)


@pytest.mark.parametrize("base", [nn.SAGEConv, nn.GATConv])
def test_a_layer_with_its_own_gather(base):
    layer = base(WIDTH, WIDTH)
    layer._index_select = lambda rows, index: 2 * rows[index]
    check_layer(layer, floats(NODES, WIDTH), edges())
