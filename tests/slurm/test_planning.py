"""Site settings, the layout of jobs, estimates and the dry run. None needs a cluster."""

import os
import random
import subprocess
import sys
from dataclasses import replace

import hydra
import pytest
import torch
from data.standin import write_standin
from helpers import ROOT, run
from torch.utils.flop_counter import FlopCounterMode

from robustgap import models
from robustgap.config import cluster, composing, grid
from robustgap.config.component import Component
from robustgap.config.location import CONF
from robustgap.config.recipe import Induced
from robustgap.errors import Refusal
from robustgap.scheduling import estimates
from robustgap.scheduling.slurm import sending
from robustgap.scheduling.slurm.layout import Batch, lay_out
from robustgap.scheduling.slurm.ledger import Queue
from robustgap.scheduling.survey import Standing
from robustgap.training.step import Step


@pytest.fixture(scope="module")
def composed():
    with hydra.initialize_config_dir(str(CONF), version_base="1.3"):
        return composing.compose("study", ["cluster=slurm", "dataset=digits", "measures=errors"])


@pytest.fixture(scope="module")
def task(composed):
    return grid.single_task(composed)


def site(composed, device="auto", **changes):
    return cluster.read(
        composed.raw | {"cluster": composed.raw["cluster"] | changes, "device": device}
    )


def options(settings, stage, model=None):
    batch = Batch(stage, settings.request(stage, model), [()])
    lines = sending.script(batch, "job", ROOT, settings).splitlines()
    found = (line.removeprefix("#SBATCH --").partition("=") for line in lines if "#SBATCH" in line)
    return {name: value for name, _, value in found}


def test_by_default_a_job_asks_for_a_gpu_and_a_time_limit_alone(composed):
    needed = {"job-name", "nodes", "open-mode", "output", "requeue", "signal"}
    assert options(site(composed), "train").keys() - needed == {"gres", "time"}
    assert options(site(composed), "report").keys() - needed == {"time"}
    assert options(site(composed, "cpu", time=None), "measure").keys() == needed


def test_a_model_and_a_stage_may_ask_for_more_or_less(composed):
    settings = site(
        composed,
        mem="8G",
        qos="low",
        flags={"gpus_per_node": 1, "exclusive": True},
        models={"wrn34_10": {"mem": "48G", "time": "1-00:30:00"}},
        measure={"time": 90, "qos": None},
    )
    asked = [
        options(settings, *job)
        for job in [("train", "wrn34_10"), ("measure", "wrn34_10"), ("train",)]
    ]
    assert [(job["mem"], job["time"], job.get("qos")) for job in asked] == [
        ("48G", "1470", "low"),
        ("48G", "90", None),
        ("8G", "720", "low"),
    ]
    assert "exclusive" in asked[0] and "gpus-per-node" not in options(settings, "report")


@pytest.mark.parametrize(
    ("changes", "hint"),
    [
        ({"time": 43200}, "quotes"),  # what YAML makes of a bare 12:00:00
        ({"time": 2}, "warning_seconds"),
        ({"partiton": "gpu"}, "Did you mean 'partition'"),
        ({"partition": "gpu\nrm -r data"}, "one line"),
        ({"flags": {"dependency": "singleton"}}, "chain"),
        ({"flags": {"mem": "8G"}}, "cluster.mem"),
        ({"models": {"wrn34_10": {"hold": True}}}, "cluster.models.wrn34_10.hold"),
        ({"models": {"wrn34": {}}}, "Did you mean 'wrn34_10'"),
        ({"runs_per_gpu": 0}, "whole number"),
        ({"time": "1:75:00"}, "30 minutes"),
        ({"max_jobs": 0}, "whole number"),
        ({"device": "cuda:1"}, "SLURM picks"),
    ],
)
def test_a_setting_that_cannot_work_is_refused(composed, changes, hint):
    with pytest.raises(Refusal, match=hint):
        site(composed, **changes)


@pytest.mark.parametrize("seed", range(30))
def test_any_layout_does_what_is_missing_once_in_order_and_within_the_limits(composed, task, seed):
    chance, tasks, standings = random.Random(seed), [], []
    for number in range(chance.randint(1, 40)):
        parent = chance.choice([None, None, *tasks[:3]])
        recipe = replace(task.recipe, seed=number, induced=parent and Induced(parent.id, 0))
        tasks.append(
            replace(task, recipe=recipe, labels={"model": chance.choice(["resnet18", "wrn34_10"])})
        )
        state, stage = chance.choice(
            [("todo", "train"), ("failed", "train"), ("todo", "measure")]
            + [("done", None), ("damaged", None)]
        )
        standings.append(Standing(recipe.id, {}, state, stage))
    most, limit = chance.choice([None, 21, 30]), chance.randint(1, 6)
    settings = site(composed, runs_per_job=1, max_jobs=most, models={"wrn34_10": {"mem": "1G"}})
    *batches, report = lay_out(tasks, standings, Queue([]), settings, limit)

    jobs = [(batch, index, pack) for batch in batches for index, pack in enumerate(batch.packs)]
    assert len(jobs) < (most or 100) and all(len(batch.packs) <= limit for batch in batches)
    for stage, needs in ("train", ["train"]), ("measure", ["train", "measure"]):
        given = [t.id for batch, _, pack in jobs if batch.stage == stage for t in pack]
        assert sorted(given) == sorted(s.id for s in standings if s.stage in needs)
    training = {t.id: (b, i) for b, i, pack in jobs if b.stage == "train" for t in pack}
    for batch, index, pack in jobs:
        for one in pack:
            assert batch.request == settings.request(batch.stage, one.labels["model"])
            if batch.stage == "train" and one.parent in training:
                assert batch.after == (training[one.parent],)
            elif batch.stage == "measure" and one.id in training:
                assert batch.paired and training[one.id] == (batch.after[0][0], index)
            else:
                assert batch.after == ()
        assert all(batches.index(first) < batches.index(batch) for first, _ in batch.after)
    assert [batch for batch, _ in report.after] == batches


def test_a_queue_limit_that_nothing_fits_is_refused(composed, task):
    standing = Standing(task.id, {}, "todo", "train")
    with pytest.raises(Refusal, match="at least 3 jobs"):
        lay_out([task], [standing], Queue([]), site(composed, max_jobs=2), 1001)


@pytest.mark.parametrize("key", estimates.SIZES, ids=str)
def test_the_table_of_sizes_is_that_of_the_real_models(key):
    name, depth, width, shape = key
    params = {"width": width} | ({"depth": depth} if depth else {})
    with torch.device("meta"):
        net = models.build(Component(f"robustgap.models.{name}", params), shape, 10).eval()
        with FlopCounterMode(display=False) as counter:
            net(torch.empty(1, *shape))
    real = counter.get_total_flops(), sum(p.numel() for p in net.parameters())
    size = estimates.SIZES[key]
    assert (size.flop, size.parameters) == pytest.approx(real, rel=0.005)


@pytest.mark.parametrize("rho", [None, 0.005])
@pytest.mark.parametrize("method", ["standard", "at", "trades", "mart"])
def test_the_count_of_passes_is_that_of_a_real_step(task, method, rho):
    recipe = replace(
        task.recipe,
        method=Component(f"robustgap.training.{method}"),
        attack=None if method == "standard" else replace(task.recipe.attack, steps=2),
        optimizer=replace(task.recipe.optimizer, rho=rho),
    )
    layers = [torch.nn.Linear(64, 64) for _ in range(12)]
    net, x = torch.nn.Sequential(torch.nn.Flatten(), *layers), torch.rand(2, 1, 8, 8)
    step = Step(net, recipe, "fp32", x)
    with torch.autograd.profiler.profile() as profile:
        step.backward(x, torch.tensor([0, 1]))
    products = sum(event.name in ("aten::mm", "aten::addmm") for event in profile.function_events)
    assert products / len(layers) == pytest.approx(estimates.passes(recipe), rel=0.04)


def test_time_comes_from_finished_runs_before_any_assumption(task):
    cnn = task.recipe
    resnet = replace(cnn, model=replace(cnn.model, target="robustgap.models.tiny_resnet"))
    own = replace(cnn, model=Component("mine.net"))
    left = [(cnn, cnn.epochs // 2), (resnet, resnet.epochs), (own, 1)]
    time = estimates.time_left(left, [(cnn, 60.0)])
    assert time.seconds == pytest.approx(30 + 60 * 1.57e5 / 8.35e4)
    assert time.basis == {"same model": 1, "other models": 1, "unknown": 1}
    assert estimates.time_left(left, []).basis == {"assumed": 2, "unknown": 1}


def test_on_a_cpu_small_batches_cost_more_and_finished_runs_still_come_first(task):
    def time(batch_size, epochs=30, timed=()):
        recipe = replace(task.recipe, batch_size=batch_size)
        return estimates.time_left([(recipe, epochs)], timed, on_cpu=True)

    assert time(32).basis == {"measured": 1}
    more_passes = 23 * 30 * (512 // 32 - 512 // 256)
    extra = time(32).seconds - time(256).seconds
    assert extra == pytest.approx(more_passes * estimates.CORE_SECONDS_A_PASS)
    assert time(32, 10).seconds == pytest.approx(time(32).seconds / 3)
    assert time(128, timed=[(task.recipe, 60.0)]) == estimates.Time(60, {"same model": 1})


def test_the_mini_study_is_as_wide_as_the_papers_and_needs_no_data(tmp_path):
    said = run("study", "study=mini", "dry_run=true", "device=cpu", cwd=tmp_path)
    assert "672 trainings, 1,344 models" in said and "No data is missing" in said
    assert "672 trainings: at the rates measured" in said


def test_the_papers_dry_run_needs_no_data_cluster_or_torch_and_writes_nothing(tmp_path):
    (tmp_path / "torch.py").write_text("raise SystemExit('torch was imported')")
    site_file = f"--config-dir={ROOT / 'launch'}", "cluster=example"
    bare = {"PATH": str(tmp_path)}
    said = run("study", "study=kim2023", *site_file, "dry_run=true", cwd=tmp_path, env=bare)
    assert "672 trainings, 1,344 models" in said
    assert "252 GB" in said and "9.2e+20 FLOP" in said and "assumed" in said
    assert "34 TB" in said and "robustgap calibrate" in said and "Host memory of a job" in said
    assert "cifar10 is not prepared" in said and "grid.extra_data=[none]" in said
    assert "Jobs: 673," in said and "#SBATCH --mem=32G" in said  # two runs a job, to fit 1,000
    assert os.listdir(tmp_path) == ["torch.py"]


def reproduce(folder, *overrides):
    return subprocess.run(
        [ROOT / "launch/reproduce_paper.sh", *overrides],
        cwd=folder,
        env=os.environ | {"PYTHON": sys.executable},
        capture_output=True,
        text=True,
        timeout=500,
    )


def test_the_papers_script_stops_at_missing_extra_data_and_says_what_to_do(tmp_path):
    write_standin(tmp_path / "data", ["cifar10"], images=20)
    done = reproduce(tmp_path, "grid.model=resnet18", "method=at", "optimizer=sgd", "aug=none")
    assert done.returncode == 2
    assert "semisup-adv" in done.stderr and "grid.extra_data=[none]" in done.stderr
    assert not (tmp_path / "outputs").exists()


def test_the_papers_script_rehearses_on_this_machine(tmp_path):
    narrow = "method=at", "steps=1", "optimizer=sgd", "aug=none", "epochs=1", "measures=errors"
    narrow += ("compile=false", "cluster.workers=1", "minutes=5")
    done = reproduce(tmp_path, "study=demo", "cluster=local", *narrow, "out=my results")
    assert done.returncode == 0, done.stderr
    assert (tmp_path / "my results/reports/demo/index.html").exists()
    assert done.stdout.index("Check passed") < done.stdout.index("calibrated on")
    again = reproduce(tmp_path, "study=demo", "cluster=local", *narrow, "out=my results")
    assert "Check passed" not in again.stdout and "Nothing to train" in again.stdout


@pytest.mark.parametrize("text, minutes", [("30:00", 30), ("12:00:00", 720), ("1800", 1800)])
def test_a_time_without_quotes_in_a_site_file_means_what_it_does_to_slurm(tmp_path, text, minutes):
    (tmp_path / "cluster").mkdir()
    (tmp_path / "cluster/site.yaml").write_text(f"defaults: [slurm]\ntime: {text}\n")
    said = run("study", "-cd", ".", "study=demo", "cluster=site", "dry_run=true", cwd=tmp_path)
    assert f"#SBATCH --time={minutes}\n" in said
