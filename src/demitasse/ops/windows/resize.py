"""Images at any other size, an axis at a time. Each result is a gather, or a bag of two."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from demitasse.ops.dtypes import dtype_of, working
from demitasse.ops.operator import Array, Front
from demitasse.ops.segments.functions import embedding_bag


def interpolate(front: Front, x: Array, axis: int, places: NDArray[Any]) -> Array:
    """The values of `x` at fractional places along an axis, none of them beyond its ends."""
    below = np.floor(places).astype(np.int64)
    above = places - below
    # A place that is whole has no second neighbour, whose infinity would spoil it.
    indices = np.stack([below, np.where(above > 0, below + 1, -1)], 1)
    weights = np.stack([1 - above, above], 1).astype(dtype_of(working(x.dtype)))
    fixed = front.integers(weights, "weights")
    return embedding_bag(front, x, indices, "sum", weights=fixed, axis=axis, padding_idx=-1)
