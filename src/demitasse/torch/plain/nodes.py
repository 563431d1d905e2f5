"""A node of ONNX's own, under `torch.jit.trace`, where PyTorch has no fit translation."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from demitasse.torch import state


def traced_node(
    name: str, inputs: Sequence[Any], attributes: dict[str, Any], examples: Callable[[], Any]
) -> Sequence[Tensor]:
    """`examples` gives the results with which the trace goes on."""
    with state.without_tracer():
        results = [x.detach() for x in examples()]
    found = _Node.apply(name, attributes, lambda: results, *inputs)
    if len(results) == 1:
        return [found]
    # The exporter fails on a tuple that nothing reads, and it never drops a node of Python's.
    return [*traced_node("Identity", found[:1], {}, lambda: results[:1]), *found[1:]]


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, name: str, attributes: Any, results: Any, *inputs: Any) -> Any:
        copies = [x.clone() for x in results()]
        return tuple(copies) if len(copies) > 1 else copies[0]

    @staticmethod
    def symbolic(graph: Any, name: str, attributes: Any, results: Any, *inputs: Any) -> Any:
        def absent() -> Any:
            value = graph.op("prim::Constant")
            value.setType(torch.OptionalType.ofTensor())
            return value

        typed = {f"{key}_{'s' if type(x) is str else 'i'}": x for key, x in attributes.items()}
        given = [absent() if x is None else x for x in inputs]
        return graph.op(name, *given, **typed, outputs=len(results()))
