"""What a model knows of each parameter."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any


class ParameterTags:
    BIAS, WEIGHT, COMPUTED_PARAM = "BIAS", "WEIGHT", "COMPUTED_PARAM"


class ParameterInfo:
    def __init__(
        self,
        param_id: int | None,
        param: Any,
        key: Any = None,
        shape: Sequence[int] | None = None,
        length: int | None = None,
        grad: Any = None,
        blob_copy: Any = None,
    ) -> None:
        self.param_id, self.name, self.blob, self.key = param_id, str(param), param, key
        self.shape, self.size = shape, None if shape is None else math.prod(shape)
        self.length, self.grad, self.blob_copy = max(1, length or 1), grad, blob_copy
        #: Takes the place of the model's optimizer, if set.
        self.optimizer: Any = None

    @property
    def parameter(self) -> Any:
        return self.blob

    def __str__(self) -> str:
        return self.name
