"""Plug-in models go through the same checks as those of `evaluate`."""

import dataclasses

import pytest
import torch
from helpers import tiny
from measures.test_foreign_models import Around, Transformer
from training.interrupting import weights

from robustgap import models, training
from robustgap.config import Component
from robustgap.errors import Refusal
from robustgap.scheduling import stages
from robustgap.store import values
from robustgap.store.run import Run
from robustgap.training.weight_perturbation import awp_weights, perturbed_backward


def trained_as_plug_in(make, out, monkeypatch):
    monkeypatch.setattr(models, "build", lambda *_: make())
    task, runtime, _ = tiny(out, "epochs=1", "optimizer=awp")
    task = dataclasses.replace(
        task, recipe=dataclasses.replace(task.recipe, model=Component("a.b"))
    )
    stages.train_task(task, runtime)
    stages.measure_task(task, runtime)
    run = Run.at(out, task.id)
    assert run.result().status == "done"
    return weights(run), values.load_all(run.measures("best"), task.measuring)


def test_a_final_softmax_changes_neither_the_training_nor_the_measures(tmp_path, monkeypatch):
    def result(name, forward):
        return trained_as_plug_in(
            lambda: Around(models.tiny_cnn(), forward), tmp_path / name, monkeypatch
        )

    plain = result("plain", lambda net, x: net(x))
    assert result("softmax", lambda net, x: {"out": net(x).softmax(1)}) == plain
    with pytest.raises(Refusal, match="No gradient"):
        result("detached", lambda net, x: net(x.detach()))
    assert not list(tmp_path.glob("detached/runs/*/weights"))


def test_a_transformer_with_an_infinite_mask_trains_and_awp_moves_its_attention(
    tmp_path, monkeypatch
):
    trained_as_plug_in(Transformer, tmp_path, monkeypatch)
    model, x, y, seen = Transformer(), torch.rand(4, 1, 8, 8), torch.arange(4), []

    def loss():
        seen.append({name: p.detach().clone() for name, p in model.named_parameters()})
        return training.standard(model, x, y, None)()

    perturbed_backward(model, awp_weights(model, x), loss, 0.1)
    moves = {
        name: ((seen[1][name] - p).norm() / p.norm()).item()
        for name, p in seen[0].items()
        if not torch.equal(p, seen[1][name])
    }
    assert moves == pytest.approx(dict.fromkeys(model.matrices(), 0.1), rel=1e-4)
