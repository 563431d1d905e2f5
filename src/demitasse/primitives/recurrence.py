"""`Recurrence`: a recurrent layer whose step is one product and some formulas."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from demitasse import ir
from demitasse.ir.control import flipped, scan
from demitasse.ir.dtypes import DType
from demitasse.ir.primitive import Arrays, Movement
from demitasse.ir.spec import Cost, Spec, bytes_of, elements
from demitasse.ir.values import Value
from demitasse.jit.sizes import maximum, minimum
from demitasse.jit.types import VectorShape, type_of
from demitasse.jit.values import known
from demitasse.kernels import formula as f
from demitasse.kernels.cpu import recurrence as kernels
from demitasse.kernels.cpu.register_tile import RegisterTile
from demitasse.kernels.cpu.tasks import Partition
from demitasse.kernels.formula import Formula
from demitasse.plans.plan import Plan, Tensor
from demitasse.plans.strided import Strided, copy, laid_out
from demitasse.primitives.einsum import Einsum
from demitasse.primitives.pieces import Concatenate, Split
from demitasse.primitives.segments.gather_apply import elementwise


@dataclass(frozen=True)
class Recurrence(Movement):
    """Inputs: shares, weights, active, the first states, and any vectors.

    With T steps, N items, D directions, G gates and H units, the shapes are (T, N, D, G * H),
    (D, G * H, H), (T, N) or absent, (D, N, H) and (D, H). At a step that is not active, the output
    is 0 and the states stay.

    Outputs: the first state at each step, (T, N, D, H), and the last ones.
    """

    #: The next states. Their operands are the product of the first state and the weights for each
    #: gate, then each gate's share, the states and the vectors.
    formulas: tuple[Formula, ...]
    gates: int
    #: How many of the directions go forward. The others follow.
    forward: int
    dtype: DType

    def shapes(self, inputs: Arrays) -> Sequence[Spec]:
        out = Spec((*inputs[0].shape[:3], inputs[1].shape[2]), self.dtype)
        return [out, *[Spec(inputs[3].shape, self.dtype)] * len(self.formulas)]

    def cost(self, inputs: Arrays) -> Cost:
        outputs, steps = (
            self.shapes(inputs),
            set[Formula]().union(*map(Formula.steps, self.formulas)),
        )
        flops = elements(outputs[0].shape, 2 * inputs[1].shape[1] + len(steps))
        return Cost(flops, bytes_of(*inputs), bytes_of(*outputs), bytes_of(inputs[1]))

    def plan(self, plan: Plan, inputs: Arrays, outputs: Sequence[Tensor]) -> None:
        (shares, weights, active, *rest), type = inputs, type_of(self.dtype)
        steps, items, directions, units = outputs[0].shape
        form = VectorShape(plan.target.lanes(type), max(4 // self.gates, 1))
        columns = form.size * self.gates
        # With 16 registers, a tile of 4 vectors would spill, so a panel takes two.
        parts, registers = form.parts * self.gates, plan.target.registers
        across = VectorShape(form.lanes, 2 if (parts, registers) == (4, 16) else parts)
        tile = RegisterTile(type, registers * 3 // 4 // across.parts, across, None, True)
        sizes = {"t": steps, "n": items, "d": directions, "g": self.gates, "u": units, "k": units}

        def sequences(x: Strided) -> kernels.Sequences:
            return kernels.Sequences(x.buffer, *map(x.stride, "tnd"))

        def readable(tensor: Tensor, labels: Any) -> kernels.Sequences:
            x = Strided.of(tensor, labels, sizes)
            is_fit = x.holds(type) and x.is_consecutive("u", sizes)
            return sequences(x if is_fit else laid_out(plan, type, [*x.strides], sizes, x))

        states = [Strided.of(x, [*"dnu"], sizes) for x in outputs[1:]]
        for first, state in zip(rest, states, strict=False):
            copy(plan, sizes, Strided.of(first, [*"dnu"], sizes), state)
        # More rows to a task read the weights less often.
        cut = Partition.of(items, tile.rows * minimum(maximum(items // (4 * tile.rows), 1), 8))
        layer = kernels.LayerBuffers(
            steps,
            units,
            self.forward,
            cut,
            _packed(
                plan, tile, form.size, sizes, Strided.of(weights, ["d", ("g", "u"), "k"], sizes)
            ),
            readable(shares, [*"tnd", ("g", "u")]),
            active and sequences(Strided.of(active, [*"tn"], sizes)),
            tuple([readable(x, [*"du"]) for x in rest[len(states) :]]),
            tuple(map(sequences, states)),
            sequences(Strided.of(outputs[0], [*"tndu"], sizes)),
            plan.private(type, known(cut.each) * -(-units // form.size) * columns),
        )
        cell = kernels.CellTile(self.formulas, self.gates, form, tile)
        plan.launch(kernels.recur, directions * cut.tasks, cell, layer)

    def decompose(self, inputs: Arrays) -> list[Value]:
        shares, weights, active, *rest = inputs
        firsts, vectors = rest[: len(self.formulas)], rest[len(self.formulas) :]

        def step(direction: int, state: Arrays, shares: Arrays) -> Arrays:
            products = gates_of(product(state[0], weights.picked(0, direction)), self.gates)
            own = [x.narrowed(0, direction, direction + 1) for x in vectors]
            return _staged(self.formulas, [*products, *shares, *state, *own], state[0])

        return over_time(step, shares, self.gates, active, firsts, self.forward)


def _packed(plan: Plan, tile: RegisterTile, width: int, sizes: Any, weights: Strided) -> Any:
    plan, (whole, rest) = plan.prepack(weights.buffer), divmod(sizes["u"], width)
    tiled = {**sizes, "u": width, "panel": -(-sizes["u"] // width)}
    packed = Strided.scratch(plan, tile.type, ["d", "panel", "k", "g", "u"], tiled)
    weights = weights.also({"panel": width * weights.stride("u")})
    copy(plan, tiled | {"panel": whole}, weights, packed)
    if rest:
        last = packed.at({"panel": whole}).without(["panel"])
        copy(plan, tiled, Strided.zeros(plan), last)
        copy(plan, tiled | {"u": rest}, weights.at({"panel": whole}), last, "u")
    return packed.buffer


def chosen(is_on: Formula, on: Formula, off: Formula = f.ZERO) -> Formula:
    return f.where(f.greater(is_on, 0), on, off)


def product(state: Value, weights: Value) -> Value:
    result: Value = ir.apply(Einsum((*"nk",), (*"uk",), (*"nu",), state.dtype), [state, weights])[0]
    return result


def gates_of(x: Value, count: int) -> Sequence[Value]:
    """Equal pieces of the last axis. They are copies if that makes their gradient one join."""
    size, axis = x.shape[-1] // count, x.ndim - 1
    if count > 1 and ir.tracer().budget is None:
        return ir.apply(Split((size,) * count, (x.dtype,) * count, axis), [x])
    return [x.narrowed(axis, n * size, (n + 1) * size) for n in range(count)]


def _staged(formulas: Sequence[Formula], arrays: list[Value], like: Value) -> list[Value]:
    """Each costly function is a node of its own, so that no gradient computes it many times."""
    done: dict[Formula, Formula] = {}

    def stored(formula: Formula) -> Formula:
        arrays.append(elementwise(lambda *_: formula, arrays, like))
        return f.operand(len(arrays) - 1)

    def staged(x: Formula) -> Formula:
        if x not in done and x.is_costly:
            inner = Formula(x.operation, *map(staged, x.arguments))
            done[x] = stored(inner) if inner.is_costly or x in formulas else inner
        return done.get(x, x)

    return [arrays[int((staged(x) if x.is_costly else stored(x)).number)] for x in formulas]


def over_time(
    step: Callable[[int, Arrays, Arrays], Arrays],
    shares: Value,
    gates: int,
    active: Value | None,
    firsts: Sequence[Value],
    forward: int,
) -> list[Value]:
    """A `Recurrence` as scans, with any `step(direction, states, shares)`."""
    steps, items, directions = *shares.shape[:2], ir.pin(shares.shape[2])
    pieces = gates_of(
        ir.reshape(shares, (steps, items, directions * shares.shape[3])), directions * gates
    )
    masks = [ir.reshape(active, (steps, items, 1))] if active else []

    def turn(direction: int, old: Arrays, slices: Arrays) -> tuple[Arrays, Arrays]:
        new = step(direction, old, slices[:gates])
        if not masks:
            return new, new[:1]
        kept = [elementwise(chosen, [slices[-1], *x], x[0]) for x in zip(new, old, strict=True)]
        return kept, [elementwise(chosen, [slices[-1], new[0]], new[0])]

    results = []
    for n in range(directions):
        ordered = flipped if n >= forward else lambda x: x
        scanned = list(map(ordered, [*pieces[n * gates :][:gates], *masks]))
        lasts, (out,) = scan(partial(turn, n), [x.picked(0, n) for x in firsts], scanned, steps)
        results.append([ir.reshape(ordered(out), (steps, items, 1, out.shape[2]))])
        results[-1] += [ir.reshape(x, (1, *x.shape)) for x in lasts]
    return joined(results)


def joined(directions: Sequence[Sequence[Value]]) -> list[Value]:
    """The outputs of several layers, as those of one."""
    return [
        ir.apply(Concatenate(each[0].dtype, 0 if n else 2), each)[0]
        for n, each in enumerate(zip(*directions, strict=True))
    ]
