"""Image files, as what a viewer would show of them."""

from __future__ import annotations

import warnings
from pathlib import Path
from typing import Any

import numpy as np

from demitasse.errors import BadValue

#: Those that Pillow decodes itself. For some others it would start a program.
FORMATS = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG", ".webp": "WEBP", ".bmp": "BMP"}
FORMATS |= {".gif": "GIF", ".tif": "TIFF", ".tiff": "TIFF", ".ppm": "PPM", ".pgm": "PPM"}
#: Tags of TIFF.
_SUBFILE_TYPE, _BITS, _PHOTOMETRIC, _SAMPLE_FORMAT = 254, 258, 262, 339


def pillow() -> Any:
    try:
        import PIL.Image
        import PIL.ImageColor
        import PIL.ImageOps
        import PIL.ImageSequence
    except ModuleNotFoundError:
        raise BadValue("images need Pillow: pip install pillow") from None
    return PIL


def _only_frame(stored: Any, path: Path) -> int:
    """A camera's JPEG may hold previews and depth maps too, and a TIFF smaller copies."""
    if stored.format == "TIFF":
        pages = enumerate(pillow().ImageSequence.Iterator(stored))
        frames = [n for n, page in pages if not page.tag_v2.get(_SUBFILE_TYPE, 0) & 1] or [0]
    else:
        frames = [0] if stored.format == "MPO" else list(range(getattr(stored, "n_frames", 1)))
    if len(frames) > 1:
        raise BadValue(f"{path} holds {len(frames)} frames: save the one that is meant by itself")
    return frames[0]


def _opened(path: Path) -> Any:
    """Upright. Gray of more than 8 bits comes as floats from 0 to 255."""
    pil = pillow()
    with warnings.catch_warnings():
        warnings.simplefilter("error", pil.Image.DecompressionBombWarning)
        # Given a path, Pillow maps a plain TIFF into memory, and garbles one that lies on its side.
        with path.open("rb") as file, pil.Image.open(file, "r", [*{*FORMATS.values()}]) as stored:
            stored.seek(_only_frame(stored, path))
            tags = dict(getattr(stored, "tag_v2", {}))
            bits = tags.get(_BITS, (16,))[0]
            if stored.mode == "F" or bits > 16 or set(tags.get(_SAMPLE_FORMAT, ())) - {1}:
                kind = "floats" if stored.mode == "F" else "signed or 32-bit integers"
                raise BadValue(
                    f"{path} holds {kind}, which do not say what is black and what is white: "
                    "save it with unsigned samples of 8 or 16 bits, or its values as an .npy"
                )
            stored.load()
            image = pil.ImageOps.exif_transpose(stored)
    if not image.mode.startswith("I"):
        return image
    samples = np.asarray(image)
    gray = samples / (2**bits - 1) * 255
    gray = 255 - gray if tags.get(_PHOTOMETRIC) == 0 else gray
    if "transparency" not in image.info:
        return pil.Image.fromarray(gray.astype(np.float32))
    alpha = 255 * (samples != image.info["transparency"])
    return pil.Image.fromarray(np.dstack([gray.round(), alpha]).astype(np.uint8))


def flattened(image: Any, background: str | None) -> Any:
    """An RGBA image over a colour, by default white."""
    pil = pillow()
    try:
        colour = pil.ImageColor.getrgb("white" if background is None else background)[:3]
    except ValueError:
        raise BadValue(
            f"--background is {background!r}, but must be like black or #808080"
        ) from None
    return pil.Image.alpha_composite(pil.Image.new("RGBA", image.size, colour), image)


def _is_blank(image: Any) -> bool:
    return all(low == high for low, high in image.getextrema())


def read_picture(path: Path, mode: str, background: str | None, keeps_alpha: bool) -> Any:
    """In one of Pillow's modes, or else as one band of floats."""
    try:
        if (image := _opened(path)).mode == "F":
            return image
        if "transparency" in image.info or image.mode in ("P", "PA", "LA", "RGBA"):
            image = image.convert("RGBA")
        if image.mode == "RGBA" and (background is not None or not keeps_alpha):
            layered, image = image, flattened(image, background)
            if background is None and _is_blank(image) and not _is_blank(layered):
                raise BadValue(
                    f"{path} is transparent and shows nothing on white: name a colour to put "
                    "behind it, as in --background black"
                )
        return image.convert(mode)
    except BadValue:
        raise
    except Exception as error:  # Each decoder has errors of its own.
        cause = "" if isinstance(error, pillow().UnidentifiedImageError) else f": {error}"
        raise BadValue(f"{path} is no .npy, .npz or image that can be read{cause}") from None
