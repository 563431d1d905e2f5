"""The back end of `torch.compile(model, backend="demitasse")`.

PyTorch turns a model into graphs of ATen operators, forward and backward. Each run of operators
that we have becomes one of our graphs, and the others stay PyTorch's.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from demitasse.errors import BadValue, brief
from demitasse.torch.compiler import dense, indexing, internals, pointwise, shapes
from demitasse.torch.compiler.joint import repeat_in_backward, seed_dropouts, simplify
from demitasse.torch.compiler.regions import logger, lowered

__all__ = ["backend", "dense", "indexing", "pointwise", "shapes"]


def backend(module: GraphModule, inputs: Sequence[Any], **settings: Any) -> Callable[..., Any]:
    """Compile a graph that Dynamo has captured."""
    if any(value not in (None, "default", {}) for value in settings.values()):
        raise BadValue(f"the demitasse back end has no modes or options, but got {brief(settings)}")
    if any(isinstance(x, torch.Tensor) and not (x.is_cpu or x.is_cuda) for x in inputs):
        logger.info("left to PyTorch: a whole graph, whose tensors are on neither CPU nor GPU")
        return module.forward
    return internals.with_autograd(module, inputs, _compile, _partition)


def _partition(joint: GraphModule, inputs: Any, *, num_fwd_outputs: int, **options: Any) -> Any:
    simplify(joint.graph, num_fwd_outputs)
    repeat_in_backward(joint.graph, num_fwd_outputs)
    joint.recompile()
    return internals.partition(joint, inputs, num_fwd_outputs=num_fwd_outputs, **options)


def _compile(module: GraphModule, inputs: Sequence[Any]) -> Callable[[list[Any]], Any]:
    simplify(module.graph)
    seed_dropouts(module.graph)
    return internals.boxed(lowered(module))
