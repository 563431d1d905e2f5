"""How to draw a random call of each windowed operator."""

from tests.ops import reference_windows as reference
from tests.ops.records import Record, pick, values

NAMES = ["valid", "same", "same_lower", "same_centered", "causal"]
WEIGHT_LAYOUTS = ["OIK", "OKI", "IOK", "IKO", "KIO", "KOI"]
#: Around each vector width, and each width of a register tile.
CHANNELS = [1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 24, 31, 33, 48, 64, 65, 70]


def window(rng, transposed=False):
    """Spatial sizes, a kernel, and options that fit them."""
    rank = pick(rng, [1, 1, 2, 2, 2, 3])
    large = [[5, 7, 13], [5], []][rank - 1]
    kernel = [pick(rng, [1, 1, 2, 3, 3, 3, *large]) for _ in range(rank)]
    stride = [pick(rng, [1, 1, 1, 2, 2, 3, *large[:1]]) for _ in range(rank)]
    dilation = [pick(rng, [1, 1, 1, 2, 3]) for _ in range(rank)]
    if rng.random() < 0.15:
        kernel, stride = [1] * rank, [pick(rng, [1, 1, 2])] * rank
    extents = [(k - 1) * d + 1 for k, d in zip(kernel, dilation, strict=True)]
    pairs = [tuple(rng.integers(0, extent + 1, 2).tolist()) for extent in extents]
    padding = pick(rng, [*NAMES, pairs, pairs, [a for a, _ in pairs], 1])
    sizes = [int(rng.integers(1, [70, 20, 6][rank - 1])) for _ in range(rank)]
    if padding not in NAMES[1:]:
        sizes = [size + extent + transposed for size, extent in zip(sizes, extents, strict=True)]
    layout = pick(rng, ["channels_first", "channels_last"])
    options = {"stride": stride, "padding": padding, "dilation": dilation, "layout": layout}
    return sizes, kernel, options


def data(rng, shape, dtype):
    """Integers are small, so that sums of them are exact in the reference."""
    return values(rng, shape, dtype) if dtype.kind not in "iu" else values(rng, shape, dtype) // 9


def images(rng, channels, sizes, layout, dtype):
    batch = pick(rng, [0, 1, 1, 1, 1, 2, 2, 2, 2, 3, 3, 3])
    shape = (batch, *sizes, channels) if layout == "channels_last" else (batch, channels, *sizes)
    return data(rng, shape, dtype)


def weights(rng, order, outputs, inputs, kernel, dtype, leading=()):
    axes = {"O": [outputs], "I": [inputs], "K": kernel}
    return data(rng, (*leading, *(size for letter in order for size in axes[letter])), dtype)


def convolution(kind):
    def draw(rng, dtype):
        sizes, kernel, options = window(rng, kind == "transpose")
        few = CHANNELS[:7] if kind == "local" or len(sizes) == 3 else CHANNELS
        groups, order = pick(rng, [1, 1, 1, 1, 2, 3]), pick(rng, WEIGHT_LAYOUTS)
        inputs, outputs, leading = pick(rng, few), pick(rng, few), ()
        if rng.random() < 0.15:
            groups, inputs, outputs = pick(rng, few), 1, pick(rng, [1, 1, 2])
        shape = (outputs * groups, inputs)
        if kind == "transpose":
            inputs, outputs = outputs, inputs
            shape = (outputs, inputs * groups)
            if options["padding"] not in NAMES[1:]:
                options["output_padding"] = [int(rng.integers(s)) for s in options["stride"]]
        elif kind == "local":
            geometry = {k: v for k, v in options.items() if k != "layout"}
            leading = [
                read.shape[1] for read, _, _ in reference.positions(sizes, kernel, **geometry)
            ]
        options["x"] = images(rng, inputs * groups, sizes, options["layout"], dtype)
        options["weight"] = weights(rng, order, *shape, kernel, dtype, leading)
        if rng.random() < 0.6:
            options["bias"] = data(rng, (*leading, outputs * groups), dtype)
        return {**options, "groups": groups, "weight_layout": order}

    return draw


def depthwise(separable):
    def draw(rng, dtype):
        sizes, kernel, options = window(rng)
        channels, times = pick(rng, CHANNELS + [1] * 3 * separable), pick(rng, [1, 1, 2, 3])
        order, outputs = pick(rng, WEIGHT_LAYOUTS), channels * times
        options["x"] = images(rng, channels, sizes, options["layout"], dtype)
        shape = pick(rng, [(times, channels), (outputs, 1)])
        options["weight"] = weights(rng, order, *shape, kernel, dtype)
        if separable:
            inputs, outputs = outputs, pick(rng, CHANNELS)
            options["pointwise_weight"] = weights(
                rng, order, outputs, inputs, [1] * len(sizes), dtype
            )
        if rng.random() < 0.6:
            options["bias"] = data(rng, (outputs,), dtype)
        return {**options, "weight_layout": order}

    return draw


def pool(**choices):
    def draw(rng, dtype):
        while True:
            sizes, kernel, options = window(rng)
            if rng.random() < 0.1:
                kernel, options = sizes, options | {"padding": "valid", "dilation": 1}
            options["ceil_mode"] = rng.random() < 0.4
            geometry = {k: v for k, v in options.items() if k != "layout"}
            found = zip(sizes, reference.positions(sizes, kernel, **geometry), strict=True)
            if all(((read >= 0) & (read < size)).any(0).all() for size, (read, _, _) in found):
                break
        options |= {name: pick(rng, each) for name, each in choices.items()}
        x = images(rng, pick(rng, CHANNELS[:14]), sizes, options["layout"], dtype)
        return {"x": x, "kernel": kernel, **options}

    return draw


def upsample(rng, dtype):
    sizes, _, options = window(rng)
    factor = [pick(rng, [1, 2, 2, 3, 4, 7][: 8 - len(sizes)]) for _ in sizes]
    sizes = [pick(rng, [1, size, size]) for size in sizes]
    x = images(rng, pick(rng, CHANNELS[:11]), sizes, options["layout"], dtype)
    mode = pick(rng, ["nearest", "linear"])
    return {"x": x, "factor": factor, "layout": options["layout"], "mode": mode}


def im2col(rng, dtype):
    sizes, kernel, options = window(rng)
    x = images(rng, pick(rng, CHANNELS[:11]), sizes, options["layout"], dtype)
    return {"x": x, "kernel": kernel, **options}


def col2im(rng, dtype):
    options = im2col(rng, dtype)
    columns = data(rng, reference.im2col(**options).shape, dtype)
    sizes = reference.first(options.pop("x"), options["layout"]).shape[2:]
    del options["kernel"]
    return {"columns": columns, "output_size": sizes, **options}


def record(name, draw, share=1, has_second=True):
    return Record(name, draw, share, False, reference, has_second)


RECORDS = [
    record("conv", convolution("conv"), share=4),
    record("conv_transpose", convolution("transpose"), share=2),
    record("locally_connected", convolution("local")),
    record("depthwise_conv", depthwise(separable=False), share=2),
    record("separable_conv", depthwise(separable=True)),
    record(
        "max_pool", pool(return_indices=[False, True], ties=["first", "split", "all"]), 2, False
    ),
    record("avg_pool", pool(count_include_pad=[False, True]), share=2),
    record("lp_pool", pool(p=[1, 2, 2, 3, 1.5]), has_second=False),
    record("upsample", upsample),
    record("im2col", im2col),
    record("col2im", col2im),
]
