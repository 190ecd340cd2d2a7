import dataclasses
import os
import subprocess
import sys

import pytest
import torch
from helpers import ROOT, tiny
from torch import nn

from robustgap import models
from robustgap.config.conf_files import read_conf
from robustgap.config.parsing import parse_component
from robustgap.config.recipe import Attack
from robustgap.models.attack_model import FrozenCopy
from robustgap.models.fast_convs import ConvAsMatrix, StridedStem
from robustgap.training.step import Step


def named(name, shape=(3, 32, 32)):
    return models.build(parse_component("model", read_conf("model", name)), shape, 10)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name, count, key",
    [
        ("resnet18", 11_173_962, "layer2.0.shortcut.1.running_mean"),
        ("wrn28_10", 36_479_194, "block1.layer.0.convShortcut.weight"),
        ("wrn34_10", 46_160_474, "block3.layer.4.bn2.bias"),
    ],
)
def test_the_papers_models_have_their_size_and_take_a_step(tmp_path, name, count, key):
    model = named(name)
    assert sum(p.numel() for p in model.parameters()) == count
    assert key in model.state_dict()
    recipe = dataclasses.replace(tiny(tmp_path)[0].recipe, attack=Attack.of(8 / 255, 1))
    x, before = torch.rand(2, 3, 16, 16), model.conv1.weight.clone()
    assert Step(model, recipe, "fp32", x)(x, torch.arange(2), 0.1).isfinite()
    assert not torch.equal(model.conv1.weight, before)


def test_wide_convs_start_at_the_stated_scale():
    torch.manual_seed(0)
    weight = models.wide_resnet(10, 2).block3.layer[0].conv1.weight
    assert weight.std().item() == pytest.approx((2 / (9 * 128)) ** 0.5, rel=0.02)


def test_small_cnn_has_the_stated_layers():
    shapes = [tuple(p.shape) for p in named("small_cnn", (1, 28, 28)).parameters() if p.dim() > 1]
    convs = [(32, 1, 3, 3), (32, 32, 3, 3), (64, 32, 3, 3), (64, 64, 3, 3)]
    assert shapes == [*convs, (200, 1024), (200, 200), (10, 200)]


def scramble(model):
    for tensor in model.state_dict().values():
        if tensor.is_floating_point():
            tensor.mul_(0.5 + torch.rand_like(tensor))
            tensor.add_(0.1 * torch.rand_like(tensor) * (tensor.dim() == 1))


@pytest.mark.parametrize("precision, tolerance", [("fp32", 1e-5), ("bf16", 0.05)])
@pytest.mark.parametrize(
    "make, shape",
    [
        (models.tiny_cnn, (1, 8, 8)),
        (models.tiny_resnet, (1, 8, 8)),
        (lambda: models.tiny_preact(3, 4, 3, (13, 9)), (3, 13, 9)),
        (lambda: models.tiny_resnet(4, 16, 3, (32, 32)), (3, 32, 32)),
        (lambda: models.resnet(18, 4), (3, 16, 16)),
        (lambda: models.preact_resnet(50, 2), (3, 16, 16)),
        (lambda: models.wide_resnet(10, 1), (3, 16, 16)),
    ],
)
def test_a_frozen_copy_follows_its_model(make, shape, precision, tolerance):
    torch.manual_seed(0)
    model = models.with_normalization(make(), [0.4] * shape[0], [0.3] * shape[0]).eval()
    x = torch.rand(3, *shape)
    frozen = FrozenCopy(model, x, precision)
    stale = frozen(x)
    scramble(model)
    frozen.refresh()
    expected = model(x).detach()
    assert (stale - expected).norm() > tolerance * expected.norm()
    assert (frozen(x) - expected).norm() < tolerance * expected.norm()
    assert frozen(x).dtype == torch.float32


def test_a_frozen_copy_shares_the_weights_that_it_leaves_as_they_are():
    model = models.wide_resnet(10, 1).to(memory_format=torch.channels_last).eval()
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    copy = FrozenCopy(model, torch.rand(2, 3, 16, 16)).net
    ours, theirs = copy.block2.layer[0], model.block2.layer[0]
    assert ours.conv2.weight.data_ptr() == theirs.conv2.weight.data_ptr()
    assert ours.conv1.weight.data_ptr() != theirs.conv1.weight.data_ptr()  # folded
    assert theirs.conv2.weight.requires_grad and not ours.conv2.weight.requires_grad
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_a_frozen_copy_follows_a_layer_that_rebinds_its_weight():
    class Clipped(nn.Linear):
        def forward(self, x):
            self.weight.data = self.weight.clamp(-1, 1)
            return super().forward(x)

    model, x = nn.Sequential(nn.Flatten(), Clipped(64, 10)), torch.rand(2, 1, 8, 8)
    frozen = FrozenCopy(model, x)
    for _ in range(2):
        frozen(x), model(x)
        scramble(model)
        frozen.refresh()
        torch.testing.assert_close(frozen(x), model(x))


@pytest.mark.parametrize("seed", range(8))
def test_a_conv_as_a_matrix_is_that_conv(seed):
    torch.manual_seed(seed)
    kernel, stride, padding, dilation, groups = (int(n) for n in torch.randint(1, 3, (5,)))
    conv = nn.Conv2d(2, 4, kernel + 1, stride, padding - 1, dilation, groups).requires_grad_(False)
    x = torch.rand(3, 2, 7, 6)
    matrix = ConvAsMatrix(conv, x.shape[1:])
    matrix.refresh()
    torch.testing.assert_close(matrix(x), conv(x))


@pytest.mark.parametrize("seed", range(8))
def test_a_strided_stem_has_the_convs_result_and_gradient(seed):
    torch.manual_seed(seed)
    count, channels, rows, columns = torch.randint(1, 5, (4,)).tolist()
    conv = nn.Conv2d(channels, 5, 3, 2, 1, bias=seed % 2).requires_grad_(False)
    x = torch.rand(count, channels, 2 * rows, 2 * columns, requires_grad=True)
    ours, expected = StridedStem(conv)(x), conv(x)
    direction = torch.randn_like(expected)
    torch.testing.assert_close(ours, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y, x, direction) for y in (ours, expected)))


@pytest.mark.slow
def test_a_steps_gradients_are_those_of_float64_at_every_width():
    # In its own process: oneDNN reads the limit once, and the fault can corrupt memory.
    env = os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2", "PYTHONPATH": f"{ROOT}:{ROOT / 'tests'}"}
    env["OMP_WAIT_POLICY"] = "passive"  # on a busy machine its two threads would mostly spin
    script = [sys.executable, ROOT / "tests/models/gradient_check.py"]
    done = subprocess.run(script, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("agrees") == 10
