"""One array, handed to SLURM through Submitit."""

import io
import os
import shlex
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stderr
from pathlib import Path
from typing import Any

from submitit import SlurmExecutor
from submitit.helpers import clean_env

from robustgap.config.cluster import Slurm
from robustgap.errors import Refusal
from robustgap.scheduling.slurm import commands
from robustgap.scheduling.slurm.layout import Batch


def send(
    batch: Batch,
    bodies: Sequence[Callable[[], None]],
    name: str,
    folder: Path,
    site: Slurm,
    code: Path,
) -> str:
    """Queue the array and return its id. Its jobs import robustgap from the folder `code`."""
    executor = SlurmExecutor(folder)
    executor.update_parameters(**_parameters(batch, name, site, code))
    try:
        with _own_environment(), _within(site.submit_seconds), redirect_stderr(io.StringIO()):
            return executor.submit_array(bodies)[0].job_id.partition("_")[0]
    except (RuntimeError, _Late) as error:  # Submitit has no public name for its errors
        if isinstance(error, _Late) or isinstance(error.__cause__, _Late):
            raise Refusal(
                f"SLURM did not take the {batch.stage} jobs in {site.submit_seconds} s. If its "
                "queue is full, give cluster.max_jobs; if it is slow, cluster.submit_seconds."
            ) from None
        said = "; ".join(line.removeprefix("sbatch: error: ") for line in str(error).splitlines())
        raise Refusal(
            f"SLURM refused the {batch.stage} jobs: {said}\nCorrect the cluster settings, or give "
            "cluster.max_jobs if this is a limit on jobs. dry_run=true shows the scripts."
        ) from None


def script(batch: Batch, name: str, folder: Path, site: Slurm, code: Path | None = None) -> str:
    """The script that `send` would submit. Submitit's executor cannot be made without a cluster."""
    given, count = _parameters(batch, name, site, code or folder), len(batch.packs)
    log = f"{folder}/{'%A_%a' if count > 1 else '%j'}_%t_log.out"
    options = {"nodes": 1, "open-mode": "append", "output": log.replace("%t", "0")}
    options |= given["additional_parameters"]
    if count > 1:
        options["array"] = f"0-{count - 1}%{min(count, given['array_parallelism'])}"
    srun = ["srun", "--unbuffered", "--output", log, *given["srun_args"]]
    lines = [
        "#!/bin/bash",
        *(
            f"#SBATCH --{key}" + ("" if value is True else f"={shlex.quote(str(value))}")
            for key, value in sorted(options.items())
        ),
        *given["setup"],
        "export SUBMITIT_EXECUTOR=slurm",
        shlex.join([*srun, sys.executable, "-u", "-m", "submitit.core._submit", str(folder)]),
    ]
    return "\n".join(lines)


def _parameters(batch: Batch, name: str, site: Slurm, code: Path) -> dict[str, Any]:
    request, dependency = batch.request, batch.dependency()
    options = {
        "job-name": name,
        "time": request.minutes,
        "cpus-per-task": request.cpus,
        "dependency": dependency,
        "kill-on-invalid-dep": dependency and "yes",
        "signal": f"USR2@{site.warning_seconds}",
        "requeue": True,
        "hold": site.hold,
    }
    own = [
        "unset SLURM_CLUSTERS",  # srun belongs to the cluster that the job runs on
        # PYTHONSAFEPATH keeps a checkout in the working folder from hiding the snapshot.
        f"export PYTHONSAFEPATH=1 PYTHONPATH={shlex.quote(str(code))}${{PYTHONPATH:+:$PYTHONPATH}}",
    ]
    return {
        "time": None,
        "wckey": None,
        "setup": [*request.setup, *own],
        "array_parallelism": site.parallel or len(batch.packs),
        "stderr_to_stdout": True,
        # Some releases of srun do not inherit the job's CPUs.
        "srun_args": ["--ntasks=1", *([f"--cpus-per-task={request.cpus}"] if request.cpus else [])],
        "additional_parameters": {k: v for k, v in options.items() if v} | dict(request.flags),
        "job_name": None,
    }


@contextmanager
def _own_environment() -> Iterator[None]:
    """Submitted from inside a job, the new jobs must not inherit its allocation."""
    kept = {key: value for key, value in os.environ.items() if key.startswith("SLURM_CONF")}
    kept |= commands.addressing(commands.chosen_cluster())
    with clean_env():
        os.environ.update(kept)
        yield


class _Late(Exception):
    pass


@contextmanager
def _within(seconds: int) -> Iterator[None]:
    """Against a full queue sbatch retries without end. Submitit kills it on any exception."""

    def expire(*_: object) -> None:
        raise _Late

    before = signal.signal(signal.SIGALRM, expire)
    signal.alarm(seconds)
    try:
        yield
    finally:
        signal.alarm(0)
        signal.signal(signal.SIGALRM, before)
