"""Plans of products, copies and windows for sizes that change from run to run."""

import math
from typing import NamedTuple

import numpy as np
import pytest

import demitasse as dm
from demitasse.ir.geometry import Axis, Geometry, Window, geometry_of
from demitasse.ir.strides import contiguous_strides
from demitasse.jit import compiler, target
from demitasse.jit.machine import Machine
from demitasse.jit.sizes import Scope, value_of, varies
from demitasse.kernels import formula as f
from demitasse.plans.plan import Plan
from demitasse.primitives.einsum import Einsum
from demitasse.primitives.epilogues import WithEpilogue
from demitasse.primitives.movement import Transpose
from demitasse.primitives.pieces import Concatenate
from demitasse.primitives.windows.columns import Unfold
from demitasse.primitives.windows.convolve import Convolve
from demitasse.primitives.windows.pools import LpPool, MaxPool
from demitasse.primitives.windows.resample import Resample
from demitasse.runtime import cache, counters
from tests.formats.onnx.onnx_models import compiled, floats
from tests.support import guards

F32 = np.dtype(np.float32)
FIRST, LAST = "channels_first", "channels_last"


class Layout(NamedTuple):
    shape: tuple
    strides: tuple
    dtype: np.dtype = F32


def dense(*shape, axes=None, dtype=F32):
    """A contiguous array, or a transpose of one."""
    strides, axes = contiguous_strides(shape, dtype.itemsize), axes or range(len(shape))
    return Layout(tuple(shape[i] for i in axes), tuple(strides[i] for i in axes), dtype)


# A case is a function of some sizes. It gives a primitive, its inputs and those that are weights.


def matmul(m, k=256, n=200, turned=None):
    b = dense(n, k, axes=(1, 0)) if turned == "b" else dense(k, n)
    a = dense(k, m, axes=(1, 0)) if turned == "a" else dense(m, k)
    return Einsum(("m", "k"), ("k", "n"), ("m", "n"), F32), [a, b], []


def strided_product(m, k, n, *steps):
    a, b = (tuple(4 * step for step in pair) for pair in (steps[:2], steps[2:]))
    return matmul(m)[0], [Layout((m, k), a), Layout((k, n), b)], []


def two_depths(m, n):
    """The axes to sum over are one in `a`, and in `b` only once it is packed."""
    op = Einsum(("m", "j", "k"), ("j", "k", "n"), ("m", "n"), F32)
    return op, [dense(m, 5, 300), dense(300, 5, n, axes=(1, 0, 2))], []


def linear(k, n):
    def case(m):
        op = WithEpilogue(matmul(m)[0], 3, f.operand(0) + f.operand(1))
        return op, [dense(m, k), dense(n, k, axes=(1, 0)), dense(n), dense(m, n)], [1, 2]

    return case


BATCHED = Einsum(("h", "m", "k"), ("h", "k", "n"), ("h", "m", "n"), F32)


def scores(n, m=None):
    queries, keys = dense(m or n, 3, 64, axes=(1, 0, 2)), dense(n, 3, 64, axes=(1, 2, 0))
    return BATCHED, [queries, keys], []


def context(k, m=None):
    return BATCHED, [dense(3, m or k, k), dense(k, 3, 64, axes=(1, 0, 2))], []


def images(layout, channels, *spatial, n=1):
    return dense(n, *spatial, channels) if layout == LAST else dense(n, channels, *spatial)


def conv(layout, i, o, kernel, result="y", stride=1, groups=1, padding=None, is_model=False):
    def case(height, width, n=1):
        x, w = images(layout, groups * i, height, width, n=n), dense(groups * o, i, kernel, kernel)
        window = Window(kernel, stride=stride, padding=padding or kernel // 2)
        geometry, labels = geometry_of(window, x.shape, layout), (("g", "o"), "i", "k0", "k1")
        y = images(layout, groups * o, *[axis.count for axis in geometry.axes], n=n)
        op = Convolve(geometry, (n, groups, i, o), labels, result, F32, True)
        if is_model:
            op = WithEpilogue(op, 3, f.maximum(f.operand(0) + f.operand(1), 0))
            return op, [x, w, dense(groups * o), y], [1, 2]
        return op, [*[{"x": x, "w": w, "y": y}[role] for role in op.given], None], []

    return case


def sliding(make, layout, kernel, adjoint=False, **options):
    def case(height, width):
        x = images(layout, 16, height, width)
        geometry = geometry_of(Window(kernel, **options), x.shape, layout)
        y = images(layout, 16, *[axis.count for axis in geometry.axes])
        return make(geometry), [y if adjoint else x], []

    return case


def upsample(height, width):
    axes = [Axis(2 * size, size, 4, 2, 1, 1, 1) for size in (height, width)]
    op = Resample(Geometry(tuple(axes), True), "linear", True, F32)
    return op, [images(LAST, 16, height, width)], []


def global_mean(adjoint):
    def case(height, width):
        window = Window((height, width), stride=(height, width))
        geometry = geometry_of(window, (1, height, width, 32), LAST)
        x = images(LAST, 32, *((1, 1) if adjoint else (height, width)))
        return Resample(geometry, "mean", adjoint, F32), [x], []

    return case


def maxima(geometry):
    return MaxPool(geometry, "first", ())


def means(adjoint=False):
    return lambda geometry: Resample(geometry, "mean", adjoint, F32)


def planned(case, sizes, chosen, is_open=None):
    """For plain integers, unless `is_open` is given."""
    scope = Scope(bool(is_open))
    given = [*map(scope.input, sizes)]
    op, inputs, fixed = case(*(sizes if is_open is None else given))
    layouts = [*inputs, *[dense(*spec.shape, dtype=spec.dtype) for spec in op.shapes(inputs)]]
    plan = Plan(chosen, len(layouts), False, fixed, scope)
    tensors = [x and plan.tensor(slot, *x) for slot, x in enumerate(layouts)]
    op.plan(plan, tensors[: len(inputs)], tensors[len(inputs) :])
    plan.work = op.cost(inputs).flops
    return plan


def stream(case, ranges, chosen, is_open, count):
    """Random sizes, each with the first plan so far that accepts it."""
    rng, plans = np.random.default_rng(0), []
    for _ in range(count):
        sizes = [int(math.exp(rng.uniform(math.log(a), math.log(b + 1)))) for a, b in ranges]
        if not (plan := next((x for x in plans if x.scope.accepts(sizes)), None)):
            plans.append(plan := planned(case, sizes, chosen, is_open))
        yield sizes, plan


def evaluated(plan, sizes):
    values = plan.scope.values(sizes)
    tables = {table.ctypes.data: table.tobytes() for table in plan._tables}
    steps = [
        (x.variant, x.gate, [tables.get(n := value_of(w, values), n) for w in [x.tasks, *x.words]])
        for x in plan.steps
    ]
    return steps, value_of(plan.scratch_bytes, values), value_of(plan.private_bytes, values)


def result(case, sizes, plan):
    """For the same random inputs at any call. Every array ends against a guard page."""
    rng, (op, inputs, _) = np.random.default_rng(0), case(*sizes)
    arrays = [x and guards.guarded(rng.standard_normal(math.prod(x.shape), F32)) for x in inputs]
    arrays += (outputs := [guards.garbage(spec.shape, spec.dtype) for spec in op.shapes(inputs)])
    arrays += [guards.garbage(x.result_bytes, np.uint8) for x in plan.prepacks]
    words = [0 if x is None else x.ctypes.data for x in arrays]
    words += [0] * (plan.slots - len(words))
    for program in *plan.prepacks, plan:
        if not program.scope.is_closed:
            program.finish()
        machine = Machine(lambda size: guards.garbage(-(-size // 64) * 64, np.uint8))
        assert machine.run_alone(program, words + sizes[: len(program.scope.inputs)]) is None
    return [output.tobytes() for output in outputs]


def kernels_of(plans):
    return {x.variant for plan in plans for x in plan.steps if varies(x.tasks) or x.tasks}


IMAGE, SMALL, LENGTH = [(32, 224)] * 2, [(4, 40)] * 2, [(4, 512)]

#: For each: a case, the range of each size, and the most plans and kernels that it may need.
CALLS = {
    "rows": (matmul, [(2, 4000)], 4, 6),
    "rows, b turned": (lambda m: matmul(m, 1024, 1024, "b"), [(2, 4000)], 2, 3),
    "all sizes": (matmul, [(100, 1000)] * 3, 36, 31),
    "depth": (lambda k: matmul(256, k, 256, "a"), [(16, 20_000)], 4, 7),
    **{
        f"{kernel}x{kernel} {layout} {role}": (conv(layout, 32, 64, kernel, role), IMAGE, 6, 13)
        for kernel in (3, 1)
        for layout in (FIRST, LAST)
        for role in "yxw"
    },
    **{f"stride 2 {role}": (conv(LAST, 32, 64, 3, role, 2), IMAGE, 12, 12) for role in "yxw"},
    "stem": (conv(FIRST, 3, 64, 7, stride=2), IMAGE, 23, 26),
    "max pool": (sliding(maxima, FIRST, 3, stride=2, padding=1), IMAGE, 2, 3),
}

LAYERS = {
    "stem": (conv(LAST, 3, 64, 7, stride=2, is_model=True), [(128, 640)] * 2, 1, 4),
    "planes": (lambda *s: (Transpose((0, 2, 3, 1)), [images(FIRST, 3, *s)], []), IMAGE, 1, 1),
    "max pool": (sliding(maxima, LAST, 3, stride=2, padding=1), [(64, 320)] * 2, 1, 1),
    "winograd": (conv(LAST, 64, 64, 3, is_model=True), [(32, 160)] * 2, 1, 3),
    "late 3x3": (conv(LAST, 512, 512, 3, is_model=True), [(4, 20)] * 2, 3, 10),
    "stride 2": (conv(LAST, 64, 128, 3, stride=2, is_model=True), [(32, 160)] * 2, 1, 4),
    "same": (conv(LAST, 8, 16, 3, stride=2, padding="same", is_model=True), IMAGE, 1, 3),
    "shortcut": (conv(LAST, 64, 128, 1, stride=2, is_model=True), [(8, 160)] * 2, 1, 1),
    "pointwise": (conv(LAST, 96, 24, 1, is_model=True), [(4, 160)] * 2, 1, 1),
    "depthwise": (conv(LAST, 1, 1, 3, groups=96, is_model=True), [(4, 320)] * 2, 1, 1),
    "depthwise 2": (conv(LAST, 1, 1, 3, "y", 2, 96, is_model=True), [(8, 320)] * 2, 1, 1),
    "mean pool": (sliding(means(), LAST, 3, padding=1), [(4, 80)] * 2, 1, 3),
    "upsample": (upsample, SMALL, 1, 3),
    "linear": (linear(768, 768), LENGTH, 2, 2),
    "scores": (scores, LENGTH, 1, 4),
    "context": (context, LENGTH, 1, 1),
    "heads": (lambda n: (Transpose((1, 0, 2)), [dense(3, n, 64)], []), LENGTH, 1, 1),
    "turned": (lambda n: (Transpose((1, 2, 0)), [dense(n, 3, 64)], []), LENGTH, 1, 1),
    "next scores": (lambda n: scores(n, 1), [(2, 1024)], 1, 4),
    "next context": (lambda k: context(k, 1), [(2, 1024)], 1, 1),
    "cache": (
        lambda n: (Concatenate(F32, 1), [dense(3, n, 64), dense(3, 1, 64)], []),
        [(1, 1024)],
        1,
        2,
    ),
    "cell": (linear(256, 1024), [(1, 64)], 3, 3),
}

TINY = [(1, 40)] * 2
#: These have no limit on their plans, so their sizes go down to 1.
OTHERS = {
    "product": (matmul, [(1, 200)] * 3),
    "product, b turned": (lambda *sizes: matmul(*sizes, "b"), [(1, 200)] * 3),
    "strides": (strided_product, [(1, 40)] * 3 + [(1, 2000)] * 4),
    "kernel": (lambda k, *sizes: conv(LAST, 8, 16, k, "x", 2)(*sizes), [(1, 5), *TINY]),
    "deep product": (lambda *sizes: matmul(*sizes, "a"), [(1, 40), (2000, 20_000), (1, 40)]),
    **{
        f"channels {layout} {role}": (
            lambda i, o, *sizes, x=layout, y=role: conv(x, i, o, 3, y, 2, padding="same")(*sizes),
            [(1, 40)] * 4 + [(1, 3)],
        )
        for layout in (FIRST, LAST)
        for role in "yxw"
    },
    "winograd": (lambda i, o, *sizes: conv(FIRST, i, o, 3)(*sizes), [(16, 80)] * 2 + TINY),
    **{f"depthwise {x}": (conv(FIRST, 1, 2, 3, x, 2, groups=8), TINY) for x in "yxw"},
    "lp pool": (sliding(lambda g: LpPool(g, 2.0, F32), FIRST, 2, stride=2, ceil_mode=True), TINY),
    "im2col": (sliding(lambda g: Unfold(g, False, F32), LAST, 3, padding="same", stride=2), TINY),
}

#: Their tables are constants at fixed sizes, and otherwise take steps of their own.
WITH_TABLES = {
    "mean": (sliding(means(), FIRST, 5, stride=3, padding=2, ceil_mode=True), TINY),
    "mean's adjoint": (sliding(means(True), LAST, 3, True, stride=2, padding="same"), TINY),
    "upsample": (upsample, TINY),
    "global mean": (global_mean(False), TINY),
    "global mean's adjoint": (global_mean(True), TINY),
}

TARGETS = [target.AVX2, target.AVX512, target.NEON]


@pytest.mark.parametrize("name", CALLS)
def test_calls_need_few_plans_which_equal_fresh_ones(name):
    case, ranges, most_plans, most_kernels = CALLS[name]
    for chosen in TARGETS[:2]:
        found = list(stream(case, ranges, chosen, False, 100))
        for sizes, plan in found[::2]:
            assert evaluated(plan, sizes) == evaluated(planned(case, sizes, chosen), sizes), sizes
        plans = {plan for _, plan in found}
        assert len(plans) <= most_plans
        assert len(kernels_of(plans)) <= most_kernels


@pytest.mark.parametrize("name", OTHERS)
def test_any_size_may_vary(name):
    case, ranges = OTHERS[name]
    for chosen in TARGETS:
        for sizes, plan in stream(case, ranges, chosen, False, 30):
            assert evaluated(plan, sizes) == evaluated(planned(case, sizes, chosen), sizes), sizes


@pytest.mark.parametrize("name", LAYERS)
def test_layers_need_few_plans_and_pack_their_weights_once(name):
    case, ranges, most_plans, most_kernels = LAYERS[name]
    for chosen in TARGETS:
        plans = {plan for _, plan in stream(case, ranges, chosen, True, 100)}
        assert len(plans) <= most_plans
        assert len(kernels_of(plans)) <= most_kernels
        assert len({x.prepacks[0].signature() for x in plans if x.prepacks}) <= 1


def check_bits(case, ranges, count):
    for sizes, plan in stream(case, ranges, target.host(), True, count):
        fresh = planned(case, sizes, target.host())
        assert result(case, sizes, plan) == result(case, sizes, fresh), sizes


@pytest.mark.parametrize("name", LAYERS)
def test_open_layers_give_the_bits_of_fixed_ones(name):
    check_bits(*LAYERS[name][:2], 6)


@pytest.mark.parametrize("name", [*WITH_TABLES, "product, b turned", "deep product"])
def test_other_open_plans_give_the_bits_of_fixed_ones(name):
    check_bits(*(OTHERS | WITH_TABLES)[name], 8)


def test_open_columns_leave_the_blocks_of_a_sum_where_they_are():
    check_bits(two_depths, [(130, 190), (65, 72)], 4)


@pytest.mark.parametrize("length", [3, 13, 37, 70, 128])
def test_open_columns_suit_every_target(length, each_target):
    plans = [planned(scores, [length], each_target, is_open) for is_open in (True, None)]
    assert result(scores, [length], plans[0]) == result(scores, [length], plans[1])


@pytest.mark.parametrize("layout", [FIRST, LAST])
@pytest.mark.parametrize("kernel", [1, 3])
def test_new_image_sizes_soon_need_no_trace_and_no_plan(layout, kernel):
    rng, weight = np.random.default_rng(0), np.ones((16, 16, kernel, kernel), F32)
    options = {"padding": "same", "layout": layout, "weight_layout": "OIK"}

    def work(heights):
        for height in heights:
            x = np.ones(images(layout, 16, height, int(rng.integers(80, 100))).shape, F32)
            y, pullback = dm.vjp(dm.conv, x, weight, **options)
            np.testing.assert_allclose(y.max(), 16 * kernel**2, rtol=1e-4)
            pullback(y)
        return counters.traces, counters.plans, counters.leaks

    assert work(range(80, 120, 2)) == work(range(81, 120, 8))


@pytest.mark.parametrize(
    ("node", "weights", "shape"),
    [
        ("Conv<pads=[1, 1, 1, 1]>", (64, 64, 3, 3), lambda n: (1, 64, n, n)),
        ("MatMul", (64, 64), lambda n: (2 * n, 64)),
    ],
)
def test_a_model_has_the_kernels_for_other_sizes_ready(node, weights, shape, monkeypatch):
    cache.clear()
    model = compiled(f"g (float[] x) => (float[] y) {{ y = {node}(x, w) }}", w=floats(*weights))
    load, kernels = compiler.load, set()
    monkeypatch.setattr(compiler, "load", lambda kernel: kernels.add(kernel) or load(kernel))

    def after(sizes):
        for n in sizes:
            model.run({"x": np.ones(shape(n), F32)})
        return len(kernels)

    assert after([20, 21]) == after(range(4, 42))


@pytest.mark.parametrize("seed", range(3))
def test_a_call_whose_sizes_keep_changing_is_planned_ahead(seed):
    cache.clear()
    weights = np.ones((64, 64, 3, 3), np.float32)
    for number, size in enumerate(np.random.default_rng(seed).integers(28, 100, (100, 2))):
        if number == 20:
            before = counters.plans, compiler.load.cache_info().misses
        dm.conv(np.ones((1, 64, *size), np.float32), weights, padding=1)
    assert (counters.plans, compiler.load.cache_info().misses) == before
