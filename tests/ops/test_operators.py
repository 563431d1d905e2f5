"""Seeded random calls of every operator, against the reference.

`DEMITASSE_TEST_SEED=n` draws other calls.
"""

import os

import numpy as np
import pytest

import demitasse as dm
from demitasse.ops.registry import DEFINITIONS
from tests.ops import records, records_irregular, reference
from tests.ops.records import FLOATS, any_dtype, pick
from tests.support import checks, guards
from tests.support.checks import (
    RECORDS,
    assert_close,
    check_gradients,
    check_second_derivatives,
    check_values,
    dense,
    results,
    scrambled,
    seeded,
)

#: These also write what lies between their steps.
COMPOSED = ("separable_conv", "gemm", "local_response_norm", "crop_and_resize")
COMPOSED += ("layer_norm", "rms_norm", "batch_norm", "instance_norm", "group_norm")
COMPOSED += ("log_softmax", "cross_entropy", "gather", "pad", "resize", "lstm", "gru")
SEED = int(os.environ.get("DEMITASSE_TEST_SEED", "0"))


def draws(each, wanted=lambda record: True):
    cases = [(r, seed) for r in filter(wanted, RECORDS.values()) for seed in range(each * r.share)]
    return pytest.mark.parametrize(
        ("record", "seed"), cases, ids=[f"{r.name}-{seed}" for r, seed in cases]
    )


@pytest.fixture
def rng(request):
    return np.random.default_rng([SEED, *request.node.name.encode()])


def without_ties(arguments):
    """Gathering a row twice makes a tie that no step breaks, which "all" counts twice."""
    return arguments | ({"ties": "split"} if arguments.get("ties") == "all" else {})


def test_every_public_operator_has_a_record():
    public = {*dm.__all__, *dm.optim.__all__} & {each.name for each in DEFINITIONS.values()}
    assert public == set(checks.ALL_RECORDS)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("record", records_irregular.RECORDS, ids=lambda record: record.name)
def test_values_of_the_irregular_ones(record, seed, rng):
    arguments = record.draw(rng, any_dtype(rng))
    expected, got = checks.expected_of(record, arguments), checks.function_of(record)(**arguments)
    updated = [arguments[name] for name in checks.UPDATED.get(record.name, ())]
    checks.compare(updated or got, expected)


@draws(15)
def test_values_shapes_and_costs(record, seed, rng):
    op, arguments = getattr(dm, record.name), record.draw(rng, any_dtype(rng))
    given = scrambled(rng, arguments)
    got = results(check_values(record.name, arguments, given))

    specs = {k: dm.Spec(v.shape, v.dtype) for k, v in given.items() if isinstance(v, np.ndarray)}
    inferred = dm.infer(op, **given | specs)
    for spec, result in zip(inferred.outputs, got, strict=True):
        assert spec.dtype == result.dtype
        assert all(a in (None, b) for a, b in zip(spec.shape, result.shape, strict=True))
    known = None not in inferred.outputs[0].shape
    if record.name in COMPOSED:
        assert inferred.bytes_written >= got[0].nbytes
    else:
        assert inferred.bytes_written == (sum(result.nbytes for result in got) if known else None)

    if record.takes_out and seed % 3 == 0:
        out = guards.laid_out(guards.garbage(got[0].shape, got[0].dtype), pick(rng, guards.LAYOUTS))
        assert op(**given, out=out) is out
        assert_close(out.astype(got[0].dtype), getattr(reference, record.name)(**arguments))


@pytest.mark.parametrize("reduce", reference.REDUCERS)
@pytest.mark.parametrize("gathers", [False, True])
def test_each_reducer_in_each_dtype(reduce, gathers, rng):
    for dtype in *FLOATS, pick(rng, records.INTEGERS), np.dtype(bool):
        check_values("segment_reduce", records.segment_reduce(rng, dtype, reduce, gathers))


@draws(2)
def test_values_on_each_target(record, seed, rng, each_target):
    arguments = record.draw(rng, any_dtype(rng))
    check_values(record.name, arguments, scrambled(rng, arguments))


@draws(8)
def test_gradients(record, seed, rng):
    arguments = without_ties(record.draw(rng, np.dtype(np.float64)))
    if "indices" in arguments and arguments.get("axis", 0) == 0 and record.name != "gather":
        arguments["sparse_grad"] = rng.random() < 0.5
    check_gradients(rng, record.name, arguments, scrambled(rng, arguments))


@pytest.mark.parametrize("reduce", reference.REDUCERS[:9])
@pytest.mark.parametrize("gathers", [False, True])
def test_both_derivatives_of_each_reducer(reduce, gathers, rng):
    arguments = {"data": np.zeros(0)}
    while arguments["data"].size < 20:
        arguments = without_ties(records.segment_reduce(rng, np.dtype(np.float64), reduce, gathers))
    check_gradients(rng, "segment_reduce", arguments)
    check_second_derivatives(rng, "segment_reduce", arguments)


@draws(2, lambda record: record.has_second_derivatives)
def test_second_derivatives(record, seed, rng):
    check_second_derivatives(rng, record.name, record.draw(rng, np.dtype(np.float64)))


@draws(2)
def test_narrow_gradients_round_the_float64_ones(record, seed, rng):
    op, dtype = getattr(dm, record.name), pick(rng, [FLOATS[0], *FLOATS[2:]])
    arguments = record.draw(rng, dtype)
    out, pullback = dm.vjp(op, **arguments)
    upstream = seeded(out, rng.normal(size=results(out)[0].shape).astype(dtype))
    wide = {k: v.astype(float) for k, v in arguments.items() if getattr(v, "dtype", 0) in FLOATS}
    expected = dm.vjp(op, **arguments | wide)[1](upstream)
    for key, grad in pullback(upstream).items():
        assert grad.dtype == arguments[key].dtype
        precision = np.float32 if grad.dtype == np.float64 else grad.dtype
        assert_close(grad, dense(expected[key]), precision, slack=4)
