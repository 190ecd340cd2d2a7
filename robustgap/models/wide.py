"""Wide ResNets, under the layer names that public checkpoints use."""

from collections import OrderedDict

from torch import Tensor, nn
from torch.nn.functional import relu

from robustgap.errors import Refusal
from robustgap.models.resnets import conv


class WideBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.bn1 = nn.BatchNorm2d(inputs)
        self.conv1 = conv(inputs, outputs, stride=stride)
        self.bn2 = nn.BatchNorm2d(outputs)
        self.conv2 = conv(outputs, outputs)
        self.convShortcut = conv(inputs, outputs, 1, stride) if inputs != outputs else None

    def forward(self, x: Tensor) -> Tensor:
        active = relu(self.bn1(x))
        out = self.conv2(relu(self.bn2(self.conv1(active))))
        return out + (x if self.convShortcut is None else self.convShortcut(active))


class WideResNet(nn.Module):
    def __init__(self, blocks: int, width: int, channels: int, classes: int) -> None:
        super().__init__()

        def stage(inputs: int, outputs: int, stride: int) -> nn.Module:
            rest = (WideBlock(outputs, outputs, 1) for _ in range(blocks - 1))
            layer = nn.Sequential(WideBlock(inputs, outputs, stride), *rest)
            return nn.Sequential(OrderedDict(layer=layer))

        self.conv1 = conv(channels, 16)
        self.block1 = stage(16, 16 * width, 1)
        self.block2 = stage(16 * width, 32 * width, 2)
        self.block3 = stage(32 * width, 64 * width, 2)
        self.bn1 = nn.BatchNorm2d(64 * width)
        self.fc = nn.Linear(64 * width, classes)
        for module in self.modules():
            if isinstance(module, nn.Conv2d):
                nn.init.kaiming_normal_(module.weight, mode="fan_out", nonlinearity="relu")
        nn.init.zeros_(self.fc.bias)

    def forward(self, x: Tensor) -> Tensor:
        x = self.block3(self.block2(self.block1(self.conv1(x))))
        return self.fc(relu(self.bn1(x)).mean((2, 3)))


def wide_resnet(
    depth: int = 28, width: int = 10, channels: int = 3, classes: int = 10
) -> nn.Module:
    if depth < 10 or depth % 6 != 4:
        raise Refusal(f"model.depth={depth} is not a wide ResNet's: give 10, 16, 22, 28, 34, ...")
    return WideResNet((depth - 4) // 6, width, channels, classes)
