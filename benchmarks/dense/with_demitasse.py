import demitasse as dm
from benchmarks.dense import inputs


def ways(case):
    arrays = inputs(case)
    if case.group == "matmul":
        return {"matmul": lambda repeat: (dm.matmul(*arrays),)}
    return {"top_k": lambda repeat: dm.top_k(*arrays, case.sizes[2])}
