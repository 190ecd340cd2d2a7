import dataclasses
import functools
import os
import subprocess
import sys

import pytest
from forked import PYTHONPATH, Forked, can_fork
from forked import ROOT as ROOT

from robustgap.config.component import add_import_paths
from robustgap.config.compose import compose
from robustgap.config.overrides import parse_command_line
from robustgap.config.parsing import parse_runtime
from robustgap.planning import grid
from robustgap.results.study_table import collect_study
from robustgap.scheduling.run_status import run_statuses
from robustgap.store.run import Run


def skip_or_fail(reason):
    """A user's machine may lack something. CI may not."""
    if os.environ.get("CI"):
        pytest.fail(reason)
    pytest.skip(reason)


def environment(more=None):
    return {**os.environ, "PYTHONPATH": PYTHONPATH, "COLUMNS": "200", **(more or {})}


def start(verb, *args, cwd, env=None, fresh=False, **options):
    """Start `python -m robustgap.VERB ARGS` in `cwd`.

    It is forked with its imports done, unless it is `fresh` or needs more than a fork can give.
    """
    command, env = ["-m", f"robustgap.{verb}", *map(str, args)], environment(env)
    if not fresh and set(options) <= {"start_new_session"} and can_fork(cwd, env):
        return Forked(command, cwd, env, **options)
    options |= {"text": True, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    return subprocess.Popen([sys.executable, *command], cwd=cwd, env=env, **options)


def run(verb, *args, cwd, env=None, code=0, fresh=False):
    """Run a command to its end, check its exit status, and return all that it printed."""
    with start(verb, *args, cwd=cwd, env=env, fresh=fresh) as process:
        try:
            output = process.communicate(timeout=500)[0]
        finally:
            process.kill()
    assert process.returncode == code, output
    return output


def refused(verb, *args, cwd, env=None):
    """Run a command that must be refused in a few lines, and return them."""
    output = run(verb, *args, cwd=cwd, env=env, code=2)
    assert "Traceback" not in output
    assert 1 <= len(output.strip().splitlines()) <= 4, output
    return output


def composed(*args, verb="train"):
    """The settings that a command would see, in this process."""
    line = parse_command_line(args)
    add_import_paths(line.config_dirs)
    search = [f"hydra.searchpath=[file://{folder}]" for folder in line.config_dirs]
    return compose(verb, [*line.overrides, *search])


def planned(*args):
    """The plan that `robustgap study ARGS` would follow."""
    return grid.expand(composed(*args, verb="study"))


def collected(plan, out, collect=collect_study):
    return collect(plan, out, run_statuses(plan.tasks, out))


TINY = (
    *("dataset=digits", "dataset.train_size=96", "dataset.val_size=32", "dataset.test_size=32"),
    *("epochs=3", "steps=2", "batch_size=32", "measures=basic", "device=cpu", "threads=1"),
)
"""Overrides for a run that takes a fraction of a second."""


@functools.cache
def _tiny(args):
    keys = {arg.partition("=")[0] for arg in args}
    settings = composed(*(arg for arg in TINY if arg.partition("=")[0] not in keys), *args)
    return grid.single_task(settings), parse_runtime(settings.settings)


def tiny(out, *args):
    """A quick task, its runtime and its run folder."""
    task, runtime = _tiny(args)
    return task, dataclasses.replace(runtime, out=out), Run.at(out, task.id)
