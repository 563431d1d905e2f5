"""Stretches of small operators, each run by one native call.

Python takes longer over a small operator than its kernels do. So a net that has run often joins
such operators, for the shapes that they then have. Every result stays an output of the graph, so
nothing is fused across operators, and the kernels and their bits are the same. Whenever a stretch
cannot run, nothing has changed yet, and its operators run one by one.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from demitasse import ir
from demitasse.caffe2.runtime.blobs import Blob
from demitasse.caffe2.runtime.errors import log
from demitasse.caffe2.runtime.nodes import NetOperator, is_only_kernels
from demitasse.ir.nodes import Copy
from demitasse.ir.tracer import Unknown
from demitasse.ir.values import Value
from demitasse.jit import llvm
from demitasse.runtime.compiler import Compiler
from demitasse.runtime.evaluator import EVALUATOR
from demitasse.runtime.requests import Request

Step = Callable[[], None]

#: By then, a net has lost about as much time to Python as it takes to join its operators.
RUNS_BEFORE_JOINING = 64
#: An operator that writes more takes long enough alone, and its memory is better reused.
_MOST_BYTES = 1 << 16


def _is_small(node: NetOperator) -> bool:
    sizes = [x.value.nbytes if x.is_tensor() else _MOST_BYTES + 1 for x in node.outputs]
    return node.is_only_kernels and node.device is None and sum(sizes) <= _MOST_BYTES


def joined(nodes: Sequence[NetOperator], steps: Sequence[Step]) -> list[Step]:
    """Steps that do the same as those of some operators, which have run."""
    found: list[Step] = []
    for is_small, group in itertools.groupby(range(len(nodes)), lambda n: _is_small(nodes[n])):
        numbers = list(group)
        own = [steps[number] for number in numbers]
        is_stretch = is_small and len(numbers) > 1
        found += [_Stretch([nodes[n] for n in numbers], own).run] if is_stretch else own
    return found


class _Stretch:
    def __init__(self, nodes: Sequence[NetOperator], steps: Sequence[Step]) -> None:
        self._nodes, self._steps = nodes, steps
        self._outputs = [blob for node in nodes for blob in node.outputs]
        read, written = dict[Blob, None](), set[Blob]()
        for node in nodes:
            read |= dict.fromkeys(blob for blob in node.inputs if blob not in written)
            written.update(node.outputs)
        self._inputs, self._blobs = [*read], [*written.union(read)]
        #: The kinds and sizes of its inputs, and what runs for those, unless that failed to build.
        self._built: tuple[Any, Any] | None = None

    def _define(self, values: list[Value], *_: Any) -> list[Value]:
        tracer, results = ir.tracer(), list[Value]()
        held = dict(zip(self._inputs, values, strict=True))
        for node in self._nodes:
            start = len(tracer.graph.slots)
            outputs = node.applied([held[blob] for blob in node.inputs])
            for blob, x in zip(node.outputs, outputs, strict=True):
                # The next operator must find it laid out as in a blob.
                maker = tracer.makers.get(x.slot) if x.slot >= start else None
                is_own = maker and not isinstance(maker.primitive, Copy) and x.is_contiguous
                held[blob] = x if is_own else ir.copy(x)
                results.append(held[blob])
        if not is_only_kernels(tracer):
            raise Unknown
        return results

    def _build(self, request: Request) -> tuple[Any, Any]:
        try:
            with llvm.lock:
                compiled = Compiler(EVALUATOR).build(request, self._define)[1]
        except Exception as error:
            log.debug("some operators could not be joined: %r", error)
            return None, None
        return (request.kinds, request.sizes), compiled.executable.run

    def _results(self) -> list[Any] | None:
        if True in [blob.is_shared for blob in self._blobs]:
            return None
        arrays = [blob.value for blob in self._inputs]
        with suppress(Exception):  # The operator at fault will say what is wrong.
            request = Request(arrays).describe(arrays)
            key, run = self._built = self._built or self._build(request)
            if key == (request.kinds, request.sizes):
                return run(request)  # type: ignore[no-any-return]
        return None

    def run(self) -> None:
        if (results := self._results()) is None:
            for step in self._steps:
                step()
            return
        for blob, result in zip(self._outputs, results, strict=True):
            blob.value = result
            blob.writes += 1
