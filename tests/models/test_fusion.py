import pytest
import torch
from measures.measuring import randomize_batch_norms
from torch import nn
from torchvision.ops import FrozenBatchNorm2d

from robustgap import models
from robustgap.models.fusion import Unfusable, fold_pairs, fuse


def batch_norms(model):
    return [m for m in model.modules() if isinstance(m, nn.modules.batchnorm._BatchNorm)]


@pytest.mark.parametrize(
    "make, pairs",
    [
        (lambda: models.resnet(width=4), 20),
        (lambda: models.preact_resnet(width=4), 8),
        (lambda: models.wide_resnet(depth=16, width=2), 7),
    ],
)
def test_fused_logits_match_under_random_statistics(make, pairs):
    torch.manual_seed(0)
    model, x = randomize_batch_norms(make()), torch.rand(4, 3, 16, 16)
    expected, count = model(x), len(batch_norms(model))
    fused = fuse(model, x[:1])
    assert (fused(x) - expected).abs().max() < 1e-4
    assert len(fold_pairs(model, x)) == pairs
    assert not batch_norms(fused) and len(batch_norms(model)) == count
    assert torch.equal(model(x), expected)


class Tangle(nn.Module):
    """Its modules are declared in an order that suggests only wrong pairs."""

    def __init__(self):
        super().__init__()
        self.forked, self.late = nn.Conv2d(1, 3, 1), nn.BatchNorm2d(3)
        self.twice, self.after_fork = nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3, affine=False)
        self.grouped, self.after_twice = nn.Conv2d(3, 3, 1, groups=3), nn.BatchNorm2d(3)
        self.head = nn.Sequential(nn.Flatten(), nn.Linear(12, 5), nn.BatchNorm1d(5), nn.ReLU())
        self.last = nn.BatchNorm1d(5)

    def forward(self, x):
        x = self.forked(x)
        x = self.after_twice(self.twice(self.twice(self.after_fork(x) + x)))
        return self.last(self.head(self.late(self.grouped(x))))


def test_pairs_come_from_the_graph():
    torch.manual_seed(0)
    model, x = randomize_batch_norms(Tangle()), torch.rand(4, 1, 2, 2)
    assert fold_pairs(model, x) == [("grouped", "late"), ("head.1", "head.2")]
    fused = fuse(model, x)
    assert torch.allclose(fused(x), model(x), atol=1e-5)
    assert fused.after_fork.weight.shape == (3, 3, 1, 1) and fused.last.weight.shape == (5, 5)


def test_a_batch_norm_over_another_axis_gets_its_own_layer():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Flatten(1, 2), nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Flatten())
    x = torch.rand(4, 1, 3, 3)
    assert torch.allclose(fuse(randomize_batch_norms(model), x)(x), model(x), atol=1e-5)


def test_a_batch_norm_with_its_own_activation_or_frozen_statistics_is_folded():
    class NormAndRelu(nn.BatchNorm2d):
        def forward(self, x):
            return super().forward(x).relu()

    torch.manual_seed(0)
    frozen, x = FrozenBatchNorm2d(8), torch.rand(4, 1, 2, 2)
    frozen.running_var.uniform_(0.5, 2)
    layers = nn.Conv2d(1, 8, 1), NormAndRelu(8), NormAndRelu(8), nn.Conv2d(8, 8, 1), frozen
    model = randomize_batch_norms(nn.Sequential(*layers, nn.Flatten()))
    assert fold_pairs(model, x) == []  # training's copy folds only torch's own classes
    fused = fuse(model, x)
    assert torch.allclose(fused(x), model(x), atol=1e-5)
    assert [p.shape[:2] for p in fused.parameters() if p.dim() > 1] == [(8, 1), (8, 8), (8, 8)]


def test_a_fusion_that_changes_the_logits_is_rejected():
    class Doubled(nn.BatchNorm2d):
        def forward(self, x):
            return super().forward(x.abs())

    torch.manual_seed(0)
    model = randomize_batch_norms(nn.Sequential(nn.Conv2d(1, 8, 1), Doubled(8), nn.Flatten()))
    with pytest.raises(Unfusable, match="logits change"):
        fuse(model, torch.rand(4, 1, 2, 2))
