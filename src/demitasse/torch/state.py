"""What PyTorch is doing around a call. Every use of a name that it keeps private is here."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._subclasses import FakeTensor
from torch.autograd import forward_ad

F = TypeVar("F", bound=Callable[..., Any])

_ORDINARY = Tensor, torch.nn.Parameter
ORDINARY_OR_NONE = frozenset([*_ORDINARY, type(None)])
_is_wrapper = torch._C._functorch.is_functorch_wrapped_tensor
_is_batched_gradient = torch._C._functorch.is_legacy_batchedtensor
_dispatch_modes = torch._C._len_torch_dispatch_stack
_has_function_modes = torch._C._is_torch_function_mode_enabled
_is_profiling = torch._C._autograd._profiler_enabled

#: Whether a transform of `torch.func` is running.
is_transformed: Callable[[], bool] = torch._C._are_functorch_transforms_active
#: An autograd function, less the Python with which `apply` looks after transforms.
SingleLevelFunction: Any = torch.autograd.function._SingleLevelFunction
#: Whether `torch.jit.trace` is running.
is_jit_tracing: Callable[[], Any] = torch._C._get_tracing_state
#: A context in which operators skip their autograd kernels.
below_autograd: Callable[[], Any] = torch._C._AutoDispatchBelowAutograd


def is_watched(tensors: Sequence[Tensor | None]) -> bool:
    """Whether a subclass, mode, transform, tracer or profiler would see a dispatched call."""
    for tensor in tensors:
        # A transform's wrapper can outlive it, and only the dispatcher takes that off.
        if tensor is not None and (type(tensor) not in _ORDINARY or _is_wrapper(tensor)):
            return True
    return bool(
        is_transformed()
        or _dispatch_modes()
        or _has_function_modes()
        or is_jit_tracing()
        or _is_profiling()
    )


def is_unwatched() -> bool:
    """Whether nothing but autograd's reverse mode would see a call on ordinary tensors."""
    return not (
        torch.compiler.is_dynamo_compiling()
        or is_transformed()
        or _dispatch_modes()
        or _has_function_modes()
        or is_jit_tracing()
        or _is_profiling()
        or forward_ad._current_level >= 0
    )


def is_eager(tensors: Sequence[Tensor]) -> bool:
    """Whether they are dense tensors on the CPU, and only autograd or a profiler is looking."""
    for x in tensors:
        if type(x) not in _ORDINARY or not x.is_cpu or x.layout is not torch.strided:
            return False
        if x.is_nested or _is_wrapper(x) or _is_batched_gradient(x):
            return False
    return not (
        is_transformed()
        or _dispatch_modes()
        or _has_function_modes()
        or is_jit_tracing()
        or forward_ad._current_level >= 0
    )


def has_hooks(module: torch.nn.Module) -> bool:
    """Its own, or those for all modules."""
    every = torch.nn.modules.module
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or every._global_forward_hooks
        or every._global_forward_pre_hooks
        or every._global_backward_hooks
        or every._global_backward_pre_hooks
    )


def have_memory(tensors: Sequence[Tensor | None]) -> bool:
    """None is on the meta device, or stands for another tensor in a functional program."""
    for tensor in tensors:
        if tensor is not None and (tensor.is_meta or torch._is_functional_tensor(tensor)):
            return False
    return True


def can_read(*tensors: Tensor) -> bool:
    """Whether their values can be read in Python, with no harm to a trace."""
    return not (torch.compiler.is_compiling() or is_watched(tensors) or tensors[0].is_meta)


def is_exporting() -> bool:
    """The compiler of PyTorch 2.9 takes `torch.compiler.is_exporting()` to be always true."""
    return torch.compiler._is_exporting_flag


def is_exporting_onnx() -> bool:
    if torch.compiler.is_dynamo_compiling() or "torch.onnx" not in sys.modules:
        return False
    return torch.onnx.is_in_onnx_export()


def needs_autograd(tensors: Sequence[Tensor | None]) -> bool:
    """In forward mode too, where a tangent counts as well."""
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                return True
    return forward_ad._current_level >= 0 and any(
        tensor is not None and forward_ad.unpack_dual(tensor).tangent is not None
        for tensor in tensors
    )


def is_forward_mode() -> bool:
    return forward_ad._current_level >= 0


@contextmanager
def with_outer_tangents(tensors: Sequence[Any]) -> Iterator[list[Any]]:
    """Within a rule for tangents, which outer transforms may differentiate in turn.

    It gives the tensors without the tangents that this rule is for.
    """
    with forward_ad._set_fwd_grad_enabled(True):
        yield [x if x is None else forward_ad.unpack_dual(x).primal for x in tensors]


def have_old_batch(tensors: Sequence[Tensor | None]) -> bool:
    """`is_grads_batched` and `vectorize=True` use an older `vmap`, which takes no rules."""
    return any(x is not None and _is_batched_gradient(x) for x in tensors)


def without_old_batch(tensor: Tensor) -> Tensor:
    """With that batch as its first axis."""
    return torch._remove_batch_dim(tensor, _old_level(), 1, 0)


def as_old_batch(tensor: Tensor) -> Tensor:
    return torch._add_batch_dim(tensor, 0, _old_level())


def _old_level() -> int:
    torch._C._vmapmode_increment_nesting()
    return torch._C._vmapmode_decrement_nesting()


def has_values(tensor: Tensor) -> bool:
    """False while a compiler or tracer runs, and for a tensor that only has a shape."""
    if torch.compiler.is_compiling() or is_jit_tracing() or tensor.is_meta:
        return False
    return not (isinstance(tensor, FakeTensor) or _is_wrapper(tensor))


def may_be_recorded(tensors: Sequence[Any]) -> bool:
    """For a backward pass. A tensor under `vmap` does not tell whether it requires grad.

    A trace serves with gradients and without, and `torch.jit.trace` checks that it is the same.
    """
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor.requires_grad or (is_transformed() and tensor.is_floating_point()):
                return True
    return is_jit_tracing() and any(tensor.is_floating_point() for tensor in tensors)


def at_one_level() -> Any:
    """A context that allows a `SingleLevelFunction` in a kernel that a transform has reached."""
    return torch._functorch.utils.enable_single_level_autograd_function()


@contextmanager
def with_both_gradient_modes() -> Iterator[None]:
    with torch.enable_grad(), forward_ad._set_fwd_grad_enabled(True):
        yield


@contextmanager
def without_tracer() -> Iterator[None]:
    """A context that `torch.jit.trace` does not record, and where sizes are plain integers."""
    tracer = torch._C._get_tracing_state()
    torch._C._set_tracing_state(None)  # type: ignore[attr-defined]
    try:
        yield
    finally:
        torch._C._set_tracing_state(tracer)  # type: ignore[attr-defined]


def example(size: Any) -> Any:
    """Symbolic sizes as they were when the trace began, with no guard; 2 if values decide one."""
    if isinstance(size, tuple | list):
        return (*map(example, size),)
    if not isinstance(size, torch.SymInt):
        return size
    return 2 if size.node.hint is None else int(size.node.hint)


def versions_of(tensors: Sequence[Tensor]) -> list[int]:
    """Each rises when its tensor is changed in place."""
    return [tensor._version for tensor in tensors]


def parameters_named(module: torch.nn.Module, names: Sequence[str]) -> list[Any]:
    """None for one that is missing. Their own order changes when one is registered anew."""
    return [*map(module._parameters.get, names)]


def buffers_of(module: torch.nn.Module) -> list[Any]:
    return [*module._buffers.values()]


def entries_of(sparse: Tensor) -> tuple[Tensor, Tensor]:
    """The rows and the values of a COO tensor, coalesced or not."""
    return sparse._indices()[0], sparse._values()


def backward_pass() -> int:
    """The number of the one that is running, or -1. One that starts later has a higher number."""
    return torch._C._current_graph_task_id()


def keeps_graph() -> bool:
    """Whether the backward pass that is running may be run again."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


@torch._compile._disable_dynamo
def outside_graph(function: Callable[..., Any], *arguments: Any) -> Any:
    """The compiler breaks its graph at this call, and leaves all within it alone."""
    return function(*arguments)


def is_lazy_zero(tensor: Tensor) -> bool:
    """Some of PyTorch's gradients are zeros that have no memory."""
    return tensor._is_zerotensor()


def untraced(function: F) -> F:
    """After a graph break, the compiler starts afresh on each function that is called. Not this.

    Unlike `torch.compiler.disable`, this does not import the compiler, costs nothing a call, and
    lets the function be a part of its caller's graph.
    """
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function
