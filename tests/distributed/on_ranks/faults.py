"""Bad input on one rank is the same error on all, changes nothing, and leaves them in step."""

import numpy as np
from common import IS_LAST, ON_LAST, RANK, SIZE, assert_same, on_last, patched, refused
from lookups import TABLE, WIDTH

import demitasse as dm
from demitasse.distributed import ShardedTable, allreduce, broadcast, collective
from demitasse.runtime import allocator

GOOD = {"indices": [1, 2, 3], "reduce": "sum", "lengths": [2, 1]}
DIFFERS = f" on rank 0, but .* on rank {SIZE - 1}$"


def check_bad_batches():
    table = ShardedTable.from_array(TABLE)
    expected = table.embedding_bag(**GOOD)
    for kind, text, change in [
        (IndexError, r"indices\[1\] is 41, but table has 41 rows", {"indices": [0, 41, 99]}),
        (
            IndexError,
            r"indices\[2\] is -1, but indices cannot be negative",
            {"indices": [0, 1, -1]},
        ),
        (IndexError, r"indices\[0\] is 4294967297, but table .*", {"indices": [2**32 + 1, 0, 0]}),
        (TypeError, "indices has dtype float64, but must hold integers", {"indices": [1.0, 2, 3]}),
        (ValueError, "indices cannot be read as an array: .*", {"indices": [[1], 2, 3]}),
        (ValueError, "lengths add up to 4, but indices has 3 entries", {"lengths": [2, 2]}),
        (ValueError, "give exactly one of .*", {"lengths": None}),
        (IndexError, r"ids\[1\] is -2, but .*", {"lengths": None, "ids": [0, -2, 0]}),
        (MemoryError, ".* too large .*", {"lengths": None, "ids": [0, 1, 1 << 50]}),
        (ValueError, "reduce is 'median', but must be one of .*", {"reduce": "median"}),
        (ValueError, r"weights has shape \(2,\), but .*", {"weights": [1.0, 2]}),
        (ValueError, "weights .* must have that of indices", {"weights": np.ones((3, WIDTH))}),
        (ValueError, "fill_value is 0.5, which .*", {"reduce": "count", "fill_value": 0.5}),
    ]:
        with refused(kind, rf"^ShardedTable\.embedding_bag: {text}{ON_LAST}"):
            table.embedding_bag(**GOOD | on_last(change, {}))
        assert_same(table.embedding_bag(**GOOD), expected)
    with refused(IndexError, "is 50, but table has 41 rows" + r" \(on rank 0\)" * (SIZE > 1)):
        table.embedding_bag([[50 + RANK]], "sum")
    with refused(IndexError, "is 50, but table has 41 rows$"):
        table.embedding_bag([[50]], "sum")
    with refused(TypeError, f"axis is not an argument of ShardedTable.embedding_bag{ON_LAST}"):
        table.vjp(**GOOD, **on_last({"axis": 1}, {}))


def check_bad_tables():
    for kind, text, bad in [
        (ValueError, r"table has shape \(41,\), but must be 2-D", TABLE[:, 0]),
        (ValueError, "must be 2-D and have columns", TABLE[:, :0]),
        (TypeError, "table has dtype int64, but must be floating-point", TABLE.astype(np.int64)),
        (TypeError, "table is None", None),
    ]:
        with refused(kind, f"^ShardedTable.from_array: .*{text}.*{ON_LAST}"):
            ShardedTable.from_array(on_last(bad, TABLE))
    for kind, text, change in [
        (TypeError, "shape is 5", {"shape": 5}),
        (ValueError, "a size of shape is -1", {"shape": (-1, 2)}),
        (TypeError, "seed is None", {"seed": None}),
        (ValueError, "scale is nan", {"scale": np.nan}),
        (ValueError, "distribution is 'cauchy'", {"distribution": "cauchy"}),
    ]:
        with refused(kind, f"^ShardedTable.from_seed: {text}.*{ON_LAST}"):
            ShardedTable.from_seed(**{"shape": (4, 2), "seed": 0} | on_last(change, {}))
    with refused(MemoryError, "too large for memory"):
        ShardedTable.from_seed((1 << 50, 64), 0)
    with refused(TypeError, "comm is a str, but must be an mpi4py.MPI.Intracomm"):
        ShardedTable.from_array(TABLE, "world")
    with refused(TypeError, "use from_array, from_seed or load"):
        ShardedTable(TABLE)


def check_bad_gradients_and_updates():
    table = ShardedTable.from_array(TABLE)
    out, pullback = table.vjp(**GOOD)
    with refused(ValueError, rf"grad_out has shape \(1, 12\), but the result has .*{ON_LAST}"):
        pullback(on_last(out[:1], out))
    with refused(ValueError, f"wrt names 'weights', but .*: table{ON_LAST}"):
        pullback(out, wrt=on_last(["weights"], None))
    grad = pullback(out)["table"]
    spoilt = dm.SparseRows([0], out[:1], grad.shape)
    spoilt.indices[0] = 1000
    good = {"grad": grad, "optimizer": "adam", "lr": 0.1}
    for kind, text, change in [
        (TypeError, "grad is a ndarray, but must be a dm.SparseRows", {"grad": TABLE}),
        (ValueError, "grad is empty", {"grad": []}),
        (ValueError, "this rank's shard has shape", {"grad": dm.SparseRows([], out[:0], (99, 12))}),
        (IndexError, r"indices\[0\] is 1000", {"grad": [grad, spoilt]}),
        (ValueError, "optimizer is 'lion', but must be one of", {"optimizer": "lion"}),
        (ValueError, "lr is inf, but must be finite", {"lr": np.inf}),
        (ValueError, "step cannot be given", {"step": 3}),
        (TypeError, "unexpected keyword argument 'momentum'", {"momentum": 0.9}),
    ]:
        with refused(kind, f"^ShardedTable.update: .*{text}.*{ON_LAST}"):
            table.update(**good | on_last(change, {}))
        assert (table.optimizer, table.step, dict(table.state)) == (None, 0, {})
    assert_same(table.to_array(), TABLE)
    table.update(**good)
    with refused(ValueError, "optimizer is 'sgd', but the table has the state of 'adam'"):
        table.update(grad, "sgd", lr=0.1)


def check_ranks_that_disagree():
    if SIZE == 1:
        return
    table, other = ShardedTable.from_array(TABLE), ShardedTable.from_array(TABLE)
    (out, first), (_, second) = table.vjp(**GOOD), table.vjp(**GOOD)
    grad = first(out)["table"]
    for text, call in [
        ("reduce is sum", lambda: table.embedding_bag(**GOOD | on_last({"reduce": "max"}, {}))),
        ("weights is None", lambda: table.embedding_bag(**GOOD, weights=on_last([1, 2, 3], None))),
        ("dtype is float32", lambda: table.embedding_bag(**GOOD, dtype=on_last("float64", None))),
        ("the table is number .*", lambda: on_last(other, table).embedding_bag(**GOOD)),
        ("the pullback is number 1", lambda: on_last(second, first)(out)),
        (r"wrt is \['table'\]", lambda: first(out, on_last([], None))),
        ("lr is 0.1", lambda: table.update(grad, "sgd", lr=on_last(0.2, 0.1))),
        ("eps is absent", lambda: table.update(grad, "adam", lr=1, **on_last({"eps": 1}, {}))),
        ("the call is ShardedTable.to_array", on_last(table.reset_optimizer, table.to_array)),
        ("the call is allreduce", on_last(table.to_array, lambda: allreduce([out]))),
        (r"shape is \(41, 12\)", lambda: ShardedTable.from_array(on_last(TABLE[1:], TABLE))),
        ("seed is 0", lambda: ShardedTable.from_seed((4, 2), on_last(1, 0))),
        (r"arrays\[1\] is float32 \(2, 12\)", lambda: allreduce([out, on_last(out.T, out)])),
        (r"the order of the arrays is \[0\]", lambda: allreduce([out] * on_last(2, 1))),
        ("the order of the arrays is .*", lambda: allreduce({on_last("a", "b"): out})),
        ("reduce is sum", lambda: allreduce([out], on_last("mean", "sum"))),
        ("root is 0", lambda: broadcast([out], on_last(1, 0))),
    ]:
        with refused(ValueError, f": {text}{DIFFERS}"):
            call()
    assert_same(table.to_array(), TABLE)


def check_memory_running_out_at_any_moment():
    """Each allocation of a step fails in turn, so between any two of its transfers."""
    table, allocate = ShardedTable.from_array(TABLE), allocator.shared.allocate
    left = [0]

    def scarce(*arguments):
        left[0] -= 1
        if left[0] == 0:
            raise MemoryError("none is left")
        return allocate(*arguments)

    def step():
        out, pullback = table.vjp(**GOOD | {"reduce": "max"})
        return pullback(out)["table"].to_dense()

    with patched(allocator.shared, "allocate", scarce, IS_LAST):
        expected = step()
        (allocations,) = broadcast([-left[0]], SIZE - 1)
        assert allocations > 10
        for left[0] in range(1, allocations + 1):
            with refused(MemoryError, f"^ShardedTable.vjp: .*{ON_LAST}"):
                step()
        assert_same(step(), expected)


def check_a_transfer_too_large_for_mpi_3():
    table = ShardedTable.from_array(TABLE)
    with patched(collective, "_MOST_BYTES", 1000):
        with refused(ValueError, "a transfer has [0-9,]+ bytes, but over 1,000 it needs MPI 4"):
            table.embedding_bag(np.zeros((1, on_last(300, 1)), int), "sum")
