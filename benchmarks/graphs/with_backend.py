import torch

import demitasse.torch  # noqa: F401


def absence():
    return None if "demitasse" in torch.compiler.list_backends() else "it is not registered"


def wrap(model, varies):
    torch.compiler.reset()
    return torch.compile(model, backend="demitasse", dynamic=varies)
