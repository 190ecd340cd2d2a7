"""The commands as a user runs them."""

import contextlib
import os
import random
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pandas as pd
import pytest
import torch
from helpers import ROOT, TINY, refused, run, start, tiny
from scheduling.slurm.harness import Desk, until

from robustgap.__main__ import VERBS
from robustgap.config.conf_files import known_keys
from robustgap.config.runtime import Runtime
from robustgap.scheduling import pool, stages
from robustgap.store.files import atomic
from robustgap.store.tensors import load_tensors

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_figures")]

STUDY = (*(arg for arg in TINY if "steps" not in arg), "study=demo", "steps=2", "aug=none")


def wait_for(condition, process):
    while not condition():
        assert process.poll() is None, process.communicate()[0]
        time.sleep(0.01)


def test_a_sweep_trains_once_and_then_says_so(tmp_path):
    args = (*TINY, "-m", "method=at,trades,mart", "batch_size=32,48", "early_stop=true")
    first = run("train", *args, cwd=tmp_path)
    ids = re.findall(r"^run (\w+):", first, re.MULTILINE)
    assert sorted(ids) == sorted(os.listdir(tmp_path / "outputs/runs")) and len(set(ids)) == 6
    assert first.count("epoch 3/3") == first.count("  gap ") == 6

    again = run("train", *args, cwd=tmp_path)
    assert again.count("nothing to train") == 6 and "epoch 1/3" not in again
    assert re.findall("  gap .*", again) == re.findall("  gap .*", first)

    measured = run("measure", f"run={ids[0]}", "measures=basic", cwd=tmp_path)
    assert "Computed 9 measures" in measured and "x_grad_norm_pgd" in measured
    assert "Nothing to compute" in run("measure", *TINY, cwd=tmp_path)


@pytest.mark.parametrize(
    "verb, args, message",
    [
        ("train", "method=trdes", "'trades'"),
        ("train", "epoch=3", "'epochs'"),
        ("train", "dry_run=true", "another command"),
        ("train", "lr=[", "lr=[ cannot be read"),
        ("train", "dataset=digits -m epochs=1,0", "epochs=0"),
        ("train", "", "prepare dataset=cifar10"),
        ("train", "dataset=digits method._target_=nowhere.loss", "--config-dir"),
        ("measure", "run=123456e78901", "123456e78901"),
        ("study", "", "study=demo"),
        ("analyze", "", "table=FILE"),
    ],
)
def test_refusals_are_short_and_come_before_any_work(tmp_path, verb, args, message):
    assert message in refused(verb, *args.split(), cwd=tmp_path)
    assert not (tmp_path / "outputs/runs").exists()


def test_a_missing_gpu_is_refused(tmp_path):
    hidden = {"CUDA_VISIBLE_DEVICES": ""}
    assert "device=cpu" in refused("train", *TINY, "device=cuda", cwd=tmp_path, env=hidden)
    assert not (tmp_path / "outputs").exists()


def test_help_shows_examples_and_imports_no_torch(tmp_path):
    script = """if True:
        import sys
        from robustgap.__main__ import VERBS, main
        for verb in VERBS:
            sys.argv = ["robustgap", verb, "--help"]
            try:
                main()
            except SystemExit as end:
                assert not end.code
        import robustgap.report
        assert "torch" not in sys.modules
    """
    env = {**os.environ, "PYTHONPATH": str(ROOT)}
    text = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, env=env, text=True)
    for verb in "train", "measure", "study", "status", "analyze", "prepare", "calibrate":
        assert f"\nrobustgap {verb} " in text


def test_help_lists_only_the_settings_that_a_command_uses(tmp_path):
    helps = {verb: run(verb, "--help", cwd=tmp_path) for verb in VERBS}
    keys = {verb: set(re.findall(r"^  (\w+):", text, re.MULTILINE)) for verb, text in helps.items()}
    assert keys["status"] == {"study", "name", "grid", "out", "json", "watch"}
    assert len(helps["status"].splitlines()) < 25
    assert {"lr", "method"} <= keys["train"] and not {"bootstrap", "cluster"} & keys["train"]
    assert "bootstrap" in keys["analyze"] and "lr" not in keys["analyze"] | keys["measure"]
    assert set().union(*keys.values()) == known_keys() - {"hydra", "paper_grid"}
    assert "pairing" in run("train", "-h", "-cd", ROOT / "examples/plugins", cwd=tmp_path)


def test_sigkill_at_random_moments_and_a_rival_process_change_nothing(tmp_path):
    extra = ("method=trades", "optimizer=awp", "extra_data=heldout", "epochs=24")
    task, runtime, whole = tiny(tmp_path / "whole", *extra)
    stages.train_task(task, runtime)
    killed = tiny(tmp_path / "outputs", *extra)[2]
    chance = random.Random(0)
    for epoch in 1, 6:
        with start("train", *TINY, *extra, cwd=tmp_path) as process:
            wait_for(lambda epoch=epoch: len(killed.history()) >= epoch, process)
            time.sleep(chance.uniform(0, 0.1))
            process.kill()
    assert killed.result() is None

    with killed.locked():
        rivals = [start("train", *TINY, *extra, cwd=tmp_path) for _ in range(2)]
        for rival in rivals:
            assert any("waiting for it" in line for line in rival.stdout)
    outputs = sorted((rival.communicate()[0] for rival in rivals), key=len)
    assert "nothing to train" in outputs[0] and "epoch 24/24" in outputs[1]
    for name in "init", "best", "last":
        assert killed.weights(name).read_bytes() == whole.weights(name).read_bytes()
    assert [row["epoch"] for row in killed.history()] == list(range(1, 25))
    assert len(os.listdir(killed.folder / "weights")) == 3


def test_a_terminal_gets_a_bar_and_no_line_an_epoch(tmp_path):
    ours, theirs = os.openpty()
    env = {**os.environ, "PYTHONPATH": str(ROOT), "TERM": "xterm"}
    command = [sys.executable, "-m", "robustgap.train", *TINY]
    with subprocess.Popen(command, cwd=tmp_path, env=env, stdout=theirs, stderr=theirs):
        os.close(theirs)
        text = b""
        while b"  gap " not in text:
            text += os.read(ours, 4096)
    os.close(ours)
    assert "━" in text.decode(errors="ignore") and b"epoch 1/3" not in text


def test_a_study_with_parts_from_outside_survives_ctrl_c_and_takes_a_new_measure(tmp_path):
    shutil.copytree(ROOT / "examples/plugins", tmp_path / "mine")
    args = (*STUDY, "--config-dir", "mine", "model=mlp", "grid.method=[standard,pairing]")
    args += ("epochs=12", "cluster.workers=1")
    runs, report = tmp_path / "outputs/runs", tmp_path / "outputs/reports/demo"
    with start("study", *args, cwd=tmp_path, start_new_session=True) as process:
        wait_for(lambda: any(runs.glob("*/weights/state.*")), process)
        os.killpg(process.pid, signal.SIGINT)
        stopped = process.communicate()[0]
    assert process.returncode == 130 and "Traceback" not in stopped

    assert str(report / "index.html") in run("study", *args, cwd=tmp_path)
    before = pd.read_csv(report / "table.csv")
    assert len(before) == 8 and set(before["method"]) == {"standard", "pairing"}
    assert before["gap"].to_numpy() == pytest.approx(
        before["test_robust_error"] - before["train_robust_error"]
    )

    stored = {path: path.stat().st_mtime_ns for path in runs.glob("*/*/**/*.*")}
    assert "only measures to do: 4" in run("study", *args, "measures=[basic,entropy]", cwd=tmp_path)
    assert stored == {path: path.stat().st_mtime_ns for path in stored}
    after = pd.read_csv(report / "table.csv")
    pd.testing.assert_frame_equal(after.drop(columns=after.filter(like="entropy")), before)
    assert after["entropy"].between(0, torch.tensor(10).log().item()).all()

    # A run folder is data. What it names is not run, and a report does not need it.
    shutil.rmtree(tmp_path / "mine")
    assert "my_parts.mlp" in refused("measure", f"run={after['run_id'][0]}", cwd=tmp_path)
    (runs / after["run_id"][0] / "result.json").write_text("{")
    assert "1 damaged" in run("analyze", "name=demo", cwd=tmp_path)
    for verb, source in ("analyze", "table=other.csv"), ("measure", "checkpoint=m.pt"):
        assert "belongs to the study" in refused(verb, source, "name=demo", cwd=tmp_path)
    assert len(pd.read_csv(report / "table.csv")) == 6


def test_a_dead_worker_costs_one_run(tmp_path):
    # Its forked child keeps the worker's pipe open until the study has written its report.
    fatal = """if True:
        import os, time
        def loss(*args):
            study = os.getppid()
            if os.fork():
                os.kill(os.getpid(), 9)
            while os.path.exists(f"/proc/{study}") and not os.path.exists("outputs/reports"):
                time.sleep(0.1)
            os._exit(0)
    """
    (tmp_path / "fatal.py").write_text(fatal)
    (tmp_path / "method").mkdir()
    (tmp_path / "method/fatal.yaml").write_text("_target_: fatal.loss\n")
    args = (*STUDY, "-cd", ".", "grid.method=[fatal,at]", "optimizer=sgd", "cluster.workers=1")
    output = run("study", *args, cwd=tmp_path, code=1)
    assert "exit code -9" in output
    assert set(pd.read_csv(tmp_path / "outputs/reports/demo/table.csv")["method"]) == {"at"}


@pytest.mark.parametrize(
    "verb, number, send, code",
    [
        ("train", signal.SIGTERM, os.kill, -signal.SIGTERM),
        ("study", signal.SIGTERM, os.kill, -signal.SIGTERM),
        ("study", signal.SIGINT, os.killpg, 130),
    ],
)
def test_a_signal_saves_the_step_before_it_ends_the_command(tmp_path, verb, number, send, code):
    desk = Desk(tmp_path)
    desk.order(0, "wait", 3)
    arguments = desk.arguments(1)
    if verb == "train":
        arguments = arguments[0], "dataset=digits", "method=scripted", "trial=false"
    options = {"cwd": tmp_path, "env": desk.env, "start_new_session": True}
    with start(verb, *arguments, "batch_size=1", "device=cpu", **options) as process:
        desk.waiting(0)
        send(process.pid, number)
        time.sleep(1)  # for a study to pass the signal on to its worker
        desk.go_on(0)
        output = process.communicate()[0]
    assert process.returncode == code and "Traceback" not in output
    (state,) = desk.out.glob("runs/*/weights/state.safetensors")
    inside = load_tensors(state)[1]["inside_epoch"]
    assert 64 * len(inside["history"]) + inside["steps"] == desk.steps(0)
    assert not list(desk.out.glob("runs/*/failure.json"))


def test_workers_end_with_their_study_and_a_rerun_tidies_up(tmp_path):
    desk = Desk(tmp_path)
    desk.order(0, "wait", 2), desk.order(1, "wait", 2)
    arguments = desk.arguments(2, "device=cpu", "cluster.workers=1", "cluster.runs_per_gpu=2")
    with start("study", *arguments, cwd=tmp_path, env=desk.env) as process:
        workers = desk.waiting(0), desk.waiting(1)  # both at once
        process.kill()
    states = [Path(f"/proc/{worker}/status") for worker in workers]
    until(lambda: not any(map(is_alive, states)), seconds=2)

    folders = "reports/tiny", "reports/tiny/figures", "studies/tiny", next(desk.out.glob("runs/*"))
    for folder in folders:
        (desk.out / folder).mkdir(parents=True, exist_ok=True)
        (desk.out / folder / ".file.json.0123abcd.tmp").write_text("{")
    desk.go_on(0), desk.go_on(1)
    with atomic(desk.out / "studies/tiny/notes") as busy:  # another command is writing this one
        (desk.out / "studies/tiny/.plan.json.0123abcd.tmp").write_text("{")
        desk.run("study", *arguments)
        assert list(desk.out.rglob("*.tmp")) == [busy]


def is_alive(status):
    with contextlib.suppress(OSError):
        return "zombie" not in status.read_text()


@pytest.mark.parametrize("limit, given, threads", [("1", None, 1), ("", None, 8), ("1", 2, 2)])
def test_omp_num_threads_limits_a_workers_threads(monkeypatch, limit, given, threads):
    monkeypatch.setenv("OMP_NUM_THREADS", limit)
    slots = pool.worker_runtimes(Runtime(threads=given), ["cpu"] * 2, cores=16)
    assert [slot.threads for slot in slots] == [threads] * 2


NO_KERNEL = """import torch
ones = torch.ones
def failing(*args, device=None, **options):
    if str(device).startswith("cuda"):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device")
    return ones(*args, device=device, **options)
torch.ones, torch.cuda.device_count, torch.cuda.set_device = failing, lambda: 2, lambda _: None
"""


@pytest.mark.parametrize("verb", ["train", "study", "calibrate"])
def test_a_gpu_that_runs_no_kernel_is_refused_by_every_command(tmp_path, verb):
    (tmp_path / "sitecustomize.py").write_text(NO_KERNEL)
    args = [arg for arg in (TINY if verb == "train" else STUDY) if arg != "device=cpu"]
    said = run(verb, *args, cwd=tmp_path, env={"PYTHONPATH": f"{tmp_path}:{ROOT}"}, code=2)
    assert "no kernel image" in said and "device=cpu" in said and "Traceback" not in said
    assert not (tmp_path / "outputs/runs").exists()
