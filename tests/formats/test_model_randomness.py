"""Random nodes draw once each time that they run, whatever has been planned."""

import os
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from caffe2.python import core, workspace

import demitasse as dm
from tests.formats.onnx.onnx_models import compiled

DRAWS = {
    "normal": "z = RandomNormalLike<seed=3.0>(x)",
    "uniform": "z = RandomUniformLike<seed=3.0>(x)",
    "shaped": "z = RandomNormal<seed=3.0, shape=[64]>()",
    "dropout": """r = Constant<value_float=0.5>() one = Constant<value_int=1>() t = Cast<to=9>(one)
        z = Dropout<seed=3>(x, r, t)""",
}
COIN = """g (float[1] x) => (float[1] u, float[1] y) {
    u = RandomUniformLike%s(x) heads = Less(u, chance)
    y = If(heads) <then_branch = a () => (float[1] t) { t = RandomUniformLike<seed=2.0>(x) },
                   else_branch = b () => (float[1] e) { e = Neg(x) }> }"""
ONES = np.ones(64, "f")


def tosses(model, count, is_forgetful=False):
    found = []
    for _ in range(count):
        if is_forgetful:
            model._compiler.cache.clear()
        found.append(tuple(x.item() for x in model.run({"x": ONES[:1]}).values()))
    return found


def coin(attributes="<seed=1.0>"):
    return compiled(COIN % attributes, chance=np.float32(0.2))


def test_a_draw_that_steers_a_branch_is_not_biased():
    draws, taken = np.array(tosses(coin(), 400)).T
    assert ((draws < 0.2) == (taken >= 0)).all()
    assert 0.15 < (taken >= 0).mean() < 0.25
    plain = compiled("g (float[1] x) => (float[1] u) { u = RandomUniformLike<seed=1.0>(x) }")
    assert draws.tolist() == [u for (u,) in tosses(plain, 400)]


def test_an_unseeded_draw_is_kept_when_its_plan_is_stale(monkeypatch):
    monkeypatch.setattr(os, "urandom", np.random.default_rng(0).bytes)
    assert 0.15 < np.mean([y >= 0 for _, y in tosses(coin(""), 400)]) < 0.25


def test_plans_and_threads_do_not_change_a_seeded_sequence():
    expected, model = tosses(coin(), 60), coin()
    assert tosses(coin(), 60, is_forgetful=True) == expected
    with ThreadPoolExecutor(4) as pool:
        found = [x for each in pool.map(tosses, [model] * 4, [15] * 4) for x in each]
    assert sorted(found) == sorted(expected)


@pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)
def test_a_seeded_node_goes_on_through_turns_calls_and_shapes(draw):
    model = compiled(f"""g (float[] x, int64 n) => (float[] a, float[] b, float[] c) {{
        a = local.Noise(x) b = local.Noise(x)
        c = Loop(n, "") <body = l (int64 i, bool go) => (bool go, float[] d) {{
            d = local.Noise(x) }}> }}
        <domain: "local", opset_import: ["" : 18]> Noise (x) => (z) {{ {draw} }}""")
    rows = []
    for size, turns in (64, 2), (65, 2), (64, 3), (64, 3):
        a, b, c = model.run({"x": np.ones(size, "f"), "n": turns}).values()
        rows += [row[:64].tobytes() for row in (a, b, *c)]
    assert len(set(rows)) == len(rows) == 18


def test_nodes_draw_alike_only_if_they_have_one_seed():
    model = compiled("""g (float[] x) => (float[] a, float[] b, float[] c, float[] d) {
        a = RandomNormalLike<seed=5.0>(x) b = RandomNormalLike<seed=5.0>(x)
        c = RandomNormalLike(x) d = RandomNormalLike(x) }""")
    for _ in range(2):
        a, b, c, d = (x.tolist() for x in model.run({"x": ONES}).values())
        assert a == b != c != d


def test_a_shape_follows_the_draw_that_is_given_out():
    text = """g (float[] x) => (float[] u, int64[] y) {
        u = RandomUniformLike<seed=1.0>(x) m = Less(u, half) y = NonZero(m) }"""
    model, seen = compiled(text, half=np.float32(0.5)), set()
    for _ in range(8):
        u, y = model.run({"x": ONES}).values()
        assert y[0].tolist() == np.flatnonzero(u < 0.5).tolist()
        seen.add(u.tobytes())
    assert len(seen) == 8


def test_a_uniform_draw_is_not_rounded_up_to_its_bound():
    model = compiled(
        "g () => (float16[] y) { y = RandomUniform<shape=[50000], dtype=10, seed=1.0>() }"
    )
    assert model.run({})["y"].max() == np.float16(1 - 2**-11)


def in_a_child(function):
    reading, writing = os.pipe()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Of a fork beside threads.
        child = os.fork()
    if not child:
        try:
            os.write(writing, function().tobytes())
        finally:
            os._exit(0)
    os.close(writing)
    with open(reading, "rb") as file:
        data = file.read()
    os.waitpid(child, 0)
    return data


@pytest.mark.skipif(sys.platform == "win32", reason="it has no fork")
@pytest.mark.parametrize(("attributes", "count"), [("", 3), ("<seed=1.0>", 1)])
def test_forked_children_draw_their_own_numbers_unless_seeded(attributes, count):
    model = compiled(f"g (float[] x) => (float[] z) {{ z = RandomNormalLike{attributes}(x) }}")

    def draw():
        return model.run({"x": ONES})["z"]

    draw()
    assert len({in_a_child(draw), in_a_child(draw), draw().tobytes()}) == count


# Caffe2

KINDS = ["GaussianFill", "UniformFill", "XavierFill", "Dropout"]


def drawing(kind, **arguments):
    net = core.Net("net")
    getattr(net, kind)("x", ["z", "mask"][: 1 + (kind == "Dropout")], **arguments)
    net.Proto().external_output.append("z")
    return net


def loaded(folder, net):
    (path := folder / "predict_net.pb").write_bytes(net.Proto().SerializeToString())
    return dm.load(path)


@pytest.mark.parametrize("kind", KINDS)
def test_a_loaded_net_draws_the_same_whatever_was_planned(tmp_path, kind):
    net = drawing(kind, random_seed=7)
    net.BooleanMask(["z", net.GT(["z", "half"], broadcast=1)], "some")
    first, second, found = loaded(tmp_path, net), loaded(tmp_path, net), []
    for size in 64, 64, 80, 64:
        feeds = {"x": np.ones(size, "f"), "half": np.float32([0.5])}
        z, some = first.run(feeds, ["z", "some"]).values()
        assert some.tolist() == z[z > 0.5].tolist()
        assert z.tolist() == second.run(feeds)["z"].tolist()
        found.append(z[:64].tobytes())
    assert len(set(found)) == 4


def test_seeded_fixed_noise_is_the_same_in_each_plan(tmp_path):
    net = core.Net("net")
    net.PackedInt8BGRANHWCToNCHWCStylizerPreprocess(["x", "mean"], "z", random_seed=1)
    model = loaded(tmp_path, net)
    one, two = (model.run({"x": np.zeros((n, 2, 2, 4), "u1"), "mean": ONES[:3]}) for n in (1, 2))
    assert one["z"].std() > 1
    assert one["z"][0].tolist() == two["z"][1].tolist()


@pytest.mark.skipif(sys.platform == "win32", reason="it has no fork")
@pytest.mark.parametrize("kind", KINDS)
def test_forked_children_of_a_net_draw_their_own_numbers(tmp_path, kind):
    model = loaded(tmp_path, net := drawing(kind))
    workspace.FeedBlob("x", ONES)
    workspace.CreateNet(net)

    def in_the_workspace():
        workspace.RunNet(net)
        return workspace.FetchBlob("z")

    for draw in in_the_workspace, lambda: model.run({"x": ONES})["z"]:
        draw()
        assert len({in_a_child(draw), in_a_child(draw), draw().tobytes()}) == 3


def test_multinomial_draws_each_class_by_its_chance():
    model = compiled("g (float[2,4] x) => (y) { y = Multinomial<sample_size=20000, seed=1.0>(x) }")
    chances = np.float32([[0.1, 0, 0.6, 0.3], [0, 0, 0, 1]])
    with np.errstate(divide="ignore"):
        drawn = model.run({"x": np.log(chances) + 100})["y"]
    shares = [np.bincount(row, minlength=4) / row.size for row in drawn]
    assert drawn.dtype == np.int32
    np.testing.assert_allclose(shares, chances, rtol=0.06)
    with pytest.raises(dm.Error, match="finite score"):
        model.run({"x": chances * np.nan})


def test_multinomial_takes_no_dtype_that_could_lose_a_class():
    model = compiled("g (x) => (y) { y = Multinomial<dtype=3>(x) }")
    with pytest.raises(dm.Error, match="dtype is int8, but must be int32 or int64"):
        model.run({"x": np.zeros((1, 300), "f")})
