import numpy as np

from benchmarks.dense import inputs


def ways(case):
    arrays = inputs(case)
    return {"matmul": lambda repeat: (np.matmul(*arrays),)} if case.group == "matmul" else {}
