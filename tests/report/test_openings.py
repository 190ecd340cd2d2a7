"""Which question a report opens with, and the pages of real trajectories in a browser."""

import io
import re
from dataclasses import replace
from functools import partial
from html import unescape
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest
from browser_checks import PHONE, cut_off, download
from helpers import ROOT, TINY
from helpers import run as run_command
from matplotlib.colors import to_hex
from scipy.stats import kendalltau

import robustgap.report
from robustgap.analysis import AnalysisSettings, write_report
from robustgap.errors import Refusal
from robustgap.external.table_import import import_results
from robustgap.report import layout, plots
from robustgap.report.findings import Findings
from robustgap.report.sections import equal_error, overfitting, run_curves, summary, trajectories
from robustgap.results.results_table import Unsupported

pytestmark = pytest.mark.xdist_group("openings")
SETTINGS = AnalysisSettings(second_target=None, max_selected=1)
CURE = pd.read_csv(ROOT / "examples/dispersion-cure-trajectories.csv")
CIFAR = pd.read_csv(ROOT / "examples/cifar-small-trajectories.csv")


def findings_of(table, measures=None, **settings):
    rows = import_results(table, AnalysisSettings(**settings), measures, by_epoch=True)
    return Findings(robustgap.report._last_epochs(rows), None, rows if rows.by_epoch else None)


def log(peaks, losses, epochs=20):
    """Each run's accuracy rises to 50% at its peak, and falls by its loss until the end."""
    epoch, runs = np.arange(1, epochs + 1), []
    for run, (peak, loss) in enumerate(zip(peaks, losses, strict=True)):
        accuracy = np.interp(epoch, [0, peak, epochs], [10, 50, 50 - loss])
        # From epoch 5 on, the gap orders the runs as it does at the end.
        gap = np.where(epoch < 5, (run * 7 + epoch) % 3, run + epoch)
        columns = {"run_id": f"r{run}", "epoch": epoch, "test_robust_acc": accuracy, "gap": gap}
        runs.append(pd.DataFrame(columns | {"clock": epoch}))
    return pd.concat(runs, ignore_index=True)


class Report(NamedTuple):
    folder: Path
    table: pd.DataFrame
    colors: set  # each name in the legends of its figures, with its colour


def report_on(table, measures, folder):
    drawn = set()

    def draw_and_note(figure, canvas):
        figure.draw(canvas)
        for legend in canvas.legends:
            for text, handle in zip(legend.texts, legend.legend_handles, strict=True):
                drawn.add((text.get_text().split(" = ")[-1].strip(), to_hex(handle.get_color())))

    def render(figure):
        return plots.render(replace(figure, draw=partial(draw_and_note, figure)))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("robustgap.report.background.CAN_FORK", False)
        patch.setattr("robustgap.report.page.render", render)
        write_report(table, folder, SETTINGS, measures=measures)
    return Report(folder, table, drawn)


@pytest.fixture(scope="module")
def cure(tmp_path_factory):
    return report_on(CURE, ["average_ce_pgd", "local_dispersion"], tmp_path_factory.mktemp("cure"))


@pytest.fixture(scope="module")
def cifar(tmp_path_factory):
    measures = ["path_norm", "pacbayes_flat_pgd", "log_prod_of_fro"]
    return report_on(CIFAR, measures, tmp_path_factory.mktemp("cifar"))


@pytest.mark.parametrize(
    "table, asked, expected",
    [
        (CIFAR.query("epoch == 30"), None, "ranking"),
        (CURE, None, "comparison"),
        (CURE.query("epoch == 30"), None, "comparison"),
        (CURE.query("seed == 0"), None, "training"),
        (CURE.query("cure == 'plain'"), None, "training"),
        (CIFAR, None, "training"),
        (CURE, "ranking", "ranking"),
        (CURE, "Training", "training"),
        (CURE.query("seed == 0"), "comparison", "comparison"),
    ],
)
def test_the_data_choose_the_question_unless_it_is_given(table, asked, expected):
    findings = findings_of(table, ["average_ce_pgd"], question=asked, bootstrap=0)
    assert layout.choose_question(findings) == (expected, "")


def test_a_study_with_one_seed_and_no_measures_opens_with_its_winner(tmp_path):
    grid = "name=tune", "grid.lr=[0.01,0.1]", "measures=errors", "epochs=1", "cluster.workers=1"
    args = *(arg for arg in TINY if not arg.startswith(("measures", "epochs"))), *grid
    said = run_command("study", *args, cwd=tmp_path)
    assert "highest robust accuracy on validation images" in said and said.count("One seed") == 1


def test_a_question_without_an_answer_says_why(tmp_path, no_figures):
    settings = replace(SETTINGS, question="training", bootstrap=0)
    said = write_report(CURE.query("epoch == 30"), tmp_path, settings, measures=["average_ce"])
    for text in said, (tmp_path / "index.html").read_text("utf-8"):
        assert "question=training has no answer here" in text and "several epochs" in text
    with pytest.raises(Refusal, match="question"):
        AnalysisSettings(question="forecast")


def test_the_training_answer_has_the_planted_start_cost_and_forecast():
    table = log([6, 8, 10, 12, 14, 19, 19] * 3, [2, 3, 4, 5, 9, 0.5, 0.2] * 3)
    table = table.sample(frac=1, random_state=0)
    answer, mean = overfitting.summary(findings_of(table))
    assert "15 of 21 runs lose" in answer and "after epoch 10 of 20, and costs 4.0 points" in answer
    assert "epoch 8 to 12, and 3.0 to 5.0 points" in answer and "from epoch 5 on: gap" in answer
    assert "mean cost is 3.4 [" in mean and "too large" in mean
    in_fractions = table.assign(test_robust_acc=table.test_robust_acc / 100, gap=table.gap / 100)
    assert next(overfitting.summary(findings_of(in_fractions))) == answer


def test_the_best_epoch_is_picked_on_validation_images_where_the_log_has_them():
    table = log([10], [5])
    table["val_robust_acc"] = 50 - abs(table.epoch - 14)
    answer, method = overfitting.summary(findings_of(table))
    assert "after epoch 14 of 20, and costs 3.0 points" in answer and "validation" in method


@pytest.mark.parametrize(
    "table, words",
    [
        (log([10], [5]), "Overfitting starts after epoch 10 of 20, and costs 5.0 points"),
        (log([19, 19], [0.1, 0.9]), "There is no overfitting"),
        (log([9] * 12, [3] * 12).drop(columns="test_robust_acc"), "from epoch 5 on"),
    ],
)
def test_a_small_log_opens_with_what_it_can_tell(tmp_path, no_figures, table, words):
    said = write_report(table, tmp_path, AnalysisSettings(bootstrap=100))
    page = unescape((tmp_path / "index.html").read_text("utf-8"))
    assert words in said.splitlines()[0] and words in re.search("<p>(.*?)</p>", page)[1]
    assert "<h2>A run's own curves</h2>" in page


def test_a_ranking_that_rests_on_one_level_says_so(study_table):
    table = study_table(seeds=2)
    table["gap"] = np.random.default_rng(0).normal(20, 1, len(table)) - 15 * (table.aug == "flip")
    table["by_aug"], table["real"] = table.noise + 9 * (table.aug == "none"), table.gap
    table = table.drop(columns="train_robust_error")
    assert "Its τ rests on aug=" in summary.headline(findings_of(table, ["by_aug"]))
    assert "rests on" not in summary.headline(findings_of(table, ["real"]))


def test_one_run_gives_no_forecast_and_no_ranking_within_its_level():
    findings = findings_of(log([10] * 6, [0, 0, 0, 0, 0, 7]), bootstrap=0)
    with pytest.raises(Unsupported, match="4 runs that differ"):
        list(trajectories.loss_forecasts(findings))
    table = CURE.query("epoch >= 20 and seed == 0")
    (choice,) = summary.by_level(findings_of(table, factors=("cure", "epoch"), bootstrap=0))
    assert all(level.startswith("epoch=") for level in choice.tables)


def test_long_curves_are_thinned_and_keep_both_ends(monkeypatch):
    monkeypatch.setattr(run_curves, "MAX_VALUES", 50)
    (block,) = run_curves.viewer(findings_of(log([6, 8], [2, 3])))
    epochs = [int(line.split(",")[0]) for line in block.data["runs"][1]["csv"].split()]
    assert epochs == [1, 4, 7, 10, 13, 16, 19, 20] and "one in 3" in block.caption


def test_the_order_of_the_rows_changes_no_comparison():
    def sentences(table):
        blocks = equal_error.comparison(findings_of(table, ["local_dispersion"]))
        return [block for block in blocks if isinstance(block, str)]

    assert sentences(CURE) == sentences(CURE[::-1]) and "with plain" in sentences(CURE)[0]


@pytest.mark.slow
def test_the_two_comparisons_open_the_page_and_point_to_each_other(open_page, cure):
    tab, last = (
        open_page(cure.folder),
        CURE.query("epoch == 30").groupby("cure").mean(numeric_only=True),
    )
    headings = "Comparison of methods", "At equal training error"
    assert tab.locator("h2").all_inner_texts()[:2] == list(headings)
    winner = last.test_robust_acc.idxmax()
    assert f"{winner} has the highest" in tab.locator("p").first.inner_text()
    for start, goal in (1, 2), (2, 1):
        tab.locator(f"#section-{start}").get_by_role("link", name=headings[goal - 1]).click()
        assert tab.locator(":target h2").inner_text() == headings[goal - 1]
    example = (
        f"align_10 differs from that of plain by {last.gap['align_10'] - last.gap['plain']:.1f}"
    )
    assert example in tab.locator("#section-1").inner_text()


@pytest.mark.slow
def test_a_forecast_names_its_own_epochs_censored_values_and_the_level_it_rests_on(
    open_page, cifar
):
    tab = open_page(cifar.folder)
    assert tab.locator("h2").all_inner_texts()[:2] == ["Robust overfitting", "Forecasting"]
    early = tab.locator("p", has_text="At epoch 3, pacbayes_flat(PGD)").all_inner_texts()
    assert early and all("censored in 76 of 84 runs at that epoch" in text for text in early)
    assert "censored in 27 of 84 models at their last epoch" in tab.locator("main").inner_text()

    then = CIFAR.query("epoch == 12 and method != 'standard'").set_index("run_id")
    lost = CIFAR.query("epoch == 30").set_index("run_id").robust_acc_lost[then.index]
    own, *others = (
        abs(kendalltau(then[n], lost)[0]) for n in ("path_norm", "gap", "train_robust_error")
    )
    claim = tab.locator("p", has_text="At epoch 12, path_norm").last.inner_text()
    assert "path_norm beats both baselines" in claim and "rests on method=standard" in claim
    assert f"to {own - max(others):.2f}. Then no measure beats both baselines" in claim


@pytest.mark.slow
def test_a_run_is_picked_from_a_point_or_a_list_with_the_keyboard(open_page, cifar):
    tab, last = open_page(cifar.folder), CIFAR.query("epoch == 30").set_index("run_id")
    viewer = tab.locator(".run-curves")

    def assert_shows(run, column):
        rows = CIFAR[CIFAR.run_id == run]
        for name in "train_robust_error", "test_robust_error", column:
            points = viewer.locator(f"[data-column={name}]").get_attribute("points")
            x, y = np.array([point.split(",") for point in points.split()], float).T
            assert np.corrcoef(x, rows.epoch)[0, 1] == pytest.approx(1)
            assert np.corrcoef(y, rows[name])[0, 1] == pytest.approx(-1)
        saved = pd.read_csv(io.StringIO(download(viewer)), dtype={"run_id": str})
        assert list(saved)[2:] == ["train_robust_error", "test_robust_error", column]
        pd.testing.assert_frame_equal(saved, rows[list(saved)].reset_index(drop=True))

    tab.locator(".explorer svg").press("PageUp")
    tab.keyboard.press("Enter")
    assert 0 <= viewer.bounding_box()["y"] < 720
    assert_shows(last.gap.idxmax(), "gap")
    viewer.locator("[data-role=column]").select_option("path_norm")
    viewer.locator("[data-role=run]").press("End")
    assert_shows(last.index[-1], "path_norm")


@pytest.mark.slow
@pytest.mark.parametrize("page", ["cure", "cifar"])
def test_no_section_is_empty_and_nothing_is_cut_off(open_page, request, page):
    tab = open_page(request.getfixturevalue(page).folder, **PHONE)
    assert cut_off(tab) == []
    tab.set_viewport_size({"width": 1200, "height": 500})
    assert cut_off(tab) == []
    assert not tab.locator("section:not(:has(figure, dl))").count()
    assert tab.locator("nav a").all_inner_texts() == tab.locator("h2").all_inner_texts()
    assert "No model has gap_autoattack" in tab.locator("#table-left_out").inner_text()


@pytest.mark.slow
@pytest.mark.parametrize("page, factors", [("cure", ["cure"]), ("cifar", ["method", "model"])])
def test_a_colour_means_one_thing_in_every_figure(open_page, request, page, factors):
    folder, table, drawn = request.getfixturevalue(page)
    tab, on_page = open_page(folder), set()
    for factor in factors:
        tab.select_option("[data-role=color]", factor)
        for button in tab.locator(".explorer .legend button").all():
            on_page.add((button.inner_text(), button.locator("i").get_attribute("style")[-7:]))
    assert len(on_page) == sum(table[factors].nunique()) and on_page <= drawn
    hues = [(name, color) for name, color in drawn if color[1:3] * 3 != color[1:]]  # without greys
    assert len(hues) == len({name for name, _ in hues}) == len({color for _, color in hues})
