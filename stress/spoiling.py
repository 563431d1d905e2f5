"""Wrong values to put in the place of right ones."""

import numpy as np

from tests.ops.records import FLOATS, INTEGERS, pick

#: Around 0, and around the ends of each integer type.
WILD_INTEGERS = [0, 0, 1, 1, -1, -1, 2, 3, -2, 5, 64, 257, 2**16, 2**31 - 1, 2**31, -(2**31)]
WILD_INTEGERS += [2**32 + 1, 2**40, 2**61, 2**62, 2**63 - 1, -(2**63)]
WILD_FLOATS = [0.0, -0.0, -1.0, 0.5, 3.0, 1e-30, 1e9, 3e38, np.nan, np.inf, -np.inf]
_STRANGERS = [None, "", "same", b"x", True, 1j, 2.5, 10**30, 10**400, -(10**5000), {}, {1}, ()]
_STRANGERS += [[], [[]], [1, [2]], [None], ["a"], [10**30], object(), int, slice(1), range(2), ...]
_STRANGERS += [np.ones(2), np.ones((0, 2), int), np.array(2), np.float16(1), np.array([1, None])]
NUMBERS = [*FLOATS, *INTEGERS, np.dtype(bool)]
_ODD_DTYPES = ["bool", "complex64", "object", "U1", "M8[s]", "m8[s]", "longdouble", "i2,i2", "V4"]


_BEYOND = 2**63, -(2**63) - 1


def wild_like(rng, number):
    is_integer = isinstance(number, int | np.integer)
    if is_integer and rng.random() < 0.3:
        return int(number) + pick(rng, [-1, 1])
    return pick(rng, WILD_INTEGERS if is_integer else WILD_FLOATS)


def reshaped(rng, array):
    """With an axis more or fewer, or one of another size."""
    shape, axis = list(array.shape), rng.integers(max(array.ndim, 1))
    size = shape[axis] if shape else 1
    shape[axis : axis + 1] = pick(
        rng, [[], [1, size], [size, 2], [0], [1], [size + 1], [size // 2]]
    )
    if rng.random() < 0.15:
        shape = pick(rng, [[], [0], array.shape[::-1], [1] * (30 - array.ndim) + [*array.shape]])
    return np.resize(array, shape)


def with_wild_element(rng, array):
    if not array.size or array.dtype.kind in "bO":
        return reshaped(rng, array)
    is_integer = array.dtype.kind in "iu"
    array = array.astype(pick(rng, [array.dtype, np.int64]) if is_integer else array.dtype, "C")
    place = rng.integers(array.size)
    wild = wild_like(rng, array.flat[place]) if is_integer else pick(rng, WILD_FLOATS)
    with np.errstate(all="ignore"):
        array.flat[place] = np.array(wild).astype(array.dtype) if wild not in _BEYOND else 0
    return array


def retyped(rng, array, odd=_ODD_DTYPES):
    dtype = np.dtype(pick(rng, [*FLOATS, *INTEGERS, *odd]))
    if dtype in NUMBERS and array.dtype in NUMBERS:
        with np.errstate(all="ignore"):
            return array.astype(dtype)
    return np.full(array.shape, b"a", object) if dtype.kind == "O" else np.zeros(array.shape, dtype)


def spoilt(rng, value):
    """Usually something like the value, and at times anything at all."""
    if rng.random() < 0.2:
        return pick(rng, _STRANGERS)
    if isinstance(value, np.ndarray):
        return pick(rng, [reshaped, reshaped, with_wild_element, with_wild_element, retyped])(
            rng, value
        )
    if isinstance(value, list | tuple) and value:
        place = rng.integers(len(value))
        changed = pick(rng, [[], [value[place]] * 2, *[[spoilt(rng, value[place])]] * 4])
        return [*value[:place], *changed, *value[place + 1 :]]
    if isinstance(value, str):
        return pick(rng, [value.upper(), value[:-1], value + "\0", "\ud800"])
    return wild_like(rng, value if isinstance(value, float) else pick(rng, [value, 0, 0]) or 0)
