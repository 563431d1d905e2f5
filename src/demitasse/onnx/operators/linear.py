"""Matrix products."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from demitasse import ir
from demitasse.errors import BadValue
from demitasse.ir.dtypes import is_float
from demitasse.ir.values import Value
from demitasse.onnx.operators.common import at_least, converted, mapped
from demitasse.onnx.operators.reductions import reduced
from demitasse.onnx.registry import NodeContext, operator
from demitasse.ops import levels, nibbles
from demitasse.ops.elementwise import broadcast_shapes
from demitasse.ops.linear import contract, gemm, matmul

_Labelled: TypeAlias = tuple[Value, Sequence[str]]
_TERM = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")


def _of_quantized(a: Value, b: Value) -> Value | None:
    """The product, if it can be found from the integers that its factors were made of."""
    if b.ndim == 2 and a.ndim and (found := nibbles.matmul(a, b)):
        return found
    if b.ndim > 1 and (parts := levels.as_integers(a, b, -1)):
        return mapped(lambda sums, scale: sums * scale, None, [levels.matmul(*parts[:2]), parts[2]])
    return None


@operator("MatMul")
def product(a: Value, b: Value) -> Value:
    result: Value = _of_quantized(a, b) or matmul(a, b)
    return result


@operator("Gemm")
def _gemm(
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    alpha: float,
    beta: float,
    transA: int,
    transB: int,
    broadcast: int = 1,
    site: NodeContext,
) -> Value:
    if a.ndim != 2 and site.version >= 29:
        a = a.permuted([*range(a.ndim - 2), a.ndim - 1, a.ndim - 2]) if transA and a.ndim > 1 else a
        shape = *at_least(a, 1).shape[:-1], at_least(b, 2).shape[not transB]
        rows = math.prod(shape[:-1])
        c = ir.reshape(c.broadcast(shape), (rows, shape[-1])) if c and c.ndim > 1 else c
        options: Any = {"alpha": alpha, "beta": beta, "transA": 0, "transB": transB, "site": site}
        return ir.reshape(_gemm(ir.reshape(a, (rows, a.shape[-1])), b, c, **options), shape)
    scales = [int(x) if not is_float(a.dtype) and x % 1 == 0 else x for x in (alpha, beta)]
    turned = {"trans_a": bool(transA), "trans_b": bool(transB)}
    if a.ndim == b.ndim == 2 and alpha == beta == 1:
        factors = [x.permuted([1, 0]) if turns else x for x, turns in ((a, transA), (b, transB))]
        if y := _of_quantized(*factors):
            return mapped(lambda y, c: y + c, None, [y, c.broadcast(y.shape)]) if c else y
    is_layer = is_float(a.dtype) and a.ndim == b.ndim == 2 and alpha == beta == 1
    if is_layer and c and c.shape == (b.shape[not transB],):
        labels = "km" if transA else "mk", "nk" if transB else "kn", "mn"
        result: Value = contract(a, b, labels, c)
        return result
    result = gemm(a, b, c, alpha=scales[0], beta=scales[1], **turned)
    return converted(result, a.dtype)


def _labels(term: str, rank: int | None, dots: int) -> list[str]:
    """The axes under an ellipsis are numbered from the last. With no rank there are `dots`."""
    if not (match := _TERM.fullmatch(term)):
        raise BadValue(f"{term!r} is no term of an equation")
    head, ellipsis, tail = match.groups()
    count = (dots if ellipsis else 0) if rank is None else rank - len(head + tail)
    if count < 0 or (count and not ellipsis):
        raise BadValue(f"{term!r} does not fit an input of {rank} axes")
    return [*head, *(f".{n}" for n in reversed(range(count))), *tail]


def _distinct(x: Value, labels: Sequence[str], sizes: dict[str, int]) -> _Labelled:
    """A repeated label takes the diagonal, and an axis of size 1 broadcasts."""
    x, strides = x.broadcast([sizes[label] for label in labels]), Counter[str]()
    for label, stride in zip(labels, x.strides, strict=True):
        strides[label] += stride
    shape = tuple([sizes[label] for label in strides])
    return replace(x, shape=shape, strides=tuple(strides.values())), list(strides)


def _only(term: _Labelled, kept: Collection[str]) -> _Labelled:
    """Summed over its other labels."""
    x, labels = term
    if not (axes := [axis for axis, label in enumerate(labels) if label not in kept]):
        return term
    shape = [size for axis, size in enumerate(x.shape) if axis not in axes]
    return ir.reshape(reduced("sum", x, axes), shape), [x for x in labels if x in kept]


@operator("Einsum")
def _einsum(*inputs: Value, equation: str) -> Value:
    left, arrow, right = equation.replace(" ", "").partition("->")
    if len(texts := left.split(",")) != len(inputs):
        raise BadValue(f"{equation!r} does not fit {len(inputs)} inputs")
    labels = [_labels(text, x.ndim, 0) for text, x in zip(texts, inputs, strict=True)]
    sizes, counts = dict[str, int](), Counter(label for each in labels for label in each)
    for x, each in zip(inputs, labels, strict=True):
        for label, size in zip(each, x.shape, strict=True):
            (sizes[label],) = broadcast_shapes({label: (size,), "another": (sizes.get(label, 1),)})
    once = "".join(sorted(label for label, n in counts.items() if n == 1 and label.isalpha()))
    out = _labels(right if arrow else f"...{once}", None, sum(x[0] == "." for x in sizes))
    if len(set(out)) < len(out) or not set(out) <= sizes.keys():
        raise BadValue(f"in {equation!r}, the result repeats a label or has a new one")
    total, *terms = (_distinct(x, each, sizes) for x, each in zip(inputs, labels, strict=True))
    while terms:
        term, *terms = terms
        later = {*out, *(label for _, each in terms for label in each)}
        (a, rows), (b, columns) = (
            _only(one, {*later, *other[1]}) for one, other in ((total, term), (term, total))
        )
        kept = [label for label in dict.fromkeys([*rows, *columns]) if label in later]
        total = contract(a, b, (rows, columns, kept)), kept
    result, order = _only(total, out)
    return result.permuted([order.index(label) for label in out])


@operator("Det")
def _det(x: Value) -> Value:
    if at_least(x, 2).shape[-1] != x.shape[-2]:
        raise BadValue(f"X has shape {x.shape}, but must hold square matrices")
    flops = x.size * x.shape[-1]
    return ir.host(lambda x: np.linalg.det(x.astype(float)), [x], x.shape[:-2], x.dtype, flops)
