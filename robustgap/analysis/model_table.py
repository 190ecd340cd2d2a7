"""Reading a manifest of models that were trained elsewhere, and writing their table."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from robustgap.analysis.cells import csv_text
from robustgap.analysis.columns import ERRORS, UNNAMED, text
from robustgap.analysis.table_reader import read_table
from robustgap.config.manifest_rows import NOT_FACTORS, column_key, is_setting
from robustgap.errors import Refusal
from robustgap.store.files import write_text

Row = dict[str, str]


def read_manifest(path: Path, measures: Collection[str]) -> list[Row]:
    """Each row's cells as text, by setting or factor."""
    table = read_table(path, footnotes=False)
    table = table[[name for name in table if not name.startswith(UNNAMED)]]
    keys = [column_key(name) for name in table]
    if not {"checkpoint", "robustbench"} & set(keys) or table.empty:
        raise Refusal(
            f"{path} needs a column called checkpoint, and one row per file. It has "
            f"{len(table)} rows and the columns {', '.join(table)}."
        )
    for key, count in Counter(keys).items():
        if count > 1:
            names = " and ".join(name for name in table if column_key(name) == key)
            raise Refusal(f"In {path}, the columns {names} both give {key}. Rename one of them.")
        if key.lower() in (*ERRORS, *measures, "run_id", "attack", "test_size", "flags"):
            raise Refusal(f"In {path}, the column {key} has the name of a result. Rename it.")
    return [dict(zip(keys, map(text, row), strict=True)) for row in table.itertuples(index=False)]


def factor_levels(manifest: Sequence[Row]) -> list[Row]:
    """Each row's factors, followed by its seed. A setting is a factor only if it varies."""
    factors = [
        key
        for key in manifest[0]
        if key not in (*NOT_FACTORS, "seed")
        and (not is_setting(key) or len({row[key] for row in manifest}) > 1)
    ]
    # Without a seed column, models that share all factors are numbered as repeats.
    repeats, levels = Counter[tuple[str, ...]](), []
    for row in manifest:
        cell = tuple(row[key].casefold() for key in factors)
        levels.append(
            {key: row[key] for key in factors} | {"seed": row.get("seed", str(repeats[cell]))}
        )
        repeats[cell] += 1
    return levels


def write_model_table(path: Path, rows: Sequence[Mapping[str, object]]) -> None:
    columns = list(dict.fromkeys(column for row in rows for column in row))
    write_text(path, csv_text([columns, *([row.get(name) for name in columns] for row in rows)]))
