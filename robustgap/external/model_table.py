"""Writing the table of models that were trained elsewhere."""

import shlex
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import pandas as pd

from robustgap.config import Plan
from robustgap.config.parsing import MEASURE_FILES, built_in_measures
from robustgap.errors import Refusal, warn_once
from robustgap.external.table_reader import UNNAMED, read_schema, read_table
from robustgap.results.checkpoint_tables import collect_external
from robustgap.results.columns import ERROR_COLUMNS
from robustgap.results.table_schema import Table, write_table
from robustgap.store.files import dated_name, read_json, write_bytes


def write_external_table(plan: Plan, out: Path) -> str:
    """Write the table of the models that have their errors, and return the lines to print."""
    table, path = collect_external(plan, out), plan.page(out)
    if not (count := len(table.frame)):
        return ""
    write_model_table(path, table)
    part = f" ({count:,} of {len(plan.cells):,} models)" * (count < len(plan.cells))
    command = ["robustgap", "analyze", f"table={path}", f"name={plan.name}-report", f"out={out}"]
    return f"Table{part}: {path}" + f"\nFor the report, run: {shlex.join(command)}" * (count > 1)


def write_model_table(path: Path, table: Table) -> None:
    """Write the table, and keep the columns that the user has added to the one before."""
    if path.exists():
        # Release 0.2 listed its columns in a hidden file, and release 0.1 nowhere.
        hidden = path.with_name(".columns.json")
        known = read_schema(path) or (read_json(hidden) or {}).get("columns")
        ours = {*table.frame, *(known or [*ERROR_COLUMNS, *built_in_measures(*MEASURE_FILES)])}
        try:
            old = read_table(path, as_text=True)
            added = [name for name in old if name not in ours and not name.startswith(UNNAMED)]
            frame, is_whole = _with_columns(table.frame, old, added)
            table = replace(table, frame=frame)
            # Without a record, a column with one of our names may still be the user's.
            is_whole &= bool(known) or ours.isdisjoint(set(old) - set(frame))
        except Refusal:
            is_whole = False
        if not is_whole:
            backup = path.with_name(f"{dated_name('table')}.csv")
            write_bytes(backup, path.read_bytes())
            warn_once(f"Some cells of {path} have no place in the new table. See {backup.name}.")
    write_table(path, table)


def _with_columns(
    new: pd.DataFrame, old: pd.DataFrame, added: list[str]
) -> tuple[pd.DataFrame, bool]:
    """`new` with the `added` columns of `old`, and whether each of their cells found its row."""
    left, matched = old[(old[added] != "").any(axis=1)], dict[int, int]()
    # A row is the same model if it has the same weights, or else the same file name.
    for keys in ["checkpoint", "run_id"], ["run_id"], ["checkpoint"]:
        waiting = defaultdict(list)
        for at, *key in left.reindex(columns=keys).drop(list(matched.values())).itertuples():
            waiting[tuple(key)].append(at)
        for row, *key in new[keys].drop(list(matched)).itertuples():
            if matches := waiting[tuple(key)]:
                matched[row] = matches.pop(0)
    frame = new.join(left.loc[list(matched.values()), added].set_axis(list(matched)))
    order = [name for name in old if name in frame] if added else []
    return frame[list(dict.fromkeys([*order, *frame]))], len(matched) == len(left)
