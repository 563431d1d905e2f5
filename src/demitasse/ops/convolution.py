"""The public spellings of `Convolve`."""

from __future__ import annotations

from typing import Any, Literal, TypeAlias, get_args

from demitasse import ir
from demitasse.errors import BadValue
from demitasse.ir.arguments import choice, integer
from demitasse.ir.dtypes import dtype_of, promoted, real, widened, working
from demitasse.ir.geometry import (
    Layout,
    Padding,
    PerAxis,
    Window,
    geometry_of,
    is_channels_last,
)
from demitasse.ir.primitive import Array, ArrayLike
from demitasse.ir.spec import Spec
from demitasse.ops.registry import op
from demitasse.primitives.windows.convolve import Convolve

Kind: TypeAlias = Literal["conv", "transpose", "depthwise", "local"]
WeightLayout: TypeAlias = Literal["OIK", "OKI", "IOK", "IKO", "KIO", "KOI"]
Algorithm: TypeAlias = Literal["auto", "direct"]

_convolution = op(autocast="narrow", batching="first", keeps_format=True)


@_convolution
def conv(
    x: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    stride: PerAxis = 1,
    padding: Padding = "valid",
    dilation: PerAxis = 1,
    groups: int = 1,
    layout: Layout = "channels_first",
    weight_layout: WeightLayout | None = None,
    algorithm: Algorithm = "auto",
) -> Array:
    """Convolve a batch of images in 1, 2 or 3 dimensions. The kernel is not flipped.

    >>> dm.conv([[[1.0, 2, 3]]], [[[10.0, 1]]], padding="causal")
    array([[[ 1., 12., 23.]]])

    Args:
        x: `[batch, channels, spatial...]`, or with the channels last.
        weight: With `O` output channels, `I` input channels a group, and the kernel axes `K`.
        bias: One number for each output channel.
        stride: One integer, or one for each spatial axis; and so for `dilation`.
        padding: An integer, one for each axis, a `(before, after)` pair for each, or a name:
            valid, same, same_lower, same_centered or causal.
        dilation: The step between the kernel's taps.
        groups: The number of separate sets that the channels are split into.
        layout: channels_first or channels_last, or a name such as NCHW or NHWC.
        weight_layout: An order of the letters O, I and K. With channels first it is by default
            PyTorch's, OIK. With channels last it must be given.
        algorithm: direct forces the plain sum, where auto may use Winograd's transform.

    Returns:
        Images of `O` channels in the layout of `x`, with the spatial sizes that `Window` gives.
        The dtype is the inputs' common one, or 64-bit for integers.
    """
    options = stride, padding, dilation, 0, groups, layout, weight_layout, algorithm
    return _apply("conv", ir.array(x, "x"), weight, bias, options)


@op(autocast="narrow", batching="first", keeps_format=True, weight_layout="IOK")
def conv_transpose(
    x: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    stride: PerAxis = 1,
    padding: Padding = "valid",
    dilation: PerAxis = 1,
    groups: int = 1,
    layout: Layout = "channels_first",
    weight_layout: WeightLayout | None = None,
    algorithm: Algorithm = "auto",
    output_padding: PerAxis = 0,
) -> Array:
    """The adjoint of `conv`, which enlarges by the stride.

    >>> dm.conv_transpose([[[1.0, 2]]], [[[1.0, 10]]], stride=2)
    array([[[ 1., 10.,  2., 20.]]])

    Args:
        weight: With `I` input channels, `O` output channels a group, and the kernel axes `K`.
        padding: What is cropped from the result, spelt as in `conv`. A name other than valid gives
            `stride` times the input's size.
        weight_layout: As in `conv`, but by default IOK.
        output_padding: What is added to the end of each spatial axis.
        ...: As in `conv`.

    Returns:
        Images of `O * groups` channels, with the layout and the dtype that `conv` gives.
    """
    options = stride, padding, dilation, output_padding, groups, layout, weight_layout, algorithm
    return _apply("transpose", ir.array(x, "x"), weight, bias, options)


@_convolution
def depthwise_conv(
    x: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    stride: PerAxis = 1,
    padding: Padding = "valid",
    dilation: PerAxis = 1,
    layout: Layout = "channels_first",
    weight_layout: WeightLayout | None = None,
    algorithm: Algorithm = "auto",
) -> Array:
    """Convolve each of `C` channels on its own, with `m` kernels.

    >>> dm.depthwise_conv([[[1.0, 2], [3, 4]]], [[[1.0, 1]], [[1, -1]]]).tolist()
    [[[3.0], [-1.0]]]

    Args:
        weight: With `I = C` and `O = m`, or PyTorch's `I = 1` and `O = C * m`.
        ...: As in `conv`.

    Returns:
        Images as from `conv`, of `C * m` channels. Channel `c` gives those from `c * m` on.
    """
    options = stride, padding, dilation, 0, 1, layout, weight_layout, algorithm
    return _apply("depthwise", ir.array(x, "x"), weight, bias, options)


@_convolution
def separable_conv(
    x: ArrayLike,
    weight: ArrayLike,
    pointwise_weight: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    stride: PerAxis = 1,
    padding: Padding = "valid",
    dilation: PerAxis = 1,
    layout: Layout = "channels_first",
    weight_layout: WeightLayout | None = None,
    algorithm: Algorithm = "auto",
) -> Array:
    """`depthwise_conv`, then a `conv` of kernel 1 and the bias. Both weights have one layout.

    >>> dm.separable_conv([[[1.0, 2], [3, 4]]], [[[1.0, 1]], [[1, -1]]], [[[10.0], [1]]])
    array([[[29.]]])

    Args:
        pointwise_weight: With `I = C * m`, and kernel axes of size 1.
        ...: As in `depthwise_conv`.

    Returns:
        Images as from `conv`, with the `O` channels of `pointwise_weight`.
    """
    x, weight = ir.array(x, "x"), ir.array(weight, "weight")
    pointwise = ir.array(pointwise_weight, "pointwise_weight")
    bias = None if bias is None else ir.array(bias, "bias")
    options = stride, padding, dilation, 0, 1, layout, weight_layout, algorithm
    first = _operator("depthwise", "weight", x, weight, None, *options)
    dtype = promoted(real(x.dtype, "x"), real(weight.dtype, "weight"))
    first = first._replace(dtype=dtype_of(working(first.dtype)))  # So that halves round once.
    arrays = Spec(first.shapes([])[0].shape, dtype), pointwise, bias
    second = _operator("conv", "pointwise_weight", *arrays, 1, "same", 1, *options[3:])
    if any(axis.kernel > 1 for axis in second.geometry.axes):
        shape = tuple(pointwise.shape)
        raise BadValue(f"pointwise_weight has shape {shape}, but its kernel axes must have size 1")
    return ir.apply(second, (*ir.apply(first, (x, weight, None)), pointwise, bias))[0]


@_convolution
def locally_connected(
    x: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    stride: PerAxis = 1,
    padding: Padding = "valid",
    dilation: PerAxis = 1,
    groups: int = 1,
    layout: Layout = "channels_first",
    weight_layout: WeightLayout | None = None,
    algorithm: Algorithm = "auto",
) -> Array:
    """As `conv`, with weights of its own at each output position.

    >>> dm.locally_connected([[[1.0, 2, 3]]], [[[[1.0, 1]]], [[[10, 10]]]])
    array([[[ 3., 50.]]])

    Args:
        weight, bias: As in `conv`, after the result's spatial axes.
        ...: As in `conv`.

    Returns:
        Images with the shape and the dtype that `conv` gives.
    """
    options = stride, padding, dilation, 0, groups, layout, weight_layout, algorithm
    return _apply("local", ir.array(x, "x"), weight, bias, options)


def conv_primitive(
    x: Array, weight: Array, *, stride: Any, padding: Any, dilation: Any, groups: int
) -> Convolve:
    """That of `conv`, with no bias."""
    options = stride, padding, dilation, 0, groups, "channels_first", None, "auto"
    return _operator("conv", "weight", x, weight, None, *options)


def _apply(kind: Kind, x: Array, weight: Any, bias: Any, options: Any) -> Array:
    weight, bias = (
        ir.array(weight, "weight"),
        None if bias is None else ir.array(bias, "bias"),
    )
    primitive = _operator(kind, "weight", x, weight, bias, *options)
    return ir.apply(primitive, (weight, x, bias) if kind == "transpose" else (x, weight, bias))[0]


def _operator(
    kind: Kind,
    name: str,
    x: Array,
    weights: Array,
    bias: Array,
    stride: Any,
    padding: Any,
    dilation: Any,
    output_padding: Any,
    groups: Any,
    layout: Any,
    weight_layout: Any,
    algorithm: Any,
) -> Convolve:
    """Check the shapes and options of any spelling."""
    shape, weight = x.shape, weights.shape
    rank, transposed = len(shape) - 2, kind == "transpose"
    if weight_layout is None and is_channels_last(layout, rank, "x", shape):
        raise BadValue(f"layout is {layout}, so weight_layout must be given, such as KIO or OKI")
    is_channels_last(layout, rank, "x", shape)
    default = "IOK" if transposed else "OIK"
    order = (
        default
        if weight_layout is None
        else choice(weight_layout, "weight_layout", get_args(WeightLayout))
    )
    leading = [f"y{axis}" for axis in range(rank)] if kind == "local" else []
    taps = [f"k{axis}" for axis in range(rank)]
    letters = [*leading, *(a for letter in order for a in (taps if letter == "K" else [letter]))]
    described = f"{name} has shape {weight} in layout {order}"
    if len(weight) != len(letters):
        raise BadValue(f"{described}, but needs {len(letters)} axes for x of shape {shape}")
    sizes = dict(zip(letters, weight, strict=True))
    window = Window(
        tuple([sizes[tap] for tap in taps]),
        stride=stride,
        padding=padding,
        dilation=dilation,
        transposed=transposed,
        output_padding=output_padding,
    )
    geometry = geometry_of(window, shape, layout)
    (batch, channels), groups = geometry.batch_and_channels(shape), integer(groups, "groups", 1)
    having = f"x has {channels} channels (shape {shape}, {layout})"

    # In the convolution that a transpose is the adjoint of, the letters change places.
    split, whole = "IO" if transposed else "OI"
    labels = {split: ("g", "o"), whole: ("i",)}
    if kind == "depthwise" and sizes["I"] == channels:
        counts, labels = (channels, 1, sizes["O"]), {"I": ("g",), "O": ("o",)}
    elif kind == "depthwise":
        if sizes["I"] != 1 or (sizes["O"] % channels if channels else sizes["O"]):
            rule = f"needs I = {channels}, or I = 1 and a multiple of {channels} for O"
            raise BadValue(f"{having} and {described}, but it {rule}")
        counts = channels, 1, sizes["O"] // max(channels, 1)
    elif sizes[split] % groups:
        raise BadValue(
            f"{described}, but groups is {groups} and must divide its {split}, {sizes[split]}"
        )
    elif channels != (wanted := sizes["I"] * (1 if transposed else groups)):
        raise BadValue(f"{having}, but {described}, which with groups={groups} is for {wanted}")
    else:
        counts = groups, sizes[whole], sizes[split] // groups

    positions = tuple([axis.count for axis in geometry.axes[: len(leading)]])
    if weight[: len(leading)] != positions:
        raise BadValue(f"{described}, but must start with the result's spatial sizes, {positions}")
    dtype = promoted(real(x.dtype, "x"), real(weights.dtype, name))
    if bias is not None:
        if bias.shape != (needed := (*positions, counts[0] * counts[1 if transposed else 2])):
            raise BadValue(f"bias has shape {bias.shape}, but {described} and so needs {needed}")
        dtype = promoted(dtype, real(bias.dtype, "bias"))
    return Convolve(
        geometry,
        (batch, *counts),
        tuple([labels.get(letter, letter) for letter in letters]),
        "x" if transposed else "y",
        widened(dtype),
        choice(algorithm, "algorithm", get_args(Algorithm)) == "auto",
    )
