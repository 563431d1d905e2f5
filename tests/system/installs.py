"""Installs the package in clean environments outside the checkout, and uses it as the README does.

    python tests/system/installs.py python3.10:oldest python3.14

It installs a wheel with no extras, then each extra in turn, and last HEAD from its git URL.
`:oldest` takes the lowest version of everything that the package claims to work with.
"""

import argparse
import re
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]

README = f"""
import doctest, sys, pathlib, demitasse
assert pathlib.Path(demitasse.__file__).is_relative_to(sys.prefix)
for name in "py.typed", "ops/public.pyi", "torch/functions.pyi", "jax/functions.pyi":
    assert (pathlib.Path(demitasse.__file__).parent / name).exists()
text = pathlib.Path({str(ROOT / "README.md")!r}).read_text(encoding="utf-8").replace("```", "\\n")
test = doctest.DocTestParser().get_doctest(text, {{}}, "README", "", 0)
found = doctest.DocTestRunner().run(test)
assert found.attempted and not found.failed
"""
NET = """
import numpy as np
np.save("x.npy", np.float32([[-1, 2]]))
open("net.pbtxt", "w").write('external_input: "x" op { type: "Relu" input: "x" output: "y" }')
"""
CAFFE2 = """
import demitasse.caffe2, numpy as np
demitasse.caffe2.install()
from caffe2.python import core, workspace
workspace.FeedBlob("x", np.float32([-1, 2]))
workspace.RunOperatorOnce(core.CreateOperator("Relu", "x", "y"))
assert workspace.FetchBlob("y").tolist() == [0, 2]
"""
ONNX = """
import demitasse as dm, numpy as np, onnx.parser
head = '<ir_version: 8, opset_import: ["": 17]> g (float[1,N] x) => (float[1,N] y)'
onnx.save(onnx.parser.parse_model(head + "{ y = Neg(x) }"), "net.onnx")
assert dm.load("net.onnx").run({"x": np.float32([[-1, 2]])})["y"].tolist() == [[1, -2]]
"""
TORCH = """
import torch, demitasse.torch as dt
x = torch.tensor([1.0, 3, 2], requires_grad=True)
dt.segment_reduce(x, "max", lengths=torch.tensor([2, 1])).sum().backward()
assert x.grad.tolist() == [0, 1, 1]
"""
#: For each extra, programs and commands that need it.
USES = {
    "": [README, NET, "info", "run net.pbtxt x.npy", "inspect net.pbtxt --shape x=1,2", CAFFE2],
    "onnx": [ONNX, "run net.onnx x.npy --top 1"],
    "image": [
        "from PIL import Image\nImage.new('RGB', (5, 4)).save('in.png')",
        "run net.pbtxt in.png -o out.png",
    ],
    "lmdb": [CAFFE2 + "core.C.create_db('lmdb', 'records', core.C.Mode.new).close()"],
    "testing": [CAFFE2 + "from caffe2.python import hypothesis_test_util as hu\nhu.tensor()"],
    "mpi": [
        "from demitasse.distributed import ShardedTable\n"
        "assert ShardedTable.from_array([[1.0], [2]]).embedding_bag([[0, 1]], 'sum') == 3"
    ],
    "jax": [
        "import jax, demitasse.jax as dj\nx = jax.numpy.ones(3)\n"
        "assert jax.jit(lambda x: dj.segment_reduce(x, lengths=[2, 1]))(x).tolist() == [2, 1]"
    ],
    "torch": [TORCH],
    "cuda": [
        "import os\nos.environ['TRITON_INTERPRET'] = '1'"
        f"{TORCH}import sys\nassert 'demitasse.cuda.runner' in sys.modules"
    ],
}


def check(python, is_oldest, extras, folder):
    def run(*command):
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        if done.returncode:
            sys.exit(f"{command} failed:\n{done.stdout}{done.stderr}")
        return done.stdout

    def use(extra, source):
        for each in USES[extra]:
            run(*([inside, "-I", "-c", each] if "\n" in each else [command, *each.split()]))
        versions = run(*pip, "freeze").lower().split()
        shown = [v for v in versions if v.partition("==")[0] in floors]
        print(f"{run(inside, '-V').strip()}, {source} [{extra}]:", *shown, flush=True)

    run(python, "-m", "venv", "venv")
    inside, command = folder / "venv/bin/python", folder / "venv/bin/demitasse"
    pip = inside, "-m", "pip"
    claims = (ROOT / "pyproject.toml").read_text(encoding="utf-8").partition("[project]")[2]
    floors = dict(re.findall(r'"([\w-]+)>=([\d.]+)"', claims.partition("[project.scripts]")[0]))
    pins = [f"{name}=={version}.*\n" for name, version in floors.items() if is_oldest]
    install = *pip, "install", "--constraint", "pins"
    run(*pip, "wheel", "--no-deps", ROOT)
    (wheel,) = folder.glob("*.whl")
    for extra in "", *extras:
        # The oldest JAX and PyTorch need later versions of these than we do.
        newer = {"jax": "ml_dtypes", "torch": "triton"}.get(extra)
        pins = [pin for pin in pins if pin.partition("==")[0] != newer]
        (folder / "pins").write_text("".join(pins), encoding="utf-8")
        run(*install, f"{wheel}[{extra}]" if extra else wheel, *["mpich"] * (extra == "mpi"))
        use(extra, "wheel")
    run(*pip, "uninstall", "--yes", "demitasse")
    run(*install, f"git+{ROOT.as_uri()}")
    use("", "git")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("pythons", nargs="+", help="interpreters, each with :oldest or not")
    parser.add_argument("--without", nargs="*", default=(), help="extras to leave out")
    options = parser.parse_args()
    for given in options.pythons:
        with tempfile.TemporaryDirectory() as scratch:
            wanted = [extra for extra in USES if extra and extra not in options.without]
            check(given.removesuffix(":oldest"), given.endswith(":oldest"), wanted, Path(scratch))
