"""Operators that only move values."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from demitasse.errors import BadType, BadValue, brief
from demitasse.ir.arguments import axis_of, integer
from demitasse.ir.dtypes import require_integers
from demitasse.ir.primitive import Array, ArrayLike, Front
from demitasse.ir.ragged import Grouping
from demitasse.primitives.movement import CheckFinite, Transpose
from demitasse.primitives.segments.broadcast import Gather


def gather(
    front: Front, data: Array, indices: Array, axis: int = 0, skip: int | None = None
) -> Array:
    """As NumPy's `take`, but a negative index is an error, and one equal to `skip` gives zeros."""
    require_integers(indices.dtype, "indices")
    op = Gather(Grouping("ids", data.shape[axis], skip), axis)
    flat = front.reshape(indices, [math.prod(indices.shape)])
    (rows,) = front.apply(op, (data, flat, None, None))
    return front.reshape(rows, (*data.shape[:axis], *indices.shape, *data.shape[axis + 1 :]))


def transpose(front: Front, /, x: ArrayLike, axes: Sequence[int] | None = None) -> Array:
    """A row-major copy with the axes in another order: by default, reversed.

    >>> dm.transpose([[1, 2, 3], [4, 5, 6]]).tolist()
    [[1, 4], [2, 5], [3, 6]]
    """
    x = front.array(x, "x")
    rank = len(x.shape)
    if axes is None:
        axes = range(rank)[::-1]
    elif not np.iterable(axes):
        raise BadType(f"axes is {brief(axes)}, but must be a sequence of integers")
    order = tuple([axis_of(integer(axis, "an entry of axes"), rank, "x") for axis in axes])
    if sorted(order) != list(range(rank)):
        raise BadValue(f"axes is {order}, but must name each of the {rank} axes of x once")
    return front.apply(Transpose(order), (x,))[0]


def check_numerics(front: Front, /, x: ArrayLike, message: str = "") -> Array:
    """A copy of `x`, or an error that names its first NaN or infinity and adds the message."""
    if not isinstance(message, str):
        raise BadType(f"message is {brief(message)}, but must be a string")
    return front.apply(CheckFinite(message), (front.array(x, "x"),))[0]
