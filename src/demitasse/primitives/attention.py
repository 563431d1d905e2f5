"""`Attention`: a product, a formula, a softmax and another product, with no scores stored."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from demitasse import ir
from demitasse.ir.dtypes import INT32, DType, dtype_of
from demitasse.ir.primitive import Array, Arrays, Movement
from demitasse.ir.ragged import Grouping
from demitasse.ir.spec import Cost, Spec, bytes_of
from demitasse.jit.sizes import maximum, minimum
from demitasse.jit.types import Type, VectorShape
from demitasse.kernels import formula as f
from demitasse.kernels.cpu import attention as kernels
from demitasse.kernels.cpu.product import Matrices
from demitasse.kernels.cpu.register_tile import RegisterTile
from demitasse.kernels.cpu.tasks import Partition
from demitasse.kernels.formula import Formula
from demitasse.plans.plan import Plan, Tensor
from demitasse.plans.strided import Sizes, Strided, copy, laid_out, merged, writable
from demitasse.primitives.einsum import Einsum
from demitasse.primitives.movement import cast
from demitasse.primitives.segments.gather_apply import elementwise
from demitasse.primitives.segments.softmax import Softmax
from demitasse.primitives.series import Arange

#: A task takes up to so many tiles of queries through each block of keys, if enough tasks remain.
_TILES, _TASKS = 8, 32


@dataclass(frozen=True)
class Attention(Movement):
    """Inputs: queries, keys and values, each `[..., rows, features]`, and operands of the scores.

    All have one rank, and broadcast to the batch. The operands broadcast to the scores' `shape`.
    """

    shape: tuple[int, ...]
    #: Operand 0 is the dot product of a query and a key.
    score: Formula
    type: Type
    dtype: DType
    blind: kernels.Blind
    #: Query i sees no key after i + reach.
    reach: int | None = None
    #: The result's axis of queries comes right after its first, as it does once heads are joined.
    is_by_query: bool = False

    @property
    def order(self) -> list[int]:
        """The result's axes, as it would have them beside the inputs."""
        *batch, queries, features = range(len(self.shape))
        return (
            [*batch[:1], queries, *batch[1:], features]
            if self.is_by_query
            else [*range(features + 1)]
        )

    def shapes(self, inputs: Arrays) -> Sequence[Spec]:
        shape = *self.shape[:-1], inputs[2].shape[-1]
        return [Spec([shape[axis] for axis in self.order], self.dtype)]

    def cost(self, inputs: Arrays) -> Cost:
        each = 2 * (inputs[0].shape[-1] + inputs[2].shape[-1]) + 5 + len(self.score.steps())
        return Cost(math.prod(self.shape) * each, bytes_of(*inputs), bytes_of(*self.shapes(inputs)))

    def _labels(self, x: Array, *last: str) -> tuple[str, ...]:
        pairs = enumerate(zip(x.shape[:-2], self.shape, strict=False))
        return *[str(axis) if size == whole else "" for axis, (size, whole) in pairs], *last

    def plan(self, plan: Plan, inputs: Arrays, outputs: Sequence[Tensor]) -> None:
        batch, type = [*map(str, range(len(self.shape) - 2))], self.type
        sizes = dict(zip([*batch, "q", "k"], self.shape, strict=True))
        sizes |= {"d": inputs[0].shape[-1], "e": inputs[2].shape[-1]}
        labels = [*batch, "q", "e"]
        result = Strided.of(outputs[0], [labels[axis] for axis in self.order], sizes)
        if any(size == 0 for label, size in sizes.items() if label != "d"):
            copy(plan, sizes, Strided.zeros(plan), result)
            return
        lane = "k" if sizes["q"] == 1 else "q"
        q, k, v = (
            _readable(plan, type, sizes, Strided.broadcast(x, [*batch, *axes], sizes), axes[1])
            for x, axes in zip(inputs, ("qd", "kd", "ke"), strict=False)
        )
        extras = [Strided.broadcast(x, [*batch, "q", "k"], sizes) for x in inputs[3:]]
        extras = [
            _readable(plan, x.buffer.type, sizes, x, lane) if lane in x.strides else x
            for x in extras
        ]
        with writable(plan, type, "e", sizes, result) as out:
            items, strides = merged(batch, sizes, q, k, v, out, *extras)
            matrices = [
                Matrices(x.buffer, tuple(steps))
                for x, steps in zip([q, k, v, out, *extras], strides, strict=True)
            ]
            arrays = zip(
                matrices, (q, k, v, out), map(tuple, ("qd", "kd", "ke", "qe")), strict=False
            )
            rows = [kernels.Rows(m, x.stride(a), sizes[b]) for m, x, (a, b) in arrays]
            operands = [
                kernels.Extra(m, x.stride("k"), lane in x.strides)
                for m, x in zip(matrices[4:], extras, strict=True)
            ]
            self._launch(plan, sizes, tuple(items), rows, tuple(operands))

    def _launch(
        self,
        plan: Plan,
        sizes: Sizes,
        batch: tuple[int, ...],
        rows: Sequence[kernels.Rows],
        extras: tuple[kernels.Extra, ...],
    ) -> None:
        type, items, lanes = self.type, math.prod(batch), plan.target.lanes(self.type)
        form, tasks = VectorShape(lanes, 2), max(_TASKS, 4 * plan.threads)
        tiles = minimum(maximum(items * sizes["q"] // (tasks * form.size), 1), _TILES)
        cut = Partition.of(sizes["q"], tiles * form.size)
        if is_single := sizes["q"] == 1:
            room = sizes["k"] + lanes
        else:
            each = sum(kernels.tile_rows(sizes["d"], sizes["e"], lanes)) + 2
            room = (kernels.KEYS + tiles * each) * form.size
        q, k, v, out = rows
        how = self.score, extras, self.blind, plan.private(type, room)
        job = kernels.Attend(type, batch, cut, sizes["k"], self.reach, q, k, v, out, *how)
        if is_single:
            plan.launch(kernels.attend_once, items, job)
            return
        height = 6 if plan.target.registers == 16 else 8
        tile = RegisterTile(type, height, form, form.parts, exact=True, unroll=4, has_rest=True)
        is_low = sizes["e"] < height or (height == 6 and -sizes["e"] % 6 * 10 > sizes["e"])
        second = replace(tile, rows=1 if sizes["e"] < 4 else 4) if is_low else tile
        plan.launch(kernels.attend, items * cut.tasks, job, tile, second)

    def spelt_out(self, inputs: Arrays) -> tuple[Attention, Arrays]:
        """The same with no `reach`, but two more operands: the places of queries and of keys."""
        if self.reach is None:
            return self, inputs
        (*batch, queries, keys), arrays = self.shape, [*inputs]
        for first, shape in (self.reach, (queries, 1)), (0, (1, keys)):
            (places,) = ir.apply(Arange(math.prod(shape), first, 1, INT32), [])
            arrays.append(ir.reshape(places, (*[1] * len(batch), *shape)))
        is_later = f.greater(f.operand(len(arrays) - 3), f.operand(len(arrays) - 4))
        return replace(self, score=f.where(is_later, -math.inf, self.score), reach=None), arrays

    def scores(self, inputs: Arrays) -> Array:
        (op, (q, k, _, *extras)), exact = self.spelt_out(inputs), dtype_of(self.type)
        full = [
            max(pair, key=lambda size: size != 1)
            for pair in zip(q.shape[:-2], k.shape[:-2], strict=True)
        ]
        inner = replace(self, shape=(*full, *self.shape[-2:]))
        labels = inner._labels(q, "m", "k"), inner._labels(k, "n", "k")
        product = Einsum(*labels, (*map(str, range(len(full))), "m", "n"), exact)
        arrays = [*ir.apply(product, [q, k]), *extras]
        return elementwise(
            lambda *x: op.score.replace(dict(enumerate(x))), arrays, Spec(self.shape, exact)
        )

    def weights(self, scores: Array) -> Array:
        softmax = Softmax(
            Grouping("even", 1), len(self.shape) - 1, False, masks=self.blind != "nan"
        )
        (found,) = ir.apply(softmax, (scores, None, None, None))
        if self.blind != "guarded":
            return found
        return elementwise(lambda x: f.where(f.is_nan(x), 0, x), [found], found)

    def decompose(self, inputs: Arrays) -> Arrays:
        batch, v = [*map(str, range(len(self.shape) - 2))], inputs[2]
        out = tuple([[*batch, "m", "n"][axis] for axis in self.order])
        product = Einsum((*batch, "m", "k"), self._labels(v, "k", "n"), out, dtype_of(self.type))
        (result,) = ir.apply(product, [self.weights(self.scores(inputs)), v])
        return [cast(result, Spec(result.shape, self.dtype))]


def _readable(plan: Plan, type: Type, sizes: Sizes, x: Strided, last: str) -> Strided:
    x = x.also({last: x.stride(last)})
    if x.holds(type) and x.is_consecutive(last, sizes):
        return x
    return laid_out(plan, type, x.order(last), sizes, x)
