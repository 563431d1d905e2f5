"""A bidirectional LSTM encoder and a decoder with attention learn to reverse sequences.

python -m demitasse.caffe2 examples/caffe2_reverser.py
"""

import numpy as np
from caffe2.python import brew, model_helper, optimizer, rnn_cell, workspace
from caffe2.python.modeling.initializers import Initializer

STEPS, SYMBOLS, LONGEST, WIDTH = 400, 10, 8, 32


def build():
    model = model_helper.ModelHelper("reverser")
    table = model.create_param("table", [SYMBOLS + 1, WIDTH], Initializer("GaussianFill"))
    source = model.Gather([table, "source"], "embedded")
    turned = model.ReversePackedSegs([source, "lengths"], "turned")
    forth = rnn_cell.LSTM(model, source, "lengths", None, WIDTH, WIDTH, "forth")[0]
    back = rnn_cell.LSTM(model, turned, "lengths", None, WIDTH, WIDTH, "back")[0]
    back = model.ReversePackedSegs([back, "lengths"], "back_turned")
    encoded = brew.concat(model, [forth, back], "encoded", axis=2)

    sizes = {"hidden": WIDTH, "cell": WIDTH, "context": 2 * WIDTH}
    states = [model.create_param(k, [n], Initializer("ConstantFill")) for k, n in sizes.items()]
    previous = model.Gather([table, "previous"], "embedded_previous")
    outputs = rnn_cell.LSTMWithAttention(
        model, previous, "lengths", *states, 2 * WIDTH, encoded, "lengths", WIDTH, WIDTH, "decoder"
    )
    decoded = brew.concat(model, [outputs[0], outputs[4]], "decoded", axis=2)
    scores = brew.fc(model, decoded, "scores", 3 * WIDTH, SYMBOLS, axis=2)
    _, loss = model.SoftmaxWithLoss([scores, "target", "mask"], ["odds", "loss"], axis=2)
    predictor = model.net.Clone("predictor")
    model.AddGradientOperators([loss])
    optimizer.build_adam(model, 0.01, max_gradient_norm=5.0)
    return model, predictor


def batches(random, size=32):
    while True:
        lengths = random.randint(1, LONGEST + 1, size).astype(np.int32)
        source = random.randint(SYMBOLS, size=(LONGEST, size)).astype(np.int32)
        places = lengths - 1 - np.arange(LONGEST)[:, None]
        target = np.take_along_axis(source, np.maximum(places, 0), 0)
        yield {
            "source": source,
            "lengths": lengths,
            "previous": np.vstack([np.full((1, size), SYMBOLS, np.int32), target[:-1]]),
            "target": target,
            "mask": (places >= 0).astype(np.float32),
        }


def run(net, batch):
    for name, value in batch.items():
        workspace.FeedBlob(name, value)
    workspace.RunNet(net)


def main():
    (model, predictor), random = build(), np.random.RandomState(0)
    model.param_init_net.set_rand_seed(0)
    workspace.RunNetOnce(model.param_init_net)
    stream, test = batches(random), next(batches(random, 500))
    for net in model.net, predictor:
        workspace.CreateNet(net, input_blobs=list(test))
    for _ in range(STEPS):
        run(model.net, next(stream))
    test["previous"][1:] = 0  # The decoder is fed its own guesses, one more on each pass.
    for _ in range(LONGEST):
        run(predictor, test)
        guesses = workspace.FetchBlob("scores").argmax(2)
        test["previous"][1:] = guesses[:-1]
    wrong = (guesses != test["target"]) * test["mask"]
    print(f"held-out accuracy {np.mean(~wrong.any(0)):.1%} of whole sequences")


if __name__ == "__main__":
    main()
