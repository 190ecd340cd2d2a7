"""What the sections of a report share: the models, their statistics and the facts for captions."""

from collections.abc import Callable, Container, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial

import numpy as np
import pandas as pd

from robustgap.analysis.stats import along_training, correlation
from robustgap.analysis.stats.comparison_statistics import Comparison, compare
from robustgap.config.measure_config import AUDIT_COLUMNS
from robustgap.formatting import join_words
from robustgap.report.background import Start, Task
from robustgap.report.colors import Palette
from robustgap.results.columns import levels, ordered, require
from robustgap.results.configurations import Configurations, find_configurations
from robustgap.results.induced_table import InducedResults
from robustgap.results.results_table import ResultsTable, Unsupported
from robustgap.results.study_table import StudyInfo

Statistic = Callable[[ResultsTable], pd.DataFrame]
Key = tuple[str, str, Statistic]  # with the target and the condition of its models
SEARCHED = "pacbayes_flat", "pacbayes_mag_flat", "pacbayes_flat_pgd", "pacbayes_mag_flat_pgd"
SEARCH_ENDS = 0.5, 1e5
MAX_CONFIGURATIONS = 40  # the rows of a comparison that fit on one page of a paper
_BOOKKEEPING = "attack", "checkpoint", "selected_on", "dataset", "seed"
_OWN_ATTACK = "each run's own validation attack"
MIN_RUNS = 4  # three runs are in perfect order, or in reverse, one time in three by chance


@dataclass
class Findings:
    rows: ResultsTable  # all rows that pass `where`, even those without a value of the target
    study: StudyInfo | None
    epochs: ResultsTable | None = None  # one row for each run and epoch
    induced: InducedResults | None = None
    command: str = "robustgap.report.write_report(...)"  # without the analysis settings
    left_out: list[str] = field(default_factory=list)  # the reasons for the parts not shown
    _begun: dict[Key, Task] = field(default_factory=dict)
    _computed: dict[Key, pd.DataFrame] = field(default_factory=dict)

    @cached_property
    def models(self) -> ResultsTable:
        return self.rows.for_target(self.rows.target)

    @property
    def is_small(self) -> bool:
        """Whether this is a study or a log with too few runs to rank the measures."""
        has_runs = self.study is not None or self.epochs is not None
        return (
            has_runs and "epoch" not in self.rows.factors and len(set(self.models.runs)) < MIN_RUNS
        )

    @cached_property
    def comparison(self) -> Comparison:
        rows, study = self.rows, self.study
        if not len(rows):
            raise Unsupported("No configuration has results yet.")
        planned = study.planned if study else None
        found = compare(rows, find_configurations(rows, planned, from_study=bool(study)))
        if found.most_seeds < 2 and not 1 < len(found.names) <= MAX_CONFIGURATIONS:
            raise Unsupported(
                "Comparing configurations needs their errors for several seeds, as a study with "
                "'grid.seed=[0,1,2]' has."
            )
        return found

    @property
    def has_second(self) -> bool:
        target = self.rows.settings.second_target
        return self.rows.has(target) and target != self.rows.target

    def second(self) -> ResultsTable:
        """The models that have a value of the second target, with that column as their target."""
        target = self.rows.settings.second_target
        if target is None or not self.has_second:
            raise Unsupported("The table has no second target. Name one with second_target=.")
        return self.rows.for_target(target)

    def require_induced(self) -> InducedResults:
        assert self.induced is not None
        return self.induced

    def begin(self, statistic: Statistic, models: ResultsTable, start: Start) -> None:
        """Start a statistic for a later `get`."""
        self._begun[models.target, models.condition, statistic] = start(partial(statistic, models))

    def get(self, statistic: Statistic, models: ResultsTable) -> pd.DataFrame:
        """Compute a statistic once, and keep the result for correlations.csv."""
        key = (models.target, models.condition, statistic)
        if key not in self._computed:
            self._computed[key] = self._begun.pop(key, partial(statistic, models))()
        return self._computed[key]

    def total(self, models: ResultsTable) -> pd.DataFrame:
        """Total tau by measure, in the order of the ranking."""
        return self.get(correlation.total, models).set_index("measure").loc[self.order]

    @cached_property
    def order(self) -> list[str]:
        """The measures, strongest first. Those with no interval, or with few values, come last."""
        total = self.get(correlation.total, self.models)
        keys = total.assign(sparse=2 * total["n"] < total["n"].max(), unsure=total["ci_low"].isna())
        keys["weakness"] = -total["value"].abs()
        return list(keys.sort_values(["sparse", "unsure", "weakness"])["measure"])

    @property
    def baseline(self) -> pd.Series | None:
        """The total tau of the control column, if it has one."""
        rows = self.get(correlation.baseline, self.models).set_index("measure")
        return rows.iloc[0] if rows["value"].notna().any() else None

    @property
    def caveats(self) -> Mapping[str, str]:
        """By measure."""
        if self.study:
            return self.study.caveats
        when = " at their last epoch" if self.epochs and "epoch" not in self.rows.factors else ""
        counts = {measure: censored(self.models, measure) for measure in self.models.measures}
        size = len(self.models)
        return {m: f"censored in {n:,} of {size:,} models{when}" for m, n in counts.items() if n}

    @cached_property
    def color_factor(self) -> str | None:
        rows = self.rows
        if rows.settings.color_by and rows.factors:
            return require(rows.settings.color_by, rows.factors, "color_by must be a factor")
        return "method" if "method" in rows.varied else next(iter(rows.varied), None)

    def colors(self, key: str, names: Iterable[str] = ()) -> dict[str, str]:
        """The page's colour for each level of the factor `key`, and for each of `names`."""
        known = ordered(self.rows.levels[key]) if key in self.rows.levels else []
        return self._palette.of(key, [*known, *names])

    def configuration_colors(self, found: Configurations, names: Container[str]) -> dict[str, str]:
        """By name. If only one factor varies, a configuration has the colour of its level."""
        rows = zip(found.names, found.levels[list(found.factors)].to_numpy(), strict=True)
        keys = {name: ", ".join(row) for name, row in rows if name in names}
        colors = self.colors(", ".join(found.factors), keys.values())
        return {name: colors[key] for name, key in keys.items()}

    @cached_property
    def _palette(self) -> Palette:
        palette = Palette()
        if self.color_factor and not self.induced:  # it is in most figures, so it chooses first
            palette.of(self.color_factor, ordered(self.rows.levels[self.color_factor]))
        return palette

    @property
    def has_histories(self) -> bool:
        return bool(self.study and self.study.histories)

    @property
    def history_attack(self) -> str:
        """The attack behind a study's histories."""
        facts = self.study.run_facts.values() if self.study else ()
        attacks = {one.get("validation_attack") for one in facts}
        return str(attacks.pop()) if len(attacks) == 1 and None not in attacks else _OWN_ATTACK

    @cached_property
    def history(self) -> pd.DataFrame:
        """The runs by run_id and epoch, as recorded in training, or else as measured later."""
        stored = self.study.histories if self.study else {}
        if runs := {run: stored[run] for run in self.run_settings.index if run in stored}:
            frame = pd.concat(runs, names=["run_id", None]).astype(float).reset_index("run_id")
        elif self.epochs is not None:
            frame = self.epochs.numbers.assign(run_id=self.epochs.levels["run_id"])
        else:
            return pd.DataFrame(columns=["run_id", "epoch"])
        return frame.dropna(how="all", axis=1).reset_index(drop=True)

    @cached_property
    def run_settings(self) -> pd.Series:
        """By run id, the settings that tell a run from the others, as 'method=at seed=0'."""
        if self.induced:
            return pd.Series(
                {
                    run: f"{setting} seed={seed}".strip()
                    for setting, rows in self.induced.settings().items()
                    for run, seed in zip(rows["run_id"], rows["seed"], strict=True)
                },
                dtype=object,
            )
        levels = self.rows.levels
        by_run = levels.groupby("run_id", sort=False)
        keys = [key for key in dict.fromkeys([*self.rows.varied, "seed"]) if key != "run_id"]
        keys = [k for k in keys if levels[k].nunique() > 1 and by_run[k].nunique().max() == 1]
        texts = {
            row["run_id"]: " ".join(f"{key}={row[key]}" for key in keys if row[key])
            for row in levels.drop_duplicates("run_id").to_dict("records")
        }
        return pd.Series(texts, dtype=object)

    def correlations(self) -> pd.DataFrame:
        """The rows of correlations.csv: all statistics computed so far, the main target first."""

        def place(key: Key) -> tuple[bool, str, bool]:
            return key[0] != self.rows.target, key[1], key[2] is correlation.within

        parts = [
            frame[correlation.COLUMNS].assign(target=target, condition=condition or "all")
            for target, condition, statistic in sorted(self._computed, key=place)
            if "statistic" in (frame := self._computed[target, condition, statistic])
        ]
        parts = [part.assign(tau=self.rows.settings.tau) for part in parts]
        if self.induced:
            parts.insert(0, along_training.trends(self.induced.table, self.rows.settings.tau))
        return pd.concat([part for part in parts if len(part)] or parts)

    @cached_property
    def values(self) -> dict[str, list[str]]:
        """The distinct entries of each bookkeeping column."""
        notes = self.rows.table.reindex(columns=_BOOKKEEPING)
        return {name: [cell for cell in ordered(levels(notes[name])) if cell] for name in notes}

    def facts(self, models: ResultsTable, tau: bool = True) -> str:
        """The end of every caption: n, the attack, the checkpoint rule and the tau variant."""
        where = self.rows.settings.where
        if self.study and not where:  # a filter may leave only some attacks or checkpoints
            attack, rule = self.study.attack, self.study.checkpoint_rule
        else:
            attack = join_words(self.values["attack"], 3)
            rule = join_words(self.values["checkpoint"], 3)
            if "best" in self.values["checkpoint"] and self.values["selected_on"]:
                rule += f", the best chosen on {join_words(self.values['selected_on'])} data"
        if models.target in AUDIT_COLUMNS:
            attack = f"the audit for {models.target}, and otherwise {attack or 'not stated'}"
        kept = f" where {where}" if where else ""
        variant = f" Kendall's tau-{models.settings.tau}." if tau else ""
        return (
            f"n = {models.describe()}{kept}. Attack: {attack.rstrip('.') or 'not stated'}. "
            f"Checkpoints: {rule.rstrip('.') or 'not stated'}.{variant}"
        )


def censored(models: ResultsTable, measure: str) -> int:
    """A table has no flags, but a censored value is one end of the search range."""
    return int(np.isin(models[measure].round(6), SEARCH_ENDS).sum()) if measure in SEARCHED else 0
