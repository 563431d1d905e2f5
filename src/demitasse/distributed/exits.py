"""A rank that fails ends the job. It would otherwise wait in `MPI_Finalize` for ranks that wait
for it in a collective call.
"""

from __future__ import annotations

import atexit
import ctypes
import gc
import inspect
import sys
from typing import Any, NoReturn

from mpi4py import MPI
from mpi4py.run import set_abort_status

_CODE = vars(SystemExit)["code"]


def _noted_code(request: SystemExit) -> Any:
    """No hook learns the status of an exit. But if nothing catches one, the interpreter itself
    reads its code, from below all frames.
    """
    code, frame = _CODE.__get__(request), inspect.currentframe()
    if frame is not None and frame.f_back is None:
        set_abort_status(SystemExit(code))
    return code


def _define_code(descriptor: Any) -> None:
    """On the built-in class itself, as a program may raise that by any name."""
    (attributes,) = gc.get_referents(vars(SystemExit))
    attributes["code"] = descriptor
    ctypes.PYFUNCTYPE(None, ctypes.py_object)(("PyType_Modified", ctypes.pythonapi))(SystemExit)


def _exit(status: Any = None, /) -> NoReturn:
    """Before Python 3.12, `sys.exit` hands the interpreter a status with no exception around it."""
    raise SystemExit(status)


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
    atexit.register(_define_code, _CODE)
    _define_code(property(_noted_code, _CODE.__set__, _CODE.__delete__))
    if sys.version_info < (3, 12):
        sys.exit = _exit
