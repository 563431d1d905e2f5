"""Recurrent cells

Each takes one step of a batch. A sequence whose length is at most `timestep` keeps its state, or
with `drop_states` gets zeros. Without `sequence_lengths`, there is no input of lengths.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from demitasse import ir
from demitasse.caffe2.operators.common import holding, with_rank
from demitasse.caffe2.runtime.backward import Backward
from demitasse.caffe2.runtime.schema import operator
from demitasse.errors import BadValue
from demitasse.ir.dtypes import floating, require_integers
from demitasse.ir.values import Value
from demitasse.kernels import formula as f
from demitasse.kernels.formula import Formula
from demitasse.ops import recurrent
from demitasse.ops.updates import revise


class CellInputs(NamedTuple):
    forget_bias: float = 0.0
    drop_states: bool = False
    sequence_lengths: bool = True


def _fused(
    cell: CellInputs,
    gates: Value,
    parts: int,
    clock: Sequence[Value],
    states: dict[str, Value],
    rule: Callable[..., Sequence[Formula]],
    carried: Sequence[str],
    is_backward: bool = False,
) -> list[Value]:
    """One pass of `rule(*gates, *states)`. It has a result for each of `carried`, which is what an
    ended sequence gets in its place, and going backward then one for each gate."""
    if len(clock) != 1 + cell.sequence_lengths:
        raise BadValue(f"it has the wrong number of inputs for sequence_lengths={cell[2]:d}")
    like, dtype = next(iter(states.values())), floating(gates.dtype, "gates")
    with_rank(like, "hidden", 2)
    rows, width = shape = math.prod(like.shape[:-1]), like.shape[-1]

    def split(x: Value, name: str) -> dict[str, Value]:
        whole = holding(x, (rows, parts, width), name)
        return {f"{name}[{n}]": whole.picked(1, n) for n in range(parts)}

    others = split(gates, "gates") | {k: holding(x, shape, k) for k, x in states.items()}
    if cell.sequence_lengths:
        for name, x, size in zip(("lengths", "timestep"), clock, [(rows, 1), ()], strict=True):
            require_integers(x.dtype, name)
            others[name] = holding(x, size, name)
    others["forget_bias"] = ir.constant(cell.forget_bias, "float64")
    outputs = [ir.empty(like.shape, dtype) for _ in carried]
    targets = {f"y[{n}]": ir.reshape(y, shape) for n, y in enumerate(outputs)}
    if is_backward:
        outputs.append(ir.empty(gates.shape, dtype))
        targets |= split(outputs[-1], "dgates")

    def masked(*operands: Formula) -> Sequence[Formula]:
        x = dict(zip([*targets, *others], operands, strict=True))
        results = rule(x["forget_bias"], *operands[len(targets) :][: parts + len(states)])
        if not cell.sequence_lengths:
            return results
        ended = [f.ZERO if cell.drop_states else x[name] for name in carried] + [f.ZERO] * parts
        goes_on = f.greater(x["lengths"], x["timestep"])
        return [f.where(goes_on, *pair) for pair in zip(results, ended, strict=False)]

    revise(masked, targets, others)
    return outputs


def _gradient(backward: Backward) -> None:
    op, count = backward.op, len(backward.op.output)
    read = [*map(backward.input, range(len(op.input))), *op.output]
    read += map(backward.output_gradient, range(count))
    backward.emit(f"{op.type}Gradient", read, map(backward.input_gradient, range(count + 1)))


@operator("LSTMUnit", "new_hidden new_cell", gradient=_gradient)
def _lstm(
    hidden: Value, cell: Value, gates: Value, *clock: Value, settings: CellInputs
) -> list[Value]:
    """The gates are input, forget, output and candidate. `clock` is lengths and timestep."""

    def rule(bias: Formula, *x: Formula) -> list[Formula]:
        return [*recurrent.Cell().lstm([x[0], x[1] + bias, x[3], x[2]], x[5])]

    states = {"hidden": hidden, "cell": cell}
    return _fused(settings, gates, 4, clock, states, rule, list(states))


@operator("LSTMUnitGradient", "dhidden dcell dgates")
def _lstm_slopes(
    hidden: Value, cell: Value, gates: Value, *rest: Value, settings: CellInputs
) -> list[Value]:
    def rule(bias: Formula, *x: Formula) -> list[Formula]:
        admit, keep, show = map(f.sigmoid, (x[0], x[1] + bias, x[2]))
        old, new, dh, dc = x[4:]
        candidate, shown = f.tanh(x[3]), f.tanh(new)
        dc += dh * show * (f.ONE - shown * shown)
        pairs = (dc * candidate, admit), (dc * old, keep), (dh * shown, show)
        slopes = [grad * gate * (f.ONE - gate) for grad, gate in pairs]
        return [f.ZERO, dc * keep, *slopes, dc * admit * (f.ONE - candidate * candidate)]

    states = {"cell": cell} | dict(zip(("new_cell", "dh", "dc"), rest[-3:], strict=False))
    return _fused(settings, gates, 4, rest[:-4], states, rule, ["dh", "dc"], True)


@operator("GRUUnit", "new_hidden", gradient=_gradient)
def _gru(hidden: Value, gates: Value, *clock: Value, settings: CellInputs) -> list[Value]:
    """The gates are reset (applied already), update and candidate. `clock` is as in `LSTMUnit`."""

    def rule(bias: Formula, *x: Formula) -> list[Formula]:
        return [recurrent.Cell().gru(*x[1:4])]

    return _fused(settings, gates, 3, clock, {"hidden": hidden}, rule, ["hidden"])


@operator("GRUUnitGradient", "dhidden dgates")
def _gru_slopes(hidden: Value, gates: Value, *rest: Value, settings: CellInputs) -> list[Value]:
    def rule(bias: Formula, *x: Formula) -> list[Formula]:
        keep, candidate, old, dh = f.sigmoid(x[1]), f.tanh(x[2]), x[3], x[4]
        share = dh * (f.ONE - keep)
        slopes = share * keep * (old - candidate), share * (f.ONE - candidate * candidate)
        return [dh * keep, f.ZERO, *slopes]

    states = {"hidden": hidden, "dh": rest[-1]}
    return _fused(settings, gates, 3, rest[:-2], states, rule, ["dh"], True)
