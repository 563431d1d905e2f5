"""How to draw a random call of each recurrent layer."""

import numpy as np

from tests.ops import reference_recurrent as reference
from tests.ops.records import Record, integers, pick, values


def layer(gates, biases, states):
    def draw(rng, dtype):
        steps, batch = pick(rng, [0, 1, 2, 3, 5, 9]), pick(rng, [0, 1, 1, 2, 4, 7, 29])
        width, size = pick(rng, [0, 1, 3, 3, 20]), pick(rng, [1, 3, 8, 16, 21])
        direction = pick(rng, ["forward", "reverse", "bidirectional"])
        lead = [2] * (direction == "bidirectional")

        def array(*shape):
            """Small, since larger weights would amplify rounding from step to step."""
            if dtype.kind in "iub":
                return np.asarray(rng.random((*lead, *shape)) < 1 / size, dtype)
            return np.asarray(rng.normal(size=(*lead, *shape)) / size**0.5).astype(dtype)

        x = values(rng, (steps, batch, width), dtype)
        arguments = {"x": x % 2 if dtype.kind in "iu" else x, "direction": direction}
        arguments |= {
            "weight_ih": array(gates * size, width),
            "weight_hh": array(gates * size, size),
        }
        optional = {name: array(gates * size) for name in biases}
        optional |= {name: array(batch, size) for name in states}
        optional["lengths"] = integers(rng, rng.integers(0, steps + 1, batch))
        if gates == 4:
            optional |= {"peepholes": array(3, size), "cell_clip": pick(rng, [0.3, 0.7])}
        return arguments | {name: x for name, x in optional.items() if rng.random() < 0.5}

    return draw


RECORDS = [
    Record("lstm", layer(4, ["bias"], ["h0", "c0"]), takes_out=False, reference=reference),
    Record("gru", layer(3, ["bias_ih", "bias_hh"], ["h0"]), takes_out=False, reference=reference),
]
