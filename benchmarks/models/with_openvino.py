import os

import openvino


def request_of(path):
    """Left to itself, it would round activations to bfloat16 or to bytes."""
    settings = {"INFERENCE_PRECISION_HINT": "f32", "PERFORMANCE_HINT": "LATENCY"}
    settings |= {"INFERENCE_NUM_THREADS": len(os.sched_getaffinity(0))}
    settings |= {"ENABLE_HYPER_THREADING": True, "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0}
    return openvino.Core().compile_model(path, "CPU", settings).create_infer_request()


def ways(case):
    request, inputs = request_of(case.path), case.inputs()
    return {"latency": lambda _: request.infer(inputs, share_inputs=True).to_tuple()}
