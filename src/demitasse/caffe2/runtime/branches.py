"""`If`, `While` and `Do` as nodes of a graph.

A body is traced once, and runs natively if it can. If it needs Python or its shapes change, it is
an executable of its own. None stands for a blob that nothing has written; where one may come out,
the trace follows the way that the run takes.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

from demitasse import ir
from demitasse.caffe2.runtime import subnets
from demitasse.errors import BadType, Error, TooLarge
from demitasse.ir.control import While, cond, scan
from demitasse.ir.limits import Budget, endless, most_turns
from demitasse.ir.source import SourceNode, count_work, follow, needed
from demitasse.ir.tracer import Unknown
from demitasse.ir.values import Value
from demitasse.ops.bodies import CompiledBody, either

#: Gives the nodes of a net, from the blobs that exist before it and those that count after it.
Lower: TypeAlias = Callable[[Any, Collection[str], Collection[str]], list[SourceNode]]


@dataclass(frozen=True)
class _Body:
    nodes: Sequence[SourceNode]
    reads: Sequence[str]
    results: Sequence[str]

    def __call__(self, blobs: Mapping[str, Any]) -> list[Any]:
        values = {name: blobs.get(name) for name in self.reads}
        follow(self.nodes, values)
        return [values[name] for name in self.results]

    def compiled(self, blobs: Mapping[str, Any], given: Sequence[str] = ()) -> CompiledBody:
        """It takes the blobs of some names at each call, and captures the others."""
        names = [x for x in self.reads if x not in given and blobs.get(x) is not None]
        if not all(isinstance(blobs[name], Value) for name in names):
            raise Unknown

        def function(captured: Sequence[Value], *more: Value) -> list[Any]:
            return self(dict(zip([*names, *given], [*captured, *more], strict=True)))

        return CompiledBody(function, [blobs[name] for name in names])


def _body(nodes: Sequence[SourceNode], results: Sequence[str]) -> _Body:
    kept, reads = needed(nodes, results)
    return _Body(kept, sorted(reads), results)


def node_of(op: Any, defined: Collection[str], live: Collection[str], lower: Lower) -> SourceNode:
    """Its outputs are those that it may write and that are `live`."""
    nets, uses = subnets.bodies(op), subnets.uses(op)
    outputs = [name for name in uses.writes if name in live]
    define: Callable[..., Sequence[Any]]
    if op.type == "Do":
        outer = subnets.bindings(op)
        inner = {name: own for own, name in outer.items()}
        results, known = [inner[x] for x in outputs], [x for x in outer if outer[x] in defined]
        body = _body(lower(nets["net"], known, results), results)
        reads, define = [outer[x] for x in body.reads if x in outer], partial(_do, body, inner)
    elif not op.input:
        raise BadType(f"{op.type} has no condition")
    elif op.type == "If":
        yes, no = (
            _body(lower(nets[name], defined, outputs) if name in nets else [], outputs)
            for name in ("then_net", "else_net")
        )
        reads, define = [op.input[0], *yes.reads, *no.reads], partial(_if, op.input[0], yes, no)
    else:
        read = [name for net in nets.values() for name in subnets.uses_of(net.op).reads]
        around = {*defined, *uses.writes}, {op.input[0], *outputs, *read}
        test, turn = (
            lower(nets[name], *around) if name in nets else [] for name in ("cond_net", "loop_net")
        )
        first, step = _loop(test, turn, [op.input[0], *outputs], uses.writes)
        reads = [*first.reads, *(name for name in step.reads if name not in uses.writes)]
        define = partial(_while, first, step, outputs)
    inputs = [x for x in dict.fromkeys(reads) if x in defined or x in uses.reads]
    return SourceNode(op.type, op.name, (*inputs,), (*outputs,), partial(_named, define, inputs))


def _named(define: Callable[..., Sequence[Any]], names: Sequence[str], *inputs: Any) -> Any:
    return define(dict(zip(names, inputs, strict=True)))


def _do(body: _Body, inner: Mapping[str, str], blobs: Mapping[str, Any]) -> list[Any]:
    return body({inner[name]: value for name, value in blobs.items()})


def _condition(x: Any) -> Value:
    if not isinstance(x, Value) or x.dtype != bool or x.size != 1:
        held = f"{x.dtype} {x.shape}" if isinstance(x, Value) else "empty"
        raise BadType(f"the condition is {held}, but must be one bool")
    return ir.reshape(x, ())


def _if(name: str, yes: _Body, no: _Body, blobs: Mapping[str, Any]) -> Sequence[Any]:
    condition = _condition(blobs[name])
    if not ir.is_fixed(condition):
        with suppress(Unknown, Error):  # A branch may fail for inputs that never take it.
            return cond(condition, partial(yes, blobs), partial(no, blobs))
        if all(blobs.get(x) is not None for x in (*yes.reads, *no.reads)):
            with suppress(Unknown):
                return either(condition, yes.compiled(blobs), no.compiled(blobs))
    return (yes if ir.read(condition) else no)(blobs)


def _loop(
    test: list[SourceNode], turn: list[SourceNode], wanted: Sequence[str], writes: Collection[str]
) -> tuple[_Body, _Body]:
    """The first test, and a turn with the test after it. Both give what is carried."""
    carried = list(dict.fromkeys(wanted))
    while True:
        step = _body(turn + test, [*carried])
        if not (more := [x for x in step.reads if x in writes and x not in carried]):
            return _body(test, carried), step
        carried += more


def _while(first: _Body, step: _Body, outputs: Sequence[str], blobs: Mapping[str, Any]) -> Any:
    names = step.results

    def turn(state: Sequence[Any]) -> list[Any]:
        return step({**blobs, **dict(zip(names, state, strict=True))})

    def native(state: Sequence[Value], _: Any) -> tuple[list[Any], list[Any]]:
        return [_condition((results := turn(state[1:]))[0]), *results], []

    def whole(state: Sequence[Value]) -> Sequence[Any]:
        most, going = most_turns(ir.tracer().budget), _condition(state[0])
        try:
            (going, *lasts), _ = scan(native, [going, *state], (), most, While)
        except TooLarge:
            raise
        except (Unknown, Error):  # It may have no turns, or fail only for the first shapes.
            body = step.compiled(blobs, names)
            inputs = [ir.constant(most, "int64"), *state, *body.varying]
            return ir.foreign(partial(_run_turns, body, len(names)), inputs)
        ir.require(ir.host(_ended, [going], (), going.dtype))
        return lasts

    state: Sequence[Any] = first(blobs)
    while not all(isinstance(x, Value) for x in state):
        if not ir.read(_condition(state[0])):
            break
        count_work()
        state = turn(state)
    else:
        state = whole(state)
    return [state[names.index(name)] for name in outputs]


def _ended(going: Any) -> Any:
    if going:
        raise endless()
    return going


def _run_turns(body: CompiledBody, count: int, most: Any, *arrays: Any) -> Sequence[Any]:
    state: Sequence[Any] = arrays[:count]
    budget = Budget(0, sum(x.nbytes for x in arrays))
    for turn in range(most):
        if not state[0].item():
            break
        state = body(turn, *arrays[count:], *state)
        budget.check_size(max(x.nbytes for x in state))
    _ended(state[0].item())
    return state
