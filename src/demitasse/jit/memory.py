"""Pointers: typed access to memory of any alignment and byte order."""

from __future__ import annotations

from collections.abc import Sequence

from llvmlite import ir

from demitasse.jit import halves
from demitasse.jit.target import Target
from demitasse.jit.types import BOOL, F64, I8, I32, I64, SCALAR, U8, UNSIGNED, Type, VectorShape
from demitasse.jit.values import Int, KernelValue, Number, call, constant, intrinsic, join, pack

POINTER = ir.PointerType()


class Pointer:
    """An address and what lies there.

    Loads give values in native byte order, with halves widened to float32. Stores convert.
    """

    __slots__ = ("address", "builder", "swapped", "target", "type")

    def __init__(
        self,
        builder: ir.IRBuilder,
        target: Target,
        address: ir.Value,
        type: Type,
        swapped: bool = False,
    ) -> None:
        self.builder = builder
        self.target = target
        self.address = address
        self.type = type
        self.swapped = swapped

    def _at(self, address: ir.Value) -> Pointer:
        return Pointer(self.builder, self.target, address, self.type, self.swapped)

    def cast(self, type: Type) -> Pointer:
        return Pointer(self.builder, self.target, self.address, type, self.swapped)

    def bytes_on(self, offset: Int) -> Pointer:
        if isinstance(offset, int):
            if offset == 0:
                return self
            offset = constant(self.builder, I64, offset)
        steps = offset.to(I64).parts
        return self._at(self.builder.gep(self.address, steps, source_etype=I8.llvm()))

    def __add__(self, index: Int) -> Pointer:
        return self.bytes_on((index if isinstance(index, int) else index.to(I64)) * self.type.size)

    def unless(self, condition: KernelValue, other: Pointer) -> Pointer:
        """This address, or `other` where the condition holds."""
        return self._at(self.builder.select(condition.parts[0], other.address, self.address))

    def as_integer(self) -> KernelValue:
        return KernelValue(self.builder, I64, [self.builder.ptrtoint(self.address, I64.llvm())])

    def __getitem__(self, index: Int) -> KernelValue:
        return (self + index).load()

    def __setitem__(self, index: Int, value: Number) -> None:
        (self + index).store(value)

    def load(self, form: VectorShape = SCALAR, mask: KernelValue | None = None) -> KernelValue:
        """Read consecutive elements. Lanes that `mask` turns off read nothing and hold 0."""
        b, stored = self.builder, self._stored
        vector, wrapped = stored.llvm(form.lanes), ir.VectorType(stored.llvm(), form.lanes)
        parts = []
        for index in range(form.parts):
            address = (self + index * form.lanes).address
            if mask is None:
                parts.append(b.load(address, typ=vector, align=1))
            else:
                lanes, zeros = _as_vector(b, mask.parts[index]), ir.Constant(wrapped, None)
                arguments = [address, _UNALIGNED, lanes, zeros]
                loaded = intrinsic(b, "masked.load", wrapped, arguments, [wrapped, POINTER])
                parts.append(b.bitcast(loaded, vector))
        return self._decode(KernelValue(b, stored, parts))

    def store(self, value: Number, mask: KernelValue | None = None) -> None:
        b, raw = self.builder, self._encode(value)
        for index, part in enumerate(raw.parts):
            address = (self + index * raw.form.lanes).address
            if mask is None:
                b.store(part, address, align=1)
            else:
                part = _as_vector(b, part)
                arguments = [part, address, _UNALIGNED, _as_vector(b, mask.parts[index])]
                intrinsic(b, "masked.store", ir.VoidType(), arguments, [part.type, POINTER])

    def prefetch(self, far: bool = False) -> None:
        """Start to bring this cache line in. Any address is safe.

        A `far` line comes only to the second-level cache, which can wait for many more at once.
        """
        read, keep, data = (ir.Constant(I32.llvm(), n) for n in (0, 2 if far else 3, 1))
        arguments = [self.address, read, keep, data]
        intrinsic(self.builder, "prefetch", ir.VoidType(), arguments, [POINTER])

    # Atomic access to aligned, native integers. All of it is sequentially consistent.

    def load_atomic(self) -> KernelValue:
        b, type = self.builder, self.type
        return KernelValue(
            b, type, [b.load_atomic(self.address, "seq_cst", type.size, typ=type.llvm())]
        )

    def update_atomic(self, operation: str, operand: Int) -> KernelValue:
        """Apply `xchg`, `add`, `and`, `or` or `min`, and give the value from before."""
        (part,) = self._encode(operand).parts
        before = self.builder.atomic_rmw(operation, self.address, part, "seq_cst")
        return KernelValue(self.builder, self.type, [before])

    def replace_atomic(self, expected: Int, new: Int) -> KernelValue:
        """Store `new` if `expected` is there, and say whether it was."""
        b = self.builder
        operands = self._encode(expected).parts + self._encode(new).parts
        return KernelValue(
            b, BOOL, [b.extract_value(b.cmpxchg(self.address, *operands, "seq_cst"), 1)]
        )

    @property
    def _stored(self) -> Type:
        """The type that elements are moved as."""
        if self.type is BOOL or self.type.is_half or self.swapped:
            return UNSIGNED[self.type.size]
        return self.type

    def _decode(self, raw: KernelValue) -> KernelValue:
        if self.swapped:
            raw = call("bswap", raw)
        if self.type.is_half:
            return halves.widen(raw, self.type, self.target)
        return raw != 0 if self.type is BOOL else raw.view(self.type)

    def _encode(self, value: Number) -> KernelValue:
        if not isinstance(value, KernelValue):
            value = constant(self.builder, F64 if self.type.is_float else self.type, value)
        if self.type.is_half:
            raw = halves.narrow(value, self.type, self.target)
        elif self.type is BOOL:
            raw = value.to(BOOL).to(U8)
        else:
            raw = value.to(self.type).view(self._stored)
        return call("bswap", raw) if self.swapped else raw


_UNALIGNED = ir.Constant(I32.llvm(), 1)


def _as_vector(builder: ir.IRBuilder, part: ir.Value) -> ir.Value:
    """LLVM masks only vectors, but they may have one lane."""
    is_vector = isinstance(part.type, ir.VectorType)
    return part if is_vector else builder.bitcast(part, ir.VectorType(part.type, 1))


def load_each(pointers: Sequence[Pointer], lanes: int) -> KernelValue:
    """One register of `lanes` consecutive elements from each address."""
    return join([pointer.load(VectorShape(lanes)) for pointer in pointers])


def gather(pointers: Sequence[Pointer], form: VectorShape) -> KernelValue:
    """One element from each address."""
    first = pointers[0]
    b, stored = first.builder, first._stored
    raw = [
        KernelValue(b, stored, [b.load(p.address, typ=stored.llvm(), align=1)]) for p in pointers
    ]
    return first._decode(pack(raw, form))


def scatter(pointers: Sequence[Pointer], value: KernelValue) -> None:
    """One lane to each address. Of lanes that share an address, the first wins."""
    raw = pointers[0]._encode(value)
    for index, pointer in reversed(list(enumerate(pointers))):
        value.builder.store(raw.lane(index).parts[0], pointer.address, align=1)
