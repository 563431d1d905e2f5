"""Jobs of real MPI processes. The test process itself never starts MPI, as it forks."""

import importlib.util
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
ON_RANKS = ROOT / "tests/distributed/on_ranks"
MPIEXEC = os.environ.get("MPIEXEC") or shutil.which(
    "mpiexec", path=os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])
)
needs_mpi = pytest.mark.skipif(
    not (MPIEXEC and importlib.util.find_spec("mpi4py")), reason="needs mpi4py and mpiexec"
)


def launch(ranks, *arguments, check=True):
    """Run Python on so many ranks: one runs without `mpiexec`. An exception ends them all."""
    command = [MPIEXEC, "-n", ranks] * (ranks > 1) + [sys.executable, "-W", "error"]
    command = list(map(str, [*command, *arguments]))
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": path, "OMP_NUM_THREADS": "1"}
    environment["PRTE_MCA_rmaps_default_mapping_policy"] = ":oversubscribe"  # For Open MPI.
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "stdin": subprocess.DEVNULL}
    with subprocess.Popen(command, env=environment, text=True, **pipes) as job:
        try:
            output = job.communicate(timeout=300)[0]
        except subprocess.TimeoutExpired:
            job.terminate()  # Which mpiexec passes on to its ranks.
            pytest.fail(f"the job hung:\n{job.communicate(timeout=30)[0]}")
    assert not check or job.returncode == 0, output
    return subprocess.CompletedProcess(command, job.returncode, output)


def run_checks(ranks, folder, *modules):
    """Every function `check_*` of some modules in `on_ranks/`, all in one job."""
    output = launch(ranks, ON_RANKS, folder, *modules).stdout
    for module in modules:
        source = (ON_RANKS / f"{module}.py").read_text(encoding="utf-8")
        assert output.count(f"passed {module}.") == source.count("\ndef check_") > 0, output
