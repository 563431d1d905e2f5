"""`Collective`: one call that all ranks make, and that fails on all of them or on none.

A vote comes directly before each transfer, and ends the call. A rank that meets an error anywhere
goes straight to a vote, where it meets the others at their next one: all votes look alike. A vote
also compares a digest of the arguments that ranks must agree on. Only a lost vote pickles anything.
"""

from __future__ import annotations

import hashlib
import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
from mpi4py import MPI

from demitasse.distributed.memory import borrow, raw
from demitasse.errors import BadIndex, BadType, BadValue, Error, TooLarge
from demitasse.ir.dtypes import NumPyArray

#: Counts and displacements are C ints before MPI 4.
_MOST_BYTES = (1 << (63 if MPI.Get_version() >= (4, 0) else 31)) - 1
_KINDS = {MemoryError: TooLarge, IndexError: BadIndex, TypeError: BadType}


class Parcel(NamedTuple):
    """Rows in the order of the ranks that they go to. There may be spare ones at the end."""

    rows: NumPyArray
    #: How many go to each rank, and how many come from each.
    sent: Sequence[int]
    received: Sequence[int]
    #: How many rows what arrives should have, and what the spare ones hold.
    room: int = 0
    spare: int = 0


class _Ballot(NamedTuple):
    facts: dict[str, str]
    #: The class and the text of this rank's error.
    fault: tuple[type[Error], str] | None


class Collective:
    def __init__(self, comm: MPI.Intracomm, name: str) -> None:
        self.comm, self.rank, self.size = comm, comm.Get_rank(), comm.Get_size()
        self._facts = {"the call": name}
        self._has_failed = False

    def agree(self, **facts: Any) -> None:
        """The next vote fails unless these read the same on every rank."""
        self._facts.update({name: str(value) for name, value in facts.items()})

    def vote(self, error: Exception | None = None) -> None:
        """Raise the same error on every rank, if any has one or they disagree."""
        text = repr(self._facts).encode()
        digest = int.from_bytes(hashlib.blake2b(text, digest_size=7).digest(), "little")
        tally = np.array([error is not None, digest, -digest], np.int64)
        self.comm.Allreduce(MPI.IN_PLACE, tally, MPI.MAX)
        if tally.tolist() != [0, digest, -digest]:
            self._has_failed = True
            ballots = self.comm.allgather(_Ballot(self._facts, _fault(error) if error else None))
            raise _verdict(ballots) from (None if isinstance(error, Error) else error)

    @contextmanager
    def together(self) -> Iterator[None]:
        """A block that ends with a vote, whether or not it fails."""
        try:
            yield
        except MPI.Exception:  # MPI can no longer carry one.
            raise
        except Exception as error:
            if self._has_failed:
                raise
            self.vote(error)
        self.vote()

    def gather(self, value: Any) -> list[Any]:
        """Each rank's value. It is pickled, so this is not for the steps of training."""
        self.vote()
        return self.comm.allgather(value)

    def swap(self, counts: NumPyArray) -> NumPyArray:
        """Send each rank its row of a matrix of integers, and get one from each."""
        theirs = np.empty_like(counts)
        self.vote()
        self.comm.Alltoall(counts, theirs)
        return theirs

    def exchange(self, *parcels: Parcel) -> list[NumPyArray]:
        """For each parcel, the rows that came, in the order of the ranks that sent them."""
        arrivals, messages = [], []
        for rows, sent, received, room, spare in parcels:
            arrivals.append(borrow((max(sum(received), room), *rows.shape[1:]), rows.dtype))
            arrivals[-1][sum(received) :] = spare
            messages.append((_message(rows, sent), _message(arrivals[-1], received)))
        if messages:
            self.vote()
        for outgoing, incoming in messages:
            self.comm.Alltoallv(outgoing, incoming)
        return arrivals

    def concatenate(self, rows: NumPyArray, counts: Sequence[int]) -> NumPyArray:
        """The rows of all ranks, which have so many each."""
        whole = borrow((sum(counts), *rows.shape[1:]), rows.dtype)
        outgoing, incoming = raw(np.ascontiguousarray(rows)), _message(whole, counts)
        self.vote()
        self.comm.Allgatherv([outgoing, MPI.BYTE], incoming)
        return whole


@contextmanager
def collective(comm: Any, name: str) -> Iterator[Collective]:
    """`comm` is the caller's argument, and `name` the public function."""
    comm = MPI.COMM_WORLD if comm is None else comm
    if not isinstance(comm, MPI.Intracomm):
        kind = type(comm).__name__
        raise _named(BadType(f"comm is a {kind}, but must be an mpi4py.MPI.Intracomm"), name)
    if comm == MPI.COMM_NULL:
        raise _named(BadValue("comm is null or has been freed"), name)
    with (call := Collective(comm, name)).together():
        yield call


def _message(rows: NumPyArray, counts: Sequence[int]) -> Any:
    each = math.prod(rows.shape[1:]) * rows.itemsize
    sizes = [count * each for count in counts]
    *starts, total = itertools.accumulate(sizes, initial=0)
    if total > _MOST_BYTES:
        raise BadValue(f"a transfer has {total:,} bytes, but over {_MOST_BYTES:,} it needs MPI 4")
    return raw(rows), sizes, starts, MPI.BYTE


def _fault(error: Exception) -> tuple[type[Error], str]:
    kind = next((ours for base, ours in _KINDS.items() if isinstance(error, base)), BadValue)
    return kind, error.args[0] if isinstance(error, Error) else f"{type(error).__name__}: {error}"


def _verdict(ballots: Sequence[_Ballot]) -> Error:
    """The error of the lowest rank that has one, or else the first difference from rank 0."""
    for rank, (facts, fault) in enumerate(ballots):
        if fault is not None:
            is_shared = all(ballot.fault == fault for ballot in ballots)
            where = "" if is_shared else f" (on rank {rank})"
            return _named(fault[0](fault[1] + where), facts["the call"])
    first = ballots[0].facts
    name, rank = next(
        (name, rank)
        for name in dict.fromkeys(name for ballot in ballots for name in ballot.facts)
        for rank, (facts, _) in enumerate(ballots)
        if facts.get(name) != first.get(name)
    )
    ours, theirs = (facts.get(name, "absent") for facts in (first, ballots[rank].facts))
    text = f"{name} is {ours} on rank 0, but {theirs} on rank {rank}"
    return _named(BadValue(text), first["the call"])


def _named(error: Error, name: str) -> Error:
    error.operator = name
    return error
