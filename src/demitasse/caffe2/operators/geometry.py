"""Caffe2's many spellings of a window."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from demitasse import ir
from demitasse.caffe2.operators.common import is_nhwc, with_rank
from demitasse.caffe2.proto.caffe2_legacy_pb2 import CAFFE_LEGACY_POOLING, NOTSET, SAME, VALID
from demitasse.caffe2.runtime.arguments import Ints
from demitasse.caffe2.runtime.errors import log
from demitasse.errors import BadValue
from demitasse.ir.arguments import per_axis
from demitasse.ir.values import Value


class WindowArguments(NamedTuple):
    order: str = "NCHW"
    kernel: int | None = None
    kernel_h: int | None = None
    kernel_w: int | None = None
    kernels: Ints = ()
    stride: int | None = None
    stride_h: int | None = None
    stride_w: int | None = None
    strides: Ints = ()
    dilation: int | None = None
    dilation_h: int | None = None
    dilation_w: int | None = None
    dilations: Ints = ()
    pad: int | None = None
    pad_t: int | None = None
    pad_l: int | None = None
    pad_b: int | None = None
    pad_r: int | None = None
    pads: Ints = ()
    legacy_pad: int = NOTSET

    @property
    def layout(self) -> str:
        return "channels_last" if is_nhwc(self.order) else "channels_first"

    def image(self, x: Value) -> tuple[int, ...]:
        with_rank(x, "x", 3, 5)
        return x.shape[1:-1] if is_nhwc(self.order) else x.shape[2:]

    def sizes(self, name: str, rank: int, default: int | None = 1) -> tuple[int, ...]:
        return spelt(self, name, rank, default)

    def axis_by_axis(self) -> WindowArguments:
        """As `Im2Col` reads it: `name_h` and `name_w` each override `name`."""
        found: dict[str, Any] = {}
        for name, default in ("kernel", 0), ("stride", 1), ("dilation", 1):
            one, *pair = (getattr(self, name + end) for end in ("", "_h", "_w"))
            if pair != [None, None]:
                usual = default if one is None else one
                found[f"{name}s"] = tuple([usual if size is None else size for size in pair])
        return self._replace(**found)

    def margins(self, rank: int) -> tuple[tuple[int, int], ...]:
        """The padding as it is given in numbers."""
        sides = self.pad_t, self.pad_l, self.pad_b, self.pad_r
        if self.pads or self.pad is not None:
            pads = self.pads or (self.pad or 0,) * 2 * rank
        else:
            pads = _complete(sides, "pad_t, pad_l, pad_b and pad_r") or (0,) * 2 * rank
        if len(pads) != 2 * rank or min(pads) < 0:
            raise BadValue(f"the pads are {pads}, but must be {2 * rank} numbers from 0 up")
        if self.legacy_pad not in (NOTSET, VALID, SAME, CAFFE_LEGACY_POOLING):
            raise BadValue(f"legacy_pad is {self.legacy_pad}, but must be from 0 to 3")
        if self.legacy_pad in (VALID, SAME) and any(pads):
            raise BadValue(f"legacy_pad is {self.legacy_pad}, so no padding may be given")
        return tuple(zip(pads[:rank], pads[rank:], strict=True))

    def options(self, x: Value, kernel: Sequence[int]) -> dict[str, Any]:
        """The arguments of a windowed operator."""
        rank = len(image := self.image(x))
        stride, dilation = self.sizes("stride", rank), self.sizes("dilation", rank)
        padding: Any = self.margins(rank)
        if self.legacy_pad == SAME:
            padding = "same_centered"
        elif self.legacy_pad == CAFFE_LEGACY_POOLING:
            padding = tuple(map(_rounded_up, image, kernel, stride, padding))
        return {"stride": stride, "padding": padding, "dilation": dilation, "layout": self.layout}


def _complete(sizes: Sequence[int | None], names: str) -> tuple[int, ...]:
    """Arguments that count only if all are given. Trained nets may rely on that."""
    given = tuple([size for size in sizes if size is not None])
    if 0 < len(given) < len(sizes):
        log.warning("%s are ignored unless all are given, as in Caffe2", names)
    return given if len(given) == len(sizes) else ()


def spelt(arguments: Any, name: str, rank: int, default: int | None) -> tuple[int, ...]:
    """A size for each axis, from `names`, or `name`, or `name_h` and `name_w`."""
    one, *pair, each = (getattr(arguments, name + end) for end in ("", "_h", "_w", "s"))
    given = each or (one if one is not None else _complete(pair, f"{name}_h and _w") or default)
    if given is None:
        raise BadValue(f"the argument {name} must be given")
    return per_axis(given, name, rank, 1 if default is None else default)


def _rounded_up(size: int, kernel: int, stride: int, pads: tuple[int, int]) -> tuple[int, int]:
    """Caffe's padding: enough for a last window that overhangs, if it starts within the image."""
    steps = -(-(size + 2 * pads[0] - kernel) // stride)
    steps -= ir.exceeds(steps * stride + 1, size + pads[0])
    return pads[0], ir.maximum(steps * stride + kernel - size - pads[0], 0)
