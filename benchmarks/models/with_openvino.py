import os

import openvino


def ways(case):
    """Without the hint it would round to bfloat16 where the CPU has that."""
    settings = {"INFERENCE_PRECISION_HINT": "f32", "PERFORMANCE_HINT": "LATENCY"}
    settings |= {"INFERENCE_NUM_THREADS": len(os.sched_getaffinity(0))}
    settings |= {"ENABLE_HYPER_THREADING": True}
    request = openvino.Core().compile_model(case.path, "CPU", settings).create_infer_request()
    inputs = case.inputs()
    return {"latency": lambda _: request.infer(inputs, share_inputs=True).to_tuple()}
