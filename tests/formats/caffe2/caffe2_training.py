"""Training runs whose losses must follow the real Caffe2's. Its Python 3.9 imports this too."""

import runpy
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from caffe2.python import brew, core, gru_cell, model_helper, optimizer, rnn_cell, workspace

EXAMPLES = Path(__file__).parents[3] / "examples"
SAVED = {
    "floats": np.float32([[1.5, 2, 3], [4, 5, 6]]),
    "halves": np.float16([1, -2]),
    "flags": np.array([True, False, True]),
    "words": np.array([b"a", b"", b"\xff#%"], object),
    "nothing": np.zeros((0, 3), np.int32),
    "number": np.array(2**40, np.int64),
    "text": b"note",
}


def _example(name):
    script = runpy.run_path(str(EXAMPLES / f"caffe2_{name}.py"))
    return script["build"]()[0], script["batches"](np.random.RandomState(0))


def _floats(random, **shapes):
    return {name: random.normal(size=shape).astype(np.float32) for name, shape in shapes.items()}


def _finished(model, output, batch):
    model.AddGradientOperators([model.AveragedLoss(model.Sqr(output, "squares"), "loss")])
    return model, [batch] * 10


def _optimized(name, *args, sparse=True, dense=True, ids=(1, 4, 1), **kwargs):
    model, x = model_helper.ModelHelper("model"), "x"
    if sparse:
        model.AddParameter(table := model.param_init_net.XavierFill([], "table", shape=[5, 4]))
        x = model.Gather([table, "ids"], "rows")
    batch = {**_floats(np.random.RandomState(0), x=(3, 4)), "ids": np.int32(ids)}
    result = _finished(model, brew.fc(model, x, "y", 4, 2) if dense else x, batch)
    getattr(optimizer, f"build_{name}")(model, *args, **kwargs)
    return result


def _recurrent(layer):
    """Every input is a parameter, so a wrong gradient of any shows in the next loss."""
    model = model_helper.ModelHelper("model")

    def param(name, *shape):
        model.AddParameter(blob := model.param_init_net.XavierFill([], name, shape=shape))
        return blob

    output = layer(model, param("x", 4, 2, 3), core.BlobReference("lengths"), param)
    result = _finished(model, output, {"lengths": np.int32([4, 2])})
    optimizer.build_sgd(model, 0.5)
    return result


def _layer(kind, count, size=5, **kwargs):
    def layer(model, x, lengths, param):
        states = [param(f"first{n}", *[(1, 2, 5), (5,)][n % 2]) for n in range(count)]
        return kind(model, x, lengths, states, 3, size, "layer", **kwargs)[0]

    return partial(_recurrent, layer)


def _attending(kind, model, x, lengths, param):
    states = param("first_h", 1, 2, 5), param("first_c", 5), param("first_a", 1, 2, 6)
    encoded = param("encoded", 4, 2, 6)
    outputs = rnn_cell.LSTMWithAttention(
        model, x, lengths, *states, 6, encoded, lengths, 3, 5, "decoder", attention_type=kind
    )
    return brew.concat(model, [outputs[0], outputs[4]], "both", axis=2)


TRAININGS = {
    **{name: partial(_example, name) for name in ("digits", "recommender", "reverser")},
    # Caffe2's norm is wrong if an index repeats, and its RAdam if a gradient is dense.
    "sgd": partial(
        _optimized, "sgd", 0.1, ids=(1, 4, 2), max_gradient_norm=0.3, allow_lr_injection=True
    ),
    "radam": partial(_optimized, "adam", 0.05, enableRAdam=True, dense=False),
    "momentum": partial(_optimized, "sgd", 0.1, momentum=0.9, sparse_dedup_aggregator="mean"),
    "lars": partial(_optimized, "sgd", 0.1, lars=0.5, sparse=False),
    "adagrad": partial(_optimized, "adagrad", 0.1, weight_decay=0.3),
    "rowwise adagrad": partial(_optimized, "adagrad", 0.1, rowWise=True, dense=False),
    "adam": partial(_optimized, "adam", 0.05),
    "rowwise adam": partial(_optimized, "adam", 0.05, rowWise=True, dense=False),
    "adadelta": partial(_optimized, "adadelta", 1.0),
    "wngrad": partial(_optimized, "wngrad", 10.0),
    "storm": partial(_optimized, "storm", 0.1),
    "ftrl": partial(
        _optimized, "ftrl", engine=None, alpha=0.5, beta=1.0, lambda1=0.01, lambda2=0.0
    ),
    "gftrl": partial(
        _optimized, "gftrl", alpha=0.5, beta=1.0, lambda1=0.01, lambda2=0.0, sparse=False
    ),
    "yellowfin": partial(_optimized, "yellowfin", 0.1, beta=0.8, curv_win_width=3, sparse=False),
    "decay adagrad": partial(_optimized, "decay_adagrad", 0.1, beta1=0.5, weight_decay=0.1),
    "adapted adam": partial(_optimized, "adam", 0.05, use_lr_adaption=True, lr_alpha=0.3),
    "smart adam": partial(_optimized, "adam", 0.01, use_smart_decay=True, dense=False),
    "counted adagrad": partial(
        _optimized, "adagrad", 0.1, rowWise=True, dense=False, weight_decay=0.3, counter_halflife=2
    ),
    "rms prop": partial(_optimized, "rms_prop", 0.02, momentum=0.5, sparse=False),
    "lstm": _layer(rnn_cell.LSTM, 2, forget_bias=1.0, drop_states=True),
    "stacked": _layer(rnn_cell.LSTM, 4, [5, 5]),
    "milstm": _layer(rnn_cell.MILSTM, 2),
    "normalized": _layer(rnn_cell.LayerNormLSTM, 2),
    "normalized milstm": _layer(rnn_cell.LayerNormMILSTM, 2),
    "gru": _layer(gru_cell.GRU, 1),
    "gru, linear first": _layer(gru_cell.GRU, 1, linear_before_reset=True),
    **{f"attention {kind}": partial(_recurrent, partial(_attending, kind)) for kind in range(4)},
}


def followed(name):
    """The names of the parameters, and the losses of ten steps from fixed values of them."""
    workspace.ResetWorkspace()
    (model, batches), random, losses = TRAININGS[name](), np.random.RandomState(1), []
    workspace.RunNetOnce(model.param_init_net)
    for param in (params := sorted(map(str, model.params))):
        shape = workspace.FetchBlob(param).shape
        bound = (3 / np.prod(shape[1:] or (30,))) ** 0.5
        workspace.FeedBlob(param, random.uniform(-bound, bound, shape).astype(np.float32))
    for _, batch in zip(range(10), batches):  # noqa: B905
        for blob, value in batch.items():
            workspace.FeedBlob(blob, value)
        workspace.RunNetOnce(model.net)
        losses.append(workspace.FetchBlob("loss").item())
    return [params, losses]


def checkpoint():
    for name, value in SAVED.items():
        workspace.FeedBlob(name, value)
    workspace.RunOperatorOnce(core.CreateOperator("CreateMutex", [], "mutex"))
    with tempfile.TemporaryDirectory() as folder:
        place = {"db": f"{folder}/saved", "db_type": "minidb", "absolute_path": 1, "chunk_size": 4}
        workspace.RunOperatorOnce(core.CreateOperator("Save", [*SAVED, "mutex"], [], **place))
        return Path(place["db"]).read_bytes()
