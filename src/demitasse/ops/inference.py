"""`dm.infer`: trace a call with no values, and read the graph."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from demitasse.errors import Error, error_context
from demitasse.ir.containers import StandIn, arrays_in
from demitasse.ir.interpreter import using
from demitasse.ir.nodes import ReadSize
from demitasse.ir.spec import Cost, Spec, total
from demitasse.ir.tracer import Tracer
from demitasse.ops import traced
from demitasse.ops.arguments import Arguments
from demitasse.ops.registry import definition_of
from demitasse.runtime.evaluator import EVALUATOR

#: For a largest id or the like. One more than each has many divisors, and so suits most reshapes.
_STAND_INS = 720_719, 1_441_439


@dataclass(frozen=True)
class Inference:
    """What a call would give and cost. A figure that depends on values is `None`.

    Args:
        outputs: A `Spec` for each result.
        flops: The arithmetic operations.
        bytes_read, bytes_written: A gathered row counts once for every time that it is gathered.
        param_bytes: The size of the tables and weights that the call draws on.
    """

    __module__ = "demitasse"

    outputs: list[Spec]
    flops: int | None
    bytes_read: int | None
    bytes_written: int | None
    param_bytes: int | None


def infer(op: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Inference:
    """The shapes and the cost of a call, without making it. A `Spec` may stand for any array.

    >>> table, indices = dm.Spec((100, 16), "float32"), dm.Spec((3, 5), "int32")
    >>> found = dm.infer(dm.embedding_bag, table, indices, "sum")
    >>> found.outputs, found.flops, found.bytes_read
    ([Spec((3, 16), 'float32')], 240, 1020)

    `op` is an operator, or any function that is built from operators.
    """
    if (definition := definition_of(op, "infer")) is None:
        return _of_a_function(op, args, kwargs)
    with using(Tracer(EVALUATOR, unknown="none")) as tracer, error_context(definition.name):
        arguments = Arguments(definition.kinds, definition.named(args, kwargs), (Spec, StandIn))
        values = list(map(traced.input_for, arguments.arrays, arguments.names()))
        given = arguments.joined(values, arguments.sizes, arguments.numbers)
        result = definition.function(**given)
    return _read(tracer, result)


def _of_a_function(function: Callable[..., Any], args: Any, kwargs: Any) -> Inference:
    """If a size depends on values, it is traced for two, and what differs between them is None."""
    found = []
    for size in _STAND_INS:
        with using(Tracer(EVALUATOR, unknown="none", stand_in=size)) as tracer:
            try:
                result = traced.call("infer", function, args, kwargs).result
            except Error as error:
                if tracer.has_unknowns:
                    note = f"about {size + 1} stands for a size that depends on values"
                    error.args = (f"{error.args[0]} ({note})",)
                raise
        found.append(_read(tracer, result))
        if not tracer.has_unknowns:
            return found[0]

    def common(*pair: Any) -> Any:
        return pair[0] if pair[0] == pair[1] else None

    first, second = ([*vars(each).values()] for each in found)
    pairs = zip(first[0], second[0], strict=True)
    outputs = [Spec([*map(common, x.shape, y.shape)], x.dtype) for x, y in pairs]
    return Inference(outputs, *map(common, first[1:], second[1:]))


def _read(tracer: Tracer, result: Any) -> Inference:
    # Finding a size, such as the largest id, is no part of the cost.
    sizes = {x.inputs[0].slot for x in tracer.graph.nodes if isinstance(x.primitive, ReadSize)}
    nodes = [x for x in tracer.graph.nodes if x.has_kernel]
    nodes = [x for x in nodes if not (len(x.outputs) == 1 and x.outputs[0].slot in sizes)]
    cost = Cost()
    for node in nodes:
        cost = Cost(*map(total, cost, node.cost()))
    outputs = nodes[-1].outputs if result is None and nodes else arrays_in(result)
    return Inference([Spec(x.shape, x.dtype) for x in outputs], *cost)
