"""The comparison of configurations over seeds, and the table for a paper."""

import csv
import re
import shutil
import subprocess

import numpy as np
import pandas as pd
import pytest
from helpers import ROOT, TINY, refused, run, skip_or_fail
from scipy import stats

import robustgap
from robustgap.analysis.stats.comparison_statistics import paired_differences
from robustgap.analysis.stats.correlation import comparable
from robustgap.config.analysis import AnalysisSettings
from robustgap.errors import Refusal
from robustgap.external.table_import import import_results
from robustgap.report import write_report, write_study_report
from robustgap.report.findings import Findings
from robustgap.report.sections import comparison
from robustgap.results.results_table import Unsupported
from robustgap.results.study_table import StudyInfo
from robustgap.scheduling.run_status import run_statuses
from robustgap.store.studies import load_plan

LUCK = [0, 7, 10]  # of each seed. It is far larger than any difference, so only pairs can see one.


def frame(*configurations, seeds=3):
    """A configuration has its levels, and may have a `gain` by seed and a validation accuracy."""
    rows = []
    for at, levels in enumerate(map(dict, configurations)):
        gain, validation = np.broadcast_to(levels.pop("gain", 0), 3), levels.pop("val", 50)
        for seed in range(seeds):
            for checkpoint, lost in ("best", 0), ("last", 4):
                error = 42 - LUCK[seed] - gain[seed] + lost
                rows.append(
                    {"run_id": f"{at}-{seed}", "checkpoint": checkpoint, "seed": seed}
                    | {"early_stop": "off" if lost else "on", "attack": "PGD-10"}
                    | {"test_size": 1000, "test_error": 20 + at}
                    | {"test_robust_error": error, "gap": error - 10, "norm_x": seed + at}
                    | {"val_robust_acc": validation, **levels}
                )
    return pd.DataFrame(rows)


def findings(table, factors=("method", "method.beta", "aug"), **settings):
    factors = [factor for factor in (*factors, "early_stop") if factor in table]
    return Findings(import_results(table, AnalysisSettings(**settings), ["norm_x"], factors), None)


def tabulated(table, *factors, **settings):
    *_, block = comparison.table(findings(table, *factors, **settings))
    return {column.title: column for column in block.columns}, block.latex


def answer(table, *factors, **settings):
    return " ".join(comparison.answer(findings(table, *factors, **settings)))


THREE = (
    {"method": "at"},
    {"method": "trades", "method.beta": 6, "gain": [2.0, 2.2, 2.7], "val": 52},
    {"method": "trades", "method.beta": 10, "gain": [2.8, 1.9, 2.8], "val": 51},
)


def test_a_row_has_the_mean_and_the_sample_deviation_of_its_seeds():
    columns, _ = tabulated(frame(*THREE))
    assert list(columns["method.beta"].values) == ["n/a", "6", "10"]
    assert columns["clean (last)"].values == [80, 79, 78]
    # The accuracies 58, 65 and 68 have squared deviations that add up to 158 / 3.
    assert columns["robust (best)"].values[0] == pytest.approx(191 / 3)
    assert columns["robust (best)"].std[0] == pytest.approx((158 / 3 / 2) ** 0.5)


def test_paired_differences_agree_with_scipy_on_the_seeds_that_both_have():
    rng = np.random.default_rng(0)
    values = pd.DataFrame(rng.normal(size=(30, 6))).mask(rng.random((30, 6)) < 0.35)
    others = (np.arange(30) + rng.integers(1, 30, 30)) % 30
    found = paired_differences(values.stack(), others)
    for at, other in enumerate(others):
        ours, theirs = values.iloc[[at, other]].dropna(axis=1).to_numpy()
        expected = stats.ttest_rel(ours, theirs).confidence_interval() if len(ours) > 1 else None
        interval = found.loc[at, ["ci_low", "ci_high"]]
        assert list(interval) == pytest.approx(list(expected or [np.nan] * 2), nan_ok=True)
        assert found.n[at] == len(ours)
    assert {1, 2, 3} <= set(found.n)


def test_the_best_value_is_bold_and_so_is_one_within_the_noise():
    columns, latex = tabulated(frame(*THREE))
    assert columns["robust (best)"].bold == columns["gap (last)"].bold == [False, True, True]
    assert columns["clean (best)"].bold == [True, False, False]
    low, high = stats.ttest_1samp(THREE[1]["gain"], 0).confidence_interval()
    assert rf"\rgcell{{+2.30}}{{{{}}[{low:.2f}, {high:.2f}]}}" in latex
    assert latex.count(r"\textbf") == 10 and latex.count(r"\begin{table") == 1
    assert latex.count(r"\underline{") == 6 and r"\underline{\textbf{\boldmath 66.17}}" in latex


def test_one_seed_has_no_interval_and_only_equal_values_tie():
    rows = [{"method": name, "gain": gain} for name, gain in zip("abc", [0, 1, 1.001], strict=True)]
    columns, latex = tabulated(frame(*rows, seeds=1))
    assert columns["robust (best)"].bold == [False, True, True]
    assert "1 seed." in latex and "interval" not in latex and "+1.00" in latex
    with pytest.raises(Unsupported, match="several seeds"):
        tabulated(frame(rows[0], seeds=1))


def test_the_winner_is_picked_on_validation_images_and_judged_on_test_images():
    text = answer(frame(*THREE))  # beta=10 has the higher test accuracy
    assert text.startswith("trades, beta=6 leads, but is no clear winner.")
    assert "0.20 points below the runner-up, trades, beta=10" in text and "within the" in text
    assert "2.30 points above the reference, at (95% interval 1.40 to 3.20" in text
    assert answer(frame(*THREE[:2])).startswith("trades, beta=6 wins.")
    assert "No winner is picked" in answer(frame(*THREE).drop(columns="val_robust_acc"))


def test_the_table_does_not_depend_on_the_order_of_rows():
    table = frame({"method": "aaa", "gain": 1}, *THREE)
    latex = tabulated(table)[1]
    for seed in range(3):
        assert tabulated(table.sample(frac=1, random_state=seed))[1] == latex
    assert "minus that of at, paired" in latex


def test_each_row_is_compared_with_the_reference_that_shares_its_other_levels():
    gains = {("at", "flip"): 5, ("at", "none"): 0, ("mart", "flip"): 6, ("mart", "none"): 3}
    table = frame(*({"method": m, "aug": aug, "gain": gain} for (m, aug), gain in gains.items()))
    expected = {
        None: [5, np.nan, 6, 3],
        "method == at": [np.nan, np.nan, 1, 3],
        "method == mart and aug == flip": [-1, -6, np.nan, -3],
    }
    for reference, differences in expected.items():
        found = tabulated(table, reference=reference)[0]["difference (last)"].values
        assert found == pytest.approx(differences, nan_ok=True)
    mistakes = {
        "method == mrat": "reference: no row has method 'mrat'. Did you mean 'mart'",
        "method == at and method == mart": "No configuration matches",
        "seed == 0": "reference: The table has no column 'seed'",
        "method ==": "Cannot read reference=",
    }
    for reference, message in mistakes.items():
        with pytest.raises(Refusal, match=message):
            tabulated(table, reference=reference)


def test_accuracies_under_different_attacks_are_not_compared():
    rows = [("at", 0.1, 20), ("at", 0.3, 0), ("mart", 0.1, 19), ("mart", 0.3, 2)]
    table = frame(*({"method": m, "eps": e, "gain": g, "val": 40 + g} for m, e, g in rows))
    columns, _ = tabulated(table, ["method", "eps"])
    assert columns["robust (best)"].bold == [True, False, False, True]
    assert columns["difference (best)"].values[2:] == [-1, 2]
    assert "With eps 0.3: mart, eps=0.3 wins" in answer(table, ["method", "eps"])


def test_the_strongest_attack_that_all_models_have_decides_the_difference():
    table = frame(*THREE[:2]).assign(test_autoattack_error=[50] * 6 + [70] * 6)
    columns, latex = tabulated(table)
    assert columns["difference (best)"].values[1] == -20 and r"$\Delta$ AutoAttack" in latex
    table.loc[0, "test_autoattack_error"] = np.nan
    columns, latex = tabulated(table)
    assert columns["difference (best)"].values[1] == pytest.approx(2.3)
    assert columns["AutoAttack (best)"].n == [2, 3] and "Only 11 of 12 models" in latex


def test_an_audit_outranks_autoattack_and_failed_checks_are_marked():
    table = frame(*THREE[:2]).assign(test_autoattack_error=50, test_audit_acc=[45] * 6 + [5] * 6)
    table["flags"] = ["outdated"] * 6 + ["attack_failed"] * 2 + [""] * 4
    rows = import_results(table, AnalysisSettings(), ["test_audit_acc"], ["method", "early_stop"])
    (block,) = comparison.table(Findings(rows, None))
    assert r"$\Delta$ Audit" in block.latex and r"\rgcell{$-$40.00}" in block.latex
    assert r"at\textsuperscript{$\P$3}" in block.latex and r"superscript{$\S$1}" in block.latex


def test_fractions_give_the_same_numbers_as_percent():
    table = frame(*THREE).drop(columns=["run_id", "test_size"])
    shares = ["test_error", "test_robust_error", "gap"]
    columns, expected = tabulated(table.assign(**table[shares] / 100))[0], tabulated(table)[0]
    for title in "clean (best)", "robust (last)", "gap (best)":
        assert columns[title].values == pytest.approx(expected[title].values)


def test_a_run_at_chance_is_marked_and_wins_neither_the_gap_nor_a_tie():
    table = frame(*THREE[:2]).assign(flags="")
    table.loc[:1, ["flags", "test_error", "test_robust_error", "gap"]] = "chance", 90, 90, -60
    columns, latex = tabulated(table)
    assert columns["gap (last)"].bold == columns["robust (last)"].bold == [False, True]
    assert r"at\textsuperscript{$\ddagger$1}" in latex and "chance level (1 of 6 in all" in latex


@pytest.fixture(scope="module")
def awkward_tables():
    names = ["my_m&50%", r"\input{x}$^#~", "[3]", "<b>é中", "w" * 70, "a, b --c"]
    stronger = {"test_autoattack_error": 61.25, "flags": "chance attack_failed"}
    few = frame(*({"method": name, "gain": [at, -at, 1]} for at, name in enumerate(names)))
    many = frame(*({"method": "at", "aug": f"crop_{at}", "val": at} for at in range(60)))
    reference = f"method == {'w' * 70} or method == 'my_m&50%'"
    return [
        tabulated(few.assign(**stronger), reference=reference)[1],
        tabulated(many.assign(**stronger))[1],
        tabulated(frame(*THREE).drop(columns="checkpoint")[::2])[1],
    ]


@pytest.mark.parametrize("layout", ["onecolumn", "twocolumn"])
def test_the_table_compiles_and_fits_the_page(layout, awkward_tables, tmp_path):
    if not (shutil.which("pdflatex") and shutil.which("pdftotext")):
        skip_or_fail("needs pdflatex with booktabs, and pdftotext")
    start = (
        rf"\documentclass[{layout}]" + r"{article}\usepackage{booktabs,graphicx}\begin{document}"
    )
    source = start + "\\clearpage\n".join(awkward_tables) + r"\end{document}"
    (tmp_path / "paper.tex").write_text(source, "utf-8")
    command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "paper.tex"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, errors="replace")
    assert result.returncode == 0 and not re.search("Overfull|too large", result.stdout)
    text = subprocess.check_output(["pdftotext", "paper.pdf", "-"], cwd=tmp_path, errors="replace")
    assert "m&50%" in text and "input{x}$" in text and text.count("Table ") == 3
    # Of too many rows, those with the best validation accuracy stay, and the reference.
    assert "40 of 60" in " ".join(text.split())
    assert sorted({int(n) for n in re.findall(r"crop.(\d+)", text)}) == [0, *range(21, 60)]


@pytest.mark.slow
def test_a_study_counts_its_diverged_runs_and_says_how_the_table_was_made(tmp_path):
    grid = ["grid.lr=[0.05,1e12]", "grid.seed=[0,1]", "grid.early_stop=[on,off]"]
    args = ["name=tuning", *TINY, *grid, "cluster.workers=1", "bootstrap=0"]
    said = refused("study", *args, "reference=lr == 0.5", cwd=tmp_path)
    assert "The report would fail" in said and not (tmp_path / "outputs/runs").exists()
    run("study", *args, "reference=lr == 0.05", cwd=tmp_path)
    latex = (tmp_path / "outputs/reports/tuning/tables/comparison.tex").read_text()
    assert r"\textsuperscript{$\dagger$2} & -- &" in latex and "diverged (2 of 4 in all" in latex
    notes = "Epochs: 3.", "32 test, 96 training", "PGD-10, L-inf eps 0.15", "over 2 seeds", "commit"
    assert all(note in latex for note in (*notes, f"robustgap {robustgap.__version__}"))
    assert "robustgap study name=tuning dataset=digits" in latex and "reference=lr == 0.05" in latex
    assert "cluster.workers" not in latex and "device=" not in latex


def test_the_table_of_an_earlier_release_names_the_version_that_trained_it(tmp_path, no_figures):
    out = shutil.copytree(ROOT / "tests/release2/outputs", tmp_path / "outputs")
    plan = load_plan(out, "along")
    write_study_report(plan, out, run_statuses(plan.tasks, out), AnalysisSettings(bootstrap=0))
    latex = (out / "reports/along/tables/comparison.tex").read_text()
    assert (
        "Trained with robustgap 0.1.0, commit b0ef163" in latex
        and "robustgap analyze name=along" in latex
    )


def test_a_run_without_a_nested_factor_is_compared_with_each_of_its_levels():
    models = findings(frame(*THREE).query("checkpoint == 'last'")).rows
    assert set(comparable(models, "method.beta")["method"]) == {"trades"}
    pairs = comparable(models, "method").groupby(["method.beta", "seed"])["method"].agg(sorted)
    assert pairs.tolist() == [["at", "trades"]] * 6


def test_a_study_with_seeds_reports_the_comparison(study_table, tmp_path):
    table = study_table(seeds=3).query("model == 'small' and aug == 'none' and steps == 1")
    table = table.query("method == 'at'").assign(test_error=10.0)
    history = pd.DataFrame({"epoch": [1, 2], "val_robust_error": [60, 50], "train_seconds": 90})
    histories, best = dict.fromkeys(table.run_id, history), dict.fromkeys(table.run_id, 2)
    study = StudyInfo(("method", "early_stop"), 6, histories=histories, best_epochs=best)
    write_report(table, tmp_path, AnalysisSettings(bootstrap=0), measures=["planted"], study=study)
    (row,) = csv.DictReader((tmp_path / "tables/comparison.csv").read_text().splitlines())
    for suffix, how in ("", "mean"), (" std", "std"):
        expected = table.query("checkpoint == 'last'")["test_robust_acc"].agg(how)
        assert float(row[f"robust (last){suffix}"]) == pytest.approx(expected, abs=0.0051)
    assert (row["time (min)"], row["seeds"]) == ("3.0", "3")
    assert r"\pm" in (tmp_path / "tables/comparison.tex").read_text()
    assert (tmp_path / "figures/comparison_curves.pdf").exists()
