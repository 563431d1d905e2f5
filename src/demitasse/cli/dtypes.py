"""Arrays from files in the dtypes that a model takes: NumPy saves 64 bits unless it is told."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress

import numpy as np

from demitasse.errors import BadValue, Error
from demitasse.ir.dtypes import FLOAT32, INT32, DType, NumPyArray, is_float
from demitasse.ir.interpreter import using
from demitasse.ir.source import SourceGraph, blaming, needed, trace
from demitasse.ir.tracer import Tracer
from demitasse.runtime.evaluator import EVALUATOR


def _converted(name: str, array: NumPyArray, dtype: DType) -> NumPyArray:
    """Floats are rounded, and integers keep their values. Any other is for the model to refuse."""
    is_whole = array.dtype.kind in "iu"
    if not ((is_whole and dtype.kind in "iu") or (is_float(dtype) and array.dtype.kind in "iuf")):
        return array
    with np.errstate(all="ignore"):
        result = array.astype(dtype, copy=False)
        if is_whole:
            is_lost = (result.astype(array.dtype) != array) | ((result < 0) != (array < 0))
        else:
            is_lost = np.isfinite(array) & ~np.isfinite(result)
    if is_lost.any():
        raise BadValue(f"the input {name!r} has {array[is_lost][0]}, which does not fit in {dtype}")
    return result


def _usual(graph: SourceGraph, floats: bool) -> DType:
    """The dtype of most of the weights of that kind."""
    dtypes = [x.dtype for x in graph.weights.values()]
    counts = Counter(x for x in dtypes if (is_float(x) if floats else x.kind == "i"))
    return counts.most_common(1)[0][0] if counts else FLOAT32 if floats else INT32


def _is_taken(graph: SourceGraph, arrays: Mapping[str, NumPyArray], outputs: Sequence[str]) -> bool:
    with suppress(Error), blaming(str), using(Tracer(EVALUATOR)) as tracer:
        feeds = {name: tracer.input(x.shape, x.dtype, x.copy) for name, x in arrays.items()}
        trace(graph, feeds, outputs)
        return True
    return False


def fitted(
    graph: SourceGraph, given: Mapping[str, NumPyArray], fetch: Sequence[str] | None
) -> dict[str, NumPyArray]:
    """An input that declares no dtype stays as it is if it can, and else is like the weights."""
    arrays, outputs = dict(given), list(fetch or graph.outputs)
    floats, integers = dict[str, DType](), dict[str, DType]()
    for name, array in given.items():
        if (declared := graph.inputs.get(name) or graph.weights.get(name)) is not None:
            arrays[name] = _converted(name, array, declared.dtype)
        elif name in graph.inputs and array.dtype.kind in "fi":
            is_real = array.dtype.kind == "f"
            if array.dtype != (dtype := _usual(graph, is_real)):
                (floats if is_real else integers)[name] = dtype
    is_complete = needed(graph.nodes, outputs)[1] <= {*arrays, *graph.weights}
    if not (floats or integers) or not is_complete or _is_taken(graph, arrays, outputs):
        return arrays
    for dtypes in filter(None, [floats, integers and floats | integers]):
        tried = arrays | {name: _converted(name, arrays[name], x) for name, x in dtypes.items()}
        if _is_taken(graph, tried, outputs):
            return tried
    # The model's complaint is then of what else is wrong.
    return arrays | {name: _converted(name, arrays[name], x) for name, x in floats.items()}
