"""From a manifest's cells to planned work."""

import csv
import os
from itertools import product

import numpy as np
import openpyxl
import pytest
import torch
from external.measuring_files import planned
from helpers import ROOT
from measures.measuring import digits

from robustgap import models
from robustgap.analysis import AnalysisSettings, read_table
from robustgap.errors import Refusal
from robustgap.external.model_table import write_external_table
from robustgap.external.table_import import import_results
from robustgap.scheduling.run_status import run_statuses
from robustgap.scheduling.stages import measure_task

NAMES = ["0100", "100", "ep${x}.pt", "1.10", "null", "TRUE", "1e3", "a b, c's.pt", "#1.pt", "NA"]


@pytest.fixture
def plan_of(tmp_path):
    x, y = digits()
    np.savez(tmp_path / "data.npz", x_train=x[:20], y_train=y[:20], x_test=x[-20:], y_test=y[-20:])
    for name in NAMES:
        torch.save(models.tiny_cnn(depth=1, width=4).state_dict(), tmp_path / name)

    def plan_of(*rows, name="m.csv", delimiter=",", more=()):
        if name.endswith(".xlsx"):
            book = openpyxl.Workbook()
            for row in rows:
                book.active.append(row)
            book.save(tmp_path / name)
        else:
            with (tmp_path / name).open("w", newline="") as file:
                csv.writer(file, delimiter=delimiter).writerows(rows)
        settings = "model=tiny_cnn", "model.depth=1", "model.width=4", "measures=errors"
        settings += "probe.steps=1", "attack_check=false"
        return planned(tmp_path, f"manifest={tmp_path / name}", *settings, *more)

    return plan_of


@pytest.mark.parametrize("name", ["m.csv", "m.xlsx"])
def test_files_and_entries_are_taken_as_they_were_typed(plan_of, tmp_path, name):
    rows = [[file, file, file] for file in NAMES[:-1]]
    plan, rejected, _ = plan_of(["file", "init", "entry"], *rows, ["NA", "NA", "NA"], name=name)
    found = [(t.external.checkpoint, t.external.init, t.external.entry) for t in plan.tasks]
    assert found[:-1] == [(tmp_path / file, tmp_path / file, file) for file in NAMES[:-1]]
    assert found[-1] == (tmp_path / "NA", None, None) and not rejected


def test_a_column_of_numbered_files_and_a_data_path_with_a_dollar_sign(plan_of, tmp_path):
    os.link(tmp_path / "data.npz", tmp_path / "${d}.npz")
    plan, _, _ = plan_of(["file", "dataset.path"], ["0100", "${d}.npz"], ["100", ""])
    assert [cell.checkpoint for cell in plan.cells] == ["0100", "100"]
    assert [t.recipe.dataset.path for t in plan.tasks] == [
        str(tmp_path / name) for name in ("${d}.npz", "data.npz")
    ]


def test_levels_stay_apart_from_the_manifest_to_the_analysed_table(plan_of, tmp_path):
    versions, codes = ["1.1", "1.10", "1.1", "1.1"], ["007", "007", "7", "007"]
    plan, _, runtime = plan_of(["file", "version", "code"], *zip(NAMES, versions, codes))  # noqa: B905
    assert [cell.levels["seed"] for cell in plan.cells] == ["0", "0", "0", "1"]
    for task in plan.tasks:
        measure_task(task, runtime)
    write_external_table(plan, tmp_path)
    table = read_table(plan.page(tmp_path))
    assert (list(table.version), list(table.code)) == (versions, codes)
    assert list(table.checkpoint) == NAMES[:4]


def test_a_measure_with_the_name_of_a_validation_column_is_ranked(plan_of, tmp_path):
    own = "+measures.val_acc._target_=robustgap.measures.num_params"
    plan, _, runtime = plan_of(["file", "method"], ["100", "at"], more=[own])
    measure_task(plan.tasks[0], runtime)
    write_external_table(plan, tmp_path)
    table = import_results(read_table(plan.page(tmp_path)), AnalysisSettings())
    assert table.measures == ("val_acc.val_acc",)


def test_a_setting_that_is_no_value_is_not_taken_for_the_default(plan_of):
    keys = ["eps", "probe.steps", "model.width", "mean", "norm"]
    cells = ["#DIV/0!", "#N/A", "#REF!", "n/a", "NaN", "-", "?", "0.5%", "NA"]
    cases = [case for case in product(keys, cells) if case != ("model.width", "NA")]
    rows = (["100", *(cell if name == key else "" for name in keys)] for key, cell in cases)
    plan, rejected, _ = plan_of(["file", *keys], *rows, ["0100", *[""] * len(keys)])
    assert [cell.checkpoint for cell in plan.cells] == ["0100"]
    for (key, cell), (_, cause) in zip(cases, rejected, strict=True):
        assert key in cause and (cell != "#DIV/0!" or "is #DIV/0!" in cause)


def test_numbers_are_read_as_a_spreadsheet_or_pandas_writes_them(plan_of):
    rows = ["100", "0,1", "8.0", "0,50"], ["0100", "", "", "0,5"]
    plan, _, _ = plan_of(["file", "eps", "model.width", "lr"], *rows, delimiter=";")
    assert [task.measuring.attack.eps for task in plan.tasks] == [0.1, 8 / 255]
    assert [task.recipe.model.params["width"] for task in plan.tasks] == [8, 4]
    assert [cell.levels["lr"] for cell in plan.cells] == ["0.50", "0.5"]


def test_a_manifest_cannot_load_a_yaml_file_by_its_path(plan_of, tmp_path):
    (tmp_path / "other.yaml").write_text("# @package _global_\nmodel:\n  _target_: os.getcwd\n")
    path = os.path.relpath(tmp_path / "other", ROOT / "conf" / "dataset")
    rows = [path, "", ""], ["", f"dataset@_global_={path}", ""], ["", "", r"$\{seed\}"]
    header = ["file", "dataset", "settings", "model.width"]
    plan, rejected, _ = plan_of(header, *(["100", *row] for row in rows))
    assert not plan.tasks and ["manifest" in cause for _, cause in rejected] == [True] * 3


def test_a_replaced_file_is_never_given_the_values_of_the_one_before(plan_of, tmp_path):
    before, _, runtime = plan_of(["file", "method"], ["100", "at"])
    measure_task(before.tasks[0], runtime)
    assert run_statuses(before.tasks, tmp_path)[0].state == "done"
    os.replace(tmp_path / "0100", tmp_path / "100")
    after, _, _ = plan_of(["file", "method"], ["100", "at"])
    assert run_statuses(after.tasks, tmp_path)[0].state == "todo"
    with pytest.raises(Refusal, match="has changed"):
        measure_task(before.tasks[0], runtime)
