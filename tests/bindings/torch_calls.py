"""A call of every public operator, and the translation of calls to tensors and back."""

import ml_dtypes
import numpy as np
import torch

import demitasse as dm
import demitasse.torch as dt
from tests.support.checks import RECORDS

_rng = np.random.default_rng(0)


def _normal(*shape):
    return _rng.normal(size=shape)


_IDS, _LENGTHS = np.array([2, 0, 2, 3, 0, 2]), np.array([2, 0, 3, 1])
_ROWS, _IMAGES, _BOXES = _normal(6, 3), _normal(2, 2, 5, 4), np.sort(_rng.random((5, 4)))

#: Small and float64, for finite differences. Each begins with a floating-point argument.
CALLS = {
    "segment_reduce": {"data": _ROWS, "reduce": "logsumexp", "ids": _IDS, "num_segments": 5},
    "embedding_bag": {
        "table": _ROWS,
        "indices": _IDS,
        "reduce": "mean",
        "lengths": _LENGTHS,
        "weights": _rng.uniform(1, 2, 6),
    },
    "reduce_front": {"x": _ROWS, "reduce": "max", "lengths": np.array([6, 0, 2])},
    "reduce_back": {"x": _ROWS, "reduce": "var", "ddof": 1},
    "reduce_padded": {"x": _normal(4, 3, 2), "reduce": "mean", "lengths": _LENGTHS},
    "segment_softmax": {"data": _ROWS, "offsets": np.array([0, 2, 2, 6])},
    "segment_broadcast": {"values": _ROWS, "ids": _IDS},
    "segment_top_k": {"data": _ROWS, "k": 2, "lengths": _LENGTHS},
    "quantize_rows": {"table": _ROWS, "bits": 4},
    "conv": {
        "x": _IMAGES,
        "weight": _normal(3, 2, 3, 2),
        "bias": _normal(3),
        "stride": (2, 1),
        "padding": [(1, 0), (0, 1)],
    },
    "conv_transpose": {"x": _IMAGES, "weight": _normal(2, 3, 2, 2), "padding": "same"},
    "depthwise_conv": {"x": _IMAGES, "weight": _normal(2, 1, 2, 2), "padding": 1},
    "separable_conv": {
        "x": _IMAGES,
        "weight": _normal(2, 1, 2, 2),
        "pointwise_weight": _normal(3, 2, 1, 1),
    },
    "locally_connected": {"x": _IMAGES, "weight": _normal(2, 2, 3, 2, 4, 3)},
    "max_pool": {"x": _IMAGES, "kernel": 2, "return_indices": True},
    "avg_pool": {"x": _IMAGES, "kernel": (2, 3), "ceil_mode": True},
    "lp_pool": {"x": _IMAGES, "kernel": 2},
    "upsample": {"x": _IMAGES, "factor": 2},
    "im2col": {"x": _IMAGES, "kernel": 2},
    "col2im": {"columns": _normal(2, 2, 2, 2, 4, 3), "output_size": (5, 4)},
    "matmul": {"a": _ROWS, "b": _normal(3, 4)},
    "gemm": {"a": _ROWS, "b": _normal(3, 4), "c": _normal(4), "alpha": 0.5},
    "top_k": {"x": _ROWS, "k": 2},
    "transpose": {"x": _ROWS},
    "check_numerics": {"x": _ROWS},
    "softmax": {"x": _ROWS},
    "sincos": {"x": _ROWS},
    "sum_squares": {"x": _ROWS},
    "axpy": {"x": _ROWS, "y": _normal(6, 3), "alpha": 2.5},
    "add_n": {"arrays": [_ROWS, _normal(6, 3)]},
    "weighted_cross_entropy": {"logits": _ROWS, "targets": _rng.random((6, 3)), "pos_weight": 2},
    "fake_quantize": {"x": _ROWS, "low": -1, "high": np.array(1.5)},
    "local_response_norm": {"x": _ROWS, "depth": 1},
    "dynamic_partition": {"data": _ROWS, "partitions": _IDS, "num_partitions": 4},
    "dynamic_stitch": {"data": [_ROWS, _normal(4, 3)], "indices": [_IDS, _LENGTHS + 4]},
    "non_max_suppression": {"boxes": _BOXES, "scores": _normal(5)},
    "crop_and_resize": {
        "images": _IMAGES,
        "boxes": _BOXES,
        "box_indices": np.array([0, 1, 1, 0, 1]),
        "crop_size": 2,
    },
}


def compile_whole(function, **options):
    """Since PyTorch 2.10, `fullgraph` also captures sizes that depend on values."""
    compiled = torch.compile(function, fullgraph=True, **options)
    if torch.__version__ >= (2, 10):
        return compiled
    flags = {"capture_scalar_outputs": True, "capture_dynamic_output_shape_ops": True}
    return torch._dynamo.config.patch(flags)(lambda *args: compiled(*args))


def drawn(name, dtype, seed=0):
    """A random call."""
    return RECORDS[name].draw(np.random.default_rng([seed, *name.encode()]), np.dtype(dtype))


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
    return torch.arange(1, result.numel() + 1).sin().reshape(result.shape).to(result.dtype)


def assert_same(got, expected):
    """Shapes, dtypes and values."""
    for ours, theirs in zip(flat(got), flat(expected), strict=True):
        theirs = tensor(theirs) if isinstance(theirs, np.ndarray) else theirs
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0, equal_nan=True)
