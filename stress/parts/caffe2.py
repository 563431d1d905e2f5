"""The recorded calls of Caffe2 operators, and of their gradients, with something spoilt."""

from functools import cache

import numpy as np

import demitasse as dm
from demitasse.caffe2.python import core, workspace
from demitasse.caffe2.runtime.workspaces import Workspace
from stress import messages
from stress.confinement import bits, confine, settled
from stress.operators import brief
from stress.spoiling import reshaped, retyped, with_wild_element
from tests.formats.caffe2.caffe2_cases import CASES, upstream
from tests.ops.records import pick
from tests.support import guards

confine()


@cache
def _calls(name):
    """The case's operator and those of its gradient, each with the blobs that it found."""
    case, place = CASES[name], Workspace()
    op = core.CreateOperator(case.kind, case.names, case.outputs, **case.arguments)
    for blob, value in zip(case.names, case.inputs, strict=True):
        place.feed_blob(blob, np.asarray(value))

    def run(op):
        found = op, {blob: place.fetch_blob(blob) for blob in op.input}
        place.run_operator(op)
        return found

    calls = [run(op)]
    given = [f"{y}_grad" if n in case.losses else None for n, y in enumerate(case.outputs)]
    for number in case.losses:
        place.feed_blob(given[number], upstream(place.fetch_blob(case.outputs[number])))
    ops = core.GradientRegistry.GetGradientForOp(op, given)[0] if case.losses else []
    return calls + list(map(run, ops))


def _spoilt(rng, op, blobs):
    op, blobs = type(op).FromString(op.SerializeToString()), dict(blobs)
    for _ in range(pick(rng, [1, 1, 1, 2, 3])):
        if not blobs or rng.random() < 0.35:
            messages.spoil_operator(rng, op)
        elif rng.random() < 0.25:  # Shapes that still fit each other get past the first checks.
            old, new = pick(rng, [1, 2, 2, 3, 4, 5]), pick(rng, [0, 0, 1, 17])
            for name, x in blobs.items():
                if x.ndim < 6:
                    blobs[name] = np.resize(x, [new if n == old else n for n in x.shape])
        else:
            name, how = pick(rng, list(blobs)), pick(rng, [reshaped, with_wild_element, None])
            x = blobs[name]
            blobs[name] = how(rng, x) if how else retyped(rng, x, ["bool", "object"])
    return op, blobs


def trial(rng, log):
    op, blobs = _spoilt(rng, *pick(rng, _calls(pick(rng, list(CASES)))))
    log.doing(f"{' '.join(str(op).split())} on {brief(blobs)}")

    def call():
        place = Workspace()
        for name, x in blobs.items():
            place.feed_blob(name, x)
            if x.dtype != object:
                place.blob(name).value = guards.guarded(x)
        before = bits({name: place.fetch_blob(name) for name in blobs})
        try:
            place.run_operator(op)
        except dm.Error as error:
            assert isinstance(error, RuntimeError), "Caffe2 programs catch RuntimeError"
            after = bits({name: place.fetch_blob(name) for name in blobs})
            assert after == before, "a refused operator changed a blob"
            raise
        for name in set(blobs) - set(op.output):
            assert bits(place.fetch_blob(name)) == before[name], f"it changed its input {name}"
        return {name: place.fetch_blob(name) for name in op.output}

    got = settled(call)
    inferred = settled(lambda: _inferred(op, blobs))
    if isinstance(got, dm.Error):
        return log.count("refused")
    for name, y in got.items() if not isinstance(inferred, dm.Error) else ():
        assert inferred.get(name, list(y.shape)) == list(y.shape), f"{name} is not as inferred"
    return log.count("repeatable")


def _inferred(op, blobs):
    workspace.ResetWorkspace()
    workspace.blobs.update(blobs)
    net = core.Net("shapes").Proto()
    net.op.append(op)
    return workspace.InferShapesAndTypes([core.Net(net)])[0]
