"""What a user does after a study: query it, load a model, prune it and send it to a colleague."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import pandas as pd
import pytest
import torch
from helpers import ROOT, collected, refused, run, start

import robustgap
from robustgap import analysis
from robustgap.data.load import load_data
from robustgap.errors import Refusal
from robustgap.scheduling.run_status import run_status
from robustgap.store.claims import claim, claimed_runs
from robustgap.store.pruning import Pruner
from robustgap.store.run import Run
from robustgap.store.studies import load_plan, save_plan

pytestmark = [
    pytest.mark.slow,
    pytest.mark.xdist_group("stored runs"),
    pytest.mark.usefixtures("no_figures"),
]

GRID = "name=mine", "dataset=digits", "grid.model=[tiny_cnn,mlp]", "grid.method=[standard,trades]"
SMALL = (
    *("grid.early_stop=[on,off]", "dataset.train_size=96", "dataset.val_size=32", "steps=1"),
    *("dataset.test_size=64", "epochs=3", "keep_epochs=[1]", "measures=entropy", "device=cpu"),
    *("probe.steps=2", "probe.step_size=0.1", "bootstrap=0", "cluster.workers=1"),
)
PLUGINS = ROOT / "examples/plugins"


@pytest.fixture(scope="module")
def sender(tmp_path_factory):
    """Four runs. Two have a plug-in model, and all have a plug-in measure."""
    folder = tmp_path_factory.mktemp("sender")
    run("study", f"--config-dir={PLUGINS}", *GRID, *SMALL, cwd=folder)
    return folder


@pytest.fixture
def out(sender, tmp_path):
    return shutil.copytree(sender / "outputs", tmp_path / "outputs")


def run_of(out, model, method):
    table = robustgap.runs(out)
    return Run.at(out, table[(table.model == model) & (table.method == method)].run_id.iloc[0])


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("[!.]*") if path.is_file()}


def states(out, name="mine"):
    status = json.loads(run("status", f"name={name}", "json=true", cwd=out.parent))
    return {one["id"]: one["state"] for one in status["runs"]}


def assert_has_the_rows_of(table, path):
    expected = pd.read_csv(path, dtype={"run_id": str}).drop(columns="flags")
    found = expected[["run_id", "checkpoint"]].merge(table)[list(expected)]
    pd.testing.assert_frame_equal(found, expected, check_dtype=False)


def test_runs_has_the_rows_of_the_table_and_the_unmeasured_checkpoints(out):
    table = robustgap.runs(out)
    assert_has_the_rows_of(table, out / "reports/mine/table.csv")
    kept = table[table.checkpoint == "epoch0001"]
    assert len(table) == 12 and set(table.state) == {"done"}
    assert list(kept.epoch) == [1] * 4 and kept.gap.isna().all()
    assert len(robustgap.runs(out, name="mine")) == 8
    assert set(analysis.total_tau(table)["n"]) == {8}

    shutil.rmtree(out / "studies")  # as for runs of `train`, which no study lists
    columns = ["run_id", "checkpoint", "model", "method", "gap"]
    pd.testing.assert_frame_equal(robustgap.runs(out)[columns], table[columns])


def test_runs_and_history_open_format_1_and_do_not_import_torch():
    script = """if True:
        import sys, robustgap
        table = robustgap.runs("format1")
        print(*robustgap.history(table.run_id[0], "format1").epoch, "torch" in sys.modules)
    """
    env = os.environ | {"PYTHONPATH": str(ROOT)}
    said = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT / "tests", env=env)
    assert said.split() == b"1 2 3 4 False".split()
    stored = ROOT / "tests/format1"
    assert_has_the_rows_of(robustgap.runs(stored), stored / "reports/demo/table.csv")
    assert set(robustgap.runs(ROOT / "tests/format1_unfinished").state) == {"todo"}


def error_of(network, run, out):
    test = load_data(run.recipe()[0].dataset, None, out / "data", torch.device("cpu")).test
    x, y = next(test.batches(len(test)))
    return 100 * (network(x).argmax(1) != y).double().mean().item()


@pytest.mark.parametrize("checkpoint", ["best", "last"])
def test_a_loaded_model_has_the_stored_test_error(out, checkpoint):
    for one in run_of(out, "tiny_cnn", "trades"), Run.at(ROOT / "tests/format1", "7c6197f1ac52"):
        folder, state = one.folder.parents[1], torch.get_rng_state()
        network = robustgap.load_model(one.id, checkpoint, folder)
        assert not any(module.training for module in network.modules())
        assert torch.equal(state, torch.get_rng_state())
        row = robustgap.runs(folder).set_index(["run_id", "checkpoint"]).loc[one.id, checkpoint]
        assert error_of(network, one, out) == pytest.approx(row.test_error)


def test_a_plug_in_model_is_loaded_only_if_the_caller_names_it(out, monkeypatch):
    one = run_of(out, "mlp", "standard")
    monkeypatch.syspath_prepend(PLUGINS)
    monkeypatch.delitem(sys.modules, "my_parts", raising=False)
    with pytest.raises(Refusal, match="model='my_parts.mlp'"):
        robustgap.load_model(one.id, out=out)
    assert "my_parts" not in sys.modules
    by_name = robustgap.load_model(one.id, "last", out, model="my_parts.mlp")
    given = robustgap.load_model(one.id, "last", out, model=sys.modules["my_parts"].mlp)
    stored = robustgap.runs(out).set_index(["run_id", "checkpoint"]).test_error[one.id, "last"]
    assert error_of(by_name, one, out) == error_of(given, one, out) == pytest.approx(stored)
    with pytest.raises(Refusal, match="do not fit"):
        robustgap.load_model(one.id, out=out, model=lambda **_: torch.nn.Linear(2, 2))


def test_a_wrong_id_or_checkpoint_is_named(out):
    one = run_of(out, "tiny_cnn", "trades")
    assert not robustgap.load_model(one.id, 1.0, out).training
    with pytest.raises(Refusal, match="no checkpoint 'bset'.*'best'"):
        robustgap.load_model(one.id, "bset", out)
    for function in robustgap.load_model, robustgap.history:
        with pytest.raises(Refusal, match="no run '../runs'"):
            function("../runs", out=out)
    with pytest.raises(Refusal, match="no folder"):
        robustgap.runs(out / "absent")


def test_prune_shows_first_keeps_all_results_and_says_what_is_gone(out):
    before, table = files(out), robustgap.runs(out)
    said = run("prune", "name=mine", cwd=out.parent)
    assert "Would remove" in said and "4 runs" in said and files(out) == before

    assert "no setting seed" in refused(
        "prune", "name=mine", "seed=1", "confirm=true", cwd=out.parent
    )
    trades = run_of(out, "tiny_cnn", "trades")
    run(
        "prune",
        "name=mine",
        "weights=[last]",
        "where=method==trades",
        "confirm=true",
        cwd=out.parent,
    )
    gone = before.keys() - files(out).keys()
    assert {path.name for path in gone} == {"last.safetensors"} and len(gone) == 2
    assert sorted(states(out).values()) == ["done", "done", "pruned", "pruned"]
    assert not robustgap.load_model(trades.id, "best", out).training
    with pytest.raises(Refusal, match="pruned.*train the run again"):
        robustgap.load_model(trades.id, "last", out)

    run("prune", "name=mine", "confirm=true", cwd=out.parent)
    assert files(out) == {p: data for p, data in before.items() if p.suffix != ".safetensors"}
    pd.testing.assert_frame_equal(robustgap.runs(out), table.assign(state="pruned"))
    assert set(analysis.total_tau(robustgap.runs(out, "mine"))["n"]) == {8}
    said = refused("measure", f"run={trades.id}", "measures=basic", cwd=out.parent)
    assert "pruned" in said and "train the run again" in said


def test_a_new_measure_skips_a_pruned_run_and_its_advice_works(out):
    one, expected = run_of(out, "tiny_cnn", "trades"), robustgap.runs(out).gap
    shutil.rmtree(one.folder / "weights")
    more = (
        f"--config-dir={PLUGINS}",
        "name=mine",
        "measures=basic",
    )
    more += "cluster.workers=1", "bootstrap=0"
    said = run("study", *more, cwd=out.parent, code=1)
    assert "replaces the stored plan" in said and "same command again" not in said
    assert f"Run {one.id} cannot be measured" in said.splitlines()[-1]
    table = pd.read_csv(out / "reports/mine/table.csv")
    assert (len(table), table.average_ce.count()) == (8, 6)

    one.folder.rename(out / "old")
    run("study", *more, cwd=out.parent)
    assert robustgap.runs(out).average_ce.count() == 8
    pd.testing.assert_series_equal(robustgap.runs(out).gap, expected)


def test_prune_leaves_what_is_running_unfinished_or_in_another_study(out):
    busy, unmeasured, shared, free = (Run.at(out, t.id) for t in load_plan(out, "mine").tasks)
    next(unmeasured.measures("last").glob("errors.*")).unlink()
    plan = json.loads((out / "studies/mine/plan.json").read_text())
    plan["plan"] |= {"name": "other", "tasks": plan["plan"]["tasks"][2:3], "cells": []}
    (out / "studies/other").mkdir()
    (out / "studies/other/plan.json").write_text(json.dumps(plan))
    with busy.locked():
        said = run("prune", "name=mine", "confirm=true", cwd=out.parent)
    assert all(reason in said for reason in ("running or queued", "not finished", "study other"))
    assert [len(one.stored_weights()) for one in (busy, unmeasured, free)] == [4, 4, 0]
    assert shared.stored_weights() == {"init", "best", "last"}
    run("prune", "name=mine,other", "confirm=true", cwd=out.parent)
    assert not shared.stored_weights() and len(unmeasured.stored_weights()) == 4


def test_prune_waits_for_a_study_that_is_starting_and_leaves_its_weights(out):
    # The new measure never ends, because a run that has it may rightly be pruned.
    (out.parent / "endless.py").write_text("import time\ndef wait(probe): time.sleep(600)")
    more = f"--config-dir={PLUGINS}", "name=mine", "+measures.wait._target_=endless.wait"
    more += "trial=false", "cluster.workers=1"
    plan = (out / "studies/mine/plan.json").read_text()
    with start("study", *more, cwd=out.parent) as study:
        while not any(path.stat().st_size for path in out.glob("studies/.claim.*")):
            assert study.poll() is None, study.stdout.read()
            time.sleep(0.005)
        study.send_signal(signal.SIGSTOP)
        try:
            assert (out / "studies/mine/plan.json").read_text() == plan
            prune = start("prune", "name=mine", "confirm=true", cwd=out.parent)
            assert "Waiting for its plan" in prune.stdout.readline()
            study.send_signal(signal.SIGCONT)
            assert "Weights of 4 runs stay" in prune.communicate()[0] and prune.returncode == 0
        finally:
            study.kill()
    # The claim has ended with its process, and the stored plan now keeps the weights.
    assert not claimed_runs(out) and any(out.glob("studies/.claim.*"))
    assert "not finished" in run("prune", "name=mine", "confirm=true", cwd=out.parent)
    assert len(list(out.glob("runs/*/weights/*"))) == 16


def test_prune_looks_again_before_each_run(out):
    plan, queued = load_plan(out, "mine"), set()
    pruner = Pruner(out, ["mine"], run_status, queued.copy)
    first, claimed, shared, submitted = plan.tasks

    def removable(task):
        return pruner.choose(Run.at(out, task.id), ["last"])[0]

    assert all(removable(task) == {"last"} for task in plan.tasks)
    claim(out, [claimed])
    assert not removable(claimed)
    save_plan(out, replace(plan, name="other", tasks=(shared,), cells=()))
    assert not removable(shared)
    queued.add(submitted.id)
    (out / "studies/mine/jobs/train").mkdir(parents=True)
    assert not removable(submitted) and removable(first)


@pytest.mark.parametrize("args", [("run={0}",), ("-m", "run={1},{0}")], ids=["one", "sweep"])
def test_measure_claims_its_runs(out, args):
    ids = [run_of(out, "tiny_cnn", method).id for method in ("trades", "standard")]
    # Importing torch is the first thing that `measure` does once it has found work to do.
    (out.parent / "torch.py").write_text("print('imported', flush=True)\ninput()")
    args = *(arg.format(*ids) for arg in args), "measures=basic"
    with start("measure", *args, cwd=out.parent, stdin=subprocess.PIPE) as process:
        try:
            assert "imported\n" in iter(process.stdout.readline, "")
            assert claimed_runs(out) == set(ids[: len(args) - 1])
        finally:
            process.kill()


@pytest.mark.parametrize("weights", [True, False])
def test_a_colleague_needs_neither_the_plug_ins_nor_the_paths(sender, tmp_path, weights):
    exclude = [] if weights else ["--exclude=*.safetensors"]
    archive = tmp_path / "study.tar"
    subprocess.run(["tar", "-cf", archive, *exclude, "outputs"], cwd=sender, check=True)
    subprocess.run(["tar", "-xf", archive], cwd=tmp_path, check=True)
    out, report = tmp_path / "outputs", "outputs/reports/mine/correlations.csv"
    (tmp_path / "my_parts.py").write_text("raise SystemExit('a plug-in was imported')")
    said = run("status", "name=mine", cwd=tmp_path)
    assert ("4 done" if weights else "4 pruned") in said and "out of date" not in said
    (tmp_path / report).unlink()
    run("analyze", "name=mine", "bootstrap=0", cwd=tmp_path)
    assert (tmp_path / report).read_bytes() == (sender / report).read_bytes()
    assert_has_the_rows_of(robustgap.runs(out), sender / "outputs/reports/mine/table.csv")
    (out / "notes.yaml").write_text("# _target_: my_parts.mlp\n_target_: my_parts.mlp")
    assert "which your settings do not name" in refused("study", "name=mine", cwd=tmp_path)


def test_a_stored_study_needs_no_config_dir_inside_the_folder_of_its_plug_ins(out):
    assert "4 done" in run("study", "name=mine", f"out={out}", "dry_run=true", cwd=PLUGINS)


@pytest.mark.parametrize(
    "pattern, size",
    [
        ("measures/best/errors.*", 0),
        ("history.csv", -7),
        ("history.csv", "a row"),
        ("run.json", None),
    ],
)
def test_status_the_report_and_runs_name_a_damaged_file(out, pattern, size):
    one = run_of(out, "tiny_cnn", "trades")
    path = next(one.folder.glob(pattern))
    lines = path.read_bytes().splitlines(keepends=True)
    path.unlink()
    if size is not None:
        path.write_bytes(b"".join(lines[:-1]) if size == "a row" else b"".join(lines)[:size])
    said = run("status", "name=mine", cwd=out.parent)
    assert "3 done, 1 damaged" in said and str(path) in said
    problems = collected(load_plan(out, "mine"), out)[1].problems
    (problem,) = (problem for problem in problems if problem.run_id == one.id)
    assert problem.kind == "damaged" and path.name in problem.detail
    assert set(robustgap.runs(out).query("run_id == @one.id").state) == {"damaged"}


def test_a_healthy_run_on_a_read_only_mount_is_done(out, monkeypatch):
    def read_only(path, mode="r", *args, original=Path.open, **options):
        if set(mode) & set("wax+"):
            raise OSError(30, "Read-only file system", str(path))
        return original(path, mode, *args, **options)

    shutil.rmtree(out / "studies")  # the state of an unlisted run also depends on its lock
    monkeypatch.setattr(Path, "open", read_only)
    assert set(robustgap.runs(out).state) == {"done"}


def test_a_report_older_than_its_runs_is_out_of_date(out):
    os.utime(out / "reports/mine/index.html", (0, 0))
    assert "is out of date" in run("status", "name=mine", cwd=out.parent)


def test_an_unknown_recipe_key_means_a_later_version(out):
    one = run_of(out, "tiny_cnn", "trades")
    record = one.record()
    record["recipe"]["distillation"] = 0.5
    one.save_record(record)
    said = run("status", "name=mine", cwd=out.parent)
    assert "1 from a later version" in said and "distillation" in said and "damaged" not in said


def test_a_name_alone_means_the_stored_study(out):
    args = f"--config-dir={PLUGINS}", "name=mine", "dry_run=true", "model._target_=my_parts.mlp"
    plan = json.loads(run("study", *args, "measures=basic", "json=true", cwd=out.parent))
    assert (plan["trainings"], plan["trainings_left"]) == (4, 0)
    assert "epochs=9 cannot apply" in refused("study", *args, "epochs=9", cwd=out.parent)
    demo = "study=demo", "method=at", "optimizer=sgd", "aug=none"
    said = run("study", "name=mine", "dry_run=true", *demo, cwd=out.parent)
    assert "replace the stored plan of study mine: 2 runs added and 4 runs dropped" in said
