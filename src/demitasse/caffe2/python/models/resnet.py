"""`caffe2.python.models.resnet`: residual nets, under the blob names of Caffe2's checkpoints."""

from __future__ import annotations

from typing import Any

from demitasse.caffe2.python import brew
from demitasse.caffe2.python.models._classifiers import MSRA, class_scores, prediction
from demitasse.errors import BadValue

__all__ = ["ResNetBuilder", "create_resnet50", "create_resnet_32x32", "create_resnext"]

#: For each depth, the number of blocks in each stage.
RESNEXT_BLOCK_CONFIG = {
    18: (2, 2, 2, 2),
    34: (3, 4, 6, 3),
    50: (3, 4, 6, 3),
    101: (3, 4, 23, 3),
    152: (3, 8, 36, 3),
    200: (3, 24, 36, 3),
}
RESNEXT_STRIDES = [1, 2, 2, 2]


class ResNetBuilder:
    """Adds layers after `prev_blob`. Their names count the blocks, and each block's `Conv`s."""

    def __init__(
        self,
        model: Any,
        prev_blob: Any,
        no_bias: int,
        is_test: bool,
        bn_epsilon: float = 1e-5,
        bn_momentum: float = 0.9,
    ) -> None:
        self.model, self.prev_blob, self.no_bias = model, prev_blob, int(bool(no_bias))
        self.is_test, self.bn_epsilon, self.bn_momentum = is_test, bn_epsilon, bn_momentum
        self.comp_count = self.comp_idx = 0

    def _name(self, kind: str) -> str:
        return f"comp_{self.comp_count}_{kind}_{self.comp_idx}"

    def _conv(self, x: Any, name: str, *sizes: int, **window: int) -> Any:
        more = {"weight_init": MSRA, "no_bias": self.no_bias}
        return brew.conv(self.model, x, name, *sizes, **more, **window)

    def _norm(self, x: Any, name: str, channels: int, **settings: Any) -> Any:
        settings = settings or {"epsilon": self.bn_epsilon, "momentum": self.bn_momentum}
        return brew.spatial_bn(self.model, x, name, channels, is_test=self.is_test, **settings)

    def add_conv(
        self,
        in_filters: int,
        out_filters: int,
        kernel: int,
        stride: int = 1,
        group: int = 1,
        pad: int = 0,
    ) -> Any:
        self.comp_idx += 1
        sizes, window = (in_filters, out_filters, kernel), {"stride": stride, "pad": pad}
        self.prev_blob = self._conv(
            self.prev_blob, self._name("conv"), *sizes, group=group, **window
        )
        return self.prev_blob

    def add_relu(self) -> Any:
        self.prev_blob = brew.relu(self.model, self.prev_blob, self.prev_blob)
        return self.prev_blob

    def add_spatial_bn(self, num_filters: int) -> Any:
        self.prev_blob = self._norm(self.prev_blob, self._name("spatbn"), num_filters)
        return self.prev_blob

    def _block(
        self, layers: list[tuple[int, ...]], stride: int, has_norms: bool, **shortcut_norm: Any
    ) -> None:
        """Each of `layers` has the arguments of `add_conv`."""
        shortcut, self.comp_idx = self.prev_blob, 0
        for number, layer in enumerate(layers):
            if number:
                self.add_relu()
            self.add_conv(*layer)
            if has_norms:
                self.add_spatial_bn(layer[1])
        if (given := layers[0][0]) != (made := layers[-1][1]) or stride != 1:
            name = f"shortcut_projection_{self.comp_count}"
            shortcut = self._conv(shortcut, name, given, made, 1, stride=stride)
            if has_norms:
                shortcut = self._norm(shortcut, f"{name}_spatbn", made, **shortcut_norm)
        self.prev_blob = brew.sum(self.model, [shortcut, self.prev_blob], self._name("sum"))
        self.add_relu()
        self.comp_idx += 1
        self.comp_count += 1

    def add_bottleneck(
        self,
        input_filters: int,
        base_filters: int,
        output_filters: int,
        stride: int = 1,
        group: int = 1,
        spatial_batch_norm: bool = True,
    ) -> int:
        """A 3 by 3 layer between two of 1 by 1. Gives `output_filters`."""
        middle = base_filters, base_filters, 3, stride, group, 1
        layers = [(input_filters, base_filters, 1), middle, (base_filters, output_filters, 1)]
        self._block(layers, stride, spatial_batch_norm)
        return output_filters

    def add_simple_block(
        self,
        input_filters: int,
        num_filters: int,
        down_sampling: bool = False,
        spatial_batch_norm: bool = True,
    ) -> None:
        """Two layers of 3 by 3."""
        stride = 2 if down_sampling else 1
        first = input_filters, num_filters, 3, stride, 1, 1
        second = num_filters, num_filters, 3, 1, 1, 1
        self._block([first, second], stride, spatial_batch_norm, epsilon=1e-3)


def create_resnet_32x32(
    model: Any,
    data: Any,
    num_input_channels: int,
    num_groups: int,
    num_labels: int,
    is_test: bool = False,
) -> Any:
    """For small images: three stages of `2 * num_groups` blocks. Gives the probabilities."""
    x = brew.conv(model, data, "conv1", num_input_channels, 16, kernel=3, stride=1)
    x = brew.spatial_bn(model, x, "conv1_spatbn", 16, epsilon=1e-3, is_test=is_test)
    builder, given = ResNetBuilder(model, brew.relu(model, x, "relu1"), 0, is_test), 16
    for made in (width for width in (16, 32, 64) for _ in range(2 * num_groups)):
        builder.add_simple_block(given, made, down_sampling=made != given)
        given = made
    x = brew.average_pool(model, builder.prev_blob, "final_avg", kernel=8, stride=1)
    return brew.softmax(model, brew.fc(model, x, "last_out", given, num_labels), "softmax")


def create_resnext(
    model: Any,
    data: Any,
    num_input_channels: int,
    num_labels: int,
    num_layers: int,
    num_groups: int,
    num_width_per_group: int,
    label: Any = None,
    is_test: bool = False,
    no_loss: bool = False,
    no_bias: int = 1,
    conv1_kernel: int = 7,
    conv1_stride: int = 2,
    final_avg_kernel: int = 7,
    log: Any = None,
    bn_epsilon: float = 1e-5,
    bn_momentum: float = 0.9,
) -> Any:
    """Gives the scores if `no_loss`, or else the probabilities, and with a `label` the loss too.

    `bn_epsilon` and `bn_momentum` are for the first layer alone, as in Caffe2's checkpoints. The
    last pool covers the whole image.
    """
    if num_layers not in RESNEXT_BLOCK_CONFIG:
        depths = ", ".join(map(str, RESNEXT_BLOCK_CONFIG))
        raise BadValue(f"num_layers is {num_layers}, but must be one of {depths}")
    window = {"kernel": conv1_kernel, "stride": conv1_stride, "pad": 3}
    x = brew.conv(
        model, data, "conv1", num_input_channels, 64, weight_init=MSRA, no_bias=no_bias, **window
    )
    norm = {"epsilon": bn_epsilon, "momentum": bn_momentum, "is_test": is_test}
    x = brew.spatial_bn(model, x, "conv1_spatbn_relu", 64, **norm)
    x = brew.max_pool(model, brew.relu(model, x, x), "pool1", kernel=3, stride=2, pad=1)
    builder, channels = ResNetBuilder(model, x, no_bias, is_test), 64
    inner, outer = num_groups * num_width_per_group, 64 if num_layers < 50 else 256
    for blocks, stride in zip(RESNEXT_BLOCK_CONFIG[num_layers], RESNEXT_STRIDES, strict=True):
        for step in [stride] + [1] * (blocks - 1):
            channels = builder.add_bottleneck(channels, inner, outer, step, num_groups)
        inner, outer = 2 * inner, 2 * outer
    whole = {"kernel": final_avg_kernel, "stride": 1, "global_pooling": True}
    x = brew.average_pool(model, builder.prev_blob, "final_avg", **whole)
    return prediction(model, class_scores(model, x, channels, num_labels), label, no_loss)


def create_resnet50(
    model: Any,
    data: Any,
    num_input_channels: int,
    num_labels: int,
    label: Any = None,
    is_test: bool = False,
    no_loss: bool = False,
    no_bias: int = 0,
    conv1_kernel: int = 7,
    conv1_stride: int = 2,
    final_avg_kernel: int = 7,
) -> Any:
    """`create_resnext`, with 50 layers and one group of 64."""
    options = label, is_test, no_loss, no_bias, conv1_kernel, conv1_stride, final_avg_kernel
    return create_resnext(model, data, num_input_channels, num_labels, 50, 1, 64, *options)
