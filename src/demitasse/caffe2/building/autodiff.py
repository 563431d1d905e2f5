"""From a list of operators to those of its gradient.

A name may be written many times, and each writing is a *version* of it. The operators are visited
in reverse. A version's gradient is collected from its readers, and summed at the first of them.
"""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

from demitasse.caffe2.building.references import BlobReference, CreateOperator
from demitasse.caffe2.proto import caffe2_pb2
from demitasse.caffe2.runtime.backward import GradientSlice, gradient_of
from demitasse.caffe2.runtime.errors import NetError
from demitasse.errors import BadType, BadValue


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
    def GetGradientForOp(cls, op: Any, g_output: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        if len(g_output) != len(op.output):
            raise NetError(f"{op.type} has {len(op.output)} outputs, but {len(g_output)} gradients")
        rule: Callable[..., Any] = cls.gradient_registry_.get(op.type) or gradient_of
        ops, grads = rule(op, g_output)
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


class IR:
    IS_AUTO_GEN_SUM_OPS_TAG = "is_auto_gen_sum_ops"
    ONLY_KEEP_IS_AUTO_GEN_SUM_OPS_TAG = "only_keep_is_auto_gen_sum_ops_tag"
    AUTOGEN_GRAD_SUFFIX = "_autogen_grad"

    def __init__(self, operators: Iterable[Any]) -> None:
        self.operators = list(operators)
        #: For each operator, the versions that it reads, and those that it writes.
        self.versions: list[tuple[dict[str, int], dict[str, int]]] = []
        self.latest: dict[str, int] = {}
        self.first_reader: dict[tuple[str, int], int] = {}
        for number, op in enumerate(self.operators):
            read = {name: self.latest.setdefault(name, 0) for name in op.input}
            written = {name: self.latest.get(name, -1) + 1 for name in op.output}
            for version in read.items():
                self.first_reader.setdefault(version, number)
            self.latest.update(written)
            self.versions.append((read, written))
        read_anywhere = {name for name, _ in self.first_reader}
        for op in self.operators:
            if op.type == "StopGradient" and not read_anywhere.issuperset(op.output):
                raise BadValue(
                    f"nothing reads {op.output[0]!r}, the output of StopGradient, so it stops no "
                    "gradient: use that blob, or give the input as the output too"
                )

    def GetBackwardPass(self, ys: Any) -> tuple[list[Any], dict[BlobReference, Any]]:
        """`ys` lists the losses, or maps each to its gradient or to None for ones."""
        if not isinstance(ys, Mapping | list | tuple):
            raise BadType(f"the losses are a list or a dict, not a {type(ys).__name__}")
        sweep = _Sweep(self)
        for name, grad in ys.items() if isinstance(ys, Mapping) else dict.fromkeys(ys).items():
            sweep.seed(str(name), grad)
        for number in reversed(range(len(self.operators))):
            sweep.visit(number)

        def reference(grad: Any) -> Any:
            names = list(map(BlobReference, _names(grad)))
            return GradientSlice(*names) if isinstance(grad, tuple) else names[0]

        return sweep.ops, {BlobReference(k): reference(g) for k, g in sweep.result.items()}


class _Sweep:
    def __init__(self, forward: IR) -> None:
        self.forward = forward
        self.ops: list[Any] = []
        self.result: dict[str, Any] = {}
        #: The shares of each version whose writer is still to be visited.
        self._terms: dict[tuple[str, int], list[_Term]] = defaultdict(list)
        #: How many of those are in each blob, which must not be overwritten until none is.
        self._holders: Counter[str] = Counter()

    def _add(self, version: tuple[str, int], term: _Term) -> None:
        self._terms[version].append(term)
        self._holders.update(_names(term.grad))
        self.result[version[0]] = term.grad

    def _take(self, version: tuple[str, int]) -> list[_Term]:
        terms = self._terms.pop(version, [])
        self._holders.subtract(name for term in terms for name in _names(term.grad))
        return terms

    def _free(self, name: str, others: Iterable[str] = ()) -> str:
        """The name of a gradient, or if that blob is in use another."""
        taken = set(others)
        spares = (f"_{name}_autosplit_{number}" for number in itertools.count())
        return next(
            n for n in itertools.chain([name], spares) if not (self._holders[n] or n in taken)
        )

    def seed(self, name: str, grad: Any) -> None:
        if grad is None:
            grad = name + IR.AUTOGEN_GRAD_SUFFIX
            self.ops.append(
                CreateOperator(
                    "ConstantFill", [BlobReference(name)], [BlobReference(grad)], value=1.0
                )
            )
        self._add((name, self.forward.latest.get(name, 0)), _Term(_plain(grad), None))

    def visit(self, number: int) -> None:
        op, (read, written) = self.forward.operators[number], self.forward.versions[number]
        found = {name: self._take((name, version)) for name, version in written.items()}
        given = [found[name][0].grad if found[name] else None for name in op.output]
        is_active = any(grad is not None for grad in given)
        for version in written.items():
            # In place, that is most likely a mistake in the order of the operators.
            is_unread = version not in self.forward.first_reader and not found[version[0]]
            if is_unread and version[0] in read and version[0] in self.result:
                raise NetError(
                    f"{op.type} updates {version[0]!r}, but that version is overwritten unread, "
                    "and the blob's gradient is for a later one"
                )
        for name in written.keys() & read.keys():
            self.result.pop(name, None)
        if is_active or op.type == "ZeroGradient":
            self._differentiate(op, given, read, written)
        for version in read.items():
            if self.forward.first_reader[version] == number and self._terms[version][1:]:
                self._accumulate(version)

    def _differentiate(
        self, op: Any, given: list[Any], read: dict[str, int], written: dict[str, int]
    ) -> None:
        ops, grads = GradientRegistry.GetGradientForOp(op, given)
        if len(grads) != len(op.input):
            raise NetError(f"{op.type} has {len(op.input)} inputs, but {len(grads)} gradients")
        grads = list(map(_plain, grads))
        self._require_versions(op, ops, grads, given, read | written)
        made = Counter(name for each in ops for name in each.output)
        passed_on = [not any(name in made for name in _names(grad)) for grad in grads]
        # What is passed on is held first, so that nothing made here overwrites it.
        for place in sorted(range(len(grads)), key=lambda place: not passed_on[place]):
            if (grad := grads[place]) is None:
                continue
            if not passed_on[place]:
                is_shared, usual = grads.count(grad) > 1, f"{op.input[place]}_grad"
                names = [
                    self._claim(ops, name, is_shared, usual if name == f"{usual}_{place}" else name)
                    if name in made
                    else name
                    for name in _names(grad)
                ]
                grad = GradientSlice(*names) if isinstance(grad, tuple) else names[0]
            self._add((op.input[place], read[op.input[place]]), _Term(grad, op.device_option))
        self.ops += ops

    def _claim(self, ops: list[Any], name: str, is_shared: bool, wanted: str) -> str:
        """Give a blob that some operators write the name `wanted`, or a spare if that is in use.

        If several inputs' gradients have that name, it is the last writing that is renamed.
        """
        if wanted == name and not self._holders[name]:
            return name
        free = self._free(wanted, (output for op in ops for output in op.output))
        places = [(i, j) for i, op in enumerate(ops) for j, x in enumerate(op.output) if x == name]
        if is_shared and len(places) == 1:
            return name
        for i, j in places[-1:] if is_shared else places:
            ops[i].output[j] = free
        for op in ops[places[-1 if is_shared else 0][0] + 1 :]:
            op.input[:] = [free if each == name else each for each in op.input]
        return free

    def _require_versions(
        self, op: Any, ops: list[Any], grads: list[Any], given: list[Any], versions: dict[str, int]
    ) -> None:
        """The forward blobs that a gradient reads must still hold what they held."""
        known = {name for grad in given for name in _names(grad)}
        needed = []
        for each in ops:
            needed += [name for name in each.input if name not in known]
            known.update(each.output)
        needed += [name for grad in grads for name in _names(grad) if name not in known]
        for name in needed:
            if name not in versions:
                raise NetError(f"the gradient of {op.type} reads {name!r}, which nothing gives it")
            if versions[name] != self.forward.latest[name]:
                raise NetError(
                    f"the gradient of {op.type} needs version {versions[name]} of {name!r}, but a "
                    f"later operator overwrites it, up to version {self.forward.latest[name]}"
                )

    def _accumulate(self, version: tuple[str, int]) -> None:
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
                for whole in [self._free(f"{name}_{part}_concat")]
            ]
            total: Any = GradientSlice(*joined)
        else:
            for place, grad in enumerate(grads):
                if isinstance(grad, tuple):
                    dense = self._free(f"{name}_dense_{place}")
                    grads[place] = emit("SparseToDense", [*grad, version[0]], dense)
            out = self._free(name)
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
