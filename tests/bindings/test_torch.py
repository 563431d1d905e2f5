"""`demitasse.torch` in eager mode: what NumPy gives, on tensors that are read where they lie."""

import inspect
import pickle
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.overrides import TorchFunctionMode

import demitasse as dm
import demitasse.torch as dt
from demitasse.jit.machine import Machine
from demitasse.ops.registry import DEFINITIONS
from demitasse.runtime import allocator
from tests.ops import test_bad_input, test_dense, test_windows
from tests.support.calls import OPERATORS, drawn, example
from tests.support.tensors import assert_same, flat, gradients, tensor, tensors, upstream

X, IDS = torch.arange(12.0).reshape(6, 2), torch.tensor([2, 0, 2, 3, 0, 2])


class Watcher(TorchFunctionMode):
    """With a mode active, calls go through PyTorch's dispatcher."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.seen.append(str(function))
        return function(*args, **kwargs or {})


def test_every_operator_is_bound_with_its_signature():
    for public in [each for each, definition in DEFINITIONS.items() if definition.traits.public]:
        is_optimizer = public.__module__ == "demitasse.optim"
        bound = getattr(dt.optim if is_optimizer else dt, public.__name__)
        assert inspect.signature(bound) == inspect.signature(public)
        assert pickle.loads(pickle.dumps(bound)) is bound
        assert is_optimizer or public.__name__ in set(OPERATORS) & set(dt.__all__)


def check_call(name, arguments):
    """Values and gradients have the bits of NumPy's, with the dispatcher and without."""
    expected = getattr(dm, name)(**arguments)
    floats = [x for x in flat(expected) if tensor(x).is_floating_point()]
    slopes = {}
    if floats:
        grads = [upstream(tensor(x)).double().numpy().astype(x.dtype) for x in floats]
        pullback = dm.vjp(getattr(dm, name), **arguments)[1]
        slopes = pullback(grads if len(grads) > 1 or type(expected) is list else grads[0])
    given = tensors(arguments, grad=True)
    leaves = {key: given[key] for key in slopes if flat(given.get(key))}
    with Watcher() as watcher:
        dispatched = getattr(dt, name)(**given)
    assert f"demitasse.{name}.default" in watcher.seen
    for got in getattr(dt, name)(**given), dispatched:
        assert_same(got, expected)
        assert_same(gradients(got, leaves), {key: slopes[key] for key in leaves})


@pytest.mark.parametrize("name", OPERATORS)
def test_calls(name):
    check_call(name, example(name))


@pytest.mark.parametrize("name", OPERATORS)
def test_random_calls(name):
    dtypes = np.float32, ml_dtypes.bfloat16, np.float16
    check_call(name, drawn(name, dtypes[len(name) % 3]))


@pytest.fixture
def addresses(monkeypatch):
    """Those of the inputs and the results of each run of kernels."""
    seen, run = [], Machine.run

    def spy(machine, chain, section, words):
        seen.extend(words)
        return run(machine, chain, section, words)

    monkeypatch.setattr(Machine, "run", spy)
    return seen


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("view", [lambda x: x, lambda x: x.T.contiguous().T, lambda x: x[:, 1:]])
def test_nothing_is_copied(dtype, view, addresses):
    x = view(X.to(dtype, copy=True)).requires_grad_()
    result = dt.segment_reduce(x, ids=IDS, num_segments=4)
    assert {x.data_ptr(), IDS.data_ptr(), result.data_ptr()} <= set(addresses)
    assert_same(result, x.new_zeros(result.shape).index_add(0, IDS, x))
    grad = upstream(result)
    result.backward(grad)
    assert grad.data_ptr() in addresses
    assert_same(x.grad, grad[IDS])


def test_a_table_is_not_copied_to_gather_from(plain_allocations):
    table = torch.ones(1, 8).expand(1 << 34, 8)
    bags = torch.tensor([[5, 1 << 33]])
    assert dt.embedding_bag(table, bags, "sum").tolist() == [[2] * 8]


@pytest.mark.parametrize(
    ("name", "dtype", "arrays", "options"),
    [
        (
            "conv",
            torch.bfloat16,
            {"weight": (3, 2, 3, 2), "bias": 3},
            {"stride": (2, 1), "padding": [(1, 0), (0, 1)]},
        ),
        ("conv_transpose", torch.float64, {"weight": (2, 3, 2, 2)}, {"padding": "same"}),
        (
            "separable_conv",
            torch.float64,
            {"weight": (2, 1, 2, 2), "pointwise_weight": (3, 2, 1, 1)},
            {},
        ),
        ("max_pool", torch.float64, {}, {"kernel": 2, "return_indices": True}),
        ("upsample", torch.float64, {}, {"factor": 2}),
    ],
)
def test_channels_last_stays_so(name, dtype, arrays, options, addresses):
    given = {
        k: upstream(torch.empty(shape, dtype=dtype)).requires_grad_() for k, shape in arrays.items()
    }
    given |= options | {"x": upstream(torch.empty(2, 2, 5, 4, dtype=dtype)).requires_grad_()}
    turned = given | {"x": given["x"].contiguous(memory_format=torch.channels_last)}
    got, expected = (flat(getattr(dt, name)(**each)) for each in (turned, given))
    assert {turned["x"].data_ptr(), got[0].data_ptr()} <= set(addresses)
    assert got[0].is_contiguous(memory_format=torch.channels_last)
    torch.testing.assert_close(got, expected)
    torch.testing.assert_close(gradients(got, given), gradients(expected, given))


def test_convolution_agrees_with_pytorch():
    shapes = (2, 2, 5, 4), (3, 2, 3, 2), 3
    x, weight, bias = leaves = [upstream(torch.empty(s).double()).requires_grad_() for s in shapes]
    got, expected = (f(x, weight, bias, padding=1) for f in (dt.conv, torch.conv2d))
    torch.testing.assert_close(got, expected)
    torch.testing.assert_close(gradients(got, leaves), gradients(expected, leaves))


@pytest.mark.parametrize("name", OPERATORS)
def test_results_and_gradients_are_tensors_of_their_own(name):
    """So that writing to one changes nothing else."""
    given = tensors(example(name), grad=True)
    results = flat(getattr(dt, name)(**given))
    floats = [result for result in results if result.requires_grad]
    grads = [upstream(result) for result in floats]
    leaves = [x for x in flat(given) if x.requires_grad]
    slopes = torch.autograd.grad(floats, leaves, grads) if floats else ()
    everything = [x for x in [*flat(given), *results, *grads, *slopes] if x.numel()]
    assert len({x.data_ptr() for x in everything}) == len(everything)
    assert all(x.is_contiguous() for x in everything)
    for result in floats:
        result.mul_(2)


def test_an_input_stays_an_ordinary_tensor():
    x = X.clone()
    dt.reduce_front(x)
    assert x.resize_(100).shape == (100,)


def test_a_lazily_negated_tensor():
    assert dt.reduce_front(torch.complex(X, X).conj().imag).tolist() == [-30, -36]


def test_a_gradient_that_is_lazily_zero():
    x = X.clone().requires_grad_()
    assert_same(gradients(dt.reduce_front(x).sgn(), x), X * 0)


def test_lists_arrays_and_segments_are_constants():
    x = X.clone().requires_grad_()
    expected = dt.segment_reduce(x, "max", ids=IDS)
    for way in {"ids": IDS.tolist()}, {"ids": IDS.numpy()}, {"segments": dt.Segments.from_ids(IDS)}:
        with Watcher():
            dispatched = dt.segment_reduce(x, "max", **way)
        for got in dt.segment_reduce(x, "max", **way), dispatched:
            assert_same(
                [got, gradients(got, x)], [expected, gradients(expected, x, retain_graph=True)]
            )


@pytest.mark.parametrize("context", [torch.enable_grad, Watcher])
@pytest.mark.parametrize("kind", [list, np.array])
def test_constants_may_be_reused_before_the_backward_pass(kind, context):
    x, ids, weights = X.clone().requires_grad_(), kind(IDS.tolist()), kind([2.0] * 6)
    with context():
        result = dt.segment_reduce(x, ids=ids, weights=weights, num_segments=4)
    ids[:], weights[:] = [0] * 6, [0.0] * 6
    assert_same(gradients(result, x), (2 * upstream(result)[IDS]).float())


def test_a_numpy_table_is_not_copied_for_the_backward_pass(addresses):
    table, weights = X.numpy(), torch.ones(1, 6, requires_grad=True)
    dt.embedding_bag(table, IDS[None], "sum", weights=weights)
    assert X.data_ptr() in addresses


@pytest.mark.parametrize("dtype", [torch.float64, np.float64, "float64"])
def test_dtype(dtype):
    with Watcher():
        assert dt.reduce_front(X, dtype=dtype).dtype == torch.float64
    assert dt.reduce_front(X, dtype=dtype).dtype == torch.float64


def test_out(addresses):
    out, expected = torch.empty(2, 4).T, torch.zeros(4, 2).index_add(0, IDS, X)
    assert dt.segment_reduce(X, ids=IDS, out=out) is out
    assert out.data_ptr() in addresses
    assert_same(out, expected)
    with pytest.raises(IndexError, match=r"ids\[3\] is 4"):
        dt.segment_reduce(-X, ids=IDS + 1, num_segments=4, out=out)
    assert_same(out, expected)

    x = X.clone().requires_grad_()
    assert_same(gradients(dt.segment_reduce(x, ids=IDS, out=out), x), upstream(out)[IDS])


def test_autograd_notices_what_has_changed():
    x = X.clone().requires_grad_()
    ids, scale = IDS.clone(), torch.ones(2)
    results = dt.segment_reduce(x, ids=ids), x * scale, x * x
    ids[0] = 0
    dt.reduce_front(X, out=scale)
    dt.optim.sgd(x, X, lr=1)
    for result in results:
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            result.sum().backward()


def test_autograd_notices_a_step_of_the_registered_operator():
    x = X.clone().requires_grad_()
    result = x * x
    with torch.no_grad():
        torch.ops.demitasse.sgd(x, X, lr=1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


def test_a_step_on_a_lazily_negated_view_is_refused():
    with pytest.raises(dm.Error, match="sgd: param is a lazily negated view"):
        dt.optim.sgd(torch.complex(X, X).conj().imag, X, lr=1)


def test_inference_mode():
    with torch.inference_mode():
        x, out = X.clone(), torch.empty(2)
        dt.optim.sgd(x, x, lr=0.5)
        assert dt.reduce_front(x, out=out).tolist() == [15, 18]


def test_a_graph_is_freed_with_its_result(plain_allocations):
    x = torch.ones(1000, 256, requires_grad=True)
    ids = torch.arange(1000)

    def step():
        dt.segment_softmax(dt.segment_reduce(x, "max", ids=ids), ids=ids).sum().backward()

    step()
    tracemalloc.start()
    for _ in range(10):
        step()
    allocator.shared.idle.clear()
    kept = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert kept < x.nbytes


@pytest.mark.parametrize("reduce", ["sum", "max"])
def test_sparse_gradient(reduce):
    table, bags = X.clone().requires_grad_(), torch.tensor([[5, 1], [1, 3]])
    (dense,) = gradients(dt.embedding_bag(table, bags, reduce), table)
    with Watcher():
        dispatched = gradients(dt.embedding_bag(table, bags, reduce, sparse_grad=True), table)
    for (grad,) in (
        gradients(dt.embedding_bag(table, bags, reduce, sparse_grad=True), table),
        dispatched,
    ):
        assert grad.is_coalesced()
        assert grad.indices().tolist() == [[1, 3, 5]]
        assert_same(grad.to_dense(), dense)


@pytest.mark.parametrize("is_sparse", [False, True])
@pytest.mark.parametrize(
    ("name", "shapes", "options"),
    [
        ("sgd", [], {}),
        ("adagrad", [(6, 2)], {}),
        ("rowwise_adagrad", [(6,)], {"weight_decay": 0.1}),
        ("adam", [(6, 2)] * 2, {"step": 2}),
    ],
)
def test_optimizers(name, shapes, options, is_sparse):
    param, state = torch.nn.Parameter(X.clone()), [torch.ones(shape) for shape in shapes]
    arrays = [x.detach().numpy().copy() for x in [param, *state]]
    grad, expected = X.cos(), X.cos().numpy()
    if is_sparse:
        grad = torch.sparse_coo_tensor([[4, 1, 4]], X[:3], X.shape, check_invariants=True)
        expected = dm.SparseRows([1, 4], np.float32([[2, 3], [4, 6]]), X.shape)
    getattr(dt.optim, name)(param, grad, *state, lr=0.1, **options)
    getattr(dm.optim, name)(arrays[0], expected, *arrays[1:], lr=0.1, **options)
    assert_same([param, *state], arrays)


def test_quantized_rows():
    ours, theirs = dt.quantize_rows(X, 4), dm.quantize_rows(X.numpy(), 4)
    assert (ours.shape, ours.bits) == (theirs.shape, 4)
    assert_same(ours.dequantize(), theirs.dequantize())
    weights = torch.ones(6, requires_grad=True)
    for table in ours, theirs, pickle.loads(pickle.dumps(ours)):
        got = dt.segment_reduce(table, ids=IDS, weights=weights)
        assert_same(got, dm.segment_reduce(theirs, ids=IDS, weights=np.ones(6, "f")))
        torch.testing.assert_close(
            gradients(got, weights)[0], (upstream(got)[IDS] * ours.dequantize()).sum(1)
        )
    with pytest.raises(ValueError, match="width is 9"):
        dt.segment_reduce(ours._replace(width=9), ids=IDS)


def as_tensors(value):
    """Where a tensor can stand for it: one is neither masked nor read-only, and holds numbers."""
    if isinstance(value, dict):
        return {name: as_tensors(each) for name, each in value.items()}
    return tensor(value) if type(value) is np.ndarray else value


BAD = [case[:3] for case in test_bad_input.CASES + test_windows.BAD + test_dense.BAD]
BAD = [(op, args, kwargs) for op, args, kwargs in BAD if op in DEFINITIONS and "out" not in kwargs]


@pytest.mark.parametrize("route", ["direct", "recorded", "dispatched"])
def test_bad_input_gets_the_messages_of_numpy(route):
    for op, args, kwargs in BAD:
        with pytest.raises(dm.Error) as expected:
            op(*args, **kwargs)
        args, kwargs = [*map(as_tensors, args)], as_tensors(kwargs)
        for x in flat([args, kwargs]):
            if isinstance(x, torch.Tensor):
                x.requires_grad_(route != "direct" and x.is_floating_point())
        with Watcher() if route == "dispatched" else torch.enable_grad():
            with pytest.raises(expected.type) as got:
                getattr(dt, op.__name__)(*args, **kwargs)
        assert str(got.value) == str(expected.value)


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize(
    ("out", "text"),
    [
        (torch.empty(3), r"out has shape \(3,\), but the result has shape \(2,\)"),
        (torch.empty(2).double(), "out has dtype float64, but the result has dtype float32"),
        (torch.empty(2, device="meta"), "out is on meta"),
        ([0, 0], "out is a list"),
    ],
)
def test_bad_out(out, text, grad):
    with pytest.raises(dm.Error, match=f"reduce_front: {text}"):
        dt.reduce_front(X.clone().requires_grad_(grad), out=out)


def test_bad_python_arguments():
    for call, text in [
        (lambda: dt.reduce_front(X, "sum", 1), "positional"),
        (lambda: dt.reduce_front(X, x=X), "'x'"),
        (lambda: dt.reduce_front(X, axis=0), "'axis'"),
        (lambda: dt.embedding_bag(X, IDS[None]), "'reduce'"),
    ]:
        with pytest.raises(TypeError, match=text):
            call()
        with Watcher(), pytest.raises(TypeError, match=text):
            call()


@pytest.mark.parametrize("name", OPERATORS)
def test_another_device_is_named(name):
    count = len(flat(example(name)))
    for number in range(count if count > 1 else 0):  # A lone tensor may be on the meta device.
        given = tensors(example(name))
        moved = flat(given)[number]
        torch.utils.swap_tensors(moved, moved.to("meta"))
        with pytest.raises(dm.Error, match=rf"{name}: .*\S+ is on meta.* on one device"):
            getattr(dt, name)(**given)


def test_tensors_that_cannot_be_read():
    freed = X.clone()
    freed.untyped_storage().resize_(8)
    with pytest.raises(dm.Error, match="its storage does not hold that much"):
        dm.reduce_front(freed)
    jagged = torch.nested.nested_tensor([X, X[:2]], layout=torch.jagged)
    for x, text in [
        (freed, "its storage does not hold that much"),
        (X.to_sparse(), "x is a torch.sparse_coo tensor"),
        (jagged, "x is a nested tensor"),
        (X.to(torch.float8_e5m2), "x has dtype torch.float8_e5m2"),
    ]:
        with pytest.raises(dm.Error, match=f"reduce_front: .*{text}"):
            dt.reduce_front(x)


@pytest.mark.filterwarnings("ignore:Sparse .* tensor support is in beta")
def test_compressed_images_are_refused_in_our_words():
    with pytest.raises(dm.Error, match=r"max_pool: x is a torch\.sparse_csr tensor"):
        dt.max_pool(torch.ones(1, 4, 4).to_sparse_csr(), 2)


class Boxed(torch.Tensor):
    """It has no memory of its own, like PyTorch Geometric's `EdgeIndex`."""

    def __new__(cls, content):
        layout = content.shape, content.stride(), content.storage_offset()
        box = cls._make_wrapper_subclass(cls, *layout, dtype=content.dtype)
        box.content = content
        return box

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        return op(*[x.content if isinstance(x, cls) else x for x in args], **kwargs or {})


@pytest.mark.parametrize("row", [0, 1])
def test_a_subclass_that_wraps_another_tensor(row):
    ids, x = Boxed(torch.stack([IDS, IDS])[row]), Boxed(X.bfloat16())
    expected = torch.zeros(4, 2).index_add(0, IDS, X).bfloat16()
    assert dt.Segments.from_ids(ids).ids.tolist() == IDS.tolist()
    for library in dm, dt:
        assert_same(expected, library.segment_reduce(x, ids=ids))
    out, param = torch.empty_like(expected), X.clone()
    dt.segment_reduce(x, ids=ids, out=Boxed(out))
    dt.optim.sgd(Boxed(param), x, lr=2)
    assert_same([out, param], [expected, -X])


def test_tensors_with_no_values_of_their_own_as_numpy_arrays():
    x = X.clone().requires_grad_()
    assert dm.reduce_front(*gradients(x.sgn(), x)).tolist() == [0, 0]
    for call in [
        lambda: dm.reduce_front(FakeTensorMode().from_tensor(X)),
        lambda: torch.vmap(dm.reduce_front)(X),
        lambda: torch.func.functionalize(lambda x: dm.reduce_front(x[1:]))(X),
    ]:
        with pytest.raises(dm.Error, match="reduce_front: x cannot be read"):
            call()


def test_calls_that_differ_from_an_earlier_one_take_no_shortcut_of_its():
    x, ids = torch.arange(12.0).reshape(6, 2), torch.tensor([0, 2, 1, 1, 0, 2])

    def summed(data, count, **more):
        out = dt.segment_reduce(data, "sum", ids=ids, num_segments=count, **more)
        torch.testing.assert_close(out, data.new_zeros(count, 2).index_add(0, ids, data))
        return out

    for count in 3, 5, 4:
        for data in x, x.double(), x.flip(0).T.contiguous().T, torch._neg_view(x):
            leaf = data.detach().requires_grad_()
            seed = torch.arange(count * 2, dtype=data.dtype).reshape(count, 2)
            for grad in seed, seed[:1].expand(count, 2), seed.to_sparse():
                (found,) = torch.autograd.grad(summed(leaf, count), leaf, grad)
                torch.testing.assert_close(found, grad.to_dense()[ids])
            (first,) = torch.autograd.grad(
                summed(leaf, count).square().sum(), leaf, None, True, True
            )
            assert torch.autograd.grad(first.sum(), leaf)[0].unique().tolist() == [4]
    for count, text in (2, r"ids\[1\] is 2"), (-1, "num_segments is -1"), (3.0, "num_segments"):
        with pytest.raises(dm.Error, match=f"segment_reduce: {text}"):
            dt.segment_reduce(x, "sum", ids=ids, num_segments=count)
    images, axes = x.reshape(1, 1, 6, 2), [0, 1, 3, 2]
    assert dt.transpose(images, axes).shape == (1, 1, 2, 6)
    axes.reverse()
    assert dt.transpose(images, axes).shape == (6, 2, 1, 1)
    with pytest.raises(dm.Error, match="axes"):
        dt.transpose(images, [2.0, 3, 1, 0])
    for fill in 1.5, 2.5, 0.0, -0.0, 7:
        out = dt.segment_reduce(x, "max", ids=ids, num_segments=4, fill_value=fill)
        assert repr(out[3, 0].item()) == repr(float(fill))
