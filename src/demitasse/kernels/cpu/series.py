"""Arrays of sizes, ranges of integers, running totals, and updates that take effect in turn."""

from __future__ import annotations

from demitasse.jit.builder import Kernel
from demitasse.jit.memory import Pointer
from demitasse.jit.types import I64, U64, Type
from demitasse.jit.values import Int
from demitasse.kernels.cpu.evaluate import evaluate
from demitasse.kernels.cpu.operands import Columns, each_run
from demitasse.kernels.cpu.tasks import Partition
from demitasse.kernels.formula import Formula


def write_sizes(k: Kernel, sizes: tuple[Int, ...], out: Pointer) -> None:
    for place, size in enumerate(sizes):
        out[place] = k.value(size)


def count_from(k: Kernel, cut: Partition, first: Int, step: Int, out: Pointer) -> None:
    def write(run: Columns) -> None:
        (out + run.first).store((k.iota(run.form) + run.first) * step + first)

    with k.tasks() as task:
        each_run(k, *cut.share(k, task), k.target.lanes(I64), write)


def accumulate(
    k: Kernel, cut: Partition, rows: Int, width: Int, x: Pointer, out: Pointer,
    type: Type, multiplies: bool,
) -> None:  # fmt: skip
    """Down the rows of each matrix, in order. `cut` shares out the matrices."""
    with k.tasks() as task, k.range(*cut.share(k, task)) as item:

        def descend(run: Columns) -> None:
            start = item * rows * width + run.first
            total = k.var((x + start).load(run.form).to(type))
            (out + start).store(total.value)
            with k.range(1, rows) as row:
                term = (x + (start + row * width)).load(run.form).to(type)
                total.value = total.value * term if multiplies else total.value + term
                (out + (start + row * width)).store(total.value)

        each_run(k, 0, width, k.target.lanes(type), descend)


def scatter_rows(
    k: Kernel, count: Int, rows: Int, width: Int, places: Pointer, updates: Pointer, out: Pointer,
    formula: Formula, type: Type,
) -> None:  # fmt: skip
    with k.range(0, count) as number:
        place = places[number].to(I64)

        def merge(run: Columns) -> None:
            pair = out + (place * width + run.first), updates + (number * width + run.first)
            pair[0].store(evaluate(k, formula, type, lambda n: pair[n].load(run.form)))

        with k.when(place.view(U64) < k.value(rows, U64)):
            each_run(k, 0, width, k.target.lanes(type), merge)
