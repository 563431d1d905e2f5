"""The traced functions that PyG's calls come down to. Each is one native call on tensors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from demitasse import ir
from demitasse.ir.primitive import Array, ArrayLike, Arrays, Count, Indices
from demitasse.ir.ragged import Ragged
from demitasse.kernels import formula as f
from demitasse.ops.activations import leaky_relu
from demitasse.ops.calls import Call
from demitasse.ops.elementwise import evaluated
from demitasse.ops.grouping import group
from demitasse.ops.reductions import segment_reduce
from demitasse.ops.registry import Definition, Traits
from demitasse.ops.segments import segment_broadcast, segment_softmax
from demitasse.ops.series import arange
from demitasse.passes import autodiff
from demitasse.primitives.segments.sorting import SortIds
from demitasse.torch import devices
from demitasse.torch.shortcuts import shortcuts_of


def _program(function: Callable[..., Any]) -> Callable[..., list[Tensor]]:
    """Tensors go by position, and all else by name. Autograd sees nothing of it."""
    definition = Definition(function, Traits(public=False))
    shortcuts = shortcuts_of(definition)

    def run(*tensors: Tensor, **options: Any) -> list[Tensor]:
        if found := shortcuts.find(tensors, options):
            return found[0].route.run(*found[1:])
        names = definition.positional[: len(tensors)]
        return devices.compute(Call(definition, options, names), tensors)

    return run


def _rows(x: Any, indices: Any) -> Any:
    return segment_broadcast(x, ids=indices)


@_program
def sort_edges(ids: Indices, others: Indices, *, count: Count) -> Sequence[Array]:
    """Where each node's edges start, the edges in that order, and their other ends."""
    grouping, _ = group(None, None, ids, None, count, None)
    offsets, order = ir.apply(SortIds(Ragged.checked((ids.size,), 0, 1, grouping, ids)), [ids])
    return offsets, order, _rows(others, order)


@_program
def label_rows(offsets: Indices) -> Array:
    return segment_broadcast(arange(offsets.shape[0] - 1), offsets=offsets)


@_program
def reduce_rows(x: ArrayLike, ids: Indices, *, reduce: Any, count: Count, axis: int) -> Array:
    return segment_reduce(x, reduce, ids=ids, num_segments=count, axis=axis)


@_program
def softmax_rows(x: ArrayLike, ids: Indices, *, count: Count, axis: int) -> Array:
    return segment_softmax(x, ids=ids, num_segments=count, axis=axis)


def _extreme_grad(grad: Any, x: Any, reduce: Any, **walk: Any) -> Array:
    """PyTorch splits it among ties, and counts the 0 that its result began with as one of them."""
    with autodiff.recording(checks=False) as nodes:
        best = segment_reduce(x, reduce, ties="split", **walk)
    zeros = segment_reduce(evaluated(lambda x: f.where(f.same(x, 0), f.ONE, 0), x=x), **walk)
    grad = evaluated(
        lambda g, best, n: f.where(f.same(best, 0), g * n / (n + 1), g), g=grad, best=best, n=zeros
    )
    return autodiff.gradients(nodes, [(best, grad)], [x])[0]


@_program
def extreme_rows_grad(
    grad: ArrayLike, x: ArrayLike, ids: Indices, *, reduce: Any, axis: int
) -> Array:
    return _extreme_grad(grad, x, reduce, ids=ids, num_segments=grad.shape[axis], axis=axis)


@_program
def extreme_neighbours(x: ArrayLike, offsets: Indices, others: Indices, *, reduce: Any) -> Array:
    return segment_reduce(x, reduce, offsets=offsets, indices=others)


@_program
def extreme_neighbours_grad(
    grad: ArrayLike, x: ArrayLike, offsets: Indices, others: Indices, *, reduce: Any
) -> Array:
    return _extreme_grad(grad, x, reduce, offsets=offsets, indices=others)


@_program
def sum_neighbours(
    x: ArrayLike,
    offsets: Indices,
    others: Indices,
    weights: ArrayLike | None = None,
    order: Indices | None = None,
) -> Array:
    """Weights are put in order first, which costs less than a walk through the sort."""
    weights = None if weights is None else _rows(weights, order)
    return segment_reduce(x, offsets=offsets, indices=others, weights=weights)


@_program
def sum_unsorted(
    x: ArrayLike, edge_index: Indices, weights: ArrayLike | None = None, *, end: int, count: Count
) -> Array:
    ends = [ir.reshape(ir.narrow(edge_index, 0, n, n + 1), edge_index.shape[1:]) for n in (0, 1)]
    return segment_reduce(
        x, ids=ends[end], num_segments=count, indices=ends[1 - end], weights=weights
    )


@_program
def weights_grad(
    grad: ArrayLike,
    x: ArrayLike,
    offsets: Indices,
    others: Indices,
    weights: ArrayLike,
    places: Indices,
) -> Array:
    with autodiff.recording(checks=False) as nodes:
        total = segment_reduce(x, offsets=offsets, indices=others, weights=weights)
    return _rows(autodiff.gradients(nodes, [(total, grad)], [weights])[0], places)


def _scores(terms: Sequence[tuple[Any, Any]]) -> Any:
    rows = {f"term{n}": _rows(x, at) for n, (x, at) in enumerate(terms) if x is not None}
    return evaluated(lambda first, *others: sum(others, first), **rows)


@_program
def attention(
    offsets: Indices,
    order: Indices,
    others: Indices,
    owners: Indices,
    places: Indices,
    of_sources: ArrayLike,
    of_targets: ArrayLike,
    of_edges: ArrayLike | None = None,
    *,
    slope: float,
) -> Array:
    """The softmax of a leaky ReLU of a sum of scores. It is worked out in the sorted order."""
    scores = _scores([(of_sources, others), (of_targets, owners), (of_edges, order)])
    shares = segment_softmax(evaluated(leaky_relu, x=scores, slope=slope), offsets=offsets)
    return _rows(shares, places)


@_program
def attention_grads(
    grad: ArrayLike,
    offsets: Indices,
    order: Indices,
    others: Indices,
    owners: Indices,
    places: Indices,
    of_sources: ArrayLike,
    of_targets: ArrayLike,
    of_edges: ArrayLike | None = None,
    *,
    slope: float,
) -> Arrays:
    scores = _scores([(of_sources, others), (of_targets, owners), (of_edges, order)])
    with autodiff.recording(checks=False) as nodes:
        shares = segment_softmax(evaluated(leaky_relu, x=scores, slope=slope), offsets=offsets)
    (found,) = autodiff.gradients(nodes, [(shares, _rows(grad, order))], [scores])
    of_nodes = (
        segment_reduce(found, ids=others, num_segments=of_sources.shape[0]),
        segment_reduce(found, offsets=offsets),
    )
    return of_nodes if of_edges is None else (*of_nodes, _rows(found, places))
