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
    found: Sequence[Tensor] = _Node.apply(name, attributes, lambda: results, *inputs)
    return found


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, name: str, attributes: Any, results: Any, *inputs: Any) -> Any:
        return tuple([x.clone() for x in results()])

    @staticmethod
    def symbolic(graph: Any, name: str, attributes: Any, results: Any, *inputs: Any) -> Any:
        def absent() -> Any:
            value = graph.op("prim::Constant")
            value.setType(torch.OptionalType.ofTensor())
            return value

        typed = {f"{key}_{'s' if type(x) is str else 'i'}": x for key, x in attributes.items()}
        given = [absent() if x is None else x for x in inputs]
        return graph.op(name, *given, **typed, outputs=len(results()))
