"""Control flow of the kernel language: variables, loops, branches and failure."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from llvmlite import ir

from demitasse.jit.memory import POINTER, Pointer
from demitasse.jit.target import Target
from demitasse.jit.types import BOOL, I64, SCALAR, Type, VectorShape
from demitasse.jit.values import (
    Int,
    KernelValue,
    Number,
    constant,
    intrinsic,
    join,
    maximum,
    minimum,
)


class Function:
    """A native function being written. It takes and returns 64-bit words.

    Each `with` block below emits its body once, as the body of a loop or branch.
    """

    def __init__(self, module: ir.Module, target: Target, name: str, arity: int) -> None:
        self.target = target
        self._function = ir.Function(module, _signature(arity), name)
        self._function.attributes.add("nounwind")
        # Keeps LLVM from turning our loops into calls of memset or memcpy.
        set.add(self._function.attributes, '"no-builtins"')
        self._entry = ir.IRBuilder(self._block())
        self.builder = ir.IRBuilder(self._block())
        self._entry.position_before(self._entry.branch(self.builder.block))
        self.parameters = [KernelValue(self.builder, I64, [word]) for word in self._function.args]
        self._loop_exits: list[ir.Block] = []

    def _block(self) -> ir.Block:
        return self._function.append_basic_block()

    # Values

    def value(self, number: Number, type: Type = I64) -> KernelValue:
        """`number` as a value of the given type."""
        if isinstance(number, KernelValue):
            return number.to(type)
        return constant(self.builder, type, number)

    def iota(self, form: VectorShape, type: Type = I64) -> KernelValue:
        """0, 1, 2, ... across the lanes of a form."""
        starts = range(0, form.size, form.lanes)
        return join([constant(self.builder, type, range(s, s + form.lanes)) for s in starts])

    def min(self, a: Int, b: Int) -> KernelValue:
        return minimum(self.value(a), self.value(b))

    def max(self, a: Int, b: Int) -> KernelValue:
        return maximum(self.value(a), self.value(b))

    def var(self, initial: Number) -> Variable:
        """A mutable value. A Python number here is an int64."""
        return Variable(self, initial if isinstance(initial, KernelValue) else self.value(initial))

    def spare(self, like: KernelValue) -> Spare:
        """An unset variable that stays in memory, for values that are seldom needed."""
        return Spare(self.stack(like.type, like.form.size), like.form)

    def opaque(self, number: Int) -> KernelValue:
        """The same number, from which LLVM will derive no loop counters of its own."""
        word = I64.llvm()
        parts = self.value(number).to(I64).parts
        same = self.builder.asm(ir.FunctionType(word, [word]), "", "=r,0", parts, side_effect=False)
        same.attributes.add("readnone")
        same.attributes.add("nounwind")
        return KernelValue(self.builder, I64, [same])

    def vars_from_here(self) -> Callable[[KernelValue, float], Variable]:
        """For loops whose bodies decide what they accumulate.

        The result makes a variable with the type and form of a given value, set to a given
        number at this point in the function.
        """
        here, after = self.builder.block, self._block()
        self.builder.branch(after)
        self.builder.position_at_end(after)

        def declare(like: KernelValue, initial: float) -> Variable:
            with self.builder.goto_block(here):
                return Variable(self, like.like(initial).spread(like.form))

        return declare

    def pointer(self, address: KernelValue, type: Type, swapped: bool = False) -> Pointer:
        raw = self.builder.inttoptr(address.parts[0], POINTER)
        return Pointer(self.builder, self.target, raw, type, swapped)

    def stack(self, type: Type, count: int) -> Pointer:
        """Uninitialised memory that lives until the function returns."""
        memory = self._allocate(ir.ArrayType(ir.IntType(8), count * type.size))
        memory.align = self.target.vector_bytes
        return Pointer(self.builder, self.target, memory, type)

    def _allocate(self, type: ir.Type) -> ir.Value:
        memory = self._entry.alloca(type)
        memory.type = POINTER
        return memory

    # Branches

    @contextmanager
    def when(self, condition: KernelValue | bool, *, rarely: bool = False) -> Iterator[None]:
        """Run the block if the condition holds. `otherwise` may follow directly."""
        body, other, after = self._block(), self._block(), self._block()
        branch = self.builder.cbranch(self.value(condition, BOOL).parts[0], body, other)
        if rarely:
            branch.set_weights([1, 1000])
        with self.builder.goto_block(other):
            self.builder.branch(after)
        self.builder.position_at_end(body)
        yield
        self._continue_at(after)
        self._last_branch = other, after

    @contextmanager
    def otherwise(self) -> Iterator[None]:
        other, after = self._last_branch
        if self.builder.block is not after or after.instructions:
            raise RuntimeError("k.otherwise must directly follow k.when")
        other.instructions.clear()
        other.terminator = None
        self.builder.position_at_end(other)
        yield
        self._continue_at(after)

    @contextmanager
    def cases(self, number: KernelValue, count: int) -> Iterator[Callable[[int], Any]]:
        """Gives a function that opens the block for each number below `count`."""
        after, blocks = self._block(), [self._block() for _ in range(count)]
        switch = self.builder.switch(number.parts[0], after)

        @contextmanager
        def case(value: int) -> Iterator[None]:
            switch.add_case(ir.Constant(I64.llvm(), int(value)), blocks[value])
            self.builder.position_at_end(blocks[value])
            yield
            self.builder.branch(after)

        yield case
        self.builder.position_at_end(after)

    def _continue_at(self, block: ir.Block) -> None:
        self.builder.branch(block)
        self.builder.position_at_end(block)

    # Loops

    @contextmanager
    def loop(self) -> Iterator[None]:
        """Repeat the block until `leave_if` ends it."""
        head, after = self._block(), self._block()
        self._continue_at(head)
        self._loop_exits.append(after)
        yield
        self._loop_exits.pop()
        self.builder.branch(head)
        self.builder.position_at_end(after)

    def leave_if(self, condition: KernelValue) -> None:
        """Leave the innermost loop if the condition holds."""
        stay = self._block()
        self.builder.cbranch(condition.parts[0], self._loop_exits[-1], stay)
        self.builder.position_at_end(stay)

    @contextmanager
    def range(self, start: Int, stop: Int, step: Int = 1) -> Iterator[KernelValue]:
        """Like `for i in range(start, stop, step)`, with a positive step."""
        counter = self.var(self.value(start))
        with self.loop():
            index = counter.value
            self.leave_if(index >= self.value(stop))
            yield index
            counter.value = index + step

    def search(
        self, start: Int, stop: Int, holds: Callable[[KernelValue], KernelValue]
    ) -> KernelValue:
        """The first index in the range at which a rising condition holds, or else `stop`."""
        low, high = self.var(self.value(start)), self.var(self.value(stop))
        with self.loop():
            self.leave_if(low.value >= high.value)
            middle = low.value + (high.value - low.value >> 1)
            with self.when(holds(middle)):
                high.value = middle
            with self.otherwise():
                low.value = middle + 1
        return low.value

    # Calls

    def call(self, address: KernelValue, *words: Int) -> KernelValue:
        """Call native code that takes 64-bit words or pointers."""
        callee = self.builder.inttoptr(address.parts[0], _signature(len(words)).as_pointer())
        result = self.builder.call(callee, [self.value(word).parts[0] for word in words])
        return KernelValue(self.builder, I64, [result])

    def instruction(
        self, name: str, operands: Sequence[KernelValue | Pointer] = (), result: Type | None = None
    ) -> KernelValue:
        """A target's own intrinsic. Without a `result` type the value is not for use."""
        raw = [x.address if isinstance(x, Pointer) else x.parts[0] for x in operands]
        emitted = intrinsic(self.builder, name, result.llvm() if result else ir.VoidType(), raw)
        return KernelValue(self.builder, result or I64, [emitted])

    def leave(self, result: Int = 0) -> None:
        """Return from the function."""
        self.builder.ret(self.value(result).parts[0])
        self.builder.position_at_end(self._block())

    def close(self) -> None:
        self.builder.ret(self.value(0).parts[0])


class Variable:
    """A value that loops and branches can change: read and assign `.value`."""

    def __init__(self, function: Function, initial: KernelValue) -> None:
        self._builder = function.builder
        self._type, self._form = initial.type, initial.form
        self._cells = [function._allocate(part.type) for part in initial.parts]
        self.value = initial

    @property
    def value(self) -> KernelValue:
        vector = self._type.llvm(self._form.lanes)
        parts = [self._builder.load(cell, typ=vector) for cell in self._cells]
        return KernelValue(self._builder, self._type, parts)

    @value.setter
    def value(self, new: KernelValue) -> None:
        if new.type is not self._type or new.form not in (SCALAR, self._form):
            raise TypeError(f"cannot keep {new.type} {new.form} in {self._type} {self._form}")
        for part, cell in zip(new.spread(self._form).parts, self._cells, strict=True):
            self._builder.store(part, cell)


class Spare:
    def __init__(self, memory: Pointer, form: VectorShape) -> None:
        # An index that LLVM cannot see to be 0 keeps it from moving the memory to registers.
        zero = memory.as_integer() >> 63
        self._memory, self._form = memory + zero, form

    @property
    def value(self) -> KernelValue:
        return self._memory.load(self._form)

    @value.setter
    def value(self, new: KernelValue) -> None:
        self._memory.store(new.spread(self._form))


class Kernel(Function):
    """A function in the calling convention that the pool and the replay rely on.

    Its words are an argument block, a range of tasks, a status word that keeps the lowest
    failing position, and the number of the calling thread within its job.
    """

    def __init__(self, module: ir.Module, target: Target, name: str) -> None:
        super().__init__(module, target, name, arity=5)
        block, first, end, status, self.worker = self.parameters
        self.task_range = first, end
        self.arguments = self.pointer(block, I64)
        self._status = self.pointer(status, I64)

    @contextmanager
    def tasks(self) -> Iterator[KernelValue]:
        """Loop over the tasks of this call."""
        with self.range(*self.task_range) as task:
            yield task

    @contextmanager
    def shares(
        self, total: Int, each: Int
    ) -> Iterator[tuple[KernelValue, KernelValue, KernelValue]]:
        """Loop over tasks that take `each` of `total` items: gives task, start and stop."""
        with self.tasks() as task:
            start = task * each
            yield task, start, self.min(start + each, total)

    def require(self, condition: KernelValue, position: Int) -> None:
        """Unless the condition holds, report `position` as failing and stop."""
        with self.when(~condition, rarely=True):
            self._status.update_atomic("min", position)
            self.leave()


def _signature(arity: int) -> ir.FunctionType:
    return ir.FunctionType(I64.llvm(), [I64.llvm()] * arity)
