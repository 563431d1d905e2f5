"""Well-known architectures in PyTorch, with random weights, to export as ONNX."""

import itertools
import warnings

import torch
from torch import nn


def _unit(inputs, outputs, kernel=1, stride=1, groups=1, activation=nn.ReLU):
    conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), activation())


def _head(channels):
    return [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 1000)]


class _Branches(nn.Module):
    def __init__(self, merge, *branches):
        super().__init__()
        self.merge, self.branches = merge, nn.ModuleList(branches)

    def forward(self, x):
        return self.merge(*(branch(x) for branch in self.branches))


def _beside(*branches):
    return _Branches(lambda *results: torch.cat(results, 1), *branches)


def resnet(depths, is_bottleneck):
    layers, channels = [_unit(3, 64, 7, 2), nn.MaxPool2d(3, 2, 1)], 64
    for stage, depth in enumerate(depths):
        for block in range(depth):
            width, stride = 64 << stage, 2 if stage and not block else 1
            if is_bottleneck:
                outputs = 4 * width
                path = [_unit(channels, width), _unit(width, width, 3, stride)]
                path.append(_unit(width, outputs, activation=nn.Identity))
            else:
                outputs = width
                path = [_unit(channels, width, 3, stride)]
                path.append(_unit(width, width, 3, activation=nn.Identity))
            skip = nn.Identity()
            if channels != outputs:
                skip = _unit(channels, outputs, 1, stride, activation=nn.Identity)
            layers += [_Branches(torch.add, nn.Sequential(*path), skip), nn.ReLU()]
            channels = outputs
    return nn.Sequential(*layers, *_head(channels))


def _inverted(stages, activation, excites):
    """Each stage has an expansion, a width, a number of blocks, a stride and a kernel."""
    layers, channels = [_unit(3, 32, 3, 2, activation=activation)], 32
    for expansion, width, blocks, first_stride, kernel in stages:
        for stride in [first_stride] + [1] * (blocks - 1):
            wide = channels * expansion
            path = [_unit(channels, wide, activation=activation)] * (expansion > 1)
            path.append(_unit(wide, wide, kernel, stride, wide, activation))
            if excites:
                gate = [nn.AdaptiveAvgPool2d(1), nn.Conv2d(wide, channels // 4, 1), activation()]
                gate += [nn.Conv2d(channels // 4, wide, 1), nn.Sigmoid()]
                path.append(_Branches(torch.mul, nn.Sequential(*gate), nn.Identity()))
            block = nn.Sequential(*path, _unit(wide, width, activation=nn.Identity))
            is_residual = stride == 1 and channels == width
            layers.append(_Branches(torch.add, nn.Identity(), block) if is_residual else block)
            channels = width
    return nn.Sequential(*layers, _unit(channels, 1280, activation=activation), *_head(1280))


def mobilenet_v2():
    stages = [(1, 16, 1, 1), (6, 24, 2, 2), (6, 32, 3, 2), (6, 64, 4, 2), (6, 96, 3, 1)]
    stages += [(6, 160, 3, 2), (6, 320, 1, 1)]
    return _inverted([(*stage, 3) for stage in stages], nn.ReLU6, excites=False)


def efficientnet_b0():
    stages = [(1, 16, 1, 1, 3), (6, 24, 2, 2, 3), (6, 40, 2, 2, 5), (6, 80, 3, 2, 3)]
    stages += [(6, 112, 3, 1, 5), (6, 192, 4, 2, 5), (6, 320, 1, 1, 3)]
    return _inverted(stages, nn.SiLU, excites=True)


def squeezenet():
    """Version 1.1."""

    def unit(inputs, outputs, kernel):
        return nn.Sequential(nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2), nn.ReLU())

    layers, channels = [nn.Conv2d(3, 64, 3, 2), nn.ReLU()], 64
    for number, width in enumerate([16, 16, 32, 32, 48, 48, 64, 64]):
        layers += [nn.MaxPool2d(3, 2, ceil_mode=True)] * (number in (0, 2, 4))
        expand = _beside(unit(width, 4 * width, 1), unit(width, 4 * width, 3))
        layers, channels = [*layers, unit(channels, width, 1), expand], 8 * width
    return nn.Sequential(*layers, unit(channels, 1000, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten())


class _DenseBlock(nn.ModuleList):
    def forward(self, x):
        features = [x]
        for layer in self:
            features.append(layer(torch.cat(features, 1)))
        return torch.cat(features, 1)


def densenet(depths=(6, 12, 24, 16)):
    def unit(inputs, outputs, kernel):
        conv = nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2, bias=False)
        return [nn.BatchNorm2d(inputs), nn.ReLU(), conv]

    layers, channels = [_unit(3, 64, 7, 2), nn.MaxPool2d(3, 2, 1)], 64
    for stage, depth in enumerate(depths):
        if stage:
            layers += [*unit(channels, channels // 2, 1), nn.AvgPool2d(2)]
            channels //= 2
        widths = range(channels, channels := channels + 32 * depth, 32)
        steps = [nn.Sequential(*unit(width, 128, 1), *unit(128, 32, 3)) for width in widths]
        layers.append(_DenseBlock(steps))
    return nn.Sequential(*layers, nn.BatchNorm2d(channels), nn.ReLU(), *_head(channels))


def unet(widths=(32, 64, 128, 256)):
    """It enlarges by transposed convolutions, but by interpolation at the deepest level."""

    def level(inputs, width, *deeper):
        layers = [_unit(inputs, width, 3), _unit(width, width, 3)]
        if deeper:
            up = [nn.ConvTranspose2d(deeper[0], width, 2, 2)]
            if not deeper[1:]:
                up = [nn.Upsample(scale_factor=2, mode="bilinear"), _unit(deeper[0], width)]
            inner = nn.Sequential(nn.MaxPool2d(2), *level(width, *deeper), *up)
            layers += [_beside(nn.Identity(), inner), _unit(2 * width, width, 3)]
            layers.append(_unit(width, width, 3))
        return layers

    return nn.Sequential(*level(3, *widths), nn.Conv2d(widths[0], 2, 1))


def resnext():
    """26 layers, with 32 groups of 4 channels or more."""
    layers, channels = [_unit(3, 64, 7, 2), nn.MaxPool2d(3, 2, 1)], 64
    for stage, block in itertools.product(range(4), range(2)):
        width, stride = 128 << stage, 2 if stage and not block else 1
        path = [_unit(channels, width), _unit(width, width, 3, stride, 32)]
        path.append(_unit(width, 2 * width, activation=nn.Identity))
        skip = nn.Identity() if block else _unit(channels, 2 * width, 1, stride, 1, nn.Identity)
        layers += [_Branches(torch.add, nn.Sequential(*path), skip), nn.ReLU()]
        channels = 2 * width
    return nn.Sequential(*layers, *_head(channels))


def googlenet():
    blocks = [(64, 96, 128, 16, 32, 32), (128, 128, 192, 32, 96, 64), (192, 96, 208, 16, 48, 64)]
    blocks += [(160, 112, 224, 24, 64, 64), (128, 128, 256, 24, 64, 64)]
    blocks += [(112, 144, 288, 32, 64, 64), *[(256, 160, 320, 32, 128, 128)] * 2]
    blocks += [(384, 192, 384, 48, 128, 128)]
    layers = [_unit(3, 64, 7, 2), nn.MaxPool2d(3, 2, 1), _unit(64, 64), _unit(64, 192, 3)]
    channels = 192
    for number, (one, to_three, three, to_five, five, pooled) in enumerate(blocks):
        layers += [nn.MaxPool2d(3, 2, 1)] * (number in (0, 2, 7))
        threes = nn.Sequential(_unit(channels, to_three), _unit(to_three, three, 3))
        fives = nn.Sequential(_unit(channels, to_five), _unit(to_five, five, 5))
        pool = nn.Sequential(nn.MaxPool2d(3, 1, 1), _unit(channels, pooled))
        layers.append(_beside(_unit(channels, one), threes, fives, pool))
        channels = one + three + five + pooled
    return nn.Sequential(*layers, *_head(channels))


class _Attention(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads, self.project = heads, nn.Linear(width, 3 * width)

    def forward(self, x):
        q, k, v = self.project(x).reshape(*x.shape[:2], 3, self.heads, -1).permute(2, 0, 3, 1, 4)
        shares = (q @ k.transpose(2, 3) * q.shape[-1] ** -0.5).softmax(-1)
        return (shares @ v).transpose(1, 2).reshape(x.shape)


class VisionTransformer(nn.Module):
    """The tiny one, with the mean of its tokens for a class token."""

    def __init__(self, width=192, depth=12):
        super().__init__()

        def residual(*path):
            return _Branches(torch.add, nn.Identity(), nn.Sequential(nn.LayerNorm(width), *path))

        def block():
            yield residual(_Attention(width, width // 64), nn.Linear(width, width))
            yield residual(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

        self.patches, self.head = nn.Conv2d(3, width, 16, 16), nn.Linear(width, 1000)
        self.places = nn.Parameter(torch.randn(196, width))
        self.blocks = nn.Sequential(*(each for _ in range(depth) for each in block()))

    def forward(self, x):
        tokens = self.patches(x).flatten(2).transpose(1, 2) + self.places
        return self.head(self.blocks(tokens).mean(1))


class DLRM(nn.Module):
    def __init__(self, modes=("sum",) * 8, rows=100_000, width=64):
        super().__init__()

        def perceptron(*sizes):
            pairs = itertools.pairwise(sizes)
            return [layer for pair in pairs for layer in (nn.Linear(*pair), nn.ReLU())]

        self.tables = nn.ModuleList(nn.EmbeddingBag(rows, width, mode=mode) for mode in modes)
        self.pairs = torch.tril_indices(len(modes) + 1, len(modes) + 1, -1).tolist()
        self.bottom = nn.Sequential(*perceptron(13, 512, 256, width))
        top = perceptron(width + len(self.pairs[0]), 512, 256, 1)
        self.top = nn.Sequential(*top[:-1], nn.Sigmoid())

    def forward(self, dense, indices, offsets):
        x = self.bottom(dense)
        bags = [table(indices[n], offsets[n]) for n, table in enumerate(self.tables)]
        features = torch.stack([x, *bags], 1)
        products = torch.bmm(features, features.transpose(1, 2))
        return self.top(torch.cat([x, products[:, self.pairs[0], self.pairs[1]]], 1))


ARCHITECTURES = {
    "ResNet-18": lambda: resnet((2, 2, 2, 2), is_bottleneck=False),
    "ResNet-50": lambda: resnet((3, 4, 6, 3), is_bottleneck=True),
    "MobileNetV2": mobilenet_v2,
    "SqueezeNet": squeezenet,
    "EfficientNet-B0": efficientnet_b0,
    "DenseNet-121": densenet,
    "U-Net": unet,
    "ResNeXt-26": resnext,
    "GoogLeNet": googlenet,
    "ViT-Ti": VisionTransformer,
    "DLRM": DLRM,
}


def settled(build, inputs):
    """A net whose batch norms have seen the inputs, so that its values keep their scale."""
    torch.manual_seed(0)
    net = build()
    for layer in net.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = 1.0
            nn.init.uniform_(layer.weight, 0.3, 0.8), nn.init.normal_(layer.bias, 0.2, 0.2)
        elif isinstance(layer, nn.Conv2d):
            nn.init.kaiming_normal_(layer.weight)
    with torch.no_grad():
        net(*map(torch.from_numpy, inputs.values()))
    return net.eval()


def export(build, inputs, path, **options):
    net, tensors = settled(build, inputs), tuple(map(torch.from_numpy, inputs.values()))
    with torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        options = {"dynamo": False, "input_names": list(inputs), "output_names": ["y"]} | options
        torch.onnx.export(net, tensors, path, **options)
        return net(*tensors).numpy()
