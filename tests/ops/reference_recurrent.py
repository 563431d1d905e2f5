"""Recurrent layers as plain NumPy in float64, one sequence and one step at a time."""

import numpy as np

from tests.ops.reference import wide


def sigmoid(x):
    return 0.5 + 0.5 * np.tanh(x / 2)


def _layer(step, x, lengths, direction, firsts, parameters):
    """`step(x, states, *parameters)` gives the next states. The second parameter is recurrent."""
    x, is_both, size = wide(x), direction == "bidirectional", parameters[1].shape[-1]
    (steps, batch, _), count = x.shape, 1 + is_both

    def of(array, way):
        return None if array is None else wide(array)[way if is_both else ...]

    y, lasts = np.zeros((steps, batch, count, size)), np.zeros((len(firsts), count, batch, size))
    for way in range(count):
        own = [of(each, way) for each in parameters]
        for item in range(batch):
            states = [np.zeros(size) if s is None else of(s, way)[item] for s in firsts]
            times = range(steps if lengths is None else int(lengths[item]))
            for time in times[:: -1 if way or direction == "reverse" else 1]:
                states = step(x[time, item], states, *own)
                y[time, item, way] = states[0]
            lasts[:, way, item] = states
    return y.reshape(steps, batch, count * size), *(lasts if is_both else lasts[:, 0])


def lstm(
    x,
    weight_ih,
    weight_hh,
    bias=None,
    h0=None,
    c0=None,
    lengths=None,
    peepholes=None,
    direction="forward",
    cell_clip=np.inf,
):
    def step(x, states, w, r, bias, holes):
        (h, c), holes = states, np.zeros(3) if holes is None else holes
        i, f, g, o = np.split(w @ x + r @ h + (0 if bias is None else bias), 4)
        c = sigmoid(f + holes[1] * c) * c + sigmoid(i + holes[0] * c) * np.tanh(g)
        c = np.clip(c, -cell_clip, cell_clip)
        return sigmoid(o + holes[2] * c) * np.tanh(c), c

    return _layer(step, x, lengths, direction, [h0, c0], [weight_ih, weight_hh, bias, peepholes])


def gru(
    x, weight_ih, weight_hh, bias_ih=None, bias_hh=None, h0=None, lengths=None, direction="forward"
):
    def step(x, states, w, r, first, second):
        a = np.split(w @ x + (0 if first is None else first), 3)
        b = np.split(r @ states[0] + (0 if second is None else second), 3)
        keep, candidate = sigmoid(a[1] + b[1]), np.tanh(a[2] + sigmoid(a[0] + b[0]) * b[2])
        return [keep * states[0] + (1 - keep) * candidate]

    return _layer(step, x, lengths, direction, [h0], [weight_ih, weight_hh, bias_ih, bias_hh])
