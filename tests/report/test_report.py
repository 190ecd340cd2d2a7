"""The written report: its files, its page in a browser, and its tables in LaTeX."""

import csv
import io
import re
import shutil
import subprocess
from dataclasses import replace
from html import unescape

import numpy as np
import pandas as pd
import pytest
from browser_checks import PHONE, cut_off, download
from helpers import skip_or_fail
from scipy.stats import kendalltau

from robustgap.analysis import read_table, write_report
from robustgap.config.analysis import AnalysisSettings
from robustgap.external.table_import import import_results
from robustgap.report.blocks import Column, Figure, Table
from robustgap.report.findings import Findings
from robustgap.report.page import write_page
from robustgap.report.sections.summary import headline
from robustgap.results.study_table import Problem, StudyInfo

# One group, or each worker would write its own report.
pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("report")]

FACTORS = ("model", "method", "steps", "aug", "early_stop")
ODD = ["my_m&50%", "<b>x</b>", "=1+1", "$x_", "[a]\\|~^#{τ}日"]
FAST = AnalysisSettings(bootstrap=100, max_selected=1)
PLAIN = replace(FAST, bootstrap=0, second_target=None, baseline=None)  # the shortest report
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
    table.loc[9, "flags"] = "zero_gradients"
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
        descriptions={"planted": "Planted <on> purpose."},
        caveats={"noise": "censored in 12 models"},
    )
    folder = tmp_path_factory.mktemp("report")
    settings = AnalysisSettings(bootstrap=200, max_selected=2, scatter=("$x_", "planted"))
    return folder, table, write_report(table, folder, settings, name="a & b", study=study)


def page(folder):
    return unescape((folder / "index.html").read_text(encoding="utf-8"))


def test_the_report_opens_with_the_answer_and_says_what_it_lacks(report):
    folder, table, terminal = report
    tau = f"{kendalltau(table.planted, table.gap)[0]:.2f}"
    assert terminal.splitlines()[2].split()[:2] == ["planted", tau]
    text = page(folder)
    opening = re.search("<p>(.*?)</p>", text)[1]
    assert f"training runs, of all measures, planted predicts gap best: τ = {tau} [" in opening
    for shown in (text, terminal):
        assert "60 of 64 models" in shown and "1 diverged, 1 missing and 1 with zero" in shown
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
    results = [
        c
        for c in captions
        if not re.search("tables/(problems|factors|measures|left_out|overfitting)|run.csv", c)
    ]
    assert len(results) > 25
    for caption in results:
        assert re.search(r"n = \d+ models", caption)
        if "training_curves" in caption:  # these use the attack that selects the best epoch
            assert "each run's own validation attack" in caption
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
        body = " ".join(re.findall(r"\\toprule(.*?)\\bottomrule", text["tex"], re.DOTALL))
        assert sorted(expected) == sorted(numbers(body)) and len(expected) > 10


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
    scales = re.findall(r"\\ifdim([\d.]+)\\width>", source)
    assert len(scales) > len(tables) and min(map(float, scales)) * 9 >= 7  # some are split


@pytest.fixture
def tab(open_page, report, request):
    return open_page(report[0], **getattr(request, "param", {}))


def test_the_ranking_sorts_by_absolute_tau_and_can_show_one_level(tab, report):
    ranking = tab.locator("#table-ranking")
    names = set(ranking.locator("td:first-child").all_inner_texts())
    assert {*ODD, "train_robust_error (baseline)"} <= names and not tab.locator("main b").count()
    for descending in (True, False):
        ranking.get_by_role("button", name="total τ").click()
        *cells, last = ranking.locator("td:nth-child(2)").all_inner_texts()
        values = [abs(float(cell.split()[0])) for cell in cells]
        assert values == sorted(values, reverse=descending) and last == "–"


def test_the_ranking_within_a_level_has_its_baseline_and_its_own_files(tab, report):
    folder, table, _ = report
    tab.select_option("[data-role=pick]", "method=trades")
    shown, trades = tab.locator(".choice figure:visible"), table[table.method == "trades"]
    rows = dict(row.split("\t")[:2] for row in shown.locator("tbody tr").all_inner_texts())
    (link,) = shown.get_by_role("link", name="CSV").all()
    stored = read_table(folder / link.get_attribute("href"), footnotes=False).set_index("measure")
    assert list(stored.index) == list(rows) and stored["n"].max() == len(trades)
    for name in "planted", "train_robust_error (baseline)":
        tau = kendalltau(trades[name.split()[0]], trades.gap)[0]
        assert rows[name].startswith(f"{tau:.2f} [") and stored["τ"][name] == round(tau, 2)


def test_a_sorted_table_is_downloaded_in_that_order(tab):
    table = tab.locator("#table-psi")  # LaTeX splits its columns into several floats
    table.get_by_role("button", name="measure").click()
    names = table.locator("td:first-child").all_inner_texts()
    plain = [name for name in names if name in ("planted", "noise", "flat")]
    assert plain == ["flat", "noise", "planted"]
    for kind in "CSV", "Markdown", "LaTeX":
        found = re.findall(r"^\W*(planted|noise|flat)\b", download(table, kind), re.MULTILINE)
        assert found and found == plain * (len(found) // 3), kind


def test_the_scatter_plot_keeps_its_filter_and_says_what_it_shows(tab, report):
    table, status = report[1], tab.locator(".status")
    tab.select_option("[data-role=x]", label="<b>x</b>")
    tab.select_option("[data-role=color]", label="aug")
    script = "dots => dots.map(d => ['cx', 'cy', 'fill'].map(key => d.getAttribute(key)))"
    x, y, fill = zip(*tab.locator(".explorer circle").evaluate_all(script), strict=True)
    assert np.corrcoef(np.array(x, float), table["<b>x</b>"])[0, 1] == pytest.approx(1)
    assert np.corrcoef(np.array(y, float), table.gap)[0, 1] == pytest.approx(-1)
    assert len(set(fill)) == len(set(zip(fill, table.aug, strict=True))) == 2
    tab.get_by_role("button", name="</script><i>").click()
    tab.select_option("[data-role=color]", label="model")
    tab.locator(".legend").get_by_role("button", name="wide").click()
    kept = table[(table.aug == "none") & (table.model != "wide")]
    tab.goto("data:text/plain,elsewhere")
    tab.go_back()
    assert tab.locator(".explorer circle").count() == len(kept) == 20
    assert tab.locator(".legend [aria-pressed=false]").all_inner_texts() == ["wide"]
    assert tab.locator("[data-role=color]").input_value() == "model"
    assert f"τ = {kendalltau(kept['<b>x</b>'], kept.gap)[0]:.2f}" in status.inner_text()
    tab.select_option("[data-role=x]", label="=1+1")
    saved = pd.read_csv(io.StringIO(download(tab.locator(".explorer"))), dtype={"run": str})
    assert list(saved.run) == list(kept.run_id) and np.allclose(saved["'=1+1"], kept["=1+1"])
    tab.select_option("[data-role=x]", label="noise")
    tab.check("[data-role=log]")
    assert tab.locator(".explorer circle").count() == kept.noise.between(0, 1e9).sum()
    assert f"0 or negative: {(kept.noise <= 0).sum()}." in status.inner_text()


def test_the_pages_own_tau_handles_ties(open_page, tmp_path):
    write_page(tmp_path, "", {}, {})
    tab = open_page(tmp_path)
    x, y = np.random.default_rng(0).integers(6, size=(2, 200)).tolist()
    a, b = tab.evaluate("([x, y]) => [...'ab'].map((v) => kendallTau(x, y, v))", [x, y])
    net = (np.sign(np.subtract.outer(x, x)) * np.sign(np.subtract.outer(y, y))).sum()
    assert (a, b) == pytest.approx((net / (200 * 199), kendalltau(x, y)[0]))


def test_a_point_names_its_run_and_a_table_lists_the_models(tab, report):
    table, selected = report[1], tab.locator(".selected")
    tab.locator(".explorer circle").nth(4).click(force=True)
    assert f"{table.run_id[4]} checkpoint=best model=small" in selected.inner_text()
    assert f"{table.run_id[4]} checkpoint=last" in selected.inner_text()
    tab.locator("#models summary").click()
    tab.locator("#models").get_by_role("button", name="gap").click()
    gaps = tab.locator("#models td:last-child").all_inner_texts()
    assert list(map(float, gaps)) == sorted(table.gap, reverse=True)


def test_the_keyboard_reaches_each_extreme_and_the_outlier(tab, report):
    table, selected = report[1], tab.locator(".selected")
    tab.select_option("[data-role=x]", label="planted")
    by_x, by_y = table.sort_values("planted").index, table.sort_values("gap").index
    # The squared Mahalanobis distance. Its largest is off the trend, and at no end of an axis.
    centred = table[["planted", "gap"]] - table[["planted", "gap"]].mean()
    far = ((centred @ np.linalg.inv(centred.cov())).to_numpy() * centred.to_numpy()).sum(axis=1)
    assert far.argmax() not in (by_x[0], by_x[-1], by_y[0], by_y[-1])
    keys = {"End": by_x[-1], "ArrowLeft": by_x[-2], "Home": by_x[0], "ArrowRight": by_x[1]}
    keys |= {"PageUp": by_y[-1], "ArrowDown": by_y[-2], "PageDown": by_y[0], "ArrowUp": by_y[1]}
    tab.locator(".explorer svg").focus()
    for key, row in (keys | {"Tab Enter": far.argmax()}).items():
        for one in key.split():
            tab.keyboard.press(one)
        name = f"{table.run_id[row]} checkpoint={table.checkpoint[row]}"
        assert selected.inner_text().startswith(name), key


def test_a_flagged_run_shows_both_of_its_checkpoints_and_leads_to_its_curves(tab, report):
    table = report[1]
    rows = tab.locator("#table-problems tr", has_text="zero_gradients").all_inner_texts()
    best, last = table.test_robust_error[8:10]
    assert len(rows) == 1 and "early_stop" not in rows[0]
    assert (
        f"best, not affected: test_robust_error {best:.1f}; last: test_robust_error {last:.1f}"
        in rows[0]
    )
    tab.locator("#table-problems").get_by_role("button", name=report[1].run_id[8]).click()
    viewer = tab.locator(".run-curves")
    assert viewer.locator("[data-role=run]").input_value().startswith(report[1].run_id[8])
    assert download(viewer).replace(report[1].run_id[8], "id").split() == [
        "run_id,epoch,train_robust_error,val_robust_error",
        *("id,1,70,70", "id,2,,50", "id,3,30,60"),
    ]


def test_terms_are_one_click_away_and_every_link_leads_to_a_file(tab, report):
    links = tab.locator("a:not([href^='#'])").evaluate_all(
        "a => a.map(a => a.getAttribute('href'))"
    )
    written = {str(path.relative_to(report[0])) for path in report[0].rglob("[!.]*.*")}
    assert set(links) == written - {"index.html"}
    for term, words in ("censored", "end of its range"), ("planted", "Planted <on> purpose"):
        tab.locator("a.term", has_text=term).first.click()
        assert words in tab.locator("dt:target + dd").inner_text()
    assert {"gap", "τ", "ψ", "π", *ODD} <= set(tab.locator("a.term").all_text_contents())


def test_nothing_is_cut_off_on_a_desktop(tab):
    assert cut_off(tab) == []


@pytest.mark.parametrize("tab", [PHONE], indirect=True)
def test_the_page_is_readable_on_a_dark_phone(tab):
    tab.select_option("[data-role=pick]", "method=trades")
    assert cut_off(tab) == []
    assert tab.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(26, 26, 26)"
    assert tab.locator("svg text").first.bounding_box()["height"] >= 12
    figure = tab.locator("#figure-scatter img")
    figure.tap()
    assert figure.bounding_box()["width"] > 800
    tab.locator(".explorer circle").first.tap(force=True)
    assert "checkpoint=" in tab.locator(".selected").inner_text()


@pytest.mark.parametrize(
    "noise, expected",
    [
        ((1, 1.05, 20), ["no single measure leads", "ties with", "beat the baseline"]),
        ((1, 8, 20), ["first predicts gap best", "first and second beat the baseline"]),
        ((8, 30, 0.5), ["No measure beats the baseline", "The baseline beats every measure"]),
    ],
)
def test_the_headline_names_ties_and_the_baseline(study_table, noise, expected):
    table, rng = study_table(seeds=3), np.random.default_rng(0)
    for name, size in zip(("first", "second", "train_robust_error"), noise, strict=True):
        table[name] = -table.gap + rng.normal(0, size, len(table))
    text = headline(Findings(import_results(table, FAST, ["first", "second"]), None))
    assert all(words in text for words in expected), text


def test_a_table_reports_censoring_and_the_models_that_it_left_out(
    tmp_path, study_table, no_figures
):
    table = study_table().assign(pacbayes_flat_pgd=[0.5] * 7 + [1e5] * 2 + [3.0] * 51)
    table.loc[[0, 1], "gap"] = np.nan
    assert "Problems affect 1 run: 1 left out" in write_report(table, tmp_path, PLAIN)
    assert "censored in 7 of 58 models" in page(tmp_path)
    assert "000e5" in (problems := (tmp_path / "tables/problems.csv").read_text())
    assert "no value of gap (best: test_robust_error" in problems


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("rows", [0, 1, 6, 12])
def test_a_study_with_few_rows_says_what_cannot_be_done(tmp_path, study_table, no_figures, rows):
    table = study_table()[:rows] if rows else pd.DataFrame()
    terminal = write_report(table, tmp_path, FAST, measures=["planted", "later"], study=STUDY)
    assert f"{rows} of 64 models" in terminal
    assert ("No measure can be ranked" in terminal) == (rows < 12)
    prose = " ".join(re.findall("<(?:p|td|figcaption)\\b.*?>(.*?)<", page(tmp_path)))
    assert not re.search(r"\bnan\b", prose) and ("τ = " in prose) == (rows == 12)
    assert len(read_table(tmp_path / "table.csv")) == rows
    assert (tmp_path / "tables/ranking.csv").exists() == (rows == 12)
    if rows in (1, 6):
        shown = pd.read_csv(tmp_path / "tables/models.csv", index_col=0)
        assert list(map(float, shown.loc["planted"])) == pytest.approx(
            list(table.planted), rel=1e-3
        )


# matplotlib leaves its font files for the garbage collector to close.
@pytest.mark.filterwarnings("error", "ignore::ResourceWarning")
def test_figures_survive_two_models(tmp_path, study_table):
    table = study_table()[2:4].assign(log_prod_of_fro=np.inf, gap_autoattack=1.0)
    write_report(table, tmp_path, replace(FAST, second_target=None))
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
    write_report(read_table(source), source.parent, replace(PLAIN, where="method == at"))
    assert len(read_table(source)) == 60  # a filtered report does not overwrite its input


def test_a_new_report_removes_its_own_stale_files_and_no_others(tmp_path):
    def table(name):
        return Table(name, "", [Column("τ", [-0.001, np.nan], 2)])

    figure = Figure("old", "", lambda canvas: canvas.subplots(), (1, 1))
    write_page(tmp_path, "", {"": [table("old"), figure]}, {})
    (tmp_path / "tables" / "mine.csv").write_text("keep")
    write_page(tmp_path, "", {"": [table("new")]}, {})
    left = sorted(path.name for path in tmp_path.glob("*/*"))
    assert left == ["mine.csv", "new.csv", "new.md", "new.tex"]
    assert "| 0.00 |\n| – |" in (tmp_path / "tables" / "new.md").read_text("utf-8")


def test_a_figure_says_which_letters_its_font_lacks(tmp_path, capsys, recwarn):
    def figure(name, text):
        return Figure(name, name, lambda canvas: canvas.text(0, 0, text), (1, 1))

    figures = [figure("known", "τ Ошибка ő"), figure("first", "誤差"), figure("second", "差 x")]
    write_page(tmp_path, "", {"": figures}, {})
    captions = re.findall("<figcaption>(.*?)<", page(tmp_path))
    named = [re.findall("lacks the letters (.*?),", caption) for caption in captions]
    assert named == [[], ["差 and 誤"], ["差"]]
    (warning,) = capsys.readouterr().err.splitlines()
    assert "差 and 誤" in warning and not [w for w in recwarn if "Glyph" in str(w.message)]


def test_captions_follow_a_filter_and_a_part_of_the_grid_says_so(tmp_path, study_table, no_figures):
    table = study_table().assign(path_norm=lambda rows: rows.planted)
    study = replace(STUDY, paper_grid=True, expected_models=len(table))
    write_report(table, tmp_path, replace(PLAIN, where="early_stop == off"), study=study)
    page = unescape((tmp_path / "index.html").read_text())
    assert "where early_stop == off. Attack" in page and STUDY.checkpoint_rule not in page
    assert "of its 1,344 settings" in page


def test_each_flag_of_a_table_is_counted_by_run(tmp_path, study_table, no_figures):
    table = study_table()[:6]
    first, second = table.run_id.unique()[:2]
    table["flags"] = table.run_id.map({first: "chance zero_gradients", second: "zero_gradients"})
    terminal = write_report(table, tmp_path, PLAIN)
    assert "1 at chance level and 2 with zero input gradients" in terminal
