"""References to blobs, and the operators that read and write them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from demitasse.caffe2.building.scopes import CurrentDeviceScope, CurrentNameScope
from demitasse.caffe2.building.spelling import add_arguments
from demitasse.caffe2.proto import caffe2_pb2
from demitasse.caffe2.runtime import functions, immediate, subnets
from demitasse.caffe2.runtime.errors import WHAT_IS_MISSING, BrokenRule
from demitasse.caffe2.runtime.schema import schemas, unknown
from demitasse.errors import BadType


class BlobReference:
    """A blob's full name, and the net that it is from. It is equal to that name."""

    def __init__(self, name: Any, net: Any = None) -> None:
        self._name = name.decode() if isinstance(name, bytes) else str(name)
        self._from_net = net
        self.meta: dict[Any, Any] = {}

    def __hash__(self) -> int:
        return hash(self._name)

    def __eq__(self, other: object) -> bool:
        is_name = isinstance(other, str | bytes | BlobReference)
        return is_name and self._name == BlobReference(other)._name

    def __str__(self) -> str:
        return self._name

    def __repr__(self) -> str:
        return f'BlobReference("{self._name}")'

    def __add__(self, suffix: str) -> BlobReference:
        return BlobReference(self._name + suffix, self._from_net)

    def __radd__(self, prefix: str) -> BlobReference:
        return BlobReference(prefix + self._name, self._from_net)

    def Net(self) -> Any:
        return self._from_net

    def GetNameScope(self) -> str:
        return self._name[: self._name.rfind("/") + 1]

    def GetUnscopedName(self) -> str:
        return self._name.rpartition("/")[2]

    def __getattr__(self, kind: str) -> Callable[..., Any]:
        """`blob.Add(other)` is `net.Add([blob, other])`."""
        require_operator(kind)
        if self._from_net is None:
            raise AttributeError(f"{self!r} is from no net, so {kind} cannot be added to one")

        def add(inputs: Any = None, *more: Any, **arguments: Any) -> Any:
            others = [] if inputs is None else listed(inputs)
            return getattr(self._from_net, kind)([self, *others], *more, **arguments)

        return add


def require_operator(kind: str) -> None:
    """For `__getattr__`."""
    if kind.startswith("_"):
        raise AttributeError(kind)
    if kind not in schemas():
        text = f"Method {kind} is not a registered operator: no {unknown(kind)}"
        raise AttributeError(f"{text}; {WHAT_IS_MISSING}")


def IsOperator(op_type: str) -> bool:
    return op_type in schemas()


def ScopedName(name: str | bytes) -> str:
    return CurrentNameScope() + (name.decode() if isinstance(name, bytes) else name)


def ScopedBlobReference(name: str | bytes, net: Any = None) -> BlobReference:
    return BlobReference(ScopedName(name), net)


def listed(blobs: Any) -> list[Any]:
    return [blobs] if isinstance(blobs, str | bytes | BlobReference) else list(blobs)


def references(blobs: Any, net: Any = None) -> list[BlobReference]:
    """From one blob or a list. Strings get the current name scope."""
    if not isinstance(blobs, Iterable | BlobReference):
        raise BadType(f"blobs are given by name or by reference, not as a {type(blobs).__name__}")
    for blob in (found := listed(blobs)):
        if not isinstance(blob, str | bytes | BlobReference):
            raise BadType(
                f"a blob is given by name or by reference, not as a {type(blob).__name__}"
            )
    return [x if isinstance(x, BlobReference) else ScopedBlobReference(x, net) for x in found]


def DeviceOption(
    device_type: int,
    device_id: int = 0,
    random_seed: int | None = None,
    node_name: str | None = None,
    numa_node_id: int | None = None,
    extra_info: Iterable[str] | None = None,
) -> Any:
    return caffe2_pb2.DeviceOption(
        device_type=device_type,
        device_id=device_id,
        random_seed=random_seed,
        node_name=node_name,
        numa_node_id=numa_node_id,
        extra_info=extra_info,
    )


def CreateOperator(
    operator_type: str,
    inputs: Any,
    outputs: Any,
    name: str = "",
    control_input: Any = None,
    device_option: Any = None,
    arg: Iterable[Any] | None = None,
    engine: str | None = None,
    debug_info: str | None = None,
    **kwargs: Any,
) -> Any:
    """An `OperatorDef`. Other keywords become its arguments, unless they are None."""
    op = caffe2_pb2.OperatorDef(
        type=operator_type,
        name=name,
        input=map(str, references(inputs)),
        output=map(str, references(outputs)),
        control_input=map(str, references(control_input or [])),
        device_option=CurrentDeviceScope() if device_option is None else device_option,
        engine=engine,
        debug_info=debug_info,
        arg=arg,
    )
    if (seed := kwargs.pop("random_seed", None)) is not None:
        op.device_option.random_seed = int(seed)
    add_arguments(op, kwargs)
    if immediate.IsImmediate():
        immediate.RunOperatorImmediate(op)
    return op


def python_token(f: Any, grad_f: Any, python_func_type: Any, pass_workspace: bool) -> str:
    if python_func_type is not None:
        both = python_func_type(f)
        f, grad_f = both.forward, both.backward
    return functions.token_for(f, grad_f, bool(pass_workspace))


def CreatePythonOperator(
    f: Any,
    inputs: Any,
    outputs: Any,
    grad_f: Any = None,
    pass_workspace: bool = False,
    python_func_type: Any = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """The `OperatorDef` that `Net.Python` would add."""
    token = python_token(f, grad_f, python_func_type, pass_workspace)
    return CreateOperator("Python", inputs, outputs, *args, token=token, **kwargs)


def step_nets(op: Any) -> list[Any]:
    return [each.n for each in op.arg if each.name.endswith("step_net") and each.HasField("n")]


def rename_blobs(op: Any, names: Mapping[Any, Any]) -> None:
    """A step net names the operator's inputs, and its links and aliases name those and outputs.

    The bodies of `If` and `While` name the outer blobs themselves.
    """
    outer = {name: str(names[name]) for name in [*op.input, *op.output] if name in names}
    for blobs in op.input, op.output, op.control_input:
        blobs[:] = [str(names.get(name, name)) for name in blobs]
    for net in subnets.held_nets(op) if op.type in ("If", "While") else ():
        for blobs in net.external_input, net.external_output:
            blobs[:] = [str(names.get(name, name)) for name in blobs]
        for each in net.op:
            rename_blobs(each, names)
    for net in step_nets(op):
        net.external_input[:] = [outer.get(name, name) for name in net.external_input]
        for each in net.op:
            rename_blobs(each, outer)
    encoded = {old.encode(): new.encode() for old, new in outer.items()}
    for each in op.arg:
        if each.name in ("link_external", "alias_dst"):
            each.strings[:] = [encoded.get(name, name) for name in each.strings]


class Numbering:
    """Finds names that are free. It goes on from the last number, so none may be freed."""

    def __init__(self, style: str = "{}_{}", first: int = 1) -> None:
        self._style, self._first = style, first
        self._numbers: dict[tuple[str, str], int] = {}

    def unused(self, base: str, is_taken: Callable[[str], bool], end: str = "") -> str:
        """`base`, or else the first numbered form of it that is free; and then `end`."""
        if not is_taken(base + end):
            self._numbers.pop((base, end), None)
            return base + end
        number = self._numbers.get((base, end), self._first)
        while is_taken(name := self._style.format(base, number) + end):
            number += 1
        self._numbers[base, end] = number
        return name


def require(condition: object, message: str) -> None:
    if not condition:
        raise BrokenRule(message)
