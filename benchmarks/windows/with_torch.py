import torch
from torch.nn import functional

from benchmarks.windows import inputs, upstream


def _function(layer):
    rank, window = len(layer.size), {"stride": layer.stride, "padding": layer.padding}
    if layer.work in ("nearest", "linear"):
        mode = (
            ["linear", "bilinear", "trilinear"][rank - 1] if layer.work == "linear" else "nearest"
        )
        return lambda x: functional.interpolate(x, scale_factor=layer.kernel, mode=mode)
    if layer.work == "avg" and layer.size == (layer.kernel,) * rank:
        return lambda x: getattr(functional, f"adaptive_avg_pool{rank}d")(x, 1)
    if not layer.outputs:
        window |= {"count_include_pad": False} if layer.work == "avg" else {}
        return lambda x: getattr(functional, f"{layer.work}_pool{rank}d")(x, layer.kernel, **window)
    conv = getattr(functional, f"conv{'_transpose' * (layer.work == 'transpose')}{rank}d")
    if layer.work == "causal":
        before = (layer.kernel - 1) * layer.dilation
        return lambda x, *rest: conv(functional.pad(x, (before, 0)), *rest, dilation=layer.dilation)
    groups = layer.channels if layer.work == "depthwise" else 1
    return lambda *arrays: conv(*arrays, groups=groups, **window)


def ways(case):
    def move(tensor, source, target):
        return tensor.movedim(source, target) if case.channels_last and tensor.ndim > 1 else tensor

    function = _function(case.layer)
    leaves = [move(torch.from_numpy(array), -1, 1) for array in inputs(case)]
    if not case.backward:
        return {"eager": lambda repeat: (move(function(*leaves), 1, -1),)}
    out = function(*(leaf.requires_grad_() for leaf in leaves))
    grad = move(torch.from_numpy(upstream(move(out, 1, -1).shape)), -1, 1)

    def backward(repeat):
        grads = torch.autograd.grad(out, leaves, grad, retain_graph=True)
        return tuple(move(each, 1, -1) for each in grads)

    return {"eager": backward}
