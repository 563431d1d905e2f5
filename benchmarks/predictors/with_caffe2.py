from functools import partial
from pathlib import Path

from caffe2.proto import caffe2_pb2
from caffe2.python import core, transformations, workspace


def _run(predictor, inputs, _):
    return predictor.run(inputs)


def _on_onednn(init, net, x):
    workspace.ResetWorkspace()
    device = caffe2_pb2.DeviceOption(device_type=caffe2_pb2.IDEEP)
    for op in [*init.op, *net.op]:
        op.device_option.CopyFrom(device)
    workspace.RunNetOnce(init)
    workspace.FeedBlob("x", x, device)
    transformations.optimizeForMKLDNN(net := core.Net(net))
    workspace.CreateNet(net)

    def run(_):
        workspace.FeedBlob("x", x, device)
        workspace.RunNet(net)
        return [workspace.FetchBlob("y")]

    return {"IDEEP, fused": run}


def ways(case):
    """Where an engine cannot do a convolution, the default one does."""
    init, found = Path(case.folder, "init_net.pb").read_bytes(), {}
    net = caffe2_pb2.NetDef.FromString(Path(case.folder, "predict_net.pb").read_bytes())
    if case.variant:
        return _on_onednn(caffe2_pb2.NetDef.FromString(init), net, case.inputs()["x"])
    for engine in "", "NNPACK":
        for op in net.op:
            op.engine = engine * (op.type == "Conv")
        predictor = workspace.Predictor(init, net.SerializeToString())
        found[engine or "default"] = partial(_run, predictor, list(case.inputs().values()))
    return found
