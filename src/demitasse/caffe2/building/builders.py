"""`NetBuilder`, and the blocks within one.

A block is a step of the plan that the builder makes, or else the body of a control operator.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, ClassVar

from demitasse.caffe2.building.contexts import Managed
from demitasse.caffe2.building.control import add_if_op, add_while_op
from demitasse.caffe2.building.net import Net
from demitasse.caffe2.building.plans import ExecutionStep, execution_step
from demitasse.caffe2.building.references import BlobReference, references, require
from demitasse.caffe2.proto import caffe2_pb2

_ONE_NET = "a single net has no steps: use IfNet and WhileNet in it, and not If, loop or stop"


class NetBuilder(Managed):
    """Collects nets and blocks in order. With `_use_control_ops`, it makes a single net.

    The bodies of control operators may write the blobs of `initial_scope`.
    """

    #: Whether its step ends after one round, even if nothing has stopped it.
    _runs_once: ClassVar[bool] = False

    def __init__(
        self,
        name: str | None = None,
        initial_scope: Iterable[Any] | None = None,
        *,
        _fullname: str | None = None,
        _use_control_ops: bool = False,
    ) -> None:
        self._parent: NetBuilder | None = NetBuilder.current(required=False)
        parts = [self._parent and self._parent.name, name]
        self.name: str = _fullname or "/".join(filter(None, parts))
        self._initial, self._is_one_net = set(map(str, initial_scope or ())), _use_control_ops
        self._children: list[Any] = []
        self._net: Net | None = None
        self._stop: BlobReference | None = None
        self._is_frozen = False
        #: The `IfNet` that an `Else` would belong to.
        self._open_if: IfNet | None = None

    def __str__(self) -> str:
        return self.name or "an unnamed NetBuilder"

    def add(self, child: Any) -> Any:
        """A net, a step or another builder, to run after those so far."""
        require(not self._is_frozen, f"{self} is finished, so cannot change")
        require(not self._is_one_net or isinstance(child, Net), _ONE_NET)
        if self._is_one_net:
            self.current_net().AppendNet(child)
        else:
            self._children.append(child)
            self._net = None
        return child

    def current_net(self, name: str | None = None) -> Net:
        """The net that operators go to. A name starts a new one."""
        require(not self._is_frozen, f"{self} is finished, so cannot change")
        if self._net is None or (name is not None and not self._is_one_net):
            self._net = Net("/".join(filter(None, [self.name, name])) or "net")
            self._children.append(self._net)
        return self._net

    def visible(self) -> set[str]:
        nets = [child for child in self._children if isinstance(child, Net)]
        outer = self._parent.visible() if self._parent else ()
        return self._initial.union(outer, *(net.UsedBlobNames() for net in nets))

    def stop_blob(self) -> BlobReference:
        """Its step ends after the net that makes this true. Each round starts with it false."""
        require(not self._is_one_net, _ONE_NET)
        if self._stop is None:
            net = self.current_net()
            if self._children[0] is not net:
                self._children.insert(0, net := Net(f"{self.name}/stop"))
            self._stop = net.Const(False, BlobReference(f"{net.Name()}/stop_blob"))
        return self._stop

    def stop_if(self, blob: Any) -> None:
        self.current_net().Copy([blob], self.stop_blob())
        self._net = None

    def freeze(self) -> None:
        self._is_frozen = True

    def get(self) -> list[Any]:
        self.freeze()
        return self._children

    def as_step(self) -> ExecutionStep:
        """With a stop blob, it repeats until that is true."""
        once = True if self._runs_once and self._stop is not None else None
        return execution_step(self.name, self.get(), should_stop_blob=self._stop, only_once=once)

    def _finish(self) -> None:
        self.freeze()
        if self._parent is not None:
            self._parent.add(self)


class _Block(NetBuilder):
    _runs_once = True

    def __init__(self, name: str | None = None, is_one_net: bool = False) -> None:
        self._outer: NetBuilder = NetBuilder.current()
        super().__init__(name, _use_control_ops=is_one_net)


class StopGuard(_Block):
    def __init__(self, has_stopped_blob: Any = None, name: str | None = None) -> None:
        super().__init__(name)
        self._has_stopped = self._outer.current_net().Const(True, has_stopped_blob)

    def has_stopped(self) -> Any:
        """A blob: whether the block was stopped before its end."""
        return self._has_stopped

    def _finish(self) -> None:
        self.current_net().Const(False, self._has_stopped)
        super()._finish()


class Loop(_Block):
    _runs_once = False

    def __init__(self, iters: Any = None, name: str | None = None) -> None:
        super().__init__(name)
        self._turn: Any = None
        if iters is not None:
            before, net = self._outer.current_net(), self.current_net()
            self._turn, self._one = before.Const(0, dtype="int64"), before.Const(1, dtype="int64")
            if isinstance(iters, str | BlobReference):
                count = net.Cast([iters], 1, to=caffe2_pb2.TensorProto.INT64)
            else:
                count = before.Const(iters, dtype="int64")
            self.stop_if(net.GE([self._turn, count]))

    def iter(self) -> Any:
        """A blob with the number of the turn, from 0."""
        require(self._turn is not None, "only a loop of so many turns counts them")
        return self._turn

    def _finish(self) -> None:
        require(self._stop is not None, "a loop with no number of turns needs stop or stop_if")
        if self._turn is not None:
            self.current_net().Add([self._turn, self._one], self._turn)
        super()._finish()


class If(_Block):
    """One of a chain of blocks, of which only the first whose condition is true runs."""

    def __init__(self, cond: Any, name: str | None = None, has_run: Any = None) -> None:
        super().__init__(name)
        self._has_run = has_run or self._outer.current_net().Const(False)
        net = self.current_net()
        self.stop_if(self._has_run if cond is None else net.Or([self._has_run, net.Not([cond])]))
        self.current_net().Const(True, self._has_run)

    def Elif(self, cond: Any, name: str | None = None) -> If:
        return If(cond, name, self._has_run)

    def Else(self, name: str | None = None) -> If:
        return If(None, name, self._has_run)


class Setup(_Block):
    """A block that is no part of its builder's step. A task finds it among the nets' attributes."""

    def __init__(self, kind: str, name: str | None = None, interval_ms: int | None = None) -> None:
        super().__init__(name)
        self._interval, holder = interval_ms, self._outer
        while isinstance(holder, _Body):
            holder = holder._outer
        holder.current_net().add_attribute(kind, self)

    def as_step(self) -> ExecutionStep:
        step = super().as_step()
        if self._interval is not None:
            step.RunEveryMillis(self._interval)
        return step

    def _finish(self) -> None:
        self.freeze()


class _Body(_Block):
    def __init__(self, name: str | None = None) -> None:
        super().__init__(name, is_one_net=True)
        self._body = self.current_net()


class IfNet(_Body):
    def __init__(self, cond: Any, name: str | None = None) -> None:
        super().__init__(name)
        (self._condition,) = references(cond)

    def _finish(self) -> None:
        self.freeze()
        self._owner, self._visible = self._outer.current_net(), self._outer.visible()
        self._start = len(self._owner.Proto().op)
        add_if_op(self._owner, self._condition, self._visible, self._body)
        self._end, self._outer._open_if = len(self._owner.Proto().op), self

    def is_last(self) -> bool:
        return self._outer._net is self._owner and len(self._owner.Proto().op) == self._end

    def redo(self, otherwise: Net) -> None:
        del self._owner.Proto().op[self._start :]
        add_if_op(self._owner, self._condition, self._visible, self._body, otherwise)


class Else(_Body):
    def __init__(self, name: str | None = None) -> None:
        super().__init__(name)
        self._if: Any = self._outer._open_if
        require(self._if and self._if.is_last(), "Else must come right after an IfNet block")

    def _finish(self) -> None:
        self.freeze()
        self._if.redo(self._body)
        self._outer._open_if = None


class WhileNet(_Body):
    def __init__(self, name: str | None = None) -> None:
        super().__init__(name)
        self.test: Any = None

    def _finish(self) -> None:
        self.freeze()
        require(self.test is not None, "a WhileNet block needs a Condition block")
        (condition,), outer = self.test.Proto().op[-1].output, self._outer
        add_while_op(
            outer.current_net(), BlobReference(condition), outer.visible(), self._body, self.test
        )


class Condition(_Body):
    def _finish(self) -> None:
        self.freeze()
        loop: Any = self._outer
        is_in_place = isinstance(loop, WhileNet) and loop.test is None
        require(is_in_place, "a Condition block goes in a WhileNet block, which has only one")
        ops = self._body.Proto().op
        require(ops and len(ops[-1].output) == 1, "a Condition ends with an operator of one output")
        loop.test = self._body
