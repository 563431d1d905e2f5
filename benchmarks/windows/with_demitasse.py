import demitasse as dm
from benchmarks.windows import inputs, upstream


def ways(case):
    layer, arrays = case.layer, inputs(case)
    options = {"layout": "channels_last" if case.channels_last else "channels_first"}
    if layer.work in ("nearest", "linear"):
        op, options = dm.upsample, options | {"factor": layer.kernel, "mode": layer.work}
    else:
        options |= {"stride": layer.stride, "dilation": layer.dilation}
        options["padding"] = "causal" if layer.work == "causal" else layer.padding
        others = {"depthwise": dm.depthwise_conv, "transpose": dm.conv_transpose}
        op = (others | {"max": dm.max_pool, "avg": dm.avg_pool}).get(layer.work, dm.conv)
        if not layer.outputs:
            options["kernel"] = layer.kernel
        elif case.channels_last:
            options["weight_layout"] = "IKO" if layer.work == "transpose" else "OKI"
    if not case.backward:
        return {op.__name__: lambda repeat: (op(*arrays, **options),)}
    out, pullback = dm.vjp(op, *arrays, **options)
    grad = upstream(out.shape)
    return {op.__name__: lambda repeat: tuple(pullback(grad).values())}
