"""The models, for whichever `caffe2` is imported. Each comes with a stream of batches."""

import itertools
from functools import partial

import numpy as np
from caffe2.python import brew, model_helper, optimizer, rnn_cell, workspace

from examples import caffe2_recommender


def _floats(random, *shape):
    return random.uniform(-1, 1, shape).astype(np.float32)


def _classifier(model, x, size, classes, random, shape):
    scores = brew.fc(model, x, "scores", size, classes)
    model.AddGradientOperators([model.SoftmaxWithLoss([scores, "label"], ["odds", "loss"])[1]])
    optimizer.build_sgd(model, 1e-3, momentum=0.9)
    labels = random.randint(classes, size=shape[0]).astype(np.int32)
    return model, [{"x": _floats(random, *shape), "label": labels}]


def _lenet(random, batch):
    model, x = model_helper.ModelHelper("lenet"), "x"
    for n, channels in enumerate([(1, 20), (20, 50)]):
        x = brew.conv(model, x, f"conv{n}", *channels, kernel=5)
        x = brew.max_pool(model, x, f"pool{n}", kernel=2, stride=2)
    x = brew.relu(model, brew.fc(model, x, "fc", 800, 500), "fc")
    return _classifier(model, x, 500, 10, random, (batch, 1, 28, 28))


def _resnet(random, batch):
    model, numbers = model_helper.ModelHelper("resnet"), itertools.count()

    def layer(x, given, made, kernel=1, stride=1):
        window = {"kernel": kernel, "stride": stride, "pad": kernel // 2}
        x = brew.conv(model, x, f"conv{next(numbers)}", given, made, no_bias=True, **window)
        return brew.spatial_bn(model, x, x + "_bn", made, is_test=False)

    def relu(x):
        return brew.relu(model, x, x)

    x, given = (
        brew.max_pool(model, relu(layer("x", 3, 64, 7, 2)), "pool", kernel=3, stride=2, pad=1),
        64,
    )
    for width, count in (64, 3), (128, 4), (256, 6), (512, 3):
        for block in range(count):
            stride = 2 if block == 0 and width > 64 else 1
            y = relu(layer(relu(layer(x, given, width)), width, width, 3, stride))
            y = layer(y, width, 4 * width)
            shortcut = x if block else layer(x, given, 4 * width, 1, stride)
            x, given = relu(brew.sum(model, [y, shortcut], y + "_sum")), 4 * width
    x = brew.average_pool(model, x, "average", global_pooling=True)
    return _classifier(model, x, 2048, 1000, random, (batch, 3, 224, 224))


def _dlrm(bags, random, batch):
    tables = {"tables": 8, "rows": 10**6}
    stream = caffe2_recommender.batches(random, batch, bags=bags, **tables)
    model, _ = caffe2_recommender.build(width=32, hidden=256, **tables)
    # With ragged bags, the number of indices changes at every step.
    return model, stream


def _lstm(random, batch, length=50, width=256):
    model = model_helper.ModelHelper("lstm")
    output = rnn_cell.LSTM(model, "x", "lengths", None, width, width, "lstm")[0]
    model.AddGradientOperators([model.AveragedLoss(model.Sqr(output, "squares"), "loss")])
    optimizer.build_sgd(model, 0.01)
    lengths = np.full(batch, length, np.int32)
    return model, [{"x": _floats(random, length, batch, width), "lengths": lengths}]


def _ragged_lstm(random, batch, longest=50, width=256):
    def stream():
        while True:
            lengths = random.randint(1, random.randint(longest) + 2, batch).astype(np.int32)
            yield {"x": _floats(random, lengths.max(), batch, width), "lengths": lengths}

    return _lstm(random, batch, longest, width)[0], stream()


_MODELS = {
    "LeNet": _lenet,
    "ResNet-50": _resnet,
    "LSTM": _lstm,
    "LSTM, changing lengths": _ragged_lstm,
    "DLRM, even bags": partial(_dlrm, (20, 21)),
    "DLRM, ragged bags": partial(_dlrm, (1, 41)),
}


def _step(net, batch):
    for name, value in batch.items():
        workspace.FeedBlob(name, value)
    workspace.RunNet(net)
    return [workspace.FetchBlob("loss").reshape(1)]


def trainer(case, count):
    """A function that takes a step on a batch, up to `count` batches, and the stream of others."""
    workspace.ResetWorkspace()
    random = np.random.RandomState(0)
    model, stream = _MODELS[case.group](random, case.batch)
    batches = list(itertools.islice(stream, count))
    workspace.RunNetOnce(model.param_init_net)
    for param in sorted(map(str, model.params)):
        if len(shape := workspace.FetchBlob(param).shape) > 1:
            workspace.FeedBlob(
                param, _floats(random, *shape) / np.float32(np.prod(shape[1:]) ** 0.5)
            )
    workspace.CreateNet(model.net, input_blobs=list(batches[0]))
    return partial(_step, model.net.Name()), batches, stream


def ways(case):
    step, batches, _ = trainer(case, 200)
    for repeat in range(len(batches) // 4):  # Some sizes need a kernel of their own.
        step(batches[-1 - repeat])
    return {"default": lambda repeat: step(batches[repeat % len(batches)])}
