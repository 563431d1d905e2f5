"""Nodes whose row count changes at every run: they pad their inputs, and keep their bits."""

import itertools
import runpy
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
from caffe2.python import core, model_helper, optimizer, workspace

from demitasse.caffe2.runtime.nodes import NetOperator
from demitasse.caffe2.runtime.schema import schemas
from tests.formats.caffe2.caffe2_training import EXAMPLES

PADDED = sorted(name for name, schema in schemas().items() if schema.per_row)
TABLE, BAGS = 50, 6


def operator_of(kind):
    """Its blobs have the names of the schema."""
    schema = schemas()[kind]
    inputs = [x for x in schema.inputs.spelling if "?" not in x]
    inputs = " ".join(inputs).replace("pairs...", "slices lr").split()
    return core.CreateOperator(kind, inputs, schema.outputs.names)


def inputs_of(kind, rows, width):
    random = np.random.default_rng(rows)

    def floats(*shape):
        return random.uniform(0.5, 1, shape).astype(np.float32)

    lengths = np.bincount(random.integers(1, BAGS, rows), minlength=BAGS).astype(np.int32)
    given = {name: floats(TABLE, width) for name in ("param", "moment1", "squares", "steps")}
    for name in "moment", "moment2":
        given[name] = floats(TABLE) if kind.startswith("RowWise") else floats(TABLE, width)
    given |= {"lengths": lengths, "indices": random.integers(0, TABLE, rows)}
    given |= {"data": floats(rows if kind.startswith("Lengths") else TABLE, width)}
    given |= {"grad": floats(BAGS if "Fused" in kind else rows, width), "weights": floats(rows)}
    given |= {"y": floats(BAGS, width), "dy": floats(BAGS, width), "slices": floats(rows, width)}
    given |= {"lr": floats(1), "weight": np.float32([0.5]), "iter": np.int64([3])}
    given["nz"] = floats(TABLE, width, 2)
    if "BitRowwise" in kind:
        workspace.FeedBlob("table", floats(TABLE, 8 * width))
        bits = kind.partition("BitRowwise")[0][-1]
        quantize = f"FloatToFused{bits}BitRowwiseQuantized"
        workspace.RunOperatorOnce(core.CreateOperator(quantize, "table", "table"))
        given["data"] = workspace.FetchBlob("table")
    return given


def created(*ops):
    net = core.Net("ragged")
    net.Proto().op.extend(ops)
    workspace.CreateNet(net, input_blobs=[name for op in ops for name in op.input])
    return net


def assert_as_exact(net, given):
    """A net that is run once is always prepared for its exact shapes."""
    names, found = [name for op in net.Proto().op for name in [*op.input, *op.output]], []
    for run in workspace.RunNet, workspace.RunNetOnce:
        workspace.blobs.update(given)
        run(net)
        found.append([(x.shape, x.dtype, x.tobytes()) for x in map(workspace.FetchBlob, names)])
    assert found[0] == found[1]


@pytest.fixture
def traces(monkeypatch):
    """The nodes that were traced, once for each time."""
    seen, trace = [], NetOperator.trace
    monkeypatch.setattr(NetOperator, "trace", lambda self, *x: seen.append(self) or trace(self, *x))
    return seen


@pytest.mark.parametrize("width", [1, 20])
@pytest.mark.parametrize("kind", PADDED)
def test_many_row_counts_share_a_replay_and_keep_their_bits(kind, width, traces):
    net = created(operator_of(kind))
    for rows in 1030, 1029, 1025, 1088, 1051, 1087, 1026:
        assert_as_exact(net, inputs_of(kind, rows, width))
    assert max(map(traces.count, traces)) == 3
    for rows in 1, 0, 7, 8:
        assert_as_exact(net, inputs_of(kind, rows, width))


@pytest.mark.parametrize("update", ["SparseAdagrad", "SparseMomentumSGDUpdate"])
def test_a_padded_gradient_feeds_a_padded_update(update):
    inputs = ["dy", "lengths", "indices"]
    gradient = core.CreateOperator("SparseLengthsIndicesInGradientMeanGradient", inputs, "grad")
    net = created(gradient, operator_of(update))
    for rows in 40, 41, 42, 43, 20000, 20001, 45:
        assert_as_exact(net, inputs_of(update, rows, 4))


@pytest.mark.parametrize(
    ("kind", "change", "message"),
    [
        ("SparseAdagrad", {"indices": np.int64([0] * 12 + [TABLE])}, r"indices\[12\] is 50"),
        ("SparseAdagrad", {"grad": np.ones((14, 4), "f")}, r"grad has shape \(14, 4\)"),
        ("SparseAdagrad", {"lr": "text"}, "lr must be a tensor"),
        ("SparseLengthsSum", {"lengths": np.int32([5, 9])}, "add up to 14, but indices has 13"),
        ("SparseLengthsSum", {"lengths": np.int32([14, -1])}, r"lengths\[1\] is -1"),
        ("SparseLengthsSumGradient", {"lengths": np.int32([5, 9])}, r"dy has shape \(6, 4\)"),
        ("SparseAdagradFusedWithSparseLengthsSumGradient", {"indices": np.int64([0])}, "lengths"),
    ],
)
def test_an_error_speaks_of_the_given_shapes_and_changes_nothing(kind, change, message):
    net = created(operator_of(kind))
    for rows in 9, 10, 11, 12:
        assert_as_exact(net, inputs_of(kind, rows, 4))
    workspace.blobs.update(given := inputs_of(kind, 13, 4) | change)
    with pytest.raises(RuntimeError, match=message):
        workspace.RunNet(net)
    for name in "param", "moment":
        np.testing.assert_array_equal(workspace.FetchBlob(name), given[name])
    assert_as_exact(net, inputs_of(kind, 14, 4))


@pytest.mark.parametrize(
    ("data", "shape", "arguments"),
    [
        (np.arange(12.0).reshape(3, 4), (-1,), {"axis": 1}),
        (np.arange(12.0).reshape(3, 4), (-1, 2), {}),
        (np.zeros((0, 4)), (-1,), {}),
    ],
)
def test_other_gathers_keep_their_shapes(data, shape, arguments):
    net = created(core.CreateOperator("Gather", ["data", "indices"], "y", **arguments))
    for rows in range(2, 14, 2):
        assert_as_exact(net, {"data": data, "indices": np.arange(rows).reshape(shape) % 3})


def test_a_gradient_goes_by_the_lengths_even_if_the_indices_differ():
    kind = "SparseLengthsIndicesInGradientSumGradient"
    net = created(operator_of(kind))
    for rows in range(9, 15):
        assert_as_exact(net, inputs_of(kind, rows, 4) | {"indices": np.zeros(rows + 1, int)})


@pytest.mark.parametrize("kind", ["SparseLengthsSumGradient", "SparseAdagrad"])
def test_counts_that_wander_between_sizes_stop_being_traced(kind, traces):
    net = created(operator_of(kind))
    for rows in [*range(9, 40, 3), *range(39, 8, -1), *range(9, 40, 5)]:
        workspace.blobs.update(inputs_of(kind, rows, 4))
        workspace.RunNet(net)
    assert len(traces) == 2 + len([16, 24, 32, 40])


def test_a_count_that_repeats_by_chance_is_not_traced_again(traces):
    net = created(operator_of("SparseLengthsSum"))
    for rows in 9, 10, *[11] * 6, *[12] * 6:
        workspace.blobs.update(inputs_of("SparseLengthsSum", rows, 4))
        workspace.RunNet(net)
    assert len(traces) == 3


def test_a_count_that_has_settled_is_no_longer_padded(traces):
    net = created(operator_of("SparseLengthsSum"))
    for rows in 9, 10, *[11] * 30:
        workspace.blobs.update(inputs_of("SparseLengthsSum", rows, 4))
        workspace.RunNet(net)
    assert len(traces) == 4
    assert workspace.FetchBlob("y").shape == (BAGS, 4)


def assert_trains_as_exact_without_tracing(model, batches, traces):
    """The first 60 batches meet every range of counts."""
    model.param_init_net.set_rand_seed(0)
    found, counts = [], []
    for run in workspace.RunNet, workspace.RunNetOnce:
        workspace.ResetWorkspace()
        workspace.RunNetOnce(model.param_init_net)
        workspace.CreateNet(model.net, input_blobs=list(batches[0]))
        for number, batch in enumerate(batches):
            if number == 60:
                traces.clear()
            workspace.blobs.update(batch)
            run(model.net)
        counts.append(len(traces))
        found.append({name: workspace.FetchBlob(name) for name in workspace.Blobs()})
    assert counts[0] == 0 < counts[1]
    np.testing.assert_equal(*found)


def test_the_recommender_trains_on_ragged_bags_without_tracing(traces):
    script = runpy.run_path(str(EXAMPLES / "caffe2_recommender.py"))
    stream = partial(script["batches"], np.random.RandomState(0), size=6)
    batches = list(itertools.islice(stream(), 80))
    batches[2:6] = [next(stream(bags=(n, n + 1))) for n in range(1, 5)]
    assert len({len(batch["items0"]) for batch in batches[60:]}) > 5
    assert_trains_as_exact_without_tracing(script["build"]()[0], batches, traces)


@pytest.mark.parametrize(
    ("builder", "options"),
    [
        ("sgd", {}),
        ("sgd", {"momentum": 0.9}),
        ("adagrad", {"rowWise": True}),
        ("adam", {}),
        ("adadelta", {}),
    ],
)
def test_each_kind_of_bag_and_optimizer_trains_without_tracing(builder, options, traces):
    model = model_helper.ModelHelper()
    tables = [model.param_init_net.XavierFill([], name, shape=[TABLE, 4]) for name in "abc"]
    for table in tables:
        model.AddParameter(table)
    bags = [
        model.net.SparseLengthsMean([tables[0], "indices", "lengths"]),
        model.net.SparseLengthsWeightedSum([tables[1], "weights", "indices", "lengths"]),
        model.net.LengthsSum([model.net.Gather([tables[2], "indices"]), "lengths"]),
    ]
    model.AddGradientOperators([model.net.Sum(bags).Sqr().AveragedLoss()])
    getattr(optimizer, f"build_{builder}")(model, 0.1, **options)
    given = [inputs_of("", rows, 4) for rows in [*range(9, 129, 2), *range(10, 129, 6)]]
    batches = [{name: x[name] for name in ("indices", "lengths", "weights")} for x in given]
    assert_trains_as_exact_without_tracing(model, batches, traces)


GROWTH = """
import gc, itertools, tracemalloc
import numpy as np
import demitasse.caffe2
demitasse.caffe2.install()
from caffe2_recommender import batches, build, workspace
model, stream = build()[0], batches(np.random.RandomState(0), size=6)
every_size = [next(batches(np.random.RandomState(0), 6, bags=(n, n + 1))) for n in range(1, 5)]
workspace.RunNetOnce(model.param_init_net)
workspace.CreateNet(model.net, input_blobs=list(every_size[0]))
spans = [[*itertools.islice(stream, steps), *every_size] for steps in (20, 20, 1000)]
for span in spans:
    for batch in span:
        workspace.blobs.update(batch)
        workspace.RunNet(model.net)
    gc.collect()
    print(tracemalloc.get_traced_memory()[0])
    tracemalloc.start()
"""


def test_memory_is_flat_over_a_thousand_ragged_steps():
    command = [sys.executable, "-B", "-c", GROWTH]
    ended = subprocess.run(command, cwd=EXAMPLES, capture_output=True, check=True)
    _, before, after = map(int, ended.stdout.split())
    assert 0 < after < before + 16_000
