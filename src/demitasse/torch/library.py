"""Registers a definition as `torch.ops.demitasse.<name>`, and routes calls of it.

A call that nothing is watching skips the dispatcher, which would take it from Python to C++ and
back twice. Both routes end in the same kernel and the same autograd function.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, partial
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from demitasse.cuda.presence import IS_INTERPRETED
from demitasse.errors import Error, error_context
from demitasse.ops.calls import Call
from demitasse.ops.registry import DEFINITIONS, Definition
from demitasse.ops.sorted_segments import Segments
from demitasse.torch import constants, devices, flops, plain, saving, state, tracing
from demitasse.torch.batching import Run, batch_first, batched, old_batched
from demitasse.torch.devices import Blank
from demitasse.torch.dtypes import numpy_options
from demitasse.torch.schemas import TorchSchema
from demitasse.torch.shortcuts import Shortcut, shortcuts_of

_LIBRARY = torch.library.Library("demitasse", "DEF")
#: A call may wait for the GPU or copy from the CPU, and a CUDA graph can record neither.
_TAGS = [torch.Tag.pt2_compliant_tag, torch.Tag.cudagraph_unsafe]
_requires_grad, _STRIDED = attrgetter("requires_grad"), torch.strided


class Binding(Definition):
    """A definition with its registered operators: its own, and one for all its derivatives."""

    def __init__(self, operator: Callable[..., Any]) -> None:
        super().__init__(DEFINITIONS[operator].function, DEFINITIONS[operator].traits)
        self.schema = TorchSchema(self)
        self.shortcuts = shortcuts_of(self)
        self.casts = self.traits.autocast is not None
        self.forward = self._register(backward=False)
        self.backward = None if self.schema.returns == "()" else self._register(backward=True)

    def _register(self, backward: bool) -> Any:
        name = _LIBRARY.define(self.schema.text(backward), tags=_TAGS)
        op = getattr(torch.ops.demitasse, name).default
        decode, pack = partial(self.schema.decode, backward), partial(self._packed, backward)

        def kernel(run: Run) -> Callable[..., Any]:
            return state.untraced(lambda *args, **kwargs: pack(run(*decode(args, kwargs))))

        @state.untraced
        def autograd(*args: Any, **kwargs: Any) -> Any:
            call, tensors = decode(args, kwargs)
            is_direct = not state.is_watched(tensors) and state.have_memory(tensors)
            if not is_direct and state.is_exporting_onnx():  # A program that was exported before.
                return pack(plain.results_of(call, tensors))
            if state.needs_autograd(tensors):
                if not state.is_transformed():
                    run = devices.compute if is_direct else _dispatch_below_autograd
                    return pack(_record(run, call, *tensors))
                with state.at_one_level():
                    return pack(_record(_dispatch_outwards, call, *tensors))
            if is_direct:
                return pack(devices.compute(call, tensors))
            with state.below_autograd():
                return op(*args, **kwargs)

        @state.untraced
        def vmap(info: Any, dims: Any, *args: Any, **kwargs: Any) -> Any:
            mapped: list[Tensor] = []
            call, tensors = decode(batch_first(args, dims, mapped), kwargs)
            is_mapped = [any(x is each for each in mapped) for x in tensors]
            return pack(batched(_dispatch, call, tensors, is_mapped, info.batch_size)), 0

        compute = _update if self.schema.returns == "()" else devices.compute
        _LIBRARY.impl(name, kernel(compute), "CompositeExplicitAutograd")
        torch.library.register_fake(op, kernel(devices.without_values), lib=_LIBRARY)
        if self.schema.returns != "()":
            _LIBRARY.impl(name, autograd, "Autograd")
            torch.library.register_vmap(op, vmap, lib=_LIBRARY)
            flops.register(op, decode)
        if self.casts and not backward:
            for device in "cpu", "cuda":
                _LIBRARY.impl(name, kernel(partial(_autocast, device)), f"Autocast{device.upper()}")
        return op

    def _packed(self, backward: bool, results: Sequence[Tensor]) -> Any:
        """Results as the schema has them."""
        if backward or self.schema.returns == "Tensor[]":
            return list(results)
        return results[0] if len(results) == 1 else tuple(results) or None


#: An operator can be registered only once.
binding_of = cache(Binding)


@state.untraced
def invoke(call: Call, tensors: Sequence[Any]) -> Sequence[Tensor]:
    """The results of a call, recorded for whatever is differentiating or tracing it."""
    if torch.compiler.is_dynamo_compiling():
        if not call.wrt and state.may_be_recorded(tensors):
            constants.copy_in_graph(call)
        return _dispatch(call, tensors)
    binding: Any = call.definition
    may_change = not (call.wrt or constants.IMMUTABLE.issuperset(map(type, call.options.values())))
    if may_change and state.may_be_recorded(tensors):
        constants.copy_options(call)
    if state.is_watched(tensors) or (binding.casts and _is_autocasting()):
        return _dispatch_checked(call, tensors)
    if "dtype" in call.options:
        with error_context(binding.name):
            call.options = numpy_options(call.options)
    if state.needs_autograd(tensors):
        return _record(devices.compute, call, *tensors)
    return devices.compute(call, tensors)


@state.untraced
def by_shortcut(binding: Binding, args: Any, kwargs: Any) -> Sequence[Tensor] | None:
    """As `invoke`, for a plain call. It leaves others to that, and errors too."""
    if not state.is_unwatched() or (binding.casts and _is_autocasting()):
        return None
    try:
        segments = kwargs.get("segments")
        if segments is not None:
            if type(segments) is not Segments:
                return None
            kwargs = kwargs.copy()
            del kwargs["segments"]
        if (found := binding.shortcuts.find(args, kwargs)) is None:
            return None
        shortcut, tensors, sizes, numbers = found
        rest: Any = sizes, numbers
        if (first := tensors[0]).is_cuda or IS_INTERPRETED:
            shortcut, rest = shortcut.on_device(segments), (sizes, numbers, segments)
        elif segments is not None or not first.is_cpu:
            return None
        if binding.traits.keeps_format and not (first.layout is _STRIDED and first.is_contiguous()):
            return None
        if any(map(_requires_grad, tensors)) and torch.is_grad_enabled():
            return _record_shortcut(shortcut, rest, *tensors)
        return shortcut.route.run(tensors, *rest)
    except Error:
        return None


def _is_autocasting() -> bool:
    return torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda")


def _dispatch(call: Call, tensors: Sequence[Any]) -> Sequence[Tensor]:
    if (state.is_exporting() or state.is_jit_tracing()) and state.is_exporting_onnx():
        return plain.results_of(call, tensors)
    binding: Any = call.definition
    args, kwargs = binding.schema.encode(call, tensors)
    op = binding.backward if call.wrt else binding.forward
    if state.is_jit_tracing() and tracing.is_traced([*kwargs.values()]):
        results = tracing.call_scripted(op, args, kwargs)
    else:
        results = op(*args, **kwargs)
    return [results] if isinstance(results, Tensor) else results or ()


def _dispatch_checked(call: Call, tensors: Sequence[Any]) -> Sequence[Tensor]:
    """Where an argument does not fit the schema, the definition words the error."""
    try:
        return _dispatch(call, tensors)
    except (Error, RuntimeError, TypeError, ValueError, KeyError) as error:
        if getattr(error, "operator", None) is None:
            call.options = numpy_options(call.options)
            with state.without_tracer():
                devices.specs_of(call, tensors)
        raise


def _dispatch_below_autograd(call: Call, tensors: Sequence[Any]) -> Sequence[Tensor]:
    with state.below_autograd():
        return _dispatch(call, tensors)


def _dispatch_outwards(call: Call, tensors: Sequence[Any]) -> Sequence[Tensor]:
    """For the transforms around this one, which may differentiate the call too."""
    with state.with_both_gradient_modes():
        return _dispatch_below_autograd(call, tensors)


def _update(call: Call, tensors: Sequence[Any]) -> Sequence[Tensor]:
    """An optimizer's step, which a compiled or exported program reaches with no public function."""
    results = devices.compute(call, tensors)
    written = [x for x, name in zip(tensors, call.names, strict=True) if name != "grad"]
    torch.autograd.graph.increment_version(written)
    return results


def _autocast(device: str, call: Call, tensors: Sequence[Any]) -> Sequence[Tensor]:
    is_narrow = call.definition.traits.autocast == "narrow"
    dtype = torch.get_autocast_dtype(device) if is_narrow else torch.float32
    cast = [x.to(dtype) if x.is_floating_point() and x.itemsize < 8 else x for x in tensors]
    with torch.autocast(device, enabled=False):
        return _dispatch(call, cast)


def _backward(ctx: Any, call: Call, saved: Any, grads: Any) -> tuple[Tensor | None, ...]:
    wanted, dense, given = ctx.needs_input_grad, [], None
    for grad in grads:
        if grad is not None:
            given = grad = grad.to_dense() if grad.is_sparse else grad
        dense.append(grad)
    if given is None:
        return (None,) * len(wanted)
    call, tensors = call.derivative(len(grads), wanted[2:]), [*saved, *dense]
    try:
        found = iter(invoke(call, saving.saved(ctx, tensors, given)))
    except Error:
        if not state.have_old_batch(dense):
            raise
        found = iter(old_batched(invoke, call, saving.saved(ctx, tensors, given)))
    return tuple([next(found) if want else None for want in wanted])


class _Recorded(state.SingleLevelFunction):  # type: ignore[misc]
    """Its backward step is a call like any other, so it can be traced and differentiated too."""

    @staticmethod
    def forward(ctx: Any, run: Run, call: Call, *tensors: Any) -> tuple[Tensor, ...]:
        results = tuple(run(call, tensors))
        ctx.call = call
        saving.save(ctx, saving.unread(call, tensors, ctx.needs_input_grad[2:]) or (), tensors)
        if state.is_forward_mode():
            ctx.save_for_forward(*tensors)
            ctx.results = [Blank(x.shape, x.dtype) for x in results]
        ctx.set_materialize_grads(False)
        return results

    @staticmethod
    @state.untraced
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        return _backward(ctx, ctx.call, ctx.saved_tensors, grads)

    @staticmethod
    @state.untraced
    def jvp(ctx: Any, _run: None, _call: None, *tangents: Any) -> tuple[Tensor | None, ...]:
        given = [x for x in tangents if x is not None]
        floats = [x.dtype.is_floating_point for x in ctx.results]
        if not (given and any(floats)):
            return (None,) * len(floats)
        call = ctx.call.tangent(floats, [x is not None for x in tangents])
        pairs = zip(ctx.results, floats, strict=True)
        zeros = [x.made_from(given[0], 0) if is_float else None for x, is_float in pairs]
        with state.with_outer_tangents(ctx.saved_tensors) as primals:
            run = partial(old_batched, invoke) if state.have_old_batch(given) else invoke
            found = iter(run(call, [*primals, *zeros, *given]))
        return tuple([next(found) if is_float else None for is_float in floats])


class _RecordedShortcut(state.SingleLevelFunction):  # type: ignore[misc]
    """A backward step that nothing is watching or recording takes a shortcut too."""

    @staticmethod
    def forward(ctx: Any, shortcut: Shortcut, rest: Any, *tensors: Any) -> tuple[Tensor, ...]:
        results, wanted = shortcut.route.run(tensors, *rest), ctx.needs_input_grad[2:]
        if (unread := shortcut.unread.get(wanted)) is None:
            unread = shortcut.unread[wanted] = saving.unread(shortcut.call(*rest), tensors, wanted)
        saving.save(ctx, unread or (), tensors)
        ctx.shortcut = shortcut, rest
        ctx.set_materialize_grads(False)
        return (*results,)

    @staticmethod
    @state.untraced
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        (shortcut, rest), wanted = ctx.shortcut, ctx.needs_input_grad
        if grads[0] is not None and state.is_unwatched() and not torch.is_grad_enabled():
            tensors = [*ctx.saved_tensors, *grads]
            try:
                if state.ORDINARY_OR_NONE.issuperset(map(type, tensors)):
                    route = shortcut.derivative(len(grads), wanted[2:])
                    found = iter(route.run(saving.saved(ctx, tensors, None), *rest))
                    return (*[next(found) if want else None for want in wanted],)
            except Error:
                pass
            return _backward(ctx, shortcut.call(*rest), tensors[: -len(grads)], grads)
        return _backward(ctx, shortcut.call(*rest), ctx.saved_tensors, grads)


_record: Callable[..., Sequence[Tensor]] = _Recorded.apply
_record_shortcut: Callable[..., Sequence[Tensor]] = _RecordedShortcut.apply
