import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent


def skip_or_fail(reason):
    """A user's machine may lack something. CI may not."""
    if os.environ.get("CI"):
        pytest.fail(reason)
    pytest.skip(reason)


def start(verb, *args, cwd, env=None, **options):
    """Start `python -m robustgap.VERB ARGS` in `cwd`."""
    return subprocess.Popen(
        [sys.executable, "-m", f"robustgap.{verb}", *map(str, args)],
        cwd=cwd,
        env={**os.environ, "PYTHONPATH": str(ROOT), "COLUMNS": "200", **(env or {})},
        text=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        **options,
    )


def run(verb, *args, cwd, env=None, code=0):
    """Run a command to its end, check its exit status, and return all that it printed."""
    with start(verb, *args, cwd=cwd, env=env) as process:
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
