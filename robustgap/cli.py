"""What the commands share: printing `--help`, and showing errors without a traceback."""

import errno
import logging
import os
import sys
import textwrap
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path

from robustgap import interrupts
from robustgap.config import Plan, conf_files
from robustgap.config.component import add_import_paths
from robustgap.config.compose import CONFIG_ERRORS, Config, explain, run_app
from robustgap.config.overrides import parse_command_line
from robustgap.config.parsing import L2_WARNING, parse_runtime
from robustgap.config.user_files import import_as_read
from robustgap.errors import DISK_FULL, Refusal, warn_once
from robustgap.planning import grid
from robustgap.planning.added_measures import TARGET_KEYS
from robustgap.store.monitored_runs import MonitoredRun, monitored_runs
from robustgap.store.studies import load_plan, require_plan

Command = Callable[[Config], object]

DISK_ERRORS = (*DISK_FULL, errno.EACCES, errno.EROFS, errno.ENOTDIR, errno.ENAMETOOLONG)


def run(
    verb: str,
    command: Command,
    usage: str | None,
    keys: Sequence[str],
    check: Command | None = None,
    also: Callable[[Config], Collection[str]] = lambda _: (),
) -> None:
    """Run a command. Its `--help` shows `usage`, and the groups and settings named in `keys`.

    `also` gives the other settings that it uses. Any setting besides those draws a warning.
    """

    def task(config: Config) -> None:
        _log_to_terminal()  # here, because a launcher may run the task in another process
        add_import_paths(config.raw["import_paths"])
        import_as_read()
        # Errors are caught here too, or Hydra would add a line of its own. A launcher's job must
        # raise instead, because the command that waits for it does not see an exit status.
        with nullcontext() if "SUBMITIT_FOLDER" in os.environ else _errors_as_messages():
            _warn_of_slips(config, {*keys, *also(config)})
            command(config)

    with _errors_as_messages():
        line = parse_command_line(sys.argv[1:])
        if "--help" in line.flags or "-h" in line.flags:
            print(usage, *_help_lines(verb, keys, line.config_dirs), sep="\n")
        else:
            import_as_read()
            run_app(verb, line, task, check)


def plan_keys(config: Config) -> Collection[str]:
    """With a study, these settings say which runs are meant, and whether they are audited."""
    if config.choices["study"]:
        return *grid.PLAN_KEYS, *TARGET_KEYS
    return grid.PLAN_KEYS if config.raw["name"] and not config.raw.get("table") else ()


def _warn_of_slips(config: Config, used: set[str]) -> None:
    for override in config.overrides:
        if override.root not in {*used, "hydra", "import_paths"}:
            warn_once(f"`{config.verb}` ignores {override.key}. Its --help lists its settings.")
    names_eps = any("eps" in override.key for override in config.overrides)
    is_default = not names_eps and not config.choices.get("study") and not config.raw.get("run")
    if is_default and "norm" in used and str(config.raw["norm"]).lower() == "l2":
        warn_once(L2_WARNING.format(config.raw["eps"]))


def named_monitored_runs(config: Config) -> list[MonitoredRun]:
    """The runs that a `Monitor` stored as name=, unless the command line describes a study."""
    if config.raw["name"] is None or config.overrides_of(["study", *grid.PLAN_KEYS]):
        return []
    return monitored_runs(parse_runtime(config.settings).out).get(grid.study_name(config), [])


def study_plan(config: Config) -> Plan:
    """The plan that the study last ran with, unless the command line describes another one."""
    name, out = grid.study_name(config), parse_runtime(config.settings).out
    changes = config.overrides_of(grid.PLAN_KEYS)
    if config.choices["study"] is None:
        if changes:
            raise Refusal(f"name={name} without study= uses the stored plan. Remove {changes[0]}.")
        return require_plan(out, name)
    if not changes and (stored := load_plan(out, name) or load_plan(out, config.choices["study"])):
        return stored
    from robustgap.planning.budget import plan_study  # imports numpy

    return (plan_study if config.overrides_of(["budget"]) else grid.expand)(config)


def _help_lines(verb: str, keys: Sequence[str], user_dirs: Sequence[Path]) -> Iterator[str]:
    yield "Groups (write GROUP=OPTION):"
    for group in (key for key in keys if key in conf_files.groups()):
        options = ", ".join(conf_files.group_options(group, user_dirs))
        yield textwrap.fill(f"  {group}: {options}", 100, subsequent_indent="    ")
    yield "\nSettings and their defaults (write KEY=VALUE, or GROUP.KEY=VALUE):"
    defaults = conf_files.documented_defaults(verb)
    yield from (textwrap.indent(defaults[key], "  ") for key in keys if key in defaults)
    yield "\nA data set or a study can change a default. `--cfg job` prints the resulting settings."


def _log_to_terminal() -> None:
    log = logging.getLogger("robustgap")
    if not log.handlers:
        log.addHandler(logging.StreamHandler())
        log.setLevel(logging.INFO)
        log.propagate = False


@contextmanager
def _errors_as_messages() -> Iterator[None]:
    """Print an error that the user can fix as a message, and exit. Bugs keep their traceback."""
    try:
        yield
        sys.stdout.flush()
    except BrokenPipeError:  # as in `robustgap status | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes at exit
        sys.exit(141)
    except (Refusal, *CONFIG_ERRORS) as error:
        print(f"error: {error if isinstance(error, Refusal) else explain(error)}", file=sys.stderr)
        sys.exit(2)
    except MemoryError:
        sys.exit(
            "error: Out of memory. Everything stored earlier is intact. Run with more memory, or "
            "on less data: fewer images (dataset.limit=), or a table with fewer rows and columns."
        )
    except OSError as error:
        if error.errno not in DISK_ERRORS:
            raise
        print(
            f"error: {error.filename}: {error.strerror}. Everything stored earlier is intact. "
            "Fix the problem and run the same command again.",
            file=sys.stderr,
        )
        sys.exit(1)
    except KeyboardInterrupt:
        print(interrupts.MESSAGE, file=sys.stderr)
        sys.exit(130)
