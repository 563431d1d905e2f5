"""A step of one of `dm.optim`'s optimizers on every shard of a table, or on none."""

from __future__ import annotations

from typing import Any

import numpy as np

from demitasse.distributed.collective import Collective
from demitasse.distributed.shards import Shard
from demitasse.errors import BadType, BadValue
from demitasse.ir.arguments import choice, scalar
from demitasse.ir.dtypes import DType, dtype_of, working
from demitasse.ir.ragged import IndexBounds
from demitasse.ops import optim
from demitasse.ops.reductions import segment_reduce
from demitasse.ops.registry import prepared
from demitasse.ops.sparse_rows import SparseRows
from demitasse.primitives.segments.sorting import DistinctRows
from demitasse.runtime.allocator import room_for
from demitasse.runtime.evaluator import EVALUATOR

#: The arrays that each optimizer keeps. Checkpoints store these names.
OPTIMIZERS = {
    "sgd": (),
    "adagrad": ("moment",),
    "rowwise_adagrad": ("moment",),
    "adam": ("moment1", "moment2"),
}


def state_layouts(
    optimizer: str | None, width: int, dtype: DType
) -> dict[str, tuple[tuple[int, ...], DType]]:
    """The shape of a row and the dtype of each array. Halves are too coarse for any of them."""
    layout = () if optimizer == "rowwise_adagrad" else (width,), dtype_of(working(dtype))
    return dict.fromkeys(OPTIMIZERS[optimizer] if optimizer else (), layout)


def update(
    call: Collective, shard: Shard, grad: Any, optimizer: Any, settings: dict[str, Any]
) -> None:
    table, state = shard.table, shard.state
    if shard.optimizer not in (None, optimizer := choice(optimizer, "optimizer", OPTIMIZERS)):
        rule = f"the table has the state of {shard.optimizer!r}: call reset_optimizer first"
        raise BadValue(f"optimizer is {optimizer!r}, but {rule}")
    if "step" in settings:
        raise BadValue("step cannot be given, as the table counts its own")
    grad = _total(grad, table.shape)
    if shard.optimizer is None:
        layouts = state_layouts(optimizer, table.shape[1], table.dtype)
        fresh = {name: ((len(table), *row), dtype) for name, (row, dtype) in layouts.items()}
        room_for([(table.shape, table.dtype), *fresh.values()])
        state = {name: np.zeros(*layout) for name, layout in fresh.items()}
    counted = {"step": shard.step + 1} if optimizer == "adam" else {}
    descend = prepared(
        getattr(optim, optimizer), table, grad, *state.values(), **settings, **counted
    )
    call.agree(optimizer=optimizer)
    call.agree(**{name: float(scalar(settings[name], name)) for name in sorted(settings)})
    shard.claims.prepare_update()
    call.vote()
    shard.claims.note_update()
    descend()
    shard.optimizer, shard.state, shard.step = optimizer, state, shard.step + 1


def _total(grad: Any, shape: tuple[int, ...]) -> SparseRows:
    """A checked gradient, or the sum of a list of them."""
    grads = list(grad) if isinstance(grad, list | tuple) else [grad]
    if not grads:
        raise BadValue("grad is empty, but must hold a dm.SparseRows")
    for each in grads:
        if not isinstance(each, SparseRows):
            kind = type(each).__name__
            raise BadType(f"grad is a {kind}, but must be a dm.SparseRows or a list of them")
        if each.shape != shape:
            raise BadValue(f"grad has shape {each.shape}, but this rank's shard has shape {shape}")
        each._check()
    if len(grads) == 1:
        return grads[0]  # type: ignore[no-any-return]
    indices = np.concatenate([each.indices for each in grads], dtype=np.int64, casting="unsafe")
    dtype = dtype_of(working(*(each.values.dtype for each in grads)))
    values = np.concatenate([each.values for each in grads], dtype=dtype, casting="unsafe")
    link = IndexBounds("indices", shape[0], None, "")
    rows, offsets, order, count = EVALUATOR.apply(DistinctRows(link, link), (indices, None))
    sums = segment_reduce(values, indices=order, offsets=offsets[: count + 1])
    merged: SparseRows = SparseRows._of(rows[:count], sums, shape)
    return merged
