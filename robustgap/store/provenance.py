"""The versions and the git commit of the code that produced a result."""

import platform
import subprocess
from functools import cache
from importlib.metadata import version
from typing import Any

import robustgap
from robustgap.config.conf_files import PACKAGE_DIR

COMMIT_FILE = "COMMIT"  # holds the commit in the copy of the package that SLURM jobs run


@cache
def provenance() -> dict[str, Any]:
    versions = {"robustgap": robustgap.__version__, "python": platform.python_version()}
    versions |= {name: version(name) for name in ("torch", "numpy")}
    return {"versions": versions, "commit": _commit()}


def _commit() -> str | None:
    if (PACKAGE_DIR / COMMIT_FILE).exists():
        return (PACKAGE_DIR / COMMIT_FILE).read_text() or None
    # An installed copy may lie inside some other project's repository.
    if not (PACKAGE_DIR.parent / ".git").exists():
        return None
    command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    try:
        return subprocess.check_output(
            command, cwd=PACKAGE_DIR, text=True, stderr=subprocess.DEVNULL, timeout=10
        ).strip()
    except (OSError, subprocess.SubprocessError):
        return None
