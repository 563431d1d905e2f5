"""`data_parallel_model` on GPUs. The CPU stands in for a second one that is not there."""

import numpy as np
from caffe2.python import core, muji, workspace

from demitasse.cuda.arrays import DeviceArray
from tests.formats.caffe2.caffe2_replicas import trained


def is_on_a_gpu(name):
    return type(workspace.C.Workspace.current.blob(name).value) is DeviceArray


def test_gpus_train_as_the_cpu():
    _, whole = trained([0], has_norm=True)
    _, got = trained([0, 1], has_norm=True, combine_spatial_bn=True, cpu_device=False)
    assert is_on_a_gpu("gpu_0/table")
    assert is_on_a_gpu("gpu_0/fc_w")
    for name, copies in got.items():
        np.testing.assert_allclose(copies, whole[name] * 2, 1e-3, 1e-5, err_msg=name)


def test_each_sum_stays_beside_its_input():
    workspace.FeedBlob("a", np.float32([1]), muji.OnGPU(0))
    workspace.FeedBlob("b", np.float32([2]))
    op = core.CreateOperator("NCCLAllreduce", ["a", "b"], ["a", "b"], device_option=muji.OnGPU(0))
    workspace.RunOperatorOnce(op)
    assert workspace.FetchBlobs("ab") == [3, 3]
    assert (is_on_a_gpu("a"), is_on_a_gpu("b")) == (True, False)
