"""`Rowwise`: formulas of arrays and of their own sums along rows, in one kernel.

That is what a normalization, a log-softmax and a cross-entropy are, and so are their gradients.
`RowFormulas` is the notation that they are written in.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from demitasse import ir
from demitasse.ir.dtypes import DType, dtype_of, real
from demitasse.ir.primitive import Array, Arrays
from demitasse.ir.spec import Cost, Spec, bytes_of, elements
from demitasse.ir.strides import collapse, contiguous_strides
from demitasse.ir.values import is_half
from demitasse.jit.types import Type
from demitasse.kernels import formula as f
from demitasse.kernels.cpu.operands import POSITION, Operand
from demitasse.kernels.cpu.rows import RowStep, along_rows
from demitasse.kernels.cpu.tasks import Partition
from demitasse.kernels.formula import ZERO, Formula
from demitasse.plans.plan import TASK_ELEMENTS, Plan, Tensor
from demitasse.primitives.movement import cast, copy_permuted
from demitasse.primitives.segments.gather_apply import reduce_over, sum_to, without_axes

#: A longer row would not stay in cache, and should be shared between threads.
WIDEST = 1 << 18
#: What a row costs apart from its columns, in columns.
_ROW_OVERHEAD = 64


class RowResult(NamedTuple):
    formula: Formula
    dtype: DType
    #: It has an entry for each element. Otherwise it has one for each row.
    is_wide: bool = True


class Rowwise(NamedTuple):
    """A row spans `axes`. The inputs have the rank of `shape`, and broadcast to it.

    It has a kernel and a gradient if a row is the last axis, and otherwise must be decomposed.
    """

    shape: tuple[int, ...]
    axes: tuple[int, ...]
    type: Type
    steps: tuple[RowStep, ...]
    results: tuple[RowResult, ...]

    def shapes(self, inputs: Arrays) -> Sequence[Spec]:
        narrow = without_axes(self.shape, self.axes)
        return [Spec(self.shape if x.is_wide else narrow, x.dtype) for x in self.results]

    def cost(self, inputs: Arrays) -> Cost:
        folds = [step.formula for step in self.steps if step.kind in ("sum", "max")]
        formulas = [*folds, *[x.formula for x in self.results if x.is_wide]]
        flops = elements(self.shape, len(folds) + sum(len(x.steps()) for x in formulas))
        return Cost(flops, bytes_of(*inputs), bytes_of(*self.shapes(inputs)))

    def plan(self, plan: Plan, inputs: Arrays, outputs: Sequence[Tensor]) -> None:
        *batch, width = self.shape
        tensors = [*[_consecutive(plan, x) for x in inputs], *outputs]
        strides = [_strides(x) for x in tensors]
        columns: list[Any] = ["same" if x.shape[-1] == 1 else "next" for x in inputs]
        columns += ["next" if x.is_wide else "same" for x in self.results]
        sizes, steps = collapse(batch, [x[:-1] for x in strides])
        operands = [
            Operand(x.buffer, POSITION, tuple(step), (), column)
            for x, step, column in zip(tensors, steps, columns, strict=True)
        ]
        cut = Partition.of(math.prod(batch), TASK_ELEMENTS // 4 // (width + _ROW_OVERHEAD))
        work = self.type, self.steps, tuple([x.formula for x in self.results])
        arrays = tuple(operands[: len(inputs)]), tuple(operands[len(inputs) :])
        plan.launch(along_rows, cut.tasks, cut, tuple(sizes), width, *work, *arrays)

    def decompose(self, inputs: Arrays) -> Arrays:
        """The outputs, by a primitive for each step."""
        given, arrays = iter(inputs), list[Array]()
        narrow, exact = without_axes(self.shape, self.axes), dtype_of(self.type)
        for step in self.steps:
            if step.kind == "input":
                x = next(given)
                if is_half(x) and ir.tracer().differentiating:  # Its gradients add up unrounded.
                    x = cast(x, Spec(x.shape, exact))
                arrays.append(x)
            elif step.kind == "let":
                arrays.append(_array(step.formula, arrays, narrow, (), exact))
            else:
                arrays.append(_array(step.formula, arrays, self.shape, self.axes, exact, step.kind))
        pairs = zip(self.results, self.shapes(inputs), strict=True)
        return [_array(x.formula, arrays, spec.shape, (), x.dtype) for x, spec in pairs]

    def vjp(self, inputs: Arrays, grads: Arrays, wanted: Sequence[bool]) -> Arrays:
        """Reverse mode within a row. Only an input that rows share needs a kernel of its own."""
        rows = RowFormulas(self.shape, self.axes, self.type)
        places = [n for n, step in enumerate(self.steps) if step.kind == "input"]
        rows.steps, rows.inputs = list(self.steps), dict(zip(places, inputs, strict=True))
        #: Formulas with their gradients: those of a row, and those of each element.
        seeds: tuple[list[Any], list[Any]] = [], []
        for result, grad in zip(self.results, grads, strict=True):
            if grad is not None:
                seeds[result.is_wide].append((result.formula, rows.at(grad)))

        def slope(number: int, is_wide: bool) -> Formula:
            leaf = f.operand(number)
            return sum([seed * f.derivative(x, leaf) for x, seed in seeds[is_wide]], ZERO)

        def of_row(number: int) -> Formula:
            return rows.let(rows.sum(slope(number, True)) + slope(number, False))

        for number, step in reversed(list(enumerate(self.steps))):
            if step.kind in ("let", "sum"):
                seeds[step.kind == "sum"].append((step.formula, of_row(number)))
        own, shared, found = {}, {}, [None] * len(inputs)
        for place, (number, x) in enumerate(rows.inputs.items()):
            if place < len(inputs) and wanted[place]:
                dtype, is_wide = real(x.dtype, "an argument"), x.shape[-1] != 1
                formula = slope(number, True) if is_wide else of_row(number)
                if formula != ZERO and x.shape[:-1] == self.shape[:-1]:
                    own[place] = RowResult(formula, dtype, is_wide)
                elif formula != ZERO and is_wide:
                    shared[place] = formula
                elif formula != ZERO:
                    own[place] = RowResult(formula, dtype_of(self.type), False)
        read = sorted({n for x in shared.values() for n in x.operands()} - {*rows.inputs})
        kept = [RowResult(f.operand(number), dtype_of(self.type), False) for number in read]
        made = rows.arrays(*own.values(), *kept) if own or kept else []
        arrays = rows.inputs | dict(zip(read, made[len(own) :], strict=True))
        for place, grad in zip(own, made, strict=False):
            found[place] = sum_to(grad, inputs[place].shape, real(inputs[place].dtype, "an input"))
        for place, formula in shared.items():
            axes = [axis for axis, size in enumerate(inputs[place].shape) if size == 1]
            dtype = real(inputs[place].dtype, "an argument")
            found[place] = _array(formula, arrays, self.shape, axes, dtype)
        return found


def _strides(x: Tensor) -> list[int]:
    return [0 if size == 1 else step for size, step in zip(x.shape, x.strides, strict=True)]


def _consecutive(plan: Plan, x: Tensor) -> Tensor:
    if x.strides[-1] == x.dtype.itemsize or x.shape[-1] == 1:
        return x
    strides, buffer = contiguous_strides(x.shape, x.dtype.itemsize), x.buffer
    copy = Tensor(x.shape, strides, real(x.dtype, "x"), plan.scratch(buffer.type, x.size))
    copy_permuted(plan, x, copy, range(len(x.shape)))
    return copy


def _renumbered(formula: Formula, numbers: Sequence[int]) -> Formula:
    return formula.replace({old: f.operand(new) for new, old in enumerate(numbers)})


def _array(
    formula: Formula, arrays: Any, shape: Any, axes: Collection[int], dtype: DType, how: str = "sum"
) -> Array:
    used = sorted(formula.operands())
    terms = [arrays[number] for number in used]
    is_ready = formula.operation == "operand" and not axes
    if is_ready and (terms[0].shape, terms[0].dtype) == (shape, dtype):
        return terms[0]
    return reduce_over(lambda *_: _renumbered(formula, used), terms, shape, axes, dtype, how)


class RowFormulas:
    """Formulas over arrays that broadcast to a shape, in which a row spans some axes."""

    def __init__(self, shape: Sequence[int], axes: Collection[int], type: Type) -> None:
        self.shape, self.axes, self.type = tuple(shape), tuple(sorted(axes)), type
        self.steps: list[RowStep] = []
        self.inputs: dict[int, Array] = {}

    def _step(self, step: RowStep) -> Formula:
        self.steps.append(step)
        return f.operand(len(self.steps) - 1)

    def at(self, array: Array) -> Formula:
        more = len(self.shape) - len(array.shape)
        self.inputs[len(self.steps)] = ir.reshape(array, (*[1] * more, *array.shape))
        return self._step(RowStep("input"))

    def let(self, formula: Formula) -> Formula:
        """Compute a formula once for each row. Its operands must be the same along the row."""
        return self._step(RowStep("let", formula)) if formula.arguments else formula

    def sum(self, formula: Formula) -> Formula:
        return ZERO if formula == ZERO else self._step(RowStep("sum", formula))

    def max(self, formula: Formula) -> Formula:
        return self._step(RowStep("max", formula))

    def arrays(self, *results: RowResult) -> Arrays:
        needed = {number for x in results for number in x.formula.operands()}
        for number in reversed(range(len(self.steps))):
            needed |= self.steps[number].formula.operands() if number in needed else set()
        kept = sorted(needed)
        steps = [
            RowStep(self.steps[n].kind, _renumbered(self.steps[n].formula, kept)) for n in kept
        ]
        wanted = [x._replace(formula=_renumbered(x.formula, kept)) for x in results]
        primitive = Rowwise(self.shape, self.axes, self.type, tuple(steps), tuple(wanted))
        inputs = [self.inputs[number] for number in kept if number in self.inputs]
        tracer = ir.tracer()
        fuses = tracer.fuses and self.axes == (len(self.shape) - 1,)
        if fuses and (tracer.is_abstract or self.shape[-1] <= WIDEST):
            return ir.apply(primitive, inputs)
        return primitive.decompose(inputs)
