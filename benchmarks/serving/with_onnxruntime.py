from benchmarks.models.with_onnxruntime import session_of


def ways(case):
    session = session_of(case.path)
    return {"all optimizations": case.way(lambda inputs: session.run(None, inputs))}
