"""Each model's ONNX file: as published, or exported from its published weights, or quantized."""

import functools
import logging
import os
import warnings

import numpy as np
import onnx
import torch
from torch.nn import functional

from benchmarks import serving
from benchmarks.models import architectures, folder
from benchmarks.streams.nets import download

_PUBLISHED = {
    "MiniLM": ("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"),
    "MiniLM, int8": ("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx"),
    "Piper": ("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"),
    "Kokoro": ("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx"),
}


class _Pretrained(torch.nn.Module):
    def __init__(self, repository, prefix):
        from safetensors.torch import load_file

        super().__init__()
        for name, x in load_file(download(repository, "model.safetensors")).items():
            if name.startswith(prefix):
                self.register_buffer(name.removeprefix(prefix).replace(".", "_"), x.clone())

    def of(self, name):
        return getattr(self, f"{name}_weight"), getattr(self, f"{name}_bias", None)

    def norm(self, x, name):
        return functional.layer_norm(x, self.of(name)[0].shape, *self.of(name))


class _Whisper(_Pretrained):
    def __init__(self):
        super().__init__("openai/whisper-tiny", "model.encoder.")

    def forward(self, x):
        def linear(x, name):
            return functional.linear(x, *self.of(name))

        for name, stride in ("conv1", 1), ("conv2", 2):
            x = functional.gelu(functional.conv1d(x, *self.of(name), stride, 1))
        x = x.transpose(1, 2) + self.embed_positions_weight[: x.shape[2]]
        for layer in (f"layers_{number}" for number in range(4)):
            y = self.norm(x, f"{layer}_self_attn_layer_norm")
            parts = (linear(y, f"{layer}_self_attn_{part}_proj") for part in "qkv")
            y = functional.scaled_dot_product_attention(
                *(p.reshape(1, -1, 6, 64).transpose(1, 2) for p in parts)
            )
            x = x + linear(y.transpose(1, 2).reshape(1, -1, 384), f"{layer}_self_attn_out_proj")
            y = linear(self.norm(x, f"{layer}_final_layer_norm"), f"{layer}_fc1")
            x = x + linear(functional.gelu(y), f"{layer}_fc2")
        return self.norm(x, "layer_norm")


class _Decoder(_Pretrained):
    """One token's step. It takes each layer's keys and values, and gives them back one longer."""

    def __init__(self):
        super().__init__("distilbert/distilgpt2", "transformer.")

    def forward(self, ids, *past):
        def linear(x, name):
            weight, bias = self.of(name)
            return x @ weight + bias

        x, present = (
            functional.embedding(ids, self.wte_weight) + self.wpe_weight[past[0].shape[2]],
            [],
        )
        for n in range(6):
            parts = linear(self.norm(x, f"h_{n}_ln_1"), f"h_{n}_attn_c_attn")
            query, *new = parts.view(1, 36, 1, 64).split(12, 1)
            present += [torch.cat([past[2 * n + i], new[i]], 2) for i in (0, 1)]
            y = functional.scaled_dot_product_attention(query, *present[-2:])
            x = x + linear(y.view(1, 1, -1), f"h_{n}_attn_c_proj")
            y = linear(self.norm(x, f"h_{n}_ln_2"), f"h_{n}_mlp_c_fc")
            x = x + linear(functional.gelu(y, approximate="tanh"), f"h_{n}_mlp_c_proj")
        return functional.linear(self.norm(x, "ln_f"), self.wte_weight), *present


def _export(module, inputs, path):
    axes = {
        name: {i: f"axis{i}" for i in ((2, 3) if x.shape[1] == 3 else (2,))}
        for name, x in inputs.items()
        if x.ndim > 2
    }
    options = {
        "dynamo": False,
        "input_names": list(inputs),
        "dynamic_axes": axes,
        "opset_version": 17,
    }
    torch.onnx.export(module, (*map(torch.from_numpy, inputs.values()),), path, **options)


def _make(name, path):
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    from onnxruntime import quantization
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    logging.disable(logging.WARNING)
    (draw, size, *_), rng = serving.MODELS[name], np.random.default_rng(1)
    inputs = draw(rng, size)
    if name.endswith("4 bits"):
        quantizer = MatMulNBitsQuantizer(onnx.load(file_of("distilgpt2 decoding")), block_size=32)
        quantizer.process()
        onnx.save(quantizer.model.model, path)
    elif not name.startswith("ResNet"):
        _export(_Decoder() if name.startswith("distil") else _Whisper(), inputs, path)
    else:
        _export(
            architectures.settled(architectures.ARCHITECTURES["ResNet-18"], inputs), inputs, path
        )

    class Photos(quantization.CalibrationDataReader):
        get_next = functools.partial(next, (draw(rng, size) for _ in range(4)), None)

    unsigned = quantization.QuantType.QUInt8
    if "static" in name:
        quantization.quantize_static(
            path, path, Photos(), per_channel=True, reduce_range=True, activation_type=unsigned
        )
    elif "dynamic" in name:
        quantization.quantize_dynamic(path, path, weight_type=unsigned)


@functools.cache
def file_of(name):
    if name in _PUBLISHED:
        return download(*_PUBLISHED[name])
    path = os.path.join(folder(), f"served{[*serving.MODELS].index(name)}.onnx")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        _make(name, path)
    return path
