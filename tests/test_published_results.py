"""The tables in examples/ are those of their studies, and the docs show their numbers."""

import re
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from helpers import ROOT, composed, planned, run
from manual import blocks
from scipy import stats

from robustgap import analysis
from robustgap.analysis.stats import along_training, correlation
from robustgap.external.table_import import import_results
from robustgap.planning.budget import plan_study

pytestmark = pytest.mark.slow


def example(name):
    return analysis.read_table(ROOT / f"examples/{name}.csv")


def text_of(page):
    return (ROOT / f"docs/results/{page}.md").read_text().replace("−", "-")


def prose(page):
    """A page of results as one line, so that a phrase is found wherever the page wraps it."""
    return " ".join(text_of(page).split())


def shown(page, heading):
    """The rows of the table under a heading, as lists of cells."""
    section = text_of(page).replace("`", "").split(f"\n## {heading}")[1].partition("\n## ")[0]
    lines = re.findall(r"^\|(.*)\|$", section.replace(" (baseline)", ""), re.MULTILINE)[2:]
    assert len(lines) >= 4
    return [[cell.strip() for cell in line.split("|")] for line in lines]


def interval(value, low, high, digits=2):
    return f"{value:z.{digits}f} [{low:z.{digits}f}, {high:z.{digits}f}]"


def intervals(taus):
    return {row.measure: interval(row.value, row.ci_low, row.ci_high) for row in taus.itertuples()}


def test_the_mini_table_is_its_study_and_the_page_shows_it():
    table = example("mini-models")
    cells = {(cell.run_id, cell.checkpoint) for cell in planned("study=mini").cells}
    assert set(zip(table.run_id, table.checkpoint, strict=True)) == cells
    rows = dict(shown("mini", "The ranking"))
    assert len(rows) >= 5 and rows.items() <= intervals(analysis.total_tau(table)).items()


@pytest.mark.parametrize(
    "names, settings",
    [
        (
            ["cifar-small-models", "cifar-small-trajectories"],
            ["study=cifar_small", "budget.runs=84"],
        ),
        (
            ["cifar-small-audit"],
            ["study=cifar_small", "budget.runs=70", "trajectories=false", "keep_epochs=null"],
        ),
        (["dispersion-cure-trajectories"], ["study=dispersion_cure"]),
    ],
)
def test_a_cifar_table_has_the_runs_of_its_study(names, settings, test_data):
    data = "dataset=npz", f"dataset.path={test_data / 'cifar10_10k.npz'}"
    plan = plan_study(composed(*settings, *data, verb="study"))
    for name in names:
        assert set(example(name).run_id) == {task.id for task in plan.tasks}


def test_the_page_builds_the_file_of_images(test_data, tmp_path, monkeypatch):
    published = dict(np.load(test_data / "cifar10_10k.npz"))

    def cifar10(root, train=True, download=False):
        """The published images and ten more, in the form that torchvision gives them."""
        x, y = (published[f"{kind}_{'train' if train else 'test'}"] for kind in "xy")
        return SimpleNamespace(data=np.concatenate([x, x[:10]]), targets=[*y.tolist(), *range(10)])

    monkeypatch.setattr("torchvision.datasets.CIFAR10", cifar10)
    monkeypatch.chdir(tmp_path)
    page = ROOT / "docs/results/cifar-small.md"
    [code] = (block.code for block in blocks(page) if block.language == "python")
    exec(code, {})
    np.testing.assert_equal(dict(np.load("cifar10_10k.npz")), published)


def test_the_page_shows_the_robust_overfitting():
    table = example("cifar-small-models").set_index(["aug", "extra_data"]).sort_index()
    for aug, extra_data, *cells in shown("cifar-small", "How much"):
        models = table.loc[aug, extra_data].query("method != 'standard'")
        best, last = (part.set_index("run_id") for _, part in models.groupby("checkpoint"))
        lost = best.test_robust_acc - last.test_robust_acc
        ends = stats.ttest_1samp(lost, 0).confidence_interval()
        means = [f"{column.mean():.1f}" for column in (best.gap, last.gap, last.test_robust_acc)]
        assert cells == [*means, interval(lost.mean(), *ends, digits=1)]


def test_the_page_shows_the_ranking():
    table, rows = example("cifar-small-models"), shown("cifar-small", "Which measures")
    names = [row[0] for row in rows]
    total = intervals(analysis.total_tau(table, names))
    partial = intervals(analysis.partial_tau(table, names[1:]))
    robust = table[table.average_ce_pgd <= 1.5]
    paper = pd.read_csv(ROOT / "robustgap/report/sections/kim2023.csv", comment="#", index_col=0)
    published = paper.tau_gap_robust_models.map("{:.2f}".format)
    for name, *cells in rows:
        among_robust = f"{stats.kendalltau(robust[name], robust.gap).statistic:.2f}"
        assert cells == [total[name], partial.get(name, ""), among_robust, published.get(name, "")]


def test_the_page_shows_the_ranking_under_the_audit():
    table = example("cifar-small-audit")
    page = prose("audit")
    measures = analysis.total_tau(table, bootstrap=0).dropna(subset="value").measure
    columns = table[list({*measures, "train_robust_error"})]
    taus = pd.DataFrame(
        {g: columns.corrwith(table[g], method="kendall") for g in ("gap", "gap_audit")}
    )
    baseline, taus = taus.loc["train_robust_error"], taus.drop("train_robust_error")
    pgd, audit = (list(taus[gap].abs().nlargest(5).index) for gap in taus)
    assert pgd == audit and f"`{pgd[0]}` leads, with {taus.gap[pgd[0]]:.2f} for the gap" in page
    assert f"{taus.gap_audit[pgd[0]]:.2f} for the audit's" in page
    assert f"with {baseline.gap:.2f} and {baseline.gap_audit:.2f}" in page
    assert f"more than {(taus.gap - taus.gap_audit).abs().max():.2f}" in page
    assert f"by {(table.test_robust_acc - table.test_audit_acc).mean():.1f} points" in page
    assert f"from {table.gap.mean():.1f} to {table.gap_audit.mean():.1f}" in page


def test_the_page_shows_the_forecasts():
    table = example("cifar-small-trajectories").set_index(["epoch", "run_id"]).sort_index()
    for name, *cells in shown("cifar-small", "What forecasts"):
        for epoch, cell in zip((3, 6, 12, 20), cells, strict=True):
            tau = stats.kendalltau(table.loc[epoch, name], table.loc[30, "gap"]).statistic
            assert cell.startswith(f"{tau:.2f} [")


def test_the_page_shows_the_comparison_at_equal_training_error(tmp_path):
    table = ROOT / "examples/dispersion-cure-trajectories.csv"
    short = "measures=[local_dispersion]", "bootstrap=0", "second_target=null", "baseline=null"
    run("analyze", f"table={table}", *short, cwd=tmp_path)
    [report] = tmp_path.rglob("equal_training_error.md")
    for name, *cells in shown("cifar-small", "Does less dispersion"):
        [line] = re.findall(rf"^\| {name} \|.*", report.read_text(), re.MULTILINE)
        assert " | ".join(cells) in line


def test_the_files_of_wong2020_are_one_whole_run_and_the_docs_show_it():
    (task,) = planned("study=wong2020").tasks
    [model] = example("wong2020-models").itertuples()
    epochs = example("wong2020-trajectories").set_index("epoch")
    history = pd.read_csv(ROOT / "examples/wong2020-history.csv", index_col="epoch")
    assert list(history.index) == list(range(1, task.recipe.epochs + 1))
    assert list(epochs.index) == [0, 3, 6, 9, 12, 15] and set(epochs.run_id) == {model.run_id}
    assert epochs.gap[15] == model.gap
    assert epochs.drop(columns="robust_acc_lost").notna().all(axis=None)
    measures = task.measuring.measures.keys() - {"errors", "attack_check"}
    assert len(measures) == 27 and np.isfinite([getattr(model, name) for name in measures]).all()
    assert f"{model.gap:.2f} ± {model.gap_stderr:.2f} points" in prose("full-size")
    assert f"`study=wong2020` | {100 - model.test_error:.2f} |" in (ROOT / "README.md").read_text()


def test_the_page_shows_what_the_measures_cost():
    costs = pd.read_csv(ROOT / "examples/wong2020-measure-costs.csv", index_col="measure")
    assert list(costs.index) == list(planned("study=wong2020").tasks[0].measuring.measures)
    page = prose("full-size")
    share = costs.seconds / costs.seconds.sum()
    assert f"{costs.seconds.sum() / 60:.0f} minutes and {costs.peak_gb.max():.1f} GB" in page
    assert f"take {share.filter(like='pacbayes').sum():.0%} of that time" in page
    assert f"{share['average_flat']:.0%} and the errors {share['errors']:.0%}" in page


def test_the_committed_model_needs_no_other_setting(test_data, tmp_path):
    file, data = ROOT / "examples/cifar-fast.safetensors", test_data / "cifar10_10k.npz"
    few = "dataset.limit=100", "probe.error_examples=2", "probe.examples=2", "measures=errors"
    given = f"checkpoint={file}", "model=fast_cnn", "dataset=npz", f"dataset.path={data}"
    one_step = "probe.steps=1", "probe.step_size=8/255", "attack_check=false"
    run("measure", *given, *few, *one_step, cwd=tmp_path)
    row = pd.read_csv(tmp_path / "outputs/reports/measured-cifar-fast/table.csv").iloc[0]
    # Three standard errors around the documented 77.8. One step leaves a little more than PGD-50.
    assert 65 < 100 - row["test_error"] < 90 and 35 < row["test_robust_acc"] < 65
    assert file.stat().st_size < 5e6


def test_the_page_shows_the_forecasts_from_the_logs_of_rice_et_al(test_data):
    table = analysis.read_table(test_data / "tables/rice_logs.csv")
    epochs = import_results(table, analysis.AnalysisSettings(), by_epoch=True)
    early = along_training.with_outcome(epochs, "gap")
    rows = shown("rice-logs", "What forecasts")
    for column, epoch in enumerate([9, 19, 39, 79], 1):
        taus = intervals(correlation.total(early.rows(early["epoch"] == epoch)))
        assert {row[0]: row[column] for row in rows}.items() <= taus.items()
