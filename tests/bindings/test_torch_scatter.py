"""The stand-in for torch_scatter, against loops over single elements."""

import inspect
from math import inf, log, nan

import numpy as np
import pytest
import torch
from torch import tensor

import demitasse as dm
import demitasse.torch as dt
from demitasse.torch import scatter as ts
from tests.support.tensors import assert_same, compile_whole, flat, gradients

SIGNATURES = {
    "src, index, dim=-1, out=None, dim_size=None, reduce='sum'": "scatter",
    "src, index, dim=-1, out=None, dim_size=None": (
        "scatter_sum scatter_add scatter_mul scatter_mean scatter_min scatter_max"
    ),
    "src, index, out=None, dim_size=None, reduce='sum'": "segment_coo",
    "src, index, out=None, dim_size=None": (
        "segment_sum_coo segment_add_coo segment_mean_coo segment_min_coo segment_max_coo"
    ),
    "src, index, out=None": "gather_coo",
    "src, indptr, out=None, reduce='sum'": "segment_csr",
    "src, indptr, out=None": (
        "segment_sum_csr segment_add_csr segment_mean_csr segment_min_csr segment_max_csr "
        "gather_csr"
    ),
    "src, index, dim=-1, dim_size=None": "scatter_softmax",
    "src, index, dim=-1, eps=1e-12, dim_size=None": "scatter_log_softmax",
    "src, index, dim=-1, out=None, dim_size=None, eps=1e-12": "scatter_logsumexp",
    "src, index, dim=-1, out=None, dim_size=None, unbiased=True": "scatter_std",
}


def test_names_and_signatures():
    expected = {name: text for text, names in SIGNATURES.items() for name in names.split()}
    assert sorted(expected) == ts.__all__
    for name, text in expected.items():
        parameters = inspect.signature(getattr(ts, name)).parameters.values()
        assert ", ".join(str(p.replace(annotation=p.empty)) for p in parameters) == text


#: The value of a group that has members, and of one that has none.
DEFINITIONS = {
    "sum": (torch.sum, 0),
    "mul": (torch.prod, 1),
    "mean": (torch.mean, 0),
    "min": (lambda x: x[x.argmin()], 0),
    "max": (lambda x: x[x.argmax()], 0),
    "logsumexp": (lambda x: x.logsumexp(0), 0),
    "std": (lambda x: x.std() if len(x) > 1 else x[0] * 0, 0),
}


def groups(index, dim, size):
    """For each element of a result: its position, and the index of its members in `src`."""
    for at in np.ndindex(*index.shape[:dim], size, *index.shape[dim + 1 :]):
        line = index[(*at[:dim], slice(None), *at[dim + 1 :])]
        yield at, (*at[:dim], (line == at[dim]).nonzero()[:, 0], *at[dim + 1 :])


def by_loops(name, src, index, dim, size):
    """`index` has the shape of `src`."""
    if name.endswith("softmax"):
        result = torch.empty_like(src)
        for _, members in groups(index, dim, size):
            result[members] = getattr(src[members], name)(0)
        return result
    (function, empty), shape = DEFINITIONS[name], (*src.shape[:dim], size, *src.shape[dim + 1 :])
    result, winners = src.new_full(shape, empty), torch.full(shape, src.shape[dim])
    for at, members in groups(index, dim, size):
        if len(values := src[members]):
            result[at] = function(values)
            winners[at] = members[dim][values.argmax() if name == "max" else values.argmin()]
    return (result, winners) if name in ("min", "max") else result


def source(*shape):
    generator = torch.Generator().manual_seed(0)
    return torch.randn(shape, generator=generator, dtype=torch.float64, requires_grad=True)


def ids(*shape, below=4):
    return torch.randint(below, shape, generator=torch.Generator().manual_seed(1))


def spread(index, src):
    return index.reshape(*index.shape, *[1] * (src.ndim - index.ndim)).expand_as(src)


def assert_agree(got, expected, src):
    torch.testing.assert_close(got, expected)
    torch.testing.assert_close(gradients(got, src), gradients(expected, src))
    assert all(result.is_contiguous() for result in flat(got))


@pytest.mark.parametrize("name", [*DEFINITIONS, "softmax", "log_softmax"])
@pytest.mark.parametrize(
    ("shape", "index", "dim"),
    [
        ((7,), ids(7), -1),
        ((7, 2), ids(7), 0),
        ((2, 7), ids(7), -1),
        ((7, 2), ids(7, 1), 0),
        ((7, 2), ids(7, 1).expand(7, 2), 0),
        ((7, 2), ids(7, 2), 0),
        ((3, 2), ids(1), 0),
        ((2, 7, 2), ids(2, 7), 1),
        ((2, 7, 2), ids(1, 7, 2), -2),
        ((2, 3, 2), ids(2, 3), 2),
    ],
)
def test_scatter(name, shape, index, dim):
    src, axis = source(*shape), dim % len(shape)
    full = spread(index.reshape(*[1] * axis, -1) if index.ndim == 1 else index, src)
    for size in None, 6:
        got = getattr(ts, f"scatter_{name}")(src, index, dim, dim_size=size)
        assert_agree(got, by_loops(name, src, full, axis, size or int(index.max()) + 1), src)
    if name in list(DEFINITIONS)[:5]:
        assert_same(ts.scatter(src, index, dim, None, 6, name), flat(got)[0])


POINTERS = [
    ((7,), [0, 2, 2, 7]),
    ((7, 2), [0, 2, 2, 7]),
    ((7, 2), [1, 2, 2, 5]),
    ((2, 7), [[0, 2, 2, 7]]),
    ((2, 7, 2), [[0, 2, 2, 7], [1, 1, 4, 6]]),
]


def labels(indptr, src):
    """The segment of each element, or one outside the result."""
    rows = torch.arange(src.shape[indptr.ndim - 1])
    return spread((indptr[..., None, :] <= rows[:, None]).sum(-1) - 1, src)


@pytest.mark.parametrize("name", ["sum", "mean", "min", "max"])
@pytest.mark.parametrize(("shape", "indptr"), POINTERS)
def test_segments(name, shape, indptr):
    src, indptr = source(*shape), tensor(indptr)
    dim = indptr.ndim - 1
    got = getattr(ts, f"segment_{name}_csr")(src, indptr)
    assert_agree(got, by_loops(name, src, labels(indptr, src), dim, 3), src)
    out = torch.full_like(flat(got)[0], 9)
    assert ts.segment_csr(src, indptr, out, name) is out
    assert_same(out, flat(got)[0])

    index = ids(*indptr.shape[:-1], 7).sort().values
    got = getattr(ts, f"segment_{name}_coo")(src, index, dim_size=5)
    assert_agree(got, by_loops(name, src, spread(index, src), dim, 5), src)
    assert_same(ts.segment_coo(src, index, reduce=name), flat(got)[0].narrow(dim, 0, 4))


@pytest.mark.parametrize(("shape", "indptr"), POINTERS)
def test_gathers(shape, indptr):
    indptr = tensor(indptr)
    dim = indptr.ndim - 1
    src, out = source(*shape[:dim], 3, *shape[dim + 1 :]), torch.full(shape, 9.0).double()
    index = labels(indptr, out)
    expected = src.gather(dim, index.clamp(0, 2)) * ((index >= 0) & (index < 3))
    assert_same(ts.gather_csr(src.detach(), indptr, out), expected)
    assert_same(out, expected)
    assert_agree(ts.gather_csr(src, indptr), expected.narrow(dim, 0, indptr.max()), src)

    index = ids(*shape[: dim + 1], below=3).sort().values
    expected = src.gather(dim, spread(index, out))
    assert ts.gather_coo(src.detach(), index, out) is out
    assert_same(out, expected)
    assert_agree(ts.gather_coo(src, index), expected, src)


SRC, INDEX = tensor([1.0, 3, 3, -2]), tensor([0, 0, 0, 2])


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("sum", [9, 5, -3]),
        ("mul", [18, 5, 2]),
        ("mean", [3, 5, -3]),
        ("min", [[1, 5, -2], [0, 4, 3]]),
        ("max", [[3, 5, -1], [1, 4, 4]]),
        ("logsumexp", [log(np.exp([2, 1, 3, 3]).sum()), 5, np.logaddexp(-1, -2)]),
    ],
)
def test_out_takes_part(name, expected):
    for spelling in {f"scatter_{name}", f"segment_{name}_coo"} & set(ts.__all__):
        function, old = getattr(ts, spelling), tensor([2.0, 5, -1])
        got = flat(function(SRC, INDEX, out=(out := old.clone()), dim_size=99))
        assert got[0] is out
        np.testing.assert_allclose(torch.stack(got).squeeze(), expected, rtol=1e-6)
        assert torch.autograd.gradcheck(
            lambda src, old, f=function: flat(f(src, INDEX, out=old.clone()))[0],
            [source(4), old.double().requires_grad_()],
        )


def test_out_need_not_be_contiguous():
    whole = torch.ones(6)
    ts.scatter_add(SRC, INDEX, out=whole[::2])
    assert whole.tolist() == [8, 1, 1, 1, -1, 1]


def test_std_adds_its_squares_into_out():
    out = tensor([1.0, 4, 0])
    got = ts.scatter_std(tensor([0.0, 3, 3, -2]), INDEX, out=out, unbiased=False)
    torch.testing.assert_close([out, got], [tensor([7.0, 4, 0]), tensor([7 / 3, 4, 0]).sqrt()])


def test_the_first_of_equals_wins_and_has_the_gradient():
    src = SRC.clone().requires_grad_()
    values, winners = ts.scatter_max(src, INDEX)
    values.backward(tensor([5.0, 6, 7]))
    assert (winners.tolist(), src.grad.tolist()) == ([1, 4, 3], [0, 5, 0, 7])


@pytest.mark.parametrize("dtype", [torch.int8, torch.int32, torch.int64])
def test_integers_keep_their_dtype_and_rounding(dtype):
    src, index = tensor([-3, -4, 3, 4], dtype=dtype), tensor([0, 0, 1, 1])
    for got, expected in [
        (ts.scatter_mean(src, index), [-4, 3]),
        (ts.segment_mean_coo(src, index), [-3, 3]),
        (ts.segment_mean_csr(src, tensor([0, 2, 4])), [-3, 3]),
        (ts.scatter_sum(src, index), [-7, 7]),
        (ts.scatter_mul(src, index), [12, 12]),
        (ts.scatter_min(src, index)[0], [-4, 3]),
    ]:
        assert_same(got, tensor(expected, dtype=dtype))


@pytest.mark.parametrize("name", DEFINITIONS)
@pytest.mark.parametrize("index", [ids(0), ids(0, 2)])
def test_nothing_to_reduce(name, index):
    function, src = getattr(ts, f"scatter_{name}"), torch.ones(0, 2)
    assert flat(function(src, index, 0))[0].shape == (0, 2)
    values, *winners = flat(function(src, index, 0, dim_size=1))
    assert values.tolist() == [[DEFINITIONS[name][1]] * 2]
    assert all(each.tolist() == [[0, 0]] for each in winners)


def test_where_torch_scatter_is_wrong():
    """Each is a row of the table in the manual."""
    pair, lowest = tensor([0, 0]), torch.finfo().min
    for values, expected in ([-inf, -inf], -inf), ([lowest] * 2, lowest), ([nan, 1], nan):
        assert_same(ts.scatter_max(tensor(values), pair), [tensor([expected]), tensor([0])])
    assert ts.scatter_mean(torch.ones(3000).half(), ids(3000, below=1)).item() == 1
    assert ts.scatter_softmax(tensor([-inf, -inf]), pair).tolist() == [0, 0]
    assert ts.scatter_logsumexp(tensor([-inf, -inf]), pair).item() == -inf
    assert ts.scatter_logsumexp(tensor([nan, 1]), pair).isnan().item()
    assert ts.scatter_std(tensor([1.0, 3]).double(), pair, unbiased=False).item() == 1
    assert ts.segment_sum_coo(SRC[:2], tensor([1, 1]), tensor([50.0, 6])).tolist() == [50, 10]
    assert ts.segment_sum_coo(SRC, INDEX.flip(0)).tolist() == [4, 0, 1]
    assert ts.segment_sum_csr(SRC[:0], tensor([0, 0]), torch.ones(1)).tolist() == [0]
    src = tensor([0.0, 5], requires_grad=True)
    assert torch.autograd.grad(ts.scatter_mul(src, pair), src)[0].tolist() == [5, 0]


def test_second_derivatives():
    def function(src):
        return ts.segment_mean_csr(ts.gather_coo(src, INDEX).square(), tensor([0, 1, 4]))

    assert torch.autograd.gradgradcheck(function, source(3, 2))


TRACED = {
    "sum": lambda x, index, indptr: ts.scatter_add(x, index, 0),
    "max": lambda x, index, indptr: ts.scatter_max(x, index, 0),
    "full index": lambda x, index, indptr: ts.scatter_min(
        x, torch.stack([index, index // 2], 1), 0
    ),
    "out": lambda x, index, indptr: ts.scatter_mean(x, index, 0, x.new_ones(4, 2)),
    "softmax": lambda x, index, indptr: ts.scatter_softmax(x, index, 0),
    "csr": lambda x, index, indptr: ts.segment_max_csr(x, indptr),
    "gathers": lambda x, index, indptr: (ts.gather_csr(x[:2], indptr), ts.gather_coo(x, index)),
}


@pytest.mark.parametrize("name", TRACED)
def test_compile_and_vmap(name):
    function, src, others = TRACED[name], source(4, 2), (INDEX, tensor([0, 1, 4]))
    got = compile_whole(function, backend="aot_eager")(src, *others)
    assert_agree(got, function(src, *others), src)
    with torch.device("meta"):  # The default device plays no part.
        assert_same(function(src, *others), got)
    mapped = torch.vmap(lambda x: function(x, *others))(torch.stack([-src, src]))
    torch.testing.assert_close([each[1] for each in flat(mapped)], flat(got))


GRID = torch.ones(2, 4)
BAD = [
    (ts.scatter, (SRC, INDEX, 0, None, None, "any"), ValueError, "reduce is 'any'"),
    (ts.segment_coo, (SRC, INDEX, None, None, "mul"), ValueError, "reduce is 'mul'"),
    (ts.scatter, (SRC, INDEX, 1), IndexError, "dim is 1, but src has 1 axis"),
    (ts.scatter, (SRC, INDEX, 0.0), TypeError, "dim is 0.0"),
    (ts.scatter, (SRC, INDEX[:3]), ValueError, "index has shape (3,), but must broadcast"),
    (ts.scatter, (SRC, INDEX - 1), IndexError, "[0] is -1"),
    (ts.scatter, (SRC, INDEX, 0, None, 2), IndexError, "[3] is 2"),
    (ts.scatter, (SRC, INDEX, 0, None, -1), ValueError, "dim_size is -1"),
    (ts.scatter, (GRID, ids(2, 4), 1, None, -1), ValueError, "dim_size is -1"),
    (ts.scatter, (GRID, tensor([[0, 0, 0, 2], [0] * 4]), 1, None, 2), IndexError, "[3] is 2"),
    (ts.scatter, (GRID, tensor([[0] * 4, [-1, 0, 0, 0]])), IndexError, "[4] is -1"),
    (ts.scatter, (GRID, tensor([[0] * 4, [2**50, 0, 0, 0]])), ValueError, "too large for memory"),
    (ts.scatter, (GRID, tensor([[0] * 4, [2**62, 0, 0, 0]])), ValueError, "too large for memory"),
    (ts.scatter, (SRC, SRC), TypeError, "has dtype float32"),
    (ts.scatter, (GRID, GRID), TypeError, "has dtype float32"),
    (ts.scatter, (SRC, [0, 0, 0, 0]), TypeError, "index is a list"),
    (ts.scatter, (SRC.to("meta"), INDEX), ValueError, "src is on meta"),
    (ts.scatter, (GRID, INDEX, 1, torch.ones(3, 3)), ValueError, "out has shape (3, 3)"),
    (ts.scatter, (SRC, INDEX, 0, INDEX), TypeError, "out has dtype torch.int64"),
    (ts.scatter_softmax, (INDEX, INDEX), ValueError, "must be floating-point"),
    (ts.scatter_logsumexp, (INDEX, INDEX), ValueError, "must be floating-point"),
    (ts.segment_csr, (SRC, tensor([0, 3, 2, 4])), ValueError, "offsets[2] is 2"),
    (ts.segment_csr, (SRC, tensor([1, 3, 2, 4])), ValueError, "indptr[2] is 2"),
    (ts.segment_csr, (SRC, tensor([0, 5])), ValueError, "indptr[1] is 5"),
    (ts.segment_csr, (SRC, tensor([-1, 4])), ValueError, "indptr[0] is -1"),
    (ts.segment_csr, (GRID, tensor([[0, 5], [1, 4]])), ValueError, "indptr[0, 1] is 5"),
    (ts.segment_csr, (SRC, tensor([0.5, 4])), TypeError, "indptr has dtype float32"),
    (ts.segment_csr, (SRC, INDEX[0]), ValueError, "indptr has shape ()"),
    (ts.gather_csr, (SRC, INDEX), ValueError, "needs one pointer more"),
    (ts.gather_csr, (SRC[:1], tensor([0, 5]), SRC.clone()), ValueError, "indptr[1] is 5"),
    (ts.gather_coo, (SRC, INDEX + 2), IndexError, "[3] is 4"),
    (ts.gather_coo, (GRID, tensor([[4], [0]])), IndexError, "[0] is 4"),
]


@pytest.mark.parametrize(("function", "args", "kind", "text"), BAD, ids=[case[3] for case in BAD])
def test_bad_input(function, args, kind, text):
    with pytest.raises(kind) as caught:
        function(*args)
    assert isinstance(caught.value, dm.Error)
    assert text in str(caught.value)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, ids: ts.scatter(x, ids, 0, dim_size=ids.max() + 2),
        lambda x, ids: ts.scatter(x, torch.stack([ids, ids // 2], 1), 0, dim_size=ids.max() + 2),
        lambda x, ids: dt.segment_reduce(x, ids=ids, num_segments=ids.max() + 2),
    ],
)
def test_a_size_that_is_a_tensor_compiles(function):
    compiled = compile_whole(function, backend="aot_eager")
    x = torch.arange(8.0).reshape(4, 2).requires_grad_()
    for ids in tensor([0, 2, 2, 1]), tensor([5, 0, 0, 3]):
        got, expected = compiled(x, ids), function(x, ids)
        assert_same([got, gradients(got, x)], [expected, gradients(expected, x)])


@pytest.mark.parametrize("reduce", ["sum", "mean", "min", "max"])
@pytest.mark.parametrize(("shape", "batch"), [((0, 5), ()), ((3, 5), ()), ((2, 3, 5), (1,))])
def test_no_pointers_mean_no_segments(reduce, shape, batch):
    src, indptr = torch.ones(shape, requires_grad=True), torch.zeros(*batch, 0, dtype=torch.int64)
    results = flat(getattr(ts, f"segment_{reduce}_csr")(src, indptr))
    empty = torch.empty(*shape[:-2], 0, 5)
    assert {x.shape for x in results} == {empty.shape}
    assert_same(gradients(results, src), torch.zeros(shape))
    assert ts.segment_csr(src.detach(), indptr, empty, reduce) is empty
    assert ts.gather_csr(results[0], indptr).shape == empty.shape
