"""`matmul` and `gemm`."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from demitasse import ir
from demitasse.errors import BadValue
from demitasse.ir.arguments import flag, scalar
from demitasse.ir.dtypes import DType, common, dtype_of, inexact, real, working
from demitasse.ir.numbers import kind_of
from demitasse.ir.primitive import Array, ArrayLike
from demitasse.ops.elementwise import broadcast_shapes, common_dtype, parameter, pointwise
from demitasse.ops.registry import op
from demitasse.primitives.einsum import Einsum


@op(autocast="narrow")
def matmul(a: ArrayLike, b: ArrayLike) -> Array:
    """The matrix product, as NumPy's: leading axes broadcast, and a 1-D array is a vector.

    >>> dm.matmul([[1.0, 2], [3, 4]], [10.0, 1])
    array([12., 34.])

    Args:
        a: `[..., m, k]` or `[k]`.
        b: `[..., k, n]` or `[k]`.

    Returns:
        `[..., m, n]`, less the axis that a vector lacks, in the inputs' common dtype.
    """
    a, b = ir.array(a, "a"), ir.array(b, "b")
    return ir.apply(matmul_primitive(a.shape, b.shape, a.dtype, b.dtype), (a, b))[0]


@op(autocast="narrow")
def gemm(
    a: ArrayLike,
    b: ArrayLike,
    c: ArrayLike | None = None,
    *,
    alpha: float = 1,
    beta: float = 1,
    trans_a: bool = False,
    trans_b: bool = False,
) -> Array:
    """`alpha * a @ b + beta * c` for two matrices, each transposed first if asked.

    >>> dm.gemm([[1.0, 2]], [[3.0, 4]], [100.0], alpha=2, trans_b=True)
    array([[122.]])

    Args:
        a, b: `[m, k]` and `[k, n]`, once transposed.
        c: Broadcasts to the result. If `beta` is 0 its values are not read, as in BLAS.
        alpha, beta: Numbers.
        trans_a, trans_b: Transpose that matrix.

    Returns:
        `[m, n]` in the inputs' common dtype, or float64 for integers that a float scales.
    """
    arrays = {"a": ir.array(a, "a"), "b": ir.array(b, "b")}
    factors, labels = tuple(arrays.values()), []
    for name, axes, turned in ("a", "mk", trans_a), ("b", "kn", trans_b):
        if len(arrays[name].shape) != 2:
            raise BadValue(f"{name} has shape {tuple(arrays[name].shape)}, but must be 2-D")
        labels.append(tuple(axes[::-1] if flag(turned, f"trans_{name}") else axes))
    if c is not None:
        arrays["c"] = ir.array(c, "c")
    scales, dtype = (scalar(alpha, "alpha"), scalar(beta, "beta")), common_dtype(arrays)
    dtype = (
        dtype
        if all(kind_of(scale) is int for scale in scales[: len(arrays) - 1])
        else inexact(dtype)
    )
    is_plain, exact = c is None and scales[0] == 1, dtype_of(working(dtype))
    primitive = Einsum(labels[0], labels[1], ("m", "n"), dtype if is_plain else exact)
    (product,) = ir.apply(primitive, factors)
    if is_plain:
        return product
    terms = {"alpha": parameter(scales[0], "alpha", exact), "a @ b": product}
    if c is not None:
        shapes = {"a @ b": tuple(product.shape), "c": tuple(arrays["c"].shape)}
        if broadcast_shapes(shapes) != shapes["a @ b"]:
            raise BadValue(f"c has shape {shapes['c']}, but must broadcast to {shapes['a @ b']}")
    if c is None or scales[1] == 0:
        return pointwise(lambda alpha, ab: alpha * ab, terms, dtype)
    terms |= {"beta": parameter(scales[1], "beta", exact), "c": arrays["c"]}
    return pointwise(lambda alpha, ab, beta, c: alpha * ab + beta * c, terms, dtype)


def contract(
    a: Array, b: Array, labels: Sequence[Iterable[str]], bias: Array | None = None
) -> Array:
    """A product in the dtype of `a`. The labels name the axes of `a`, `b` and the result."""
    first, second, result = map(tuple, labels)
    inputs = (a, b) if bias is None else (a, b, bias)
    return ir.apply(Einsum(first, second, result, real(a.dtype, "a")), inputs)[0]


def matmul_primitive(a: tuple[int, ...], b: tuple[int, ...], *dtypes: DType) -> Einsum:
    for name, shape in ("a", a), ("b", b):
        if not shape:
            raise BadValue(f"{name} has shape (), but must have an axis")
    batch = broadcast_shapes({"a's batch": a[:-2], "b's batch": b[:-2]})

    def labels(shape: tuple[int, ...], *matrix: str) -> tuple[str, ...]:
        first = len(batch) - len(shape[:-2])
        axes = [str(i) if size == batch[i] else "" for i, size in enumerate(shape[:-2], first)]
        return (*axes, *matrix) if len(shape) > 1 else ("k",)

    out = (*map(str, range(len(batch))), *["m"] * (len(a) > 1), *["n"] * (len(b) > 1))
    return Einsum(labels(a, "m", "k"), labels(b, "k", "n"), out, common(*map(real, dtypes, "ab")))
