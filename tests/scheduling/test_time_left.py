"""The live figures and the time left in `status`, and `watch=true`."""

import json
import math
import os
import pty
import signal
import subprocess
import sys
import time
from contextlib import ExitStack
from dataclasses import replace

import pytest
from helpers import environment, run, start, tiny

from robustgap.config.plan import Plan
from robustgap.planning.time_left import forecast
from robustgap.scheduling import console, stages
from robustgap.scheduling.run_status import run_statuses
from robustgap.store import heartbeats, values
from robustgap.store.files import write_text
from robustgap.store.run import Result, Run
from robustgap.store.studies import save_plan
from robustgap.training.step import Step

EPOCHS, SIZES = 10, {"train": 1000, "val": 100, "test": 0}


def look(tasks, out):
    return forecast(tasks, run_statuses(tasks, out), out)


def test_a_first_epoch_has_its_loss_and_the_history_takes_over(tmp_path, monkeypatch):
    task, runtime, stored = tiny(tmp_path, "batch_size=24", "epochs=2", "checkpoint_every=100")
    monkeypatch.setattr(heartbeats, "PAUSES", (0, 0))
    seen, losses, step = [], [], Step.__call__

    def watched(*args):
        seen.append(look([task], tmp_path)[0][0])
        losses.append((loss := step(*args)).item())
        return loss

    monkeypatch.setattr(Step, "__call__", watched)
    stages.train_task(task, runtime)
    places = [(0, share) for share in (0, 0.25, 0.5, 0.75, 1)] + [(1, 0.25), (1, 0.5), (1, 0.75)]
    assert [(status.epoch, status.epoch_share) for status in seen] == places
    assert seen[3].loss == pytest.approx(sum(losses[:3]) / 3) and seen[3].val_robust_acc is None
    assert seen[1].seconds_left is None and seen[2].seconds_left is not None
    assert seen[5].val_robust_acc == pytest.approx(100 - stored.history()[0]["val_robust_error"])
    assert not list(stored.folder.glob(".*.tmp"))


@pytest.fixture
def study(tmp_path):
    """Five runs of which none has started. Their errors cost nothing, as they have no images."""
    out = tmp_path / "outputs"
    errors_only = "measures=errors", "attack_check=false", "probe.error_examples=1"
    task = tiny(out, *errors_only, f"epochs={EPOCHS}", "steps=1")[0]
    tasks = [
        replace(task, recipe=replace(task.recipe, seed=seed), labels={"seed": seed, "aug": "none"})
        for seed in range(5)
    ]
    save_plan(out, Plan("demo", (), tuple(tasks), ()))
    return out, tasks


def begin(out, task, epochs=0, seconds=60):
    stored = Run.at(out, task.id)
    record = {"recipe": task.recipe, "labels": task.labels, "sizes": SIZES, "starts": [{}]}
    stored.save_record(record)  # as little as release 0.1 recorded
    row = {"train_loss": 1.25, "val_robust_error": 60, "seconds": seconds}
    stored.save_history([{"epoch": epoch + 1} | row for epoch in range(epochs)])
    return stored


def finish(out, task):
    stored = begin(out, task, EPOCHS)
    for name in "init", "best", "last":
        write_text(stored.weights(name), "")
    for name in task.checkpoints:
        values.save(stored.measures(name), task.measuring, "errors", {"gap": values.Value(1)})
    stored.save_result(Result("done", EPOCHS, EPOCHS, seconds=60 * EPOCHS))


def test_the_waiting_runs_go_to_the_first_free_worker(study):
    out, tasks = study
    assert look(tasks, out)[1] == (None, None)
    finish(out, tasks[0])
    assert look(tasks, out)[1] == (pytest.approx(4 * 600, rel=0.01), None)
    with begin(out, tasks[1], 9).locked(), begin(out, tasks[2], 2).locked():
        statuses, left = look(tasks, out)
    assert [status.seconds_left for status in statuses] == [None, 60, 480, None, None]
    assert left == pytest.approx((60 + 480 + 2 * 600, 480 + 600), rel=0.01)
    line = console.status_line(statuses[2])
    assert line.endswith("epoch 2/10  loss 1.250  val robust acc 40.0%  8 min left")


def test_a_run_with_a_stronger_attack_takes_longer(study):
    out, (first, *_) = study
    slow = replace(first.recipe, attack=replace(first.recipe.attack, steps=10))
    finish(out, first)
    # A step costs 5 passes or 23, and each validation image 22.
    expected = 600 * (23 * 1000 + 2200) / (5 * 1000 + 2200)
    assert look([first, replace(first, recipe=slow)], out)[1][0] == pytest.approx(
        expected, rel=0.01
    )


def test_a_first_epoch_is_timed_without_its_first_step_and_with_the_validation_to_come(study):
    out, tasks = study
    stored = begin(out, tasks[0])
    with stored.locked():
        heart = heartbeats.Heart(stored, steps_per_epoch=100)
        heart.beat([], 1, 2.0, seconds=500)
        heart.beat([], 21, math.nan, seconds=700)
        (status,), _ = look(tasks[:1], out)
    epoch = 1000 * (5 * 1000 + 2200) / (5 * 1000)
    assert status.seconds_left == pytest.approx(EPOCHS * epoch - 210, abs=31)
    assert "epoch 0/10 + 21%  3.9 hours left" in console.status_line(status)


def test_a_silent_run_is_named_and_an_earlier_attempt_is_forgotten(study):
    out, tasks = study
    stored = begin(out, tasks[0], 2)
    with stored.locked():
        path = stored.folder / heartbeats.FILE
        path.write_text(json.dumps({"epoch": 7, "time": time.time() - 3600}))
        assert "(no progress for 60 min)" in console.status_line(look(tasks, out)[0][0])
    with stored.locked():
        assert look(tasks, out)[0][0].epoch == 2
        path.write_text("{")
        assert look(tasks, out)[0][0].epoch == 2


@pytest.mark.slow
def test_watching_in_a_pipe_prints_each_change_and_ends_with_the_study(study, tmp_path):
    out, tasks = study
    (tmp_path / "torch.py").write_text("raise SystemExit('torch was imported')")
    for task in tasks[1:]:
        finish(out, task)
    with ExitStack() as running:
        running.enter_context(begin(out, tasks[0], 4).locked())
        watcher, reader = (start("status", "name=demo", "watch=true", cwd=tmp_path) for _ in "ab")
        first = "".join(iter(watcher.stdout.readline, "\n"))
        assert reader.stdout.readline().startswith("Study demo")
        reader.stdout.close()  # as `| head -1` does
        assert reader.wait(100) == 141
        finish(out, tasks[0])
    assert "Time left: about 6 min, with 1 running at a time." in first
    assert f"{tasks[0].id}  seed=0  epoch 4/10  loss 1.250" in first
    rest = watcher.communicate(timeout=100)[0]
    assert watcher.returncode == 0 and "Runs: 5 done." in rest
    assert "\x1b" not in first + rest and first not in rest
    record = json.loads(run("status", "watch=true", "json=true", cwd=tmp_path, fresh=True))
    assert record["studies"]["demo"]["seconds_left"] == 0


@pytest.mark.slow
def test_ctrl_c_ends_watching_on_a_terminal_and_gives_the_cursor_back(study, tmp_path):
    out, tasks = study
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "robustgap.status", "watch=true"]
    options = {"cwd": tmp_path, "env": environment({"TERM": "xterm"}), "stderr": subprocess.PIPE}
    with (
        begin(out, tasks[0], 4).locked(),
        subprocess.Popen(command, stdout=theirs, **options) as watcher,
    ):
        shown = b""
        while b"Runs under" not in shown:
            shown += os.read(ours, 4096)
        watcher.send_signal(signal.SIGINT)
        assert watcher.communicate(timeout=100)[1] == b"" and watcher.returncode == 130
    assert b"6 min left" in shown and b"\x1b[?25h" in os.read(ours, 4096)
