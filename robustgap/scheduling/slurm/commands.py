"""Calls SLURM's commands. Each call has a timeout, and none needs SLURM's accounting."""

import os
import re
import subprocess
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from functools import cache

from robustgap.errors import Refusal

DEFAULT_ARRAY_LIMIT = 1001
ENDED = {
    *("BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL"),
    *("OUT_OF_MEMORY", "PREEMPTED", "TIMEOUT"),
}


class Unreachable(Refusal):
    """A SLURM command is not installed, has failed, or did not answer in time."""


@dataclass(frozen=True)
class Entry:
    """A line of squeue's output: a plain job, or one job of an array."""

    name: str
    array_id: str
    index: int
    state: str
    reason: str
    user: int

    @property
    def live(self) -> bool:
        return self.state not in ENDED


def call(*command: str, seconds: float = 30, cluster: str | None = None) -> str:
    """Run a command and return its output. `cluster` is None for this machine's own cluster."""
    # Variables such as SQUEUE_PARTITION would hide jobs, which would then be submitted twice.
    hidden = "SQUEUE_", "SCANCEL_", "SLURM_CLUSTERS"
    env = {k: v for k, v in os.environ.items() if not k.startswith(hidden)} | cluster_env(cluster)
    try:
        done = subprocess.run(
            command, env=env, capture_output=True, text=True, errors="replace", timeout=seconds
        )
    except FileNotFoundError:
        raise Unreachable(f"there is no {command[0]} on this machine") from None
    except subprocess.TimeoutExpired:
        raise Unreachable(f"{command[0]} did not answer in {seconds:g} s") from None
    if done.returncode:
        message = done.stderr.strip().rpartition("\n")[2]
        raise Unreachable(message or f"{command[0]} ended with status {done.returncode}")
    return done.stdout


def cluster_env(cluster: str | None) -> dict[str, str]:
    return {"SLURM_CLUSTERS": cluster} if cluster else {}


@cache
def chosen_cluster() -> str | None:
    """The cluster for new jobs, as named by SLURM_CLUSTERS. None means this machine's own."""
    name = os.environ.get("SLURM_CLUSTERS", "").strip()
    if not name:
        return None
    if "," in name or name == "all":
        raise Refusal(
            f"SLURM_CLUSTERS={name} names several clusters, but a study's jobs depend on each "
            "other and must run on one cluster. Set it to one name, or unset it."
        )
    with suppress(Unreachable):  # addressing a cluster by name needs accounting
        own = re.findall(r"ClusterName\s*=\s*(\S+)", call("scontrol", "show", "config", seconds=10))
        if own == [name.lower()]:
            return None
    return name


def squeue(users: Collection[int], seconds: float = 30, cluster: str | None = None) -> list[Entry]:
    """The users' jobs, including those that ended in the last few minutes."""
    text = call(
        *("squeue", "--noheader", "--all", "--array", "--states=all"),
        f"--user={','.join(map(str, sorted(users)))}",
        "--format=%F|%K|%T|%U|%r|%j",
        seconds=seconds,
        cluster=cluster,
    )
    lines = re.findall(r"^(\d+)\|([^|]*)\|(\w+)\|(\d+)\|([^|]*)\|(.*)$", text, re.MULTILINE)
    return [
        Entry(name, array_id, int(index) if index.isdigit() else 0, state, reason, int(user))
        for array_id, index, state, user, reason, name in lines
    ]


def array_limit(seconds: float = 30) -> int:
    """The largest number of jobs that the site allows in one array."""
    try:
        config = call("scontrol", "show", "config", seconds=seconds, cluster=chosen_cluster())
    except Unreachable:
        return DEFAULT_ARRAY_LIMIT
    limits = re.findall(r"(?:MaxArraySize\s*=\s*|max_array_tasks=)(\d+)", config)
    return max(1, min(map(int, limits), default=DEFAULT_ARRAY_LIMIT))  # 0: arrays are off
