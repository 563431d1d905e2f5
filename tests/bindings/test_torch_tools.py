"""Meta tensors, the flop counter, `quantize_dynamic`, and `Segments` that a tracer makes."""

import io
import pickle

import pytest
import torch
from torch.ao import quantization
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import demitasse as dm
import demitasse.torch as dt
from demitasse.torch import scatter
from tests.support.calls import OPERATORS, example
from tests.support.tensors import flat, gradients, tensors

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::FutureWarning", "ignore::torch.jit.TracerWarning"
)
X, IDS = torch.arange(12.0).sin().reshape(6, 2), torch.tensor([2, 0, 2, 3, 0, 2])


def on_meta(value):
    if isinstance(value, list):
        return [*map(on_meta, value)]
    if not torch.is_tensor(value):
        return value
    return torch.empty_like(value, device="meta").requires_grad_(value.requires_grad)


def described(results):
    return [(x.shape, x.dtype) for x in flat(results)]


@pytest.mark.parametrize("name", OPERATORS)
def test_meta_tensors_give_shapes(name):
    given, op = tensors(example(name), grad=True), getattr(dt, name)
    empty = {key: on_meta(x) for key, x in given.items()}
    specs = {key: tensors_as_specs(x) for key, x in given.items()}
    if any(None in x.shape for x in dm.infer(getattr(dm, name), **specs).outputs):
        with pytest.raises(dm.Error, match=f"{name}: the size of the result depends on values"):
            op(**empty)
        return
    results = op(**empty)
    assert described(results) == described(op(**given))
    slopes = gradients(results, empty) if name != "quantize_rows" else ()
    assert all(x.is_meta for x in flat([results, slopes]))


def tensors_as_specs(value):
    if isinstance(value, list):
        return [*map(tensors_as_specs, value)]
    return dm.Spec(value.shape, value.detach().numpy().dtype) if torch.is_tensor(value) else value


@pytest.mark.parametrize("name", sorted({*scatter.__all__} - {"gather_csr"}))
def test_the_stand_in_on_meta_tensors(name):
    function, is_csr = getattr(scatter, name), name.endswith("csr")
    index = torch.tensor([0, 1, 1, 3, 4, 6, 6]) if is_csr else IDS.sort()[0]
    options = {} if is_csr or name == "gather_coo" else {"dim_size": 4}
    options |= {"dim": 0} if name.startswith("scatter") else {}
    found = function(on_meta(X), on_meta(index), **options)
    assert described(found) == described(function(X, index, **options))
    assert flat(found)[0].is_meta


def counted(function, *args):
    with FlopCounterMode(display=False) as counter:
        result = function(*args)
        forward = counter.get_total_flops()
        gradients(result, args)
    return forward, counter.get_total_flops() - forward


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_products_count_as_pytorchs_do(device):
    x, w = (torch.ones(n, 2, k, k, device=device, requires_grad=True) for n, k in [(1, 5), (3, 3)])
    assert counted(dt.conv, x, w) == counted(torch.conv2d, x, w) == (972, 1944)
    assert counted(dt.matmul, x, x) == counted(torch.matmul, x, x)
    assert counted(dt.conv, x.detach(), w) == (972, 972)


@pytest.mark.parametrize("name", OPERATORS)
def test_flops_are_those_that_infer_gives(name):
    given = tensors(example(name), grad=True)
    forward, _ = counted(lambda given: getattr(dt, name)(**given), given)
    assert forward == (dm.infer(getattr(dm, name), **example(name)).flops or forward)


BAGS = [
    {"mode": "mean", "padding_idx": 2},
    {"mode": "max", "max_norm": 0.5},
    {"mode": "sum", "scale_grad_by_freq": True, "include_last_offset": True},
]


def scripted(module):
    torch.jit.save(torch.jit.script(module), file := io.BytesIO())
    return torch.jit.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize("convert", [scripted, torch.fx.symbolic_trace])
@pytest.mark.parametrize("options", BAGS)
def test_a_bag_is_scripted_and_traced(convert, options):
    ours = convert(dt.EmbeddingBag(6, 2, _weight=X.clone(), **options))
    theirs, plain = (x.EmbeddingBag(6, 2, _weight=X.clone(), **options) for x in (torch.nn, dt))
    for inputs in [IDS.view(2, 3)], [IDS, torch.tensor([0, 2, 6])]:
        # It is to be ignored for a matrix of indices, but PyTorch 2.9 then drops the last bag.
        theirs.include_last_offset = plain.include_last_offset and len(inputs) == 2
        assert_close(result := ours(*inputs), theirs(*inputs))
        assert_close(gradients(result, ours.weight), gradients(plain(*inputs), plain.weight))


@pytest.mark.parametrize("options", BAGS)
def test_a_bag_on_meta_tensors(options):
    bag = dt.EmbeddingBag(6, 2, device="meta", **options)
    bag(on_meta(IDS.view(3, 2))).sum().backward()
    assert bag.weight.grad.is_meta
    assert bag.weight.grad.shape == (6, 2)


@pytest.mark.parametrize(("bits", "suffix"), [(8, ""), (4, "_4bit")])
@pytest.mark.parametrize("options", BAGS)
def test_quantize_dynamic_keeps_the_options(options, bits, suffix):
    table = torch.arange(6 * 64.0).sin().view(6, 64)
    model = torch.nn.Sequential(dt.EmbeddingBag(6, 64, _weight=table, **options))
    qconfig = getattr(quantization, f"float_qparams_weight_only_qconfig{suffix}")
    small = quantization.quantize_dynamic(model, {dt.EmbeddingBag: qconfig})
    assert sum(x.nbytes for x in small.state_dict().values()) <= 6 * (8 * bits + 8)
    for each in small, scripted(small), torch.fx.symbolic_trace(small):
        assert_close(each(IDS.view(2, 3)), model(IDS.view(2, 3)), atol=4 / 2**bits, rtol=0)


def test_quantize_dynamic_refuses_a_signed_dtype():
    with pytest.raises(ValueError, match="must have quint8"):
        quantization.quantize_dynamic(torch.nn.Sequential(dt.EmbeddingBag(6, 2)), {"0"})


MAKERS = {
    "ids": (lambda x, a: dt.Segments.from_ids(a, 4, ignore_id=3), IDS, IDS[1:5]),
    "lengths": (lambda x, a: dt.Segments.from_lengths(a), [2, 0, 4], [1, 3]),
    "offsets": (lambda x, a: dt.Segments.from_offsets(a), [0, 2, 6], [0, 1, 1, 4]),
    "starts": (lambda x, a: dt.Segments.from_starts(a, x.size(0)), [0, 2, 2], [0, 3]),
}
TRACERS = {
    "compile": lambda f, args: torch.compile(f, backend="aot_eager", fullgraph=True),
    "trace": torch.jit.trace,
    "fx": lambda f, args: torch.fx.symbolic_trace(f),
    "export": lambda f, args: torch.export.export(
        f, args, dynamic_shapes=[{0: torch.export.Dim.AUTO}] * 2
    ).module(),
}


@pytest.mark.parametrize("tracer", TRACERS)
@pytest.mark.parametrize("kind", MAKERS)
def test_segments_that_a_tracer_makes_follow_their_tensor(kind, tracer):
    make, *arrays = MAKERS[kind]

    class Layer(torch.nn.Module):
        def forward(self, x, array):
            segments = make(x, array)
            shares = dt.segment_softmax(x, segments=segments)
            return dt.segment_reduce(shares * x, segments=segments) / segments.num_segments

    torch.compiler.reset()
    traced = TRACERS[tracer](Layer(), (X, torch.as_tensor(arrays[0])))
    for x, array in zip([X, X[:4]], map(torch.as_tensor, arrays), strict=True):
        assert_close(traced(x, array), Layer()(x, array))


def test_segments_that_leave_compiled_code_are_as_any_others():
    ids = IDS.clone()
    make = torch.compile(lambda a: dt.Segments.from_ids(a), backend="aot_eager", fullgraph=True)
    segments = make(ids)
    ids.zero_()
    assert_close(dt.segment_reduce(X, segments=segments), dt.segment_reduce(X, ids=IDS))
    assert pickle.loads(pickle.dumps(segments)).lengths.tolist() == [2, 0, 3, 1]
    with pytest.raises(IndexError, match=r"ids\[1\] is -2"):
        dt.segment_reduce(X, segments=make(IDS - 2))


def test_compiled_code_may_read_segments():
    def lengths(ids):
        return dt.Segments.from_ids(ids).lengths.tolist()

    assert torch.compile(lengths, backend="aot_eager")(IDS) == [2, 0, 3, 1]
