import dataclasses
import os
import re
import signal
import time

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import collected, planned, run, start
from scipy.stats import kendalltau

import robustgap
from robustgap import attacks
from robustgap.config.recipe import Attack, Dataset
from robustgap.config.runtime import Runtime
from robustgap.results.induced_table import collect_induced
from robustgap.scheduling import stages
from robustgap.scheduling.run_status import run_statuses
from robustgap.store.run import Run
from robustgap.store.tensors import load_tensors
from robustgap.training import factory
from robustgap.training.induced_data import load_induced_data

SMALL = (
    *("study=tian_small", "dataset=digits", "dataset.train_size=64", "dataset.test_size=32"),
    *("epochs=3", "keep_epochs=1", "induced.epochs=12", "model.depth=2", "probe.few_examples=8"),
    *("steps=3", "batch_size=16", "device=cpu", "threads=1"),
)


def do(tasks, runtime):
    for task in tasks:
        stages.train_task(task, runtime)
        stages.measure_task(task, runtime)


@pytest.mark.slow
@pytest.mark.parametrize(
    "study, trajectories, size, model, algorithm, decays, attack",
    [
        ("mnist", 5, 28, "small_cnn", "adam", (0, 0), Attack(0.3, 40, 0.01)),
        ("cifar10", 5, 16, "preact_resnet18", "sgd", (5e-4, 5e-4), Attack(8 / 255, 10, 2 / 255)),
        ("cifar100", 5, 8, "wrn34_10", "sgd", (5e-4, 5e-4), Attack(8 / 255, 10, 2 / 255)),
        ("imagenet", 5, 16, "preact_resnet50", "sgd", (0, 5e-4), Attack(4 / 255, 5, 0.9 / 255)),
        ("weight_decay", 15, 0, "preact_resnet18", "sgd", (1e-4, 5e-4), Attack.of(8 / 255)),
    ],
)
def test_the_papers_studies_plan_and_run_with_their_architecture(
    tmp_path, study, trajectories, size, model, algorithm, decays, attack
):
    plan = planned(f"study=tian_{study}")
    assert len(plan.tasks) == trajectories * 12 + 5  # with 11 IDEs each; a control for each seed
    parent, child = plan.tasks[0], next(task for task in plan.tasks if task.parent)
    assert parent.recipe.keep_epochs == tuple(range(0, 201, 20))
    assert (parent.labels["model"], child.recipe.model) == (model, parent.recipe.model)
    assert dataclasses.astuple(parent.recipe.attack) == pytest.approx(dataclasses.astuple(attack))
    assert parent.measuring.attack == parent.recipe.attack
    for task, decay in zip((parent, child), decays, strict=True):
        optimizer = task.recipe.optimizer
        assert (optimizer.algorithm, optimizer.weight_decay) == (algorithm, decay)
    assert (child.recipe.epochs, child.recipe.aug, child.recipe.attack) == (100, None, None)
    if not size:
        return

    x = np.random.default_rng(0).integers(0, 256, (2, size, size, 3), np.uint8)
    np.savez(tmp_path / "d.npz", x_train=x, y_train=[0, 1], x_test=x[::-1], y_test=[1, 0])
    plan = planned(
        *(f"study=tian_{study}", "dataset=npz", f"dataset.path={tmp_path / 'd.npz'}", "seed=0"),
        *("epochs=1", "keep_epochs=[1]", "induced.epochs=1", "steps=1", "eps=0.01", "aug=none"),
        *("measures=dispersion", "measures.local_dispersion.draws=2", f"optimizer={algorithm}"),
        *("lr=1e-3", "induced.lr=1e-3", "model.width=2"),
    )
    full = parent.recipe.model
    assert plan.tasks[0].recipe.model == dataclasses.replace(
        full, params=full.params | {"width": 2}
    )
    do([plan.tasks[0], plan.tasks[2]], Runtime(out=tmp_path, data_dir=tmp_path, device="cpu"))
    assert (
        collected(plan, tmp_path, collect_induced)
        .table[["gap", "local_dispersion", "ide_gap"]]
        .notna()
        .all(axis=None)
    )


def test_induced_data_is_the_parents_attack_at_that_epoch(tmp_path):
    plan, runtime = planned(*SMALL, "seed=0", "steps=10"), Runtime(out=tmp_path, device="cpu")
    parent, child = plan.tasks[0], plan.tasks[-1]
    stages.train_task(parent, runtime)
    source, own = Run.at(tmp_path, parent.id), Run.at(tmp_path, child.id)
    clean = factory.load_run_data(source, parent.recipe, runtime, torch.device("cpu"))
    data = load_induced_data(own, child.recipe, clean, runtime)
    model = factory.restore_model(source, "last", parent.recipe, clean)
    for before, after in (clean.train, data.train), (clean.test, data.test):
        (x, y), (attacked, labels) = before.batch(slice(None)), after.batch(slice(None))
        assert torch.equal(y, labels) and attacked.min() >= 0 and attacked.max() <= 1
        assert (attacked - x).abs().max() == pytest.approx(0.15)
        assert not torch.allclose(attacked * 255, (attacked * 255).round())
        plain = attacks.pgd(model, x, attacks.cross_entropy(y), parent.recipe.attack)
        ours, theirs = (attacks.cross_entropy(y)(model(a)).mean().item() for a in (attacked, plain))
        assert ours == pytest.approx(theirs, rel=0.03)

    first = plan.tasks[2]
    assert (first.recipe.induced.epoch, first.parent) == (0, parent.id)
    stages.train_task(first, runtime)
    starts = [load_tensors(Run.at(tmp_path, t.id).weights("init"))[0] for t in (parent, first)]
    assert not torch.equal(*(weights["model.linear.weight"] for weights in starts))


def test_children_of_a_diverged_run_end_as_diverged(tmp_path):
    plan = planned(*SMALL, "seed=0", "lr=1e30")
    do([plan.tasks[0], plan.tasks[-1]], Runtime(out=tmp_path, device="cpu"))
    assert Run.at(tmp_path, plan.tasks[-1].id).result().flags == ("parent_diverged",)


def test_a_run_whose_parent_has_lost_its_weights_is_not_retried(tmp_path):
    parent, *_, child = planned(*SMALL, "seed=0").tasks
    stages.train_task(parent, Runtime(out=tmp_path, device="cpu"))
    assert run_statuses([child], tmp_path)[0].stage == "train"
    Run.at(tmp_path, parent.id).weights("epoch0003").unlink()
    (status,) = run_statuses([child], tmp_path)
    assert status.is_blocked and not (status.stage or status.is_trained)
    assert f"move {tmp_path / 'runs' / parent.id} away" in status.cause


def test_a_limit_caps_only_sizes_that_are_not_given(tmp_path):
    from robustgap.data.load import load_data

    for limit, train, sizes in (50, None, (50, 50)), (50, 70, (70, 50)), (9999, None, (1152, 645)):
        dataset = Dataset("digits", train_size=train, val_size=0, limit=limit)
        data = load_data(dataset, None, tmp_path, torch.device("cpu"))
        assert (len(data.train), len(data.test)) == sizes


@pytest.mark.slow
def test_a_study_killed_inside_an_ide_resumes_to_the_same_report(tmp_path):
    args = (*SMALL, "seed=0", "grid.optimizer.weight_decay=[1e-4,1e-2]", "cluster.workers=1")
    plan = planned(*args)
    do(plan.tasks, Runtime(out=tmp_path / "whole", device="cpu", threads=1))
    expected = collected(plan, tmp_path / "whole", collect_induced).table

    ides = [Run.at(tmp_path / "outputs", task.id) for task in plan.tasks if task.parent]
    with start("study", *args, cwd=tmp_path, start_new_session=True) as process:
        while not any(ide.weights("state").exists() for ide in ides[1:]):
            assert process.poll() is None, process.communicate()[0]
            time.sleep(0.005)
        os.killpg(process.pid, signal.SIGKILL)
    assert "incomplete" in run("analyze", "study=tian_small", cwd=tmp_path)

    said = run("study", *args, "trajectories=true", cwd=tmp_path)
    report = tmp_path / "outputs/reports/tian_small"
    page = (report / "index.html").read_text()
    assert "robust gap and IDE test error" in said and "<h2>Tracking</h2>" in page
    assert re.search(
        "Yes, all three|No, none|Only in part|no answer yet", page.partition("<figure")[0]
    )
    table = pd.read_csv(report / "table.csv")
    columns = ["gap", "local_dispersion", "ide_train_error", "ide_test_error", "control_gap"]
    np.testing.assert_allclose(table[columns], expected[columns], rtol=1e-9)
    assert table[columns].notna().all(axis=None) and len(table) == 8
    assert not any(tmp_path.glob("outputs/runs/*/induced"))
    assert {path.name[:7] for path in report.glob("figures/figure*.pdf")} == {
        f"figure{n}" for n in (1, 2, 3, 4)
    }
    stored = robustgap.runs(tmp_path / "outputs").query("role == 'ide'")
    assert sorted(stored.parent_epoch) == sorted(table.epoch)
    assert "makes its data from them" in run(
        "prune", "name=tian_small", "weights=kept", cwd=tmp_path
    )
    assert "stay" not in run("prune", "name=tian_small", cwd=tmp_path).partition("Results")[0]
    taus = pd.read_csv(report / "correlations.csv").set_index(["measure", "target", "epochs"])
    plain = [kendalltau(t["epoch"], t["local_dispersion"])[0] for _, t in table.groupby("run_id")]
    assert taus.loc[("epoch", "local_dispersion", "all"), "value"] == pytest.approx(np.mean(plain))
