"""Nodes whose row count changes at every run: they keep their graphs, and their bits."""

import re
import runpy
import subprocess
import sys

import numpy as np
import pytest
from caffe2.python import brew, core, model_helper, optimizer, rnn_cell, workspace
from caffe2.python.predictor import mobile_exporter
from numpy.random import RandomState

import demitasse as dm
from demitasse.caffe2.runtime.nets import CreatedNet
from demitasse.caffe2.runtime.schema import schemas
from demitasse.runtime import counters
from tests.formats.caffe2.caffe2_training import EXAMPLES

KINDS = "SparseLengths|Lengths(Sum|Mean|Max|Weighted|Indices)|Gather$|Scatter"
#: Those that have a row for each index.
PER_ROW = sorted(
    name
    for name, schema in schemas().items()
    if "Positional" not in name
    and ({"indices", "param"} <= {*schema.inputs.names} or re.match(KINDS, name))
)
TABLE, BAGS = 50, 6


def operator_of(kind):
    """Its blobs have the names of the schema."""
    schema = schemas()[kind]
    inputs = [x for x in schema.inputs.spelling if "?" not in x]
    inputs = " ".join(inputs).replace("pairs...", "slices lr").split()
    outputs = [x for x in schema.outputs.spelling if "?" not in x] if "Lookup" in kind else None
    return core.CreateOperator(kind, inputs, outputs or schema.outputs.names)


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
    given |= {"nz": floats(TABLE, width, 2), "b": floats(1), "total": floats(1)}
    given |= {"places": np.arange(TABLE, dtype=np.int32) - 1, "scale_bias": floats(TABLE, 2)}
    given |= {"codes": random.integers(0, 256, (TABLE, width), np.uint8)}
    given["last_seen"] = np.zeros(TABLE, np.int64)
    if kind == "Scatter":
        given |= {
            "indices": random.integers(0, width, (TABLE, rows)),
            "updates": floats(TABLE, rows),
        }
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


def run_afresh(net):
    """A new net is traced for its exact shapes."""
    CreatedNet(net.Proto(), workspace.C.Workspace.current).run()


def work():
    return counters.traces, counters.plans, counters.leaks


def assert_as_exact(net, given):
    names, found = [name for op in net.Proto().op for name in [*op.input, *op.output]], []
    for run in workspace.RunNet, run_afresh:
        workspace.blobs.update(given)
        run(net)
        found.append([(x.shape, x.dtype, x.tobytes()) for x in map(workspace.FetchBlob, names)])
    assert found[0] == found[1]


@pytest.mark.parametrize("width", [1, 20])
@pytest.mark.parametrize("kind", PER_ROW)
def test_many_row_counts_share_a_graph_and_keep_their_bits(kind, width):
    net = created(operator_of(kind))
    for rows in 1030, 1029, 1025, 1088:
        assert_as_exact(net, inputs_of(kind, rows, width))
    later = [inputs_of(kind, rows, width) for rows in (1051, 1087, 1026, 1030)]
    before = work()
    for given in later:
        workspace.blobs.update(given)
        workspace.RunNet(net)
    assert work() == before
    for rows in 1051, 1, 0, 7, 8:
        assert_as_exact(net, inputs_of(kind, rows, width))
    assert counters.leaks == before[-1]


@pytest.mark.parametrize("update", ["SparseAdagrad", "SparseMomentumSGDUpdate"])
def test_a_gradient_feeds_an_update(update):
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


def assert_trains_as_exact_without_tracing(model, batches, warm_up, run=workspace.RunNet):
    model.param_init_net.set_rand_seed(0)
    found, counts = [], []
    for each in run, run_afresh:
        workspace.ResetWorkspace()
        workspace.RunNetOnce(model.param_init_net)
        workspace.CreateNet(model.net, input_blobs=list(batches[0]))
        for number, batch in enumerate(batches):
            if number == warm_up:
                before = work()
            workspace.blobs.update(batch)
            each(model.net)
        counts.append(np.subtract(work(), before).tolist())
        found.append({name: workspace.FetchBlob(name) for name in workspace.Blobs()})
    assert counts[0] == [0, 0, 0] != counts[1]
    np.testing.assert_equal(*found)


@pytest.mark.parametrize("run", [workspace.RunNet, workspace.RunNetOnce])
def test_the_recommender_trains_on_new_bags_and_batches_without_tracing(run):
    script, random = runpy.run_path(str(EXAMPLES / "caffe2_recommender.py")), RandomState(0)
    sizes = [301, 333, 320, 336, 344, 701, 704, *range(302, 700, 37)]
    batches = [next(script["batches"](random, size)) for size in sizes]
    assert len({len(batch["items0"]) for batch in batches[7:]}) > 5
    assert_trains_as_exact_without_tracing(script["build"]()[0], batches, 7, run)


def test_an_lstm_trains_on_new_lengths_without_tracing():
    model, random = model_helper.ModelHelper(), np.random.default_rng(0)
    states = [model.param_init_net.ConstantFill([], name, shape=[5]) for name in "hc"]
    y = rnn_cell.LSTM(model, brew.fc(model, "x", "x2", 3, 3, axis=2), "n", states, 3, 5, "lstm")[0]
    model.AddGradientOperators([model.ReversePackedSegs([y, "n"]).Sqr().AveragedLoss()])
    optimizer.build_adam(model, 0.1)
    batches = [
        {"x": random.random((steps, 4, 3), "f"), "n": random.integers(1, steps, 4, "i")}
        for steps in [*range(17, 25), 32, *range(31, 24, -1)]
    ]
    assert_trains_as_exact_without_tracing(model, batches, 9)


def test_a_loaded_net_takes_new_batches_and_images_without_tracing(tmp_path):
    model, random = model_helper.ModelHelper(init_params=True), np.random.default_rng(0)
    x = brew.relu(model, brew.conv(model, "x", "a", 3, 8, 3, pad=1), "a")
    x = brew.spatial_bn(model, x, "b", 8, is_test=True)
    x = brew.max_pool(model, x, "c", kernel=3, stride=2, legacy_pad=3)
    x = brew.concat(model, [x, brew.conv(model, x, "d", 8, 8, 1)], "e")
    x = model.AveragePool(x, "f", global_pooling=1)
    x = model.Reshape([x, model.Shape(model.Flatten(x))], ["g", "old"])[0]
    model.net.AddExternalOutput(brew.softmax(model, brew.fc(model, x, "h", 16, 4), "y"))
    workspace.RunNetOnce(model.param_init_net)
    nets = mobile_exporter.Export(workspace, model.net, model.GetAllParams())
    paths = [tmp_path / "init_net.pb", tmp_path / "predict_net.pb"]
    for path, net in zip(paths, nets, strict=True):
        path.write_bytes(net.SerializeToString())
    loaded, predictor = dm.load(*paths[::-1]), workspace.Predictor(*nets)
    sizes = [(2, 20, 21), (3, 23, 20), (6, 30, 31), (4, 21, 30), (2, 31, 24), (6, 22, 22)]
    sizes += [(5, 25, 23), (3, 22, 29), (4, 28, 26), (5, 29, 21)]
    images = [random.random((batch, 3, *image), "f") for batch, *image in sizes]
    for run in lambda x: loaded.run({"x": x})["y"], lambda x: predictor.run({"x": x})[0]:
        found, before = [*map(run, images[:6])], work()
        found += map(run, images[6:])
        assert work() == before
        for x, y in zip(images, found, strict=True):
            workspace.FeedBlob("x", x)
            workspace.RunNetOnce(model.net)
            np.testing.assert_allclose(y, workspace.FetchBlob("y"), 1e-4)
    assert predictor._model is not None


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
def test_each_kind_of_bag_and_optimizer_trains_without_tracing(builder, options):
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
    given = [inputs_of("", rows, 4) for rows in [1030, 1029, 1088, 1040, *range(1025, 2000, 97)]]
    batches = [{name: x[name] for name in ("indices", "lengths", "weights")} for x in given]
    assert_trains_as_exact_without_tracing(model, batches, 4)


GROWTH = """
import gc, itertools, tracemalloc
import numpy as np
import demitasse.caffe2
demitasse.caffe2.install()
from caffe2_recommender import batches, build, workspace
model, random = build()[0], np.random.RandomState(0)
stream = (next(batches(random, size)) for size in itertools.cycle(range(301, 332)))
workspace.RunNetOnce(model.param_init_net)
workspace.CreateNet(model.net, input_blobs=list(last := next(stream)))
for span in [[*itertools.islice(stream, steps), last] for steps in (62, 20, 1000)]:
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
