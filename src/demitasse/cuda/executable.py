"""A graph for a GPU as one Python function, which tests its guards and takes each node's step."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NoReturn

import torch

from demitasse.cuda import execution
from demitasse.cuda.arrays import DeviceArray
from demitasse.cuda.frames import DeviceFrame, on_device
from demitasse.cuda.lowerings import FINDINGS, RECORDABLE
from demitasse.cuda.placement import runs_on_host
from demitasse.cuda.recording import NeedsTensors, Recorder
from demitasse.cuda.scripts import Script
from demitasse.cuda.sightings import alarm_of, caller
from demitasse.errors import Error, TooLarge
from demitasse.ir.graph import Graph
from demitasse.ir.nodes import GuardFailure, Node
from demitasse.ir.numbers import Number
from demitasse.ir.source import blaming, culprit_of
from demitasse.jit.sizes import LIMIT, Leak, Scope, Size, stage_of, value_of
from demitasse.jit.trees import map_sizes, sizes_in, substitution
from demitasse.runtime.cache import counters
from demitasse.runtime.staging import PYTHON, Stage

_MOST_REPLAYS = 32


class Step:
    """Takes the arrays of `slots`, the values of `atoms`, and a run's numbers.

    It gives the arrays of the node's outputs, and then its late sizes.
    """

    def __init__(
        self, graph: Graph, node: Node, stage: int, device: torch.device, fuses: bool
    ) -> None:
        self._node, self._device, self._fuses = node, device, fuses
        self.is_recordable = type(node.primitive) in RECORDABLE and not (
            node.in_place or runs_on_host(node) or sizes_in(node, (Number,))
        )
        read = dict.fromkeys(x.slot for x in (node.values if node.in_place else node.inputs) if x)
        constants = {} if self.is_recordable else graph.constants
        self._constants = {slot: constants[slot].array() for slot in read if slot in constants}
        self._uploaded: dict[int, Any] = {}
        self.slots = [slot for slot in read if slot not in self._constants]
        #: A result is made in its final shape, as autograd must not see a view.
        results = {x.slot: x for x in graph.outputs}
        self._shapes = [results.get(x.slot, x).shape for x in node.outputs]
        sizes = [x for x in sizes_in([node, self._shapes]) if stage_of(x) <= stage]
        self.atoms = sorted({n for size in sizes for monomial, _ in size.terms for n in monomial})
        self._settle = substitution(_settler, node, (Size, Number)) or (lambda *_: node)
        self._replays: list[Callable[..., Any]] = []
        #: The replay that served last. Like any, it gives None unless its guards hold.
        self.latest: Callable[..., Any] = lambda *_: None

    def directly(self, *given: Any) -> Sequence[Any]:
        count, frame = len(self.slots), DeviceFrame(self._device, self._constants, self._uploaded)
        frame.update(zip(self.slots, given[:count], strict=True))
        # The sizes that a node gives are not yet known when it runs.
        atoms = defaultdict(int, zip(self.atoms, given[count:-1], strict=True))
        sizes = frame.run(self._settle(atoms, given[-1]))
        if sizes and max(map(abs, sizes)) > LIMIT:
            raise GuardFailure
        return *[frame[x.slot] for x in self._node.outputs], *sizes

    def replayed(self, *given: Any) -> Any:
        for replay in self._replays:
            if results := replay(*given):
                self.latest = replay
                return results
        replay = self.latest = self._recorded(given[len(self.slots) : -1])
        self._replays = [replay, *self._replays[: _MOST_REPLAYS - 1]]
        return replay(*given)

    def _recorded(self, values: Sequence[int]) -> Callable[..., Any]:
        counters.plans += 1
        scope, slots = Scope(), {slot: f"s{slot}" for slot in self.slots}
        atoms = dict(zip(self.atoms, map(scope.input, values), strict=True))
        node, shapes = map_sizes(partial(value_of, atoms=atoms), (self._node, self._shapes))
        parameters = [*slots.values(), *[f"a{n}" for n in scope.inputs], "numbers"]

        def begun() -> tuple[Script, str]:
            (script := Script(scope)).guards(0, "return None")
            return script, f"{script.constant(self.directly)}({', '.join(parameters)})"

        script, directly = begun()
        try:
            Recorder(script, self._device, self._fuses, directly).record(node, slots, shapes)
        except (NeedsTensors, Leak) as error:
            if isinstance(error, Leak):
                counters.leak(error)
            script, directly = begun()
            script.line(f"return {directly}")
        return script.function("replay", parameters)


def _settler(leaf: Any) -> Callable[[Any, Any], Any]:
    if type(leaf) is Number:
        return lambda _, numbers: leaf.function(numbers)
    return lambda atoms, _: value_of(leaf, atoms)


class DeviceExecutable:
    """Its `run` takes a request, as an `Executable`'s does. Slot `n` is the variable `sn`."""

    def __init__(
        self,
        graph: Graph,
        sizes: Sequence[int],
        stages: Sequence[Stage],
        device: torch.device,
        is_model: bool,
    ) -> None:
        self._device, self._is_model = device, is_model
        script, scope = Script(graph.scope), graph.scope
        refusal = f"raise {script.constant(GuardFailure)}"
        script.line("numbers, node = request.numbers, None")
        for function, outcome in graph.conditions:
            test = f"{script.constant(function)}(numbers) != {script.constant(outcome)}"
            script.line(f"if {test}: {refusal}")
        if given := [f"a{n}" for n in scope.inputs if scope.atoms[n].stage == 0]:
            script.line(f"{', '.join(given)}, = request.sizes")
        script.guards(0, refusal)
        names = ["_" if slot is None else f"s{slot}" for slot in graph.inputs]
        script.line(f"[{', '.join(names)}] = request.arrays")
        with script.block("try"):
            self._write_steps(script, graph, sizes, stages, refusal)
        with script.block(f"except {script.constant(GuardFailure)}"):
            script.line("raise")
        with script.block("except Exception as error"):
            script.line(f"{script.constant(partial(_fail, device, is_model))}(error, node)")
        self.run = script.function("run", ["request"])

    def _write_steps(
        self, script: Script, graph: Graph, sizes: Any, stages: Sequence[Stage], refusal: str
    ) -> None:
        device, stage, on_host = self._device, 0, set[int]()
        uploaded: dict[int, str] = {}

        def placed(slot: int) -> str:
            if slot in graph.constants and slot not in uploaded:
                uploaded[slot] = script.constant(on_device(graph.constants[slot].array(), device))
            moved = f"{script.constant(on_device)}(s{slot}, {script.constant(device)})"
            return uploaded.get(slot, moved if slot in on_host else f"s{slot}")

        for (node,), ends in [(x.nodes, x.ends) for x in stages if x.kind == PYTHON]:
            step = Step(graph, node, stage, device, self._is_model)
            given = [placed(slot) if step.is_recordable else f"s{slot}" for slot in step.slots]
            given += [script.text(graph.scope.size_of(atom)) for atom in step.atoms]
            made = [f"s{x.slot}" for x in node.outputs] + [f"a{x.atom}" for x in node.late_sizes]
            arguments = f"({', '.join([*given, 'numbers'])})"
            call = script.constant(step.directly) + arguments
            if step.is_recordable:
                call = "{0}.latest{1} or {0}.replayed{1}".format(script.constant(step), arguments)
            if self._is_model:
                script.line(f"node = {script.constant(node)}")
            script.line(f"[{', '.join(made)}] = {call}")
            if runs_on_host(node) or type(node.primitive) in FINDINGS:
                on_host.update([x.slot for x in node.outputs])
            for slot in ends:
                script.line(f"s{slot} = None")
            if node.late_sizes:
                script.guards(stage := stage_of(node.late_sizes[0]), refusal)
        results, shaped = [], script.constant(_shaped)
        for value in graph.outputs:
            array, shape = script.let(placed(value.slot)), script.let(script.text(value.shape))
            text = f"{array} if {array}.shape == {shape} else {shaped}({array}, {shape})"
            results.append(script.let(text))
        vouch = f"{script.constant(alarm_of(device))}.vouch([{', '.join(results)}])"
        script.line(f"if {script.constant(caller)}.ticket: {vouch}")
        script.line(f"return [{', '.join([*results, *map(script.text, sizes)])}]")


def _shaped(array: DeviceArray, shape: tuple[int, ...]) -> DeviceArray:
    return DeviceArray(execution.row_major(array.tensor.reshape(shape)), array.dtype)


def _fail(device: torch.device, is_model: bool, error: Exception, node: Node) -> NoReturn:
    caller.ticket = 0
    if isinstance(error, torch.OutOfMemoryError):
        raise TooLarge(f"{device} has no room for the results and their scratch") from error
    if is_model and isinstance(error, Error):
        with blaming(lambda: culprit_of(node.origin)):
            raise error
    raise error
