"""The examples learn, and the code in docstrings and in the manual gives what it shows."""

import doctest
import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import demitasse as dm
from demitasse.ops.registry import DEFINITIONS
from tools.reference import public_things

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
PAGES = [page for page in PAGES if ">>> " in page.read_text(encoding="utf-8")]
PAGES.remove(ROOT / "docs/distributed.md")  # It starts MPI, so test_distributed.py runs it.
DOCUMENTED = {n: x.__doc__ for n, x in public_things(dm).items() if ">>> " in x.__doc__}


def percentages(example, *arguments, through=()):
    command = [sys.executable, *through, ROOT / "examples" / example, *arguments]
    output = subprocess.run(command, capture_output=True, check=True).stdout.decode(errors="ignore")
    line = next(line for line in output.splitlines() if "accuracy" in line)
    return [float(number) for number in re.findall(r"([\d.]+)%", line)]


def test_docstring_classifier_beats_the_majority():
    accuracy, baseline = percentages("classify_docstrings.py", "--epochs", "5")
    assert accuracy > 2 * baseline


def test_graph_network_uses_the_graph(tmp_path):
    """Three quarters of the nodes have only noise for words, so it must ask their neighbours."""
    rng, nodes = np.random.default_rng(0), 600
    labels = np.arange(nodes) % 3
    words = np.where(rng.random(nodes) < 0.25, labels, rng.integers(3, 10, nodes))
    neighbours = rng.integers(0, nodes // 3, (nodes, 6)) * 3 + labels[:, None]
    np.savez(
        tmp_path / "graph.npz",
        word_indices=words,
        word_lengths=np.full(nodes, 1),
        neighbor_indices=neighbours.ravel(),
        neighbor_lengths=np.full(nodes, 6),
        labels=labels,
        test_index=np.arange(300, nodes),
    )
    assert percentages("graph_network.py", tmp_path / "graph.npz", "--steps", "60")[0] > 90


def check_session(text, name, **names):
    names["__name__"] = "__main__"
    test = doctest.DocTestParser().get_doctest(text, names, name, name, 0)
    with mock.patch.dict(DEFINITIONS):  # An example may publish an operator.
        assert doctest.DocTestRunner().run(test).failed == 0


@pytest.mark.parametrize("name", DOCUMENTED)
def test_docstring(name):
    check_session(DOCUMENTED[name], name, dm=dm, np=np)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_manual_runs_as_pasted(page):
    """A block that starts with a file's name is no session: test_generated.py runs those."""
    text = re.sub(r"```python\n# src/.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    check_session(text.replace("```", "\n"), page.name)


@pytest.mark.parametrize("name", ["docs/tutorial.md", "CONTRIBUTING.md"])
def test_blocks_end_as_an_interpreter_needs(name):
    """Unlike doctest, it takes a statement straight after a block for a part of that."""
    assert not re.findall(r"^\.\.\.  .*\n>>> .*", (ROOT / name).read_text(encoding="utf-8"), re.M)


@pytest.mark.parametrize("name", ["digits", "recommender", "reverser"])
def test_the_caffe2_examples_learn(name):
    assert percentages(f"caffe2_{name}.py", through=["-m", "demitasse.caffe2"])[0] > 85


def test_the_pretrained_resnet_sees_a_temple():
    hub, datasets = pytest.importorskip("huggingface_hub"), pytest.importorskip("sklearn.datasets")
    try:
        hub.hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")
        hub.hf_hub_download("microsoft/resnet-50", "config.json")
    except Exception as error:
        pytest.skip(f"the weights cannot be downloaded: {error}")
    photo = Path(datasets.__file__).parent / "images/china.jpg"
    command = [sys.executable, ROOT / "examples/classify_photo.py", photo, "--compare"]
    output = subprocess.run(command, capture_output=True, check=True, text=True).stdout
    assert re.search("palace|monastery|stupa", output)
    assert float(re.search(r"differ .* by (\S+)", output)[1]) < 1e-4
