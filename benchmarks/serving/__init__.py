"""Published transformers, voices and quantized models, against ONNX Runtime and OpenVINO.

Each has a case with one shape, and a case in which every request of a cycle has another.
"""

from typing import NamedTuple

import numpy as np

from benchmarks.harness import TOLERANCE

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


#: How to draw a request of a size, the fixed size, and the cycle of sizes.
MODELS = {
    "MiniLM": (_sentence, 64, range(9, 128, 13)),
    "MiniLM, int8": (_sentence, 64, range(9, 128, 13)),
    "distilgpt2 decoding": (_token, 100, range(100, 108)),
    "distilgpt2 decoding, 4 bits": (_token, 100, range(100, 108)),
    "Whisper-tiny's encoder": (_spectrogram, 3000, (700, 1300, 2100)),
    "Piper": (_phonemes, 60, (25, 50, 90)),
    "Kokoro": (_styled, 12, (7, 15)),
    "ResNet-18, static int8": (photo, 224, range(160, 300, 27)),
    "ResNet-18, dynamic int8": (photo, 224, range(160, 300, 27)),
}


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
        """A value that rounds the other way moves all that follow from it."""
        return 0.15 if "int8" in self.name else TOLERANCE

    def way(self, run):
        """It runs each request, and gives the last one's first result.

        Kokoro takes the phase of bins near 0, so only the length of its speech can be compared.
        """
        (draw, size, sizes), rng = MODELS[self.name], np.random.default_rng(0)
        requests = [draw(rng, each) for each in (sizes if self.varies else [size])]

        def serve(_):
            for request in requests:
                first = run(request)[0].ravel()
            return (np.array([first.size]) if self.name == "Kokoro" else first,)

        return serve


def prepare(case):
    from benchmarks.serving.files import file_of

    return case._replace(path=file_of(case.name))


def share_of_limit(case, seconds):
    return ""


def cases(seed, full):
    return [Case(name, varies) for name in MODELS for varies in (False, True)]
