"""Every operator against what the real Caffe2 gave: values, shapes, dtypes and gradients."""

import base64
import json
import re
import runpy

import numpy as np
import pytest
from caffe2.python import core, workspace

from tests.formats.caffe2.caffe2_cases import CASES, UNRECORDED, upstream
from tests.formats.caffe2.caffe2_programs import PROGRAMS
from tests.formats.caffe2.record_caffe2 import RECORDING, decoded, encoded, operator_of, run

RECORDED = json.loads(RECORDING.read_text(encoding="utf-8"))
#: Their gradients are other operators, which are right at 0, do not overwrite their input, have
#: the shape of any input, or are for the weights too.
OTHER_GRADIENTS = ("Pow", "Sqr", "Sqrt", "UnpackSegments", "ReduceFrontWeightedSum")
#: These write only the rows that are named.
IN_ROWS = ("Scatter", "SparseAda", "SparseMom", "SparseFtrl", "SparseWn", "SparseSt", "RowWiseSp")
IN_ROWS += ("SmartDecay", "RowWiseCounter", "SparseNorm", "Float16SparseNorm", "SparseLpReg")
each_case = pytest.mark.parametrize("name", CASES)


def assert_same(got, recorded):
    assert len(got) == len(recorded)
    for ours, theirs in zip(got, (decoded(*each) for each in recorded), strict=True):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        if ours.dtype.kind == "f":
            error = 1e-3 if ours.dtype == np.float16 else 1e-5
            np.testing.assert_allclose(ours, theirs, error, error)
        else:
            np.testing.assert_array_equal(ours, theirs)


def assert_as_recorded(name, outputs, grads):
    case, (results, _, slopes) = CASES[name], RECORDED[name]
    assert_same(outputs, results)
    if case.kind == "ReduceFrontWeightedSum":  # Caffe2 has no gradient for the weights.
        slopes = [slopes[0], [encoded(case.inputs[0] @ upstream(outputs[0]))]]
    for ours, theirs in zip(grads, slopes, strict=True):
        assert_same(ours, theirs)


@each_case
def test_results_and_gradients(name):
    outputs, calls, grads = run(CASES[name])
    assert_as_recorded(name, outputs, grads)
    assert calls == RECORDED[name][1] or CASES[name].kind in OTHER_GRADIENTS


@each_case
def test_shapes_and_costs(name):
    case, op, net = CASES[name], operator_of(CASES[name]), core.Net("shapes")
    workspace.blobs.update(zip(case.names, case.inputs, strict=True))
    net.extend_ops([op])
    shapes, types = workspace.InferShapesAndTypes([net])
    outputs = [decoded(*each) for each in RECORDED[name][0]]
    for blob, output in zip(case.outputs, outputs, strict=True):
        assert shapes[blob] == list(output.shape)
        assert types[blob] == core.utils.NumpyArrayToCaffe2Tensor(output).data_type
    cost = workspace.GetOperatorCost(op, op.input)
    assert min(cost) >= 0
    whole, is_partial = sum(y.nbytes for y in outputs), case.kind.startswith(IN_ROWS)
    assert cost.bytes_written > 0 if is_partial else cost.bytes_written == whole


@each_case
def test_a_created_net_gives_the_same_each_time_and_leaves_its_inputs(name):
    case, net = CASES[name], core.Net("again")
    net.extend_ops([operator_of(case)])
    workspace.CreateNet(net, input_blobs=case.names)
    for _ in range(2):
        workspace.blobs.update(zip(case.names, case.inputs, strict=True))
        workspace.RunNet(net)
        assert_same(workspace.FetchBlobs(case.outputs), RECORDED[name][0])
    blobs = workspace.C.Workspace.current.blobs
    for blob, value in zip(case.names, case.inputs, strict=True):
        if blob not in case.outputs:
            np.testing.assert_array_equal(workspace.FetchBlob(blob), value)
            shared = [np.shares_memory(blobs[blob].value, blobs[y].value) for y in case.outputs]
            assert any(shared) == (case.kind == "Alias")


def test_every_operator_is_covered():
    emitted = {call.split("(")[0] for name in CASES for call in RECORDED[name][1]}
    covered = {case.kind for case in CASES.values()} | emitted | UNRECORDED
    ours = {
        name for name in workspace.RegisteredOperators() if not name.startswith(("Test", "Shift"))
    }
    assert ours - covered == set()


@pytest.mark.parametrize("program", PROGRAMS, ids=lambda program: program.__name__)
def test_programs_build_the_same_nets(program, monkeypatch):
    def canonical(proto):
        for op in getattr(proto, "op", ()):
            op.arg.sort(key=lambda argument: argument.name)
            op.ClearField("debug_info")
        return str(proto)

    monkeypatch.setattr(core.Net, "_net_names_used", set())
    for ours, theirs in zip(program(), RECORDED[program.__name__], strict=True):
        recorded = type(ours.Proto()).FromString(base64.b64decode(theirs))
        assert canonical(ours.Proto()) == canonical(recorded)


def test_the_reference_page_is_current():
    script = runpy.run_path(RECORDING.parents[3] / "docs" / "list_operators.py")
    page = script["PAGE"].read_text(encoding="utf-8")
    assert page == script["text"]()
    assert {case.kind for case in CASES.values()} | UNRECORDED <= set(re.findall(r"\w+", page))


def test_a_serialized_blob_has_the_same_bytes():
    theirs = base64.b64decode(RECORDED["blob"])
    workspace.DeserializeBlob("x", theirs)
    assert workspace.FetchBlob("x").tolist() == [[1, 2]]
    assert workspace.SerializeBlob("x") == theirs
