"""The graph: values, nodes, primitives, and the tracer that records them.

An operator is a function that calls the names below. They go to the current interpreter.
"""

from demitasse.ir.context import (
    apply,
    array,
    constant,
    copy,
    count,
    declare,
    empty,
    first,
    foreign,
    host,
    integers,
    is_fixed,
    narrow,
    placeholder,
    read,
    read_sizes,
    require,
    reshape,
    tracer,
    update,
)
from demitasse.jit.sizes import LIMIT, example_of, exceeds, is_same, maximum, minimum, pin, varies

__all__ = [
    "LIMIT",
    "apply",
    "array",
    "constant",
    "copy",
    "count",
    "declare",
    "empty",
    "example_of",
    "exceeds",
    "first",
    "foreign",
    "host",
    "integers",
    "is_fixed",
    "is_same",
    "maximum",
    "minimum",
    "narrow",
    "pin",
    "placeholder",
    "read",
    "read_sizes",
    "require",
    "reshape",
    "tracer",
    "update",
    "varies",
]
