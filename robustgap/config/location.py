"""Where conf/ is: inside the package when installed from a wheel, beside it in a checkout."""

from functools import cache
from pathlib import Path
from typing import Any

import yaml

PACKAGE = Path(__file__).resolve().parent.parent
CONF = PACKAGE / "conf" if (PACKAGE / "conf").is_dir() else PACKAGE.parent / "conf"


@cache
def built_in(group: str, option: str) -> dict[str, Any]:
    """One of the package's own YAML files, which is shared and must not be changed."""
    return yaml.safe_load((CONF / group / f"{option}.yaml").read_text())
