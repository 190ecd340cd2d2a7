import dataclasses
import json
import math

import numpy as np
import pytest
import torch
from helpers import collected, tiny
from training.interrupting import Killed, stop_after, weights

from robustgap import devices
from robustgap.config.component import Component
from robustgap.config.plan import Plan
from robustgap.data.images import Images
from robustgap.errors import Refusal
from robustgap.scheduling import stages
from robustgap.store.run import Run
from robustgap.training import factory, trainer
from robustgap.training.step import Step


def changed(task, **fields):
    return dataclasses.replace(task, recipe=dataclasses.replace(task.recipe, **fields))


@pytest.mark.parametrize(
    "edit, message",
    [({"format": 2}, "run.json has format 2"), ({"data_digest": "0"}, "began with other data")],
)
def test_a_newer_format_and_changed_data_are_refused(tmp_path, edit, message):
    task, runtime, run = tiny(tmp_path)
    with pytest.raises(Killed):
        stages.train_task(task, runtime, stop_after(1))
    (run.folder / "run.json").write_text(json.dumps(run.record() | edit))
    before = weights(run)
    with pytest.raises(Refusal, match=message):
        stages.train_task(task, runtime)
    assert weights(run) == before


def test_the_precision_is_kept_on_resume(tmp_path, monkeypatch):
    results = []
    for name, interrupted in ("whole", False), ("resumed", True):
        task, runtime, run = tiny(tmp_path / name, "history_every=3")
        with monkeypatch.context() as patch:
            patch.setattr(devices, "choose_precision", lambda *_: "bf16")
            with pytest.raises(Killed):
                stages.train_task(task, runtime, stop_after(1 if interrupted else 3))
        stages.train_task(task, runtime)
        assert run.record()["precision_used"] == "bf16"
        results.append(weights(run))
    task, runtime, run = tiny(tmp_path / "fp32")
    stages.train_task(task, runtime)
    assert results[0] == results[1] != weights(run)


def test_test_labels_and_evaluation_settings_change_no_weight(tmp_path):
    task, runtime, run = tiny(tmp_path / "plain")
    stages.train_task(task, runtime)

    task, runtime, other = tiny(tmp_path / "other")
    runtime = dataclasses.replace(runtime, history_every=3, history_size=7, eval_batch_size=5)
    data = factory.load_run_data(other, task.recipe, runtime, torch.device("cpu"))
    x, y = data.test.batch(slice(None))
    data = dataclasses.replace(data, test=Images(x, y.roll(1)))
    trainer.train(other, task.recipe, {}, data, runtime, lambda row: None)
    assert weights(other) == weights(run)
    assert other.result().best_epoch == run.result().best_epoch
    assert [math.isnan(row["test_error"]) for row in other.history()] == [True, True, False]


def test_a_last_batch_of_one_image_trains(tmp_path):
    # Its last batch norm sees 1x1 maps, on which a single image raises.
    task, runtime, run = tiny(
        tmp_path, "model=resnet18", "model.width=2", "dataset.train_size=33", "epochs=1"
    )
    stages.train_task(task, runtime)
    assert run.result().status == "done"


def test_divergence_is_a_result_and_is_not_retried(tmp_path):
    task, runtime, _ = tiny(tmp_path)
    task = changed(task, lr=1e30)
    assert stages.train_task(task, runtime)
    assert Run.at(tmp_path, task.id).result().status == "diverged"
    assert not stages.train_task(task, runtime)
    assert stages.measure_task(task, runtime) == 0


def test_tensorboard_gets_each_epoch_once_across_a_restart(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    task, runtime, run = tiny(tmp_path)
    runtime = dataclasses.replace(runtime, tensorboard=True)
    with pytest.raises(Killed):
        stages.train_task(task, runtime, stop_after(2))
    stages.train_task(task, runtime)
    events = EventAccumulator(str(run.folder / "tensorboard")).Reload().Scalars("train_loss")
    logged = [(event.step, event.value) for event in events]
    np.testing.assert_allclose(logged, [(r["epoch"], r["train_loss"]) for r in run.history()], 1e-6)


class Viewing(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.convs = torch.nn.Sequential(torch.nn.Conv2d(1, 40, 1), torch.nn.Conv2d(40, 4, 3))
        self.linear = torch.nn.Linear(144, 10)

    def forward(self, x):
        return self.linear(self.convs(x).view(len(x), -1))


def test_a_model_that_objects_to_channels_last_trains(tmp_path, monkeypatch):
    monkeypatch.setattr(factory.models, "build", lambda *_: Viewing())
    task, runtime, _ = tiny(tmp_path)
    task = changed(task, model=Component("mine.viewing"))
    stages.train_task(task, runtime)
    run = Run.at(tmp_path, task.id)
    assert run.result().status == "done" and not run.record()["starts"][0]["frozen_copy"]


def test_a_method_gets_a_module_with_the_weights_that_are_trained(tmp_path):
    model, x = (
        torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, 10)),
        torch.rand(2, 1, 8, 8),
    )
    step = Step(model, tiny(tmp_path)[0].recipe, "fp32", x)
    step.state.method = lambda context, net, *_: (
        lambda: sum(p.square().sum() for p in net.parameters()) / 2
    )
    step.backward(x, torch.arange(2))
    for parameter in model.parameters():
        torch.testing.assert_close(parameter.grad, parameter)


def test_a_report_says_when_its_runs_differ_in_precision(tmp_path):
    tasks = []
    for precision in "fp32", "bf16":
        task, runtime, _ = tiny(tmp_path, f"precision={precision}", "epochs=1")
        stages.train_task(task, runtime)
        tasks.append(task)
    notes = [
        collected(Plan("p", (), tuple(some), ()), tmp_path)[1].notes for some in (tasks[:1], tasks)
    ]
    assert notes[0] == () and "1 in bf16 and 1 in fp32" in notes[1][0]
