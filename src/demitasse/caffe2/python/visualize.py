"""`caffe2.python.visualize`: images, filters and feature maps, shown with matplotlib."""

from __future__ import annotations

import importlib
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from demitasse.errors import BadValue


def ChannelFirst(arr: Any) -> Any:
    return np.moveaxis(arr, -1, -3)


def ChannelLast(arr: Any) -> Any:
    return np.moveaxis(arr, -3, -1)


def _shown(image: Any, cmap: Any) -> Any:
    pyplot = importlib.import_module("matplotlib.pyplot")
    pyplot.imshow(
        image, cmap=cmap or ("gray" if image.ndim == 2 else None), interpolation="nearest"
    )
    pyplot.axis("off")
    return image


class PatchVisualizer:
    """A patch is HWC, HW, or a flat square. Each method gives the image that it draws."""

    def __init__(self, gap: int = 1) -> None:
        self.gap = gap

    def get_patch_shape(self, patch: Any) -> tuple[int, ...]:
        """That of a flat patch, as a square of one channel or else of three."""
        for channels in (), (3,):
            side = math.isqrt(patch.size // math.prod(channels))
            if math.prod(shape := (side, side, *channels)) == patch.size:
                return shape
        raise BadValue(f"a patch of {patch.size} values is no square of 1 or 3 channels")

    def _image(self, patch: Any) -> Any:
        patch = np.asarray(patch)
        patch = patch.reshape(self.get_patch_shape(patch)) if patch.ndim == 1 else patch
        if patch.ndim < 2 or patch.shape[2:] not in ((), (1,), (3,)):
            raise BadValue(f"a patch has shape {patch.shape}, but must have 1 or 3 channels")
        return patch[..., 0] if patch.shape[2:] == (1,) else patch

    def ShowSingle(self, patch: Any, cmap: Any = None) -> Any:
        return _shown(self._image(patch), cmap)

    def ShowMultiple(
        self, patches: Any, ncols: int | None = None, cmap: Any = None, bg_func: Any = np.mean
    ) -> Any:
        """In rows, by default as a square, on a ground of the value `bg_func(patches)`."""
        if not (images := list(map(self._image, patches))):
            raise BadValue("there are no patches to show")
        columns = ncols or math.ceil(math.sqrt(len(images)))
        height, width, *channels = images[0].shape
        down, across, rows = height + self.gap, width + self.gap, -(-len(images) // columns)
        shape = rows * down - self.gap, columns * across - self.gap, *channels
        sheet = np.full(shape, bg_func(patches), float)
        for number, image in enumerate(images):
            top, left = number // columns * down, number % columns * across
            sheet[top : top + height, left : left + width] = image
        return _shown(sheet, cmap)

    def ShowImages(self, patches: Any, *args: Any, **kwargs: Any) -> Any:
        """`ShowMultiple`, with the values stretched to lie from 0 to 1."""
        values = np.asarray(patches, float)
        return self.ShowMultiple((values - values.min()) / (np.ptp(values) or 1), *args, **kwargs)

    def ShowChannels(self, patch: Any, cmap: Any = None, bg_func: Any = np.mean) -> Any:
        """Each channel of one patch, as a patch of its own."""
        if np.ndim(patch) != 3:
            raise BadValue(f"a patch has shape {np.shape(patch)}, but must have 3 axes")
        return self.ShowMultiple(ChannelFirst(patch), cmap=cmap, bg_func=bg_func)


def _channels_first(show: Callable[..., Any]) -> Any:
    return staticmethod(lambda patch, *args, **kwargs: show(ChannelLast(patch), *args, **kwargs))


NHWC = PatchVisualizer()


class NCHW:
    ShowSingle, ShowMultiple = _channels_first(NHWC.ShowSingle), _channels_first(NHWC.ShowMultiple)
    ShowImages, ShowChannels = _channels_first(NHWC.ShowImages), _channels_first(NHWC.ShowChannels)
