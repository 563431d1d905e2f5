"""Caffe2's Int8 operators are the CPU's alone."""

import numpy as np
import pytest
from caffe2.python import core, workspace


def test_a_gpu_is_refused():
    workspace.FeedBlob("x", np.float32([1, 2]))
    gpu = core.DeviceOption(workspace.GpuDeviceType)
    with pytest.raises(RuntimeError, match="only for the CPU"):
        workspace.RunOperatorOnce(core.CreateOperator("Int8Quantize", "x", "q", device_option=gpu))
