"""`data_parallel_model` across ranks."""

import numpy as np
from common import RANK, SIZE, refused

import demitasse.caffe2

demitasse.caffe2.install()

from caffe2.python import data_parallel_model as dpm  # noqa: E402
from caffe2.python import workspace  # noqa: E402

from tests.formats.caffe2.caffe2_replicas import assert_alike, trained, values  # noqa: E402


def check_ranks_train_as_one_device():
    _, whole = trained([0])
    for devices in [0], [0, 1]:
        model, got = trained(devices, RANK, SIZE)
        assert_alike(got, whole)
    dpm.Synchronize(model)
    if RANK:
        workspace.RunOperatorsOnce([x for x in model.param_init_net.Proto().op if "Fill" in x.type])
    dpm.FinalizeAfterCheckpoint(model)
    assert_alike(values(model), whole)
    assert np.array_equal(workspace.FetchBlob("optimizer_iteration"), [3])


def check_a_rendezvous_must_be_the_jobs():
    with refused(RuntimeError, f"size is 4, but in this MPI job it is {SIZE}"):
        trained([0], RANK, 4)
    with refused(RuntimeError, "rank is 0, but in this MPI job it is 1"):
        trained([0], 0, SIZE)
