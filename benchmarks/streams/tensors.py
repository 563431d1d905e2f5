"""What both contenders on PyTorch's tensors share."""

import torch

from benchmarks.streams import requests


def calls(case, function):
    return requests.calls(case, function, torch.from_numpy)


def scatter_and_gradient(scatter):
    def run(x, index, grad):
        out = scatter(x.requires_grad_(), index, len(grad))
        return out, *torch.autograd.grad(out, x, grad)

    return run


def bag_and_gradient(bag):
    def run(table, indices, offsets, grad):
        out = bag(table.requires_grad_(), indices, offsets)
        return out, *torch.autograd.grad(out, table, grad)

    return run
