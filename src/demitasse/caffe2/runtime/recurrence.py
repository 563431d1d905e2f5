"""A step net run over time, forward and backward.

The step net is created once, in a child workspace. A *link* makes one of its blobs a window on a
buffer that has a row for each time. The forward run notes what each step left in the blobs, and
the backward run puts that back, from the last step to the first.
"""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from google.protobuf import text_format

from demitasse.caffe2.proto import caffe2_pb2
from demitasse.caffe2.runtime import devices, tensors
from demitasse.caffe2.runtime.arguments import Ints, Strings
from demitasse.caffe2.runtime.blobs import Blob
from demitasse.caffe2.runtime.errors import NetError
from demitasse.caffe2.runtime.nets import checked_nodes, require_inputs
from demitasse.caffe2.runtime.nodes import NetOperator
from demitasse.caffe2.runtime.workspaces import Workspace
from demitasse.cuda.arrays import on_host
from demitasse.errors import BadIndex, BadType, BadValue
from demitasse.ir.dtypes import NumPyArray, floating


class Wiring(NamedTuple):
    step_net: Any
    backward_step_net: Any = None
    timestep: str = "timestep"
    recurrent_states: Strings = ()
    initial_recurrent_state_ids: Ints = ()
    link_internal: Strings = ()
    link_external: Strings = ()
    link_offset: Ints = ()
    link_window: Ints = ()
    alias_src: Strings = ()
    alias_dst: Strings = ()
    alias_offset: Ints = ()
    backward_link_internal: Strings = ()
    backward_link_external: Strings = ()
    backward_link_offset: Ints = ()
    param: Ints = ()
    param_grads: Strings = ()
    outputs_with_grads: Ints = ()

    def together(self, names: str) -> list[tuple[Any, ...]]:
        lists = [getattr(self, name) for name in names.split()]
        if len(set(map(len, lists))) > 1:
            raise BadValue(f"{', '.join(names.split())} must be lists of one length")
        return list(zip(*lists, strict=True))

    def aliases(self) -> list[tuple[Any, ...]]:
        if strays := set(self.alias_src) - set(self.recurrent_states):
            raise BadValue(f"alias_src has {sorted(strays)}, which are not in recurrent_states")
        return self.together("alias_src alias_dst alias_offset")

    def initial(self, inputs: Sequence[Blob]) -> dict[str, Blob]:
        pairs = self.together("recurrent_states initial_recurrent_state_ids")
        return {name: item(inputs, number, "initial_recurrent_state_ids") for name, number in pairs}


class Steps(NamedTuple):
    """The blobs of each step. Without a backward net, only the last two steps are kept."""

    blobs: deque[dict[str, Any]]
    length: int


def item(items: Sequence[Any], number: int, name: str) -> Any:
    if not 0 <= number < len(items):
        raise BadIndex(f"{name} holds {number}, but must be from 0 to {len(items) - 1}")
    return items[number]


def net_from(given: Any, name: str) -> Any:
    """Older nets hold their step nets as text."""
    if isinstance(given, caffe2_pb2.NetDef):
        return given
    if not isinstance(given, bytes):
        raise BadType(f"{name} must be a net")
    try:
        return text_format.Parse(given, caffe2_pb2.NetDef())
    except (text_format.ParseError, UnicodeError, RecursionError) as error:
        raise BadValue(f"{name} is not a net: {str(error)[:200]}") from None


def _tensor(blob: Blob, least: int = 0, most: int = 64) -> NumPyArray:
    if not blob.is_tensor() or not least <= blob.value.ndim <= most:
        raise BadType(f"{blob.name!r} must be a tensor of {least} axes or more, up to {most}")
    array: NumPyArray = blob.value
    return array


def _buffer(blob: Blob, sequence: NumPyArray, device: Any) -> tuple[NumPyArray, int]:
    """Zeros for a state at all times, and how many of those its initial value covers."""
    first, (length, batch) = _tensor(blob, 1, 3), sequence.shape[:2]
    if first.shape[-2:-1] not in ((), (batch,)):
        raise BadValue(f"{blob.name!r} has shape {first.shape}, but the batch has {batch} items")
    count = len(first) if first.ndim == 3 else 1
    shape = count + length, batch, first.shape[-1]
    return _zeros(shape, floating(first.dtype, blob.name), device), count


def _zeros(shape: tuple[int, ...], dtype: Any, device: Any) -> Any:
    if dtype.hasobject:
        raise BadType("strings have no gradient")
    return devices.zeros(shape, dtype, device)


def _window(buffer: NumPyArray, start: int, size: int, name: str) -> NumPyArray:
    if not 0 <= start <= start + size <= len(buffer):
        raise BadIndex(f"the link {name!r} reaches outside its {len(buffer)} steps")
    return buffer[start : start + size]


def _fitted(blob: Blob, like: NumPyArray) -> Any:
    if not blob.is_tensor() or (blob.value.size, blob.value.dtype) != (like.size, like.dtype):
        raise BadValue(f"{blob.name!r} is {blob.describe()}, but must be {like.dtype} {like.shape}")
    return devices.moved(_tensor(blob), devices.device_of(like)).reshape(like.shape)


class _Body:
    """A step net. The blobs that it is given or makes are its own; the rest are the parent's."""

    def __init__(self, proto: Any, owner: NetOperator, given: Iterable[str]) -> None:
        self.nodes, self.workspace = checked_nodes(proto), Workspace(owner.workspace)
        read, outer = set[str](), owner.device_option
        for option in (node.device_option for node in self.nodes):
            if not option.HasField("device_type"):
                option.device_type, option.device_id = outer.device_type, outer.device_id
        own = dict.fromkeys(given)
        for op in proto.op:
            read.update(op.input)
            own.update(dict.fromkeys(name for name in op.output if name not in read))
        self.blobs = {name: self.workspace.create_local_blob(name) for name in own}
        self.writes = Counter(name for op in proto.op for name in op.output)
        self.reads = read
        require_inputs(self.nodes, self.workspace)
        self.steps = [node.bind(self.workspace) for node in self.nodes]

    def run(self, time: int) -> None:
        try:
            for step in self.steps:
                step()
        except NetError as error:
            raise BadValue(f"at step {time}: {error}") from None

    def unshare(self) -> None:
        """An alias ends with its step, or the next would write over what this one left."""
        for blob in self.blobs.values():
            blob.is_shared = False

    def clear(self) -> None:
        for blob in self.blobs.values():
            blob.value, blob.is_shared = None, False


def forward(node: NetOperator) -> Callable[[], None]:
    wiring: Wiring = node.keywords["wiring"]
    wiring = wiring._replace(link_window=wiring.link_window or (1,) * len(wiring.link_offset))
    links = wiring.together("link_internal link_external link_offset link_window")
    own = [*wiring.link_internal, wiring.timestep]
    body = _Body(net_from(wiring.step_net, "step_net"), node, own)
    initial, aliases = wiring.initial(node.inputs), wiring.aliases()
    sources = {n: node.workspace.blob(n) for n in wiring.link_external if n not in initial}
    results = {name: node.workspace.create_blob(name) for name in wiring.alias_dst}
    results |= {blob.name: blob for blob in node.outputs if blob.name in initial}

    def run() -> None:
        sequence, node.outputs[-1].value = _tensor(node.inputs[0], 2), None
        buffers = {name: devices.moved(_tensor(x, 1), node.device) for name, x in sources.items()}
        for name, blob in initial.items():
            buffers[name], count = _buffer(blob, sequence, node.device)
            buffers[name][:count] = devices.moved(blob.value, node.device)
        kept: deque[dict[str, Any]] = deque(maxlen=None if wiring.backward_step_net else 2)
        for time in range(len(sequence)):
            body.unshare()
            body.blobs[wiring.timestep].value, written = np.array([time], np.int32), []
            for name, source, offset, size in links:
                blob = body.blobs[name]
                blob.value = _window(buffers[source], time + offset, size, name)
                blob.is_shared = name in body.writes and source in initial
                written += [(blob, blob.value)] * blob.is_shared
            body.run(time)
            for blob, window in written:
                # An alias or another size may have moved it. If not, NumPy copies nothing.
                window[...] = _fitted(blob, window)
            kept.append({name: blob.value for name, blob in body.blobs.items()})
        body.clear()
        whole = [(name, name, 0) for name in results if name in initial]
        for source, name, offset in aliases + whole:
            part = buffers[source][offset:]
            results[name].store(devices.copied(part))
        node.outputs[-1].store(Steps(kept, len(sequence)))

    return run


class _Deferred:
    """The gradient of a layer's weights, as one large product after the last step."""

    def __init__(self, node: NetOperator) -> None:
        self.names, self.inputs, node.unwanted = node.proto.output[:2], node.inputs, (0, 1)
        self.pairs: list[tuple[NumPyArray, NumPyArray]] = []
        self.workspace = Workspace()
        self.blobs = [self.workspace.create_blob(name) for name in "xwgab"]
        op = caffe2_pb2.OperatorDef(type="FCGradient", input=["x", "w", "g"], output=["a", "b"])
        op.device_option.CopyFrom(node.device_option)
        self.product, self.device = NetOperator(op).bind(self.workspace), node.device

    @staticmethod
    def suits(node: NetOperator, body: _Body, collected: Iterable[str]) -> bool:
        op = node.proto
        if op.type != "FCGradient" or node.keywords["axis_w"] != 1 or op.input[1] in body.blobs:
            return False
        is_alone = all(body.writes[y] == 1 and y not in body.reads for y in op.output[:2])
        return is_alone and set(op.output[:2]).isdisjoint(collected)

    def after(self, step: Callable[[], None]) -> Callable[[], None]:
        def run() -> None:
            pair = self.inputs[0].value, self.inputs[2].value
            step()
            self.pairs.append(pair)

        return run

    def totals(self) -> dict[str, NumPyArray]:
        w, pairs, self.pairs = self.inputs[1].value, self.pairs, []
        if not pairs or not w.size:
            return {}
        x, weights, dy, *results = self.blobs
        x.value = devices.joined([x.reshape((-1, w[0].size)) for x, _ in pairs], self.device)
        dy.value = devices.joined([g.reshape((-1, len(w))) for _, g in pairs], self.device)
        weights.value = w
        self.product()
        x.value = dy.value = None
        return {name: blob.value for name, blob in zip(self.names, results, strict=True)}


def backward(node: NetOperator) -> Callable[[], None]:
    wiring: Wiring = node.keywords["wiring"]
    count = len(wiring.outputs_with_grads)
    grads, inputs = node.inputs[:count], node.inputs[count:]
    initial, aliases = wiring.initial(inputs), wiring.aliases()
    seeds = [item(aliases, number, "outputs_with_grads") for number in wiring.outputs_with_grads]
    params = [item(inputs, number, "param") for number in wiring.param]
    shares = wiring.param_grads or [f"{blob.name}_grad" for blob in params]
    if len(inputs) < 2 or len(shares) != len(params):
        raise BadValue("inputs are missing, or param_grads has not one name for each param")
    if len(node.outputs) != 1 + len(params) + len(initial):
        raise BadValue("it needs an output for the sequence, each param and each initial state")
    # A link on a state's next value brings a gradient in. The others take one out.
    states = {f"{name}_grad": name for name in initial}
    links = [
        (name, states.get(buffer), offset)
        for name, buffer, offset in wiring.together(
            "backward_link_internal backward_link_external backward_link_offset"
        )
    ]
    incoming = [link for link in links if link[1] and link[2]]
    outgoing = [link for link in links if link not in incoming]
    made = [name for op in net_from(wiring.step_net, "step_net").op for name in op.output]
    noted = [
        n for n in [*made, *wiring.link_internal, wiring.timestep] if n not in node.proto.input
    ]
    own = [*noted, *wiring.backward_link_internal, *shares]
    body = _Body(net_from(wiring.backward_step_net, "backward_step_net"), node, own)
    restored = [body.blobs[name] for name in set(noted) & body.reads]
    available = {*body.writes, *(name for name, _, _ in incoming)}
    outgoing, deferred = [link for link in outgoing if link[0] in available], []
    for number, each in enumerate(body.nodes):
        if _Deferred.suits(each, body, wiring.backward_link_internal):
            deferred.append(_Deferred(each))
            body.steps[number] = deferred[-1].after(body.steps[number])
    stepwise = available.difference(*(each.names for each in deferred))

    def run() -> None:
        sequence, steps = _tensor(inputs[0], 2), inputs[-1].value
        if not isinstance(steps, Steps) or not len(steps.blobs) == steps.length == len(sequence):
            raise BadValue("its last input must hold the steps of a forward run on this sequence")
        sized = {name: _buffer(blob, sequence, node.device) for name, blob in initial.items()}
        buffers: dict[Any, NumPyArray] = {name: buffer for name, (buffer, _) in sized.items()}
        buffers[None] = _zeros(sequence.shape, sequence.dtype, node.device)
        for blob, (source, _, offset) in zip(grads, seeds, strict=True):
            buffers[source][offset:] += _fitted(blob, buffers[source][offset:])
        totals = [_zeros(x.shape, x.dtype, node.device) for x in map(_tensor, params)]
        sums = [(body.blobs[n], x) for n, x in zip(shares, totals, strict=True) if n in stepwise]
        for each in deferred:
            each.pairs.clear()
        for time, values in zip(reversed(range(steps.length)), reversed(steps.blobs), strict=True):
            body.unshare()
            for blob in restored:
                blob.value = values.get(blob.name)
            for name, state, offset in incoming:
                body.blobs[name].value = _window(buffers[state], time + offset, 1, name)
            body.run(time)
            for name, state, offset in outgoing:
                window = _window(buffers[state], time + offset, 1, name)
                window += _fitted(body.blobs[name], window)
            for blob, total in sums:
                total += _fitted(blob, total)
        body.clear()
        late = {name: total for each in deferred for name, total in each.totals().items()}
        totals = [
            late[name].reshape(total.shape) if name in late else total
            for name, total in zip(shares, totals, strict=True)
        ]
        for blob, (buffer, count) in zip(initial.values(), sized.values(), strict=True):
            first = buffer[0].sum(0) if blob.value.ndim == 1 else buffer[:count].copy()
            totals.append(first.reshape(blob.value.shape))
        for blob, value in zip(node.outputs, [buffers[None], *totals], strict=True):
            blob.store(value)

    return run


def fetching(node: NetOperator) -> Callable[[], None]:
    def run() -> None:
        if not isinstance(steps := node.inputs[0].value, Steps):
            raise BadType("steps must be the last output of RecurrentNetwork")
        found = {
            f"{node.keywords['prefix']}_{name}{time}": value
            for time, values in enumerate(steps.blobs, steps.length - len(steps.blobs))
            for name, value in values.items()
            if hasattr(value, "dtype")
        }
        for name, value in found.items():
            node.workspace.feed_blob(name, on_host(value), node.device_option)
        node.outputs[0].store(tensors.strings(list(found), (len(found),)))

    return run
