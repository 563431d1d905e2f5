import torch

import demitasse.torch as dt
from benchmarks.tables.steps import EPS, LR, shapes_of, training_step


def ways(case):
    dtype = getattr(torch, case.dtype)
    module = dt.TableBatchedEmbeddingBag(shapes_of(case), case.optimizer, LR, EPS, dtype=dtype)
    return {"demitasse": training_step(case, module, module.tables)}
