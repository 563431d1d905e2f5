"""Published transformers, voices and quantized models, against ONNX Runtime and OpenVINO.

Each has a case with one shape, and a stream of requests in which no shape occurs twice.
"""

import functools
from typing import NamedTuple

import numpy as np

from benchmarks.harness import ROUNDS, TOLERANCE

PEERS = ("onnxruntime", "openvino")


def _sentence(rng, tokens):
    ids = rng.integers(1000, 20000, (1, tokens))
    return {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}


def _token(rng, before):
    past = {f"past{n}": rng.standard_normal((1, 12, before, 64), np.float32) for n in range(12)}
    return {"ids": rng.integers(0, 50000, (1, 1)), **past}


def _spectrogram(rng, frames):
    return {"x": rng.standard_normal((1, 80, frames), np.float32) / 2}


def _phonemes(rng, count):
    """With no noise, so that the voices agree."""
    ids = rng.integers(14, 39, (1, count))
    return {"input": ids, "input_lengths": np.int64([count]), "scales": np.float32([0, 1, 0])}


def _styled(rng, count):
    style = rng.standard_normal((1, 256), np.float32) / 10
    return {"input_ids": rng.integers(43, 69, (1, count)), "style": style, "speed": np.float32([1])}


def photo(rng, side):
    return {"x": rng.standard_normal((1, 3, side, 448 - side), np.float32)}


#: How to draw a request of a size; the fixed size; a stream's sizes, and its requests in a round.
MODELS = {
    "MiniLM": (_sentence, 64, range(8, 128), 16),
    "MiniLM, int8": (_sentence, 64, range(8, 128), 16),
    "distilgpt2 decoding": (_token, 100, range(70, 134), 8),
    "distilgpt2 decoding, 4 bits": (_token, 100, range(70, 134), 8),
    "Whisper-tiny's encoder": (_spectrogram, 3000, range(700, 2100), 2),
    "Piper": (_phonemes, 60, range(25, 90), 3),
    "Kokoro": (_styled, 12, range(6, 20), 1),
    "ResNet-18, static int8": (photo, 224, range(160, 290), 6),
    "ResNet-18, dynamic int8": (photo, 224, range(160, 290), 6),
}
WARM_UP = 6


class Case(NamedTuple):
    name: str
    varies: bool
    #: Its ONNX file, once it is prepared.
    path: str = ""

    def __str__(self):
        return f"{self.name}, {'changing shapes' if self.varies else 'fixed shape'}"

    @property
    def group(self):
        return str(self)

    @property
    def tolerance(self):
        """A value that rounds the other way moves all that follow from it.

        So two int8 MiniLMs can be nearly as far apart as each is from the floats, which is 0.2.
        """
        return 0.25 if "int8" in self.name else TOLERANCE

    @property
    def warm_up(self):
        return WARM_UP * self.varies

    @property
    def sizes(self):
        _, size, sizes, count = MODELS[self.name]
        order = np.random.default_rng(0).permutation(sizes).tolist()
        return order[: WARM_UP + ROUNDS * count] if self.varies else [size]

    def way(self, run):
        """For a stream, a call for each request. Each gives its first result.

        Kokoro takes the phase of bins near 0, so only the length of its speech can be compared.
        """

        def serve(request, repeat=0):
            first = run(request)[0].ravel()
            return (np.array([first.size]) if self.name == "Kokoro" else first,)

        draw, rng = MODELS[self.name][0], np.random.default_rng(0)
        calls = [functools.partial(serve, draw(rng, size)) for size in self.sizes]
        return calls if self.varies else calls[0]


def prepare(case):
    from benchmarks.serving.files import file_of

    return case._replace(path=file_of(case.name))


def share_of_limit(case, seconds):
    return ""


def cases(seed, full):
    return [Case(name, varies) for name in MODELS for varies in (False, True)]
