import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper
from onnx_models import assert_close, floats, parsed, saved
from PIL import Image

import demitasse as dm
from demitasse.cli import main

LAYER = "g (float[N,3] x) => (float[N,2] y) { t = Gemm(x, w) y = Relu(t) }"
SAME = "g (float[1,3,H,W] x) => (float[] y) { y = Identity(x) }"
W, X = floats(3, 2), floats(4, 3)
PIXELS = np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8)


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    """Runs in a folder with a model and inputs. Gives what was printed, or the complaint."""
    monkeypatch.chdir(tmp_path)
    saved(tmp_path, LAYER, w=W)
    np.save("x.npy", X)
    Image.fromarray(PIXELS).save("in.png")

    def run(line, status=0):
        with pytest.raises(SystemExit) as stop:
            main(line.split())
        out, error = capsys.readouterr()
        assert (stop.value.code, out if status else error) == (status, "")
        return error if status else json.loads(out) if "--json" in line else out

    return run


def test_arrays_in_and_out(command):
    np.savez("named.npz", x=X), np.savez("bare.npz", X), np.save("a=b.npy", X)
    for given in "x.npy", "x=x.npy", "named.npz", "x=named.npz", "bare.npz", "a=b.npy":
        assert command(f"run net.onnx {given} -o out.npz --fetch t") == "t: float32[4,2]\n"
        with np.load("out.npz") as results:
            assert_close(results["t"], X @ W)
    command("run . x.npy -o out.npy")
    values = command("run net.onnx x.npy --json")["outputs"]["y"]["values"]
    assert values == np.load("out.npy").tolist()


def test_top_classes(command):
    Path("labels").write_text("\ufeffcat\r\n[red]dog\r\n\r\n")
    np.save("x.npy", X[:1])
    order = np.argsort(-(X[0] @ W)).tolist()
    (top,) = command("run net.onnx x.npy --fetch t --labels labels --json")["outputs"]["t"]["top"]
    assert [(x["index"], x["label"]) for x in top] == [(n, ["cat", "[red]dog"][n]) for n in order]
    assert "[red]dog" in command("run net.onnx x.npy --top 2 --labels labels")


def test_image_options_and_their_inverse(command, tmp_path):
    saved(tmp_path, SAME)
    options = "run net.onnx in.png --mean 1,2,3 --scale 1/2 --channels bgr"
    command(f"{options} -o out.npy")
    expected = (PIXELS[..., ::-1] - np.float32([1, 2, 3])) / 2
    assert_close(np.load("out.npy"), expected.transpose(2, 0, 1)[None])
    command(f"{options} -o out.png")
    with Image.open("out.png") as image:
        np.testing.assert_array_equal(image, PIXELS)
    command("run net.onnx in.png --size 4x6 -o out.npy")
    np.testing.assert_array_equal(np.load("out.npy")[0, 0], PIXELS[:, 2:6, 0])


def test_the_model_tells_size_layout_and_dtype(command, tmp_path):
    saved(tmp_path, "g (uint8[N,5,7,1] x) => (uint8[] y) { y = Identity(x) }")
    assert command("run net.onnx in.png -o out.jpg") == "y: uint8[1,5,7,1]\n"
    with Image.open("out.jpg") as image:
        assert (image.size, image.mode) == ((7, 5), "L")


def test_inspect_counts_and_goes_past_what_is_unsupported(command, tmp_path):
    facts = command("inspect net.onnx --shape 5,3 --json")
    gemm = facts["nodes"][0]
    assert (gemm["flops"], gemm["parameter_bytes"], facts["parameter_bytes"]) == (60, 24, 24)
    assert facts["outputs"] == {"y": {"shape": [5, 2], "dtype": "float32"}}
    assert re.search(r"^t +Gemm +float32\[1,2\] +12 +24$", command("inspect net.onnx"), re.M)
    saved(tmp_path, "g (float[3,3] x) => (float[] y) { d = Det(x) e = Neg(x) y = Add(d, e) }")
    facts = command("inspect net.onnx --json")
    assert (facts["unsupported"], [x["flops"] for x in facts["nodes"]]) == (
        {"Det": 1},
        [None, 9, None],
    )
    assert "Unsupported: Det (1)" in command("inspect net.onnx")


def test_profile_covers_each_node(command):
    facts = command("profile net.onnx x.npy --runs 2 --trace trace.json --json")
    assert [step["operators"] for step in facts["steps"]] == [["Gemm", "Relu"]]
    (event,) = json.loads(Path("trace.json").read_text())["traceEvents"]
    assert (event["ph"], event["name"], event["args"]["nodes"]) == ("X", "Gemm+Relu", ["t", "y"])
    assert "GFLOP/s" in command("profile net.onnx --shape x=7,3 --runs 1")


def test_names_stay_text(command):
    name = '"]; evil [URL="x"] \\N &lt; [bold]\x1b[2J\n\u202e'
    model = parsed("g (float[2] x) => (float[2] y) { y = Neg(x) }")
    model.graph.node[0].output[0] = model.graph.output[0].name = name
    onnx.save(model, "net.onnx")
    np.save("x.npy", X[0, :2])
    for line in "inspect net.onnx --dot g.dot", "run net.onnx x.npy", "profile net.onnx --trace t":
        assert "[bold]\\x1b[2J\\n\\u202e" in command(line)
    bare = re.sub(r'"([^"\\]|\\.)*"', "", drawing := Path("g.dot").read_text())
    assert "evil" not in bare
    assert "\\\\N &amp;lt;" in drawing
    assert json.loads(Path("t").read_text())["traceEvents"][0]["args"]["nodes"] == [name]
    model.graph.node.append(helper.make_node(name, [], ["z"]))
    onnx.save(model, "net.onnx")
    assert "\x1b" not in command("run net.onnx x.npy", 1)


def test_external_data_is_not_overwritten(command):
    options = {"save_as_external_data": True, "location": "w.bin", "size_threshold": 0}
    onnx.save(parsed(LAYER, w=W), "net.onnx", **options)
    assert "would be lost" in command("profile net.onnx --trace w.bin", 1)


def test_pictures_that_pillow_refuses(command, tmp_path):
    saved(tmp_path, SAME)
    Image.new("LAB", (2, 2)).save("lab.tif"), Image.new("RGB", (17000, 1)).save("wide.png")
    assert "lab.tif" in command("run net.onnx lab.tif --channels gray", 1)
    assert "cannot be saved" in command("run net.onnx wide.png -o out.webp", 1)
    assert not [*tmp_path.glob("out*"), *tmp_path.glob(".*")]


def test_info_and_cache_clear(command, tmp_path, monkeypatch):
    monkeypatch.setenv("DEMITASSE_CACHE_DIR", str(tmp_path))
    Path("a" * 40 + ".o").write_bytes(b"12345"), Path("mine.o").write_bytes(b"1")
    facts = command("info --json")
    assert (facts["cpu_target"], facts["threads"]) == (dm.cpu_target(), dm.get_num_threads())
    assert facts["cache"] == {"folder": str(tmp_path), "entries": 1, "bytes": 5}
    assert "Deleted 1" in command("cache clear")
    assert [path.name for path in tmp_path.glob("*.o")] == ["mine.o"]
    assert "0 entries" in command("info")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run gone.onnx", "gone.onnx cannot be read"),
        ("run net.onnx", "no array was given for the input 'x'"),
        ("run net.onnx data=x.npy", "no input 'data'"),
        ("run net.onnx x.npy x.npy", "no input is left"),
        ("run net.onnx pickle.npy", "pickle.npy is cut off or holds no plain arrays"),
        ("run net.onnx cut.npy", "cut.npy is cut off"),
        ("run net.onnx cut.png", "cut.png is no .npy, .npz or image"),
        ("run net.onnx in.png", "the input 'x' has shape"),
        ("run net.onnx in.png --mean 1,2", "--mean has 2 numbers"),
        ("run net.onnx in.png --scale 1/0", "--scale is '1/0'"),
        ("run net.onnx in.png --size 0", "--size is '0'"),
        ("run net.onnx in.png --channels cmyk", "--channels"),
        ("run net.onnx x.npy -o x.npy", "would be lost"),
        ("run net.onnx x.npy -o no/y.npz", "cannot be written"),
        ("run net.onnx x.npy -o y.txt", "must end in"),
        ("run net.onnx x.npy --fetch t --fetch y -o y.npy", "choose among 't', 'y'"),
        ("run net.onnx x.npy --fetch w -o in.png --labels cut.png", "--labels has"),
        ("inspect net.onnx --shape 1x3", "--shape is '1x3'"),
        ("inspect net.onnx --shape 1,4", "the input 'x' has shape"),
        ("inspect net.onnx --dot net.onnx", "would be lost"),
        ("inspect . --dot net.onnx", "would be lost"),
        ("profile net.onnx --shape 1000000000000,3", "memory"),
    ],
)
def test_bad_input_gets_one_line_and_changes_no_file(command, tmp_path, line, message):
    np.save("pickle.npy", np.array([{}]))
    Path("cut.npy").write_bytes(Path("x.npy").read_bytes()[:-1])
    Path("cut.png").write_bytes(Path("in.png").read_bytes()[:60])
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert re.fullmatch(f"error: .*{message}.*\n", command(line, 1))
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_it_runs_as_a_program(tmp_path):
    def run(*words):
        line = [sys.executable, "-m", "demitasse", *words]
        return subprocess.run(line, capture_output=True, text=True, cwd=tmp_path)

    done, failed, misused = run("--help"), run("run", "gone"), run("run", "--nope")
    assert (done.returncode, failed.returncode, misused.returncode) == (0, 1, 2)
    assert "inspect" in done.stdout
    assert "Traceback" not in failed.stderr + misused.stderr
