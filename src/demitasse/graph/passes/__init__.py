"""Rewrites of a flow that keep its results, up to rounding."""

from demitasse.graph.flow import Flow
from demitasse.graph.passes.bags import gather_in_reductions
from demitasse.graph.passes.batches import split_batches
from demitasse.graph.passes.folding import drop_dead, fold_constants, fold_scales
from demitasse.graph.passes.fusion import fuse_stores, merge_pointwise
from demitasse.graph.passes.joins import share_joins
from demitasse.graph.passes.layout import channels_last, own_outputs
from demitasse.graph.passes.widening import read_halves


def optimize(flow: Flow) -> None:
    """A pass may leave behind the steps that it has made needless."""
    for rewrite in (
        drop_dead,
        read_halves,
        fold_constants,
        fold_scales,
        gather_in_reductions,
        merge_pointwise,
        channels_last,
        fuse_stores,
        own_outputs,
        share_joins,
        split_batches,
    ):
        rewrite(flow)
        drop_dead(flow)
