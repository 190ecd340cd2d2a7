"""Models small enough that each measure can be worked out by hand."""

import copy
import math
from statistics import NormalDist

import pytest
import torch
import torch.nn.functional as F
from measures.measuring import columns, linear, probe_of, take
from pytest import approx
from torch import nn

from robustgap import models
from robustgap.config.recipe import Attack

EPS = 0.05


@pytest.fixture
def plane():
    """Two classes with logits (s, -s) / 2, where s = w . (x - 0.5). No pixel is near 0 or 1."""
    torch.manual_seed(0)
    w = torch.randn(16)
    x = 0.3 + 0.4 * torch.rand(40, 1, 4, 4)
    s = ((x.flatten(1) - 0.5) @ w).double()
    y = (s < 0).long()
    y[:4] = 1 - y[:4]
    model = linear(torch.stack([w, -w]) / 2, torch.stack([-w.sum(), w.sum()]) / 4)
    return probe_of(model, (x, y), (x[:25], y[:25]), EPS, 40, 40), w.double(), s * (1 - 2 * y)


@pytest.mark.parametrize("suffix", ["", "_pgd"])
def test_margins_and_gradients_of_a_plane(plane, suffix):
    probe, w, margin = plane
    x = probe.train.batch(slice(None))[0].flatten(1).double()
    if suffix:
        margin = margin - EPS * w.abs().sum()
        x = x - EPS * w.sign() * (1 - 2 * probe.train.y[:, None])
    slope = torch.sigmoid(-margin)
    for name, expected in {
        "average_ce": F.softplus(-margin),
        "prob_margin": torch.tanh(margin / 2),
        "x_grad_norm": slope * w.norm(),
        "w_grad_norm": slope * (2 * (x.square().sum(1) + 1)).sqrt(),
    }.items():
        value = take(probe, name + suffix)
        assert value.value == approx(float(expected.mean()), rel=1e-5), name
        assert (value.stderr, value.n) == (approx(float(expected.std()) / 40**0.5, rel=1e-4), 40)
    ranked = torch.tanh(margin / 2).sort().values
    tenth = float(0.1 * ranked[3] + 0.9 * ranked[4])  # at position 39 / 10
    value = take(probe, "inverse_margin" + suffix)
    assert (value.value, value.details["margin"]) == approx((tenth**-2, tenth), rel=1e-3)


def test_the_papers_sigmoid_can_be_chosen(plane):
    probe, _, margin = plane
    expected = float(torch.tanh(margin / 4).mean())
    assert take(probe, "prob_margin", squash="sigmoid").value == approx(expected, rel=1e-5)


def test_errors_of_a_plane(plane):
    probe, w, margin = plane
    clean, robust = (100 * (m < 0).double() for m in (margin, margin - EPS * w.abs().sum()))
    values = columns(probe, "errors")
    assert {name: value.value for name, value in values.items()} == approx(
        {
            "train_error": 10,
            "test_error": float(clean[:25].mean()),
            "train_robust_error": float(robust.mean()),
            "test_robust_error": float(robust[:25].mean()),
            "test_robust_acc": 100 - float(robust[:25].mean()),
            "gap": float(robust[:25].mean() - robust.mean()),
        }
    )
    clean_gap = columns(probe, "clean_errors")["clean_gap"]
    assert clean_gap.value == approx(float(clean[:25].mean()) - 10)
    assert [value.n for value in values.values()] == [40, 25, 40, 25, 25, 25]
    assert values["gap"].stderr == approx(math.sqrt(robust.var() / 40 + robust[:25].var() / 25))


def test_local_lipschitz_constant_of_a_plane_is_its_l1_norm(plane):
    probe, w, _ = plane
    assert take(probe, "local_lip").value == approx(float(w.abs().sum()), rel=1e-5)
    assert take(probe, "local_lip", ascend="ratio").value < 0.99 * w.abs().sum()


def test_divergence_on_the_boundary_of_a_plane(plane):
    probe, w, _ = plane
    centre = torch.full((5, 1, 4, 4), 0.5), torch.zeros(5).long()
    expected = math.log(math.cosh(EPS * w.abs().sum() / 2))
    value = take(probe_of(probe.model, centre, eps=EPS), "kl_divergence")
    assert value.value == approx(expected, rel=1e-5)


def test_thickness_of_a_plane_is_the_width_of_its_band():
    # The lead is tanh(s / 2), so it lies in (0, 0.75) over a width of 2 atanh(0.75) / |w|.
    model = linear(torch.tensor([[1.0], [-1.0]]).expand(2, 64), torch.tensor([-32.0, 32.0]))
    x = torch.tensor([0.53, 0.45, 0.95]).view(3, 1, 1, 1).expand(3, 1, 8, 8)
    probe, width = probe_of(model, (x, torch.tensor([1, 1, 0]))), 2 * math.atanh(0.75) / 16
    value = take(probe, "boundary_thickness")
    assert value.value == approx(width, abs=1 / 128)
    assert value.n == 2  # the third image is too far from the boundary
    assert take(probe, "boundary_thickness", points=4096).value == approx(width, abs=1 / 4096)


def test_pacbayes_sigma_of_a_plane():
    # With noise, the margin 1 of the image x = 1 has variance 2 sigma^2, or sigma^2 / 2 if scaled.
    probe = probe_of(
        linear(torch.tensor([[0.5], [-0.5]])), (torch.ones(1, 1, 1, 1), torch.tensor([0]))
    )
    z = NormalDist().inv_cdf(0.9)
    settings = {"draws": 1000, "lowest": 0.3, "tolerance": 0.05}
    assert take(probe, "pacbayes_flat", **settings).value == approx(z * 2**0.5, rel=0.12)
    assert take(probe, "pacbayes_mag_flat", **settings).value == approx(z / 2**0.5, rel=0.12)


@pytest.mark.parametrize("name", ["pacbayes_flat", "pacbayes_mag_flat"])
def test_a_sigma_at_either_bound_is_flagged(name):
    image = torch.ones(1, 1, 1, 1)
    hopeless = probe_of(linear(torch.tensor([[1.0], [-1.0]])), (image, torch.tensor([1])))
    brittle = probe_of(linear(torch.tensor([[1e-9], [-1e-9]])), (image, torch.tensor([0])))
    for probe, bound in (hopeless, 0.5), (brittle, 1e5):
        value = take(probe, name)
        assert (value.value, value.flags) == (approx(bound), ("censored",))


def test_norms_of_a_network_worked_by_hand():
    conv, head = nn.Conv2d(1, 2, 1, bias=False), nn.Linear(2, 2)
    after, before = nn.BatchNorm2d(2, eps=1), nn.BatchNorm2d(2, eps=1)
    conv.weight.data = torch.tensor([3.0, -4.0]).view(2, 1, 1, 1)
    after.running_var.fill_(3), after.running_mean.fill_(2), after.weight.data.fill_(4)
    before.running_var.fill_(0), before.weight.data.copy_(torch.tensor([1.0, -3.0]))
    head.weight.data, head.bias.data = torch.tensor([[2.0, 0], [0, 1]]), torch.tensor([1.0, 2])
    net = nn.Sequential(conv, after, nn.ReLU(), before, nn.Flatten(), head)
    model = models.with_normalization(net, [0.9], [0.2])
    init = {name: torch.zeros_like(tensor) for name, tensor in model.state_dict().items()}
    probe = probe_of(model, (torch.rand(3, 1, 1, 1), torch.zeros(3).long()), init=init)
    # Fused: weights (6, -8) with biases -4, then diag(1, -3) with biases 0, then the head.
    for name, expected in {
        "num_params": 4 + 6 + 6,
        "path_norm": (36 + 16) * 1 * 4 + 1 + (64 + 16) * 9 * 1 + 4,
        "log_prod_of_spec": math.log(100 * 9 * 4),
        "log_prod_of_fro": math.log(100 * 10 * 5),
        "euclid_init_norm": (5 + 5**0.5) / 2,
    }.items():
        assert take(probe, name).value == approx(expected), name


@pytest.mark.parametrize("c", [0.05, 8])
def test_rescaling_a_relu_layer_moves_only_the_plain_sharpness(data, c):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(1, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(144, 10))
    scaled = copy.deepcopy(model)
    scaled[0].weight.data *= c
    scaled[0].bias.data *= c
    scaled[3].weight.data /= c
    one, other = probe_of(model, data[0]), probe_of(scaled, data[0])
    for name in "path_norm", "estimated_inv_sharpness", "estimated_inv_sharpness_pgd":
        assert take(other, name).value == approx(take(one, name).value, rel=1e-3)
    assert take(other, "estimated_sharpness").value > 2 * take(one, "estimated_sharpness").value


def test_gradient_norms_stay_exact_on_a_confident_example():
    # In float32, p_y is exactly 1 here, and the usual cross-entropy gives half this gradient.
    probe = probe_of(
        linear(torch.tensor([[30.0], [-30.0]])), (torch.ones(1, 1, 1, 1), torch.tensor([0]))
    )
    for name, factor in ("average_ce", 1), ("x_grad_norm", 60), ("w_grad_norm", 2**0.5):
        assert take(probe, name).value / math.exp(-60) == approx(factor, rel=1e-5)


@pytest.mark.parametrize("sigma", [0.001, 0.01])
def test_dispersion_of_a_plane_is_that_of_the_noise(plane, sigma):
    value = take(plane[0], "local_dispersion", sigma=sigma, draws=40)
    assert value.value == approx(2 * 16 * sigma**2, abs=3 * value.stderr)
    assert value.stderr < 0.02 * value.value
    assert sum(value.per_example) / 25 == approx(value.value, rel=1e-5)


def test_dispersion_uses_the_training_attack_and_its_switches(plane):
    # An attack of step 0 leaves its uniform start, whose variance is eps^2 / 3.
    model, still = plane[0].model, Attack(0.1, 1, 0.0)
    grey, black = ((torch.full((30, 1, 4, 4), v), torch.zeros(30).long()) for v in (0.5, 0.0))
    probe = probe_of(model, grey, few=30, training_attack=still)
    for random_start, variance in (True, 0.01**2 + 0.1**2 / 3), (False, 0.01**2):
        value = take(probe, "local_dispersion", draws=20, random_start=random_start)
        assert value.value == approx(32 * variance, rel=0.05)
    probe = probe_of(model, black, eps=0, few=30)
    for clip, share in (True, 1 / 2 - 1 / (2 * math.pi)), (False, 1):
        value = take(probe, "local_dispersion", draws=20, clip=clip)
        assert value.value == approx(32 * share * 0.01**2, rel=0.07)


def test_terms_of_the_bound(plane):
    assumed = {"lipschitz": 3, "loss_bound": 5, "failure_probability": math.exp(-20)}
    value = take(plane[0], "local_dispersion", **assumed)
    assert value.details["bound_dispersion"] == approx(6 * math.sqrt(value.value / 40))
    assert value.details["bound_radius"] == approx(2 * (3 * 4 * EPS + 5) / math.sqrt(40))
    assert value.details["bound_confidence"] == approx(5)
