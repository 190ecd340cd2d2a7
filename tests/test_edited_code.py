"""A user edits plug-ins between commands, and while they run."""

import json
import re
import shutil
from dataclasses import replace

import pandas as pd
import pytest
import torch
from helpers import TINY, refused, run, tiny

import robustgap
from robustgap.config import AnalysisSettings, Component
from robustgap.config.recipe import Induced
from robustgap.config.user_code import code_as_saved
from robustgap.report import write_study_report
from robustgap.scheduling.run_status import run_status, run_statuses
from robustgap.store.files import write_bytes
from robustgap.store.run import Run
from robustgap.store.studies import require_plan

PARTS = """
import torch.nn.functional as F
from torch import nn

def method(model, x, y, attacker, weight=1):
    from lab.constants import SCALE
    return lambda: weight * SCALE * F.cross_entropy(model(x), y)

def size(probe):
    from lab import constants
    return constants.OFFSET + 0.5

class Base(nn.Module):
    def forward(self, x):
        return -self.linear(x.flatten(1))

class Net(Base):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(64, 10)
"""
FILES = {
    "lab_parts.py": PARTS,
    "lab/constants.py": "SCALE = 1.0\nOFFSET = 2\n",
    "method/own.yaml": "_target_: lab_parts.method\nweight: 1",
    "measures/own.yaml": "size: {_target_: lab_parts.size}",
}
MINE = "--config-dir", "mine"
SETTINGS = *MINE, *(one for one in TINY if one != "measures=basic"), "method=own"


@pytest.fixture
def project(tmp_path):
    for name, text in FILES.items():
        (tmp_path / "mine" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "mine" / name).write_text(text)
    return tmp_path


def edit(project, name, old, new):
    file = project / "mine" / name
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new))


def states(project):
    return list(robustgap.runs(project / "outputs").drop_duplicates("run_id")["state"])


def test_an_edited_method_makes_its_run_outdated(project):
    run_id = re.search(r"run (\w+):", run("train", *SETTINGS, cwd=project))[1]
    first = robustgap.history(run_id, project / "outputs")
    edit(project, "lab/constants.py", "OFFSET = 2", "OFFSET = 3  # only the measure uses it")
    assert states(project) == ["done"]

    edit(project, "lab/constants.py", "1.0", "2.0")
    assert states(project) == ["outdated"]
    for command in ("train", *SETTINGS), ("measure", f"run={run_id}"):
        message = refused(*command, cwd=project)
        assert "lab_parts.method (in lab.constants.SCALE)" in message and run_id in message
        assert "outdated=retrain" in message and "outdated=keep" in message
    with pytest.warns(UserWarning, match="is outdated"):
        robustgap.load_model(run_id, out=project / "outputs")
    assert "is not imported" in refused("train", f"run={run_id}", "outdated=retrain", cwd=project)
    edit(project, "lab/constants.py", "2.0", "2e999")
    assert "not finite" in refused("measure", *SETTINGS, "outdated=retrain", cwd=project)
    assert not (project / "outputs/outdated").exists()
    edit(project, "lab/constants.py", "2e999", "2.0")

    run("train", *MINE, f"run={run_id}", "outdated=retrain", cwd=project)
    second = robustgap.history(run_id, project / "outputs")
    assert second["train_loss"][0] > 1.5 * first["train_loss"][0]
    [old] = project.glob(f"outputs/outdated/{run_id}-*/history.csv")
    assert list(pd.read_csv(old)["train_loss"]) == list(first["train_loss"])

    edit(project, "lab/constants.py", "2.0", "3.0")
    assert "Already trained" in run("train", *SETTINGS, "outdated=keep", cwd=project)
    assert states(project) == ["done"]
    edit(project, "lab/constants.py", "3.0", "4.0")
    assert states(project) == ["outdated"]
    (project / "outputs/runs" / run_id / "code.json").unlink()  # as an earlier release left it
    assert states(project) == ["done"]


def test_a_run_that_failed_at_its_start_simply_starts_again(project, monkeypatch):
    monkeypatch.syspath_prepend(project / "mine")
    task = tiny(project)[0]
    task = replace(task, recipe=replace(task.recipe, model=Component("lab_parts.Net")))
    failed = Run.at(project, task.id)
    failed.begin_with_code(task.recipe)
    write_bytes(failed.weights("init"), b"of the earlier class")
    edit(project, "lab_parts.py", "64, 10", "64, 10, bias=False")
    with code_as_saved():
        assert failed.edits() and run_status(failed, task).state == "todo"
        failed.begin_with_code(task.recipe)
        assert not failed.edits() and not failed.stored_weights()


def test_a_study_keeps_its_code_while_it_runs_and_never_mixes_a_column(project, no_figures):
    # The worker edits the helper before its first import, and after the command has read it.
    saving = """
import multiprocessing, pathlib
if multiprocessing.parent_process():
    pathlib.Path("mine/lab/constants.py").write_text("SCALE = 1.0\\nOFFSET = 1000\\n")
"""
    edit(project, "lab_parts.py", "from torch import nn\n", f"from torch import nn\n{saving}")
    study = *SETTINGS, "name=edited", "measures=own", "cluster.workers=1"
    table = project / "outputs/reports/edited/table.csv"
    output = run("study", *study, "grid.seed=[0]", cwd=project)
    assert list(pd.read_csv(table)["size"]) == [2.5]
    assert "lab_parts.size was edited while this command ran" in output

    why = "lab_parts.size (in lab.constants.OFFSET) has changed"
    with pytest.warns(UserWarning, match=re.escape(why)):
        assert "size" not in robustgap.runs(project / "outputs")
    assert why in run("study", *study, "grid.seed=[0,1]", "dry_run=true", cwd=project)
    output = run("measure", *SETTINGS, "measures=own", cwd=project)
    assert why in output and "Computed 1 measure." in output and "1000.5" in output

    # The status needs no --config-dir, and imports neither torch nor the plug-in.
    edit(project, "lab_parts.py", "weight * SCALE", "SCALE")
    (project / "torch.py").write_text("raise SystemExit('imported')")
    status = json.loads(run("status", "name=edited", "json=true", cwd=project, fresh=True))
    assert status["counts"]["outdated"] == 1
    (project / "torch.py").unlink()
    plan = require_plan(out := project / "outputs", "edited")
    with code_as_saved():
        statuses = run_statuses(plan.tasks, out)
        assert "1 outdated" in write_study_report(plan, out, statuses, AnalysisSettings())
    assert all("outdated" in flags for flags in pd.read_csv(table)["flags"])
    assert "lab_parts.method has changed" in table.with_name("index.html").read_text()
    assert "1 run is outdated" in refused("study", *MINE, "name=edited", cwd=project)

    shutil.rmtree(project / "mine")  # a colleague has only the results
    found = robustgap.runs(project / "outputs", "edited")
    assert list(found["state"]) == ["done"] and list(found["size"]) == [1000.5]


def test_every_kind_of_plugin_counts_also_for_induced_runs(tmp_path, monkeypatch):
    kinds = "model", "method", "schedule", "regularizer", "dataset", "aug", "optimizer"
    source = "".join(f"def {kind}(): return '{kind} 1'\n" for kind in kinds)
    (file := tmp_path / "each_kind.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    plain = tiny(tmp_path)[0].recipe
    parts = {kind: Component(f"each_kind.{kind}") for kind in kinds}
    parts |= {kind: replace(getattr(plain, kind), function=parts[kind]) for kind in kinds[4:]}
    parent = replace(plain, **parts)
    child = replace(plain, induced=Induced(parent.id, 1))
    for recipe in parent, child:
        Run.at(tmp_path, recipe.id).begin_with_code(recipe)
    for kind in kinds:
        file.write_text(source.replace(f"{kind} 1", f"{kind} 2"))
        with code_as_saved():
            for recipe in parent, child:
                assert Run.at(tmp_path, recipe.id).edits() == f"each_kind.{kind}"


def test_a_monitor_says_that_a_column_mixes_two_versions_of_a_function(tmp_path):
    def before(probe):
        return 1.0

    def after(probe):
        return 2.0

    images = torch.rand(8, 1, 2, 2), torch.arange(8) % 2
    for seed, measure in enumerate([before, after]):
        measure.__name__ = "own"
        model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(4, 2))
        options = {"factors": {"seed": seed}, "measures": [measure], "out": tmp_path, "epochs": 1}
        robustgap.Monitor(model, images, images, name="loop", **options).step(1)
    with pytest.warns(UserWarning, match="own may come from different versions"):
        robustgap.runs(tmp_path)


def test_a_corrected_foreign_class_is_measured_again(project):
    """The checkpoint classifies by the nearest mean, but `forward` has the wrong sign."""
    from sklearn.datasets import load_digits

    x, y = map(torch.tensor, load_digits(return_X_y=True))
    means = torch.stack([x[y == label].mean(0) / 16 for label in range(10)]).float()
    state = {"linear.weight": means, "linear.bias": -means.square().sum(1) / 2}
    torch.save(state, project / "net.pt")
    command = "checkpoint=net.pt", "model._target_=lab_parts.Net", "dataset=digits", "measures=own"
    command += *MINE, "dataset.mean=0", "dataset.std=1"

    def accuracy(output):
        table = pd.read_csv(project / "outputs/reports/measured-net/table.csv")
        printed = float(re.search(r"clean accuracy ([\d.]+)%", output)[1])
        assert printed == pytest.approx(100 - table["test_error"][0], abs=0.01)
        return printed

    assert accuracy(run("measure", *command, cwd=project)) == 0
    edit(project, "lab_parts.py", "-self.linear", "self.linear")
    output = run("measure", *command, cwd=project)
    assert accuracy(output) > 85 and "lab_parts.Net (in lab_parts.Base) has changed" in output
    edit(project, "lab_parts.py", "class Net(Base):", 'class Net(Base):\n    """A comment."""')
    assert "Nothing to compute" in run("measure", *command, cwd=project)
