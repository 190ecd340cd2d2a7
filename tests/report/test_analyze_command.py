"""`analyze table=FILE` as a user runs it."""

import re
import subprocess
import sys

import pandas as pd
import pytest
from helpers import refused, run

TABLE = """\
Results of the sweep;;;;;;

hp.lr;Net Depth;kept;l_train;l_test;Path Norm;spec
0,1;2;TRUE;0,1;0,2;1,5;4
0,1;4;TRUE;0,1;0,3;2;3
0,01;2;TRUE;0,1;0,4;2;NA
0,01;4;TRUE;0,1;0,5;3;1
0,001;2;FALSE;0,1;0,9;0;9
"""


@pytest.mark.slow
def test_a_spreadsheets_table_gives_the_same_bytes_twice_and_imports_no_torch(tmp_path):
    (tmp_path / "my sweep.csv").write_text(TABLE, "utf-8-sig")
    options = ["table=my sweep.csv", "target=l_test-l_train", "factors=[hp.lr,net depth]"]
    options += ["measures=[path norm,spec]", "where=kept and hp.lr > 0", "tau=a", "name=sweep"]
    env = {"PYTHONHASHSEED": "1", "PYTHONPROFILEIMPORTTIME": "1"}
    output = run("analyze", *options, "out=1", cwd=tmp_path, env=env)
    imported = {line.split("|")[-1].strip() for line in output.splitlines()}
    assert "pandas" in imported and "torch" not in imported
    run("analyze", *options, "out=2", cwd=tmp_path)  # with a random hash seed
    assert "0.83" in output and "keeps 4 of 5 rows" in output

    first, second = (
        {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*.*")}
        for folder in (tmp_path / out / "reports" / "sweep" for out in "12")
    )
    assert first == second and {".pdf", ".png", ".tex", ".html"} <= {p.suffix for p in first}
    stored = pd.read_csv(tmp_path / "1" / "reports" / "sweep" / "correlations.csv")
    total = stored[stored.statistic == "total"]
    assert list(total.value.round(3)) == [0.833, -1] and list(total.n) == [4, 3]


def test_a_missing_target_is_refused_before_anything_is_written(tmp_path):
    (tmp_path / "t.csv").write_text(TABLE)
    message = refused("analyze", "table=t.csv", "target=l_tset-l_train", cwd=tmp_path)
    assert "Did you mean 'l_test'" in message
    assert not (tmp_path / "outputs" / "reports").exists()


@pytest.mark.slow
def test_a_single_run_gets_its_values_and_no_ranking(tmp_path):
    data = "dataset=digits", "dataset.train_size=64", "dataset.test_size=32", "dataset.val_size=0"
    small = "model=tiny_cnn", "model.width=4", "epochs=3", "keep_epochs=1", "schedule=one_cycle"
    more = "early_stop=off", "trajectories=true", "measures=basic", "probe.steps=1", "steps=1"
    said = run("study", "name=one", *data, *small, *more, "cluster.workers=1", cwd=tmp_path)
    folder = tmp_path / "outputs/reports/one"
    (model,) = pd.read_csv(folder / "table.csv").itertuples()
    assert re.search(rf"test_robust_acc \(%\) +{model.test_robust_acc:.2f}\n", said)
    assert "No measure can be ranked from 1 model" in said and "tau" not in said
    page = (folder / "index.html").read_text()
    assert "<h2>The results</h2>" in page and "Forecast" not in page
    assert (folder / "figures/training_curves.pdf").exists()
    assert pd.read_csv(folder / "correlations.csv")["ci_low"].isna().all()


def test_running_out_of_memory_gives_a_remedy(tmp_path):
    # The first allocation of the statistics asks for an exbibyte.
    code = (
        "import numpy, robustgap.analyze, robustgap.analysis.stats.bootstrap as bootstrap\n"
        "bootstrap.resample = lambda *_: numpy.empty(2**60, 'u1')\n"
        "robustgap.analyze.main()"
    )
    (tmp_path / "t.csv").write_text("gap,m\n1,2\n2,3\n")
    command = [sys.executable, "-c", code, "table=t.csv"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 1 and "Traceback" not in result.stderr
    assert "Out of memory" in result.stderr and "fewer rows" in result.stderr
