"""The gradient of attention, a block of queries at a time, so that few scores exist at once."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from demitasse import ir
from demitasse.ir.control import scan
from demitasse.ir.dtypes import dtype_of
from demitasse.ir.primitive import Arrays
from demitasse.ir.spec import Spec
from demitasse.ir.values import Value
from demitasse.kernels.formula import Formula
from demitasse.primitives.attention import Attention
from demitasse.primitives.movement import cast
from demitasse.primitives.pieces import Concatenate
from demitasse.primitives.segments.gather_apply import elementwise

#: Enough that adding up the blocks' gradients of the keys and values costs little.
_BLOCK = 128


def by_query_blocks(
    op: Attention,
    pull: Callable[..., Arrays],
    inputs: Arrays,
    grads: Arrays,
    wanted: Sequence[bool],
) -> Arrays:
    """The last block takes the queries that are left over too. `pull` is `autodiff.pull`."""
    queries, axis = op.shape[-2], len(op.shape) - 2
    if queries < 2 * _BLOCK:
        return pull(lambda *x: op.decompose(x), inputs, grads, wanted)
    seed = grads[0].permuted([op.order.index(n) for n in range(axis + 2)])
    op, inputs = replace(op, is_by_query=False).spelt_out(inputs)
    wanted = [*wanted, *[False] * (len(inputs) - len(wanted))]
    cut = [n for n, x in enumerate(inputs) if n not in (1, 2) and x.shape[axis] != 1]
    own = [n for n in cut if wanted[n]]
    shared = [n for n, want in enumerate(wanted) if want and n not in cut]
    # Sums over the blocks are not rounded to halves on the way.
    exact = dtype_of(op.type)
    whole = [cast(x, Spec(x.shape, exact)) if n in shared else x for n, x in enumerate(inputs)]

    def of_block(seed: Value, *parts: Value) -> tuple[Arrays, Arrays]:
        block = replace(op, shape=(*op.shape[:-2], seed.shape[axis], op.shape[-1]))
        given = dict(enumerate(whole)) | dict(zip(cut, parts, strict=True))
        found = pull(lambda *x: block.decompose(x), [*given.values()], [seed], wanted)
        return [found[n] for n in shared], [found[n] for n in own]

    def step(totals: Arrays, slices: Arrays) -> tuple[Arrays, Arrays]:
        more, parts = of_block(*slices)
        return [
            elementwise(Formula.__add__, x, x[0]) for x in zip(totals, more, strict=True)
        ], parts

    turns, arrays = queries // _BLOCK - 1, [seed, *[whole[n] for n in cut]]
    totals, lasts = of_block(*[x.narrowed(axis, turns * _BLOCK, queries) for x in arrays])
    totals, stacks = scan(step, totals, [_in_blocks(x, turns) for x in arrays], turns)
    found = dict(zip(shared, totals, strict=True))
    for n, stack, last in zip(own, stacks, lasts, strict=True):
        ordered = stack.permuted([*range(1, axis + 1), 0, axis + 1, axis + 2])
        rows = ir.reshape(ordered, (*last.shape[:-2], turns * _BLOCK, last.shape[-1]))
        (found[n],) = ir.apply(Concatenate(last.dtype, axis), [rows, last])
    return [found.get(n) for n in range(len(inputs))]


def _in_blocks(x: Value, count: int) -> Value:
    """The first so many blocks of its rows, along a new first axis."""
    strides = _BLOCK * x.strides[-2], *x.strides
    shape = count, *x.shape[:-2], _BLOCK, x.shape[-1]
    return replace(x, shape=shape, strides=strides, is_view=True)
