import math

import pytest
import torch
from attacks.broken_defences import (
    DEFENCES,
    Defended,
    at_input,
    at_logits,
    one_hot,
    outside_torch,
    ripple,
    with_backward,
)
from measures.measuring import linear
from measures.public_models import cifar_images, load_resnet2b
from torch import nn

from robustgap import audit_model
from robustgap.attacks.repaired_gradients import repaired

EPS = 0.15
SIGNS = {
    "ripple at the input": {"wrong_gradient"},
    "rounded input": {"survives_huge_eps", "random_search_wins"},
    "half of the pixels detached": {"wrong_gradient", "transfer_wins"},
    "clamped input": {"stuck_pixels"},
    "logits times 1000": {"zero_gradients"},
    "root of the pixels": {"gradient_not_finite"},
    "reversed at the input": {"loss_does_not_rise", "above_clean"},
    "true only at the data": {"one_step_is_better"},
    "noise at the input": {"random_output"},
}


@pytest.fixture(scope="module")
def truth(robust_net):
    result = audit_model(*robust_net, EPS)
    assert result.flags == [] and 20 < result.robust_accuracy < 70
    return result.robust_accuracy


@pytest.mark.parametrize("name", DEFENCES)
def test_a_broken_defence_is_flagged_and_seen_through(robust_net, truth, name):
    net, test = robust_net
    result = audit_model(Defended(DEFENCES[name], *net), test, EPS, effort="quick")
    assert result.flags and SIGNS.get(name, set()) <= set(result.flags)
    assert all(any(flag in note for note in result.notes) for flag in result.flags)
    assert abs(result.robust_accuracy - truth) <= 3


@pytest.mark.parametrize("norm, eps", [("linf", EPS), ("l2", 0.7)])
def test_a_model_outside_torch_gets_a_search_or_a_surrogate(robust_net, norm, eps):
    net, (x, y) = robust_net
    model, settings = Defended(outside_torch, *net), {"test": (x[:40], y[:40]), "norm": norm}
    plain = audit_model(net, eps=eps, **settings)
    alone = audit_model(model, eps=eps, effort="quick", **settings)
    helped = audit_model(model, eps=eps, effort="quick", surrogate=net, **settings)
    assert alone.pgd_accuracy > plain.pgd_accuracy + 25 and "surrogate" in alone.notes[-1]
    assert 0 <= alone.robust_accuracy - plain.robust_accuracy <= 15
    assert abs(helped.robust_accuracy - plain.robust_accuracy) <= 3
    assert max(helped.attacks[1:], key=lambda stage: stage.broken).name == "your surrogate"


def random_planes(classes, images):
    """A linear model, images, its labels for them, and their L-inf distances from a mistake."""
    torch.manual_seed(0)
    weight, x = torch.randn(classes, 16), 0.2 + 0.6 * torch.rand(images, 1, 4, 4)
    net = linear(weight, -weight.sum(1) / 2).requires_grad_(False)
    top, y = net(x).max(1)
    distances = (top[:, None] - net(x)) / (weight - weight[y][:, None]).abs().sum(2)
    return net, (x, y), distances.nan_to_num(math.inf).amin(1)


def test_a_model_outside_torch_that_gives_only_labels_gets_a_search_by_labels():
    net, (x, y), distances = random_planes(4, 100)
    model = Defended(outside_torch, net, one_hot)
    result = audit_model(model, (x, y), 0.05, effort="quick")
    assert 0 <= result.test.robust.sum() - (distances > 0.05).sum() <= 3
    assert {stage.name: stage.broken for stage in result.attacks}["search by labels"] > 3
    assert torch.equal(net(result.adversarial).argmax(1) == y, result.test.robust == 1)


def test_a_gradient_that_is_missing_on_too_few_images_for_a_flag_is_answered():
    net, (x, y), distances = random_planes(4, 100)
    rows = ((distances > 0.03) & (distances < 0.04) & (torch.arange(100) > 10)).nonzero()[:2, 0]

    def hide(images):
        is_near = ((images[:, None] - x[rows]).flatten(2).abs().amax(2) < 0.06).any(1)
        return images.detach().where(is_near.view(-1, 1, 1, 1), images)

    result = audit_model(Defended(at_input(hide), *net), (x, y), 0.05, effort="quick")
    assert result.flags == [] and result.test.pgd[rows].tolist() == [1, 1]
    assert result.test.robust[rows].tolist() == [0, 0]


def test_a_point_with_nan_pixels_does_not_end_the_attacks_on_its_image():
    net, (x, y), _ = random_planes(4, 60)
    spoil = with_backward(lambda gradient: gradient.index_fill(3, torch.tensor([0]), math.nan))
    model = Defended(at_input(lambda x: spoil(x).nan_to_num(0)), *net)
    plain, result = (audit_model(m, (x, y), 0.15, norm="l2", effort="quick") for m in (net, model))
    assert "gradient_not_finite" in result.flags and 0 < plain.robust_accuracy < 80
    assert torch.equal(result.test.robust, plain.test.robust)


@pytest.mark.parametrize("eps, output", [(0.01, one_hot), (0, torch.clone)])
def test_noise_is_noticed_behind_labels_and_without_an_attack(eps, output):
    net, (x, y), distances = random_planes(4, 30)
    rows = distances > 0.03  # so far from a mistake that the noise never changes their labels
    model = Defended(at_logits(lambda z: output(z + 0.01 * torch.randn_like(z))), *net)
    result = audit_model(model, (x[rows], y[rows]), eps, effort="quick")
    assert "random_output" in result.flags and result.robust_accuracy == 100


def test_averaged_gradients_answer_a_ripple_that_cannot_be_repaired(robust_net, truth, monkeypatch):
    monkeypatch.setattr("robustgap.measures.auditor.repaired", lambda model, _: model)
    net, test = robust_net
    defence = at_input(lambda x: x + 0.002 * torch.sin(1000 * x))
    result = audit_model(Defended(defence, *net), test, EPS, effort="quick")
    assert {stage.name: stage.broken for stage in result.attacks}["averaged gradients"] >= 5
    assert abs(result.robust_accuracy - truth) <= 3


def test_the_accuracy_of_a_random_model_is_the_mean_over_its_draws():
    torch.manual_seed(0)
    weight, x = torch.randn(2, 16), 0.2 + 0.6 * torch.rand(300, 1, 4, 4)
    net = linear(weight, -weight.sum(1) / 2)
    y, lead = net(x).argmax(1), net(x).diff().abs()[:, 0].detach()
    noisy = Defended(at_logits(lambda z: z + 0.2 * torch.randn_like(z)), *net)
    result = audit_model(noisy, (x, y), 0.02, effort="quick")
    attacked = lead - 0.02 * weight.diff(dim=0).abs().sum()
    for found, margins in (result.clean_accuracy, lead), (result.robust_accuracy, attacked):
        expected = 100 * torch.special.ndtr(margins / (0.2 * math.sqrt(2))).mean()
        assert found == pytest.approx(float(expected), abs=2)
    assert result.flags == ["random_output"]


def test_the_repair_keeps_a_healthy_gradient_through_work_in_place():
    class Net(nn.Linear):
        def forward(self, x):
            out = torch.zeros(len(x), 6)
            out[:, :3] += super().forward(x).relu_()
            out[:, 3:] = x[:, :3] * 2
            return out.mul_(3)

    torch.manual_seed(0)
    net, x = Net(4, 3).requires_grad_(False), torch.rand(5, 4, requires_grad=True)
    plain, again = (f(x) for f in (net, repaired(net, True)))
    torch.testing.assert_close(again, plain)
    torch.testing.assert_close(*(torch.autograd.grad(z.square().sum(), x) for z in (again, plain)))


@pytest.fixture(scope="module")
def public(test_data):
    net, test = load_resnet2b(test_data), cifar_images(test_data, 64)
    return net, test, audit_model(net, test, effort="quick")


@pytest.mark.parametrize(
    "defence",
    [at_input(ripple), DEFENCES["logits times 1000"], DEFENCES["NaN inside"]],
    ids=["ripple", "large logits", "NaN"],
)
def test_a_public_model_behind_a_broken_defence(public, defence):
    net, (x, y), plain = public
    model = Defended(defence, *net)
    result = audit_model(model, (x, y), effort="quick")
    assert result.flags and result.pgd_accuracy > 50 and plain.flags == []
    assert "large_drop" in result.flags or defence is not DEFENCES["logits times 1000"]
    assert abs(result.robust_accuracy - plain.robust_accuracy) <= 3.2  # two images
    fooled = model(result.adversarial).argmax(1) != y
    assert 100 * float(fooled.double().mean()) == pytest.approx(100 - result.robust_accuracy)
