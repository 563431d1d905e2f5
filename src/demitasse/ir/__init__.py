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

__all__ = [
    "apply",
    "array",
    "constant",
    "copy",
    "count",
    "declare",
    "empty",
    "first",
    "foreign",
    "host",
    "integers",
    "is_fixed",
    "narrow",
    "placeholder",
    "read",
    "read_sizes",
    "require",
    "reshape",
    "tracer",
    "update",
]
