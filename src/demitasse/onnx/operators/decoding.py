"""Arrays from the bytes of other formats, by the libraries that know those."""

from __future__ import annotations

import io
from typing import Any

import numpy as np

from demitasse import ir
from demitasse.errors import BadValue
from demitasse.ir.arguments import choice, integer
from demitasse.ir.dtypes import UINT8
from demitasse.ir.values import Value
from demitasse.onnx.operators.common import shaped
from demitasse.onnx.registry import operator
from demitasse.onnx.tensors import dtype_from

#: Those that the operator lists. For some others, Pillow would start a program.
_FORMATS = "BMP", "JPEG", "JPEG2000", "TIFF", "PNG", "WEBP", "PPM"


@operator("ImageDecoder")
def _image_decoder(stream: Value, *, pixel_format: str) -> Value:
    is_grey = choice(pixel_format, "pixel_format", ("RGB", "BGR", "Grayscale")) == "Grayscale"
    try:
        from PIL import Image
    except ModuleNotFoundError:
        raise BadValue("it needs Pillow: pip install pillow") from None

    def decoded(data: Any) -> list[Any]:
        try:
            image: Any = Image.open(io.BytesIO(data.tobytes()), formats=_FORMATS)
            image.load()
        except (OSError, SyntaxError, ValueError, Image.DecompressionBombError):
            return [np.empty((0, 0, 1 if is_grey else 3), UINT8)]  # As its definition says.
        if image.mode in ("I", "F") or ";" in image.mode:  # Pillow would clip, not scale.
            image = Image.fromarray(_top_bytes(np.asarray(image)))
        pixels = np.atleast_3d(image.convert("L" if is_grey else "RGB"))
        return [pixels[..., ::-1] if pixel_format == "BGR" else pixels]

    return ir.foreign(decoded, [shaped(stream, [stream.size], "encoded_stream")])[0]


def _top_bytes(pixels: Any) -> Any:
    if pixels.dtype.kind == "f" or pixels.min() < 0 or pixels.max() >> 16:
        raise BadValue("the image has samples that are neither of 8 nor of 16 bits")
    return (pixels >> 8).astype(UINT8)


@operator("DequantizePacked")
def _dequantize_packed(x: Value, *, format: str, shape: Any, output_dtype: int) -> Value:
    """GGUF's formats. Most have a codebook, which the `onnx` package holds."""
    from onnx import helper
    from onnx.reference import ReferenceEvaluator

    shape, dtype = [integer(size, "a size", 0) for size in shape], dtype_from(output_dtype)
    options = {"format": format, "shape": shape, "output_dtype": output_dtype}
    decoder = ReferenceEvaluator(helper.make_node("DequantizePacked", ["x"], ["y"], **options))
    return ir.host(lambda x: decoder.run(None, {"x": x})[0], [x], shape, dtype)  # type: ignore[index]
