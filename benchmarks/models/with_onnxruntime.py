import os

import onnxruntime


def ways(case):
    options, inputs = onnxruntime.SessionOptions(), case.inputs()
    options.intra_op_num_threads, options.log_severity_level = len(os.sched_getaffinity(0)), 3
    session = onnxruntime.InferenceSession(case.path, options, ["CPUExecutionProvider"])
    return {"all optimizations": lambda _: session.run(None, inputs)}
