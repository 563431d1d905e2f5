"""Records what the real Caffe2 gives for the cases and programs beside this file.

Run it with a Python that has torch 1.10.2, the last release to be tested with it, and scikit-learn.
From the repository's root: python -m tests.formats.caffe2.record_caffe2
"""

import base64
import json
from pathlib import Path

import numpy as np
from caffe2.python import core, workspace

from tests.formats.caffe2.caffe2_cases import CASES, upstream
from tests.formats.caffe2.caffe2_programs import PROGRAMS
from tests.formats.caffe2.caffe2_training import TRAININGS, checkpoint, followed

RECORDING = Path(__file__).with_name("caffe2_recorded.json")


def operator_of(case):
    return core.CreateOperator(case.kind, case.names, case.outputs, **case.arguments)


def run(case):
    """The outputs; the gradient's operators; and each input's gradient, as a list of arrays."""
    workspace.ResetWorkspace()
    op = operator_of(case)
    for name, value in zip(case.names, case.inputs):  # noqa: B905
        workspace.FeedBlob(name, np.asarray(value))
    workspace.RunOperatorOnce(op)
    outputs = workspace.FetchBlobs(case.outputs)
    if not case.losses:
        return outputs, [], []
    given = [f"{y}_grad" if n in case.losses else None for n, y in enumerate(case.outputs)]
    for number in case.losses:
        workspace.FeedBlob(given[number], upstream(outputs[number]))
    ops, grads = core.GradientRegistry.GetGradientForOp(op, given)
    workspace.RunOperatorsOnce(ops)
    blobs = [grad if isinstance(grad, tuple) else [grad] if grad else [] for grad in grads]
    calls = [f"{each.type}({' '.join(each.input)}) {' '.join(each.output)}" for each in ops]
    return outputs, calls, list(map(workspace.FetchBlobs, blobs))


def encoded(array):
    if array.dtype == object:
        values = [each.decode() for each in array.ravel()]
    elif array.dtype.kind == "f":
        values = [float(f"{each:.7g}") for each in array.ravel()]
    else:
        values = array.ravel().tolist()
    return [array.dtype.name, array.shape, values]


def decoded(dtype, shape, values):
    values = [each.encode() for each in values] if dtype == "object" else values
    return np.array(values, dtype).reshape(shape)


def main():
    np.asscalar = lambda array: array.item()  # Caffe2 still calls it.
    recorded = {}
    for name, case in CASES.items():
        outputs, calls, grads = run(case)
        recorded[name] = [
            list(map(encoded, outputs)),
            calls,
            [list(map(encoded, g)) for g in grads],
        ]
    for program in PROGRAMS:
        protos = [each.Proto().SerializeToString() for each in program()]
        recorded[program.__name__] = [base64.b64encode(proto).decode() for proto in protos]
    for name in TRAININGS:
        recorded[name] = followed(name)
    recorded["checkpoint"] = base64.b64encode(checkpoint()).decode()
    workspace.FeedBlob("x", np.float16([[1, 2]]))
    recorded["blob"] = base64.b64encode(workspace.SerializeBlob("x")).decode()
    lines = [f"{json.dumps(k)}:{json.dumps(v, separators=',:')}" for k, v in recorded.items()]
    RECORDING.write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")


if __name__ == "__main__":
    main()
