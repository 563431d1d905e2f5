import json
import os
import re
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from caffe2.python import core
from onnx import helper
from PIL import Image

import demitasse as dm
from demitasse.cli import main
from tests.formats.onnx.onnx_models import assert_close, floats, parsed, saved
from tests.support.processes import run_python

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
    Path("labels").write_bytes("\ufeffcat\r\n[red]dog\r\n\r\n".encode())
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
    saved(
        tmp_path, "g (float[3,3] x) => (float[] y) { d = StringSplit(x) e = Neg(x) y = Add(d, e) }"
    )
    facts = command("inspect net.onnx --json")
    assert (facts["unsupported"], [x["flops"] for x in facts["nodes"]]) == (
        {"StringSplit": 1},
        [None, 9, None],
    )
    assert "Unsupported: StringSplit (1)" in command("inspect net.onnx")


def test_profile_covers_each_node(command):
    facts = command("profile net.onnx x.npy --runs 2 --trace trace.json --json")
    assert [step["operators"] for step in facts["steps"]] == [["Gemm", "Relu"]]
    (event,) = json.loads(Path("trace.json").read_text(encoding="utf-8"))["traceEvents"]
    assert (event["ph"], event["name"], event["args"]["nodes"]) == ("X", "Gemm+Relu", ["t", "y"])
    assert "GFLOP/s" in command("profile net.onnx --shape x=7,3 --runs 1")


def test_profile_totals_by_operator(command):
    text = "g (float[4,4] x) => (float[4,4] y) { a = MatMul(x, x) b = Hardmax(a) y = MatMul(b, x) }"
    onnx.save(parsed(text), "net.onnx")
    facts = command("profile net.onnx --runs 1 --json")
    first, _, last = facts["steps"]
    seconds = first["seconds"] + last["seconds"]
    assert facts["totals"]["MatMul"] == {"steps": 2, "seconds": seconds, "flops": 256}
    assert re.search(r"\nMatMul +2 ", command("profile net.onnx --runs 1"))


def test_compile_fills_the_cache_for_other_sizes(command, tmp_path):
    environment = {"DEMITASSE_CACHE_DIR": str(cache := tmp_path / "cache")}
    program = (
        "from demitasse.cli import main; main('compile net.onnx --size N=1:40 --json'.split())"
    )
    facts = json.loads(run_python(program, **environment).stdout)
    assert facts["added"] == len(entries := {*cache.iterdir()}) > 2
    program = """import numpy as np, demitasse as dm
for rows in range(1, 41):
    model = dm.load("net.onnx")
    for count in rows, 41 - rows:
        model.run({"x": np.ones((count, 3), "f")})"""
    run_python(program, **environment)
    assert {*cache.iterdir()} == entries


def test_compile_says_what_it_cannot_try(command):
    assert "the open axes are 'N'" in command("compile net.onnx --size M=3", 1)
    assert "must be like N=1:128" in command("compile net.onnx --size N=5:2", 1)
    onnx.save(parsed("g (float[N] x) => (y) { y = MatMul(x, w) }", w=floats(600, 2)), "net.onnx")
    assert "must match" in command("compile net.onnx", 1)
    model = parsed("g (float[a,b] x) => (y) { y = Neg(x) }")
    for axis in model.graph.input[0].type.tensor_type.shape.dim:
        axis.dim_param = "?"
    onnx.save(model, "net.onnx")
    assert "the open axes are 'axis0', 'axis1'" in command("compile net.onnx --size M=3", 1)
    onnx.save(parsed("g (x) => (y) { y = Neg(x) }"), "net.onnx")
    assert "give a file for it" in command("compile net.onnx", 1)
    assert command("compile net.onnx x.npy --json")["trials"] == 1


def test_names_stay_text(command):
    name = '"]; evil [URL="x"] \\N &lt; [bold]\x1b[2J\n\u202e'
    model = parsed("g (float[2] x) => (float[2] y) { y = Neg(x) }")
    model.graph.node[0].output[0] = model.graph.output[0].name = name
    onnx.save(model, "net.onnx")
    np.save("x.npy", X[0, :2])
    for line in "inspect net.onnx --dot g.dot", "run net.onnx x.npy", "profile net.onnx --trace t":
        assert "[bold]\\x1b[2J\\n\\u202e" in command(line)
    bare = re.sub(r'"([^"\\]|\\.)*"', "", drawing := Path("g.dot").read_text(encoding="utf-8"))
    assert "evil" not in bare
    assert "\\\\N &amp;lt;" in drawing
    assert json.loads(Path("t").read_text(encoding="utf-8"))["traceEvents"][0]["args"]["nodes"] == [
        name
    ]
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


def test_cache_clear_goes_past_an_entry_that_it_cannot_delete(command, tmp_path, monkeypatch):
    monkeypatch.setenv("DEMITASSE_CACHE_DIR", str(tmp_path))
    for letter in "abcdef":
        Path(letter * 40 + ".o").touch()
    (first := next(tmp_path.glob("*.o"))).unlink()
    first.mkdir()
    assert "1 of 6 entries remain" in command("cache clear", 1)
    assert [*tmp_path.glob("*.o")] == [first]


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
        (
            "run net.onnx x.npy --fetch w -o in.png --labels cut.png",
            "cut.png: line 1 has the byte 0x89",
        ),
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


def test_version(command):
    assert command("--version") == f"demitasse {dm.__version__}\n"


def test_an_abandoned_draft_goes_with_the_next_output(command, tmp_path):
    Path(".old.npy.0123456789ab.part").write_bytes(b"half")
    if sys.platform == "win32":  # There only its age shows that it has no writer.
        os.utime(".old.npy.0123456789ab.part", (0, 0))
    command("run net.onnx x.npy -o out.npy")
    assert not [*tmp_path.glob(".*")]


# Labels


def labels_of(command, content, status=0):
    Path("names.txt").write_bytes(content)
    found = command("run net.onnx x.npy --labels names.txt --json", status)
    if status:
        return found
    return [x["label"] for x in sorted(found["outputs"]["y"]["top"][0], key=lambda x: x["index"])]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_labels_are_split_only_at_line_ends(command, encoding, end):
    names = ["caf\xe9\x85cr\xe8me", "\u732b\u2028\x0c\x1cdog"]
    assert labels_of(command, f"\ufeff{end.join(names)}{end}".encode(encoding)) == names


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("cat\ncaf\xe9\n".encode("cp1252"), "names.txt: line 2 has the byte 0xe9"),
        ("cat\ndog".encode("utf-16-le"), "names.txt: it has NUL characters"),
        ("cat\ndog".encode("utf-32"), "names.txt: "),
        ("cat\ndog".encode("utf-16")[:-1], "not valid UTF-16"),
        (b"cat\ndog\nfox", "has 3 lines, but 'y' has 2 classes"),
        (b"\n\n", "has 0 lines"),
    ],
)
def test_labels_that_cannot_be_right_are_refused(command, content, message):
    assert message in labels_of(command, content, 1)


# Pictures

RAMP = np.arange(48).reshape(6, 8)
INK = np.uint8(RAMP % 3 == 0) * 255


def seen(command, picture, name, options="", status=0, **saving):
    """The first channel that the model gets."""
    saved(Path(), SAME)
    picture.save(name, **saving)
    said = command(f"run net.onnx {name} -o out.npy {options}", status)
    return said if status else np.load("out.npy")[0, 0]


@pytest.mark.parametrize("name", ["deep.png", "deep.tif"])
@pytest.mark.parametrize("step", [1, 1394])
def test_sixteen_bits_keep_their_precision(command, name, step):
    picture = Image.fromarray(np.uint16(RAMP * step))
    assert_close(seen(command, picture, name), np.float32(RAMP * step / 257))
    assert seen(command, picture, name, "--size 4x3").shape == (3, 4)


def test_sixteen_bits_in_which_zero_is_white(command):
    saved(Path(), SAME)
    Image.fromarray(np.uint16(INK) * 257).save("scan.tif")
    black, white = (struct.pack("<HHIH", 262, 3, 1, value) for value in (1, 0))
    Path("scan.tif").write_bytes(Path("scan.tif").read_bytes().replace(black, white))
    command("run net.onnx scan.tif -o out.npy")
    np.testing.assert_array_equal(np.load("out.npy")[0, 0], 255 - INK)


@pytest.mark.parametrize("samples", [np.float32(RAMP / 48), np.int32(RAMP)])
def test_samples_with_no_white_are_refused(command, samples):
    said = seen(command, Image.fromarray(samples), "scan.tif", status=1)
    assert re.match(r"error: scan\.tif holds (floats|signed or 32-bit integers)", said)


def palette_of_blacks():
    picture = Image.frombytes("P", (8, 6), (INK // 255).tobytes())
    picture.putpalette([0, 0, 0, 0, 0, 0])
    return picture


@pytest.mark.parametrize(
    ("picture", "saving"),
    [
        (Image.fromarray(np.dstack([0 * INK] * 3 + [INK])), {}),
        (Image.fromarray(np.dstack([0 * INK, INK])), {}),
        (palette_of_blacks(), {"transparency": 0}),
        (Image.fromarray(np.uint8(INK == 0)), {"transparency": 1}),
        (Image.fromarray(np.uint16(INK == 0)), {"transparency": 1}),
        (Image.fromarray(np.dstack([np.uint8(INK == 0)] * 3)), {"transparency": (1, 1, 1)}),
    ],
)
def test_ink_on_a_transparent_ground_is_seen_on_white(command, picture, saving):
    np.testing.assert_array_equal(seen(command, picture, "ink.png", **saving), 255 - INK)


def test_white_ink_needs_a_background_and_a_model_may_take_alpha(command):
    pixels = np.dstack([np.full_like(INK, 255)] * 3 + [INK])
    chalk = Image.fromarray(pixels)
    assert "chalk.png is transparent" in seen(command, chalk, "chalk.png", status=1)
    np.testing.assert_array_equal(seen(command, chalk, "chalk.png", "--background black"), INK)
    assert "--background is" in seen(command, chalk, "chalk.png", "--background x", 1)
    saved(Path(), SAME.replace("1,3,H,W", "1,4,H,W"))
    command("run net.onnx chalk.png -o out.npy")
    np.testing.assert_array_equal(np.load("out.npy")[0], pixels.transpose(2, 0, 1))
    command("run net.onnx chalk.png -o out.ppm --background black")
    with Image.open("out.ppm") as image:
        np.testing.assert_array_equal(np.asarray(image)[..., 0], INK)


@pytest.mark.parametrize("name", ["turned.png", "turned.tif"])
@pytest.mark.parametrize("pixels", [PIXELS, PIXELS[..., 0], PIXELS[..., 0] * np.uint16(257)])
def test_a_picture_is_turned_upright(command, name, pixels):
    (exif := Image.Exif())[0x0112] = 6
    got = seen(command, Image.fromarray(pixels), name, exif=exif)
    np.testing.assert_array_equal(got, np.rot90(PIXELS[..., 0], -1))


def test_cmyk_is_converted(command):
    got = seen(command, Image.fromarray(PIXELS).convert("CMYK"), "print.tif")
    np.testing.assert_array_equal(got, PIXELS[..., 0])


@pytest.mark.parametrize("name", ["two.gif", "two.tif", "two.png"])
def test_several_frames_are_refused(command, name):
    frames = {"save_all": True, "append_images": [Image.fromarray(255 - INK)]}
    said = seen(command, Image.fromarray(INK), name, status=1, **frames)
    assert f"{name} holds 2 frames" in said


def test_a_cameras_preview_is_no_frame(command):
    frames = {"format": "MPO", "save_all": True, "append_images": [Image.new("RGB", (2, 2))]}
    assert (seen(command, Image.new("RGB", (8, 6), "white"), "shot.jpg", **frames) == 255).all()


# Dtypes


@pytest.mark.parametrize("dtype", ["float64", ">f8", "int64"])
def test_numpys_default_dtypes_are_taken(command, dtype):
    np.save("x.npy", (x := np.arange(6).reshape(2, 3)).astype(dtype))
    command("run net.onnx x.npy --fetch t -o out.npy")
    assert_close(np.load("out.npy"), np.float32(x) @ W)
    assert command("profile net.onnx x.npy --runs 1 --json")["flops"] > 0


@pytest.mark.parametrize(
    ("kind", "values", "message"),
    [
        ("int32", [1, 2**31], "has 2147483648, which does not fit in int32"),
        ("uint64", [1, -1], "has -1, which does not fit"),
        ("float", [1, 1e39], "has 1e+39, which does not fit in float32"),
        ("float", [1, 2**24 + 1], "has 16777217, which does not fit"),
        ("int64", [1, 2.5], "must have dtype int64"),
    ],
)
def test_no_value_is_lost_to_a_dtype(command, tmp_path, kind, values, message):
    saved(tmp_path, f"g ({kind}[2] x) => ({kind}[2] y) {{ y = Identity(x) }}")
    np.save("x.npy", values)
    assert message in command("run net.onnx x.npy", 1)
    np.save("x.npy", np.int32([3, 4]))
    assert command("run net.onnx x.npy --json")["outputs"]["y"]["values"] == [3, 4]


@pytest.mark.parametrize(
    ("kind", "weight", "x", "dtype", "values"),
    [
        ("FC", np.float32([[1, 10]]), np.float64([[1, 2]]), "float32", [[26]]),
        ("FC", np.float64([[1, 10]]), np.float32([[1, 2]]), "float64", [[26]]),
        ("Add", np.int32([1]), np.int64([2]), "int32", [3]),
        ("Add", np.int64([1]), np.int32([2]), "int64", [3]),
        ("ResizeLike", np.float32([1]), np.float64([0.1]), "float64", [0.1]),
    ],
)
def test_an_input_of_a_caffe2_net_follows_the_weights(command, kind, weight, x, dtype, values):
    init, net = core.Net("init"), core.Net("predict")
    init.Const(weight, "w", weight.dtype), init.Const([5], "b", weight.dtype)
    getattr(net, kind)(["x", "w", "b"][: 2 + (kind == "FC")], "y")
    for name, each in ("init", init), ("predict", net):
        Path(f"{name}.pb").write_bytes(each.Proto().SerializeToString())
    np.save("x.npy", x)
    y = command("run predict.pb x.npy --json")["outputs"]["y"]
    assert (y["dtype"], y["values"]) == (dtype, values)
