"""torch_scatter's two ways to group elements, as arguments for the segment operators."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from demitasse.errors import BadIndex, BadType, BadValue
from demitasse.ir import LIMIT
from demitasse.ir.arguments import integer, plural
from demitasse.ir.dtypes import require_integers
from demitasse.ops.reductions import segment_extreme
from demitasse.runtime.allocator import room_for
from demitasse.torch import devices, state
from demitasse.torch.binding import separate
from demitasse.torch.checks import checked, refusal
from demitasse.torch.dtypes import numpy_dtype
from demitasse.torch.functions import segment_broadcast, segment_reduce
from demitasse.torch.library import binding_of, invoke
from demitasse.torch.schemas import traced_size
from demitasse.torch.tracing import largest

_EXTREME = binding_of(segment_extreme)


class Groups(NamedTuple):
    """The elements of `src`, grouped along the axis `dim`."""

    src: Tensor
    dim: int
    #: `src` as the segment operators take it, and their arguments.
    rows: Tensor
    segments: dict[str, Any]
    #: If the leading axes of `src` were flattened into rows: the shape of a reduction.
    shape: list[int] | None = None
    #: That shape has one more group at each end, for the elements that are in no other.
    is_padded: bool = False

    def reduce(self, reduce: Any, **options: Any) -> Tensor:
        return self._shaped(segment_reduce(self.rows, reduce, **self.segments, **options))

    def extreme(self, reduce: Any, with_winners: bool) -> tuple[Tensor, Any]:
        """Each group's min or max. If asked, its position along `dim` too, or one past the end."""
        rows, size = self.rows, self.src.shape[self.dim]
        # A tracer or a transform is shown the plain reduction, whose gradient reads the rows again.
        is_recorded = rows.requires_grad and torch.is_grad_enabled() and state.can_read(rows)
        if not (with_winners or is_recorded):
            return self.reduce(reduce), None
        dtype: Any = torch.int64 if with_winners or rows.numel() >= 1 << 31 else torch.int32
        found = segment_reduce(rows, "arg" + reduce, **self.segments, dtype=dtype)
        if is_recorded:
            arguments = {"data": rows, "positions": found, "reduce": reduce, **self.segments}
            arguments["num_segments"] = found.shape[self.segments.get("axis", 0)]
            values = self._shaped(invoke(*separate(_EXTREME, arguments))[0])
        else:
            values = self.reduce(reduce)
        if not with_winners:
            return values, None
        if self.shape is None:
            return values, _remainder(found, size + 1)
        found, flattened = self._shaped(found), self.src.ndim - rows.ndim + 1
        inner = math.prod(self.src.shape[self.dim + 1 : flattened])
        places = _remainder(found // _at_least_1(inner), _at_least_1(size))
        return values, torch.where(found < 0, size, places)

    def _shaped(self, result: Tensor) -> Tensor:
        if self.shape is not None:
            result = result.reshape(self.shape)
        if self.is_padded:
            result = result.narrow(self.dim, 1, result.shape[self.dim] - 2).contiguous()
        return result


def _remainder(x: Tensor, size: Any) -> Tensor:
    """The ONNX exporter takes a symbolic divisor only as a tensor."""
    return x % (size if type(size) is int else x.new_zeros(()) + size)


def _at_least_1(size: Any) -> Any:
    return size.clamp(min=1) if isinstance(size, Tensor) else max(size, 1)


def by_index(name: str, src: Tensor, index: Tensor, dim: int, out: Any, size: Any) -> Groups:
    """A 1-D index lies along `dim`. Any other lines up with the leading axes of `src`."""
    is_traced = state.is_jit_tracing()
    if out is None and not is_traced and _is_along(src, index, dim, size):
        return Groups(src, dim, src, {"ids": index, "num_segments": size, "axis": dim})
    _check_tensors(name, src=src, index=index)
    dim = checked(name, integer, dim, "dim")
    size = traced_size(size) if out is None else None
    if size is not None and not torch.compiler.is_compiling():
        value = checked(name, integer, size, "dim_size", 0)
        size = size if is_traced and isinstance(size, Tensor) else value
    if not -src.ndim <= dim < src.ndim:
        axes = plural(src.ndim, "axis", "axes")
        raise refusal(name, BadIndex(f"dim is {dim}, but src has {axes}"))
    dim %= src.ndim
    if out is not None:
        size = out_size(name, out, src, dim)
    if not is_traced and index.ndim == 1 and index.shape[0] == src.shape[dim]:
        return Groups(src, dim, src, {"ids": index, "num_segments": size, "axis": dim})
    before = dim if index.ndim == 1 else 0
    checked(name, _check_broadcast, "index", index, before, index.ndim, src)
    after, own = src.ndim - before - index.ndim, range(before, before + index.ndim)
    index = index[(None,) * before + (...,) + (None,) * after]
    if is_traced and len(own) == 1:
        ids = index.reshape(-1).expand(src.shape[dim])
        return Groups(src, dim, src, {"ids": ids, "num_segments": size, "axis": dim})
    # A stored program has no guard on strides, and a trace has none on sizes either.
    varying = [
        a
        for a in own
        if a != dim
        and (is_traced or (index.shape[a] != 1 and (state.is_exporting() or index.stride(a))))
    ]
    index, has_entries = index.expand(src.shape), is_traced or src.numel()
    if has_entries and not varying:
        ids = index[tuple([slice(None) if axis == dim else 0 for axis in range(src.ndim)])]
        return Groups(src, dim, src, {"ids": ids, "num_segments": size, "axis": dim})

    # Each line along `dim` gets groups of its own. Later axes that the index ignores stay columns.
    rank = max([dim, *varying]) + 1 if has_entries else src.ndim
    index = index[(slice(None),) * rank + (0,) * (src.ndim - rank)]
    if size is None:
        size = _count(index)
    outer, inner = math.prod(src.shape[:dim]), math.prod(src.shape[dim + 1 : rank])
    if not (is_traced or torch.compiler.is_compiling()):  # Before a product can overflow.
        checked(name, room_for, [(resized(src, dim, size), numpy_dtype(src.dtype, "src"))])
    ids = flat_ids(index.reshape(outer, src.shape[dim], inner), size)
    segments = {"ids": ids, "num_segments": outer * size * inner}
    return Groups(src, dim, src.flatten(0, rank - 1), segments, resized(src, dim, size))


def _is_along(src: Any, index: Any, dim: Any, size: Any) -> bool:
    """Whether this is the usual call, in which no check can find a fault."""
    if torch.compiler.is_dynamo_compiling() or not type(dim) is type(size) is int:
        return False
    if not type(src) is type(index) is Tensor:
        return False
    is_dense = src.layout is index.layout is torch.strided and not (
        src.is_nested or index.is_nested
    )
    if not (is_dense and src.is_cpu and index.is_cpu and 0 <= dim < src.ndim):
        return False
    return index.ndim == 1 and index.shape[0] == src.shape[dim] and 0 <= size < LIMIT


def _count(index: Tensor) -> Any:
    return 0 if index.is_floating_point() else largest(index, 1)


def flat_ids(index: Tensor, size: int) -> Tensor:
    """From `[outer, entries, inner]` ids below `size`, positions in `[outer, size, inner]`."""
    outer, _, inner = index.shape
    # Looking its stride up checks each id, which could otherwise stray into the next line.
    strides = index.new_full([1], inner, dtype=torch.int64).expand(size)
    strides = segment_broadcast(strides, ids=index.reshape(-1)).reshape(index.shape)
    lines, columns = (torch.arange(count, device=index.device) for count in (outer, inner))
    firsts = lines[:, None, None] * (size * inner) + columns
    return (index * strides + firsts).reshape(-1)


def by_pointers(name: str, src: Tensor, indptr: Tensor) -> Groups:
    dim = last_axis(name, src, indptr, "indptr")
    if spans(indptr, src.shape[dim]):
        return Groups(src, dim, src, {"offsets": indptr})
    indptr = with_a_pointer(indptr)
    segments = {"offsets": flat_offsets(name, indptr, src.shape[:dim], src.shape[dim])}
    shape = resized(src, dim, indptr.shape[-1] + 1)
    return Groups(src, dim, src.flatten(0, dim), segments, shape, is_padded=True)


def with_a_pointer(indptr: Tensor) -> Tensor:
    """No pointers mean no segments, as one pointer does."""
    if state.is_jit_tracing():
        padded = torch.nn.functional.pad(indptr, (0, 1))
        return padded.narrow(-1, 0, _at_least_1(indptr.shape[-1]))
    return indptr if indptr.shape[-1] else indptr.new_zeros([*indptr.shape[:-1], 1])


def spans(indptr: Tensor, rows: int | None) -> bool:
    """Whether it is known to be one line of pointers from 0, and to `rows` if that is given."""
    if indptr.ndim != 1 or not state.can_read(indptr) or not indptr.shape[0]:
        return False
    return indptr[0].item() == 0 and rows in (None, indptr[-1].item())


def flat_offsets(name: str, indptr: Tensor, batch: tuple[int, ...], rows: int) -> Tensor:
    """Offsets over a batch of lines, with a segment before and after the pointers of each."""
    if state.can_read(indptr):  # The operator checks them too, but by their new positions.
        checked(name, _check_pointers, indptr, rows)
    lines = math.prod(batch)
    pointers = indptr.expand(*batch, -1).reshape(lines, indptr.shape[-1])
    firsts = torch.arange(lines, device=indptr.device)[:, None] * rows
    starts = torch.nn.functional.pad(pointers, (1, 0)) + firsts
    return torch.cat([starts.reshape(-1), starts.new_full([1], lines * rows)])


def _check_pointers(indptr: Tensor, rows: int) -> None:
    require_integers(numpy_dtype(indptr.dtype, "indptr"), "indptr")
    pointers = indptr.long()
    before = torch.nn.functional.pad(pointers, (1, 0))[..., :-1]
    for at in ((pointers < before) | (pointers > rows)).nonzero()[:1].tolist():
        rule = f"pointers must lie from 0 to {rows} and cannot fall"
        raise BadValue(f"indptr{at} is {indptr[tuple(at)].item()}, but {rule}")


def last_axis(name: str, src: Tensor, index: Tensor, index_name: str) -> int:
    """That of the index of a COO or CSR function, whose other axes are a batch."""
    _check_tensors(name, **{"src": src, index_name: index})
    if index.ndim == 0:
        raise refusal(name, BadValue(f"{index_name} has shape (), but must have an axis"))
    checked(name, _check_broadcast, index_name, index, 0, index.ndim - 1, src)
    return index.ndim - 1


def out_size(name: str, out: Tensor, src: Tensor, dim: int, like: Tensor | None = None) -> int:
    """Check that `out` is like `src` but along `dim`, and give its size there.

    That must be the size that `like` has there, if it is given.
    """
    _check_tensors(name, out=out)
    checked(name, _check_out, out, src, dim, like)
    return out.shape[dim]


def _check_out(out: Tensor, src: Tensor, dim: int, like: Tensor | None) -> None:
    size = (out if out.ndim == src.ndim else src).shape[dim] if like is None else like.shape[dim]
    if list(out.shape) != (shape := resized(src, dim, size)):
        raise BadValue(f"out has shape {tuple(out.shape)}, but the result has shape {tuple(shape)}")
    if out.dtype != src.dtype:
        raise BadType(f"out has dtype {out.dtype}, but src has dtype {src.dtype}")


def resized(src: Tensor, dim: int, size: int) -> list[int]:
    return [*src.shape[:dim], size, *src.shape[dim + 1 :]]


def _check_tensors(name: str, **tensors: Any) -> None:
    for argument, value in tensors.items():
        if not isinstance(value, Tensor):
            text = f"{argument} is a {type(value).__name__}, but must be a tensor"
            raise refusal(name, BadType(text))
        if not (value.is_cpu and value.layout is torch.strided) or value.is_nested:
            checked(name, devices.check_supported, value, argument)
            if all([isinstance(x, Tensor) for x in tensors.values()]):  # noqa: C419
                checked(name, devices.device_of, [*tensors.values()], [*tensors])


def _check_broadcast(subject: str, index: Tensor, first: int, count: int, src: Tensor) -> None:
    """The first `count` axes of an index line up with those of `src` from `first` on."""
    pairs = zip(index.shape[:count], src.shape[first:])  # noqa: B905
    if index.ndim > src.ndim or any([size != 1 and size != full for size, full in pairs]):  # noqa: C419
        shapes = f"{tuple(index.shape)}, but must broadcast to src of shape {tuple(src.shape)}"
        raise BadValue(f"{subject} has shape {shapes}")
