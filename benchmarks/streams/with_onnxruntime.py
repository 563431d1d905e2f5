"""In a convolution or a product the weights are inputs, as they are for the other libraries."""

from benchmarks.models.with_onnxruntime import session_of
from benchmarks.streams.requests import calls


def ways(case):
    if not case.path:
        return {}
    session = session_of(case.path)
    return {"all optimizations": calls(case, lambda **inputs: session.run(None, inputs))}
