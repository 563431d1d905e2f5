"""Every kind of kernel compiles for every platform, and calls nothing that a process may lack."""

import ml_dtypes
import numpy as np
import pytest

import demitasse as dm
from demitasse.ir.ragged import Grouping, IndexBounds, Ragged
from demitasse.jit import linker, llvm, processor, program, runtime, target
from demitasse.jit.compiler import Variant
from demitasse.kernels.cpu.reducers import LogSumExp
from demitasse.primitives.draw import DrawRows
from demitasse.primitives.segments.shards import Deal, Merge
from demitasse.runtime import cache
from demitasse.runtime.evaluator import EVALUATOR
from tests.conftest import runnable
from tests.support.processes import run_python

#: macOS runs the code for Linux.
PLATFORMS = [
    target.NEON.on("aarch64-unknown-linux-gnu"),
    target.NEON.on("aarch64-pc-windows-msvc-elf"),
    target.AVX2.on("x86_64-pc-windows-msvc-elf"),
    *(t.on("x86_64-unknown-linux-gnu") for t in (target.AVX512, target.AVX2, target.BASELINE)),
]


def exercise():
    rng = np.random.default_rng(0)
    ids, lengths = rng.integers(0, 50_000, 3000), np.array([2500, 500], np.int16)
    for dtype, width in (np.float16, 70), (ml_dtypes.bfloat16, 1), (np.float64, 3):
        data = rng.random((3000, width)).astype(dtype)
        for op, arguments in [
            (dm.segment_reduce, {"reduce": "logsumexp", "lengths": lengths}),
            (dm.segment_reduce, {"reduce": "max", "ids": ids % 3}),
            (dm.segment_softmax, {"ids": ids}),
        ]:
            out, pullback = dm.vjp(op, data, **arguments)
            pullback(out)
        dm.segment_top_k(data, 2, offsets=[0, 3000])
    arguments = {"weights": data[:, 0], "lengths": lengths, "sparse_grad": True}
    out, pullback = dm.vjp(dm.embedding_bag, data, ids % 3000, "mean", **arguments)
    dm.optim.adam(data, pullback(out)["table"], data * 0, data * 0, lr=1, step=1)
    dm.reduce_front(ids.astype(">u8"), "std", dtype=np.float16)
    images, weights = (
        rng.random((2, 20, 30, 30), np.float32),
        rng.random((20, 20, 3, 3), np.float32),
    )
    for op, arguments in [
        (dm.conv, (images, weights)),
        (dm.depthwise_conv, (images.astype(np.float16), weights[:1])),
        (dm.lp_pool, (images, 3)),
        (dm.max_pool, (images, 2)),
        (dm.weighted_cross_entropy, (data, data)),
        (dm.fake_quantize, (data, 0, 1)),
    ]:
        out, pullback = dm.vjp(op, *arguments)
        pullback(out)
    dm.sincos(data)
    dm.non_max_suppression(rng.random((300, 4)), rng.random(300))
    dm.top_k(ids, 3)
    dm.segment_reduce(data, "prod", lengths=lengths)
    for bits in 8, 2:
        dm.embedding_bag(dm.quantize_rows(rng.random((9, 21)), bits), [[1]], "sum")
    exercise_shards(ids)


def exercise_shards(ids):
    """Through their operators, as the public functions would start MPI."""
    half, link = np.dtype(np.float16), IndexBounds("indices", 50_000, None, "")
    (rows,) = EVALUATOR.apply(DrawRows(range(9), 3, half, 0, "normal", 1.0), [])
    ragged = Ragged((len(ids), 3), 0, 1, Grouping("even", 3), (link,))
    _, _, lengths, _, shares = EVALUATOR.apply(Deal(ragged, 3, False), [None, None, None, ids])
    fields = rows.astype(np.float32), np.ones((9, 3), np.float32)
    EVALUATOR.apply(Merge(LogSumExp(), 3, half), [shares, lengths, *fields])


def linked(source, platform):
    imports = {"__chkstk": 1} if "windows" in platform.triple else {}
    return linker.link(llvm.emit_object(source, platform), imports)


@pytest.mark.parametrize("platform", PLATFORMS, ids=lambda t: f"{t.name}-{t.triple}")
def test_kernels_compile(platform, monkeypatch):
    """Plans are made for the platform's tiles, and run here in this CPU's instructions."""
    variants, launch = set(), program.Program.launch

    def record(self, *arguments):
        step = launch(self, *arguments)
        variants.add(self.steps[step].variant)
        return step

    stand_in = runnable(platform.name)
    monkeypatch.setattr(program.Program, "launch", record)
    monkeypatch.setattr(target, "host", lambda: stand_in)
    cache.clear()
    exercise()
    cache.clear()

    assert len({v.function for v in variants}) > 20
    assert "execute" in linked(runtime.source(platform), platform).symbols
    for v in variants:
        source = Variant(v.function, v.fixed, platform).source()
        assert v.function.__name__ in linked(source, platform).symbols


@pytest.mark.parametrize("platform", PLATFORMS, ids=lambda t: f"{t.name}-{t.triple}")
def test_a_call_of_a_helper_would_be_seen(platform):
    source = "define float @f(float %x) {\n %y = frem float %x, 3.0\n ret float %y\n}"
    with pytest.raises(RuntimeError, match="refers to 'fmod"):
        linked(source, platform)


@pytest.mark.skipif(not target.host().is_x86, reason="it asks cpuid")
def test_features_are_those_that_llvm_finds():
    theirs = llvm._binding().get_host_cpu_features()
    assert processor.features() == {name for name in processor.X86_FEATURES if theirs[name]}
    assert processor.X86_FEATURES.keys() == target._V4 | {"avx512vnni", "avxvnni"}


@pytest.mark.parametrize(
    ("features", "cap", "expected"),
    [
        (target._V4, "avx512", "avx512"),
        (target._V4, "avx2", "avx2"),
        (target._V4 - {"avx512vl"}, "avx512", "avx2"),
        (target._V3 - {"fma"}, "avx512", "baseline"),
        (target._V3, "baseline", "baseline"),
    ],
)
def test_choice_of_target(features, cap, expected):
    assert target.choose("x86_64-unknown-linux-gnu", features, cap).name == expected
    assert target.choose("aarch64-unknown-linux-gnu", set(), cap).name == "neon"


def test_cpus_with_and_without_dot_products_share_other_kernels():
    for triple, level, dots in [
        ("x86_64-unknown-linux-gnu", target._V4, "avx512vnni"),
        ("x86_64-unknown-linux-gnu", target._V3, "avxvnni"),
        ("aarch64-unknown-linux-gnu", set(), "dotprod"),
    ]:
        plain, rich = (target.choose(triple, level | more, "avx512") for more in (set(), {dots}))
        assert (rich.has_dots, plain.has_dots, rich.without_dots()) == (True, False, plain)


def test_cap_from_the_environment():
    program = "import demitasse as dm; print(dm.reduce_back([1.0, 2]), dm.cpu_target())"
    expected = "baseline" if target.host().is_x86 else "neon"
    assert run_python(program, DEMITASSE_MAX_ISA="baseline").stdout == f"3.0 {expected}\n"
    done = run_python(program, check=False, DEMITASSE_MAX_ISA="sse9")
    assert "DEMITASSE_MAX_ISA is 'sse9', but must be one of avx512, avx2, baseline" in done.stderr
