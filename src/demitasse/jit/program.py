"""A list of kernel launches, replayed on any buffers with no Python between them."""

from __future__ import annotations

from array import array
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from demitasse.jit import compiler, llvm, pool, runtime
from demitasse.jit.compiler import Buffer, KernelFunction, Variant
from demitasse.jit.runtime import NO_FAILURE, Frame, Step
from demitasse.jit.target import Target
from demitasse.jit.types import I64, Type

_ALWAYS = (int(Frame.ZERO), 0)
_SELF, _SLOTS = int(Frame.SELF), int(Frame.SLOTS)


class Failure(NamedTuple):
    """The step whose kernel refused its input, and the lowest position that it refused."""

    step: int
    position: int


class Program:
    """Built once by `launch`, then run any number of times, from any number of threads."""

    def __init__(self, target: Target, slots: int) -> None:
        self.target = target
        self.variants: list[Variant] = []
        self._starts: list[int] = []
        self._words = array("q", [0])
        self._code: list[llvm.Code] = []
        self._slots = slots
        self._flags = 0
        self._longest_block = 0
        self._tail = [0]
        self._most_tasks = 0
        self._condition = _ALWAYS

    def buffer(self, slot: int, type: Type, swapped: bool = False) -> Buffer:
        """The memory whose address `run` is given at this place in its list."""
        return Buffer(_SLOTS + slot, 0, type, swapped)

    def flag(self) -> Buffer:
        """A word that starts each run as 0, for a kernel to set to 1."""
        self._flags += 1
        return Buffer(_SELF, 8 * (_SLOTS + self._slots + self._flags - 1), I64)

    @contextmanager
    def when(self, flag: Buffer, is_set: bool = True) -> Iterator[None]:
        """Launches in this block run only if an earlier one left the flag so.

        They are compiled when first reached, and the run then starts again. So the steps
        before them must be safe to repeat. In nested blocks, only the innermost flag is tested.
        """
        outer, self._condition = self._condition, (flag.offset // 8, int(is_set))
        yield
        self._condition = outer

    def launch(self, kernel: KernelFunction, tasks: int, *arguments: Any) -> int:
        """Add a step and give its number."""
        words: list[int] = []
        self.variants.append(Variant(kernel, compiler.separate(arguments, words), self.target))
        self._starts.append(len(self._words))
        # A step without tasks waits for a zero that is not zero, so is never even compiled.
        condition = self._condition if tasks else (_ALWAYS[0], 1)
        self._words.extend([0, tasks, *condition, len(words) // 2, *words])
        self._words[0] += 1
        self._longest_block = max(self._longest_block, len(words) // 2)
        self._most_tasks = max(self._most_tasks, tasks)
        return len(self._starts) - 1

    def finish(self) -> None:
        """Load the kernels that every run needs."""
        self._tail = [0] * (self._flags + self._longest_block)
        self._block = 8 * (_SLOTS + self._slots + self._flags)
        self._address = self._words.buffer_info()[0]
        self._replay = runtime.load().replay
        for step, start in enumerate(self._starts):
            if tuple(self._words[start + Step.FLAG : start + Step.EXPECTED + 1]) == _ALWAYS:
                self._load(step)

    def _load(self, step: int) -> None:
        code = compiler.load(self.variants[step])
        self._code.append(code)
        self._words[self._starts[step] + Step.CODE] = code.addresses[0]

    def run(self, addresses: Sequence[int]) -> Failure | None:
        threads, workers = 1, 0
        if self._most_tasks > 1 and (threads := min(pool.get_num_threads(), self._most_tasks)) > 1:
            workers = pool.ready(threads)
        while True:
            frame = array("q", [0, 0, NO_FAILURE, workers, threads, *addresses, *self._tail])
            start = frame.buffer_info()[0]
            step = self._replay(self._address, start, start + self._block)
            if step < 0:
                return None
            if frame[Frame.STATUS] != NO_FAILURE:
                return Failure(step, frame[Frame.STATUS])
            self._load(step)
