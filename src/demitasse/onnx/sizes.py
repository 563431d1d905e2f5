"""What exporters compute from shapes is worked out while tracing, and so leaves no node.

Operators that give a view need no rule here: a view of an array of sizes can be read as it is.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from demitasse import ir
from demitasse.ir.dtypes import FLOAT32, FLOAT64, DType
from demitasse.ir.values import Value
from demitasse.onnx.tensors import dtype_from

#: The most elements of an array that is worked out.
_FEW = 64
#: The integers that floats hold exactly.
_WHOLE = {FLOAT32: 1 << 24, FLOAT64: 1 << 53}


def _is_trivial(a: int, b: int) -> bool:
    """Whether to guard on a comparison. Sizes up to 1 have variants of their own anyway."""
    return any(not ir.varies(x) and x <= 1 for x in (a, b)) and not ir.stage_of(a - b)


def _greater(a: int, b: int) -> int:
    return int(a > b) if _is_trivial(a, b) else ir.exceeds(a, b)


def _equal(a: int, b: int) -> int:
    return int(a == b) if _is_trivial(a, b) else 1 - _greater(a, b) - _greater(b, a)


def _quotient(a: int, b: int) -> int:
    """Rounded towards 0."""
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


def _each(function: Callable[..., int]) -> Callable[..., Any]:
    return lambda *arrays: np.frompyfunc(function, len(arrays), 1)(*arrays)


def _folded(function: Callable[[int, int], int]) -> Callable[..., Any]:
    return _each(lambda *entries: functools.reduce(function, entries))


def _least(a: int, b: int) -> int:
    return min(a, b) if _is_trivial(a, b) else ir.minimum(a, b)


def _most(a: int, b: int) -> int:
    return max(a, b) if _is_trivial(a, b) else ir.maximum(a, b)


def _mod(a: Any, b: Any, fmod: int) -> Any:
    return _each(lambda a, b: a - _quotient(a, b) * b if fmod else a % b)(a, b)


def _reduction(function: Callable[[int, int], int]) -> Callable[..., Any]:
    def reduce(x: Any, axes: Any = (), *, keepdims: int, noop_with_empty_axes: int = 0) -> Any:
        axes = tuple(np.ravel(() if axes is None else axes).tolist())
        chosen = axes if axes or noop_with_empty_axes else None
        ufunc = np.frompyfunc(function, 2, 1, identity=None)
        return ufunc.reduce(x, chosen, keepdims=bool(keepdims))

    return reduce


def _gather(x: Any, indices: Any, axis: int) -> Any:
    return x.take(indices.astype(np.int64), axis)


_COMPARISONS = {
    "Equal": _each(_equal),
    "Greater": _each(_greater),
    "GreaterOrEqual": _each(lambda a, b: 1 - _greater(b, a)),
    "Less": _each(lambda a, b: _greater(b, a)),
    "LessOrEqual": _each(lambda a, b: 1 - _greater(a, b)),
}
_RULES: dict[str, Callable[..., Any]] = _COMPARISONS | {
    "Abs": _each(abs),
    "Add": _each(operator.add),
    "And": _each(ir.minimum),
    "Concat": lambda *pieces, axis=1: np.concatenate(pieces, axis),
    "Div": _each(_quotient),
    "Gather": _gather,
    "Max": _folded(_most),
    "Min": _folded(_least),
    "Mod": _mod,
    "Mul": _each(operator.mul),
    "Neg": _each(operator.neg),
    "Not": _each(lambda x: 1 - x),
    "Or": _each(ir.maximum),
    "ReduceMax": _reduction(_most),
    "ReduceMin": _reduction(_least),
    "ReduceProd": _reduction(operator.mul),
    "ReduceSum": _reduction(operator.add),
    "Sub": _each(operator.sub),
    "Where": _each(lambda condition, yes, no: no + condition * (yes - no)),
    "Xor": _each(lambda a, b: 1 - _equal(a, b)),
}


def known(x: Value) -> list[int] | None:
    """The entries of a small array that holds sizes, or integers that are the same at every run."""
    if any(map(ir.varies, x.shape)) or x.size > _FEW:
        return None
    if x.dtype.kind in "biu" and ir.is_fixed(x):
        return [*map(int, ir.read(x).flat)]
    return ir.tracer().known_sizes(x)


def _holds(dtype: DType, entry: int) -> bool:
    if dtype.kind == "b" or (dtype.kind, dtype.itemsize) == ("i", 8):  # A run checks for overflow.
        return abs(ir.example_of(entry)) < (ir.LIMIT if ir.varies(entry) else 1 << 63)
    if dtype.kind in "iu":
        return bool(np.iinfo(dtype).min <= entry <= np.iinfo(dtype).max)
    return dtype in _WHOLE and -_WHOLE[dtype] <= entry <= _WHOLE[dtype]


def _is_bounded(entry: int) -> bool:
    """It adds a guard, so a product that outgrows a size is traced again, and wraps."""
    is_comparable = ir.varies(entry) and ir.stage_of(entry) != ir.LIMIT
    return not is_comparable or -ir.LIMIT < entry < ir.LIMIT


def worked_out(kind: str, inputs: Sequence[Any], attributes: Mapping[str, Any]) -> Value | None:
    """The result of a node that does arithmetic on sizes, or else None."""
    is_cast = kind in ("Cast", "CastLike")
    given = [x for x in (inputs[:1] if is_cast else inputs) if x is not None]
    if not ((is_cast or kind in _RULES) and any(map(ir.tracer().known_sizes, given))):
        return None
    if not (is_cast or all(x.dtype.kind in "biu" for x in given)):
        return None
    arrays = []
    for x in given:
        if (entries := known(x)) is None:
            return None
        arrays.append(np.array(entries, object).reshape(x.shape))
    dtype = (
        np.dtype(bool) if kind in _COMPARISONS else inputs[-(kind in ("Where", "CastLike"))].dtype
    )
    dtype = dtype_from(attributes["to"]) if kind == "Cast" else dtype
    try:
        if is_cast:
            found = _each(lambda x: 1 - _equal(x, 0) if dtype.kind == "b" else x)(*arrays)
        else:
            found = _RULES[kind](*arrays, **attributes)
        result = np.array(found, object)
        entries = result.ravel().tolist()
        is_held = result.size <= _FEW and all(_holds(dtype, x) for x in entries)
        is_held = is_held and (kind not in ("Mul", "ReduceProd") or all(map(_is_bounded, entries)))
    except (ArithmeticError, IndexError, TypeError, ValueError):
        return None  # The operator itself words a fault, and takes indices that vary.
    return ir.reshape(ir.constant(entries, dtype), result.shape) if is_held else None
