"""`caffe2.python.models.shufflenet`: ShuffleNet V2, under the names of Caffe2's checkpoints."""

from __future__ import annotations

from typing import Any

from demitasse.caffe2.python import brew
from demitasse.caffe2.python.models._classifiers import MSRA, class_scores, prediction
from demitasse.ir.arguments import choice

__all__ = ["ShuffleNetV2Builder", "create_shufflenet"]

#: For each width, the channels after each of the five stages.
OUTPUT_CHANNELS = {
    "0.5x": [24, 48, 96, 192, 1024],
    "1.0x": [24, 116, 232, 464, 1024],
    "1.5x": [24, 176, 352, 704, 1024],
    "2.0x": [24, 244, 488, 976, 2048],
}


class ShuffleNetV2Builder:
    """`create` adds the net, whose scores are then `last_out`.

    With `detection`, each branch starts with one more depthwise layer, and so sees further.
    """

    def __init__(
        self,
        model: Any,
        data: Any,
        num_input_channels: int,
        num_labels: int,
        num_groups: int = 2,
        width: str = "1.0x",
        is_test: bool = False,
        detection: bool = False,
        bn_epsilon: float = 1e-5,
    ) -> None:
        self.model, self.prev_blob, self.num_groups = model, data, num_groups
        self.num_input_channels, self.num_labels = num_input_channels, num_labels
        self.output_channels = OUTPUT_CHANNELS[choice(width, "width", tuple(OUTPUT_CHANNELS))]
        self.is_test, self.detection, self.bn_epsilon = is_test, detection, bn_epsilon
        self.stage_repeats = [3, 7, 3]
        self._order = "NHWC" if model.arg_scope.get("order") == "NHWC" else None

    def create(self) -> None:
        model, (given, *stages, last) = self.model, self.output_channels
        sizes = self.num_input_channels, given, 3
        x = brew.conv(model, self.prev_blob, "stage1_conv", *sizes, weight_init=MSRA, stride=2)
        self.prev_blob = brew.max_pool(model, x, "stage1_pool", kernel=3, stride=2)
        for stage, (made, repeats) in enumerate(zip(stages, self.stage_repeats, strict=True), 2):
            self.add_spatial_ds_unit(f"stage{stage}_stride2", given, made)
            for number in range(1, repeats + 1):
                self.add_basic_unit(f"stage{stage}_stride1_repeat{number}", made)
            given = made
        self.last_conv = brew.conv(model, self.prev_blob, "conv5", given, last, 1)
        self.avg_pool = brew.average_pool(model, self.last_conv, "avg_pool", kernel=7)
        self.last_out = class_scores(model, self.avg_pool, last, self.num_labels)

    def add_spatial_ds_unit(
        self, prefix: str, in_channels: int, out_channels: int, stride: int = 2
    ) -> None:
        """Two branches that each shrink the whole input."""
        half, left = out_channels // 2, self._start(self.prev_blob, f"{prefix}_left", in_channels)
        left = self.add_dwconv3x3_bn(left, f"{prefix}left_dwconv", in_channels, stride)
        left = self.add_conv1x1_bn(left, f"{prefix}_left_conv1", in_channels, half)
        self._join(prefix, left, self._right(self.prev_blob, prefix, in_channels, half, stride))

    def add_basic_unit(self, prefix: str, in_channels: int, stride: int = 1) -> None:
        """Half the channels go through a branch, and the others pass it by."""
        names, half = [f"{prefix}_left", f"{prefix}_right"], in_channels // 2
        left, right = self.model.net.Split(self.prev_blob, names, order=self._order)
        self._join(prefix, left, self._right(right, prefix, half, half, stride))

    def _start(self, x: Any, branch: str, channels: int) -> Any:
        name = f"{branch}_detection"
        return self.add_detection_unit(x, name, channels, channels) if self.detection else x

    def _right(self, x: Any, prefix: str, given: int, made: int, stride: int) -> Any:
        x = self._start(x, f"{prefix}_right", given)
        x = self.add_conv1x1_bn(x, f"{prefix}_right_conv1", given, made)
        x = self.add_dwconv3x3_bn(x, f"{prefix}_right_dwconv", made, stride)
        return self.add_conv1x1_bn(x, f"{prefix}_right_conv2", made, made)

    def _join(self, prefix: str, left: Any, right: Any) -> None:
        both = brew.concat(self.model, [right, left], f"{prefix}_concat")
        self.prev_blob = self.model.net.ChannelShuffle(
            both, f"{prefix}_ch_shuffle", group=self.num_groups, kernel=1, order=self._order
        )

    def _layer(self, x: Any, conv: str, norm: str, given: int, made: int, **window: Any) -> Any:
        x = brew.conv(self.model, x, conv, given, made, weight_init=MSRA, **window)
        settings = {"epsilon": self.bn_epsilon, "is_test": self.is_test}
        return brew.spatial_bn(self.model, x, norm, made, **settings)

    def add_detection_unit(
        self,
        prev_blob: Any,
        prefix: str,
        in_channels: int,
        out_channels: int,
        kernel: int = 3,
        pad: int = 1,
    ) -> Any:
        conv, norm = f"{prefix}_conv", f"{prefix}_bn"
        window = {"kernel": kernel, "pad": pad, "group": in_channels}
        return self._layer(prev_blob, conv, norm, in_channels, out_channels, **window)

    def add_conv1x1_bn(self, prev_blob: Any, blob: Any, in_channels: int, out_channels: int) -> Any:
        x = self._layer(prev_blob, blob, blob + "_bn", in_channels, out_channels, kernel=1)
        return brew.relu(self.model, x, x)

    def add_dwconv3x3_bn(self, prev_blob: Any, blob: Any, channels: int, stride: int) -> Any:
        window = {"kernel": 3, "pad": 1, "stride": stride, "group": channels}
        return self._layer(prev_blob, blob, blob + "_bn", channels, channels, **window)


def create_shufflenet(
    model: Any,
    data: Any,
    num_input_channels: int,
    num_labels: int,
    label: Any = None,
    is_test: bool = False,
    no_loss: bool = False,
) -> Any:
    """Gives the scores if `no_loss`, or else the probabilities, and with a `label` the loss too."""
    builder = ShuffleNetV2Builder(model, data, num_input_channels, num_labels, is_test=is_test)
    builder.create()
    return prediction(model, builder.last_out, label, no_loss)
