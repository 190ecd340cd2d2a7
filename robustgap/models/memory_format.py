"""The memory layout of a network's convolutions."""

import torch
from torch import nn

# On CPUs with AVX2, the backward pass of a strided channels-last 1x1 conv with 2 to 4 input
# channels gives wrong gradients or corrupts memory (torch 2.14). It has not failed with 8 or more.
SAFE_CHANNELS = 8


def allows_channels_last(model: nn.Module) -> bool:
    """Decide once for the entire network, because a conv also uses the layout of its input."""
    convs = [m for m in model.modules() if isinstance(m, nn.Conv2d) and m.weight.is_cpu]
    # The stem has only the image's channels, and is safe unless it is a strided 1x1.
    if convs and (min(convs[0].kernel_size) > 1 or max(convs[0].stride) == 1):
        del convs[0]
    return all(conv.in_channels >= SAFE_CHANNELS for conv in convs)


def set_memory_format(model: nn.Module, channels_last: bool) -> None:
    """Switch to channels-last if asked and safe. If it is not safe, restore the default layout."""
    safe = allows_channels_last(model)
    for module in model.modules():
        weight = module._parameters.get("weight") if isinstance(module, nn.Conv2d) else None
        if weight is None:
            continue
        if not safe:  # `contiguous` would leave the strides of a 1x1 kernel as they are
            weight.data = weight.clone(memory_format=torch.contiguous_format)
        elif channels_last:
            weight.data = weight.contiguous(memory_format=torch.channels_last)
