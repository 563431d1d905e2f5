"""Seeded random calls of every operator on the device, against the CPU kernels' references."""

import numpy as np
import pytest
import torch
from on_device import assert_as_on_the_cpu, assert_gradients_as_on_the_cpu, call, fetched, placed

import demitasse as dm
import demitasse.torch as dt
from tests.ops import records, reference
from tests.ops.records import FLOATS, any_dtype, pick
from tests.support.calls import OPERATORS, example
from tests.support.checks import RECORDS, SEGMENT_ARGUMENTS, assert_close, reference_of, results
from tests.support.tensors import flat

#: The interpreter takes some 10 microseconds for each element.
MOST_ELEMENTS = 6000


def draws(each):
    cases = [(r, seed) for r in RECORDS.values() for seed in range(each * r.share)]
    return pytest.mark.parametrize(
        ("record", "seed"), cases, ids=[f"{r.name}-{seed}" for r, seed in cases]
    )


def small(draw, least=0):
    while True:
        arguments = draw()
        first = max(flat(arguments), key=np.size)
        gathered = (
            np.size(arguments.get("indices", 0)) * first.size // max(len(first.ravel()[:30]), 1)
        )
        if least <= first.size <= MOST_ELEMENTS and gathered <= 4 * MOST_ELEMENTS:
            return arguments


def prepared(rng, arguments):
    """The same call, at times with `Segments`."""
    if "x" in arguments or not set(arguments) & set(SEGMENT_ARGUMENTS) or rng.random() > 0.3:
        return arguments
    arguments = dict(arguments)
    given = {name: arguments.pop(name) for name in SEGMENT_ARGUMENTS if name in arguments}
    make = getattr(dt.Segments, f"from_{next(iter(given))}")
    return arguments | {"segments": make(**placed(given))}


def check_values(name, arguments, rng):
    got, expected = call(name, rng, **prepared(rng, arguments)), reference_of(name)(**arguments)
    specs = dm.infer(getattr(dm, name), **arguments).outputs
    for ours, theirs, spec in zip(got, results(expected), specs, strict=True):
        assert ours.dtype == spec.dtype
        assert_close(ours, theirs)


@draws(4)
def test_values(record, seed, rng):
    check_values(record.name, small(lambda: record.draw(rng, any_dtype(rng))), rng)


@pytest.mark.parametrize("reduce", reference.REDUCERS)
def test_each_reducer_in_each_dtype(reduce, rng):
    for dtype in *FLOATS, pick(rng, records.INTEGERS):
        arguments = small(lambda dtype=dtype: records.segment_reduce(rng, dtype, reduce), 8)
        check_values("segment_reduce", arguments, rng)


@draws(2)
def test_gradients(record, seed, rng):
    arguments = small(lambda: record.draw(rng, pick(rng, FLOATS)))
    is_a_bag = "indices" in arguments and record.name != "gather"
    if is_a_bag and arguments.get("axis", 0) == 0:
        arguments["sparse_grad"] = rng.random() < 0.5
    assert_gradients_as_on_the_cpu(record.name, rng, prepared(rng, arguments))


@pytest.mark.parametrize("reduce", reference.REDUCERS[:9])
def test_the_gradient_of_each_reducer(reduce, rng):
    arguments = small(lambda: records.segment_reduce(rng, FLOATS[0], reduce), 20)
    assert_gradients_as_on_the_cpu("segment_reduce", rng, arguments)


@pytest.mark.parametrize("name", OPERATORS)
def test_every_public_operator(name, watched):
    assert_as_on_the_cpu(name, **example(name))


@pytest.mark.parametrize("name", ["embedding_bag", "segment_softmax", "conv", "matmul"])
def test_second_derivatives(name, rng):
    arguments, op = example(name), getattr(dm, name)
    out, pullback = dm.vjp(op, **arguments)
    upstream = rng.normal(size=out.shape)
    grads, second = dm.vjp(pullback, upstream)
    probes = {key: rng.normal(size=grad.shape) for key, grad in grads.items()}
    expected = second(probes)

    given = placed(arguments | {"grad_out": upstream}, grad=True)
    result = getattr(dt, name)(**{key: given[key] for key in arguments})
    firsts = torch.autograd.grad(
        result, [given[key] for key in grads], given["grad_out"], create_graph=True
    )
    seconds = torch.autograd.grad(
        firsts, [given[key] for key in expected], placed([*probes.values()]), materialize_grads=True
    )
    for ours, theirs in zip(seconds, expected.values(), strict=True):
        assert_close(fetched(ours), theirs, slack=8)
