"""Recurrent layers, and the formulas of their cells."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias, get_args

import numpy as np

from demitasse import ir
from demitasse.errors import BadValue
from demitasse.ir.arguments import bounded, choice
from demitasse.ir.dtypes import DType, dtype_of, inexact, require_integers, working
from demitasse.ir.primitive import Array, ArrayLike, Arrays, Indices
from demitasse.ir.spec import Spec
from demitasse.ir.values import Value
from demitasse.kernels import formula as f
from demitasse.kernels.formula import Formula
from demitasse.ops.elementwise import common_dtype, parameter, pointwise
from demitasse.ops.movement import check_range
from demitasse.ops.registry import op
from demitasse.ops.series import arange
from demitasse.primitives.einsum import Einsum
from demitasse.primitives.movement import cast
from demitasse.primitives.recurrence import Recurrence, chosen, gates_of, joined, over_time, product

Direction: TypeAlias = Literal["forward", "reverse", "bidirectional"]
Activation: TypeAlias = Callable[[Formula], Formula]

#: With more recurrent weights than this in a direction, all threads should share each step.
_MOST_FUSED = 1 << 20


class Cell(NamedTuple):
    """The activations of the gates, of the candidate and of an LSTM's output."""

    gate: Activation = f.sigmoid
    candidate: Activation = f.tanh
    output: Activation = f.tanh

    def lstm(
        self,
        sums: Sequence[Formula],
        c: Formula,
        peepholes: Sequence[Formula] = (f.ZERO,) * 3,
        clip: Formula | None = None,
        is_coupled: bool = False,
    ) -> tuple[Formula, Formula]:
        """The next `h` and `c`, from the input, forget, candidate and output sums."""
        admit = self.gate(sums[0] + c * peepholes[0])
        keep = f.ONE - admit if is_coupled else self.gate(sums[1] + c * peepholes[1])
        c = keep * c + admit * self.candidate(sums[2])
        c = c if clip is None else f.clip(c, -clip, clip)
        return self.gate(sums[3] + c * peepholes[2]) * self.output(c), c

    def gru(self, update: Formula, candidate: Formula, h: Formula) -> Formula:
        """The next `h`, from two sums. The reset gate has been applied within the second."""
        keep = self.gate(update)
        return keep * h + (f.ONE - keep) * self.candidate(candidate)


class Layer(NamedTuple):
    """The arrays of `Recurrence` but for its vectors, all checked."""

    shares: Value
    weights: Value
    active: Value | None
    firsts: Sequence[Value]
    forward: int

    @property
    def gates(self) -> int:
        return ir.pin(self.weights.shape[1] // self.weights.shape[2])

    def run(self, rule: Callable[..., Sequence[Formula]], vectors: Arrays = ()) -> Sequence[Value]:
        """`rule(products, shares, *states, *vectors)` gives the next states."""
        gates, inputs = self.gates, [*self[:3], *self.firsts, *vectors]
        x = list(map(f.operand, range(2 * gates + len(inputs) - 3)))
        formulas = tuple(rule(x[:gates], x[gates : 2 * gates], *x[2 * gates :]))
        primitive = Recurrence(formulas, gates, self.forward, self.shares.dtype)
        if not ir.tracer().fuses or self.weights.shape[1] * self.weights.shape[2] > _MOST_FUSED:
            return primitive.decompose(inputs)
        return ir.apply(primitive, inputs)

    def gru(self, cell: Cell, reset: int, biases: Arrays) -> Sequence[Value]:
        """`reset` is the place of that gate, 0 or 1. The candidate's product may have a bias."""

        def rule(p: Any, s: Any, h: Formula, bias: Formula = f.ZERO) -> list[Formula]:
            candidate = s[2] + cell.gate(p[reset] + s[reset]) * (p[2] + bias)
            return [cell.gru(p[1 - reset] + s[1 - reset], candidate, h)]

        return self.run(rule, biases)

    def gru_that_resets_first(self, cell: Cell, reset: int) -> Sequence[Value]:
        """The state is reset before the candidate's product, so each step has two products."""
        size, dtype = self.weights.shape[2], self.shares.dtype

        def step(direction: int, state: Arrays, shares: Arrays) -> Arrays:
            (h,), weights = state, self.weights.picked(0, direction)
            p = gates_of(product(h, weights.narrowed(0, 0, 2 * size)), 2)
            terms = {"p": p[reset], "s": shares[reset], "h": h}
            kept = pointwise(lambda p, s, h: cell.gate(p + s) * h, terms, dtype)
            terms = {"p": p[1 - reset], "s": shares[1 - reset], "h": h, "t": shares[2]}
            terms["q"] = product(kept, weights.narrowed(0, 2 * size, 3 * size))
            return [pointwise(lambda p, s, h, t, q: cell.gru(p + s, q + t, h), terms, dtype)]

        return over_time(step, self.shares, 3, self.active, self.firsts, self.forward)

    def apart(self, run: Callable[[Layer, int], Sequence[Value]]) -> Sequence[Value]:
        """For directions whose cells differ: `run` takes each as a layer, with its number."""
        layers = [
            Layer(
                self.shares.narrowed(2, n, n + 1),
                self.weights.narrowed(0, n, n + 1),
                self.active,
                [x.narrowed(0, n, n + 1) for x in self.firsts],
                int(n < self.forward),
            )
            for n in range(self.weights.shape[0])
        ]
        return joined([run(each, n) for n, each in enumerate(layers)])


def directions_of(direction: Any) -> int:
    return 1 + (choice(direction, "direction", get_args(Direction)) == "bidirectional")


def active_steps(lengths: Value, steps: int, name: str) -> Value:
    require_integers(lengths.dtype, name)
    check_range(lengths, name, steps + 1, "must be from 0 to {last}")
    times = ir.reshape(arange(steps), (steps, 1))
    result: Value = pointwise(f.greater, {name: lengths, "steps": times}, np.dtype(bool))
    return result


def layer(
    x: Value,
    weights: tuple[Value, Value],
    bias: Value | None,
    active: Value | None,
    firsts: Arrays,
    direction: str,
    dtype: DType,
) -> Layer:
    """All arrays but `x` and `active` have an axis of directions. A first state may be None."""
    (count, rows, width), (steps, items, _) = weights[0].shape, x.shape
    inputs = [x, ir.reshape(weights[0], (count * rows, width))]
    inputs += [ir.reshape(bias, (count * rows,))] if bias else []
    (shares,) = ir.apply(Einsum((*"tnk",), (*"uk",), (*"tnu",), dtype), inputs)
    like = Spec((count, items, weights[1].shape[2]), dtype)
    zeros = ir.constant(0, dtype).broadcast((count, items, weights[1].shape[2]))
    firsts = [cast(each, like) if each else zeros for each in firsts]
    shares = ir.reshape(shares, (steps, items, count, rows))
    return Layer(shares, weights[1], active, firsts, int(direction != "reverse"))


def _checked(
    gates: int, direction: Any, lengths: Any, given: dict[str, Any]
) -> tuple[dict[str, Value], Value | None, DType]:
    """The arrays that were given, with an axis of directions; the active steps; and the dtype."""
    count = directions_of(direction)
    arrays = {
        name: ir.array(x, name)
        for n, (name, x) in enumerate(given.items())
        if n < 3 or x is not None
    }
    dtype, x, lead = inexact(common_dtype(arrays)), arrays["x"], (2,) * (count - 1)
    for name, rank in ("x", 3), ("weight_hh", 1 + count):
        if arrays[name].ndim != rank:
            raise BadValue(f"{name} has shape {arrays[name].shape}, but must be {rank}-D")
    (steps, items, width), size = x.shape, arrays["weight_hh"].shape[-1]
    if size == 0:
        raise BadValue(f"weight_hh has shape {arrays['weight_hh'].shape}, but must not be empty")
    shapes = {"weight_ih": (gates * size, width), "weight_hh": (gates * size, size)}
    shapes |= {"h0": (items, size), "c0": (items, size), "peepholes": (3, size)}
    for name, array in [*arrays.items()][1:]:
        if array.shape != (*lead, *(shape := shapes.get(name, (gates * size,)))):
            raise BadValue(f"{name} has shape {array.shape}, but must have shape {(*lead, *shape)}")
        arrays[name] = ir.reshape(array, (count, *shape))
    if lengths is None:
        return arrays, None, dtype
    if (lengths := ir.integers(lengths, "lengths")).shape != (items,):
        raise BadValue(f"lengths has shape {lengths.shape}, but must have shape {(items,)}")
    active = active_steps(lengths, steps, "lengths")
    # Padding may hold anything, and 0 times a NaN would spoil the gradient of the weights.
    terms = {"active": ir.reshape(active, (steps, items, 1)), "x": x}
    arrays["x"] = pointwise(chosen, terms, dtype)
    return arrays, active, dtype


def _results(outputs: Sequence[Value], dtype: DType) -> Any:
    (steps, items, count, size), results = outputs[0].shape, []
    for n, each in enumerate(outputs):
        shape = each.shape[2 - count :] if n else (steps, items, count * size)
        results.append(cast(ir.reshape(each, shape), Spec(shape, dtype)))
    return tuple(results)


@op(autocast="narrow")
def lstm(
    x: ArrayLike,
    weight_ih: ArrayLike,
    weight_hh: ArrayLike,
    bias: ArrayLike | None = None,
    h0: ArrayLike | None = None,
    c0: ArrayLike | None = None,
    *,
    lengths: Indices | None = None,
    peepholes: ArrayLike | None = None,
    direction: Direction = "forward",
    cell_clip: float | None = None,
) -> tuple[Array, Array, Array]:
    """One layer of long short-term memory, with the weights and the gates of PyTorch's `LSTM`.

    >>> y, h, c = dm.lstm(np.ones((3, 2, 5)), np.ones((4, 5)), np.ones((4, 1)), lengths=[3, 1])
    >>> y[..., 0].round(2).tolist(), c.round(2).tolist()
    ([[0.75, 0.75], [0.96, 0.0], [0.99, 0.0]], [[2.98], [0.99]])

    The gates are input, forget, candidate and output, each of `H` units. If the layer is
    bidirectional, all arrays but `x` and `lengths` have a further first axis: forward and reverse.

    Args:
        x: Of shape `(steps, batch, inputs)`.
        weight_ih: Of shape `(4 * H, inputs)`.
        weight_hh: Of shape `(4 * H, H)`.
        bias: Of shape `(4 * H,)`: the sum of PyTorch's two.
        h0, c0: The first states, of shape `(batch, H)`. By default, zeros.
        lengths: The steps of each sequence. Beyond them its outputs are 0 and its states stay, so
            in reverse it starts from its own last step.
        peepholes: Of shape `(3, H)`: the weights of the cell state in the input, forget and output
            gates. The last sees the new state.
        direction: The order in which the steps are taken, or both.
        cell_clip: The cell state is kept within this distance of 0.

    Returns:
        The output at each step, of shape `(steps, batch, H)`, or with `2 * H` for both directions;
        and the last `h` and `c`, in the shape of `h0`. They have the common dtype of the arrays.
    """
    given = {"x": x, "weight_ih": weight_ih, "weight_hh": weight_hh, "bias": bias, "h0": h0}
    found, active, dtype = _checked(
        4, direction, lengths, given | {"c0": c0, "peepholes": peepholes}
    )
    exact, firsts = dtype_of(working(dtype)), [found.get("h0"), found.get("c0")]
    weights = found["weight_ih"], found["weight_hh"]
    vectors = [found["peepholes"].picked(1, n) for n in range(3 * ("peepholes" in found))]
    if cell_clip is not None:
        limit = parameter(bounded(cell_clip, "cell_clip", 0), "cell_clip", exact)
        vectors.append(limit.broadcast(weights[1].shape[::2]))

    def rule(p: Any, s: Any, h: Formula, c: Formula, *more: Formula) -> Sequence[Formula]:
        sums, clip = list(map(Formula.__add__, p, s)), None if cell_clip is None else more[-1]
        return Cell().lstm(sums, c, more[:3] if "peepholes" in found else (f.ZERO,) * 3, clip)

    made = layer(found["x"], weights, found.get("bias"), active, firsts, direction, exact)
    return _results(made.run(rule, vectors), dtype)  # type: ignore[no-any-return]


@op(autocast="narrow")
def gru(
    x: ArrayLike,
    weight_ih: ArrayLike,
    weight_hh: ArrayLike,
    bias_ih: ArrayLike | None = None,
    bias_hh: ArrayLike | None = None,
    h0: ArrayLike | None = None,
    *,
    lengths: Indices | None = None,
    direction: Direction = "forward",
) -> tuple[Array, Array]:
    """One layer of gated recurrent units, with the weights and the gates of PyTorch's `GRU`.

    >>> y, h = dm.gru(np.ones((3, 1, 1)), np.ones((3, 1)), np.ones((3, 1)))
    >>> y.round(2).ravel().tolist(), h.shape
    ([0.2, 0.35, 0.45], (1, 1))

    The gates are reset, update and candidate, each of `H` units. The reset gate scales the
    candidate's recurrent product with its bias. The axes are as in `lstm`.

    Args:
        weight_ih: Of shape `(3 * H, inputs)`.
        weight_hh: Of shape `(3 * H, H)`.
        bias_ih, bias_hh: Of shape `(3 * H,)`.
        h0: The first state, of shape `(batch, H)`. By default, zeros.
        ...: As in `lstm`.

    Returns:
        The output at each step and the last state, as `lstm` gives them.
    """
    given = {"x": x, "weight_ih": weight_ih, "weight_hh": weight_hh, "bias_ih": bias_ih}
    found, active, dtype = _checked(3, direction, lengths, given | {"bias_hh": bias_hh, "h0": h0})
    exact, weights = dtype_of(working(dtype)), (found["weight_ih"], found["weight_hh"])
    bias, own = gru_biases(found.get("bias_ih"), found.get("bias_hh"), exact)
    made = layer(found["x"], weights, bias, active, [found.get("h0")], direction, exact)
    return _results(made.gru(Cell(), 0, own), dtype)  # type: ignore[no-any-return]


def gru_biases(ih: Value | None, hh: Value | None, dtype: DType) -> tuple[Any, list[Value]]:
    """The bias of the shares, and any that the reset gate scales."""
    if hh is None:
        return ih, []
    size = hh.shape[1] // 3
    terms = {
        "gate": ir.constant([[1], [1], [0]], bool),
        "hh": ir.reshape(hh, (hh.shape[0], 3, size)),
    }
    terms |= {"ih": ir.reshape(ih, terms["hh"].shape)} if ih else {}
    total = pointwise(lambda on, hh, ih=f.ZERO: chosen(on, hh) + ih, terms, dtype)
    return total, [hh.narrowed(1, 2 * size, 3 * size)]
