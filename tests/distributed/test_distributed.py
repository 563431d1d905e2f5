"""`demitasse.distributed`, on real processes. The checks that they make are in `on_ranks/`."""

import os
import re

import numpy as np
import pytest
from caffe2.python import core

import demitasse as dm
from demitasse.caffe2.runtime.dag import predecessors
from demitasse.caffe2.runtime.nets import checked_nodes
from demitasse.ir.ragged import Grouping, IndexBounds, Ragged
from demitasse.primitives.segments.shards import Deal
from demitasse.runtime.evaluator import EVALUATOR
from tests.support.processes import run_python
from tests.support.ranks import ON_RANKS, ROOT, launch, needs_mpi, run_checks


@needs_mpi
def test_one_two_and_three_ranks(tmp_path):
    """In one test, so that the first job compiles for the others."""
    for ranks in 1, 2, 3:
        (folder := tmp_path / str(ranks)).mkdir()
        run_checks(ranks, folder, "lookups", "faults", "checkpoints", "dense")


@needs_mpi
def test_a_rank_killed_in_a_save_leaves_a_whole_checkpoint(tmp_path):
    """Rank 1 dies at its shard. Rank 0 dies just before the commit, and just after."""
    moments = {"1-1": "1", "0-4": "1", "0-5": "2"}
    for moment in moments:
        arguments = ON_RANKS, tmp_path / moment, "checkpoints.killed_in_a_save"
        job = launch(2, *arguments, check=False)
        assert job.returncode != 0
        assert "passed" not in job.stdout
    output = launch(3, ON_RANKS, tmp_path, "checkpoints.after_the_kills").stdout
    assert dict(re.findall(r"(\S+) holds (\d)", output)) == moments


FAILING = """
import sys
from mpi4py import MPI
{start}
try:
    sys.exit(9)  # One that is caught ends nothing.
except SystemExit as request:
    assert request.code == 9
def fail():
    try:
        1 / 0
    except ZeroDivisionError as error:  # Nor does one that is kept for a debugger, as by pytest.
        sys.last_value, sys.last_traceback = error, error.__traceback__
fail()
if MPI.COMM_WORLD.rank == 1:
    {failure}
{call}
sys.exit()
"""
OURS = {"start": "from demitasse.distributed import allreduce", "call": "allreduce([1.0])"}
CAFFE2 = {
    "start": "import demitasse.caffe2; demitasse.caffe2.install()\n"
    "from caffe2.python import core, workspace\n"
    "create = core.CreateOperator('MPICreateCommonWorld', [], 'world')\n"
    "workspace.RunOperatorOnce(create)",
    "call": "workspace.RunOperatorOnce(create)",
}


@needs_mpi
@pytest.mark.parametrize(
    ("program", "failure", "text"),
    [
        (OURS, "pass", None),
        (OURS, "sys.exit(1)", ""),
        (OURS, "raise SystemExit(3)", ""),
        (OURS, "exit('no data')", "no data"),
        (OURS, "sys.excepthook = print; open('')", "FileNotFoundError"),
        (CAFFE2, "1 / 0", "ZeroDivisionError"),
    ],
)
def test_a_rank_that_fails_ends_the_job(program, failure, text):
    job = launch(2, "-c", FAILING.format(failure=failure, **program), check=text is None)
    assert text is None or (job.returncode != 0 and text in job.stdout)


@needs_mpi
def test_the_example_learns_and_follows_the_losses_of_one_rank():
    command = ROOT / "examples/distributed_recommender.py", "--steps", 80, "--every", 1
    alone, *others = (
        np.float64(re.findall(r"loss ([\d.]+)", launch(ranks, *command).stdout))
        for ranks in (1, 2, 3)
    )
    assert len(alone) == 80
    assert alone[-10:].mean() < 0.62  # With its table frozen, the model stays above 0.65.
    for losses in others:
        np.testing.assert_allclose(losses, alone, rtol=0, atol=1e-4)


@needs_mpi
@pytest.mark.skipif(
    "DEMITASSE_TEST_HUGE" not in os.environ, reason="needs 7 GB: set DEMITASSE_TEST_HUGE"
)
def test_a_transfer_of_over_2_to_the_31_bytes(tmp_path):
    assert "passed" in launch(2, ON_RANKS, tmp_path, "lookups.over_two_gigabytes").stdout


@pytest.mark.parametrize(("owners", "rows"), [(3, 1 << 40), (5, 1000), (64, 1 << 36)])
def test_dealing_to_more_owners_and_rows_than_a_test_can_have(owners, rows):
    rng = np.random.default_rng(0)
    lengths = rng.integers(0, 40, 3000)
    indices, bags = rng.integers(0, rows, lengths.sum()), np.repeat(np.arange(3000), lengths)
    link = IndexBounds("indices", rows, None, "")
    ragged = Ragged((len(indices), 1), 0, 1, Grouping("lengths", 3000), (link,))
    totals, dealt, sizes, homes, shares, positions = EVALUATOR.apply(
        Deal(ragged, owners, True), [lengths, None, None, indices]
    )
    order = np.argsort(indices % owners, kind="stable")
    assert np.array_equal(positions, order)
    assert np.array_equal(dealt, indices[order] // owners)
    keys, counts = np.unique(indices % owners * 3000 + bags, return_counts=True)
    assert np.array_equal(totals.T, [np.bincount(indices % owners), np.bincount(keys // 3000)])
    assert np.array_equal([sizes[: len(keys)], homes[: len(keys)]], [counts, keys % 3000])
    assert np.array_equal(shares[shares >= 0], np.argsort(keys % 3000, kind="stable"))
    assert np.array_equal((shares >= 0).sum(1), np.bincount(keys % 3000, minlength=3000))


def test_a_parallel_net_runs_collectives_in_order():
    net = core.Net("collectives")
    net.MPIAllreduce(["world", "a"], "a")
    net.Relu("b", "c")
    net.MPIAllgather(["other_world", "b"], "d")
    assert predecessors(checked_nodes(net.Proto())) == [set(), set(), {0}]


@pytest.mark.parametrize("as_text", [False, True])
def test_collectives_in_a_step_net_are_ordered_too(as_text):
    step, net = core.Net("step"), core.Net("outer")
    step.MPIAllreduce(["other_world", "h"], "h")
    net.MPIAllreduce(["world", "a"], "a")
    held = str(step.Proto()) if as_text else step.Proto()
    net.RecurrentNetwork(["x"], ["y", "steps"], step_net=held)
    assert predecessors(checked_nodes(net.Proto())) == [set(), {0}]


def test_a_loaded_net_cannot_reach_other_ranks(tmp_path):
    net = core.Net("collectives")
    net.MPIAllreduce([net.MPICreateCommonWorld([], "world"), "x"], "y")
    (tmp_path / "net.pb").write_bytes(net.Proto().SerializeToString())
    with pytest.raises(dm.Error, match=r"a loaded net may not use MPI, as .*MPIAllreduce"):
        dm.load(tmp_path / "net.pb")


def test_without_the_extra_only_mpi_is_missing():
    program = """
        import sys
        sys.modules["mpi4py"] = None
        import demitasse.caffe2
        demitasse.caffe2.install()
        from caffe2.python import core, workspace
        try:
            import demitasse.distributed
        except ImportError as error:
            print(error)
        try:
            workspace.RunOperatorOnce(core.CreateOperator("MPICreateCommonWorld", [], "world"))
        except demitasse.Error as error:
            print(error)
    """
    assert run_python(program).stdout.count("pip install mpi4py") == 2
