"""The arguments that a program writes, checked so that none is ignored.

Caffe2 ignores an argument that is misspelt or given in part. A saved net may have been trained
with that meaning, so the runtime keeps it, and only a program's keywords are checked.
"""

from __future__ import annotations

import difflib
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

import numpy as np

from demitasse.caffe2.proto import caffe2_pb2
from demitasse.caffe2.runtime.arguments import converted, is_list, make_argument, value_of
from demitasse.caffe2.runtime.errors import NetError
from demitasse.caffe2.runtime.fitting import in_dtype
from demitasse.caffe2.runtime.schema import Schema, schemas
from demitasse.errors import BadValue, Error, brief
from demitasse.ir.dtypes import FLOAT32, FLOAT64

_TYPES = caffe2_pb2.TensorProto
_RATE_SETTINGS = """
    gamma power stepsize max_iter active_first active_period inactive_period num_iter num_iter_1
    num_iter_2 multiplier multiplier_1 multiplier_2 start_multiplier end_multiplier m1 m2 m3 n1 n2
    start_warmup_multiplier constant_warmup_num_iter linear_warmup_num_iter max_lr min_lr decay
    period t_mult lr_shrink cyclical_max_lr cyclical_step_size cyclical_decay cosine_max_lr
    cosine_min_lr cosine_period cosine_t_mult cosine_lr_shrink
"""
#: Names beyond a schema's, by a pattern of operators. The gradient or a rate's policy reads them,
#: or they cannot change a result.
_FURTHER = {
    r"\w+": """order is_test use_cudnn cudnn_exhaustive_search exhaustive_search ws_nbytes_limit
        float16_compute enable_tensor_core deterministic shared_buffer allow_broadcast_fastpath
        run_once net_pos""",
    r"(Conv|LC)\w*": """no_bias no_gradient_to_input force_algo force_algo_fwd force_algo_dgrad
        force_algo_wgrad cudnn_state algorithm algo convolution_transform_strategy kts
        training_mode""",
    r"\w+Pool\w*": "group count_include_pad training_mode",
    r"\w+WeightedSum\w*": "grad_on_weights",
    r"\w*Adagrad\w*": "round_option counter_halflife",
    "Add|Sub|Mul|Div": "use_grad_hack",
    "FC": "freeze_bias",
    "PRelu": "alpha",
    "BatchBoxCox": "naive min_block_size",
    "SoftmaxWithLoss": "only_loss",
    "Save|Load": "db_options keep_device",
    "RecurrentNetwork": """enable_rnn_executor rnn_executor_debug recompute_blobs_on_backward
        rnn_executor.num_threads rnn_executor.max_cuda_streams""",
    "LearningRate": f"{_RATE_SETTINGS} sub_policy_num_iters",
}
#: Unread arguments that published programs pass, each with the one value that asks for nothing.
_IDLE: dict[str, dict[str, Any]] = {
    r"\w*Adagrad\w*": {"decay": 1, "decay_": 0, "weight_decay_": 0},
    r"Reduce(Front|Back)\w+": {"num_reduce_dims": 1},
    "ChannelShuffle": {"kernel": 1, "stride": 1, "pad": 0},
    "ConstantFill": {"values": 0},
    "(Uniform|Gaussian|Xavier|MSRA)Fill": {"dtype": _TYPES.FLOAT},
    "GaussianFill": {"dtype": b"float"},
    "SoftmaxWithLoss": {"spatial": 0},
    "UniformIntFill": {"dtype": _TYPES.INT32},
    r"Float16\w+Fill": {"dtype": _TYPES.FLOAT16},
}
#: For each size of a window, its default and the endings of its parts, in the order of its list.
_SIZES = {
    "kernel": (None, "hw"),
    "stride": (1, "hw"),
    "dilation": (1, "hw"),
    "adj": (0, "hw"),
    "pad": (0, "tlbr"),
}
#: What is meant by names that are like several of the right ones, or like none.
_MEANT = {"pad_h": "pad_t and pad_b", "pad_w": "pad_l and pad_r", "padding": "pad or pads"}

_offered: ContextVar[frozenset[str]] = ContextVar("offered", default=frozenset())


@contextmanager
def offering(names: Iterable[str]) -> Iterator[None]:
    """Within this, keywords that go to every layer of a model need only suit some operator."""
    token = _offered.set(_offered.get().union(names))
    try:
        yield
    finally:
        _offered.reset(token)


def add_arguments(op: Any, keywords: Mapping[str, Any]) -> None:
    """Those that are None are left out. A user's own operator checks its own."""
    given = {name: value for name, value in keywords.items() if value is not None}
    if op.type == "ReduceSum" and type(given.get("axes")) is int and given["axes"] == 0:
        given["axes"] = [0]  # Caffe2's own code writes it so.
    held = {each.name for each in op.arg}
    op.arg.extend(make_argument(name, value) for name, value in given.items())
    schema = schemas().get(op.type) if given else None
    if schema is None or not schema.is_builtin:
        return
    values = {each.name: value_of(each) for each in op.arg}
    try:
        for name in given:
            if name in held:
                raise BadValue(f"{name} is given both as a keyword and in arg")
            _check_one(schema, name, values[name])
            if op.type != "Clip":  # A bound beyond float32 is as good as none.
                _check_range(name, given[name])
        _check_together(schema, op, values, given)
    except Error as error:
        raise NetError(f"{op.type}: {error}") from None


@cache
def _kinds(schema: Schema) -> dict[str, str]:
    """Of each argument that an operator takes. A gradient is handed those of its forward one."""
    forward = schemas().get(re.sub("Grad(ient)?$", "", schema.name), schema)
    further = [text for pattern, text in _FURTHER.items() if re.fullmatch(pattern, forward.name)]
    kinds = dict.fromkeys(" ".join(further).split(), "Any")
    return kinds | {each.name: each.kind for each in [*forward.args, *schema.args]}


def _check_one(schema: Schema, name: str, value: Any) -> None:
    kinds = _kinds(schema)
    if name not in kinds:
        if not _may_go_unread(schema, name, value):
            raise BadValue(f"it has no argument {name}: {_advice(schema, name)}")
    elif kinds[name] in ("Ints", "Strings") and not is_list(value):
        shown = brief(value.decode(errors="replace") if isinstance(value, bytes) else value)
        mended = f"{name[:-1]}={shown}" if name[:-1] in kinds else f"{name}=[{shown}]"
        raise BadValue(f"{name} is {shown}, but must be a list: write {mended}")
    elif kinds[name] not in ("Any", "Ints", "Strings") and is_list(value) and f"{name}s" in kinds:
        raise BadValue(f"{name} is a list, but must be one value: write {name}s={list(value)}")
    else:
        converted(name, kinds[name], value)


def _check_range(name: str, value: Any) -> None:
    """An argument holds float32, whatever the dtype that it is for."""
    if isinstance(value, list | tuple) and any(isinstance(each, float) for each in value):
        value = np.asarray(value)
    if isinstance(value, float) or (isinstance(value, np.ndarray) and value.dtype == FLOAT64):
        in_dtype(value, FLOAT32, name)


def _may_go_unread(schema: Schema, name: str, value: Any) -> bool:
    if name in _offered.get() and any(name in _kinds(each) for each in schemas().values()):
        return True
    if schema.name in ("Python", "PythonGradient"):  # Programs note things on these for themselves.
        return True
    if schema.name == "LearningRate" and (part := re.fullmatch(r"sub_policy_\d+_(\w+)", name)):
        return part[1] in ("policy", "lr_scale", *_RATE_SETTINGS.split())
    idle = [found for pattern, found in _IDLE.items() if re.fullmatch(pattern, schema.name)]
    return any(name in found and found[name] == value for found in idle)


def _advice(schema: Schema, name: str) -> str:
    if name in _MEANT and "pads" in _kinds(schema):
        return f"write {_MEANT[name]}"
    own = [each.name for each in schema.args]
    near = difflib.get_close_matches(name, own, 1, 0.7) or difflib.get_close_matches(
        name, _kinds(schema), 1, 0.8
    )
    return f"did you mean {near[0]}?" if near else f"it takes {', '.join(own) or 'none'}"


def _check_together(
    schema: Schema, op: Any, values: Mapping[str, Any], written: Mapping[str, Any]
) -> None:
    """Arguments that count only beside others, or that others override."""
    own = {each.name for each in schema.args}
    for name in _SIZES:
        if f"{name}s" in own and any(each.startswith(name) for each in written):
            _check_size(name, values, is_by_axis=schema.name in ("Im2Col", "Col2Im"))
    if "axis_str" in own and "broadcast" not in values and schema.name != "SumReduceLike":
        for name, default in ("axis", -1), ("axis_str", b""):
            if name in written and values[name] != default:
                raise BadValue(f"{name} counts only with broadcast=1: add that, or leave it out")
    has_bias = "b" in schema.inputs.names and len(op.input) == len(schema.inputs.names)
    if has_bias and "no_bias" in _kinds(schema) and written.get("no_bias"):
        raise BadValue(f"no_bias is set, but {op.input[-1]!r} is its bias: leave out one of them")


def _check_size(name: str, values: Mapping[str, Any], is_by_axis: bool) -> None:
    """Whichever spelling of a size is read, all that are given must say the same."""
    default, endings = _SIZES[name]
    one, listed = values.get(name), values.get(f"{name}s") or ()
    if not is_list(listed):
        listed = ()
    if one is not None and any(size != one for size in listed):
        raise BadValue(f"{name} is {one}, but {name}s is {list(listed)}: give one of them")
    parts = [f"{name}_{ending}" for ending in endings]
    missing = [part for part in parts if part not in values]
    if (is_by_axis and name != "pad") or not (missing or listed or one is not None):
        return
    sizes = listed or [default if one is None else one] * len(parts)
    for part, size in zip(parts, sizes, strict=False):
        if values.get(part, size) == size:
            continue
        if listed or one is not None:
            whole = f"{name}s is {list(listed)}" if listed else f"{name} is {one}"
            wanted = f"only {name}, or {name}s, or all of {', '.join(parts)}"
            raise BadValue(f"{part} is {values[part]}, but {whole}: give {wanted}")
        added = ", ".join(x if default is None else f"{x}={default}" for x in missing)
        raise BadValue(f"{part} counts only with all of {', '.join(parts)}: add {added}")
