"""Command-line arguments as people type them, rewritten into what Hydra parses."""

import re
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import yaml

from robustgap.config.location import CONF
from robustgap.errors import Refusal, suggest

# Text that Hydra would choke on (spaces, accents, `<=`) or read as a number (a run id).
TEXT_KEYS = {
    *("out", "data_dir", "dataset.path", "extra_data.path", "table", "checkpoint", "init"),
    *("name", "run", "target", "where"),
}
TEXT_LISTS = {"factors", "columns"}
SWITCH = {"true": "on", "yes": "on", "1": "on", "false": "off", "no": "off", "0": "off"}
SLURM_LAUNCHER = "hydra/launcher=submitit_slurm"
OVERRIDE = re.compile(r"(?P<prefix>\+{0,2})(?P<key>[\w.]+)=(?P<value>.*)", re.DOTALL)


def config_dirs(args: Sequence[str]) -> list[Path]:
    flags = ("--config-dir", "-cd")
    given = [value for flag, value in zip(args, args[1:], strict=False) if flag in flags]
    given += [arg.partition("=")[2] for arg in args if arg.partition("=")[0] in flags]
    return [Path(folder).resolve() for folder in given if folder]


def is_sweep(args: Sequence[str]) -> bool:
    return "-m" in args or "--multirun" in args


@cache
def groups() -> frozenset[str]:
    return frozenset(entry.name for entry in CONF.iterdir() if entry.is_dir()) - {"hydra"}


@cache
def known_keys() -> frozenset[str]:
    files = (yaml.safe_load(file.read_text()) for file in CONF.glob("*.yaml"))
    return groups().union(*files) - {"defaults"}


def root(override: str) -> str:
    """The top-level key or group that an override addresses."""
    return re.split(r"[.=/@]", override.lstrip("+~"))[0]


def normalize(args: Sequence[str]) -> list[str]:
    """The arguments with flags first, as argparse needs, and each override made acceptable."""
    keys = {arg.partition("=")[0].lstrip("+") for arg in args}
    folders, flags, overrides = [CONF, *config_dirs(args)], [], []
    for arg in args:
        if arg.startswith("-") or not ("=" in arg or arg.startswith("~")):
            flags.append(arg)
        elif match := OVERRIDE.fullmatch(arg):
            prefix, key, value = match.groups()
            key = "columns" if key == "measures" and "table" in keys else key
            if prefix and root(key) not in known_keys():
                raise Refusal(f"There is no setting '{key}'. {suggest(root(key), known_keys())}")
            overrides.append(_override(prefix, key, value, folders, is_sweep(args)))
        else:
            overrides.append(arg)
    if "model._target_" in keys and "model" not in keys:
        overrides.insert(0, "model=custom")
    return flags + _on_slurm(overrides, keys)


def _on_slurm(overrides: list[str], keys: set[str]) -> list[str]:
    """Our settings for Hydra's launcher. Hydra warns about a file with the plugin's own name."""
    if SLURM_LAUNCHER not in overrides:
        return overrides
    overrides = ["hydra/launcher=slurm" if item == SLURM_LAUNCHER else item for item in overrides]
    if "device" not in keys:  # a job without its GPU is to fail, not to go on with the CPU
        return [*overrides, "device=cuda"]
    if "device=cpu" in overrides and "hydra.launcher.gres" not in keys:
        return [*overrides, "hydra.launcher.gres=null"]
    return overrides


def _override(prefix: str, key: str, value: str, folders: list[Path], sweep: bool) -> str:
    group = key.removeprefix("grid.")
    if key in TEXT_KEYS and value != "null":
        value = ",".join(map(_quoted, value.split(",") if sweep else [value]))
    elif key in TEXT_LISTS and value != "null" and not re.search("['\"]", value):
        items = value.removeprefix("[").removesuffix("]").split(",")
        value = f"[{','.join(_quoted(item.strip()) for item in items if item.strip())}]"
    elif group == "batch_size":
        key = "batch_size.size" if key == group else key  # any size, not only the group's
    elif group in groups() and value != "null" and re.fullmatch(r"[\w\s,.\[\]-]+", value):
        value = re.sub(r"[\w.-]+", lambda word: _option(group, word[0], folders), value)
    if re.match(r"cluster\.(flags|models|measure|report)\.", key):
        prefix = "++"
    if key.startswith("grid."):
        prefix = "++"  # a factor that the study lacks is added
        value = value if value.startswith(("[", "{")) or value == "null" else f"[{value}]"
    return f"{prefix}{key}={value}"


def _option(group: str, word: str, folders: list[Path]) -> str:
    options = [file.stem for folder in folders for file in (folder / group).glob("*.yaml")]
    wanted = word.lower().removesuffix(".yaml")
    wanted = SWITCH.get(wanted, wanted) if group == "early_stop" else wanted
    matches = [option for option in options if option.lower() == wanted]
    if not matches:
        stored = " For one that has run, status and analyze take name=NAME." * (group == "study")
        raise Refusal(f"There is no {group} '{word}'. {suggest(word, options)}{stored}")
    return word if word in matches else matches[0]


def _quoted(text: str) -> str:
    if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"" and text[0] not in text[1:-1]:
        return text
    # Hydra wants backslashes doubled only where a quote, or the end, follows them.
    escaped = re.sub(r"(\\*)('|$)", lambda m: m[1] * 2 + ("\\'" if m[2] else ""), text)
    return f"'{escaped}'"
