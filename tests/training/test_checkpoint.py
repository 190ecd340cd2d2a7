import errno
import os
import threading
import time
from types import SimpleNamespace

import pytest
from helpers import tiny
from training.interrupting import HARD, Killed, outcome, stop_after, weights

from robustgap.config import Runtime
from robustgap.errors import Refusal
from robustgap.scheduling import stages
from robustgap.store.run import STATE
from robustgap.training import checkpoint, metrics
from robustgap.training.step import Step


@pytest.mark.slow
def test_a_run_stopped_before_any_of_its_writes_resumes_to_the_same_bytes(tmp_path, monkeypatch):
    args = *HARD, "checkpoint_every=1", "history_every=3", "steps=1"
    task, runtime, whole = tiny(tmp_path / "whole", *args)
    replace, writes = os.replace, []
    monkeypatch.setattr(os, "replace", lambda *paths: (writes.append(paths), replace(*paths)))
    stages.train_task(task, runtime)
    assert set(weights(whole)) == {
        f"{name}.safetensors" for name in ("init", "best", "last", "epoch0000", "epoch0002")
    }
    for fatal in range(len(writes)):
        task, runtime, run = tiny(tmp_path / str(fatal), *args)
        count = iter(range(1000))

        def dying(*paths, count=count, fatal=fatal):
            if next(count) == fatal:
                raise Killed
            replace(*paths)

        monkeypatch.setattr(os, "replace", dying)
        with pytest.raises(Killed):
            stages.train_task(task, runtime)
        stages.train_task(task, runtime)
        assert weights(run) == weights(whole)
        assert [row["epoch"] for row in run.history()] == [1, 2, 3]


def test_best_and_init_survive_a_restart(tmp_path, monkeypatch):
    task, runtime, run = tiny(tmp_path, *HARD)
    real = metrics.epoch_errors

    def scripted(*args):
        return real(*args) | {"val_robust_error": {1: 70, 2: 50, 3: 60}[args[-1]]}

    monkeypatch.setattr(metrics, "epoch_errors", scripted)
    with pytest.raises(Killed):
        stages.train_task(task, runtime, stop_after(2))
    init = run.weights("init").read_bytes()
    stages.train_task(task, runtime)
    found = weights(run)
    assert run.result().best_epoch == 2
    assert found["best.safetensors"] == found["epoch0002.safetensors"] != found["last.safetensors"]
    assert found["init.safetensors"] == init


def test_a_full_disk_leaves_the_earlier_checkpoint_whole(tmp_path, monkeypatch):
    task, runtime, run = tiny(tmp_path, "checkpoint_every=1")
    with pytest.raises(Killed):
        stages.train_task(task, runtime, stop_after(1))
    before, write = weights(run), type(tmp_path).write_bytes

    def half(path, content):
        if STATE not in path.name:
            return write(path, content)
        write(path, content[: len(content) // 2])
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="state.safetensors"):
        patch.setattr(type(tmp_path), "write_bytes", half)
        stages.train_task(task, runtime)
    assert weights(run) == before
    assert "No space" in run.failure()["cause"]
    stages.train_task(task, runtime)
    assert run.result().status == "done" and run.failure() is None


@pytest.mark.parametrize(
    "damage", [lambda b: b[:-9], lambda b: b[:-9] + b"\x7f" + b[-8:], bytes.upper]
)
def test_a_damaged_checkpoint_is_named_and_kept(tmp_path, damage):
    task, runtime, run = tiny(tmp_path)
    with pytest.raises(Killed):
        stages.train_task(task, runtime, stop_after(1))
    damaged = damage(run.weights(STATE).read_bytes())
    run.weights(STATE).write_bytes(damaged)
    with pytest.raises(Refusal, match="state.safetensors is damaged"):
        stages.train_task(task, runtime)
    assert run.weights(STATE).read_bytes() == damaged


def test_a_lost_result_is_rebuilt_and_a_retraining_drops_old_measures(tmp_path):
    task, runtime, run = tiny(tmp_path)
    stages.train_task(task, runtime)
    stages.measure_task(task, runtime)
    result = run.result()
    (run.folder / "result.json").unlink()
    stages.train_task(task, runtime, stop_after(1))
    assert run.result().best_epoch == result.best_epoch and stages.measure_task(task, runtime) == 0

    (run.folder / "result.json").unlink()
    run.weights("last").unlink()
    stages.train_task(task, runtime)
    assert stages.measure_task(task, runtime) == 10


def test_spaced_writes_keep_a_best_epoch_that_fell_between_them(tmp_path, monkeypatch):
    real, write, states = metrics.epoch_errors, checkpoint.write_tensors, []
    errors = {1: 70, 2: 50, 3: 60, 4: 60, 5: 60}
    monkeypatch.setattr(
        metrics, "epoch_errors", lambda *a: real(*a) | {"val_robust_error": errors[a[-1]]}
    )
    task, runtime, whole = tiny(tmp_path / "whole", "epochs=5")
    stages.train_task(task, runtime)

    def dying(path, tensors, **notes):
        if path.stem == "best" and states == [3]:
            states.append("killed")
            raise Killed  # just after the state
        write(path, tensors, **notes)
        states.extend([len(notes["history"])] if notes else [])

    monkeypatch.setattr(checkpoint, "write_tensors", dying)
    task, runtime, run = tiny(tmp_path / "spaced", "epochs=5", "checkpoint_every=3")
    with pytest.raises(Killed):
        stages.train_task(task, runtime)
    stages.train_task(task, runtime)
    assert states == [3, "killed"]
    assert weights(run) == weights(whole) and run.result().best_epoch == 2


@pytest.mark.parametrize(
    "settings, saved",
    [
        ((), [(0, 2), (1, 1), (1, 3), (2, 2)]),
        (("checkpoint_minutes=35",), [(1, 1), (2, 2)]),
        (("checkpoint_every=2",), [(2, 0)]),
        (("checkpoint_every=2", "checkpoint_minutes=35"), [(1, 1), (2, 0)]),
    ],
)
def test_the_clock_saves_inside_epochs_and_a_kill_loses_no_best(
    tmp_path, monkeypatch, settings, saved
):
    real, write, errors = Step.__call__, checkpoint.write_tensors, metrics.epoch_errors
    now, found = [0], []

    def ten_minutes(*args):
        now[0] += 600
        return real(*args)

    def dying(path, tensors, **notes):
        write(path, tensors, **notes)
        if notes := notes.get("inside_epoch", notes):
            found.append((len(notes["history"]), notes.get("steps", 0)))
            if found == saved:
                raise Killed  # after the state, and before `best`

    monkeypatch.setattr(
        metrics, "epoch_errors", lambda *a: errors(*a) | {"val_robust_error": a[-1]}
    )
    task, runtime, whole = tiny(tmp_path / "whole")
    stages.train_task(task, runtime)
    task, runtime, run = tiny(tmp_path / "killed", *settings)
    with monkeypatch.context() as patch, pytest.raises(Killed):
        clock = SimpleNamespace(monotonic=lambda: now[0], thread_time=time.thread_time)
        patch.setattr(checkpoint, "time", clock)
        patch.setattr(checkpoint, "MAX_QUEUED", 9)
        patch.setattr(checkpoint, "write_tensors", dying)
        patch.setattr(Step, "__call__", ten_minutes)
        if not runtime.checkpoint_every:
            patch.setattr(Runtime, "saves_after", lambda *_: False)
        stages.train_task(task, runtime)
    stages.train_task(task, runtime)
    start = run.record()["starts"][-1]
    assert (start["epoch"], start["step"]) == saved[-1]
    assert outcome(run) == outcome(whole) and run.result().best_epoch == 1


@pytest.mark.parametrize(
    "seconds, unsaved, megabytes, cost, saves",
    [
        ([100] * 50, 100, 90, 1, True),
        ([100] * 50, 100, 90, 3, False),  # over 2% of the time
        ([60] * 50, 600, 90, 1, False),  # over 1 MB a second, and left to the clock
        ([60] * 1, 60, 90, 1, False),
        ([60] * 2, 120, 90, 1, True),  # a short run
    ],
)
def test_an_epoch_is_saved_while_that_is_cheap(seconds, unsaved, megabytes, cost, saves):
    times = sum(seconds), seconds[-1], unsaved
    assert Runtime().saves_after(len(seconds), *times, megabytes * 1e6, cost) == saves


def test_training_goes_on_while_the_disk_stalls_and_loses_no_kept_epoch(tmp_path, monkeypatch):
    task, runtime, whole = tiny(tmp_path / "whole", "epochs=8", "keep_epochs=[3]")
    stages.train_task(task, runtime)
    write, disk, states = checkpoint.write_tensors, threading.Event(), []

    def stalled(path, tensors, **notes):
        assert disk.wait(60), "the training waited for the disk"
        write(path, tensors, **notes)
        states.extend([len(notes["history"])] if notes else [])

    monkeypatch.setattr(checkpoint, "write_tensors", stalled)
    task, runtime, run = tiny(
        tmp_path / "slow", "checkpoint_every=1", "epochs=8", "keep_epochs=[3]"
    )
    stages.train_task(task, runtime, lambda row: row["epoch"] == 8 and disk.set())
    assert states[:2] == [1, 3] and states[2:] in ([], [8])
    assert weights(run) == weights(whole) and len(run.history()) == 8
