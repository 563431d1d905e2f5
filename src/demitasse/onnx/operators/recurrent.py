"""`RNN`, `GRU` and `LSTM`."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from demitasse import ir
from demitasse.errors import BadValue
from demitasse.ir.arguments import choice
from demitasse.ir.values import Value
from demitasse.kernels import formula as f
from demitasse.kernels.formula import Formula
from demitasse.onnx.operators.common import mapped, shaped
from demitasse.onnx.registry import operator
from demitasse.ops import activations as formulas
from demitasse.ops.recurrent import (
    Activation,
    Cell,
    Layer,
    active_steps,
    directions_of,
    gru_biases,
    layer,
)

#: With the defaults of the settings that each takes.
_ACTIVATIONS: dict[str, tuple[Any, ...]] = {
    "affine": (lambda x, a, b: x * a + b, 1, 0),
    "elu": (formulas.elu, 1),
    "hardsigmoid": (formulas.hard_sigmoid, 0.2, 0.5),
    "leakyrelu": (formulas.leaky_relu, 0.01),
    "relu": (formulas.relu,),
    "scaledtanh": (lambda x, a, b: f.tanh(x * b) * a, 1, 1),
    "sigmoid": (f.sigmoid,),
    "softplus": (f.softplus,),
    "softsign": (formulas.softsign,),
    "tanh": (f.tanh,),
    "thresholdedrelu": (lambda x, a: f.where(f.greater(x, a), x, 0), 1),
}


def _activations(names: Sequence[str], alphas: Any, betas: Any) -> list[Activation]:
    queues, found = (iter(alphas), iter(betas)), list[Any]()
    for name in names:
        formula, *defaults = _ACTIVATIONS[choice(name.lower(), "an activation", (*_ACTIVATIONS,))]
        settings = [f.term(next(queue, x)) for queue, x in zip(queues, defaults, strict=False)]
        found.append(lambda x, formula=formula, settings=settings: formula(x, *settings))
    return found


def _recurrent(
    kind: tuple[int, Sequence[str]],
    x: Value,
    w: Value,
    r: Value,
    bias: Value | None = None,
    lengths: Value | None = None,
    first_h: Value | None = None,
    first_c: Value | None = None,
    peepholes: Value | None = None,
    *,
    direction: str,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    activations: Sequence[str] = (),
    clip: float | None = None,
    hidden_size: int | None = None,
    input_forget: int = 0,
    layout: int = 0,
    linear_before_reset: int = 0,
) -> list[Value]:
    (gates, usual), count = kind, directions_of(direction)
    if x.ndim != 3 or r.ndim != 3 or not r.size:
        raise BadValue("X and R must have 3 axes, and R must not be empty")
    swap, dtype = [1, 0, 2] if layout else [0, 1, 2], x.dtype
    (steps, batch, width), size = (x := x.permuted(swap)).shape, hidden_size or r.shape[2]
    shaped(w, (count, gates * size, width), "W"), shaped(r, (count, gates * size, size), "R")
    firsts = [
        each and shaped(each.permuted(swap), (count, batch, size), "a first state")
        for each in [first_h, first_c][: 1 + (gates == 4)]
    ]
    functions = _activations(activations or [*usual] * count, activation_alpha, activation_beta)
    if len(functions) < len(usual) * count:
        raise BadValue(f"it needs {len(usual) * count} activations, but has {len(functions)}")
    active = lengths and active_steps(
        shaped(lengths, [batch], "sequence_lens"), steps, "sequence_lens"
    )
    vectors: Sequence[Value] = []
    if peepholes:  # ONNX has the output gate second.
        holes = ir.reshape(shaped(peepholes, (count, 3 * size), "P"), (count, 3, size))
        vectors = [holes.picked(1, n) for n in (0, 2, 1)]
    if bias:
        both = ir.reshape(shaped(bias, (count, 2 * gates * size), "B"), (count, 2, gates * size))
        biases = [both.picked(1, n) for n in range(2)]
        if linear_before_reset:
            bias, vectors = gru_biases(biases[0], biases[1], dtype)
        else:
            bias = mapped(Formula.__add__, None, biases)

    def clipped(function: Activation) -> Activation:
        return function if clip is None else lambda x: function(f.clip(x, -clip, clip))

    def run(layer: Layer, number: int) -> Sequence[Value]:
        own = functions[number * len(usual) :][: len(usual)]
        cell = Cell(*map(clipped, own[:2]), *own[2:])
        parts = [x.narrowed(0, number, number + layer.weights.shape[0]) for x in vectors]

        def lstm(p: Any, s: Any, h: Formula, c: Formula, *holes: Formula) -> Sequence[Formula]:
            sums = [p[n] + s[n] for n in (0, 2, 3, 1)]
            return cell.lstm(sums, c, holes or (f.ZERO,) * 3, None, bool(input_forget))

        if gates != 3:
            return layer.run(
                lstm if gates == 4 else lambda p, s, h: [cell.gate(p[0] + s[0])], parts
            )
        if linear_before_reset:
            return layer.gru(cell, 1, parts)
        return layer.gru_that_resets_first(cell, 1)

    whole = layer(x, (w, r), bias, active, firsts, direction, dtype)
    formulas = [function(f.operand(0)) for function in functions[: len(usual) * count]]
    is_alike = formulas[: len(usual)] == formulas[-len(usual) :]
    y, *lasts = run(whole, 0) if is_alike else whole.apart(run)
    return [
        y.permuted([1, 0, 2, 3] if layout else [0, 2, 1, 3]),
        *(x.permuted(swap) for x in lasts),
    ]


operator("RNN")(partial(_recurrent, (1, ["tanh"])))
operator("GRU")(partial(_recurrent, (3, ["sigmoid", "tanh"])))
operator("LSTM")(partial(_recurrent, (4, ["sigmoid", "tanh", "tanh"])))
