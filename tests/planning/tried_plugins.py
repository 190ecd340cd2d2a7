"""Plug-ins as people write them. Some break a rule, and some only look as if they did."""

import copy
import itertools
import os
from collections import defaultdict

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from robustgap import attacks
from robustgap.errors import Refusal
from robustgap.measures import Value

COUNTER = itertools.count()
GENERATOR, FOR_DATA = np.random.default_rng(0), np.random.default_rng(1)
ANCHOR = []


def ce(model, x, y):
    return lambda: F.cross_entropy(model(x), y)


def fgsm(model, x, y, eps, backward=True):
    delta = torch.zeros_like(x, requires_grad=True)
    loss = F.cross_entropy(model(x + delta), y)
    if backward:
        loss.backward()
    gradient = delta.grad if backward else torch.autograd.grad(loss, delta)[0]
    return (x + eps * gradient.sign()).clamp(0, 1)


def own_attack(model, x, y, attacker, backward=True):
    with attacks.evaluating(model):
        return ce(model, fgsm(model, x, y, attacker.attack.eps, backward), y)


def attack_in_loss(model, x, y, attacker):
    return lambda: own_attack(model, x, y, attacker)()


def attack_in_training_mode(model, x, y, attacker):
    return ce(model, fgsm(model, x, y, 0.1, False), y)


def stays_in_eval(model, x, y, attacker):
    return ce(model, fgsm(model.eval(), x, y, 0.1, False), y)


def frozen_statistics(model, x, y, attacker):
    return ce(model.eval(), x, y)


def trains_only_in_loss(model, x, y, attacker):
    adversarial = fgsm(model.eval(), x, y, 0.1, False)

    def loss():
        value = ce(model.train(), adversarial, y)()
        model.eval()
        return value

    return loss


def freezes_late(model, x, y, attacker, epoch):
    adversarial = fgsm(model.eval(), x, y, 0.1, False)
    return ce(model.train(epoch < 3), adversarial, y)


def accumulates(model, x, y, attacker):
    ce(model, x, y)().backward()
    return ce(model, x, y)


def clears_in_loss(model, x, y, attacker):
    ce(model, x, y)().backward()
    return lambda: model.zero_grad() or ce(model, x, y)()


def one_by_one(model, x, y, attacker):
    return lambda: x.new_zeros(1) + ce(model, x, y)()


def unclamped(model, x, y, attacker):
    return ce(model, x + 0.1 * torch.randn_like(x).sign(), y)


def per_example(model, x, y, attacker):
    return lambda: F.cross_entropy(model(x), y, reduction="none")


def on_the_copy(model, x, y, attacker):
    return ce(attacker.network, x.requires_grad_(), y)


def infinite(model, x, y, attacker):
    return lambda: model(x).mul(0).log().mean()


def root_of_zero(model, x, y, attacker):
    return lambda: model(x).mul(0).sqrt().mean()


def precomputed(model, x, y, attacker):
    loss = ce(model, x, y)()
    return lambda: loss


def counts_in_loss(model, x, y, attacker, state):
    def loss():
        state["calls"] = state.get("calls", 0) + 1
        return ce(model, x, y)()

    return loss


def attacks_twice(model, x, y, attacker):
    return lambda: ce(model, attacker.cross_entropy(x, y), y)()


def global_warm_up(model, x, y, attacker):
    weight = min(1, (1 + next(COUNTER)) / 1000)
    return lambda: weight * ce(model, x, y)()


def global_anchor(model, x, y, attacker):
    if not ANCHOR:
        ANCHOR.append(model(x).detach().mean())
    return lambda: ce(model, x, y)() + (model(x).mean() - ANCHOR[0]).abs()


def keeps_weights(model, x, y, attacker, state):
    state.setdefault("start", model.state_dict())
    return ce(model, x, y)


def late_state(model, x, y, attacker, state, epoch):
    if epoch > 1:
        state["seen"] = defaultdict(lambda: 1)
    return ce(model, x, y)


def late_typo(model, x, y, attacker, epoch):
    return ce(model, x if epoch == 1 else x.clmap(0, 1), y)


def batch_sized(model, x, y, attacker, state):
    return ce(model, x + state.setdefault("delta", torch.zeros_like(x)), y)


def swallows(model, x, y, attacker, **rest):
    return ce(model, x, y)


def forwards(model, x, y, attacker, **rest):
    return lambda: F.cross_entropy(model(x), y, **rest)


def typo(model, x, y, attacker):
    return ce(model, attacker.cross_entrop(x, y), y)


def needs_gpu(model, x, y, attacker):
    raise AssertionError("Torch not compiled with CUDA enabled")


def needs_variable(model, x, y, attacker):
    return os.environ["ONLY_IN_JOBS"]


def hardest_twenty(model, x, y, attacker):
    if len(x) < 20:
        raise Refusal("Give a larger batch.")
    return lambda: F.cross_entropy(model(x), y, reduction="none").topk(20).values.mean()


def needs_real_width(model, x, y, attacker):
    assert len(next(model.parameters())) == 128
    return ce(model, x, y)


def needs_both_sizes(model, x, y, attacker):
    assert len(x) > 8, "batch"
    return needs_real_width(model, x, y, attacker)


def checkpointed(model, x, y, attacker):
    return ce(lambda x: checkpoint(model, x, use_reentrant=True), x.requires_grad_(), y)


def with_teacher(model, x, y, attacker):
    teacher = copy.deepcopy(model)
    for weight in teacher.parameters():
        weight.detach().zero_()
    assert not teacher(x).any()
    return ce(model, x, y)


def learned_temperature(model, x, y, attacker, state):
    if not state:
        state["both"] = torch.ones(2, requires_grad=True)
        state["first"] = state["both"].detach()[:1]
    elif state["both"].grad is not None:
        state["first"] -= state["both"].grad[0].sign() / 100
    return lambda: F.cross_entropy(model(x) * state["both"].prod(), y)


def off_at_first(model, x, y, attack, epoch):
    return lambda: 0.0 if epoch == 1 else model(x).square().mean()


def weighted_decay(model, x, y, attack):
    weight = model(x).detach().std()
    return lambda: weight * next(model.parameters()).square().sum()


def no_create_graph(model, x, y, attack):
    x.requires_grad_()
    return lambda: torch.autograd.grad(model(x).sum(), x)[0].norm()


def normalizes(x):
    return (x - 0.5) / 0.25


def rarely_brightens(x):
    return x + 0.2 * (torch.rand(()) > 0.9)


def on_the_cpu(x):
    return x * torch.rand(x.shape)


def dims(x):
    return x * torch.rand(())


def divides(x):
    return x / 255


def to_bytes(x):
    return (255 * x).byte()


def own_generator(x):
    return x * GENERATOR.uniform(0.5, 1)


def reseeds(x):
    torch.manual_seed(0)
    return x * torch.rand_like(x)


def scales(x, factor=1):
    return x * factor


class Lookahead(torch.optim.Optimizer):
    """Its count of steps is saved in the groups, so only a save after step k shows the loss."""

    def __init__(self, params, lr, k=5, saves=False):
        self.inner, self.saves = torch.optim.SGD(params, lr, momentum=0.9), saves
        self.param_groups, self.state = self.inner.param_groups, self.inner.state
        self.param_groups[0] |= {"k": k, "count": 0}
        self.slow = [p.detach().clone() for p in params]

    @torch.no_grad()
    def step(self):
        self.inner.step()
        (group,) = self.param_groups
        group["count"] += 1
        if group["count"] % group["k"] == 0:
            for slow, fast in zip(self.slow, group["params"], strict=True):
                fast.copy_(slow.lerp_(fast, 0.5))

    def state_dict(self):
        return self.inner.state_dict() | ({"slow": self.slow} if self.saves else {})

    def load_state_dict(self, state):
        self.slow = state.pop("slow", self.slow)
        self.inner.load_state_dict(state)


def on_copies(params, lr):
    return torch.optim.SGD([p.detach().clone() for p in params], lr)


class Collecting(torch.optim.SGD):
    def step(self):
        group = self.param_groups[0]
        group["count"] = group.get("count", 0) + 1
        if group["count"] % 16 == 0:
            super().step()


class Masked(torch.optim.SGD):
    def step(self):
        for p in self.param_groups[0]["params"]:
            mask = self.state[p].setdefault("mask", torch.rand_like(p) > 0.5)
            p.grad.masked_fill_(mask, 0)
        super().step()


class Forgetful(torch.optim.SGD):
    def step(self):
        if not self.state:
            self.count = 0
        self.count += 1
        super().step()


class FixedRate(torch.optim.SGD):
    def step(self):
        self.param_groups[0]["lr"] = self.defaults["lr"]
        super().step()


def of_epochs(progress):
    return progress // 30


def negative_late(progress):
    return 1 - 1.2 * progress


def counted(progress):
    return 0.99 ** next(COUNTER)


def linear(outputs=10, training=True, seed=None):
    if seed is not None:
        torch.manual_seed(seed)
    return nn.Sequential(nn.Flatten(), nn.Linear(64, outputs)).train(training)


class Listed(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers, self.last = [nn.Linear(64, 64)], nn.Linear(64, 10)

    def forward(self, x):
        return self.last(self.layers[0](x.flatten(1)))


class Counting(nn.Linear):
    def __init__(self):
        super().__init__(64, 10)
        self.calls = 1

    def forward(self, x):
        self.calls += self.training
        return super().forward(x.flatten(1)) / self.calls


def images(unseeded=False, path=None):
    x = (np.random.default_rng() if unseeded or path else FOR_DATA).random((200, 1, 8, 8))
    if path:
        (path / "cache").write_text(os.urandom(4).hex())
    y = np.arange(200) % 2
    return (x[:150], y[:150]), (x[150:], y[150:])


def on_the_nodes():
    return np.load("/only/on/the/nodes.npy")


def matrix(probe):
    return probe.logits()


def reserved(probe):
    return {"gap": 1.0}


def misspelt(probe):
    return probe.logit()


def tensor_error(probe):
    return Value(1.0, probe.logits().std(), 3)


def fiftieth(probe):
    return probe.logits()[:, 0].topk(50).values[-1]


def unseeded(probe):
    return np.random.default_rng().random()
