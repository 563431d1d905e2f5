"""`make stress` must notice each kind of fault, name its trial, and go on to the next."""

import os
import sys

import pytest

from stress.supervisor import supervise

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="it needs POSIX signals")

PLANTED = """
import itertools, sys, json
import numpy as np, demitasse as dm
from demitasse.runtime import allocator
from stress import operators
from stress.parts import valid

operators.any_record = lambda rng: operators.ALL_RECORDS["add_n"]._replace(draw=draw)
draw = lambda rng, dtype: {"arrays": [np.ones(64), np.ones(64)]}
add_n, numbers = dm.add_n, itertools.count(json.loads(sys.argv[1])[2])

def past_the_end(arrays):
    result = add_n(arrays)
    return add_n([np.lib.stride_tricks.as_strided(result, [65])] * 2)[:64] / 2

FAULTS = [
    add_n,
    lambda arrays: add_n(arrays) + 1e-9,
    lambda arrays: allocator.allocate((64,), np.dtype(float)),
    past_the_end,
    lambda arrays: {}[0],
    add_n,
]

def trial(rng, log):
    dm.add_n = FAULTS[next(numbers)]
    valid.trial(rng, log)
"""


@pytest.fixture
def stories(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)

    def run(source, trials, limit):
        (tmp_path / "planted.py").write_text(source, encoding="utf-8")
        report = supervise("planted", 0, range(trials), 10**6, limit)
        return report.counts.total(), dict(x for same in report.failures.values() for x in same)

    return run


def test_wrong_values_stray_reads_and_strange_errors_are_caught(stories):
    passed, found = stories(PLANTED, 6, limit=300)
    marks = {1: "Not equal", 2: "two runs differ", 3: "died of SIG", 4: "KeyError"}
    assert (passed, set(found)) == (2, set(marks))
    for number, mark in marks.items():
        assert mark in found[number]
        assert found[number].startswith("add_n(arrays=[<float64 (64,)>")


def test_a_hang_is_caught(stories):
    passed, found = stories("import signal\ndef trial(rng, log): signal.pause()", 1, limit=0.1)
    assert (passed, list(found)) == (0, [0])
    assert found[0].endswith("It hung for 0.1 s.")
