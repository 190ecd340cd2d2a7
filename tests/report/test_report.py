"""The written report: its files, its page in a browser, and its tables in LaTeX."""

import csv
import re
import shutil
import subprocess
from dataclasses import replace
from html import unescape

import numpy as np
import pandas as pd
import pytest
from helpers import skip_or_fail
from scipy.stats import kendalltau

from robustgap.analysis import read_table, write_report
from robustgap.analysis.study_table import Problem, StudyInfo
from robustgap.config.analysis import AnalysisSettings
from robustgap.report.blocks import Column, Figure, Table
from robustgap.report.page import write_sections

# One group, or each worker would write its own report.
pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("report")]

FACTORS = ("model", "method", "steps", "aug", "early_stop")
ODD = ["my_m&50%", "<b>x</b>", "=1+1", "$x_", "[a]\\|~^#{τ}日"]
FAST = AnalysisSettings(bootstrap=100, max_selected=1)
STUDY = StudyInfo(
    FACTORS, 64, "digits", False, "PGD-10 at 0.1", "best on validation data, and last"
)


@pytest.fixture(scope="module")
def report(tmp_path_factory, study_table):
    """One full report, with every figure, awkward names and a study with two runs missing."""
    table = study_table().replace({"aug": {"flip": "</script><i>"}})
    rng = np.random.default_rng(1)
    paper = ["log_prod_of_fro", "estimated_sharpness", "pacbayes_flat_pgd", "gap_autoattack"]
    for name in [*ODD, *paper]:
        table[name] = table.gap + rng.normal(0, 12, len(table))
    table["flat"] = 1.0
    table.loc[6, "noise"], table.loc[7, "noise"] = np.inf, np.nan
    history = pd.DataFrame(
        {"epoch": [1, 2, 3], "train_robust_error": [70, None, 30], "val_robust_error": [70, 50, 60]}
    )
    study = replace(
        STUDY,
        histories=dict.fromkeys(table.run_id, history),
        problems=(
            Problem("abc", "model=wide", "diverged", "loss was <nan> in epoch 3"),
            Problem("def", "model=small", "missing", "never started"),
        ),
        samples={"planted": "517"},
        caveats={"noise": "censored in 12 models"},
    )
    folder = tmp_path_factory.mktemp("report")
    settings = AnalysisSettings(max_selected=2, scatter=("$x_", "planted"))
    return folder, table, write_report(table, folder, settings, name="a & b", study=study)


@pytest.fixture
def no_figures(monkeypatch):
    """Drawing takes most of a report's time, and these tests read only its text."""
    monkeypatch.setattr("robustgap.report.page.render", lambda figure: {"png": b"", "pdf": b""})


def page(folder):
    return unescape((folder / "index.html").read_text(encoding="utf-8"))


def test_the_report_opens_with_the_answer_and_says_what_it_lacks(report):
    folder, table, terminal = report
    tau = f"{kendalltau(table.planted, table.gap)[0]:.2f}"
    assert terminal.splitlines()[2].split()[:2] == ["planted", tau]
    text = page(folder)
    opening = re.search("<p>(.*?)</p>", text)[1]
    assert f"60 models from 30 training runs, planted predicts gap best: τ = {tau} [" in opening
    for shown in (text, terminal):
        assert "60 of 64 models" in shown and "1 diverged and 1 missing" in shown
    for fact in (">517<", "censored in 12", "four seeds", "different experiment"):
        assert fact in text


def test_every_figure_exists_as_pdf_and_png(report):
    names = "ranking scatter robust_models scatter_robust robust_or_not two_targets published"
    names += " regression_errors training_curves norms_by_model sharpness_by_early_stop autoattack"
    figures = report[0] / "figures"
    for name in names.split():
        assert (figures / f"{name}.png").read_bytes().startswith(b"\x89PNG")
        pdf = (figures / f"{name}.pdf").read_bytes()
        assert pdf.startswith(b"%PDF") and b"/Type3" not in pdf


def test_captions_state_n_the_attack_the_checkpoint_rule_and_the_tau_variant(report):
    captions = re.findall("<figcaption>(.*?)</figcaption>", page(report[0]))
    results = [c for c in captions if not re.search("tables/(problems|factors|measures)", c)]
    assert len(results) > 25
    for caption in results:
        assert re.search(r"n = \d+ models", caption)
        if "training_curves" in caption:  # these use the attack that selects the best epoch
            assert "PGD-10 at each run's own eps" in caption
        else:
            assert STUDY.attack in caption and STUDY.checkpoint_rule in caption
        assert "τ" not in caption or "tau-b" in caption


def test_correlations_cover_both_targets_with_and_without_the_condition(report):
    folder, table, _ = report
    stored = read_table(folder / "correlations.csv")
    assert " ".join(stored.columns[:8]) == "measure statistic factor value std n ci_low ci_high"
    robust = table[table.average_ce_pgd <= 1.5]
    for target in ("gap", "test_robust_acc"):
        for condition, rows in (("all", table), ("average_ce_pgd <= 1.5", robust)):
            part = stored[(stored.target == target) & (stored.condition == condition)]
            assert {"total", "psi", "pi"} <= set(part.statistic)
            total = part[part.statistic == "total"].set_index("measure")
            assert total["value"]["=1+1"] == pytest.approx(
                kendalltau(rows["=1+1"], rows[target])[0]
            )
            assert total["n"]["noise"] == len(rows) - 1 and np.isnan(total["value"]["flat"])


def test_published_figures_stand_beside_the_matching_ones(report):
    folder, table, _ = report
    row = pd.read_csv(folder / "tables" / "published.csv", index_col=0).loc["estimated_sharpness"]
    assert list(row.filter(like="published")) == [-0.26, 0.18, 0.88, 0.33]  # tables 10, 8, 12, 15
    robust = table[table.average_ce_pgd <= 1.5]
    assert row["τ gap, here"] == round(kendalltau(robust.estimated_sharpness, robust.gap)[0], 2)


def test_csv_markdown_and_latex_hold_the_same_numbers(report):
    def numbers(text):
        return re.findall(r"-?\d+\.\d\d\b", text.replace("$-$", "-"))

    for name in ("ranking", "pi", "regression", "forward_selection"):
        tables = report[0] / "tables"
        text = {k: (tables / f"{name}.{k}").read_text("utf-8") for k in ("csv", "md", "tex")}
        expected = numbers(text["csv"])
        assert expected == numbers(text["md"].split("\n\n")[0])
        assert expected == numbers(text["tex"].split(r"\toprule")[1]) and len(expected) > 10


def test_no_csv_cell_is_a_formula(report):
    for path in report[0].rglob("*.csv"):
        for row in csv.reader(path.read_text("utf-8").splitlines()):
            for cell in row:
                assert not cell.startswith(tuple("=+-@")) or float(cell) < 0


def test_every_latex_table_compiles_and_keeps_awkward_names(report, tmp_path):
    if not (shutil.which("pdflatex") and shutil.which("pdftotext")):
        skip_or_fail("needs pdflatex with booktabs, and pdftotext")
    tables = [path.read_text("utf-8") for path in sorted((report[0] / "tables").glob("*.tex"))]
    start = r"\documentclass{article}\usepackage{booktabs,graphicx}\begin{document}"
    source = start + "\\clearpage\n".join(tables) + r"\end{document}"
    (tmp_path / "paper.tex").write_text(source, "utf-8")
    command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "paper.tex"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, errors="replace")
    assert result.returncode == 0 and r"Overfull \hbox" not in result.stdout, result.stdout
    text = subprocess.check_output(["pdftotext", "paper.pdf", "-"], cwd=tmp_path, errors="replace")
    assert "m&50%" in text and "<b>x</b>" in text


def test_the_page_sorts_and_plots_in_a_browser_with_no_network(report):
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium:
        skip_or_fail("needs Chromium on the PATH")
    from playwright.sync_api import sync_playwright

    folder, table, _ = report
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu"])
        tab = browser.new_context(offline=True).new_page()
        errors, requests = [], []
        tab.on("pageerror", lambda error: errors.append(error))
        tab.on("request", lambda request: requests.append(request.url))
        tab.goto((folder / "index.html").as_uri())
        assert tab.evaluate("[...document.images].every(image => image.naturalWidth > 0)")

        ranking = tab.locator("#table-ranking")
        assert set(ODD) <= set(ranking.locator("td:first-child").all_inner_texts())
        assert tab.locator("main b").count() == 0
        for descending in (True, False):
            ranking.get_by_role("button", name="total τ").click()
            *cells, last = ranking.locator("td:nth-child(2)").all_inner_texts()
            values = [float(cell.split()[0]) for cell in cells]
            assert values == sorted(values, reverse=descending) and last == "–"
        shades = ranking.locator("td:nth-child(2)").evaluate_all(
            "cells => cells.map(cell => getComputedStyle(cell).backgroundColor)"
        )
        assert shades[0].startswith("rgba(213") and shades[-2].startswith("rgba(0, 114")

        tab.select_option("[data-role=x]", label="<b>x</b>")
        tab.select_option("[data-role=color]", label="aug")
        script = "dots => dots.map(d => ['cx', 'cy', 'fill'].map(key => d.getAttribute(key)))"
        x, y, fill = zip(*tab.locator("circle").evaluate_all(script), strict=True)
        assert np.corrcoef(np.array(x, float), table["<b>x</b>"])[0, 1] == pytest.approx(1)
        assert np.corrcoef(np.array(y, float), table.gap)[0, 1] == pytest.approx(-1)
        assert len(set(fill)) == len(set(zip(fill, table.aug, strict=True))) == 2
        tab.get_by_role("button", name="</script><i>").click()
        assert tab.locator("circle").count() == 30
        tab.select_option("[data-role=x]", label="noise")
        tab.check("[data-role=log]")
        positive = (table.aug == "none") & table.noise.between(0, 1e9)
        assert tab.locator("circle").count() == positive.sum()
        browser.close()
    assert not errors
    assert [url for url in requests if not url.startswith("data:")] == [tab.url]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("rows", [0, 1, 2, 3, 12])
def test_a_study_with_few_rows_says_what_cannot_be_done(tmp_path, study_table, no_figures, rows):
    table = study_table()[:rows] if rows else pd.DataFrame()
    terminal = write_report(table, tmp_path, FAST, measures=["planted", "later"], study=STUDY)
    assert f"{rows} of 64 models" in terminal
    assert ("No measure can be ranked" in terminal) == (rows < 2)
    prose = " ".join(re.findall("<(?:p|td|figcaption)\\b.*?>(.*?)<", page(tmp_path)))
    assert "four seeds" in prose and not re.search(r"\bnan\b", prose)
    assert ("uncertainty is unknown" in prose) == (rows in (2, 3))
    assert len(read_table(tmp_path / "table.csv")) == rows


# matplotlib leaves its font files for the garbage collector to close.
@pytest.mark.filterwarnings("error", "ignore::ResourceWarning")
def test_figures_survive_two_models(tmp_path, study_table):
    table = study_table()[2:4].assign(log_prod_of_fro=np.inf, gap_autoattack=1.0)
    write_report(table, tmp_path, replace(FAST, second_target=None), study=STUDY)
    assert {"ranking", "scatter"} <= {path.stem for path in tmp_path.glob("figures/*.png")}


def test_a_table_csv_with_unusual_factors_gives_the_same_statistics_again(
    tmp_path, study_table, no_figures
):
    table = study_table().rename(columns={"aug": "weight_decay"})
    table["weight_decay"] = (table.weight_decay == "none") * 5e-4
    table["eps"] = table.pop("model").map({"small": 0.01, "medium": 0.02, "wide": 0.03})
    study = replace(STUDY, factors=("method", "steps", "eps", "weight_decay", "early_stop"))
    write_report(table, tmp_path / "a", FAST, study=study)
    write_report(read_table(tmp_path / "a" / "table.csv"), tmp_path / "b", FAST)
    for name in ("table.csv", "correlations.csv"):
        assert (tmp_path / "a" / name).read_bytes() == (tmp_path / "b" / name).read_bytes()

    source = tmp_path / "b" / "table.csv"
    write_report(read_table(source), source.parent, replace(FAST, where="method == at"))
    assert len(read_table(source)) == 60  # a filtered report does not overwrite its input


def test_a_new_report_removes_its_own_stale_files_and_no_others(tmp_path):
    def table(name):
        return Table(name, "", [Column("τ", [-0.001, np.nan], 2)])

    figure = Figure("old", "", lambda canvas: canvas.subplots(), (1, 1))
    write_sections(tmp_path, "", {"": [table("old"), figure]})
    (tmp_path / "tables" / "mine.csv").write_text("keep")
    write_sections(tmp_path, "", {"": [table("new")]})
    left = sorted(path.name for path in tmp_path.glob("*/*"))
    assert left == ["mine.csv", "new.csv", "new.md", "new.tex"]
    assert "| 0.00 |\n| – |" in (tmp_path / "tables" / "new.md").read_text("utf-8")


def test_captions_follow_a_filter_and_a_part_of_the_grid_says_so(tmp_path, study_table, no_figures):
    table = study_table().assign(path_norm=lambda rows: rows.planted)
    study = replace(STUDY, paper_grid=True, expected_models=len(table))
    write_report(table, tmp_path, replace(FAST, where="early_stop == off"), study=study)
    page = unescape((tmp_path / "index.html").read_text())
    assert "where early_stop == off. Attack" in page and STUDY.checkpoint_rule not in page
    assert "of its 1,344 settings" in page


def test_each_flag_of_a_table_is_counted_by_run(tmp_path, study_table, no_figures):
    table = study_table()
    first, second = table.run_id.unique()[:2]
    table["flags"] = table.run_id.map({first: "chance zero_gradients", second: "zero_gradients"})
    terminal = write_report(table, tmp_path, FAST)
    assert "1 at chance level and 2 with zero input gradients" in terminal
