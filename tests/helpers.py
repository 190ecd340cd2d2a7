import contextlib
import dataclasses
import functools
import json
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from robustgap.config.component import add_import_paths
from robustgap.config.compose import compose
from robustgap.config.overrides import parse_command_line
from robustgap.config.parsing import parse_runtime
from robustgap.planning import grid
from robustgap.results.study_table import collect_study
from robustgap.scheduling.run_status import run_statuses
from robustgap.store.run import Run

ROOT = Path(__file__).resolve().parent.parent
PYTHONPATH = os.pathsep.join(map(str, (ROOT, ROOT / "tests/fast_start")))


def skip_or_fail(reason):
    """A user's machine may lack something. CI may not."""
    if os.environ.get("CI"):
        pytest.fail(reason)
    pytest.skip(reason)


def environment(more=None):
    return {**os.environ, "PYTHONPATH": PYTHONPATH, "COLUMNS": "200", **(more or {})}


def start(verb, *args, cwd, env=None, **options):
    """Start `python -m robustgap.VERB ARGS` in `cwd`."""
    return subprocess.Popen(
        [sys.executable, "-m", f"robustgap.{verb}", *map(str, args)],
        cwd=cwd,
        env=environment(env),
        text=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        **options,
    )


def run(verb, *args, cwd, env=None, code=0, fresh=False):
    """Run a command to its end, check its exit status, and return all that it printed.

    command_server.py forks it, unless it is `fresh` or `env` has a setting for Python's start.
    """
    if not fresh and not any(name.startswith(("PYTHON", "FAST_CLOCK")) for name in env or ()):
        status, output = run_forked(["-m", f"robustgap.{verb}", *args], cwd, environment(env))
    else:
        with start(verb, *args, cwd=cwd, env=env) as process:
            try:
                output = process.communicate(timeout=500)[0]
            finally:
                process.kill()
        status = process.returncode
    assert status == code, output
    return output


@functools.cache
def _server():
    command = [sys.executable, ROOT / "tests/fast_start/command_server.py"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    return subprocess.Popen(command, cwd=ROOT, env=environment(), text=True, **pipes)


def run_forked(command, cwd, env):
    """The exit status and the output of `python COMMAND`."""
    server = _server()
    with tempfile.NamedTemporaryFile("r") as output:
        request = {"command": list(map(str, command)), "cwd": os.path.abspath(cwd)}
        request |= {"env": env, "output": output.name}
        print(json.dumps(request), file=server.stdin, flush=True)
        child = None
        try:
            child = int(server.stdout.readline())
            return int(server.stdout.readline()), output.read()
        except BaseException:  # such as a timeout, after which its answer would reach the next test
            _server.cache_clear()
            server.kill()
            if child:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(child, signal.SIGKILL)
            raise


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
