"""Expressions of sizes and their guards, in Python and in the native interpreter."""

import operator
import random

import numpy as np
import pytest

from demitasse.jit import sizes
from demitasse.jit.chain import Chain
from demitasse.jit.machine import Machine
from demitasse.jit.runtime import Stop
from demitasse.jit.sizes import Leak, Scope, pin, value_of
from demitasse.jit.trees import key_of, map_sizes, pattern_of

STEPS = [
    *[operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod] * 2,
    *[sizes.minimum, sizes.maximum, sizes.exceeds, min, max],
    lambda a, b: -(-a // b),
    lambda a, b: a * b // b,
    lambda a, b: a + 63 & -64,
    lambda a, b: (a & 7) + (b >> 2),
    lambda a, b: 1 << abs(a).bit_length() % 20,
    lambda a, b: sizes.isqrt(abs(a)),
    lambda a, b: a or b,
    lambda a, b: a if a * 3 - 1 > b * -2 else b,
    lambda a, b: a + (2 * a == b) + (a != 4) + (a < 2.5),
]


def computed(seed, inputs):
    """Random arithmetic, or None if it divides by 0."""
    rng, values = random.Random(seed), [*inputs, 0, 1, -1, 2, 6, -8]
    try:
        for _ in range(8):
            pair = [rng.choice(values[:3] + values[-3:] + values) for _ in range(2)]
            values.append(rng.choice(STEPS)(*pair))
    except ZeroDivisionError:
        return None
    return values


def compiled(scope, results):
    """A function of the inputs that gives the results, or None if a guard fails."""
    chain, machine = Chain(scope), Machine(lambda size: np.empty(size, np.uint8))
    with chain.section(len(scope.inputs)) as (section, first):
        chain.atoms = {atom: first + number for number, atom in enumerate(scope.inputs)}
        chain.guards()
        operands = [chain.operand(size) for size in results]
    chain.finish()

    def run(*inputs):
        halt = machine.fit(chain).run(chain, section, inputs)
        assert halt is None or halt.stop == Stop.REFUSED
        return None if halt else [machine.value(operand) for operand in operands]

    return run


def test_whatever_passes_the_guards_gives_what_integers_do():
    rng, passed, refused = random.Random(0), 0, 0
    for seed in range(1500):
        scope, examples = Scope(), [rng.randint(-9, 30) for _ in range(3)]
        results = computed(seed, [*map(scope.input, examples)])
        if results is None:
            assert computed(seed, examples) is None
            continue
        run = compiled(scope, results)
        assert run(*examples) == computed(seed, examples) == [*map(sizes.example_of, results)]
        for _ in range(8):
            inputs = [rng.randint(-9, 30) for _ in range(3)]
            if (found := run(*inputs)) is None:
                refused += 1
                continue
            passed += 1
            if (expected := computed(seed, inputs)) is not None:
                assert found == expected
            if scope.accepts(inputs):
                assert [value_of(size, scope.values(inputs)) for size in results] == found
    assert min(passed, refused) > 1000


def test_strides_and_reshapes_cancel_to_integers():
    scope = Scope()
    batch, length = scope.input(2), scope.input(17)
    found = (batch * length * 384) // (batch * length * 12), (length - 2) * 4 % (length - 2)
    assert [type(size) for size in found] == [int, int]
    assert found == (32, 0)


def test_overflow_fails_as_a_guard():
    scope = Scope()
    a, b = scope.input(2), scope.input(3)
    run = compiled(scope, [a * b + a])
    assert run(1 << 29, 1 << 30) == [(1 << 59) + (1 << 29)]
    for inputs in (1 << 32, 1 << 32), (1 << 60, 1), (1 << 62, 0), (-(1 << 31), 1 << 33):
        assert run(*inputs) is None


def test_a_size_passes_for_no_integer_until_it_is_pinned():
    scope = Scope()
    size = scope.input(5)
    for use in range, float, hash, np.zeros, lambda n: [0] * n, lambda n: n / 2:
        with pytest.raises(TypeError):
            use(size)
    assert scope.accepts([6])
    assert pin(size // 2) == 2
    assert [scope.accepts([n]) for n in (3, 4, 5, 6)] == [False, True, True, False]
    with pytest.raises(Leak):
        size + Scope().input(5)
    scope.is_closed = True
    with pytest.raises(Leak):
        bool(size)


def test_keys_of_trees_add_no_guards():
    def tree(scope):
        size = scope.input(3)
        return ("rows", size, (4 * size, 8))

    one, other = Scope(), Scope()
    other.input(9)
    first, second = tree(one), tree(other)
    assert pattern_of(first) == (pattern_of(second)[0], [0])
    assert len({key_of(first), key_of(first), key_of(("rows", 3, (12, 8)))}) == 2
    assert map_sizes(lambda size: value_of(size, [5]), first) == ("rows", 5, (20, 8))
    assert not one.guards
