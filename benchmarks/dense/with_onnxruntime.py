import numpy as np
from onnx import TensorProto

from benchmarks.dense import inputs
from benchmarks.onnx_node import session


def ways(case):
    if case.group != "top_k":
        return {}
    outputs = TensorProto.FLOAT, TensorProto.INT64
    return {"TopK": session("TopK", *inputs(case), [np.array(case.sizes[2:])], outputs)}
