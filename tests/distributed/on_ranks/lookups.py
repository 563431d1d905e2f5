"""A sharded table gives what `dm.embedding_bag` and `dm.optim` give for the whole of it."""

import math
import pickle
import re
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
from common import RANK, SIZE, WORLD, assert_close, assert_same, on_last, own, patched, refused

import demitasse as dm
from benchmarks.distributed import traffic
from demitasse.distributed import ShardedTable, claims, memory
from demitasse.runtime import counters
from tests.ops.reference import REDUCERS, members, reduce_rows, wide

#: Few widths and dtypes, as each one has kernels of its own to compile.
WIDTH = 12
TABLE = np.random.default_rng(0).normal(size=(41, WIDTH)).astype(np.float32)
rng = np.random.default_rng(1 + RANK)


def batch(bags=None, rows=41):
    """Of another size on each rank, with empty bags."""
    lengths = rng.integers(0, 7, 9 + RANK if bags is None else bags)
    lengths[:1] = 0
    return rng.integers(0, rows, lengths.sum()), lengths


def compare(whole, indices, reduce, lengths, weights=None, **options):
    """The result and the gradients, against those of one process that has all the batches."""
    table = ShardedTable.from_array(whole)
    out, pullback = table.vjp(indices, reduce, lengths=lengths, weights=weights, **options)
    grad_out = rng.normal(size=out.shape).astype(whole.dtype)
    grads = pullback(grad_out)
    # Skipping -1 changes nothing, but lets the reference share kernels with the owners.
    options |= {"lengths": joined(lengths), "padding_idx": -1, "sparse_grad": True}
    options |= {} if weights is None else {"weights": joined(weights)}
    expected, reference = dm.vjp(
        dm.embedding_bag, whole, joined(np.int32(indices)), reduce, **options
    )
    alone = reference(joined(grad_out))
    before = sum(WORLD.allgather(len(indices))[:RANK]) * reduce.startswith("arg")
    assert_close(joined(np.where(out < 0, out, out + before)), expected)
    assert list(grads) == list(alone)
    is_mine = alone["table"].indices % SIZE == RANK
    assert_same(grads["table"].indices, alone["table"].indices[is_mine] // SIZE)
    assert_close(grads["table"].values, alone["table"].values[is_mine], 1e-4)
    assert grads["table"].shape == table.shard.shape
    if weights is not None:
        assert_close(joined(grads["weights"]), alone["weights"], 1e-4)
    return out


def joined(array):
    return np.concatenate(WORLD.allgather(array))


def check_every_reducer():
    for reduce in REDUCERS:
        indices, lengths = batch()
        out = compare(TABLE, indices, reduce, lengths=lengths)
        rows = [reduce_rows(wide(TABLE)[indices[p]], p, reduce) for p in members(lengths)]
        np.testing.assert_allclose(out, rows, 1e-5, 1e-5)


def check_ties_nan_and_infinities():
    whole = np.random.default_rng(0).integers(0, 2, TABLE.shape).astype(np.float32)
    whole[::5, 0], whole[:, 1], whole[::3, 2], whole[::4, 3] = np.nan, -np.inf, np.inf, -np.inf
    whole[:, 4] = 1e30
    for reduce in REDUCERS:
        indices, lengths = batch()
        compare(whole, indices, reduce, lengths=lengths)
    for ties in "split", "all":
        compare(whole, indices, "max", lengths=lengths, ties=ties)


def check_no_owner_rounds_its_part():
    """With two ranks, one has only the huge factors, and the other only the tiny ones."""
    whole = np.tile(np.float32([[2.0**120], [2.0**-120]]), (12, WIDTH))
    assert (ShardedTable.from_array(whole).embedding_bag([range(24)], "prod") == 1).all()
    whole = np.tile(np.float32([[1e7], [1e7 + 1]]), (12, WIDTH))
    assert (ShardedTable.from_array(whole).embedding_bag([range(24)], "var") == 0.25).all()
    for dtype in np.float16, ml_dtypes.bfloat16:
        whole = np.tile([[40960], [-40960], [40960], [-40960], [1], [2]], (1, WIDTH)).astype(dtype)
        out = ShardedTable.from_array(whole).embedding_bag([range(6)], "sum")
        assert_same(out, np.full((1, WIDTH), 3, dtype))


def check_weights():
    indices, lengths = batch()
    for reduce in "sum", "mean":
        compare(
            TABLE, indices, reduce, lengths=lengths, weights=np.float32(rng.random(len(indices)))
        )
    table, square = ShardedTable.from_array(TABLE), np.array([[0, 1], [2, 3], [4, -1]])
    options = {"weights": [[1.0, -1], [1, 3], [2, 5]], "fill_value": 7, "padding_idx": -1}
    out, pullback = table.vjp(square, "mean", **options)
    assert_close(out, np.float32([[7] * WIDTH, (TABLE[2] + 3 * TABLE[3]) / 4, TABLE[4]]))
    slope = wide(TABLE[2] - TABLE[3]).sum() / 16
    grads = pullback(np.ones_like(out), wrt=["weights"])
    assert list(grads) == ["weights"]
    assert_close(grads["weights"], np.array([[0, 0], [3 * slope, -slope], [0, 0]]))
    out, pullback = table.vjp([[5, 6]], "sum", weights=[[2, 3]])
    assert_close(out[0], 2 * TABLE[5] + 3 * TABLE[6])
    assert list(pullback(out)) == ["table"]
    with np.errstate(all="raise"):  # Which a kernel knows nothing of.
        out, pullback = table.vjp([[5]], "sum", weights=[[1e-300]])
        assert not out.any()
        assert not pullback(np.full(out.shape, 1e-300))["weights"].any()


def check_weights_of_another_kind_on_one_rank():
    """An empty list is of floats, which have a gradient, though the others' integers have none."""
    table = ShardedTable.from_array(TABLE)
    for indices, weights in ([], []), ([7], [0.5]):
        given = on_last(indices, [5, 6])
        out, pullback = table.vjp(
            given, "sum", lengths=[len(given)], weights=on_last(weights, [2, 3])
        )
        grads = pullback(np.ones_like(out))
        assert list(grads) == on_last(["table", "weights"], ["table"])
        if "weights" in grads:
            assert_close(grads["weights"], wide(TABLE)[indices].sum(1))
        expected = np.zeros_like(TABLE)
        expected[5], expected[6], expected[indices] = 2 * (SIZE - 1), 3 * (SIZE - 1), 0.5
        assert_same(grads["table"].to_dense(), own(expected))


def check_every_way_to_give_bags():
    """Ranks need not use the same way, nor the same integers."""
    table, (indices, lengths) = ShardedTable.from_array(TABLE), batch()
    ids, order = np.repeat(np.arange(len(lengths)), lengths), rng.permutation(len(indices))
    ways = [
        (indices.astype(">u2"), {"offsets": np.cumsum([0, *lengths])}),
        (indices.astype(np.int32), {"segments": dm.Segments.from_lengths(lengths)}),
        (indices, {"ids": ids, "num_segments": len(lengths)}),
        (indices[order], {"ids": np.where(order % 4, ids[order], -1), "ignore_id": -1}),
        (indices[order], {"segments": dm.Segments.from_ids(ids[order])}),
    ]
    for given, way in ways[RANK:] + ways[:RANK]:
        if "segments" in way:
            bags = members(ids=way["segments"].ids, num_segments=way["segments"].num_segments)
        else:
            bags = members(**way)
        for reduce in "sum", "argmax":
            rows = [reduce_rows(wide(TABLE)[given[p]], p, reduce) for p in bags]
            np.testing.assert_allclose(table.embedding_bag(given, reduce, **way), rows, 1e-5, 1e-5)


def check_options():
    table, indices = ShardedTable.from_array(TABLE), rng.integers(0, 4, (40, 3))
    for reduce, options in [
        ("mean", {"fill_value": -2.5}),
        ("count", {}),
        ("argmin", {"fill_value": 99}),
        ("var", {"ddof": 1}),
        ("std", {"ddof": 0.5}),
    ]:
        kept = [3 * bag + np.flatnonzero(row != 2) for bag, row in enumerate(indices)]
        rows = [reduce_rows(wide(TABLE)[indices.flat[p]], p, reduce, **options) for p in kept]
        out = table.embedding_bag(indices, reduce, padding_idx=2, **options)
        np.testing.assert_allclose(out, rows, 1e-5, 1e-5)
    out = table.embedding_bag(indices, "sum", dtype=np.float64)
    assert_close(out, wide(TABLE)[indices].sum(1), 1e-12)


def check_empty_batches_and_ranks_with_no_rows():
    for reduce in "sum", "max", "var":
        indices, lengths = batch(on_last(0, 5))
        compare(TABLE, indices, reduce, lengths=lengths)
        indices, lengths = batch(rows=1)
        compare(TABLE[:1], indices, reduce, lengths=lengths)
    table = ShardedTable.from_array(TABLE[:0])
    out, pullback = table.vjp([], "sum", lengths=[0, 0], weights=[])
    assert_same(out, np.zeros((2, WIDTH), np.float32))
    table.update(pullback(out)["table"], "adam", lr=1)
    assert table.to_array().shape == (0, WIDTH)


def check_large_batches_and_threads():
    """Many tasks, and a bag so long that its shares are cut into pieces."""
    table, lengths = ShardedTable.from_array(TABLE), np.array([30_000, *[9] * 6000])
    indices, results = rng.integers(0, 41, lengths.sum()), []
    for threads in 3, 1:
        dm.set_num_threads(threads)
        results.append(table.embedding_bag(indices, "mean", lengths=lengths))
    assert_same(*results)
    sums = np.add.reduceat(wide(TABLE)[indices], np.cumsum(lengths) - lengths)
    np.testing.assert_allclose(results[0], sums / lengths[:, None], 1e-5, 1e-5)


def check_batches_of_one_shape_share_plans():
    """Though an owner gets another number of indices each time."""
    table, before = ShardedTable.from_array(TABLE), counters.plans
    for _ in range(50):
        table.embedding_bag(rng.integers(0, 41, (500, 20)), "sum")
    assert counters.plans - before <= 7


def check_a_single_column():
    whole, (indices, lengths) = wide(TABLE[:, :1]), batch()
    table, weights = ShardedTable.from_array(whole), rng.random(len(indices))
    bags = members(lengths)
    rows = [reduce_rows(whole[indices[p]], p, "mean", weights[p, None]) for p in bags]
    assert_close(table.embedding_bag(indices, "mean", lengths=lengths, weights=weights), wide(rows))
    rows = [reduce_rows(whole[indices[p]], p, "argmin") for p in bags]
    assert_same(table.embedding_bag(indices, "argmin", lengths=lengths), np.int64(rows))


def check_optimizers():
    """The table is used twice in each step, so its two gradients must be added first."""
    like, by_row = TABLE.shape, TABLE.shape[:1]
    shapes = {"sgd": [], "adagrad": [like], "rowwise_adagrad": [by_row], "adam": [like, like]}
    table, whole = ShardedTable.from_array(TABLE), TABLE.copy()
    for name in shapes:
        state = [np.zeros(shape, np.float32) for shape in shapes[name]]
        settings = {"lr": 0.1, "weight_decay": 0.01}
        for step in 1, 2, 3:
            uses = [(rng.integers(0, 41, (3, 2)), np.float32(rng.random((3, WIDTH)))) for _ in "ab"]
            grads = [table.vjp(indices, "sum")[1](grad)["table"] for indices, grad in uses]
            table.update(grads, name, **settings)
            total = np.zeros(like, np.float32)
            for indices, grad in (use for each in WORLD.allgather(uses) for use in each):
                np.add.at(total, indices, grad[:, None])
            rows, counted = np.flatnonzero(total.any(1)), {"step": step} if name == "adam" else {}
            sparse = dm.SparseRows(rows, total[rows], like)
            getattr(dm.optim, name)(whole, sparse, *state, **settings, **counted)
        assert (table.optimizer, table.step) == (name, 3)
        for got, expected in zip(
            [table.shard, *table.state.values()], [whole, *state], strict=True
        ):
            assert_close(got, own(expected))
        table.reset_optimizer()
        assert (table.optimizer, table.step, dict(table.state)) == (None, 0, {})


def check_a_pullback_is_of_the_call_that_was_made():
    """Whatever happens to its buffers and to the table before it is called."""

    def by_update(table, held):
        out, other = table.vjp([range(41)], "sum")
        table.update(other(np.ones_like(out))["table"], "sgd", lr=50)

    def by_a_new_view(table, held):
        if RANK == 0:
            table.shard[...] *= -2

    def by_an_old_view(table, held):
        held[...] *= -2

    for change in by_update, by_a_new_view, by_an_old_view:
        for reduce in "sum", "mean", "max", "var":
            table, (indices, lengths) = ShardedTable.from_array(TABLE), batch()
            held = table.shard[::-1] if change is by_an_old_view else None
            given = {"indices": indices, "lengths": lengths}
            if reduce in ("sum", "mean"):
                given["weights"] = np.float32(rng.random(len(indices)))
            out, pullback = table.vjp(reduce=reduce, **given)
            expected = ShardedTable.from_array(TABLE).vjp(reduce=reduce, **given)[1](out)
            for buffer in given.values():
                buffer[...] = buffer[::-1].copy()
            change(table, held)
            for got in pullback(out), pullback(out):
                assert_close(got["table"].to_dense(), expected["table"].to_dense())
                if "weights" in given:
                    assert_close(got["weights"], expected["weights"])


def check_a_usual_step_copies_no_rows():
    """So a pullback that reads them cannot be called on both sides of an update."""
    table, bags = ShardedTable.from_array(TABLE), rng.integers(0, 41, (5, 3))
    assert table.shard.any()
    with patched(claims, "rows_of", None):
        out, pullback = table.vjp(bags, "sum", weights=np.ones((5, 3), np.float32))
        grad = pullback(out)["table"]
        with refused(ValueError, "lr is"):
            table.update(grad, "sgd", lr=np.nan)
        assert list(pullback(out)) == ["table", "weights"]
        table.update(grad, "sgd", lr=0.1)
    with refused(ValueError, "the table has been updated since"):
        pullback(out)
    assert_same(pullback(out, "table")["table"].values, grad.values)


def check_the_state_of_a_half_precision_table_does_not_stall():
    for dtype in np.float16, ml_dtypes.bfloat16:
        table = ShardedTable.from_array(np.zeros((SIZE, WIDTH), dtype))
        grad = dm.SparseRows([0], np.ones((1, WIDTH), dtype), (1, WIDTH))
        table.update(grad, "adam", lr=0)
        table.state["moment2"][...] = 0.75  # In either half, this would be too large to grow.
        table.update(grad, "adam", lr=0)
        assert_close(table.state["moment2"], np.full((1, WIDTH), 0.75025, np.float32), 1e-6)


def check_rows_and_sources(folder):
    path = folder.with_suffix(f".{RANK}.npy")
    np.save(path, TABLE)
    changed = np.load(path, mmap_mode="c")
    changed[-3:] = 5  # Only this process's pages hold that.
    mapped = np.load(path, mmap_mode="r")
    for source in mapped, mapped[::-1], changed, TABLE.T.copy().T, TABLE.astype(">f4"):
        expected = np.array(source, np.float32)
        with patched(memory, "CHUNK_BYTES", 300):
            table = ShardedTable.from_array(source)
            assert_same(table.to_array(), expected)
        assert_same(table.shard, own(expected))
        assert not np.shares_memory(table.shard, source)
    assert (table.shape, table.dtype, table.rows) == (TABLE.shape, "float32", range(RANK, 41, SIZE))
    table.shard[...] = 1
    assert (table.embedding_bag([[0, 1, 2]], "sum") == 3).all()
    with refused(TypeError, "use save"):
        pickle.dumps(table)


def check_a_mapped_file_does_not_stay_in_memory(folder):
    if sys.platform == "linux":
        np.save(path := folder.with_suffix(f".{RANK}.npy"), np.ones((1 << 17, 64), np.float32))
        mapped = np.load(path, mmap_mode="r")
        assert ShardedTable.from_array(mapped).shard.all()
        mapping = Path("/proc/self/smaps").read_text(encoding="utf-8").partition(path.name)[2]
        assert int(re.search(r"Rss: +(\d+) kB", mapping)[1]) * 1024 < mapped.nbytes / 8


def split_mix(seed, number):
    z = (seed + (number + 1) * 0x9E3779B97F4A7C15) % 2**64
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
    return z ^ z >> 31


def check_seeds():
    """The values are pinned, and do not depend on the number of ranks."""
    assert split_mix(0, 0) == 0xE220A8397B1DCDAF
    u = np.array([split_mix(split_mix(7, 0), n) >> 11 for n in range(2 * 5 * 11)]) / 2**53
    table = ShardedTable.from_seed((5, 11), 7, distribution="uniform", scale=0.5)
    assert_same(table.to_array(), np.float32(u[:55] - 0.5).reshape(5, 11))
    normal = np.sqrt(-2 * np.log(1 - u[::2])) * np.sin(math.tau * u[1::2])
    table = ShardedTable.from_seed((5, 11), 7, dtype="float64")
    assert_close(table.to_array(), normal.reshape(5, 11), 1e-13)
    many = ShardedTable.from_seed((4000, 11), 8, scale=3, dtype="float64").to_array()
    assert abs(many.mean()) < 0.05
    assert abs(many.std() - 3) < 0.05


def check_another_communicator():
    group = WORLD.Split(RANK % 2, -RANK)
    table = ShardedTable.from_array(TABLE + RANK % 2, group)
    assert table.rows == range(group.rank, 41, group.size)
    assert_close(table.embedding_bag([[1, 2]], "max")[0], TABLE[1:3].max(0) + RANK % 2)
    group.Free()
    with refused(ValueError, "comm is null or has been freed"):
        table.embedding_bag([[1, 2]], "max")


def check_the_bytes_sent():
    """Exactly for a batch, and on average by the formula. A step pickles nothing."""
    comm = traffic.counting(WORLD)
    table, indices = ShardedTable.from_array(TABLE[:36], comm), rng.integers(0, 36, (5000, 2))
    comm.sent = 0
    with patched(type(comm), "allgather", None):
        out, pullback = table.vjp(indices, "sum")
        table.update(pullback(out)["table"], "sgd", lr=0.1)
    others = [indices % SIZE == rank for rank in range(SIZE) if rank != RANK]
    sent = sum(4 * x.sum() + (8 + 8 * WIDTH) * x.any(1).sum() + 16 for x in others)
    total = WORLD.allreduce(comm.sent)
    assert total == WORLD.allreduce(sent + traffic.VOTE_BYTES)
    assert math.isclose(total / SIZE, traffic.step_bytes(SIZE, 5000, 2, WIDTH), rel_tol=0.02)


def over_two_gigabytes():
    """Rank 0's own partial results fill 2 GiB, so those of rank 1 arrive beyond that."""
    whole = np.arange(2, dtype=np.float32)[:, None] + np.arange(1 << 14, dtype=np.float32)
    indices = np.int32([0] * (1 << 15) + [0, 1] if RANK == 0 else [1, 1]).reshape(-1, 1)
    out = ShardedTable.from_array(whole).embedding_bag(indices, "sum")
    assert_same(out[:, ::1000], whole[:, ::1000][indices[:, 0]])
