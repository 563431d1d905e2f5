"""From a record to an image and its labels, for `ImageInput`. Images are HWC, in BGR order."""

from __future__ import annotations

import io
import math
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from demitasse.caffe2.proto import _private, caffe2_pb2
from demitasse.caffe2.runtime import arguments, tensors
from demitasse.caffe2.runtime.arguments import Ints
from demitasse.errors import BadValue
from demitasse.ir.arguments import choice, integer
from demitasse.ir.dtypes import NumPyArray
from demitasse.jit import llvm

#: For some others, Pillow would start a program.
_FORMATS = "JPEG", "PNG", "BMP", "JPEG2000", "TIFF", "WEBP", "PPM"
_LONGEST_SIDE = 2**14
_SINGLE, _SPARSE, _DENSE, _WEIGHTED_SPARSE, _SINGLE_WEIGHTED, _EMBEDDING = range(6)
#: The share of blue, green and red in grey.
_GREY = np.array([0.114, 0.587, 0.299], np.float32)
#: The principal components of ImageNet's colours, as columns in BGR order, and their strengths.
_COMPONENTS = np.array(
    [[-0.5836, -0.6948, 0.4203], [-0.5808, -0.0045, -0.8140], [-0.5675, 0.7192, 0.4009]]
)
_STRENGTHS = 255 * np.array([0.2175, 0.0188, 0.0045])


class Framing(NamedTuple):
    crop: int
    scale: int = -1
    minsize: int = -1
    warp: bool = False
    mirror: bool = False
    random_scale: Ints = ()
    scale_jitter_type: int = 0
    bounding_ymin: int = -1
    bounding_xmin: int = -1
    bounding_height: int = -1
    bounding_width: int = -1


class Colours(NamedTuple):
    color: int = 1
    mean: float = 0.0
    std: float = 1.0
    mean_per_channel: Any = None
    std_per_channel: Any = None
    color_jitter: bool = False
    img_saturation: float = 0.4
    img_brightness: float = 0.4
    img_contrast: float = 0.4
    color_lighting: bool = False
    color_lighting_std: float = 0.1


class Labels(NamedTuple):
    use_caffe_datum: bool = False
    label_type: int = _SINGLE
    num_labels: int = 0
    output_sizes: Ints = ()


@cache
def _pillow() -> Any:
    try:
        with llvm.lock:
            from PIL import Image

            Image.init()  # Or a helper thread would import, which a fork could catch halfway.
    except ModuleNotFoundError:
        raise BadValue("it needs Pillow: pip install pillow") from None
    return Image


def _per_channel(name: str, listed: Any, one: float, channels: int) -> NumPyArray:
    is_given = listed is not None and (not arguments.is_list(listed) or len(listed))
    values = np.array(listed if is_given else one, np.float32).reshape(-1)
    if values.size not in (1, channels) or not np.isfinite(values).all():
        raise BadValue(f"{name} is {values.tolist()}, but must be 1 or {channels} finite numbers")
    return values


class Decoder:
    def __init__(
        self, framing: Framing, colours: Colours, labels: Labels, is_test: bool, extras: int
    ) -> None:
        """`extras` is the number of outputs after the image and the label."""
        self._framing, self._colours, self._labels = framing, colours, labels
        self._is_test, self._channels = is_test, 3 if colours.color else 1
        self._check_framing()
        self._mean = _per_channel("mean", colours.mean_per_channel, colours.mean, self._channels)
        self._std = _per_channel("std", colours.std_per_channel, colours.std, self._channels)
        if not self._std.all():
            raise BadValue("std must not be 0")
        if labels.label_type not in range(6):
            raise BadValue(f"label_type is {labels.label_type}, but must be 0 to 5")
        if labels.label_type not in (_SINGLE, _SINGLE_WEIGHTED):
            integer(labels.num_labels, "num_labels", 1)
        if labels.use_caffe_datum and (extras or labels.label_type != _SINGLE):
            raise BadValue("a Caffe Datum has one label and nothing more")
        self._sizes = labels.output_sizes or (1,) * extras
        if len(self._sizes) != extras:
            raise BadValue(f"output_sizes has {len(self._sizes)} sizes, for {extras} more outputs")
        self._pillow = _pillow()

    def _check_framing(self) -> None:
        framing, crop = self._framing, integer(self._framing.crop, "crop", 1)
        if (framing.scale > 0) == (framing.minsize > 0):
            raise BadValue("exactly one of scale and minsize must be given")
        sides = [max(framing.scale, framing.minsize)]
        if framing.random_scale not in ((), (-1, -1)):
            if len(framing.random_scale) != 2 or framing.random_scale[0] > framing.random_scale[1]:
                raise BadValue("random_scale must be the least and the greatest side")
            sides += framing.random_scale
        if not crop <= min(sides) <= max(sides) <= _LONGEST_SIDE:
            raise BadValue(
                f"images are scaled to {sides}, not from crop, {crop}, to {_LONGEST_SIDE}"
            )
        choice(str(framing.scale_jitter_type), "scale_jitter_type", ("0", "1"))
        if min(framing[-4:]) < 0 <= max(framing[-4:]):
            raise BadValue("all four of the bounding arguments must be given, or none")

    def __call__(self, value: bytes, random: np.random.Generator) -> list[NumPyArray]:
        image, labels, box = (
            self._datum(value) if self._labels.use_caffe_datum else self._protos(value)
        )
        pixels = np.atleast_3d(self._framed(self._bounded(image, box), random))[..., ::-1]
        pixels = pixels.astype(np.float32)
        if not self._is_test and self._channels == 3:
            pixels = self._recoloured(pixels, random)
        return [(pixels - self._mean) / self._std, *labels]

    # Records

    def _opened(self, data: bytes) -> Any:
        try:
            image = self._pillow.open(io.BytesIO(data), formats=_FORMATS)
            if image.mode.startswith("I;16"):  # Pillow would clip, not scale.
                image = self._pillow.fromarray((np.asarray(image) >> 8).astype(np.uint8))
            if image.mode not in ("I", "F"):
                return image.convert("RGB" if self._channels == 3 else "L")
        except Exception as error:  # Pillow's decoders raise all kinds.
            reason = "" if isinstance(error, self._pillow.UnidentifiedImageError) else f": {error}"
            raise BadValue(f"its image is damaged or of an unknown format{reason}") from None
        raise BadValue("its image has samples that are neither of 8 nor of 16 bits")

    def _raw(self, pixels: NumPyArray) -> Any:
        pixels = pixels[..., None] if pixels.ndim == 2 else pixels
        if pixels.dtype != np.uint8 or pixels.shape[2:] not in ((1,), (3,)) or not pixels.size:
            found = f"{pixels.dtype} {pixels.shape}"
            raise BadValue(
                f"its image is {found}, but must be encoded, or bytes in 1 or 3 channels"
            )
        image = self._pillow.fromarray(
            pixels[..., 0] if pixels.shape[2] == 1 else pixels[..., ::-1]
        )
        return image.convert("RGB" if self._channels == 3 else "L")

    def _datum(self, value: bytes) -> tuple[Any, list[NumPyArray], Any]:
        datum = _private.Datum.FromString(value)
        label, shape = np.array(datum.label, np.int32), (datum.channels, datum.height, datum.width)
        if datum.encoded:
            return self._opened(datum.data), [label], None
        if min(shape) < 1 or math.prod(shape) != len(datum.data):
            raise BadValue(f"as a Caffe Datum it has shape {shape}, and {len(datum.data)} bytes")
        planes = np.frombuffer(datum.data, np.uint8).reshape(shape)
        return self._raw(planes.transpose(1, 2, 0)), [label], None

    def _protos(self, value: bytes) -> tuple[Any, list[NumPyArray], Any]:
        """The image, its label, any weights of that, the further outputs, and perhaps a box."""
        protos = caffe2_pb2.TensorProtos.FromString(value).protos
        first = 2 + (self._labels.label_type == _WEIGHTED_SPARSE)
        if len(protos) < (count := first + len(self._sizes)):
            raise BadValue(f"it has {len(protos)} tensors, but needs {count}")
        if protos[0].data_type == caffe2_pb2.TensorProto.STRING:
            if len(protos[0].string_data) != 1:
                raise BadValue(f"it has {len(protos[0].string_data)} images, but must have one")
            image = self._opened(protos[0].string_data[0])
        else:
            image = self._raw(tensors.from_proto(protos[0]))
        rest = list(map(tensors.flat_values, protos[1:]))
        if any(x.dtype.hasobject for x in rest):
            raise BadValue("all but its image must be numbers")
        extras = rest[first - 1 : count - 1]
        if (sizes := tuple(x.size for x in extras)) != self._sizes:
            raise BadValue(f"its further outputs have sizes {sizes}, not {self._sizes}")
        box = rest[-1].astype(int).tolist() if len(protos) == count + 1 else None
        if box is not None and len(box) != 4:
            raise BadValue(f"its box is {box[:8]}, but must be a top, left, height and width")
        return image, [self._label(*rest[: first - 1]), *extras], box

    def _label(self, given: NumPyArray, weights: NumPyArray | None = None) -> NumPyArray:
        kind, count = self._labels.label_type, self._labels.num_labels
        if kind not in (_SPARSE, _WEIGHTED_SPARSE):
            shape = (count,) if kind in (_DENSE, _EMBEDDING) else ()
            if given.size != math.prod(shape):
                raise BadValue(f"its label has {given.size} values, not {math.prod(shape)}")
            return given.reshape(shape)
        if not ((given >= 0) & (given < count)).all():
            raise BadValue(f"its labels must be from 0 to below num_labels, {count}")
        if weights is not None and weights.size != given.size:
            raise BadValue(f"it has {given.size} labels, but {weights.size} weights")
        label = np.zeros(count, given.dtype if weights is None else np.float32)
        label[given.astype(int)] = 1 if weights is None else weights
        return label

    # Pixels

    def _bounded(self, image: Any, box: Any) -> Any:
        """As in Caffe2, a box that does not lie within the image counts for nothing."""
        top, left, height, width = box or self._framing[-4:]
        fits = 0 <= top < top + height <= image.height and 0 <= left < left + width <= image.width
        return image.crop((left, top, left + width, top + height)) if fits else image

    def _resized(self, image: Any, box: tuple[float, ...]) -> Any:
        """That part of the image, at the size of the crop."""
        crop, ways = self._framing.crop, self._pillow.Resampling
        shrinks = min(box[2] - box[0], box[3] - box[1]) >= crop
        return image.resize((crop, crop), ways.BOX if shrinks else ways.BILINEAR, box)

    def _any_part(self, image: Any, random: np.random.Generator) -> Any:
        """Inception's crop: of 8% or more of the area, and not far from square."""
        for _ in range(10):
            area = random.uniform(0.08, 1) * image.width * image.height
            ratio = random.uniform(3 / 4, 4 / 3)
            width, height = int(math.sqrt(area * ratio)), int(math.sqrt(area / ratio))
            if 0 < width <= image.width and 0 < height <= image.height:
                left, top = random.integers([image.width - width + 1, image.height - height + 1])
                return self._resized(image, (left, top, left + width, top + height))
        return None

    def _square(self, image: Any, random: np.random.Generator) -> Any:
        """A crop of the scaled image. Only that much is scaled, however long the image is."""
        framing, crop, shortest = self._framing, self._framing.crop, min(image.size)
        side = framing.scale if framing.scale > 0 else max(framing.minsize, shortest)
        if max(framing.random_scale, default=0) > 0:
            side = int(random.integers(framing.random_scale[0], framing.random_scale[1] + 1))
        if not framing.warp:
            sizes = [size * side // shortest for size in image.size]
        elif framing.scale > 0 or shortest < framing.minsize:
            sizes = [side, side]
        else:
            sizes = image.size
        spare = np.array(sizes) - crop
        left, top = (spare // 2 if self._is_test else random.integers(spare + 1)).tolist()
        edges = zip((left, top, left + crop, top + crop), image.size * 2, [*sizes] * 2, strict=True)
        return self._resized(image, tuple(edge * old / new for edge, old, new in edges))

    def _framed(self, image: Any, random: np.random.Generator) -> Any:
        is_free = self._framing.scale_jitter_type and not self._is_test
        part = (self._any_part(image, random) if is_free else None) or self._square(image, random)
        flips = self._framing.mirror and not self._is_test and random.random() < 0.5
        return np.asarray(part)[:, :: -1 if flips else 1]

    def _recoloured(self, pixels: NumPyArray, random: np.random.Generator) -> NumPyArray:
        colours = self._colours
        spreads = colours.img_saturation, colours.img_brightness, colours.img_contrast
        for step in random.permutation(3) if colours.color_jitter else ():
            grey = (pixels * _GREY).sum(-1, keepdims=True)
            base = (grey, 0, grey.mean())[step]
            pixels = base + (pixels - base) * np.float32(1 + spreads[step] * random.uniform(-1, 1))
        if colours.color_lighting:
            amounts = _STRENGTHS * colours.color_lighting_std * random.standard_normal(3)
            pixels = pixels + (_COMPONENTS @ amounts).astype(np.float32)
        return pixels
