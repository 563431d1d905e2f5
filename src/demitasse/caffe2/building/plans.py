"""`ExecutionStep` and `Plan`: which nets to run, in what order and how often."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, ClassVar

from demitasse.caffe2.building.net import Net
from demitasse.caffe2.building.references import Numbering, ScopedName, require
from demitasse.caffe2.proto import caffe2_pb2
from demitasse.caffe2.runtime.workspaces import message_from
from demitasse.errors import BadValue


def get_net_name(netlike: Any) -> str:
    return str(netlike.name if isinstance(netlike, caffe2_pb2.NetDef) else netlike)


class _HoldsNets:
    def __init__(self) -> None:
        self._nets: dict[str, Net] = {}

    def Nets(self) -> list[Net]:
        return list(self._nets.values())

    def get_all_attributes(self, name: str) -> list[Any]:
        return [each for net in self.Nets() for each in net.get_attributes(name)]


class ExecutionStep(_HoldsNets):
    """Nets or other steps, run so many times or until a blob is true."""

    _step_names_used: ClassVar[set[str]] = set()
    _numbering: ClassVar[Numbering] = Numbering()

    def __init__(self, name: str, nets: Any = None, num_iter: int | None = None) -> None:
        super().__init__()
        self._step = caffe2_pb2.ExecutionStep(
            name=name or self._next_name("step"), num_iter=num_iter
        )
        self._substeps: list[ExecutionStep] = []
        self._is_used = False
        for net in [nets] if isinstance(nets, Net) else nets or ():
            self.AddNet(net)

    @classmethod
    def _next_name(cls, base: str) -> str:
        cls._step_names_used.add(
            name := cls._numbering.unused(base, cls._step_names_used.__contains__)
        )
        return name

    @classmethod
    def create_from_proto(cls, step_proto: Any, net_obj_dict: Mapping[str, Net]) -> ExecutionStep:
        """`net_obj_dict` has the net that stands for each name in the message."""
        step, proto = cls(step_proto.name), message_from(caffe2_pb2.ExecutionStep, step_proto)
        for name in proto.network:
            step.AddNet(net_obj_dict[name])
        for substep in proto.substep:
            step.AddSubstep(cls.create_from_proto(substep, net_obj_dict))
        for field in filter(proto.HasField, ["report_net", "criteria_network"]):
            net = net_obj_dict[getattr(proto, field)]
            step._nets[net.Name()] = net
            setattr(proto, field, net.Name())
        del proto.network[:], proto.substep[:]
        step._step.MergeFrom(proto)
        return step

    def _changed(self) -> Any:
        require(not self._is_used, f"step {self.Name()!r} is part of another, so cannot change")
        return self._step

    def Name(self) -> str:
        return str(self._step.name)

    __str__ = Name

    def Proto(self) -> Any:
        return self._step

    def get_net(self, name: str) -> Net:
        return self._nets[name]

    def HasNets(self) -> bool:
        return bool(self._step.network)

    def HasSubsteps(self) -> bool:
        return bool(self._step.substep)

    def Substeps(self) -> list[ExecutionStep]:
        return self._substeps

    def SetIter(self, num_iter: int) -> None:
        self._changed().num_iter = num_iter

    def SetCreateWorkspace(self, create_workspace: bool) -> None:
        self._changed().create_workspace = bool(create_workspace)

    def SetNumConcurrentInstances(self, num_concurrent_instances: int) -> None:
        self._changed().num_concurrent_instances = num_concurrent_instances

    def SetOnlyOnce(self, only_once: bool) -> None:
        self._changed().only_once = bool(only_once)

    def SetShouldStopBlob(self, should_stop_blob: Any) -> None:
        self._changed().should_stop_blob = str(should_stop_blob)

    def SetConcurrentSubsteps(self, concurrent_substeps: bool) -> None:
        require(not self.HasNets(), f"step {self.Name()!r} has nets, and so no substeps")
        self._changed().concurrent_substeps = bool(concurrent_substeps)

    def RunEveryMillis(self, interval: int) -> None:
        """As a substep: run at this interval beside the others, and once at their end."""
        self._changed().run_every_ms = interval

    def SetReportNet(self, report_net: Net, report_interval: int) -> None:
        self._changed().report_net, self._step.report_interval = report_net.Name(), report_interval
        self._nets[report_net.Name()] = report_net

    def AddNet(self, net: Net) -> ExecutionStep:
        require(not self.HasSubsteps(), f"step {self.Name()!r} has substeps, and so no nets")
        self._changed().network.append(net.Name())
        self._nets[net.Name()] = net
        return self

    def AddSubstep(self, substep: Any) -> ExecutionStep:
        require(not self.HasNets(), f"step {self.Name()!r} has nets, and so no substeps")
        if isinstance(substep, ExecutionStep):
            substep._is_used = True
            if not (substep.HasNets() or substep.HasSubsteps()):
                return self
            self._nets.update(substep._nets)
            self._substeps.append(substep)
        self._changed().substep.append(substep.Proto() if hasattr(substep, "Proto") else substep)
        return self


class Plan(_HoldsNets):
    """Steps to run in turn. It keeps a copy of each net as that is when first added."""

    def __init__(self, name_or_step: str | ExecutionStep) -> None:
        super().__init__()
        if not isinstance(name_or_step, str | ExecutionStep):
            raise BadValue("a Plan is made from a name or an ExecutionStep")
        self._plan, self._steps = caffe2_pb2.PlanDef(name=str(name_or_step)), list[ExecutionStep]()
        if isinstance(name_or_step, ExecutionStep):
            self.AddStep(name_or_step)

    @classmethod
    def create_from_proto(cls, plan_proto: Any) -> Plan:
        """Its nets are copies, under names that are free."""
        plan, nets = cls(plan_proto.name), {net.name: Net(net) for net in plan_proto.network}
        plan.AddNets(nets.values())
        for step in plan_proto.execution_step:
            plan.AddStep(ExecutionStep.create_from_proto(step, nets))
        return plan

    def __str__(self) -> str:
        return str(self._plan.name)

    def Proto(self) -> Any:
        return self._plan

    def Steps(self) -> list[ExecutionStep]:
        return self._steps

    def AddNets(self, nets: Any) -> None:
        for net in nets:
            if self._nets.setdefault(net.Name(), net) is not net:
                raise BadValue(f"the plan has another net called {net.Name()!r}")
            if all(each.name != net.Name() for each in self._plan.network):
                self._plan.network.append(net.Proto())

    def AddStep(self, step: ExecutionStep) -> None:
        step._is_used = True
        if step.HasNets() or step.HasSubsteps():
            self._plan.execution_step.append(step.Proto())
            self._steps.append(step)
            self.AddNets(step.Nets())


def execution_step(
    default_name: str,
    steps_or_nets: Any,
    num_iter: int | None = None,
    report_net: Net | None = None,
    report_interval: int | None = None,
    concurrent_substeps: bool | None = None,
    should_stop_blob: Any = None,
    only_once: bool | None = None,
    num_concurrent_instances: int | None = None,
    create_workspace: bool = False,
    run_every_ms: int | None = None,
) -> ExecutionStep:
    """A step of a net, a step, or a list of either. By default it runs once."""
    if should_stop_blob is not None and num_iter is not None:
        raise BadValue("execution_step: give should_stop_blob or num_iter, not both")
    step = ExecutionStep(default_name)
    settings: dict[Any, Any] = {
        step.SetIter: 1 if should_stop_blob is None and num_iter is None else num_iter,
        step.SetShouldStopBlob: should_stop_blob,
        step.SetOnlyOnce: only_once,
        step.SetConcurrentSubsteps: concurrent_substeps,
        step.SetNumConcurrentInstances: num_concurrent_instances,
        step.SetCreateWorkspace: create_workspace or None,
        step.RunEveryMillis: run_every_ms or None,
    }
    for setter, value in settings.items():
        if value is not None:
            setter(value)
    if report_net is not None:
        step.SetReportNet(report_net, report_interval or 0)
    is_one = isinstance(steps_or_nets, Net | ExecutionStep) or hasattr(steps_or_nets, "as_step")
    parts = [steps_or_nets] if is_one else steps_or_nets
    if not isinstance(parts, list | tuple):
        raise BadValue("execution_step: steps_or_nets must be a net, a step or a list of them")
    are_nets = all(isinstance(part, Net) for part in parts)
    for part in parts:
        step.AddNet(part) if are_nets else step.AddSubstep(to_execution_step(part))
    return step


def to_execution_step(step_or_nets: Any, default_name: str | None = None) -> ExecutionStep:
    if isinstance(step_or_nets, ExecutionStep):
        return step_or_nets
    if hasattr(type(step_or_nets), "as_step"):  # A `NetBuilder`.
        step: ExecutionStep = step_or_nets.as_step()
        return step
    return execution_step(default_name or "", step_or_nets)


def scoped_execution_step(name: str, *args: Any, **kwargs: Any) -> ExecutionStep:
    return execution_step(name and ScopedName(name), *args, **kwargs)
