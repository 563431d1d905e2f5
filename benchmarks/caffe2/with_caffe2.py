from benchmarks.caffe2 import nets


def ways(case):
    """Its other engines do some forward convolutions. Where they cannot, the default one runs."""
    has_choice = case.family == "convolution" and not case.backward
    return nets.ways(case, ("", "EIGEN", "NNPACK") if has_choice else ("",))
