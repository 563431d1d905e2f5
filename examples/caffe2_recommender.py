"""A DLRM-style model with sparse updates, on made-up clicks that depend on hidden item scores.

python -m demitasse.caffe2 examples/caffe2_recommender.py
"""

import numpy as np
from caffe2.python import brew, model_helper, optimizer, workspace
from caffe2.python.modeling.initializers import Initializer

STEPS, TABLES, ROWS, WIDTH, DENSE = 600, 3, 500, 16, 8


def layers(model, x, name, sizes):
    for number in range(1, len(sizes)):
        y = brew.fc(model, x, f"{name}{number}", sizes[number - 1], sizes[number])
        x = brew.relu(model, y, y)
    return x


def build(tables=TABLES, rows=ROWS, width=WIDTH, hidden=32):
    model = model_helper.ModelHelper("recommender")
    features = [layers(model, "dense", "bottom", [DENSE, hidden, width])]
    for n in range(tables):
        start = Initializer("UniformFill", min=-0.05, max=0.05)
        table = model.create_param(f"table{n}", [rows, width], start)
        features.append(model.SparseLengthsSum([table, f"items{n}", f"lengths{n}"], f"bag{n}"))
    stack = brew.concat(model, features, "stack", axis=1, add_axis=1)
    pairs = model.Flatten(model.BatchMatMul([stack, stack], "dots", trans_b=1), "pairs")
    x = brew.concat(model, [features[0], pairs], "interactions", axis=1)
    x = layers(model, x, "top", [width + len(features) ** 2, hidden])
    score = brew.fc(model, x, "score", hidden, 1)
    loss = model.AveragedLoss(model.SigmoidCrossEntropyWithLogits([score, "click"], "each"), "loss")
    predictor = model.net.Clone("predictor")
    model.AddGradientOperators([loss])
    optimizer.build_adagrad(model, 0.05)
    return model, predictor


def batches(random, size=128, tables=TABLES, rows=ROWS, bags=(1, 5)):
    appeal = random.normal(size=(tables, rows))
    while True:
        batch = {"dense": random.normal(size=(size, DENSE)).astype(np.float32)}
        total = batch["dense"][:, 0].astype(float)
        for n in range(tables):
            lengths = random.randint(*bags, size).astype(np.int32)
            items = random.randint(rows, size=lengths.sum())
            total += np.add.reduceat(appeal[n, items], np.cumsum(lengths) - lengths)
            batch.update({f"items{n}": items, f"lengths{n}": lengths})
        yield {**batch, "click": (total[:, None] > 0).astype(np.float32)}


def main():
    (model, predictor), stream = build(), batches(np.random.RandomState(0))
    model.param_init_net.set_rand_seed(0)
    workspace.RunNetOnce(model.param_init_net)
    for net in model.net, predictor:
        workspace.CreateNet(net, input_blobs=list(next(stream)))
    hits, clicks = [], []
    for step in range(STEPS + 20):
        for name, value in (batch := next(stream)).items():
            workspace.FeedBlob(name, value)
        workspace.RunNet(model.net if step < STEPS else predictor)
        if step >= STEPS:
            hits.append((workspace.FetchBlob("score") > 0) == batch["click"])
            clicks.append(batch["click"])
    majority = max(np.mean(clicks), 1 - np.mean(clicks))
    print(f"held-out accuracy {np.mean(hits):.1%}, majority {majority:.1%}")


if __name__ == "__main__":
    main()
