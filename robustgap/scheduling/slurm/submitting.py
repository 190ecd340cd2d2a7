"""Queueing what a study lacks, and cancelling it."""

import dataclasses
import os
import shutil
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from pathlib import Path

from robustgap.config.analysis import AnalysisSettings
from robustgap.config.cluster import Request, Slurm
from robustgap.config.identity import fingerprint
from robustgap.config.plan import Plan
from robustgap.config.runtime import Runtime
from robustgap.errors import Refusal
from robustgap.scheduling import preflight, summary
from robustgap.scheduling.slurm import commands, jobs, sending, snapshot
from robustgap.scheduling.slurm.layout import Batch, lay_out
from robustgap.scheduling.slurm.ledger import Array, Job, Queue, has_submitted, read_queue, wanted
from robustgap.scheduling.survey import Standing, survey
from robustgap.store.files import dated_name, exclusive, sweep
from robustgap.store.plans import save_plan, study_folder
from robustgap.wording import many

LEAVING_SECONDS = 60


def submit(plan: Plan, runtime: Runtime, site: Slurm, analysis: AnalysisSettings) -> bool:
    """Queue what is neither done nor queued. False if there is no job for a report to wait for."""
    out = runtime.out
    check_machine(out)
    with _one_submitter(out):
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
            sweep(folder)
        standings = survey(plan.tasks, out, queue)
        limit = site.max_array or commands.array_limit()
        batches = lay_out(plan.tasks, standings, queue, site, limit)
        tasks = {task.id: task for batch in batches for pack in batch.packs for task in pack}
        preflight.check(list(tasks.values()), runtime)
        print("\n".join([summary.headline(plan, standings), *_left_alone(plan, standings, queue)]))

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
            _send_all(batches, plan, runtime, site, analysis)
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


def on_node(runtime: Runtime, request: Request) -> Runtime:
    """Left at auto, a job whose GPU is broken would train on the CPU for weeks."""
    return dataclasses.replace(runtime, device="cuda") if request.has_gpu else runtime


def cancel(study: str, out: Path) -> str:
    """Cancel every job that the study has submitted, whatever its grid was then."""
    if not has_submitted(out, study):
        return f"Study {study} has submitted no jobs under {out}."
    with _one_submitter(out):
        queue = read_queue(out)
        if queue.error:
            raise Refusal(f"SLURM cannot be asked: {queue.error}. Nothing was cancelled.")
        live = [job for job in queue.of_study(study) if job.live]
        _cancel(live, out)
        done = f"Cancelled {many(len(live), 'job')} of study {study}."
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


def _send_all(
    batches: list[Batch], plan: Plan, runtime: Runtime, site: Slurm, analysis: AnalysisSettings
) -> None:
    """All or nothing, so that the next try is free to pack the runs another way."""
    out, keys = runtime.out, set()
    tasks = [task for batch in batches for pack in batch.packs for task in pack]
    code = snapshot.take(study_folder(out, plan.name) / "code" / dated_name(), tasks, runtime)
    try:
        for batch in batches:
            array = record(batch, plan, analysis)
            array.save(out)
            keys.add(array.key)
            bodies: list[Callable[[], None]] = [jobs.Report(plan, out, analysis)]
            if batch.stage != "report":
                own, at_once = on_node(runtime, batch.request), batch.request.runs_per_gpu
                settings = own, site.warning_seconds, site.max_stalls, at_once, code
                bodies = [jobs.Work(batch.stage, pack, *settings) for pack in batch.packs]
            batch.id = sending.send(batch, bodies, array.name, array.folder(out), site, code.root)
            dataclasses.replace(array, id=batch.id).save(out)
    except BaseException:
        with suppress(Refusal, OSError):
            _cancel(
                [job for job in read_queue(out).jobs if job.live and job.array.key in keys], out
            )
        raise


def record(batch: Batch, plan: Plan, analysis: AnalysisSettings) -> Array:
    gives = {}
    if batch.stage == "measure":
        gives = {task.id: wanted(task) for pack in batch.packs for task in pack}
    elif batch.stage == "report":
        gives = {"report": (_report_digest(plan, analysis),)}
    key = dated_name(batch.stage)
    packs = tuple(tuple(task.id for task in pack) for pack in batch.packs)
    who = os.getuid(), time.time()
    return Array(plan.name, key, batch.stage, packs, gives, *who, cluster=commands.chosen_cluster())


def _report_digest(plan: Plan, analysis: AnalysisSettings) -> str:
    return fingerprint([plan.cells, [wanted(task) for task in plan.tasks], analysis])


def _left_alone(plan: Plan, standings: Sequence[Standing], queue: Queue) -> Iterator[str]:
    yield from summary.damaged(standings)
    yield from summary.strays(plan, queue)
    ours = queue.of_study(plan.name)
    held = {job.array_id for job in ours if job.entry and job.entry.reason == "JobHeldUser"}
    if held:
        yield f"Earlier jobs are held. Start them with: scontrol release {','.join(sorted(held))}"
    busy = [s for s in standings if s.state == "running" and not queue.live(s.id, s.stage or "")]
    if busy:
        yield (
            f"A process that is no study's job is working on {many(len(busy), 'run')}. "
            "Run this again when it has ended."
        )


def _receipt(batches: list[Batch], plan: Plan, out: Path, site: Slurm) -> str:
    count = Counter(batch.stage for batch in batches for _ in batch.packs)
    runs = Counter(batch.stage for batch in batches for pack in batch.packs for _ in pack)
    lines = [
        f"Submitted {many(count['train'], 'job')} to train {many(runs['train'], 'run')}, "
        f"{count['measure']:,} to measure {runs['measure']:,}, and 1 for the report. "
        "You may log out.",
        f"Progress: {summary.status_command(plan.name, out)}",
        f"Report, at the end: {out / 'reports' / plan.name / 'index.html'}",
    ]
    if site.hold:
        ids = ",".join(batch.id for batch in batches)
        lines.append(f"The jobs are held. Start them with: scontrol release {ids}")
    return "\n".join(lines)


def _one_submitter(out: Path) -> AbstractContextManager[None]:
    """One lock for all studies, since they may share runs."""
    return exclusive(out / "studies" / ".lock", "submitting or cancelling")
