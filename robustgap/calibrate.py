"""Check a device, find its fastest settings, and time a study on it. No data set is needed.

robustgap calibrate study=demo                                          on this machine
robustgap calibrate study=kim2023 cluster=slurm cluster.partition=gpu   in a job, and wait for it
robustgap calibrate study=kim2023 compile=false minutes=4               eager mode only

Afterwards `compile=auto` uses the fastest verified mode, and `dry_run=true` gives a measured price.
"""

import sys

from robustgap import cli
from robustgap.calibration import job, schedule
from robustgap.config import checks, cluster, grid, reading
from robustgap.config.composing import Composed
from robustgap.errors import Refusal
from robustgap.scheduling import local, preflight


def calibrate(composed: Composed) -> None:
    settings = composed.settings
    for key in "dry_run", "json", "cancel":
        if settings[key]:
            raise Refusal(f"{key}=true is a setting of `robustgap study`. Remove it.")
    runtime, site, plan = reading.runtime(settings), cluster.read(settings), grid.expand(composed)
    seconds = 60 * checks.number("minutes", settings["minutes"], positive=True, below=24 * 60)
    preflight.check_code(plan.tasks, runtime)
    if isinstance(site, cluster.Slurm):
        complete = job.submit(plan, runtime, site, seconds)
    else:
        slots = local.slots(runtime, site)
        complete = schedule.calibrate(plan, slots[0], seconds, len(slots), local.cores())
    if not complete:
        sys.exit("Some models could not be timed. The lines above say why.")


def main() -> None:
    cli.run("calibrate", calibrate, __doc__)


if __name__ == "__main__":
    main()
