"""The GPU path: on a real GPU where there is one, and otherwise on the emulated one."""

import contextlib
import dataclasses
from unittest import mock

import numpy as np
import pytest
import torch
from helpers import tiny
from training.interrupting import RECIPES, outcome, train_with_stops
from training.own_optimizers import COUNTING, LOGGING, chosen

from robustgap import devices, models
from robustgap.data import images
from robustgap.data.augment import CropFlip
from robustgap.errors import Refusal
from robustgap.models.attack_model import FrozenCopy
from robustgap.planning.calibration import device_check, modes, workload
from robustgap.scheduling import stages
from robustgap.store.profiles import Mode, Timing
from robustgap.store.tensors import load_tensors
from robustgap.training import compile
from robustgap.training.batches import epoch_batches
from robustgap.training.compile import _capture
from robustgap.training.step import Step

pytestmark = pytest.mark.usefixtures("gpu")

METHODS = ["method=standard", "method=at", "method=trades", "method=mart"]


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_step_does_not_wait_for_the_gpu(tmp_path, method, precision):
    recipe = tiny(tmp_path, method, "optimizer=awp")[0].recipe
    x, y = torch.rand(8, 1, 8, 8).cuda(), torch.arange(8).cuda()
    step = Step(models.tiny_resnet().cuda(), recipe, precision, x)
    assert isinstance(step.frozen, FrozenCopy)
    step(x, y, 0.1)
    torch.cuda.set_sync_debug_mode("error")
    try:
        loss = step(x, y, 0.1)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert loss.isfinite()


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
def test_a_graphed_run_ends_where_an_eager_one_does(tmp_path, method):
    # With eps 0 the two cannot differ by their random starts. The last batch is short.
    args = method, "optimizer=awp", "batch_size=40", "device=cuda", "epochs=2", "history_every=2"
    found = {}
    for eps in 0, 0.1:
        for compiled in False, True:
            task, runtime, run = tiny(tmp_path / str(compiled), *args, f"eps={eps}")
            stages.train_task(task, dataclasses.replace(runtime, compile=compiled))
            weights = load_tensors(run.weights("last"))[0]
            found[eps, compiled] = weights, run.history()[-1]["train_loss"]
        assert run.record()["starts"][0].items() >= {("compile", "on"), ("cuda_graph", "on")}
    torch.testing.assert_close(found[0, True][0], found[0, False][0], rtol=0.05, atol=5e-3)
    assert found[0.1, True][1] == pytest.approx(found[0.1, False][1], rel=0.05)


def test_mapped_batches_are_those_of_resident_images_and_do_not_wait(tmp_path, monkeypatch):
    recipe = tiny(tmp_path, "batch_size=8")[0].recipe
    x, y = np.random.default_rng(0).integers(256, size=(50, 1, 8, 8), dtype=np.uint8), np.arange(50)

    def epoch():
        return epoch_batches(
            images.Images(x, y, "cuda"),
            images.Images(x[::-1], y, "cuda"),
            recipe,
            1,
            CropFlip(1, True),
        )

    expected = list(epoch())
    monkeypatch.setattr(devices, "DEVICE_SHARE", 0)
    batches = epoch()
    found = [next(batches)]  # brings the epoch's order to the host
    torch.cuda.set_sync_debug_mode("error")
    try:
        found += batches
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert len(found) == 7
    for ours, theirs in zip(found, expected, strict=True):
        assert all(map(torch.equal, ours, theirs))


def test_the_check_passes_and_notices_a_wrong_gradient(tmp_path, monkeypatch):
    task, runtime, _ = tiny(tmp_path)
    (hardware,) = device_check.check_device(runtime, torch.device("cuda"), task.recipe)
    assert hardware.kind == "cuda" and hardware.memory > 0

    real = Step.backward

    def faulty(step, x, y):
        real(step, x, y)
        step.model.model.linear.weight.grad.mul_(2)

    monkeypatch.setattr(Step, "backward", faulty)
    with pytest.raises(Refusal, match="weight gradient in fp32 is off by .* another node"):
        list(device_check.check_device(runtime, torch.device("cuda"), task.recipe))


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("fault", [None, "images", "weights", "attack"])
def test_a_graph_counts_only_if_it_follows_new_images_and_weights(
    tmp_path, monkeypatch, precision, fault
):
    task, runtime, _ = tiny(tmp_path, f"precision={precision}")
    capture = _capture

    def faulty(step, x, y):
        if fault == "attack":  # the graph trains on clean images
            step.recipe = dataclasses.replace(task.recipe, attack=workload.tiny(task.recipe.attack))
        capture(step, x, y)
        if fault == "images":
            replay = step.replay
            step.replay = lambda *_: replay(x, y)
        if fault == "weights":
            step.attacked = workload.new_step(task.recipe, data).attacked

    device = torch.device("cuda")
    data = workload.batches_of(task.recipe, 2, device)
    monkeypatch.setattr(compile, "_capture", faulty)
    monkeypatch.setattr(modes, "TURN", 0)
    timing = Timing(precision, "at", 7, 16, {"eager": Mode(0, {"16": 1.0})})
    trial = modes.try_mode(runtime, device, task.recipe, timing, "graph", [16])
    if fault:
        with pytest.raises(Refusal, match="differs from eager's"):
            next(trial)
    else:
        assert next(trial).steps["16"] > 0


def test_the_main_stream_waits_for_a_warm_up_that_fails(tmp_path, monkeypatch):
    x, y = torch.rand(8, 1, 8, 8).cuda(), torch.arange(8).cuda()
    step = Step(models.tiny_cnn().cuda(), tiny(tmp_path)[0].recipe, "fp32", x)
    main, side, real = mock.Mock(), mock.Mock(), step.backward
    monkeypatch.setattr(torch.cuda, "Stream", lambda: side)
    monkeypatch.setattr(torch.cuda, "stream", lambda _: contextlib.nullcontext())
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: main)
    step.backward = lambda *batch: real(*batch).item()
    assert compile.speed_up(step, x, y, "graph")["cuda_graph"].startswith("off")
    main.wait_stream.assert_called_once_with(side)


@pytest.mark.parametrize("compiled", ["false", "graph"])
def test_a_run_stopped_inside_an_epoch_resumes_exactly(tmp_path, counts, compiled):
    args = "device=cuda", f"compile={compiled}", "epochs=2", "averaging=ema", "optimizer=awp"
    whole = train_with_stops(tmp_path / "whole", args, stops=())
    resumed = train_with_stops(tmp_path / "resumed", args, stops=(4,))
    assert resumed.record()["starts"][-1]["step"] == 1 and outcome(resumed) == outcome(whole)
    assert bool(counts["replays"]) == (compiled == "graph")


def test_trainings_choice_of_kernels_does_not_reach_the_measures(tmp_path, monkeypatch):
    seen, conv = set(), torch.nn.Conv2d._conv_forward
    monkeypatch.setattr(
        torch.nn.Conv2d,
        "_conv_forward",
        lambda *args: seen.add(torch.backends.cudnn.benchmark) or conv(*args),
    )
    task, runtime, _ = tiny(tmp_path, "device=cuda", "epochs=1")
    stages.train_task(task, runtime)
    assert seen == {True} and not torch.backends.cudnn.benchmark
    seen.clear()
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    stages.measure_task(task, runtime)
    assert seen == {False}


@pytest.mark.parametrize("name", RECIPES)
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_no_recipe_waits_in_a_step(tmp_path, name, precision):
    recipe = tiny(tmp_path, *RECIPES[name], "++optimizer.rho=5e-3")[0].recipe
    x, y = torch.rand(8, 1, 8, 8).cuda(), torch.arange(8).cuda()
    step = Step(models.build(recipe.model, (1, 8, 8), 10).cuda(), recipe, precision, x, 8)
    step.context |= {"epoch": 2, "indices": y}
    step(x, y, 0.0)
    torch.cuda.set_sync_debug_mode("error")
    try:
        loss = step(x, y, 0.01)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert loss.isfinite() and all(p.isfinite().all() for p in step.model.parameters())


@pytest.mark.slow
@pytest.mark.parametrize("name", RECIPES)
def test_a_graphed_recipe_ends_where_an_eager_one_does_or_is_declined(tmp_path, name):
    # Without random starts or augmentation, since a capture draws other random numbers.
    args = *(arg for arg in RECIPES[name] if not arg.startswith("aug=")), "aug=none", "eps=0"
    found = []
    for mode in False, "graph":
        task, runtime, run = tiny(tmp_path / str(mode), *args, "device=cuda", "epochs=2")
        stages.train_task(task, dataclasses.replace(runtime, compile=mode))
        found.append(load_tensors(run.weights("last"))[0])
    declined = "off: the loss uses state, epoch and indices, which a graph would freeze"
    assert run.record()["starts"][0]["cuda_graph"] == (declined if name == "plugins" else "on")
    torch.testing.assert_close(*found, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("name", ["sam", "WrappedSam", "assigned", "ScheduleFree"])
def test_closures_modes_and_logs_do_not_wait_and_follow_a_graph(tmp_path, name):
    if name == "assigned":
        args = chosen(tmp_path, "WrappedSam", "style: assigned")
    else:
        args = ("optimizer=sam",) if name == "sam" else chosen(tmp_path, name)
    args += LOGGING, "eps=0", "averaging=ema", "optimizer.clip=1"
    recipe, found = tiny(tmp_path, *args)[0].recipe, []
    x, y = torch.rand(3, 8, 1, 8, 8).cuda(), torch.randint(10, (3, 8)).cuda()
    for graph in False, True:
        torch.manual_seed(0)
        model = torch.nn.Sequential(
            torch.nn.Conv2d(1, 10, 8), torch.nn.BatchNorm2d(10), torch.nn.Flatten()
        )
        step = Step(model.cuda(), recipe, "fp32", x[0])
        if graph:
            assert compile.speed_up(step, x[0], y[0], "graph") == {"cuda_graph": "on"}
        torch.cuda.set_sync_debug_mode("error")
        try:
            for batch in zip(x, y, strict=True):
                step(*batch, 0.1)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        found.append((model.state_dict(), step.logged.totals()))
    torch.testing.assert_close(*found)
    assert found[1][1]["label"] == (y.sum().item(), 24)


@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_an_eps_for_each_example_does_not_wait(tmp_path, norm):
    x, y = torch.rand(8, 1, 8, 8).cuda(), torch.arange(8).cuda()
    recipe = tiny(tmp_path, COUNTING, f"norm={norm}")[0].recipe
    step = Step(models.tiny_cnn().cuda(), recipe, "bf16", x)
    torch.cuda.set_sync_debug_mode("error")
    try:
        loss = step(x, y, 0.1)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert loss.isfinite()


def test_a_schedule_free_run_resumes_exactly_with_a_graph(tmp_path, counts):
    args = "device=cuda", "compile=graph", "epochs=2", "steps=1", "model=tiny_resnet", LOGGING
    args += "model.width=8", "dataset.train_size=64", *chosen(tmp_path, "ScheduleFree")
    whole = train_with_stops(tmp_path / "whole", args, stops=())
    resumed = train_with_stops(tmp_path / "resumed", args, stops=(3,))
    assert counts["replays"] == 8 and outcome(resumed) == outcome(whole)
