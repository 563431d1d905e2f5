"""Adagrad

Each adds `lr * grad / (sqrt(moment) + epsilon)` to `param`, so `lr` is negative in training.
`weight_decay * param` is first added to the gradient. A `RowWise` one keeps one `moment` for each
row. A `Fused` one takes the gradient of a `SparseLengths` operator's result, and never stores that
of its rows. The sparse ones check every index first, and apply repeated ones in turn. `param`
keeps its dtype, float16 included. A `moment` of integers or in half precision becomes float32.
"""

from __future__ import annotations

import itertools
from typing import Any, NamedTuple

from demitasse import ir
from demitasse.caffe2.operators.common import holding, pullback
from demitasse.caffe2.operators.lengths import vector_of_integers
from demitasse.caffe2.operators.updating import UpdateBuilder
from demitasse.caffe2.runtime.schema import OperatorContext, operator, register
from demitasse.ir.dtypes import floating
from demitasse.ir.values import Value
from demitasse.kernels import formula as f
from demitasse.kernels.formula import Formula
from demitasse.ops import update_rules as rules
from demitasse.ops.elementwise import evaluated
from demitasse.ops.lengths import row_labels
from demitasse.ops.movement import take
from demitasse.ops.reductions import embedding_bag

_STATE = "param moment"


class Settings(NamedTuple):
    epsilon: float = 1e-5
    weight_decay: float = 0.0


@operator("Adagrad", f"{_STATE} effective_lr? update?")
def _adagrad(
    param: Value,
    moment: Value,
    grad: Value,
    lr: Value,
    *,
    settings: Settings,
    decay: float = 1.0,
    site: OperatorContext,
) -> list[Value]:
    """A dense step. `moment` is first multiplied by `decay`."""
    step = UpdateBuilder(site, param, None)
    outputs = [step.table("param", param, 0), step.state("moment", moment, 1)]
    outputs += [step.new_result(name, grad) for name in ("rate", "update")[: site.outputs - 2]]
    step.grad(grad)
    step.numbers(lr=lr, decay=decay, **settings._asdict())

    def rule(w: Formula, h: Formula, *others: Formula) -> list[Formula]:
        g, lr, keep, eps, wd = others[-5:]
        direction, h = rules.adagrad(g + wd * w if settings.weight_decay else g, keep * h, eps)
        return [w + lr * direction, h, rules.scaled(lr, h, eps), lr * direction][: site.outputs]

    step.run(rule)
    return outputs


def _in_rows(
    step: UpdateBuilder,
    state: tuple[Value, Value],
    lr: Value,
    settings: Settings,
    segments: Value | None = None,
    slopes: bool = False,
) -> list[Value]:
    """`step` has the gradient, and may have a column of `weights` and one of `decays`."""
    by_row = step.site.proto.type.startswith("RowWise")
    outputs = [step.table("param", state[0], 0), step.state("moment", state[1], 1, by_row)]
    if slopes:
        step.results["dweights"] = ir.placeholder((step.positions, 1), step.dtype)
        outputs.append(ir.reshape(step.results["dweights"], [step.positions]))
    step.numbers(lr=lr, width=step.width, **settings._asdict())

    def rule(w: Formula, h: Formula, *others: Formula) -> list[Formula]:
        x = dict(zip([*step.results, *step.others], others, strict=True))
        g, eps = x["grad"] * x.get("weights", f.ONE), x["epsilon"]
        if settings.weight_decay:
            g += x["weight_decay"] * x.get("decays", f.ONE) * w
        direction, h = (
            rules.rowwise_adagrad(g, h, eps, x["width"]) if by_row else rules.adagrad(g, h, eps)
        )
        return [w + x["lr"] * direction, h, f.across(x["grad"] * w)][: len(outputs)]

    step.run(rule, segments)
    return outputs


@operator("SparseAdagrad RowWiseSparseAdagrad", _STATE, in_place=_STATE)
def _sparse(
    param: Value,
    moment: Value,
    indices: Value,
    grad: Value,
    lr: Value,
    counts: Value | None = None,
    *,
    settings: Settings,
    counter_halflife: int = -1,
    site: OperatorContext,
) -> list[Value]:
    """A step for some rows. Where a row's count is above 0, `counter_halflife / count` scales its
    weight decay."""
    step = UpdateBuilder(site, param, indices)
    step.grad(grad)
    if counts is not None and counter_halflife > 0:
        floating(counts.dtype, "counts")
        seen = take(holding(counts, [step.rows], "counts"), indices)
        share = lambda n, life: f.where(f.greater(n, 0), life / n, 1)  # noqa: E731
        step.column("decays", evaluated(share, counts=seen, life=counter_halflife))
    return _in_rows(step, (param, moment), lr, settings)


def _segments(lengths: Value, total: int) -> Value:
    vector_of_integers(lengths)
    return row_labels(lengths, total, subject="indices")


def _register_fused(prefix: str, reducer: str, suffix: str) -> None:
    def fused(*inputs: Value, settings: Settings, site: OperatorContext) -> list[Value]:
        param, moment, *weights, indices, grad, lr, lengths = inputs
        step, segments = UpdateBuilder(site, param, indices), _segments(lengths, indices.size)
        step.require_rows("grad", grad, 1)
        grad = holding(grad, (lengths.size, step.width), "grad")
        if reducer == "Mean":
            counts = ir.reshape(lengths, (lengths.size, 1))
            grad = evaluated(lambda g, n: g / f.maximum(n, 1), grad=grad, lengths=counts)
        step.grad(grad, lengths.size)
        exact: list[Value] = []
        for each in weights:
            step.column("weights", each)
            table = ir.reshape(param, (step.rows, step.width))

            def bags(weights: Value, table: Value = table) -> Any:
                return embedding_bag(table, indices, "sum", lengths=lengths, weights=weights)

            exact += [] if suffix else pullback(bags, grad, weights=each)
        is_fused = bool(weights and suffix)
        return [*_in_rows(step, (param, moment), lr, settings, segments, is_fused), *exact]

    is_weighted, doc = reducer == "WeightedSum", f"A step from the gradient of a bag's {reducer}."
    if is_weighted:
        doc += (
            f" `dweights` is from the rows as they were before {'each' if suffix else 'any'} step."
        )
    register(
        f"{prefix}SparseAdagradFusedWithSparseLengths{reducer}Gradient{suffix}",
        fused,
        _STATE + " dweights" * is_weighted,
        inputs=f"{_STATE} {'weights' * is_weighted} indices grad lr lengths",
        in_place=_STATE,
        doc=doc,
    )


for _parts in itertools.product(("", "RowWise"), ("Sum", "Mean", "WeightedSum"), ("", "Approx")):
    _register_fused(*_parts)
