"""A small model that must train alike however its batch is divided among replicas."""

import numpy as np
from caffe2.python import brew, data_parallel_model, model_helper, optimizer, workspace

_random = np.random.RandomState(0)
START = {"table": _random.randn(5, 3), "fc_w": _random.randn(2, 3), "fc_b": _random.randn(2)}
#: Each item's rows of the table. Their numbers differ among the replicas.
BAGS = [[0, 1], [1], [4, 2, 2], [3], [0], [2, 4, 1], [1, 1], [3, 0, 4]]
TARGETS = np.float32(_random.randn(len(BAGS), 2))


def given(name, scale):
    return "GivenTensorFill", {"values": np.float32(START[name] * scale).ravel()}


def parallelized(devices, has_norm=False, is_first=True, build=None, **options):
    """Only the first replica starts from the right values."""
    scales = iter([1.0 if is_first else 2.0] + [3.0] * len(devices))

    def forward(model, loss_scale):
        kind, values = given("table", scale := next(scales))
        table = getattr(model.param_init_net, kind)([], "table", shape=[5, 3], **values)
        model.params.append(table)
        x = model.net.SparseLengthsSum([table, "ids", "lengths"], "bags")
        x = brew.fc(model, x, "fc", 3, 2, given("fc_w", scale), given("fc_b", scale))
        for name in ["norm1", "norm2"] * has_norm:
            x = brew.spatial_bn(model, model.net.Tanh(x, f"{name}_x"), name, 2, is_test=False)
        loss = model.net.AveragedLoss(model.net.SquaredL2Distance([x, "targets"], "errors"), "loss")
        return [model.net.Scale(loss, "share", scale=loss_scale)]

    def update(model):
        if build:
            for param in model.GetParams():
                sgd(model.net, model.param_init_net, param, model.param_to_grad[param])
        else:
            optimizer.build_sgd(model, 0.1, policy="step", stepsize=1, gamma=0.9)

    model, sgd = model_helper.ModelHelper("replicas"), optimizer.SgdOptimizer(0.1)
    options |= {"param_update_builder_fun" if build else "optimizer_builder_fun": update}
    options = {"devices": devices, "cpu_device": True} | options
    (build or data_parallel_model.Parallelize)(model, lambda model: None, forward, **options)
    return model


def feed(model, rank=0, ranks=1):
    parts = np.split(np.arange(len(BAGS)), ranks * len(model._devices))
    for device, items in zip(model._devices, parts[rank * len(model._devices) :], strict=False):
        bags, scope = [BAGS[item] for item in items], f"{model._device_prefix}_{device}"
        workspace.FeedBlob(f"{scope}/ids", np.concatenate(bags))
        workspace.FeedBlob(f"{scope}/lengths", np.int32(list(map(len, bags))))
        workspace.FeedBlob(f"{scope}/targets", TARGETS[items])


def values(model):
    """For each parameter and statistic, its value in every replica that has it."""
    found = {}
    for blob in model.GetAllParams():
        found.setdefault(blob.GetUnscopedName(), []).append(workspace.FetchBlob(blob))
    return found


def trained(devices, rank=0, ranks=1, **options):
    workspace.ResetWorkspace()
    rendezvous = {"num_shards": ranks, "shard_id": rank}
    model = parallelized(devices, is_first=not rank, rendezvous=rendezvous, **options)
    feed(model, rank, ranks)
    data_parallel_model.RunInitNet(model)
    data_parallel_model.RunNet(model, 3)
    return model, values(model)


def assert_alike(got, expected):
    assert got.keys() == expected.keys()
    for name, copies in got.items():
        assert all(np.array_equal(copy, copies[0]) for copy in copies), name
        np.testing.assert_allclose(copies[0], expected[name][0], 1e-3, 1e-5, err_msg=name)
