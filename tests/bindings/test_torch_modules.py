"""`EmbeddingBag` against PyTorch's."""

import copy
import pickle

import pytest
import torch

import demitasse as dm
import demitasse.torch as dt
from tests.ops import reference
from tests.support.tensors import assert_same, gradients, upstream

INDICES, STARTS = torch.tensor([1, 2, 4, 5, 4, 3, 2, 9]), torch.tensor([0, 3, 3, 7])
OPTIONS = [
    {},
    {"mode": "sum"},
    {"mode": "max"},
    {"padding_idx": 4},
    {"mode": "max", "padding_idx": -1},
    {"mode": "sum", "include_last_offset": True},
    {"max_norm": 0.7, "norm_type": 1.0},
    {"mode": "sum", "sparse": True},
    {"dtype": torch.float64},
]


def pair(**options):
    theirs, ours = torch.nn.EmbeddingBag(10, 3, **options), dt.EmbeddingBag(10, 3, **options)
    ours.load_state_dict(theirs.state_dict())
    return ours, theirs


def outcome(module, *inputs):
    result = module(*inputs)
    slopes = gradients(result, [module.weight, *inputs])
    return result, [x.to_dense() for x in slopes], slopes[0].is_sparse, module.state_dict()


@pytest.mark.parametrize("form", ["starts", "int32", "rectangle", "jagged"])
@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_it_does_what_pytorchs_does(options, form):
    offsets = torch.cat([STARTS, torch.tensor([8])])
    starts = offsets if options.get("include_last_offset") else STARTS
    inputs = {
        "starts": [INDICES, starts],
        "int32": [INDICES.int(), starts.int()],
        "rectangle": [INDICES.reshape(2, 4), None],
        "jagged": [torch.nested.nested_tensor_from_jagged(INDICES, offsets), None],
    }[form]
    if form == "jagged":
        options = options | {"include_last_offset": True}
    elif options.get("mode") == "sum":
        inputs.append(upstream(inputs[0].float()).requires_grad_())
    ours, theirs = pair(**options)
    if form == "rectangle":  # It has no offsets, but PyTorch 2.9 would drop its last bag.
        theirs.include_last_offset = False
    torch.testing.assert_close(outcome(ours, *inputs), outcome(theirs, *inputs))


@pytest.mark.parametrize("sparse", [False, True])
def test_scale_grad_by_freq(sparse):
    """`torch.nn.Embedding` is the reference, as PyTorch's bags count some rows wrongly."""
    ours = dt.EmbeddingBag(10, 3, mode="sum", scale_grad_by_freq=True, sparse=sparse)
    bags = INDICES.reshape(2, 4)
    expected = torch.nn.functional.embedding(bags, ours.weight, scale_grad_by_freq=True).sum(1)
    (got,) = gradients(ours(bags), ours.weight)
    assert got.is_sparse == sparse
    torch.testing.assert_close(got.to_dense(), gradients(expected, ours.weight)[0])


@pytest.mark.parametrize("mode", reference.REDUCERS)
def test_every_reducer(mode):
    module = dt.EmbeddingBag(10, 3, mode=mode)
    expected = dm.embedding_bag(module.weight.detach(), INDICES, mode, lengths=[3, 0, 4, 1])
    assert_same(module(INDICES, STARTS), expected)


@pytest.mark.parametrize("optimizer", [torch.optim.SGD, torch.optim.SparseAdam])
def test_pytorchs_optimizers_take_the_sparse_gradient(optimizer):
    modules = pair(sparse=True)
    for module in modules:
        stepper = optimizer(module.parameters(), 0.1)
        for _ in range(3):
            stepper.zero_grad()
            (module(INDICES, STARTS).square().sum() + module(INDICES[None]).sum()).backward()
            stepper.step()
    torch.testing.assert_close(*(module.weight for module in modules))


def test_pretrained_copied_and_pickled():
    module = dt.EmbeddingBag.from_pretrained(torch.eye(10), mode="logsumexp")
    stored = pickle.dumps(module)
    assert b"demitasse.torch." not in stored
    for each in copy.deepcopy(module), pickle.loads(stored):
        assert type(each) is dt.EmbeddingBag
        assert not each.weight.requires_grad
        assert_same(each(INDICES, STARTS), module(INDICES, STARTS))


# PyTorch's compiler warns of its own way of tracing any autograd function.
@pytest.mark.filterwarnings("ignore:.*should not be instantiated:DeprecationWarning")
@pytest.mark.parametrize("options", [{"mode": "max"}, {"scale_grad_by_freq": True}], ids=str)
def test_it_compiles(options):
    module = dt.EmbeddingBag(10, 3, **options)
    compiled = torch.compile(module, fullgraph=True, backend="aot_eager")
    got, expected = compiled(INDICES, STARTS), module(INDICES, STARTS)
    assert_same(*([x, gradients(x, module.weight)] for x in (got, expected)))


def test_a_batch_of_no_bags():
    ours, theirs = pair()
    assert_same(ours(INDICES[:0], STARTS[:0]), theirs(INDICES[:0], STARTS[:0]))


@pytest.mark.parametrize(
    ("inputs", "text"),
    [
        ([INDICES], "offsets is None"),
        ([INDICES[None], STARTS], "offsets is given"),
        ([INDICES, STARTS + 1], r"offsets\[0\] is 1"),
        ([INDICES, STARTS * 2], "offsets"),
        ([INDICES + 1, STARTS], r"\[7\] is 10"),
        ([INDICES - 2, STARTS], r"\[0\] is -1"),
        ([INDICES.to("meta"), STARTS], "is on meta"),
    ],
)
@pytest.mark.parametrize("max_norm", [None, 9.0])
def test_bad_input(inputs, text, max_norm):
    with pytest.raises(dm.Error, match=text):
        dt.EmbeddingBag(10, 3, max_norm=max_norm)(*inputs)


def test_a_bad_mode_is_refused_at_once():
    with pytest.raises(ValueError, match="EmbeddingBag: mode is 'median'"):
        dt.EmbeddingBag(10, 3, mode="median")
