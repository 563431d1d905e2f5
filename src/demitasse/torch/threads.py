"""PyTorch's OpenMP threads, to run our tasks on.

After each of its operators they spin for milliseconds, so threads of our own would get no cores.
"""

from __future__ import annotations

import ctypes
import os
from contextlib import suppress
from pathlib import Path

import torch

from demitasse.jit.pool import Team

#: Linux marks a process so from a fork until an exec.
_FORKED = 0x40


def find_team() -> Team | None:
    """None where there is no such team, or after a fork, which GNU OpenMP does not survive."""
    with suppress(OSError, AttributeError, ValueError, IndexError):
        flags = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6])
        library = Path(torch.__file__).parent / "lib/libtorch_cpu.so"
        entry = ctypes.CDLL(str(library), os.RTLD_NOLOAD).GOMP_parallel
        if not flags & _FORKED:
            return Team(ctypes.cast(entry, ctypes.c_void_p).value or 0, torch.get_num_threads)
    return None
