"""Ctrl-C stops a long call, and wherever it falls, later calls are right."""

import itertools
import sys

import numpy as np
import pytest
from caffe2.python import core, workspace

import demitasse as dm
from demitasse.jit import program
from demitasse.jit.machine import Machine
from demitasse.jit.runtime import Stop
from demitasse.runtime import cache
from tests.formats.onnx.onnx_models import compiled, floats
from tests.support.processes import run_python

posix = pytest.mark.skipif(sys.platform == "win32", reason="it needs SIGALRM")
DATA, IDS = floats(200_000, 3), np.random.default_rng(0).integers(0, 9000, 200_000)


@pytest.fixture
def short_turns(monkeypatch):
    """Every run takes turns, of one task for each thread."""
    monkeypatch.setattr(program, "_MOST_ROUNDS", 1)
    cache.clear()
    yield
    cache.clear()


@posix
def test_a_call_that_would_take_hours_is_stopped():
    code = """
        import signal, numpy as np, demitasse as dm
        from demitasse.jit.machine import Machine
        run = Machine.run
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        Machine.run = lambda *args: (signal.setitimer(signal.ITIMER_REAL, 0.05), run(*args))[1]
        try:
            dm.lp_pool(np.ones((1, 1, 10**7), "f"), 10**6, stride=1, p=3)
        except KeyboardInterrupt:
            Machine.run = run
            print(dm.segment_reduce(np.ones(10**6), lengths=[10**6]))
    """
    assert run_python(code).stdout == "[1000000.]\n"


@pytest.mark.parametrize("count", [1, 3])
def test_turns_change_no_bit_and_no_error(count, threads, request):
    def results():
        wrong = np.where(np.isin(np.arange(len(IDS)), [70_000, 190_000]), -1, IDS)
        with pytest.raises(IndexError, match=r"indices\[70000\] is -1"):
            dm.segment_reduce(DATA, indices=wrong, lengths=[len(IDS)])
        return dm.segment_reduce(DATA, "var", ids=IDS).tobytes()

    threads(count)
    _, whole = results(), results()
    request.getfixturevalue("short_turns")
    assert results() == whole


def interrupt_at(moment, monkeypatch):
    """At the end of a turn."""
    turns, attend = itertools.count(1), Machine._attend

    def interrupted(machine, stop, *others):
        if stop == Stop.TURN_OVER and next(turns) == moment:
            raise KeyboardInterrupt
        return attend(machine, stop, *others)

    monkeypatch.setattr(Machine, "_attend", interrupted)


def test_a_model_that_is_stopped_between_turns_runs_again(short_turns, monkeypatch):
    x, w = floats(500, 200), floats(200, 200)
    model = compiled("g (float[] x) => (float[] y) { t = MatMul(x, w) y = MatMul(t, w) }", w=w)
    expected = model.run({"x": x})["y"]
    interrupt_at(5, monkeypatch)
    with pytest.raises(KeyboardInterrupt):
        model.run({"x": -x})
    assert model.run({"x": x})["y"].tobytes() == expected.tobytes()


def test_a_write_to_the_callers_array_is_never_cut(short_turns, monkeypatch):
    interrupt_at(3, monkeypatch)
    dm.optim.sgd(param := np.zeros(10**6), np.ones(10**6), lr=1)
    assert param.max() == -1
    with pytest.raises(KeyboardInterrupt):
        dm.axpy(2, param, param)


def test_llvm_never_runs_where_a_signal_can_raise(tmp_path):
    code = """
        import sys, demitasse as dm
        modules = set()
        sys.setprofile(lambda frame, *event: modules.add(frame.f_globals.get("__name__")))
        total = dm.sum_squares([3.0, 4])
        sys.setprofile(None)
        print(total, "llvmlite.ir.builder" in modules, "llvmlite.binding.ffi" in modules)
    """
    assert run_python(code, DEMITASSE_CACHE_DIR=tmp_path).stdout == "25.0 True False\n"


def test_a_dag_net_is_stopped_at_every_moment_and_runs_again(monkeypatch):
    def interrupt(frame, event, argument):
        """Python heeds signals as functions start and as C functions return."""
        is_ours = frame.f_globals["__name__"].endswith(".dag")
        if is_ours and event in ("call", "c_return") and next(moments) == 0:
            raise KeyboardInterrupt

    monkeypatch.setattr("demitasse.caffe2.runtime.dag._WORTH_SHARING", 0)
    net = core.Net("branches")
    net.Sum([net.Scale("x", 1, scale=float(n)) for n in range(4)], "y")
    net.Proto().type = "dag"
    workspace.FeedBlob("x", np.float32(0))
    workspace.CreateNet(net)
    stopped = 0
    for moment in range(80):
        moments = itertools.count(-moment)
        try:
            sys.setprofile(interrupt)
            workspace.RunNet(net)
        except KeyboardInterrupt:
            stopped += 1
        finally:
            sys.setprofile(None)
        workspace.FeedBlob("x", np.float32(moment))
        workspace.RunNet(net)
        assert workspace.FetchBlob("y") == 6 * moment
    assert 10 < stopped < 80
