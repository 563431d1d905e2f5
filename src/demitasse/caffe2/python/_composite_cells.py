"""Cells that are made of other cells."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from demitasse.caffe2.building.scopes import NameScope
from demitasse.caffe2.proto.caffe2_pb2 import TensorProto
from demitasse.caffe2.python import attention, brew
from demitasse.caffe2.python._cells import LSTMCell, MILSTMCell, RNNCell, resolved, within
from demitasse.caffe2.python.attention import AttentionType
from demitasse.caffe2.python.modeling.parameter_sharing import ParameterSharing
from demitasse.errors import BadValue


class DropoutCell(RNNCell):
    """Dropout on another cell's output. Its states are left alone."""

    def __init__(
        self,
        internal_cell: RNNCell,
        dropout_ratio: float | None = None,
        use_cudnn: bool = False,
        **kwargs: Any,
    ) -> None:
        if "is_test" not in kwargs:
            raise BadValue("DropoutCell: is_test must be given")
        self.is_test, self._numbers = kwargs.pop("is_test"), itertools.count()
        super().__init__(**{"initializer": internal_cell.initializer} | kwargs)
        self.internal_cell, self.dropout_ratio = internal_cell, dropout_ratio

    def prepare_input(self, model: Any, input_blob: Any) -> Any:
        return self.internal_cell.prepare_input(model, input_blob)

    def get_output_state_index(self) -> int:
        return self.internal_cell.get_output_state_index()

    def get_state_names(self) -> list[str]:
        return self.internal_cell.get_state_names()

    def get_output_dim(self) -> int:
        return self.internal_cell.get_output_dim()

    def _apply(self, *step: Any, **named: Any) -> Any:
        return self.internal_cell._apply(*step, **named)

    def _output_states(self) -> list[int]:
        return self.internal_cell._output_states()

    def _dropped(self, model: Any, x: Any) -> Any:
        if not self.dropout_ratio or self.forward_only:
            return x
        name = self.scope(f"{x}_with_dropout_mask{next(self._numbers)}")
        return brew.dropout(model, x, name, ratio=float(self.dropout_ratio), is_test=self.is_test)

    def _prepare_output(self, model: Any, states: Any) -> Any:
        return self._dropped(model, self.internal_cell._prepare_output(model, states))

    def _prepare_output_sequence(self, model: Any, state_outputs: Any) -> Any:
        output = self.internal_cell._prepare_output_sequence(model, state_outputs)
        return self._dropped(model, output)


class MultiRNNCellInitializer:
    def __init__(self, cells: Sequence[RNNCell]) -> None:
        self.cells = cells

    def create_states(self, model: Any) -> list[Any]:
        states: list[Any] = []
        for number, cell in enumerate(self.cells):
            with NameScope(f"layer_{number}"):
                states += cell._initial(model, None)
        return states


class MultiRNNCell(RNNCell):
    """A stack. Each of `residual_output_layers` adds its input to its output."""

    def __init__(
        self,
        cells: Sequence[RNNCell],
        residual_output_layers: Iterable[int] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if not cells:
            raise BadValue("a stack needs at least one cell")
        self.cells, self.residual_output_layers = cells, list(residual_output_layers or ())
        self.initializer = self.initializer or MultiRNNCellInitializer(cells)
        self._starts = [0, *itertools.accumulate(len(cell.get_state_names()) for cell in cells)]
        plain = set(range(len(cells))) - set(self.residual_output_layers)
        #: The layers whose outputs add up to the stack's, and the numbers of those states.
        self.output_connected_layers = list(range(max(plain, default=0), len(cells)))
        self.output_indices = [
            self._starts[n] + cells[n].get_output_state_index()
            for n in self.output_connected_layers
        ]

    @contextmanager
    def layer_scoper(self, layer_id: int) -> Iterator[None]:
        with within(self.name), NameScope(f"layer_{layer_id}"):
            yield

    def _of_layer(self, number: int, states: Any, each: int = 1) -> Any:
        return states[each * self._starts[number] : each * self._starts[number + 1]]

    def prepare_input(self, model: Any, input_blob: Any) -> Any:
        with within(self.name):
            return self.cells[0].prepare_input(model, input_blob)

    def get_state_names(self) -> list[str]:
        layers = enumerate(self.cells)
        return [self.scope(f"layer_{n}/{x}") for n, cell in layers for x in cell.get_state_names()]

    def get_output_state_index(self) -> int:
        return self._starts[-2] + self.cells[-1].get_output_state_index()

    def get_output_dim(self) -> int:
        return self.cells[-1].get_output_dim()

    def _apply(
        self,
        model: Any,
        input_t: Any,
        seq_lengths: Any,
        states: Any,
        timestep: Any,
        extra_inputs: Any = None,
    ) -> Any:
        results: list[Any] = []
        for number, cell in enumerate(self.cells):
            with self.layer_scoper(number):
                row = cell.prepare_input(model, input_t) if number else input_t
                own, extra = self._of_layer(number, states), None if number else extra_inputs
                results += (own := cell._apply(model, row, seq_lengths, own, timestep, extra))
                if number + 1 < len(self.cells):
                    output = cell._prepare_output(model, own)
                    if number and number in self.residual_output_layers:
                        output = model.net.Sum([output, input_t], "residual_output")
                    input_t = output
        return results

    def _output_states(self) -> list[int]:
        layers = self.output_connected_layers
        return [self._starts[n] + state for n in layers for state in self.cells[n]._output_states()]

    def _sum(self, model: Any, outputs: list[Any], name: str) -> Any:
        return model.net.Sum(outputs, self.scope(name)) if outputs[1:] else outputs[0]

    def _prepare_output(self, model: Any, states: Any) -> Any:
        outputs = [
            self.cells[n]._prepare_output(model, self._of_layer(n, states))
            for n in self.output_connected_layers
        ]
        return self._sum(model, outputs, "residual_output")

    def _prepare_output_sequence(self, model: Any, state_outputs: Any) -> Any:
        outputs = [
            self.cells[n]._prepare_output_sequence(model, self._of_layer(n, state_outputs, 2))
            for n in self.output_connected_layers
        ]
        return self._sum(model, outputs, "residual_output_sequence")


class AttentionCell(RNNCell):
    """A decoder cell that is fed the last context. The output is its own beside the new context."""

    def __init__(
        self,
        encoder_output_dim: int,
        encoder_outputs: Any,
        encoder_lengths: Any,
        decoder_cell: RNNCell,
        decoder_state_dim: int,
        attention_type: int,
        weighted_encoder_outputs: Any,
        attention_memory_optimization: bool,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if attention_type not in range(4):
            raise BadValue(f"attention_type is {attention_type!r}, which is no AttentionType")
        self.encoder_output_dim, self.encoder_outputs = encoder_output_dim, encoder_outputs
        self.encoder_lengths, self.attention_type = encoder_lengths, attention_type
        self.decoder_cell, self.decoder_state_dim = decoder_cell, decoder_state_dim
        self.weighted_encoder_outputs = weighted_encoder_outputs
        self.encoder_outputs_transposed: Any = None
        self.coverage_weights: Any = None
        self.attention_weights_3d: Any = None
        self._has_coverage = attention_type == AttentionType.SoftCoverage
        self._count = len(decoder_cell.get_state_names())

    def _projection(self, model: Any, name: str) -> Any:
        size = self.encoder_output_dim
        return brew.fc(model, self.encoder_outputs, self.scope(name), size, size, axis=2)

    def build_initial_coverage(self, model: Any) -> Any:
        """Zeros, one for each step of the encoder."""
        self.coverage_weights = self.coverage_weights or self._projection(model, "coverage_weights")
        length = model.net.Slice(model.net.Shape(self.encoder_outputs), starts=[0], ends=[1])
        name = self.scope("initial_coverage")
        return model.net.ConstantFill(length, name, value=0.0, input_as_shape=1)

    def prepare_input(self, model: Any, input_blob: Any) -> Any:
        if self.encoder_outputs_transposed is None:
            self.encoder_outputs_transposed = model.net.Transpose(
                self.encoder_outputs, self.scope("encoder_outputs_transposed"), axes=[1, 2, 0]
            )
        if self.weighted_encoder_outputs is None and self.attention_type != AttentionType.Dot:
            self.weighted_encoder_outputs = self._projection(model, "weighted_encoder_outputs")
        if self._has_coverage and self.coverage_weights is None:
            self.coverage_weights = self._projection(model, "coverage_weights")
        return self.decoder_cell.prepare_input(model, input_blob)

    def _apply(
        self,
        model: Any,
        input_t: Any,
        seq_lengths: Any,
        states: Any,
        timestep: Any,
        extra_inputs: Any = None,
    ) -> Any:
        if extra_inputs:
            raise BadValue("an attention cell takes no extra inputs")
        cell, own, (context, *coverage) = (
            self.decoder_cell,
            states[: self._count],
            states[self._count :],
        )
        extra = [(context, self.encoder_output_dim)]
        results = list(cell._apply(model, input_t, seq_lengths, own, timestep, extra))
        self.hidden_t_intermediate = cell._prepare_output(model, results)
        encoder = model, self.encoder_output_dim, self.encoder_outputs_transposed
        hidden = self.hidden_t_intermediate, self.decoder_state_dim
        keys, rest = self.weighted_encoder_outputs, (self.name, self.encoder_lengths)
        match self.attention_type:
            case AttentionType.Regular:
                found = attention.apply_regular_attention(*encoder, keys, *hidden, *rest)
            case AttentionType.Recurrent:
                found = attention.apply_recurrent_attention(*encoder, keys, *hidden, context, *rest)
            case AttentionType.Dot:
                found = attention.apply_dot_attention(*encoder, *hidden, *rest)
            case _:
                found = attention.apply_soft_coverage_attention(
                    *encoder, keys, *hidden, *rest, coverage[0], self.coverage_weights
                )
        context, self.attention_weights_3d, _, *coverage = found
        place = cell.get_output_state_index()
        results[place] = model.net.Copy(results[place], self.scope("hidden_t_external"))
        return [*results, context, *coverage]

    def get_attention_weights(self) -> Any:
        return self.attention_weights_3d

    def get_state_names(self) -> list[str]:
        names = list(self.decoder_cell.get_state_names())
        names[self.get_output_state_index()] = self.scope("hidden_t_external")
        more = ["attention_weighted_encoder_context_t", *["coverage_t"] * self._has_coverage]
        return [*names, *map(self.scope, more)]

    def get_output_dim(self) -> int:
        return self.decoder_state_dim + self.encoder_output_dim

    def get_output_state_index(self) -> int:
        return self.decoder_cell.get_output_state_index()

    def _output_states(self) -> list[int]:
        return [*self.decoder_cell._output_states(), self._count]

    def _beside(self, model: Any, output: Any, context: Any) -> Any:
        with within(self.name):
            return brew.concat(model, [output, context], "states_and_context_combination", axis=2)

    def _prepare_output(self, model: Any, states: Any) -> Any:
        return self._beside(model, self.hidden_t_intermediate, states[self._count])

    def _prepare_output_sequence(self, model: Any, state_outputs: Any) -> Any:
        output = self.decoder_cell._prepare_output_sequence(model, state_outputs[: 2 * self._count])
        return self._beside(model, output, state_outputs[2 * self._count])


class LSTMWithAttentionCell(AttentionCell):
    _decoder: type[LSTMCell] = LSTMCell

    def __init__(
        self,
        encoder_output_dim: int,
        encoder_outputs: Any,
        encoder_lengths: Any,
        decoder_input_dim: int,
        decoder_state_dim: int,
        name: str,
        attention_type: int,
        weighted_encoder_outputs: Any,
        forget_bias: float,
        lstm_memory_optimization: bool,
        attention_memory_optimization: bool,
        forward_only: bool = False,
    ) -> None:
        sizes = decoder_input_dim, decoder_state_dim
        super().__init__(
            encoder_output_dim,
            encoder_outputs,
            encoder_lengths,
            self._decoder(*sizes, forget_bias, lstm_memory_optimization, name=f"{name}/decoder"),
            decoder_state_dim,
            attention_type,
            weighted_encoder_outputs,
            attention_memory_optimization,
            name=name,
            forward_only=forward_only,
        )


class MILSTMWithAttentionCell(LSTMWithAttentionCell):
    """It takes no `encoder_lengths`."""

    _decoder = MILSTMCell

    def __init__(
        self, encoder_output_dim: int, encoder_outputs: Any, *args: Any, **kwargs: Any
    ) -> None:
        super().__init__(encoder_output_dim, encoder_outputs, None, *args, **kwargs)


class UnrolledCell(RNNCell):
    """`T` copies of a cell's step in the net itself, with shared parameters."""

    def __init__(self, cell: RNNCell, T: int) -> None:
        super().__init__(cell.name, cell.forward_only, cell.initializer)
        self.cell, self.T = cell, T

    def apply_over_sequence(
        self,
        model: Any,
        inputs: Any,
        seq_lengths: Any = None,
        initial_states: Sequence[Any] | None = None,
        outputs_with_grads: Iterable[int] | None = None,
    ) -> tuple[Any, Any]:
        states, net, history = self._initial(model, initial_states), model.net, []
        sequence, seq_lengths = (
            self.cell.prepare_input(model, resolved(inputs)),
            resolved(seq_lengths),
        )
        rows = [net.NextBlob(f"{sequence}_timestep_{time}") for time in range(self.T)]
        net.Split(sequence, rows, axis=0)
        if initial_states is None:  # Those that are learnt have no axes for time and batch.
            sizes = net.Shape(rows[0], axes=[0, 1])
            zeros = net.ConstantFill(sizes, value=0.0, input_as_shape=1, extra_shape=[1])
            states = [net.Add([state, net.StopGradient(zeros)]) for state in states]
        for time, row in enumerate(rows):
            with ParameterSharing({f"timestep_{time}": ""}), NameScope(f"timestep_{time}"):
                clock = model.param_init_net.ConstantFill(
                    [], "timestep", value=time, shape=[1], dtype=TensorProto.INT32
                )
                history.append(
                    states := self.cell._apply(model, row, seq_lengths, states, clock, None)
                )
        outputs = []
        for values in zip(*history, strict=True):
            names = [values[0] + "_concat", values[0] + "_concat_info"]
            outputs += [net.Concat(list(values), names, axis=0)[0], values[-1]]
        for state in states:  # A step's gradient needs that of each new state.
            net.ZeroGradient(state, [])
        return self.cell._prepare_output_sequence(model, outputs), outputs
