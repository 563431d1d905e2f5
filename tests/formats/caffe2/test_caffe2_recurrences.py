"""Cells of one's own, and step nets that alias, pass on or overwrite their states."""

import numpy as np
import pytest
from caffe2.python import brew, core, gru_cell, model_helper, recurrent, rnn_cell, workspace
from caffe2.python.gradient_checker import NetGradientChecker


def floats(*shape):
    return np.random.default_rng(sum(shape)).uniform(-1, 1, shape).astype(np.float32)


def names(blobs):
    return list(map(str, blobs))


def lstm(name):
    return rnn_cell.LSTMCell(3, 3, 0.0, False, name=name)


def initialized(model):
    model.param_init_net.set_rand_seed(0)
    workspace.RunNetOnce(model.param_init_net)


class Plain(rnn_cell.RNNCell):
    def apply_override(self, model, input_t, seq_lengths, states, timestep):
        total = model.net.Sum([brew.fc(model, states[0], "fc", 3, 3, axis=2), input_t], "total")
        return [model.net.Tanh(total, "h")]

    def get_state_names_override(self):
        return ["h"]


def test_two_cells_of_ones_own_have_their_own_scopes():
    model = model_helper.ModelHelper()
    outputs = [Plain(x).apply_over_sequence(model, "x", None, ["first"])[0] for x in ("fw", "bw")]
    assert names(outputs) == ["fw/h_all", "bw/h_all"]
    assert names(model.params) == ["fw/fc_w", "fw/fc_b", "bw/fc_w", "bw/fc_b"]
    initialized(model)
    given = {"x": floats(3, 2, 3), "first": floats(1, 2, 3)}
    NetGradientChecker.Check(model.net, outputs, given, "x", step_size=1e-2, threshold=1e-3)


def test_a_cell_of_ones_own_is_scoped_in_a_stack_and_in_a_single_step():
    model = model_helper.ModelHelper()
    stack = rnn_cell.MultiRNNCell([Plain("a"), Plain("b")], name="stack")
    assert stack.apply_over_sequence(model, "x", None, ["p", "q"])[0] == "stack/layer_1/b/h_all"
    assert Plain("one").apply(model, "x", None, ["p"], "time")[0] == "one/h"
    assert names(model.params[::2]) == ["stack/layer_0/a/fc_w", "stack/layer_1/b/fc_w", "one/fc_w"]


def test_a_subclass_of_a_built_in_cell_has_one_prefix_and_gets_extra_inputs():
    class Wider(rnn_cell.LSTMCell):
        def apply_override(self, model, input_t, *rest, extra_inputs=None):
            self.sizes = [size for _, size in extra_inputs]
            input_t = brew.fc(model, input_t, "mine", 12, 12, axis=2)
            return super().apply_override(model, input_t, *rest, extra_inputs)

    model, cell = model_helper.ModelHelper(), Wider(3, 3, 0.0, False, name="fw")
    attending(cell).apply_over_sequence(model, "x", None, ["h", "c", "context"])
    assert [x for x in names(model.params) if x.startswith("fw") and x.endswith("_w")] == [
        "fw/i2h_w",
        "fw/mine_w",
        "fw/gates_t_w",
    ]
    assert cell.sizes == [3]


def test_names_given_to_an_inner_cell_keep_the_scope_of_the_outer():
    class Outer(Plain):
        def apply_override(self, model, input_t, seq_lengths, states, timestep):
            model.net.Sqr(input_t, "row")
            model.net.Sqr(states[0], "state")
            return Plain("inner")._apply(model, "row", None, ["state"], timestep)

    model = model_helper.ModelHelper()
    assert Outer("outer").apply(model, "x", None, ["p"], "time")[0] == "outer/inner/h"
    fc, total = model.net.Proto().op[2:4]
    assert (fc.input[0], total.input[1]) == ("outer/state", "outer/row")


def attending(cell):
    encoded = core.BlobReference("encoded")
    return rnn_cell.AttentionCell(3, encoded, None, cell, 3, 0, None, False, name="attention")


def residual():
    return rnn_cell.MultiRNNCell([lstm(f"cell{n}") for n in range(3)], [1, 2], name="stack")


def test_a_frozen_bias_is_saved_with_the_model_but_not_trained():
    model = model_helper.ModelHelper()
    brew.fc(model, "x", "y", 2, 2, freeze_bias=True)
    assert (names(model.params), names(model.biases)) == (["y_w"], ["y_b"])
    attending(lstm("decoder")).apply_over_sequence(model, "x", None, ["h", "c", "context"])
    assert names(model.GetComputedParams()) == ["y_b", "attention/attention_logits_b"]
    assert set(model.GetAllParams()) - set(model.params) == set(model.GetComputedParams())


@pytest.mark.parametrize(
    "make",
    [
        residual,
        lambda: attending(lstm("decoder")),
        lambda: attending(residual()),
        lambda: rnn_cell.DropoutCell(residual(), 0.0, is_test=False),
        lambda: rnn_cell.MultiRNNCell([lstm("low"), attending(lstm("high"))]),
    ],
    ids=["residual", "attention", "both", "dropout", "nested"],
)
@pytest.mark.parametrize("is_unrolled", [False, True])
def test_by_default_the_whole_output_has_its_gradient(make, is_unrolled):
    model, cell = model_helper.ModelHelper(), make()
    firsts = {f"first{n}": floats(1, 2, 3) for n in range(len(cell.get_state_names()))}
    whole = rnn_cell.UnrolledCell(cell, 3) if is_unrolled else cell
    output, _ = whole.apply_over_sequence(model, "x", "lengths", list(firsts))
    initialized(model)
    given = {"x": floats(3, 2, 3), "lengths": np.int32([3, 2]), "encoded": floats(4, 2, 3)} | firsts
    NetGradientChecker.Check(model.net, [output], given, "x", step_size=1e-2, threshold=2e-4)


def layer(function, states, sizes=3, **options):
    firsts = [f"first{n}" for n in range(states)]
    return lambda model: function(model, "x", "lengths", firsts, 3, sizes, "layer", **options)


def with_attention(model):
    firsts = [core.BlobReference(f"first{n}") for n in range(3)]
    return rnn_cell.LSTMWithAttention(
        model, "x", "lengths", *firsts, 3, core.BlobReference("encoded"), None, 3, 3, "layer"
    )


@pytest.mark.parametrize(
    "build",
    [
        layer(rnn_cell.LSTM, 2),
        layer(rnn_cell.MILSTM, 2),
        layer(gru_cell.GRU, 1),
        layer(rnn_cell.BasicRNN, 1, activation="tanh"),
        layer(rnn_cell.LSTM, 4, [3, 3], return_last_layer_only=False),
        layer(rnn_cell.LSTM, 2, static_rnn_unroll_size=2, outputs_with_grads=[2, 3]),
        with_attention,
    ],
    ids=["LSTM", "MILSTM", "GRU", "basic", "stack", "unrolled", "attention"],
)
def test_a_loss_on_any_output_has_its_gradient(build):
    outputs = build(model := model_helper.ModelHelper())
    initialized(model)
    given = {"x": floats(2, 2, 3), "lengths": np.int32([2, 1]), "encoded": floats(4, 2, 3)}
    given |= {f"first{n}": floats(1, 2, 3) for n in range(4)}
    for output in outputs:
        NetGradientChecker.Check(model.net, [output], given, "x", step_size=1e-2, threshold=2e-4)


@pytest.mark.parametrize("sizes", [4, [4, 2]])
def test_an_unrolled_lstm_learns_its_first_states(sizes):
    nets, outputs = [], []
    for steps in None, 3:
        model = model_helper.ModelHelper()
        options = {"static_rnn_unroll_size": steps}
        outputs.append(rnn_cell.LSTM(model, "x", "lengths", None, 3, sizes, "lstm", **options))
        nets.append(model.net)
    initialized(model)
    given = {x: floats(*workspace.FetchBlob(x).shape) for x in names(model.params)}
    assert any("initial_cell_state" in name for name in given)
    given |= {"x": floats(3, 2, 3), "lengths": np.int32([3, 1])}
    NetGradientChecker.CompareNets(nets, outputs, [0], [*model.params, "x"], given, 1e-5)


def recurrence(body, states=1, **options):
    """Each state at all steps, for the rows 1, 2, 3 and first values 10, 20; and the gradients.

    `body` takes the step, its row and its states, and gives their next values.
    """
    net, step = core.Net("outer"), core.Net("step")
    row, *priors = (step.AddExternalInput(x) for x in ["row", "p", "q"][: 1 + states])
    firsts = [(prior, f"{prior}0") for prior in priors]
    links = dict(zip(priors, body(step, row, *priors), strict=True))
    before, wanted = str(step.Proto()), range(0, 2 * states, 2)
    outputs = recurrent.recurrent_net(
        net, step, [(row, "x")], firsts, links, outputs_with_grads=wanted, **options
    )[::2]
    assert str(step.Proto()) == before
    grads = {} if options else net.AddGradientOperators(outputs)
    given = {"x": [1, 2, 3], "p0": [10], "q0": [20], "w": [5]}
    workspace.blobs.update({name: np.float32(x).reshape(-1, 1, 1) for name, x in given.items()})
    workspace.CreateNet(net)
    workspace.RunNet(net, 2)
    values = [workspace.FetchBlob(blob).ravel().tolist() for blob in outputs]
    return values, {x: workspace.FetchBlob(grads[x]).ravel().tolist() for x in given if x in grads}


def test_an_alias_does_not_overwrite_earlier_steps():
    def body(step, row, p):
        copy = step.Alias(step.Copy(row, "copy"), "alias")
        return [step.Add([step.Scale(p, scale=0.0), step.Sqr(copy)], "next")]

    assert recurrence(body) == ([[1, 4, 9]], {"x": [2, 4, 6], "p0": [0]})


def test_the_next_state_may_be_an_alias():
    def body(step, row, p):
        return [step.Alias(step.Mul([p, row], "product"), "next")]

    assert recurrence(body) == ([[10, 20, 60]], {"x": [90, 40, 20], "p0": [9]})


@pytest.mark.parametrize(
    ("body", "values", "grads"),
    [
        (lambda step, row, p: [row], [[1, 2, 3]], {"x": [1, 1, 1], "p0": [0]}),
        (lambda step, row, p: [p], [[10, 10, 10]], {"x": [0, 0, 0], "p0": [3]}),
        (
            lambda step, row, p: [step.AddExternalInput("w")],
            [[5, 5, 5]],
            {"x": [0, 0, 0], "p0": [0], "w": [3]},
        ),
        (
            lambda step, row, p: [step.Sum([p, row], p)],
            [[11, 13, 16]],
            {"x": [3, 2, 1], "p0": [3]},
        ),
        (
            lambda step, row, p, q: [step.Add([p, row]), p],
            [[11, 13, 16], [10, 11, 13]],
            {"x": [5, 3, 1], "p0": [6], "q0": [0]},
        ),
        (
            lambda step, row, p, q: [q, p],
            [[20, 10, 20], [10, 20, 10]],
            {"x": [0, 0, 0], "p0": [3], "q0": [3]},
        ),
        (
            lambda step, row, p, q: [step.Add([q, row])] * 2,
            [[21, 23, 26]] * 2,
            {"x": [6, 4, 2], "p0": [0], "q0": [6]},
        ),
    ],
    ids=["row", "itself", "parameter", "in place", "delayed", "swapped", "shared"],
)
def test_a_next_value_may_be_any_blob_of_the_step(body, values, grads):
    assert recurrence(body, len(values)) == (values, grads)
    assert recurrence(body, len(values), forward_only=True) == (values, {})


def test_a_step_may_multiply_in_place():
    def body(step, row, p):
        return [step.Mul([step.Copy(p, "h"), row], "h")]

    assert recurrence(body) == ([[10, 20, 60]], {"x": [90, 40, 20], "p0": [9]})


def test_a_blob_that_the_steps_update_must_be_a_state():
    with pytest.raises(ValueError, match="the step net updates 'w'"):
        recurrence(lambda step, row, p: [step.Add([step.Add(["w", row], "w"), p])])


def test_a_link_to_no_blob_is_refused():
    with pytest.raises(ValueError, match="the link from 'p' is to 'typo'"):
        recurrence(lambda step, row, p: ["typo"])
