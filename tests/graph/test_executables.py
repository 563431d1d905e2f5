"""What one executable does as its sizes change."""

import gc
import tracemalloc

import numpy as np
import pytest

import demitasse as dm
from demitasse.jit import chain
from demitasse.jit.sizes import Scope, value_of
from demitasse.runtime import allocator, cache, counters
from demitasse.runtime.allocator import CachingAllocator
from demitasse.runtime.arena import Life, arrange


def test_memory_is_flat_over_a_hundred_thousand_sizes(plain_allocations):
    data, ids = np.ones((400, 2), "f"), np.arange(400) % 30
    sizes = [(rows, count) for count in range(30, 364) for rows in range(100, 400)]

    def run(sizes):
        for rows, count in sizes:
            dm.segment_reduce(data[:rows], ids=ids[:rows], num_segments=count)

    run(sizes[::997])
    before = counters.traces, counters.plans
    run(sizes[:-5000])
    tracemalloc.start()
    run(sizes[-5000:])
    gc.collect()
    kept = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert len(sizes) > 100_000
    assert (counters.traces, counters.plans) == before
    assert kept < 20_000


def test_a_site_with_too_many_plans_starts_afresh(monkeypatch):
    monkeypatch.setattr(chain, "_MOST_ENTRIES", 2)
    cache.clear()
    for width in [2, 3, 4, 9, 17, 33, 70] * 2:
        found = dm.segment_reduce(np.ones((5, width), "f"), lengths=np.array([2, 3]))
        assert found.tolist() == [[2] * width, [3] * width]
        with pytest.raises(ValueError, match="lengths add up to 6"):
            dm.segment_reduce(np.ones((5, width), "f"), lengths=np.array([3, 3]))


def test_sizes_whose_product_overflows_are_refused():
    for rows in 2, 3, 4:
        dm.matmul(np.broadcast_to(1.0, (rows, 2)), np.broadcast_to(1.0, (2, rows + 1)))
    for size in 1 << 20, 1 << 31, 1 << 32, 1 << 58:
        with pytest.raises(dm.Error, match="too large"):
            dm.matmul(np.broadcast_to(1.0, (size, 2)), np.broadcast_to(1.0, (2, size)))


def test_buffers_stay_apart_at_any_size():
    rng, scope = np.random.default_rng(0), Scope()
    a, b = scope.input(7), scope.input(300)
    choices = [a, 4 * b, a * b, 100, 0, a * a]
    starts = rng.integers(0, 30, 60).tolist()
    lives = {n: Life(choices[n % 6], x, x + int(rng.integers(6))) for n, x in enumerate(starts)}
    offsets, total = arrange(lives)
    for inputs in (7, 300), (300, 7), (0, 50), (1000, 1000):
        atoms = scope.values(inputs)
        for step in range(36):
            live = [n for n, x in lives.items() if x.first <= step <= x.last]
            spans = sorted(
                (value_of(offsets[n], atoms), value_of(lives[n].size, atoms)) for n in live
            )
            ends = [start for start, _ in spans[1:]] + [value_of(total, atoms)]
            assert all(start + size <= end for (start, size), end in zip(spans, ends, strict=False))
    assert not scope.guards


def test_memory_is_reused_only_when_no_view_of_it_is_left():
    pool, dtype = CachingAllocator(4 << 20), np.dtype(np.float32)
    first = pool.allocate((1 << 18,), dtype)
    address, view = first.ctypes.data, first[5:]
    del first
    assert pool.allocate((1 << 18,), dtype).ctypes.data != address
    pool.idle.clear()
    del view
    assert pool.allocate((1 << 18 | 999,), dtype).ctypes.data == address
    assert address % 64 == 0
    arrays = [pool.allocate((1 << 18,), dtype) for _ in range(9)]
    del arrays
    assert 0 < sum(map(len, pool.idle)) <= 4 << 20


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
def test_the_base_of_a_result_can_be_sliced_and_copied():
    pool = CachingAllocator(4 << 20)
    result = pool.allocate((1 << 18,), np.dtype(np.float32))
    part, whole = result.base[:8], result.base.copy()
    del result, whole
    assert not pool.idle
    del part
    assert len(pool.idle) == 1


def test_a_machine_gives_a_large_block_back(plain_allocations, monkeypatch):
    monkeypatch.setattr(allocator, "KEPT_BYTES", 1 << 18)
    dm.segment_reduce(np.ones((1 << 17, 32), "f"), ids=np.arange(1 << 17)[::-1])
    assert [machine.largest for machine in allocator.machines][-1] <= 1 << 18
