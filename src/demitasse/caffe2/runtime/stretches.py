"""Stretches of small operators, each run by one native call.

Python takes longer over a small operator than its kernels do. So a net that has run often joins
such operators, for the shapes that they then have. Every result is still stored, so nothing is
fused across operators, and the kernels and their bits are the same. Whenever a stretch cannot run,
nothing has changed yet, and its operators run one by one.
"""

from __future__ import annotations

import itertools
import sys
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from operator import attrgetter
from typing import Any

import numpy as np

from demitasse import ir, passes
from demitasse.caffe2.runtime.blobs import Blob
from demitasse.caffe2.runtime.errors import log
from demitasse.caffe2.runtime.nodes import NetOperator, is_pure
from demitasse.ir.graph import Graph
from demitasse.ir.nodes import Copy, Node, Require
from demitasse.ir.tracer import Unknown
from demitasse.ir.values import Value
from demitasse.jit import llvm
from demitasse.passes.views import copying
from demitasse.runtime.arrays import address_of
from demitasse.runtime.compiler import Compiler
from demitasse.runtime.evaluator import EVALUATOR
from demitasse.runtime.executable import Executable
from demitasse.runtime.requests import Request
from demitasse.runtime.staging import BuildOptions

Step = Callable[[], None]

#: Few enough to be part of any warm-up, so that no later run waits for a trace.
RUNS_BEFORE_JOINING = 3
#: An operator that writes more takes long enough alone, and its memory is better reused.
_MOST_BYTES = 1 << 16
#: The count of references to something that only a list holds.
_UNUSED = max(map(sys.getrefcount, [object()]))

_is_shared, _value = attrgetter("is_shared"), attrgetter("value")
_form, _layout = attrgetter("shape", "dtype"), attrgetter("shape", "dtype", "flags.c_contiguous")


def _is_small(node: NetOperator) -> bool:
    sizes = [x.value.nbytes if x.is_tensor() else _MOST_BYTES + 1 for x in node.outputs]
    return node.traits.is_pure and sum(sizes) <= _MOST_BYTES


def _spans(nodes: Sequence[NetOperator]) -> Iterator[slice]:
    """Each is a stretch or one operator. Sizes must be known when their stretch starts."""
    start, computed, was_small = 0, set[Blob](), False
    for number, node in enumerate(nodes):
        is_small, traits = _is_small(node), node.traits
        is_known = computed.isdisjoint(node.inputs[n] for n in traits.size_inputs)
        if number and not (was_small and is_small and is_known):
            yield slice(start, number)
            start, computed = number, set()
        for place, blob in enumerate(node.outputs):
            (computed.discard if place in traits.fixed_outputs else computed.add)(blob)
        was_small = is_small
    if nodes:
        yield slice(start, len(nodes))


def joined(nodes: Sequence[NetOperator], steps: Sequence[Step]) -> list[Step]:
    """Steps that do the same as those of some operators, which have run."""
    return [
        _Stretch(nodes[x], steps[x]).run if x.stop - x.start > 1 else steps[x.start]
        for x in _spans(nodes)
    ]


def _copy_natively(graph: Graph) -> None:
    """Even a few constants, as Python would otherwise have to run between the kernels."""
    graph.nodes = [
        copying(x.inputs[0], x.outputs[0]) if type(x.primitive) is Copy else x for x in graph.nodes
    ]


_OPTIONS = BuildOptions(passes=(*passes.FOR_CALLS, _copy_natively))


def _as_in_a_blob(x: Value, first_slot: int) -> Value:
    """Row-major, and with values that the next operator's trace cannot see."""
    tracer = ir.tracer()
    maker = tracer.makers.get(x.slot) if x.slot >= first_slot else None
    is_made = maker is not None and not isinstance(maker.primitive, Copy)
    if is_made and x.is_contiguous and not tracer.is_fixed(x):
        return x
    tracer.graph.nodes.append(node := tracer.graph.node(Copy(), [x]))
    return node.outputs[0]


class _Results:
    """Arrays for a run to fill. Each owns its memory, so any view of it counts as a reference."""

    def __init__(self, forms: list[Any]) -> None:
        self._forms, self.arrays = forms, [*itertools.starmap(np.empty, forms)]
        self.addresses = [*map(address_of, self.arrays)]

    def renew(self) -> None:
        """Replace those that something else holds, or has reshaped."""
        arrays = self.arrays
        counts, forms = [*map(sys.getrefcount, arrays)], [*map(_form, arrays)]
        if counts.count(_UNUSED) == len(arrays) and forms == self._forms:
            return
        for place, form in enumerate(self._forms):
            if counts[place] != _UNUSED or forms[place] != form:
                arrays[place] = np.empty(*form)
                self.addresses[place] = address_of(arrays[place])


class _Stretch:
    def __init__(self, nodes: Sequence[NetOperator], steps: Sequence[Step]) -> None:
        self._nodes, self._steps = nodes, steps
        read, sizes, written = dict[Blob, None](), dict[Blob, None](), dict[Blob, None]()
        for node in nodes:
            read |= dict.fromkeys(blob for blob in node.inputs if blob not in written)
            wanted = [node.inputs[number] for number in node.traits.size_inputs]
            sizes |= dict.fromkeys(blob for blob in wanted if blob not in written)
            written |= dict.fromkeys(node.outputs)
        self._inputs, self._outputs, self._blobs = [*read], [*written], [*read | written]
        #: The places among its inputs of those whose entries are sizes.
        self._sizes = [place for place, blob in enumerate(read) if blob in sizes]
        #: The layouts and sizes that it is for, and what runs for those. Both None if that failed.
        self._built: tuple[Any, Any] | None = None
        #: Runs take these in turn, so one that fails has not written to those that blobs hold.
        self._kept = deque[_Results](maxlen=2)

    def _define(self, values: list[Value], arrays: Sequence[Any]) -> list[Value]:
        tracer, replaced = ir.tracer(), dict[int, Value]()
        held = dict(zip(self._inputs, values, strict=True))
        known = {self._inputs[n]: tracer.constant(arrays[n].copy()) for n in self._sizes}
        for node in self._nodes:
            start, sizes = len(tracer.graph.slots), node.traits.size_inputs
            given = [(known if n in sizes else held)[x] for n, x in enumerate(node.inputs)]
            for blob, x in zip(node.outputs, node.applied(given), strict=True):
                if blob in held:
                    replaced[held[blob].slot] = held[blob]
                held[blob] = _as_in_a_blob(x, start)
                known[blob] = x if tracer.is_fixed(x) else held[blob]
        if not (tracer.is_reusable and all(map(is_pure, tracer.graph.nodes))):
            raise Unknown
        # A result that is overwritten needs no array, but its operator must run, and may fail.
        tracer.graph.nodes.append(Node(Require(), [*replaced.values()], []))
        return [held[blob] for blob in self._outputs]

    def _build(self, key: Any, arrays: Sequence[Any]) -> tuple[Any, Any]:
        try:
            if not all(type(x) is np.ndarray and x.flags.c_contiguous for x in arrays):
                raise Unknown
            request, compiler = Request(arrays).describe(arrays), Compiler(EVALUATOR, _OPTIONS)
            with llvm.lock:
                compiled = compiler.build(request, lambda xs, *_: self._define(xs, arrays))[1]
        except Exception as error:
            log.debug("some operators could not be joined: %r", error)
            return None, None
        return key, compiled.executable

    def _results(self) -> list[Any] | None:
        if any(map(_is_shared, self._blobs)):
            return None
        arrays = [*map(_value, self._inputs)]
        try:
            key = [*map(_layout, arrays)]
            for place in self._sizes:
                key.append(arrays[place].tobytes())
            wanted, executable = self._built = self._built or self._build(key, arrays)
            return self._computed(executable, arrays) if key == wanted else None
        except Exception:  # The operator at fault will say what is wrong.
            return None

    def _computed(self, executable: Executable, arrays: Sequence[Any]) -> list[Any]:
        if len(self._kept) > 1:
            (kept := self._kept.popleft()).renew()
            executable.refill([*map(address_of, arrays), *kept.addresses])
            results = [*kept.arrays]  # From here on, another thread finds them held.
            self._kept.append(kept)
            return results
        results = executable.run(Request(arrays).describe(arrays))
        # The allocator lends the memory of large arrays, and reuses it by itself.
        if executable.can_refill and all(x.base is None for x in results):
            forms = [*map(_form, results)]
            self._kept.extend([_Results(forms), _Results(forms)])
        return results

    def run(self) -> None:
        if (results := self._results()) is None:
            for step in self._steps:
                step()
            return
        for blob, result in zip(self._outputs, results, strict=True):
            blob.value = result
            blob.writes += 1
