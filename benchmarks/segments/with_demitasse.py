import demitasse as dm
from benchmarks.segments import inputs


def ways(case):
    x = inputs(case)
    reduce = case.work.split()[-1]
    op, options = dm.segment_reduce, {"offsets": x.offsets, "reduce": reduce}
    data = dm.QuantizedRows(x.data, case.bits) if case.bits else x.data
    if case.is_bag:
        op, options["sparse_grad"] = dm.embedding_bag, not case.in_cache
        options["reduce"] = reduce if reduce in ("mean", "max") else "sum"
        options["weights"] = x.weights if case.is_weighted else None
    elif case.work.startswith("unsorted"):
        options = {"ids": x.ids, "num_segments": case.segments, "reduce": reduce}
    elif case.work == "softmax":
        op, options = dm.segment_softmax, {"offsets": x.offsets}

    def run(repeat):
        arguments = (data, x.indices[repeat % len(x.indices)]) if case.is_bag else (data,)
        if not case.backward:
            return (op(*arguments, **options),)
        out, pullback = dm.vjp(op, *arguments, **options)
        grads = pullback(x.grad)
        return out, *(grads[name] for name in sorted(grads))

    return {op.__name__: run}
