"""The package's own YAML files. conf/ is inside the package in a wheel, and beside it in git."""

import re
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path
from typing import Any

import yaml

from robustgap.errors import suggest

PACKAGE_DIR = Path(__file__).resolve().parent.parent
CONF_DIR = PACKAGE_DIR / "conf" if (PACKAGE_DIR / "conf").is_dir() else PACKAGE_DIR.parent / "conf"


def read_yaml(file: Path) -> Any:
    with file.open("rb") as stream:
        return yaml.safe_load(stream) or {}


@cache
def read_conf(group: str, option: str) -> dict[str, Any]:
    """The content of conf/<group>/<option>.yaml. It is cached, so do not change it."""
    return read_yaml(CONF_DIR / group / f"{option}.yaml")


def mappings(node: Any) -> Iterator[dict[Any, Any]]:
    """Every dict in nested dicts and lists."""
    if isinstance(node, dict):
        yield node
        node = list(node.values())
    if isinstance(node, list):
        for item in node:
            yield from mappings(item)


@cache
def groups() -> frozenset[str]:
    return frozenset(entry.name for entry in CONF_DIR.iterdir() if entry.is_dir()) - {"hydra"}


def group_options(group: str, user_dirs: Iterable[Path] = ()) -> list[str]:
    folders = CONF_DIR, *user_dirs
    return sorted({file.stem for folder in folders for file in (folder / group).glob("*.yaml")})


@cache
def known_keys() -> frozenset[str]:
    """The groups and top-level keys of all commands."""
    return groups().union(*map(read_yaml, CONF_DIR.glob("*.yaml"))) - {"defaults"}


def no_such_key(key: str) -> str:
    """The message for an unknown top-level key. It may be a setting of a group."""
    nodes = [item for file in sorted(CONF_DIR.glob("*.yaml")) for item in read_yaml(file).items()]
    for group in sorted(groups() - {"study", "dataset"}):
        nodes += [(group, read_conf(group, option)) for option in group_options(group)]
    found = dict.fromkeys(f"{g}.{key}" for g, node in nodes if type(node) is dict and key in node)
    hint = f"Did you mean {' or '.join(found)}?"
    hint = hint if found else suggest(key.partition(".")[0], known_keys())
    return f"There is no setting '{key}'. {hint}"


def documented_defaults(verb: str) -> dict[str, str]:
    """For each top-level key, the lines of YAML that give its default and describe it."""
    files = (CONF_DIR / f"{name}.yaml" for name in ("base", "grid", "analysis", "sources", verb))
    text = "".join(file.read_text() for file in files)
    return {match[1]: match[0] for match in re.finditer(r"^(\w+):.*(?:\n .*)*", text, re.MULTILINE)}


def reads_path(dataset: str) -> bool:
    """Whether a data set is made from `dataset.path`. If so, its YAML file has that key."""
    is_built_in = dataset in group_options("dataset")
    return is_built_in and "path" in read_conf("dataset", dataset)["dataset"]
