import os

import onnxruntime


def session_of(path):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = len(os.sched_getaffinity(0)), 3
    return onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])


def ways(case):
    session, inputs = session_of(case.path), case.inputs()
    return {"all optimizations": lambda _: session.run(None, inputs)}
