"""Tensor trains

A large matrix that is stored as a chain of small cores, one for each factor of its sizes.
"""

from __future__ import annotations

import math
from typing import Any

from demitasse import ir
from demitasse.caffe2.operators.common import (
    column,
    holding,
    matrix,
    pullback,
    with_rank,
)
from demitasse.caffe2.operators.indexing import require_below
from demitasse.caffe2.operators.lengths import vector_of_integers
from demitasse.caffe2.runtime.arguments import Ints
from demitasse.caffe2.runtime.backward import Backward
from demitasse.caffe2.runtime.schema import operator
from demitasse.errors import BadValue
from demitasse.ir.dtypes import INT64, floating
from demitasse.ir.values import Value
from demitasse.kernels import formula as f
from demitasse.kernels.formula import Formula
from demitasse.ops.elementwise import evaluated, pointwise
from demitasse.ops.linear import matmul
from demitasse.ops.movement import take
from demitasse.ops.reductions import segment_reduce


@operator("TT")
def _layer(
    x: Value, b: Value, cores: Value, *, inp_sizes: Ints, out_sizes: Ints, tt_ranks: Ints
) -> Any:
    """`FC` with a train for its weights. `cores` holds the last core first."""
    counts, ends = {len(inp_sizes), len(out_sizes), len(tt_ranks) - 1}, tt_ranks[:1] + tt_ranks[-1:]
    if len(counts) > 1 or ends != (1, 1) or min(inp_sizes + out_sizes + tt_ranks) < 1:
        raise BadValue("each core needs two sizes above 0, and a rank on each side, 1 at the ends")
    with_rank(x, "x", 2)
    floating(x.dtype, "x")
    batch, start = x.shape[0], 0
    y = holding(x, (batch, math.prod(inp_sizes)), "x")
    links = [*zip(inp_sizes, tt_ranks[1:], tt_ranks[:-1], out_sizes, strict=True)]
    cores = holding(cores, [sum(map(math.prod, links))], "cores")
    for size, rank, next_rank, width in reversed(links):
        depth, end = size * rank, start + size * rank * next_rank * width
        core = ir.reshape(ir.narrow(cores, 0, start, end), (depth, next_rank * width))
        y = matmul(ir.reshape(y, (y.size // depth, depth)), core)
        y, start = ir.reshape(y, (y.size // width, width)).permuted([1, 0]), end
    y = ir.reshape(y, (math.prod(out_sizes), batch)).permuted([1, 0])
    return evaluated(Formula.__add__, y=y, b=holding(b, y.shape[1:], "b"))


def _products(cores: list[Value], digits: Value) -> list[Value]:
    """For each index, the product of its slices of the first core, the first two, and all three."""
    count, found = digits.shape[0], list[Value]()
    for number, core in enumerate(cores):
        with_rank(core, f"core{number}", 4, 4)
        floating(core.dtype, f"core{number}")
        _, rank, width, next_rank = core.shape
        if rank != (found[-1].shape[2] if found else 1) or (number == 2 and next_rank != 1):
            raise BadValue(f"core{number} has shape {core.shape}, whose ranks do not fit the chain")
        y = ir.reshape(take(core, digits.picked(1, number)), (count, rank, width * next_rank))
        y = matmul(found[-1], y) if found else y
        found.append(ir.reshape(y, (count, y.shape[1] * width, next_rank)))
    return found


def _bags(rows: Value, lengths: Value) -> Any:
    return segment_reduce(matrix(rows), lengths=lengths)


def _bag_gradient(backward: Backward) -> None:
    read = "core0 core1 core2 lengths first second ids dy"
    backward.emit("TTSparseLengthsSumGradient", read, "dcore0 dcore1 dcore2")


@operator("TTSparseLengthsSum", "y first second ids", gradient=_bag_gradient)
def _bag(
    core0: Value,
    core1: Value,
    core2: Value,
    indices: Value,
    lengths: Value,
    *,
    factor_i: Ints = (),
    factor_j: Ints = (),
    ranks: Ints = (),
    emb_size: int | None = None,
) -> list[Value]:
    """`SparseLengthsSum` of a train whose cores are `[rows, rank, width, next rank]`.

    The arguments only repeat those sizes. The other outputs are steps on the way.
    """
    vector_of_integers(indices, "indices")
    cores = [core0, core1, core2]
    if any(x.ndim != 4 for x in cores):
        raise BadValue("each core must have 4 axes")
    rows, links, widths, _ = zip(*(x.shape for x in cores), strict=True)
    stated = (
        factor_i or rows,
        factor_j or widths,
        ranks or (*links, 1),
        emb_size or math.prod(widths),
    )
    if stated != (found := (rows, widths, (*links, 1), math.prod(widths))):
        raise BadValue(f"factor_i, factor_j, ranks and emb_size are {stated}, but must be {found}")
    require_below(indices, math.prod(rows))
    terms = {"indices": column(indices), "base": ir.constant(rows, INT64)}
    terms["unit"] = ir.constant([1, rows[0], rows[0] * rows[1]], INT64)

    def digit(index: Formula, base: Formula, unit: Formula) -> Formula:
        return f.quotient(index, unit) - f.quotient(index, unit * base) * base

    first, second, whole = _products(cores, digits := pointwise(digit, terms, INT64))
    return [_bags(whole, lengths), first, second, digits]


@operator(
    "TTSparseLengthsSumGradient",
    "dcore0 dcore1 dcore2",
    inputs="core0 core1 core2 lengths first second ids dy",
)
def _bag_slopes(*inputs: Value) -> list[Value]:
    *cores, lengths, _, _, digits, dy = inputs
    if digits.ndim != 2 or digits.shape[1] != 3:
        raise BadValue(f"ids has shape {digits.shape}, but must have 3 columns")
    named = {f"core{number}": core for number, core in enumerate(cores)}
    return pullback(lambda *cores: _bags(_products([*cores], digits)[2], lengths), dy, **named)
