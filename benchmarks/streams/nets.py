"""The models in PyTorch, and their ONNX files."""

import os
import warnings

import numpy as np
import onnx
import torch
from torch import nn
from torch.nn import functional

from benchmarks import streams
from benchmarks.models import architectures, folder
from benchmarks.streams.requests import FEATURES, HEADS, LAYERS, floats, requests

_TEXTS = {
    streams.CONVOLUTION: """(float[1, 64, H, W] x, float[64, 64, 3, 3] w)
        => (float[1, 64, H, W] y) {
        y = Conv<pads = [1, 1, 1, 1]>(x, w)
    }""",
    streams.PRODUCT: """(float[N, 512] x, float[512, 512] w) => (float[N, 512] y) {
        y = MatMul(x, w)
    }""",
    streams.NONZERO: """(float[N, 128] x, float[N] scores) => (float[K, 128] y) <float zero = {0}> {
        is_kept = Greater(scores, zero)
        found = NonZero(is_kept)
        places = Transpose(found)
        kept = GatherND(x, places)
        product = MatMul(kept, first)
        y = Relu(product)
    }""",
    streams.DURATIONS: """(float[N, 128] x, float[N] logs) => (float[T, 128] y)
        <int64 zero = {0}, int64 one = {1}, int64[1] last = {1}> {
        exact = Exp(logs)
        whole = Ceil(exact)
        durations = Cast<to = 7>(whole)
        ends = CumSum(durations, zero)
        total = ReduceSum<keepdims = 0>(durations)
        frames = Range(zero, total, one)
        column = Unsqueeze(frames, last)
        is_over = GreaterOrEqual(column, ends)
        over = Cast<to = 7>(is_over)
        phonemes = ReduceSum<keepdims = 0>(over, last)
        repeated = Gather(x, phonemes)
        product = MatMul(repeated, first)
        y = Relu(product)
    }""",
    streams.BRANCHES: """(float[N, 128] x, bool odd) => (float[N, 128] y) {
        hidden = MatMul(x, first)
        y = If(odd) <
            then_branch = yes () => (float[N, 128] a) { p = MatMul(hidden, second) a = Relu(p) },
            else_branch = no () => (float[N, 128] b) { q = Relu(hidden) b = MatMul(q, second) }
        >
    }""",
}


class Unavailable(Exception):
    """A model cannot be downloaded."""


def download(repository, file):
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    try:
        from huggingface_hub import hf_hub_download

        return hf_hub_download(repository, file)
    except Exception as error:  # Its HTTP client's errors share no other base.
        raise Unavailable(f"{repository}'s {file} cannot be downloaded: {error}") from error


def _minilm_weights():
    return download(f"sentence-transformers/{streams.MINILM}", "model.safetensors")


def minilm():
    """BERT as Transformers computes it, with fused attention."""
    from safetensors.torch import load_file

    weights = {name: x.clone() for name, x in load_file(_minilm_weights()).items()}

    def linear(x, name):
        return functional.linear(x, weights[f"{name}.weight"], weights[f"{name}.bias"])

    def norm(x, name):
        scale, bias = (weights[f"{name}.LayerNorm.{each}"] for each in ("weight", "bias"))
        return functional.layer_norm(x, x.shape[-1:], scale, bias, 1e-12)

    def run(input_ids, attention_mask, token_type_ids):
        positions = torch.arange(input_ids.shape[1])
        ids = {"word": input_ids, "token_type": token_type_ids, "position": positions}
        x = sum(
            functional.embedding(ids[k], weights[f"embeddings.{k}_embeddings.weight"]) for k in ids
        )
        x, mask = norm(x, "embeddings"), attention_mask[:, None, None].bool()
        for layer in (f"encoder.layer.{number}" for number in range(6)):
            parts = (linear(x, f"{layer}.attention.self.{k}") for k in ("query", "key", "value"))
            heads = (part.unflatten(2, (12, -1)).transpose(1, 2) for part in parts)
            y = functional.scaled_dot_product_attention(*heads, mask).transpose(1, 2).flatten(2)
            x = norm(x + linear(y, f"{layer}.attention.output.dense"), f"{layer}.attention.output")
            y = functional.gelu(linear(x, f"{layer}.intermediate.dense"))
            x = norm(x + linear(y, f"{layer}.output.dense"), f"{layer}.output")
        return (x,)

    return run


class _Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(FEATURES, FEATURES, bidirectional=True)

    def forward(self, x):
        return self.lstm(x)[0]


class _Decoder(nn.Module):
    """One token's step. It takes each layer's keys and values, and gives them back one longer."""

    def __init__(self, width=HEADS * 32):
        super().__init__()

        def layer():
            wide = nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
            project = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
            feed = nn.Sequential(nn.LayerNorm(width), *wide)
            return nn.ModuleList([project, nn.Linear(width, width), feed])

        self.layers = nn.ModuleList(layer() for _ in range(LAYERS))

    def forward(self, x, *past):
        present = []
        for number, (project, merge, feed) in enumerate(self.layers):
            query, *new = project(x).view(1, 3 * HEADS, 1, -1).split(HEADS, 1)
            present += [torch.cat([past[2 * number + i], new[i]], 2) for i in (0, 1)]
            x = x + merge(
                functional.scaled_dot_product_attention(query, *present[-2:]).view(1, 1, -1)
            )
            x = x + feed(x)
        return x, *present


#: How to build each, and the axes of its inputs that vary.
_NETS = {
    streams.RESNET: (architectures.ARCHITECTURES["ResNet-18"], lambda name: [2, 3]),
    streams.LSTM: (_Recurrent, lambda name: [0]),
    streams.DECODER: (_Decoder, lambda name: [] if name == "x" else [2]),
}


def _example(case):
    return requests(case._replace(sizes=case.sizes[:1]))[0]


def module(case):
    """The net that `prepare` exports."""
    return architectures.settled(_NETS[case.name][0], _example(case))


def prepare(case):
    """The case with its ONNX file, if it has one."""
    path = os.path.join(folder(), "stream.onnx")
    if case.name == streams.MINILM:
        path, _ = download(f"Xenova/{streams.MINILM}", "onnx/model.onnx"), _minilm_weights()
    elif case.name in _TEXTS:
        text = _TEXTS[case.name]
        model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 17]> net {text}')
        for seed, name in enumerate(["first", "second"], 1):
            if name in text:
                weight = floats(FEATURES, FEATURES, seed=seed) / np.float32(FEATURES**0.5)
                model.graph.initializer.append(onnx.numpy_helper.from_array(weight, name))
        onnx.save(model, path)
    elif case.name in _NETS:
        inputs = _example(case)
        axes = {name: {i: f"axis{i}" for i in _NETS[case.name][1](name)} for name in inputs}
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            options = {"dynamo": False, "input_names": list(inputs), "dynamic_axes": axes}
            torch.onnx.export(
                module(case), (*map(torch.from_numpy, inputs.values()),), path, **options
            )
    else:
        return case
    return case._replace(path=path)
