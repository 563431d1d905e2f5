"""One plan of a formula, softmax or reduction serves every open length, with the usual bits."""

import numpy as np
import pytest

from demitasse.ir.ragged import WHOLE, Grouping
from demitasse.ir.spec import Spec
from demitasse.ir.strides import contiguous_strides
from demitasse.jit.machine import Machine
from demitasse.jit.sizes import Scope
from demitasse.jit.types import F32
from demitasse.kernels import formula as f
from demitasse.plans.plan import Plan
from demitasse.primitives.segments.broadcast import Gather
from demitasse.primitives.segments.gather_apply import Elementwise
from demitasse.primitives.segments.reduce import over_axes
from demitasse.primitives.segments.softmax import Softmax
from tests.support import guards

FLOAT, HALF, INDEX, BOOL = map(np.dtype, (np.float32, np.float16, np.int64, bool))
X, Y = f.operand(0), f.operand(1)
SHORT = [2, 3, 7, 8, 17, 31, 32, 63, 64, 65, 127, 128, 200]
LONG = [*SHORT, 1023, 2047, 2048, 5000]


def formula(formula, shape, *inputs, dtype=FLOAT):
    return Elementwise(formula, F32, Spec(shape, dtype)), inputs


def masked(n):
    shape = 2, 3, n, n
    return formula(X * 0.125 + Y, shape, (shape, FLOAT), ((2, 1, 1, n), FLOAT))


def chosen(n):
    shape = 3, n
    return formula(
        f.where(f.greater(Y, 0), X, -1), shape, (shape, HALF), ((3, 1), BOOL), dtype=HALF
    )


def activated(n):
    return formula(f.tanh(X + Y), (n, 96), ((n, 96), FLOAT), ((1, 96), FLOAT))


def flat(n):
    return formula(f.exp(X), (n, 48), ((n, 48), FLOAT))


def reduced(reduce, shape, axis):
    return over_axes(reduce, axis, 1), [(shape, FLOAT), *[None] * 5]


CASES = {
    "mask": (masked, SHORT),
    "halves": (chosen, LONG),
    "bias": (activated, SHORT),
    "flat": (flat, LONG),
    "softmax": (lambda n: (Softmax(WHOLE, 1, False), [((3, n), FLOAT), None, None, None]), LONG),
    "softmax of columns": (
        lambda n: (Softmax(WHOLE, 0, True), [((n, 20), FLOAT), None, None, None]),
        LONG,
    ),
    "mean of a row": (lambda n: reduced("mean", (3, n), 1), LONG),
    "variance of a row": (lambda n: reduced("var", (3, n), 1), LONG),
    "variance of each token": (lambda n: reduced("var", (n, 96), 1), SHORT),
    "mean of pixels": (lambda n: reduced("mean", (2, n, 40), 1), LONG),
    "gather": (
        lambda n: (
            Gather(Grouping("ids", 50), 0),
            [((50, 96), FLOAT), ((n,), INDEX), None, None],
        ),
        LONG,
    ),
}


def planned(target, op, inputs, scope=None):
    outputs = [(spec.shape, spec.dtype) for spec in op.shapes([x and Spec(*x) for x in inputs])]
    plan = Plan(target, len(inputs) + len(outputs), False, (), scope)
    tensors = [
        x and plan.tensor(slot, x[0], contiguous_strides(x[0], x[1].itemsize), x[1])
        for slot, x in enumerate([*inputs, *outputs])
    ]
    op.plan(plan, tensors[: len(inputs)], tensors[len(inputs) :])
    plan.finish()
    return plan


def result(plan, arrays, spec, *sizes):
    out = guards.garbage(spec.shape, spec.dtype)
    addresses = [0 if x is None else x.ctypes.data for x in (*arrays, out)]
    machine = Machine(lambda size: guards.garbage(size, np.uint8))
    assert machine.run_alone(plan, [*addresses, *sizes]) is None
    return out


@pytest.mark.parametrize("name", CASES)
def test_one_plan_gives_the_bits_of_each_length(name, each_target):
    (case, lengths), rng, scope = CASES[name], np.random.default_rng(0), Scope(is_open=True)
    general = planned(each_target, *case(scope.input(40)), scope)
    assert all(scope.accepts([n]) for n in range(2, lengths[-1], 3))
    for n in lengths:
        op, inputs = case(n)
        arrays = [x and guards.guarded(rng.normal(1, 3, x[0]).clip(0).astype(x[1])) for x in inputs]
        (spec,) = op.shapes(arrays)
        expected = result(planned(each_target, op, inputs), arrays, spec)
        assert result(general, arrays, spec, n).tobytes() == expected.tobytes(), n
