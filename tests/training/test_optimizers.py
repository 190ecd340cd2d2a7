"""SAM, optimizers with a closure or with modes, logged numbers, and the example that logs."""

import math
import runpy

import pytest
import torch
import torch.nn.functional as F
from helpers import ROOT, tiny
from torch import nn
from training import own_optimizers
from training.interrupting import outcome, train_with_stops
from training.own_optimizers import COUNTING, LOGGING, chosen

import robustgap
from robustgap import models
from robustgap.config import Attack
from robustgap.errors import Refusal
from robustgap.models.memory_format import set_memory_format
from robustgap.scheduling.stages import train_task
from robustgap.store.tensors import load_tensors
from robustgap.training import Attacker
from robustgap.training.batches import epoch_batches
from robustgap.training.factory import load_run_data, restore_model
from robustgap.training.logged_numbers import BatchLog
from robustgap.training.step import Step
from robustgap.training.weight_perturbation import perturbed_backward

CPU = torch.device("cpu")


def problem():
    torch.manual_seed(0)
    model = models.tiny_resnet(width=8)
    set_memory_format(model, channels_last=True)
    return model, torch.rand(6, 1, 8, 8), torch.randint(10, (6,))


def stepped(out, *args, steps=2):
    """The model's state after some steps, and the number of its passes in training mode."""
    (model, x, y), passes = problem(), []
    step = Step(model, tiny(out, *args)[0].recipe, "fp32", x)
    model.register_forward_hook(lambda *_: passes.append(model.training))
    for _ in range(steps):
        step(x, y, 0.1)
    return model.state_dict(), sum(passes)


def test_sam_follows_its_closed_form_on_a_quadratic(tmp_path):
    model = nn.Sequential(nn.Flatten(), nn.Linear(2, 1)).double()
    x, curvature = torch.rand(2, 1, 1, 2).double(), torch.tensor([1.0, 4.0, 9.0]).double()
    args = "method=standard", "optimizer=sam", "optimizer.rho=0.3", "optimizer.weight_decay=0.1"
    step = Step(model, tiny(tmp_path, *args)[0].recipe, "fp32", x)

    def flat():
        return torch.cat([p.flatten() for p in model.parameters()])

    step.state.method = lambda *_: lambda: (curvature * flat() ** 2).sum() / 2
    w, velocity = flat().detach(), 0
    for _ in range(3):
        torch.testing.assert_close(step(x, None, 0.05), (curvature * w**2).sum() / 2)
        moved = w + 0.3 * curvature * w / (curvature * w).norm()
        velocity = 0.9 * velocity + curvature * moved + 0.1 * w
        w = w - 0.05 * velocity
        torch.testing.assert_close(flat(), w)


def test_sam_stays_put_at_a_zero_gradient():
    model = nn.Linear(2, 1)
    perturbed_backward(model, [*model.parameters()], lambda: 0 * model.weight.sum(), 0.05, sam=True)
    assert torch.equal(model.weight.grad, torch.zeros(1, 2)) and model.bias.grad is None


@pytest.mark.parametrize("name", ["standard", "at", "trades", "mart", "nfgsm"])
def test_sam_has_the_batch_norm_statistics_of_one_plain_step(tmp_path, name):
    plain, passes = stepped(tmp_path, f"method={name}", steps=1)
    sam, sam_passes = stepped(tmp_path, f"method={name}", "optimizer=sam", steps=1)
    assert sam_passes == 2 * passes
    for key, tensor in plain.items():
        assert torch.equal(sam[key], tensor) == ("running" in key or "tracked" in key), key


@pytest.mark.parametrize("style", ["in_place", "assigned", "closure_first"])
def test_a_sam_wrapper_gets_its_rho_and_agrees_with_the_built_in_one(tmp_path, style):
    wrapped = stepped(tmp_path, *chosen(tmp_path, "WrappedSam", "rho: 0.05", f"style: {style}"))
    torch.testing.assert_close(wrapped, stepped(tmp_path, "optimizer=sam"))


@pytest.mark.parametrize(
    "target, kind, passes",
    [
        ("torch.optim.RMSprop", torch.optim.RMSprop, 2),
        ("Halving", own_optimizers.Halving, 2),
        ("Decaying", own_optimizers.Decaying, 2),
        ("Freezing", own_optimizers.Freezing, 2),
        ("Pair", own_optimizers.Pair, 2),
        ("Clearing", torch.optim.SGD, 4),
    ],
)
def test_an_ordinary_optimizer_keeps_its_bits_and_its_cost(tmp_path, target, kind, passes):
    model, x, y = problem()
    optimizer = kind(model.parameters(), lr=0.1)
    for _ in range(2):
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
    found = stepped(tmp_path, "method=standard", *chosen(tmp_path, target))
    torch.testing.assert_close(found, (model.state_dict(), passes), rtol=0, atol=0)


def test_lbfgs_agrees_with_a_plain_loop(tmp_path):
    model, x, y = problem()
    model.to(memory_format=torch.contiguous_format)
    optimizer, losses = torch.optim.LBFGS(model.parameters(), lr=0.1, max_iter=3), []

    def closure():
        optimizer.zero_grad()
        losses.append(F.cross_entropy(model(x), y))
        losses[-1].backward()
        return losses[-1]

    for _ in range(2):
        optimizer.step(closure)
    args = chosen(tmp_path, "torch.optim.LBFGS", "max_iter: 3")
    state, passes = stepped(tmp_path, "method=standard", *args)
    assert passes == len(losses) == 6
    assert {t.item() for key, t in state.items() if "tracked" in key} == {2}
    for name, parameter in model.named_parameters():
        torch.testing.assert_close(state[name], parameter)


@pytest.mark.parametrize("averaging", ["none", "ema"])
def test_a_schedule_free_run_stores_the_evaluated_weights_with_their_statistics(
    tmp_path, averaging
):
    args = "method=standard", "model=tiny_resnet", "epochs=2", "schedule=constant", "aug=none"
    args += f"averaging={averaging}", *chosen(tmp_path, "ScheduleFree")
    task, runtime, run = tiny(tmp_path, *args)
    train_task(task, runtime)
    recipe, data = task.recipe, load_run_data(run, task.recipe, runtime, CPU)

    # The paper's three sequences, with nothing of the optimizer above.
    model = restore_model(run, "init", recipe, data).train()
    x = nn.utils.parameters_to_vector(p.detach().contiguous() for p in model.parameters())
    z = average = x
    batches = [batch for e in (1, 2) for batch in epoch_batches(data.train, None, recipe, e)]
    for t, (images, labels, _) in enumerate(batches):
        nn.utils.vector_to_parameters((x + z) / 2, model.parameters())
        gradients = torch.autograd.grad(F.cross_entropy(model(images), labels), model.parameters())
        z = z - recipe.lr * torch.cat([gradient.flatten() for gradient in gradients])
        x = x.lerp(z, 1 / (t + 1))
        average = x.lerp(average, (1 + t) / (10 + t)) if recipe.averaging else x
    nn.utils.vector_to_parameters(average, model.parameters())
    torch.optim.swa_utils.update_bn(batches[3:], model)
    stored = load_tensors(run.weights("last"))[0]
    torch.testing.assert_close(stored, dict(model.state_dict()), rtol=1e-3, atol=1e-4)
    wrong = model.eval()(data.val.batch(slice(None))[0]).argmax(1) != data.val.y
    assert run.history()[-1]["val_error"] == pytest.approx(100 * wrong.float().mean().item())


@pytest.mark.parametrize("name", ["sam", "WrappedSam", "torch.optim.LBFGS", "ScheduleFree"])
def test_each_resumes_exactly_and_logs_the_first_pass(tmp_path, name):
    lines = ["max_iter: 2"] if "LBFGS" in name else []
    args = ("optimizer=sam",) if name == "sam" else chosen(tmp_path, name, *lines)
    args += "model=tiny_resnet", "model.width=8", "epochs=2", "steps=1", COUNTING
    whole = train_with_stops(tmp_path / "whole", args, stops=())
    # Stops before an evaluation, and inside the epoch after the learning rate has dropped.
    resumed = train_with_stops(tmp_path / "resumed", args, stops=(3, 5))
    assert [start["step"] for start in resumed.record()["starts"]] == [0, 3, 2]
    assert repr(outcome(resumed)) == repr(outcome(whole))  # as text, because of the NaN
    history = robustgap.history(whole.id, tmp_path / "whole")
    assert list(history["own_loss"]) == pytest.approx(list(history["train_loss"]))
    assert list(history["steps"]) == pytest.approx([math.nan, 5], nan_ok=True)


def test_a_logged_number_is_a_mean_over_the_images(tmp_path):
    args = "batch_size=40", "epochs=1", LOGGING
    task, runtime, run = tiny(tmp_path, *args)
    train_task(task, runtime)
    (row,), labels = run.history(), load_run_data(run, task.recipe, runtime, CPU).train.y
    assert row["label"] == pytest.approx(labels.double().mean().item())
    assert row["batch"] == pytest.approx((40 * 40 + 40 * 40 + 16 * 16) / 96)


@pytest.mark.parametrize(
    "values, message",
    [({"lr": 1}, "already has"), ({"=A1": 1}, "cannot name"), ({"eps": "1"}, "not a str")],
)
def test_what_cannot_be_a_column_is_refused(values, message):
    with pytest.raises(Refusal, match=message):
        BatchLog(4)(**values)


def own_log(model, x, y, attacker, log=False):
    assert log is False
    return lambda: F.cross_entropy(model(x), y)


def test_a_setting_called_log_stays_the_methods_own(tmp_path):
    assert stepped(tmp_path, f"method._target_={__name__}.own_log")[1] == 2


def test_iaat_moves_each_eps_by_its_images_margin():
    """The class is 1 if the only pixel is above 0.5, so each image's margin is known."""
    iaat = runpy.run_path(ROOT / "examples/plugins/iaat.py")["iaat"]
    x, y = torch.tensor([0.9, 0.61, 0.55, 0.4]).view(4, 1, 1, 1), torch.ones(4, dtype=torch.long)

    def model(images):
        return torch.cat([0.5 - images.flatten(1), images.flatten(1) - 0.5], 1)

    attacker = Attacker(model, Attack.of(0.1), model)
    # After the warm-up: robust at eps + gamma, only at eps, at neither, and wrong without attack.
    for epoch, expected in (3, [0.1, 0.1, 0.1, 0]), (4, [0.1025, 0.1, 0.0975, 0.09]):
        state, log = {}, BatchLog(4)
        loss = iaat(model, x, y, attacker, state, torch.arange(4), 4, epoch, log)
        assert state["eps"].tolist() == pytest.approx(expected)
        attacked = x - torch.tensor(expected).view_as(x)
        torch.testing.assert_close(loss(), F.cross_entropy(model(attacked), y))
