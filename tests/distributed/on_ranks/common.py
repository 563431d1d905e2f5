import re
from contextlib import contextmanager

import numpy as np
from mpi4py import MPI

import demitasse as dm

WORLD = MPI.COMM_WORLD
RANK, SIZE = WORLD.rank, WORLD.size
IS_LAST = RANK == SIZE - 1
#: How an error ends if the last rank alone has it.
ON_LAST = rf" \(on rank {SIZE - 1}\)$" if SIZE > 1 else "$"


def on_last(odd, usual):
    return odd if IS_LAST else usual


@contextmanager
def refused(kind, pattern):
    """Every rank must raise the same error."""
    found = None
    try:
        yield
    except dm.Error as error:
        found = type(error), str(error)
    everywhere = WORLD.allgather(found)
    assert everywhere == [found] * SIZE, everywhere
    assert found is not None, f"nothing was raised, and not {pattern}"
    assert issubclass(found[0], kind), found
    assert re.search(pattern, found[1]), found


@contextmanager
def patched(owner, name, value, when=True):
    before = getattr(owner, name)
    setattr(owner, name, value if when else before)
    try:
        yield
    finally:
        setattr(owner, name, before)


def assert_close(got, expected, error=1e-5):
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape), (got, expected)
    np.testing.assert_allclose(got.astype(float), expected.astype(float), error, error)


def assert_same(got, expected):
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape), (got, expected)
    assert got.tobytes() == expected.tobytes(), (got, expected)


def own(whole):
    return whole[RANK::SIZE]
