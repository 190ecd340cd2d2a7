"""Site settings, the layout of jobs, estimates and the dry run. None needs a cluster."""

import os
import random
from dataclasses import replace

import pytest
from helpers import ROOT, run

from robustgap.config import cluster
from robustgap.config.compose import compose
from robustgap.config.recipe import Induced
from robustgap.errors import Refusal
from robustgap.planning import grid
from robustgap.planning.job_arrays import plan_arrays
from robustgap.scheduling.slurm.job_queue import Queue
from robustgap.scheduling.slurm.sbatch import PlannedArray, sbatch_script
from robustgap.store.run import RunStatus


@pytest.fixture(scope="module")
def composed():
    return compose("study", ["cluster=slurm", "dataset=digits", "measures=errors"])


@pytest.fixture(scope="module")
def task(composed):
    return grid.single_task(composed)


def site(composed, device="auto", **changes):
    return cluster.parse_cluster(
        composed.raw | {"cluster": composed.raw["cluster"] | changes, "device": device}
    )


def options(settings, stage, model=None):
    batch = PlannedArray(stage, settings.request(stage, model), [()])
    lines = sbatch_script(batch, "job", ROOT, settings, code=ROOT).splitlines()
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
        ({"runs_per_gpu": 0}, "The value should be"),
        ({"time": "1:75:00"}, "30 minutes"),
        ({"max_jobs": 0}, "The value should be"),
        ({"device": "cuda:1"}, "SLURM picks"),
    ],
)
def test_a_setting_that_cannot_work_is_refused(composed, changes, hint):
    with pytest.raises(Refusal, match=hint):
        site(composed, **changes)


@pytest.mark.parametrize("seed", range(30))
def test_any_layout_does_what_is_missing_once_in_order_and_within_the_limits(composed, task, seed):
    chance, tasks, statuses = random.Random(seed), [], []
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
        statuses.append(RunStatus(recipe.id, {}, state, stage))
    most, limit = chance.choice([None, 21, 30]), chance.randint(1, 6)
    settings = site(composed, runs_per_job=1, max_jobs=most, models={"wrn34_10": {"mem": "1G"}})
    *batches, report = plan_arrays(tasks, statuses, Queue([]), replace(settings, max_array=limit))

    jobs = [(batch, index, pack) for batch in batches for index, pack in enumerate(batch.packs)]
    assert len(jobs) < (most or 100) and all(len(batch.packs) <= limit for batch in batches)
    for stage, needs in ("train", ["train"]), ("measure", ["train", "measure"]):
        given = [t.id for batch, _, pack in jobs if batch.stage == stage for t in pack]
        assert sorted(given) == sorted(s.id for s in statuses if s.stage in needs)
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
    status = RunStatus(task.id, {}, "todo", "train")
    with pytest.raises(Refusal, match="at least 3 jobs"):
        plan_arrays([task], [status], Queue([]), site(composed, max_jobs=2))


@pytest.mark.slow
def test_the_mini_study_is_as_wide_as_the_papers_and_needs_no_data(tmp_path):
    said = run("study", "study=mini", "dry_run=true", "device=cpu", cwd=tmp_path)
    assert "672 trainings, 1,344 models" in said and "No data is missing" in said
    assert "672 trainings: at the rates measured" in said


@pytest.mark.slow
def test_the_papers_dry_run_needs_no_data_cluster_or_torch_and_writes_nothing(tmp_path):
    (tmp_path / "torch.py").write_text("raise SystemExit('torch was imported')")
    site_file = f"--config-dir={ROOT / 'launch'}", "cluster=example"
    args, bare = ("study=kim2023", *site_file, "dry_run=true"), {"PATH": str(tmp_path)}
    said = run("study", *args, cwd=tmp_path, env=bare, fresh=True)
    assert "672 trainings, 1,344 models" in said
    assert "252 GB" in said and "9.2e+20 FLOP" in said and "assumed" in said
    assert "3.9 TB" in said and "robustgap calibrate" in said and "Host memory of a job" in said
    assert "cifar10 is not prepared" in said and "grid.extra_data=[none]" in said
    assert "Jobs: 673," in said and "#SBATCH --mem=32G" in said  # two runs a job, to fit 1,000
    assert os.listdir(tmp_path) == ["torch.py"]


@pytest.mark.slow
@pytest.mark.parametrize("text, minutes", [("30:00", 30), ("12:00:00", 720), ("1800", 1800)])
def test_a_time_without_quotes_in_a_site_file_means_what_it_does_to_slurm(tmp_path, text, minutes):
    (tmp_path / "cluster").mkdir()
    (tmp_path / "cluster/site.yaml").write_text(f"defaults: [slurm]\ntime: {text}\n")
    study = "name=a", "dataset=digits", "grid.seed=[0]"
    said = run("study", "-cd", ".", *study, "cluster=site", "dry_run=true", cwd=tmp_path)
    assert f"#SBATCH --time={minutes}\n" in said
