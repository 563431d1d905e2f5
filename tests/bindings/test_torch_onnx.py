"""Export to ONNX by both of PyTorch's exporters. The files run in ONNX Runtime."""

import io
import os
from itertools import product

import numpy as np
import onnxruntime
import pytest
import torch
from torch.testing import assert_close

import demitasse as dm
import demitasse.torch as dt
from demitasse.torch import library, plain, scatter
from tests.support.calls import OPERATORS, drawn, example
from tests.support.tensors import flat, tensors

pytestmark = pytest.mark.filterwarnings("ignore")
EXPORTED = [x for x in OPERATORS if x not in ("quantize_rows", "non_max_suppression")]
EXPORTERS = pytest.mark.parametrize("dynamo", [False, True])


class Model(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return tuple(flat(self.function(*inputs)))


def exported(model, inputs, dynamo, varying=()):
    """A function that runs the file. `varying` has the axes of each input whose size may change."""
    names, file = [f"x{number}" for number in range(len(inputs))], io.BytesIO()
    if dynamo and varying and torch.__version__ < "2.10":
        pytest.skip("PyTorch 2.9 cannot export any model whose *inputs have dynamic shapes")
    if dynamo:
        shapes = tuple(dict.fromkeys(axes, torch.export.Dim.DYNAMIC) for axes in varying)
        options = {"dynamic_shapes": (shapes,) if shapes else None, "verbose": False}
        program = torch.onnx.export(model, inputs, input_names=names, **options)
        file.write(program.model_proto.SerializeToString())
    else:
        axes = dict(zip(names, map(list, varying), strict=False))
        torch.onnx.export(model, inputs, file, input_names=names, dynamic_axes=axes, dynamo=False)
    session = onnxruntime.InferenceSession(file.getvalue())

    def run(*given):
        feeds = {x.name: given[int(x.name[1:])].numpy() for x in session.get_inputs()}
        return tuple(map(torch.from_numpy, session.run(None, feeds)))

    return run


def check(function, first, second, dynamo, varying=()):
    model = Model(function).eval()
    run = exported(model, first, dynamo, varying)
    for inputs in first, second:
        assert_close(run(*inputs), model(*inputs), atol=1e-4, rtol=1e-4, equal_nan=True)


def in_float32(name):
    """An operator's example, as a function of its tensors; and those."""
    given = tensors(example(name))
    given.pop("cell_clip", None)

    def function(*inputs):
        rest = iter(inputs)

        def replaced(x):
            return (
                [*map(replaced, x)] if type(x) is list else next(rest) if torch.is_tensor(x) else x
            )

        return getattr(dt, name)(**{key: replaced(x) for key, x in given.items()})

    return function, tuple(x.float() if x.is_floating_point() else x for x in flat(given))


#: The newer exporter takes seconds for each, so the seed chooses its share.
SHARE = EXPORTED[int(os.environ.get("DEMITASSE_TEST_SEED", "0")) % 12 :: 12]


@pytest.mark.parametrize(("name", "dynamo"), [*product(EXPORTED, [False]), *product(SHARE, [True])])
def test_each_operator(name, dynamo):
    function, inputs = in_float32(name)
    others = [x * 0.75 if x.is_floating_point() else x for x in inputs]
    check(function, inputs, others, dynamo)


@pytest.mark.parametrize("name", sorted({*EXPORTED} - {"lstm", "gru"}))
def test_the_plain_forms_of_random_calls(name, monkeypatch):
    for seed in range(2):
        given = tensors(drawn(name, np.float64, seed))
        if not all(x.numel() for x in flat(given)):
            continue
        expected = flat(getattr(dt, name)(**given))
        if not expected or not expected[0].numel():
            continue
        with monkeypatch.context() as patch:
            patch.setattr(library.devices, "compute", plain.results_of)
            patch.setattr(library.state, "is_unwatched", lambda: False)
            found = flat(getattr(dt, name)(**given))
        assert_close(found, expected, equal_nan=True)


FEW = "scatter_mean", "scatter_softmax", "segment_max_csr"


def graph(edges, nodes):
    generator = torch.Generator().manual_seed(edges)
    ids = torch.randint(nodes, [edges], generator=generator)
    offsets = torch.cat([ids.new_zeros(1), ids.bincount().cumsum(0)])
    return torch.randn(edges, 3, generator=generator), ids, offsets


@EXPORTERS
def test_the_stand_in_at_other_sizes(dynamo):
    def function(x, ids, offsets):
        count, ordered, results = offsets.size(0) + 1, ids.sort()[0], []
        for name in FEW if dynamo else scatter.__all__:
            op = getattr(scatter, name)
            if name.startswith("scatter"):
                results.append(op(x, ids, 0, dim_size=count))
            elif name.startswith("segment"):
                results.append(op(x, offsets) if name.endswith("csr") else op(x, ordered))
        sums, whole = scatter.segment_csr(x, offsets), torch.stack([ids, ordered, ids], 1)
        results += scatter.gather_csr(sums, offsets), scatter.gather_coo(sums, ordered)
        return results, scatter.scatter_max(x, whole, 0), scatter.scatter_add(x, ids, 0, x.clone())

    check(function, graph(9, 4), graph(20, 12), dynamo, [[0]] * 3)


@EXPORTERS
def test_bags_and_segments_at_other_sizes(dynamo):
    bags = [dt.EmbeddingBag(12, 9, mode=x, padding_idx=1) for x in ("sum", "mean", "max")]
    tables = [dt.quantize_rows(bags[0].weight.detach(), bits=bits) for bits in (4, 8, 2)]

    count = 1 if dynamo else 3

    class Bags(torch.nn.ModuleList):
        def forward(self, x, ids, offsets):
            results = [bag(ids, offsets[:-1]) for bag in self]
            results += [dt.embedding_bag(t, ids, "sum", offsets=offsets) for t in tables[:count]]
            segments = dt.Segments.from_ids(ids, ignore_id=2)
            results += dt.segment_top_k(x, 2, segments=segments)
            return results, self[0](ids[None], None, x[None, :, 0])

    check(Bags(bags), graph(9, 4), graph(20, 12), dynamo, [[0]] * 3)


@EXPORTERS
def test_images_at_other_sizes(dynamo):
    weight = torch.randn(2, 2, 3, 3)

    def function(x):
        return [
            dt.conv(x, weight, stride=2, padding="same"),
            dt.conv_transpose(x, weight, stride=2, padding="same"),
            dt.max_pool(x, 3, stride=2, ceil_mode=True, return_indices=True),
            dt.avg_pool(x, 3, stride=2, padding=1, ceil_mode=True),
            dt.resize(x, factor=0.6, mode="cubic", antialias=True),
            dt.resize(x[..., 1:], (x.size(2) * 2, 5), mode="linear"),
            dt.col2im(dt.im2col(x, 2), x.shape[2:]),
            dt.group_norm(dt.pad(x, [(0, 0), (0, 0), (2, 1), (0, 3)], "reflect"), 2),
            dt.reduce_back(x, "std", num_dims=2),
        ]

    first, second = torch.randn(2, 2, 9, 8), torch.randn(3, 2, 12, 11)
    check(function, (first,), (second,), dynamo, [[0, 2, 3]])


@EXPORTERS
def test_sequences_of_other_lengths(dynamo):
    lstm, gru = ([torch.randn(2, n * 4, size) for size in (3, 4)] for n in (4, 3))
    holes = torch.randn(2, 3, 4)

    def function(x, lengths):
        options = {"lengths": lengths, "direction": "bidirectional"}
        h0 = x.new_ones((2, x.size(1), 4))
        return dt.lstm(x, *lstm, peepholes=holes, **options), dt.gru(x, *gru, h0=h0, **options)

    first = torch.randn(5, 2, 3), torch.tensor([5, 2])
    second = torch.randn(7, 3, 3), torch.tensor([3, 0, 6])
    check(function, first, second, dynamo, [[0, 1], [0]])


def test_results_that_are_not_used():
    gru = [torch.randn(12, size) for size in (3, 4)]

    def function(x, ids, offsets):
        dt.gru(x[:, None], *gru)
        return scatter.scatter_max(x, ids, 0)[0], scatter.segment_min_csr(x, offsets)[1]

    check(function, graph(9, 4), graph(20, 12), False, [[0]] * 3)


def test_a_program_that_was_exported_before():
    model, inputs = Model(lambda x, ids: scatter.scatter_mean(x, ids, 0, None, 5)), graph(9, 4)[:2]
    run = exported(torch.export.export(model, inputs), inputs, dynamo=True)
    assert_close(run(*inputs), model(*inputs))


def test_what_onnx_lacks_is_named():
    with pytest.raises(dm.Error, match="quantize_rows: it cannot be exported to ONNX"):
        exported(Model(dt.quantize_rows), (torch.ones(2, 3),), dynamo=False)
