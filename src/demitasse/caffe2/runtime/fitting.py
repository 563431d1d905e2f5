"""The numbers of an argument in a tensor's dtype, which must be able to hold them."""

from __future__ import annotations

from typing import Any

import numpy as np

from demitasse.errors import BadType, BadValue, brief
from demitasse.ir.dtypes import FLOAT32, DType, NumPyArray, is_float


def in_dtype(values: Any, dtype: DType, name: str) -> NumPyArray:
    """Floats are rounded, but not to infinity. Integers and bools must stay what they are."""
    if (given := np.asarray(values)).dtype.kind not in "biuf":
        raise BadType(f"{name} is {brief(values)}, but must hold numbers")
    with np.errstate(all="ignore"):
        array = given.astype(dtype)
        if is_float(dtype):
            is_lost = np.isinf(array) & np.isfinite(given)
        else:
            is_lost = (array != given) | ((array < 0) != (given < 0))
    if is_lost.any():
        place = f"[{is_lost.argmax()}]" if given.ndim else ""
        raise BadValue(
            f"{name}{place} is {given.flat[is_lost.argmax()]}, which {dtype} cannot hold"
        )
    return array


def float32_parts(values: NumPyArray) -> list[NumPyArray]:
    """Arrays that add up to one of float64, since an argument holds only float32."""
    parts = [in_dtype(values, FLOAT32, "array")]
    with np.errstate(invalid="ignore"):
        rest = np.where(np.isfinite(values), values - parts[0], 0)
    while (part := rest.astype(FLOAT32)).any():
        parts.append(part)
        rest = rest - part
    return parts
