import os
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx.parser
import pytest

import demitasse as dm
from demitasse.jit import pool
from tests.support.processes import run_python

WORK = """
import os, sys, threading, time
import numpy as np, demitasse as dm
dm.set_num_threads(4)
data, lengths = np.ones((100_000, 8), "f"), np.full(1000, 100)
def work(reduce="sum"):
    return dm.segment_reduce(data, reduce, lengths=lengths).sum()
assert work() == 800_000
"""
forks = pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork")


@pytest.mark.usefixtures("plain_allocations")
def test_calls_from_many_threads(threads):
    threads(3)
    rng = np.random.default_rng(0)
    data = rng.normal(size=(60_000, 11)).astype(np.float32)
    ids = [rng.integers(0, 10 ** (1 + n % 4), len(data)) for n in range(8)]

    def call(n):
        if n % 7 == 0:
            with pytest.raises(IndexError):
                dm.segment_reduce(data, ids=ids[n % 8], num_segments=5)
        return dm.segment_reduce(data, ["sum", "logsumexp"][n // 8 % 2], ids=ids[n % 8]).tobytes()

    with ThreadPoolExecutor(8) as executor:
        found = list(executor.map(call, range(320)))
    assert found == [call(n) for n in range(16)] * 20


@forks
def test_fork_while_other_threads_compile_and_run(tmp_path):
    program = """
def busy():
    for reduce in ["max", "min", "prod", "var", "logsumexp", "argmax"] + ["sum"] * 500:
        work(reduce)
thread = threading.Thread(target=busy)
thread.start()
for _ in range(8):
    if (child := os.fork()) == 0:
        os._exit(0 if work() == 800_000 and work("mean") == 8000 else 1)
    assert os.waitpid(child, 0)[1] == 0
thread.join()
print("done")
"""
    assert run_python(WORK + program, DEMITASSE_CACHE_DIR=tmp_path).stdout == "done\n"


@forks
def test_fork_while_another_thread_is_in_a_net():
    """The child must find no lock held, and must have threads for branches that run at once."""
    program = """
import signal
from demitasse.caffe2 import register_operator
from demitasse.caffe2.python import core, workspace
parent, arrived, done = os.getpid(), threading.Semaphore(0), threading.Event()
together = threading.Barrier(2)
def wait(x):
    if os.getpid() == parent:
        arrived.release(), done.wait()
    else:
        together.wait()
    return x
def stall(seed, start=np.random.default_rng):
    return wait(start(seed)) if threading.current_thread().name == "filler" else start(seed)
register_operator("TestWait", wait)
net, np.random.default_rng = core.Net("both"), stall
net.AddExternalOutput(net.Sum([net.TestWait(net.AddExternalInput("x")), net.TestWait("x")], "y"))
net.Proto().type = "dag"
predictor = workspace.Predictor(core.Net("init"), net)
fill = core.CreateOperator("UniformFill", [], "z", shape=[2], min=3.0, max=3.0)
threading.Thread(target=predictor.run, args=[[np.ones(2)]]).start()
threading.Thread(target=workspace.RunOperatorOnce, args=[fill], name="filler").start()
for _ in range(3):
    arrived.acquire()
if os.fork() == 0:
    signal.alarm(60)
    workspace.RunOperatorOnce(fill)
    print(predictor.run([workspace.FetchBlob("z")])[0], flush=True)
    os._exit(0)
os.wait()
done.set()
"""
    assert run_python(WORK + program).stdout == "[6. 6.]\n"


def test_no_call_imports_where_a_fork_could_cut_the_import_short(tmp_path):
    program = """
import sys, os, numpy as np, demitasse as dm
from demitasse.jit import llvm
class Watch:
    def find_spec(name, path, target=None):
        if not (llvm.lock._is_owned() or llvm._inside._is_owned()):
            print(name)
sys.meta_path.insert(0, Watch)
x = np.ones((1, 1, 4, 4), "f")
dm.Spec((2,), "bfloat16")
dm.vjp(dm.upsample, x, 2, mode="linear")[1](np.ones((1, 1, 8, 8), "f"))
for name in "random.onnx", "predict_net.pbtxt":
    dm.load(os.path.join(os.environ["MODELS"], name)).run({"x": x})
from demitasse.caffe2.runtime.workspaces import Workspace
from demitasse.caffe2.runtime.files import Path, read_net
Workspace().run_net(read_net(Path(os.environ["MODELS"], "init_net.pbtxt")))
import this_is_seen
"""
    header = '<ir_version: 9, opset_import: ["" : 20]> g (float[1,1,4,4] x) => (float[] y)'
    body = "{ r = RandomUniformLike(x) y = Gelu(r) }"
    onnx.save(onnx.parser.parse_model(header + body), tmp_path / "random.onnx")
    (tmp_path / "predict_net.pbtxt").write_text(
        'op { type: "Add" input: ["x", "w"] output: "y" } external_input: ["x", "w"]', "utf-16"
    )
    (tmp_path / "init_net.pbtxt").write_text(
        'op { type: "UniformFill" output: "w" arg { name: "shape" ints: 4 } }', "utf-8-sig"
    )
    done = run_python(program, check=False, MODELS=tmp_path, DEMITASSE_CACHE_DIR=tmp_path)
    assert done.stdout.split() == ["this_is_seen"], done.stderr


def test_exit_while_a_daemon_thread_is_in_a_call():
    program = """
def forever():
    while True:
        work()
threading.Thread(target=forever, daemon=True).start()
time.sleep(0.05)
"""
    assert run_python(WORK + program).stderr == ""


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_idle_workers_go_to_sleep():
    program = """
from pathlib import Path
def running():
    stats = [path.read_text("utf-8") for path in Path("/proc/self/task").glob("*/stat")]
    assert len(stats) >= 4
    return sum(stat.rsplit(")", 1)[1].split()[0] == "R" for stat in stats)
while running() > 1:
    time.sleep(0.01)
print("asleep")
"""
    assert run_python(WORK + program).stdout == "asleep\n"


@pytest.mark.parametrize(
    ("ours", "openmp", "expected"), [(3, 5, 3), (None, 5, 5), (None, "6,2", 6), ("", 7, 7)]
)
def test_thread_count_from_the_environment(ours, openmp, expected):
    program = "import demitasse as dm; print(dm.get_num_threads())"
    done = run_python(program, DEMITASSE_NUM_THREADS=ours, OMP_NUM_THREADS=openmp)
    assert int(done.stdout) == expected


def test_bad_thread_count_in_the_environment():
    program = "import demitasse as dm; dm.get_num_threads()"
    done = run_python(program, check=False, DEMITASSE_NUM_THREADS="many")
    assert "DEMITASSE_NUM_THREADS is 'many', but must be a positive integer" in done.stderr


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="there is no affinity")
def test_thread_count_follows_affinity():
    program = """
        import os, demitasse as dm
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        print(dm.get_num_threads())
    """
    assert run_python(program, DEMITASSE_NUM_THREADS=None, OMP_NUM_THREADS=None).stdout == "1\n"


@pytest.mark.parametrize("variable", ["MPI_LOCALNRANKS", "OMPI_COMM_WORLD_LOCAL_SIZE"])
@pytest.mark.parametrize(
    ("ranks", "bound", "quota", "expected"),
    [(1, 16, 99, 16), (4, 16, 99, 4), (4, 4, 99, 4), (4, 1, 99, 1), (4, 16, 8, 2), (32, 16, 99, 1)],
)
def test_ranks_divide_a_machines_cores(variable, ranks, bound, quota, expected, monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 16)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(bound), raising=False)
    monkeypatch.setattr(os, "environ", {variable: str(ranks)})
    monkeypatch.setattr(pool, "cpu_quota", lambda: quota)
    monkeypatch.setattr(pool, "_threads", None)
    monkeypatch.setattr(pool, "_default", 0)
    monkeypatch.setattr(pool, "_settled", 0)
    assert dm.get_num_threads() == expected


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"a/b/cpu.max": "max 100000", "a/cpu.max": "250000 100000"}, 2.5),
        ({"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"}, 0.5),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, np.inf),
    ],
)
def test_container_quota(files, expected, tmp_path):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": "0::/a/b"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n", encoding="utf-8")
    assert pool.cpu_quota(tmp_path) == expected
