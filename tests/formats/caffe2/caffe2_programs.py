"""Programs that build nets or plans. What they build must be what the real Caffe2 builds."""

import numpy as np
from caffe2.python import brew, core, model_helper


def names():
    net = core.Net("names")
    with core.NameScope("outer"), core.DeviceScope(core.DeviceOption(0, node_name="here")):
        x = net.Relu("x")
        with core.NameScope("inner"):
            first, _ = x.Split([], 2, axis=0)
        net.Relu(first, net.NextScopedBlob("y"))
        net.Relu(first, net.NextScopedBlob("y"))
        net.Relu(x)
    net.Scale(x, net.NextName(), scale=2.0, engine="CUDNN", random_seed=4)
    for value in 1.5, [1, 2], True:
        net.Const(value, dtype=np.int32 if value == [1, 2] else None)
    net.AddExternalOutput(x)
    return [
        net,
        net.Clone("names", {"outer/x": "z"}, [0, 1]),
        net.ClonePartial("part", [x], [first])[0],
    ]


def accumulation():
    net = core.Net("accumulation")
    x = net.Relu("x", "x")
    total = net.Sum([net.Mul([x, x], "square"), net.Tanh(x, "tanh"), net.Sigmoid(x, "s")], "total")
    rows = [net.Gather(["table", name], f"{name}_rows") for name in "ij"]
    net.AddGradientOperators([net.AveragedLoss(total, "loss"), net.Add(rows, "both")])
    return [net]


def layers():
    model = model_helper.ModelHelper("layers")
    x = brew.conv(model, "data", "conv", 3, 4, kernel=3, pad=1)
    with core.NameScope("block"), brew.arg_scope([brew.conv, brew.max_pool], use_cudnn=False):
        y = brew.conv(model, x, "narrow", 4, 4, [1, 3], group=2, no_bias=1, pads=[0, 1, 0, 1])
        y = brew.relu(model, brew.spatial_bn(model, y, "bn", 4, is_test=False), "relu")
        x = brew.max_pool(model, brew.sum(model, [x, y], "sum"), "pool", kernel=2, stride=2)
    x = brew.conv_transpose(
        model, brew.lrn(model, x, "lrn", size=3, alpha=1.0, beta=1.0), "up", 4, 2, 2
    )
    x = brew.prelu(model, brew.instance_norm(model, x, "norm", 2), "prelu", 2)
    x = brew.concat(model, [x, brew.tanh(model, x, "tanh")], "joined")
    x = brew.dropout(
        model, brew.average_pool(model, x, "mean", global_pooling=1), "drop", is_test=0
    )
    x = brew.fc(model, x, "fc", 4, 5, weight_init=("GaussianFill", {"std": 0.1}))
    x = brew.elementwise_linear(model, brew.layer_norm(model, x, "ln", [5])[0], "linear", 5)
    brew.accuracy(model, [brew.softmax(model, x, "scores"), "label"], "accuracy")
    model.AddGradientOperators([model.SoftmaxWithLoss([x, "label"], ["p", "loss"])[1]])
    brew.add_weight_decay(model, 0.01)
    return [model.param_init_net, model.net]


def plan():
    init, body = core.Net("init"), core.Net("body")
    init.ConstantFill([], "stop", dtype=core.DataType.BOOL, value=True)
    body.Copy("stop", "stop")
    loop = core.execution_step("loop", body, should_stop_blob=core.BlobReference("stop"))
    twice = core.execution_step("twice", [init, body], num_iter=2)
    whole = core.Plan("plan")
    whole.AddStep(core.execution_step("both", [twice, loop], concurrent_substeps=True))
    return [whole]


PROGRAMS = names, accumulation, layers, plan
