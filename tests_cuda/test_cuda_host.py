"""The host's side: waits, variants, replays, and indices that change between calls."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from on_device import DEVICE, fetched, placed

import demitasse as dm
import demitasse.torch as dt
from benchmarks import gpu_host
from demitasse.cuda import sightings
from demitasse.cuda.presence import IS_INTERPRETED
from demitasse.runtime import counters

stubs_kernels = pytest.mark.skipif(not IS_INTERPRETED, reason="CPU tensors must stand in")


def plain_attention(x, scores, edge_index):
    sources, targets = edge_index
    logits = torch.nn.functional.leaky_relu(scores[sources] + scores[targets]).exp()
    shares = logits / torch.zeros_like(scores).index_add(0, targets, logits)[targets]
    return torch.zeros_like(x).index_add(0, targets, shares[:, :, None] * x[sources])


def test_an_attention_layer_waits_once_for_a_new_graph_and_then_never(rng, waits):
    edges = placed(rng.integers(0, 9, (2, 40)))
    given = [placed(rng.normal(size=shape), grad=True) for shape in ([9, 2, 3], [9, 2])]
    found = []
    for layer in gpu_host.attention, gpu_host.attention, plain_attention:
        out = layer(*given, edges)
        found.append([out, *torch.autograd.grad(out.square().sum(), given)])
        assert len(waits) == 1
    torch.testing.assert_close(found[0], found[2])
    torch.testing.assert_close(found[0], found[1], rtol=0, atol=0)


@stubs_kernels
def test_graphs_of_changing_size_soon_need_no_new_variant_or_recording():
    torch.use_deterministic_algorithms(False)  # Which would fill every result.
    with gpu_host.stubbed() as tally:
        gpu_host.train(tally, 6)
        built = counters.traces, counters.plans
        waits, variants = gpu_host.train(tally, 40, seed=1)
    assert (counters.traces, counters.plans) == built
    assert set(waits) == {1}
    assert variants[0] == variants[-1] <= 20


def test_the_indices_and_offsets_of_one_call_share_a_wait(waits):
    table, indices = placed(np.ones((4, 2))), placed(np.array([3, 0, 1]))
    out = dt.embedding_bag(table, indices, "sum", offsets=placed(np.array([0, 2, 3])))
    assert (out[:, 0].tolist(), len(waits)) == ([2, 1], 1)
    for _ in range(2):  # The trace of the first call reads the largest id too.
        waits.clear()
        assert dt.segment_reduce(table[:3], ids=indices).shape == (4, 2)
    assert len(waits) == 1


def test_a_replay_follows_sizes_strides_and_alignment(rng):
    for rows, width, first in (20, 4, 0), (33, 4, 0), (18, 4, 1), (1, 4, 0), (0, 4, 0), (16, 3, 2):
        whole, ids = rng.normal(size=(rows, 8)).astype(np.float32), rng.integers(0, 5, rows)
        x = placed(whole)[:, first : first + width]
        found = dt.segment_reduce(x, "max", ids=placed(ids), num_segments=5 + first)
        expected = dm.segment_reduce(fetched(x), "max", ids=ids, num_segments=5 + first)
        np.testing.assert_array_equal(fetched(found), expected)


BEFORE = {"ids": [0, 0, 1, 2, 2, 2], "lengths": [2, 1, 3], "offsets": [0, 2, 3, 6]}
AFTER = {"ids": [2, 0, 2, 1, 0, 1], "lengths": [0, 5, 1], "offsets": [0, 0, 5, 6]}
BAD = {"ids": [0, 1 << 40, 1, 2, 2, 2], "lengths": [9, -6, 3], "offsets": [0, -4, 99, 6]}


def summed(kind, bounds, library=dt):
    x = np.arange(6.0)[:, None]
    x = placed(x) if library is dt else x
    return library.segment_reduce(x, num_segments=3, **{kind: bounds}).tolist()


@pytest.mark.parametrize("kind", BEFORE)
def test_a_write_that_pytorch_does_not_count_gives_the_right_result(kind, waits):
    bounds = placed(np.array(BEFORE[kind]))
    assert summed(kind, bounds) == summed(kind, bounds) == summed(kind, BEFORE[kind], dm)
    bounds.data.copy_(torch.tensor(AFTER[kind]))
    assert summed(kind, bounds) == summed(kind, AFTER[kind], dm)
    assert len(waits) == 1
    bounds.data.copy_(torch.tensor(BAD[kind]))  # It is no longer trusted.
    with pytest.raises(dm.Error, match=rf"{kind}\[1\] is"):
        summed(kind, bounds)


@pytest.mark.parametrize("kind", BEFORE)
@pytest.mark.parametrize("is_counted", [True, False])
def test_a_bad_write_is_reported_and_reaches_outside_nothing(kind, is_counted):
    bounds = placed(np.array(BEFORE[kind]))
    summed(kind, bounds)
    (bounds if is_counted else bounds.data).copy_(torch.tensor(BAD[kind]))
    if not is_counted:
        assert np.isnan(summed(kind, bounds)).all()
        with pytest.raises(IndexError, match=rf"an earlier one, {kind} \w+ (9|-4|1099)"):
            summed(kind, placed(np.array(BEFORE[kind])))
    with pytest.raises(dm.Error, match=rf"segment_reduce: {kind}\[1\] is"):
        summed(kind, bounds)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_after_such_a_write_no_call_gives_a_wrong_number(dtype):
    table, ids = placed(np.ones((4, 600))).to(dtype), placed(np.array([3, 0, 1]))
    for data in table, table.long():
        kept = ids.clone()
        assert dt.segment_broadcast(data, ids=kept).all()
        kept.data[1] = 4
        if data is table:
            assert dt.segment_broadcast(data, ids=kept).isnan().all()
        with pytest.raises(IndexError, match="ids held 4"):
            dt.segment_broadcast(data, ids=kept)
        for _ in range(2):
            assert (dt.segment_broadcast(data, ids=ids) == 1).all()


def test_nor_does_one_with_floats_beside_its_integers():
    x, offsets = placed(np.arange(6.0)), placed(np.array(BEFORE["offsets"]))
    dt.segment_top_k(x, 1, offsets=offsets)
    offsets.data[1] = -4
    with pytest.raises(IndexError, match=r"offsets\S* \w+ -4"):
        dt.segment_top_k(x, 1, offsets=offsets)


def test_a_thread_that_takes_the_error_leaves_the_nan_to_the_call_that_met_it(monkeypatch):
    x, ids, vouch = placed(np.arange(4.0)), placed(np.array([3, 2])), sightings.Alarm.vouch

    def after_another_thread(alarm, results):
        alarm.spoilt.cpu()  # The check has run.
        with pytest.raises(IndexError, match="held 9"), ThreadPoolExecutor() as pool:
            pool.submit(alarm.attend).result()
        vouch(alarm, results)

    dt.segment_broadcast(x, ids=ids)
    ids.data[1] = 9
    monkeypatch.setattr(sightings.Alarm, "vouch", after_another_thread)
    assert dt.segment_broadcast(x, ids=ids).isnan().all()


def test_the_gpu_sorts_changed_ids_again_over_several_blocks(rng):
    x, ids = rng.normal(size=(150, 1)), rng.integers(-1, 70, (2, 150))
    kept, options = placed(ids[0].copy()), {"num_segments": 70, "ignore_id": -1}
    dt.segment_reduce(placed(x), "argmax", ids=kept, **options)
    kept.data.copy_(torch.from_numpy(ids[1]))
    found = fetched(dt.segment_reduce(placed(x), "argmax", ids=kept, **options))
    np.testing.assert_array_equal(found, dm.segment_reduce(x, "argmax", ids=ids[1], **options))


def test_known_indices_are_checked_against_each_table():
    indices = placed(np.array([4, 0]))
    assert dt.segment_broadcast(placed(np.arange(5.0)), ids=indices).tolist() == [4, 0]
    with pytest.raises(dm.Error, match=r"ids\[0\] is 4"):
        dt.segment_broadcast(placed(np.arange(4.0)), ids=indices)


def test_calls_that_write_and_tensors_without_a_version_always_wait():
    table, out = placed(np.ones((4, 2))), torch.zeros(1, 2, dtype=torch.float64, device=DEVICE)
    with torch.inference_mode():
        unversioned = placed(np.array([[3, 0]])).clone()
    for indices, options in (placed(np.array([[3, 0]])), {"out": out}), (unversioned, {}):
        dt.embedding_bag(table, indices, "sum")
        with torch.inference_mode():
            indices.data.fill_(9)
        with pytest.raises(dm.Error, match=r"indices\[0, 0\] is 9"):
            dt.embedding_bag(table, indices, "sum", **options)
    assert not out.any()


def test_what_is_kept_goes_with_its_tensor():
    ids = placed(np.array(BEFORE["ids"]))
    summed("ids", ids), summed("ids", ids)
    gc.collect()
    assert len(sightings._sightings) == 1
    (copy,) = map(weakref.ref, next(iter(sightings._sightings.values())).copies.values())
    del ids
    assert (copy(), sightings._sightings) == (None, {})
