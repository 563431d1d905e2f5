"""`RNNCell`, and the cells that make one layer."""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, ClassVar

from demitasse.caffe2.building.references import BlobReference, ScopedName
from demitasse.caffe2.building.scopes import NameScope
from demitasse.caffe2.python import brew
from demitasse.caffe2.python.model_helper import ModelHelper
from demitasse.caffe2.python.modeling.initializers import Initializer
from demitasse.caffe2.python.recurrent import recurrent_net
from demitasse.errors import BadValue


def within(name: str | None) -> AbstractContextManager[Any]:
    return nullcontext() if name is None else NameScope(name)


def resolved(blob: Any) -> Any:
    """A name as it is meant in the current scope, before a cell enters scopes of its own."""
    return BlobReference(ScopedName(blob)) if isinstance(blob, str) else blob


def _constant(model: Any, name: str, size: int, value: float) -> Any:
    return model.create_param(name, [size], Initializer("ConstantFill", value=value))


class RNNCell:
    """A subclass gives `get_state_names_override` and `apply_override`, which adds one step.

    That runs in the name scope of the cell, and need not take `extra_inputs`.
    """

    def __init__(
        self, name: str | None = None, forward_only: bool = False, initializer: Any = None
    ) -> None:
        self.name, self.forward_only, self.initializer = name, forward_only, initializer
        self.recompute_blobs: list[Any] = []

    def scope(self, name: str) -> str:
        return name if self.name is None else f"{self.name}/{name}"

    def apply_over_sequence(
        self,
        model: Any,
        inputs: Any,
        seq_lengths: Any = None,
        initial_states: Sequence[Any] | None = None,
        outputs_with_grads: Iterable[int] | None = None,
    ) -> tuple[Any, Any]:
        """The output at all steps; and for each state, its value at all steps and at the last.

        `outputs_with_grads` counts the latter, as for `recurrent_net`. By default it has those that
        the output is made of.
        """
        initial_states = self._initial(model, initial_states)
        sequence = self.prepare_input(model, resolved(inputs))
        step = ModelHelper(self.name, init_params=model.init_params, param_model=model)
        row, timestep = step.net.AddScopedExternalInputs("input_t", "timestep")
        priors = [step.net.AddScopedExternalInputs(f"{x}_prev") for x in self.get_state_names()]
        if len(priors) != len(initial_states):
            raise BadValue(
                f"there are {len(priors)} states, but {len(initial_states)} first values"
            )
        states = self._apply(step, row, resolved(seq_lengths), priors, timestep, None)
        step.net.AddExternalOutput(
            *(x for x in dict.fromkeys(states) if x not in step.net.external_outputs)
        )
        if outputs_with_grads is None:
            outputs_with_grads = [2 * number for number in self._output_states()]
        results = recurrent_net(
            model.net,
            step.net,
            [(row, sequence)],
            list(zip(priors, initial_states, strict=True)),
            dict(zip(priors, states, strict=True)),
            timestep,
            self.name,
            outputs_with_grads,
            forward_only=self.forward_only,
        )
        return self._prepare_output_sequence(model, results), results

    def _initial(self, model: Any, given: Sequence[Any] | None) -> Sequence[Any]:
        if given is not None:
            return list(map(resolved, given))
        if self.initializer is None:
            raise BadValue("the cell has no initializer, so initial_states must be given")
        with within(self.name):
            return list(self.initializer.create_states(model))

    def apply(
        self, model: Any, input_t: Any, seq_lengths: Any, states: Any, timestep: Any
    ) -> tuple[Any, Any]:
        """One step, as a decoder takes it: the output and the new states."""
        row, states = self.prepare_input(model, resolved(input_t)), list(map(resolved, states))
        states = self._apply(model, row, resolved(seq_lengths), states, resolved(timestep), None)
        return self._prepare_output(model, states), states

    def _apply(
        self,
        model: Any,
        input_t: Any,
        seq_lengths: Any,
        states: Any,
        timestep: Any,
        extra_inputs: Any = None,
    ) -> Any:
        """A cell of one's own may call this on another, with names from its own scope."""
        row, lengths, time, *priors = map(resolved, [input_t, seq_lengths, timestep, *states])
        extra_inputs = extra_inputs and [(resolved(x), size) for x, size in extra_inputs]
        takes_extra = "extra_inputs" in inspect.signature(self.apply_override).parameters
        extra = {"extra_inputs": extra_inputs} if takes_extra else {}
        with within(self.name):
            return self.apply_override(model, row, lengths, priors, time, **extra)

    def apply_override(
        self,
        model: Any,
        input_t: Any,
        seq_lengths: Any,
        states: Any,
        timestep: Any,
        extra_inputs: Any = None,
    ) -> Any:
        """The new states. `extra_inputs` pairs blobs with their sizes."""
        raise NotImplementedError("a cell must define apply_override")

    def prepare_input(self, model: Any, input_blob: Any) -> Any:
        """The work that can be done on all steps at once."""
        return input_blob

    def get_output_state_index(self) -> int:
        return 0

    def get_state_names(self) -> list[str]:
        return list(map(self.scope, self.get_state_names_override()))

    def get_state_names_override(self) -> list[str]:
        raise NotImplementedError("a cell must define get_state_names_override")

    def get_output_dim(self) -> int:
        raise NotImplementedError("this cell does not define get_output_dim")

    def _output_states(self) -> list[int]:
        """The numbers of the states that the output is made of."""
        return [self.get_output_state_index()]

    def _prepare_output(self, model: Any, states: Any) -> Any:
        return states[self.get_output_state_index()]

    def _prepare_output_sequence(self, model: Any, state_outputs: Any) -> Any:
        return state_outputs[2 * self.get_output_state_index()]


class LSTMInitializer:
    """First states that are learnt, and start as zeros."""

    def __init__(self, hidden_size: int) -> None:
        self.hidden_size = hidden_size

    def create_states(self, model: Any) -> list[Any]:
        names = "initial_hidden_state", "initial_cell_state"
        return [_constant(model, name, self.hidden_size, 0.0) for name in names]


class _Layer(RNNCell):
    """Its input goes through an `FC` to a block for each gate."""

    _gates: ClassVar[int] = 1

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        forget_bias: float,
        memory_optimization: bool,
        drop_states: bool = False,
        initializer: Any = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(initializer=initializer, **kwargs)
        self.input_size, self.hidden_size = input_size, hidden_size
        self.gates_size, self.forget_bias = self._gates * hidden_size, float(forget_bias)
        self.memory_optimization, self.drop_states = memory_optimization, drop_states

    def _fc(self, model: Any, x: Any, name: str, size: int, width: int | None = None) -> Any:
        return brew.fc(model, x, name, size, width or self.gates_size, axis=2)

    def _recurrent(self, model: Any, hidden: Any, extra_inputs: Any, name: str) -> Any:
        size = self.hidden_size + sum(size for _, size in extra_inputs or ())
        if extra_inputs:
            parts = [hidden, *(blob for blob, _ in extra_inputs)]
            hidden = brew.concat(model, parts, "gates_concatenated_input_t", axis=2)
        return self._fc(model, hidden, name, size)

    def _unit(self, unit: Any, inputs: Any, lengths: Any, timestep: Any, names: Any) -> Any:
        return unit(
            [*inputs, *([] if lengths is None else [lengths]), timestep],
            list(names),
            forget_bias=self.forget_bias,
            drop_states=self.drop_states,
            sequence_lengths=lengths is not None,
        )

    def prepare_input(self, model: Any, input_blob: Any) -> Any:
        return self._fc(model, input_blob, self.scope("i2h"), self.input_size)

    def get_input_params(self) -> dict[str, str]:
        return {"weights": self.scope("i2h_w"), "biases": self.scope("i2h_b")}

    def get_recurrent_params(self) -> dict[str, str]:
        return {"weights": self.scope("gates_t_w"), "biases": self.scope("gates_t_b")}

    def get_state_names_override(self) -> list[str]:
        return ["hidden_t"]

    def get_output_dim(self) -> int:
        return self.hidden_size


class BasicRNNCell(_Layer):
    def __init__(self, *args: Any, activation: str | None = None, **kwargs: Any) -> None:
        super().__init__(*args[:6], **kwargs)
        if (activation := args[6] if args[6:] else activation) not in ("relu", "tanh"):
            raise BadValue(f"activation is {activation!r}, but must be relu or tanh")
        self.activation = str(activation)

    def apply_override(
        self,
        model: Any,
        input_t: Any,
        seq_lengths: Any,
        states: Any,
        timestep: Any,
        extra_inputs: Any = None,
    ) -> Any:
        gates = self._recurrent(model, states[0], extra_inputs, "gates_t")
        gates = model.net.Sum([gates, input_t], gates)
        activate = getattr(model.net, self.activation.title())
        if seq_lengths is None:
            return (activate(gates, "hidden_t"),)

        def masked(x: Any, compare: Any, name: str, output: str) -> Any:
            mask = compare([seq_lengths, timestep], f"{name}_b", broadcast=1)
            mask = model.net.Cast(mask, name, to="float")
            factors = [x, model.net.StopGradient(mask, mask)]
            return model.net.Mul(factors, output, broadcast=1, axis=1)

        hidden = activate(gates, "activation_t")
        if self.drop_states:
            return (masked(hidden, model.net.GT, "valid", "hidden_t"),)
        terms = [
            masked(hidden, model.net.GT, "valid", "new_t"),
            masked(states[0], model.net.LE, "invalid", "old_t"),
        ]
        return (model.net.Add(terms, "hidden_t"),)


class LSTMCell(_Layer):
    _gates, _is_normalized = 4, False
    _outputs: ClassVar[tuple[str, str]] = "hidden_state", "cell_state"

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.initializer = self.initializer or LSTMInitializer(self.hidden_size)

    def _gates_of(self, model: Any, input_t: Any, hidden: Any, extra_inputs: Any) -> Any:
        gates = self._recurrent(model, hidden, extra_inputs, "gates_t")
        return model.net.Sum([gates, input_t], gates)

    def apply_override(
        self,
        model: Any,
        input_t: Any,
        seq_lengths: Any,
        states: Any,
        timestep: Any,
        extra_inputs: Any = None,
    ) -> Any:
        gates = self._gates_of(model, input_t, states[0], extra_inputs)
        if self._is_normalized:
            gates = brew.layer_norm(model, gates, "gates_t_norm", self.gates_size, axis=-1)[0]
        return self._unit(
            model.net.LSTMUnit, [*states, gates], seq_lengths, timestep, self._outputs
        )

    def get_state_names_override(self) -> list[str]:
        return ["hidden_t", "cell_t"]


class LayerNormLSTMCell(LSTMCell):
    _is_normalized, _outputs = True, ("hidden_t", "cell_t")


class MILSTMCell(LSTMCell):
    """Multiplicative integration: the gates are `alpha x h + beta1 h + beta2 x + b`."""

    _outputs = "hidden_t_intermediate", "cell_t"

    def _gates_of(self, model: Any, input_t: Any, hidden: Any, extra_inputs: Any) -> Any:
        h = self._recurrent(model, hidden, extra_inputs, "prev_t")
        starts = {"alpha": 1.0, "beta1": 1.0, "beta2": 1.0, "b": 0.0}
        params = [_constant(model, k, self.gates_size, v) for k, v in starts.items()]
        factor = model.net.ElementwiseLinear([input_t, *params[:2]], "factor_t", axis=2)
        product = model.net.Mul([factor, h], "product_t")
        offset = model.net.ElementwiseLinear([input_t, *params[2:]], "offset_t", axis=2)
        return model.net.Sum([product, offset], "gates_t")


class LayerNormMILSTMCell(MILSTMCell):
    _is_normalized = True


class GRUCell(_Layer):
    """With `linear_before_reset`, the reset gate scales the state after its `FC`, not before."""

    _gates = 3

    def __init__(self, *args: Any, linear_before_reset: bool = False, **kwargs: Any) -> None:
        super().__init__(*args[:5], **kwargs)
        self.linear_before_reset = args[5] if args[5:] else linear_before_reset

    def apply_override(
        self,
        model: Any,
        input_t: Any,
        seq_lengths: Any,
        states: Any,
        timestep: Any,
        extra_inputs: Any = None,
    ) -> Any:
        if extra_inputs:
            raise BadValue("a GRU cell takes no extra inputs")
        (hidden,), size, names = states, self.hidden_size, ("reset", "update", "output")
        rows = model.net.Split(input_t, [f"input_t_{name}" for name in names], axis=2)

        def through(x: Any, name: str) -> Any:
            return self._fc(model, x, f"{name}_gate_t", size, size)

        gates = [through(hidden, name) for name in names[:2]]
        gates = [model.net.Sum([gate, row], gate) for gate, row in zip(gates, rows, strict=False)]
        reset = model.net.Sigmoid(gates[0], "reset_gate_t_sigmoid")
        if self.linear_before_reset:
            last = model.net.Mul([reset, through(hidden, "output")], "output_gate_t_mul")
        else:
            last = through(model.net.Mul([reset, hidden], "reset_hidden_t"), "output")
        gates.append(model.net.Sum([last, rows[2]], "output_gate_t_summed"))
        joined = brew.concat(model, gates, "gates_t", axis=2)
        return (
            self._unit(model.net.GRUUnit, [hidden, joined], seq_lengths, timestep, ["hidden_t"]),
        )
