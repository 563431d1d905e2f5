"""Sound files of each kind that Demitasse reads. To add a kind, write its function and list it."""

import struct
import tempfile
import warnings
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
from caffe2.proto import caffe2_pb2
from caffe2.python import core, workspace
from google.protobuf import text_format

import demitasse as dm
from demitasse.ir.interpreter import using
from demitasse.ir.source import trace
from demitasse.ir.tracer import Tracer
from demitasse.runtime.evaluator import EVALUATOR
from tests.formats.caffe2.caffe2_cases import CASES
from tests.formats.caffe2.caffe2_programs import layers
from tests.formats.caffe2.caffe2_training import TRAININGS, checkpoint
from tests.formats.caffe2.test_caffe2_checkpoints import THEIRS, records
from tests.formats.onnx.onnx_models import floats, parsed
from tests.formats.onnx.test_onnx_backend import as_array, is_in_scope
from tests.ops.records import FLOATS, pick


class File(NamedTuple):
    #: Its bytes, or messages that `encode` turns into them.
    content: bytes | list
    encode: Callable | None = None


class Sample(NamedTuple):
    name: str
    files: dict[str, File]
    #: Reads the files from a folder and uses them, and gives the results.
    use: Callable[[Path], object]
    #: Checksums cover it, so damage must be refused or leave the results as they were.
    is_sealed: bool = False
    #: Gives the results of `use` by another way, to a tolerance, or None if it cannot.
    second_opinion: Callable[[Path], object] | None = None
    #: Its errors must say which file is at fault.
    names_file: bool = True


def _binary(message):
    return message.SerializePartialToString()


def _text(message):
    return text_format.MessageToBytes(message)


def _run(feeds, folder):
    model = dm.load(folder)
    return model.run({name: x for name, x in feeds.items() if name in model.inputs})


def _unoptimised(feeds, folder):
    """Step by step, with none of a model's passes and none of its memory plan."""
    model = dm.load(folder)
    given = model._feeds({name: x for name, x in feeds.items() if name in model.inputs})
    with using(Tracer(EVALUATOR)) as tracer:
        feeds = {name: tracer.input(x.shape, x.dtype, x) for name, x in given.items()}
        values = trace(model._graph, feeds, [*model.outputs])
    results = dict(zip(model.outputs, map(tracer.compute, values), strict=True))
    # The passes move roundings and overflows, which extreme values would show.
    floating = [x for x in tracer._examples.values() if x.dtype in FLOATS]
    with np.errstate(invalid="ignore"):
        return results if all((np.abs(x.astype(float)) < 1e4).all() for x in floating) else None


def _model(name, files, feeds):
    return Sample(name, files, partial(_run, feeds), False, partial(_unoptimised, feeds))


# ONNX

_NET = """g (float[N,4,6,6] x, int64[M] ids) => (float[] y, float[] bags) {
    c = Conv<pads=[1,1,1,1]>(x, w, b) n = BatchNormalization(c, b, b, b, v) r = Relu(n)
    d = Conv<group=4, pads=[1,1,1,1], dilations=[1,1]>(r, deep) s = Add(d, x)
    u = ConvTranspose<strides=[1,1], pads=[1,1,1,1]>(s, w) j = Concat<axis=1>(s, u)
    p = MaxPool<kernel_shape=[2,2], strides=[2,2]>(j) a = AveragePool<kernel_shape=[3,3]>(p)
    f = Reshape(a, shape) g = Gemm<transB=1>(f, dense, b) y = Softmax<axis=1>(g)
    rows = Gather<axis=0>(dense, ids) bags = ReduceSum<keepdims=0>(rows, axes) }"""


def onnx_net(rng):
    weights = {"w": floats(4, 4, 3, 3), "deep": floats(4, 1, 3, 3), "dense": floats(4, 8)}
    weights |= {"b": floats(4), "v": floats(4) ** 2 + 1, "shape": [0, -1], "axes": [0]}
    model, files = parsed(_NET, **weights), {}
    if rng.random() < 0.3:
        files["data"] = File((tensor := model.graph.initializer[0]).raw_data)
        onnx.external_data_helper.set_external_data(tensor, "data", 0, len(tensor.raw_data))
        tensor.ClearField("raw_data")
    feeds = {"x": floats(2, 4, 6, 6), "ids": np.int64([3, 0, 3])}
    return _model("a net", files | {"net.onnx": File([model], _binary)}, feeds)


def _has_only_tensors(graph):
    return all(each.type.HasField("tensor_type") for each in (*graph.input, *graph.output))


@cache
def _onnx_cases():
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        from onnx.backend.test.loader import load_model_tests

        cases = load_model_tests(kind="node")
    cases = [x for x in cases if is_in_scope(x.model) and len(x.model.graph.node) < 20]
    cases = [x for x in cases if _has_only_tensors(x.model.graph)]
    return [x for x in cases if sum(as_array(y).size for y in x.data_sets[0][0]) < 10_000]


def onnx_operator(rng):
    """One of ONNX's own cases. Some inputs become weights, so that damage reaches their values."""
    case = pick(rng, _onnx_cases())
    model, feeds = onnx.ModelProto.FromString(_binary(case.model)), {}
    for info, given in zip(model.graph.input, case.data_sets[0][0], strict=True):
        x = feeds[info.name] = as_array(given)
        if x.size and rng.random() < (0.8 if x.dtype.kind == "i" or x.size < 5 else 0.3):
            is_raw = x.dtype.kind not in "iuf"
            kind = info.type.tensor_type.elem_type
            listed = None if is_raw else onnx.helper.make_tensor(info.name, kind, x.shape, x)
            model.graph.initializer.append(listed or onnx.numpy_helper.from_array(x, info.name))
    for info in *model.graph.input, *model.graph.output:  # Or most damage would only be here.
        info.type.tensor_type.ClearField("shape")
    return _model(case.name, {"net.onnx": File([model], _binary)}, feeds)


# Caffe2


@cache
def _caffe2_models():
    """Each has its nets, and what to feed them."""
    init, net = layers()
    models = {"layers": (init, net, {"data": floats(2, 3, 6, 6)}, "scores")}
    for name in "digits", "recommender", "reverser", "gru", "attention 0":
        model, batches = TRAININGS[name]()
        models[name] = model.param_init_net, model.net, next(iter(batches)), "loss"
    return models


def _caffe2_nets(rng):
    name = pick(rng, list(_caffe2_models()))
    *nets, feeds, output = _caffe2_models()[name]
    init, net = (caffe2_pb2.NetDef.FromString(_binary(each.Proto())) for each in nets)
    del net.op[1 + next(n for n, op in enumerate(net.op) if output in op.output) :]
    net.external_output[:] = [output]
    read = {blob for op in net.op for blob in op.input}
    for number in reversed(range(len(init.op))):
        if read.isdisjoint(init.op[number].output):
            del init.op[number]
    net.external_input[:] = [blob for blob in net.external_input if blob in read]
    return name, init, net, feeds


def _caffe2_operator(rng):
    case = CASES[name := pick(rng, [x for x in CASES if CASES[x].inputs])]
    op = core.CreateOperator(case.kind, case.names, case.outputs, **case.arguments)
    net = caffe2_pb2.NetDef(op=[op], external_input=case.names, external_output=case.outputs)
    return name, None, net, dict(zip(case.names, case.inputs, strict=True))


def _files(init, net, suffix, encode):
    nets = {"predict": net} | ({"init": init} if init else {})
    for each in nets.values():
        for op in each.op:
            op.ClearField("debug_info")
    return {f"{role}_net.{suffix}": File([each], encode) for role, each in nets.items()}


def _caffe2(draw, rng):
    name, init, net, feeds = draw(rng)
    form = pick(rng, [("pb", _binary), ("pbtxt", _text)])
    return _model(name, _files(init, net, *form), feeds)


def caffe2_program(rng):
    """The bytes of nets, as a program hands them to a workspace or a `Predictor`."""
    name, init, net, feeds = _caffe2_nets(rng)
    output, is_predictor = net.external_output[0], rng.random() < 0.4

    def use(folder):
        init, net = ((folder / f"{role}_net.pb").read_bytes() for role in ("init", "predict"))
        workspace.ResetWorkspace()
        if is_predictor:
            return workspace.Predictor(init, net).run(feeds)
        workspace.RunNetOnce(init)
        workspace.blobs.update(feeds)
        workspace.RunNetOnce(net)
        return workspace.FetchBlob(output)

    return Sample(name, _files(init, net, "pb", _binary), use, names_file=False)


# Checkpoints


def _loaded(folder):
    workspace.ResetWorkspace()
    place = {"db": str(folder / "saved"), "db_type": "minidb", "absolute_path": 1}
    workspace.RunOperatorOnce(core.CreateOperator("Load", [], [], load_all=1, **place))
    return {name: workspace.FetchBlob(name) for name in workspace.Blobs()}


def our_checkpoint(rng):
    return Sample("ours", {"saved": File(checkpoint())}, _loaded, is_sealed=True)


def caffe2_checkpoint(rng):
    """It has no checksums, so damage reaches the messages within."""
    found = records(THEIRS)

    def encode(*messages):
        pairs = zip(found, map(_binary, messages), strict=True)
        return b"".join(struct.pack("<ii", len(k), len(v)) + k + v for k, v in pairs)

    return Sample("Caffe2's", {"saved": File(list(found.values()), encode)}, _loaded)


def sharded_table(rng):
    from demitasse.distributed import ShardedTable

    table = ShardedTable.from_seed((5, 3), 0, dtype=pick(rng, FLOATS))
    bags, pullback = table.vjp([[1, 4]], "sum")
    table.update(pullback(bags)["table"], pick(rng, dm.optim.__all__), lr=0.1)
    with tempfile.TemporaryDirectory() as name:
        table.save(name)
        paths = [path for path in sorted(Path(name).rglob("*.*")) if path.stat().st_size]
        files = {str(path.relative_to(name)): File(path.read_bytes()) for path in paths}

    def use(folder):
        loaded = ShardedTable.load(folder)
        return [loaded.to_array(), *loaded.state.values()]

    return Sample(table.optimizer, files, use, is_sealed=True)


#: By name, a function that draws a `Sample`, and its share of the trials.
KINDS = {
    "ONNX net": (onnx_net, 2),
    "ONNX operator": (onnx_operator, 6),
    "Caffe2 net": (partial(_caffe2, _caffe2_nets), 2),
    "Caffe2 operator": (partial(_caffe2, _caffe2_operator), 2),
    "Caffe2 program": (caffe2_program, 2),
    "checkpoint": (our_checkpoint, 1),
    "unsealed checkpoint": (caffe2_checkpoint, 1),
    "sharded table": (sharded_table, 2),
}
