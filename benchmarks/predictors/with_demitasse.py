from pathlib import Path

from demitasse.caffe2.python import workspace


def ways(case):
    nets = (Path(case.folder, name).read_bytes() for name in ("init_net.pb", "predict_net.pb"))
    predictor, inputs = workspace.Predictor(*nets), list(case.inputs().values())
    return {"Predictor": lambda _: predictor.run(inputs)}
