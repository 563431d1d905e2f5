"""Quantized models. Sums of integers are compared with NumPy's in int64, and must be equal."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

import demitasse as dm
from demitasse.jit import program, target
from demitasse.jit.compiler import Variant
from demitasse.kernels.cpu import product
from demitasse.runtime import cache, counters
from tests.conftest import runnable
from tests.formats.onnx.onnx_models import (
    assert_close,
    compiled,
    floats,
    operators_of,
    parsed,
    steps_of,
)


@pytest.fixture(
    params=["avx512", "avx2", "baseline", "neon", "avx512 unsigned", "avx2 unsigned", "neon signed"]
)
def each_dot(request, monkeypatch):
    """A CPU that lacks an instruction for bytes has its work spelt out."""
    name, _, kind = request.param.partition(" ")
    chosen = replace(runnable(name), dots_bytes=kind)
    monkeypatch.setattr(target, "host", lambda: chosen)
    cache.clear()
    yield
    cache.clear()


def octets(dtype, *shape):
    """Half of them are extremes, which a sum that saturates gets wrong."""
    rng, limits = np.random.default_rng(shape), np.iinfo(dtype)
    return (
        rng.integers(limits.min - 128, limits.max + 129, shape)
        .clip(limits.min, limits.max)
        .astype(dtype)
    )


def convolved(x, w, pad, stride, groups):
    x = np.pad(x, [(0, 0), (0, 0), (pad, pad), (pad, pad)])
    windows = np.lib.stride_tricks.sliding_window_view(x, w.shape[2:], (2, 3))[
        :, :, ::stride, ::stride
    ]
    windows = windows.reshape(len(x), groups, -1, *windows.shape[2:])
    found = np.einsum("ngiyxab,goiab->ngoyx", windows, w.reshape(groups, -1, *w.shape[1:]))
    return found.reshape(len(x), -1, *found.shape[3:])


@pytest.mark.parametrize(
    ("a_type", "b_type", "b_zero", "depth", "width"),
    [("u1", "i1", 0, 2603, 70), ("i1", "u1", 128, 64, 5), ("u1", "u1", 3, 9001, 16)],
)
def test_products_are_exact(each_dot, a_type, b_type, b_zero, depth, width):
    b, zero = octets(b_type, depth, width), np.array(100, a_type)
    text = "g (a, z) => (y) { y = MatMulInteger(a, b, z, bz) }"
    model = compiled(text, b=b, bz=np.array(b_zero, b_type))
    a = octets(a_type, 2, 7, depth)
    expected = (a.astype(int) - 100) @ (b.astype(int) - b_zero)
    np.testing.assert_array_equal(
        model.run({"a": a, "z": zero})["y"], expected.astype("i4"), strict=True
    )


@pytest.mark.parametrize(("low", "high"), [(-64, 64), (-65, 0), (0, 65)])
def test_weights_at_the_limit_of_the_faster_way(each_target, low, high):
    a, b = np.full((7, 64), 255, "u1"), np.tile(np.int8([low, high]), (64, 20))
    found = compiled("g (a) => (y) { y = MatMulInteger(a, b) }", b=b).run({"a": a})["y"]
    np.testing.assert_array_equal(found, a.astype(int) @ b)


@pytest.mark.parametrize(
    ("channels", "kernel", "pad", "stride", "groups"),
    [(3, 7, 3, 2, 1), (8, 1, 0, 2, 2), (6, 3, 1, 1, 6), (4, 3, 4, 1, 1)],
)
def test_convolutions_are_exact(each_dot, channels, kernel, pad, stride, groups):
    x, w = octets("u1", 2, channels, 9, 11), octets("i1", 18, channels // groups, kernel, kernel)
    options = f"pads={[pad] * 4}, strides={[stride] * 2}, group={groups}"
    text = f"g (x) => (y) {{ s = ConvInteger<{options}>(x, w, z) y = Cast<to=1>(s) }}"
    found = compiled(text, w=w, z=np.uint8(77)).run({"x": x})["y"]
    expected = convolved(x.astype(int) - 77, w.astype(int), pad, stride, groups)
    np.testing.assert_array_equal(found, expected.astype("f"), strict=True)


@pytest.mark.parametrize(
    ("channels", "kernel", "pad", "stride", "groups"),
    [(1, 5, 0, 1, 1), (3, 5, 2, 3, 1), (10, 2, 0, 2, 2), (2, 3, 1, 1, 1)],
)
def test_so_are_those_whose_words_span_pixels(each_dot, channels, kernel, pad, stride, groups):
    w = octets("i1", 18, channels // groups, kernel, kernel) // 2
    options = f"pads={[pad] * 4}, strides={[stride] * 2}, group={groups}"
    model = compiled(f"g (x) => (y) {{ y = ConvInteger<{options}>(x, w, z) }}", w=w, z=np.uint8(9))
    for size in (6, 37), (5, 5), (8, 18), (7, 16):
        x = octets("u1", 2, channels, *size)
        expected = convolved(x.astype(int) - 9, w.astype(int), pad, stride, groups)
        np.testing.assert_array_equal(model.run({"x": x})["y"], expected.astype("i4"), strict=True)


@pytest.mark.parametrize(
    ("w_type", "limit", "channels", "size", "pad"),
    [("i1", 64, 33, (9, 11), 1), ("i1", 128, 32, (3, 4), 0), ("u1", 255, 70, (30, 1), 2)],
)
def test_so_are_those_by_winograds_transform(each_dot, w_type, limit, channels, size, pad):
    x, w = octets("u1", 2, channels, *size), octets(w_type, 43, channels, 3, 3)
    w = w.astype(int).clip(-limit, limit).astype(w_type)
    text = f"g (x) => (y) {{ y = ConvInteger<pads={[pad] * 4}>(x, w, z) }}"
    model = compiled(text, w=w, z=np.uint8(77))
    for images in x, x[:1], np.tile(x, (1, 1, 2, 3)):
        expected = convolved(images.astype(int) - 77, w.astype(int), pad, 1, 1)
        found = model.run({"x": images})["y"]
        np.testing.assert_array_equal(found, expected.astype("i4"), strict=True)


@pytest.mark.parametrize("channels", [916, 918])
def test_the_largest_sums_survive_the_transform(channels):
    x, w = np.full((1, channels, 4, 4), 255, "u1"), np.zeros((16, channels, 3, 3), "u1")
    w[::2] = 255
    model = compiled("g (x) => (y) { y = ConvInteger(x, w, , z) }", w=w, z=np.uint8(0))
    expected = convolved(x.astype(int), w.astype(int), 0, 1, 1)
    np.testing.assert_array_equal(model.run({"x": x})["y"], expected)


@pytest.mark.parametrize(
    ("shapes", "zeros"),
    [
        ([(5, 9), (9, 4)], [(5,), (4,)]),
        ([(2, 5, 9), (2, 9, 4)], [(2, 5, 1), (2, 1, 4)]),
        ([(9,), (3, 9, 4)], [(), ()]),
        ([(5, 9), (9,)], [(), (1,)]),
        ([(5, 0), (0, 4)], [(), ()]),
        ([(0, 9), (9, 4)], [(), ()]),
    ],
)
def test_zero_points_by_row_and_column(shapes, zeros):
    arrays = [octets("i1", *shape) for shape in (*shapes, *zeros)]
    model = compiled("g (a, b, p, q) => (y) { y = MatMulInteger(a, b, p, q) }")
    a, b, p, q = (x.astype(int) for x in arrays)
    found = model.run(dict(zip("abpq", arrays, strict=True)))["y"]
    np.testing.assert_array_equal(found, (a - (p[:, None] if p.ndim == 1 else p)) @ (b - q))


@pytest.mark.parametrize(
    ("triple", "features", "instruction"),
    [
        ("x86_64-unknown-linux-gnu", target._V4 | {"avx512vnni"}, "vpdpbusd"),
        ("x86_64-unknown-linux-gnu", target._V3 | {"avxvnni"}, "vpdpbusd"),
        ("x86_64-unknown-linux-gnu", target._V4, "vpmaddwd"),
        ("x86_64-unknown-linux-gnu", target._V3 | {"avx512vnni"}, "vpmaddwd"),
        ("x86_64-unknown-linux-gnu", set(), "pmaddwd"),
        ("aarch64-unknown-linux-gnu", {"dotprod"}, "sdot"),
    ],
)
def test_each_cpu_gets_its_instruction(triple, features, instruction, monkeypatch):
    platform, variants, launch = (
        target.choose(triple, features, "avx512"),
        [],
        program.Program.launch,
    )

    def record(self, *arguments):
        variants.append(self.steps[step := launch(self, *arguments)].variant)
        return step

    stand_in = replace(runnable(platform.name), dots_bytes=platform.dots_bytes)
    monkeypatch.setattr(program.Program, "launch", record)
    monkeypatch.setattr(target, "host", lambda: stand_in)
    cache.clear()
    model = compiled("g (a) => (y) { y = MatMulInteger(a, b) }", b=octets("i1", 64, 64))
    model.run({"a": octets("u1", 12, 64)})
    cache.clear()
    (kernel,) = (x for x in variants if x.function is product.multiply_words)
    assert Variant(kernel.function, kernel.fixed, platform).assembly().count(instruction) >= 12


def through_bytes(x, scale, zero):
    return ((np.rint(x / np.float32(scale)) + zero).clip(0, 255) - zero) * np.float32(scale)


def test_a_residual_block_of_pairs_is_two_integer_kernels(each_dot):
    """The scales are powers of two, so floats get every digit too."""
    text = """g (float[N,8,H,W] x) => (y) {
        a = QuantizeLinear(x, s, z) b = DequantizeLinear(a, s, z) k = DequantizeLinear<axis=0>(w, t)
        c = Conv<pads=[1,1,1,1]>(b, k, bias) d = Relu(c)
        e = QuantizeLinear(d, u) f = DequantizeLinear(e, u) h = Conv<pads=[1,1,1,1]>(f, k)
        i = QuantizeLinear(h, u, z) j = DequantizeLinear(i, u, z) l = Add(j, b)
        m = QuantizeLinear(l, u, z) y = DequantizeLinear(m, u, z) }"""
    w, t, bias = (
        octets("i1", 8, 8, 3, 3),
        np.float32(2.0 ** -np.arange(8, 16)),
        np.arange(8, dtype="f"),
    )
    model = compiled(
        text, w=w, t=t, bias=bias, s=np.float32(1 / 32), u=np.float32(1 / 8), z=np.uint8(120)
    )
    for x in floats(1, 8, 6, 7), floats(2, 8, 5, 9), floats(3, 8, 4, 11):
        b, k = through_bytes(x, 1 / 32, 120), w * t[:, None, None, None].astype(float)
        f = through_bytes(convolved(b, k, 1, 1, 1) + bias[:, None, None], 1 / 8, 0)
        y = through_bytes(through_bytes(convolved(f, k, 1, 1, 1), 1 / 8, 120) + b, 1 / 8, 120)
        np.testing.assert_array_equal(model.run({"x": x})["y"], y)
    assert (
        operators_of(model).count("IntegerConvolve") == steps_of(model).count("WithEpilogue") == 2
    )


@pytest.mark.parametrize(
    ("axis", "node", "kind"),
    [
        (0, "Gemm<transB=1>(b, k)", "IntegerEinsum"),
        (0, "MatMul(b, t)", "IntegerEinsum"),
        (1, "MatMul(b, t)", "Einsum"),
    ],
)
def test_weights_whose_scales_lie_along_the_sum_stay_floats(axis, node, kind):
    text = f"""g (x) => (y) {{ a = QuantizeLinear(x, s, z) b = DequantizeLinear(a, s, other)
        k = DequantizeLinear<axis={axis}>(w, scales, zeros) t = Transpose(k) y = {node} }}"""
    w, scales, zeros, x = octets("u1", 6, 6), floats(6), octets("u1", 6), floats(4, 6)
    numbers = {"s": np.float32(0.02), "z": np.uint8(100), "other": np.uint8(90)}
    model = compiled(text, w=w, scales=scales, zeros=zeros, **numbers)
    k = (w - np.expand_dims(zeros, 1 - axis).astype("f")) * np.expand_dims(scales, 1 - axis)
    assert_close(model.run({"x": x})["y"], (through_bytes(x, 0.02, 100) + np.float32(0.2)) @ k.T)
    assert kind in operators_of(model)


@pytest.mark.parametrize("depth", [33_025, 40_000])
def test_a_product_of_floats_never_wraps(depth):
    text = "g (x) => (y) { a = DequantizeLinear(x, s) b = DequantizeLinear(w, s) y = MatMul(a, b) }"
    model = compiled(text, w=np.full((depth, 2), 255, "u1"), s=np.float32(1))
    found = model.run({"x": np.full((1, depth), 255, "u1")})["y"]
    np.testing.assert_allclose(found, [[depth * 255**2] * 2], rtol=1e-4)


def test_a_dynamic_layer_stays_in_native_code_at_any_length():
    text = """g (float[1,T,40] x) => (y) { q, s, z = DynamicQuantizeLinear(x)
        i = MatMulInteger(q, w, z) r = Cast<to=1>(i) both = Mul(s, t) y = Mul(r, both) }"""
    model, leaks = compiled(text, w=(w := octets("i1", 40, 24)), t=np.float32(0.01)), counters.leaks
    for x in floats(1, 5, 40), floats(1, 9, 40) + 4, floats(1, 70, 40) - 9, floats(1, 8, 40) * 0:
        low, high = x.min(initial=0), x.max(initial=0)
        scale = (high - low) / np.float32(255) or 1
        expected = through_bytes(x, scale, np.rint(-low / scale)) @ (w * np.float32(0.01))
        assert_close(model.run({"x": x})["y"], expected.astype("f"))
    assert "HostCall" not in steps_of(model)
    assert counters.leaks == leaks


@pytest.mark.parametrize("shape", [(), (0, 3), (7,), (2, 3, 4, 5)])
def test_dynamic_quantization_of_any_shape(shape):
    x = np.asarray(floats(*shape) + 1)
    found = compiled("g (x) => (q, s, z) { q, s, z = DynamicQuantizeLinear(x) }").run({"x": x})
    scale = (x.max(initial=0) - x.min(initial=0)) / np.float32(255) or 1
    assert (found["s"], found["z"]) == (scale, np.rint(-x.min(initial=0) / scale))
    np.testing.assert_array_equal(found["q"], (np.rint(x / scale) + found["z"]).clip(0, 255))


@pytest.mark.parametrize(
    ("dtype", "block"), [("int4", 32), ("uint4", 16), ("int4", 0), ("uint4", 5)]
)
def test_weights_of_four_bits(each_target, dtype, block):
    low, shape = -8 * (dtype == "int4"), (-(-75 // block), 11) if block else (11,)
    rng, kind = np.random.default_rng(0), getattr(ml_dtypes, dtype)
    w, z, s = (
        rng.integers(low, low + 16, (75, 11)),
        rng.integers(low, low + 16, shape),
        floats(*shape),
    )
    text = f"""g (x) => (y) {{
        k = DequantizeLinear<axis={int(not block)}, block_size={block}>(w, s, z)
        y = MatMul(x, k) }}"""
    model = compiled(text, 21, w=w.astype(kind), s=s, z=z.astype(kind))
    rows = np.arange(75) // block if block else ...
    for x in floats(75), floats(2, 3, 75), floats(21, 75), floats(0, 75):
        assert_close(model.run({"x": x})["y"], (x @ ((w - z[rows]) * s[rows])).astype("f"))
        assert not x.size or ("NibbleProduct" in steps_of(model)) == (block != 5)


@pytest.mark.parametrize(
    ("node", "message"),
    [
        ("MatMulInteger(x, w, three)", "must have shape"),
        ("MatMulInteger(x, x)", "must match"),
        ("QLinearMatMul(x, s, z, w, s, z, scales, z)", "y_scale has shape"),
        ("DequantizeLinear<axis=1>(x, scales)", r"must have shape \(4,\)"),
        ("DequantizeLinear<block_size=3>(x, scales)", r"must have shape \(2, 2\)"),
        ("DequantizeLinear<block_size=-1>(x, s)", "must not be negative"),
        ("com.microsoft.MatMulNBits<K=4, N=2, block_size=16>(f, w, scales)", "B has shape"),
        ("com.microsoft.MatMulNBits<K=4, N=3, block_size=16>(f, codes, s)", "scales has shape"),
        ("com.microsoft.MatMulNBits<K=5, N=3, block_size=16>(f, codes, scales)", "rows of 5"),
        ("com.microsoft.MatMulNBits<K=4, N=3, block_size=16>(f, codes, scales, z)", "zero_points"),
        ("com.microsoft.MatMulNBits<K=4, N=3, block_size=16>(f, codes, scales, i)", "dtype int8"),
        ("DequantizeLinear<axis=0>(codes, s, three)", "the zero point has shape"),
        ("DequantizeLinear<axis=0>(codes, scales, z)", "the zero point has shape"),
        ("QuantizeLinear<axis=0>(scales, scales, z)", "the zero point has shape"),
        ("QuantizeLinear<output_dtype=3>(f, s, z)", "output_dtype is int8"),
        ("com.microsoft.MatMulNBits<K=4, N=3, block_size=0>(f, codes, scales)", "power of 2"),
    ],
)
def test_parameters_that_do_not_fit(node, message):
    weights = {"w": octets("u1", 4, 5), "three": octets("u1", 3), "codes": octets("u1", 3, 1, 8)}
    weights |= {"s": np.float32(1), "z": np.uint8(1), "scales": floats(3), "f": floats(2, 4)}
    weights["i"] = octets("i1", 3)
    with pytest.raises(dm.Error, match=message):
        compiled(f"g (x) => (y) {{ y = {node} }}", 21, **weights).run({"x": octets("u1", 2, 4)})


def test_packed_weights_that_are_cut_off():
    model = parsed("g (x) => (y) { y = DequantizeLinear(w, x) }", 21, w=np.zeros(9, ml_dtypes.int4))
    model.graph.initializer[0].raw_data = bytes(4)
    with pytest.raises(dm.Error, match="holds 4 bytes, but is declared as int4"):
        dm.load(model)


@pytest.mark.parametrize(
    ("nodes", "view"),
    [
        ("v = Slice(q, one, three) d = DequantizeLinear(v, s, z)", lambda x: x[1:3]),
        (
            "u, v = Split<axis=1, num_outputs=2>(q) d = DequantizeLinear(v, s, z)",
            lambda x: x[:, 4:],
        ),
        ("v = Transpose(q) d = DequantizeLinear(v, s, z)", lambda x: x.T),
        ("v = Expand(q, thrice) d = DequantizeLinear(v, s, z)", lambda x: np.stack([x] * 3)),
        (
            "v = Transpose(q) e = DequantizeLinear(v, s, z) d = Reshape(e, rows)",
            lambda x: x.T.reshape(4, 8),
        ),
    ],
)
def test_a_product_of_bytes_that_were_moved(nodes, view):
    x = np.arange(32, dtype="f").reshape(4, 8)
    w = octets("i1", view(x).shape[-1], 5)
    text = f"""g (x) => (y) {{ q = QuantizeLinear(x, s, z) {nodes}
        k = DequantizeLinear(w, s) y = MatMul(d, k) }}"""
    sizes = {"one": [1], "three": [3], "thrice": [3, 4, 8], "rows": [4, 8]}
    model = compiled(text, 21, w=w, s=np.float32(1), z=np.uint8(9), **sizes)
    np.testing.assert_array_equal(model.run({"x": x})["y"], view(x) @ w)


@pytest.mark.parametrize("bits", [0, 9, 2**31 - 1])
def test_an_attribute_that_a_function_body_refuses_is_our_error(bits):
    with pytest.raises(dm.Error, match=r"Pack 'y'.* bits must be between 1 and 8"):
        compiled(f"g (x) => (y) {{ y = Pack<bits={bits}>(x) }}", 29).run({"x": octets("u1", 2, 8)})
