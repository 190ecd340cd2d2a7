"""Each method, AWP and the optimizers compared with plain implementations of the formulas."""

import copy
import dataclasses

import pytest
import torch
from helpers import tiny
from torch import nn

from robustgap import attacks, models, training
from robustgap.config.component import Component
from robustgap.config.recipe import Attack, OptimizerConfig
from robustgap.models.attack_model import FrozenCopy
from robustgap.training.optimizers import WeightUpdate
from robustgap.training.step import Step
from robustgap.training.weight_perturbation import awp_weights, perturbed_backward

EPS = 0.1


def problem():
    torch.manual_seed(0)
    model = models.tiny_resnet(width=4).double()
    return model, torch.rand(6, 1, 8, 8).double(), torch.randint(10, (6,))


def plain_loss(method, z, z_adv, y):
    total = 0
    for p, q, label in zip(z.softmax(1), z_adv.softmax(1), y, strict=True):
        kl = (p * (p / q).log()).sum()
        rival = max(q[k] for k in range(10) if k != label)
        total += {
            "standard": -p[label].log(),
            "at": -q[label].log(),
            "trades": -p[label].log() + 6 * kl,
            "mart": -q[label].log() - (1.0001 - rival).log() + 6 * kl * (1 - p[label]),
        }[method]
    return total / len(y)


def plain_attack(method, model, x, y, steps):
    model = copy.deepcopy(model).eval()
    p = model(x).softmax(1).detach()
    noise = torch.empty_like(x).uniform_(-EPS, EPS) if method != "trades" else None
    point = (x + (0.001 * torch.randn(x.shape) if noise is None else noise)).clamp(0, 1)
    for _ in range(steps):
        q = model(point.requires_grad_()).softmax(1)
        loss = (p * (p / q).log()).sum() if method == "trades" else -q[range(6), y].log().sum()
        sign = torch.autograd.grad(loss, point)[0].sign()
        point = point.detach() + (EPS if steps == 1 else EPS / 4) * sign
        point = (x + (point - x).clamp(-EPS, EPS)).clamp(0, 1)
    return point


@pytest.mark.parametrize("rho", [None, 0.05])
@pytest.mark.parametrize("steps", [1, 10])
@pytest.mark.parametrize("method", ["standard", "at", "trades", "mart"])
def test_a_step_follows_the_formula(tmp_path, method, steps, rho):
    model, x, y = problem()
    model(x)  # statistics other than the initial ones, for the attack to use
    plain = copy.deepcopy(model)
    recipe = dataclasses.replace(
        tiny(tmp_path)[0].recipe,
        method=Component(f"robustgap.training.{method}"),
        attack=None if method == "standard" else Attack.of(EPS, steps),
        optimizer=OptimizerConfig("sgd", 0.9, 0.01, rho),
    )
    step = Step(model, recipe, "fp32", x)
    step.trained = model  # without the cast to float32
    torch.manual_seed(1)
    loss = step(x, y, 0.1)

    torch.manual_seed(1)
    adversarial = plain_attack(method, plain, x, y, steps)

    def loss_of(net):
        z = net(x) if method != "at" else None
        z_adv = net(adversarial) if method != "standard" else z
        return plain_loss(method, z_adv if z is None else z, z_adv, y)

    moved = copy.deepcopy(plain)
    expected = loss_of(plain)
    gradients = torch.autograd.grad(expected, list(plain.parameters()))
    if rho:
        for weight, gradient in zip(moved.parameters(), gradients, strict=True):
            if weight.dim() > 1:
                weight.data += rho * weight.data.norm() * gradient / gradient.norm()
        gradients = torch.autograd.grad(loss_of(moved), list(moved.parameters()))
    for weight, gradient in zip(plain.parameters(), gradients, strict=True):
        weight.data -= 0.1 * (gradient + 0.01 * weight.data)

    torch.testing.assert_close(loss, expected.detach(), rtol=1e-9, atol=1e-9)
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=1e-8, atol=1e-8)


@pytest.mark.parametrize("method", [training.trades, training.mart])
def test_a_saturated_softmax_gives_finite_gradients(method):
    clean = torch.tensor([[200.0, 0, 0]], requires_grad=True)
    attacked = torch.tensor([[0.0, 1, 0]], requires_grad=True)
    assert attacks.kl(clean, attacked).item() == pytest.approx(1.5514, abs=1e-4)

    class Fixed:
        kl = cross_entropy = staticmethod(lambda *_: attacked)

    method(lambda logits: logits, clean, torch.tensor([0]), Fixed)().backward()
    assert clean.grad.isfinite().all() and attacked.grad.isfinite().all()
    assert attacked.grad.abs().sum() > 0


def test_awp_of_radius_zero_is_plain_descent():
    model, x, y = problem()
    plain = copy.deepcopy(model)
    perturbed_backward(model, awp_weights(model, x), training.standard(model, x, y, None), 0.0)
    training.standard(plain, x, y, None)().backward()
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=0)
    for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
        assert torch.equal(ours.grad, theirs.grad)


def test_awp_restores_the_weights_exactly_and_survives_a_zero_gradient(tmp_path):
    model, x, y = problem()
    model.float().stem.unused = nn.Linear(2, 2)
    model.stem.forward = lambda x: model.stem[2](model.stem[1](model.stem[0](x)))
    before = [p.clone() for p in model.parameters()]
    perturbed_backward(
        model, awp_weights(model, x), training.standard(model, x.float(), y, None), 0.3
    )
    WeightUpdate(model, tiny(tmp_path)[0].recipe).step(0.0)
    assert all(map(torch.equal, before, model.parameters()))


def test_awp_moves_each_of_two_matrices_that_are_added_by_its_own_share():
    class Summed(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b = (nn.Parameter(scale * torch.randn(64, 10)) for scale in (0.1, 0.3))

        def forward(self, x):
            return x.flatten(1) @ (self.a + self.b)

    (_, x, y), model, seen = problem(), Summed().double(), []

    def loss():
        seen.append(torch.stack([model.a, model.b]).detach())
        return training.standard(model, x, y, None)()

    perturbed_backward(model, awp_weights(model, x), loss, 0.1)
    moves = (seen[1] - seen[0]).norm(dim=(1, 2)) / seen[0].norm(dim=(1, 2))
    assert moves.tolist() == pytest.approx([0.1, 0.1])


@pytest.mark.parametrize("sam", [False, True])
def test_a_layer_that_replaces_its_buffer_counts_only_the_unperturbed_pass(sam):
    class RunningMean(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("mean", torch.zeros(10))

        def forward(self, x):
            self.mean = 0.9 * self.mean + 0.1 * x.detach().mean(0)
            return x

    _, x, y = problem()
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 10), RunningMean()).double()
    expected = 0.1 * model[:2](x).mean(0)
    perturbed_backward(model, [model[1].weight], training.standard(model, x, y, None), 0.1, sam)
    torch.testing.assert_close(model[2].mean, expected)


def test_a_step_never_reads_a_value_from_the_device(tmp_path):
    # Meta tensors have no values, so any wait for one raises.
    for method in "at", "trades", "mart":
        recipe = dataclasses.replace(
            tiny(tmp_path)[0].recipe,
            method=Component(f"robustgap.training.{method}"),
            optimizer=OptimizerConfig("sgd", 0.9, 5e-4, 5e-3),
        )
        model, x, y = (part.to("meta") for part in problem())
        step = Step(model, recipe, "fp32", x)
        step.trained = model
        step.frozen = step.attacked = FrozenCopy(model, x)
        assert step(x, y, 0.1).shape == ()
