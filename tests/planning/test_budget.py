"""The balanced order, and budgets."""

import itertools
import json
from collections import Counter
from dataclasses import replace

import pytest
from helpers import ROOT, composed, run

from robustgap.analysis import read_table, total_tau
from robustgap.config import cluster
from robustgap.errors import Refusal
from robustgap.planning import cost
from robustgap.planning.budget import balanced_order, plan_study
from robustgap.planning.job_arrays import plan_arrays
from robustgap.scheduling.run_status import NO_JOBS, run_statuses
from robustgap.scheduling.slurm.job_queue import Queue

# 28 trainings. Each further option of a group would be composed, which is slow.
STUDY = "study=demo", "method=at", "optimizer=sgd", "aug=none", f"grid.seed={list(range(14))}"


def planned(*args):
    return plan_study(composed(*args, verb="study"))


@pytest.mark.parametrize("shape", [(2, 2, 2), (3, 4), (5, 2, 3, 2), (7,), (1,)])
def test_every_prefix_is_nearly_balanced(shape):
    levels = {str(cell): dict(enumerate(cell)) for cell in itertools.product(*map(range, shape))}
    order = balanced_order(levels, seed=3)
    assert sorted(order) == sorted(levels)
    assert order == balanced_order(dict(reversed(levels.items())), seed=3)
    for size, (factor, count) in itertools.product(range(len(order)), enumerate(shape)):
        seen = Counter(levels[run][factor] for run in order[:size])
        assert all(abs(seen[level] - size / count) < 1.5 for level in range(count))


@pytest.mark.slow
def test_a_balanced_part_gives_the_taus_of_the_whole_grid():
    table = read_table(ROOT / "examples/mini-models.csv")
    levels = table.groupby("run_id")[list(table.columns[2:9])].first().to_dict("index")
    truth, errors, covered = total_tau(table, bootstrap=0)["value"], {84: [], 168: []}, []
    for seed, size in itertools.product(range(8), errors):
        rows = table[table.run_id.isin(balanced_order(levels, seed)[:size])]
        part = total_tau(rows, bootstrap=100)
        errors[size].append(((part["value"] - truth) ** 2).mean() ** 0.5)
        covered += list(truth.between(part["ci_low"], part["ci_high"]))
    assert sum(errors[84]) / 8 <= 0.045 and sum(errors[168]) / 8 <= 0.028
    assert sum(covered) / len(covered) >= 0.93


def test_a_budget_keeps_a_prefix_and_changes_no_id():
    whole, part = planned(*STUDY), planned(*STUDY, "budget.runs=7")
    assert part.order == whole.order[:7] != planned(*STUDY, "budget.seed=1").order[:7]
    assert {task.id for task in part.tasks} == {cell.run_id for cell in part.cells} == {*part.order}
    assert (len(part.cells), part.grid_size) == (14, 28)
    assert planned(*STUDY, "budget.runs=99") == whole


def test_hours_keep_as_many_runs_as_their_prices_allow(monkeypatch):
    with pytest.raises(Refusal, match="robustgap calibrate"):
        planned(*STUDY, "early_stop=on", "budget.hours=1")
    price = cost.RunCost({"training": 500, "measures": 300}, "calibrated on a test", {}, 1)

    def estimate(plan, *_):
        return cost.StudyCost({task.id: price for task in plan.tasks}, {"report": 500})

    monkeypatch.setattr(cost, "estimate", estimate)
    assert len(planned(*STUDY, "early_stop=on", "budget.hours=1").tasks) == 3
    with pytest.raises(Refusal, match="less than the first training"):
        planned(*STUDY, "early_stop=on", "budget.hours=0.3")


@pytest.mark.parametrize("key", ["target", "second_target", "control"])
def test_hours_pay_for_the_audit_that_the_analysis_needs(monkeypatch, key):
    def estimate(plan, *_):
        stages = {"training": 500, "measures": 1000 * plan.tasks[0].measuring.audits}
        price = cost.RunCost(stages, "calibrated on a test", {}, 1)
        return cost.StudyCost({task.id: price for task in plan.tasks}, {})

    monkeypatch.setattr(cost, "estimate", estimate)
    assert len(planned(*STUDY, "early_stop=on", "budget.hours=1").tasks) == 7
    assert len(planned(*STUDY, "early_stop=on", "budget.hours=1", f"{key}=gap_audit").tasks) == 2


@pytest.mark.parametrize("models", [{}, {"tiny_resnet": {"mem": "9G"}}])
def test_slurm_jobs_start_in_balanced_order(tmp_path, models):
    args = "name=s", "dataset=digits", "cluster=slurm", "grid.model=[tiny_cnn,tiny_resnet]"
    config = composed(*args, f"grid.seed={list(range(63))}".replace(" ", ""), verb="study")
    plan = plan_study(config)
    site = cluster.parse_cluster(
        config.raw | {"cluster": config.raw["cluster"] | {"models": models}}
    )
    statuses = run_statuses(plan.tasks, tmp_path, NO_JOBS)
    arrays = plan_arrays(plan.in_start_order(plan.tasks), statuses, Queue([]), site)
    started = [task.id for array in arrays if array.stage == "train" for task in array.tasks]
    assert set(started[:42]) == set(plan.order[:42])
    assert models or started == list(plan.order)


def test_children_start_after_their_parents():
    plan = planned("study=tian_small")
    seen = {None}
    for task in plan.in_start_order(plan.tasks):
        assert task.parent in seen
        seen.add(task.id)
    assert replace(plan, order=()).in_start_order(plan.tasks[:1]) == list(plan.tasks[:1])
    with pytest.raises(Refusal, match="takes no budget"):
        planned("study=tian_small", "budget.runs=3")


@pytest.mark.slow
def test_a_raised_budget_keeps_its_runs_and_the_report_names_the_part(tmp_path):
    args = *STUDY, "epochs=1", "measures=errors", "cluster.workers=1"
    said = run("study", *args, "budget.runs=2", cwd=tmp_path)
    assert "first 2 of the grid's 28" in said and "incomplete" not in said
    assert "2 done" in run("status", "study=demo", cwd=tmp_path)
    dry = json.loads(
        run("study", *args, "budget.runs=5", "dry_run=true", "json=true", cwd=tmp_path)
    )
    assert (dry["trainings"], dry["trainings_left"], dry["trainings_in_grid"]) == (5, 3, 28)
