"""`EmbeddingBag`."""

from __future__ import annotations

from typing import Any, cast, get_args

import torch
from torch import Tensor

from demitasse.errors import BadValue, error_context
from demitasse.ir.arguments import choice
from demitasse.ops.reductions import Reducer
from demitasse.torch import state
from demitasse.torch.functions import embedding_bag, segment_reduce

_LINEAR = "sum", "mean"


class EmbeddingBag(torch.nn.EmbeddingBag):
    """`torch.nn.EmbeddingBag`, with its arguments and state dict, and any reducer as `mode`.

    `sparse` goes with every mode, and `per_sample_weights` with mean as well as sum.
    """

    __module__ = "demitasse.torch"

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        with error_context("EmbeddingBag"):
            choice(self.mode, "mode", get_args(Reducer))

    def forward(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        """`input` is `[bags, size]`, or jagged, or 1-D with the start of each bag in `offsets`."""
        weights, table = per_sample_weights, self.weight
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
        elif offsets is not None and offsets.ndim == 1 and not self.include_last_offset:
            offsets = torch.cat([offsets, offsets.new_full([1], input.shape[0])])

        skip, is_sparse = self.padding_idx, self.sparse
        if self.max_norm is not None or self.scale_grad_by_freq:
            rows = input.reshape(-1)  # Counting them checks them, before any row is changed.
            counts = segment_reduce(rows, "count", ids=rows, num_segments=table.shape[0])
            if self.max_norm is not None:
                torch.embedding_renorm_(table.detach(), rows, self.max_norm, self.norm_type)
            if self.scale_grad_by_freq:
                table = _ShareGradient.apply(table, counts)
            is_read = self.mode not in _LINEAR and state.may_be_recorded([table])
            if self.max_norm is not None and is_read:
                # The gradient reads the rows, and the next call may rescale the table before it.
                table = embedding_bag(
                    table, rows[:, None], "sum", padding_idx=skip, sparse_grad=is_sparse
                )
                places = torch.arange(input.numel(), device=input.device).view_as(input)
                input = places if skip is None else places.masked_fill(input == skip, -1)
                skip, is_sparse = None if skip is None else -1, False
        return embedding_bag(
            table,
            input,
            cast(Reducer, self.mode),
            offsets=offsets,
            weights=weights,
            padding_idx=skip,
            sparse_grad=is_sparse,
        )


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
