"""From a list of operators to those of its gradient.

A name may be written many times, and each writing is a *version* of it. The operators are visited
in reverse. A version's gradient is collected from its readers, and summed at the first of them.

The gradients of labels, weights of sums and the like are *optional*: most nets have no use for
them. One is made where its absence would leave another gradient short, or a wanted blob with none.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

from demitasse.caffe2.building.control_gradients import BodyGradient, Taped, taped
from demitasse.caffe2.building.gradient_blobs import GradientBlobs
from demitasse.caffe2.building.references import BlobReference, CreateOperator, step_nets
from demitasse.caffe2.building.versions import Version, Versions
from demitasse.caffe2.proto import caffe2_pb2
from demitasse.caffe2.runtime import subnets
from demitasse.caffe2.runtime.backward import Demand, GradientSlice, gradient_of, smooth_blobs
from demitasse.caffe2.runtime.errors import NetError
from demitasse.errors import BadType, BadValue


class NoGradient(NetError, KeyError):
    """A blob is not among those that have a gradient."""


class Gradients(dict[BlobReference, Any]):
    """The gradient of each blob that has one: a blob, or a `GradientSlice`."""

    def __missing__(self, name: Any) -> Any:
        raise NoGradient(
            f"{name} has no gradient. If a loss depends on it as on labels or on the weights of a "
            "sum, list it in the argument wanted of AddGradientOperators"
        )


class GradientRegistry:
    gradient_registry_: ClassVar[dict[str, Callable[..., Any]]] = {}

    @classmethod
    def RegisterGradient(cls, op_type: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
        """Decorates a function from an operator and its outputs' gradients to the gradient's
        operators and the inputs' gradients. It takes the place of any rule in the schema."""

        def register(function: Callable[..., Any]) -> Callable[..., Any]:
            cls.gradient_registry_[op_type] = function
            return function

        return register

    @classmethod
    def GetGradientForOp(
        cls, op: Any, g_output: Sequence[Any], demand: Demand | None = None
    ) -> tuple[list[Any], list[Any]]:
        if len(g_output) != len(op.output):
            raise NetError(f"{op.type} has {len(op.output)} outputs, but {len(g_output)} gradients")
        rule = cls.gradient_registry_.get(op.type)
        ops, grads = rule(op, g_output) if rule else gradient_of(op, g_output, demand)
        return [] if ops is None else list(ops) if isinstance(ops, Iterable) else [ops], list(grads)

    @classmethod
    def GetBackwardPass(cls, operators: Any, ys: Any, ys_generate_gradient: bool = False) -> Any:
        return IR(operators).GetBackwardPass(ys)


class _Term(NamedTuple):
    """One reader's share of a gradient."""

    grad: Any
    #: That of the reader, or None for a gradient that the caller gave.
    device: Any


def _names(grad: Any) -> list[str]:
    return [] if grad is None else list(map(str, grad)) if isinstance(grad, tuple) else [str(grad)]


def _plain(grad: Any) -> Any:
    return grad and (GradientSlice(*_names(grad)) if isinstance(grad, tuple) else str(grad))


class IR(Versions):
    IS_AUTO_GEN_SUM_OPS_TAG = "is_auto_gen_sum_ops"
    ONLY_KEEP_IS_AUTO_GEN_SUM_OPS_TAG = "only_keep_is_auto_gen_sum_ops_tag"
    AUTOGEN_GRAD_SUFFIX = "_autogen_grad"

    def __init__(self, operators: Iterable[Any]) -> None:
        super().__init__(operators)
        read_anywhere = {name for name, _ in self.first_reader}
        for op in self.operators:
            if op.type == "StopGradient" and not read_anywhere.issuperset(op.output):
                raise BadValue(
                    f"nothing reads {op.output[0]!r}, the output of StopGradient, so it stops no "
                    "gradient: use that blob, or give the input as the output too"
                )

    def GetBackwardPass(self, ys: Any) -> tuple[list[Any], Gradients]:
        """`ys` lists the losses, or maps each to its gradient or to None for ones."""
        sweep = _swept(self, ys, (), may_copy=False)
        return sweep.ops, sweep.gradients()


def differentiate(
    operators: Any, ys: Any, wanted: Iterable[Any], skip: int = 0
) -> tuple[list[Any], Gradients]:
    """As `GetBackwardPass`, for a net's own list of operators. Into that go copies of the blobs
    that are overwritten though the gradient reads them."""
    forward = IR(operators[skip:])
    sweep = _swept(forward, ys, set(map(str, wanted)), may_copy=True)
    sweep.revise(operators)
    return sweep.ops, sweep.gradients()


def _of_body(
    operators: Any, seeds: Mapping[str, str], wanted: Collection[str], prefix: str
) -> BodyGradient:
    forward = Versions(operators)
    sweep = _swept(forward, seeds, wanted, may_copy=True, prefix=prefix)
    found, following = sweep.initial_gradients(), _following(forward, set(), wanted)
    sweep.revise(operators)
    return BodyGradient(sweep.ops, found, {x[0] for x in following & forward.latest.items()})


def _swept(
    forward: Versions, ys: Any, wanted: Collection[str], may_copy: bool, prefix: str = ""
) -> _Sweep:
    """Sweep again, with more optional gradients, until none that counts is left out."""
    if not isinstance(ys, Mapping | list | tuple):
        raise BadType(f"the losses are a list or a dict, not a {type(ys).__name__}")
    needed = _following(forward, set(), wanted)
    while True:
        sweep = _Sweep(forward, needed, may_copy, prefix)
        for name, grad in ys.items() if isinstance(ys, Mapping) else dict.fromkeys(ys).items():
            sweep.seed(str(name), grad)
        for number in reversed(range(len(forward.operators))):
            sweep.visit(number)
        if not sweep.left_out:
            return sweep
        needed = _following(forward, needed | sweep.reached, wanted)
        if needed.isdisjoint(sweep.left_out):
            return sweep


def _following(forward: Versions, sources: set[Version], names: Collection[str]) -> set[Version]:
    """Some versions, all those of some names, and those that may change smoothly with any."""
    found = set(sources)
    for op, (read, written) in zip(forward.operators, forward.versions, strict=True):
        found.update(version for version in read.items() if version[0] in names)
        if found.isdisjoint(read.items()):
            continue
        has_own_rule = op.type in GradientRegistry.gradient_registry_
        inputs, outputs = (op.input, op.output) if has_own_rule else smooth_blobs(op)
        if any((name, read[name]) in found for name in inputs):
            found.update((name, written[name]) for name in outputs)
    return found


class _Sweep(Demand):
    def __init__(
        self, forward: Versions, needed: set[Version], may_copy: bool, prefix: str
    ) -> None:
        """The names of the blobs that it adds to the forward operators start with `prefix`."""
        self._prefix = prefix
        self.forward, self._needed, self._may_copy = forward, needed, may_copy
        self.ops: list[Any] = []
        #: The versions that have a gradient, and those whose optional one was not made.
        self.reached: set[Version] = set()
        self.left_out: set[Version] = set()
        #: For a version that is overwritten, the operator that is to keep it.
        self.copies: dict[Version, Any] = {}
        #: By their places, the control operators that are to keep a tape.
        self._taped: dict[int, Taped] = {}
        #: Each name's gradient, and how many operators it takes to make that.
        self._result: dict[str, tuple[Any, int]] = {}
        #: The shares of each version whose writer is still to be visited.
        self._terms: dict[Version, list[_Term]] = defaultdict(list)
        self._blobs = GradientBlobs(forward.latest)
        #: The versions that have a gradient from anything but `ZeroGradient`.
        self._nonzero: set[Version] = set()
        self._kept: set[str] = set()
        #: The place of the operator that is being visited.
        self._number = 0

    def gradients(self) -> Gradients:
        """But for those of blobs in between whose gradient's blob has been used again."""
        ends = {name: number for number, op in enumerate(self.ops) for name in op.output}
        found = Gradients()
        for name, (grad, count) in self._result.items():
            if all(ends.get(each, -1) < count for each in _names(grad)):
                blobs = list(map(BlobReference, _names(grad)))
                found[BlobReference(name)] = GradientSlice(*blobs) if blobs[1:] else blobs[0]
        return found

    def initial_gradients(self) -> dict[str, str]:
        """Those of the values that blobs have before the first operator, made dense."""
        found = {}
        for version, terms in self._terms.items():
            for grad, _ in terms:
                if isinstance(grad, tuple):
                    self._number = self.forward.first_reader[version]
                    grad = self._dense(grad, self._like(version), self.ops)
                found[version[0]] = grad
        return found

    def revise(self, operators: Any) -> None:
        """Add the copies and the tapes to a list that ends with the forward operators."""
        first = len(operators) - len(self.forward.operators)
        added = [(self.forward.overwriter[version], op) for version, op in self.copies.items()]
        for number, each in self._taped.items():
            operators[first + number].CopyFrom(each.forward)
            added.append((number, each.start))
        for number, op in sorted(added, key=lambda pair: pair[0], reverse=True):
            operators.insert(first + number, op)

    # What a rule may ask

    def wants(self, name: str) -> bool:
        version = name, self.forward.versions[self._number][0][name]
        if version not in self._needed:
            self.left_out.add(version)
        return version in self._needed

    def counts(self, name: str, given: Sequence[Any]) -> bool:
        return (name, self.forward.versions[self._number][1][name]) in self._nonzero

    def kept(self, name: str) -> str:
        op, read = self.forward.operators[self._number], self.forward.versions[self._number][0]
        if not self._may_copy or step_nets(op):
            return super().kept(name)
        return self._copy(op, (name, read[name]))

    def _copy(self, op: Any, version: Version) -> str:
        if version not in self.copies:
            name = self._blobs.free("{}_{}_version_{}".format(self._prefix, *version))
            self.copies[version] = caffe2_pb2.OperatorDef(
                type="Copy", input=version[:1], output=[name]
            )
            if op.HasField("device_option"):
                self.copies[version].device_option.CopyFrom(op.device_option)
            self._blobs.hold([name])
            self._kept.add(name)
        return str(self.copies[version].output[0])

    # Shares

    def _add(self, version: Version, term: _Term) -> None:
        self._terms[version].append(term)
        self._blobs.hold(_names(term.grad))
        self._result[version[0]] = term.grad, len(self.ops)
        self.reached.add(version)

    def _take(self, version: Version) -> list[_Term]:
        terms = self._terms.pop(version, [])
        self._blobs.release([x for term in terms for x in _names(term.grad)], f"{version[0]}_grad")
        return terms

    def seed(self, name: str, grad: Any) -> None:
        if grad is None:
            grad = name + IR.AUTOGEN_GRAD_SUFFIX
            self.ops.append(
                CreateOperator(
                    "ConstantFill", [BlobReference(name)], [BlobReference(grad)], value=1.0
                )
            )
        self._add(version := (name, self.forward.latest.get(name, 0)), _Term(_plain(grad), None))
        self._nonzero.add(version)

    def visit(self, number: int) -> None:
        op, (read, written) = self.forward.operators[number], self.forward.versions[number]
        found = {name: self._take((name, version)) for name, version in written.items()}
        given = [found[name][0].grad if found[name] else None for name in op.output]
        self._number, is_active = number, any(grad is not None for grad in given)
        for version in written.items():
            # In place, that is most likely a mistake in the order of the operators.
            is_unread = version not in self.forward.first_reader and not found[version[0]]
            is_update = version[0] in read and not subnets.is_control(op)
            if is_unread and is_update and version[0] in self._result:
                raise NetError(
                    f"{op.type} updates {version[0]!r}, but that version is overwritten unread, "
                    "and the blob's gradient is for a later one"
                )
        for name in written.keys() & read.keys():
            self._result.pop(name, None)
        if is_active or op.type == "ZeroGradient":
            self._differentiate(op, given, read, written)
        for version in read.items():
            if self.forward.first_reader[version] == number and len(self._terms[version]) > 1:
                self._accumulate(version)

    def _dense(self, grad: Any, like: str, ops: list[Any]) -> str:
        self._blobs.hold([name := self._blobs.free(f"{like}_grad_dense")])
        ops.append(caffe2_pb2.OperatorDef(type="SparseToDense", input=[*grad, like], output=[name]))
        return name

    def _through_tape(self, op: Any, given: list[Any]) -> tuple[list[Any], list[Any]]:
        ops: list[Any] = []
        seeds = {
            name: self._dense(grad, name, ops) if isinstance(grad, tuple) else grad
            for name, grad in zip(op.output, given, strict=True)
            if grad is not None
        }
        self._blobs.hold([tape := self._blobs.free(f"{self._prefix}_{next(iter(seeds))}_tape")])
        self._kept.add(tape)
        wanted = list(filter(self.wants, op.input))
        made = taped(self.forward.originals[self._number], seeds, wanted, tape, _of_body)
        if not made.inputs:
            return [], [None] * len(op.input)
        self._taped[self._number] = made
        made.gradient.output.extend(f"{name}_grad" for name in made.inputs)
        return [*ops, made.gradient], [f"{x}_grad" if x in made.inputs else None for x in op.input]

    def _differentiate(
        self, op: Any, given: list[Any], read: dict[str, int], written: dict[str, int]
    ) -> None:
        has_own_rule = op.type in GradientRegistry.gradient_registry_
        if self._may_copy and subnets.is_control(op) and not has_own_rule:
            ops, grads = self._through_tape(op, given)
        else:
            ops, grads = GradientRegistry.GetGradientForOp(op, given, self)
        if len(grads) != len(op.input):
            raise NetError(f"{op.type} has {len(op.input)} inputs, but {len(grads)} gradients")
        for version in read.items() if any(grads) else ():
            if self.forward.overwriter.get(version, self._number) < self._number:
                raise NetError(
                    f"cannot differentiate {op.type}: it reads {version[0]!r} after that has "
                    "changed under another name, through an Alias"
                )
        grads = self._with_versions(op, ops, list(map(_plain, grads)), given, read | written)
        self.ops += ops
        uses, writings = Counter(grads), defaultdict[str, list[tuple[int, int]]](list)
        for i, each in enumerate(ops):
            for j, name in enumerate(each.output):
                writings[name].append((i, j))
        passed_on = [not any(name in writings for name in _names(grad)) for grad in grads]
        # What is passed on is held first, so that nothing made here overwrites it.
        for place in sorted(range(len(grads)), key=lambda place: not passed_on[place]):
            if (grad := grads[place]) is None:
                continue
            if not passed_on[place]:
                usual, names = f"{op.input[place]}_grad", _names(grad)
                for n, name in enumerate(names):
                    if name in writings:
                        wanted = usual if name == f"{usual}_{place}" else name
                        names[n] = self._blobs.claim(ops, writings, name, uses[grad] > 1, wanted)
                grad = GradientSlice(*names) if isinstance(grad, tuple) else names[0]
            self._add(
                version := (op.input[place], read[op.input[place]]), _Term(grad, op.device_option)
            )
            if op.type != "ZeroGradient":
                self._nonzero.add(version)

    def _with_versions(
        self, op: Any, ops: list[Any], grads: list[Any], given: list[Any], versions: dict[str, int]
    ) -> list[Any]:
        """Have a gradient read copies of the forward blobs that no longer hold what they held."""
        known = {name for grad in given for name in _names(grad)}

        def current(name: str) -> str:
            if name in known or name in self._kept:
                return name
            if name not in versions:
                raise NetError(f"the gradient of {op.type} reads {name!r}, which nothing gives it")
            if (name, versions[name]) not in self.forward.overwriter:
                return name
            if not self._may_copy or step_nets(op):  # A step net has the blob's own name in it.
                later = self.forward.operators[self.forward.overwriter[name, versions[name]]]
                raise NetError(
                    f"the gradient of {op.type} needs version {versions[name]} of {name!r}, but a "
                    f"later {later.type} overwrites it"
                )
            return self._copy(op, (name, versions[name]))

        for each in ops:
            each.input[:] = list(map(current, each.input))
            known.update(each.output)
        return [
            GradientSlice(*map(current, grad))
            if isinstance(grad, tuple)
            else grad and current(grad)
            for grad in grads
        ]

    def _like(self, version: Version) -> str:
        """A blob of a version's shape."""
        if self._may_copy and version in self.forward.overwriter:
            return self._copy(self.forward.operators[self._number], version)
        return version[0]

    def _accumulate(self, version: Version) -> None:
        terms = self._take(version)
        name, grads = f"{version[0]}_grad", [term.grad for term in terms]
        devices = [term.device for term in terms if term.device is not None]
        first = len(self.ops)

        def emit(kind: str, inputs: Iterable[str], *outputs: str, **arguments: Any) -> str:
            read, written = (list(map(BlobReference, each)) for each in (inputs, outputs))
            self.ops.append(CreateOperator(kind, read, written, **arguments))
            return outputs[0]

        if all(isinstance(grad, tuple) for grad in grads):
            parts = zip(("indices", "values"), zip(*grads, strict=True), strict=True)
            joined = [
                emit("Concat", each, whole, f"{whole}_split", axis=0)
                for part, each in parts
                for whole in [self._blobs.free(f"{name}_{part}_concat")]
            ]
            total: Any = GradientSlice(*joined)
        else:
            for place, grad in enumerate(grads):
                if isinstance(grad, tuple):
                    dense = self._blobs.free(f"{name}_dense_{place}")
                    grads[place] = emit("SparseToDense", [*grad, self._like(version)], dense)
            out = self._blobs.free(name)
            total = emit("Sum", sorted(grads, key=out.__ne__), out)
        for op in self.ops[first:] if devices else ():
            op.device_option.CopyFrom(_for_sums(devices[0]))
        self._add(version, _Term(total, None))


def _for_sums(device: Any) -> Any:
    copy = caffe2_pb2.DeviceOption()
    copy.CopyFrom(device)
    if f"{IR.ONLY_KEEP_IS_AUTO_GEN_SUM_OPS_TAG}:1" in copy.extra_info:
        del copy.extra_info[:]
    copy.extra_info.append(f"{IR.IS_AUTO_GEN_SUM_OPS_TAG}:1")
    return copy
