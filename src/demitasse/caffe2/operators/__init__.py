"""Caffe2's operators. Importing a module registers those in it."""

from demitasse.caffe2.operators import (
    activations,
    arithmetic,
    convolution,
    distances,
    fillers,
    images,
    indexing,
    lengths,
    linear,
    losses,
    normalization,
    padded,
    pooling,
    quantized,
    reductions,
    segments,
    shapes,
    unary,
    utility,
)

#: In the order of the reference page.
FAMILIES = (
    *(segments, lengths, padded, reductions, quantized, arithmetic, unary, activations, linear),
    *(distances, convolution, pooling, images, normalization, shapes, indexing, fillers, losses),
    utility,
)
