import ml_dtypes
import numpy as np
import pytest

import demitasse as dm
from tests.ops.records_irregular import STATES, expected_step
from tests.support import guards
from tests.support.checks import assert_close


@pytest.mark.parametrize("name", STATES)
@pytest.mark.parametrize("is_sparse", [False, True])
@pytest.mark.parametrize(
    ("shape", "dtype", "layout"),
    [
        ((9,), np.float64, "reversed"),
        ((9, 37), np.float32, "end"),
        ((9, 3, 5), np.float32, "fortran"),
        ((9, 16), np.float16, "swapped"),
        ((9, 4), ml_dtypes.bfloat16, "stepped"),
        ((9, 40_001), np.float32, "start"),
    ],
)
def test_one_step(name, is_sparse, shape, dtype, layout):
    rng = np.random.default_rng(0)
    state_shape = shape[:1] if name == "rowwise_adagrad" else shape
    before = [rng.normal(size=shape), *rng.uniform(0.5, 1, (STATES[name], *state_shape))]
    squares = [np.promote_types(dtype, np.float32)] * STATES[name]
    before = [array.astype(t) for array, t in zip(before, [dtype, *squares], strict=True)]
    rows = np.array([0, 4, 8]) if is_sparse else np.arange(9)
    values = rng.normal(size=(len(rows), *shape[1:])).astype(dtype)
    settings = {"lr": 0.25, "weight_decay": 0.5 * (len(shape) % 2)}
    settings |= {"step": 3} if name == "adam" else {}

    param, *state = after = [guards.laid_out(array, layout) for array in before]
    grad = dm.SparseRows(rows, values, shape) if is_sparse else values
    assert getattr(dm.optim, name)(param, grad, *state, **settings) is None

    wide = [array.astype(float) for array in before]
    touched = [array[rows] for array in wide]
    stepped = expected_step(name, touched[0], values.astype(float), *touched[1:], **settings)
    for got, expected, new in zip(after, wide, stepped, strict=True):
        expected[rows] = new
        assert_close(got.astype(got.dtype.newbyteorder("=")), expected)


def test_gradient_may_be_the_parameter_itself():
    param = np.arange(40.0)
    dm.optim.sgd(param, param[::-1], lr=1)
    assert param.tolist() == [2 * i - 39 for i in range(40)]


def test_no_nan_from_a_zero_gradient_and_no_eps():
    param, moment = np.ones(3), np.zeros(3)
    dm.optim.adagrad(param, [0, 0, 2.0], moment, lr=1, eps=0)
    assert param.tolist() == [1, 1, 0]


@pytest.mark.parametrize(("index", "text"), [(4, "the gradient has 4 rows"), (0, "must rise")])
def test_a_bad_index_changes_nothing(index, text):
    param, moment = np.ones((4, 2)), np.ones((4, 2))
    grad = dm.SparseRows(np.array([0, 1, 2]), np.ones((3, 2)), (4, 2))
    grad.indices[2] = index
    with pytest.raises(dm.Error, match=rf"adagrad: indices\[2\] is {index}, but .*{text}"):
        dm.optim.adagrad(param, grad, moment, lr=1)
    assert param.min() == moment.max() == 1


@pytest.mark.parametrize(
    ("change", "text"),
    [
        ({"grad": np.ones(4)}, "grad has shape"),
        ({"moment": np.ones(4)}, "moment has shape"),
        ({"moment": np.ones(3, int)}, "must be floating-point"),
        ({"moment": [1.0, 1, 1]}, "must be a NumPy array"),
        ({"moment": np.frombuffer(bytes(24))}, "read-only"),
        ({"moment": np.ones(3, np.float16)}, "too small for squares"),
        ({"moment": np.ones(3, ml_dtypes.bfloat16)}, "too small for squares"),
        ({"lr": np.nan}, "lr is nan"),
        ({"eps": -1}, "eps is -1"),
    ],
)
def test_bad_arguments_change_nothing(change, text):
    arguments = {"param": np.ones(3), "grad": np.ones(3), "moment": np.ones(3), "lr": 1} | change
    with pytest.raises(dm.Error, match=text):
        dm.optim.adagrad(**arguments)
    assert arguments["param"].tolist() == [1, 1, 1]


@pytest.mark.parametrize(("dtype", "beta1"), [(ml_dtypes.bfloat16, 0.9), (np.float16, 0.99)])
def test_adams_moments_are_halves_only_where_they_do_not_stall(dtype, beta1):
    param, grad = np.zeros(50, np.float32), np.linspace(1, 2, 50, dtype=np.float32)
    half, full = np.zeros(50, dtype), np.zeros(50, np.float32)
    with pytest.raises(TypeError, match=r"moment2 has dtype b?float16"):
        dm.optim.adam(param, grad, full, half, lr=1e-3, step=1)
    with pytest.raises(ValueError, match=f"beta1 is 0.995, but must be at most {beta1}"):
        dm.optim.adam(param, grad, half, full, lr=1e-3, step=1, beta1=0.995)
    for step in range(1, 3001):
        dm.optim.adam(param, grad, half, full, lr=1e-3, step=step, beta1=beta1)
    np.testing.assert_allclose(param, -3, rtol=0.05)


def test_state_must_have_its_own_memory():
    moment = np.zeros(3)
    with pytest.raises(ValueError, match="moment2 shares memory with moment1"):
        dm.optim.adam(np.ones(3), np.ones(3), moment, moment, lr=1, step=1)
