"""Random calls with an argument spoilt. Each is refused and changes nothing, or is right."""

import inspect
import sys
import warnings

import numpy as np

import demitasse as dm
from stress import operators
from stress.confinement import bits, confine, settled
from stress.spoiling import NUMBERS, spoilt
from tests.ops.records import pick
from tests.support import checks, guards

confine()
_FLOAT32 = np.dtype(np.float32)


def _guarded(value):
    if isinstance(value, list):
        return list(map(_guarded, value))
    is_plain = isinstance(value, np.ndarray) and value.dtype in NUMBERS
    return guards.guarded(value) if is_plain else value


def _described(arguments):
    limit = sys.get_int_max_str_digits()
    sys.set_int_max_str_digits(0)
    try:
        return operators.brief(arguments)
    finally:
        sys.set_int_max_str_digits(limit)


def trial(rng, log):
    record = operators.any_record(rng)
    function, arguments = checks.function_of(record), record.draw(rng, _FLOAT32)
    if record.takes_out and rng.random() < 0.3:
        shape = checks.expected_of(record, arguments).shape
        arguments["out"] = np.full(shape, 7, dm.infer(function, **arguments).outputs[0].dtype)
    parameters = inspect.signature(function).parameters
    name = pick(rng, [*parameters, *arguments, *arguments])
    arguments[name] = spoilt(rng, arguments.get(name, parameters[name].default))
    log.doing(f"{name} spoilt in {record.name}({_described(arguments)})")

    def call():
        given = {key: _guarded(value) for key, value in arguments.items()}
        before, written = bits(given), checks.UPDATED.get(record.name, ["out"])
        try:
            result = function(**given)
        except dm.Error as error:
            assert isinstance(error, ValueError | IndexError | TypeError), type(error)
            assert str(error).startswith(f"{record.name}: "), f"no operator is named: {error}"
            assert bits(given) == before, "a refused call changed an argument"
            raise
        changed = {key for key in given if bits([given[key]]) != [before[key]]}
        assert changed <= set(written), f"a call changed {changed}"
        return [given[key] for key in written] if result is None else result

    got = settled(call)
    inferred = settled(lambda: dm.infer(function, **arguments).outputs)
    if isinstance(got, dm.Error):
        return log.count("refused")
    if record.name not in checks.UPDATED:
        assert not isinstance(inferred, dm.Error), f"only infer refuses it: {inferred}"
        _pull(rng, log, function, arguments, got)
    return log.count("right" if _is_checked(record, arguments, got) else "repeatable")


def _pull(rng, log, function, arguments, got):
    """Gradients may be refused, and so may a spoilt `grad_out`, but only with our error."""
    if rng.random() < 0.3:
        grads = [np.ones_like(y) for y in checks.arrays_of(got) if y.dtype.kind not in "biu"]
        grad = grads if len(grads) != 1 or isinstance(got, list) else grads[0]
        grad = spoilt(rng, grad) if rng.random() < 0.5 else grad
        given = {key: _guarded(value) for key, value in arguments.items() if key != "out"}
        settled(lambda: dm.vjp(function, **given)[1](_guarded(grad)))
        log.count("pullbacks")


def _is_checked(record, arguments, got):
    """The references know ordinary values only: they neither wrap, overflow nor round."""

    def is_ordinary(value):
        if isinstance(value, list | tuple):
            return all(map(is_ordinary, value))
        if not isinstance(value, np.ndarray | float | int):
            return value is not None and not isinstance(value, range)
        return bool(np.all(np.abs(np.asarray(value, float)) <= 1000))

    results = checks.arrays_of(got)
    is_float = results and results[0].dtype.kind == "f" and record.name != "quantize_rows"
    given = {key: value for key, value in arguments.items() if key != "out"}
    try:
        if not (is_float and is_ordinary(list(given.values()))):
            return False
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            expected = checks.expected_of(record, given)
    except Exception:
        return False
    checks.compare(got, expected, slack=4)
    return True
