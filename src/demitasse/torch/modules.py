"""`EmbeddingBag`, and its quantized form."""

from __future__ import annotations

from contextlib import suppress
from typing import Any, get_args

import torch
from torch import Tensor

from demitasse.errors import BadType, BadValue, error_context
from demitasse.ir.arguments import choice
from demitasse.ops import reductions
from demitasse.torch import devices, state
from demitasse.torch.binding import separate
from demitasse.torch.checks import named, refusal
from demitasse.torch.functions import embedding_bag, quantize_rows, segment_reduce
from demitasse.torch.library import binding_of, invoke
from demitasse.torch.portable import portable
from demitasse.torch.quantized_rows import QuantizedRows

_LINEAR = "sum", "mean"
_BITS = {torch.quint8: 8, torch.quint4x2: 4}
_BAG = binding_of(reductions.embedding_bag)


class EmbeddingBag(torch.nn.EmbeddingBag):
    """`torch.nn.EmbeddingBag`, with its arguments and state dict, and any reducer as `mode`.

    `sparse` goes with every mode, and `per_sample_weights` with mean as well as sum.
    """

    __module__ = "demitasse.torch"

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        with error_context("EmbeddingBag"):
            choice(self.mode, "mode", get_args(reductions.Reducer))

    def forward(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        """`input` is `[bags, size]`, or jagged, or 1-D with the start of each bag in `offsets`."""
        return look_up_bags(
            self.weight,
            input,
            offsets,
            per_sample_weights,
            self.mode,
            self.include_last_offset,
            self.padding_idx,
            self.sparse,
            self.max_norm,
            self.norm_type,
            self.scale_grad_by_freq,
        )


class QuantizedEmbeddingBag(torch.nn.Module):
    """What `quantize_dynamic` makes of an `EmbeddingBag`. It keeps the mode and the padding."""

    def __init__(self, bag: EmbeddingBag, bits: int) -> None:
        super().__init__()
        table = bag.weight.detach()
        if bag.max_norm is not None:
            table = table.clone()
            rows = torch.arange(len(table), device=table.device)
            torch.embedding_renorm_(table, rows, bag.max_norm, bag.norm_type)
        self.register_buffer("rows", quantize_rows(table, bits=bits).data)
        self.num_embeddings, self.embedding_dim, self.bits = *table.shape, bits
        self.mode, self.padding_idx = bag.mode, bag.padding_idx
        self.include_last_offset = bag.include_last_offset

    @classmethod
    def from_float(cls, bag: Any, **_: Any) -> QuantizedEmbeddingBag:
        dtype = bag.qconfig.weight().dtype
        if dtype not in _BITS:
            with error_context("EmbeddingBag"):
                raise BadValue(
                    f"its qconfig has weights of {dtype}, but must have quint8 or quint4x2"
                )
        return cls(bag, _BITS[dtype])

    def forward(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        return look_up_bags(
            self.rows,  # type: ignore[arg-type]
            input,
            offsets,
            per_sample_weights,
            self.mode,
            self.include_last_offset,
            self.padding_idx,
            bits=self.bits,
            width=self.embedding_dim,
        )

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}, mode={self.mode!r}, bits={self.bits}"


with suppress(ImportError):  # PyTorch means to drop it.
    from torch.ao.quantization import get_default_dynamic_quant_module_mappings

    get_default_dynamic_quant_module_mappings()[EmbeddingBag] = QuantizedEmbeddingBag


@portable
def look_up_bags(
    table: Tensor,
    input: Tensor,
    offsets: Tensor | None,
    weights: Tensor | None,
    mode: str,
    include_last_offset: bool,
    padding_idx: int | None,
    sparse: bool = False,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    bits: int | None = None,
    width: int = 0,
) -> Tensor:
    """The modules' `forward`. With `bits` and `width`, the table holds quantized rows."""
    if not isinstance(input, Tensor):
        text = f"input is a {type(input).__name__}, but must be a tensor"
        raise refusal("EmbeddingBag", BadType(text))
    if (offsets is None) != (input.ndim == 2) or input.ndim not in (1, 2):
        given = "None" if offsets is None else "given"
        with error_context("EmbeddingBag"):
            raise BadValue(
                f"input has shape {tuple(input.shape)} and offsets is {given}, but input must "
                "be 2-D without offsets, or 1-D with them"
            )
    if input.is_nested:
        input, offsets = input.values(), input.offsets()  # type: ignore[attr-defined]
        weights = None if weights is None else weights.values()
    elif offsets is not None and offsets.ndim == 1 and not include_last_offset:
        offsets = torch.cat([offsets, offsets.new_full([1], input.shape[0])])

    skip, is_sparse = padding_idx, sparse
    if max_norm is not None or scale_grad_by_freq:
        named("EmbeddingBag", devices.device_of, [table, input], ["weight", "input"])
        rows = input.reshape(-1)  # Counting them checks them, before any row is changed.
        counts = segment_reduce(rows, "count", ids=rows, num_segments=table.shape[0])
        if max_norm is not None:
            torch.embedding_renorm_(table.detach(), rows, max_norm, norm_type)
        if scale_grad_by_freq:
            share = _ShareGradient if torch.compiler.is_compiling() else _ShareGradientOnly
            table = share.apply(table, counts)
        is_read = mode not in _LINEAR and state.may_be_recorded([table])
        if max_norm is not None and is_read:
            # The gradient reads the rows, and the next call may rescale the table before it.
            table = embedding_bag(
                table, rows[:, None], "sum", padding_idx=skip, sparse_grad=is_sparse
            )
            places = torch.arange(input.numel(), device=input.device).view_as(input)
            input = places if skip is None else places.masked_fill(input == skip, -1)
            skip, is_sparse = None if skip is None else -1, False
    options = {"reduce": mode, "padding_idx": skip, "sparse_grad": is_sparse}
    source = table if bits is None else QuantizedRows(table, bits, width)
    arrays = {"table": source, "indices": input, "offsets": offsets, "weights": weights}
    return invoke(*separate(_BAG, arrays | options))[0]


class _ShareGradient(torch.autograd.Function):
    """The table itself, with each row's gradient divided by a count."""

    generate_vmap_rule = True

    @staticmethod
    def forward(table: Tensor, counts: Tensor) -> Tensor:
        return table.view_as(table)

    @staticmethod
    def setup_context(context: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
        context.save_for_backward(inputs[1])

    @staticmethod
    def backward(context: Any, grad: Tensor) -> tuple[Tensor, None]:
        shares = 1 / context.saved_tensors[0].clamp(min=1).double()
        return grad * shares[:, None].to(grad.dtype), None


class _ShareGradientOnly(_ShareGradient):
    """A tangent passes as it is. The compiler refuses a function that has such a rule."""

    @staticmethod
    def jvp(context: Any, tangent: Tensor, _: None) -> Tensor:
        return tangent.view_as(tangent)
