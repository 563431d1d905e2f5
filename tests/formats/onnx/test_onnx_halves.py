"""Models in float16 and bfloat16, whose nodes pass each other float32."""

import numpy as np
import pytest
from ml_dtypes import bfloat16
from onnx.reference import ReferenceEvaluator

from tests.formats.onnx.onnx_models import compiled, floats, parsed, steps_of

WRITTEN_OUT = {
    "layer norm": """m = ReduceMean(x, last) c = Sub(x, m) s = Pow(c, two) v = ReduceMean(s, last)
        d = Sqrt(v) y = Div(c, d)""",
    "rms norm": "s = Mul(x, x) v = ReduceMean(s, last) d = Sqrt(v) r = Reciprocal(d) y = Mul(x, r)",
    "deviation": """o = Add(x, far) s = Mul(o, o) a = ReduceMean(s, last) m = ReduceMean(o, last)
        b = Mul(m, m) v = Sub(a, b) y = Sqrt(v)""",
    "l2": "v = ReduceSumSquare(x, last) d = Sqrt(v) y = Div(x, d)",
    "softmax": "u = Div(x, many) e = Exp(u) t = ReduceSum(e, last) y = Div(e, t)",
    "scaled product": "t = Transpose(x) p = MatMul(x, t) y = Div(p, far)",
    "moved": """s = Mul(x, x) t = Transpose(s) f = Flatten<axis=0>(t) j = Concat<axis=0>(f, f)
        g = Gather(j, last) v = ReduceMean(g, last) y = Sqrt(v)""",
    "convolution": """i = Unsqueeze(x, first) w = Slice(i, first, last, last) p = Conv(i, w)
        y = Div(p, far)""",
    "branch": """s = Mul(x, x) y = If(yes) <then_branch = a () => (float[] t) { t = Sqrt(s) },
        else_branch = b () => (float[] e) { e = Identity(s) }>""",
    "loop": """s = Scan(x) <num_scan_inputs = 1, body = a (float[] r) => (float[] t) {
        t = Mul(r, r) }> y = Sqrt(s)""",
}


def untyped(nodes, outputs="float[] y"):
    return f"g (float[] x) => ({outputs}) {{ {nodes} }}"


@pytest.mark.parametrize("dtype", [np.float16, bfloat16])
@pytest.mark.parametrize("name", WRITTEN_OUT)
def test_only_the_output_is_rounded(name, dtype):
    def weights(kind):
        numbers = {"two": 2, "far": 4096, "many": 16}
        others = {"first": [0], "last": [-1], "yes": True}
        return {key: np.array(x, kind) for key, x in numbers.items()} | others

    x, text = (floats(3, 96) * 200).astype(dtype), untyped(WRITTEN_OUT[name])
    y = compiled(text, 22, **weights(dtype)).run({"x": x})["y"]
    (exact,) = ReferenceEvaluator(parsed(text, 22, **weights("d"))).run(None, {"x": x.astype("d")})
    assert y.dtype == dtype
    tolerance = 2**-10 if dtype is np.float16 else 2**-7
    np.testing.assert_allclose(y.astype("d"), exact, rtol=tolerance, atol=1e-6)


@pytest.mark.parametrize(
    ("nodes", "expected"),
    [
        ("c = Cast<to=10>(s) y = Sqrt(c)", [np.inf, 45]),
        ("c = CastLike(s, s) y = Cast<to=1>(c)", [np.inf, 2025]),
        ("w = Cast<to=1>(s) c = Cast<to=10>(w) y = Sub(c, s)", [np.inf, 0]),
        ("y = Cast<to=1>(s)", [90000, 2025]),
        ("y = Identity(s)", [np.inf, 2025]),
        ("y = IsInf(s)", [True, False]),
        ("w = Cast<to=1>(s) y = IsInf(w)", [True, False]),
        ("w = Cast<to=11>(s) y = IsInf(w)", [True, False]),
        ("w = Cast<to=11>(s) n = Neg(w) y = IsInf(n)", [False, False]),
        ("w = Cast<to=1>(x) t = Mul(w, w) y = IsInf(t)", [False, False]),
    ],
)
def test_a_cast_to_a_half_rounds(nodes, expected):
    model = compiled(untyped(f"s = Mul(x, x) {nodes}"), 20)
    assert model.run({"x": np.float16([300, 45])})["y"].tolist() == expected


def test_asking_for_an_inner_value_changes_no_other():
    model = compiled(untyped("s = Mul(x, x) y = Sqrt(s)"))
    s, y = model.run({"x": np.float16([300, 3])}, ["s", "y"]).values()
    assert (s.dtype, s.tolist(), y.tolist()) == (np.float16, [np.inf, 9], [300, 3])


def test_a_sequence_is_joined_in_float32():
    nodes = (
        "s = Mul(x, x) q = SequenceConstruct(s, x) j = ConcatFromSequence<axis=0>(q) y = Sqrt(j)"
    )
    assert compiled(untyped(nodes)).run({"x": np.float16([400])})["y"].tolist() == [400, 20]


def test_a_scatter_sums_in_float32():
    model = compiled(
        untyped('y = ScatterElements<reduction="add">(zero, places, x)'),
        zero=np.float16([0]),
        places=np.zeros(3000, int),
    )
    assert model.run({"x": np.ones(3000, np.float16)})["y"].tolist() == [3000]


@pytest.mark.parametrize(
    ("nodes", "steps"),
    [
        ("y = MatMul(x, w)", ["Einsum", "Elementwise"]),
        (
            "t = MatMul(x, w) r = Relu(t) y = MatMul(r, w)",
            ["WithEpilogue", "Einsum", "Elementwise"],
        ),
        ("y = ReduceMean(x)", ["Reduce", "Elementwise"]),
        ("s = Mul(x, x) y = Add(s, x)", ["Elementwise"]),
        ("y = Gather(x, places)", ["Gather"]),
        ("y = Concat<axis=0>(x, x)", ["Transpose", "Transpose"]),
    ],
)
def test_no_step_only_widens(nodes, steps):
    model = compiled(untyped(nodes), w=floats(20, 20).astype("e"), places=[1, 0])
    model.run({"x": floats(20, 20).astype("e")})
    assert steps_of(model) == steps
