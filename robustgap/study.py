"""Train, measure and report on an entire grid. Running it again does only what is missing.

robustgap study study=demo
robustgap study study=demo 'grid.method=[at,trades]' 'grid.seed=[0,1,2]'
robustgap study study=kim2023 dry_run=true                          the plan and its cost
robustgap study study=kim2023 dry_run=true json=true                the same, as JSON
robustgap study study=kim2023 cluster=slurm cluster.partition=gpu   submit the jobs and exit
robustgap study study=kim2023 budget.runs=84                        a balanced eighth of the grid
robustgap study study=kim2023 cancel=true
robustgap study name=kim2023 'measures=[kim2023,recent]'            more measures of a stored study
"""

from robustgap import cli
from robustgap.config import cluster
from robustgap.config.analysis import ANALYSIS_KEYS
from robustgap.config.compose import Config
from robustgap.config.parsing import parse_analysis, parse_runtime
from robustgap.config.runtime import RUNTIME_KEYS
from robustgap.config.schema import Flag, parse
from robustgap.errors import Refusal
from robustgap.planning import grid, launch
from robustgap.planning.added_measures import with_audited_targets
from robustgap.planning.dry_run import is_dry_run, print_dry_run
from robustgap.planning.stored_plan import study_to_run
from robustgap.scheduling.slurm.submit import cancel_study
from robustgap.store.claims import claim

FIRST_KEYS = "study", "cluster", "name", "grid", "budget", "dry_run", "json", "cancel"
KEYS = tuple(dict.fromkeys([*FIRST_KEYS, *grid.PLAN_KEYS, *RUNTIME_KEYS, *ANALYSIS_KEYS]))


def study(config: Config) -> None:
    settings = config.settings
    runtime = parse_runtime(settings)
    is_dry = is_dry_run(settings)
    if parse(Flag, settings["cancel"], "cancel"):
        if is_dry:
            raise Refusal("cancel=true has no dry run. `robustgap status` shows what is queued.")
        print(cancel_study(grid.study_name(config), runtime.out))
        return
    if not is_dry:
        claim(runtime.out, [], planning=True)
    site, analysis = cluster.parse_cluster(settings), parse_analysis(settings)
    plan = with_audited_targets(study_to_run(config, runtime.out), settings)  # a stored one too
    from robustgap.results.report_check import check_report  # imports pandas

    check_report(plan, analysis)
    if is_dry:
        print_dry_run(plan, runtime, site, analysis, settings["json"])
    else:
        launch.run_study(plan, runtime, site, analysis)


def main() -> None:
    cli.run("study", study, __doc__, KEYS, also=lambda _: ["paper_grid"])


if __name__ == "__main__":
    main()
