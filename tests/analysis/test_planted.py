"""Synthetic studies whose right answer is known."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy.stats import binom

from robustgap import analysis
from robustgap.analysis.stats import correlation
from robustgap.analysis.stats.regression import assign_folds
from robustgap.config import AnalysisSettings
from robustgap.errors import Refusal
from robustgap.external.table_import import import_results


def test_the_planted_predictor_comes_first_by_every_statistic(study_table):
    table = study_table(seeds=4)
    total = analysis.total_tau(table).set_index("measure")
    assert total["value"].abs().idxmax() == "planted" and total["leads"]["planted"] > 0.99
    assert total["ci_low"]["noise"] < 0 < total["ci_high"]["noise"]
    assert analysis.cmi(table).set_index("measure")["value"].idxmax() == "planted"
    assert analysis.regressions(table).set_index("measure")["r2"].idxmax() == "planted"
    assert analysis.forward_selection(table)["measures"][0] == ("planted",)
    errors = analysis.sign_error(table).query("statistic == 'sign_error_mean'")
    assert errors.set_index("measure")["value"]["planted"] > 0.99  # it falls as the gap rises


def test_psi_exposes_a_measure_that_tracks_one_factor(study_table):
    table = study_table(seeds=4)
    assert analysis.total_tau(table, ["model_only"])["value"][0] > 0.6
    psi = analysis.psi(table).set_index(["measure", "factor"])
    assert psi["value"]["model_only", "model"] > 0.95
    others = psi.loc["model_only"].drop("model")
    assert (others["value"].abs() < 3 * others["std"] / np.sqrt(others["n"])).all()
    assert psi["ci_high"]["planted"].max() < 0  # the real predictor holds along every factor
    assert analysis.cmi(table, ["model_only"])["value"][0] < 0.01


def gaussian_studies(rng, runs, studies, rho):
    """Many studies as one table: x0 and y0 are the first. A run's two rows are near twins."""
    draw = rng.normal(size=(2, runs, 1, studies)) * 0.95**0.5
    y, other = (draw + rng.normal(size=(2, runs, 2, studies)) * 0.05**0.5).reshape(2, -1, studies)
    return rho * y + (1 - rho**2) ** 0.5 * other, y


def coverage(statistic, truth, *, runs, rho, studies=300, factors=()):
    xs, ys = gaussian_studies(np.random.default_rng(runs), runs, studies, rho)
    run = np.repeat(np.arange(runs), 2)
    design = {"run_id": run, "width": run % 3, "early_stop": [0, 1] * runs, "seed": run // 3}
    table = pd.DataFrame({**design, "m": xs[:, 0], "gap": ys[:, 0]})
    # Checking a table takes longer than its statistics, so all the studies share one.
    models = import_results(table, AnalysisSettings(bootstrap=400, factors=factors), ["m"])
    hits = []
    for x, y in zip(xs.T, ys.T, strict=True):
        row = statistic(replace(models, numbers=models.numbers.assign(m=x, gap=y))).iloc[0]
        hits.append(row["ci_low"] <= truth <= row["ci_high"])
    return np.mean(hits)


# For normal variables with correlation rho, tau is 2 asin(rho) / pi: a third at rho = 0.5.
@pytest.mark.slow
def test_total_tau_intervals_cover_the_truth_about_95_percent_of_the_time():
    assert 0.92 <= coverage(correlation.total, 1 / 3, runs=24, rho=0.5) <= 0.985


@pytest.mark.slow
def test_psi_intervals_cover_the_truth_about_95_percent_of_the_time():
    options = {"runs": 36, "rho": 0.5, "studies": 200, "factors": ["width", "early_stop"]}
    assert 0.91 <= coverage(correlation.psi, 1 / 3, **options) <= 0.985


def test_psi_intervals_cover_a_two_level_factor_near_the_bound():
    # Each of 24 pairs agrees with probability 0.85. Summing over every outcome gives the exact
    # coverage.
    pairs = pd.DataFrame({"seed": np.repeat(range(24), 2), "aug": [0, 1] * 24, "gap": [0, 1] * 24})
    outcomes = {f"m{k}": pairs.gap * np.where(pairs.seed < k, 1, -1) for k in range(25)}
    psi = analysis.psi(pairs.assign(**outcomes), factors=["aug"])
    covered = (psi["ci_low"] <= 0.7) & (psi["ci_high"] >= 0.7)
    assert 0.94 < binom.pmf(range(25), 24, 0.85) @ covered < 0.995


def test_copying_each_runs_row_does_not_narrow_the_intervals(study_table):
    table = study_table(seeds=2).query("checkpoint == 'best'")
    doubled = pd.concat([table, table.assign(checkpoint="last", early_stop="off")])
    for function in (analysis.total_tau, analysis.psi):
        once, twice = (function(t, ["noise"]).iloc[0] for t in (table, doubled))
        assert twice["n"] == 2 * once["n"]
        assert list(twice[["ci_low", "ci_high"]]) == pytest.approx([once.ci_low, once.ci_high])


def test_perfect_agreement_in_few_models_is_not_certainty():
    def low(n):
        return analysis.total_tau(pd.DataFrame({"gap": range(n), "m": range(n)}))["ci_low"][0]

    assert np.isnan(low(4))
    assert low(6) < 0 < low(20) < 0.9 < low(200) < 1


def test_intervals_depend_on_the_seed_but_not_on_the_order_of_rows(study_table):
    table = study_table()
    first = analysis.total_tau(table)
    pd.testing.assert_frame_equal(first, analysis.total_tau(table.sample(frac=1, random_state=0)))
    assert (first["ci_low"] != analysis.total_tau(table, analysis_seed=1)["ci_low"]).all()


def test_folds_are_even_and_keep_a_runs_rows_together():
    runs = np.random.default_rng(0).permutation(np.repeat(np.arange(0, 60, 3), 2))
    fold = assign_folds(runs, 5, seed=0)
    assert pd.Series(fold).groupby(runs).nunique().max() == 1
    assert list(np.bincount(fold)) == [8] * 5


def test_forward_selection_finds_two_planted_terms_and_skips_a_sparse_measure():
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(80, 5)), columns=list("abcde"))
    table["gap"] = 3 * table.d - table.b
    table["sparse"] = table.gap.mask(table.index > 40)
    steps = analysis.forward_selection(table, max_selected=2)
    assert list(steps["measures"]) == [("d",), ("d", "b"), tuple("abcde")]
    assert list(steps["nested_tau"][1:]) == pytest.approx([1, 1])
    with pytest.raises(Refusal, match="needs 15 models"):
        analysis.forward_selection(table[:14])


def test_selecting_among_pure_noise_flatters_only_the_plain_score():
    rng = np.random.default_rng(0)
    tables = [pd.DataFrame(rng.normal(size=(40, 16))) for _ in range(8)]
    rows = [analysis.forward_selection(t, target="0", max_selected=2).iloc[1] for t in tables]
    assert np.mean([row["tau"] for row in rows]) > 0.2
    assert abs(np.mean([row["nested_tau"] for row in rows])) < 0.12
