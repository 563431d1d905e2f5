from benchmarks.caffe2 import nets


def ways(case):
    """Its one other engine for the CPU does forward convolutions without groups."""
    has_choice = case.family == "convolution" and case.sizes[-1] == 1 and not case.backward
    return nets.ways(case, ("", "EIGEN") if has_choice else ("",))
