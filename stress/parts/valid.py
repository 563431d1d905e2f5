"""Random calls of every public operator, and their first and second derivatives."""

import copy
from functools import partial
from unittest import mock

import numpy as np

import demitasse as dm
from stress import operators
from stress.confinement import bits, guarded_allocations, settled
from tests.ops import records, records_dense, records_windows
from tests.ops.records import any_dtype, pick
from tests.ops.test_operators import without_ties
from tests.support import checks, guards


def _large(record, rng):
    """Arguments whose work is cut into many tasks, and whose long segments are cut into pieces."""
    sizes, channels = records_dense.SIZES, records_windows.CHANNELS
    with (
        mock.patch.multiple(records, LENGTHS=[0, 1, 40, 700, 2049, 9000], WIDTHS=[1, 3, 16, 33]),
        mock.patch.object(records_dense, "SIZES", [*sizes[:12], *[129, 257, 515] * 8]),
        mock.patch.object(records_windows, "CHANNELS", [*channels[:7], *[96, 129] * 6]),
    ):
        return record.draw(rng, np.dtype(np.float64))


def _check_derivative(rng, record, arguments, order, step):
    with (
        guarded_allocations(),
        mock.patch.object(checks, "slope", partial(checks.slope, step=step)),
    ):
        if order == 2 and record.has_second_derivatives:
            checks.check_second_derivatives(rng, record.name, arguments)
        else:
            checks.check_gradients(rng, record.name, arguments, checks.scrambled(rng, arguments))


def trial(rng, log):
    record, order = operators.any_record(rng), pick(rng, [0, 0, 0, 1, 1, 2])
    if order and record.name in checks.RECORDS:
        arguments = without_ties(record.draw(rng, np.dtype(np.float64)))
        log.doing(f"derivative {order} of {record.name}({operators.brief(arguments)})")
        again = copy.deepcopy(rng)
        try:
            _check_derivative(rng, record, arguments, order, step=1e-6)
        except AssertionError:  # The step may have crossed a near tie. A fault shows at any step.
            _check_derivative(again, record, arguments, order, step=1e-8)
        return log.count("derivatives")
    is_large, layout = rng.random() < 0.25, pick(rng, guards.LAYOUTS)
    arguments = _large(record, rng) if is_large else record.draw(rng, any_dtype(rng))
    log.doing(f"{record.name}({operators.brief(arguments)})")
    function, given = checks.function_of(record), checks.scrambled(rng, arguments)

    def call():
        if updated := checks.UPDATED.get(record.name):
            targets = {name: guards.laid_out(arguments[name], layout) for name in updated}
            function(**given | targets)
            return list(targets.values())
        return function(**given)

    if isinstance(got := settled(call), dm.Error):
        raise got
    checks.compare(got, checks.expected_of(record, arguments), slack=10 if is_large else 1)
    if record.takes_out:
        out = guards.laid_out(guards.garbage(got.shape, got.dtype), layout)
        with guarded_allocations():
            function(**given, out=out)
        assert bits(out.astype(got.dtype)) == bits(got), "out= has other values"
    return log.count("large calls" if is_large else "calls")
