"""What is traced and planned for some sizes holds for all that pass its guards."""

import collections
import contextlib

import numpy as np
import pytest

import demitasse as dm
from demitasse.jit.sizes import value_of
from demitasse.jit.trees import sizes_in
from demitasse.ops.arguments import Arguments
from demitasse.ops.registry import DEFINITIONS
from demitasse.runtime import cache, counters
from demitasse.runtime.planning import Planner
from tests.ops.records import FLOATS, any_dtype, pick
from tests.support.checks import RECORDS, dense, results, scrambled, seeded

draws = pytest.mark.parametrize(
    ("name", "seed"), [(name, seed) for name, r in RECORDS.items() for seed in range(r.share + 1)]
)


def drawn(name, seed):
    rng = np.random.default_rng([seed, *name.encode()])
    arguments = {}
    while not any(np.ndim(x) for x in arguments.values() if isinstance(x, np.ndarray)):
        arguments = RECORDS[name].draw(rng, any_dtype(rng) if seed % 2 else FLOATS[0])
    return scrambled(rng, arguments) if seed % 2 else arguments


def bits(name, arguments):
    """The results of a call, and its gradients."""
    op = getattr(dm, name)
    found = [*results(op(**arguments))]
    if found[0].dtype in FLOATS:
        upstream = np.random.default_rng(0).normal(size=found[0].shape).astype(found[0].dtype)
        found += map(dense, dm.vjp(op, **arguments)[1](seeded((*found,), upstream)).values())
    return [(x.shape, x.dtype, x.tobytes()) for x in found]


def plain_bits(name, arguments):
    cache.clear()
    return bits(name, arguments)


@contextlib.contextmanager
def all_sizes_varying(is_open=False):
    """From the first call on. Gives the planners of the nodes that depend on sizes."""
    planners, leaks, start = [], counters.leaks, Planner.__init__

    def observe(self, sizes):
        return [sizes.index(size) for size in sizes]

    def starting(self, node, fixed=(), _=False, varies=True):
        start(self, node, fixed, is_open, varies)
        if self.atoms:
            planners.append(self)

    cache.clear()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cache.Variants, "observe", observe)
        patch.setattr(Planner, "__init__", starting)
        yield planners
    cache.clear()
    assert counters.leaks == leaks


def evaluated(plan, sizes):
    values = plan.scope.values(sizes)
    tables = {table.ctypes.data: table.tobytes() for table in plan._tables}
    steps = [
        (x.variant, x.gate, [tables.get(n := value_of(w, values), n) for w in [x.tasks, *x.words]])
        for x in plan.steps
    ]
    memory = [value_of(size, values) for size in (plan.scratch_bytes, plan.private_bytes)]
    return steps, memory, list(plan.checks)


def check_both_sides(scope, planner, size):
    """As one size of the graph grows, at the last value that each plan takes and the next."""
    examples = [scope.atoms[atom].example for atom in scope.inputs]

    def values_at(value):
        inputs = [value if example == size else example for example in examples]
        atoms = scope.accepts(inputs) and scope.values(inputs)
        return atoms and [atoms[atom] for atom in planner.atoms]

    low, checked = size, 0
    while checked < 4 and (first := values_at(low)):
        plan, high = planner.draft(first, "vary"), 100_000
        while high - low > 1:
            values = values_at(middle := (low + high) // 2)
            low, high = (middle, high) if values and plan.scope.accepts(values) else (low, middle)
        for values in first, values_at(low):
            fresh = planner.draft(values, "plain")
            # A table that depends on sizes is filled by a step of its own.
            if not fresh._tables or len(fresh.steps) == len(plan.steps):
                assert evaluated(plan, values) == evaluated(fresh, values), values
        if high == 100_000:
            return
        low, checked = high, checked + 1


@draws
def test_varying_sizes_give_the_usual_bits_and_plans(name, seed):
    arguments = drawn(name, seed)
    expected = plain_bits(name, arguments)
    with all_sizes_varying() as planners:
        assert bits(name, arguments) == expected
    assert planners
    rng = np.random.default_rng(seed)
    for planner in planners:
        scope = sizes_in(planner.node)[0].scope
        sizes = sorted({scope.atoms[atom].example for atom in scope.inputs})
        for size in {sizes[-1], pick(rng, sizes)}:
            with contextlib.suppress(dm.errors.TooLarge):
                check_both_sides(scope, planner, size)


@draws
def test_open_sizes_give_the_usual_bits(name, seed):
    arguments = drawn(name, seed)
    expected = plain_bits(name, arguments)
    with all_sizes_varying(is_open=True):
        assert bits(name, arguments) == expected


def calls_of_one_kind(name):
    """Some that differ only in their sizes and numbers, and so share a place in the cache."""
    rng, kinds = np.random.default_rng(0), collections.defaultdict(list)
    for _ in range(1000):
        arguments = RECORDS[name].draw(rng, FLOATS[0])
        sorted_out = Arguments(DEFINITIONS[getattr(dm, name)].kinds, arguments)
        key = *sorted_out.parts, *[(x.dtype, x.ndim) for x in sorted_out.arrays]
        if all(x.size > 1 for x in sorted_out.arrays[:1]):
            kinds[key].append(arguments)
    return max(kinds.values(), key=len)[:5]


@pytest.mark.parametrize("name", RECORDS)
def test_results_do_not_depend_on_the_order_of_calls(name):
    calls = calls_of_one_kind(name)
    assert len(calls) > 1
    cases = [(arguments, plain_bits(name, arguments)) for arguments in calls]
    for order in cases, cases[::-1]:
        cache.clear()
        for arguments, expected in 2 * order:
            assert bits(name, arguments) == expected
