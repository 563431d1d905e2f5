"""Branches and loops.

A body is traced once, and runs natively if it can. If it needs Python, or its shapes change, Python
runs it at each turn. One that has to do with a sequence is unrolled, as a trace knows its length,
unless it only appends to one.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from demitasse import ir
from demitasse.errors import BadType, BadValue, Error, TooLarge
from demitasse.ir.arguments import axis_of
from demitasse.ir.control import Scan, While, cond, flipped, scan
from demitasse.ir.dtypes import FLOAT32, INT64
from demitasse.ir.limits import Budget, endless, most_turns
from demitasse.ir.primitive import Arrays
from demitasse.ir.source import SourceNode, Tensors
from demitasse.ir.spec import Spec
from demitasse.ir.tracer import Unknown
from demitasse.ir.values import Value, is_half
from demitasse.onnx.bodies import Closure, Subgraph
from demitasse.onnx.operators.bags import as_bags
from demitasse.onnx.operators.common import (
    BOOL,
    axis_in,
    converted,
    mapped,
    number,
    one_size,
    single,
    stacked,
)
from demitasse.onnx.registry import NodeContext, Stacked, operator
from demitasse.ops.bodies import CompiledBody, either
from demitasse.ops.halves import twin

#: Takes a body, the carries and the slices. It gives the next carries, and then what to stack.
_Step: TypeAlias = Callable[..., Sequence[Any]]


def _wide(values: Arrays) -> list[Any]:
    """Halves pass in and out of a native body as they pass between nodes."""
    return [twin(x, FLOAT32) if is_half(x) else x for x in values]


def _narrow(values: Arrays, likes: Arrays) -> list[Value]:
    return [twin(x, y.dtype) if is_half(y) else x for x, y in zip(values, likes, strict=True)]


def _is_known(x: Value) -> bool:
    return ir.is_fixed(x) or ir.tracer().known_sizes(x) is not None


def _follows_from_sizes(x: Value) -> bool:
    """Whether it would be a constant, were no size to vary."""
    tracer, pending, seen = ir.tracer(), [x.slot], set[int]()
    while pending:
        if (slot := pending.pop()) in seen or slot in tracer.graph.constants:
            continue
        node = tracer.makers.get(slot)
        if node is None or getattr(node.primitive, "is_random", False):
            return False
        seen.add(slot)
        pending += [each.slot for each in node.inputs if each]
    return True


def _has_sequences(body: Closure, carried: Arrays = ()) -> bool:
    return not all(isinstance(x, Value) for x in (*body.outer.values(), *carried))


def _compiled(body: Closure, step: _Step) -> CompiledBody:
    inner, names = body.body, body.body.captures

    def function(captured: Arrays, *inputs: Value) -> Sequence[Any]:
        return step(Closure(inner, dict(zip(names, captured, strict=True))), *inputs)

    return CompiledBody(function, [body.outer[name] for name in names])


@operator("If")
def _if(condition: Value, *, then_branch: Closure, else_branch: Closure) -> Any:
    condition, branches = single(condition, "the condition"), (then_branch, else_branch)
    results: list[Arrays] = []

    def traced(branch: Closure) -> Arrays:
        results.append(branch())
        return _wide(results[-1])

    if not _is_known(condition) and _follows_from_sizes(condition):
        with suppress(Unknown):  # As at fixed sizes, so that the same nodes are fused.
            condition = ir.constant(bool(number(condition, "the condition")))
    if not _is_known(condition):
        with suppress(Unknown, Error):
            return _narrow(cond(condition, *[partial(traced, x) for x in branches]), results[0])
        if not _has_sequences(then_branch):
            yes, no = (_compiled(branch, Closure.__call__) for branch in branches)
            with suppress(Unknown):
                return either(condition, yes, no)
    return (then_branch if number(condition, "the condition") else else_branch)()


@dataclass
class _Loop:
    body: Closure
    step: _Step
    carried: Arrays
    scanned: Arrays
    #: The spec of each thing that is stacked, or None.
    specs: Sequence[Any]
    #: It ends once its first carry is false.
    stops: bool = False

    def native(self, count: int) -> list[Value]:
        kept, results = len(self.carried), list[Value]()

        def step(state: Arrays, slices: Arrays) -> tuple[Arrays, Arrays]:
            given = _narrow([*state, *slices], [*self.carried, *self.scanned])
            results.extend(self.step(self.body, *given))
            if _has_sequences(self.body, results):
                raise Unknown
            self.specs = results[kept:]
            if self.stops and self.specs and not (_is_known(x := results[0]) and number(x, "")):
                raise Unknown
            return _wide(results[:kept]), _wide(results[kept:])

        if self.stops and self.specs:  # It will take all its turns or none.
            count *= one_size(converted(self.carried[0], INT64), "the condition")
        kind = While if self.stops and not self.specs else Scan
        lasts, stacks = scan(step, _wide(self.carried), _wide(self.scanned), count, kind)
        return _narrow([*lasts, *stacks], results)

    def nothing(self) -> list[Value]:
        """What no turns stack."""
        specs = [x or Spec((), FLOAT32) for x in self.specs]
        shapes = [[0 if size is None else size for size in (0, *x.shape)] for x in specs]
        return [ir.constant(0, x.dtype).broadcast(n) for x, n in zip(specs, shapes, strict=True)]

    def in_python(self, count: int) -> list[Value]:
        body = _compiled(self.body, self.step)
        groups = self.carried, self.scanned, body.varying, self.nothing()
        function = partial(_run_turns, body, [*map(len, groups)], self.stops)
        return ir.foreign(function, [ir.constant(count, INT64), *itertools.chain(*groups)])

    def unrolled(self, count: int) -> list[Any]:
        state, steps = self.carried, []
        for turn in range(ir.pin(count)):
            if self.stops and not number(state[0], "the condition"):
                break
            results = self.step(self.body, *state, *(x.picked(0, turn) for x in self.scanned))
            state = results[: len(state)]
            steps.append(results[len(state) :])
        stacks = [stacked(_alike(pieces), 0) for pieces in zip(*steps, strict=True)]
        return [*state, *(stacks if steps else self.nothing())]

    def run(self, count: int) -> list[Any]:
        if _has_sequences(self.body, self.carried):
            return self.unrolled(count)
        try:
            return self.native(count)
        except TooLarge:
            raise
        except (Unknown, Error):  # It may have no turns, or fail only for the first shapes.
            pass
        with suppress(Unknown):
            return self.in_python(count)
        return self.unrolled(count)


def _alike(pieces: Arrays) -> Arrays:
    if not all(hasattr(x, "dtype") and x.dtype == pieces[0].dtype for x in pieces):
        raise BadType("what each step gives out must be a tensor of the same dtype")
    return pieces


def _run_turns(body: CompiledBody, counts: Any, stops: bool, count: Any, *arrays: Any) -> list[Any]:
    given, steps, stacked_bytes = iter(arrays), [], 0
    state, scanned, captured, nothing = ([*itertools.islice(given, n)] for n in counts)
    budget = Budget(0, sum(x.nbytes for x in arrays))
    for turn in range(count):
        if stops and not state[0]:
            break
        results = body(turn, *captured, *state, *[x[turn, ...] for x in scanned])
        state = results[: len(state)]
        steps.append(results[len(state) :])
        stacked_bytes += sum([x.nbytes for x in steps[-1]])
        budget.check_size(max([stacked_bytes, *[x.nbytes for x in state]]))
    stacks = [np.stack(_alike(pieces)) for pieces in zip(*steps, strict=True)]
    return [*state, *(stacks if steps else nothing)]


def _within_limit(turns: Any, most: int) -> Any:
    if turns > most:
        raise endless()
    return turns


def _loop_step(is_watched: bool, body: Closure, going: Value, turn: Value, *carried: Any) -> Any:
    still, *results = body(turn, ir.constant(True), *carried)
    going = converted(single(still, "the condition"), BOOL) if is_watched else going
    return [going, mapped(lambda x: x + 1, lambda x: x + 1, [turn]), *results]


@operator("Loop")
def _loop(
    count: Value | None = None, going: Any = None, *carried: Any, body: Closure
) -> Sequence[Any]:
    if bags := as_bags(count, going, carried, body):
        return bags
    if len(body.body.outputs) <= len(carried):
        raise BadValue("its body gives too few outputs")
    if lists := _appended(body.body, carried):
        with suppress(Unknown, Error):  # Its turns may give different shapes.
            return _stacking(count, going, carried, body, lists)
    return _turns(count, going, carried, body, _Loop.run)


def _appended(body: Subgraph, carried: Sequence[Any]) -> dict[int, SourceNode]:
    """For each carry that is an empty sequence and is only appended to, the node that appends."""
    uses = Counter([*body.outputs, *[name for node in body.nodes for name in node.inputs]])
    inserts = {node.outputs[0]: node for node in body.nodes if node.kind == "SequenceInsert"}
    found: dict[int, SourceNode] = {}
    ports = zip(carried, body.inputs[2:], body.outputs[1:], strict=False)
    for place, (first, before, after) in enumerate(ports):
        node = inserts.get(after) if type(first) is Tensors and not first else None
        is_private = uses[before] == uses[after] == 1
        if node and is_private and node.inputs[0] == before and not any(node.inputs[2:]):
            found[place] = node
    return found


def _stacking(
    count: Any, going: Any, carried: Sequence[Any], body: Closure, lists: dict[int, SourceNode]
) -> list[Any]:
    """The loop, with what it appends to each of these carries as one more thing that it stacks."""

    def others(items: Sequence[Any], first: int) -> list[Any]:
        return [x for place, x in enumerate(items, -first) if place not in lists]

    inner = body.body
    inner = inner._replace(
        inputs=others(inner.inputs, 2),
        outputs=[*others(inner.outputs, 1), *[node.inputs[1] for node in lists.values()]],
        nodes=[node for node in inner.nodes if all(node is not x for x in lists.values())],
        declared=[*others(inner.declared, 1), *[None] * len(lists)],
    )
    if _has_sequences(body, rest := others(carried, 0)):
        raise Unknown
    results = _turns(count, going, rest, Closure(inner, body.outer), _Loop.native)
    results, stacks = results[: -len(lists)], results[-len(lists) :]
    for place, whole in zip(lists, stacks, strict=True):
        results.insert(place, Stacked(whole))
    return results


def _turns(
    count: Any, going: Any, carried: Sequence[Any], body: Closure, run: Callable[..., list[Any]]
) -> list[Any]:
    most, is_watched, kept = most_turns(ir.tracer().budget), going is not None, len(carried)
    turns = ir.maximum(one_size(count, "the trip count"), 0) if count else most + 1
    if not is_watched:
        _within_limit(turns, most)
    first = single(going, "the condition") if is_watched else ir.constant(True)
    state, specs = [first, ir.constant(0, INT64), *carried], body.body.declared[1 + kept :]
    loop = _Loop(body, partial(_loop_step, is_watched), state, (), specs, is_watched)
    _, taken, *results = run(loop, most + 1 if (is_open := turns > most) else turns)
    if is_open:
        ir.require(ir.host(_within_limit, [taken], (), INT64, sizes=[most]))
    return results


@operator("Scan")
def _scan(
    *inputs: Value,
    body: Closure,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
    site: NodeContext,
) -> Sequence[Any]:
    if site.version < 9 or not 0 < num_scan_inputs <= len(inputs):
        raise BadValue("it needs opset 9 or later, and inputs to scan")
    if len(body.body.outputs) < (kept := len(inputs) - num_scan_inputs):
        raise BadValue("its body gives too few outputs")

    def ways(arrays: Arrays, axes: Sequence[int], directions: Sequence[int]) -> Any:
        return zip(arrays, axes or [0] * len(arrays), directions or [0] * len(arrays), strict=True)

    scanned = []
    for x, axis, back in ways(inputs[kept:], scan_input_axes, scan_input_directions):
        x = x.permuted(sorted(range(x.ndim), key=axis_in(x, axis).__ne__))
        scanned.append(flipped(x) if back else x)
    count, *others = lengths = [x.shape[0] for x in scanned]
    if any(length != count for length in others):
        raise BadValue(f"the scanned inputs differ in length: {sorted(lengths)}")
    if not any(x.size for x in scanned):
        _within_limit(count, most_turns(ir.tracer().budget))
    specs = body.body.declared[kept:]
    results = _Loop(body, Closure.__call__, inputs[:kept], scanned, specs).run(count)
    for n, (y, axis, back) in enumerate(
        ways(results[kept:], scan_output_axes, scan_output_directions), kept
    ):
        order = list(range(1, y.ndim))
        order.insert(axis_of(axis, y.ndim, "an output"), 0)
        results[n] = (flipped(y) if back else y).permuted(order)
    return results
