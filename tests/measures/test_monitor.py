"""`Monitor`: what a step returns and stores, what it leaves alone, and the guide's examples."""

import copy
import json
import multiprocessing
import os
import pickle
import random
import signal
import socket
from contextlib import ExitStack
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from forked import Forked
from helpers import ROOT, environment, refused, run
from manual import blocks
from torch import nn
from torch.utils import data

import robustgap
from robustgap.config import AnalysisSettings
from robustgap.errors import Refusal
from robustgap.report import write_monitored_report
from robustgap.store.monitored_runs import monitored_runs

X = torch.rand(120, 1, 4, 4, generator=torch.Generator().manual_seed(0))
Y = (X[:, 0, :2].sum((1, 2)) > X[:, 0, 2:].sum((1, 2))).long()
TRAIN, TEST, VAL = zip(X.split(40), Y.split(40), strict=True)
QUICK = {"eps": 0.02, "steps": 2, "measures": ["euclid_init_norm"], "attack_check": False}
CHECKED = {"attack_check": True}


def network(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Flatten(), nn.Linear(16, 2))


def monitor_of(model, out, **options):
    return robustgap.Monitor(model, TRAIN, TEST, **{"name": "mine", "out": out} | QUICK | options)


def train_epoch(model, lr=1.0):
    for _ in range(5):
        model.zero_grad()
        nn.functional.cross_entropy(model(TRAIN[0] - 0.5), TRAIN[1]).backward()
        for parameter in model.parameters():
            parameter.data -= lr * parameter.grad


def loop(out, last=3, lr=1.0, seed=0, **options):
    model = network(seed)
    monitor = monitor_of(model, out, factors={"lr": lr, "seed": seed}, **options)
    for epoch in range(1, last + 1):
        train_epoch(model, lr)
        monitor.step(epoch, lr=lr / epoch)
    return monitor.run_id


def report(out, **settings):
    settings = AnalysisSettings(bootstrap=0, **settings)
    return write_monitored_report(monitored_runs(out)["mine"], out, settings, "mine")


def test_a_step_returns_and_stores_what_evaluate_returns(tmp_path):
    model = network()
    init = copy.deepcopy(model.state_dict())
    options = {"measures": ["basic", "euclid_init_norm"], "val": VAL} | CHECKED
    monitor = monitor_of(model, tmp_path, **options)
    train_epoch(model)
    values = monitor.step(np.int64(1), loss=torch.tensor(0.25, requires_grad=True), gap=7, lr=None)
    assert values == robustgap.evaluate(model, TRAIN, TEST, init=init, **QUICK | options)
    (stored,) = robustgap.history(monitor.run_id, tmp_path).to_dict("records")
    assert np.isnan(stored.pop("lr"))
    assert stored == {"epoch": 1, "loss": 0.25, "logged_gap": 7, **values}
    sampled = monitor_of(model, tmp_path, name="few", val=VAL, error_examples=9).step(1).records
    assert {sampled[f"{split}_robust_error"].n for split in ("train", "val", "test")} == {9}


def test_a_monitored_training_is_the_same_training(tmp_path):
    def noisy(probe):
        return random.random() + np.random.rand() + torch.rand(()).item()

    def trained(is_monitored):
        random.seed(1), np.random.seed(1), torch.manual_seed(1)
        layers = nn.Conv2d(1, 3, 3), nn.BatchNorm2d(3), nn.Dropout(), nn.BatchNorm2d(3)
        model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(12, 2))
        model[3].eval(), model[0].bias.requires_grad_(False)
        images, generator = data.TensorDataset(*TRAIN), torch.Generator().manual_seed(2)
        sampler = data.SubsetRandomSampler(range(40), generator)
        loader = data.DataLoader(images, 8, sampler=sampler, generator=generator)
        test = data.DataLoader(data.TensorDataset(*TEST), 8, shuffle=True, generator=generator)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        if is_monitored:
            options = QUICK | CHECKED | {"measures": ["basic", "w_grad_norm", noisy]}
            model.monitor = robustgap.Monitor(
                model, loader, test, name="a", out=tmp_path, **options
            )
        for epoch, context in enumerate([torch.enable_grad, torch.inference_mode, torch.no_grad]):
            for at, (x, y) in enumerate(loader):
                optimizer.zero_grad()
                loss = nn.functional.cross_entropy(model(x * noisy(None)), y)
                model.outputs = [{"loss": loss}]  # as a LightningModule keeps them
                if is_monitored and at == 2:  # even between the forward and the backward pass
                    with context():
                        assert not model.monitor.step(epoch + 1).reasons
                loss.backward()
                if is_monitored and at == 3:
                    model.monitor.step(epoch + 1)
                optimizer.step()
        tensors = *model.state_dict().values(), torch.get_rng_state(), generator.get_state()
        modes = [m.training for m in model.modules()], [p.requires_grad for p in model.parameters()]
        return [t.tolist() for t in tensors], modes, random.getstate(), np.random.rand()

    assert trained(True) == trained(False)


def test_a_restart_replaces_its_epochs_and_keeps_the_initial_weights(tmp_path, caplog, no_figures):
    before = robustgap.history(loop(tmp_path), tmp_path)
    model = network()
    train_epoch(model)
    monitor = monitor_of(model, tmp_path, factors={"seed": np.int64(0), "lr": 1})
    train_epoch(model, 0.5)
    monitor.step(2)
    after = robustgap.history(monitor.run_id, tmp_path)
    pd.testing.assert_frame_equal(after.drop(index=1), before.drop(index=1))
    distance = (model[1].weight - network()[1].weight).norm().item()
    assert after["euclid_init_norm"][1] == pytest.approx(distance) and "again" not in caplog.text
    assert "from before a restart" in report(tmp_path)

    factors = {"lr": 1, "seed": 0}
    monitor_of(network(5), tmp_path, factors=factors).step(1)
    assert "starts again from other weights" in caplog.text
    with pytest.raises(Refusal, match="was measured with"):
        monitor_of(model, tmp_path, factors=factors, eps=0.1)
    with pytest.raises(Refusal, match="another architecture"):
        monitor_of(nn.Sequential(model), tmp_path, factors=factors)


def test_a_forward_that_is_a_closure_leaves_the_batch_norm_alone(tmp_path):
    model = nn.Sequential(nn.BatchNorm2d(1), network())
    expected, forward = monitor_of(model, tmp_path).step(1)["gap"], model.forward
    model.forward = lambda x: forward(x)  # as decorators and torch.compile(model.forward) make it
    assert monitor_of(model, tmp_path).step(1)["gap"] == expected
    assert model[0].training and model[0].num_batches_tracked == 0


def test_wrappers_inside_the_model_are_not_copied(tmp_path, monkeypatch):
    def backend(graph, inputs):
        pytest.fail("the monitor compiles the model")

    inner = network()
    plain = monitor_of(inner, tmp_path)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    store = torch.distributed.HashStore()
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        wrapped = torch.compile(nn.parallel.DistributedDataParallel(inner), backend=backend)
        monitor = monitor_of(nn.Sequential(nn.Identity(), wrapped), tmp_path, name="wrapped")
        train_epoch(inner)
        assert monitor.step(1) == plain.step(1)
    finally:
        torch.distributed.destroy_process_group()


def test_a_rank_that_stores_nothing_has_the_same_initial_weights(tmp_path, monkeypatch):
    model = network()
    first = monitor_of(model, tmp_path)
    train_epoch(model)
    monkeypatch.setattr("robustgap.measures.monitor._stores", lambda: False)
    assert monitor_of(model, tmp_path).step(1) == first.step(1)


@pytest.mark.parametrize("from_zero, state", [(True, "done"), (False, "todo")])
def test_epoch_0_counts_if_it_trained(tmp_path, from_zero, state):
    model = network()
    monitor = monitor_of(model, tmp_path, epochs=2)
    for epoch in range(2):
        if epoch or from_zero:
            train_epoch(model)
        monitor.step(epoch, lr=[0.5], val_robust_error=0.3)
    history = robustgap.history(monitor.run_id, tmp_path)
    del monitor
    assert list(robustgap.runs(tmp_path)["state"]) == [state]
    # Under its own name, this fraction would be drawn among our errors in percent.
    assert history[["lr", "logged_val_robust_error"]].to_numpy().tolist() == [[0.5, 0.3]] * 2


def in_processes(function, arguments):
    context = multiprocessing.get_context("fork")
    processes = [context.Process(target=function, args=one) for one in arguments]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    return [process.exitcode for process in processes]


@pytest.mark.parametrize("writes", range(4))
def test_a_kill_during_any_write_loses_only_that_step(tmp_path, writes):
    def killed():
        done, replace = iter(range(writes)), os.replace

        def dying(source, target):
            if next(done, None) is None:
                os.truncate(source, 10)
                os.kill(os.getpid(), signal.SIGKILL)
            replace(source, target)

        os.replace = dying
        loop(tmp_path, epochs=3)

    whole = robustgap.history(loop(tmp_path / "whole"), tmp_path / "whole")
    assert in_processes(killed, [()]) == [-signal.SIGKILL]
    left = robustgap.runs(tmp_path)
    assert list(left["state"]) == ["todo"] * (writes >= 2)  # the first two writes start the run
    for run_id in left["run_id"]:
        assert list(robustgap.history(run_id, tmp_path)["epoch"]) == [1] * (writes - 2)
    pd.testing.assert_frame_equal(robustgap.history(loop(tmp_path), tmp_path), whole)


def test_processes_share_a_name_and_their_runs_are_a_study(tmp_path, no_figures):
    out, cells = tmp_path / "outputs", [(lr, seed) for lr in (0.3, 3.0) for seed in (0, 1)]
    codes = in_processes(partial(loop, out, 3, val=VAL, **CHECKED), [*cells, cells[0]])
    assert codes == [0] * 5
    unfinished = loop(out, 2, 9.0, val=VAL, epochs=3, **CHECKED)
    assert "1 to do" in report(out)
    table = pd.read_csv(out / "reports/mine/table.csv", dtype={"run_id": str})
    epochs = pd.read_csv(out / "reports/mine/trajectories.csv", dtype={"run_id": str})
    assert sorted(zip(table["lr"], table["seed"], strict=True)) == sorted(cells * 2)
    assert list(epochs["logged_lr"]) == pytest.approx(list(epochs["lr"] / epochs["epoch"]))
    for row in table.itertuples():
        history = robustgap.history(row.run_id, out).set_index("epoch")
        assert row.gap == pytest.approx(history["gap"][row.epoch])
        if row.checkpoint == "best":
            assert row.val_robust_acc == pytest.approx(history["val_robust_acc"].max())
            lost = epochs.loc[epochs["run_id"] == row.run_id, "robust_acc_lost"].iloc[-1]
            assert lost == pytest.approx(row.test_robust_acc - history["test_robust_acc"][3])
    listed = robustgap.runs(out, "mine")
    assert list(listed["gap"].dropna()) == pytest.approx(list(table["gap"]))
    assert len(robustgap.runs(out)) == 9
    status = json.loads(run("status", "name=mine", "json=true", cwd=tmp_path))
    assert (status["counts"]["done"], status["counts"]["todo"]) == (4, 1)
    assert status["report"]["state"] == "written"
    assert f"{unfinished}  lr=9 seed=0  epoch 2/3" in run("status", cwd=tmp_path)
    assert "'mine'" in refused("analyze", "name=mien", cwd=tmp_path)


def test_runs_that_are_open_short_diverged_or_damaged_are_named(tmp_path, no_figures):
    loop(tmp_path)
    short, damaged = loop(tmp_path, 2, seed=1), loop(tmp_path, seed=2)
    diverged = loop(tmp_path, lr=float("inf"))
    (tmp_path / "monitored/mine" / damaged / "measures/epoch0002.json").write_text("{}")
    behind = monitor_of(network(), tmp_path, factors={"lr": 5})
    behind.step(1)
    rows = robustgap.runs(tmp_path).set_index("run_id").loc[[damaged, diverged, behind.run_id]]
    assert list(rows["state"]) == ["damaged", "diverged", "running"] and rows["gap"].isna().all()
    said = report(tmp_path)
    assert "it has 2 of 5 models" in said and f"reach epoch 3: {short} (epoch 2)" in said
    page = (tmp_path / "reports/mine/index.html").read_text("utf-8")
    assert "Taken as finished" in page.split("<h2>")[1] and "Trained with robustgap" not in page
    pickle.loads(pickle.dumps(behind)).step(3)  # as a callback that is sent to a worker
    assert f"may still be running: {behind.run_id}" in report(tmp_path)


def test_a_logged_number_gets_no_unit_from_its_name(tmp_path, no_figures):
    monitor = monitor_of(network(), tmp_path)
    for epoch in 1, 2:
        monitor.step(epoch, recon_error=250 / epoch)
    report(tmp_path)
    page = (tmp_path / "reports/mine/index.html").read_text("utf-8")
    assert ">recon_error</option>" in page and ">test_error (%)</option>" in page


def test_runs_with_different_attacks_are_not_pooled(tmp_path):
    loop(tmp_path, 1), loop(tmp_path, 1, seed=1, steps=3)
    with pytest.raises(Refusal, match="evaluated at different attack"):
        report(tmp_path)


@pytest.mark.parametrize(
    "options, cause",
    [
        ({"measures": "basci"}, "'basic'"),
        ({"eps": 8}, "eps"),
        ({"name": "../up"}, "cannot name a folder"),
        ({"factors": {"gap": 1}}, "cannot be called 'gap'"),
        ({"factors": {"euclid_init_norm": 1}}, "cannot be called 'euclid_init_norm'"),
        ({"factors": {"aug": object()}}, "aug is a object"),
        ({"val": (VAL[0], VAL[1] + 5)}, "only 2 logits"),
    ],
)
def test_a_mistake_is_refused_before_the_first_epoch(tmp_path, options, cause):
    with pytest.raises(Refusal, match=cause):
        monitor_of(network(), tmp_path, **options)
    assert not any(tmp_path.iterdir())


@pytest.mark.slow
@pytest.mark.parametrize("name, ranks", [("lightning", 1), ("ddp", 2)])
def test_the_guides_other_loops_work(tmp_path, name, ranks, unused_port):
    for block in blocks(ROOT / "docs/guides/own-loop.md"):
        if block.file:
            (tmp_path / block.file).write_text(block.code)
    processes = []
    for rank in range(ranks):  # what torchrun would set
        group = {"RANK": str(rank), "WORLD_SIZE": str(ranks), "GLOO_SOCKET_IFNAME": "lo"}
        group |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(unused_port)}
        env = environment({"CUDA_VISIBLE_DEVICES": ""} | (group if ranks > 1 else {}))
        processes.append(Forked([tmp_path / f"with_{name}.py"], tmp_path, env))
    with ExitStack() as stack:
        for process in list(map(stack.enter_context, processes)):
            output = process.communicate(timeout=500)[0]
            assert process.returncode == 0, output
    (run_id,) = robustgap.runs(tmp_path / "outputs", name)["run_id"]
    history = robustgap.history(run_id, tmp_path / "outputs")
    assert list(history["epoch"]) == [1, 2, 3] and history["average_ce"].is_monotonic_decreasing


@pytest.fixture
def unused_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]
