"""The standings of runs, in words."""

import shlex
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from robustgap.config.plan import Plan, describe
from robustgap.scheduling.slurm.ledger import Queue
from robustgap.scheduling.survey import STATES, Standing, ending
from robustgap.wording import many

SHOWN = 5  # runs listed under one cause
WAITS = {"JobHeldUser": "held", "InJob": "their turn in a running job"}


def counts(standings: Sequence[Standing]) -> dict[str, int]:
    found = Counter(standing.state for standing in standings)
    return {state: found[state] for state in STATES}


def tally(standings: Sequence[Standing]) -> str:
    shown = {state: n for state, n in counts(standings).items() if n or state == "done"}
    return ", ".join(f"{n:,} {state.replace('todo', 'to do')}" for state, n in shown.items())


def headline(plan: Plan, standings: Sequence[Standing]) -> str:
    trained = sum(s.state == "todo" and s.stage == "measure" for s in standings)
    note = f" Trained already, with only measures to do: {trained:,}." if trained else ""
    return (
        f"Study {plan.name}: {many(len(plan.tasks), 'training')}, "
        f"{many(len(plan.cells), 'model')}. Runs: {tally(standings)}.{note}"
    )


def line(standing: Standing) -> str:
    where = "measuring" if standing.stage == "measure" else ""
    if standing.stage == "train" or standing.state == "diverged":
        where = f"epoch {standing.epoch}/{standing.epochs or '?'}"
    job = f"job {standing.job}" if standing.job else ""
    return "  ".join(filter(None, [standing.id, describe(standing.labels), where, job]))


def details(standings: Sequence[Standing], queue: Queue) -> Iterator[str]:
    by_state = defaultdict(list)
    for standing in standings:
        by_state[standing.state].append(standing)
    for state in "running", "diverged":
        if by_state[state]:
            yield f"{state.capitalize()}:"
            yield from (f"  {line(standing)}" for standing in by_state[state])
    for (stage, cause), n in Counter((s.stage, s.cause) for s in by_state["queued"]).items():
        yield f"Queued to {stage}: {n:,}" + (f" ({WAITS.get(cause, cause)})" if cause else "")
    yield from failures(standings)
    yield from damaged(standings)
    if by_state["unknown"]:
        yield f"Unknown: {len(by_state['unknown']):,}, since SLURM cannot be asked: {queue.error}."


def failures(standings: Sequence[Standing]) -> Iterator[str]:
    by_cause = defaultdict(list)
    for standing in standings:
        if standing.state == "failed":
            by_cause[standing.cause].append(standing)
    for cause, group in sorted(by_cause.items(), key=lambda item: -len(item[1])):
        yield f"Failed ({len(group):,}): {cause}"
        for standing in group[:SHOWN]:
            yield f"  {line(standing)}\n    log: {standing.log}"
        if len(group) > SHOWN:
            yield f"  and {len(group) - SHOWN:,} more, which json=true lists"


def damaged(standings: Sequence[Standing]) -> list[str]:
    return [f"Run {s.id} is left out: {s.cause}" for s in standings if s.state == "damaged"]


def stray_jobs(plan: Plan, queue: Queue) -> list[str]:
    """The study's live jobs that hold no run of its present grid."""
    ids = {task.id for task in plan.tasks}
    return [
        job.id
        for job in queue.of_study(plan.name)
        if job.live and job.array.stage != "report" and ids.isdisjoint(job.array.packs[job.index])
    ]


def strays(plan: Plan, queue: Queue) -> Iterator[str]:
    if count := len(stray_jobs(plan, queue)):
        yield (
            f"This study has {many(count, 'job')} in the queue for runs outside this grid. "
            "cancel=true ends all of the study's jobs."
        )


def report(name: str, out: Path, queue: Queue) -> dict[str, Any]:
    """The report on disk, and the job that is to write it or failed to."""
    page = out / "reports" / name / "index.html"
    found: dict[str, Any] = {"path": str(page) if page.exists() else None}
    found |= {"state": "written" if page.exists() else "todo", "job": None, "log": None}
    jobs = [job for job in queue.of_study(name) if job.array.stage == "report"]
    if jobs:
        job = jobs[-1]
        found |= {"job": job.id, "log": str(job.log(out))}
        if job.live:
            found["state"] = "queued"
        elif not (page.exists() and page.stat().st_mtime >= job.array.time):
            if queue.error and not job.array.cancelled:
                found["state"] = "unknown"
            elif ending(job, out):
                found["state"] = "failed"
            elif page.exists():
                found["state"] = "stale"
    return found


def report_line(found: dict[str, Any]) -> str:
    return "Report: " + {
        "written": "{path}",
        "todo": "not written yet",
        "stale": "{path} is older than the last submission",
        "queued": "job {job} will write it",
        "unknown": "job {job} was to write it",
        "failed": "job {job} failed; its log is {log}",
    }[found["state"]].format(**found)


def status_command(name: str, out: Path) -> str:
    words = ["robustgap", "status", f"name={name}"]
    return shlex.join(words if out == Path("outputs").absolute() else [*words, f"out={out}"])
