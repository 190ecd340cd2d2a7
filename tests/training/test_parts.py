import copy
import dataclasses
import math

import pytest
import torch
from helpers import tiny
from torch import nn
from training.interrupting import HARD, Killed, stop_after, weights

from robustgap.config.recipe import OptimizerConfig
from robustgap.data.images import Images
from robustgap.scheduling.stages import train_task
from robustgap.store.tensors import load_tensors
from robustgap.training.batches import epoch_batches
from robustgap.training.optimizers import create_optimizer
from robustgap.training.parts import create_parts
from robustgap.training.schedules import step_decay


@pytest.mark.parametrize("images, size", [(10, 4), (9, 4), (3, 8), (7, 3)])
def test_batches_cover_the_data_and_extra_data_fills_half(tmp_path, images, size):
    recipe = dataclasses.replace(tiny(tmp_path)[0].recipe, batch_size=size, aug=None)
    train = Images(torch.zeros(images, 1, 2, 2), torch.arange(images))
    extra = Images(torch.ones(2, 1, 2, 2), torch.tensor([100, 101]))
    plain = [y for _, y in epoch_batches(train, None, recipe, 1)]
    mixed = list(epoch_batches(train, extra, recipe, 1))
    assert len(plain) == len(mixed) == math.ceil(images / size)
    assert set(torch.cat(plain).tolist()) == set(range(images))
    for x, y in mixed:
        assert torch.equal(x[:, 0, 0, 0] == 1, y >= 100)
        assert (y >= 100).sum() == len(y) // 2
    assert not torch.equal(plain[0], next(epoch_batches(train, None, recipe, 2))[1])


def test_the_rate_drops_after_its_milestones(tmp_path):
    recipe = dataclasses.replace(tiny(tmp_path)[0].recipe, lr=0.1, epochs=200)
    rates = [step_decay(recipe)(epochs) for epochs in (0, 99.9, 100, 149.9, 150, 199.9)]
    assert rates == pytest.approx([0.1, 0.1, 0.01, 0.01, 0.001, 0.001])
    assert step_decay(dataclasses.replace(recipe, epochs=1))(0.9) == 0.1


@pytest.mark.parametrize("algorithm", ["sgd", "adam"])
def test_descent_follows_the_textbook_update(algorithm):
    torch.manual_seed(0)
    layer = nn.Linear(3, 2, bias=False).double()
    descent = create_optimizer(
        layer, OptimizerConfig(algorithm, 0.9 if algorithm == "sgd" else None, 0.1)
    )
    w, first, second = layer.weight.detach().clone(), 0, 0
    for t, lr in enumerate([0.1, 0.1, 0.01], 1):
        layer.weight.grad = torch.randn_like(w)
        g = layer.weight.grad + 0.1 * w
        descent.step(lr)
        if algorithm == "sgd":
            first = 0.9 * first + g
            w = w - lr * first
        else:
            first, second = 0.9 * first + 0.1 * g, 0.999 * second + 0.001 * g**2
            w = w - lr * first / (1 - 0.9**t) / ((second / (1 - 0.999**t)).sqrt() + 1e-8)
    torch.testing.assert_close(layer.weight.detach(), w)


class Averaging:
    """A part that the trainer has never heard of: it wraps the optimizer, and has its own model."""

    def __init__(self, model, optimizer):
        self.live, self.mean, self.optimizer = model, copy.deepcopy(model), optimizer
        self.state_dict, self.load_state_dict = optimizer.state_dict, optimizer.load_state_dict

    def step(self, lr):
        self.optimizer.step(lr)
        pairs = zip(self.mean.state_dict().values(), self.live.state_dict().values(), strict=True)
        for mean, live in pairs:
            mean.copy_((mean + live) / 2)


class Counting(torch.nn.Module):
    """A schedule with state."""

    def __init__(self):
        super().__init__()
        self.register_buffer("steps", torch.zeros(()))

    def forward(self, epochs):
        return 0.1 / float(self.steps.add_(1))


def test_new_parts_with_state_are_saved_and_restored_without_the_trainer_knowing(
    tmp_path, monkeypatch
):
    made = []

    def create(recipe, model):
        parts = create_parts(recipe, model)
        parts.optimizer, parts.schedule = Averaging(model, parts.optimizer), Counting()
        parts.eval_model, parts.live = parts.optimizer.mean, model
        made.append(parts)
        return parts

    monkeypatch.setattr("robustgap.training.step.create_parts", create)
    task, runtime, whole = tiny(tmp_path / "whole", *HARD)
    train_task(task, runtime)
    task, runtime, run = tiny(tmp_path / "resumed", *HARD)
    with pytest.raises(Killed):
        train_task(task, runtime, stop_after(2))
    train_task(task, runtime)
    assert weights(run) == weights(whole)
    assert [row["lr"] for row in run.history()] == pytest.approx([0.1, 0.1 / 4, 0.1 / 7])
    last, key = load_tensors(run.weights("last"))[0], "model.linear.weight"
    assert torch.equal(last[key], made[-1].eval_model.state_dict()[key])
    assert not torch.equal(last[key], made[-1].live.state_dict()[key])
