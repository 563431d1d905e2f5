"""What only the GPU's kernels have: pieces of long segments, radix selection, updates in turn."""

import numpy as np
import pytest
import torch
from on_device import (
    DEVICE,
    assert_as_on_the_cpu,
    assert_gradients_as_on_the_cpu,
    call,
    fetched,
    placed,
)

import demitasse as dm
import demitasse.torch as dt
from demitasse.cuda import boxes, segments, selection, walks
from demitasse.jit.types import I64
from tests.ops import reference, reference_dense
from tests.ops.records import FLOATS, values
from tests.support.checks import assert_close

#: With small tiles, two of these are cut, and the others share programs.
LENGTHS = np.array([3, 0, 75, 1, 2, 0, 9, 37, 1, 1, 2, 1, 0, 1, 3, 0, 1, 1, 2, 0])
IDS = np.repeat(np.arange(len(LENGTHS)), LENGTHS)
SPECIAL = np.float32([np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, 1, 1, -1, 3e38, 1e-45])


def kernels(launches):
    return {name for _, name, _ in launches}


@pytest.mark.parametrize("reduce", reference.REDUCERS)
def test_long_segments_are_cut_and_merged(reduce, rng, small_tiles, watched):
    ids = np.where(rng.random(len(IDS)) < 0.1, -1, rng.permutation(IDS))
    way = [{"lengths": LENGTHS}, {"ids": ids, "ignore_id": -1}][rng.integers(2)]
    arguments = {"data": values(rng, (len(IDS), 2), np.float32, reduce), "reduce": reduce, **way}
    assert_close(call("segment_reduce", **arguments)[0], reference.segment_reduce(**arguments))
    assert "merge_pieces" in kernels(watched)


@pytest.mark.parametrize("name", ["reduce_front", "reduce_back"])
@pytest.mark.parametrize("reduce", ["mean", "argmin", "std"])
def test_long_axes_are_cut_and_keep_their_limits(name, reduce, rng, small_tiles, watched):
    x = rng.normal(size=(3, 150)).astype(np.float32)
    x = np.ascontiguousarray(x.T) if name == "reduce_front" else x
    assert_as_on_the_cpu(name, x=x, reduce=reduce, lengths=np.array([150, 0, 67]))
    assert "merge_pieces" in kernels(watched)


@pytest.mark.parametrize("log", [False, True])
def test_softmax_of_long_segments(log, rng, small_tiles, watched):
    data = rng.normal(size=(len(IDS), 2)).astype(np.float32)
    data[IDS == 7, 0], data[4:6, 1], data[0, 0] = -np.inf, np.inf, np.nan
    ids = np.where(np.arange(len(IDS)) % 9 == 8, -1, IDS)
    assert_as_on_the_cpu("segment_softmax", data=data, ids=ids, ignore_id=-1, log=log)
    assert "merge_pieces" in kernels(watched)


def test_one_huge_segment_takes_as_many_programs_as_many_small_ones(small_tiles, monkeypatch):
    from demitasse.cuda import launches

    grids, start = [], launches._start
    monkeypatch.setattr(launches, "_start", lambda *a: (grids.append(a[1]), start(*a))[1])
    x = torch.ones(512, 4, device=DEVICE)
    assert dt.segment_reduce(x, lengths=[0] * 31 + [512])[-1].tolist() == [512] * 4
    assert max(grids) >= 512 * 4 // 32 // 2


def test_a_weighted_bag_and_its_gradients_over_many_tiles(rng, small_tiles):
    arguments = {
        "data": rng.normal(size=(7, 2, 20)).astype(np.float32),
        "reduce": "mean",
        "indices": np.array([6, 0, 3, 3, 1, 6, 2, 5, 3]),
        "weights": rng.uniform(1, 2, (9, 2, 1)).astype(np.float32),
        "lengths": np.array([4, 0, 5]),
        "padding_idx": 1,
    }
    assert_as_on_the_cpu("segment_reduce", **arguments)
    assert_gradients_as_on_the_cpu("segment_reduce", rng, arguments)


@pytest.mark.parametrize("reduce", reference.REDUCERS)
def test_nan_infinities_and_ties(reduce, rng):
    data = rng.choice(SPECIAL[:-2], (24, 16), p=[0.02, 0.02, 0.06, 0.1, 0.1, 0.1, 0.2, 0.2, 0.2])
    data[:3, 0] = -np.inf
    assert_as_on_the_cpu("segment_reduce", data=data, reduce=reduce, lengths=[3, 1, 0, 2, 5, 13])


@pytest.mark.parametrize("ties", ["first", "split", "all"])
def test_gradients_among_ties(ties, rng):
    x = rng.integers(0, 2, (1, 2, 6, 5)).astype(np.float32)
    arguments = {"data": x[0, 0], "reduce": "max", "ids": np.array([1, 0, 1, 1, 0, 3])}
    assert_gradients_as_on_the_cpu("segment_reduce", rng, arguments | {"ties": ties})
    pool = {"x": x, "kernel": 3, "stride": 2, "padding": "same", "ties": ties}
    assert_gradients_as_on_the_cpu("max_pool", rng, pool)


def test_products_never_leave_the_range_on_the_way():
    data = np.array([1e200, 1e200, 1e-300, 1e-150, 5e-324, 1e300, 1e-200, 1e-200, 1e300, -0.0, 2])
    (got,) = call("segment_reduce", data=data, reduce="prod", lengths=[4, 2, 3, 2])
    np.testing.assert_allclose(got, [1e-50, 5e-324 * 1e300, 1e-100, 0], rtol=1e-14)
    assert np.signbit(got[3])


def test_a_large_mean_does_not_swamp_a_small_spread():
    data = np.concatenate([np.full(37, 1e9 + 0.1), 1e9 + np.arange(3.0)])
    (got,) = call("segment_reduce", data=data, reduce="var", lengths=[37, 3])
    np.testing.assert_allclose(got, [0, 2 / 3], rtol=1e-12, atol=0)


def test_a_long_sum_stays_accurate(rng):
    x = rng.uniform(1, 2, 1 << 17).astype(np.float32)
    np.testing.assert_allclose(call("reduce_back", x=x)[0], x.sum(dtype=float), rtol=1e-6)


@pytest.mark.parametrize("dtype", FLOATS[2:])
def test_halves_round_once_to_even(dtype):
    step = float(np.spacing(dtype.type(1)))
    data = np.array([1 + step / 2, 1 + 1.5 * step, 1 + step / 2 + 1e-12, np.nan, 1e300, -1e-300])
    (got,) = call("segment_reduce", data=data, lengths=[1] * 6, dtype=dtype)
    np.testing.assert_array_equal(got.astype(float), [1, 1 + 2 * step, 1 + step, np.nan, np.inf, 0])


def test_integers_keep_all_their_bits(rng):
    data = np.array([2**64 - 1, 2**63, 5, 2**63 + 1], np.uint64)
    for reduce in "max", "min", "sum", "argmax":
        assert_as_on_the_cpu("segment_reduce", data=data, reduce=reduce, lengths=[3, 1, 0])
    assert_as_on_the_cpu("top_k", x=data, k=3)
    assert_as_on_the_cpu("max_pool", x=data[None, None], kernel=2, return_indices=True)
    a, b = rng.integers(-(2**63), 2**63, (2, 5, 5))
    assert_as_on_the_cpu("matmul", a=a, b=b)
    assert_as_on_the_cpu("conv", x=a[None], weight=b[:, :, None], padding=1)


@pytest.mark.parametrize(
    ("bits", "width"), [(8, 1), (8, 16), (8, 7), (4, 16), (4, 5), (2, 1), (2, 9)]
)
def test_quantized_tables(bits, width, rng):
    table = (rng.normal(size=(6, width)) * [[1], [1e-6], [0], [100], [1], [1]]).astype(np.float32)
    packed = dm.quantize_rows(table, bits)
    np.testing.assert_array_equal(call("quantize_rows", table=table, bits=bits)[0], packed.data)
    bags = {"table": packed, "indices": rng.integers(0, 6, (3, 4))}
    assert_as_on_the_cpu("embedding_bag", **bags, reduce="max")
    weighted = bags | {"reduce": "sum", "weights": rng.random((3, 4)).astype(np.float32)}
    assert_as_on_the_cpu("embedding_bag", **weighted)
    assert_gradients_as_on_the_cpu("embedding_bag", rng, weighted)


def test_addresses_are_64_bit(monkeypatch):
    """Only the pages that are read are ever touched."""
    torch.use_deterministic_algorithms(False)  # Which would fill them all.
    table = torch.empty((3, 1 << 30, 1), dtype=torch.int8, device=DEVICE)[:, :2, 0]
    table.copy_(torch.tensor([[1, 2], [3, 4], [5, 6]]))
    indices = torch.tensor([[2, 1]], dtype=torch.int32, device=DEVICE)
    assert dt.embedding_bag(table, indices, "sum").tolist() == [[8, 10]]
    assert dt.top_k(table.T, 1)[0].tolist() == [[5], [6]]
    monkeypatch.setattr(walks, "counting", lambda count: I64)
    x = torch.arange(24, device=DEVICE).reshape(2, 3, 4).permute(0, 2, 1)
    assert dt.reduce_front(x).tolist() == x.sum(0).tolist()


def test_columns_that_just_fit_in_int32(monkeypatch):
    """Only the first two programs run."""
    from demitasse.cuda import launches

    torch.use_deterministic_algorithms(False)
    start, x = launches._start, torch.ones(1, 1, dtype=torch.int8, device=DEVICE)
    monkeypatch.setattr(launches, "_start", lambda kernel, _, given: start(kernel, 2, given))
    y = dt.reduce_front(x.expand(1, 2**31 - 1), "max")
    assert y[: 2 * launches.TILE_ELEMENTS].tolist() == [1] * 2 * launches.TILE_ELEMENTS


def check_top_k(x, k, largest):
    got, expected = (
        call("top_k", x=x, k=k, largest=largest),
        reference_dense.top_k(x, k, -1, largest),
    )
    np.testing.assert_array_equal(got[1], expected[1])
    assert got[0].tobytes() == np.take_along_axis(x, got[1], -1).tobytes()


@pytest.mark.parametrize("largest", [False, True])
@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.float16, np.int32])
def test_top_k_in_one_pass(dtype, largest, rng, small_tiles, watched):
    ends = [-(2**31), 2**31 - 1, 0] if dtype == np.int32 else SPECIAL[:-2]
    x = np.where(rng.random(530) < 0.02, rng.choice(ends, 530), rng.integers(-40, 40, 530))
    check_top_k(x.astype(dtype)[None], 5, largest)
    check_top_k(rng.choice(ends, (3, 6)).astype(dtype), 6, largest)
    assert kernels(watched) == {"keep_best"}


@pytest.mark.parametrize(
    ("dtype", "largest"), [(np.float32, True), (np.int64, False), (FLOATS[3], False)]
)
def test_top_k_by_radix_selection(dtype, largest, rng, monkeypatch, watched):
    from demitasse.cuda import launches

    monkeypatch.setattr(launches, "TILE_ELEMENTS", 128)
    x = rng.integers(-300, 300, (1, 2100)).astype(dtype)
    x[0, rng.integers(0, 2100, 9)] = -(2**63) if dtype == np.int64 else SPECIAL[:-2]
    check_top_k(x, selection.MOST_KEPT + 9, largest)
    check_top_k(np.stack([np.ones(200), np.arange(200) % 7]).astype(dtype), 40, largest)
    assert "take_chosen" in kernels(watched)


def test_segment_top_k_ranks_nan_first_and_pads(rng):
    ids = rng.integers(-1, 4, 40)
    data = rng.choice(SPECIAL, (40, 3))
    assert_as_on_the_cpu("segment_top_k", data=data, k=9, ids=ids, num_segments=6, ignore_id=-1)


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("name", dm.optim.__all__)
def test_optimizers(name, sparse, rng, small_tiles, watched):
    dtype = FLOATS[3] if name == "adagrad" else np.float32
    param, grad = rng.normal(size=(2, 5, 2, 6)).astype(dtype)
    shapes = {"sgd": [], "adagrad": [param.shape], "rowwise_adagrad": [5]}.get(
        name, [param.shape] * 2
    )
    arrays = [param, *(rng.random(shape).astype(np.float32) for shape in shapes)]
    options = {"lr": 0.1, "weight_decay": 0.5} | ({"step": 3} if name == "adam" else {})
    tensors, theirs = placed(arrays, rng), placed(grad, rng)
    if sparse:
        grad = dm.SparseRows([0, 3, 4], grad[:3], param.shape)
        theirs = placed(grad.to_dense()).to_sparse(1)
    getattr(dt.optim, name)(tensors[0], theirs, *tensors[1:], **options)
    getattr(dm.optim, name)(param, grad, *arrays[1:], **options)
    for ours, expected in zip(tensors, arrays, strict=True):
        assert_close(fetched(ours), expected.astype(float), slack=2)
    assert "update_rows" in kernels(watched)


def test_fused_elementwise_work_agrees_with_pytorchs(rng, monkeypatch, watched):
    monkeypatch.setattr(segments, "FUSED_ELEMENTS", 1)
    x, y = rng.normal(size=(5, 1, 7)).astype(np.float32), rng.normal(size=(3, 1)).astype(FLOATS[3])
    assert_as_on_the_cpu("axpy", alpha=0.5, x=x, y=y)
    assert kernels(watched) == {"spread_rows"}


def test_suppression_across_blocks(rng, monkeypatch):
    monkeypatch.setattr(boxes, "BLOCK", 16)
    corners = np.concatenate([near := rng.random((90, 2)), near + rng.normal(0, 0.4, (90, 2))], 1)
    chain = np.array([[0, n, 1, n + 3.0] for n in range(40)])
    for given, most in (corners, None), (corners, 20), (chain, None):
        arguments = {"boxes": given, "scores": -np.arange(len(given)) // 2, "iou_threshold": 0.3}
        assert_as_on_the_cpu("non_max_suppression", **arguments, max_output_size=most)


def test_pools_keep_our_rules_for_nan_and_padding(rng):
    x = rng.choice(SPECIAL[:-2], (1, 2, 5, 6))
    x[0, 0] = -np.inf
    options = {"kernel": 3, "stride": 2, "padding": "same", "return_indices": True}
    assert_as_on_the_cpu("max_pool", x=x, **options)
    assert_as_on_the_cpu("lp_pool", x=np.float32([[[3e30, 4e30, 0, 0]]]), kernel=2)


def test_softmax_of_long_lines(rng, small_tiles, watched):
    assert_as_on_the_cpu("softmax", x=rng.normal(size=(3, 150)).astype(np.float32))
    assert "softmax_pieces" in kernels(watched)
