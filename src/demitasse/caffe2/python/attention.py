"""`caffe2.python.attention`: one step of a decoder's attention over an encoder's outputs.

Each function gives the context `[1, batch, dim]`, the weights `[batch, length, 1]`, and the blobs
that could be recomputed to save memory.
"""

from __future__ import annotations

from typing import Any

from demitasse.caffe2.python import brew

__all__ = [
    "AttentionType", "apply_dot_attention", "apply_recurrent_attention", "apply_regular_attention",
    "apply_soft_coverage_attention",
]  # fmt: skip


class AttentionType:
    Regular, Recurrent, Dot, SoftCoverage = range(4)


class _Attention:
    def __init__(self, model: Any, scope: Any, dim: int, outputs: Any, lengths: Any) -> None:
        self.model, self.net, self.prefix = model, model.net, f"{scope}/"
        self.dim, self.outputs, self.lengths = dim, outputs, lengths

    def add(self, kind: str, inputs: Any, name: str, **arguments: Any) -> Any:
        return getattr(self.net, kind)(inputs, self.prefix + name, **arguments)

    def projected(self, x: Any, size: int, name: str) -> Any:
        """From `[1, batch, size]` to `[batch, dim]`."""
        y = brew.fc(self.model, x, self.prefix + name, size, self.dim, axis=2)
        return self.add("Squeeze", y, f"squeezed_{name}", dims=[0])

    def query(self, hidden: Any, size: int) -> Any:
        return self.projected(hidden, size, "weighted_decoder_hidden_state")

    def additive(self, keys: Any, query: Any) -> tuple[Any, Any, list[Any]]:
        total = self.add("Add", [keys, query], "decoder_hidden_encoder_outputs_sum", broadcast=1)
        total = self.net.Tanh(total, total)
        # Softmax ignores a bias, so it is no parameter.
        name = self.prefix + "attention_logits"
        logits = brew.fc(self.model, total, name, self.dim, 1, axis=2, freeze_bias=True)
        logits = self.add("Transpose", logits, "attention_logits_transposed", axes=[1, 0, 2])
        return *self.attend(logits), [total]

    def attend(self, logits: Any) -> tuple[Any, Any]:
        if self.lengths is not None:
            given = [logits, self.lengths]
            logits = self.add("SequenceMask", given, "masked_attention_logits", mode="sequence")
        weights = self.add("Softmax", logits, "attention_weights_3d", axis=1)
        name = "attention_weighted_encoder_context"
        columns = self.add("BatchMatMul", [self.outputs, weights], f"{name}_columns")
        names = [self.prefix + name, f"{self.prefix}{name}_old_shape"]
        return self.net.Reshape(columns, names, shape=[1, -1, self.dim])[0], weights


def apply_regular_attention(
    model: Any,
    encoder_output_dim: int,
    encoder_outputs_transposed: Any,
    weighted_encoder_outputs: Any,
    decoder_hidden_state_t: Any,
    decoder_hidden_state_dim: int,
    scope: Any,
    encoder_lengths: Any = None,
) -> tuple[Any, ...]:
    """The scores are `v · tanh(key + W hidden)`."""
    step = _Attention(model, scope, encoder_output_dim, encoder_outputs_transposed, encoder_lengths)
    query = step.query(decoder_hidden_state_t, decoder_hidden_state_dim)
    return step.additive(weighted_encoder_outputs, query)


def apply_recurrent_attention(
    model: Any,
    encoder_output_dim: int,
    encoder_outputs_transposed: Any,
    weighted_encoder_outputs: Any,
    decoder_hidden_state_t: Any,
    decoder_hidden_state_dim: int,
    attention_weighted_encoder_context_t_prev: Any,
    scope: Any,
    encoder_lengths: Any = None,
) -> tuple[Any, ...]:
    """As regular attention, with a term for the previous context."""
    step = _Attention(model, scope, encoder_output_dim, encoder_outputs_transposed, encoder_lengths)
    before = attention_weighted_encoder_context_t_prev
    terms = [
        step.projected(before, encoder_output_dim, "weighted_prev_attention_context"),
        step.query(decoder_hidden_state_t, decoder_hidden_state_dim),
    ]
    return step.additive(weighted_encoder_outputs, step.add("Add", terms, "attention_query"))


def apply_dot_attention(
    model: Any,
    encoder_output_dim: int,
    encoder_outputs_transposed: Any,
    decoder_hidden_state_t: Any,
    decoder_hidden_state_dim: int,
    scope: Any,
    encoder_lengths: Any = None,
) -> tuple[Any, ...]:
    """The scores are `output · hidden`, after a projection if the sizes differ."""
    step = _Attention(model, scope, encoder_output_dim, encoder_outputs_transposed, encoder_lengths)
    if decoder_hidden_state_dim == encoder_output_dim:
        query = step.add("Squeeze", decoder_hidden_state_t, "attention_query", dims=[0])
    else:
        query = step.query(decoder_hidden_state_t, decoder_hidden_state_dim)
    factors = [encoder_outputs_transposed, step.add("ExpandDims", query, "query_3d", dims=[2])]
    return *step.attend(step.add("BatchMatMul", factors, "attention_logits", trans_a=1)), []


def apply_soft_coverage_attention(
    model: Any,
    encoder_output_dim: int,
    encoder_outputs_transposed: Any,
    weighted_encoder_outputs: Any,
    decoder_hidden_state_t: Any,
    decoder_hidden_state_dim: int,
    scope: Any,
    encoder_lengths: Any,
    coverage_t_prev: Any,
    coverage_weights: Any,
) -> tuple[Any, ...]:
    """As regular attention, with a term for the sum of the weights so far, which it gives too."""
    step = _Attention(model, scope, encoder_output_dim, encoder_outputs_transposed, encoder_lengths)
    query = step.query(decoder_hidden_state_t, decoder_hidden_state_dim)
    keys = step.add("Add", [weighted_encoder_outputs, query], "attention_keys", broadcast=1)
    seen = step.add("Squeeze", coverage_t_prev, "coverage_t_prev_2d", dims=[0])
    factors = [coverage_weights, step.add("Transpose", seen, "coverage_t_prev_transposed")]
    scaled = step.add("Mul", factors, "scaled_coverage_weights", broadcast=1, axis=0)
    context, weights, blobs = step.additive(keys, scaled)
    terms = [coverage_t_prev, step.add("Squeeze", weights, "attention_weights_2d", dims=[2])]
    return context, weights, blobs, step.add("Add", terms, "coverage_t", broadcast=1)
