"""Segment reductions

One reduction with three choices: how segments are given, whether rows are gathered, and the
reducer. An empty segment gives 0. Every row that ties for a maximum gets its whole gradient.
"""

from __future__ import annotations

import itertools
from functools import partial
from typing import Any, NamedTuple

from demitasse import ir
from demitasse.caffe2.operators.common import holding, pullback, with_rank
from demitasse.caffe2.runtime.backward import Backward, GradientSlice
from demitasse.caffe2.runtime.schema import operator, register
from demitasse.errors import BadValue
from demitasse.ir.containers import PackedTable
from demitasse.ir.dtypes import FLOAT32
from demitasse.ir.tracer import Unknown
from demitasse.ir.values import Value
from demitasse.ops.lengths import count_runs, row_labels, total_length
from demitasse.ops.movement import take
from demitasse.ops.reductions import segment_reduce


class Family(NamedTuple):
    #: What gives the segments: "lengths", or "ids".
    bounds: str
    reducers: str
    given: str
    is_sorted: bool = False
    has_sparse_form: bool = True


_SUMS = "Sum Mean WeightedSum"
_SORTED = "`ids`, which start at 0 and rise with no gaps"
_FAMILIES = {
    "SortedSegmentRange": Family("ids", "Sum Mean Max LogSumExp LogMeanExp", _SORTED, True, False),
    "SortedSegment": Family("ids", _SUMS, _SORTED, True),
    "UnsortedSegment": Family("ids", _SUMS, "`ids` in any order"),
    "Lengths": Family("lengths", f"{_SUMS} Max", "`lengths`"),
}

#: For the operators with lengths: after the family's name, that of the gradient, and its inputs.
#: The first of each list is the one emitted, and a second one is emitted for `grad_on_weights`.
_LENGTHS_GRADIENTS = {
    "LengthsSum": {"IndicesInGradientSum": "dy lengths data"},
    "LengthsMean": {"IndicesInGradientMean": "dy lengths data"},
    "LengthsMax": {"MaxWithMainInputAndForwardOutput": "y dy lengths data"},
    "LengthsWeightedSum": {
        "WeightedSum": "weights dy lengths",
        "WeightedSumWithMainInput": "weights dy lengths data",
    },
    "SparseLengthsSum": {"IndicesInGradientSum": "dy lengths indices"},
    "SparseLengthsMean": {"IndicesInGradientMean": "dy lengths indices"},
    "SparseLengthsWeightedSum": {
        "IndicesInGradientWeightedSum": "weights dy lengths indices",
        "IndicesInGradientWeightedSumWithMainInput": "weights dy lengths data indices",
        "WeightedSumWithMainInput": "weights dy lengths data indices",
    },
}


def _reduce_name(reducer: str) -> str:
    return reducer.removeprefix("Weighted").lower()


def reduce_segments(reduce: Any, data: Any, **named: Any) -> Value:
    """As Caffe2 has it: half precision gives float32, and there is one weight for each row."""
    table = data._bytes if isinstance(data, PackedTable) else data
    with_rank(table, "data", 1)
    if (weights := named.get("weights")) is not None:
        rows = named.get("indices", table).shape[:1]
        if weights.shape != rows:
            raise BadValue(f"weights has shape {weights.shape}, but must have shape {rows}")
    dtype = FLOAT32 if table is not data or table.dtype.name.endswith("float16") else data.dtype
    result: Value = segment_reduce(data, reduce, ties="all", dtype=dtype, **named)
    return result


def _forward(family: Family, reducer: str, names: str) -> Any:
    def definition(*inputs: Value, num_segments: int = -1, **_: Any) -> Value:
        named: dict[str, Any] = dict(zip(names.split(), inputs, strict=True))
        if family.is_sorted:
            named["num_segments"] = count_runs(named["ids"])
        elif num_segments != -1:
            named["num_segments"] = num_segments
        return reduce_segments(_reduce_name(reducer), **named)

    def without_count(*inputs: Value, **_: Any) -> Value:
        return definition(*inputs)

    return definition if family.bounds == "ids" and not family.is_sorted else without_count


def _rows_in(lengths: Value, like: Value | None) -> int:
    """The total of the lengths, or where they are not at hand the rows of an array like them."""
    try:
        return total_length(lengths)
    except Unknown:
        if like is None or not like.shape:
            raise
        return like.shape[0]


def _backward(reducer: str, names: str, with_weights: bool) -> Any:
    def definition(*inputs: Value) -> list[Value]:
        named: dict[str, Any] = dict(zip(names.split(), inputs, strict=True))
        dy, reduce = named.pop("dy"), _reduce_name(reducer)
        data, indices = named.pop("data", None), named.pop("indices", None)
        named.pop("y", None)
        with_rank(dy, "dy", 1)
        if "ids" in named:
            rows, named["num_segments"] = named["ids"].size, dy.shape[0]
        else:
            rows = _rows_in(named["lengths"], named.get("weights") or indices or data)
        is_linear = reduce in ("sum", "mean")
        x = ir.placeholder((rows, *dy.shape[1:]), dy.dtype) if is_linear else data
        found = pullback(partial(reduce_segments, reduce, **named), dy, data=x)
        if with_weights:
            weights = named.pop("weights")
            named |= {} if indices is None else {"indices": indices}

            def of_weights(weights: Value) -> Value:
                return reduce_segments(reduce, data, weights=weights, **named)

            found += pullback(of_weights, dy, weights=weights)
        return found

    return definition


def weights_gradient(backward: Backward, rows: str) -> None:
    """That of a weighted sum's weights, from a blob of the rows that they multiply."""
    if "ids" in backward.schema.inputs.names:
        (ids,) = backward.blobs("ids")
    else:
        ids = backward.step("LengthsToSegmentIds", *backward.blobs("lengths"))
    spread = backward.step("Gather", *backward.blobs("dy"), ids)
    backward.step("DotProduct", spread, rows, into=backward.blobs("dweights")[0])


def _emit(choices: list[tuple[str, str]], backward: Backward) -> None:
    names, of_weights = backward.schema.inputs.names, False
    if "weights" in names:
        asked = backward.argument("grad_on_weights")
        of_weights = backward.wants("weights") if asked is None else bool(asked)
    if of_weights and len(choices) < 2:
        data = backward.blobs("data indices" if "indices" in names else "data")
        weights_gradient(backward, backward.step("Gather", *data) if data[1:] else data[0])
        of_weights = False
    (kind, inputs), outputs = choices[of_weights], [backward.input_gradient(0)]
    if "indices" in names:
        outputs[0] += "_values"
        backward.found[0] = GradientSlice(backward.blobs("indices")[0], outputs[0])
    backward.emit(kind, inputs, outputs + backward.blobs("dweights" if of_weights else ""))


def _register(prefix: str, family: Family, reducer: str, is_sparse: bool) -> None:
    start, weights = "Sparse" * is_sparse + prefix, "weights " * (reducer == "WeightedSum")
    name, inputs = start + reducer, f"data {weights}{'indices ' * is_sparse}{family.bounds}"
    plain = "data y dy ids" if "Range" in prefix else f"{weights}dy {family.bounds}"
    gradients = _LENGTHS_GRADIENTS.get(name, {})
    for kind, names in ({reducer: plain} | gradients).items():
        if kind != "Max" or "Range" in prefix:
            both = "WeightedSumWithMainInput" in kind
            register(
                f"{start}{kind}Gradient",
                _backward(reducer, names, both),
                "ddata dweights" if both else "ddata",
                inputs=names,
                doc=f"The gradient of `{name}`, with a row for each row that it reduces.",
            )
    choices = [(f"{start}{kind}Gradient", names) for kind, names in gradients.items()]
    rows, what = "data[indices]" if is_sparse else "data", reducer.replace("dS", "d s").lower()
    register(
        name,
        _forward(family, reducer, inputs),
        inputs=inputs,
        doc=f"The {what} of the rows `{rows}` in each segment, given by {family.given}.",
        gradient=partial(_emit, choices or [(f"{prefix}{reducer}Gradient", plain)]),
        defaults={"grad_on_weights": False} if weights else {},
    )


for (_prefix, _family), _is_sparse in itertools.product(_FAMILIES.items(), [False, True]):
    for _reducer in _family.reducers.split():
        if not _is_sparse or (_family.has_sparse_form and _reducer != "Max"):
            _register(_prefix, _family, _reducer, _is_sparse)


@operator("SparseLengthsPositionalWeightedSum")
def _positional(data: Value, weights: Value, indices: Value, lengths: Value) -> Value:
    """As `SparseLengthsWeightedSum`, with a weight for each place within a segment."""
    places = row_labels(lengths, indices.size, within=True, subject="indices")
    each = take(holding(weights, [weights.size], "weights"), places)
    return reduce_segments("sum", data, weights=each, indices=indices, lengths=lengths)


def _max_gradient(backward: Backward) -> None:
    data, indices = backward.blobs("data indices")
    read = [*backward.blobs("y dy lengths"), backward.step("Gather", data, indices)]
    kind, values = "LengthsMaxWithMainInputAndForwardOutputGradient", f"{data}_grad_values"
    backward.found[0] = GradientSlice(indices, backward.step(kind, *read, into=values))


@operator("SparseLengthsMax", gradient=_max_gradient)
def _sparse_max(data: Value, indices: Value, lengths: Value) -> Value:
    """The max of the rows `data[indices]` in each segment, given by `lengths`."""
    return reduce_segments("max", data, indices=indices, lengths=lengths)
