"""Pooling

The stride is 1 by default. The rank follows from `x`.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from demitasse.caffe2.operators.common import pullback
from demitasse.caffe2.operators.geometry import WindowArguments
from demitasse.caffe2.runtime.schema import register
from demitasse.ir.dtypes import floating
from demitasse.ir.values import Value
from demitasse.ops.pooling import avg_pool, lp_pool, max_pool


def pooled(
    pool: Callable[..., Any], x: Value, window: WindowArguments, is_global: bool, **more: Any
) -> Any:
    floating(x.dtype, "x")
    image = window.image(x)
    kernel = image if is_global else window.sizes("kernel", len(image), None)
    return pool(x, kernel, **window.options(x, kernel), **more)


def _register(
    name: str, pool: Callable[..., Any], ranks: list[str], doc: str, **defaults: Any
) -> None:
    def forward(
        x: Value, *, window: WindowArguments, global_pooling: bool = False, **more: Any
    ) -> Any:
        return pooled(pool, x, window, global_pooling, **more)

    def backward(
        x: Value,
        y: Value,
        dy: Value,
        *,
        window: WindowArguments,
        global_pooling: bool = False,
        **more: Any,
    ) -> list[Value]:
        function = partial(forward, window=window, global_pooling=global_pooling, **more)
        return pullback(function, dy, x=x)

    for rank in "", *ranks:
        register(name + rank, forward, doc=doc, defaults=defaults)
        register(f"{name}{rank}Gradient", backward, "dx", defaults=defaults)


_RANKS = ["1D", "2D", "3D"]
_register(
    "MaxPool",
    partial(max_pool, ties="all"),
    _RANKS,
    "The max of each window. Every element that ties for it gets the whole gradient.",
)
_register("AveragePool", avg_pool, _RANKS, "The mean of each window.", count_include_pad=False)
_register("LpPool", lp_pool, [], "The `p`-norm of each window.", p=2.0)
