"""The MNIST network of Tian and Mao, and three tiny models for a CPU."""

from collections import OrderedDict

from torch import nn

from robustgap.config.schema import Activation, PositiveInt
from robustgap.errors import Refusal
from robustgap.models.builder import with_activation
from robustgap.models.resnets import BasicBlock, Block, PreActBlock, conv

Size = tuple[int, int]


def small_cnn(
    width: int = 32,
    channels: PositiveInt = 1,
    size: Size = (28, 28),
    classes: PositiveInt = 10,
    activation: Activation = "relu",
) -> nn.Module:
    rows, columns = (((side - 4) // 2 - 4) // 2 for side in size)
    if min(rows, columns) < 1:
        raise Refusal("model=small_cnn needs images of 16x16 or more. Try model=tiny_cnn.")
    net = nn.Sequential()
    for inputs, outputs in (channels, width), (width, 2 * width):
        net.extend([nn.Conv2d(inputs, outputs, 3), nn.ReLU()])
        net.extend([nn.Conv2d(outputs, outputs, 3), nn.ReLU(), nn.MaxPool2d(2)])
    net.extend([nn.Flatten(), nn.Linear(2 * width * rows * columns, 200), nn.ReLU()])
    net.extend([nn.Linear(200, 200), nn.ReLU(), nn.Linear(200, classes)])
    return with_activation(net, activation)


def tiny_cnn(
    depth: int = 2,
    width: int = 16,
    channels: PositiveInt = 1,
    size: Size = (8, 8),
    classes: PositiveInt = 10,
    activation: Activation = "relu",
) -> nn.Module:
    return with_activation(_tiny(_plain_block, depth, width, channels, size, classes), activation)


def tiny_resnet(
    depth: int = 2,
    width: int = 16,
    channels: PositiveInt = 1,
    size: Size = (8, 8),
    classes: PositiveInt = 10,
    activation: Activation = "relu",
) -> nn.Module:
    return with_activation(_tiny(BasicBlock, depth, width, channels, size, classes), activation)


def tiny_preact(
    depth: int = 2,
    width: int = 16,
    channels: PositiveInt = 1,
    size: Size = (8, 8),
    classes: PositiveInt = 10,
    activation: Activation = "relu",
) -> nn.Module:
    return with_activation(_tiny(PreActBlock, depth, width, channels, size, classes), activation)


def _plain_block(inputs: int, outputs: int, stride: int) -> nn.Module:
    return nn.Sequential(conv(inputs, outputs, stride=stride), nn.BatchNorm2d(outputs), nn.ReLU())


def _tiny(
    block: Block, depth: int, width: int, channels: int, size: Size, classes: int
) -> nn.Module:
    """The stem halves the image. Until it is 4x4, each block halves it and doubles the width."""
    preact = block is PreActBlock
    layers = OrderedDict(stem=(conv if preact else _plain_block)(channels, width, stride=2))
    rows, columns = (-(-side // 2) for side in size)
    for index in range(1, depth):
        stride = 2 if max(rows, columns) > 4 else 1
        layers[f"layer{index}"] = block(width, width * stride, stride)
        rows, columns, width = -(-rows // stride), -(-columns // stride), width * stride
    if preact:
        layers.update(bn=nn.BatchNorm2d(width), relu=nn.ReLU())
    layers.update(flatten=nn.Flatten(), linear=nn.Linear(width * rows * columns, classes))
    return nn.Sequential(layers)
