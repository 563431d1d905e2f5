"""What the nets for images have in common."""

from __future__ import annotations

from typing import Any

from demitasse.caffe2.python import brew

MSRA: Any = ("MSRAFill", {})


def class_scores(model: Any, features: Any, count: int, num_labels: int) -> Any:
    """The name holds the number of labels, so a checkpoint for other labels leaves it alone."""
    return brew.fc(model, features, f"last_out_L{num_labels}", count, num_labels)


def prediction(model: Any, scores: Any, label: Any, no_loss: bool) -> Any:
    if no_loss:
        return scores
    if label is None:
        return brew.softmax(model, scores, "softmax")
    return model.net.SoftmaxWithLoss([scores, label], ["softmax", "loss"])
