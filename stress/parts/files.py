"""Damaged copies of sound files. Each is refused with our error, or gives settled results."""

import re
import tempfile
from pathlib import Path

import numpy as np

import demitasse as dm
from stress import messages
from stress.confinement import bits, confine, settled
from stress.samples import KINDS
from stress.spoiling import WILD_INTEGERS
from tests.ops.records import pick

confine()
_WEIGHTED = [kind for kind, (_, share) in KINDS.items() for _ in range(share)]
_RANDOM = re.compile(rb"Random|Dropout|Bernoulli|Multinomial")  # Of ONNX's operators.


def _scratched(rng, data):
    """The bytes with one piece replaced, and words for that."""
    start, size = int(rng.integers(len(data))), pick(rng, [1, 1, 2, 8, 60])
    other, wild = rng.integers(len(data)), pick(rng, WILD_INTEGERS)
    count, piece = pick(
        rng,
        [
            (1, bytes([data[start] ^ 1 << rng.integers(8)])),
            (1, bytes([pick(rng, [0, 1, 2, 127, 128, 255])])),
            (size, rng.bytes(size)),
            (size, bytes(size)),
            (size, data[other : other + size]),
            (4, wild.to_bytes(8, "little", signed=True)[:4]),
            (1, b"%d" % wild),
            (0, data[start : start + size]),
            (size, b""),
            (len(data), b""),
        ],
    )
    return data[:start] + piece + data[start + count :], f"{count} bytes at {start} are {piece}"


def _encoded(file):
    return file.encode(*file.content) if file.encode else file.content


def _damaged(rng, file):
    if file.encode and rng.random() < 0.75:
        changes = [messages.spoil(rng, pick(rng, file.content)) for _ in range(rng.integers(1, 3))]
        return _encoded(file), ", ".join(changes)
    return _scratched(rng, _encoded(file))


def _assert_agree(ours, theirs):
    for name, x in ours.items():
        assert (x.shape, x.dtype) == (theirs[name].shape, theirs[name].dtype), name
        if x.dtype.kind in "biuO":
            np.testing.assert_array_equal(x, theirs[name], name)
            continue
        y = theirs[name].astype(float)
        bound = np.abs(y).max(initial=1) * (2e-3 if x.itemsize > 2 else 5e-2)
        np.testing.assert_allclose(x.astype(float), y, rtol=0, atol=bound, err_msg=name)


def trial(rng, log):
    log.doing(f"drawing a sample of {(kind := pick(rng, _WEIGHTED))}")
    sample = KINDS[kind][0](rng)
    with tempfile.TemporaryDirectory() as name:
        folder, victim = Path(name), pick(rng, list(sample.files))
        contents = {name: _encoded(file) for name, file in sample.files.items()}
        for name, data in contents.items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_bytes(data)
        sound = sample.use(folder) if sample.is_sealed else None
        data, change = _damaged(rng, sample.files[victim])
        log.doing(f"{kind}, {sample.name}: in {victim}, {change}")
        (folder / victim).write_bytes(data)
        is_random = bool(_RANDOM.search(data + b"".join(contents.values())))
        got = settled(lambda: sample.use(folder), is_random)
        if isinstance(got, dm.Error):
            assert folder.name in str(got) or not sample.names_file, f"the file is not named: {got}"
            return log.count(f"{kind}s refused")
        if sample.is_sealed:
            assert bits(got) == bits(sound), "damage went unseen"
        if sample.second_opinion and not is_random and (other := sample.second_opinion(folder)):
            _assert_agree(got, other)
            log.count("held to a second opinion")
    return log.count(f"{kind}s read")
