"""Values of float16 and bfloat16, which a model works on through *twins* in float32."""

from __future__ import annotations

import numpy as np

from demitasse import ir
from demitasse.ir.dtypes import FLOAT32, FLOAT64, DType, working
from demitasse.ir.source import count_work
from demitasse.ir.spec import Spec
from demitasse.ir.values import Value, alike
from demitasse.kernels.formula import operand
from demitasse.primitives.segments.gather_apply import Elementwise

#: Constants of up to this many elements are not worth a kernel.
FEW = 64


class _Twins(dict[tuple[int, DType], Value]):
    """Each slot that has been converted, by the new dtype."""


class _Halves(dict[int, Value]):
    """The twins that lost by it, by the slots that they were made from."""


def twin(x: Value, dtype: DType) -> Value:
    """A half in float32, or the reverse. Going back gives the original, so nothing is lost.

    The node that converts is dropped unless another reads its result.
    """
    tracer = ir.tracer()
    if (x.slot, dtype) not in (twins := tracer.memo(_Twins)):
        whole = tracer.graph.slots[x.slot]
        count_work(-1)  # The limit is on the nodes that the file asks for.
        if ir.is_fixed(whole) and whole.size <= FEW:
            made = ir.host(np.asarray, [whole], whole.shape, dtype)
        else:
            cast = Elementwise(operand(0), working(FLOAT32), Spec(whole.shape, dtype))
            (made,) = ir.apply(cast, [whole])
        twins |= {(x.slot, dtype): made, (made.slot, x.dtype): whole}
        if dtype.itemsize < x.dtype.itemsize:
            tracer.memo(_Halves)[x.slot] = made
    return alike(x, twins[x.slot, dtype])


def is_rounded(x: Value) -> bool:
    """Whether its twin holds more than it does."""
    found = ir.tracer().memo(_Twins).get((x.slot, FLOAT32))
    return found is not None and found.slot in ir.tracer().memo(_Halves)


def before_casts(x: Value) -> Value:
    """The half whose twin `x` is, as it is or in float64. Or else `x`."""
    node, source, halves = ir.tracer().makers.get(x.slot), x, ir.tracer().memo(_Halves)
    if node and isinstance(node.primitive, Elementwise) and x.dtype == FLOAT64:
        is_cast = node.primitive.formula == operand(0) and node.inputs[0].shape == x.shape
        source = node.inputs[0] if is_cast and x == node.outputs[0] else x
    return alike(source, halves[source.slot]) if source.slot in halves else x
