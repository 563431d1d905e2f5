"""The table of ATen operators. A rule takes an operator's arguments, with values for its tensors.

A keyword `dtype` gets that of the result, or of the first of several.
"""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable, Sequence
from enum import Enum, auto
from importlib.util import find_spec
from typing import Any, NamedTuple, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch.fx import Graph, Node, map_arg

from demitasse.cuda.presence import IS_INTERPRETED
from demitasse.cuda.tensors import TO_NUMPY
from demitasse.torch.compiler.internals import FakeTensor, statically_known_true

F = TypeVar("F", bound=Callable[..., Any])

_DTYPES = torch.float32, torch.float64, torch.int64, torch.int32, torch.bool
#: What these say is in the example of the result, which is checked.
_SETTLED = "dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking"


class Kind(Enum):
    #: Its result lies in the memory of its first argument.
    VIEW = auto()
    #: A size, or a tensor that repeats one number.
    FREE = auto()
    GATHER = auto()
    POINTWISE = auto()
    OTHER = auto()


class Translation(NamedTuple):
    rule: Callable[..., Any]
    kind: Kind
    #: Takes the same arguments, with examples for its tensors, and tells if the rule covers them.
    covers: Callable[..., Any] | None
    takes_dtype: bool
    #: Otherwise PyTorch's own kernel runs on a GPU, where it is fused already.
    on_gpu: bool


TABLE: dict[Any, Translation] = {}


def aten(
    *names: Any, kind: Kind = Kind.OTHER, covers: Any = None, on_gpu: bool = True
) -> Callable[[F], F]:
    """Register a rule for some functions, or for overloads such as "add.Tensor" and "relu"."""

    def register(rule: F) -> F:
        takes_dtype = inspect.isfunction(rule) and "dtype" in inspect.signature(rule).parameters
        for name in names:
            if isinstance(name, str):
                packet, _, overload = name.partition(".")
                name = getattr(getattr(torch.ops.aten, packet), overload or "default")
            TABLE[name] = Translation(rule, kind, covers, takes_dtype, on_gpu)
        return rule

    return register


def example(node: Any) -> Any:
    return node.meta.get("val") if isinstance(node, Node) else node


def results(node: Node) -> Sequence[Any]:
    found = example(node)
    return [x for x in found if x is not None] if isinstance(found, tuple | list) else [found]


def is_surely(condition: Any) -> bool:
    """At all sizes. It adds no guard."""
    return bool(statically_known_true(condition))


def is_row_major(tensor: Any) -> bool:
    step = 1
    for size, stride in reversed([*zip(tensor.shape, tensor.stride(), strict=True)]):
        if not (is_surely(size == 1) or is_surely(stride == step) or _is_about(stride, step)):
            return False
        step = step * size
    return True


def _is_about(stride: Any, step: Any) -> bool:
    """PyTorch counts a size that may be 0 as 1 in strides."""
    return isinstance(stride, torch.SymInt) and "Max(1" in str(stride)


_devices: WeakKeyDictionary[Graph, torch.device] = WeakKeyDictionary()


def device_of(graph: Graph) -> torch.device:
    """Where its regions run: on the first GPU that it uses, or else on the CPU."""
    if graph not in _devices:
        found = [x for node in graph.nodes for x in results(node) if isinstance(x, FakeTensor)]
        gpus = [x.device for x in found if x.device.type == "cuda"]
        _devices[graph] = gpus[0] if gpus and find_spec("triton") else torch.device("cpu")
    return _devices[graph]


def is_on_gpu(graph: Graph) -> bool:
    return IS_INTERPRETED or device_of(graph).type == "cuda"


def _is_plain(x: Any, device: torch.device) -> bool:
    if type(x) is not FakeTensor:
        return isinstance(x, int | torch.SymInt)
    is_dense = x.device == device and x.layout is torch.strided and x.dtype in _DTYPES
    return is_dense and not (x.is_neg() or any(is_surely(size == 0) for size in x.shape))


def is_plain(node: Node, is_view: bool = False) -> bool:
    """Its tensors are ones that we take. Later code may count on strides that we would not give."""
    made = [x for x in results(node) if not _is_spare(node, x)]
    tensors = [] if is_view else [x for x in made if isinstance(x, FakeTensor)]
    given, device = map(example, node.all_input_nodes), device_of(node.graph)
    return all(_is_plain(x, device) for x in [*made, *given]) and all(map(is_row_major, tensors))


def _is_spare(node: Node, result: Any) -> bool:
    """An empty one of several results, such as the statistics of a norm that is not training."""
    return (
        len(results(node)) > 1 and result is not results(node)[0] and is_surely(result.numel() == 0)
    )


def _arguments(node: Node, given: Callable[[Node], Any]) -> tuple[Any, dict[str, Any]]:
    options = {name: x for name, x in node.kwargs.items() if name not in _SETTLED}
    return map_arg(node.args, given), dict(map_arg(options, given))


def kind_of(node: Node) -> Kind | None:
    """None for what PyTorch must run."""
    if node.target is operator.getitem:
        return kind_of(node.all_input_nodes[0])
    key = node.target, device_of(node.graph)
    if "demitasse" not in node.meta or node.meta["demitasse"][0] != key:
        node.meta["demitasse"] = key, _kind_of(node)
    kind: Kind | None = node.meta["demitasse"][1]
    return kind


def _kind_of(node: Node) -> Kind | None:
    if node.op != "call_function" or (found := TABLE.get(node.target)) is None:
        return None
    if is_on_gpu(node.graph) and not found.on_gpu:
        return None
    if not is_plain(node, is_view=found.kind is Kind.VIEW):
        return None
    args, options = _arguments(node, example)
    return found.kind if found.covers is None or found.covers(*args, **options) else None


def translated(node: Node, given: Callable[[Node], Any]) -> Any:
    args, options = _arguments(node, given)
    if node.target is operator.getitem:
        return args[0][args[1]]
    if (found := TABLE[node.target]).takes_dtype:
        options["dtype"] = TO_NUMPY[results(node)[0].dtype]
    return found.rule(*args, **options)
