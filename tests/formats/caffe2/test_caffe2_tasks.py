"""Builders of steps, tasks, records, and the rarer names of `core` and `workspace`."""

import os

import numpy as np
import pytest
from caffe2.proto import caffe2_pb2
from caffe2.python import brew, core, memonger, schema, task, workspace
from caffe2.python.net_builder import NetBuilder, ops
from caffe2.python.session import LocalSession

import demitasse as dm


def test_loops_and_chains_of_conditions_as_steps():
    with NetBuilder() as builder:
        digits, ten = ops.Const(0), ops.Const(10)
        with ops.loop(ops.Const(9, dtype=np.int32)) as loop:
            ops.stop_if(ops.EQ([loop.iter(), ops.Const(4)]))
            with ops.If(ops.LT([loop.iter(), ops.Const(1)])) as first:
                digit = ops.Const(1)
            with first.Elif(ops.LT([loop.iter(), ops.Const(3)])) as second:
                ops.Const(2, digit)
            with second.Else():
                ops.Const(3, digit)
            ops.Add([ops.Mul([digits, ten]), digit], digits)
        with ops.stop_guard() as guard:
            ops.stop()
            ops.Const(0, digits)
    plan = core.Plan.create_from_proto(core.Plan(core.to_execution_step(builder)).Proto())
    for _ in range(2):
        assert workspace.RunPlanInBackground(plan).is_succeeded()
        assert workspace.FetchBlobs([digits, guard.has_stopped()]) == [1223, True]


def test_a_plan_that_fails_in_the_background_says_why(caplog):
    (net := core.Net("failing")).Relu("absent", "y")
    plan = workspace.RunPlanInBackground(core.execution_step("step", net))
    assert (plan.is_succeeded(), plan.is_done()) == (False, True)
    assert "'absent' does not exist" in caplog.text


def test_instances_of_tasks_share_only_what_is_set_up_once():
    with task.TaskGroup() as group:
        with task.Task(num_instances=3):
            with ops.local_init():
                queue = ops.CreateBlobsQueue([])
            with ops.task_instance_init():
                own = ops.CreateCounter([])
            with ops.loop(4):
                ops.EnqueueBlobs([queue, count := ops.CountUp(own)], count)
            with ops.task_exit():
                ops.CloseBlobsQueue(queue, 0)
        with task.Task():
            total = ops.Const(0)
            with ops.loop():
                count, is_done = ops.SafeDequeueBlobs(queue, 2)
                ops.stop_if(is_done)
                ops.Add([total, count], total)
            result = task.final_output(total)
    LocalSession().run(group)
    assert (result.fetch(), workspace.Blobs()) == (3 * (0 + 1 + 2 + 3), [])


def test_a_net_is_bound_to_another_record():
    kinds = schema.Struct(("ids", schema.List(np.float32)), ("label", np.int32))
    net, outer = core.Net("inner"), core.Net("outer")
    record = net.set_input_record(kinds)
    total = net.LengthsSum([record.ids.items(), record["ids:lengths"]()], "total")
    net.set_output_record(schema.Tuple(total))
    with core.NameScope("fed"):
        given = schema.NewRecord(outer, kinds)
    clone, names = core.clone_and_bind_net(net, "bound", "p/", inputs=given)
    assert (names["ids:values"], names["total"]) == ("fed/ids:values", "p/total")
    schema.FeedRecord(given, [[2, 1], [1, 2, 4], [0, 1]])
    workspace.RunNetOnce(clone)
    assert schema.FetchRecord(clone.output_record())[0]().tolist() == [3, 4]
    with pytest.raises(dm.Error, match="inputs lacks"):
        core.clone_and_bind_net(net, "bound", "p/", inputs=schema.Struct(("ids", given.ids)))


def test_versions_and_rerouting():
    net = core.Net("versions")
    net.Add([net.Relu("x", "y"), "w"], "y")
    net.Sqr("x", "z")
    ssa, versions = core.get_ssa(net)
    assert ssa[1] == ([("y", 1), ("w", 0)], [("y", 2)])
    assert core.get_undefined_blobs(ssa) == {"x", "w"}
    assert core.get_output_producers(ssa)["z", 1] == 2
    assert core.get_op_ids_in_path(ssa, versions, [], ["y"]) == [0, 1]
    negative = core.CreateOperator("Negative", "x", "n")
    assert net.reroute_tensor("x", negative, net.Proto().op[:1]) == 1
    assert [list(op.input) for op in net.Proto().op] == [["x"], ["n"], ["y", "w"], ["x"]]
    net.PopulateProtoWithFileName()
    assert net.Proto().op[1].name.startswith(__file__)


def test_copies_between_devices_follow_each_change():
    net, gpu = core.Net("devices"), core.DeviceOption(caffe2_pb2.CUDA, 1)
    net.Add(["x", "x"], "y", device_option=gpu)
    net.Negative("x", "x")
    net.Add(["x", "y"], "x", device_option=gpu)
    new, places = core.InjectCrossDeviceCopies(net)
    kinds = "CopyCPUToGPU Add Negative CopyCPUToGPU Add CopyGPUToCPU"
    assert [op.type for op in new.Proto().op] == kinds.split()
    assert {name for name, place in places.items() if place == gpu} == {"x_gpu_1", "y"}
    workspace.FeedBlob("x", np.float32(3))
    workspace.RunNetOnce(new)
    assert workspace.FetchBlob("x") == 3


def test_immediate_mode():
    workspace.StartImmediate()
    try:
        folder = workspace._immediate_root_folder
        workspace.FeedImmediate("x", np.float32(3))
        core.Net("now").Negative("x", "y")
        assert (workspace.FetchImmediate("y"), workspace.ImmediateBlobs()) == (-3, ["x", "y"])
    finally:
        workspace.StopImmediate()
    assert (workspace.Blobs(), workspace.IsImmediate(), os.path.exists(folder)) == (
        [],
        False,
        False,
    )


@pytest.mark.parametrize(
    "owner", [core, core.C, workspace, schema, task, brew, memonger, core.Net("lacking")]
)
def test_what_is_lacking_names_the_page(owner):
    with pytest.raises(AttributeError, match=r"Onnxifi.*docs/caffe2-compatibility\.md"):
        _ = owner.Onnxifi
