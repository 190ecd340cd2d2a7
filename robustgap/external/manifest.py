"""Reading a manifest: a table with one row per model, whose cells are settings and factors."""

import re
import shlex
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

import pandas as pd

from robustgap.config.compose import CONFIG_ERRORS, Config, compose, explain
from robustgap.config.measure_config import CHECK_COLUMNS
from robustgap.config.overrides import Override, parse_command_line
from robustgap.errors import Refusal
from robustgap.external.cells import parse_columns
from robustgap.external.table_reader import UNNAMED, read_table
from robustgap.results.columns import ERROR_COLUMNS, text

Row = dict[str, str]

ALIASES = {
    **dict.fromkeys(("file", "path", "filename"), "checkpoint"),
    **dict.fromkeys(("architecture", "arch"), "model"),
    **{"mean": "dataset.mean", "std": "dataset.std", "model._target_": "model"},
}
SETTINGS = (
    *("checkpoint", "entry", "init", "init_entry", "robustbench"),
    *("model", "dataset", "eps", "norm", "precision", "probe"),
)
RESULTS = (*ERROR_COLUMNS, *CHECK_COLUMNS, "run_id", "attack", "test_size", "flags")
PATHS = ("checkpoint", "init", "dataset.path")
# Hydra never sees these, because it would read `0100`, `null` or `${x}` as something else.
LITERAL = (*PATHS, "entry", "init_entry", "robustbench")
# These say where a model is and how to feed it. They are not what an experiment varies.
NOT_FACTORS = (*PATHS, "init_entry", "robustbench", "dataset.mean", "dataset.std")
# R writes NA for an empty cell. In other columns, it may as well be a value that went missing.
OPTIONAL = ("entry", "init", "init_entry", "robustbench", "settings", "model.")


def read_manifest(path: Path, measures: Collection[str]) -> list[Row]:
    """Each row's cells as they were typed, by setting or factor."""
    table = read_table(path, footnotes=False, as_text=True)
    names = [name for name in table if not name.startswith(UNNAMED)]
    keys = list(map(_column_key, names))
    if not {"checkpoint", "robustbench"} & set(keys) or table.empty:
        raise Refusal(
            f"{path} needs a column called checkpoint, and one row per file. It has "
            f"{len(table)} rows and the columns {', '.join(names)}."
        )
    for key, count in Counter(keys).items():
        if count > 1:
            both = " and ".join(name for name in names if _column_key(name) == key)
            raise Refusal(f"In {path}, the columns {both} both give {key}. Rename one of them.")
        if key.lower() in RESULTS or key.lower() in measures:
            raise Refusal(f"In {path}, the column {key} has the name of a result. Rename it.")
    columns = [_cells(key, table[name]) for key, name in zip(keys, names, strict=True)]
    return [dict(zip(keys, row, strict=True)) for row in zip(*columns, strict=True)]


def _cells(key: str, column: pd.Series) -> list[str]:
    """Only the way in which a program writes numbers is undone, as in `0,5` or `4.0`."""
    typed, delimiter = list(map(text, column)), column.attrs.get("delimiter", ",")
    if not _is_setting(key):
        return [re.sub(r"^(-?\d+),(\d+)$", r"\1.\2", c) if delimiter == ";" else c for c in typed]
    typed = ["" if cell == "NA" and key.startswith(OPTIONAL) else cell for cell in typed]
    if key in LITERAL or any("%" in cell for cell in typed):
        return typed
    parsed = parse_columns({key: typed}, list(column.index), delimiter)[key]
    return [text(value) or cell for value, cell in zip(parsed, typed, strict=True)]


def factor_levels(manifest: Sequence[Row]) -> list[Row]:
    """Each row's factors, followed by its seed. A setting is a factor only if it varies."""
    factors = [
        key
        for key in manifest[0]
        if key not in (*NOT_FACTORS, "seed")
        and (not _is_setting(key) or len({row[key] for row in manifest}) > 1)
    ]
    # Without a seed column, models that share all factors are numbered as repeats.
    repeats, levels = Counter[tuple[str, ...]](), []
    for row in manifest:
        cell = tuple(row[key].casefold() for key in factors)
        seed = row.get("seed", str(repeats[cell]))
        levels.append({key: row[key] for key in factors} | {"seed": seed})
        repeats[cell] += 1
    return levels


def row_settings(row: Row, folder: Path) -> tuple[Row, Row]:
    """A row's literal settings, with paths relative to `folder`, and its other settings."""
    if bool(row.get("checkpoint")) == bool(row.get("robustbench")):
        raise Refusal("Give the row either a checkpoint file or a RobustBench name.")
    given = {key: cell for key, cell in row.items() if cell and _is_setting(key)}
    try:
        more = map(Override, shlex.split(given.pop("settings", "")))
    except ValueError as error:
        raise Refusal(f"Its settings cannot be read ({error}). Write KEY=VALUE.") from None
    given |= {_column_key(one.key): one.value for one in more}
    given |= {key: str(folder / Path(given[key]).expanduser()) for key in PATHS if key in given}
    return {key: given.pop(key) for key in LITERAL if key in given}, given


def row_config(config: Config, settings: Mapping[str, str], without: Collection[str]) -> Config:
    """The command's configuration with a row's settings, and `without` some of its own."""
    own = [one for pair in settings.items() if (one := _override(*pair, config))]
    # A row's own model replaces the command's, along with the settings of that model.
    roots = {*without, *(one.root for one in own if one.key == "model")}
    keys = {override.key for override in own}
    shared = [one for one in config.overrides if one.key not in keys and one.root not in roots]
    folders = [f"--config-dir={path}" for path in config.raw["import_paths"]]
    try:
        return compose(config.verb, [*shared, *parse_command_line([*folders, *own]).overrides])
    except CONFIG_ERRORS as error:
        raise Refusal(explain(error)) from None


def _column_key(column: str) -> str:
    """The setting that a column names, in any letter case. Other columns keep their name."""
    key = ALIASES.get(column.lower(), column.lower())
    if key in (*SETTINGS, *ALIASES.values(), "settings", "seed"):
        return key
    root, dot, rest = column.partition(".")
    return f"{root.lower()}.{rest}" if dot and root.lower() in SETTINGS else column


def _is_setting(key: str) -> bool:
    return key == "settings" or key.partition(".")[0] in SETTINGS


def _override(key: str, value: str, config: Config) -> Override | None:
    """A manifest is data. It can choose among the user's models, but it cannot name code to run."""
    given, is_known = f"{key}={value}", key.partition(".")[0] in SETTINGS
    if not (is_known and re.fullmatch(r"[\w.]+", key) and value) or re.search(r"\$\\*\{", value):
        raise Refusal(f"A manifest cannot set {given}. It can set {', '.join(SETTINGS)}.")
    if value.startswith("#"):
        raise Refusal(
            f"Its {key} is {value}, the error of a spreadsheet's formula. Fix the cell, or empty "
            "it to use the command's setting."
        )
    if key == "model" and value == config.raw["model"]["_target_"]:
        return None
    is_option = re.fullmatch(r"[\w-]+(\.yaml)?", value)
    if key == "dataset" and not is_option:  # a path could load a YAML file that names a function
        raise Refusal(f"In a manifest, {given} must be a name. A file goes in dataset.path.")
    if "_target_" in given or (key == "model" and not is_option):
        raise Refusal(
            f"A manifest cannot name a function to run, as {given} does. Write the function's path "
            "in a file DIR/model/NAME.yaml as '_target_: PATH', give the command --config-dir DIR, "
            "and put NAME in the manifest."
        )
    if key in ("dataset.mean", "dataset.std"):
        value = f"[{','.join(value.strip('[]() ').replace(',', ' ').replace(';', ' ').split())}]"
    return Override(f"{'++' * key.startswith('model.')}{key}={value}")
