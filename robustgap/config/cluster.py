"""Where a study runs: on this machine, or on SLURM with a site's settings."""

import dataclasses
import math
import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field

from robustgap.config import schema
from robustgap.config.conf_files import group_options
from robustgap.config.schema import Flag, PositiveInt, Settings, field_names, parse, parse_fields
from robustgap.errors import Refusal

WORDS = ("gres", "partition", "account", "qos", "constraint", "mem")  # passed to sbatch unchanged
REQUEST_KEYS = (*WORDS, "time", "cpus", "flags", "setup", "runs_per_gpu")
# robustgap sets these itself, to find its jobs, to order them and to warn them of the time limit.
OWN_FLAGS = ("array", "dependency", "job-name", "output", "error", "signal", "wait", "clusters")

Backend = Annotated[Literal["local", "slurm"], schema.ANY_CASE]
RunsPerGpu = Annotated[PositiveInt, Field(le=64)]  # each run is a process


@dataclass(frozen=True)
class Local:
    workers: PositiveInt | None
    runs_per_gpu: RunsPerGpu = 1


@dataclass(frozen=True)
class Request:
    """What one job asks for."""

    flags: tuple[tuple[str, str | bool], ...]  # sbatch's options, by long name
    minutes: int | None
    cpus: int | None
    setup: tuple[str, ...]
    runs_per_gpu: int = 1  # the number of runs that the job works on at the same time

    @property
    def has_gpu(self) -> bool:
        return any(_asks_for_gpu(*flag) for flag in self.flags)

    def without_gpu(self) -> "Request":
        kept = (flag for flag in self.flags if not _asks_for_gpu(*flag) and "gpu" not in flag[0])
        return dataclasses.replace(self, flags=tuple(kept))


@dataclass(frozen=True)
class Slurm:
    requests: dict[tuple[str, str | None], Request]  # by stage and model; None for any other model
    runs_per_job: PositiveInt | None
    max_jobs: PositiveInt | None
    max_array: PositiveInt | None
    parallel: PositiveInt | None
    warning_seconds: PositiveInt
    max_stalls: PositiveInt
    submit_seconds: PositiveInt
    hold: Flag

    def request(self, stage: str, model: str | None = None) -> Request:
        return self.requests.get((stage, model), self.requests[stage, None])


def parse_cluster(settings: Settings) -> Local | Slurm:
    node = _group("cluster", settings["cluster"])
    if parse(Backend, node.get("backend"), "cluster.backend") == "local":
        _group("cluster", node, ("backend", *field_names(Local)))
        return parse_fields(Local, node, "cluster.")
    node = {"runs_per_gpu": 1} | node  # a site file may be a full copy of release 0.1's default
    keys = {*REQUEST_KEYS, "backend", "models", "measure", "report", *field_names(Slurm)[1:]}
    if _group("cluster", node, keys).keys() < keys:  # some keys are missing
        raise Refusal("A site file must build on the default one. Begin it with: defaults: [slurm]")
    device = str(settings["device"]).lower()
    if device.startswith("cuda:"):
        raise Refusal(f"device={device} cannot be used: SLURM picks the GPU. Give device=cuda.")
    models = group_options("model", map(Path, settings["import_paths"]))
    _group("cluster.models", node["models"], models)
    site = parse_fields(Slurm, node, "cluster.", requests=_requests(node, on_cpu=device == "cpu"))
    for (stage, _), request in site.requests.items():
        # SLURM may warn up to a minute early, and the job needs some time before that.
        if stage != "report" and (request.minutes or math.inf) * 60 <= site.warning_seconds + 60:
            raise Refusal(
                f"A time limit of {request.minutes} min leaves no time before the warning. Raise "
                f"cluster.time, or lower cluster.warning_seconds={site.warning_seconds}."
            )
    return site


def _requests(node: Settings, on_cpu: bool) -> dict[tuple[str, str | None], Request]:
    stages = {
        stage: _group(f"cluster.{stage}", node[stage], REQUEST_KEYS)
        for stage in ("measure", "report")
    }
    models: dict[str | None, Settings] = {None: {}}
    for model, changes in (node["models"] or {}).items():
        models[model] = _group(f"cluster.models.{model}", changes, REQUEST_KEYS)
    requests = {}
    for model, changes in models.items():
        requests["train", model] = _request(node, changes)
        requests["measure", model] = _request(node, changes, stages["measure"])
    if on_cpu:
        requests = {key: request.without_gpu() for key, request in requests.items()}
    # Some sites run nothing without a GPU, so cluster.report.gres may ask for one.
    report = _request(node, {"constraint": None, "runs_per_gpu": 1}, stages["report"])
    requests["report", None] = report if stages["report"].get("gres") else report.without_gpu()
    return requests


def _request(*layers: Settings) -> Request:
    """Merge layers of settings, of which later ones win, into one job's request."""
    node: Settings = {}
    flags: Settings = {}
    for layer in layers:
        node |= layer
        for name, value in _group("cluster.flags", layer.get("flags")).items():
            flags[_flag_name(name)] = value
    flags |= {key: node[key] for key in WORDS}
    setup = [node["setup"]] if isinstance(node["setup"], str) else node["setup"] or []
    if not isinstance(setup, list) or not all(isinstance(line, str) for line in setup):
        raise Refusal(f"cluster.setup={setup} cannot be used: give a list of quoted shell lines.")
    given = {name: value for name, value in flags.items() if not (value is None or value is False)}
    at_once = parse(RunsPerGpu, node["runs_per_gpu"], "cluster.runs_per_gpu")
    cpus = parse(PositiveInt | None, node["cpus"], "cluster.cpus")
    return Request(
        tuple((name, _flag_value(name, value)) for name, value in sorted(given.items())),
        _minutes(node["time"]),
        cpus or (at_once if at_once > 1 else None),
        tuple(setup),
        at_once,
    )


def _flag_name(key: object) -> str:
    name = str(key).removeprefix("--").replace("_", "-")
    if not re.fullmatch(r"[a-z][a-z-]+", name):
        raise Refusal(
            f"cluster.flags has '{key}'. Give an sbatch option's long name, such as nice."
        )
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


def _group(key: str, node: Any, allowed: Collection[str] | None = None) -> Settings:
    return schema.check_group(key, {} if node is None else node, allowed)
