"""What the report says about a run that has a flag."""

import math
import shutil
from dataclasses import replace

import pytest
from helpers import ROOT, collected

from robustgap.results.study_table import FLAGS
from robustgap.store.run import Run
from robustgap.store.studies import load_plan


@pytest.mark.parametrize("images", ["validation", "test"])
def test_a_flag_comes_with_only_the_numbers_that_raised_it(tmp_path, images):
    out = shutil.copytree(ROOT / "tests/format1", tmp_path / "out")
    plan = load_plan(out, "demo")
    run = Run.at(out, plan.tasks[0].id)
    run.save_result(replace(run.result(), flags=("chance", "collapsed", "test_in_train")))
    split, history = "val" if images == "validation" else "test", run.history()
    for row in history:
        row |= {"val_error": math.nan, "val_robust_error": math.nan}
        row |= {f"{split}_error": 90, f"{split}_robust_error": 99 if row is history[-1] else 60}
    run.save_history(history)
    details = {problem.kind: problem.detail for problem in collected(plan, out)[1].problems}
    assert details["chance"].endswith(f": its {images} accuracy was 10.0%")
    assert details["collapsed"].endswith(f": from 40.0% to 1.0% on {images} images")
    assert details["test_in_train"] == FLAGS["test_in_train"]
