"""Every call into LLVM: from IR text to object code or assembly.

One lock covers them all. It is held across `fork`, so a child never inherits LLVM mid-call.
`llvmlite.binding` is large, and is imported on first use.
"""

from __future__ import annotations

import _thread
import atexit
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, wraps
from queue import SimpleQueue
from typing import Any, ParamSpec, Protocol, TypeVar

P = ParamSpec("P")
R = TypeVar("R")


class Processor(Protocol):
    """What LLVM needs to know of a target."""

    def __hash__(self) -> int: ...
    @property
    def triple(self) -> str: ...
    @property
    def cpu(self) -> str: ...
    @property
    def features(self) -> str: ...


#: Callers hold `lock` around work that only one should do, and around any import within a call:
#: a child would wait for ever on a module that was half imported. A call into LLVM holds `_inside`.
lock, _inside = threading.RLock(), threading.RLock()
if sys.platform != "win32":
    for _each in _inside, lock:  # A fork takes them in the other order.
        os.register_at_fork(
            before=_each.acquire, after_in_parent=_each.release, after_in_child=_each.release
        )


@atexit.register
def _wait_for_llvm() -> None:
    """A call that Ctrl-C has left behind must end before LLVM's own destructors run."""
    with _inside:
        pass


def _sheltered(function: Callable[P, R]) -> Callable[P, R]:
    """Run it off the main thread, the only one in which a signal raises an exception.

    One raised within llvmlite can leave its lock held, or have an object freed twice.
    """

    @wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        outcome: SimpleQueue[tuple[Any, BaseException | None]] = SimpleQueue()

        def work() -> None:
            try:
                with _inside:
                    outcome.put((function(*args, **kwargs), None))
            except BaseException as error:
                outcome.put((None, error))

        thread = None
        if _thread.get_ident() == threading.main_thread().ident and not sys.is_finalizing():
            with suppress(RuntimeError):  # No thread can be started.
                thread = _thread.start_new_thread(work, ())
        if thread is None:
            work()
        result, error = outcome.get()
        if error is not None:
            raise error
        return result  # type: ignore[no-any-return]

    return call


@cache
def _binding() -> Any:
    from llvmlite import binding

    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    binding.initialize_native_asmparser()
    return binding


@cache
def _machine(target: Processor) -> Any:
    binding = _binding()
    if target.triple.split("-")[0] != binding.get_process_triple().split("-")[0]:
        binding.initialize_all_targets()
        binding.initialize_all_asmprinters()
    return binding.Target.from_triple(target.triple).create_target_machine(
        cpu=target.cpu, features=target.features, opt=2, reloc="pic", codemodel="small"
    )


@contextmanager
def _optimised(source: str, target: Processor) -> Iterator[Any]:
    binding = _binding()
    machine = _machine(target)
    with (
        binding.create_context() as context,  # The global one keeps every constant for good.
        binding.parse_assembly(source, context) as module,
        binding.create_pipeline_tuning_options(speed_level=1) as options,
    ):
        module.triple = machine.triple
        module.data_layout = str(machine.target_data)
        module.verify()
        # Kernels arrive vectorised and unrolled as their authors want them.
        options.loop_unrolling = options.loop_vectorization = options.slp_vectorization = False
        with binding.create_pass_builder(machine, options) as builder:
            passes = builder.getModulePassManager()
            try:
                passes.run(module, builder)
            finally:
                # Its `close` finds the empty `_dispose` of another base class first, and leaks.
                binding.newpassmanagers.NewPassManager._dispose(passes)
                passes.detach()
        yield module


@_sheltered
def emit_object(source: str, target: Processor) -> bytes:
    with _optimised(source, target) as module:
        return bytes(_machine(target).emit_object(module))


@_sheltered
def emit_assembly(source: str, target: Processor) -> str:
    with _optimised(source, target) as module:
        return str(_machine(target).emit_assembly(module))
