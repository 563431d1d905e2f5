"""Graphs are worked on as PyG does it, and in the other ways that plain PyTorch has."""

import copy
import functools

import torch
from torch import nn
from torch.nn import functional

from benchmarks import streams
from benchmarks.streams import nets
from benchmarks.streams.tensors import bag_and_gradient, calls, scatter_and_gradient


def ways(case):
    return {name: calls(case, function) for name, function in _functions(case).items()}


def _functions(case):
    match case.name:
        case streams.BAGS:
            return {"embedding_bag": lambda **inputs: (_bag(**inputs),)}
        case streams.NUMPY_BAGS | streams.TORCH_BAGS:
            # Its sparse gradient is left uncoalesced, which is less work than ours does.
            return {"embedding_bag": bag_and_gradient(functools.partial(_bag, sparse=True))}
        case streams.MOLECULES | streams.SAMPLED:
            return {how.__name__: scatter_and_gradient(how) for how in (scatter_add, index_add)}
        case streams.SOFTMAX:
            sums = scatter_add, index_add
            return {how.__name__: functools.partial(_softmax, how) for how in sums}
        case streams.CONVOLUTION:
            return {"conv2d": lambda x, w: (functional.conv2d(x, w, padding=1),)}
        case streams.PRODUCT:
            return {"matmul": lambda x, w: (x @ w,)}
        case streams.MINILM:
            return {"eager": torch.inference_mode()(nets.minilm())}
        case streams.RESNET:
            net = _folded(nets.module(case))
            last = copy.deepcopy(net).to(memory_format=torch.channels_last)
            return {"folded": _inference(net), "folded, channels last": _inference(last)}
        case streams.LSTM | streams.DECODER:
            return {"eager": _inference(nets.module(case))}
    return {}


def _bag(table, indices, offsets, sparse=False):
    options = {"mode": "sum", "sparse": sparse, "include_last_offset": True}
    return functional.embedding_bag(indices, table, offsets, **options)


def scatter_add(x, index, nodes):
    return x.new_zeros(nodes, x.shape[1]).scatter_add_(0, index.view(-1, 1).expand_as(x), x)


def index_add(x, index, nodes):
    return x.new_zeros(nodes, x.shape[1]).index_add_(0, index, x)


def _softmax(add, x, index, nodes):
    largest, spread = x.new_zeros(nodes, x.shape[1]), index.view(-1, 1).expand_as(x)
    largest.scatter_reduce_(0, spread, x, "amax", include_self=False)
    shifted = (x - largest.index_select(0, index)).exp()
    return (shifted / (add(shifted, index, nodes) + 1e-16).index_select(0, index),)


def _folded(net):
    """With each batch norm in the weights of its convolution, and each ReLU in place."""
    for unit in list(net.modules()):
        if isinstance(unit, nn.ReLU):
            unit.inplace = True
        elif isinstance(unit, nn.Sequential) and isinstance(unit[0], nn.Conv2d):
            unit[0], unit[1] = nn.utils.fuse_conv_bn_eval(unit[0], unit[1]), nn.Identity()
    return net


def _inference(net):
    @torch.inference_mode()
    def run(**inputs):
        out = net(*inputs.values())
        return out if isinstance(out, tuple) else (out,)

    return run
