"""Batch normalization by the statistics of all the devices together.

The replicas' operators come one replica after another. Here they are dealt out so that all reach
each `SpatialBN` together, and there they add up their sums. Their gradients do likewise.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from demitasse.caffe2.proto import caffe2_pb2
from demitasse.caffe2.runtime.arguments import make_argument, value_of
from demitasse.errors import BadValue


def combined_forward(ops: Sequence[Any], scopes: Sequence[str]) -> list[Any]:
    def sums(op: Any) -> Any:
        x = op.input[0]
        return _beside(op, "ChannelStats", [x], [f"{x}_sums", f"{x}_sumsq"])

    return _in_step(ops, scopes, "SpatialBN", sums)


def combined_backward(ops: Sequence[Any], scopes: Sequence[str]) -> list[Any]:
    def sums(op: Any) -> Any:
        x, _, dy, mean, inverse_std = op.input
        return _beside(op, "ChannelBackpropStats", [x, mean, inverse_std, dy], op.output[1:])

    return _in_step(ops, scopes, "SpatialBNGradient", sums)


def _beside(op: Any, kind: str, inputs: Sequence[str], outputs: Sequence[str]) -> Any:
    """An operator with the device of another, and with its layout if that matters."""
    layout = [each for each in op.arg if each.name == "order" and kind != "Sum"]
    return caffe2_pb2.OperatorDef(
        type=kind, input=inputs, output=outputs, arg=layout, device_option=op.device_option
    )


def _lanes(ops: Sequence[Any], scopes: Sequence[str]) -> list[list[Any]]:
    """The operators before those of any replica, and then each one's. Any others go along."""
    lanes, unseen = [list[Any]()], set(scopes)
    for op in ops:
        if met := unseen.intersection(x.lstrip("_").split("/")[0] for x in [*op.input, *op.output]):
            unseen -= met
            lanes.append([])
        lanes[-1].append(op)
    return lanes


def _in_step(
    ops: Sequence[Any], scopes: Sequence[str], kind: str, sums: Callable[[Any], Any]
) -> list[Any]:
    def is_meeting(op: Any) -> bool:
        is_test = any(each.name == "is_test" and value_of(each) for each in op.arg)
        return bool(op.type == kind and len(op.input) == 5 and not is_test)

    result, *lanes = _lanes(ops, scopes)
    places = [[n for n, op in enumerate(lane) if is_meeting(op)] for lane in lanes]
    if any(places) and (len(lanes) != len(scopes) or len(set(map(len, places))) > 1):
        raise BadValue(f"combine_spatial_bn needs each device to have its own {kind}s, and as many")
    starts = [0] * len(lanes)
    for ends in zip(*places, strict=True):
        for lane, start, end in zip(lanes, starts, ends, strict=True):
            result += lane[start:end]
        norms = [lane[end] for lane, end in zip(lanes, ends, strict=True)]
        result += (parts := list(map(sums, norms)))
        terms = list(zip(*(part.output for part in parts), strict=True))
        totals = [f"{each[0]}_combined" for each in terms]
        result += [_beside(norms[0], "Sum", x, [y]) for x, y in zip(terms, totals, strict=True)]
        for norm in norms:
            norm.input.extend(totals)
            norm.arg.append(make_argument("num_batches", len(norms)))
        result += norms
        starts = [end + 1 for end in ends]
    return result + [op for lane, start in zip(lanes, starts, strict=True) for op in lane[start:]]
