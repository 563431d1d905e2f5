"""`caffe2.python.rnn_cell`: recurrent cells, and whole layers of them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

from demitasse.caffe2.python._cells import (
    BasicRNNCell,
    LayerNormLSTMCell,
    LayerNormMILSTMCell,
    LSTMCell,
    LSTMInitializer,
    MILSTMCell,
    RNNCell,
)
from demitasse.caffe2.python._composite_cells import (
    AttentionCell,
    DropoutCell,
    LSTMWithAttentionCell,
    MILSTMWithAttentionCell,
    MultiRNNCell,
    MultiRNNCellInitializer,
    UnrolledCell,
)
from demitasse.caffe2.python._packed_lstm import cudnn_LSTM
from demitasse.caffe2.python.attention import AttentionType
from demitasse.errors import BadValue

__all__ = [
    "LSTM", "MILSTM", "AttentionCell", "AttentionType", "BasicRNN", "BasicRNNCell", "DropoutCell",
    "LSTMCell", "LSTMInitializer", "LSTMWithAttention", "LSTMWithAttentionCell", "LayerNormLSTM",
    "LayerNormLSTMCell", "LayerNormMILSTM", "LayerNormMILSTMCell", "MILSTMCell",
    "MILSTMWithAttentionCell", "MultiRNNCell", "MultiRNNCellInitializer", "RNNCell", "UnrolledCell",
    "cudnn_LSTM",
]  # fmt: skip


def _LSTM(
    cell_class: Any,
    model: Any,
    input_blob: Any,
    seq_lengths: Any,
    initial_states: Sequence[Any] | None,
    dim_in: int,
    dim_out: int | Sequence[int],
    scope: str | None = None,
    outputs_with_grads: Iterable[int] = (0,),
    return_params: bool = False,
    memory_optimization: bool = False,
    forget_bias: float = 0.0,
    forward_only: bool = False,
    drop_states: bool = False,
    return_last_layer_only: bool = True,
    static_rnn_unroll_size: int | None = None,
    **cell_kwargs: Any,
) -> tuple[Any, ...]:
    """A layer for each of `dim_out`, over a sequence `[time, batch, dim_in]`.

    Gives each state of the last layer at all steps and at the last, which `outputs_with_grads`
    counts. An initial state has shape `[dim]`, `[batch, dim]` or `[1, batch, dim]`.
    """
    sizes = list(dim_out) if isinstance(dim_out, Sequence) else [dim_out]
    options = {"forward_only": forward_only, "name": None if sizes[1:] else scope} | cell_kwargs
    cells = [
        cell_class(given, made, forget_bias, memory_optimization, drop_states, **options)
        for given, made in zip([dim_in, *sizes], sizes, strict=False)
    ]
    if return_params and len(cells) != 1:
        raise BadValue("return_params is for one layer")
    cell = (
        cells[0] if len(cells) == 1 else MultiRNNCell(cells, name=scope, forward_only=forward_only)
    )
    lower = 2 * sum(len(each.get_state_names()) for each in cells[:-1])
    whole = UnrolledCell(cell, static_rnn_unroll_size) if static_rnn_unroll_size else cell
    _, results = whole.apply_over_sequence(
        model, input_blob, seq_lengths, initial_states, [lower + n for n in outputs_with_grads]
    )
    results = results[lower * return_last_layer_only :]
    if return_params:
        layer = cells[0]
        return *results, {
            "input": layer.get_input_params(),
            "recurrent": layer.get_recurrent_params(),
        }
    return tuple(results)


LSTM = partial(_LSTM, LSTMCell)
BasicRNN = partial(_LSTM, BasicRNNCell)
MILSTM = partial(_LSTM, MILSTMCell)
LayerNormLSTM = partial(_LSTM, LayerNormLSTMCell)
LayerNormMILSTM = partial(_LSTM, LayerNormMILSTMCell)


def LSTMWithAttention(
    model: Any,
    decoder_inputs: Any,
    decoder_input_lengths: Any,
    initial_decoder_hidden_state: Any,
    initial_decoder_cell_state: Any,
    initial_attention_weighted_encoder_context: Any,
    encoder_output_dim: int,
    encoder_outputs: Any,
    encoder_lengths: Any,
    decoder_input_dim: int,
    decoder_state_dim: int,
    scope: str,
    attention_type: int = AttentionType.Regular,
    outputs_with_grads: Iterable[int] = (0, 4),
    weighted_encoder_outputs: Any = None,
    lstm_memory_optimization: bool = False,
    attention_memory_optimization: bool = False,
    forget_bias: float = 0.0,
    forward_only: bool = False,
) -> tuple[Any, ...]:
    """Gives the hidden state, the cell, the context and any coverage: at all steps, and last."""
    cell = LSTMWithAttentionCell(
        encoder_output_dim,
        encoder_outputs,
        encoder_lengths,
        decoder_input_dim,
        decoder_state_dim,
        scope,
        attention_type,
        weighted_encoder_outputs,
        forget_bias,
        lstm_memory_optimization,
        attention_memory_optimization,
        forward_only,
    )
    states = [initial_decoder_hidden_state, initial_decoder_cell_state]
    states.append(initial_attention_weighted_encoder_context)
    if attention_type == AttentionType.SoftCoverage:
        states.append(cell.build_initial_coverage(model))
    _, results = cell.apply_over_sequence(
        model, decoder_inputs, decoder_input_lengths, states, outputs_with_grads
    )
    return tuple(results)
