"""ONNX's own tests, for every case whose operators and types are supported."""

import re
import unittest
import warnings
from collections import defaultdict
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import demitasse as dm
from demitasse.onnx import backend
from demitasse.onnx.operators import OPERATORS
from demitasse.runtime import counters
from tests.formats.onnx.onnx_models import floats, parsed, with_open_sizes

MANUAL = (Path(__file__).parents[3] / "docs/onnx.md").read_text(encoding="utf-8")
#: These must fail, so that the list cannot outlive its reasons.
KNOWN = {
    r"bernoulli.*": "it expects one generator's draws",
    r"logsoftmax_small_.*float(32|64).*_expanded(_ver18)?": "the expansion loses their digits",
    r"attention_4d_causal_fp16_expanded": "it is off by one float16 place",
    r"averagepool_3d_.*pad_is_1_ceil_mode_is_True": "it counts places beyond the padding",
}
#: The cases in which a size of the first input can have only one value.
PINNED = {
    "affine_grid": "theta is multiplied by coordinates with a fixed number of entries",
    "constantofshape": "it is the rank of the result",
    "dft_(inverse|irfft)": "a complex number has two parts",
    "nonmaxsuppression": "a box has four numbers",
}
UNTESTED_BY_ONNX = {"ConcatFromSequence", "GlobalLpPool", "Optional", "SplitToSequence"}
UNTESTED_BY_ONNX |= {"MaxRoiPool", "Multinomial"}
UNTESTED_BY_ONNX |= {x for x in OPERATORS if x.startswith(("Random", "Sequence", "com."))}
UNTESTED_BY_ONNX -= {"SequenceMap", "SequenceInsert"}


def kinds_in(graph):
    for node in graph.node:
        yield f"{node.domain}.{node.op_type}" if node.domain else node.op_type
        for attribute in node.attribute:
            yield from kinds_in(attribute.g)


def is_in_scope(model):
    """Decided from the model alone, so that a fault of ours cannot excuse a case."""
    ends = " ".join(str(x.type) for x in [*model.graph.input, *model.graph.output])
    types = [*map(int, re.findall(r"elem_type: (\d+)", ends))]
    types += [a.i for node in model.graph.node for a in node.attribute if a.name == "to"]
    names = " ".join(map(onnx.TensorProto.DataType.Name, types))
    kinds = set(kinds_in(model.graph))
    is_old_scan = "Scan" in kinds and model.opset_import[0].version < 9
    is_odd = re.search(r"FLOAT[468]|INT2\b|COMPLEX", names)
    return kinds <= OPERATORS.keys() and not (is_odd or is_old_scan)


@pytest.fixture(scope="module")
def cases():
    """By operator. Larger graphs are dealt out among the operators that they hold."""
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        from onnx.backend.test.loader import load_model_tests

        loaded = load_model_tests(kind="node")
    found = defaultdict(list)
    for number, case in enumerate(each for each in loaded if is_in_scope(each.model)):
        kinds = sorted(set(kinds_in(case.model.graph)))
        control = [kind for kind in kinds if kind in ("If", "Loop", "Scan")]
        found[(control or kinds)[number % len(control or kinds)]].append(case)
    return found


def as_array(x):
    if x is None or isinstance(x, list):
        return x and [*map(as_array, x)]
    return numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else np.asarray(x)


def tensor_pairs(ours, theirs):
    assert type(ours) is type(theirs)
    if isinstance(theirs, list):
        return [pair for x, y in zip(ours, theirs, strict=True) for pair in tensor_pairs(x, y)]
    return [] if theirs is None else [(ours, theirs)]


def check(case, run=lambda model, arrays: model.run(arrays)):
    model = backend.prepare(case.model)
    for inputs, outputs in case.data_sets:
        results = run(model, list(map(as_array, inputs)))
        for ours, theirs in tensor_pairs([*results], as_array([*outputs])):
            assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), case.name
            if theirs.dtype.hasobject or "int4" in theirs.dtype.name:
                np.testing.assert_array_equal(ours, theirs, case.name)
            elif theirs.dtype.name == "bfloat16":  # ONNX's runner allows this.
                pair = ours.astype("f"), theirs.astype("f")
                np.testing.assert_allclose(*pair, 2**-6, case.atol, err_msg=case.name)
            else:
                np.testing.assert_allclose(ours, theirs, case.rtol, case.atol, err_msg=case.name)


def is_known(case):
    return any(re.fullmatch(f"test_{pattern}", case.name) for pattern in KNOWN)


@pytest.mark.parametrize("kind", sorted(OPERATORS.keys() - UNTESTED_BY_ONNX))
def test_operator(cases, kind):
    assert cases[kind]
    for case in cases[kind]:
        if not is_known(case):
            check(case)


@pytest.mark.parametrize("kind", sorted(OPERATORS.keys() - UNTESTED_BY_ONNX))
def test_operator_with_open_sizes(cases, kind):
    """No size leaks, and none of the first input must keep its value, unless that is 0 or 1."""
    leaks, pinned = counters.leaks, set()

    def run(prepared, arrays):
        feeds = dict(zip(prepared._model.inputs, arrays, strict=True))
        results, graph = with_open_sizes(prepared._model, feeds)
        for name in [] if prepared._model._graph.containers else list(feeds)[:1]:
            shape = graph.slots[graph.inputs[sorted(feeds).index(name)]].shape
            guards = filter(None, [graph.scope.guards.get(size.terms) for size in shape])
            if any(guard.low == guard.high > 1 for guard in guards):
                pinned.add(case.name)
        return [results[name] for name in prepared._outputs]

    for case in cases[kind]:
        if not is_known(case):
            check(case, run)
    assert counters.leaks == leaks
    assert not [name for name in pinned if not re.match(f"test_({'|'.join(PINNED)})", name)]


def test_the_manual_counts_the_cases_and_lists_the_operators(cases):
    every = [case for each in cases.values() for case in each]
    failing = list(filter(is_known, every))
    for case in (each for each in failing if "bernoulli" not in each.name):  # Those may by chance.
        with pytest.raises(AssertionError):
            check(case)
    assert f"{len(every) - len(failing):,} of the {len(every):,}" in MANUAL
    listed = MANUAL.partition("## Operators\n\n")[2].partition("\n\n")[0]
    assert set(re.findall(r"`(\w+)`", listed)) == {x.rpartition(".")[2] for x in OPERATORS}


def test_onnxs_runner_takes_the_module(cases, tmp_path, monkeypatch):
    """On its models of sequences and shapes, and on three of its opset 9 classifiers."""
    from onnx.backend.test import BackendTest

    monkeypatch.setenv("ONNX_HOME", str(tmp_path))
    wanted = r"^test_(sequence_model\d|expand_shape_model\d|squeezenet|shufflenet|inception_v1)_cpu"
    suite, result = BackendTest(backend).include(wanted).test_suite, unittest.TestResult()
    suite.run(result)
    assert not result.errors + result.failures
    assert result.testsRun - len(result.skipped) == 15


def test_the_interface():
    model, x = parsed("g (float[2] a, float[2] b) => (float[2] y) { y = Sub(a, b) }"), floats(2)
    prepared = backend.prepare(model)
    for result in prepared.run([x, 2 * x]), prepared.run({"b": 2 * x, "a": x}):
        assert result[0].tolist() == result["y"].tolist() == (-x).tolist()
    assert backend.run_model(model, [x, x])[0].tolist() == [0, 0]
    assert backend.run_node(helper.make_node("Neg", ["x"], ["y"]), [x])[0].tolist() == (-x).tolist()
    assert (backend.is_compatible(model), backend.is_compatible(model, "CUDA")) == (True, False)
    assert not backend.is_compatible(parsed("g (float[2,2] a) => (float y) { y = StringSplit(a) }"))
    with pytest.raises(dm.Error, match="takes 'a', 'b', but got 1"):
        prepared.run(x)
