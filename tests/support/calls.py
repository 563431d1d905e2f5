"""Calls of every public operator but the optimizers, from its record, for the bindings' tests."""

import functools
import math

import numpy as np

from tests.ops.records_irregular import UPDATED
from tests.support.checks import ALL_RECORDS, expected_of, results

OPERATORS = [name for name in ALL_RECORDS if name not in UPDATED]


def drawn(name, dtype, seed=0):
    """A random call."""
    return ALL_RECORDS[name].draw(np.random.default_rng([seed, *name.encode()]), np.dtype(dtype))


def _arrays(value):
    if isinstance(value, dict):
        value = [*value.values()]
    if isinstance(value, list | tuple):
        return [array for each in value for array in _arrays(each)]
    return [value] if isinstance(value, np.ndarray) else []


def _plain(value):
    if isinstance(value, list | tuple):
        return type(value)(map(_plain, value))
    if isinstance(value, np.ndarray):
        return value.astype({"i": int, "u": int, "b": bool}.get(value.dtype.kind, float))
    return value.item() if isinstance(value, np.generic) else value


def _rank(call):
    """Small, with many arrays, entries along several axes, and options that do something."""
    arrays = _arrays(call)
    size = sum(x.size for x in arrays)
    if not all(x.size for x in arrays) or max(x.size for x in arrays) < 4:
        return math.inf
    variety = sum(min(sum(n > 1 for n in x.shape), 2) + 1 for x in arrays)
    options = [x if isinstance(x, list | tuple) else [x] for x in call.values() if not _arrays(x)]
    variety += sum(any(n is True or n not in (0, 1, None) for n in x) for x in options) / 2
    return 2 * max(math.log2(size / 200), 0) - variety


@functools.cache
def example(name):
    """A small call in float64 and int64, with finite results. Its floats come first."""
    calls = [drawn(name, np.float64, seed) for seed in range(100)]
    for call in sorted(calls, key=_rank):
        outputs = _arrays(results(expected_of(ALL_RECORDS[name], call)))
        if all(np.isfinite(x).all() for x in outputs) and outputs[0].any():
            break
    assert _rank(call) < math.inf, f"the record of {name} draws no call with values"
    call = {key: _plain(value) for key, value in call.items()}
    floats = {key: x for key, x in call.items() if any(y.dtype == float for y in _arrays(x))}
    return floats | call
