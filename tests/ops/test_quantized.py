import pickle

import numpy as np
import pytest

import demitasse as dm
from tests.ops import reference
from tests.support import guards
from tests.support.checks import assert_close


def test_bytes_are_the_fused_row_format():
    eight = dm.quantize_rows([[1.0, 511, 3, 5]])
    assert eight.data.tobytes() == bytes([0, 255, 1, 2]) + np.float32([2, 1]).tobytes()
    four = dm.quantize_rows([[1.0, 31, 3, 5]], bits=4)
    assert four.data.tobytes() == bytes([0xF0, 0x21]) + np.float16([2, 1]).tobytes()
    two = dm.quantize_rows([[1.0, 7, 3, 5, 7]], bits=2)
    assert two.data.tobytes() == bytes([0b10_01_11_00, 0b11]) + np.float16([2, 1]).tobytes()
    assert (two.shape, two.bits) == ((1, 5), 2)


@pytest.mark.parametrize("bits", [8, 4, 2])
@pytest.mark.parametrize("width", [0, 1, 3, 8, 21, 50, 64, 301])
def test_round_trip_is_within_half_a_step(bits, width):
    table = np.random.default_rng(width).normal(size=(9, width)).astype(np.float32)
    table[0], table[1] = 0.25, 0
    rows = dm.quantize_rows(guards.laid_out(table, guards.LAYOUTS[width % 7]), bits)
    back = rows.dequantize()
    assert back.dtype == np.float32
    assert_close(back, reference.dequantize(rows.data, bits, width))
    span = table.max(1, initial=-9, keepdims=True) - table.min(1, initial=9, keepdims=True)
    stored = 1e-6 if bits == 8 else 4e-3  # The rounding of the scale and the minimum.
    assert (np.abs(back - table) <= span / (2**bits - 1) / 2 + stored).all()
    np.testing.assert_array_equal(back[:2], table[:2])


def test_a_row_of_tiny_values_keeps_its_shape():
    table = np.float32([[0, 1e-12, 2e-12, 4e-12]])
    np.testing.assert_allclose(dm.quantize_rows(table).dequantize(), table, atol=1e-14)


@pytest.mark.parametrize("bits", [8, 4, 2])
@pytest.mark.parametrize("width", [1, 6, 50, 64, 301])
def test_bags(bits, width, each_target):
    rng = np.random.default_rng(width)
    packed = dm.quantize_rows(rng.normal(size=(30, width)), bits).data
    rows = dm.QuantizedRows(guards.guarded(packed), bits, width)
    table = reference.dequantize(packed, bits, width)
    indices = np.append(rng.integers(0, 30, 39), 29)
    arguments = {"lengths": [7, 0, 33], "weights": rng.random(40, np.float32)}
    got = dm.embedding_bag(rows, indices, "sum", **arguments)
    assert got.dtype == np.float32
    assert_close(got, reference.embedding_bag(table, indices, "sum", **arguments))


@pytest.mark.parametrize("reduce", reference.REDUCERS)
def test_every_reducer(reduce):
    rng = np.random.default_rng(0)
    rows, ids = dm.quantize_rows(rng.normal(size=(20, 18)), 4), rng.integers(0, 5, 20)
    expected = reference.segment_reduce(reference.dequantize(rows.data, 4, 18), reduce, ids=ids)
    assert_close(dm.segment_reduce(rows, reduce, ids=ids), expected)


def test_softmax_and_top_k():
    rows = dm.quantize_rows(np.random.default_rng(0).normal(size=(6, 5)))
    for op in dm.segment_softmax, lambda data, **kw: dm.segment_top_k(data, 2, **kw)[0]:
        assert (op(rows, lengths=[4, 2]) == op(rows.dequantize(), lengths=[4, 2])).all()


def test_only_the_weights_have_a_gradient():
    rng = np.random.default_rng(0)
    rows, indices = dm.quantize_rows(rng.normal(size=(5, 20))), rng.integers(0, 5, (3, 4))
    out, pullback = dm.vjp(dm.embedding_bag, rows, indices, "sum", weights=np.ones((3, 4), "f"))
    grads = pullback(out)
    assert list(grads) == ["weights"]
    assert_close(grads["weights"], np.einsum("bnw,bw->bn", rows.dequantize()[indices], out))


def test_wraps_bytes_without_a_copy_and_pickles():
    packed = dm.quantize_rows(np.eye(3), 4).data
    rows = dm.QuantizedRows(packed, 4, width=3)
    assert np.shares_memory(rows.data, packed)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(rows)).dequantize(), rows.dequantize())


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        ((np.zeros((2, 12), np.int8),), "must be uint8"),
        ((np.zeros((2, 7), np.uint8),), "8 bytes or more a row"),
        ((np.zeros((2, 6), np.uint8), 4, 5), "width is 5, which needs 7 bytes a row"),
    ],
)
def test_bad_bytes(arguments, text):
    with pytest.raises(dm.Error, match=text):
        dm.QuantizedRows(*arguments)
