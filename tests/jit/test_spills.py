"""The inner loops of the hot kernels keep their vectors in registers, on every target."""

import re
from collections import defaultdict

import numpy as np
import pytest

import demitasse as dm
from demitasse.jit import llvm, machine, program, target
from demitasse.plans import gemm
from demitasse.runtime import cache
from tests.formats.onnx.onnx_models import compiled

X86, ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"
TARGETS = {
    "avx512": target.AVX512.on(X86),
    "avx2": target.AVX2.on(X86),
    "baseline": target.BASELINE.on(X86),
    "neon": target.NEON.on(ARM),
}
WITH_DOTS = {
    f"{name}+{feature}": TARGETS[name].with_dots({feature})
    for name, feature in target.DOT_FEATURES.items()
}
#: The kernels that may store vectors on the stack, with the most for each operation on vectors.
ALLOWED = {
    # The 36 values of a patch outnumber any target's registers.
    "transform_inputs": dict.fromkeys(["avx2", "baseline", "neon"], 0.25),
    # At the ends of a row with the channels first, where masks take registers or are emulated.
    "slide": {"avx2": 0.03, "baseline": 0.2, "neon": 0.2},
    # SSE has no blend, so a maximum takes more registers to mark NaN.
    "reduce_segments": {"baseline": 0.25},
}
HOT = {"multiply", "convolve_bands", "attend", "recur", "multiply_few", "along_rows", *ALLOWED}
HOT |= {"multiply_words"}
#: LLVM marks spills, and says which loop each block is in.
_SPILL = re.compile(r"(%[xyz]mm|\b[qds])\d+\b.*-byte (?:Folded )?Spill")
_BLOCK = re.compile(r"^(?:\.L(BB\w+)|(?:#|//) %bb\.\d+):", re.MULTILINE)
_ARITHMETIC = re.compile(
    r"^\s+({vex}\s+)?(v?(fn?m|mulp|addp|maxp|pmadd|pdp)|f(ml|add|max|cmgt)|sdot|mla)", re.M
)


def ones(*shape):
    return np.ones(shape, np.float32)


def model(operator, x, **weights):
    kind = "uint8" if x.dtype == np.uint8 else "float"
    out = "int32" if "Integer" in operator else "float"
    compiled(f"g ({kind}[] x) => ({out}[] y) {{ y = {operator} }}", **weights).run({"x": x})


def floats():
    lengths, last = np.full(100, 10), {"padding": 1, "layout": "channels_last"}
    dm.matmul(ones(512, 512), ones(512, 512))
    dm.matmul(ones(64, 64), ones(64, 64))
    model("MatMul(x, w)", ones(66, 384), w=ones(384, 384))
    model("MatMul(x, w)", ones(4, 384), w=ones(384, 384))
    model("Conv<pads=[1,1,1,1], strides=[2,2]>(x, w)", ones(1, 3, 64, 64), w=ones(64, 3, 3, 3))
    model("Conv<pads=[1,1,1,1]>(x, w)", ones(1, 64, 56, 56), w=ones(64, 64, 3, 3))
    dm.conv(ones(1, 28, 28, 64), ones(64, 64, 3, 3), weight_layout="OIK", **last)
    dm.depthwise_conv(ones(1, 56, 56, 64), ones(64, 1, 3, 3), weight_layout="OIK", **last)
    dm.depthwise_conv(ones(1, 64, 56, 56), ones(64, 1, 3, 3), padding=1)
    dm.max_pool(ones(1, 56, 56, 64), 3, stride=2, layout="channels_last")
    dm.attention(*[ones(4, 256, 64)] * 3)
    dm.lstm(ones(9, 16, 64), ones(256, 64), ones(256, 64))
    dm.embedding_bag(ones(9, 64), np.zeros(1000, int), "sum", lengths=lengths)
    dm.embedding_bag(dm.QuantizedRows(np.ones((9, 72), np.uint8)), np.zeros((100, 10), int), "sum")
    dm.segment_reduce(ones(1000, 32), "max", lengths=lengths)
    dm.layer_norm(ones(9, 768))
    codes, scales = np.ones((64, 8, 16), np.uint8), ones(64 * 8)
    options = "K=256, N=64, bits=4, block_size=32"
    for rows in 1, 4:
        model(f"com.microsoft.MatMulNBits<{options}>(x, w, s)", ones(rows, 256), w=codes, s=scales)


def integers():
    for weights in np.ones((384, 384), np.int8), np.full((384, 384), 200, np.uint8):
        model("MatMulInteger(x, w)", np.ones((66, 384), np.uint8), w=weights)


def variants_of(calls, platform, monkeypatch):
    """They are planned, but neither compiled nor run."""
    found = set()
    monkeypatch.setattr(target, "host", lambda: platform)
    monkeypatch.setattr(program.Program, "load", lambda x, step: found.add(x.steps[step].variant))
    monkeypatch.setattr(machine.Machine, "run", lambda *_: None)
    cache.clear()
    try:
        for call in calls:
            call()
    finally:
        cache.clear()
    return found


def hot_loops(variant):
    """The text of those of its inner loops that compute on vectors, and are nested most deeply."""
    llvm._machine(variant.target).set_asm_verbosity(True)
    _, *parts = _BLOCK.split(variant.assembly())
    loops, depths = defaultdict(str), {}
    for label, text in zip(parts[::2], parts[1::2], strict=True):
        if header := re.search(r"This Inner Loop Header: Depth=(\d+)", text):
            depths[label] = int(header[1])
        elif member := re.search(r"in Loop: Header=(\w+)", text):
            label = member[1]
        loops[label] += text
    busy = {x: depth for x, depth in depths.items() if len(_ARITHMETIC.findall(loops[x])) >= 4}
    return [loops[label] for label, depth in busy.items() if depth == max(busy.values())]


@pytest.mark.parametrize("name", [*TARGETS, *WITH_DOTS])
def test_hot_loops_spill_no_vectors(name, monkeypatch):
    calls = [integers] if name in WITH_DOTS else [floats, integers]
    platform, seen = (TARGETS | WITH_DOTS)[name], set()
    for variant in variants_of(calls, platform, monkeypatch):
        kernel = variant.function.__name__
        for loop in hot_loops(variant) if kernel in HOT else ():
            seen.add(kernel)
            most = ALLOWED.get(kernel, {}).get(platform.name, 0) * len(_ARITHMETIC.findall(loop))
            assert len(_SPILL.findall(loop)) <= most, f"{kernel}{variant.fixed}\n{loop}"
    assert seen >= ({"multiply_words"} if name in WITH_DOTS else HOT - {"transform_inputs"})


@pytest.mark.parametrize("name", TARGETS)
def test_a_spill_would_be_seen(name, monkeypatch):
    monkeypatch.setattr(gemm, "fitted_rows", lambda tile, count: 3 * tile.rows)
    calls = [lambda: model("MatMul(x, w)", ones(66, 64), w=ones(64, 64))]
    variants = variants_of(calls, TARGETS[name], monkeypatch)
    (product,) = [x for x in variants if x.function.__name__ == "multiply"]
    assert any(map(_SPILL.search, hot_loops(product)))
