"""Queueing what a study lacks, and cancelling it."""

import dataclasses
import io
import os
import shlex
import shutil
import signal
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, redirect_stderr, suppress
from pathlib import Path
from typing import Any

from submitit import SlurmExecutor
from submitit.helpers import clean_env

from robustgap.config import AnalysisSettings, Plan, Request, Runtime, Slurm, fingerprint
from robustgap.errors import Refusal
from robustgap.formatting import plural
from robustgap.scheduling import console, preflight
from robustgap.scheduling.run_status import run_statuses
from robustgap.scheduling.slurm import commands, jobs
from robustgap.scheduling.slurm.code_snapshot import take_snapshot
from robustgap.scheduling.slurm.job_arrays import PlannedArray, plan_arrays
from robustgap.scheduling.slurm.job_queue import (
    Job,
    Queue,
    SubmittedArray,
    has_submitted,
    measure_digests,
    read_queue,
)
from robustgap.store.files import dated_name, exclusive, remove_temporary_files
from robustgap.store.run import RunStatus
from robustgap.store.studies import save_plan, study_folder

LEAVING_SECONDS = 60


def submit_study(plan: Plan, runtime: Runtime, site: Slurm, analysis: AnalysisSettings) -> bool:
    """Queue what is neither done nor queued. False if there is no job for a report to wait for."""
    out = runtime.out
    check_machine(out)
    with _submit_lock(out):
        queue = read_queue(out, always_ask=True)
        if queue.error:
            raise Refusal(
                f"SLURM cannot be asked: {queue.error}.\nNothing was submitted, since the runs "
                "may be queued already. Run this again when squeue works."
            )
        work = [j for t in plan.tasks for s in ("train", "measure") for j in queue.live(t.id, s)]
        for elsewhere in {job.array.cluster for job in work} - {commands.chosen_cluster()}:
            remedy = f"Set SLURM_CLUSTERS={elsewhere}" if elsewhere else "Unset SLURM_CLUSTERS"
            raise Refusal(
                f"Runs of this study are queued on another cluster, and a job cannot wait for "
                f"one there. {remedy}, or end them first with cancel=true."
            )
        for folder in study_folder(out, plan.name).glob("jobs/*/"):
            remove_temporary_files(folder)
        statuses = run_statuses(plan.tasks, out, queue)
        limit = site.max_array or commands.array_limit()
        batches = plan_arrays(plan.tasks, statuses, queue, site, limit)
        tasks = {task.id: task for batch in batches for pack in batch.packs for task in pack}
        preflight.check(list(tasks.values()), runtime)
        print("\n".join([console.headline(plan, statuses), *_skipped_lines(plan, statuses, queue)]))

        reports = [j for j in queue.of_study(plan.name) if j.live and j.array.stage == "report"]
        digest = _report_digest(plan, analysis)
        newest = max((job.array.time for job in work), default=0)
        if not tasks and any(
            digest in job.array.gives["report"] and job.array.time >= newest for job in reports
        ):
            save_plan(out, plan)
            print("Nothing to submit: all that is missing is in the queue.")
            return True
        awaited = bool(batches[-1].after)
        if awaited:
            _submit_all(batches, plan, runtime, site, analysis)
            print(_receipt(batches, plan, out, site))
        save_plan(out, plan)  # only now, so that a refused grid does not replace the last one
        _cancel(reports, out)  # they would report on an earlier plan, or too soon
        return awaited


def check_machine(out: Path) -> None:
    if not (shutil.which("sbatch") and shutil.which("srun")):
        raise Refusal("There is no sbatch on this machine. Use a login node, or cluster=local.")
    if "%" in str(out) or "\\" in str(out):
        raise Refusal(f"SLURM reads % and \\ in a log's path as patterns. Choose another out={out}")
    if ":" in str(out):
        raise Refusal(f"Jobs find their code by PYTHONPATH, which cannot hold the ':' of out={out}")


def node_runtime(runtime: Runtime, request: Request) -> Runtime:
    """Left at auto, a job whose GPU is broken would train on the CPU for weeks."""
    return dataclasses.replace(runtime, device="cuda") if request.has_gpu else runtime


def cancel_study(study: str, out: Path) -> str:
    """Cancel every job that the study has submitted, whatever its grid was then."""
    if not has_submitted(out, study):
        return f"Study {study} has submitted no jobs under {out}."
    with _submit_lock(out):
        queue = read_queue(out)
        if queue.error:
            raise Refusal(f"SLURM cannot be asked: {queue.error}. Nothing was cancelled.")
        live = [job for job in queue.of_study(study) if job.live]
        _cancel(live, out)
        done = f"Cancelled {plural(len(live), 'job')} of study {study}."
        # Until a job has left the queue, its runs would not be submitted again.
        deadline = time.monotonic() + LEAVING_SECONDS
        while left := sum(job.live for job in read_queue(out).of_study(study)):
            if time.monotonic() > deadline:
                return f"{done} Still ending: {left:,}."
            time.sleep(2)
    return f"{done} All that was stored is kept."


def _cancel(live: Sequence[Job], out: Path) -> None:
    arrays = {job.array.key: job for job in live}.values()
    for cluster in {job.array.cluster for job in arrays}:
        # The newest first, or the end of a training would start the jobs that wait for it.
        ids = sorted((j.array_id for j in arrays if j.array.cluster == cluster), key=int)[::-1]
        commands.call("scancel", "--quiet", *ids, seconds=120, cluster=cluster)
    for array in (job.array for job in arrays):
        dataclasses.replace(array, cancelled=True).save(out)


def _submit_all(
    batches: list[PlannedArray],
    plan: Plan,
    runtime: Runtime,
    site: Slurm,
    analysis: AnalysisSettings,
) -> None:
    """All or nothing, so that the next try is free to pack the runs another way."""
    out, keys = runtime.out, set()
    tasks = [task for batch in batches for pack in batch.packs for task in pack]
    code = take_snapshot(study_folder(out, plan.name) / "code" / dated_name(), tasks, runtime)
    try:
        for batch in batches:
            array = array_record(batch, plan, analysis)
            array.save(out)
            keys.add(array.key)
            bodies: list[Callable[[], None]] = [jobs.ReportJob(plan, out, analysis)]
            if batch.stage != "report":
                own, at_once = node_runtime(runtime, batch.request), batch.request.runs_per_gpu
                settings = own, site.warning_seconds, site.max_stalls, at_once, code
                bodies = [jobs.StageJob(batch.stage, pack, *settings) for pack in batch.packs]
            batch.id = submit_array(batch, bodies, array.name, array.folder(out), site, code.root)
            dataclasses.replace(array, id=batch.id).save(out)
    except BaseException:
        with suppress(Refusal, OSError):
            _cancel(
                [job for job in read_queue(out).jobs if job.live and job.array.key in keys], out
            )
        raise


def array_record(batch: PlannedArray, plan: Plan, analysis: AnalysisSettings) -> SubmittedArray:
    gives = {}
    if batch.stage == "measure":
        gives = {task.id: measure_digests(task) for pack in batch.packs for task in pack}
    elif batch.stage == "report":
        gives = {"report": (_report_digest(plan, analysis),)}
    key = dated_name(batch.stage)
    packs = tuple(tuple(task.id for task in pack) for pack in batch.packs)
    who = os.getuid(), time.time()
    return SubmittedArray(
        plan.name, key, batch.stage, packs, gives, *who, cluster=commands.chosen_cluster()
    )


def _report_digest(plan: Plan, analysis: AnalysisSettings) -> str:
    return fingerprint([plan.cells, [measure_digests(task) for task in plan.tasks], analysis])


def _skipped_lines(plan: Plan, statuses: Sequence[RunStatus], queue: Queue) -> Iterator[str]:
    yield from console.damaged_lines(statuses)
    yield from console.stray_job_lines(plan, queue)
    ours = queue.of_study(plan.name)
    held = {job.array_id for job in ours if job.entry and job.entry.reason == "JobHeldUser"}
    if held:
        yield f"Earlier jobs are held. Start them with: scontrol release {','.join(sorted(held))}"
    busy = [s for s in statuses if s.state == "running" and not queue.live(s.id, s.stage or "")]
    if busy:
        yield (
            f"A process that is no study's job is working on {plural(len(busy), 'run')}. "
            "Run this again when it has ended."
        )


def _receipt(batches: list[PlannedArray], plan: Plan, out: Path, site: Slurm) -> str:
    count = Counter(batch.stage for batch in batches for _ in batch.packs)
    runs = Counter(batch.stage for batch in batches for pack in batch.packs for _ in pack)
    lines = [
        f"Submitted {plural(count['train'], 'job')} to train {plural(runs['train'], 'run')}, "
        f"{count['measure']:,} to measure {runs['measure']:,}, and 1 for the report. "
        "You may log out.",
        f"Progress: {console.status_command(plan.name, out)}",
        f"Report, at the end: {out / 'reports' / plan.name / 'index.html'}",
    ]
    if site.hold:
        ids = ",".join(batch.id for batch in batches)
        lines.append(f"The jobs are held. Start them with: scontrol release {ids}")
    return "\n".join(lines)


def _submit_lock(out: Path) -> AbstractContextManager[None]:
    """One lock for all studies, since they may share runs."""
    return exclusive(out / "studies" / ".lock", "submitting or cancelling")


def submit_array(
    batch: PlannedArray,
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
        with _own_environment(), _time_limit(site.submit_seconds), redirect_stderr(io.StringIO()):
            return executor.submit_array(bodies)[0].job_id.partition("_")[0]
    except (RuntimeError, _Timeout) as error:  # Submitit has no public name for its errors
        if isinstance(error, _Timeout) or isinstance(error.__cause__, _Timeout):
            raise Refusal(
                f"SLURM did not take the {batch.stage} jobs in {site.submit_seconds} s. If its "
                "queue is full, give cluster.max_jobs; if it is slow, cluster.submit_seconds."
            ) from None
        said = "; ".join(line.removeprefix("sbatch: error: ") for line in str(error).splitlines())
        raise Refusal(
            f"SLURM refused the {batch.stage} jobs: {said}\nCorrect the cluster settings, or give "
            "cluster.max_jobs if this is a limit on jobs. dry_run=true shows the scripts."
        ) from None


def sbatch_script(
    batch: PlannedArray, name: str, folder: Path, site: Slurm, code: Path | None = None
) -> str:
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


def _parameters(batch: PlannedArray, name: str, site: Slurm, code: Path) -> dict[str, Any]:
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


class _Timeout(Exception):
    pass


@contextmanager
def _time_limit(seconds: int) -> Iterator[None]:
    """Against a full queue sbatch retries without end. Submitit kills it on any exception."""

    def expire(*_: object) -> None:
        raise _Timeout

    before = signal.signal(signal.SIGALRM, expire)
    signal.alarm(seconds)
    try:
        yield
    finally:
        signal.alarm(0)
        signal.signal(signal.SIGALRM, before)
