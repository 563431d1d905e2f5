"""Fourier transforms. A last axis holds the real part, and any imaginary one."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from demitasse import ir
from demitasse.errors import BadValue
from demitasse.ir.arguments import integer
from demitasse.ir.values import Value
from demitasse.onnx.operators.common import along, axis_in, mapped, number, one_size, shaped, single
from demitasse.onnx.registry import operator
from demitasse.onnx.tensors import dtype_from
from demitasse.ops.linear import matmul
from demitasse.ops.movement import resized

#: Frames of up to this length are multiplied by a matrix.
_LONGEST_FRAME = 1024


def _parts(x: Value) -> int:
    if x.ndim < 2 or x.shape[-1] not in (1, 2):
        raise BadValue(f"the signal has shape {x.shape}, but must end with an axis of size 1 or 2")
    return ir.pin(x.shape[-1])


def _transform(x: Value, length: int, axis: int, is_inverse: bool, is_onesided: bool) -> Value:
    is_real = is_inverse and is_onesided
    if is_onesided and _parts(x) != 1 + is_inverse:
        raise BadValue("a one-sided transform is from real numbers, and its inverse is to them")

    def transform(x: Any, length: int) -> Any:
        signal = x[..., 0] if x.shape[-1] == 1 else x[..., 0] + 1j * x[..., 1]
        name = "i" * is_inverse + "r" * is_onesided + "fft"
        found = getattr(np.fft, name)(signal, length, axis)
        return found[..., None] if is_real else np.stack([found.real, found.imag], -1)

    count = length // 2 + 1 if is_onesided and not is_inverse else length
    shape = *resized(x.shape[:-1], axis, count), 2 - is_real
    return ir.host(transform, [x], shape, x.dtype, sizes=[length])


@operator("DFT")
def _dft(
    x: Value, length: Value | None = None, axis: Any = -2, *, inverse: int, onesided: int
) -> Value:
    if (chosen := axis_in(x, number(axis, "axis"))) == x.ndim - 1:
        raise BadValue("the last axis holds the parts of each number, and cannot be transformed")
    _parts(x)
    usual = 2 * (x.shape[chosen] - 1) if inverse and onesided else x.shape[chosen]
    count = integer(one_size(length, "dft_length") if length else usual, "dft_length", 1)
    return _transform(x, count, chosen, bool(inverse), bool(onesided))


def _basis(window: Any, bins: int, parts: int) -> Any:
    """From each sample's parts to each frequency's."""
    turns = np.outer(np.arange(len(window)), np.arange(bins)) % len(window) / len(window)
    waves = np.exp(-2j * np.pi * turns)
    waves = np.where(turns * 4 % 1 == 0, waves.round(), waves) * window.astype(float)[:, None]
    rows = np.stack([waves, 1j * waves][:parts], 1)
    return np.stack([rows.real, rows.imag], -1).reshape(len(window) * parts, 2 * bins)


@operator("STFT")
def _stft(
    x: Value,
    step: Value,
    window: Value | None = None,
    length: Value | None = None,
    *,
    onesided: int,
) -> Value:
    x = ir.reshape(x, (*x.shape, 1)) if x.ndim == 2 else x  # As PyTorch exports a real signal.
    if x.ndim != 3 or not (window or length):
        raise BadValue("it needs a signal of 3 axes, and a window or a frame_length")
    size = number(length, "frame_length") if length else ir.pin(window.size if window else 0)
    size, hop = (
        integer(size, "frame_length", 1),
        integer(number(step, "frame_step"), "frame_step", 1),
    )
    (batch, samples, _), parts = x.shape, _parts(x)
    if samples < size:
        raise BadValue(f"the signal has {samples} samples, but a frame has {size}")
    window = (
        shaped(window, [size], "window") if window else ir.constant(1, x.dtype).broadcast([size])
    )
    x, count = ir.copy(x) if not x.is_contiguous else x, (samples - size) // hop + 1
    first, sample, _ = x.strides
    strides = first, min(hop, 1 << 40) * sample, sample, x.dtype.itemsize
    frames = replace(x, shape=(batch, count, size, parts), strides=strides, is_view=True)
    if size > _LONGEST_FRAME or (onesided and parts > 1):
        tapered = mapped(lambda x, w: x * w, None, [frames, along(window, 2, 4)])
        return _transform(tapered, size, 2, False, bool(onesided))
    bins = size // 2 + 1 if onesided else size
    basis = ir.host(lambda w: _basis(w, bins, parts), [window], (size * parts, 2 * bins), x.dtype)
    found = matmul(ir.reshape(frames, (batch, count, size * parts)), basis)
    result: Value = ir.reshape(found, (batch, count, bins, 2))
    return result


@operator("MelWeightMatrix")
def _mel_weights(
    bands: Value, length: Value, rate: Value, lowest: Value, highest: Value, *, output_datatype: int
) -> Value:
    count = integer(number(bands, "num_mel_bins"), "num_mel_bins", 0)
    size = integer(number(length, "dft_length"), "dft_length", 0)

    def weights(rate: Any, lowest: Any, highest: Any) -> Any:
        low, high = (2595 * np.log10(1 + x / 700) for x in (lowest, highest))
        mels = low + np.arange(count + 2) * (high - low) / (count + 2)
        edges = (size + 1) * 700 * (10 ** (mels / 2595) - 1) // rate
        if not ((edges >= 0) & (edges <= size // 2 + 1)).all():
            raise BadValue("the edges must lie between 0 and half the sample rate")
        bins, (left, centre, right) = (
            np.arange(size // 2 + 1)[:, None],
            (edges[n:][:count] for n in range(3)),
        )
        rising = (bins - left) / np.maximum(centre - left, 1) + (bins == centre) * (left == centre)
        falling = (right - bins) / np.maximum(right - centre, 1)
        return np.maximum(
            np.where((bins < centre) | (bins == centre) & (centre == right), rising, falling), 0
        )

    ends = [single(x, "an input") for x in (rate, lowest, highest)]
    return ir.host(weights, ends, (size // 2 + 1, count), dtype_from(output_datatype))
