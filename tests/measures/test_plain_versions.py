"""Each measure compared with a slow, direct implementation of its formula, on a trained network.

These take the examples and the random numbers from the probe, and nothing else.
"""

import copy
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from measures.measuring import columns, digits, plain_pgd, probe_of, take, trained
from pytest import approx
from torch import nn
from torch.nn.utils import fuse_conv_bn_eval, parameters_to_vector, vector_to_parameters

from robustgap.attacks import gaussian_start
from robustgap.measures import flatness, gradients

both = pytest.mark.parametrize("suffix", ["", "_pgd"])


@pytest.fixture(scope="module")
def probe(network, data):
    return probe_of(network[0], *data, init=network[1], batch_size=7)


def attacked(model, x, y, start):
    return plain_pgd(lambda point: F.cross_entropy(model(point), y, reduction="sum"), x, start, 0.1)


def examples(probe, suffix="", count=32):
    x, y = probe.train.sample(count, seed=0).batch(slice(None))
    start = probe.starts("train", probe.positions()[:count])[0]
    return attacked(probe.model, x, y, start) if suffix else x, y


def fused_by_hand(model):
    model = copy.deepcopy(model)
    net, block = model.model, model.model.layer1

    def on_identity(bn):
        conv = nn.Conv2d(bn.num_features, bn.num_features, 1, bias=False).eval()
        nn.init.dirac_(conv.weight)
        return fuse_conv_bn_eval(conv, bn)

    net.stem, block.bn1 = fuse_conv_bn_eval(net.stem, block.bn1), nn.Identity()
    block.conv1, block.bn2 = fuse_conv_bn_eval(block.conv1, block.bn2), nn.Identity()
    net.bn = on_identity(net.bn)
    return model


def layers(model):
    return {n: m for n, m in model.named_modules() if isinstance(m, nn.Conv2d | nn.Linear)}


def test_errors(probe, data):
    values = columns(probe, "errors")
    for split, (x, y) in zip(("train", "test"), data, strict=True):
        start = probe.starts(split, torch.arange(len(x)))[0]
        assert 0.09 < start.abs().max() <= 0.1 and len(start.unique()) > 0.99 * start.numel()
        for name, images in ("error", x), ("robust_error", attacked(probe.model, x, y, start)):
            expected = 100 * float((probe.model(images).argmax(1) != y).double().mean())
            assert values[f"{split}_{name}"].value == approx(expected)
    assert values["train_error"].value < values["train_robust_error"].value < 100


def test_norms(probe, network):
    fused = fused_by_hand(network[0]).double()
    matrices = [m.weight.detach().flatten(1).numpy() for m in layers(fused).values()]
    distances = [
        torch.dist(layer.weight.detach(), network[1][f"{name}.weight"])
        for name, layer in layers(network[0]).items()
    ]
    vector_to_parameters(parameters_to_vector(fused.parameters()) ** 2, fused.parameters())
    for name, expected in {
        "num_params": len(parameters_to_vector(fused.parameters())),
        "path_norm": fused.model(torch.ones(1, 1, 8, 8).double()).sum().item(),
        "log_prod_of_spec": sum(math.log(np.linalg.norm(m, 2) ** 2) for m in matrices),
        "log_prod_of_fro": sum(math.log(np.linalg.norm(m, "fro") ** 2) for m in matrices),
        "euclid_init_norm": np.mean(distances),
    }.items():
        assert take(probe, name).value == approx(expected, rel=1e-5), name


@both
def test_margins(probe, suffix):
    x, y = examples(probe, suffix)
    p = probe.model(x).softmax(1).tolist()
    margins = [row[k] - max(row[:k] + row[k + 1 :]) for row, k in zip(p, y.tolist(), strict=True)]
    for name, expected in {
        "average_ce": F.cross_entropy(probe.model(x), y).item(),
        "prob_margin": np.mean(margins),
        "inverse_margin": np.quantile(margins, 0.1) ** -2,
    }.items():
        assert take(probe, name + suffix).value == approx(expected, rel=1e-4), name


def test_boundary_thickness(probe):
    model, values = probe.model, []
    for x in examples(probe, count=16)[0].split(1):
        i, point = model(x).argmax(1), x.clone()
        for _ in range(10):
            point.requires_grad_()
            (gradient,) = torch.autograd.grad(F.cross_entropy(model(point), i), point)
            offset = point.detach() + 0.2 * gradient / gradient.norm() - x
            point = (x + offset / max(1, offset.norm())).clamp(0, 1)
        if (j := model(point).argmax(1)) != i:
            p = model(torch.cat([t * x + (1 - t) * point for t in np.linspace(0, 1, 128)]))
            lead = p.softmax(1)[:, i] - p.softmax(1)[:, j]
            values.append(torch.dist(x, point) * ((lead > 0) & (lead < 0.75)).float().mean())
    value = take(probe, "boundary_thickness")
    assert (value.value, value.n) == (approx(np.mean(values), rel=2e-3), len(values))


def test_smoothness(probe):
    model, (x, _) = probe.model, examples(probe)

    def divergence(point):
        return F.kl_div(model(point).log_softmax(1), model(x).softmax(1), reduction="batchmean")

    def change(point):
        return (model(point) - model(x)).norm(p=1, dim=1)

    start = probe.noise(gaussian_start, probe.positions(), "kl_divergence")
    expected = divergence(plain_pgd(divergence, x, start, 0.1)).item()
    assert take(probe, "kl_divergence").value == approx(expected, rel=5e-3)
    start = probe.noise(gaussian_start, probe.positions(), "local_lip")
    point = plain_pgd(lambda point: change(point).sum(), x, start, 0.1)
    expected = (change(point) / (point - x).abs().amax((1, 2, 3))).mean().item()
    assert take(probe, "local_lip").value == approx(expected, rel=1e-3)


@both
@pytest.mark.parametrize("vmap_limit", [0, 10**6])
def test_gradient_norms(probe, network, suffix, vmap_limit, monkeypatch):
    monkeypatch.setattr(gradients, "VMAP_MAX_PARAMETERS", vmap_limit)
    model, of_x, of_w = copy.deepcopy(network[0]).double(), [], []
    for x, y in zip(*examples(probe, suffix), strict=True):
        x = x[None].double().requires_grad_()
        model.zero_grad()
        F.cross_entropy(model(x), y[None]).backward()
        of_x.append(x.grad.norm())
        of_w.append(parameters_to_vector(p.grad for p in model.parameters()).norm())
    assert take(probe, "x_grad_norm" + suffix).value == approx(np.mean(of_x), rel=1e-4)
    assert take(probe, "w_grad_norm" + suffix).value == approx(np.mean(of_w[:16]), rel=1e-4)


def test_w_grad_norm_counts_a_weight_that_is_read_from_a_list():
    class Listed(nn.Linear):
        def forward(self, x):
            return F.linear(x.flatten(1), *self.listed)

    model, (x, y) = Listed(64, 10), (part[:8] for part in digits())
    model.listed = [model.weight, model.bias]
    residual = model(x).softmax(1) - F.one_hot(y, 10)
    expected = residual.norm(dim=1) * (x.square().sum((1, 2, 3)) + 1).sqrt()
    assert take(probe_of(model, (x, y)), "w_grad_norm").value == approx(expected.mean().item())


@both
@pytest.mark.parametrize("name", ["estimated_sharpness", "estimated_inv_sharpness"])
def test_sharpness(probe, network, name, suffix):
    rises = []
    for x, y in zip(*(part[:30].split(10) for part in examples(probe, suffix)), strict=True):
        model = copy.deepcopy(network[0]).double()
        before = F.cross_entropy(model(x.double()), y)
        g = parameters_to_vector(torch.autograd.grad(before, list(model.parameters())))
        w = parameters_to_vector(model.parameters()).detach()
        t = w.abs() if "inv" in name else 1
        vector_to_parameters(w + 0.1 * t**2 * g / (t * g).norm(), model.parameters())
        rises.append((F.cross_entropy(model(x.double()), y) - before).item())
    value = take(probe, name + suffix, batch_size=10)
    expected = np.mean(rises), np.std(rises, ddof=1) / 3**0.5, 30
    assert (value.value, value.stderr, value.n) == approx(expected, rel=1e-3)


@pytest.mark.slow
@both
@pytest.mark.parametrize("name", ["pacbayes_flat", "pacbayes_mag_flat"])
@torch.no_grad()
def test_pacbayes(probe, network, data, name, suffix, monkeypatch):
    with torch.enable_grad():
        x, y = examples(probe, suffix, count=16)
    fused, noisy = fused_by_hand(network[0]), fused_by_hand(network[0])

    def mistakes(model):
        return int((model(x).argmax(1) != y).sum())

    def passes(sigma):
        rise = -10 * mistakes(fused)
        for draw in range(10):
            generator = probe.generator("pacbayes", draw)
            for moved, w in zip(noisy.parameters(), fused.parameters(), strict=True):
                variance = sigma**2 * w**2 + 1e-6 if "mag" in name else sigma**2
                moved.copy_(w + variance**0.5 * torch.randn(w.shape, generator=generator))
            rise += mistakes(noisy)
        return rise < 16  # a tenth of 10 draws of 16 examples

    low, high = math.log(1e-5), math.log(2)
    while high - low > math.log(1.02):
        middle = (low + high) / 2
        low, high = (middle, high) if passes(math.exp(middle)) else (low, middle)
    value = take(probe, name + suffix)
    assert (value.value, value.flags, value.n) == (approx(math.exp(-low)), (), 16)
    monkeypatch.setattr(flatness, "KEPT_NOISE_BYTES", 0)
    assert take(probe_of(network[0], *data, batch_size=7), name + suffix) == value


def test_average_flat(probe, network):
    (x, y), start = examples(probe, count=16), probe.starts("train", probe.positions(few=True))[0]

    def robust_loss(model):
        return F.cross_entropy(model(attacked(model, x, y, start)), y).item()

    losses = []
    for draw in range(10):
        noisy, generator = copy.deepcopy(network[0]), probe.generator("average_flat", draw)
        for layer in layers(noisy).values():
            for w in layer.parameters():
                v = torch.randn(w.shape, generator=generator)
                w.data += 0.5 * w.data.norm() * v / v.norm()
        losses.append(robust_loss(noisy))
    value = take(probe, "average_flat")
    assert value.value == approx(np.mean(losses) - robust_loss(network[0]), rel=1e-3)
    assert value.stderr > np.std(losses, ddof=1) / 10**0.5
    assert take(probe, "average_flat", rho=0, draws=2).value == approx(0, abs=1e-6)


def test_dispersion_matches_the_papers_mean_over_pairs(network, data):
    probe, pairs = probe_of(network[0], *data, few=6), 150
    value = take(probe, "local_dispersion", draws=60)
    x, y = (t.repeat_interleave(pairs, 0) for t in probe.test.sample(6, 0).batch(slice(None)))
    torch.manual_seed(0)

    def perturbed():
        noisy = (x + 0.01 * torch.randn_like(x)).clamp(0, 1)
        return attacked(probe.model, noisy, y, 0.2 * torch.rand_like(x) - 0.1)

    distances = (perturbed() - perturbed()).square().sum((1, 2, 3)).view(6, pairs)
    # On the same images only the draws differ. Ours are worth at least 30 pairs.
    noise = (distances.var(1) * (1 / pairs + 1 / 30)).sqrt()
    assert ((torch.tensor(value.per_example) - distances.mean(1)).abs() < 3 * noise).all()
    assert value.value == approx(distances.mean().item(), abs=value.stderr)
    assert value.value == approx(distances.mean().item(), rel=0.07)
    assert value.value > 3 * 2 * 64 * 0.01**2  # the attack, not just the noise


@pytest.mark.parametrize("count", [20, 50, 1000])
def test_the_errors_of_a_sample_are_those_of_its_images(count):
    x, y = digits()
    torch.manual_seed(0)
    model = trained(nn.Sequential(nn.Flatten(), nn.Linear(64, 10)), x[:200], y[:200])
    probe = probe_of(model, (x[:200], y[:200]), (x[200:300], y[200:300]))
    complete, sampled = columns(probe, "errors"), columns(probe, "errors", examples=count)
    index = probe.order("train")[:count]
    for name, images in ("error", x[index]), ("robust_error", probe.adversarial("train", index)):
        share, value = (
            (model(images).argmax(1) != y[index]).double().mean(),
            sampled[f"train_{name}"],
        )
        assert (value.value, value.n) == (pytest.approx(100 * float(share)), min(count, 200))
        assert value.stderr == pytest.approx(
            100 * float(share * (1 - share) / (value.n - 1)) ** 0.5
        )
        assert sampled[f"test_{name}"] == complete[f"test_{name}"]
    assert (sampled["gap"].stderr > complete["gap"].stderr) == (count < 200)
