from functools import partial
from pathlib import Path

from caffe2.proto import caffe2_pb2
from caffe2.python import workspace


def _run(predictor, inputs, _):
    return predictor.run(inputs)


def ways(case):
    """Where an engine cannot do a convolution, the default one does."""
    init, found = Path(case.folder, "init_net.pb").read_bytes(), {}
    net = caffe2_pb2.NetDef.FromString(Path(case.folder, "predict_net.pb").read_bytes())
    for engine in "", "NNPACK":
        for op in net.op:
            op.engine = engine * (op.type == "Conv")
        predictor = workspace.Predictor(init, net.SerializeToString())
        found[engine or "default"] = partial(_run, predictor, list(case.inputs().values()))
    return found
