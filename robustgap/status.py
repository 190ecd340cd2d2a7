"""What is done, running, queued or failed, and why.

robustgap status                            every run under `out`
robustgap status study=kim2023
robustgap status name=narrow                a study that ran under this name
robustgap status study=kim2023 json=true    for scripts
"""

import dataclasses
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from robustgap import cli
from robustgap.config import checks, reading
from robustgap.config.composing import Composed
from robustgap.config.plan import Plan
from robustgap.errors import Refusal
from robustgap.scheduling import summary
from robustgap.scheduling.slurm.ledger import Queue, read_queue
from robustgap.scheduling.survey import STATES, Standing, survey, survey_folders
from robustgap.store.plans import require_plan, study_names

Status = tuple[dict[str, Any], list[str]]  # for scripts, and for people


def status(composed: Composed) -> None:
    settings = composed.settings
    out, as_json = reading.runtime(settings).out, checks.flag("json", settings["json"])
    if composed.choices["study"] or settings["name"] is not None:
        record, lines = _of_study(cli.study_plan(composed), out)
    else:
        record, lines = _of_everything(out)
    print(json.dumps(record, indent=1) if as_json else "\n".join(lines))


def _of_study(plan: Plan, out: Path) -> Status:
    queue = read_queue(out)
    standings = survey(plan.tasks, out, queue)
    report = summary.report(plan.name, out, queue)
    record = {"study": plan.name, "trainings": len(plan.tasks), "models": len(plan.cells)}
    lines = [
        summary.headline(plan, standings),
        *summary.details(standings, queue),
        *summary.strays(plan, queue),
        summary.report_line(report),
    ]
    if any(standing.state in ("failed", "todo") for standing in standings):
        lines.append("The study's command runs what is failed or to do, and nothing else.")
    others = {"report": report, "stray_jobs": summary.stray_jobs(plan, queue)}
    return record | others | _runs(standings, queue), lines


def _of_everything(out: Path) -> Status:
    queue, lines = read_queue(out), []
    studies: dict[str, dict[str, Any]] = {}
    runs: dict[str, Standing] = {}
    for name in study_names(out):
        try:
            plan = require_plan(out, name)
        except Refusal as error:
            studies[name] = {"error": str(error)}
            lines.append(f"Study {name}: {error}")
            continue
        found = survey(plan.tasks, out, queue)
        studies[name] = {"counts": summary.counts(found)}
        lines += [summary.headline(plan, found), *summary.strays(plan, queue)]
        # A run that two studies share is done only if it is done for both.
        runs |= {s.id: s for s in found if s.id not in runs or runs[s.id].state == "done"}
    standings = [*runs.values(), *survey_folders(out, queue, skip=set(runs))]
    standings.sort(key=lambda standing: STATES.index(standing.state))
    started = [s for s in standings if s.state not in ("todo", "queued") or s.epoch]
    lines = [
        *(f"{standing.state:<9}{summary.line(standing)}" for standing in started),
        *summary.failures(standings),
        *summary.damaged(standings),
        *lines,
        f"Runs under {out}: {summary.tally(standings) if standings else 'none'}.",
    ]
    if queue.error and summary.counts(standings)["unknown"]:
        lines.append(f"SLURM cannot be asked: {queue.error}.")
    return {"studies": studies} | _runs(standings, queue), lines


def _runs(standings: Sequence[Standing], queue: Queue) -> dict[str, Any]:
    return {
        "counts": summary.counts(standings),
        "scheduler_error": queue.error,
        "runs": [dataclasses.asdict(standing) for standing in standings],
    }


def main() -> None:
    cli.run("status", status, __doc__)


if __name__ == "__main__":
    main()
