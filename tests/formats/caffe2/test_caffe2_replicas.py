"""`data_parallel_model` and `muji`, against one device with the whole batch."""

import numpy as np
import pytest
from caffe2.python import brew, core, model_helper, muji, optimizer, workspace
from caffe2.python import data_parallel_model as dpm

import demitasse as dm
from tests.formats.caffe2.caffe2_replicas import (
    BAGS,
    START,
    TARGETS,
    assert_alike,
    feed,
    parallelized,
    trained,
    values,
)
from tests.support.ranks import needs_mpi, run_checks


def stepped(params, items, rate):
    """A step of the model without its norms, in NumPy."""
    counts = np.array([np.bincount(bag, minlength=5) for bag in BAGS[items]])
    bags = counts @ params["table"]
    dy = (bags @ params["fc_w"].T + params["fc_b"] - TARGETS[items]) / len(bags)
    grads = {"table": counts.T @ dy @ params["fc_w"], "fc_w": dy.T @ bags, "fc_b": dy.sum(0)}
    return {name: params[name] - rate * grad for name, grad in grads.items()}


@pytest.mark.parametrize(
    ("devices", "options"),
    [
        ([0], {}),
        ([2, 1], {}),
        ([0, 1], {"shared_model": True}),
        ([0, 1], {"optimize_gradient_memory": True, "net_type": "simple"}),
        ([0, 1], {"dynamic_memory_management": True}),
    ],
)
def test_dense_and_sparse_gradients_are_those_of_the_whole_batch(devices, options):
    expected = START
    for step in 1, 2, 3:
        expected = stepped(expected, slice(None), 0.1 * 0.9**step)
    model, got = trained(devices, **options)
    assert_alike(got, {name: [value] for name, value in expected.items()})
    assert len(got["table"]) == (1 if "shared_model" in options else len(devices))
    assert workspace.FetchBlobs(dpm.GetLearningRateBlobNames(model)) == [pytest.approx(-0.0729)]
    assert len(workspace.FetchBlob(f"cpu_{devices[0]}/ids")) == (7 if devices[1:] else 16)


def test_blobs_that_are_freed_and_kept():
    trained([0, 1], dynamic_memory_management=True, blobs_to_keep=["fc"])
    sizes = [workspace.GetBlobSizeBytes(f"cpu_1/{name}") for name in ("bags", "fc", "share")]
    assert sizes == [0, 32, 4]


@pytest.mark.parametrize("is_shared", [False, True])
def test_combined_norms_are_those_of_the_whole_batch(is_shared):
    _, whole = trained([0], has_norm=True)
    _, got = trained([0, 1], has_norm=True, combine_spatial_bn=True, shared_model=is_shared)
    assert_alike(got, whole)
    assert not np.allclose(trained([0, 1], has_norm=True)[1]["fc_w"][0], whole["fc_w"][0], 1e-3)


@pytest.mark.parametrize("is_shared", [False, True])
def test_training_goes_on_from_a_checkpoint(is_shared, tmp_path):
    model, _ = trained([1, 2], has_norm=True, shared_model=is_shared)
    names = sorted(map(str, dpm.GetCheckpointParams(model)))
    assert names == [*sorted(map(str, model.GetAllParams("cpu_1"))), "optimizer_iteration"]
    place = {"db": str(tmp_path / "saved"), "db_type": "minidb", "absolute_path": True}
    workspace.RunOperatorOnce(core.CreateOperator("Save", names, [], **place))
    dpm.RunNet(model, 2)
    expected = values(model)
    for blobs in None, names:
        workspace.RunNetOnce(model.param_init_net)
        workspace.RunOperatorOnce(core.CreateOperator("Load", [], names, **place))
        dpm.FinalizeAfterCheckpoint(model, blobs)
        dpm.RunNet(model, 2)
        assert_alike(values(model), expected)


def linear(model, scale):
    model.param_init_net.CreateMutex([], "lock")
    return [brew.fc(model, "x", "y", 2, 1)]


def test_an_optimizers_state_is_in_the_checkpoint_and_a_mutex_is_not():
    def update(model):
        optimizer.build_sgd(model, 0.1, momentum=0.9)

    model = model_helper.ModelHelper()
    dpm.Parallelize_CPU(model, id, linear, optimizer_builder_fun=update, devices=[0, 1])
    own = {f"cpu_0/y_{name}{end}" for name in "wb" for end in ("", "_momentum")}
    assert dpm.GetCheckpointParams(model) == {*own, "optimizer_iteration"}


def test_a_model_that_only_predicts():
    model, calls = model_helper.ModelHelper(), []

    def note(model, *facts):
        calls.append(facts)

    dpm.Parallelize_CPU(model, id, linear, devices=[0, 1], net_transformer_fun=note)
    dpm.AddBlobSync(model, ["x"])
    workspace.blobs.update({"cpu_0/x": np.float32([[1, 2]]), "cpu_1/x": np.float32([[0, 0]])})
    dpm.RunInitNet(model)
    dpm.RunNet(model, 2)
    assert workspace.FetchBlob("cpu_0/y") == workspace.FetchBlob("cpu_1/y") != 0
    assert (calls, model.param_to_grad) == ([(2, "cpu", 0)], {})
    net, params = dpm.ExtractPredictorNet(model, ["x"], ["y"], None)
    assert (net.Proto().op[0].input, params) == (["x", *params], ["cpu_0/y_w", "cpu_0/y_b"])
    moved = dpm.ConvertNetForDevice(net, muji.OnGPU(3)).Proto().op[0]
    assert (moved.output, moved.device_option) == (["gpu_3/y"], muji.OnGPU(3))


def test_blocks_of_separate_training():
    model = parallelized([0, 1], build=dpm.Parallelize_BMUF, block_learning_rate=0.8)
    feed(model)
    dpm.RunInitNet(model)
    start, velocity = START, dict.fromkeys(START, 0)
    for _ in range(2):
        dpm.RunNet(model, 2)
        ends = [stepped(stepped(start, x, 0.05), x, 0.05) for x in (slice(4), slice(4, 8))]
        change = {name: (ends[0][name] + ends[1][name]) / 2 - start[name] for name in START}
        velocity = {name: 0.5 * velocity[name] + 0.8 * change[name] for name in START}
        start = {name: start[name] + velocity[name] for name in START}
    assert_alike(values(model), {name: [value] for name, value in start.items()})


def test_bad_calls():
    def uneven(model, scale):
        return [brew.fc(model, "x", "y", 2, 1)] if core.ScopedName("") == "cpu_1/" else []

    for text, forward, options in [
        ("must be one or more different", linear, {"devices": [0, 0]}),
        ("not both", linear, {"param_update_builder_fun": id, "optimizer_builder_fun": id}),
        ("only some of the devices have the parameter y_", uneven, {"devices": [0, 1]}),
        ("a loss is 'y'", lambda model, scale: ["y"], {"param_update_builder_fun": id}),
    ]:
        with pytest.raises(dm.Error, match=text):
            dpm.Parallelize_CPU(model_helper.ModelHelper(), id, forward, **options)
    with pytest.raises(dm.Error, match="outside any"), core.DeviceScope(muji.OnGPU(0)):
        parallelized([0])
    with pytest.raises(dm.Error, match="parallelized already"):
        dpm.Parallelize_CPU(parallelized([0]), id, linear)
    with pytest.raises(dm.Error, match="must first be parallelized"):
        dpm.GetCheckpointParams(model_helper.ModelHelper())


def test_sums_over_gpus():
    net = core.Net("sums")
    sums = muji.Allreduce(net, ["a", "b", "c"])
    net.NCCLAllreduce(["a", "b"], ["a", "b"])
    net.ScatterAssign(["a", "place", "zero"], "a")
    workspace.blobs.update(a=np.float32([1]), b=np.float32([2]), c=np.float32([4]))
    workspace.blobs.update(place=np.int32([0]), zero=np.float32([0]))
    workspace.RunNetOnce(net)
    assert sums == ["a_reduced", "b_reduced", "c_reduced"]
    assert workspace.FetchBlobs([*sums, "a", "b"]) == [7, 7, 7, 0, 3]
    with pytest.raises(dm.Error, match="an output for each input"):
        workspace.RunOperatorOnce(core.CreateOperator("NCCLAllreduce", ["a", "b"], "a"))


def test_a_store_leaves_its_folder_alone(tmp_path):
    create = core.CreateOperator("FileStoreHandlerCreate", [], "store", path=str(tmp_path))
    workspace.RunOperatorOnce(create)
    assert workspace.HasBlob("store")
    assert not list(tmp_path.iterdir())


@needs_mpi
def test_two_ranks(tmp_path):
    run_checks(2, tmp_path, "replicas")


def test_a_sparse_gradient_whose_values_are_a_dense_one_is_not_summed_twice():
    def forward(model, loss_scale):
        table, bias = (model.param_init_net.ConstantFill([], x, shape=[1]) for x in "tb")
        model.AddParameter(table), model.AddParameter(bias)
        return [model.net.Sum([model.net.Gather([table, "ids"], "rows"), bias], "loss")]

    model = model_helper.ModelHelper("shared")
    dpm.Parallelize_CPU(model, lambda _: None, forward, lambda _: None, devices=[0, 1])
    workspace.blobs.update({f"cpu_{device}/ids": np.int32([0]) for device in (0, 1)})
    dpm.RunInitNet(model)
    dpm.RunNet(model, 1)
    assert workspace.FetchBlob(model.param_to_grad["cpu_1/t"].values).tolist() == [1, 1]
    assert workspace.FetchBlob(model.param_to_grad["cpu_1/b"]).tolist() == [2]
