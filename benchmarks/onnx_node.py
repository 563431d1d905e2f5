"""An ONNX Runtime session of one node."""

import onnxruntime
from onnx import TensorProto, helper, numpy_helper

import demitasse as dm


def session(op_type, x, constants=(), outputs=(TensorProto.FLOAT,), **attributes):
    """A function that runs the node on `x`. A constant of None is an input that is left out."""
    names = ["" if c is None else f"constant{i}" for i, c in enumerate(constants)]
    results = [helper.make_tensor_value_info(f"y{i}", t, None) for i, t in enumerate(outputs)]
    graph = helper.make_graph(
        [helper.make_node(op_type, ["x", *names], [r.name for r in results], **attributes)],
        op_type,
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, x.shape)],
        results,
        [numpy_helper.from_array(c, n) for c, n in zip(constants, names, strict=True) if n],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = dm.get_num_threads()
    running = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return lambda repeat: tuple(running.run(None, {"x": x}))
