"""A rank that fails ends the job. It would otherwise wait in `MPI_Finalize` for ranks that wait
for it in a collective call.
"""

from __future__ import annotations

import atexit
import builtins
import inspect
import sys
from collections.abc import Callable
from functools import wraps
from typing import Any

from mpi4py import MPI
from mpi4py.run import set_abort_status


class _Exit(SystemExit):
    """No hook learns the status of an exit. But if nothing catches this, the interpreter itself
    reads its code, from below all frames.
    """

    def __getattribute__(self, name: str) -> Any:
        value, frame = super().__getattribute__(name), inspect.currentframe()
        if name == "code" and frame is not None and frame.f_back is None:
            set_abort_status(SystemExit(value))
        return value


def _noting(leave: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(leave)
    def exit(*args: Any, **kwargs: Any) -> None:
        try:
            leave(*args, **kwargs)
        except SystemExit as request:
            raise _Exit(*request.args) from None

    return exit


def _note_an_uncaught_exception() -> None:
    """Python keeps it, whoever has replaced `sys.excepthook`. Pytest keeps those that it catches
    in the same place, but they have not reached the outermost frame.
    """
    traceback = getattr(sys, "last_traceback", None)
    if traceback is not None and traceback.tb_frame.f_back is None:
        set_abort_status(sys.last_value)


def end_the_job_on_failure() -> None:
    """mpi4py then aborts in place of finalizing, after the program's own cleanup has run."""
    if MPI.Is_initialized() and not MPI.Is_finalized() and MPI.COMM_WORLD.Get_size() == 1:
        return
    atexit.register(_note_an_uncaught_exception)
    for module, name in (sys, "exit"), (builtins, "exit"), (builtins, "quit"):
        if hasattr(module, name):
            setattr(module, name, _noting(getattr(module, name)))
