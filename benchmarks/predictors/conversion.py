"""An exported image classifier as a pair of Caffe2 nets. Its batch norms are already folded."""

from pathlib import Path

import onnx
from onnx import helper, numpy_helper

from demitasse.caffe2.proto import caffe2_pb2
from demitasse.caffe2.python.core import CreateOperator

#: The value of `legacy_pad` with which pooling keeps a last, partial window.
_ROUNDS_UP = 3


def _operator(node, constants):
    given = {each.name: helper.get_attribute_value(each) for each in node.attribute}
    kind, inputs, outputs, options = node.op_type, list(node.input), list(node.output), {}
    if kind in ("Conv", "MaxPool"):
        options = {key: given[key][0] for key in ("kernel_shape", "strides", "pads")}
        options = dict(zip(("kernel", "stride", "pad"), options.values(), strict=True))
        options |= {"group": given["group"]} if kind == "Conv" else {}
        if given.get("ceil_mode"):
            options["legacy_pad"] = _ROUNDS_UP
    elif kind == "GlobalAveragePool":
        kind, options = "AveragePool", {"global_pooling": 1}
    elif kind == "Clip":
        options = {"min": float(constants[inputs[1]]), "max": float(constants[inputs[2]])}
        inputs = inputs[:1]
    elif kind == "Concat":
        outputs.append(f"{outputs[0]}_sizes")
    return CreateOperator({"Gemm": "FC", "Add": "Sum"}.get(kind, kind), inputs, outputs, **options)


def convert(case):
    graph = onnx.load(case.path).graph
    weights = {each.name: numpy_helper.to_array(each) for each in graph.initializer}
    init, net, constants = caffe2_pb2.NetDef(name="init"), caffe2_pb2.NetDef(name="predict"), {}
    for node in graph.node:
        if node.op_type == "Constant":
            constants[node.output[0]] = numpy_helper.to_array(node.attribute[0].t)
        elif node.op_type == "Identity":
            weights[node.output[0]] = weights[node.input[0]]
        else:
            net.op.append(_operator(node, constants))
    for name, x in weights.items():
        init.op.append(
            CreateOperator("GivenTensorFill", [], [name], shape=x.shape, values=x.ravel())
        )
    net.external_input.extend(["x", *weights])
    net.external_output.append("y")
    for name, each in ("init_net.pb", init), ("predict_net.pb", net):
        Path(case.folder, name).write_bytes(each.SerializeToString())
