"""Pictures as the arrays that nets take, and back."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from fractions import Fraction
from pathlib import Path
from typing import IO, Any

import numpy as np

from demitasse.cli.pictures import FORMATS, flattened, pillow, read_picture
from demitasse.errors import BadValue
from demitasse.ir.arguments import choice
from demitasse.ir.dtypes import FLOAT32, UINT8, DType, NumPyArray, is_float
from demitasse.ir.source import SourceGraph

#: Pillow's mode for each order of channels, and the places of its bands in that order.
_ORDERS = {
    "rgb": ("RGB", [0, 1, 2]),
    "bgr": ("RGB", [2, 1, 0]),
    "rgba": ("RGBA", [0, 1, 2, 3]),
    "bgra": ("RGBA", [2, 1, 0, 3]),
    "gray": ("L", [0]),
}
_USUAL_ORDERS = {1: "gray", 3: "rgb", 4: "rgba"}


def _numbers(text: str, option: str, channels: int) -> NumPyArray:
    """Decimals or fractions."""
    try:
        parts = [[Fraction(float(x)) for x in each.split("/", 1)] for each in text.split(",")]
        numbers = [float(x[0] / x[1] if x[1:] else x[0]) for x in parts]
    except (ValueError, ArithmeticError):
        raise BadValue(f"{option} is {text!r}, but must be like 0.5 or 1/58,1/57,1/57") from None
    if len(numbers) not in (1, channels):
        raise BadValue(
            f"{option} has {len(numbers)} numbers, but the image has {channels} channels"
        )
    return np.array(numbers)


@dataclass(frozen=True)
class Coding:
    """An element is `(pixel - mean) * scale`, for pixels from 0 to 255."""

    size: str | None = None
    mean: str = "0"
    scale: str = "1"
    channels: str | None = None
    layout: str | None = None
    background: str | None = None
    dtype: DType = FLOAT32
    #: Whether the net reads the alpha channel that it takes.
    reads_alpha: bool = True

    def completed(self, graph: SourceGraph, name: str) -> Coding:
        """With what the model tells of an input, wherever no option does."""
        spec, told = graph.inputs.get(name), Coding()
        given: dict[str, Any] = {key: x for key, x in vars(self).items() if isinstance(x, str)}
        if any(
            node.kind.startswith("PackedInt8BGRA") and name in node.inputs[:1]
            for node in graph.nodes
        ):
            told = Coding(channels="bgra", layout="nhwc", dtype=UINT8, reads_alpha=False)
        elif spec and len(spec.shape) == 4:
            is_last = spec.shape[1] not in _USUAL_ORDERS and spec.shape[3] in _USUAL_ORDERS
            layout = self.layout or ("nhwc" if is_last else "nchw")
            sizes = dict(zip(choice(layout, "--layout", ("nchw", "nhwc")), spec.shape, strict=True))
            size = f"{sizes['w']}x{sizes['h']}" if sizes["w"] and sizes["h"] else None
            order = _USUAL_ORDERS.get(sizes["c"] or 3, "rgb")
            told = Coding(size, channels=order, layout=layout, dtype=spec.dtype)
        return replace(told, **given)

    def _parts(self, order: str) -> tuple[str, list[int], NumPyArray, NumPyArray]:
        mode, places = _ORDERS[choice(order, "--channels", tuple(_ORDERS))]
        mean, scale = (
            _numbers(self.mean, "--mean", len(places)),
            _numbers(self.scale, "--scale", len(places)),
        )
        return mode, places, mean, scale

    def _is_channels_last(self) -> bool:
        return choice(self.layout or "nchw", "--layout", ("nchw", "nhwc")) == "nhwc"

    def read(self, path: Path) -> NumPyArray:
        """A batch of one. To reach a size, the picture is scaled to cover it, and cropped."""
        (mode, places, mean, scale), pil = self._parts(self.channels or "rgb"), pillow()
        size = re.fullmatch(r"([1-9]\d{0,3})(?:x([1-9]\d{0,3}))?", self.size or "")
        if self.size is not None and not size:
            raise BadValue(f"--size is {self.size!r}, but must be like 224 or 640x480, below 10000")
        image = read_picture(path, mode, self.background, mode == "RGBA" and self.reads_alpha)
        if size:
            image = pil.ImageOps.fit(image, (int(size[1]), int(size[2] or size[1])))
        pixels = np.atleast_3d(image)
        if image.mode == "F":
            pixels = np.dstack([*[pixels.clip(0, 255)] * 3, np.full_like(pixels, 255)])
        values: NumPyArray = (pixels[None, ..., places] - mean) * scale
        if self.dtype.kind in "iu":
            values = np.rint(values).clip(np.iinfo(self.dtype).min, np.iinfo(self.dtype).max)
        return (values if self._is_channels_last() else values.transpose(0, 3, 1, 2)).astype(
            self.dtype
        )

    def write(self, array: NumPyArray, file: IO[bytes], suffix: str) -> None:
        """Mean and scale are undone for floats with as many channels as the input."""
        values = array[0] if array.ndim > 2 and len(array) == 1 else array
        if values.ndim == 3 and not self._is_channels_last():
            values = values.transpose(1, 2, 0)
        is_picture = values.ndim in (2, 3) and values.size and not values.dtype.hasobject
        if not is_picture or (values := np.atleast_3d(values)).shape[2] not in _USUAL_ORDERS:
            raise BadValue(
                f"a result of shape {array.shape} is not one image of 1, 3 or 4 channels"
            )
        mode, places, mean, scale = self._parts(self.channels or "rgb")
        if len(places) != values.shape[2]:
            mode, places = _ORDERS[_USUAL_ORDERS[values.shape[2]]]
        elif is_float(values.dtype):
            values = values.astype(float) / np.where(scale, scale, 1) + mean
        pixels = (
            np.rint(np.nan_to_num(values.astype(float))).clip(0, 255).astype(UINT8)[..., places]
        )
        image = pillow().Image.fromarray(pixels[..., 0] if mode == "L" else pixels)
        if mode == "RGBA" and FORMATS[suffix] in ("JPEG", "PPM", "BMP"):
            image = flattened(image, self.background).convert("RGB")
        try:
            image.save(file, FORMATS[suffix])
        except Exception as error:
            raise BadValue(
                f"a result of {array.shape} cannot be saved as {suffix}: {error}"
            ) from None
