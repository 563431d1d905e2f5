"""All that depends on where a tensor lies: its address, what runs on it, its results.

On the CPU, a tensor is read in place, by its address, and a result's memory becomes a tensor's.
On a GPU, or under Triton's interpreter, the call runs through `cuda/`.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from importlib.util import find_spec
from itertools import starmap
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from demitasse.cuda.arrays import DeviceArray
from demitasse.cuda.presence import IS_INTERPRETED
from demitasse.cuda.tensors import TO_NUMPY, TO_TORCH, from_numpy, upload, wrap
from demitasse.errors import BadType, BadValue, Error, error_context
from demitasse.ir.containers import SortedSegments, Sparse, SparseGradient
from demitasse.ir.dtypes import DType, NumPyArray
from demitasse.jit.pool import caller
from demitasse.ops.arguments import Arguments
from demitasse.ops.calls import Call
from demitasse.ops.sparse_rows import SparseRows
from demitasse.runtime.arrays import address_of
from demitasse.runtime.compiler import Compiler, Define
from demitasse.runtime.evaluator import CALLS
from demitasse.runtime.requests import Request
from demitasse.torch import state
from demitasse.torch.dtypes import numpy_dtype, spec_of
from demitasse.torch.threads import find_team

_CPU = torch.device("cpu")
_TEAM = find_team()


@dataclass(slots=True)
class Blank:
    """Stands for a tensor whose values are not read: a single NaN, expanded."""

    shape: Sequence[int]
    dtype: torch.dtype

    def made_from(self, like: Tensor, value: float = np.nan) -> Tensor:
        return like.new_full([], value, dtype=self.dtype).expand(self.shape)


@cache
def _nan(dtype: DType) -> NumPyArray:
    return np.full([], np.nan, dtype)


def check_supported(tensor: Tensor, name: str) -> None:
    if not (tensor.is_cpu or tensor.is_cuda or tensor.is_meta):
        raise BadValue(f"{name} is on {tensor.device}, but must be on the CPU or a CUDA device")
    if tensor.layout is not torch.strided or tensor.is_nested:
        kind = "nested" if tensor.is_nested else str(tensor.layout)
        raise BadType(f"{name} is a {kind} tensor, but must be dense")


def device_of(tensors: Sequence[Tensor | None], names: Sequence[str]) -> torch.device:
    """The one that they are all on."""
    given = [(x.device, name) for x, name in zip(tensors, names, strict=True) if x is not None]
    for device, name in given:
        if device != given[0][0]:
            first = f"{given[0][1]} is on {given[0][0]}"
            raise BadValue(f"{name} is on {device}, but {first} and all must be on one device")
    return given[0][0] if given else _CPU


def specs_of(call: Call, tensors: Sequence[Any]) -> Sequence[Any]:
    specs = []
    with error_context(call.definition.name):
        for tensor, name in zip(tensors, call.names, strict=True):
            if tensor is not None:
                check_supported(tensor, name)
            specs.append(None if tensor is None else spec_of(tensor, name))
        device_of(tensors, call.names)
        return call.specs(specs)


def without_values(call: Call, tensors: Sequence[Any]) -> list[Tensor]:
    """Results that have only shapes: for a compiler's fake tensors, or on the meta device."""

    def size(known: Any) -> Any:
        if known is not None:
            return known
        if tensors[0].is_meta and type(tensors[0]) in (Tensor, torch.nn.Parameter):
            with error_context(call.definition.name):
                raise BadValue("the size of the result depends on values, which meta tensors lack")
        return torch.library.get_ctx().new_dynamic_size()

    specs = specs_of(call, tensors)
    fakes = [tensors[0].new_empty([*map(size, s.shape)], dtype=TO_TORCH[s.dtype]) for s in specs]
    if call.wrt and call.options.get("sparse_grad") and call.names[0] == call.wrt[-1][0]:
        table = fakes[0]  # A fake sparse tensor has no entries.
        rows, values = table.new_empty([1, 0], dtype=torch.int64), table[:0]
        fakes[0] = torch.sparse_coo_tensor(rows, values, table.shape, check_invariants=False)
    return fakes


def compute(call: Call, tensors: Sequence[Any]) -> list[Tensor]:
    try:
        if not (IS_INTERPRETED or call.writes):
            rest = Arguments(call.definition.kinds, call.options)
            with suppress(_NotOnCpu):
                route = Route(CALLS, *call.function(rest), call.names)
                return route.run(tensors, rest.sizes, rest.numbers, rest.arrays)
        if any(x is not None and x.is_meta for x in tensors):
            return without_values(call, tensors)
        caller.team, located = _TEAM, [*map(_locate, tensors, call.names)]
        if any(x is not None and (IS_INTERPRETED or x.is_cuda) for x in tensors):
            return _on_device(call, [each[0] for each in located])
        return [*map(adopt, call.results([*starmap(_array, located)]))]
    except Error as error:
        error.operator = call.definition.name
        raise
    finally:
        caller.team = None


def compute_function(
    function: Callable[..., Sequence[Any]],
    tensors: Mapping[str, Tensor | None],
    *arrays: NumPyArray,
) -> list[Tensor]:
    """Call a function of values that is no operator. Equal functions must trace alike."""
    given, define = [*tensors.values()], lambda values, *_: function(*values)
    if IS_INTERPRETED or any(x is not None and x.is_cuda for x in given):
        device_of(given, [*tensors])
        return DeviceRoute(compiler_for, function, define, [*tensors]).run(given, arrays=arrays)
    return Route(CALLS, function, define, [*tensors]).run(given, (), (), arrays)


class _NotOnCpu(BadValue):
    pass


class _Arrays(list[Any]):
    """Tensors and arrays. A tensor is shown as an array only if Python needs it."""

    __slots__ = ()

    def __getitem__(self, number: Any) -> Any:
        found = super().__getitem__(number)
        if type(found) is Blank:
            return np.broadcast_to(_nan(TO_NUMPY[found.dtype]), found.shape)
        return _array(*_locate(found, "")) if isinstance(found, Tensor) else found


class Route(NamedTuple):
    """A function of values that gives a list, as `Compiler.call` takes it."""

    compiler: Compiler
    key: Any
    define: Define
    #: Those of its tensors.
    names: Sequence[str]

    def run(
        self,
        tensors: Sequence[Any],
        sizes: Sequence[int] = (),
        numbers: Sequence[Any] = (),
        arrays: Sequence[NumPyArray] = (),
    ) -> list[Tensor]:
        """On the CPU. Any NumPy arrays follow the tensors."""
        request = Request(given := _Arrays(tensors), sizes, numbers)
        kinds, words, addresses = request.kinds, request.sizes, request.addresses
        for tensor in tensors:
            if type(tensor) is Blank:
                dtype, shape = TO_NUMPY[tensor.dtype], tensor.shape
                kinds.append((dtype, len(shape), True))
                addresses.append(address_of(_nan(dtype)))
                words += *shape, *[0] * len(shape)
                continue
            try:  # What `_locate` finds of most tensors, in fewer steps.
                if tensor.is_cpu and tensor.is_contiguous() and not tensor.is_neg():
                    shape, start, home = tensor.shape, tensor.data_ptr(), tensor.untyped_storage()
                    if start and start + tensor.nbytes <= home.data_ptr() + home.nbytes():
                        kinds.append((TO_NUMPY[tensor.dtype], len(shape), False))
                        addresses.append(start)
                        words += shape
                        continue
            except (AttributeError, KeyError, RuntimeError):
                pass
            name = self.names[len(kinds)]
            if tensor is not None and (tensor.is_cuda or tensor.is_meta):
                where = "meta" if tensor.is_meta else "a CUDA device"
                raise _NotOnCpu(f"{name} is on {where}, but must be on the CPU")
            given[len(kinds)], layout, start = _locate(tensor, name)
            kinds.append(layout and layout[0])
            addresses.append(start)
            words += layout[1] if layout else ()
        if arrays:
            given += arrays
            request.describe(arrays)
        try:
            caller.team = _TEAM
            results = self.compiler.call(self.key, request, self.define)
        finally:
            caller.team = None
        try:
            return [*map(torch.from_numpy, results)]
        except TypeError:
            return [*map(adopt, results)]


@cache
def cuda() -> Any:
    """The back end, which is slow to import."""
    if find_spec("triton") is None:
        raise BadValue("tensors on a GPU need Triton, which the cuda extra installs")
    from demitasse.cuda import runner

    return runner


@cache
def compiler_for(device: torch.device) -> Compiler:
    if device.type != ("cpu" if IS_INTERPRETED else "cuda"):
        raise BadValue(f"a tensor is on {device}, but must be on a CUDA device")
    return cuda().compiler_for(device)  # type: ignore[no-any-return]


class DeviceRoute(NamedTuple):
    """As `Route`, for tensors on one GPU."""

    compiler_for: Callable[[torch.device], Compiler]
    key: Any
    define: Define
    names: Sequence[str]
    #: Where it runs if it takes no tensors.
    device: torch.device | None = None

    def run(
        self,
        tensors: Sequence[Any],
        sizes: Sequence[int] = (),
        numbers: Sequence[Any] = (),
        segments: SortedSegments | None = None,
        arrays: Sequence[NumPyArray] = (),
    ) -> list[Tensor]:
        """The arrays of any `Segments` follow the tensors, and its rows follow the sizes."""
        device: Any = self.device
        for tensor in tensors:
            if tensor is not None and type(tensor) is not Blank:
                device = tensor.device
                break
        given: list[Any] = []
        call: Any = tensors, {}
        compiler, request = self.compiler_for(device), Request(given, sizes, numbers)
        kinds, words = request.kinds, request.sizes
        if segments is not None:
            words.append(segments._rows)
        for tensor in tensors:
            try:  # What `_locate` finds of most tensors, in fewer steps.
                if tensor.device == device and tensor.is_contiguous() and not tensor.is_neg():
                    start, home = tensor.data_ptr(), tensor.untyped_storage()
                    if start and start + tensor.nbytes <= home.data_ptr() + home.nbytes():
                        array = DeviceArray(tensor, TO_NUMPY[tensor.dtype], call)
                        kinds.append((array.dtype, len(array.shape), False))
                        given.append(array)
                        words += array.shape
                        continue
            except (AttributeError, KeyError, RuntimeError):
                pass
            if type(tensor) is Blank:
                tensor = _nan_on(device, tensor.dtype).expand(tensor.shape)
            tensor, layout, _ = _locate(tensor, self.names[len(kinds)])
            if tensor is not None and tensor.device != device:
                device_of([None if type(x) is Blank else x for x in tensors], self.names)
            kinds.append(layout and layout[0])
            given.append(layout and DeviceArray(tensor, layout[0][0], call))
            words += layout[1] if layout else ()
        more = () if segments is None else cuda().resident(segments, device)
        for array in [wrap(upload(x, device)) for x in arrays] if arrays else more:
            kinds.append((array.dtype, len(array.shape), False))
            given.append(array)
            words += array.shape
        return [*map(_tensor_of, compiler.call(self.key, request, self.define))]


@cache
def _nan_on(device: torch.device, dtype: torch.dtype) -> Tensor:
    with torch.inference_mode(False):
        return torch.full([], np.nan, dtype=dtype, device=device)


def _tensor_of(result: Any) -> Tensor:
    if type(result) is Sparse:
        return sparse_tensor(result.indices.tensor, result.values.tensor, result.shape)
    return result.tensor  # type: ignore[no-any-return]


def holding(segments: SortedSegments, arrays: Sequence[Any]) -> SortedSegments:
    """The same segments, with other arrays in place of those that they have."""
    copy = SortedSegments()
    copy._rows, copy._ignored = segments._rows, segments._ignored
    copy._offsets, copy._order, copy._ids = [*arrays, None, None][:3]
    return copy


def _on_device(call: Call, tensors: Sequence[Tensor | None]) -> list[Tensor]:
    device, options = device_of(tensors, call.names), call.options
    if isinstance(segments := options.get("segments"), SortedSegments):
        segments = holding(segments, cuda().resident(segments, device))
        call = replace(call, options=options | {"segments": segments})
    together = None if call.writes else (tensors, dict[Any, Any]())
    arrays = [
        x if x is None else DeviceArray(x.detach(), TO_NUMPY[x.dtype], together) for x in tensors
    ]
    return [*map(_tensor_of, call.results(arrays, cuda().DeviceRunner(device), (DeviceArray,)))]


def _locate(tensor: Tensor | None, name: str) -> tuple[Tensor | None, Any, int]:
    """A tensor whose memory holds these values, its kind and sizes for a request, its address."""
    if tensor is None:
        return None, None, 0
    check_supported(tensor, name)
    if tensor.is_neg():
        tensor = tensor.resolve_neg()
    shape, dtype, reach = tensor.shape, numpy_dtype(tensor.dtype, name), tensor.nbytes
    sizes: Sequence[int] = shape
    if is_strided := not tensor.is_contiguous():
        strides = [step * dtype.itemsize for step in tensor.stride()]
        reach = dtype.itemsize + sum([(n - 1) * x for n, x in zip(shape, strides, strict=True)])
        sizes = *shape, *strides
    try:
        storage, address = tensor.untyped_storage(), tensor.data_ptr()
        # Sharded training frees the storage of a parameter and leaves its shape.
        is_held = address and address + reach <= storage.data_ptr() + storage.nbytes()
    except RuntimeError as error:
        raise BadType(f"{name} cannot be read as an array: {error}") from None
    if reach and not is_held:
        if state.is_lazy_zero(tensor):
            return _locate(tensor.clone(), name)
        raise BadValue(f"{name} has shape {(*shape,)}, but its storage does not hold that much")
    return tensor, ((dtype, len(shape), is_strided), sizes), address


class _Memory:
    """Shows a tensor's memory to NumPy. `Tensor.numpy` would forbid resizing it for good."""

    def __init__(self, owner: Tensor, layout: Any, address: int) -> None:
        self.owner, ((dtype, rank, _), sizes) = owner, layout
        self.__array_interface__ = {
            "version": 3,
            "data": (address, False),
            "shape": (*sizes[:rank],),
            "strides": (*sizes[rank:],) or None,
            "typestr": dtype.str,
        }


def _array(tensor: Tensor | None, layout: Any, address: int) -> NumPyArray | None:
    if tensor is None:
        return None
    dtype = layout[0][0]
    if not tensor.numel():
        return np.empty(tensor.shape, dtype)
    array: NumPyArray = np.asarray(_Memory(tensor, layout, address)).view(dtype)
    return array


def view(tensor: Tensor, name: str) -> Any:
    """An array on the memory of a tensor that is on the CPU."""
    return _array(*_locate(tensor, name))


def adopt(result: Any) -> Tensor:
    """A tensor on the memory of an array, or of a sparse gradient."""
    if type(result) is Sparse:
        return sparse_tensor(from_numpy(result.indices), from_numpy(result.values), result.shape)
    return from_numpy(result)


def sparse_tensor(rows: Tensor, values: Tensor, shape: Sequence[int]) -> Tensor:
    return torch.sparse_coo_tensor(
        rows[None],
        values,
        tuple(shape),
        is_coalesced=True,
        check_invariants=False,
        device=rows.device,
    )


def sparse_rows(grad: Tensor, param: Any) -> SparseGradient:
    """The gradient of some rows, from a COO tensor. Entries for the same row are added."""
    if grad.sparse_dim() != 1:
        raise BadValue(f"grad has {grad.sparse_dim()} sparse axes, but only its first may be")
    has_tensor = isinstance(param, Tensor)
    device_of([param if has_tensor else None, grad], ["param", "grad"])
    grad = grad.coalesce()
    rows, values = (_locate(x, "grad") for x in (grad.indices()[0], grad.values()))
    if not (grad.is_cuda or (IS_INTERPRETED and has_tensor)):
        return SparseRows(_array(*rows), _array(*values), tuple(grad.shape))
    if not has_tensor:
        raise BadType(f"param is a {type(param).__name__}, but grad is on {grad.device}")
    found: SparseGradient = SparseGradient._of(
        wrap(grad.indices()[0]), wrap(grad.values()), grad.shape
    )
    return found
