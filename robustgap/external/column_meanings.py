"""Guess the role and the unit of a column that no schema describes, from its name and values."""

import re
from typing import NamedTuple

import pandas as pd

from robustgap.config.factors import RECIPE_KEYS
from robustgap.config.parsing import MEASURE_FILES, built_in_measures
from robustgap.errors import Refusal
from robustgap.external import cells, trackers
from robustgap.results.columns import (
    ACCURACY_LOST,
    ERROR_COLUMNS,
    FACTORS,
    STDERR,
    levels,
    snake_case,
    text,
)
from robustgap.results.results_table import key_levels
from robustgap.results.table_schema import EPOCH_ID, STANDARD, VALIDATION, Column, Schema, Unit

_ATTACK = {"attack", "atk", "adv", "adversarial", "pgd", "apgd", "aa", "autoattack", "threat"}
_ATTACK |= {"perturbation", "pert", "probe", "robust", "rob"}
_FILLERS = {"eval", "evaluation", "test", "val", "validation", "linf", "l", "inf"}
_FILLERS |= {"n", "num", "max", "size", "name", "type", "model", "value"}
_FILLERS |= {"hp", "hparams", "args", "param", "parameters"}
_EPS = {"eps", "epsilon", "ε", "ϵ"}
_RADIUS = {*_EPS, "radius", "budget"}
_STRENGTH = {"steps", "step", "iters", "iter", "iterations", "restarts", "alpha", "norm"}
_TRAINING = {"train", "training", "tr"}
_ERROR = {"err", "error"}
_ACCURACY = re.compile(r"(?<![a-z])(acc|accuracy|top.?[15])(?![a-z\d]{2})")
# Many errors are no share of the examples, such as `gen_error`. One with these words is.
_SPLITS = {"test", "val", "valid", "validation", "eval", "clean", "nat", "natural", *_TRAINING}
_NOT_RATES = {"gap", "diff", "delta", "drop", "lost", "change", "gain", "log", "grad", "loss", "k"}
_NOT_RATES |= {"std", "abs", "absolute", "squared", "reconstruction", "ratio", "eigenvalue", "eig"}
_NOT_RATES |= {"gen", "generalization", "generalisation", "calibration", "relative", "excess"}
_VOCABULARY = {
    "train": "train training tr trn",
    "test": "test testing te tst",
    "val": "val valid validation eval evaluation dev heldout holdout",
    "robust": "robust rob adv adversarial attack attacked linf",
    "attack": "pgd apgd aa autoattack cw fgsm",
    "clean": "clean cln nat natural standard std benign",
    "acc": "acc accuracy prec",
    "err": "err error",
    "": "percent pct epoch mean avg rate top metrics set",
}
_MEANINGS = {word: meaning for meaning, words in _VOCABULARY.items() for word in words.split()}
_WORD = re.compile("|".join(sorted(_MEANINGS, key=len, reverse=True)))
_OUR_LOGS = {ACCURACY_LOST, "ide_run_id"}  # only our tables of epochs have these columns


class Rate(NamedTuple):
    """What a column's name says about its accuracy or error."""

    column: str
    split: str
    images: str  # robust, clean, or '' if the name does not say
    is_error: bool
    attack: frozenset[str]
    variant: frozenset[str]  # any other words, such as `ema`


def words(name: str) -> set[str]:
    """For example, `config.attackEps` has the words `attack` and `eps`."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", " ", name)
    return set(re.findall(r"[^\W\d_]+", trackers.bare_name(spaced)))


def rate_of(column: str) -> Rate | None:
    name = trackers.bare_name(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", column))
    if re.search(r"(top|acc|prec|err)\W?_?5(?!\d)|(acc|accuracy|err|error)\W?_?std", name):
        return None
    words = set[str]()
    for word in re.findall(r"[^\W\d_]+", name):
        parts = _WORD.findall(word)  # as in `trainacc`
        words |= set(parts) if "".join(parts) == word else {word}
    meanings = {_MEANINGS.get(word) for word in words}
    variant = frozenset(words - _MEANINGS.keys())
    if not (meanings & {"acc", "err"} or "top" in words) or variant & _NOT_RATES:
        return None
    split = next((split for split in ("train", "test", "val") if split in meanings), "")
    images = "robust" if meanings & {"robust", "attack"} else "clean" * ("clean" in meanings)
    attack = frozenset(word for word in words if _MEANINGS.get(word) == "attack")
    attack |= frozenset(re.findall(r"pgd\W?_?(\d+)", name))  # its number of steps
    return Rate(column, split, images, "err" in meanings, attack, variant)


def is_numeric(column: pd.Series) -> bool:
    if pd.api.types.is_numeric_dtype(column):
        return not pd.api.types.is_bool_dtype(column)
    # A column of mostly numbers counts too, so that a stray word in it is reported as an error.
    filled = [cell for cell in map(text, column) if not cells.is_missing(cell)]
    return 2 * sum(map(cells.is_number, filled)) > len(filled)


def is_ours(frame: pd.DataFrame) -> bool:
    """Whether robustgap wrote the table. Releases before 0.3 wrote no schema."""
    has_models = "checkpoint" in frame and ("seed" in frame or "test_size" in frame)
    return "run_id" in frame and (has_models or not _OUR_LOGS.isdisjoint(frame))


def is_our_percent(frame: pd.DataFrame) -> bool:
    errors = frame.select_dtypes("number").filter(ERROR_COLUMNS)
    return (is_ours(frame) or {"run_id", "test_size"} <= set(frame)) and (errors > 1).any(axis=None)


def our_columns(frame: pd.DataFrame) -> Schema:
    """The validation accuracies and standard errors of our own table that has lost its schema."""
    if not is_ours(frame):
        return {}
    stderrs = {name + STDERR: Column("note") for name in frame}
    return {name: column for name, column in (stderrs | VALIDATION).items() if name in frame}


def is_log(frame: pd.DataFrame) -> bool:
    """Whether the rows are the epochs of runs, and not only their best and last checkpoints."""
    if "run_id" not in frame or not is_numeric(frame["epoch"]):
        return False
    if "checkpoint" in frame and (levels(frame["checkpoint"]).str.lower() == "best").any():
        return False
    most = frame.filter(["epoch", "early_stop"]).groupby(frame["run_id"]).nunique().max()
    needed = 3 if _OUR_LOGS.isdisjoint(frame) else 2
    return not most.get("early_stop", 0) > 1 and most["epoch"] >= needed


def guess(column: pd.Series, is_result: bool, is_named: bool) -> Column:
    """`is_named` says that the user chose it as the target or as a measure."""
    if standard := STANDARD.get(str(column.name)):
        return standard
    if not is_named and (condition := _condition(column)):
        return condition
    return Column("measure" if is_result and is_numeric(column) else "note")


def _has_levels(column: pd.Series) -> bool:
    return 0 < 2 * len(set(levels(column)) - {""}) <= max(len(column), 4)


def _condition(column: pd.Series) -> Column | None:
    """A setting of the evaluation's attack, under any name. `adam_eps` and `steps` are none."""
    found, is_text = words(str(column.name)), not is_numeric(column)
    rest = found - _ATTACK - _FILLERS
    if found & _TRAINING or not (is_text or rest <= _RADIUS | _STRENGTH):
        return None
    values = set(levels(column).str.casefold()) - {""}
    is_radius = rest and rest <= _RADIUS and found != {"budget"}
    if is_radius and (_has_levels(column) or found <= _EPS):
        return STANDARD["eps"]
    if values and all(re.fullmatch(r"[\d.]+ ?/ ?255", value) for value in values):
        return STANDARD["eps"]
    is_strength = rest and rest <= _STRENGTH and found & _ATTACK and found & {"eval", "test"}
    is_attack = is_text and not rest and found & {"attack", "atk", "threat", "perturbation"}
    is_norm = values & {"linf", "l_inf", "l-inf", "l∞"} or (rest == {"norm"} and "inf" in values)
    is_setting = is_strength or is_attack or is_norm
    return STANDARD["attack"] if is_setting and _has_levels(column) else None


def may_be_condition(column: pd.Series) -> bool:
    """`pgd_steps` may be those of the training, and `max_eps` may be a measure."""
    found = words(str(column.name))
    rest = found - _ATTACK - _FILLERS
    if rest and rest <= _STRENGTH and found & {*_ATTACK, "eval", "test"}:
        return _has_levels(column)
    is_dataset = "dataset" in found and not is_numeric(column)
    return is_dataset or (bool(rest) and rest <= {*_EPS, "budget"})


def guess_unit(column: pd.Series, given: str | None) -> Unit | None:
    """Percent or fraction. None if the column does not hold shares of the examples at all."""
    name = str(column.name)
    standard, found = STANDARD.get(name), words(name)
    if standard and standard.unit == "points":  # other people's gaps may be those of losses
        return "points" if given == "percent" else None
    is_accuracy = not found & _ERROR and _ACCURACY.search(" ".join([snake_case(name), *found]))
    is_error = found & _ERROR and (standard or found <= _ERROR or found & (_SPLITS | _ATTACK))
    if found & _NOT_RATES:
        return None
    if is_accuracy or is_error:
        return share_unit(column, bool(is_accuracy), bool(found & _ATTACK), given)
    rate = rate_of(name)  # it also knows shorter names, such as `trainacc` and `tst_err`
    if rate and not rate.variant and (rate.split or rate.images == "robust"):
        return share_unit(column, not rate.is_error, rate.images == "robust", given)
    return None


def share_unit(
    column: pd.Series, is_accuracy: bool, is_robust: bool, given: str | None
) -> Unit | None:
    """The unit of an accuracy or an error. None if most of its values fit neither unit."""
    values = pd.to_numeric(column, errors="coerce").dropna()
    small, large = values[values.between(0, 1)], values[values.between(1, 100, "right")]
    if 2 * (len(small) + len(large)) <= len(values):
        return None
    # An error or a robust accuracy may be under 1%, but a clean accuracy hardly is.
    if given == "percent" and (not is_accuracy or is_robust):
        return "percent"
    is_training = words(str(column.name)) & _TRAINING
    is_apart = large.min() > 10 * small.max() and (is_accuracy or not is_training)
    if is_apart and (100 * small).between(large.min() / 2, large.max() * 2).all():
        raise Refusal(
            f"Column '{column.name}' mixes fractions ({small.iloc[0]:g} in data row "
            f"{small.index[0] + 1}) with percent ({large.iloc[0]:g} in data row "
            f"{large.index[0] + 1}). Give the whole column in one unit. If all of it is in "
            "percent, say so with target_unit=percent."
        )
    has_typos = is_accuracy and len(small) > len(large) and large.max() < 2 and not is_robust
    return "fraction" if large.empty or has_typos else "percent"


def guess_factors(frame: pd.DataFrame, kept: pd.Index, known: Schema, guessed: Schema) -> list[str]:
    """The factors among the columns that are not `known`. `kept` are the rows that pass `where`."""
    described = [name for name in known if known[name].role == "factor"]
    by_epoch = (known | guessed).get("epoch") == EPOCH_ID

    def repeats(more: list[str], rows: pd.DataFrame = frame) -> int:
        design = list(dict.fromkeys([*described, *more]))
        rows = rows.drop_duplicates("run_id", keep="last") if by_epoch else rows
        keys = key_levels(rows, design)
        return keys.duplicated([*design, "seed"]).sum()

    factors = [name for name in guessed if name in FACTORS]
    if not is_ours(frame):
        return [] if repeats(factors, frame.loc[kept]) else factors
    if "run_id" in known and not repeats([]):
        return []
    results = {*STANDARD, *built_in_measures(*MEASURE_FILES)} - {"dataset"}
    others = sorted(name for name in guessed if name not in results and trackers.is_result(name))
    counts = {name: levels(frame[name]).nunique() for name in others}
    laid_out = [] if "run_id" in known else _before_seed(list(frame), results - {"eps"})
    keys = set(RECIPE_KEYS) - {"norm", "precision", "dataset"}  # these may be measures, or constant
    settings = [name for name in others if name.partition(".")[0] in keys]
    varied = [name for name in others if 2 * counts[name] > len(frame) and name not in settings]
    measured = [name for name in varied if is_numeric(frame[name])]
    factors = [*laid_out, *sorted(factors, key=FACTORS.index), *settings]
    # Any other column is a factor only if it tells rows apart that nothing with fewer levels does.
    free = [n for n in others if n not in factors and n not in measured]
    factors = list(dict.fromkeys([*factors, *free]))
    fewest = repeats(factors)
    doubtful = [name for name in factors if name in free or name in measured]
    for name in sorted(doubtful, key=lambda name: -counts[name]):
        if repeats([other for other in factors if other != name]) == fewest:
            factors.remove(name)
    # Repeated rows in a study's table are an error. In any other, they refute the guess.
    is_study = laid_out or "selected_on" in frame
    return factors if is_study or not repeats(factors, frame.loc[kept]) else []


def _before_seed(names: list[str], results: set[str]) -> list[str]:
    """The factors as earlier releases laid them out, unless the columns have been moved since."""
    between = names[names.index("run_id") + 1 : names.index("seed")] if "seed" in names else []
    factors = [name for name in between[1:] if name != "state"]
    is_intact = between[:1] in (["checkpoint"], ["epoch"]) and results.isdisjoint(factors)
    return factors if is_intact else []
