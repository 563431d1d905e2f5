"""Embedding tables and training across processes and machines, on MPI.

Every call is collective: all ranks of a communicator make it, in the same order. Importing this
starts MPI. The names in `__all__` are the public interface, and the submodules are internal.
"""

try:
    from mpi4py import MPI as _MPI  # noqa: F401
except (ImportError, RuntimeError) as _error:  # The second is mpi4py's, if it finds no library.
    raise ImportError(
        "demitasse.distributed needs mpi4py and an MPI library: pip install mpi4py, "
        "and pip install mpich if the system has no MPI",
        name="mpi4py",
    ) from _error

from demitasse.distributed import exits as _exits
from demitasse.distributed.dense import allreduce, broadcast
from demitasse.distributed.table import ShardedTable

__all__ = ["ShardedTable", "allreduce", "broadcast"]

_exits.end_the_job_on_failure()
