"""Operators that ONNX's own cases do not cover, or cover thinly, beside ONNX Runtime."""

import numpy as np
import onnxruntime
import pytest
from onnx import helper, numpy_helper

import demitasse as dm
from demitasse.onnx.operators import OPERATORS
from tests.formats.onnx.onnx_models import assert_close, compiled, floats, parsed

RNG = np.random.default_rng(0)


def octets(*shape, dtype="u1"):
    """Small, as ONNX Runtime's own sums saturate."""
    return RNG.integers(-40 * (dtype == "i1"), 60, shape).astype(dtype)


X, GAIN, SCALE, ZERO = floats(2, 5, 8), floats(8), np.float32(0.02), np.uint8(31)
LENGTHS, KEPT = np.int32([5, 3]), np.int32([[1, 1, 1, 1, 0], [0, 1, 1, 0, 1]])
PROJECTION, CODES = [X, floats(8, 24), floats(24)], RNG.integers(0, 256, (7, 3, 8), "u1")
PAIR = [octets(3, 4), SCALE, ZERO, octets(4), SCALE * 2, ZERO, SCALE, ZERO]
FACTORS = [octets(3, 9), SCALE, ZERO, octets(5, 9, dtype="i1"), abs(floats(5)), np.zeros(5, "i1")]
BYTES = octets(8, 5, dtype="i1")
LAYER, SHARES = (
    [floats(2, 3, 5, 5), floats(4, 3, 3, 3), floats(4)],
    [np.float32(2**-8), np.uint8(0)],
)
BOXES = np.float32([[0, 0, 7, 5], [-3, 2, 4, 30], [2, 2, 2, 2], [5, 1, 1, 4]])
#: The node, its inputs, and the number of its outputs.
CASES = [
    ("FusedMatMul<alpha=0.5, transB=1>", [X, floats(2, 3, 8)], 1),
    ("FusedMatMul<transA=1, transBatchA=1, transBatchB=1>", [X, floats(2, 5, 3)], 1),
    ("Gelu", [X], 1),
    ("BiasGelu", [X, GAIN], 1),
    ("FastGelu", [X, GAIN], 1),
    ("QuickGelu", [X], 1),
    ("SkipLayerNormalization<epsilon=1e-3>", [X, floats(5, 8), GAIN, -GAIN, 2 * GAIN], 1),
    ("Attention<num_heads=2>", [*PROJECTION, LENGTHS], 1),
    ("Attention<num_heads=2, do_rotary=0, past_present_share_buffer=0>", PROJECTION, 1),
    ("Attention<num_heads=2>", [*PROJECTION, np.int32([5, 4, 1, 2])], 1),
    ("Attention<num_heads=4, scale=0.1>", [*PROJECTION, KEPT, None, floats(1, 4, 5, 5)], 1),
    ("Attention<num_heads=2, qkv_hidden_sizes=[6, 6, 12]>", PROJECTION, 1),
    ("Attention<num_heads=2, unidirectional=1>", [*PROJECTION, None, floats(2, 2, 2, 3, 4)], 2),
    ("MatMulNBits<K=40, N=7, bits=4, block_size=16>", [floats(2, 40), CODES, floats(21)], 1),
    (
        "MatMulNBits<K=48, N=7, bits=4, block_size=16>",
        [floats(20, 48), CODES, floats(7, 3), RNG.integers(0, 256, 14, "u1"), None, floats(7)],
        1,
    ),
    ("QGemm<transB=1, alpha=0.5>", [*FACTORS, octets(5, dtype="i4") * 9], 1),
    ("QGemm<transB=1>", [*FACTORS, None, np.float32(0.9), ZERO], 1),
    (
        "MatMulIntegerToFloat",
        [octets(3, 8), BYTES, SCALE, abs(floats(5)), ZERO, None, floats(5)],
        1,
    ),
    ("MatMulIntegerToFloat", [octets(5, 8), BYTES, abs(floats(5)), SCALE], 1),
    ("MatMulIntegerToFloat", [octets(2, 3, 8), BYTES, abs(floats(3, 1)), abs(floats(5))], 1),
    ("DynamicQuantizeMatMul", [GAIN, BYTES, abs(floats(5))], 1),
    ("DynamicQuantizeMatMul", [X, BYTES, abs(floats(5)), np.zeros(5, "i1"), floats(5)], 1),
    ("QLinearAdd", PAIR, 1),
    ("QLinearMul", PAIR, 1),
    ("QLinearGlobalAveragePool", [octets(2, 3, 4, 5), SCALE, ZERO, SCALE / 3, ZERO], 1),
    ("QLinearGlobalAveragePool<channels_last=1>", [octets(2, 3, 4, 5), *PAIR[1:3] * 2], 1),
    ("QLinearSigmoid", [octets(3, 40), SCALE * 5, ZERO, SCALE / 5, ZERO], 1),
    (
        "QLinearLeakyRelu<alpha=0.3>",
        [octets(3, 40, dtype="i1"), SCALE, np.int8(-3), SCALE / 2.1, np.int8(2)],
        1,
    ),
    *[
        (f"QLinearSoftmax<axis=1, opset={n}>", [octets(2, 3, 4), SCALE * 5, ZERO, *SHARES], 1)
        for n in (12, 13)
    ],
    *[
        (
            f"QLinearAveragePool<kernel_shape=[3, 3], pads=[1,1,0,1], strides=[2, 1], {options}>",
            [octets(2, 5, 6, 7), SCALE, ZERO, SCALE / 1.37, ZERO],
            1,
        )
        for options in ("channels_last=1", "count_include_pad=1")
    ],
    (
        "QLinearConcat<axis=1>",
        [np.array(SCALE / 1.3), ZERO, *PAIR[:3], octets(3, 2), SCALE * 2, ZERO],
        1,
    ),
    ("QLinearWhere", [floats(3, 4) > 0, *PAIR], 1),
    ('FusedConv<activation="Relu", pads=[1,1,1,1]>', [*LAYER, floats(2, 4, 5, 5)], 1),
    ('FusedConv<activation="Clip", activation_params=[-0.5, 2.0], strides=[2, 2]>', LAYER, 1),
    ('FusedConv<activation="HardSigmoid", activation_params=[0.1, 0.4]>', LAYER[:2], 1),
    ('FusedGemm<activation="LeakyRelu", activation_alpha=0.3>', [X[0], *PROJECTION[1:]], 1),
    ('FusedGemm<activation="Tanh", transB=1, alpha=0.5>', [X[0], X[1]], 1),
    ("QuantizeLinear", [X, SCALE, ZERO], 1),
    ("DequantizeLinear", PAIR[:3], 1),
]
CASES = (
    [(f"com.microsoft.{node}", *rest) for node, *rest in CASES]
    + [
        (
            f'GridSample<mode="{mode}", padding_mode="{padding}", align_corners={aligns}>',
            [floats(2, 3, 5, 6), floats(2, 4, 7, 2) * 1.5],
            1,
        )
        for mode in ("nearest", "linear", "cubic")
        for padding, aligns in (("zeros", 0), ("border", 1), ("reflection", 0), ("reflection", 1))
    ]
    + [
        (
            f"RoiAlign<output_height=2, output_width=3, {options}>",
            [floats(2, 3, 6, 8), BOXES[:count], np.int64([1, 0, 0, 1])[:count]],
            1,
        )
        for options, count in [
            ("spatial_scale=0.9", 3),
            ('mode="max", sampling_ratio=2', 3),
            ('coordinate_transformation_mode="output_half_pixel"', 4),
        ]
    ]
    + [
        (
            f"MaxRoiPool<pooled_shape=[2, 3], spatial_scale={scale}>",
            [floats(2, 3, 6, 8), np.c_[np.float32([1, 0, 0, 1]), BOXES]],
            1,
        )
        for scale in (1.0, 0.5)
    ]
    + [
        (
            "DeformConv<group=2, offset_group=3, strides=[2, 1], dilations=[1, 2], pads=[1,0,2,1]>",
            [floats(2, 6, 7, 8), floats(4, 3, 3, 2), floats(2, 36, 4, 7) * 3, floats(4), mask],
            1,
        )
        for mask in (None, floats(2, 18, 4, 7))
    ]
    + [("STFT", [floats(2, 3000, 1), np.int64(700), floats(size)], 1) for size in (30, 2048)]
)


def both(node, inputs, outputs, opset=20):
    """The first input is given at the run, and the others are weights."""
    names = ['""' if x is None else f"x{n}" for n, x in enumerate(inputs)]
    results = ", ".join(f"y{n}" for n in range(outputs))
    weights = {name: x for name, x in zip(names[1:], inputs[1:], strict=True) if x is not None}
    text = f"g (x0) => ({results}) {{ {results} = {node}({', '.join(names)}) }}"
    model, feeds = parsed(text, opset, **weights), {"x0": inputs[0]}
    code = helper.np_dtype_to_tensor_dtype(inputs[0].dtype)
    model.graph.input[0].CopyFrom(helper.make_tensor_value_info("x0", code, inputs[0].shape))
    theirs = onnxruntime.InferenceSession(model.SerializeToString()).run(None, feeds)
    return zip(dm.load(model).run(feeds).values(), theirs, strict=True)


@pytest.mark.parametrize(("node", "inputs", "outputs"), CASES, ids=[x[0] for x in CASES])
def test_as_onnx_runtime(node, inputs, outputs):
    for ours, theirs in both(node, inputs, outputs):
        assert_close(ours, theirs, 2e-5)


def test_each_of_its_operators_has_a_case():
    tested = {node.partition("<")[0] for node, *_ in CASES} | {"com.microsoft.DynamicQuantizeLSTM"}
    assert {x for x in OPERATORS if x.startswith("com.")} <= tested


@pytest.mark.parametrize("shape", [(2,), (2, 24)])
def test_a_quantized_lstm(shape):
    """ONNX Runtime rounds the inputs of each step to bytes, and we do not."""
    parameters = [np.full(shape, 0.01, "f"), np.zeros(shape, "i1")] * 2
    weights = [octets(2, 8, 24, dtype="i1"), octets(2, 6, 24, dtype="i1"), floats(2, 48)]
    node = 'com.microsoft.DynamicQuantizeLSTM<hidden_size=6, direction="bidirectional">'
    for ours, theirs in both(node, [X, *weights, *[None] * 4, *parameters], 3):
        assert_close(ours, theirs, 2e-2)


def test_a_layer_norm_before_its_opset():
    for ours, theirs in both("LayerNormalization<axis=-1, epsilon=1e-3>", [X, GAIN, GAIN], 1, 11):
        assert_close(ours, theirs)


def test_all_that_is_lacking_is_named_with_the_opset():
    text = """g (x) => (y) { a = com.microsoft.Attention<num_heads=1, do_rotary=1>(x, x)
        b = com.microsoft.BeamSearch(a) y = StringSplit(b) }"""
    lacks = "'com.microsoft.Attention with do_rotary' .*BeamSearch.*StringSplit.* uses opset 20"
    with pytest.raises(dm.Error, match=lacks):
        compiled(text, 20)


@pytest.mark.parametrize(
    ("node", "lacks"),
    [
        ("com.microsoft.MatMulNBits<K=16, N=1, block_size=16, bits=8>(x, x, x)", "bits 8"),
        ('com.microsoft.MatMulNBits<K=16, N=1, block_size=16>(x, x, x, "", x)', "g_idx"),
        ("Cast<to=17>(x)", "the element type float8e4m3fn"),
        ("QuantizeLinear<output_dtype=19>(x, x)", "the element type float8e5m2"),
    ],
)
def test_options_that_are_lacking_are_refused_at_load(node, lacks):
    with pytest.raises(dm.Error, match=f"not supported: .* with {lacks}'.* uses opset 21"):
        compiled(f"g (x) => (y) {{ y = {node} }}", 21)


@pytest.mark.parametrize(
    ("indices", "message"),
    [
        ([1, 5], None),
        ([[0, 1], [1, 2]], None),
        ([1, 6], "outside"),
        ([[0, 3], [0, 0]], "outside"),
        ([1], "cannot have"),
    ],
)
def test_sparse_weights(indices, message):
    model, arrays = (
        parsed("g (x) => (y) { y = Add(x, w) }"),
        (np.float32([7, 8]), np.int64(indices)),
    )
    tensors = map(numpy_helper.from_array, arrays, "wi")
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(*tensors, [2, 3]))
    if message:
        with pytest.raises(dm.Error, match=message):
            dm.load(model)
        return
    assert dm.load(model).run({"x": np.float32(1)})["y"].tolist() == [[1, 8, 1], [1, 1, 9]]
    model.graph.sparse_initializer[0].dims[:] = [1 << 20, 1 << 20]
    with pytest.raises(dm.Error, match="over 4 GiB"):
        dm.load(model)


def test_sequences_and_optionals_at_the_ends():
    text = """g (seq(float[N]) xs, optional(float[1]) extra) => (ys, has, same) {
        ys = SequenceErase(xs) has = OptionalHasElement(extra) same = Identity(extra) }"""
    model, xs = compiled(text), [floats(2), floats(3), floats(4)]
    for given, extra in (xs, {}), (xs[1:], {"extra": floats(1)}), (xs[:1], {"extra": None}):
        found = model.run({"xs": given, **extra})
        assert [x.tolist() for x in found["ys"]] == [x.tolist() for x in given[:-1]]
        assert found["has"] == (found["same"] is not None) == (extra.get("extra") is not None)
    for given, message in (xs[0], "must be a list"), ([floats(2, 2)], r"'xs\[0\]' has shape"):
        with pytest.raises(dm.Error, match=message):
            model.run({"xs": given})


def test_an_optional_holds_what_it_is_given():
    text = """g (x) => (y, none) {
        held = Optional(x) y = OptionalGetElement(held) none = Optional<type = float[1]>() }"""
    found = compiled(text).run({"x": GAIN})
    assert (found["y"].tolist(), found["none"]) == (GAIN.tolist(), None)


def test_bernoulli_draws_with_each_chance():
    chances = np.float32([0, 0.2, 0.9, 1]).repeat(4000).reshape(4, -1)
    found = compiled("g (x) => (y) { y = Bernoulli<seed=1.0>(x) }").run({"x": chances})["y"]
    np.testing.assert_allclose(found.mean(1), chances[:, 0], atol=0.03)


@pytest.mark.parametrize("data", [b"", b"P6 x 1 255 abc", b"P6 2 2 255 abc", b"P3 1 1 255 1 2"])
def test_a_damaged_image_is_an_empty_one(data):
    model = compiled("g (x) => (y) { y = ImageDecoder(x) }", 20)
    assert model.run({"x": np.frombuffer(data, "u1")})["y"].shape == (0, 0, 3)
