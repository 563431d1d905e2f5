"""Every use by the back end of a name that PyTorch keeps private."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._decomp import get_decompositions
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import default_partition
from torch._subclasses import FakeTensor
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.fx.graph import CodeGen
from torch.multiprocessing.reductions import StorageWeakRef

__all__ = ["FakeTensor", "statically_known_true"]

partition: Callable[..., Any] = default_partition
#: PyTorch spells these out in operators that we have, which then fuse.
_SPELT_OUT = """
    addcdiv addcmul binary_cross_entropy_with_logits elu elu_backward gelu_backward hardsigmoid
    hardsigmoid_backward hardswish hardswish_backward hardtanh hardtanh_backward huber_loss
    huber_loss_backward lerp log_sigmoid_backward mish_backward mse_loss mse_loss_backward
    nan_to_num rsub select_backward silu_backward smooth_l1_loss smooth_l1_loss_backward softplus
    softplus_backward stack _prelu_kernel _prelu_kernel_backward
""".split()  # noqa: SIM905


def with_autograd(
    module: GraphModule, inputs: Sequence[Any], compile: Any, partition: Any
) -> Callable[..., Any]:
    table = get_decompositions([getattr(torch.ops.aten, name) for name in _SPELT_OUT])
    # With writes to inputs in the graph, it shows which of those the backward pass cannot read.
    backend = aot_autograd(
        fw_compiler=compile,
        partition_fn=partition,
        decompositions=table,
        keep_inference_input_mutations=True,
    )
    compiled: Callable[..., Any] = backend(module, inputs)
    return compiled


class _Boxed(CodeGen):
    def gen_fn_def(self, free_vars: list[str], maybe_return_annotation: str, **_: Any) -> str:
        names = ", ".join(re.split(r"\W", each)[0] for each in free_vars)  # Without annotations.
        head = super().gen_fn_def(["_arguments"], maybe_return_annotation)
        return f"{head}\n    [{names}] = _arguments\n    _arguments.clear()"


def boxed(module: GraphModule) -> Callable[[list[Any]], Any]:
    """It empties the list of its arguments, so that each is freed once it has been read."""
    module.graph.set_codegen(_Boxed())
    module.recompile()
    forward = module.forward

    def run(arguments: list[Any]) -> Any:
        return forward(arguments)

    run._boxed_call = True  # type: ignore[attr-defined]
    return run


def written_by(node: Node) -> list[Node]:
    """The tensors that it may change in place."""
    schema = getattr(node.target, "_schema", None)
    return node.all_input_nodes[:1] if schema is not None and schema.is_mutable else []


def memory_of(node: Node) -> Any:
    """Equal for tensors that share memory, whichever operators made them."""
    x = node.meta.get("val")
    if isinstance(x, torch.Tensor) and x.layout is torch.strided:
        return StorageWeakRef(x.untyped_storage())
    return node


def is_forward(node: Node) -> bool:
    return node.meta.get("partitioner_tag") == "is_forward"


def copy_for_backward(node: Node, inputs: Callable[[Node], Node]) -> Node:
    copy = node.graph.node_copy(node, inputs)
    copy.meta["partitioner_tag"] = "is_backward"
    for key in "recompute", "ac_graph_id":
        copy.meta.pop(key, None)
    return copy
