"""`Backward`: the notation in which a schema says what operators make its gradient."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from demitasse.caffe2.proto import caffe2_pb2
from demitasse.caffe2.runtime import tensors
from demitasse.caffe2.runtime.arguments import converted, make_argument, value_of
from demitasse.caffe2.runtime.errors import WHAT_IS_MISSING, NetError
from demitasse.caffe2.runtime.schema import Ports, Schema, schemas, unknown
from demitasse.errors import BadValue, Error
from demitasse.ir.dtypes import is_float

#: The schemas' names for blobs that hold places or sizes, or that count only by their shape.
_DISCRETE = frozenset({
    "axis", "clock", "count", "ends", "flat_indices", "ids", "indices", "lengths", "like", "limits",
    "mask", "new_shape", "old_shape", "places", "sizes", "starts", "tiles",
})  # fmt: skip


def _discrete(ports: Ports, count: int) -> set[int]:
    return {n for name in _DISCRETE.intersection(ports.names) for n in ports.numbers(name, count)}


class GradientSlice(NamedTuple):
    """A sparse gradient: a row of `values` for each of `indices`."""

    indices: Any
    values: Any


class Demand:
    """What the backward pass of a net tells a rule. This base is for an operator on its own."""

    def wants(self, name: str) -> bool:
        """Whether an input needs a gradient that Caffe2 leaves out, as of labels and weights."""
        return False

    def counts(self, name: str, given: Sequence[Any]) -> bool:
        """Whether the gradient that is named for an output may be other than zeros.

        Caffe2's checkers name one for every output, and make only those that its rule reads.
        """
        return None in given

    def kept(self, name: str) -> str:
        """A blob that holds an input as it was before the operator overwrote it."""
        raise BadValue(
            f"its gradient needs the blob {name!r}, which it overwrites in place "
            "(AddGradientOperators would keep a copy)"
        )


class _Given(str):
    """The name of an output's gradient. In place, an input's gradient may have the same."""


class Backward:
    """Blobs go by the names in the forward schema. `d` before a name means its gradient."""

    def __init__(self, schema: Schema, op: Any, given: Sequence[Any], demand: Demand) -> None:
        self.schema, self.op, self.given, self._demand = schema, op, given, demand
        #: The operator is differentiated on its own, and not as part of a net.
        self.is_alone = type(demand) is Demand
        self.ops: list[Any] = []
        #: For each input, the name of its gradient, a `GradientSlice`, or None.
        self.found: list[Any] = [None] * len(op.input)
        #: The numbers of the outputs whose gradients the rule has yet to read.
        self.unread = {
            number
            for number, name in enumerate(op.output)
            if given[1:2] and given[number] is not None and demand.counts(name, given)
            if number not in _discrete(schema.outputs, len(op.output))
        }
        self._written, self._made = set(op.output), set[str]()
        self._firsts = {name: number for number, name in reversed(list(enumerate(op.input)))}

    def argument(self, name: str, default: Any = None) -> Any:
        return next((value_of(each) for each in self.op.arg if each.name == name), default)

    def has(self, name: str) -> bool:
        return bool(self.schema.inputs.numbers(name, len(self.op.input)))

    def wants(self, name: str) -> bool:
        """Whether to make the gradient of an input that Caffe2 gives none."""
        return any(map(self.wants_number, self.schema.inputs.numbers(name, len(self.op.input))))

    def wants_number(self, number: int) -> bool:
        return self._demand.wants(self.op.input[number])

    def input(self, number: int, shape_only: bool = False) -> str:
        name: str = self.op.input[number]
        return self._demand.kept(name) if name in self._written and not shape_only else name

    def output_gradient(self, number: int = 0) -> str:
        if (grad := self.given[number]) is None or isinstance(grad, tuple):
            kind = "none" if grad is None else "a sparse one (EnsureDense would convert that)"
            raise BadValue(f"{self.op.output[number]!r} needs a dense gradient, but has {kind}")
        self.unread.discard(number)
        return _Given(grad)

    def input_gradient(self, number: int = 0) -> str:
        """Name the gradient of an input. A blob that is several inputs has one for each."""
        name = self.op.input[number]
        is_repeated = self._firsts[name] < number
        grad = self.found[number] = f"{name}_grad" + f"_{number}" * is_repeated
        return str(grad)

    def blobs(self, names: str, shapes_only: str = "") -> list[str]:
        """Optional blobs that the operator lacks are left out."""
        inputs, outputs, op, found = self.schema.inputs, self.schema.outputs, self.op, []
        for name in names.split():
            if name in inputs.names:
                numbers = inputs.numbers(name, len(op.input))
                found += [self.input(each, name in shapes_only.split()) for each in numbers]
            elif name in outputs.names:
                found += [op.output[each] for each in outputs.numbers(name, len(op.output))]
            elif name[1:] in outputs.names:
                found += map(self.output_gradient, outputs.numbers(name[1:], len(op.output)))
            else:
                found += map(self.input_gradient, inputs.numbers(name[1:], len(op.input)))
        return found

    def _intact(self, name: str) -> str:
        """The blob, or if it is an output's gradient that has been overwritten, an earlier copy."""
        if not isinstance(name, _Given) or name not in self._made:
            return name
        if (copy := f"_{name}_given") not in self._made:
            self.emit("Copy", [str(name)], [copy], inherits=False)
            self.ops.insert(0, self.ops.pop())
        return copy

    def emit(
        self,
        kind: str,
        inputs: str | Iterable[str],
        outputs: str | Iterable[str],
        *,
        inherits: bool = True,
        shapes_only: str = "",
        **arguments: Any,
    ) -> None:
        """Add an operator. If it `inherits`, it has the forward arguments besides those given."""
        read = self.blobs(inputs, shapes_only) if isinstance(inputs, str) else inputs
        op = caffe2_pb2.OperatorDef(type=kind, name="", is_gradient_op=True)
        op.input.extend(list(map(self._intact, read)))
        op.output.extend(self.blobs(outputs) if isinstance(outputs, str) else outputs)
        self._made.update(op.output)
        op.arg.extend(make_argument(name, value) for name, value in arguments.items())
        op.arg.extend(each for each in self.op.arg if inherits and each.name not in arguments)
        if self.op.HasField("device_option"):
            op.device_option.CopyFrom(self.op.device_option)
        if self.op.HasField("engine"):
            op.engine = self.op.engine
        self.ops.append(op)

    def step(self, kind: str, *inputs: str, into: str = "", **arguments: Any) -> str:
        """Add an operator of a formula, on blobs by their own names. Gives its result's name."""
        result = into or f"_{self.op.output[0]}_grad_step_{len(self._made)}"
        outputs = [result, f"_{result}_dims"] if kind in ("Reshape", "Concat") else [result]
        self.emit(kind, inputs, outputs, inherits=False, **arguments)
        return result

    def filled(self, like: str, value: float) -> str:
        """A blob of the shape and of the floating dtype of another."""
        return self.step("Scale", self.step("Pow", like, exponent=0.0), scale=float(value))

    def give(self, name: str, elements: str) -> None:
        """The gradient of an input is a blob's elements, in the shape of that input."""
        self.step("ResizeLike", elements, *self.blobs(name), into=self.blobs(f"d{name}")[0])


def through(kind: str, inputs: str, outputs: str = "dx", **more: Any) -> Callable[[Backward], None]:
    """The gradient that is one operator."""
    return lambda backward: backward.emit(kind, inputs, outputs, **more)


def stops(backward: Backward) -> None:
    """The outputs do not change smoothly with the inputs, so no gradient passes."""
    backward.unread.clear()


def lacks(names: str) -> Callable[[Backward], None]:
    """As `stops`, but the outputs do change smoothly with some inputs, which get no gradient."""

    def rule(backward: Backward) -> None:
        if wanted := [name for name in names.split() if backward.wants(name)]:
            raise BadValue(
                f"it has no gradient for {' and '.join(wanted)}; StopGradient before it would say "
                "that none is needed"
            )
        stops(backward)

    return rule


def passes(backward: Backward) -> None:
    """Every input has the gradient of the output."""
    backward.found = [backward.given[0]] * len(backward.found)


def by_name(backward: Backward) -> None:
    """The operator named after this one, whose schema names the blobs that it takes and gives."""
    if (schema := schemas().get(f"{backward.op.type}Gradient")) is None:
        text = "it has no gradient; StopGradient after it would say that none is needed"
        raise BadValue(f"{text}; {WHAT_IS_MISSING}")
    inputs, outputs = (" ".join(ports.names) for ports in (schema.inputs, schema.outputs))
    backward.emit(schema.name, inputs, outputs, shapes_only=schema.shapes_only)


def smooth_blobs(op: Any) -> tuple[Sequence[str], Sequence[str]]:
    """The inputs and the outputs of an operator between which a gradient may pass."""
    if (schema := schemas().get(op.type)) is None or not schema.is_builtin:
        return op.input, op.output
    targets = [converted("to", "Any", value_of(x)) for x in op.arg if x.name == "to"]
    rounds = op.type == "Cast" and not all(is_float(tensors.dtype_for(x, "to")) for x in targets)
    if rounds or schema.gradient is stops:
        return (), ()

    def smooth(ports: Ports, blobs: Sequence[str]) -> list[str]:
        flat = _discrete(ports, len(blobs))
        return [blob for number, blob in enumerate(blobs) if number not in flat]

    return smooth(schema.inputs, op.input), smooth(schema.outputs, op.output)


def gradient_of(
    op: Any, given: Sequence[Any], demand: Demand | None = None
) -> tuple[list[Any], list[Any]]:
    """The operators of a gradient, and each input's gradient among their outputs."""
    if (schema := schemas().get(op.type)) is None:
        text = f"there is no operator {unknown(op.type)} to take the gradient of"
        raise NetError(f"{text}; {WHAT_IS_MISSING}")
    backward = Backward(schema, op, given, demand or Demand())
    try:
        schema.check_arity(op)
        if op.input:
            (schema.gradient or by_name)(backward)
            if backward.unread:
                raise BadValue(
                    f"a loss depends on {op.output[min(backward.unread)]!r}, through which it has "
                    "no gradient; StopGradient after it would say that none is needed"
                )
    except Error as error:
        blobs = f"from {', '.join(op.input)} to {', '.join(op.output)}"
        raise NetError(f"cannot differentiate {op.type}, {blobs}: {error}") from None
    return backward.ops, backward.found
