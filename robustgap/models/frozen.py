"""A frozen copy of a network that is quick to attack."""

from collections import defaultdict
from contextlib import suppress

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from robustgap.attacks import evaluating, input_gradient
from robustgap.devices import autocast, exact_float32
from robustgap.models.fusion import duplicate, fold_pairs, folded, same_logits

# On a CPU, a conv whose inputs times outputs are this few is quicker as one matrix product.
MATRIX_ENTRIES = 2**17


class FrozenCopy:
    """`model` in eval mode, with batch norm folded in and weights already in `precision`.

    It gives float32 logits, which match the model's to that precision's rounding. It serves
    images of the shape of `example`. Call `refresh` after each change of the model.
    """

    def __init__(self, model: nn.Module, example: Tensor, precision: str = "fp32") -> None:
        self.model, self.precision = model, precision
        self.net = duplicate(model).eval().requires_grad_(False)
        self.net.zero_grad()
        self.pairs = []
        for layer_name, norm_name in fold_pairs(model):
            layer = self.net.get_submodule(layer_name)
            assert isinstance(layer.weight, Tensor)
            layer.bias = nn.Parameter(layer.weight.new_zeros(len(layer.weight)), False)
            self.net.set_submodule(norm_name, nn.Identity())
            self.pairs.append(
                (layer, model.get_submodule(layer_name), model.get_submodule(norm_name))
            )
        small = _small_convs(self.net, example) if example.device.type == "cpu" else {}
        for module in self.net.modules():
            if precision == "bf16" and type(module) in (nn.Conv2d, nn.Linear):
                module.to(torch.bfloat16)
            if type(module) is nn.Conv2d:
                module.weight.data = module.weight.contiguous(memory_format=torch.channels_last)

        made = {id(tensor) for layer, _, _ in self.pairs for tensor in layer.parameters()}
        self.copies = {name: t for name, t in _tensors(self.net).items() if id(t) not in made}
        self.shared = {  # these take no memory, and no copying
            name: self.copies.pop(name)
            for name, source in model.named_parameters()
            if name in self.copies and _layout(self.copies[name]) == _layout(source)
        }
        self.matrices = []
        for name, shape in small.items():
            self.matrices.append(ConvAsMatrix(self.net.get_submodule(name), shape))
            self.net.set_submodule(name, self.matrices[-1])
        self.refresh()

    def __call__(self, x: Tensor) -> Tensor:
        if self.precision == "fp32":
            return self.net(x)
        with autocast(x.device, self.precision):
            return self.net(x).float()

    @torch.no_grad()
    def refresh(self) -> None:
        """Take the model's present weights, in place, so that compiled code stays valid."""
        source = _tensors(self.model)
        for name, tensor in self.copies.items():
            tensor.copy_(source[name])
        for name, tensor in self.shared.items():
            if tensor.data_ptr() != source[name].data_ptr():  # a layer may rebind its weight
                tensor.data = source[name].data
        for target, layer, norm in self.pairs:
            for tensor, value in zip(target.parameters(), folded(layer, norm), strict=True):
                tensor.copy_(value)
        for matrix in self.matrices:
            matrix.refresh()


class Original:
    """The model itself in eval mode, where a `FrozenCopy` of it would not work."""

    def __init__(self, model: nn.Module, precision: str) -> None:
        self.model, self.precision = model, precision

    def __call__(self, x: Tensor) -> Tensor:
        with evaluating(self.model), autocast(x.device, self.precision):
            return self.model(x).to(x.dtype)

    def refresh(self) -> None:
        pass


Quick = FrozenCopy | Original


def quick_copy(model: nn.Module, example: Tensor, precision: str = "fp32") -> Quick:
    """A `FrozenCopy`, if on `example` it gives the model's logits and a gradient."""
    # Anyone's model may object, say by calling `view` on a channels-last tensor.
    with suppress(Exception), evaluating(model), exact_float32(example.device):
        quick = FrozenCopy(model, example)
        if same_logits(model, quick, example):
            if precision != "fp32":
                quick = FrozenCopy(model, example, precision)
            input_gradient(quick, example, lambda logits: logits[:, 0])
            return quick
    return Original(model, precision)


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


def _layout(tensor: Tensor) -> object:
    return tensor.dtype, tensor.stride()


def _tensors(model: nn.Module) -> dict[str, Tensor]:
    return dict(model.named_parameters()) | dict(model.named_buffers())


def _small_convs(net: nn.Module, example: Tensor) -> dict[str, torch.Size]:
    """The input shape of each plain conv that is called once and is small enough."""
    calls = defaultdict(list)
    convs: dict[nn.Module, str] = {
        module: name
        for name, module in net.named_modules()
        if name
        and type(module) is nn.Conv2d
        and module.padding_mode == "zeros"
        and not (module._forward_hooks or module._forward_pre_hooks)
    }

    def note(conv: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        calls[convs[conv]].append((inputs[0].shape[1:], output[0].numel()))

    hooks = [conv.register_forward_hook(note) for conv in convs]
    net(example[:1])
    for hook in hooks:
        hook.remove()
    return {
        name: shape
        for name, [(shape, outputs), *later] in calls.items()
        if not later and shape.numel() * outputs <= MATRIX_ENTRIES
    }
