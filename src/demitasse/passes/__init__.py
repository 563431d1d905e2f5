"""Rewrites of a graph. They keep its results, up to rounding."""

from collections.abc import Callable, Sequence

from demitasse.ir.control import Cond, Scan
from demitasse.ir.graph import Graph
from demitasse.passes.attention import fuse_attention
from demitasse.passes.bags import gather_in_reductions
from demitasse.passes.batches import split_batches
from demitasse.passes.control import inline_bodies
from demitasse.passes.folding import drop_dead, fold_constants, fold_erf, fold_scales, write_sizes
from demitasse.passes.fusion import follow_products, fuse_loads, fuse_stores, merge_elementwise
from demitasse.passes.gathers import fuse_gathers, share_sorts
from demitasse.passes.joins import share_joins
from demitasse.passes.layout import channels_last
from demitasse.passes.rows import fuse_rows
from demitasse.passes.views import fold_views, own_outputs
from demitasse.passes.widening import read_halves

Passes = Sequence[Callable[[Graph], None]]

FOR_CALLS: Passes = fold_views, merge_elementwise, own_outputs
FOR_MODELS: Passes = (
    fold_views,
    read_halves,
    fold_constants,
    write_sizes,
    fold_erf,
    fold_scales,
    gather_in_reductions,
    merge_elementwise,
    fuse_attention,
    channels_last,
    follow_products,
    fuse_stores,
    fuse_loads,
    fuse_rows,
    own_outputs,
    share_joins,
    split_batches,
)
#: For programs whose weights are inputs, such as a step of training.
FOR_STEPS: Passes = (
    fold_views,
    fold_constants,
    write_sizes,
    fuse_gathers,
    share_sorts,
    follow_products,
    fuse_stores,
    fuse_loads,
    own_outputs,
)
#: Each node must be timed on its own.
FOR_PROFILES: Passes = [each for each in FOR_MODELS if each is not split_batches]


def optimize(graph: Graph, passes: Passes, inlines: bool = True) -> None:
    """A pass may leave behind needless nodes. A back end runs loops that are not inlined."""
    drop_dead(graph)
    for rewrite in passes:
        rewrite(graph)
        drop_dead(graph)
    if inlines and any(isinstance(node.primitive, Scan | Cond) for node in graph.nodes):
        inline_bodies(graph, lambda body: optimize(body, passes))
        drop_dead(graph)
