"""What the commands share: Hydra, and errors that are a message rather than a traceback."""

import argparse
import errno
import logging
import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import hydra
from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException, OverrideParseException
from omegaconf import DictConfig
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError
from yaml.constructor import SafeConstructor

from robustgap.config import arguments, component, composing, grid, reading
from robustgap.config.composing import Composed
from robustgap.config.location import CONF
from robustgap.config.plan import Plan
from robustgap.errors import Refusal, first_line, suggest
from robustgap.store.plans import load_plan, require_plan

Command = Callable[[Composed], object]

QUIET_HYDRA = ["hydra/job_logging=none", "hydra/hydra_logging=none"]
DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EACCES, errno.EROFS, errno.ENOTDIR)


def run(verb: str, command: Command, usage: str | None, check: Command | None = None) -> None:
    """Run `command` as the Hydra application conf/<verb>.yaml.

    Under `-m`, `check` sees the settings of every job before the first one starts.
    """

    def task(cfg: DictConfig) -> None:
        log_to_terminal()  # again, since a launcher may run this in another process
        # Here too, or Hydra would add a line of its own. A launcher's job must raise instead:
        # the command that waits for it learns nothing of an exit.
        with nullcontext() if "SUBMITIT_FOLDER" in os.environ else messages():
            command(composing.current(cfg))

    os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra is to raise, not to print
    # From Python 3.14, argparse would reject the help object of Hydra's --shell-completion.
    argparse.ArgumentParser._check_help = lambda *_: None  # type: ignore[attr-defined]
    # YAML would read `time: 30:00` as the number 1800, and nothing could tell it from minutes.
    SafeConstructor.add_constructor("tag:yaml.org,2002:int", _integer_or_time)
    with messages():
        args = arguments.normalize(sys.argv[1:])
        if "--help" in args or "-h" in args:
            print(usage)
        elif check and arguments.is_sweep(args):
            _check_sweep(verb, args, check)
        if "hydra/launcher=slurm" in args and arguments.is_sweep(args):
            print("Submitting, then waiting for the jobs. Their logs are in sweeps/ under `out`.")
        sys.argv[1:] = [*args, *QUIET_HYDRA]
        hydra.main(str(CONF), verb, version_base="1.3")(task)()


def _integer_or_time(loader: Any, node: Any) -> int | str:
    return node.value if ":" in node.value else loader.construct_yaml_int(node)


def study_plan(composed: Composed) -> Plan:
    """The plan that the study last ran with, unless the command line describes another."""
    name, out = grid.study_name(composed), reading.runtime(composed.settings).out
    if composed.choices["study"] is None:
        for override in composed.touches(grid.PLAN_KEYS):
            raise Refusal(f"name={name} alone means that study as it ran. Remove {override}.")
        return require_plan(out, name)
    if composed.touches(grid.PLAN_KEYS):
        return grid.expand(composed)
    return (
        load_plan(out, name) or load_plan(out, composed.choices["study"]) or grid.expand(composed)
    )


def log_to_terminal() -> None:
    log = logging.getLogger("robustgap")
    if not log.handlers:
        log.addHandler(logging.StreamHandler())
        log.setLevel(logging.INFO)
        log.propagate = False


@contextmanager
def messages() -> Iterator[None]:
    """Turn what the user can mend into a message and an exit status. Bugs keep their traceback."""
    try:
        yield
    except (Refusal, HydraException, OmegaConfBaseException, YAMLError) as error:
        print(f"error: {_explain(error)}", file=sys.stderr)
        sys.exit(2)
    except OSError as error:
        if error.errno not in DISK_ERRORS:
            raise
        print(
            f"error: {error.filename}: {error.strerror}. What was stored before is whole; "
            "mend this and run the same command again.",
            file=sys.stderr,
        )
        sys.exit(1)
    except KeyboardInterrupt:
        print("Stopped. The same command goes on from here.", file=sys.stderr)
        sys.exit(130)


def _explain(error: Exception) -> str:
    text = str(error).strip()
    if isinstance(error, Refusal):
        return text
    if isinstance(error, OverrideParseException):
        return f"{error.override} cannot be read. Write key=value, or 'key=[a,b]' for a list."
    if match := re.search(r"Could not override '([\w.]+)'", text):
        key = match[1]
        if "." in key:
            return f"There is no setting '{key}' here. `--help` lists them; +{key}=... adds one."
        if key in arguments.known_keys():
            return f"'{key}' is a setting of another command. `--help` lists those of this one."
        return f"There is no setting '{key}'. {suggest(key, arguments.known_keys())}"
    # The rest of Hydra's message is its search path and links.
    lines = [line.strip() for line in text.split("\n\n")[0].splitlines() if "http" not in line]
    cause = first_line(error.__cause__ or "")
    return " ".join([*lines, "" if cause in text else cause]).strip()


def _check_sweep(verb: str, args: list[str], check: Command) -> None:
    overrides = [arg for arg in args if "=" in arg and not arg.startswith(("-", "hydra"))]
    folders = arguments.config_dirs(args)
    component.search(folders)
    search = f"hydra.searchpath={[f'file://{folder}' for folder in folders]}"
    with hydra.initialize_config_dir(str(CONF), version_base="1.3"):
        parser = OverridesParser.create(GlobalHydra.instance().config_loader())
        parsed = parser.parse_overrides(overrides)
        for job in BasicSweeper.split_arguments(parsed, None)[0]:
            check(composing.compose(verb, [*job, search]))
