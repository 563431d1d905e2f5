"""Compiling and starting a Triton kernel."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
import triton.language as tl

from demitasse.cuda.presence import IS_INTERPRETED
from demitasse.errors import TooLarge
from demitasse.kernels.cuda.walk import Tile

#: The elements that a program holds at once: 16 for each of its 128 threads. That keeps four
#: 16-byte loads of each thread in flight, and leaves registers for several programs at a time.
TILE_ELEMENTS = 2048

#: A formula that two kernels compute must have the same bits in both, so nothing is contracted.
OPTIONS = {"enable_fp_fusion": False}
if not torch.version.hip:  # AMD's back end refuses this option, and flushes nothing anyway.
    OPTIONS["enable_reflect_ftz"] = False  # Or `abs` and `log` would take subnormal numbers for 0.

#: The interpreter keeps the state of a launch in its modules.
_INTERPRETER = threading.Lock()


@dataclass(frozen=True)
class Count:
    """An argument that changes from call to call, so that no kernel may be specialised on it.

    Triton compiles a variant for 1, and one for multiples of 16. Within a tuple it cannot be told
    not to. So it is shown an example that is neither.
    """

    value: int

    @property
    def example(self) -> int:
        return 3 if self.value < 1 << 31 else (1 << 31) + 3


def mapped(function: Callable[..., Any], tree: Any, *others: Any) -> Any:
    """Over the leaves of nested tuples, and of others like them. The first gives the classes."""
    if not isinstance(tree, tuple):
        return function(tree, *others)
    return tuple.__new__(type(tree), map(partial(mapped, function), tree, *others))


def values_of(arguments: Any) -> Any:
    return mapped(lambda x: x.value if type(x) is Count else x, arguments)


def examples_of(arguments: Any) -> Any:
    return mapped(lambda x: x.example if type(x) is Count else x, arguments)


def compiled(kernel: Any, arguments: tuple[Any, ...]) -> Any:
    """Triton's `CompiledKernel`, which `[programs, 1, 1](*values)` starts with no look-up."""
    return kernel.warmup(*examples_of(arguments), grid=(1,), **OPTIONS)


def _shell(arguments: Any) -> Any:
    """Enough to turn values back into arguments. It keeps no tensor alive."""
    return mapped(lambda x: type(x) is Count, arguments)


def _filled(shell: Any, values: tuple[Any, ...]) -> Any:
    return mapped(lambda is_count, x: Count(x) if is_count else x, shell, values)


class Uncompiled:
    """Is started as a `CompiledKernel` is, for the interpreter."""

    def __init__(self, kernel: Any, arguments: tuple[Any, ...]) -> None:
        self._kernel, self._shell = kernel, _shell(arguments)

    def __getitem__(self, grid: tuple[int, ...]) -> Callable[..., None]:
        return lambda *values: _start(self._kernel, grid[0], _filled(self._shell, values))


prepared: Callable[[Any, tuple[Any, ...]], Any] = Uncompiled if IS_INTERPRETED else compiled


class Variants(dict[Hashable, Any]):
    """Those of one launch that is replayed, by all that may differ in what Triton assumes."""

    def __init__(self, kernel: Any, arguments: tuple[Any, ...]) -> None:
        self._kernel, self._shell = kernel, _shell(arguments)

    def add(self, key: Hashable, values: tuple[Any, ...]) -> Any:
        return self.setdefault(key, prepared(self._kernel, _filled(self._shell, values)))


def check_programs(programs: int) -> None:
    if programs >= 1 << 31:
        raise TooLarge(f"the call needs {programs:,} programs, which is more than a GPU can start")


def launch(kernel: Any, programs: int, *arguments: Any) -> None:
    check_programs(programs)
    if programs:
        _start(kernel, programs, arguments)


def _start(kernel: Any, programs: int, arguments: tuple[Any, ...]) -> None:
    if not IS_INTERPRETED:
        compiled(kernel, arguments)[programs, 1, 1](*values_of(arguments))
        return
    with _INTERPRETER, np.errstate(all="ignore"), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # NumPy's, of what lanes that do not count may hold.
        kernel[(programs,)](*mapped(_interpretable, values_of(arguments)))


def _interpretable(value: Any) -> Any:
    """The interpreter does not unwrap a type in a tuple, as the compiler does."""
    is_type = isinstance(value, tl.constexpr) and isinstance(value.value, tl.dtype)
    return value.value if is_type else value


def power_of_two(least: int, most: int = 1 << 62) -> int:
    """The first that is no less than `least`, unless that is above `most`, which is one too."""
    power = 1
    while power < most and power < least:  # By comparisons, which a `Size` turns into guards.
        power *= 2
    return power


def tile_of(segments: int, rows: int, columns: int) -> Tile:
    return Tile(*map(tl.constexpr, (segments, rows, columns)))


def parts(count: int, each: Any) -> int:
    size: int = getattr(each, "value", each)
    return (count + size - 1) // size
