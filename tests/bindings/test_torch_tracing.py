"""A model from `torch.jit.trace` gives, on other sizes, what the code that was traced does."""

import io

import pytest
import torch

import demitasse as dm
import demitasse.torch as dt
from demitasse.torch import scatter as ts
from tests.support.calls import OPERATORS, example
from tests.support.tensors import assert_same, flat, gradients, split, tensors

# Any other warning is an error, as the tracer's of a frozen value must be.
pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit.(trace|script|save|load)")


def graph(nodes, edges, width, seed=0):
    generator = torch.Generator().manual_seed(seed)
    x, src = (torch.randn(n, width, generator=generator) for n in (nodes, edges))
    index = torch.randint(nodes - 1, (edges,), generator=generator)
    indptr = torch.nn.functional.pad(index.bincount(minlength=nodes).cumsum(0), (1, 0))
    return x.requires_grad_(), src.requires_grad_(), index, indptr


def full(index, src):
    return (index[:, None] + torch.arange(src.size(1))) % 3


def images(x):
    return x[None, None].repeat(1, 1, 2, 2)


FUNCTIONS = {
    "num_segments": lambda x, s, i, p: dt.segment_reduce(s, ids=i, num_segments=x.size(0)),
    "fill_value": lambda x, s, i, p: dt.segment_reduce(
        s, "max", ids=i, num_segments=x.shape[0] + 1, fill_value=-torch.inf, dtype=torch.float64
    ),
    "inferred": lambda x, s, i, p: dt.segment_reduce(s, "mean", ids=i),
    "largest id": lambda x, s, i, p: dt.segment_softmax(s, ids=i, num_segments=i.max() + 1),
    "rows": lambda x, s, i, p: dt.segment_broadcast(x, offsets=p),
    "k": lambda x, s, i, p: dt.top_k(s, x.size(0) // 2, axis=0),
    "k of segments": lambda x, s, i, p: dt.segment_top_k(s, x.size(1), ids=i),
    "padding_idx": lambda x, s, i, p: dt.embedding_bag(
        x, i, "sum", offsets=p, padding_idx=x.size(0) - 2
    ),
    "kernel": lambda x, s, i, p: dt.avg_pool(images(x), x.shape),
    "padding": lambda x, s, i, p: dt.max_pool(
        images(x), x.size(1) + 1, padding=[(x.size(1), 0), (1, 1)]
    ),
    "scale": lambda x, s, i, p: dt.gemm(x, s, alpha=x.size(1) ** -1.0, trans_b=True),
    "list": lambda x, s, i, p: dt.segment_reduce(torch.cat([x, s]), lengths=[x.size(0), s.size(0)]),
    "quantized": lambda x, s, i, p: dt.quantize_rows(x, 4).dequantize(),
    "out": lambda x, s, i, p: dt.segment_reduce(s, offsets=p, out=torch.empty_like(x)),
    "dim_size": lambda x, s, i, p: ts.scatter(s, i, 0, dim_size=x.size(0), reduce="mean"),
    "scatter_max": lambda x, s, i, p: ts.scatter_max(s, i, 0),
    "scatter out": lambda x, s, i, p: ts.scatter_min(s, i, 0, x.clone()),
    "scatter_std": lambda x, s, i, p: ts.scatter_std(s, i, 0, dim_size=x.size(0)),
    "logsumexp": lambda x, s, i, p: ts.scatter_logsumexp(s, i, 0, x.clone()),
    "expanded": lambda x, s, i, p: ts.scatter_sum(s, i[:, None].expand_as(s), 0, None, x.size(0)),
    "full": lambda x, s, i, p: ts.scatter_max(s, full(i, s), 0),
    "full, transposed": lambda x, s, i, p: ts.scatter_min(s.T, full(i, s).T, 1, None, x.size(0)),
    "full softmax": lambda x, s, i, p: ts.scatter_softmax(s, full(i, s) * i.max(), 0),
    "coo": lambda x, s, i, p: ts.segment_max_coo(s.T, i[None], dim_size=x.size(0)),
    "gather_coo": lambda x, s, i, p: (ts.gather_coo(x, i), ts.gather_coo(x.T, i[None])),
    "csr": lambda x, s, i, p: (*ts.segment_max_csr(s, p), ts.segment_csr(s.T, p[None, 1:])),
    "csr out": lambda x, s, i, p: ts.segment_csr(s, p, torch.empty_like(x), "mean"),
    "gather_csr": lambda x, s, i, p: (ts.gather_csr(x, p), ts.gather_csr(x.T, p[None])),
    "gather_csr out": lambda x, s, i, p: ts.gather_csr(x, p, torch.empty_like(s)),
}


def stored(traced):
    torch.jit.save(traced, file := io.BytesIO())
    return torch.jit.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize("name", FUNCTIONS)
def test_sizes_are_not_frozen(name):
    traced = stored(torch.jit.trace(FUNCTIONS[name], graph(4, 5, 1)))
    for given in graph(9, 20, 3, 1), graph(6, 7, 2, 2):
        got, expected = traced(*given), FUNCTIONS[name](*given)
        torch.testing.assert_close(
            *([x, gradients(x, given, materialize_grads=True)] for x in (got, expected))
        )


@pytest.mark.filterwarnings("ignore:torch.from_numpy results are registered as constants")
def test_constants_are_traced_alike_with_gradients_and_without():
    table = torch.arange(18.0).view(9, 2).numpy()
    rows = dm.quantize_rows(table, 8)

    def function(x, s, i, p):
        bags = [dt.embedding_bag(t, i, "sum", offsets=p, weights=s[:, 0]) for t in (table, rows)]
        return *bags, dt.add_n([x[0, :1], table[0, :1]])

    traced, given = torch.jit.trace(function, graph(4, 5, 1)), graph(9, 20, 3, 1)
    got, expected = traced(*given), function(*given)
    torch.testing.assert_close(*([x, gradients(x, given)] for x in (got, expected)))


def test_every_operator_is_traced():
    for name in OPERATORS:
        function, given = split(name, tensors(example(name)))
        leaves, tree = torch.utils._pytree.tree_flatten(given)

        def of_leaves(*leaves, function=function, tree=tree):
            return tuple(flat(function(tree.unflatten(leaves))))

        traced = torch.jit.trace(of_leaves, tuple(leaves))
        others = [x * 0.5 if x.is_floating_point() else x for x in leaves]
        assert_same(traced(*others), of_leaves(*others))


@pytest.mark.parametrize(
    "options", [{}, {"mode": "max", "max_norm": 0.5, "scale_grad_by_freq": True}], ids=str
)
def test_a_bag_takes_other_batches(options):
    torch.manual_seed(0)
    bag = dt.EmbeddingBag(9, 2, **options)
    traced = torch.jit.trace(bag, (torch.tensor([1, 2, 3]), torch.tensor([0, 1])))
    given = torch.tensor([8, 0, 4, 4, 7]), torch.tensor([0, 2, 2, 3])
    torch.testing.assert_close(traced(*given), bag(*given))


class Scatter(torch.nn.Module):
    def forward(self, src, index):
        return ts.scatter_sum(src, index, 0, dim_size=3)


@pytest.mark.parametrize(
    "store", [torch.jit.trace, lambda *call: torch.export.export(*call).module()]
)
def test_an_index_that_was_expanded_only_in_the_example(store):
    src, index = torch.arange(6.0).view(3, 2), torch.tensor([[0, 1], [2, 1], [0, 0]])
    program = store(Scatter(), (src, index[:, :1].expand(3, 2)))
    assert program(src, index).tolist() == [[4, 5], [0, 4], [2, 0]]


@pytest.mark.parametrize(
    ("function", "text"),
    [
        (lambda x, s, i, p: torch.tensor(dt.Segments.from_ids(i).lengths), "ids cannot be read"),
        (lambda x, s, i, p: torch.tensor(dm.softmax(x.detach())), "x is a tensor under torch.jit"),
        (lambda x, s, i, p: dt.top_k(x, x.size(0) / 2), "k is .*, but must be an integer"),
        (lambda x, s, i, p: dt.gemm(x, x.T, alpha=x.sum()), "alpha is"),
        (lambda x, s, i, p: dt.top_k(x, s.size(0), axis=0), "k is 5"),
        (lambda x, s, i, p: ts.scatter(x, i, 0), r"index has shape \(5,\), but must broadcast"),
    ],
)
def test_what_cannot_be_traced_is_refused(function, text):
    with pytest.raises(dm.Error, match=text):
        torch.jit.trace(function, graph(4, 5, 2))
