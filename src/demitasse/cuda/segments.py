"""The segment operators on a GPU."""

from __future__ import annotations

from torch import Tensor

from demitasse.cuda import formulas
from demitasse.cuda.lowerings import Job, lowering
from demitasse.cuda.schedules import ReductionJob, reduce_rows, softmax_rows, spread_rows
from demitasse.cuda.walks import Walker
from demitasse.ir.dtypes import inexact, working
from demitasse.ir.primitive import Arrays
from demitasse.kernels import formula as f
from demitasse.kernels.cpu.operands import POSITION, SEGMENT
from demitasse.kernels.cuda.evaluate import can_evaluate
from demitasse.ops.movement import wrapped_index
from demitasse.primitives.boxes import Sample
from demitasse.primitives.segments import reductions
from demitasse.primitives.segments.broadcast import Broadcast, Gather
from demitasse.primitives.segments.gather_apply import Elementwise, GatherApplyReduce
from demitasse.primitives.segments.reduce import Reduce, place_of, structure_of
from demitasse.primitives.segments.softmax import Softmax

#: From this many elements on, one kernel beats several of PyTorch's, which start sooner.
FUSED_ELEMENTS = 1 << 17


@lowering(Reduce, is_recordable=True)
def _reduce(op: Reduce, inputs: Arrays, job: Job) -> list[Tensor]:
    (data, weights), name, ragged = inputs[:2], op.options.reduce, op.ragged(inputs)
    walker, (given, result) = Walker(job, ragged, structure_of(inputs)), op.dtypes(inputs, ragged)
    terms = [f.ZERO if name == "count" else walker.rows(data, place_of(ragged), op.packing)]
    if weights is not None:
        weight = walker.rows(weights, POSITION)
        terms = [terms[0] * weight, *[weight] * (name == "mean")]
    type = reductions.working_type(name, given, result)
    reduction = ReductionJob("weighted" if terms[1:] else name, type, op.options.ddof)
    reduce_rows(walker, reduction, tuple(terms), out := job.empty(), op.empty_value(result))
    return [out]


@lowering(Sample)
def _sample(op: Sample, inputs: Arrays, job: Job) -> list[Tensor]:
    return _reduce(op.reduce, inputs[:6], job)


@lowering(Elementwise, is_recordable=True)
def _elementwise(op: Elementwise, inputs: Arrays, job: Job) -> list[Tensor]:
    if any(op.formula == wrapped_index(f.operand(0), size) for size in op.formula.parts()):
        job.source = inputs[0] if inputs[0].shape == op.out.shape else None
    return _contract(op.general(len(inputs)), [*inputs, None, None, None], job)


@lowering(GatherApplyReduce, is_recordable=True)
def _contract(op: GatherApplyReduce, inputs: Arrays, job: Job) -> list[Tensor]:
    ragged, formula, arrays = op.ragged, op.formula, inputs[: len(op.sources)]
    walker, out = Walker(job, ragged, inputs[len(arrays) :]), job.empty()
    is_plain = not ragged.span and op.reducer is None and op.out.shape == ragged.shape
    is_plain &= all(source.place == POSITION for source in op.sources)
    is_fused = job.fuses or not is_plain
    if not is_fused and can_evaluate(formula):
        is_fused = len(formula.steps()) > 1 and out.numel() >= FUSED_ELEMENTS
    if is_fused and can_evaluate(formula, rarer=job.fuses or not ragged.grouping.is_whole):
        pairs = enumerate(zip(arrays, op.sources, strict=True))
        formula = formula.replace({n: walker.rows(x, *source) for n, (x, source) in pairs})
    else:  # Only operators on whole arrays have the rarer functions.
        job.require_tensors()
        tensors = [
            walker.aligned(x.tensor, place)
            for x, (place, _) in zip(arrays, op.sources, strict=True)
        ]
        (values,) = formulas.evaluate([formula], op.type, tensors, job.device)
        if is_plain:
            return [values.expand(out.shape)]
        formula = walker.operand(values.expand(ragged.shape), POSITION)
    if op.reducer is None:
        spread_rows(walker, formula, op.type, out)
    else:
        empty = reductions.REDUCTIONS[op.reducer].empty if op.fill is None else op.fill
        reduce_rows(walker, ReductionJob(op.reducer, op.type), (formula,), out, empty)
    return [out]


@lowering(Broadcast, Gather, is_recordable=True)
def _broadcast(op: Broadcast, inputs: Arrays, job: Job) -> list[Tensor]:
    walker, type = Walker(job, op.ragged(inputs), inputs[1:]), working(inputs[0].dtype)
    spread_rows(walker, walker.rows(inputs[0], SEGMENT), type, out := job.empty())
    return [out]


@lowering(Softmax, is_recordable=True)
def _softmax(op: Softmax, inputs: Arrays, job: Job) -> list[Tensor]:
    walker = Walker(job, op.ragged(inputs), inputs[1:])
    type = working(inexact(inputs[0].dtype), job.specs[0].dtype)
    softmax_rows(walker, walker.rows(inputs[0], POSITION), type, op, out := job.empty())
    return [out]
