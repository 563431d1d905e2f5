"""Which of PyG's functions are diverted, and to what."""

from __future__ import annotations

import importlib
import logging
from typing import Any

from demitasse.torch import scatter
from demitasse.torch.pyg import graphs, layers, rewiring, utilities
from demitasse.torch.pyg.diversions import divert, restore_all
from demitasse.torch.pyg.messages import MESSAGES, stock_name

#: We rely on what its private functions do, so a version is known only once it is tested.
_VERSIONS = ("2.8.",)
_FUNCTIONS: dict[str, list[Any]] = {
    "utils._scatter": [utilities.scatter],
    "utils._segment": [utilities.segment],
    "utils._softmax": [utilities.softmax],
    "utils._spmm": [utilities.spmm],
    "utils.loop": [rewiring.add_self_loops, rewiring.remove_self_loops],
    "nn.conv.gcn_conv": [rewiring.gcn_norm],
}


def apply() -> None:
    pyg = importlib.import_module("torch_geometric")
    found = importlib.import_module("torch_geometric.typing")
    if getattr(found, "torch_scatter", None) is scatter:  # It was imported before PyG.
        vars(found).update(WITH_TORCH_SCATTER=False, torch_scatter=object)
    if not (version := getattr(pyg, "__version__", "")).startswith(_VERSIONS):
        known = ", ".join(f"{each}x" for each in _VERSIONS)
        message = "install() leaves PyTorch Geometric %s as it is, as it knows only %s"
        logging.getLogger("demitasse").warning(message, version, known)
        return
    for name, functions in _FUNCTIONS.items():
        module = importlib.import_module(f"torch_geometric.{name}")
        for ours in functions:
            divert(getattr(module, ours.__name__), ours)
    divert(pyg.nn.MessagePassing._set_jittable_templates, _generate)
    classes = [pyg.nn.MessagePassing]
    for each in classes:
        _divert_generated(each)
        classes += each.__subclasses__()


def undo() -> None:
    restore_all()
    graphs.forget_all()


def _generate(theirs: Any, layer: Any, *options: Any) -> None:
    """PyG writes the methods of a class when its first layer is built."""
    theirs(layer, *options)
    _divert_generated(type(layer))


def _divert_generated(cls: Any) -> None:
    if stock_name(cls.message) in MESSAGES and _is_generated(cls, "propagate"):
        divert(cls._jinja_propagate, layers.propagate)
    if stock_name(cls.edge_update) == "GATConv.edge_update" and _is_generated(cls, "edge_updater"):
        divert(cls._jinja_edge_updater, layers.edge_updater)


def _is_generated(cls: Any, name: str) -> bool:
    """Where it cannot write one, PyG keeps the class's own method under the same name."""
    function = vars(cls).get(f"_jinja_{name}")
    return function is not None and function is not vars(cls).get(f"_orig_{name}")
