"""`caffe2.python.models.seq2seq.seq2seq_util`: vocabularies, the encoder and the decoder.

Sequences have shape `[time, batch, ...]`. A layer's configuration is a dict with `num_units`, and
perhaps `dropout_keep_prob`.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from demitasse.caffe2.building.references import DeviceOption
from demitasse.caffe2.building.scopes import DeviceScope
from demitasse.caffe2.proto import caffe2_pb2
from demitasse.caffe2.python import brew, rnn_cell
from demitasse.caffe2.python._cells import resolved
from demitasse.caffe2.python.attention import AttentionType
from demitasse.errors import BadValue
from demitasse.ir.arguments import choice

PAD, GO, EOS, UNK = _RESERVED = "<PAD>", "<GO>", "<EOS>", "<UNK>"
PAD_ID, GO_ID, EOS_ID, UNK_ID = range(4)
_ATTENTIONS = {
    "regular": AttentionType.Regular,
    "recurrent": AttentionType.Recurrent,
    "dot": AttentionType.Dot,
}

# Words


def gen_vocab(corpus: str, unk_threshold: int) -> defaultdict[str, int]:
    """A number for each word that a file has more often than so. Any other gets one if indexed."""
    with open(corpus, encoding="utf-8") as file:
        counts = Counter(word for line in file for word in line.split())
    words = dict.fromkeys([*_RESERVED, *(x for x, n in counts.items() if n > unk_threshold)])
    vocab: defaultdict[str, int] = defaultdict(None, {x: n for n, x in enumerate(words)})
    vocab.default_factory = vocab.__len__
    return vocab


def get_numberized_sentence(sentence: str, vocab: Mapping[str, int]) -> list[int]:
    return [vocab[word if word in vocab else UNK] for word in sentence.split()]


def build_embeddings(
    model: Any, vocab_size: int, embedding_size: int, name: str, freeze_embeddings: bool
) -> Any:
    table = model.param_init_net.GaussianFill([], name, shape=[vocab_size, embedding_size], std=0.1)
    if not freeze_embeddings:
        model.params.append(table)
    return table


def _embedded(model: Any, table: Any, tokens: Any, name: str, num_gpus: int) -> Any:
    """GPUs share one table, which stays with the CPU."""
    if not num_gpus:
        return model.net.Gather([table, tokens], name)
    with DeviceScope(DeviceOption(caffe2_pb2.CPU)):
        rows = model.net.Gather([table, tokens], f"{name}_cpu")
    return model.net.CopyCPUToGPU(rows, name)


# Layers


def _under(scope: str | None, name: str) -> str:
    return f"{scope}/{name}" if scope else name


def get_layer_scope(scope: str | None, layer_type: str, i: int) -> str:
    return _under(scope, f"{layer_type}/layer{i}")


def _units(config: Mapping[str, Any]) -> int:
    """Programs for Python 2 halve it with `/`."""
    if (count := config["num_units"]) != int(count) or count < 1:
        raise BadValue(f"num_units is {count}, but must be a positive whole number")
    return int(count)


def _zeros(model: Any, name: str, size: int) -> Any:
    return model.param_init_net.ConstantFill([], name, shape=[size], value=0.0)


def _cell(
    sizes: Sequence[int], keep: float | None, forward_only: bool, lstm: str | None, dropout: str
) -> rnn_cell.RNNCell:
    cell = rnn_cell.LSTMCell(*sizes, 0.0, False, name=lstm, forward_only=forward_only)
    if keep is None:
        return cell
    return rnn_cell.DropoutCell(
        cell, 1.0 - keep, name=dropout, forward_only=forward_only, is_test=False
    )


def rnn_unidirectional_layer(
    model: Any,
    inputs: Any,
    input_lengths: Any,
    input_size: int,
    num_units: int,
    dropout_keep_prob: float | None,
    forward_only: bool,
    return_sequence_output: bool,
    return_final_state: bool,
    scope: str | None = None,
) -> tuple[Any, Any, Any]:
    """An LSTM that starts from zeros. Gives its outputs, its last hidden state and last cell."""
    memory = _zeros(model, _under(scope, "initial_cell_state"), num_units)
    hidden = _zeros(model, _under(scope, "initial_hidden_state"), num_units)
    names = _under(scope, "lstm"), _under(scope, "dropout")
    cell = _cell([input_size, num_units], dropout_keep_prob, forward_only, *names)
    wanted = [0] * return_sequence_output + [1, 3] * return_final_state
    outputs, states = cell.apply_over_sequence(
        model, inputs, input_lengths, [hidden, memory], wanted
    )
    return outputs, states[1], states[3]


def rnn_bidirectional_layer(
    model: Any,
    inputs: Any,
    input_lengths: Any,
    input_size: int,
    num_units: int,
    dropout_keep_prob: float | None,
    forward_only: bool,
    return_sequence_output: bool,
    return_final_state: bool,
    scope: str | None = None,
) -> tuple[Any, Any, Any]:
    """The results of two such layers side by side, or None for those that are not asked for."""
    sizes = input_lengths, input_size, num_units, dropout_keep_prob, forward_only
    asked = return_sequence_output, return_final_state

    def backward(x: Any, name: str) -> Any:
        return model.net.ReversePackedSegs([x, input_lengths], _under(scope, name))

    def joined(name: str, *halves: Any) -> Any:
        names = [_under(scope, name), _under(scope, f"{name}_dim")]
        return model.net.Concat(halves, names, axis=2)[0]

    forth = rnn_unidirectional_layer(model, inputs, *sizes, *asked, _under(scope, "fw"))
    turned = backward(inputs, "reversed_inputs")
    back = rnn_unidirectional_layer(model, turned, *sizes, *asked, _under(scope, "bw"))
    outputs = hidden = memory = None
    if return_sequence_output:
        outputs = joined("outputs", forth[0], backward(back[0], "outputs_bw"))
    if return_final_state:
        hidden = joined("final_hidden_state", forth[1], back[1])
        memory = joined("final_cell_state", forth[2], back[2])
    return outputs, hidden, memory


# The encoder


def build_embedding_encoder(
    model: Any,
    encoder_params: Mapping[str, Any],
    num_decoder_layers: int,
    inputs: Any,
    input_lengths: Any,
    vocab_size: int,
    embeddings: Any,
    embedding_size: int,
    use_attention: bool,
    num_gpus: int = 0,
    forward_only: bool = False,
    scope: str | None = None,
) -> tuple[Any, None, list[Any], list[Any], list[int]]:
    """Gives the outputs, None, and for each layer its last hidden state, last cell and width.

    Only the first layer is bidirectional, if `use_bidirectional_encoder` is set.
    """
    name, configs = "embedded_encoder_inputs", encoder_params["encoder_layer_configs"]
    x, size = _embedded(model, embeddings, inputs, _under(scope, name), num_gpus), embedding_size
    hiddens, memories, widths = [], [], []
    for number, config in enumerate(configs):
        is_double = number == 0 and bool(encoder_params.get("use_bidirectional_encoder"))
        layer = rnn_bidirectional_layer if is_double else rnn_unidirectional_layer
        above = len(configs) - 1 - number
        x, hidden, memory = layer(
            model,
            x,
            input_lengths,
            size,
            _units(config),
            config.get("dropout_keep_prob"),
            forward_only,
            return_sequence_output=use_attention or above > 0,
            return_final_state=above < num_decoder_layers,
            scope=get_layer_scope(scope, "encoder", number),
        )
        widths.append(size := _units(config) * (1 + is_double))
        hiddens.append(hidden)
        memories.append(memory)
    return x, None, hiddens, memories, widths


# The decoder


class LSTMWithAttentionDecoder:
    """A stack of cells. `attention_type` is `none`, `regular`, `recurrent` or `dot`."""

    def __init__(
        self,
        encoder_outputs: Any,
        encoder_output_dim: int,
        encoder_lengths: Any,
        vocab_size: int,
        attention_type: str,
        embedding_size: int,
        decoder_num_units: int,
        decoder_cells: Sequence[rnn_cell.RNNCell],
        residual_output_layers: Sequence[int] | None = None,
        name: str | None = None,
        weighted_encoder_outputs: Any = None,
    ) -> None:
        self.name, self.num_layers = name, len(decoder_cells)
        kind = choice(attention_type, "attention_type", ("none", *_ATTENTIONS))
        self.use_attention, is_forward = kind != "none", decoder_cells[0].forward_only
        self.cell: Any = rnn_cell.MultiRNNCell(
            decoder_cells,
            residual_output_layers,
            name=self.scope("decoder"),
            forward_only=is_forward,
        )
        self.output_indices, self.decoder_output_dim = self.cell.output_indices, decoder_num_units
        if self.use_attention:
            self.cell = rnn_cell.AttentionCell(
                encoder_output_dim,
                resolved(encoder_outputs),
                resolved(encoder_lengths),
                self.cell,
                decoder_num_units,
                _ATTENTIONS[kind],
                weighted_encoder_outputs,
                attention_memory_optimization=True,
                name=self.scope("attention_decoder"),
                forward_only=is_forward,
            )
            self.output_indices = [*self.output_indices, 2 * self.num_layers]
            self.decoder_output_dim += encoder_output_dim

    def scope(self, name: str) -> str:
        return _under(self.name, name)

    def get_state_names(self) -> list[str]:
        return list(self.cell.get_state_names())

    def get_outputs_with_grads(self) -> list[int]:
        return [2 * number for number in self.output_indices]

    def get_output_dim(self) -> int:
        return self.decoder_output_dim

    def get_attention_weights(self) -> Any:
        if not self.use_attention:
            raise BadValue("attention_type is 'none', so there are no attention weights")
        return self.cell.get_attention_weights()

    def apply(self, model: Any, input_t: Any, seq_lengths: Any, states: Any, timestep: Any) -> Any:
        return self.cell.apply(model, input_t, seq_lengths, states, timestep)

    def apply_over_sequence(
        self, model: Any, inputs: Any, seq_lengths: Any, initial_states: Sequence[Any]
    ) -> Any:
        wanted = self.get_outputs_with_grads()
        return self.cell.apply_over_sequence(model, inputs, seq_lengths, initial_states, wanted)


def build_initial_rnn_decoder_states(
    model: Any,
    encoder_units_per_layer: Sequence[int],
    decoder_units_per_layer: Sequence[int],
    final_encoder_hidden_states: Sequence[Any] | None,
    final_encoder_cell_states: Sequence[Any] | None,
    use_attention: bool,
) -> list[Any]:
    """The last states of the encoder's top layers, through an `FC` where the widths differ.

    Any further layers, and the attention's context, start from parameters.
    """

    def learnt(name: str, size: int) -> Any:
        model.params.append(param := _zeros(model, name, size))
        return param

    finals = {"hidden": final_encoder_hidden_states, "cell": final_encoder_cell_states}
    skipped, states = max(len(encoder_units_per_layer) - len(decoder_units_per_layer), 0), []
    for number, size in enumerate(decoder_units_per_layer):
        for kind, given in finals.items():
            name, source = f"decoder_initial_{kind}_state_{number}", skipped + number
            if not given or source >= len(given) or given[source] is None:
                states.append(learnt(name, size))
            elif (width := encoder_units_per_layer[source]) == size:
                states.append(given[source])
            else:
                states.append(brew.fc(model, given[source], name, width, size, axis=2))
    if use_attention:
        name = "initial_attention_weighted_encoder_context"
        states.append(learnt(name, encoder_units_per_layer[-1]))
    return states


def build_embedding_decoder(
    model: Any,
    decoder_layer_configs: Sequence[Mapping[str, Any]],
    inputs: Any,
    input_lengths: Any,
    encoder_lengths: Any,
    encoder_outputs: Any,
    weighted_encoder_outputs: Any,
    final_encoder_hidden_states: Sequence[Any] | None,
    final_encoder_cell_states: Sequence[Any] | None,
    encoder_units_per_layer: Sequence[int],
    vocab_size: int,
    embeddings: Any,
    embedding_size: int,
    attention_type: str,
    forward_only: bool,
    num_gpus: int = 0,
    scope: str | None = None,
) -> tuple[Any, int]:
    """Gives the outputs, with a row for each step of each sentence, and their width."""
    x = _embedded(model, embeddings, inputs, _under(scope, "embedded_decoder_inputs"), num_gpus)
    widths = list(map(_units, decoder_layer_configs))
    cells = [
        _cell(sizes, config.get("dropout_keep_prob"), forward_only, None, "decoder_dropout")
        for config, *sizes in zip(
            decoder_layer_configs, [embedding_size, *widths], widths, strict=False
        )
    ]
    finals = final_encoder_hidden_states, final_encoder_cell_states
    states = build_initial_rnn_decoder_states(
        model, encoder_units_per_layer, widths, *finals, attention_type != "none"
    )
    decoder = LSTMWithAttentionDecoder(
        encoder_outputs,
        encoder_units_per_layer[-1],
        encoder_lengths,
        vocab_size,
        attention_type,
        embedding_size,
        widths[-1],
        cells,
        name=scope,
        weighted_encoder_outputs=weighted_encoder_outputs,
    )
    outputs, _ = decoder.apply_over_sequence(model, x, input_lengths, states)
    names = ["decoder_outputs_flattened", "decoder_outputs_and_contexts_combination_old_shape"]
    rows, _ = model.net.Reshape(outputs, names, shape=[-1, decoder.get_output_dim()])
    return rows, decoder.get_output_dim()


def output_projection(
    model: Any,
    decoder_outputs: Any,
    decoder_output_size: int,
    target_vocab_size: int,
    decoder_softmax_size: int | None,
) -> Any:
    """A score for each word, after a layer of `decoder_softmax_size` if that is given."""
    x, size = decoder_outputs, decoder_output_size
    if decoder_softmax_size is not None:
        x = brew.fc(model, x, "decoder_outputs_scaled", size, decoder_softmax_size)
        size = decoder_softmax_size
    fill = model.param_init_net.XavierFill
    w = fill([], "output_projection_w", shape=[target_vocab_size, size])
    b = fill([], "output_projection_b", shape=[target_vocab_size])
    model.params.extend([w, b])
    return model.net.FC([x, w, b], "output_logits")
