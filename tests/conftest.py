import importlib
import os
import shutil
import signal
import tempfile
from dataclasses import replace

import pytest
from hypothesis import HealthCheck, settings

import demitasse.caffe2
from demitasse.runtime import cache
from tests.support import guards

demitasse.caffe2.install()
importlib.import_module("caffe2.python.hypothesis_test_util")  # Now, as it loads a profile.
settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
os.environ["ORT_DISABLE_TELEMETRY"] = os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"


def pytest_configure(config):
    """Compile into a cache of the run's own, which its workers share, unless one is named."""
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    if "DEMITASSE_CACHE_DIR" not in os.environ:
        folder = os.environ["DEMITASSE_CACHE_DIR"] = tempfile.mkdtemp(prefix="demitasse-")
        config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))


def pytest_report_header():
    from demitasse.jit import target

    return f"kernels: {(host := target.host()).name} for {host.triple} {host.features}".rstrip()


def runnable(name):
    """A target by name. One that this CPU lacks keeps its tiles, in this CPU's instructions."""
    from demitasse.jit import processor, target

    triple, features = processor.triple(), processor.features()
    wanted = getattr(target, name.upper()).on(triple)
    if name != "neon" and (own := target.choose(triple, features, name)).name == name:
        return own
    best = target.choose(triple, features, "avx512")
    return replace(wanted, cpu=best.cpu, features=best.features, converts_half=best.converts_half)


@pytest.fixture(params=["avx512", "avx2", "baseline", "neon"])
def each_target(request, monkeypatch):
    from demitasse.jit import target

    chosen = runnable(request.param)
    monkeypatch.setattr(target, "host", lambda: chosen)
    cache.clear()
    yield chosen
    cache.clear()


@pytest.fixture
def threads():
    """Gives `dm.set_num_threads`, and undoes it afterwards."""
    import demitasse as dm

    before = dm.get_num_threads()
    yield dm.set_num_threads
    dm.set_num_threads(before)


@pytest.fixture(autouse=True)
def guarded_allocations(request, monkeypatch):
    if "plain_allocations" not in request.fixturenames:
        guards.guard_allocations(monkeypatch.setattr)


@pytest.fixture
def plain_allocations():
    """Turns `guarded_allocations` off."""


@pytest.fixture(autouse=True)
def empty_workspace():
    from caffe2.python import workspace

    workspace.SwitchWorkspace("default")
    workspace.ResetWorkspace()


@pytest.fixture(autouse=True)
def no_size_leaks(monkeypatch):
    """A leak only makes a program slow, so nothing else would notice it."""
    leaks = []
    monkeypatch.setattr(type(cache.counters), "leak", lambda _, error: leaks.append(error))
    yield
    if leaks:
        raise AssertionError("a size has leaked") from leaks[0]
