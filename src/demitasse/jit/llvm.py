"""Every call into LLVM: IR text to object code, and object code to addresses.

One lock covers them all. It is held across `fork`, so a child never inherits LLVM mid-call.
`llvmlite.binding` is large, and is imported on first use.
"""

from __future__ import annotations

import _thread
import atexit
import ctypes
import itertools
import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache, wraps
from queue import SimpleQueue
from typing import Any, ParamSpec, Protocol, TypeVar

#: The probe of large stack frames, and a marker that is named but never read.
WINDOWS_SYMBOLS = ("__chkstk", "_fltused")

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
    return binding


@_sheltered
def version() -> str:
    return ".".join(map(str, _binding().llvm_version_info))


@_sheltered
def describe_host() -> tuple[str, set[str]]:
    """The triple of this process, and the CPU features that it may use."""
    binding = _binding()
    try:
        features = {name for name, has in binding.get_host_cpu_features().items() if has}
    except RuntimeError:  # Some Arm systems do not say; they all have NEON.
        features = set()
    return binding.get_process_triple(), features


@cache
def _machine(target: Processor) -> Any:
    binding = _binding()
    if target.triple != binding.get_process_triple():
        binding.initialize_all_targets()
        binding.initialize_all_asmprinters()
    return binding.Target.from_triple(target.triple).create_target_machine(
        cpu=target.cpu, features=target.features, opt=2, codemodel="jitdefault", jit=True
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


@cache
def _engine() -> Any:
    engine = _binding().create_lljit_compiler(suppress_errors=True)
    # Threads may still be inside generated code while the interpreter shuts down.
    keep_forever(engine)
    return engine


def keep_forever(thing: object) -> None:
    """Exempt an object from collection, even at interpreter exit."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(thing))


class Code:
    """Object code in executable memory, which stays there as long as this object lives."""

    _serial = itertools.count()
    # A finaliser can run on any thread at any time, so it only leaves a note for the next load.
    _unused: list[Any] = []  # noqa: RUF012

    @_sheltered
    def __init__(self, image: bytes, symbols: Sequence[str]) -> None:
        while self._unused:
            self._unused.pop().close()
        library = _binding().JITLibraryBuilder().add_object_img(image)
        if sys.platform == "win32":
            probe = ctypes.cast(ctypes.WinDLL("ntdll")["__chkstk"], ctypes.c_void_p)
            for name in WINDOWS_SYMBOLS:
                library.import_symbol(name, probe.value)
        for symbol in symbols:
            library.export_symbol(symbol)
        self._tracker = library.link(_engine(), f"demitasse{next(self._serial)}")
        self.addresses: list[int] = [self._tracker[symbol] for symbol in symbols]

    def __del__(self) -> None:
        if hasattr(self, "_tracker"):
            self._unused.append(self._tracker)
