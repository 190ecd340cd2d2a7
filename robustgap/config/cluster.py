"""Where a study runs: on this machine, or on SLURM with a site's settings."""

import dataclasses
import math
import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from robustgap.config import checks
from robustgap.config.checks import Settings
from robustgap.config.location import CONF
from robustgap.errors import Refusal

WORDS = ("gres", "partition", "account", "qos", "constraint", "mem")
REQUEST_KEYS = (*WORDS, "time", "cpus", "flags", "setup", "runs_per_gpu")
OPTIONAL_COUNTS = ("runs_per_job", "max_jobs", "max_array", "parallel")
COUNTS = ("warning_seconds", "max_stalls", "submit_seconds")
MOST_RUNS_PER_GPU = 64
# The jobs are found, chained and warned through these.
OWN_FLAGS = ("array", "dependency", "job-name", "output", "error", "signal", "wait", "clusters")


@dataclass(frozen=True)
class Local:
    workers: int | None
    runs_per_gpu: int = 1


@dataclass(frozen=True)
class Request:
    """What one job asks for."""

    flags: tuple[tuple[str, str | bool], ...]  # sbatch's options, by long name
    minutes: int | None
    cpus: int | None
    setup: tuple[str, ...]
    runs_per_gpu: int = 1  # that the job keeps going at once

    @property
    def has_gpu(self) -> bool:
        return any(_asks_for_gpu(*flag) for flag in self.flags)

    def without_gpu(self) -> "Request":
        kept = (flag for flag in self.flags if not _asks_for_gpu(*flag) and "gpu" not in flag[0])
        return dataclasses.replace(self, flags=tuple(kept))


@dataclass(frozen=True)
class Slurm:
    requests: dict[tuple[str, str | None], Request]  # by stage and model; None for any other model
    runs_per_job: int | None
    max_jobs: int | None
    max_array: int | None
    parallel: int | None
    warning_seconds: int
    max_stalls: int
    submit_seconds: int
    hold: bool

    def request(self, stage: str, model: str | None = None) -> Request:
        return self.requests.get((stage, model), self.requests[stage, None])


def read(settings: Settings) -> Local | Slurm:
    node = _known("cluster", settings["cluster"], None)
    if checks.choice("cluster.backend", node.get("backend"), ("local", "slurm")) == "local":
        _known("cluster", node, ("backend", "workers", "runs_per_gpu"))
        return Local(
            checks.optional_whole("cluster.workers", node.get("workers")),
            _runs_per_gpu(node.get("runs_per_gpu", 1)),
        )
    node = {"runs_per_gpu": 1} | node  # a site file may be a full copy of an earlier default
    others = ("backend", "hold", "models", "measure", "report", *OPTIONAL_COUNTS, *COUNTS)
    _known("cluster", node, (*REQUEST_KEYS, *others))
    if node.keys() < {*REQUEST_KEYS, *others}:
        raise Refusal("A site file must build on the default one. Begin it with: defaults: [slurm]")
    counts: Settings = {k: checks.optional_whole(f"cluster.{k}", node[k]) for k in OPTIONAL_COUNTS}
    counts |= {key: checks.whole(f"cluster.{key}", node[key]) for key in COUNTS}
    device = str(settings["device"]).lower()
    if device.startswith("cuda:"):
        raise Refusal(f"device={device} cannot be used: SLURM picks the GPU. Give device=cuda.")
    folders = [CONF, *map(Path, settings["import_paths"])]
    options = [file.stem for folder in folders for file in folder.glob("model/*.yaml")]
    _known("cluster.models", node["models"], options)
    requests = _requests(node, on_cpu=device == "cpu")
    for (stage, _), request in requests.items():
        # SLURM may warn up to a minute early, and the job needs some time to work in.
        if stage != "report" and (request.minutes or math.inf) * 60 <= node["warning_seconds"] + 60:
            raise Refusal(
                f"A time limit of {request.minutes} min leaves no time before the warning. Raise "
                f"cluster.time, or lower cluster.warning_seconds={node['warning_seconds']}."
            )
    return Slurm(requests, hold=checks.flag("cluster.hold", node["hold"]), **counts)


def _requests(node: Settings, on_cpu: bool) -> dict[tuple[str, str | None], Request]:
    stages = {
        stage: _known(f"cluster.{stage}", node[stage], REQUEST_KEYS)
        for stage in ("measure", "report")
    }
    models: dict[str | None, Settings] = {None: {}}
    for model, own in (node["models"] or {}).items():
        models[model] = _known(f"cluster.models.{model}", own, REQUEST_KEYS)
    requests = {}
    for model, own in models.items():
        requests["train", model] = _request(node, own)
        requests["measure", model] = _request(node, own, stages["measure"])
    if on_cpu:
        requests = {key: request.without_gpu() for key, request in requests.items()}
    # Some sites run nothing without a GPU, so the report may ask for one outright.
    report = _request(node, {"constraint": None, "runs_per_gpu": 1}, stages["report"])
    requests["report", None] = report if stages["report"].get("gres") else report.without_gpu()
    return requests


def _request(*layers: Settings) -> Request:
    node: Settings = {}
    flags: Settings = {}
    for layer in layers:
        node |= layer
        for name, value in _known("cluster.flags", layer.get("flags"), None).items():
            flags[_flag_name(name)] = value
    flags |= {key: node[key] for key in WORDS}
    setup = [node["setup"]] if isinstance(node["setup"], str) else node["setup"] or []
    if not isinstance(setup, list) or not all(isinstance(line, str) for line in setup):
        raise Refusal(f"cluster.setup={setup} cannot be used: give a list of quoted shell lines.")
    given = {name: value for name, value in flags.items() if not (value is None or value is False)}
    at_once = _runs_per_gpu(node["runs_per_gpu"])
    return Request(
        tuple((name, _flag_value(name, value)) for name, value in sorted(given.items())),
        _minutes(node["time"]),
        checks.optional_whole("cluster.cpus", node["cpus"]) or (at_once if at_once > 1 else None),
        tuple(setup),
        at_once,
    )


def _runs_per_gpu(value: object) -> int:
    count = checks.whole("cluster.runs_per_gpu", value)
    if count > MOST_RUNS_PER_GPU:
        raise Refusal(
            f"cluster.runs_per_gpu={count} would start as many processes for each GPU. "
            f"Give {MOST_RUNS_PER_GPU} or fewer."
        )
    return count


def _flag_name(key: object) -> str:
    name = str(key).removeprefix("--").replace("_", "-")
    if not re.fullmatch(r"[a-z][a-z-]+", name):
        raise Refusal(f"cluster.flags has '{key}'. Give an sbatch option's long name, as in nice.")
    if name in OWN_FLAGS:
        raise Refusal(f"cluster.flags.{key} would break the chain of a study's jobs. Remove it.")
    if name in (*WORDS, "time", "cpus-per-task"):
        own = name.removesuffix("-per-task")
        raise Refusal(f"cluster.flags.{key} has a setting of its own. Give cluster.{own}.")
    return name


def _flag_value(name: str, value: object) -> str | bool:
    if value is True and name not in WORDS:
        return True
    if isinstance(value, bool | list | dict) or not re.fullmatch(r"[^\n\r\0]+", str(value)):
        raise Refusal(f"The cluster's {name} cannot be {value!r}: give one line of text, or null.")
    return str(value)


def _minutes(value: object) -> int | None:
    if value is None:
        return None
    if type(value) is int and 0 < value < 3600:  # a larger number is more likely to be seconds
        return value
    if match := re.fullmatch(r"(?:(?:(\d+)-)?(\d+):(?=[0-5]\d:))?(\d+):([0-5]\d)", str(value)):
        days, hours, minutes, seconds = (int(part or 0) for part in match.groups())
        return (days * 24 + hours) * 60 + minutes + (seconds > 0)
    raise Refusal(
        f"cluster.time={value} cannot be used: give minutes, under 3600, or a time in quotes, "
        'such as "30:00" (30 minutes), "12:00:00" or "3-00:00:00".'
    )


def _asks_for_gpu(name: str, value: str | bool) -> bool:
    return name.startswith("gpus") or (name in ("gres", "tres-per-task") and "gpu" in str(value))


def _known(key: str, node: Any, allowed: Collection[str] | None) -> Settings:
    return checks.group(key, {} if node is None else node, allowed)
