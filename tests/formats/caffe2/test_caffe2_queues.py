"""Queues and counters, and the ways in which a wait ends."""

import signal
import sys
import threading

import numpy as np
import pytest
from caffe2.python import core, workspace

import demitasse as dm
from demitasse.caffe2.runtime import cancelling, dag
from demitasse.caffe2.runtime.nodes import NetOperator


def run(kind, inputs, outputs, **arguments):
    workspace.RunOperatorOnce(core.CreateOperator(kind, inputs, outputs, **arguments))
    return [each.tolist() for each in workspace.FetchBlobs(outputs) if not isinstance(each, bytes)]


def put(queue, *values):
    workspace.FeedBlob("x", np.int32(values))
    return run("SafeEnqueueBlobs", [queue, "x"], ["x", "failed"])[1]


def test_records_come_in_order_until_a_closed_queue_is_empty():
    run("CreateBlobsQueue", [], ["q"], capacity=3)
    assert [put("q", 1), put("q", 2, 3), put("q", 4)] == [False] * 3
    run("CloseBlobsQueue", ["q"], [])
    assert put("q", 5)
    with pytest.raises(dm.Error, match="closed and full"):
        run("EnqueueBlobs", ["q", "x"], ["x"])
    assert run("DequeueBlobs", ["q"], ["y"]) == [[1]]
    assert run("SafeDequeueBlobs", ["q"], ["y", "done"], num_records=5) == [[2, 3, 4], False]
    assert run("SafeDequeueBlobs", ["q"], ["y", "done"]) == [[2, 3, 4], True]
    with pytest.raises(dm.Error, match="closed and empty"):
        run("DequeueBlobs", ["q"], ["y"])


def test_bad_requests_lose_no_record():
    run("CreateBlobsQueue", [], ["q"], capacity=2)
    put("q", 1), put("q", [2, 3])
    with pytest.raises(dm.Error, match="has 2 blobs of data, but the queue's records have 1"):
        run("DequeueBlobs", ["q"], ["y", "z"])
    with pytest.raises(dm.Error, match="must differ in no other way"):
        run("SafeDequeueBlobs", ["q"], ["y", "done"], num_records=2)
    with pytest.raises(dm.Error, match="must be a queue"):
        run("DequeueBlobs", ["x"], ["y"])
    assert [run("DequeueBlobs", ["q"], ["y"]) for _ in "ab"] == [[[1]], [[[2, 3]]]]
    with pytest.raises(dm.Error, match="nothing came within"):
        run("DequeueBlobs", ["q"], ["y"], timeout_secs=0.001)


def test_a_queue_is_drawn_by_its_weight():
    for queue, value in ("a", 1), ("b", 2):
        run("CreateBlobsQueue", [], [queue], capacity=2)
        put(queue, value), put(queue, value)
    kind = "WeightedSampleDequeueBlobs"
    assert run(kind, ["a", "b"], ["y", "done"], weights=[0.0, 3.0]) == [[2], False]
    assert run(kind, ["a", "b"], ["y", "done"], weights=[1.0, 0.0], table_idx_blob=0) == [0, False]


def test_counters():
    run("CreateCounter", [], ["c"], init_count=1)
    kinds = "CheckCounterDone CountDown CheckCounterDone CountDown CountUp RetrieveCount"
    assert [run(x, ["c"], ["y"])[0] for x in kinds.split()] == [False, False, True, True, -1, 0]
    assert run("ResetCounter", ["c"], ["y"], init_count=7) + run("CountUp", ["c"], ["y"]) == [0, 7]


@pytest.fixture
def once_blocked(monkeypatch):
    """Calls a function on another thread, when an operator first has to wait."""
    heed, threads = cancelling.heed, []

    def heeding():
        if threads:
            threads.pop().start()
        heed()

    monkeypatch.setattr(cancelling, "heed", heeding)
    run("CreateBlobsQueue", [], ["q"])
    return lambda function: threads.append(threading.Thread(target=function))


def readers(kind="simple"):
    net = core.Net("readers")
    net.Proto().type = kind
    net.SafeDequeueBlobs("q", ["y", "done"])
    return net


def test_closing_wakes_a_reader(once_blocked):
    once_blocked(lambda: run("CloseBlobsQueue", ["q"], []))
    workspace.RunNetOnce(readers())
    assert workspace.FetchBlob("done")


def test_a_net_can_be_cancelled_and_run_again(once_blocked):
    net = workspace.C.Workspace.current.create_net(readers("dag"))
    once_blocked(net.cancel)
    with pytest.raises(dm.Error, match="was cancelled"):
        net.run()
    once_blocked(lambda: put("q", 4))
    net.run()
    assert workspace.FetchBlob("y") == 4


@pytest.mark.skipif(sys.platform == "win32", reason="It sends a signal to a thread")
@pytest.mark.parametrize("way", ["simple", "dag", "plan"])
def test_ctrl_c_ends_a_blocked_reader(once_blocked, way):
    steps = [core.execution_step("reader", readers()) for _ in "ab"]
    plan = core.Plan(core.execution_step("both", steps, concurrent_substeps=True))
    once_blocked(lambda: signal.pthread_kill(threading.main_thread().ident, signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        workspace.C.Workspace.current.run(plan if way == "plan" else readers(way))


def test_a_step_that_fails_ends_those_that_wait(once_blocked):
    run("CreateBlobsQueue", [], ["gate"])
    once_blocked(lambda: put("gate", 1))
    failing = core.Net("failing")
    failing.Not(failing.DequeueBlobs("gate"))
    steps = [core.execution_step("", net) for net in (readers(), failing)]
    with pytest.raises(dm.Error, match=r"^Not, "):
        workspace.RunPlan(core.execution_step("both", steps, concurrent_substeps=True))


def test_branches_that_use_one_queue_keep_their_order_in_a_dag():
    run("CreateBlobsQueue", [], ["q"], capacity=2)
    workspace.blobs.update(yes=np.array(True), a=np.float32([1]), b=np.float32([2]))
    net = core.Net("both")
    for name in "ab":
        (body := core.Net(name)).EnqueueBlobs(["q", name], [name])
        net.If(["yes"], [name], then_net=body.Proto())
    nodes = [NetOperator(op) for op in net.Proto().op]
    assert dag.predecessors(nodes) == [set(), {0}]
