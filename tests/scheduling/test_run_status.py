"""`status` on run folders and job logs that are made by hand, so that nothing is trained."""

import json
import os
import time
from dataclasses import replace

import pytest
from helpers import collected, refused, run

from robustgap.config.cluster import Local
from robustgap.config.compose import compose
from robustgap.config.plan import Cell, Plan
from robustgap.config.runtime import Runtime
from robustgap.planning import grid, launch
from robustgap.scheduling import local
from robustgap.scheduling.run_status import run_statuses
from robustgap.scheduling.slurm.commands import Entry
from robustgap.scheduling.slurm.job_queue import Queue, SubmittedArray
from robustgap.store import values
from robustgap.store.files import write_text
from robustgap.store.run import Result, Run
from robustgap.store.studies import load_plan, save_plan

STATES = ["done", "diverged", "running", "failed", "failed", "damaged", "todo", "todo"]


@pytest.fixture(scope="module")
def tasks():
    task = grid.single_task(compose("train", ["dataset=digits", "measures=errors"]))
    return [
        replace(task, recipe=replace(task.recipe, seed=seed), labels={"seed": seed})
        for seed in range(len(STATES) + 1)
    ]


@pytest.fixture
def runs(tmp_path, tasks):
    """A study with a run in each of STATES, and one more run that no study lists."""
    out, listed = tmp_path / "outputs", tasks[:-1]
    cells = tuple(Cell(task.id, "best", {}) for task in listed)
    save_plan(out, Plan("demo", (), tuple(listed), cells))
    runs = [Run.at(out, task.id) for task in tasks]
    for number in 0, 1, 2, 3, 4, 5, 6, 8:
        runs[number].save_record({"recipe": tasks[number].recipe, "labels": tasks[number].labels})
    for number in 0, 6, 8:
        runs[number].save_history([{"epoch": epoch} for epoch in range(1, 31)])
        runs[number].save_result(Result("done", 30, 30))
        for name in "init", "best", "last":
            write_text(runs[number].weights(name), "")
    for name in "errors", "attack_check":
        values.save(runs[0].measures("best"), tasks[0].measuring, name, {"gap": values.Value(1)})
    runs[1].save_result(Result("diverged", 3, None))
    runs[2].save_history([{"epoch": 1}, {"epoch": 2}])
    for number in 3, 4:
        runs[number].save_failure("train", "OutOfMemoryError: CUDA out of memory.", "trace")
    (runs[5].folder / "result.json").write_text("{")
    with runs[2].locked():
        yield runs


def test_a_study_shows_each_state_and_groups_failures_without_torch(tmp_path, runs):
    (tmp_path / "torch.py").write_text("raise SystemExit('torch was imported')")
    said = run("status", "study=demo", cwd=tmp_path, fresh=True)
    assert "1 done, 1 diverged, 1 running, 2 to do, 2 failed, 1 damaged" in said
    assert f"{runs[2].id}  seed=2  epoch 2/30" in said
    assert said.count("CUDA out of memory") == 1
    assert all(str(one.folder / "failure.log") in said for one in runs[3:5])
    assert f"{runs[5].folder / 'result.json'} is damaged" in said


@pytest.mark.slow
@pytest.mark.parametrize("broken", [None, "measures/best/*.json", "history.csv", "run.json"])
def test_the_report_gives_each_run_the_state_that_status_does(tmp_path, runs, broken):
    for path in runs[0].folder.glob(broken) if broken else ():
        path.unlink() if broken == "run.json" else path.write_text("epoch\n{")
    out = tmp_path / "outputs"
    status = json.loads(run("status", "study=demo", "json=true", cwd=tmp_path))["runs"]
    assert status[0]["state"] == ("damaged" if broken else "done")
    problems = collected(load_plan(out, "demo"), out)[1].problems
    assert {problem.run_id: problem.kind.replace(" ", "") for problem in problems} == {
        one["id"]: one["state"] for one in status if one["state"] != "done"
    }


@pytest.mark.slow
def test_with_no_study_every_run_is_listed(tmp_path, runs):
    status = json.loads(run("status", "json=true", cwd=tmp_path))
    states = {one["id"]: one["state"] for one in status["runs"]}
    assert [states[one.id] for one in runs] == [*STATES, "done"]
    assert status["studies"]["demo"]["counts"]["failed"] == 2
    assert "Did you mean 'demo'" in refused("status", "name=dmeo", cwd=tmp_path)


def test_a_damaged_run_is_named_and_the_rest_of_a_study_goes_on(
    tmp_path, runs, monkeypatch, capsys
):
    given = []
    monkeypatch.setattr(local, "run_all", lambda tasks, workers: given.extend(tasks))
    runtime = Runtime(tmp_path / "outputs", device="cpu")
    launch.run_here(load_plan(runtime.out, "demo"), runtime, Local(1))
    assert [task.id for task in given] == [runs[number].id for number in (2, 3, 4, 6, 7)]
    assert f"Run {runs[5].id} is left out" in capsys.readouterr().out


def submitted(out, task, state, log=None, error=None):
    array = SubmittedArray("demo", "key-1", "train", ((task.id,),), {}, 0, time.time() - 60, id="7")
    queue = Queue([array], [Entry(array.name, "7", 0, state, "None", 0)] if state else [], error)
    if log is not None:
        array.folder(out).mkdir(parents=True)
        queue.jobs[0].log(out).write_text(log)
    return run_statuses([task], out, queue)[0]


@pytest.mark.parametrize(
    ("state", "log", "expected", "cause"),
    [
        ("PENDING", None, "queued", ""),
        ("COMPLETING", "", "queued", ""),  # it may be on its way back into the queue
        ("RUNNING", "", "running", ""),
        ("OUT_OF_MEMORY", "", "failed", "cluster.mem"),
        ("FAILED", None, "failed", "no log"),
        (None, "slurmstepd: error: Detected 1 oom-kill event(s)", "failed", "cluster.mem"),
        (None, "*** JOB 7 ON a CANCELLED AT 12:00 DUE TO TIME LIMIT ***", "failed", "time limit"),
        (None, "*** JOB 7 ON a CANCELLED AT 12:00 ***", "todo", ""),
        (None, "DUE TO PREEMPTION ***\nStarting with JobEnvironment\nepoch 3", "failed", "early"),
        (None, None, "failed", "no log"),
        ("CANCELLED", None, "todo", ""),
        (None, "*** JOB 7 ON a CANCELLED AT 12:00 DUE to SIGNAL Terminated ***", "todo", ""),
        (
            None,
            "*** STEP 7.0 CANCELLED AT 12:00 DUE to SIGNAL Terminated ***\ntask 0: Killed",
            "todo",
            "",
        ),
        (None, "srun: error: a: task 0: Killed", "failed", "killed"),
    ],
)
def test_a_jobs_end_is_told_even_after_slurm_has_forgotten_it(
    tmp_path, tasks, state, log, expected, cause
):
    status = submitted(tmp_path, tasks[0], state, log)
    assert status.state == expected and cause in (status.cause or "")


def test_a_submitted_run_is_unknown_while_the_scheduler_cannot_be_asked(tmp_path, tasks):
    assert submitted(tmp_path, tasks[0], None, error="no answer").state == "unknown"


def test_a_failure_from_before_the_last_submission_is_not_shown(tmp_path, tasks):
    folder = Run.at(tmp_path, tasks[0].id)
    folder.save_failure("train", "cause", "trace")
    assert submitted(tmp_path, tasks[0], "RUNNING").state == "failed"
    os.utime(folder.folder / "failure.json", (0, 0))
    assert submitted(tmp_path, tasks[0], "PENDING").state == "queued"
