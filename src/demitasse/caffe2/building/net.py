"""`Net`: a `NetDef`, with a method for every operator."""

from __future__ import annotations

import inspect
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, ClassVar

import numpy as np

from demitasse.caffe2.building import cloning
from demitasse.caffe2.building.autodiff import Gradients, differentiate
from demitasse.caffe2.building.records import Field, NewRecord, from_blob_list
from demitasse.caffe2.building.references import (
    BlobReference,
    CreateOperator,
    DeviceOption,
    Numbering,
    ScopedBlobReference,
    ScopedName,
    listed,
    python_token,
    require,
    require_operator,
)
from demitasse.caffe2.proto import caffe2_pb2
from demitasse.caffe2.runtime import subnets, tensors
from demitasse.caffe2.runtime.arguments import make_argument
from demitasse.caffe2.runtime.backward import GradientSlice
from demitasse.caffe2.runtime.fitting import float32_parts, in_dtype
from demitasse.caffe2.runtime.schema import schemas
from demitasse.caffe2.runtime.workspaces import message_from
from demitasse.errors import BadType, BadValue

_FILLERS = {
    "int32": "Int",
    "int64": "Int64",
    "bool": "Bool",
    "object": "String",
    "float64": "Double",
}


def _caller() -> str:
    """The innermost place in the program itself."""
    frame: Any = inspect.currentframe()
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("demitasse."):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}:{frame.f_code.co_name}"


class _Names:
    """What is known of a net's names for as long as its `NetDef` changes only by its methods."""

    def __init__(self, net: Any) -> None:
        self.inputs = set(net.external_input)
        self.defined = self.inputs.union(name for op in net.op for name in op.output)
        self.outputs, self.blobs = Numbering(first=2), Numbering("{}_auto_{}", 0)


class Net:
    """`net.Relu(x, y)` adds an operator and gives its outputs: none, one, or a tuple.

    In place of the outputs, a number asks for so many new names, and by default there is one.
    """

    _net_names_used: ClassVar[set[str]] = set()
    _net_numbering: ClassVar[Numbering] = Numbering()
    _input_record: Any = None
    _output_record: Any = None

    def __init__(self, name_or_proto: Any, inplace: bool = False) -> None:
        if isinstance(name_or_proto, caffe2_pb2.NetDef):
            self._net = name_or_proto if inplace else message_from(caffe2_pb2.NetDef, name_or_proto)
        elif isinstance(name_or_proto, str):
            self._net = caffe2_pb2.NetDef(name=name_or_proto)
        else:
            raise BadType(
                f"a Net is made from a name or a NetDef, not a {type(name_or_proto).__name__}"
            )
        self._net.name = Net._net_numbering.unused(self._net.name, Net._net_names_used.__contains__)
        Net._net_names_used.add(self._net.name)
        self._attributes: dict[str, list[Any]] = defaultdict(list)
        self._reserved: set[str] = set()
        self._next_number = 0
        self._known: _Names | None = None

    def Proto(self) -> Any:
        self._known = None  # The caller may change it.
        return self._net

    def Name(self) -> str:
        return str(self._net.name)

    __str__ = Name

    # Names

    def _names(self) -> _Names:
        if self._known is None:
            self._known = _Names(self._net)
        return self._known

    def _CheckLookupTables(self) -> None:
        known, fresh = self._names(), _Names(self._net)
        is_current = (known.inputs, known.defined) == (fresh.inputs, fresh.defined)
        require(is_current, f"net {self.Name()!r} has changed without a call of Proto")

    def BlobIsDefined(self, blob: Any) -> bool:
        return str(blob) in self._names().defined

    def UsedBlobNames(self) -> set[str]:
        used = {name for op in self._net.op for names in subnets.ports(op) for name in names}
        return used.union(self._net.external_input, self._net.external_output)

    def UsesBlob(self, blob: Any) -> bool:
        return self.is_external_input(blob) or any(str(blob) in op.input for op in self._net.op)

    def GetBlobRef(self, blob_name: Any) -> BlobReference:
        if not self.BlobIsDefined(blob_name):
            raise KeyError(f"net {self.Name()!r} does not define the blob {str(blob_name)!r}")
        return BlobReference(blob_name, self)

    def NextName(self, prefix: str | None = None, output_id: int | None = None) -> str:
        if prefix:
            base, end = f"{self.Name()}/{prefix}", "" if output_id is None else f":{output_id}"
            name = self._names().outputs.unused(ScopedName(base), self.BlobIsDefined, end)
            return name.removeprefix(ScopedName(""))
        while self.BlobIsDefined(ScopedName(name := f"{self.Name()}_blob_{self._next_number}")):
            self._next_number += 1
        self._next_number += 1
        return name

    def NextBlob(self, prefix: str = "unnamed") -> BlobReference:
        def is_taken(name: str) -> bool:
            return name in self._reserved or self.BlobIsDefined(name)

        self._reserved.add(name := self._names().blobs.unused(str(prefix), is_taken))
        return BlobReference(name, self)

    def NextScopedBlob(self, prefix: str = "unnamed") -> BlobReference:
        return self.NextBlob(ScopedName(prefix))

    # Inputs and outputs

    def is_external_input(self, blob: Any) -> bool:
        return str(blob) in self._names().inputs

    def AddExternalInput(self, *inputs: Any) -> Any:
        """Gives one reference, or a list of several."""
        added = [BlobReference(blob, self) for blob in inputs]
        for name in map(str, added):
            require(not self.is_external_input(name), f"{name!r} is an external input already")
            self._net.external_input.append(name)
            self._names().inputs.add(name)
            self._names().defined.add(name)
        return added[0] if len(added) == 1 else added

    def AddExternalOutput(self, *outputs: Any) -> None:
        for name in map(str, outputs):
            require(self.BlobIsDefined(name), f"net {self.Name()!r} does not define {name!r}")
        self._net.external_output.extend(map(str, outputs))

    AddExternalInputs, AddExternalOutputs = AddExternalInput, AddExternalOutput

    def AddScopedExternalInputs(self, *inputs: str) -> Any:
        return self.AddExternalInput(*map(ScopedBlobReference, inputs))

    def AddScopedExternalOutputs(self, *outputs: str) -> None:
        self.AddExternalOutput(*map(ScopedBlobReference, outputs))

    @property
    def external_inputs(self) -> list[BlobReference]:
        return [BlobReference(name, self) for name in self._net.external_input]

    @property
    def external_outputs(self) -> list[BlobReference]:
        return [BlobReference(name, self) for name in self._net.external_output]

    def set_input_record(self, input_record: Field) -> Any:
        """Its blobs become inputs. If it has none, a copy with new ones takes its place."""
        record = input_record if input_record.has_blobs() else NewRecord(self, input_record)
        old = self._input_record
        is_same = old is None or set(old.field_blobs()) == set(record.field_blobs())
        require(is_same, f"net {self.Name()!r} has another input record already")
        self.AddExternalInput(*(x for x in record.field_blobs() if not self.is_external_input(x)))
        self._input_record = record
        return record

    def set_output_record(self, record: Field) -> None:
        declared = set(self._net.external_output)
        self.AddExternalOutput(*(x for x in record.field_blobs() if x not in declared))
        self._output_record = record

    def input_record(self) -> Any:
        return self._input_record

    def output_record(self) -> Any:
        return self._output_record

    # Operators

    def __getattr__(self, kind: str) -> Callable[..., Any]:
        require_operator(kind)
        return partial(self._add, kind)

    def __dir__(self) -> list[str]:
        return sorted({*super().__dir__(), *schemas()})

    def _add(self, kind: str, inputs: Any, outputs: Any = None, **arguments: Any) -> Any:
        if outputs is None:
            outputs = self.NextName(kind)
        elif isinstance(outputs, int):
            outputs = [self.NextName(kind, number) for number in range(outputs)]
        op = CreateOperator(kind, inputs, outputs, **arguments)
        for name in op.input:
            if not self.BlobIsDefined(name):
                self.AddExternalInput(name)
        self.extend_ops([op])
        self._sites().setdefault((kind, *op.output), []).append(_caller())
        results = tuple([BlobReference(name, self) for name in op.output])
        return results if len(results) > 1 else results[0] if results else None

    def _sites(self) -> dict[tuple[str, ...], list[str]]:
        """For each type and outputs, where the program added such operators."""
        sites: dict[tuple[str, ...], list[str]] = vars(self).setdefault("_added_at", {})
        return sites

    def PopulateProtoWithFileName(self) -> None:
        """Name each operator by the file, the line and the function that added it."""
        sites = {key: iter(each) for key, each in self._sites().items()}
        for op in self._net.op:
            if site := next(sites.get((op.type, *op.output), iter(())), None):
                op.name = site

    def Python(
        self,
        f: Any,
        grad_f: Any = None,
        python_func_type: Any = None,
        pass_workspace: bool = False,
        grad_output_indices: Sequence[int] | None = None,
        grad_input_indices: Sequence[int] | None = None,
    ) -> Callable[..., Any]:
        """A function that adds an operator which calls `f(inputs, outputs)`, two lists of tensors.

        `grad_f` gets the inputs, the outputs and the outputs' gradients, and gives the inputs'.
        In place of either, `(builder, args, kwargs)` makes one whenever the net is created.
        """
        return partial(
            self._add,
            "Python",
            token=python_token(f, grad_f, python_func_type, pass_workspace),
            grad_output_indices=grad_output_indices or None,
            grad_input_indices=grad_input_indices or None,
        )

    def reroute_tensor(self, tensor: Any, new_producer: Any, can_modify: Any = None) -> int:
        """Put an operator after a blob's writer, and have its readers take that one's first output.

        Only those in `can_modify` change, if that is given. Gives how many did.
        """
        ops, name = self._net.op, str(tensor)
        require(self.BlobIsDefined(name), f"net {self.Name()!r} does not define {name!r}")
        read = set(new_producer.input)
        start = max((n + 1 for n, op in enumerate(ops) if read & {*op.output}), default=0)
        allowed = [op for op in ops[start:] if can_modify is None or op in can_modify]
        readers = [op for op in allowed if name in op.input]
        for op in readers:
            op.input[:] = [new_producer.output[0] if x == name else x for x in op.input]
        self.insert_op_at_idx(new_producer, start)
        return len(readers)

    def extend_ops(self, new_ops: Iterable[Any]) -> None:
        for op in new_ops:
            self._net.op.append(op)
            self._names().defined.update(op.output)

    def insert_op_at_idx(self, op: Any, op_idx: int) -> None:
        self.Proto().op.insert(op_idx, op)

    def Const(self, array: Any, blob_out: Any = None, dtype: Any = None) -> Any:
        """A filler for an array. Without a dtype, floats are float32."""
        if isinstance(array, bool):
            return self.ConstantFill(
                [], blob_out or 1, dtype=caffe2_pb2.TensorProto.BOOL, value=array
            )
        is_numeric = dtype is not None and np.dtype(dtype).kind in "biuf"
        values = tensors.owned(np.array(array, None if is_numeric else dtype), "array")
        if is_numeric:
            values = in_dtype(values, np.dtype(dtype), "array")
        kind = (
            ""
            if dtype is None and values.dtype.kind == "f"
            else _FILLERS.get(values.dtype.name, "")
        )
        is_plain = (
            kind or values.dtype == np.float32 or (dtype is None and values.dtype.kind == "f")
        )
        code = None if is_plain else tensors.code_for(values.dtype)
        fill = getattr(self, f"GivenTensor{kind}Fill")
        if kind == "Double" and len(parts := float32_parts(values)) > 1:
            terms = [fill([], 1, shape=values.shape, values=part) for part in parts]
            return self.Sum(terms, blob_out or 1)
        return fill([], blob_out or 1, shape=values.shape, values=values, dtype=code)

    def LogInfo(self, *msg_or_blobs: Any) -> None:
        for each in msg_or_blobs:
            is_blob = isinstance(each, BlobReference)
            self.Print(each if is_blob else self.Const([str(each)], self.NextName("log")), [])

    def AddGradientOperators(self, ys: Any, skip: int = 0, wanted: Iterable[Any] = ()) -> Gradients:
        """Append the gradient of the losses `ys`, and give each blob's gradient.

        A blob that the gradient reads is copied before it is overwritten. One that is used only as
        labels or as the weights of a sum has a gradient if it is among `wanted`.
        """
        ops, gradients = differentiate(self._net.op, ys, listed(wanted), skip)
        self.Proto().op.extend(ops)
        return gradients

    def DeduplicateGradientSlices(self, g: GradientSlice, aggregator: str = "sum") -> GradientSlice:
        if aggregator.lower() not in ("sum", "mean"):
            raise BadValue(f"aggregator is {aggregator!r}, but must be sum or mean")
        indices, ids = self.Unique([g.indices], 2, engine="SparseHash")
        return GradientSlice(
            indices, getattr(self, f"UnsortedSegment{aggregator.title()}")([g.values, ids], 1)
        )

    # The whole net

    def AddArgument(self, arg_name: str, arg_value: Any) -> None:
        self._net.arg.append(make_argument(arg_name, arg_value))

    def add_attribute(self, name: str, obj: Any) -> None:
        self._attributes[name].append(obj)

    def get_attributes(self, name: str) -> list[Any]:
        return self._attributes.get(name, [])

    def set_rand_seed(
        self, seed: int = 100, sequence_seed: bool = True, seed_on_op_def: bool = False
    ) -> None:
        """Seed the operators so far: each by its place or by its definition, or else all alike."""
        if not (sequence_seed or seed_on_op_def):
            self._net.device_option.random_seed = seed
            return
        for place, op in enumerate(self._net.op):
            op.device_option.ClearField("random_seed")
            offset = place if sequence_seed else zlib.crc32(op.SerializePartialToString())
            op.device_option.random_seed = (seed + offset) % 2**32

    def RunAllOnGPU(self, gpu_id: int = 0, use_cudnn: bool = False) -> None:
        pending = [self._net]
        while pending:
            (net := pending.pop()).device_option.CopyFrom(DeviceOption(caffe2_pb2.CUDA, gpu_id))
            for op in net.op:
                pending += subnets.held_nets(op)
                if use_cudnn:
                    op.engine = "CUDNN"

    def AppendNet(self, net: Net, device_option: Any = None) -> Net:
        other = message_from(caffe2_pb2.NetDef, net)
        for name in other.external_input:
            if not self.BlobIsDefined(name):
                self.AddExternalInput(name)
        declared = set(self._net.external_output)
        self._net.external_output.extend(x for x in other.external_output if x not in declared)
        for op in other.op if device_option is not None else ():
            op.device_option.CopyFrom(device_option)
        self.extend_ops(other.op)
        return self

    def Clone(
        self,
        name: str,
        blob_remap: Mapping[Any, Any] | None = None,
        op_id_mask: Sequence[int] | None = None,
        remap_funcs: cloning.Remapping | None = None,
        keep_schema: bool = True,
        update_external_list: bool = False,
    ) -> Net:
        """A copy, with some blobs renamed and only the operators at some places.

        With `update_external_list`, its inputs are the blobs that it reads before it writes them,
        and its outputs those that it leaves unread, and any declared ones that it writes.
        """
        names = blob_remap or {}
        proto = cloning.copy_of(self._net, name, names, op_id_mask, remap_funcs or {})
        if update_external_list:
            cloning.update_externals(proto)
        net = Net(proto, inplace=True)
        net._attributes.update({key: list(each) for key, each in self._attributes.items()})

        def renamed(record: Any) -> Any:
            blobs = [BlobReference(names.get(str(x), x), net) for x in record.field_blobs()]
            return from_blob_list(record, blobs)

        for kind in ("_input_record", "_output_record") if keep_schema else ():
            if (record := getattr(self, kind)) is not None:
                setattr(net, kind, renamed(record))
        return net

    def ClonePartial(
        self,
        name: str,
        inputs: Any,
        outputs: Sequence[Any],
        remap_funcs: cloning.Remapping | None = None,
    ) -> tuple[Net, list[BlobReference]]:
        """The operators that lead from `inputs` to `outputs`, with their blobs under `name/`.

        `inputs` lists blobs, or maps them to those to read in their place.
        """
        is_paired = isinstance(inputs, Mapping) or all(isinstance(x, tuple) for x in inputs)
        pairs = dict(inputs).items() if is_paired else zip(inputs, inputs, strict=True)
        given = {str(old): str(new) for old, new in pairs}
        wanted = list(map(str, outputs))
        for each in set(wanted).difference(given):
            require(self.BlobIsDefined(each), f"net {self.Name()!r} does not define {each!r}")
        places, needed = cloning.path_between(self._net, given, wanted)
        # A blob that is read first and then updated keeps its name.
        own = [x for place in places for x in self._net.op[place].output if x not in needed]
        names = {each: f"{name}/{each}" if name else each for each in own} | given
        net = self.Clone(name, names, places, remap_funcs)
        net.Proto().external_input[:] = [*given.values(), *sorted(needed)]
        net.Proto().external_output[:] = [names.get(each, each) for each in wanted]
        return net, net.external_outputs
