"""A small machine on which stray reads and writes show."""

import re
import resource

import numpy as np

import demitasse as dm
from demitasse.caffe2.runtime.schema import OperatorContext
from demitasse.runtime import allocator
from tests.support import guards

#: What Demitasse is told that the machine has, and what the process may really map.
MACHINE_BYTES, MAPPED_BYTES = 128 << 20, 3 << 30
#: NumPy's refusals may be passed on with the place added. These say nothing to a user.
_ACCIDENT = re.compile(r"^(Type|Key|ZeroDivision|Unicode\w+)Error|unpack|zip\(|(list|tuple) index")


def confine():
    """For the rest of the process. Caffe2's random operators then always draw the same."""
    OperatorContext.random = property(lambda site: np.random.default_rng(0))
    allocator._memory = lambda: MACHINE_BYTES
    resource.setrlimit(resource.RLIMIT_DATA, (MAPPED_BYTES, MAPPED_BYTES))


def guarded_allocations(fill=0xFE):
    """Results and scratch start with every byte as `fill`, and end against a guard page."""

    def allocate(shape, dtype):
        array = guards.garbage(shape, dtype)
        array.reshape(-1).view(np.uint8)[:] = fill
        return array

    return guards.allocating_with(allocate)


def bits(value):
    """Equal only for values of the same structure, shapes, dtypes and bytes."""
    if isinstance(value, np.ndarray):
        return (
            value.shape,
            value.dtype,
            value.tolist() if value.dtype == object else value.tobytes(),
        )
    if isinstance(value, dict):
        return {key: bits(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(bits, value))
    if isinstance(value, dm.SparseRows):
        return bits([value.indices, value.values])
    return bits(value.data) if isinstance(value, dm.QuantizedRows) else value


def settled(call, is_random=False):
    """What a call gives or the `dm.Error` that it raises, which must not hang on chance.

    It is made twice, with other garbage in fresh memory and on another number of threads.
    """
    found = []
    for fill, threads in (0xFE, 1), (0x01, 3):
        dm.set_num_threads(threads)
        with guarded_allocations(fill):
            try:
                found.append(call())
            except dm.Error as error:
                assert is_random or not found, f"only the second run is refused: {error}"
                assert len(str(error)) < 5000, f"a message of {len(str(error))} characters"
                assert not _ACCIDENT.search(repr(error.__cause__)), f"it is unclear: {error}"
                return error
    assert is_random or bits(found[0]) == bits(found[1]), f"two runs differ: {found}"
    return found[0]
