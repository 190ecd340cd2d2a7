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
from submitit.core.utils import FailedJobError, FailedSubmissionError
from submitit.helpers import clean_env
from submitit.slurm.slurm import _make_sbatch_string

from robustgap.config.cluster import Slurm
from robustgap.errors import Refusal
from robustgap.scheduling.slurm.layout import Batch


def send(
    batch: Batch, bodies: Sequence[Callable[[], None]], name: str, folder: Path, site: Slurm
) -> str:
    """Queue the array and return its id."""
    executor = SlurmExecutor(folder)
    executor.update_parameters(**_parameters(batch, name, site))
    try:
        with _own_environment(), _within(site.submit_seconds), redirect_stderr(io.StringIO()):
            return executor.submit_array(bodies)[0].job_id.partition("_")[0]
    except (FailedJobError, FailedSubmissionError, _Late) as error:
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


def script(batch: Batch, name: str, folder: Path, site: Slurm) -> str:
    """The script that `send` would submit. An executor cannot be made without a cluster."""
    command = shlex.join([sys.executable, "-u", "-m", "submitit.core._submit", str(folder)])
    count = len(batch.packs) if len(batch.packs) > 1 else None
    return _make_sbatch_string(command, folder, map_count=count, **_parameters(batch, name, site))


def _parameters(batch: Batch, name: str, site: Slurm) -> dict[str, Any]:
    request, dependency = batch.request, batch.dependency()
    switches = {"requeue": True, "hold": site.hold, "kill-on-invalid-dep": dependency and "yes"}
    return {
        "job_name": name,
        "time": request.minutes,
        "cpus_per_task": request.cpus,
        "setup": list(request.setup) or None,
        "dependency": dependency,
        "array_parallelism": site.parallel or len(batch.packs),
        "signal_delay_s": site.warning_seconds,
        "stderr_to_stdout": True,
        "wckey": None,
        # Some releases of srun do not inherit the job's CPUs.
        "srun_args": ["--ntasks=1", *([f"--cpus-per-task={request.cpus}"] if request.cpus else [])],
        "additional_parameters": {k: v for k, v in switches.items() if v} | dict(request.flags),
    }


@contextmanager
def _own_environment() -> Iterator[None]:
    """Submitted from inside a job, the new jobs must not inherit its allocation."""
    kept = {key: value for key, value in os.environ.items() if key.startswith("SLURM_CONF")}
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
