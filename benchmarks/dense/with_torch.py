import torch

from benchmarks.dense import inputs


def ways(case):
    tensors = [torch.from_numpy(array) for array in inputs(case)]
    if case.group == "matmul":
        return {"matmul": lambda repeat: (torch.matmul(*tensors),)}
    return {"topk": lambda repeat: tuple(torch.topk(*tensors, case.sizes[2]))}
