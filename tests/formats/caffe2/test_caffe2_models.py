"""The builders of `caffe2.python.models`, and the small modules that their programs use."""

import argparse
import signal
import subprocess
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from caffe2.python import (
    core,
    experiment_util,
    model_helper,
    rnn_cell,
    timeout_guard,
    utils,
    workspace,
)
from caffe2.python.models import resnet
from caffe2.python.models.seq2seq import seq2seq_util
from caffe2.python.models.seq2seq.beam_search import BeamSearchForwardOnly as Search
from caffe2.python.models.seq2seq.seq2seq_model_helper import Seq2SeqModelHelper

import demitasse as dm
from tests.formats.caffe2.caffe2_models import MODELS, summary

#: What the real Caffe2 printed for `caffe2_models.py`.
SUMMARIES = {
    "resnet50": (320, 3935778161),
    "resnext18": (142, 2482843385),
    "resnet_32x32": (92, 3430420255),
    "shufflenet": (330, 1940917115),
    "detector": (444, 4292888400),
    "translator": (42, 108974631),
    "plain translator": (29, 170281128),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_model_is_caffe2s(name):
    assert summary(name) == SUMMARIES[name]


def test_an_unknown_depth():
    with pytest.raises(dm.Error, match="num_layers is 51, but must be one of 18, 34, 50"):
        resnet.create_resnext(model_helper.ModelHelper(), "x", 3, 2, 51, 1, 64)


def test_a_vocabulary(tmp_path):
    (corpus := tmp_path / "corpus").write_text("b a c a\nb <GO> <GO> é é\n", encoding="utf-8")
    vocab = seq2seq_util.gen_vocab(corpus, 1)
    assert seq2seq_util.get_numberized_sentence(" a c é <GO> b\n", vocab) == [5, 3, 6, 1, 4]
    assert (len(vocab), vocab["new"], vocab["<PAD>"]) == (7, 7, 0)


def test_parameters_that_are_saved_but_not_trained():
    model = Seq2SeqModelHelper()
    model.AddParam("w", ("ConstantFill", {"shape": [2], "value": 3.0}))
    with core.NameScope("inner"):
        model.AddParam("step", init_value=4, trainable=False)
    workspace.RunNetOnce(model.param_init_net)
    assert (model.params, model.GetAllParams("inner")) == (["w"], ["inner/step"])
    assert [x.tolist() for x in workspace.FetchBlobs(model.GetAllParams())] == [[3, 3], [4]]
    with pytest.raises(dm.Error, match="either init or init_value"):
        model.AddParam("empty")


def test_beam_search():
    """A word's score depends on the word before, and on a state: the sum of those so far."""
    random, size, steps, eos = np.random.default_rng(1), 3, 4, 2
    table, effects = np.float32(random.normal(size=(2, 5, 5)))
    rewards, words = np.float32(random.normal(size=5)), np.int32([4, 2, 0, 1, 3])
    table[:, list(words).index(eos)] += 4
    beam, expected = [(0.0, 1, 0, np.zeros(5))], []
    for time in range(steps):
        longer = []
        for parent, (score, word, _, state) in enumerate(beam):
            scores = (
                table[word] + (state := state + effects[word]) - 0.75 * (word == eos and time > 0)
            )
            for n in np.argsort(-scores)[:size]:
                longer.append((score + scores[n] + rewards[words[n]], words[n], parent, state))
        expected.append(beam := sorted(longer, key=lambda each: -each[0])[:size])
    assert any(word == eos for row in expected[:-1] for _, word, _, _ in row)

    search = Search(size, model := Seq2SeqModelHelper(), eos, post_eos_penalty=-0.75)
    step, last = search.get_step_model().net, search.get_previous_tokens()
    state = step.Add([before := step.AddExternalInput("before"), step.Gather(["effects", last])])
    scores = step.Add([state, step.Gather(["table", last])])
    config = Search.StateConfig(
        "zeros", Search.LinkConfig(before, 0, 1), Search.LinkConfig(state, 1, 1)
    )
    results = search.apply("zeros", "steps", scores, state, [config], [], "rewards", "words")
    workspace.blobs.update(table=table, effects=effects, rewards=rewards, words=words)
    workspace.blobs.update(zeros=np.zeros(5, np.float32), steps=np.int64([steps]))
    workspace.RunNetOnce(model.param_init_net)
    workspace.RunNetOnce(model.net)
    found = workspace.FetchBlobs(results)
    assert found[0][0].tolist() == [[1]] * size
    for got, field in zip(found, [1, 2, 0, 3], strict=True):
        wanted = np.reshape([[each[field] for each in row] for row in expected], (steps, size, -1))
        np.testing.assert_allclose(got[1:], wanted, 1e-5, 1e-5)


def test_lstms_with_packed_parameters():
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    theirs, x, firsts = torch.nn.LSTM(2, 3, 2), torch.randn(4, 2, 2), torch.randn(2, 2, 2, 3)
    params = sorted(theirs.parameters(), key=lambda each: -each.ndim)
    y, (hidden, cell) = theirs(x, tuple(firsts))
    (y.mean() + cell.mean()).backward()
    model = model_helper.ModelHelper()
    results = rnn_cell.cudnn_LSTM(model, "x", ["h", "c"], 2, 3, "stack", num_layers=2)
    grads = model.AddGradientOperators([model.AveragedLoss(each) for each in results[::2]])
    workspace.blobs.update(x=x.numpy(), h=firsts[0].numpy(), c=firsts[1].numpy())
    workspace.FeedBlob("stack/lstm_weight", torch.cat([p.detach().ravel() for p in params]).numpy())
    workspace.RunNetOnce(model.net)
    expected = y, hidden, cell, torch.cat([p.grad.ravel() for p in params])
    for blob, wanted in zip([*results, grads["stack/lstm_weight"]], expected, strict=True):
        np.testing.assert_allclose(workspace.FetchBlob(blob), wanted.detach(), 1e-4, 1e-6)


def test_the_log_of_an_experiment(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = []
    other = SimpleNamespace(set_runtime_args=rows.append, log=rows.append)
    log = experiment_util.ModelTrainerLog("trial", argparse.Namespace(rate=2), [other])
    log.log(10, 1, {"top": 1, "loss": np.float32(0.5)})
    log.log(30, 3, {"top": 2, "loss": 0.25})
    title, *lines = Path(log.filename).read_text(encoding="utf-8").splitlines()
    table = dict(zip(lines[0].split(","), lines[2].split(","), strict=True))
    assert (title, len(lines), list(table)[-2:]) == ("# Namespace(rate=2)", 3, ["loss", "top"])
    assert (table["input_count"], table["cumulative_input_count"]) == ("20", "30")
    assert (rows[0]["rate"], rows[0]["experiment_id"]) == (2, log.filename.removesuffix(".log"))
    assert [row["loss"] for row in rows[1:]] == [0.5, 0.25]


def test_a_block_that_ends_in_time_leaves_no_watcher():
    before = set(threading.enumerate())
    with timeout_guard.CompleteInTimeOrDie(600):
        (watcher,) = set(threading.enumerate()) - before
    watcher.join(60)
    assert not watcher.is_alive()


INTERRUPTED = 0xC000013A if sys.platform == "win32" else -signal.SIGINT


@pytest.mark.parametrize(
    ("handler", "status"), [("default_int_handler", INTERRUPTED), ("SIG_IGN", 1)]
)
def test_a_stuck_process_is_ended(handler, status):
    program = f"""if True:
        import signal, time
        from demitasse.caffe2.python import timeout_guard
        signal.signal(signal.SIGINT, signal.{handler})
        timeout_guard._GRACE_SECONDS = {0.01 if status == 1 else 60}
        with timeout_guard.CompleteInTimeOrDie(0.01):
            time.sleep(60)"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == status
    assert "still running after 0.01 s" in done.stderr


def test_utilities():
    workspace.blobs.update(a=np.ones(2), b=np.ones(2))
    utils.ResetBlobs(["a"])
    assert list(map(workspace.GetBlobSizeBytes, "ab")) == [0, 16]
    blob = SimpleNamespace(num=0, shape=SimpleNamespace(dim=[2, 1]), data=[1, 2])
    assert utils.CaffeBlobToNumpyArray(blob).tolist() == [[1], [2]]
    assert len(utils.GetGPUMemoryUsageStats()["max_by_gpu"]) == workspace.NumGpuDevices()
    with pytest.raises(dm.Error, match=r"sizes\. 1 != 2"):
        utils.DebugMode.run(lambda: utils.raiseIfNotEqual(1, 2, "sizes"))
