"""`brew.cond` and `brew.loop`."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from demitasse.caffe2.building.control import add_if_op, add_while_op
from demitasse.caffe2.building.references import references


def _visible(blobs: Iterable[Any]) -> list[Any]:
    """A string may be a blob's full name, or its name in the current scope."""
    return [*(given := list(blobs)), *references(given)]


def cond(
    model: Any, cond_blob: Any, external_blobs: Any, then_model: Any, else_model: Any = None
) -> None:
    """Run one of two models' nets. Of what they make, only `external_blobs` leave them."""
    otherwise = None if else_model is None else else_model.net
    add_if_op(model.net, cond_blob, _visible(external_blobs), then_model.net, otherwise)


def loop(
    model: Any, cond_blob: Any, external_blobs: Any, loop_model: Any, cond_model: Any = None
) -> None:
    """Run a model's net while `cond_blob` is true. That of `cond_model` runs before each test."""
    test = None if cond_model is None else cond_model.net
    add_while_op(model.net, cond_blob, _visible(external_blobs), loop_model.net, test)
