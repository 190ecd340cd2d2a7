"""The settings beyond the paper's recipe, against plain versions of them."""

import copy
import dataclasses
import math

import pytest
import torch
import torch.nn.functional as F
from helpers import TINY, collected, planned, refused, run, tiny
from torch import nn
from training.interrupting import PLUGINS, RECIPES, outcome, train_with_stops

from robustgap import attacks, models, training
from robustgap.config import Attack
from robustgap.data.load import load_data
from robustgap.errors import Refusal
from robustgap.planning import preflight
from robustgap.scheduling.stages import measure_task, train_task
from robustgap.store.tensors import load_tensors
from robustgap.training.methods import Attacker
from robustgap.training.step import Step

ATTACK = Attack.of(0.1, 2)


def problem():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(16, 8), nn.Tanh(), nn.Linear(8, 3)).double()
    return model, torch.rand(6, 1, 4, 4, dtype=torch.float64), torch.arange(6) % 3


def gradient_at(model, x, y, **options):
    x = x.clone().requires_grad_()
    return torch.autograd.grad(F.cross_entropy(model(x), y), x, **options)[0]


@pytest.mark.parametrize("method", ["standard", "at", "trades", "mart", "nfgsm"])
def test_smoothing_changes_only_the_cross_entropy_on_the_labels(method):
    model, x, y = problem()
    seen, losses = [], []

    def recording(images):
        seen.append(images)
        return model(images)

    for smoothing in 0, 0.2:
        torch.manual_seed(1)
        attacker = Attacker(model, ATTACK, model)
        losses.append(
            getattr(training, method)(recording, x, y, attacker, label_smoothing=smoothing)()
        )
    half = len(seen) // 2
    assert all(map(torch.equal, seen[:half], seen[half:]))  # the attack is the same
    log_p = model(x if method == "trades" else seen[-1]).log_softmax(1)
    change = 0.2 * (log_p[torch.arange(6), y].mean() - log_p.mean())
    torch.testing.assert_close(losses[1] - losses[0], change)


@pytest.mark.parametrize("settings", [{}, {"clip_start": False}, {"alpha": 0.8}])
def test_nfgsm_steps_once_from_strong_noise_and_does_not_project(settings):
    model, x, y = problem()
    seen = []
    torch.manual_seed(1)
    attacker = Attacker(model, ATTACK, model)
    training.nfgsm(
        lambda images: seen.append(images) or model(images), x, y, attacker, **settings
    )()
    torch.manual_seed(1)
    noisy = x + torch.empty_like(x).uniform_(-0.2, 0.2)
    assert noisy.min() < 0 and noisy.max() > 1
    noisy = noisy.clamp(0, 1) if settings.get("clip_start", True) else noisy
    step = 0.1 * settings.get("alpha", 1)
    expected = (noisy + step * gradient_at(model, noisy, y).sign()).clamp(0, 1)
    torch.testing.assert_close(seen[0], expected)
    assert 0.15 + step < (seen[0] - x).abs().max() <= 0.2 + step


def test_gradient_alignment_matches_a_loop_over_the_examples():
    model, x, y = problem()
    torch.manual_seed(1)
    ours = training.grad_align(model, x, y, ATTACK, weight=0.7)()
    torch.manual_seed(1)
    nearby, terms = x + attacks.uniform_start(x, ATTACK, None), []
    for i in range(len(x)):
        a, b = (gradient_at(model, z[[i]], y[[i]], create_graph=True) for z in (x, nearby))
        terms.append(1 - (a * b).sum() / a.norm() / b.norm())
    expected = 0.7 * torch.stack(terms).mean()
    torch.testing.assert_close(ours, expected)
    gradients = (torch.autograd.grad(loss, list(model.parameters())) for loss in (ours, expected))
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("settings", [{}, {"train_mode": False}])
def test_gradient_alignment_normalises_each_batch_with_its_own_statistics(settings):
    torch.manual_seed(0)
    model, x, y = models.tiny_resnet().double(), torch.rand(8, 1, 8, 8).double(), torch.arange(8)
    plain = copy.deepcopy(model).train(not settings)
    torch.manual_seed(1)
    ours = training.grad_align(model, x, y, ATTACK, weight=1, **settings)()
    torch.manual_seed(1)
    nearby = x + attacks.uniform_start(x, ATTACK, None)
    a, b = (gradient_at(plain, z, y, create_graph=True).flatten(1) for z in (x, nearby))
    expected = 1 - ((a * b).sum(1) / a.norm(dim=1) / b.norm(dim=1)).mean()
    torch.testing.assert_close(ours, expected)
    torch.testing.assert_close(
        torch.autograd.grad(ours, list(model.parameters())),
        torch.autograd.grad(expected, list(plain.parameters())),
    )


@pytest.mark.parametrize("scale", [0, 1, 40, 1e4])
def test_gradient_alignment_is_finite_for_any_confidence_and_keeps_batch_statistics(scale):
    torch.manual_seed(0)
    model, x = models.tiny_resnet(), torch.rand(8, 1, 8, 8)
    model.linear.weight.data *= 10 * scale
    y, before = model.eval()(x).argmax(1), copy.deepcopy(model.train().state_dict())
    training.grad_align(model, x, y, ATTACK)().backward()
    assert all(p.grad.isfinite().all() for p in model.parameters() if p.grad is not None)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert model.training


def test_the_average_follows_its_formula_and_leaves_training_as_it_is(tmp_path):
    torch.manual_seed(0)
    model, x, y = models.tiny_resnet(), torch.rand(8, 1, 8, 8), torch.arange(8)
    recipe = tiny(tmp_path, "averaging=ema", "averaging.decay=0.3")[0].recipe
    plain = Step(copy.deepcopy(model), dataclasses.replace(recipe, averaging=None), "fp32", x)
    step, expected = Step(model, recipe, "fp32", x), copy.deepcopy(model.state_dict())
    for t in range(6):
        for one in step, plain:
            torch.manual_seed(t)
            one(x, y, 0.1)
        d = min(0.3, (1 + t) / (10 + t))
        for name, weight in plain.model.named_parameters():
            expected[name] = d * expected[name] + (1 - d) * weight.detach()
    expected |= dict(plain.model.named_buffers())
    torch.testing.assert_close(step.state.eval_model.state_dict(), expected)
    torch.testing.assert_close(model.state_dict(), plain.model.state_dict(), rtol=0, atol=0)


def test_the_average_is_what_is_validated_and_stored(tmp_path, monkeypatch):
    steps, create = [], Step.__init__
    monkeypatch.setattr(Step, "__init__", lambda *args: create(*args) or steps.append(args[0]))
    task, runtime, folder = tiny(tmp_path, "averaging=ema", "schedule=cosine", "keep_epochs=3")
    train_task(task, runtime)
    average, key = steps[0].state.eval_model.eval(), "model.linear.weight"
    assert not torch.equal(average.state_dict()[key], steps[0].model.state_dict()[key])
    for checkpoint in "last", "epoch0003":
        stored = load_tensors(folder.weights(checkpoint))[0]
        torch.testing.assert_close(stored, dict(average.state_dict()), rtol=0, atol=0)
    x, y = load_data(task.recipe.dataset, None, runtime.data_dir, torch.device("cpu")).val.batch(
        slice(None)
    )
    error = 100 * (average(x).argmax(1) != y).double().mean()
    assert folder.history()[-1]["val_error"] == pytest.approx(error)
    rates = [0.05 * (1 + math.cos(math.pi * epoch / 3)) / 2 for epoch in range(3)]
    assert [row["lr"] for row in folder.history()] == pytest.approx(rates)


@pytest.mark.parametrize("name", RECIPES)
def test_a_killed_run_resumes_bit_for_bit_also_with_awp(tmp_path, name):
    args = *RECIPES[name], "++optimizer.rho=5e-3", "keep_epochs=[1]", "epochs=2"
    whole = train_with_stops(tmp_path / "whole", args, stops=())
    resumed = train_with_stops(tmp_path / "resumed", args, stops=(1, 3, 5))
    # An epoch has three steps, so the second stop comes before an evaluation.
    starts = [(start["epoch"], start["step"]) for start in resumed.record()["starts"]]
    assert starts == [(0, 0), (0, 1), (0, 3), (1, 2)]
    assert whole.result().status == "done" and outcome(resumed) == outcome(whole)


@pytest.mark.parametrize(
    "name",
    [
        "resnet18",
        "preact_resnet18",
        "wrn28_10",
        "small_cnn",
        "tiny_cnn",
        "tiny_resnet",
        "tiny_preact",
        "tiny_vit",
    ],
)
def test_silu_replaces_every_relu(tmp_path, name):
    narrow = ["model.width=1"] * name.startswith("wrn") + ["model.width=4"] * ("18" in name)
    recipe = tiny(tmp_path, f"model={name}", "model.activation=silu", *narrow)[0].recipe
    with torch.profiler.profile() as profile:
        models.build(recipe.model, (1, 16, 16), 10)(torch.rand(2, 1, 16, 16))
    called = " ".join(event.name for event in profile.events())
    assert "silu" in called and "relu" not in called and "gelu" not in called


def test_the_transformer_block_is_that_of_torch():
    torch.manual_seed(0)
    block, x = models.tiny_vit().blocks[0], torch.randn(2, 16, 32)
    reference = nn.TransformerEncoderLayer(32, 4, 64, 0, batch_first=True, norm_first=True)
    layers = block.qkv, block.proj, block.mlp[0], block.mlp[2], block.norm1, block.norm2
    ours = [p for layer in layers for p in layer.parameters()]
    reference.load_state_dict(dict(zip(reference.state_dict(), ours, strict=True)))
    torch.testing.assert_close(block(x), reference(x))


@pytest.mark.slow
def test_a_timm_architecture_trains_and_a_misspelt_one_is_refused(tmp_path):
    args = "model=timm", "epochs=1", "averaging=ema", "optimizer=awp"
    task, runtime, folder = tiny(tmp_path, *args, "model.name=test_resnet")
    train_task(task, runtime)
    assert folder.result().status == "done"
    with pytest.raises(Refusal, match="timm has no model 'resnet188'.*resnet18"):
        train_task(*tiny(tmp_path, *args, "model.name=resnet188")[:2])
    with pytest.raises(Refusal, match="timm has no model"):
        preflight.check_code([tiny(tmp_path, *args, "model.name=resnet188")[0]], runtime)


@pytest.mark.slow
def test_a_study_uses_every_kind_of_plugin_in_its_workers(tmp_path):
    args = *RECIPES["plugins"], "name=mine", "epochs=3", "steps=1", "measures=basic"
    run("study", *args, "grid.schedule.power=[1,2]", "cluster.workers=1", cwd=tmp_path)
    assert (tmp_path / "outputs/reports/mine/table.csv").read_text().count("\n") == 3
    assert "2 done" in run("status", "name=mine", cwd=tmp_path)  # without the plug-ins


@pytest.mark.slow
def test_smoothing_that_a_method_would_ignore_is_refused_before_any_work(tmp_path):
    args = "study=demo", "grid.method=[at,pairing]", "label_smoothing=0.1"
    assert "no effect on my_parts.logit_pairing" in refused("study", *PLUGINS, *args, cwd=tmp_path)
    assert not (tmp_path / "outputs/runs").exists()


def test_a_plugin_measure_brings_its_docstring_to_the_report(tmp_path):
    args = *PLUGINS, *TINY, "name=s", "measures=entropy"
    plan, runtime = planned(*(arg for arg in args if arg != "measures=basic")), tiny(tmp_path)[1]
    train_task(plan.tasks[0], runtime)
    measure_task(plan.tasks[0], runtime)
    assert collected(plan, tmp_path)[1].descriptions["entropy_pgd"].startswith("Return one value")
