"""What a call costs on tiny input: from NumPy, and how much more through each binding."""

import statistics
import timeit

import jax
import numpy as np
import torch

import demitasse as dm
import demitasse.jax as dj
import demitasse.torch as dt

_TABLE, _IDS = np.ones((6, 64), "f"), np.array([0, 2, 1, 1, 0, 2])
_LENGTHS, _IMAGES = np.array([2, 3, 1]), np.ones((1, 4, 4, 4), "f")
#: The first argument is the one to differentiate.
CALLS = {
    "sum by lengths": ("segment_reduce", {"data": _TABLE, "lengths": _LENGTHS}),
    "max by ids": (
        "segment_reduce",
        {"data": _TABLE, "reduce": "max", "ids": _IDS, "num_segments": 3},
    ),
    "weighted bag": (
        "embedding_bag",
        {
            "table": _TABLE,
            "indices": _IDS,
            "reduce": "sum",
            "lengths": _LENGTHS,
            "weights": np.ones(6, "f"),
        },
    ),
    "softmax": ("segment_softmax", {"data": _TABLE, "lengths": _LENGTHS}),
    "matmul": ("matmul", {"a": _TABLE, "b": _TABLE.T}),
    "conv": ("conv", {"x": _IMAGES, "weight": np.ones((4, 4, 3, 3), "f")}),
}


def microseconds(call):
    call()
    return statistics.median(timeit.repeat(call, number=300, repeat=15)) / 300 * 1e6


def converted(arguments, convert):
    return {k: convert(v) if isinstance(v, np.ndarray) else v for k, v in arguments.items()}


def row(name, arguments):
    ours, first = getattr(dm, name), next(iter(arguments))
    out, pullback = dm.vjp(ours, **arguments)
    forward = microseconds(lambda: ours(**arguments))
    backward = microseconds(lambda: pullback(out, [first]))

    function, tensors = getattr(dt, name), converted(arguments, torch.tensor)
    plain = microseconds(lambda: function(**tensors))
    registered = getattr(torch.ops.demitasse, name).default  # What a compiled net calls.
    dispatched = microseconds(lambda: registered(**tensors))
    leaf = tensors[first].requires_grad_()
    recorded = microseconds(lambda: function(**tensors))
    result, grad = function(**tensors), torch.tensor(out)
    pulled = microseconds(lambda: torch.autograd.grad(result, leaf, grad, retain_graph=True))
    # Starting the autograd engine is paid once for a whole net, and is not the operator's cost.
    view = leaf.view_as(leaf)
    pulled -= microseconds(lambda: torch.autograd.grad(view, leaf, leaf, retain_graph=True))

    cells = [f"{forward:.0f}", f"{plain - forward:+.0f}", f"{recorded - forward:+.0f}"]
    cells += [f"{dispatched - forward:+.0f}", f"{backward:.0f}", f"{pulled - backward:+.0f}", ""]
    if hasattr(dj, name):
        jitted = jax.jit(lambda arrays: getattr(dj, name)(**arguments | arrays))
        arrays = {k: jax.device_put(v) for k, v in arguments.items() if isinstance(v, np.ndarray)}
        cells[-1] = f"{microseconds(lambda: jitted(arrays).block_until_ready()) - forward:+.0f}"
    return cells


def report():
    columns = "NumPy", "PyTorch", "With `requires_grad`", "`torch.ops`"
    columns += "NumPy backward", "PyTorch backward", "`jax.jit`"
    print(f"\n| µs a call | {' | '.join(columns)} |\n|---|{'--:|' * len(columns)}")
    for title, call in CALLS.items():
        print(f"| {title} | {' | '.join(row(*call))} |", flush=True)


if __name__ == "__main__":
    report()
