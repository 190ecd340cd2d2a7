import dataclasses
import errno
import json
import math
import os
import random
import threading

import numpy as np
import pytest
import torch
from helpers import tiny

from robustgap import devices
from robustgap.analysis.collect import collect
from robustgap.config.component import Component
from robustgap.config.plan import Plan
from robustgap.data.images import Images
from robustgap.errors import Refusal
from robustgap.scheduling import work
from robustgap.store.run import STATE, Run
from robustgap.store.tensors import load_tensors
from robustgap.training import checkpoints, compiling, loop, monitoring, setup
from robustgap.training.batches import epoch_batches
from robustgap.training.step import Step

HARD = ("method=trades", "optimizer=awp", "extra_data=heldout", "keep_epochs=2")


class Killed(BaseException):
    pass


def stop_after(epoch):
    def on_epoch(row):
        if row["epoch"] == epoch:
            raise Killed

    return on_epoch


def weights(run):
    return {path.name: path.read_bytes() for path in (run.folder / "weights").iterdir()}


def changed(task, **fields):
    return dataclasses.replace(task, recipe=dataclasses.replace(task.recipe, **fields))


def test_a_run_stopped_before_any_of_its_writes_resumes_to_the_same_bytes(tmp_path, monkeypatch):
    task, runtime, whole = tiny(tmp_path / "whole", *HARD)
    replace, writes = os.replace, []
    monkeypatch.setattr(os, "replace", lambda *paths: (writes.append(paths), replace(*paths)))
    work.train_task(task, runtime)
    assert set(weights(whole)) == {
        f"{name}.safetensors" for name in ("init", "best", "last", "epoch0000", "epoch0002")
    }
    for fatal in range(len(writes)):
        task, runtime, run = tiny(tmp_path / str(fatal), *HARD)
        count = iter(range(1000))

        def dying(*paths, count=count, fatal=fatal):
            if next(count) == fatal:
                raise Killed
            replace(*paths)

        monkeypatch.setattr(os, "replace", dying)
        with pytest.raises(Killed):
            work.train_task(task, runtime)
        work.train_task(task, runtime)
        assert weights(run) == weights(whole)
        assert [row["epoch"] for row in run.history()] == [1, 2, 3]


def test_best_and_init_survive_a_restart(tmp_path, monkeypatch):
    task, runtime, run = tiny(tmp_path, *HARD)
    real = monitoring.epoch_errors

    def scripted(*args):
        return real(*args) | {"val_robust_error": {1: 70, 2: 50, 3: 60}[args[-1]]}

    monkeypatch.setattr(monitoring, "epoch_errors", scripted)
    with pytest.raises(Killed):
        work.train_task(task, runtime, stop_after(2))
    init = run.weights("init").read_bytes()
    work.train_task(task, runtime)
    found = weights(run)
    assert run.result().best_epoch == 2
    assert found["best.safetensors"] == found["epoch0002.safetensors"] != found["last.safetensors"]
    assert found["init.safetensors"] == init


def test_ties_go_to_clean_accuracy_and_then_to_the_later_epoch():
    scores = [(50, 20), (50, 10), (50, 10), (50, 15), (60, 0)]
    history = [
        {"epoch": epoch, "val_robust_error": robust, "val_error": clean}
        for epoch, (robust, clean) in enumerate(scores, 1)
    ]
    assert monitoring.best_epoch(history) == 3


def test_a_full_disk_leaves_the_earlier_checkpoint_whole(tmp_path, monkeypatch):
    task, runtime, run = tiny(tmp_path)
    with pytest.raises(Killed):
        work.train_task(task, runtime, stop_after(1))
    before, write = weights(run), type(tmp_path).write_bytes

    def half(path, content):
        if STATE not in path.name:
            return write(path, content)
        write(path, content[: len(content) // 2])
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="state.safetensors"):
        patch.setattr(type(tmp_path), "write_bytes", half)
        work.train_task(task, runtime)
    assert weights(run) == before
    assert "No space" in run.failure()["cause"]
    work.train_task(task, runtime)
    assert run.result().status == "done" and run.failure() is None


@pytest.mark.parametrize(
    "damage", [lambda b: b[:-9], lambda b: b[:-9] + b"\x7f" + b[-8:], bytes.upper]
)
def test_a_damaged_checkpoint_is_named_and_kept(tmp_path, damage):
    task, runtime, run = tiny(tmp_path)
    with pytest.raises(Killed):
        work.train_task(task, runtime, stop_after(1))
    damaged = damage(run.weights(STATE).read_bytes())
    run.weights(STATE).write_bytes(damaged)
    with pytest.raises(Refusal, match="state.safetensors is damaged"):
        work.train_task(task, runtime)
    assert run.weights(STATE).read_bytes() == damaged


@pytest.mark.parametrize(
    "edit, message",
    [({"format": 2}, "run.json has format 2"), ({"data_digest": "0"}, "began with other data")],
)
def test_a_newer_format_and_changed_data_are_refused(tmp_path, edit, message):
    task, runtime, run = tiny(tmp_path)
    with pytest.raises(Killed):
        work.train_task(task, runtime, stop_after(1))
    (run.folder / "run.json").write_text(json.dumps(run.record() | edit))
    before = weights(run)
    with pytest.raises(Refusal, match=message):
        work.train_task(task, runtime)
    assert weights(run) == before


def test_the_precision_is_kept_on_resume(tmp_path, monkeypatch):
    results = []
    for name, interrupted in ("whole", False), ("resumed", True):
        task, runtime, run = tiny(tmp_path / name)
        with monkeypatch.context() as patch:
            patch.setattr(devices, "choose_precision", lambda *_: "bf16")
            with pytest.raises(Killed):
                work.train_task(task, runtime, stop_after(1 if interrupted else 3))
        work.train_task(task, runtime)
        assert run.record()["precision_used"] == "bf16"
        results.append(weights(run))
    task, runtime, run = tiny(tmp_path / "fp32")
    work.train_task(task, runtime)
    assert results[0] == results[1] != weights(run)


def test_test_labels_and_evaluation_settings_change_no_weight(tmp_path):
    task, runtime, run = tiny(tmp_path / "plain")
    work.train_task(task, runtime)

    task, runtime, other = tiny(tmp_path / "other")
    runtime = dataclasses.replace(runtime, history_every=3, history_size=7, eval_batch_size=5)
    data = setup.source_data(other, task.recipe, runtime, torch.device("cpu"))
    x, y = data.test.batch(slice(None))
    data = dataclasses.replace(data, test=Images(x, y.roll(1)))
    loop.train(other, task.recipe, {}, data, runtime, lambda row: None)
    assert weights(other) == weights(run)
    assert other.result().best_epoch == run.result().best_epoch
    assert [math.isnan(row["test_error"]) for row in other.history()] == [True, True, False]


def test_a_last_batch_of_one_image_trains(tmp_path):
    # Its last batch norm sees 1x1 maps, on which a single image raises.
    task, runtime, run = tiny(
        tmp_path, "model=resnet18", "model.width=2", "dataset.train_size=33", "epochs=1"
    )
    work.train_task(task, runtime)
    assert run.result().status == "done"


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
    rates = [recipe.lr_at(epoch) for epoch in (1, 100, 101, 150, 151, 200)]
    assert rates == pytest.approx([0.1, 0.1, 0.01, 0.01, 0.001, 0.001])
    assert dataclasses.replace(recipe, epochs=1).lr_at(1) == 0.1


def test_divergence_is_a_result_and_is_not_retried(tmp_path):
    task, runtime, _ = tiny(tmp_path)
    task = changed(task, lr=1e30)
    assert work.train_task(task, runtime)
    assert Run.at(tmp_path, task.id).result().status == "diverged"
    assert not work.train_task(task, runtime)
    assert work.measure_task(task, runtime) == 0


@pytest.mark.parametrize(
    "clean, robust, adversarial, flags",
    [
        (15, [60, 50, 55], True, ()),
        (15, [60, 50, 99], True, ("collapsed",)),
        (15, [60, 50, 99], False, ()),
        (89, [90, 90, 90], True, ("chance",)),
    ],
)
def test_flags(clean, robust, adversarial, flags):
    history = [{"val_error": clean, "val_robust_error": error} for error in robust]
    assert monitoring.flags(history, torch.arange(10), adversarial) == flags


@pytest.mark.parametrize(
    "split", [(), ("dataset.val_size=0", "dataset.test_size=8", "early_stop=off")]
)
def test_a_model_that_always_names_one_class_is_at_chance(tmp_path, monkeypatch, split):
    task, runtime, run = tiny(tmp_path, "lr=0", "epochs=1", *split)
    data = setup.source_data(run, task.recipe, runtime, torch.device("cpu"))
    counts = (data.test if split else data.val).y.bincount()
    assert counts.max() / counts.sum() > data.train.y.bincount().max() / len(data.train) + 0.03

    constant = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, 10))
    torch.nn.init.zeros_(constant[1].weight)
    constant[1].bias.data = torch.eye(10)[counts.argmax()]
    monkeypatch.setattr(setup.models, "build", lambda *_: constant)
    work.train_task(task, runtime)
    assert run.result().flags == ("chance",)


def test_tensorboard_gets_each_epoch_once_across_a_restart(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    task, runtime, run = tiny(tmp_path)
    runtime = dataclasses.replace(runtime, tensorboard=True)
    with pytest.raises(Killed):
        work.train_task(task, runtime, stop_after(2))
    work.train_task(task, runtime)
    events = EventAccumulator(str(run.folder / "tensorboard")).Reload().Scalars("train_loss")
    logged = [(event.step, event.value) for event in events]
    np.testing.assert_allclose(logged, [(r["epoch"], r["train_loss"]) for r in run.history()], 1e-6)


def test_a_compiled_run_ends_where_an_eager_one_does(tmp_path, monkeypatch):
    def trained(name, compile):
        # 96 images at 40 a batch: the last is short.
        task, runtime, run = tiny(tmp_path / name, "batch_size=40", "optimizer=awp", "epochs=1")
        work.train_task(task, dataclasses.replace(runtime, compile=compile))
        return load_tensors(run.weights("last"))[0], run.record()["starts"][0].get("compile")

    eager, _ = trained("eager", False)
    compiled, note = trained("compiled", True)
    assert note == "on"
    torch.testing.assert_close(compiled, eager, rtol=1e-2, atol=1e-3)

    def failing(graph, inputs):
        raise RuntimeError("no compiler")

    real = torch.compile
    monkeypatch.setattr(torch, "compile", lambda f, **options: real(f, backend=failing))
    fallen_back, note = trained("fallback", True)
    assert note.startswith("off: ")
    torch.testing.assert_close(fallen_back, eager, rtol=0, atol=0)


class Viewing(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.convs = torch.nn.Sequential(torch.nn.Conv2d(1, 40, 1), torch.nn.Conv2d(40, 4, 3))
        self.linear = torch.nn.Linear(144, 10)

    def forward(self, x):
        return self.linear(self.convs(x).view(len(x), -1))


def test_a_model_that_objects_to_channels_last_trains(tmp_path, monkeypatch):
    monkeypatch.setattr(setup.models, "build", lambda *_: Viewing())
    task, runtime, _ = tiny(tmp_path)
    task = changed(task, model=Component("mine.viewing"))
    work.train_task(task, runtime)
    run = Run.at(tmp_path, task.id)
    assert run.result().status == "done" and not run.record()["starts"][0]["frozen_copy"]


@pytest.mark.parametrize("draw", [lambda: torch.rand(()), np.random.rand, random.random])
def test_a_draw_on_the_cpu_is_noticed_before_a_graph_would_freeze_it(draw):
    with compiling.no_draws_on_the_host():
        torch.ones(3).sum()
    with pytest.raises(Refusal, match="random numbers"), compiling.no_draws_on_the_host():
        draw()


def test_a_method_gets_a_module_with_the_weights_that_are_trained(tmp_path):
    model, x = (
        torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, 10)),
        torch.rand(2, 1, 8, 8),
    )
    step = Step(model, tiny(tmp_path)[0].recipe, "fp32", x)
    step.method = lambda net, *_: lambda: sum(p.square().sum() for p in net.parameters()) / 2
    step.backward(x, torch.arange(2))
    for parameter in model.parameters():
        torch.testing.assert_close(parameter.grad, parameter)


def test_a_report_says_when_its_runs_differ_in_precision(tmp_path):
    tasks = []
    for precision in "fp32", "bf16":
        task, runtime, _ = tiny(tmp_path, f"precision={precision}", "epochs=1")
        work.train_task(task, runtime)
        tasks.append(task)
    notes = [
        collect(Plan("p", (), tuple(some), ()), tmp_path)[2].notes for some in (tasks[:1], tasks)
    ]
    assert notes[0] == () and "1 in bf16 and 1 in fp32" in notes[1][0]


def test_a_lost_result_is_rebuilt_and_a_retraining_drops_old_measures(tmp_path):
    task, runtime, run = tiny(tmp_path)
    work.train_task(task, runtime)
    work.measure_task(task, runtime)
    result = run.result()
    (run.folder / "result.json").unlink()
    work.train_task(task, runtime, stop_after(1))
    assert run.result().best_epoch == result.best_epoch and work.measure_task(task, runtime) == 0

    (run.folder / "result.json").unlink()
    run.weights("last").unlink()
    work.train_task(task, runtime)
    assert work.measure_task(task, runtime) == 9


def test_spaced_writes_keep_a_best_epoch_that_fell_between_them(tmp_path, monkeypatch):
    real, write, states = monitoring.epoch_errors, checkpoints.write_tensors, []
    errors = {1: 70, 2: 50, 3: 60, 4: 60, 5: 60}
    monkeypatch.setattr(
        monitoring, "epoch_errors", lambda *a: real(*a) | {"val_robust_error": errors[a[-1]]}
    )
    task, runtime, whole = tiny(tmp_path / "whole", "epochs=5")
    work.train_task(task, runtime)

    def dying(path, tensors, **notes):
        if path.stem == "best" and states == [3]:
            states.append("killed")
            raise Killed  # just after the state
        write(path, tensors, **notes)
        states.extend([len(notes["history"])] if notes else [])

    monkeypatch.setattr(checkpoints, "write_tensors", dying)
    task, runtime, run = tiny(tmp_path / "spaced", "epochs=5", "checkpoint_every=3")
    with pytest.raises(Killed):
        work.train_task(task, runtime)
    work.train_task(task, runtime)
    assert states == [3, "killed", 5]
    assert weights(run) == weights(whole) and run.result().best_epoch == 2


def test_training_goes_on_while_the_disk_stalls_and_loses_no_kept_epoch(tmp_path, monkeypatch):
    task, runtime, whole = tiny(tmp_path / "whole", "epochs=8", "keep_epochs=[3]")
    work.train_task(task, runtime)
    write, disk, states = checkpoints.write_tensors, threading.Event(), []

    def stalled(path, tensors, **notes):
        assert disk.wait(60), "the training waited for the disk"
        write(path, tensors, **notes)
        states.extend([len(notes["history"])] if notes else [])

    monkeypatch.setattr(checkpoints, "write_tensors", stalled)
    task, runtime, run = tiny(tmp_path / "slow", "epochs=8", "keep_epochs=[3]")
    work.train_task(task, runtime, lambda row: row["epoch"] == 8 and disk.set())
    assert states == [1, 3, 8]
    assert weights(run) == weights(whole) and len(run.history()) == 8
