"""Caffe2's operators. Importing a module registers those in it."""

from demitasse.caffe2.operators import (
    activations,
    adagrad,
    arithmetic,
    cells,
    checkpoints,
    convolution,
    databases,
    distances,
    fillers,
    images,
    indexing,
    lengths,
    linear,
    losses,
    mpi,
    normalization,
    optimizers,
    padded,
    pooling,
    quantized,
    recurrent,
    reductions,
    schedules,
    segments,
    shapes,
    summaries,  # noqa: F401
    unary,
    utility,
)

#: In the order of the reference page.
FAMILIES = (
    *(segments, lengths, padded, reductions, quantized, arithmetic, unary, activations, linear),
    *(distances, convolution, pooling, images, normalization, shapes, indexing, fillers, losses),
    *(adagrad, optimizers, schedules, cells, recurrent, checkpoints, databases, mpi, utility),
)
