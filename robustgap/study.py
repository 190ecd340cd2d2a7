"""Train, measure and report on a whole grid. Running it again does only what is missing.

robustgap study study=demo
robustgap study study=demo 'grid.method=[at,trades]' 'grid.seed=[0,1,2]'
robustgap study study=kim2023 dry_run=true                          the plan and its cost
robustgap study study=kim2023 dry_run=true json=true                the same, for scripts
robustgap study study=kim2023 cluster=slurm cluster.partition=gpu   submit, and return
robustgap study study=kim2023 cancel=true
"""

import json
import sys
from contextlib import redirect_stdout

from robustgap import cli
from robustgap.config import checks, cluster, grid, reading
from robustgap.config.composing import Composed
from robustgap.config.plan import Plan
from robustgap.config.runtime import Runtime
from robustgap.errors import Refusal
from robustgap.scheduling import local, preflight, summary
from robustgap.scheduling.preview import preview
from robustgap.scheduling.slurm import submitting
from robustgap.scheduling.slurm.ledger import Queue, read_queue
from robustgap.scheduling.survey import survey
from robustgap.store.plans import save_plan
from robustgap.wording import many


def study(composed: Composed) -> None:
    settings = composed.settings
    runtime, dry_run = reading.runtime(settings), checks.flag("dry_run", settings["dry_run"])
    as_json = checks.flag("json", settings["json"])
    if as_json and not dry_run:
        raise Refusal("json=true goes with dry_run=true. For progress: robustgap status json=true")
    if checks.flag("cancel", settings["cancel"]):
        if dry_run:
            raise Refusal("cancel=true has no dry run. `robustgap status` shows what is queued.")
        print(submitting.cancel(grid.study_name(composed), runtime.out))
        return
    site, analysis, plan = cluster.read(settings), reading.analysis(settings), grid.expand(composed)
    if dry_run:
        with redirect_stdout(sys.stderr):  # a plug-in may print as it is imported
            found = preview(plan, runtime, site, analysis)
        print(json.dumps(found.record, indent=1) if as_json else "\n".join(found.lines))
        return
    failures = 0
    if isinstance(site, cluster.Local):
        failures = _run_here(plan, runtime, site)
    elif submitting.submit(plan, runtime, site, analysis):
        return

    from robustgap.scheduling.reporting import report_study  # imports pandas

    print(report_study(plan, runtime.out, analysis))
    if failures:
        sys.exit(f"{many(failures, 'run')} failed. The same command retries what it can.")


def _run_here(plan: Plan, runtime: Runtime, site: cluster.Local) -> int:
    """Returns how many runs failed or are damaged."""
    queue = read_queue(runtime.out, seconds=10)
    if queued := sum(
        bool(queue.live(t.id, "train") + queue.live(t.id, "measure")) for t in plan.tasks
    ):
        raise Refusal(
            f"SLURM has jobs for {many(queued, 'run')} of this study, which would wait "
            "for this machine. Add cluster=slurm, or end them first with cancel=true."
        )
    standings = survey(plan.tasks, runtime.out, Queue([]))
    pending = [task for task, s in zip(plan.tasks, standings, strict=True) if s.stage]
    preflight.check(pending, runtime)
    slots = local.slots(runtime, site) if pending else []
    damaged = summary.damaged(standings)
    print(
        summary.headline(plan, standings) + ("" if pending else " Nothing to train or measure."),
        *damaged,
        sep="\n",
        flush=True,
    )
    save_plan(runtime.out, plan)
    return local.run_all(pending, slots) + len(damaged)


def main() -> None:
    cli.run("study", study, __doc__)


if __name__ == "__main__":
    main()
