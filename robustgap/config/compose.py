"""Composing the configuration. No other module imports Hydra or OmegaConf."""

import argparse
import math
import os
import re
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

import hydra
from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException, OverrideParseException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError
from yaml.constructor import SafeConstructor

from robustgap.config import limits
from robustgap.config.component import add_import_paths
from robustgap.config.conf_files import CONF_DIR, known_keys, no_such_key
from robustgap.config.overrides import OUR_LAUNCHER, CommandLine, Override
from robustgap.config.schema import Settings
from robustgap.errors import first_line

CONFIG_ERRORS = HydraException, OmegaConfBaseException, YAMLError
QUIET = "hydra/job_logging=none", "hydra/hydra_logging=none"


@dataclass(frozen=True)
class Config:
    """The configuration that Hydra composed, as plain data."""

    raw: Settings  # with interpolations not yet resolved
    choices: dict[str, Any]  # the option chosen for each group
    overrides: tuple[Override, ...]
    verb: str
    folders: tuple[Path, ...]  # conf/, and the folders that the user named as their own
    sweep: tuple[str, ...] = ()  # under -m, the arguments that describe all jobs
    typed: tuple[Override, ...] = ()  # the command's arguments, as the user typed them

    @property
    def settings(self) -> Settings:
        return resolve(self.raw)

    def given(self, key: str) -> bool:
        """Whether the command line set exactly this key or group."""
        return any(override.key == key for override in self.overrides)

    def overrides_of(self, roots: Collection[str]) -> list[Override]:
        """The command line's overrides of these top-level keys, or of keys below them."""
        return [override for override in self.overrides if override.root in roots]


def run_app(
    verb: str,
    line: CommandLine,
    task: Callable[[Config], None],
    check: Callable[[Config], object] | None = None,
) -> None:
    """Run `task` as the Hydra application conf/<verb>.yaml.

    In a sweep, `check` is called with the configuration of every job before the first job starts.
    """

    def app(cfg: DictConfig) -> None:
        task(replace(_to_config(cfg, HydraConfig.get(), verb), sweep=sweep, typed=typed))

    typed = tuple(map(Override, sys.argv[1:]))
    sweep = tuple(sys.argv[1:]) if line.is_sweep else ()
    os.environ["HYDRA_FULL_ERROR"] = "1"  # makes Hydra raise its errors instead of printing them
    # From Python 3.14, argparse would reject the help object of Hydra's --shell-completion.
    argparse.ArgumentParser._check_help = lambda *_: None  # type: ignore[attr-defined]
    # YAML would read `time: 30:00` as the number 1800, which would then be taken as minutes.
    SafeConstructor.add_constructor("tag:yaml.org,2002:int", _integer_or_time)
    if line.is_sweep:
        jobs = sweep_jobs(verb, line)  # refuses too many
        if check:
            for config in jobs:
                add_import_paths(config.raw["import_paths"])
                check(config)
        if OUR_LAUNCHER in line.overrides:
            print("Submitting the jobs and waiting for them. Their logs are in <out>/sweeps/.")
    sys.argv[1:] = [*line.flags, *map(str, line.overrides), *QUIET]  # argparse needs flags first
    hydra.main(str(CONF_DIR), verb, version_base="1.3")(app)()


def compose(verb: str, overrides: Sequence[str]) -> Config:
    """The configuration that a command would get from these overrides."""
    with _initialized():
        cfg = hydra.compose(verb, [*map(str, overrides), *QUIET], return_hydra_config=True)
    return _to_config(cfg, cfg.hydra, verb)


def resolve(raw: Settings) -> Settings:
    """Resolve interpolations. OmegaConf is slow, so it is used only if there is one."""
    return _plain(OmegaConf.create(raw), resolve=True) if "${" in repr(raw) else raw


def explain(error: Exception) -> str:
    """One of CONFIG_ERRORS as a short message."""
    text = str(error).strip()
    if isinstance(error, OverrideParseException):
        return f"{error.override} cannot be read. Write key=value, or 'key=[a,b]' for a list."
    if match := re.search(r"Could not override '([\w.]+)'", text):
        key = match[1]
        if "." in key:
            return (
                f"There is no setting '{key}' here. `--cfg job` lists the settings, and "
                f"+{key}=VALUE adds a new one."
            )
        if key in known_keys():
            return f"'{key}' is a setting of another command. `--help` lists those of this one."
        return no_such_key(key)
    # The rest of Hydra's message is its search path and links.
    lines = [line.strip() for line in text.split("\n\n")[0].splitlines() if "http" not in line]
    cause = first_line(error.__cause__ or "")
    return " ".join([*lines, "" if cause in text else cause]).strip()


def _initialized() -> AbstractContextManager[object]:
    if GlobalHydra.instance().is_initialized():  # inside an application, with its --config-dir
        return nullcontext()
    return hydra.initialize_config_dir(str(CONF_DIR), version_base="1.3")


def sweep_jobs(verb: str, line: CommandLine) -> Iterator[Config]:
    add_import_paths(line.config_dirs)
    search = f"hydra.searchpath={[f'file://{folder}' for folder in line.config_dirs]}"
    with _initialized():
        parser = OverridesParser.create(GlobalHydra.instance().config_loader())
        parsed = parser.parse_overrides([str(o) for o in line.overrides if o.root != "hydra"])
    sweeps = (one.sweep_iterator() for one in parsed if one.is_discrete_sweep())
    count = math.prod(len(list(islice(sweep, limits.SWEEP_JOBS + 1))) for sweep in sweeps)
    remedy = "Give fewer values, or use `robustgap study`."
    limits.check(count, limits.SWEEP_JOBS, "This sweep has at least {} jobs", remedy)
    return (compose(verb, [*job, search]) for job in BasicSweeper.split_arguments(parsed, None)[0])


def _to_config(cfg: DictConfig, hydra_cfg: Any, verb: str) -> Config:
    raw = _plain(cfg, resolve=False)
    raw.pop("hydra", None)
    sources = hydra_cfg.runtime.config_sources
    given = [source.path for source in sources if source.provider == "command-line"]
    folders = [*raw["import_paths"], *(s.path for s in sources if s.schema == "file")]
    imported = [*raw["import_paths"], *given, hydra_cfg.runtime.cwd]
    raw["import_paths"] = [os.path.abspath(folder) for folder in imported]
    overrides = map(Override, _plain(hydra_cfg.overrides, resolve=False)["task"])
    choices = dict(hydra_cfg.runtime.choices)
    return Config(raw, choices, tuple(overrides), verb, tuple(map(Path, folders)))


def _plain(cfg: DictConfig, resolve: bool) -> Any:
    return OmegaConf.to_container(cfg, resolve=resolve)


def _integer_or_time(loader: Any, node: Any) -> int | str:
    return node.value if ":" in node.value else loader.construct_yaml_int(node)
