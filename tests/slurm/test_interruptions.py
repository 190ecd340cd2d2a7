"""Jobs that really train, on a real SLURM. Each costs an import of torch, so they are few."""

import os
import random
import signal

import pytest
from helpers import start
from slurm.harness import EPOCHS, until

pytestmark = [pytest.mark.xdist_group("slurm"), pytest.mark.timeout(600)]

ON_CPUS = "cluster=slurm", "device=cpu"


def test_interrupted_and_edited_while_queued_a_study_gives_the_local_table(desk, slurm):
    arguments = 10, *ON_CPUS, "measures=basic", "cluster.runs_per_job=2"
    desk.study(*arguments, "cluster.hold=true")
    training = slurm.jobs("train-")
    assert len(training) == 5 and len(set(slurm.jobs("train-", "%F"))) == 2
    study_file = desk.conf / "study/tiny.yaml"
    original = study_file.read_text()
    study_file.write_text(original.replace(f"epochs: {EPOCHS}", "epochs: 1"))

    # Job N holds runs N and N + 5. Each of four jobs meets one accident, in a random epoch.
    chance = random.Random(0)
    warned, requeued, killed, preempted = chance.sample(range(4), 4)
    tags = {job: job + chance.choice([0, 5]) for job in range(4)}
    for tag in tags.values():
        desk.order(tag, "wait", chance.randint(2, EPOCHS - 1))
    slurm.release(training[:4])
    process = {job: desk.waiting(tag) for job, tag in tags.items()}
    running = [run for run in desk.status()["runs"] if run["state"] == "running"]
    epochs = {run["labels"]["method.tag"]: run["epoch"] for run in running}
    assert epochs == {tag: desk.steps(tag) - 1 for tag in tags.values()}

    slurm("scancel", "--signal=USR2", training[warned])
    slurm("scontrol", "requeuehold", training[requeued])
    os.kill(process[killed], signal.SIGKILL)
    until(lambda: not os.path.exists(f"/proc/{process[requeued]}"))
    desk.go_on(tags[warned])
    until(lambda: training[warned] in slurm.jobs(states="PENDING"))
    slurm("sbatch", "--partition=urgent", "--cpus-per-task=4", "--output=/dev/null", "--wrap=true")
    until(lambda: not os.path.exists(f"/proc/{process[preempted]}"))
    for job in requeued, killed, preempted:
        desk.go_on(tags[job])
    slurm.release([training[requeued]] + training[4:] + slurm.jobs("measure-"))

    # The killed job is the only one that SLURM does not bring back.
    study_file.write_text(original)
    lost = 1 if tags[killed] >= 5 else 2
    assert f"Submitted 1 job to train {lost} run" in desk.study(*arguments)
    study_file.write_text("not: [yaml")
    slurm.drain()

    repeated = {tags[job] for job in (requeued, killed, preempted)}
    assert [desk.steps(tag) for tag in range(10)] == [EPOCHS + (t in repeated) for t in range(10)]
    status = desk.status()
    assert status["counts"]["done"] == 10 and status["report"]["state"] == "written"
    assert not list(desk.out.glob("runs/*/weights/state*"))

    study_file.write_text(original)
    desk.study(10, "measures=basic", "out=local", "threads=1", "cluster.workers=1")
    table = (desk.out / "reports/tiny/table.csv").read_text()
    assert table == (desk.folder / "local/reports/tiny/table.csv").read_text()
    assert len(table.splitlines()) == 21


def test_failures_are_named_block_nothing_and_alone_are_retried(desk, slurm):
    # The first job holds runs 0 and 2. The second trains run 1, and is killed in run 3.
    for tag, action in (0, "raise"), (2, "raise"), (3, "die"):
        desk.order(tag, action, 2)
    arguments = 4, *ON_CPUS, "cluster.runs_per_job=2", "name=frail"
    desk.study(*arguments)
    slurm.drain()
    assert slurm.jobs("train-frail", "%T", states="all") == ["FAILED", "FAILED"]

    runs = desk.status("frail")["runs"]
    assert [run["state"] for run in runs] == ["failed", "done", "failed", "failed"]
    assert runs[0]["cause"] == runs[2]["cause"] == "ArithmeticError: as the test ordered"
    assert "killed" in runs[3]["cause"]
    failed = [run for run in runs if run["state"] == "failed"]
    assert all(os.path.getsize(run["log"]) for run in failed)
    page = (desk.out / "reports/frail/index.html").read_text()
    assert all(run["id"] in page for run in failed)
    assert (desk.out / "reports/frail/table.csv").read_text().count(runs[1]["id"]) == 2

    assert "to train 3 runs, 2 to measure 3" in desk.study(*arguments, "cluster.hold=true")
    states = [run["state"] for run in desk.status("frail")["runs"]]
    assert states == ["queued", "done", "queued", "queued"]


def test_a_cancelled_job_stays_cancelled_and_one_that_gets_nowhere_gives_up(desk, slurm):
    desk.order(0, "wait", 2)
    desk.order(1, "wait", 1)
    settings = "cluster.runs_per_job=1", "cluster.warning_seconds=9", "cluster.max_stalls=1"
    desk.study(2, *ON_CPUS, *settings, "cluster.hold=true")
    cancelled, stalled = slurm.jobs("train-")
    slurm.release([cancelled, stalled])
    desk.waiting(0), desk.waiting(1)
    slurm("scancel", "--signal=USR2", cancelled, stalled)
    slurm("scancel", cancelled)
    desk.go_on(0)  # to the safe point, where a warned job would requeue itself
    until(lambda: not slurm.jobs("train-"))

    ends = dict(line.split() for line in slurm.jobs("train-", "%i %T", states="all"))
    assert (ends[cancelled], ends[stalled]) == ("CANCELLED", "FAILED")
    first, second = desk.status()["runs"]
    assert first["state"] == "todo" and first["epoch"] >= 1
    assert second["state"] == "failed" and "Raise cluster.time" in second["cause"]


def test_a_job_without_the_gpu_that_it_asked_for_fails(desk, slurm):
    site = "cluster=slurm", "cluster.setup=['export CUDA_VISIBLE_DEVICES=']", "cluster.hold=true"
    desk.study(1, *site)
    slurm.release(slurm.jobs("train-"))
    until(lambda: not slurm.jobs("train-"))
    (run,) = desk.status()["runs"]
    assert run["state"] == "failed" and "0 GPUs" in run["cause"]
    assert desk.steps(0) == 0


def test_an_ad_hoc_sweep_is_requeued_at_the_time_limit(desk, slurm):
    desk.order(0, "wait", 2)
    recipe = "dataset=digits", "dataset.train_size=64", "method=scripted", "epochs=3", "steps=1"
    launcher = "-m", "hydra/launcher=submitit_slurm", "device=cpu", f"--config-dir={desk.conf}"
    with start("train", *launcher, *recipe, cwd=desk.folder, env=desk.env) as sweep:
        try:
            until(lambda: sweep.poll() is not None or desk.steps(0))
            assert sweep.poll() is None, sweep.stdout.read()
            process = desk.waiting(0)
            slurm("scancel", "--signal=USR2", *slurm.jobs())
            until(lambda: not os.path.exists(f"/proc/{process}"))
            output = sweep.communicate(timeout=300)[0]
        finally:
            sweep.kill()
    assert sweep.returncode == 0 and "Warning" not in output, output
    assert desk.steps(0) == 4
    assert len(list(desk.out.glob("runs/*/result.json"))) == 1
    (script,) = desk.out.glob("sweeps/*/*_submission.sh")
    assert "--requeue" in script.read_text()
