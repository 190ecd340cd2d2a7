"""What a table's columns mean: from its schema, or else from a guess at the door."""

import numpy as np
import pandas as pd
import pytest
from helpers import ROOT
from scipy.stats import kendalltau

from robustgap.analysis import AnalysisSettings, psi, read_table, total_tau
from robustgap.errors import Refusal
from robustgap.external.table_import import import_results
from robustgap.report.findings import Findings
from robustgap.results.rows import FOREIGN, STUDY, Row, designed_table
from robustgap.results.table_schema import write_table
from robustgap.store.values import Value


def imported(table, measures=None, **settings):
    return import_results(table, AnalysisSettings(**settings), measures, by_epoch=True)


@pytest.fixture
def study(tmp_path):
    """A study's table.csv, whose factors are a setting and a name of the user's."""
    rng, rows = np.random.default_rng(0), []
    for at, (lr, size, seed) in enumerate(np.ndindex(3, 2, 2)):
        train, test = rng.uniform(10, 30), rng.uniform(40, 60)
        values = {"train_robust_error": train, "test_robust_error": test, "gap": test - train}
        values |= {"test_robust_acc": 100 - test, "path_norm": rng.random(), "mine": rng.random()}
        levels, facts = {"lr": 0.1**lr, "size": 8 << size}, {"seed": seed, "eps": 8 / 255}
        rows.append(Row(f"r{at}", "last", levels, facts, {k: Value(v) for k, v in values.items()}))
    write_table(tmp_path / "table.csv", designed_table(rows, STUDY))
    return tmp_path / "table.csv"


@pytest.fixture
def models():
    rng = np.random.default_rng(1)
    rates = {"train_acc": rng.uniform(0.8, 1, 12), "test_acc": rng.uniform(0.5, 0.8, 12)}
    return pd.DataFrame(rates | {"gap": rng.uniform(5, 30, 12), "norm": rng.random(12)})


EDITS = {
    "index": lambda table: table,
    "reversed": lambda table: table[table.columns[::-1]],
    "sorted": lambda table: table.sort_index(axis=1),
    "factor last": lambda table: table.assign(lr=table.pop("lr")),
    "measure first": lambda table: table.set_index(["run_id", "checkpoint", "path_norm"]),
    "own measure first": lambda table: table.set_index(["run_id", "checkpoint", "mine"]),
    "index twice": lambda table: table.reset_index(),
}


@pytest.mark.parametrize("file", ["table.csv", "without its schema.csv"])
@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_a_studys_table_means_the_same_after_pandas_saved_it(study, edit, file):
    edit(pd.read_csv(study)).to_csv(study.with_name(file))
    rows = imported(read_table(study.with_name(file)))
    assert (set(rows.factors), set(rows.measures)) == ({"lr", "size"}, {"path_norm", "mine"})
    assert rows.unit("gap") == "points"
    assert any("Assumed factors" in note for note in rows.notes) == (file != "table.csv")


@pytest.mark.parametrize(
    "settings",
    [{"where": "size == 8"}, {"where": "lr == 1", "factors": ["size"]}, {"where": "seed == 0"}],
    ids=str,
)
def test_a_setting_means_the_same_without_the_schema(study, settings):
    described = imported(read_table(study), **settings)
    guessed = imported(pd.read_csv(study).iloc[:, ::-1], **settings)
    assert guessed.factors == described.factors
    assert set(guessed.measures) == set(described.measures) == {"path_norm", "mine"}


def test_a_measure_with_few_values_is_not_taken_for_a_factor(study):
    table = pd.read_csv(study).rename(columns={"lr": "rate"})
    table = table.assign(mine=[0, 0, 0, 1, 1, 0, 1, 1, 1, 0, 0, 1], remark=list("abcdefghijkl"))
    assert imported(table.sort_index(axis=1)).factors == ("rate", "size")


def test_a_named_factor_of_one_seed_is_found(study):
    table = pd.read_csv(study).drop(columns=["lr", "size"]).assign(seed=0, cure=[*"abcdefghijkl"])
    assert imported(table.sort_index(axis=1)).factors == ("cure",)


def test_an_induced_table_ranks_no_error_without_its_schema():
    table = read_table(ROOT / "tests/release2/outputs/reports/induced/table.csv")
    rows = imported(table)
    assert rows.by_epoch and rows.measures == ("local_dispersion",)


def test_psi_and_its_intervals_do_not_depend_on_the_order_of_the_columns(study_table):
    table = study_table(seeds=2).rename(columns={"model": "size"})
    first, second = (psi(one, ["noise"]) for one in (table, table.iloc[:, ::-1]))
    assert first["ci_low"].notna().all()
    pd.testing.assert_frame_equal(
        first.set_index("factor"), second.set_index("factor"), check_like=True
    )


def test_a_damaged_schema_is_named_and_an_added_column_is_ranked(study):
    pd.read_csv(study).assign(added=range(12), comment="fine").to_csv(study, index=False)
    assert imported(read_table(study)).measures == ("path_norm", "mine", "added")
    study.with_suffix(".schema.json").write_text('{"lr": {"role": "facter"}}')
    with pytest.raises(Refusal, match="table.schema.json.*lr: role"):
        read_table(study)


def test_levels_that_are_equal_as_numbers_stay_apart(tmp_path):
    values = [{"gap": Value(n), "m": Value(-n)} for n in range(4)]
    versions = ["1.1", "1.10", "007", "7"]
    rows = [Row(v, v, {"version": v}, {}, one) for v, one in zip(versions, values, strict=True)]
    write_table(tmp_path / "t.csv", designed_table(rows, FOREIGN))
    assert list(imported(read_table(tmp_path / "t.csv")).levels["version"]) == versions


@pytest.mark.parametrize("name", ["std", "max", "Mean", "count"])
def test_a_model_with_the_name_of_a_statistic_is_no_summary(tmp_path, models, name):
    models.insert(0, "model", [*"abcdefghijk", name])
    models.to_csv(tmp_path / "t.csv", index=False)
    assert len(read_table(tmp_path / "t.csv")) == 12
    models.iloc[-1, 1:] = models.iloc[:-1, 1:].agg(name.lower()).round(3)
    models.to_csv(tmp_path / "t.csv", index=False)
    with pytest.raises(Refusal, match="Line 13.*is a summary"):
        read_table(tmp_path / "t.csv")


@pytest.mark.parametrize("unit", [None, "percent", "fraction"])
@pytest.mark.parametrize(
    "names",
    [
        ("train_acc", "test_acc"),
        ("Train Accuracy", "val/top1"),
        ("trainacc", "testacc"),
        ("trn_prec1", "adv_prec1"),
    ],
)
def test_a_fraction_is_not_subtracted_from_a_percentage(models, names, unit):
    table = models.assign(test_acc=100 * models.test_acc).set_axis([*names, "gap", "norm"], axis=1)
    with pytest.raises(Refusal, match=f"'{names[0]}' is in fractions and '{names[1]}' is in perc"):
        imported(table, target="-".join(names), target_unit=unit)
    table[names[0]] *= 100
    tau = total_tau(table, ["norm"], target="-".join(names), bootstrap=0)["value"][0]
    assert tau == pytest.approx(kendalltau(models.norm, models.train_acc - models.test_acc)[0])


def test_training_errors_under_one_percent_need_the_users_word(models):
    table = models.assign(train_err=1 - models.train_acc, test_err=100 - 100 * models.test_acc)
    with pytest.raises(Refusal, match="target_unit=percent"):
        imported(table, target="test_err-train_err")
    assert len(imported(table, target="test_err-train_err", target_unit="percent")) == 12


@pytest.mark.parametrize(
    "column, cell, cause",
    [
        ("test_acc", 71.0, "mixes fractions.*71 in data row 4"),
        ("test_acc", 1.3, "a fraction.*row 4 has 1.3"),
        ("test_acc", -1.0, "a fraction.*row 4 has -1"),
        ("test_acc", np.inf, "a fraction.*row 4 has inf"),
    ],
)
def test_a_cell_that_cannot_be_an_accuracy_is_named(models, column, cell, cause):
    models.loc[3, column] = cell
    with pytest.raises(Refusal, match=cause):
        imported(models)


@pytest.mark.parametrize(
    "column, cell, cause",
    [
        ("test_robust_error", 250, "a percentage.*row 4 has 250"),
        ("test_robust_acc", 0.5, "row 4, test_robust_acc is 0.5"),
        ("gap", -7, "row 4, gap is -7"),
        ("eps", -0.1, "size of an attack"),
        ("test_size", -5, "a count"),
    ],
)
def test_a_table_with_a_schema_is_checked_too(study, column, cell, cause):
    table = read_table(study)
    table.loc[3, column] = cell
    with pytest.raises(Refusal, match=cause):
        imported(table)


def test_a_redefined_column_gets_a_note_unless_it_is_subtracted(study):
    table = read_table(study)
    table["train_robust_error"] /= 100
    assert any("minus train_robust_error" in note for note in imported(table).notes)
    with pytest.raises(Refusal, match="minus train_robust_error"):
        imported(table, target="test_robust_error-train_robust_error")


@pytest.mark.parametrize(
    "name, values",
    [
        *(
            (name, [4, 8])
            for name in ("epsilon", "Attack Eps", "params.eval_eps", "hp.eps", "linfRadius")
        ),
        ("strength", ["4/255", "8/255"]),
        ("threat", ["Linf", "L2"]),
        ("ball", ["linf", "l2"]),
        ("attack", ["PGD-10", "AutoAttack"]),
        ("eval_pgd_steps", [10, 50]),
    ],
)
def test_rows_of_different_evaluations_are_pooled_only_as_a_factor(models, name, values):
    table = models.assign(**{name: values * 6}, seed=range(12))
    with pytest.raises(Refusal, match=f"different {name} "):
        imported(table)
    assert len(imported(table, factors=[name])) == 12
    assert len(imported(table, roles={name: "none"})) == 12
    assert len(imported(table, where=f"`{name}` == '{values[0]}'")) == 6


@pytest.mark.parametrize("name", ["steps", "adam_eps", "train_eps", "spectral_radius", "acc_eps8"])
def test_a_name_that_only_resembles_eps_is_no_condition(models, name):
    assert len(imported(models.assign(**{name: [4, 8] * 6}))) == 12


@pytest.mark.parametrize("name", ["dataset", "hp.dataset", "eval_steps", "pgd_steps", "budget"])
def test_a_setting_that_may_be_harmless_gets_a_note(models, name):
    rows = imported(
        models.assign(**{name: ["mnist", "svhn"] * 6 if "data" in name else [1, 9] * 6})
    )
    assert len(rows) == 12 and f"differ in {name}, and are pooled" in rows.notes[-1]


def test_a_radius_that_was_measured_for_each_model_is_ranked(models):
    rows = imported(models.assign(max_eps=models.norm / 10))
    assert "max_eps" in rows.measures and "differ in max_eps" in rows.notes[-1]


@pytest.mark.parametrize(
    "name", ["gen_error", "taylor_err", "standard_error", "top_singular_value", "accumulation"]
)
def test_a_name_that_only_resembles_a_rate_has_no_range(models, name):
    assert name in imported(models.assign(**{name: [-0.01, 150, *models.norm[2:]]})).measures


def test_a_log_with_some_of_our_names_may_repeat_its_settings(models):
    table = models.assign(run_id=range(12), checkpoint="last", lr=0.1, seed=[0, 1] * 6)
    assert imported(table.sort_index(axis=1)).factors == ()


def test_the_attack_may_change_with_the_factor_eps(models):
    table = models.assign(eps=[4, 8] * 6, attack=["PGD, 4", "PGD, 8"] * 6, seed=range(12))
    assert len(imported(table, factors=["eps"])) == 12


def test_a_charts_bands_and_a_runs_settings_are_not_ranked(models):
    others = "a - norm__MIN", "a - norm__MAX", "params.lr", "config/depth", "params.batch_size"
    rows = imported(models.assign(**dict.fromkeys(others, [1, 2] * 6)), where="lr > 1")
    assert (rows.measures, len(rows)) == (("train_acc", "test_acc", "norm"), 6)
    assert "a - norm__MIN" in rows.notes[0]


def test_a_setting_finds_a_trackers_column_with_or_without_its_prefix(models):
    errors = {
        "metrics.train_error": 1 - models.train_acc,
        "metrics.test_error": 1 - models.test_acc,
    }
    table = models.assign(**errors, **{"params.batch_size": [1, 2] * 6, "params.rng": range(12)})
    settings = {
        "target": "-".join(errors),
        "where": "params.batch_size > 1",
        "roles": {"seed": "rng"},
    }
    rows = imported(table, **settings)
    assert rows[rows.target] == pytest.approx((models.test_acc - models.train_acc)[1::2])
    assert list(rows.levels["seed"]) == ["1", "3", "5", "7", "9", "11"]


def test_only_the_rows_and_columns_in_use_are_checked(models):
    models.loc[3, "test_acc"] *= 100
    assert imported(models, ["norm"]).measures == ("norm",)
    assert len(imported(models, where="test_acc <= 1")) == 11


def test_a_measure_with_few_values_is_ranked_last(models):
    rows = imported(models.assign(few=models.gap[:5]), bootstrap=0)
    assert Findings(rows, None).order[-1] == "few"


@pytest.mark.parametrize("has_split", [False, True])
def test_the_training_and_validation_rows_of_an_epoch_are_joined(models, has_split):
    log = models.assign(run=np.repeat(list("abcd"), 3), epoch=[1, 2, 3] * 4, step=range(12))
    train, test = log.drop(columns=["test_acc", "gap"]), log.drop(columns=["train_acc", "norm"])
    if has_split:
        train = train.rename(columns={"train_acc": "acc"}).assign(phase="train")
        test = test.rename(columns={"test_acc": "acc"}).assign(phase="test")
    rows = imported(
        pd.concat([train, test.assign(step=test.step + 1)]), target="train_acc-test_acc"
    )
    assert rows.by_epoch and "24 rows became 12" in rows.notes[0]
    assert rows[rows.target] == pytest.approx(models.train_acc - models.test_acc)
    assert list(rows["norm"]) == list(models.norm)
