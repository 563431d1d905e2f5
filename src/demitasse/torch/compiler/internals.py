"""Every use by the back end of a name that PyTorch keeps private."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._decomp import get_decompositions
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import default_partition
from torch._guards import TracingContext
from torch._subclasses import FakeTensor
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

__all__ = ["FakeTensor", "statically_known_true"]

partition: Callable[..., Any] = default_partition
#: PyTorch spells these out in operators that we have, which then fuse.
_SPELT_OUT = """
    addcdiv addcmul binary_cross_entropy_with_logits elu elu_backward gelu_backward hardsigmoid
    hardsigmoid_backward hardswish hardswish_backward hardtanh hardtanh_backward huber_loss
    huber_loss_backward lerp mish_backward mse_loss mse_loss_backward nan_to_num rsub
    select_backward silu_backward smooth_l1_loss smooth_l1_loss_backward softplus softplus_backward
    stack _prelu_kernel _prelu_kernel_backward
""".split()  # noqa: SIM905


def with_autograd(
    module: GraphModule, inputs: Sequence[Any], compile: Any, partition: Any
) -> Callable[..., Any]:
    table = get_decompositions([getattr(torch.ops.aten, name) for name in _SPELT_OUT])
    backend = aot_autograd(fw_compiler=compile, partition_fn=partition, decompositions=table)
    compiled: Callable[..., Any] = backend(module, inputs)
    return compiled


def boxed(module: GraphModule) -> Callable[[list[Any]], Any]:
    """It empties the list of its arguments, so that each is freed once it has been read."""
    module.graph.set_codegen(torch.fx.graph._BoxedCodeGen())
    module.recompile()
    forward = module.forward

    def run(arguments: list[Any]) -> Any:
        return forward(arguments)

    run._boxed_call = True  # type: ignore[attr-defined]
    return run


def written_inputs(inputs: Sequence[Node]) -> set[Node]:
    """Those of a joint graph that the forward pass changes once it has ended."""
    metadata = getattr(TracingContext.try_get(), "fw_metadata", None)
    is_written = metadata is None or any(x.mutates_data for x in metadata.input_info)
    if metadata is None or len(metadata.input_info) != len(inputs):
        return {*inputs} if is_written else set()
    return {x for x, info in zip(inputs, metadata.input_info, strict=True) if info.mutates_data}


def is_forward(node: Node) -> bool:
    return node.meta.get("partitioner_tag") in ("is_forward", "must_be_in_forward")


def copy_for_backward(node: Node, inputs: Callable[[Node], Node]) -> Node:
    copy = node.graph.node_copy(node, inputs)
    copy.meta["partitioner_tag"] = "is_backward"
    for key in "recompute", "ac_graph_id":
        copy.meta.pop(key, None)
    return copy
