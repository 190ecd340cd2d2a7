import copy
import math
import sys
import warnings

import pytest
import torch
from measures.measuring import FUSED, KNOWN, linear, randomize_batch_norms
from pytest import approx
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import robustgap
from robustgap import models
from robustgap.config.parsing import built_in_measures
from robustgap.errors import Refusal
from robustgap.measures import strong_attacks

FEWEST = {
    name: {key: n for key, n in {"draws": 1, "points": 4, "tolerance": 1}.items() if key in params}
    for name, measure in built_in_measures("kim2023").items()
    if (params := measure.params)
}
NORMS = FUSED[:4]


def everything(model, train, test, **options):
    options = {"eps": 0.1, "examples": 6, "few_examples": 3, "steps": 2} | options
    return robustgap.evaluate(model, train, test, settings=FEWEST, **options)


def test_the_model_and_the_random_state_are_left_as_they_were(network, data):
    model = copy.deepcopy(network[0]).train()
    model.model.bn.eval()
    model.model.stem.weight.requires_grad = False
    model.model.bn.weight.grad = torch.ones(8)
    state, random = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    modes = [module.training for module in model.modules()]
    result = everything(model, *data, init=network[1])
    assert len(result) == 27 + 6 + 2 and not result.reasons
    assert all(type(value) is float for value in result.values())
    assert all(torch.equal(tensor, state[name]) for name, tensor in model.state_dict().items())
    assert [module.training for module in model.modules()] == modes
    assert torch.equal(torch.get_rng_state(), random)
    assert not model.model.stem.weight.requires_grad and model.model.bn.weight.requires_grad
    assert model.model.bn.weight.grad.sum() == 8 and model.model.bn.bias.grad is None

    frozen = nn.DataParallel(copy.deepcopy(network[0]).double().requires_grad_(False))
    with torch.inference_mode():
        assert everything(frozen, *data, init=network[1]) == result


def test_tensors_arrays_datasets_and_loaders_give_the_same(network, data):
    (x, y), test = data
    dataset, options = TensorDataset(x, y), {"examples": 9, "attack_check": False}

    def values(train):
        return robustgap.evaluate(network[0], train, test, 0.1, ["average_ce_pgd"], **options)

    expected = values((x, y))
    for train in (
        (x.double().numpy(), y.tolist()),
        dataset,
        [(image, int(label)) for image, label in dataset],
        DataLoader(dataset, 10, shuffle=True, drop_last=True),
    ):
        assert values(train) == expected


class Homemade(nn.Module):
    """Normalises by itself, calls `view`, keeps a layer that it never uses, and may branch."""

    def __init__(self, branches, norm):
        super().__init__()
        self.conv, self.norm, self.branches = nn.Conv2d(1, 3, 3), norm, branches
        self.unused, self.head = nn.Conv2d(3, 3, 1), nn.Linear(108, 10)

    def forward(self, x):
        if self.branches and x.min() > 1:
            x = x / 255
        return self.head(self.norm(self.conv((x - 0.3) / 0.2)).relu().view(len(x), -1))


def test_a_model_that_branches_gives_what_its_plain_twin_does(data):
    def measured(branches):
        torch.manual_seed(0)
        return everything(randomize_batch_norms(Homemade(branches, nn.BatchNorm2d(3))), *data)

    branching = measured(True)
    assert branching == approx(measured(False), nan_ok=True)
    assert list(branching.reasons) == ["euclid_init_norm"]


def test_unused_layers_and_a_models_own_normalisation_count_nowhere(data):
    torch.manual_seed(0)
    model = Homemade(True, nn.Identity())
    net = nn.Sequential(model.conv, nn.ReLU(), nn.Flatten(), model.head)
    twin = models.with_normalization(net, [0.3], [0.2])
    results = [
        everything(one, *data, init={k: 0 * t for k, t in one.state_dict().items()})
        for one in (model, twin)
    ]
    assert results[0]["num_params"] == 30 + 1090 and not results[0].reasons
    assert results[0] == approx(results[1], rel=1e-3)


def test_a_torchscript_model_loses_only_what_needs_its_layers(data):
    torch.manual_seed(0)
    with warnings.catch_warnings(action="ignore"):
        scripted = torch.jit.script(linear(torch.randn(10, 64)))
    result = robustgap.evaluate(scripted, *data, measures=[*NORMS, "w_grad_norm"], steps=1)
    assert list(result.reasons) == NORMS and "TorchScript" in result.reasons["path_norm"]


def test_a_standard_model_with_no_robustness_has_no_silent_zero(network, data):
    model, init = network
    result = everything(model, *data, eps=0.6, steps=10, init=init)
    assert result["train_robust_error"] == result["test_robust_error"] == 100
    measures = {name: value for name, value in result.items() if name in KNOWN}
    assert len(measures) == 27 and all(math.isfinite(v) and v != 0 for v in measures.values())
    assert result.records["pacbayes_flat_pgd"].flags == ("censored",)


@pytest.mark.parametrize(
    "make", [lambda: models.resnet(width=4), lambda: models.wide_resnet(10, 2)]
)
def test_all_run_on_narrow_forms_of_the_papers_architectures(make):
    torch.manual_seed(0)
    model, data = randomize_batch_norms(make()), (torch.rand(2, 3, 8, 8), torch.tensor([0, 1]))
    result = everything(model, data, data, init=make().state_dict(), steps=1)
    assert result.reasons.keys() <= {"boundary_thickness"}  # no prediction need change


def test_the_dispersion_with_its_own_settings(network, data):
    settings = {"local_dispersion": {"sigma": 0.005, "examples": 5}}
    result = robustgap.evaluate(network[0], *data, 0.1, ["local_dispersion"], settings=settings)
    record = result.records["local_dispersion"]
    assert (len(record.per_example), record.details["sigma"]) == (5, 0.005)
    assert result["local_dispersion"] == approx(sum(record.per_example) / 5, rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("classes, eps", [(10, 0.008), (2, 0.02), (3, 0.015), (5, 0.01)])
def test_autoattack_reaches_the_exact_robust_error_of_a_linear_model(classes, eps, monkeypatch):
    def shortened(*args):
        """FAB and Square spend their whole budget on the images that no attack can break."""
        adversary = standard(*args)
        adversary.fab.n_iter, adversary.square.n_queries = 5, 50
        return adversary

    standard = strong_attacks._standard_autoattack
    monkeypatch.setattr(strong_attacks, "_standard_autoattack", shortened)
    torch.manual_seed(0)
    weight = torch.randn(classes, 16)
    x = 0.3 + 0.4 * torch.rand(24, 1, 4, 4)
    model = linear(weight, -weight.sum(1) / 2)
    logits = model(x).detach()
    y = logits.argmax(1)
    lead = logits.gather(1, y[:, None]) - logits
    broken = (lead < eps * (weight[y, None] - weight).abs().sum(2)).any(1)
    # Every test image can be broken, so that only the training split pays for all four attacks.
    train, test = (x, y), (x[broken], y[broken])
    result = robustgap.evaluate(model, train, test, eps, ["gap_autoattack"])
    exact = 100 * float(broken.double().mean())
    assert 10 < exact < 90
    assert result["train_autoattack_error"] == approx(exact)
    assert (result["test_autoattack_error"], result["gap_autoattack"]) == approx((100, 100 - exact))


def test_autoattack_shows_progress_and_can_leave_out_the_training_images(monkeypatch, capsys):
    monkeypatch.setattr("robustgap.progress.SECONDS", 0)
    model, data = linear(torch.eye(2)), (torch.tensor([[[[0.51, 0.5]]]]), torch.tensor([0]))
    settings = {"gap_autoattack": {"train": False}}
    result = robustgap.evaluate(model, data, data, measures=list(settings), settings=settings)
    assert result["test_autoattack_error"] == 100
    assert "train=false" in result.reasons["gap_autoattack"]
    shown = capsys.readouterr().err
    assert "AutoAttack on 1 test images: apgd-ce" in shown and "1 train images" not in shown


def test_autoattack_says_what_it_needs(monkeypatch):
    model, data = linear(torch.eye(2)), (torch.rand(2, 1, 1, 2), torch.tensor([0, 1]))
    monkeypatch.setitem(sys.modules, "pyautoattack", None)
    result = robustgap.evaluate(model, data, data, measures=["gap_autoattack", "average_ce"])
    assert "pip install" in result.reasons["test_autoattack_error"] and result["average_ce"] > 0


@pytest.mark.parametrize(
    "change, message",
    [
        (lambda x, y: {"eps": 8}, "8/255"),
        (lambda x, y: {"measures": ["path_nrm"]}, "Did you mean 'path_norm'"),
        (lambda x, y: {"settings": {"average_flat": {"roh": 1}}}, "Did you mean 'rho'"),
        (lambda x, y: {"settings": {"local_dispersion": {}}}, "not in measures"),
        (lambda x, y: {"train": ((x - 0.3) / 0.2, y)}, "not normalised"),
        (lambda x, y: {"train": (x, y[:-1])}, "48 images but 47 labels"),
        (lambda x, y: {"train": (x[:0], y[:0])}, "holds no images"),
        (lambda x, y: {"train": x}, "train is a Tensor"),
        (lambda x, y: {"train": (x[..., :6], y)}, "Resize them"),
        (lambda x, y: {"test": (x, y + 1)}, "only 10 logits"),
        (lambda x, y: {"model": nn.Conv2d(1, 10, 7)}, "one row of logits"),
        (lambda x, y: {"model": nn.Conv2d(3, 10, 8)}, "fails on images of shape"),
        (lambda x, y: {"init": nn.ReLU()}, "must be a state dict"),
    ],
)
def test_refusals(network, data, change, message):
    arguments = {"model": network[0], "train": data[0], "test": data[1]} | change(*data[0])
    with pytest.raises(Refusal, match=message):
        robustgap.evaluate(**arguments)


def test_a_list_of_measures_can_be_named_and_validation_images_get_their_errors():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(16, 2))
    x = 0.2 + 0.6 * torch.rand(90, 1, 4, 4)
    y = model(x + 0.1 * torch.randn_like(x)).argmax(1)
    train, test, val = zip(x.split(30), y.split(30), strict=True)
    values = robustgap.evaluate(model, train, test, 0.02, ["basic", "path_norm"], val=val)
    assert {"x_grad_norm_pgd", "path_norm"} < values.keys() and "log_prod_of_fro" not in values
    # For a linear model with two classes, the best attack lowers the margin by a known amount.
    margin = model(val[0]).diff()[:, 0] * (2 * val[1] - 1)
    drop = 0.02 * model[1].weight.diff(dim=0).abs().sum()
    assert values["val_error"] == pytest.approx(100 * (margin < 0).sum().item() / 30)
    assert values["val_robust_acc"] == pytest.approx(100 * (margin > drop).sum().item() / 30)
    plain = robustgap.evaluate(model, train, test, 0.02, "basic")
    assert plain.items() < values.items() and "val_error" not in plain
    with pytest.raises(Refusal, match="but val has"):
        robustgap.evaluate(model, train, test, val=(x[:, :, :2], y))
