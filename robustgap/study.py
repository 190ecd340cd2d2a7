"""Train, measure and report on a whole grid. Running it again does only what is missing.

robustgap study study=demo
robustgap study study=demo 'grid.method=[at,trades]' 'grid.seed=[0,1,2]'
"""

import sys

from robustgap import cli
from robustgap.config import checks, grid, reading
from robustgap.config.composing import Composed
from robustgap.scheduling import local, preflight
from robustgap.scheduling.state import run_state
from robustgap.store.plans import save_plan
from robustgap.store.run import Run


def study(composed: Composed) -> None:
    settings, plan = composed.settings, grid.expand(composed)
    runtime, analysis = reading.runtime(settings), reading.analysis(settings)
    workers = checks.optional_whole("cluster.workers", settings["cluster"]["workers"])
    pending = [t for t in plan.tasks if run_state(Run.at(runtime.out, t.id), t).pending]
    preflight.check(pending, runtime)
    slots = local.slots(runtime, workers) if pending else []
    print(
        f"Study {plan.name}: {len(plan.tasks):,} trainings, {len(plan.cells):,} models. "
        + (f"{len(pending):,} runs need work." if pending else "Nothing to train or measure."),
        flush=True,
    )
    save_plan(runtime.out, plan)
    failures = local.run_all(pending, slots)

    from robustgap.scheduling.reporting import report_study  # imports pandas

    print(report_study(plan, runtime.out, analysis))
    if failures:
        sys.exit(f"{failures} runs failed. The same command retries them.")


def main() -> None:
    cli.run("study", study, __doc__)


if __name__ == "__main__":
    main()
