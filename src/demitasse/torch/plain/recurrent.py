"""Recurrent layers, as ONNX's own nodes: PyTorch's have no lengths or peepholes to export."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from demitasse.errors import BadValue
from demitasse.torch import state
from demitasse.torch.plain.nodes import traced_node


def _shapes(name: str, inputs: Sequence[Any]) -> list[list[Any]]:
    (steps, batch, _), (ways, _, size) = inputs[0].shape, inputs[2].shape
    return [[steps, ways, batch, size], *[[ways, batch, size]] * (2 if name == "LSTM" else 1)]


def _layer(
    name: str, x: Tensor, lengths: Any, direction: str, arrays: Sequence[Any], **attributes: Any
) -> list[Tensor]:
    """`arrays` has the two weights, the biases, the first states, and any peepholes."""
    is_both = direction == "bidirectional"
    arrays = [a if a is None or is_both else a[None] for a in arrays]
    inputs = [x, *arrays[:3], None if lengths is None else lengths.int(), *arrays[3:]]
    attributes |= {"direction": direction, "hidden_size": int(arrays[1].shape[-1])}
    if state.is_jit_tracing():
        y, *lasts = traced_node(
            name, inputs, attributes, lambda: [*map(x.new_zeros, _shapes(name, inputs))]
        )
    else:
        shapes = _shapes(name, inputs)
        y, *lasts = torch.onnx.ops.symbolic_multi_out(
            name, inputs, attributes, dtypes=[x.dtype] * len(shapes), shapes=shapes
        )
    for number, first in enumerate(arrays[3 : 3 + len(lasts)]):
        if lengths is not None and first is not None:  # A sequence of no steps keeps its state.
            lasts[number] = torch.where(lengths[:, None] > 0, lasts[number], first)
    return [y.transpose(1, 2).flatten(2), *[last if is_both else last[0] for last in lasts]]


def _gates(x: Tensor, axis: int, order: Sequence[int]) -> Tensor:
    size, axis = int(x.shape[axis]) // len(order), axis % x.ndim
    return torch.cat([x.narrow(axis, gate * size, size) for gate in order], axis)


def _weights(
    weights: Sequence[Tensor], biases: Sequence[Any], order: Sequence[int]
) -> list[Tensor]:
    """With the gates in ONNX's order."""
    zeros = torch.zeros_like(weights[1][..., 0])
    both = torch.cat([zeros if x is None else _gates(x, -1, order) for x in biases], -1)
    return [*[_gates(x, -2, order) for x in weights], both]


def lstm(x: Tensor, lengths: Any, direction: str, peepholes: Any, cell_clip: Any, **a: Any) -> Any:
    if cell_clip is not None:
        raise BadValue("cell_clip is given, but ONNX's LSTM cannot clip its cell")
    weights = _weights([a["weight_ih"], a["weight_hh"]], [a["bias"], None], [0, 3, 1, 2])
    holes = None if peepholes is None else _gates(peepholes.flatten(-2), -1, [0, 2, 1])
    return _layer("LSTM", x, lengths, direction, [*weights, a["h0"], a["c0"], holes])


def gru(x: Tensor, lengths: Any, direction: str, h0: Any, **a: Any) -> Any:
    weights = _weights([a["weight_ih"], a["weight_hh"]], [a["bias_ih"], a["bias_hh"]], [1, 0, 2])
    return _layer("GRU", x, lengths, direction, [*weights, h0], linear_before_reset=1)
