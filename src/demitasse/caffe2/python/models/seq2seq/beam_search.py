"""`caffe2.python.models.seq2seq.beam_search`: decoding, as one `RecurrentNetwork`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from demitasse.caffe2.building.references import BlobReference, ScopedName, references
from demitasse.caffe2.proto.caffe2_pb2 import TensorProto
from demitasse.caffe2.python.models.seq2seq.seq2seq_model_helper import Seq2SeqModelHelper
from demitasse.caffe2.python.models.seq2seq.seq2seq_util import GO_ID
from demitasse.caffe2.python.recurrent import columns
from demitasse.caffe2.runtime import subnets
from demitasse.ir.arguments import integer

__all__ = ["BeamSearchForwardOnly"]

#: Added to a score, it puts that below all others.
_OUT = -1e30
#: The states that the search keeps for itself.
_RECORDS = "tokens", "hypo", "scores", "attention"


class BeamSearchForwardOnly:
    """Add one step of a decoder to `get_step_model()`, and then call `apply`.

    The step's batch is the beam. A hypothesis that goes on after `eos_token_id` has
    `post_eos_penalty` added to its score.
    """

    class LinkConfig(NamedTuple):
        """A blob of the step, which is `window` rows of a state from `offset` after the time."""

        blob: Any
        offset: int
        window: int

    class StateConfig(NamedTuple):
        initial_value: Any
        state_prev_link: Any
        state_link: Any

    def __init__(
        self,
        beam_size: int,
        model: Any,
        eos_token_id: int,
        go_token_id: int = GO_ID,
        post_eos_penalty: float | None = None,
    ) -> None:
        self.beam_size, self.model = integer(beam_size, "beam_size", 1), model
        self.eos_token_id, self.go_token_id = eos_token_id, go_token_id
        self.post_eos_penalty = post_eos_penalty
        self.step_model = Seq2SeqModelHelper(name="step_model", param_model=model)
        step = self.step_model.net
        self.timestep = step.AddExternalInput("timestep")
        self._before = {name: step.AddExternalInput(f"{name}_t_prev") for name in _RECORDS}
        tokens = step.Cast(self._before["tokens"], to=TensorProto.INT32)
        self._tokens = self._shaped(tokens, 1, -1)

    def get_step_model(self) -> Any:
        return self.step_model

    def get_previous_tokens(self) -> Any:
        """Of shape `[1, beam_size]`."""
        return self._tokens

    def get_timestep(self) -> Any:
        return self.timestep

    def _shaped(self, x: Any, *shape: int) -> Any:
        return self.step_model.net.Reshape(x, 2, shape=shape)[0]

    def _constant(self, values: Sequence[Any], dtype: str = "float32") -> Any:
        return self.model.param_init_net.Const(values, dtype=dtype)

    def _candidates(self, log_probs: Any, word_rewards: Any, vocabulary: Any) -> tuple[Any, Any]:
        """The scores and the tokens of the likeliest words after each hypothesis."""
        step, size = self.step_model.net, self.beam_size

        def equal(x: Any, number: int) -> Any:
            return step.Cast(step.EQ([x, self._constant([number], "int32")]), to=TensorProto.FLOAT)

        # At the start all hypotheses are the same, so one stands for them.
        is_first = equal(self.timestep, 0)
        repeats = step.Mul([is_first, self._constant([0.0] + [_OUT] * (size - 1))])
        so_far = step.Add([self._shaped(self._before["scores"], size), repeats])
        if self.post_eos_penalty is not None:
            has_ended = equal(self._shaped(self._tokens, size), self.eos_token_id)
            counts = step.Mul([has_ended, step.Sub([self._constant([1.0]), is_first])])
            so_far = step.Add([so_far, step.Scale(counts, scale=float(self.post_eos_penalty))])
        scores, tokens = step.TopK(self._shaped(log_probs, size, -1), 2, k=size)
        if vocabulary is not None:
            tokens = step.Gather([vocabulary, tokens])
        scores = step.Add([scores, so_far], broadcast=1, axis=0)
        if word_rewards is not None:
            scores = step.Add([scores, step.Gather([word_rewards, tokens])])
        return scores, tokens

    def _first_records(self, inputs: Any, go_token_id: Any) -> dict[str, Any]:
        net, zero = self.model.net, self._constant([0.0])
        go = self._constant([self.go_token_id]) if go_token_id is None else go_token_id
        tokens = net.Cast(go, to=TensorProto.FLOAT)
        unattended = net.ConstantFill(net.FlattenToVec(inputs), value=0.0, dtype=TensorProto.FLOAT)
        return {"tokens": tokens, "hypo": zero, "scores": zero, "attention": unattended}

    def apply(
        self,
        inputs: Any,
        length: Any,
        log_probs: Any,
        attentions: Any,
        state_configs: Sequence[StateConfig],
        data_dependencies: Sequence[Any],
        word_rewards: Any = None,
        possible_translation_tokens: Any = None,
        go_token_id: Any = None,
    ) -> tuple[Any, ...]:
        """Add a search of `length` steps, for the one sentence `inputs`.

        Gives the tokens, the place of each one's parent in the step before, the scores and the
        attention weights. Each has shape `[length + 1, beam_size, ...]`, and starts before the
        first step. `possible_translation_tokens` has the token of each column of `log_probs`.
        """
        step, net, size = self.step_model.net, self.model.net, self.beam_size
        scores, tokens = self._candidates(log_probs, word_rewards, possible_translation_tokens)
        best, places = step.TopK(self._shaped(scores, 1, -1), 2, k=size)
        parents = step.Div([places, self._constant([size], "int64")])

        def inherited(x: Any) -> Any:
            return step.Gather([self._shaped(x, size, -1), parents])

        chosen = step.Gather([step.FlattenToVec(tokens), places])
        after = {
            "tokens": step.Cast(chosen, to=TensorProto.FLOAT),
            "hypo": step.Cast(parents, to=TensorProto.FLOAT),
            "scores": best,
            "attention": inherited(attentions),
        }
        firsts, link = self._first_records(inputs, go_token_id), self.LinkConfig
        states = [(firsts[x], link(self._before[x], 0, 1), link(after[x], 1, 1)) for x in _RECORDS]
        states += [
            (first, before, link(inherited(made.blob), made.offset, made.window))
            for first, before, made in state_configs
        ]
        buffers = [f"{before.blob}_states" for _, before, _ in states]
        links = [
            (str(each.blob), buffer, each.offset, each.window)
            for buffer, (_, *pair) in zip(buffers, states, strict=True)
            for each in pair
        ]
        own = {str(self.timestep), *(name for name, *_ in links)}
        shared = [BlobReference(x) for x in subnets.boundary(step.Proto().op)[0] if x not in own]
        clock = net.ConstantFill(length, value=0.0, input_as_shape=1, extra_shape=[size, 1])
        aliases = [(buffers[n], ScopedName(f"{x}_t_all"), 0) for n, x in enumerate(_RECORDS)]
        found = net.RecurrentNetwork(
            [clock, *(first for first, _, _ in states), *references(data_dependencies), *shared],
            [*(BlobReference(name) for _, name, _ in aliases), "step_workspaces"],
            step_net=step.Proto(),
            timestep=str(self.timestep),
            recurrent_states=buffers,
            initial_recurrent_state_ids=range(1, len(states) + 1),
            **columns("link_", "internal external offset window", links),
            **columns("alias_", "src dst offset", aliases),
        )
        return (
            net.Cast(found[0], "output_token_beam_list", to=TensorProto.INT32),
            net.Cast(found[1], "output_prev_index_beam_list", to=TensorProto.INT32),
            net.Copy(found[2], "output_score_beam_list"),
            net.Copy(found[3], "output_attention_weights_beam_list"),
        )
