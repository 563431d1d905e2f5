"""The kernel language on its own."""

import ml_dtypes
import numpy as np
import pytest

from demitasse.jit import math
from demitasse.jit.machine import Machine
from demitasse.jit.program import Program
from demitasse.jit.target import host
from demitasse.jit.types import F32, VectorShape, type_of
from tests.support import guards


def run(target, kernel, tasks, arrays, *arguments):
    program = Program(target, len(arrays))
    buffers = [program.buffer(slot, type_of(array.dtype)) for slot, array in enumerate(arrays)]
    program.launch(kernel, tasks, *buffers, *arguments)
    program.finish()
    machine = Machine(lambda size: guards.garbage(size, np.uint8))
    return machine.run_alone(program, [array.ctypes.data for array in arrays])


def _map(k, source, out, count, name):
    form = VectorShape(k.target.lanes(F32))
    with k.range(0, count, form.size) as i:
        x = (source + i).load(form)
        (out + i).store(getattr(math, name)(x) if name else x)


def mapped(target, x, name=None, dtype=None):
    padded = np.resize(x, -(-len(x) // 16) * 16)
    out = np.empty(len(padded), dtype or x.dtype)
    run(target, _map, 1, [padded, out], len(padded), name)
    return out[: len(x)]


def any_bits(dtype, count=200_000):
    return np.frombuffer(np.random.default_rng(0).bytes(count * np.dtype(dtype).itemsize), dtype)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", ["exp", "log", "exp_of_minus_size"])
def test_exp_and_log(name, dtype, each_target):
    info = np.finfo(dtype)
    span = np.linspace(np.log(info.smallest_subnormal) - 2, np.log(info.max) + 2, 100_001)
    special = [0, -0.0, 1, -1, np.inf, -np.inf, np.nan, info.max, info.smallest_subnormal]
    x = np.concatenate([span, np.linspace(0.5, 2, 100_001), special]).astype(dtype)
    x = np.concatenate([x, any_bits(dtype)])
    with np.errstate(all="ignore"):
        exact = getattr(np, name, lambda x: np.exp(-abs(x)))
        expected = exact(x.astype(np.longdouble)).astype(dtype)
        got, finite = mapped(each_target, x, name), np.isfinite(expected)
        errors = np.abs(got - expected)[finite] / np.spacing(np.abs(expected[finite]))
    np.testing.assert_array_equal(got[~finite], expected[~finite])
    assert errors.max() <= 2


@pytest.mark.parametrize("half", [np.float16, ml_dtypes.bfloat16])
def test_halves_convert_exactly(half, each_target):
    every = np.arange(1 << 16, dtype=np.uint16).view(half)
    with np.errstate(all="ignore"):
        wide = every.astype(np.float32)
        np.testing.assert_array_equal(mapped(each_target, every, dtype=np.float32), wide)
        ordered = np.sort(wide[np.isfinite(wide)])
        ties = ordered[1:] / 2 + ordered[:-1] / 2
        near = [np.nextafter(ties, np.float32(side)) for side in (-np.inf, np.inf)]
        x = np.concatenate([wide, ties, *near, any_bits(np.float32), np.float32([65519, 65520])])
        got, expected = mapped(each_target, x, dtype=half), x.astype(half)
    is_nan = np.isnan(x)
    np.testing.assert_array_equal(got.view(np.uint16)[~is_nan], expected.view(np.uint16)[~is_nan])
    assert np.isnan(got[is_nan].astype(np.float32)).all()


@pytest.mark.parametrize(("half", "step"), [(np.float16, 2.0**-10), (ml_dtypes.bfloat16, 2.0**-7)])
def test_float64_rounds_to_a_half_in_one_step(half, step, each_target):
    x = 1 + step / 2 + np.array([-1e-12, 0, 1e-12])
    assert mapped(each_target, x, dtype=half).tolist() == [1, 1, 1 + step]


def _collatz(k, starts, steps):
    with k.tasks() as task:
        n, count = k.var(starts[task]), k.var(0)
        k.require(n.value > 0, task)
        with k.loop():
            k.leave_if(n.value == 1)
            with k.when(n.value % 2 == 0):
                n.value //= 2
            with k.otherwise():
                n.value = 3 * n.value + 1
            count.value += 1
        steps[task] = count.value


def test_control_flow_and_the_lowest_failure(threads):
    threads(4)
    starts, steps = np.arange(1, 10_001), np.zeros(10_000, np.int64)
    assert run(host(), _collatz, len(starts), [starts, steps]) is None
    assert (steps[26], steps.max(), steps.argmax() + 1) == (111, 261, 6171)
    starts[[9000, 4321, 4322]] = 0
    halt = run(host(), _collatz, len(starts), [starts, steps])
    assert (halt.step, halt.position) == (0, 4321)


@pytest.mark.parametrize(
    ("kernel", "text"),
    [
        (lambda k, x: x[0] + k.value(1), "cannot mix"),
        (lambda k, x: bool(x[0] > 0), "branch with k.when"),
        (lambda k, x: x.load(VectorShape(4)) + x.load(VectorShape(2)), "cannot spread"),
    ],
)
def test_mistakes_in_a_kernel_are_refused(kernel, text):
    with pytest.raises(TypeError, match=text):
        run(host(), kernel, 1, [np.zeros(4, np.float32)])
