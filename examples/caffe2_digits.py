"""A small convolutional net on scikit-learn's digits (Alpaydin and Kaynak, UCI, CC BY 4.0).

python -m demitasse.caffe2 examples/caffe2_digits.py
"""

import numpy as np
from caffe2.python import brew, model_helper, optimizer, workspace
from sklearn.datasets import load_digits

STEPS, TRAINING = 600, 1400


def build():
    model = model_helper.ModelHelper("digits")
    x = brew.relu(model, brew.conv(model, "image", "conv1", 1, 16, kernel=3, pad=1), "conv1")
    x = brew.relu(model, brew.conv(model, x, "conv2", 16, 32, kernel=3, pad=1), "conv2")
    x = brew.max_pool(model, x, "pool", kernel=2, stride=2)
    scores = brew.fc(model, x, "scores", 32 * 4 * 4, 10)
    _, loss = model.SoftmaxWithLoss([scores, "label"], ["odds", "loss"])
    predictor = model.net.Clone("predictor")
    model.AddGradientOperators([loss])
    optimizer.add_weight_decay(model, 1e-4)
    optimizer.build_sgd(model, 0.05, momentum=0.9, policy="step", stepsize=200, gamma=0.5)
    return model, predictor


def digits(rows):
    images, labels = load_digits(return_X_y=True)
    return images[rows].reshape(-1, 1, 8, 8).astype(np.float32) / 16, labels[rows].astype(np.int32)


def batches(random):
    images, labels = digits(slice(TRAINING))
    while True:
        rows = random.randint(TRAINING, size=32)
        yield {"image": images[rows], "label": labels[rows]}


def main():
    (model, predictor), stream = build(), batches(np.random.RandomState(0))
    model.param_init_net.set_rand_seed(0)
    workspace.RunNetOnce(model.param_init_net)
    workspace.CreateNet(model.net, input_blobs=["image", "label"])
    for _ in range(STEPS):
        for name, value in next(stream).items():
            workspace.FeedBlob(name, value)
        workspace.RunNet(model.net)
    images, labels = digits(slice(TRAINING, None))
    workspace.FeedBlob("image", images)
    workspace.FeedBlob("label", labels)
    workspace.RunNetOnce(predictor)
    accuracy = np.mean(workspace.FetchBlob("odds").argmax(1) == labels)
    print(
        f"held-out accuracy {accuracy:.1%}, majority {np.bincount(labels).max() / len(labels):.1%}"
    )


if __name__ == "__main__":
    main()
