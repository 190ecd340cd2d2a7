"""Faster CPU forms of a convolution whose weights need no gradient.

Each gives the conv's result to rounding. Call `refresh` after the conv's weights have changed.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# The limits within which each form beat torch's conv in benchmarks/convs.py and training.py.
MATRIX_ENTRIES = 2**17  # inputs times outputs of one image
STEM_CHANNELS = 4  # input channels, at most


class ConvAsMatrix(nn.Module):
    """A conv on inputs of one small shape, as the matrix that it amounts to."""

    def __init__(self, conv: nn.Module, shape: torch.Size) -> None:
        super().__init__()
        assert isinstance(conv, nn.Conv2d)
        self.conv = conv
        # Convolving one-hot images with numbered weights shows where each weight lands.
        numbered = torch.arange(1.0, conv.weight.numel() + 1).view(conv.weight.shape)
        one_hot = torch.eye(shape.numel()).view(-1, *shape)
        landing = F.conv2d(
            one_hot, numbered, None, conv.stride, conv.padding, conv.dilation, conv.groups
        )
        self.shape = landing.shape[1:]
        numbers = landing.flatten().round().long()
        self.places = numbers.nonzero().flatten()
        self.sources = numbers[self.places] - 1
        self.matrix = conv.weight.new_zeros(shape.numel(), self.shape.numel())
        self.offset = conv.weight.new_zeros(self.shape.numel())

    def refresh(self) -> None:
        weights = self.conv.weight.reshape(-1).index_select(0, self.sources)
        self.matrix.view(-1).scatter_(0, self.places, weights)
        if self.conv.bias is not None:
            self.offset.view(self.shape).copy_(self.conv.bias.view(-1, 1, 1))

    def forward(self, x: Tensor) -> Tensor:
        return torch.addmm(self.offset, x.flatten(1), self.matrix).view(-1, *self.shape)


class StridedStem(nn.Module):
    """A 3x3 conv that halves an image of few channels. Torch's input gradient for it is slow."""

    def __init__(self, conv: nn.Conv2d) -> None:
        super().__init__()
        self.conv = conv

    def refresh(self) -> None:
        pass

    def forward(self, x: Tensor) -> Tensor:
        return _Strided.apply(x.to(self.conv.weight.dtype), self.conv.weight, self.conv.bias)


class _Strided(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(weight)
        return F.conv2d(x, weight, bias, stride=2, padding=1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        (weight,), (count, _, rows, columns) = ctx.saved_tensors, gradient.shape
        # What each output pixel sends to each input pixel under the kernel.
        taps = gradient.permute(0, 2, 3, 1) @ weight.permute(0, 2, 3, 1).flatten(1)
        taps = taps.unflatten(3, (3, 3, -1)).transpose(2, 3)
        # Four of the nine taps tile the input, and the others reach into the tiles before.
        tiles = taps[:, :, 1:, :, 1:].clone(memory_format=torch.contiguous_format)
        tiles[:, :-1, 1].add_(taps[:, 1:, 0, :, 1:])
        tiles[:, :, :, :-1, 1].add_(taps[:, :, 1:, 1:, 0])
        tiles[:, :-1, 1, :-1, 1].add_(taps[:, 1:, 0, 1:, 0])
        return tiles.view(count, 2 * rows, 2 * columns, -1).permute(0, 3, 1, 2), None, None


FastConv = ConvAsMatrix | StridedStem


def fast_form(
    conv: nn.Conv2d, shape: torch.Size, outputs: int, channels_last: bool
) -> FastConv | None:
    """For a conv that makes `outputs` numbers from an input of `shape`. None if torch's is best."""
    if shape.numel() * outputs <= MATRIX_ENTRIES:
        return ConvAsMatrix(conv, shape)
    channels, rows, columns = shape
    form = conv.kernel_size, conv.stride, conv.padding, conv.dilation, conv.groups
    halves = form == ((3, 3), (2, 2), (1, 1), (1, 1), 1) and rows % 2 == columns % 2 == 0
    return StridedStem(conv) if halves and channels <= STEM_CHANNELS and channels_last else None
