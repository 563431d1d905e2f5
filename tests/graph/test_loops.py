"""Loops and branches: their results, what runs them, and that no size or path traces again."""

import _thread
import threading

import numpy as np
import onnxruntime
import pytest

import demitasse as dm
from demitasse import passes
from demitasse.ir import limits
from demitasse.runtime import counters, prepacks
from tests.formats.onnx.onnx_models import assert_close, compiled, floats, parsed, steps_of

X, W = floats(3, 4), floats(4, 4) / 2
CONSTANTS = {"w": W, "yes": True, "zero": [0], "ten": np.float32(10), "unit": 1}


def model_of(inputs, nodes, outputs="float[] y", **weights):
    return compiled(f"g ({inputs}) => ({outputs}) {{ {nodes} }}", **CONSTANTS | weights)


def branches(yes, no):
    return f"""<then_branch = p () => (float[] u) {{ {yes} }},
        else_branch = q () => (float[] v) {{ {no} }}>"""


def work():
    return counters.traces, counters.plans


def settles(model, calls):
    """Each call is some inputs and what they must give. After two rounds, nothing is built."""
    for _ in range(3):
        before = work()
        for inputs, *expected in calls:
            for ours, theirs in zip(model.run(inputs).values(), expected, strict=True):
                assert_close(ours, theirs)
    assert work() == before


def is_native(model):
    return "Enter" in (steps := steps_of(model)) and "HostCall" not in steps


def test_a_counted_loop_and_a_branch_are_native():
    nodes = """t = Loop(n, "", x) <body = b (int64 i, bool go, float[] a)
        => (bool go, float[] d) { d = Add(a, a) }> y = If(c) """
    nodes += branches("u = Neg(t)", "v = Identity(t)")
    model = model_of("float[] x, int64 n, bool c", nodes)
    cases = (2, True, -4), (3, True, -8), (3, False, 8), (0, False, 1), (-1, True, -1)
    settles(model, [({"x": X, "n": n, "c": c}, X * factor) for n, c, factor in cases])
    before = work()
    assert_close(model.run({"x": X, "n": 11, "c": False})["y"], X * 2048)
    assert is_native(model)
    assert work() == before


def test_carries_may_swap_and_be_stacked():
    nodes = """y, z, s = Loop(n, yes, x, w) <body = b (int64 i, bool go, float[] a, float[] c)
        => (bool go, float[] c, float[] d, float[] a) { d = Neg(a) }>"""
    model, x = model_of("float[] x, int64 n", nodes, "float[] y, float[] z, float[] s"), W.T.copy()
    every = np.stack([x, W, -x, -W, x, W, -x])
    settles(model, [({"x": x, "n": n}, every[n], every[n + 1], every[:n]) for n in (3, 4, 0, 1, 5)])
    assert is_native(model)


def test_a_while_loop_within_a_scan():
    nodes = """y = Scan(x) <num_scan_inputs = 1, body = s (float[] r) => (float[] e) {
        e = Loop(many, yes, r) <body = b (int64 i, bool go, float[] a) => (bool more, float[] d) {
            d = Add(a, a) m = ReduceMax<keepdims=0>(d) more = Less(m, ten) }> }>"""
    model, x = model_of("float[] x", nodes, many=50), np.float32([[1, 0], [3, 1], [20, 1], [4, 5]])
    y = np.float32([[16, 0], [12, 4], [40, 2], [8, 10]])
    settles(model, [({"x": x[:n]}, y[:n]) for n in (4, 3, 2, 0)])
    assert is_native(model)


def test_passes_run_on_a_body():
    nodes = """h, y = Scan(first, x) <num_scan_inputs = 1, scan_input_directions = [1],
        scan_output_axes = [1], body = s (float[] a, float[] r) => (float[] d, float[] d) {
        p = MatMul(a, w) q = Add(p, r) d = Tanh(q) }>"""
    model, x, states = model_of("float[] x", nodes, first=X), floats(5, 3, 4), [X]
    for row in x[::-1]:
        states.append(np.tanh(states[-1] @ W + row))
    assert_close(model.run({"x": x})["y"], np.stack(states[1:], 1))
    assert "WithEpilogue" in steps_of(model)


def test_python_runs_a_loop_whose_shapes_change():
    nodes = """y = Loop(n, "", x) <body = b (int64 i, bool go, float[] a) => (bool go, float[] d) {
        p = MatMul(x, w) d = Concat<axis=0>(a, p) }>"""
    model = model_of("float[] x, int64 n", nodes)
    settles(model, [({"x": X, "n": n}, np.concatenate([X, *[X @ W] * n])) for n in (3, 5, 0)])


def test_python_stacks_turns_whose_number_is_not_known():
    nodes = """z, y = Loop("", yes, x) <body = b (int64 i, bool go, float a)
        => (bool more, float d, float d) { d = Add(a, a) more = Less(d, ten) }>"""
    cases = {1: [2, 4, 8, 16], 3: [6, 12], 30: [60]}
    settles(model_of("float x", nodes), [({"x": x}, np.float32(y)) for x, y in cases.items()])


def test_a_condition_on_sizes_leaves_no_branch():
    nodes = "s = Shape<end=1>(x) c = Greater(s, three) y = If(c) "
    model = model_of("float[] x", nodes + branches("u = Neg(x)", "v = Abs(x)"), three=[3])
    settles(model, [({"x": (x := floats(n, 4))}, -x if n > 3 else abs(x)) for n in (2, 3, 5, 9)])
    assert steps_of(model) == ["Elementwise"]


def test_sequences_are_unrolled():
    nodes = """e = SequenceEmpty() s = Loop(n, yes, e) <body = b (int64 i, bool go, seq(float[]) a)
        => (bool go, seq(float[]) d) { r = Gather(x, i) d = SequenceInsert(a, r) }>
        t = If(c) <then_branch = p () => (seq(float[]) u) { u = SequenceErase(s) },
                   else_branch = q () => (seq(float[]) v) { v = Identity(s) }>
        y = ConcatFromSequence<axis=0, new_axis=1>(t)"""
    calls = [({"x": X, "n": n, "c": c}, X[: n - c]) for n in (2, 3) for c in (True, False)]
    settles(model_of("float[] x, int64 n, bool c", nodes), calls)


@pytest.mark.parametrize(("axis", "new_axis"), [(0, 0), (1, 0), (-1, 0), (0, 1), (1, 1), (-1, 1)])
def test_a_loop_that_appends_is_native_at_any_length(axis, new_axis):
    nodes = f"""e = SequenceEmpty() s, last, t = Loop(n, yes, e, x, e) <body = b
        (int64 i, bool go, seq(float[]) a, float[] h, seq(float[]) k)
        => (bool go, seq(float[]) d, float[] g, seq(float[]) m) {{
        g = MatMul(h, w) d = SequenceInsert(a, g) m = SequenceInsert(k, h) }}>
        y = ConcatFromSequence<axis={axis}, new_axis={new_axis}>(s)
        z = ConcatFromSequence<axis=0, new_axis=1>(t)"""
    model = model_of("float[] x, int64 n", nodes, "float[] y, float[] z, float[] last")
    states, join = [X], np.stack if new_axis else np.concatenate
    for _ in range(7):
        states.append(states[-1] @ W)

    def call(n):
        return {"x": X, "n": n}, join(states[1 : n + 1], axis), np.stack(states[:n]), states[n]

    settles(model, [call(2), call(3)])
    before = counters.traces
    settles(model, [call(5), call(7)])
    assert is_native(model)
    assert counters.traces == before
    with pytest.raises(ValueError, match="the sequence is empty"):
        model.run({"x": X, "n": 0})


def test_a_loop_may_append_tensors_of_different_shapes():
    nodes = """e = SequenceEmpty() s = Loop(n, yes, e) <body = b (int64 i, bool go, seq(float[]) a)
        => (bool go, seq(float[]) d) {
        j = Unsqueeze(i, zero) r = Slice(x, zero, j) d = SequenceInsert(a, r) }>
        y = ConcatFromSequence<axis=0>(s)"""
    calls = [({"x": X, "n": n}, np.concatenate([X[:i] for i in range(n)])) for n in (3, 4)]
    settles(model_of("float[] x, int64 n", nodes), calls)


def test_python_packs_no_weights_at_each_turn(monkeypatch):
    nodes = """y = Loop(n, "", x) <body = b (int64 i, bool go, float[] a) => (bool go, float[] d) {
        p = MatMul(a, big) q = Slice(p, zero, one) d = Concat<axis=0>(a, q) }>"""
    model = model_of("float[] x, int64 n", nodes, big=floats(200, 200) / 20, one=[1])
    packings, pack = [], prepacks._run
    monkeypatch.setattr(prepacks, "_run", lambda *given: packings.append(1) or pack(*given))
    for n in 20, 30:
        assert len(model.run({"x": floats(2, 200), "n": n})["y"]) == n + 2
    assert len(packings) == 1


def test_a_carry_cannot_grow_without_limit(monkeypatch):
    monkeypatch.setattr(limits, "MOST_DECLARED_BYTES", 1 << 10)
    nodes = """y = Loop(n, "", x) <body = b (int64 i, bool go, float[] a) => (bool go, float[] d) {
        d = Concat<axis=0>(a, a) }>"""
    with pytest.raises(dm.Error, match="from so little"):
        model_of("float[] x, int64 n", nodes).run({"x": X, "n": 20})


def test_branches_may_differ_in_shape():
    nodes = "y = If(c) " + branches("u = Concat<axis=0>(x, x)", "v = Neg(x)")
    calls = [({"x": X, "c": True}, np.tile(X, (2, 1))), ({"x": X, "c": False}, -X)]
    settles(model_of("float[] x, bool c", nodes), calls)


@pytest.mark.parametrize("wrong", ["u = MatMul(w, x)", "k = Gather(ten, far) u = Add(x, k)"])
def test_a_wrong_branch_fails_only_if_it_is_taken(wrong):
    nodes = "y = If(c) " + branches(wrong, "v = Neg(x)")
    model = model_of("float[] x, bool c", nodes, ten=np.float32([10]), far=7)
    assert_close(model.run({"x": X, "c": False})["y"], -X)
    with pytest.raises(dm.Error, match=r"If 'y'.*(MatMul 'u'|Gather 'k')"):
        model.run({"x": X, "c": True})


def test_an_error_in_a_native_body_names_its_node():
    nodes = """y = Loop(n, "") <body = b (int64 i, bool go) => (bool go, float[] r) {
        r = Gather(x, i) }>"""
    model = model_of("float[] x, int64 n", nodes)
    assert_close(model.run({"x": X, "n": 3})["y"], X)
    with pytest.raises(dm.Error, match=r"Loop 'y' and Gather 'r'.* is 3, but data has 3 rows"):
        model.run({"x": X, "n": 4})


@pytest.mark.parametrize("inner", ["r = Relu(x)", "r = RandomNormalLike(x)"])
def test_a_loop_of_no_turns_needs_no_declared_shape(inner):
    nodes = f"y = Loop(n, yes) <body = b (int64 i, bool go) => (bool go, float[] r) {{ {inner} }}>"
    model = model_of("float[] x, int64 n", nodes)
    for rows in 2, 3, 5:
        assert model.run({"x": floats(rows, 4), "n": 0})["y"].shape == (0, rows, 4)


def test_the_size_of_an_input_allows_more_turns_than_the_limit():
    nodes = """y = Loop(n, yes, unit) <body = b (int64 i, bool go, int64 a) => (bool go, int64 d) {
        d = Add(a, unit) }>"""
    model = model_of("float[] x, int64 n", nodes, "int64 y")
    assert model.run({"x": np.ones(150_000, "f"), "n": 150_000})["y"] == 150_001
    assert model.run({"x": X, "n": 100_000})["y"] == 100_001
    with pytest.raises(dm.Error, match=r"Loop 'y'.*limit of 100,000 steps"):
        model.run({"x": X, "n": 100_001})


def test_a_native_loop_yields_to_an_interrupt():
    """In full it would take 10 ** 15 turns."""
    body = (
        "<body = b (int64 i{0}, bool go{0}, float[] a{0}) => (bool go{0}, float[] d{0}) {{ {1} }}>"
    )
    nodes = "d0 = Neg(a0)"
    for n in range(3):
        nodes = (
            f'd{n + 1} = Loop({"n" if n == 2 else "many"}, "", a{n + 1}) {body.format(n, nodes)}'
        )
    model = model_of("float[] a3, int64 n", nodes, "float[] d3", many=100_000)
    for size in 3, 2:
        model.run({"a3": X[:size], "n": size - 3})
    assert is_native(model)
    (timer := threading.Timer(0.5, _thread.interrupt_main)).start()
    with pytest.raises(KeyboardInterrupt):
        model.run({"a3": X, "n": 100_000})
    timer.join()
    assert_close(model.run({"a3": X, "n": 0})["d3"], X)


# Recurrent layers

LAYERS = {
    "LSTM": (4, ""),
    "LSTM clipped": (4, "clip=0.5,"),
    "LSTM coupled": (4, "input_forget=1,"),
    "GRU": (3, ""),
    "GRU reset last": (3, "linear_before_reset=1,"),
    "RNN": (1, 'activations=["Tanh", "Relu"],'),
}


def layer(name, size=5):
    (gates, attributes), kind = LAYERS[name], name.split()[0]
    rest = ', "", "", p' * (gates == 4)
    text = f"""g (float[t, n, 3] x, int32[n] k) => (float[t, 2, n, {size}] y, float[2, n, {size}] h)
        {{ y, h = {kind}<{attributes} hidden_size={size}, direction="bidirectional">
        (x, w, r, b, k{rest}) }}"""
    rows = gates * size
    weights = {"w": floats(2, rows, 3), "r": floats(2, rows, size) / size, "b": floats(2, 2 * rows)}
    weights |= {"p": floats(2, 3 * size)} if rest else {}
    session = onnxruntime.InferenceSession(parsed(text, **weights).SerializeToString())

    def call(steps, batch):
        lengths = np.linspace(steps, 1, batch).astype("i")
        return (inputs := {"x": floats(steps, batch, 3), "k": lengths}), *session.run(None, inputs)

    return compiled(text, **weights), call


@pytest.mark.parametrize("name", LAYERS)
def test_a_recurrent_layer_takes_any_length_and_batch(name):
    model, call = layer(name)
    settles(model, [call(3, 2), call(7, 4), call(20, 9), call(40, 30)])
    (inputs, y, _), before = call(23, 11), work()
    assert_close(model.run(inputs)["y"], y)
    assert work() == before


@pytest.mark.parametrize("name", ["LSTM", "GRU"])
def test_a_long_sequence_has_the_nodes_of_a_short_one(name):
    found = []
    for steps in 3, 30_000:
        model, call = layer(name)
        inputs, y, _ = call(steps, 1)
        assert_close(model.run(inputs)["y"], y, 1e-4)
        found.append(steps_of(model))
    assert found[0] == found[1]


def test_a_wide_layer_is_a_scan():
    model, call = layer("LSTM", 520)
    inputs, y, _ = call(3, 2)
    assert_close(model.run(inputs)["y"], y, 1e-4)
    assert is_native(model)


# Batches in parts

IMAGES = """g (float[] x) => (float[] y) { t = Conv<pads=[1,1,1,1]>(x, w) r = Relu(t)
    y = MaxPool<kernel_shape=[2,2]>(r) }"""


def test_a_batch_of_any_size_goes_in_parts(monkeypatch):
    monkeypatch.setattr(passes.batches, "_CACHES", 1)
    side, w = int((passes.batches.target.host().l2_bytes / 32 / 3.5) ** 0.5), floats(4, 4, 3, 3)
    model, single = compiled(IMAGES, w=w), compiled(IMAGES, w=w)
    x = floats(11, 4, side, side)
    y = np.concatenate([single.run({"x": item[None]})["y"] for item in x])
    settles(model, [({"x": x[:n]}, y[:n]) for n in (7, 8, 9, 10, 11)])
    assert is_native(model)
    assert "Enter" not in steps_of(single)
    fresh = compiled(IMAGES, w=w).run({"x": x})["y"]
    assert model.run({"x": x})["y"].tobytes() == fresh.tobytes()


def test_one_image_of_any_size_is_not_guarded_for_parts(monkeypatch):
    monkeypatch.setattr(passes.batches, "_CACHES", 1)
    model = compiled(IMAGES, w=floats(4, 4, 3, 3))
    for side in 8, 12, 600:
        before = counters.traces
        model.run({"x": floats(1, 4, side, side)})
    assert counters.traces == before
