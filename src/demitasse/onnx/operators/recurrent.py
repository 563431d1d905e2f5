"""`RNN`, `GRU` and `LSTM`, unrolled over time."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from demitasse import ir
from demitasse.errors import BadValue
from demitasse.ir.arguments import choice
from demitasse.ir.values import Value
from demitasse.kernels import formula as f
from demitasse.kernels.formula import Formula
from demitasse.onnx.operators.binary import where
from demitasse.onnx.operators.common import BOOL, mapped, shaped, stacked
from demitasse.onnx.registry import operator
from demitasse.ops import activations as formulas
from demitasse.ops.linear import matmul

_Activation: TypeAlias = Callable[[Formula], Formula]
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


def _activations(names: Sequence[str], alphas: Any, betas: Any) -> list[_Activation]:
    queues, found = (iter(alphas), iter(betas)), list[Any]()
    for name in names:
        formula, *defaults = _ACTIVATIONS[choice(name.lower(), "an activation", (*_ACTIVATIONS,))]
        settings = [f.term(next(queue, x)) for queue, x in zip(queues, defaults, strict=False)]
        found.append(lambda x, formula=formula, settings=settings: formula(x, *settings))
    return found


class _Cell(NamedTuple):
    """One direction. Each of its steps takes the input's share of the gates, and the states."""

    #: The recurrent weights, transposed, and their bias.
    weights: Value
    bias: Value
    peepholes: Value | None
    activations: Sequence[_Activation]
    clip: float | None
    #: `linear_before_reset` or `input_forget`.
    variant: bool

    def _gates(self, x: Value) -> list[Value]:
        size, axis = self.weights.shape[0], x.ndim - 1
        return [x.narrowed(axis, start, start + size) for start in range(0, x.shape[axis], size)]

    def _gate(self, number: int, x: Formula) -> Formula:
        return self.activations[number](
            x if self.clip is None else f.clip(x, -self.clip, self.clip)
        )

    def _product(self, h: Value, start: int, stop: int, *others: Value) -> Value:
        """The recurrent share of some gates, with other shares added."""
        size = self.weights.shape[0]
        product = matmul(h, self.weights.narrowed(1, start * size, stop * size))
        terms = [product, self.bias.narrowed(0, start * size, stop * size), *others]
        return self._map(lambda *terms: sum(terms, f.ZERO), *terms)

    def _map(self, formula: Callable[..., Formula], *inputs: Value) -> Value:
        return mapped(formula, None, inputs)

    def rnn(self, x: Value, h: Value) -> list[Value]:
        return [self._map(partial(self._gate, 0), self._product(h, 0, 1, x))]

    def gru(self, x: Value, h: Value) -> list[Value]:
        both, new = x.narrowed(1, 0, 2 * h.shape[1]), self._gates(x)[2]
        keep, reset = self._gates(self._map(partial(self._gate, 0), self._product(h, 0, 2, both)))
        if self.variant:
            new = self._map(lambda x, r, y: x + r * y, new, reset, self._product(h, 2, 3))
        else:
            new = self._product(self._map(Formula.__mul__, reset, h), 2, 3, new)
        return [self._map(lambda x, z, h: (f.ONE - z) * self._gate(1, x) + z * h, new, keep, h)]

    def lstm(self, x: Value, h: Value, c: Value) -> list[Value]:
        take, show, keep, new = self._gates(self._product(h, 0, 4, x))
        holes = self._gates(self.peepholes) if self.peepholes else []

        def next_cell(i: Formula, k: Formula, x: Formula, c: Formula, *p: Formula) -> Formula:
            taken = self._gate(0, i + c * p[0] if p else i)
            kept = f.ONE - taken if self.variant else self._gate(0, k + c * p[1] if p else k)
            return kept * c + taken * self._gate(1, x)

        def next_output(o: Formula, c: Formula, *p: Formula) -> Formula:
            return self._gate(0, o + c * p[0] if p else o) * self.activations[2](c)

        c = self._map(next_cell, take, keep, new, c, *holes[::2])
        return [self._map(next_output, show, c, *holes[1:2]), c]


def _active(lengths: Value, steps: int, batch: int) -> Value:
    def mask(lengths: Any) -> Any:
        if ((lengths < 0) | (lengths > steps)).any():
            raise BadValue(f"sequence_lens must be from 0 to {steps}")
        return np.arange(steps)[:, None] < lengths

    return ir.host(mask, [shaped(lengths, [batch], "sequence_lens")], (steps, batch, 1), BOOL)


def _recurrent(
    kind: tuple[Callable[..., list[Value]], int, Sequence[str]],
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
    step, gates, usual = kind
    ways = {"forward": [1], "reverse": [-1], "bidirectional": [1, -1]}
    count = len(orders := ways[choice(direction, "direction", tuple(ways))])
    if x.ndim != 3 or r.ndim != 3 or not r.size:
        raise BadValue("X and R must have 3 axes, and R must not be empty")
    swap = [1, 0, 2] if layout else [0, 1, 2]
    (steps, batch, width), size = (x := x.permuted(swap)).shape, hidden_size or r.shape[2]
    shaped(w, (count, gates * size, width), "W"), shaped(r, (count, gates * size, size), "R")
    zero = ir.constant(0, x.dtype)
    bias = (
        shaped(bias, (count, 2 * gates * size), "B")
        if bias
        else zero.broadcast((count, 2 * gates * size))
    )
    firsts = [
        shaped(each.permuted(swap), (count, batch, size), "a first state")
        if each
        else zero.broadcast((count, batch, size))
        for each in [first_h, first_c][: 1 + (gates == 4)]
    ]
    functions = _activations(activations or [*usual] * count, activation_alpha, activation_beta)
    if len(functions) < len(usual) * count:
        raise BadValue(f"it needs {len(usual) * count} activations, but has {len(functions)}")
    active, results = lengths and _active(lengths, steps, batch), []
    for n, order in enumerate(orders):
        biases = ir.reshape(bias.picked(0, n), (2, gates * size))
        terms = [matmul(x, w.picked(0, n).permuted([1, 0])), biases.picked(0, 0)]
        shares = mapped(Formula.__add__, None, terms)
        holes = peepholes and shaped(peepholes, (count, 3 * size), "P").picked(0, n)
        settings = functions[n * len(usual) :], clip, bool(input_forget or linear_before_reset)
        cell = _Cell(r.picked(0, n).permuted([1, 0]), biases.picked(0, 1), holes, *settings)
        states, outputs = [each.picked(0, n) for each in firsts], []
        for time in range(steps if batch else 0)[::order]:
            old, states = states, step(cell, shares.picked(0, time), *states)
            outputs.append(where(active.picked(0, time), states[0], zero) if active else states[0])
            if active:
                states = [
                    where(active.picked(0, time), *pair) for pair in zip(states, old, strict=True)
                ]
        y = stacked(outputs[::order], 0) if outputs else zero.broadcast((steps, batch, size))
        results.append([y, *states])
    every, *lasts = zip(*results, strict=True)
    y = stacked(every, 1)
    return [
        y.permuted([2, 0, 1, 3]) if layout else y,
        *(stacked(x, 0).permuted(swap) for x in lasts),
    ]


operator("RNN")(partial(_recurrent, (_Cell.rnn, 1, ["tanh"])))
operator("GRU")(partial(_recurrent, (_Cell.gru, 3, ["sigmoid", "tanh"])))
operator("LSTM")(partial(_recurrent, (_Cell.lstm, 4, ["sigmoid", "tanh", "tanh"])))
