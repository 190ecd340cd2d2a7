"""What earlier releases stored opens whole, under the same ids."""

import dataclasses
import shutil

import pandas as pd
import pytest
from helpers import ROOT, planned

from robustgap.analysis.collect import collect
from robustgap.config.runtime import Runtime
from robustgap.scheduling import work
from robustgap.store import values
from robustgap.store.plans import load_plan
from robustgap.store.run import Run

# The command that wrote tests/format1, apart from its `out`.
STUDY = (
    *("study=demo", "method=trades", "steps=1", "optimizer=awp", "aug=shift", "epochs=4"),
    *("model.width=4", "measures=basic", "probe.examples=256", "probe.few_examples=64"),
)


@pytest.fixture
def out(tmp_path):
    return shutil.copytree(ROOT / "tests/format1", tmp_path / "out")


def test_the_same_command_finds_its_run_and_its_table(out):
    plan = planned(*STUDY)
    (task,) = plan.tasks
    assert load_plan(out, "demo") == plan
    assert Run.at(out, task.id).recipe()[0] == task.recipe
    table, _, study = collect(plan, out)
    stored = pd.read_csv(out / "reports/demo/table.csv")
    numbers = stored.loc[:, "train_error":].columns
    pd.testing.assert_frame_equal(table[numbers], stored[numbers], check_dtype=False)
    assert len(study.histories[task.id]) == 4


def test_its_weights_give_its_measures_again(out):
    (task,) = load_plan(out, "demo").tasks
    task, run = dataclasses.replace(task, checkpoints=("last",)), Run.at(out, task.id)
    before = values.load_all(run.measures("last"), task.measuring)
    shutil.rmtree(run.folder / "measures")
    work.measure_task(task, Runtime(out=out, device="cpu"))
    after = values.load_all(run.measures("last"), task.measuring)
    for name in "test_error", "test_robust_error", "average_ce", "average_ce_pgd", "x_grad_norm":
        assert after[name].value == pytest.approx(before[name].value, rel=5e-3)
