"""Values of the kernel language: scalars and vectors with Python's operators.

An operation on values emits its instructions at once. Python numbers take the type of the
value they meet, and scalars spread over vectors; types never mix without `.to`.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeAlias, Union

from llvmlite import ir

from demitasse.errors import BadType
from demitasse.jit.types import BOOL, I32, I64, SCALAR, Type, VectorShape

Number: TypeAlias = Union["KernelValue", float]
#: An integer that is either known now or computed by the kernel.
Int: TypeAlias = Union["KernelValue", int]


class KernelValue:
    """One lane or many, spread over as many registers (`parts`) as they need."""

    __slots__ = ("builder", "factors", "parts", "type")

    def __init__(self, builder: ir.IRBuilder, type: Type, parts: Sequence[ir.Value]) -> None:
        self.builder = builder
        self.type = type
        self.parts = tuple(parts)
        #: Set on a product, so that `accumulate` can fuse it with the addition.
        self.factors: tuple[KernelValue, KernelValue] | None = None

    @property
    def form(self) -> VectorShape:
        return VectorShape(getattr(self.parts[0].type, "count", 1), len(self.parts))

    def __bool__(self) -> NoReturn:
        raise TypeError("a value is not known until the kernel runs: branch with k.when")

    # Changing type and form

    def like(self, number: Number) -> KernelValue:
        """`number` as a value; a Python number takes this value's type."""
        return (
            number if isinstance(number, KernelValue) else constant(self.builder, self.type, number)
        )

    def spread(self, form: VectorShape) -> KernelValue:
        """Repeat a scalar in every lane of `form`."""
        if self.form == form:
            return self
        if self.form != SCALAR:
            raise TypeError(f"cannot spread {self.form} over {form}")
        part = self.parts[0]
        if form.lanes > 1:
            vector = self.type.llvm(form.lanes)
            if isinstance(part, ir.Constant):
                part = ir.Constant(vector, [part] * form.lanes)
            else:
                part = self.builder.insert_element(_undefined(vector), part, _lane(0))
                part = self.builder.shuffle_vector(part, part, _lanes([0] * form.lanes))
        return KernelValue(self.builder, self.type, [part] * form.parts)

    def to(self, type: Type) -> KernelValue:
        """Convert as C would, except that floats saturate on the way to integers."""
        source, b = self.type, self.builder
        if type is source:
            return self
        if type is BOOL:
            return self != 0
        if source.is_float and type.size < I32.size and not type.is_float:
            # LLVM would saturate lane by lane.
            within = minimum(maximum(where(is_nan(self), 0, self), type.lowest), type.highest)
            return within._map(I32, b.fptosi).to(type)
        if source.is_float and not type.is_float:
            name = "fptosi.sat" if type.kind == "int" else "fptoui.sat"
            return self._map(type, lambda x, to: intrinsic(b, name, to, [x], [to, x.type]))
        if source.is_float:
            cast = b.fpext if type.size > source.size else b.fptrunc
        elif type.is_float:
            cast = b.sitofp if source.kind == "int" else b.uitofp
        elif type.size > source.size or source is BOOL:
            cast = b.sext if source.kind == "int" else b.zext
        else:
            cast = b.trunc if type.size < source.size else b.bitcast
        return self._map(type, cast)

    def view(self, type: Type) -> KernelValue:
        """The same bits as another type of the same size."""
        return self._map(type, self.builder.bitcast)

    def _map(self, type: Type, emit: Callable[[ir.Value, ir.Type], ir.Value]) -> KernelValue:
        to = type.llvm(self.form.lanes)
        return KernelValue(self.builder, type, [emit(part, to) for part in self.parts])

    # Across lanes

    def split(self) -> list[KernelValue]:
        """One value for each register."""
        return [KernelValue(self.builder, self.type, [part]) for part in self.parts]

    def lane(self, index: int) -> KernelValue:
        lanes = self.form.lanes
        part = self.parts[index // lanes]
        if lanes > 1:
            part = self.builder.extract_element(part, _lane(index % lanes))
        return KernelValue(self.builder, self.type, [part])

    def shuffle(self, lanes: Sequence[int], other: KernelValue | None = None) -> KernelValue:
        """A vector of the given lanes of this one-register value, followed by `other`'s."""
        if len(lanes) == 1:
            return self.lane(lanes[0])
        if self.form == SCALAR:
            return self.spread(VectorShape(len(lanes)))
        (part,) = self.parts
        picked = self.builder.shuffle_vector(
            part, (self if other is None else other).parts[0], _lanes(lanes)
        )
        return KernelValue(self.builder, self.type, [picked])

    def across(self, combine: Callable[[KernelValue, KernelValue], KernelValue]) -> KernelValue:
        """Combine all lanes into a scalar, pairwise and in a fixed order."""
        values = self.split()
        while len(values) > 1:
            pairs = [combine(a, b) for a, b in zip(values[::2], values[1::2], strict=False)]
            values = pairs + values[2 * len(pairs) :]
        (value,) = values
        while (half := value.form.lanes // 2) > 0:
            value = combine(value.shuffle(range(half)), value.shuffle(range(half, 2 * half)))
        return value

    def bitmask(self) -> KernelValue:
        """The lanes of a condition (at most 64) as the bits of an integer, lane 0 lowest."""
        b, lanes = self.builder, self.form.lanes
        total = constant(b, I64, 0)
        for index, part in enumerate(self.parts):
            bits = b.zext(b.bitcast(part, ir.IntType(lanes)), I64.llvm())
            total |= KernelValue(b, I64, [bits]) << index * lanes
        return total

    def any(self) -> KernelValue:
        if self.form == SCALAR:
            return self
        first, *rest = self.split()
        for part in rest:
            first |= part
        return first.bitmask() != 0

    # Arithmetic

    def _binary(self, other: Number, floats: str, signed: str, unsigned: str = "") -> KernelValue:
        name = {"float": floats, "int": signed}.get(self.type.kind, unsigned or signed)
        if not name:
            raise BadType(f"no such operation on {self.type}")
        return lanewise(getattr(self.builder, name), self, other)

    def __add__(self, other: Number) -> KernelValue:
        return self._binary(other, "fadd", "add")

    def __sub__(self, other: Number) -> KernelValue:
        return self._binary(other, "fsub", "sub")

    def __mul__(self, other: Number) -> KernelValue:
        product = self._binary(other, "fmul", "mul")
        product.factors = (self, self.like(other))
        return product

    def __truediv__(self, other: Number) -> KernelValue:
        return self._binary(other, "fdiv", "")

    def __floordiv__(self, other: Int) -> KernelValue:
        """Integer division, toward zero. The divisor must be positive."""
        return self._binary(other, "", "sdiv", "udiv")

    def __mod__(self, other: Int) -> KernelValue:
        return self._binary(other, "", "srem", "urem")

    def __and__(self, other: Int) -> KernelValue:
        return self._binary(other, "", "and_")

    def __or__(self, other: Int) -> KernelValue:
        return self._binary(other, "", "or_")

    def __xor__(self, other: Int) -> KernelValue:
        return self._binary(other, "", "xor")

    def __lshift__(self, other: Int) -> KernelValue:
        return self._binary(other, "", "shl")

    def __rshift__(self, other: Int) -> KernelValue:
        return self._binary(other, "", "ashr", "lshr")

    def __radd__(self, other: float) -> KernelValue:
        return self.like(other) + self

    def __rsub__(self, other: float) -> KernelValue:
        return self.like(other) - self

    def __rmul__(self, other: float) -> KernelValue:
        return self.like(other) * self

    def __rtruediv__(self, other: float) -> KernelValue:
        return self.like(other) / self

    def __neg__(self) -> KernelValue:
        return lanewise(self.builder.fneg, self) if self.type.is_float else 0 - self

    def __invert__(self) -> KernelValue:
        return self ^ (1 if self.type is BOOL else -1)

    def __abs__(self) -> KernelValue:
        return call("fabs", self) if self.type.is_float else where(self < 0, -self, self)

    # Comparisons treat NaN as Python does: only != holds.

    def _compare(self, relation: str, other: Number) -> KernelValue:
        b = self.builder
        if self.type.is_float:
            emit = b.fcmp_unordered if relation == "!=" else b.fcmp_ordered
        else:
            emit = b.icmp_signed if self.type.kind == "int" else b.icmp_unsigned
        return lanewise(lambda x, y: emit(relation, x, y), self, other, type=BOOL)

    def __lt__(self, other: Number) -> KernelValue:
        return self._compare("<", other)

    def __le__(self, other: Number) -> KernelValue:
        return self._compare("<=", other)

    def __gt__(self, other: Number) -> KernelValue:
        return self._compare(">", other)

    def __ge__(self, other: Number) -> KernelValue:
        return self._compare(">=", other)

    def __eq__(self, other: Number) -> KernelValue:  # type: ignore[override]
        return self._compare("==", other)

    def __ne__(self, other: Number) -> KernelValue:  # type: ignore[override]
        return self._compare("!=", other)


def known(number: Int) -> int:
    """An integer that must be known now, as the arguments of a kernel are to its plan."""
    if isinstance(number, KernelValue):
        raise TypeError("this integer is known only when the kernel runs")
    return number


def constant(builder: ir.IRBuilder, type: Type, number: float | Sequence[float]) -> KernelValue:
    """A scalar, or from a sequence a vector of one register."""
    cast: Callable[[Any], Any] = float if type.is_float else int
    numbers = list(number) if isinstance(number, Sequence) else [number]
    lanes = [ir.Constant(type.llvm(), cast(n)) for n in numbers]
    part = ir.Constant(type.llvm(len(lanes)), lanes) if len(lanes) > 1 else lanes[0]
    return KernelValue(builder, type, [part])


def join(values: Sequence[KernelValue]) -> KernelValue:
    """The registers of several values as one value."""
    first = values[0]
    return KernelValue(
        first.builder, first.type, [part for value in values for part in value.parts]
    )


def pack(scalars: Sequence[KernelValue], form: VectorShape) -> KernelValue:
    """A value of the given form, from one scalar for each lane."""
    if form.lanes == 1:
        return join(scalars)
    b, type = scalars[0].builder, scalars[0].type
    parts = [_undefined(type.llvm(form.lanes))] * form.parts
    for index, scalar in enumerate(scalars):
        part, lane = divmod(index, form.lanes)
        parts[part] = b.insert_element(parts[part], scalar.parts[0], _lane(lane))
    return KernelValue(b, type, parts)


def _first_value(numbers: Sequence[Number]) -> KernelValue:
    return next(number for number in numbers if isinstance(number, KernelValue))


def _aligned(values: Sequence[KernelValue]) -> list[tuple[ir.Value, ...]]:
    """For each register of the widest form, the matching register of every value."""
    form = max(value.form for value in values)
    return list(zip(*(value.spread(form).parts for value in values), strict=True))


def _of_one_type(numbers: Sequence[Number]) -> list[KernelValue]:
    first = _first_value(numbers)
    values = [first.like(number) for number in numbers]
    if any(value.type is not first.type for value in values):
        raise TypeError(f"cannot mix {[value.type for value in values]}: convert with .to")
    return values


def lanewise(
    emit: Callable[..., ir.Value], *numbers: Number, type: Type | None = None
) -> KernelValue:
    """Apply an instruction to operands of one type, register by register."""
    values = _of_one_type(numbers)
    parts = [emit(*operands) for operands in _aligned(values)]
    return KernelValue(values[0].builder, type or values[0].type, parts)


def where(condition: KernelValue, yes: Number, no: Number) -> KernelValue:
    values = _of_one_type([yes, no])
    b = condition.builder
    return KernelValue(
        b, values[0].type, [b.select(*each) for each in _aligned([condition, *values])]
    )


def minimum(a: Number, b: Number) -> KernelValue:
    """The smaller, or `b` if either is NaN (one instruction on x86)."""
    x, y = _of_one_type([a, b])
    return where(x < y, x, y)


def maximum(a: Number, b: Number) -> KernelValue:
    """The larger, or `b` if either is NaN (one instruction on x86)."""
    x, y = _of_one_type([a, b])
    return where(x > y, x, y)


def is_nan(x: KernelValue) -> KernelValue:
    return x != x


def fma(a: Number, b: Number, c: Number) -> KernelValue:
    """`a * b + c`, rounded once where the target can do that."""
    x, y, z = _of_one_type([a, b, c])
    return call("fmuladd", x, y, z) if x.type.is_float else x * y + z


def accumulate(total: KernelValue, term: KernelValue) -> KernelValue:
    """`total + term`, fused if the term is a product."""
    return fma(*term.factors, total) if term.factors else total + term


def accumulate_in_place(total: KernelValue, term: KernelValue) -> KernelValue:
    """As `accumulate`, for whole AVX vectors and a first factor that has just been computed.

    LLVM may overwrite that factor with the sum, and then spill as it copies every sum back. It
    cannot if the factor is still in use.
    """
    if not (term.factors and total.type.is_float):
        return accumulate(total, term)

    def step(x: ir.Value, y: ir.Value, sums: ir.Value) -> ir.Value:
        sums = intrinsic(b := total.builder, "fmuladd", x.type, [x, y, sums], [x.type])
        kept = b.asm(ir.FunctionType(x.type, [x.type] * 2), "", "=v,0,v", [sums, x], False)
        kept.attributes.add("readnone")
        kept.attributes.add("nounwind")
        return kept

    return lanewise(step, *term.factors, total)


def call(name: str, *numbers: Number) -> KernelValue:
    """An LLVM intrinsic whose operands and result have one type, such as `sqrt`."""
    b = _first_value(numbers).builder
    return lanewise(lambda *xs: intrinsic(b, name, xs[0].type, xs, [xs[0].type]), *numbers)


def lowest_bit(x: KernelValue) -> KernelValue:
    """The position of the lowest set bit of a non-zero integer."""
    b, poison_at_zero = x.builder, ir.Constant(BOOL.llvm(), 1)
    return lanewise(lambda v: intrinsic(b, "cttz", v.type, [v, poison_at_zero], [v.type]), x)


def bit_length(x: KernelValue) -> KernelValue:
    """The bits that an integer needs, if it is not negative."""
    b, poison_at_zero = x.builder, ir.Constant(BOOL.llvm(), 0)
    zeros = lanewise(lambda v: intrinsic(b, "ctlz", v.type, [v, poison_at_zero], [v.type]), x)
    return 8 * x.type.size - zeros


def intrinsic(
    builder: ir.IRBuilder,
    name: str,
    result: ir.Type,
    arguments: Sequence[ir.Value],
    overloads: Sequence[ir.Type] = (),
) -> ir.Value:
    name = ".".join(["llvm", name, *map(_mangled, overloads)])
    function = builder.module.globals.get(name)
    if function is None:
        signature = ir.FunctionType(result, [argument.type for argument in arguments])
        function = ir.Function(builder.module, signature, name)
    return builder.call(function, arguments)


def _mangled(type: ir.Type) -> str:
    text = re.sub(r"<(\d+) x (\w+)>", r"v\1\2", str(type))
    for word, short in ("half", "f16"), ("float", "f32"), ("double", "f64"), ("ptr", "p0"):
        text = text.replace(word, short)
    return text


def _undefined(type: ir.Type) -> ir.Value:
    return ir.Constant(type, ir.Undefined)


def _lane(index: int) -> ir.Value:
    return ir.Constant(I32.llvm(), index)


def _lanes(indices: Sequence[int]) -> ir.Value:
    return ir.Constant(I32.llvm(len(indices)), list(indices))
