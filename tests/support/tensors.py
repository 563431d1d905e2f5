"""The translation of calls to tensors and back."""

import ml_dtypes
import numpy as np
import torch

import demitasse as dm
import demitasse.torch as dt


def compile_whole(function, **options):
    """Since PyTorch 2.10, `fullgraph` also captures sizes that depend on values."""
    compiled = torch.compile(function, fullgraph=True, **options)
    if torch.__version__ >= (2, 10):
        return compiled
    flags = {"capture_scalar_outputs": True, "capture_dynamic_output_shape_ops": True}
    return torch._dynamo.config.patch(flags)(lambda *args: compiled(*args))


def tensor(array, grad=False):
    if array.dtype == ml_dtypes.bfloat16:
        result = torch.tensor(array.astype(np.float32)).bfloat16()
    else:
        result = torch.tensor(array)
    return result.requires_grad_(grad and result.is_floating_point())


def tensors(arguments, grad=False):
    def convert(value):
        if isinstance(value, list):
            return [convert(each) for each in value]
        return tensor(value, grad) if isinstance(value, np.ndarray) else value

    return {name: convert(value) for name, value in arguments.items()}


def flat(value):
    """The arrays or tensors in a result, or in a dict of arguments or gradients."""
    if isinstance(value, dm.QuantizedRows | dt.QuantizedRows):
        return [value.data]
    if isinstance(value, dict | list | tuple):
        parts = value.values() if isinstance(value, dict) else value
        return [array for part in parts for array in flat(part)]
    return [value] if isinstance(value, np.ndarray | torch.Tensor) else []


def split(name, arguments):
    """The operator as a function of the tensors among the arguments, and those tensors."""
    given = {key: value for key, value in arguments.items() if flat(value)}
    options = {key: value for key, value in arguments.items() if key not in given}
    op = getattr(dt, name)

    def function(given):
        result = op(**given, **options)
        return result.data if name == "quantize_rows" else result

    return function, given


def gradients(results, leaves, **options):
    """From fixed, uneven gradients of the results."""
    results = [result for result in flat(results) if result.requires_grad]
    leaves = [leaf for leaf in flat(leaves) if leaf.requires_grad]
    grads = [upstream(result) for result in results]
    return torch.autograd.grad(results, leaves, grads, **options) if results else ()


def upstream(result):
    return torch.arange(1, result.numel() + 1).sin().reshape(result.shape).to(result)


def assert_same(got, expected):
    """Shapes, dtypes and values."""
    for ours, theirs in zip(flat(got), flat(expected), strict=True):
        theirs = tensor(theirs) if isinstance(theirs, np.ndarray) else theirs
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0, equal_nan=True)
