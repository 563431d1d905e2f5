import numpy as np

from benchmarks.onnx_node import session
from benchmarks.windows import inputs


def ways(case):
    layer, rank = case.layer, len(case.layer.size)
    if layer.outputs or case.backward or case.channels_last:
        return {}  # It is a peer for pooling, and has one layout and no gradients.
    (x,) = inputs(case)
    if layer.work in ("nearest", "linear"):
        scales = np.float32([1, 1, *[layer.kernel] * rank])
        options = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
        options = options if layer.work == "nearest" else {}
        return {"Resize": session("Resize", x, [None, scales], mode=layer.work, **options)}
    name = "MaxPool" if layer.work == "max" else "AveragePool"
    if layer.size == (layer.kernel,) * rank:
        return {f"Global{name}": session(f"Global{name}", x)}
    window = {"kernel_shape": [layer.kernel] * rank, "strides": [layer.stride] * rank}
    return {name: session(name, x, pads=[layer.padding] * 2 * rank, **window)}
