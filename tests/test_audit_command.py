"""`robustgap audit`, for runs, studies and other people's files."""

import json
import re
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import ROOT, TINY, composed, planned, refused, run, tiny
from measures.measuring import digits, trained
from pytest import approx

import robustgap
from robustgap import models
from robustgap.config.parsing import parse_runtime
from robustgap.data.datasets import dataset_sizes
from robustgap.errors import Refusal
from robustgap.measures.auditor import Auditor
from robustgap.planning import flops
from robustgap.planning.audit_plan import plan_audit
from robustgap.scheduling import stages
from robustgap.store import values

FILES = "dataset=npz", "dataset.path=data.npz", "model=tiny_cnn", "model.width=4", "eps=0.05"


@pytest.fixture(scope="module")
def zoo(tmp_path_factory):
    folder, (x, y) = tmp_path_factory.mktemp("zoo"), digits()
    np.savez(folder / "data.npz", x_train=x[:90], y_train=y[:90], x_test=x[-60:], y_test=y[-60:])
    torch.manual_seed(0)
    net = trained(models.tiny_cnn(width=4), x[:90], y[:90], 40)
    torch.save(net.state_dict(), folder / "a.pt")
    return folder, net, (x[-60:], y[-60:])


def test_a_manifest_gets_the_figures_of_audit_model_though_one_row_is_bad(zoo):
    folder, net, test = zoo
    (folder / "zoo.csv").write_text("checkpoint,claimed,eps\na.pt,99.5,\ngone.pt,,\na.pt,,0.2\n")
    plan = json.loads(
        run("audit", "checkpoint=a.pt", *FILES, "dry_run=true", "json=true", cwd=folder)
    )
    assert plan["hours_by_stage"]["training"] == 0 < plan["hours_by_stage"]["measures"]
    assert not (folder / "outputs").exists()

    said = run("audit", "manifest=zoo.csv", *FILES, cwd=folder, code=2)
    expected = robustgap.audit_model(net, test, 0.05)
    assert 0 < expected.robust_accuracy < expected.clean_accuracy
    assert f"at most {expected.robust_accuracy:.1f}%" in said and "gone.pt: Cannot read" in said
    assert "The claimed 99.5% is above the clean accuracy" in said
    row, wider = pd.read_csv(folder / "outputs/reports/audit-zoo/audit.csv").to_dict("records")
    assert row["test_audit_acc"] == approx(expected.robust_accuracy)
    assert wider["eps"] == 0.2 and wider["test_audit_acc"] < row["test_audit_acc"]
    assert row["test_robust_acc"] == approx(expected.pgd_accuracy) and "gap_audit" not in row
    assert "Broken images" in (folder / "outputs/reports/audit-zoo/audit.html").read_text()


@pytest.mark.slow
def test_a_study_takes_the_audits_gap_as_its_target_and_a_run_shares_its_audit(tmp_path):
    study = "name=tiny", *TINY, "grid.seed=[0,1,2,3]", "bootstrap=0", "cluster.workers=1"
    run("study", *study, cwd=tmp_path)
    assert "no column 'gap_audit'" in refused(
        "analyze", "name=tiny", "target=gap_audit", cwd=tmp_path
    )
    said = run("audit", "name=tiny", "target=gap_audit", "effort=quick", *study[-2:], cwd=tmp_path)
    assert "with gap_audit" in said and "audit.html" in said
    table = pd.read_csv(tmp_path / "outputs/reports/tiny/table.csv", dtype={"run_id": str})
    assert list(table.gap_audit) == approx(list(table.train_audit_acc - table.test_audit_acc))
    assert (table.test_audit_acc <= table.test_robust_acc).all() and "audit_curve" not in table
    ranked = set(pd.read_csv(tmp_path / "outputs/reports/tiny/correlations.csv").measure)
    assert "average_ce" in ranked and not any("audit" in m or "check" in m for m in ranked)

    stored = {path: path.stat().st_mtime_ns for path in tmp_path.glob("outputs/runs/**/audit*")}
    pair = ",".join(table.run_id[:2])
    said = run("audit", f"run={pair}", "train=true", "effort=quick", "name=two", cwd=tmp_path)
    assert f"seed=1: Robust accuracy is at most {table.test_audit_acc[1]:.1f}%" in said
    assert stored == {p: p.stat().st_mtime_ns for p in tmp_path.glob("outputs/runs/**/audit*")}
    assert "belongs to the study" in refused("audit", f"run={pair}", "name=tiny", cwd=tmp_path)
    assert "Did you mean 'tiny'" in refused("audit", "name=tny", cwd=tmp_path)
    assert "left to train" in refused("audit", "study=demo", cwd=tmp_path)


def test_status_and_analyze_count_the_audit_that_a_studys_target_asks_for(tmp_path):
    study = "study=demo", *TINY[1:6], "method=at", "optimizer=sgd", "aug=none", "measures=errors"
    audited = *study, "target=gap_audit"
    (task,) = planned(*study).tasks
    runtime = parse_runtime(composed(f"out={tmp_path / 'outputs'}", "device=cpu").settings)
    stages.train_task(task, runtime)
    stages.measure_task(task, runtime)
    for settings, done in (study, 1), (audited, 0):
        said = run("status", *settings, "json=true", cwd=tmp_path)
        assert json.loads(said)["counts"]["done"] == done
    run("study", *audited, cwd=tmp_path)
    run("analyze", *audited, "name=again", cwd=tmp_path)
    first, again = (
        pd.read_csv(tmp_path / f"outputs/reports/{n}/table.csv") for n in ("demo", "again")
    )
    assert again.gap_audit.notna().all() and again.equals(first)
    assert "ignores target" in run("status", "name=demo", "target=gap_audit", cwd=tmp_path)


def test_the_readme_audits_a_run_of_the_demo():
    (run_id,) = re.findall(r"robustgap audit run=(\w+)", (ROOT / "README.md").read_text())
    assert run_id in [task.id for task in planned("study=demo").tasks]


@pytest.fixture(scope="module")
def stored_run(tmp_path_factory):
    task, runtime, folder = tiny(tmp_path_factory.mktemp("out"), "epochs=8")
    stages.train_task(task, runtime)

    def audit_task(*args):
        config = composed(f"run={task.id}", f"out={runtime.out}", *args, verb="audit")
        (one,) = plan_audit(config, parse_runtime(config.settings), False)[0].tasks
        return replace(one, measuring=one.measuring.only(["audit"]))

    return audit_task, replace(runtime, eval_batch_size=4), folder


def test_a_stopped_audit_keeps_the_images_that_it_has_done(stored_run, monkeypatch):
    audit_task, runtime, folder = stored_run
    task, done, attack = audit_task("train=true", "effort=quick"), [], Auditor.attack

    def stopping(self, split, chunk):
        if (split, chunk.start) == ("train", 16) and "stopped" not in done:
            done.append("stopped")
            raise KeyboardInterrupt
        done.append((split, chunk.start))
        return attack(self, split, chunk)

    monkeypatch.setattr(Auditor, "attack", stopping)
    with pytest.raises(KeyboardInterrupt):
        stages.measure_task(task, runtime)
    stages.measure_task(task, runtime)
    assert done == [("test", 0), ("test", 16), ("train", 0), "stopped", ("train", 16)]
    path = values.file_of(folder.measures("best"), task.measuring, "audit")
    resumed = path.read_text()
    assert not list(folder.folder.rglob("*.unfinished"))
    path.unlink()
    stages.measure_task(task, runtime)
    assert path.read_text() == resumed


def test_the_dry_run_counts_about_the_passes_that_the_audit_takes(stored_run):
    audit_task, runtime, folder = stored_run
    task = audit_task(f"surrogate={folder.id}"), audit_task()
    for one in task:
        stages.measure_task(one, replace(runtime, eval_batch_size=256))
    helped, plain = (
        values.load_all(folder.measures("best"), t.measuring)["test_audit_acc"] for t in task
    )
    assert "your surrogate" in [attack["name"] for attack in helped.record["attacks"]]
    passes = sum(one["passes"] for one in plain.record["attacks"] if one["name"] != "checks")
    measuring, recipe = task[1].measuring, task[1].recipe
    shares = dict.fromkeys(("train", "test"), plain.record["pgd"] / 100)
    sizes = dataset_sizes(recipe.dataset)
    priced = flops.measure_passes(measuring.measures["audit"], measuring, recipe, sizes, shares)
    assert 1 / 2 < priced / passes < 2


@pytest.mark.parametrize(
    "args, message",
    [
        (["effort=hard"], "effort"),
        (["examples=0"], "examples"),
        (["claimed=0.53"], "Did you mean 53"),
        (["claimed=[50,60]"], "2 numbers for 1 model"),
        (["surrogate=none-such"], "There is no run"),
        (["eps=0.1"], "give probe.eps"),
        (["checkpoint=a.pt"], "each name what to audit"),
    ],
)
def test_a_wrong_setting_is_refused_before_any_work(stored_run, args, message):
    with pytest.raises(Refusal, match=message):
        stored_run[0](*args)
