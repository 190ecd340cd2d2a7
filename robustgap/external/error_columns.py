"""Find the errors and the gap in a table that has accuracies or errors under its own names."""

from collections.abc import Mapping
from dataclasses import replace

import pandas as pd

from robustgap.errors import Refusal
from robustgap.external import cells, column_meanings, trackers
from robustgap.external.column_meanings import Rate, rate_of
from robustgap.results.columns import ERROR_COLUMNS, text
from robustgap.results.table_schema import STANDARD, Column, Table
from robustgap.results.value_checks import check_difference, checked_numbers

_HELD_OUT = "test", "val", ""  # the best first. A plain `robust_acc` is on held-out images.
Pair = tuple[Rate, Rate]  # on training images, and on held-out images


def find_rates(frame: pd.DataFrame) -> list[Rate]:
    rates = filter(None, (rate_of(name) for name in frame if trackers.is_result(name)))
    filled = (rate for rate in rates if frame[rate.column].notna().any())
    return [rate for rate in filled if column_meanings.is_numeric(frame[rate.column])]


def find_pairs(frame: pd.DataFrame) -> dict[str, Pair]:
    """The likeliest pair of columns for `robust_error`, and the one for `error`."""

    def doubt(pair: Pair) -> tuple[int, ...]:
        train, test = pair
        is_ours = {train.column, test.column} <= STANDARD.keys()  # as `roles` makes them
        differs, is_weak = train.attack != test.attack, "fgsm" in test.attack
        # A log may have its test accuracy or its strongest attack only for the final model.
        is_final = is_log and frame[test.column].count() <= 2 * frame["run_id"].nunique()
        split = _HELD_OUT.index(test.split)
        return is_final, not is_ours, len(test.variant), split, is_weak, differs

    rates, found = find_rates(frame), {}
    is_log = "epoch" in frame and column_meanings.is_log(frame)
    if not any(rate.split == "train" for rate in rates):  # Keras has `accuracy` and `val_accuracy`
        rates = [r._replace(split="train") if f"val_{r.column}" in frame else r for r in rates]
    for name, images in ("robust_error", ["robust"]), ("error", ["clean", ""]):
        alike = [rate for rate in rates if rate.images in images]
        pairs = [
            (train, test)
            for train in alike
            for test in alike
            if train.split == "train" != test.split and train.variant == test.variant
        ]
        if pairs:
            found[name] = min(pairs, key=doubt)
    return found


def percent_errors(
    frame: pd.DataFrame, pairs: Mapping[str, Pair], unit: str | None
) -> pd.DataFrame:
    """The pairs' columns as errors in percent, under the standard names."""
    errors, units = {}, {}
    for kind, pair in pairs.items():
        for split, rate in zip(("train", "test"), pair, strict=True):
            name, column = f"{split}_{kind}", frame[rate.column]
            if not pd.api.types.is_numeric_dtype(column):
                column = column.mask(column.map(text).map(cells.is_missing))
            is_robust = kind == "robust_error"
            guessed = column_meanings.share_unit(column, not rate.is_error, is_robust, unit)
            column = column.set_axis(column.index + 1)  # messages count rows from 1
            numbers = checked_numbers(column, guessed or "percent")
            numbers = numbers * (100 if guessed == "fraction" else 1)
            errors[name] = numbers if rate.is_error else 100 - numbers
            if (numbers > 0).any():
                units[rate.column] = Column("error", guessed)
    check_difference(list(units), units)
    return pd.DataFrame(errors, frame.index).round(10)  # so that 0.3 - 0.1 ties with 0.4 - 0.2


def with_gap(table: Table, unit: str | None, spelled: Mapping[str, str]) -> Table:
    """Add the standard errors and the gap, if there is a pair. `spelled` has the file's names."""
    frame, pairs = table.frame, find_pairs(table.frame)
    if not pairs:
        return table
    kind, (train, test) = next(iter(pairs.items()))
    first, second = (spelled.get(rate.column, rate.column) for rate in (train, test))
    attacked = [
        rate for rate in find_rates(frame) if rate.images == "robust" and rate.split != "train"
    ]
    if kind == "error" and attacked and not train.images:
        raise Refusal(_unclear_training(first, second, attacked[0], spelled))
    errors = percent_errors(frame, pairs, unit)
    errors["gap"] = (errors[f"test_{kind}"] - errors[f"train_{kind}"]).round(10)
    if kind == "robust_error":
        errors["test_robust_acc"] = (100 - errors["test_robust_error"]).round(10)

    schema = dict(table.schema) | dict.fromkeys((train.column, test.column), Column("note"))
    # The file's own column stays, in its own unit, if it is spelled differently from ours.
    kept = {name: spelled[name] for name in errors if spelled.get(name, name) != name}
    schema |= {kept[name]: schema[name] for name in kept if name in schema}
    frame = frame.rename(columns=kept).assign(**errors)
    schema = {name: column for name, column in schema.items() if name in frame}
    note = f"The gap is that between '{first}' and '{second}', in percentage points."
    if kind == "error":
        note += " Their names do not mention an attack."
    if test.split == "val":
        note += " The validation images stand in for test images."
    note += " target=A-B takes another pair."
    schema |= {name: STANDARD[name] for name in errors}
    return replace(table, frame=frame, schema=schema, notes=(*table.notes, note))


def with_errors(table: Table, unit: str | None, target: str) -> Table:
    """A log that has its own target still needs the standard errors for its curves."""
    frame = table.frame
    others = [rate.column for rate in find_rates(frame) if rate.column not in target]
    pairs = find_pairs(frame.drop(columns=others)) or find_pairs(frame)
    if not pairs or {*frame} & {*ERROR_COLUMNS} - {"gap"}:
        return table
    train, test = next(iter(pairs.values()))
    errors = percent_errors(frame, pairs, unit)
    schema = {**table.schema, **{name: STANDARD[name] for name in errors}}
    note = f"The curves of the errors are those of '{train.column}' and '{test.column}'."
    return replace(table, frame=frame.assign(**errors), schema=schema, notes=(*table.notes, note))


def _unclear_training(train: str, clean: str, robust: Rate, spelled: Mapping[str, str]) -> str:
    """Many loops log the accuracy on their attacked batches as a plain `train_acc`."""
    order = -1 if robust.is_error else 1
    attacked, plain = (
        "-".join([train, test][::order])
        for test in (spelled.get(robust.column, robust.column), clean)
    )
    return (
        f"The name '{train}' does not say whether its images were attacked. If they were, put "
        f"'robust' in that name, or give 'target={attacked}'. If not, give 'target={plain}'."
    )
