"""A stack of LSTMs whose parameters are all in one blob, laid out as cuDNN lays them out."""

from __future__ import annotations

from typing import Any

from demitasse.caffe2.building.net import Net
from demitasse.caffe2.building.references import references
from demitasse.caffe2.building.scopes import NameScope
from demitasse.caffe2.python.modeling.initializers import ExternalInitializer, Initializer
from demitasse.caffe2.python.modeling.parameter_info import ParameterTags
from demitasse.caffe2.python.recurrent import recurrent_net
from demitasse.errors import BadValue


def _reordered(net: Any, flat: Any, *shape: int) -> Any:
    """cuDNN has the candidate before the output gate, and `LSTMUnit` after it."""
    first, forget, candidate, output = net.Split(flat, 4, axis=0)
    joined, _ = net.Concat([first, forget, output, candidate], 2, axis=0)
    return net.Reshape(joined, 2, shape=shape)[0]


def _layer(net: Any, rows: Any, w: Any, b: Any, firsts: Any) -> tuple[Any, ...]:
    step = Net("lstm_step")
    row, clock, *priors = step.AddScopedExternalInputs("row", "timestep", "hidden", "cell")
    gates = step.Sum([step.FC([priors[0], w, b], "gates", axis=2), row], "gates")
    states = step.LSTMUnit([*priors, gates, clock], ["hidden_t", "cell_t"], sequence_lengths=False)
    starts, links = (list(zip(priors, each, strict=True)) for each in (firsts, states))
    return recurrent_net(net, step, [(row, rows)], starts, dict(links), clock, "steps")


def cudnn_LSTM(
    model: Any,
    input_blob: Any,
    initial_states: Any,
    dim_in: int,
    dim_out: int,
    scope: str,
    recurrent_params: Any = None,
    input_params: Any = None,
    num_layers: int = 1,
    return_params: bool = False,
) -> tuple[Any, Any, Any]:
    """Gives the outputs, and the last hidden states and cells as `[num_layers, batch, dim_out]`.

    `lstm_weight` has each layer's two matrices, and after all of those each layer's two biases.
    """
    if recurrent_params or input_params or return_params:
        raise BadValue("cudnn_LSTM cannot set or give single gates: feed or fetch lstm_weight")
    net, gates, (x, *firsts) = model.net, 4 * dim_out, references([input_blob, *initial_states])
    widths = [dim_in] + [dim_out] * (2 * num_layers - 1)
    sizes = [gates * width for width in widths] + [gates] * len(widths)
    with NameScope(scope):
        fill = Initializer("UniformFill") if model.init_params else ExternalInitializer()
        packed = model.create_param("lstm_weight", [sum(sizes)], fill, ParameterTags.WEIGHT)
        parts = net.Split(packed, len(sizes), split=sizes, axis=0)
        weights = [_reordered(net, w, gates, n) for n, w in zip(widths, parts, strict=False)]
        biases = [_reordered(net, part, gates) for part in parts[len(widths) :]]
        stacked = [net.Reshape(each, 2, shape=[num_layers, -1, dim_out])[0] for each in firsts]
        starts = [references(net.Split(each, num_layers, axis=0)) for each in stacked]
        lasts = []
        for number, own in enumerate(zip(*starts, strict=True)):
            with NameScope(f"layer_{number}"):
                rows = net.FC([x, weights[2 * number], biases[2 * number]], "rows", axis=2)
                recurrent = weights[2 * number + 1], biases[2 * number + 1]
                x, hidden, _, cell = _layer(net, rows, *recurrent, own)
                lasts.append((hidden, cell))
        hidden, cell = (
            net.Concat(each, [f"lstm_{name}_output", f"lstm_{name}_sizes"], axis=0)[0]
            for name, each in zip(["hidden", "cell"], zip(*lasts, strict=True), strict=True)
        )
        return net.Copy(x, "lstm_output"), hidden, cell
