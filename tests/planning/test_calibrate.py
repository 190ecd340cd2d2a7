"""Profiles, the choices made from them, and the cost estimate. No test depends on real timings."""

import dataclasses
import os
import subprocess
import sys
from importlib.metadata import version

import numpy as np
import pytest
from data.standin import write_standin
from helpers import PYTHONPATH, ROOT, composed, planned, refused, run, tiny

from robustgap.config.cluster import Local
from robustgap.config.component import Component
from robustgap.config.parsing import parse_analysis, parse_runtime
from robustgap.config.runtime import Runtime
from robustgap.data.datasets import Sizes, dataset_sizes
from robustgap.planning import cost, flops
from robustgap.planning.budget import plan_study
from robustgap.planning.calibration.calibrator import best_count
from robustgap.planning.dry_run import dry_run
from robustgap.store import profiles
from robustgap.store.profiles import Hardware, Mode, Profile, Timing
from robustgap.store.run import RunStatus

NARROW = "study=demo", "grid.method=[standard,at]", "steps=2", "optimizer=sgd", "aug=none"


def timing(**more):
    eager = {"eager": Mode(0, {"32": 1.0, "128": 2.0})}
    return Timing("fp32", "at-2 sgd", 7, 32, eager | more.pop("modes", {}), **more)


@pytest.mark.parametrize(
    "curve, size, expected",
    [
        ({"8": 2, "16": 3}, 12, 2.5),
        ({"8": 2, "16": 3}, 4, 2),
        ({"8": 2, "16": 3}, 32, 5),
        ({"8": 2}, 24, 6),
        ({"8": 5, "16": 4}, 32, 5),  # noise made the larger size look cheaper
    ],
)
def test_a_curve_is_interpolated_and_extended(curve, size, expected):
    assert profiles.interpolate(curve, size) == pytest.approx(expected)


@pytest.mark.parametrize(
    "setting, graph, changes, expected",
    [
        ("auto", Mode(5, {"32": 0.5}), {}, "graph"),
        ("auto", Mode(500, {"32": 0.5}), {}, "eager"),  # the run is over before it pays
        ("auto", Mode(0, {"32": 0.97}), {}, "eager"),
        ("auto", None, {}, "eager"),
        ("auto", Mode(5, {"32": 0.5}), {"method": Component("mine.method")}, "eager"),
        (False, Mode(5, {"32": 0.5}), {}, "eager"),
        ("graph", None, {"method": Component("mine.method")}, "graph"),
        (True, None, {}, "compiled"),
    ],
)
def test_auto_takes_a_verified_mode_that_pays(tmp_path, setting, graph, changes, expected):
    recipe = dataclasses.replace(tiny(tmp_path)[0].recipe, **changes)
    found = timing(modes={"graph": graph} if graph else {})
    assert profiles.choose_mode(setting, True, found, recipe, 3200) == expected


def test_a_new_timing_keeps_the_modes_and_the_sharing_that_an_earlier_one_verified():
    old, new = timing(modes={"graph": Mode(5, {"32": 0.25})}, slowdown={"1": 1, "2": 1.1}), timing()
    new.modes["eager"].steps = {"32": 4.0}
    profiles.inherit(new, old)
    assert new.modes == {"eager": Mode(0, {"32": 4.0}), "graph": Mode(5, {"32": 1.0})}
    assert new.slowdown == old.slowdown


@pytest.mark.parametrize("content", ["", '{"format": 1, "profile": {"time": 0}}'])
def test_a_damaged_profile_is_ignored_and_then_replaced(tmp_path, content):
    profile = Profile(Hardware("cpu", "A CPU", "2", 1), False, 0)
    profiles.save(tmp_path, profile).write_text(content)
    assert profiles.load(tmp_path, profile.hardware) is None
    profiles.save(tmp_path, profile)
    assert profiles.load_all(tmp_path) == [profile]


def test_more_runs_are_advised_only_for_a_clear_gain():
    assert best_count({"1": 1, "2": 1.1, "4": 1.5, "8": 2.9}) == 4
    assert best_count({"1": 1, "2": 1.95}) == 1


def test_a_graph_needs_its_memory_on_top_of_the_eager_steps():
    found = timing(memory={"device": 2.6e9})
    found.modes["graph"] = Mode(device_bytes=3.6e9)
    # Each figure includes the CUDA context, which a process has only once.
    assert (found.device_bytes("eager"), found.device_bytes("graph")) == (2.6e9, 5.6e9)


def test_an_audit_is_priced_by_the_timing_of_the_errors(tmp_path):
    study = *NARROW, "measures=errors", "attack_check=false"
    plain, audited = planned(*study), planned(*study, "target=gap_audit")
    errors, passes = plain.tasks[0].measuring.measures["errors"], 1 + (512 + 645) * 24
    found = timing(measures={cost.measure_key(errors): {str(passes): passes / 100}})
    key = profiles.model_key(plain.tasks[0].recipe, (1, 8, 8))
    profile = Profile(Hardware("cuda", "A GPU", version("torch")), False, 0, {}, {key: found})
    profiles.save(tmp_path, profile)
    without, with_audit = (
        cost.estimate(plan, None, Runtime(tmp_path, device="cuda"), Local(None, 1)).seconds
        for plan in (plain, audited)
    )
    # Four models. Half of their images are assumed to survive PGD, and those cost 123 more passes.
    assert with_audit - without == pytest.approx(4 * (1 + (512 + 645) * (10 + 123 / 2)) / 100)


def test_the_cost_is_the_sum_of_its_parts(tmp_path):
    plan = planned(*NARROW, "measures=errors", "attack_check=false", "dataset.train_size=160")
    errors = plan.tasks[0].measuring.measures["errors"]
    found = timing(
        kinds={"at-2 sgd": 1, "standard sgd": 0.25},
        validation={"128": 3.0},
        measures={cost.measure_key(errors): {str(1 + (160 + 645) * 24): 50.0}},
        overhead={"run": 7, "epoch": 0.5, "probe": 1},
        memory={"host": 1e9, "device": 2e9},
        slowdown={"1": 1, "2": 1.2},
    )
    key = profiles.model_key(plan.tasks[0].recipe, (1, 8, 8))
    hardware = Hardware("cuda", "A GPU", version("torch"))
    profiles.save(tmp_path, Profile(hardware, False, 0, {}, {key: found}))
    statuses = [
        RunStatus(t.id, {}, "todo", "train", e) for t, e in zip(plan.tasks, (0, 15), strict=True)
    ]

    def estimate(runs_per_gpu=1, device="cuda"):
        runtime = Runtime(tmp_path, device=device, history_every=5, history_size=128)
        return cost.estimate(plan, statuses, runtime, Local(None, runs_per_gpu))

    # An epoch is a batch of 128 and one of 32. The second run has 5 of its 20 epochs left.
    training = 20 * (0.25 * 3 + 0.5) + 5 * (3 + 0.5) + 2 * 7
    validation = 3 * (20 + 2 * 4 + 5 + 2 * 1)
    assert estimate().seconds == pytest.approx(training + validation + 4 * (50 + 1))
    assert estimate(2).seconds == pytest.approx(estimate().seconds * 1.2 / 2)
    assert estimate(2).runs[plan.tasks[0].id].memory == {"host": 2e9, "device": 4e9}
    assert not any("roughly" in cost.basis for cost in estimate().runs.values())
    found.validation = {"4": 1.0}
    profiles.save(tmp_path, Profile(hardware, False, 0, {}, {key: found}))
    assert all("roughly" in cost.basis for cost in estimate().runs.values())
    assert {cost.basis for cost in estimate(device="cpu").runs.values()} == {"measured"}

    profiles.path_of(tmp_path, hardware).unlink()
    other = dataclasses.replace(hardware, torch="1.0")
    profiles.save(tmp_path, Profile(other, False, 0, {}, {key: found}))
    assert {cost.basis for cost in estimate().runs.values()} == {"assumed"}


def reproduce(folder, *overrides):
    return subprocess.run(
        [ROOT / "launch/reproduce_paper.sh", *overrides],
        cwd=folder,
        env=os.environ | {"PYTHON": sys.executable, "PYTHONPATH": PYTHONPATH, "FAST_CLOCK": "1"},
        capture_output=True,
        text=True,
        timeout=500,
    )


@pytest.mark.slow
def test_the_papers_script_stops_at_missing_extra_data_and_says_what_to_do(tmp_path):
    write_standin(tmp_path / "data", ["cifar10"], images=20)
    done = reproduce(tmp_path, "grid.model=resnet18", "method=at", "optimizer=sgd", "aug=none")
    assert done.returncode == 2
    assert "semisup-adv" in done.stderr and "grid.extra_data=[none]" in done.stderr
    assert not (tmp_path / "outputs").exists()


@pytest.mark.slow
def test_the_papers_script_calibrates_a_study_whose_dry_run_then_lists_what_is_left(tmp_path):
    out = tmp_path / "my results"
    study = *NARROW, "epochs=2", "measures=basic", "cluster.workers=1", "compile=false"
    study += (
        "dataset.train_size=64",
        "dataset.test_size=32",
        "bootstrap=0",
        "cluster=local",
        "device=cpu",
        f"out={out}",
    )

    def price(*more):
        config = composed(*study, *more, verb="study")
        runtime, analysis = parse_runtime(config.settings), parse_analysis(config.settings)
        return dry_run(plan_study(config), runtime, Local(1), analysis)[0]

    before = price()
    assert (before["trainings"], before["models"], before["calibrated"]) == (2, 4, False)
    assert before["disk_gb"] == pytest.approx(2 * 3 * 4 * 5080 / 1e9) and not os.listdir(tmp_path)
    assert price("checkpoint_every=1")["resume_writes_gb"] == pytest.approx(2 * 2 * 8 * 5080 / 1e9)

    said = reproduce(tmp_path, *study, "--calibrate", "minutes=60").stdout
    assert said.index("Check passed") < said.index("calibrated on")
    assert [file.suffix for file in out.glob("*/[!.]*")] == [".json"]
    after = price()
    assert after["calibrated"] and all(hours > 0 for hours in after["hours_by_stage"].values())
    assert after["device_hours"] == pytest.approx(sum(after["hours_by_stage"].values()))
    assert not price("model.width=8")["calibrated"]
    budget = 0.999 * after["device_hours"]
    part = price(f"budget.hours={budget:.10f}")
    assert part["run_ids"] == after["run_ids"][:1] and part["device_hours"] <= budget

    done = reproduce(tmp_path, *study)
    assert done.returncode == 0 and "Check passed" not in done.stdout, done.stderr
    started = [line.split()[1] for line in done.stdout.splitlines() if line[:1] == "["]
    assert started == after["run_ids"] and (out / "reports/demo/index.html").exists()
    left = price()
    assert (left["device_hours"], left["run_ids"], left["trainings"]) == (0, [], 2)


@pytest.mark.slow
def test_a_model_that_cannot_be_timed_is_named(tmp_path):
    (tmp_path / "mine.py").write_text("def model():\n    raise MemoryError('too wide')\n")
    args = "model._target_=mine.model", "compile=false", "cluster.workers=1"
    said = run("calibrate", *NARROW, *args, cwd=tmp_path, code=1)
    assert "custom could not be timed: " in said and "MemoryError: too wide" in said
    assert "Traceback" not in said


@pytest.mark.slow
@pytest.mark.parametrize(
    "verb, setting, message",
    [
        ("study", "json=true", "dry_run=true"),
        ("study", "compile=sometimes", "auto"),
        ("study", "checkpoint_every=0", "greater than or equal to 1"),
        ("study", "cluster.runs_per_gpu=100000000000", "less than or equal to 64"),
        ("calibrate", "minutes=1e9", "less than 1440"),
        ("calibrate", "dry_run=true", "robustgap study"),
    ],
)
def test_refusals(tmp_path, verb, setting, message):
    assert message in refused(verb, *NARROW, setting, cwd=tmp_path)


@pytest.mark.slow
def test_cifar_small_is_the_whole_factorial_and_is_priced_on_a_file_too(tmp_path):
    x, y = np.zeros((1300, 32, 32, 3), np.uint8), np.arange(1300) % 10
    np.savez(tmp_path / "few.npz", x_train=x, y_train=y, x_test=x[:200], y_test=y[:200])
    for data, tested in ((), 1000), (("dataset=npz", f"dataset.path={tmp_path / 'few.npz'}"), 200):
        plan = planned("study=cifar_small", *data)
        assert (len(plan.tasks), len(plan.cells)) == (672, 1344)
        assert dataset_sizes(plan.tasks[0].recipe.dataset) == Sizes(
            1024, 128, tested, (3, 32, 32), 10
        )
        assert all(flops.model_size(task.recipe).flop for task in plan.tasks)


def test_a_limit_on_the_data_enters_the_estimate(tmp_path):
    def hours(*more):
        plan = planned("name=a", "grid.seed=[0]", "dataset.val_size=0", "early_stop=off", *more)
        stages = cost.estimate(plan, None, Runtime(tmp_path, device="cpu"), Local(1)).stages
        return stages["training"] + stages["validation"]  # without a profile, one time covers both

    assert hours("dataset.limit=5000") == pytest.approx(hours() / 10, rel=0.05)
