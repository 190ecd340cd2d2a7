"""`trajectories=true`, from the command line to trajectories.csv."""

import json

import pandas as pd
import pytest
from helpers import planned, refused, run

from robustgap.errors import Refusal
from robustgap.store.run import Run

STUDY = (
    *(
        "study=demo",
        "grid.method=[at]",
        "grid.steps=[1]",
        "grid.optimizer=[sgd]",
        "grid.aug=[none]",
    ),
    *("grid.seed=[0,1]", "+grid.lr=[0.1,0.02]", "dataset.train_size=96", "dataset.val_size=32"),
    *("dataset.test_size=64", "epochs=4", "keep_epochs=[1,2]", "measures=basic", "device=cpu"),
    *("probe.steps=2", "probe.step_size=0.1"),
    *("bootstrap=100", "history_every=1", "cluster.workers=1"),
)
ALONG = "trajectories=true", "trajectory_measures=[average_ce]"


@pytest.mark.slow
def test_a_study_prices_measures_and_resumes_its_trajectories(tmp_path):
    def dry(*more):
        more += ("attack_check=false",)
        return json.loads(run("study", *STUDY, *more, "dry_run=true", "json=true", cwd=tmp_path))

    without, along = dry()["hours_by_stage"], dry(*ALONG)["hours_by_stage"]
    assert along["training"] == without["training"]
    assert 1.5 < along["measures"] / without["measures"] < 2  # two more, and cheaper, checkpoints

    run("study", *STUDY, *ALONG, cwd=tmp_path)
    report = tmp_path / "outputs/reports/demo"
    table, epochs = (
        pd.read_csv(report / f, dtype={"run_id": str}) for f in ("table.csv", "trajectories.csv")
    )
    assert len(table) == 8 and list(epochs["epoch"]) == [1, 2, 4] * 4
    assert "prob_margin" in table and "prob_margin" not in epochs
    last, best = (table[table["checkpoint"] == c].set_index("run_id") for c in ("last", "best"))
    ends = epochs[epochs["epoch"] == 4].set_index("run_id")
    pd.testing.assert_frame_equal(
        ends[["gap", "average_ce", "lr"]], last[["gap", "average_ce", "lr"]]
    )
    lost = best["test_robust_acc"] - last["test_robust_acc"]
    assert list(ends["robust_acc_lost"]) == pytest.approx(list(lost))
    for row in epochs.itertuples():  # the training's own evaluation is of the same weights
        history = Run.at(tmp_path / "outputs", row.run_id).history()
        assert row.test_error == pytest.approx(history[row.epoch - 1]["test_error"])
    page = (report / "index.html").read_text()
    assert all(
        f"<h2>{h}</h2>" in page for h in ("Tracking", "Forecasting", "At equal training error")
    )

    files = sorted(tmp_path.glob("outputs/runs/*/measures/*/*.json"))
    lost_file = next(f for f in files if f.parent.name == "epoch0001" and "average_ce" in f.name)
    lost_file.unlink()
    times, before = {f: f.stat().st_mtime_ns for f in files if f.exists()}, epochs
    assert "Runs: 3 done, 1 to do" in run("study", *STUDY, *ALONG, cwd=tmp_path)
    assert lost_file.exists() and times == {f: f.stat().st_mtime_ns for f in times}
    after = pd.read_csv(report / "trajectories.csv", dtype={"run_id": str})
    pd.testing.assert_frame_equal(before, after)


def test_trajectories_change_no_run_id_and_no_row():
    without, along = planned(*STUDY), planned(*STUDY, *ALONG)
    assert without.cells == along.cells
    assert list(along.tasks[0].to_measure) == ["best", "last", "epoch0002", "epoch0001"]


def test_a_trajectory_needs_kept_epochs(tmp_path):
    study = "name=a", "dataset=digits", "grid.seed=[0]", "trajectories=true"
    assert "Add keep_epochs=" in refused("study", *study, cwd=tmp_path)


def test_a_studys_trajectories_can_be_turned_off_together_with_their_measures():
    off = "study=wong2020", "trajectories=false"
    assert planned(*off, "trajectory_measures=null").tasks == planned(*off).tasks
    with pytest.raises(Refusal, match="needs trajectories=true"):
        planned(*off, "trajectory_measures=[average_ce]")
