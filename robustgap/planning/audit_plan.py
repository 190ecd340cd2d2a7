"""The plan of `robustgap audit`. The audit is one more measure of each model."""

import re
from dataclasses import replace
from pathlib import Path

from robustgap.config import Cell, MeasureConfig, Plan, Runtime, describe
from robustgap.config.compose import Config
from robustgap.config.measure_config import AUDIT_MEASURE, CURVE_MEASURE, SIDE_BY_SIDE, Effort
from robustgap.config.parsing import parse_claim, parse_runtime
from robustgap.config.plan import CLAIMED, folder_name
from robustgap.config.schema import Flag, PositiveInt, parse
from robustgap.errors import Refusal
from robustgap.formatting import plural
from robustgap.planning import grid, preflight
from robustgap.planning.added_measures import with_audit, with_measuring
from robustgap.planning.launch import Problems
from robustgap.planning.outdated import settle_outdated
from robustgap.planning.stored_plan import chosen_task, given_source, study_to_run
from robustgap.scheduling.run_status import NO_JOBS, run_statuses, undamaged_status
from robustgap.store.run import Run, RunStatus, find_run, with_work_left
from robustgap.store.studies import check_listing_name, require_plan


def names_study(config: Config) -> bool:
    """With a run or a file, name= only names the page."""
    return not given_source(config) and bool(config.choices["study"] or config.raw["name"])


def plan_study_audit(config: Config, runtime: Runtime) -> Plan:
    if config.raw["claimed"] is not None:
        raise Refusal("claimed= is for run=, checkpoint= or manifest=, and not for a study.")
    if not config.choices["study"]:
        require_plan(runtime.out, grid.study_name(config))
    plan = study_to_run(config, runtime.out, prefer_stored=True)
    audited = with_audit(plan, _audit_settings(config, train=True), len(plan.cells) <= SIDE_BY_SIDE)
    command = grid.study_command(config)
    if plan.command and command and audited != plan and not plan.command.endswith(command):
        return replace(audited, command=f"{plan.command} && {command}")
    return audited


def plan_audit(config: Config, runtime: Runtime, for_jobs: bool) -> tuple[Plan, Problems]:
    """The plan for some runs or files. It computes nothing but their audits."""
    settings = _audit_settings(config, train=False)
    if given_source(config) in (None, "run"):
        plan, problems = _plan_runs(config, runtime), Problems()
    else:
        from robustgap.planning import external_plan  # imports torch

        plan, problems = external_plan.plan_external(config, runtime, for_jobs)
        plan = external_plan.with_other_jobs(plan, config, runtime)
    plan = _with_claims(plan, config, len(problems))
    has_claims = any(cell.levels.get(CLAIMED) for cell in plan.cells)
    plan = with_audit(plan, settings, has_claims or len(plan.cells) <= SIDE_BY_SIDE)
    plan = with_measuring(plan, _only_audit)
    if not plan.external:
        if runtime.outdated == "retrain":
            raise Refusal("An audit does not train. Give outdated=retrain to `robustgap train`.")
        if not config.raw["dry_run"]:
            settle_outdated(plan.tasks, runtime)
        statuses = [undamaged_status(Run.of(runtime.out, task), task) for task in plan.tasks]
        _require_trained(statuses, runtime.out)
    pending = with_work_left(plan.tasks, run_statuses(plan.tasks, runtime.out, NO_JOBS))
    preflight.check(pending, runtime, trains=False)
    return plan, problems


def _only_audit(measuring: MeasureConfig) -> MeasureConfig:
    """The audit runs PGD only once, so its table must not name any restarts."""
    kept = measuring.only(n for n in (AUDIT_MEASURE, CURVE_MEASURE) if n in measuring.measures)
    return replace(kept, attack=replace(kept.attack, restarts=None))


def _audit_settings(config: Config, train: bool) -> dict[str, object]:
    settings = config.settings
    given = parse(Flag | None, settings["train"], "train")
    parsed = {
        "effort": parse(Effort, settings["effort"], "effort"),
        "examples": parse(PositiveInt | None, settings["examples"], "examples"),
        "train": train if given is None else given,
        "surrogate": settings["surrogate"]
        and find_run(parse_runtime(settings).out, settings["surrogate"]).id,
    }
    return {key: value for key, value in parsed.items() if value is not None}


def _plan_runs(config: Config, runtime: Runtime) -> Plan:
    if not (config.raw["run"] or config.overrides_of(grid.RECIPE_KEYS)):
        raise Refusal("Name what to audit: run=ID, name=STUDY, checkpoint=FILE or manifest=FILE.")
    ids = re.findall(r"[^\s,\[\]]+", str(config.raw["run"] or "")) or [None]
    tasks = [chosen_task(config, run_id) for run_id in dict.fromkeys(ids)]
    varied = [key for key in tasks[0].labels if len({str(t.labels.get(key)) for t in tasks}) > 1]
    cells = [Cell(t.id, t.checkpoints[0], {k: t.labels.get(k) for k in varied}) for t in tasks]
    # The jobs of a sweep over a run's checkpoints or over eps each write their own page.
    words = [task.id for task in tasks[:SIDE_BY_SIDE]]
    words += [tasks[0].checkpoints[0]] * config.given("early_stop")
    words += [f"eps{tasks[0].measuring.attack.eps:.4g}"] * config.given("probe.eps")
    name = folder_name(config.raw["name"] or "-".join(["audit", *words]))
    check_listing_name(runtime.out, name)
    return Plan(name, tuple(varied), tuple(tasks), tuple(cells))


def _require_trained(statuses: list[RunStatus], out: Path) -> None:
    for status in statuses:
        if status.state == "diverged":
            raise Refusal(f"Run {status.id} has no model to audit. It diverged: {status.cause}.")
        if not status.is_trained:
            raise Refusal(
                f"Run {status.id} ({describe(status.labels)}) is not trained under {out}. "
                "First run `robustgap train` with the same settings."
            )


def _with_claims(plan: Plan, config: Config, rejected: int) -> Plan:
    """A claim is a level of its cell, as it is when a manifest has a column `claimed`."""
    given = config.settings["claimed"]
    claims = [cell.levels.get(CLAIMED) for cell in plan.cells]
    if given is not None:
        claims = given if isinstance(given, list) else [given]
        if rejected:  # the numbers can no longer be matched with their models
            return plan
        if len(claims) != len(plan.cells):
            raise Refusal(
                f"claimed= has {plural(len(claims), 'number')} for "
                f"{plural(len(plan.cells), 'model')}. Give one each, as in 'claimed=[53.4,56.1]'."
            )
    cells = [
        replace(cell, levels=cell.levels | {CLAIMED: parse_claim(claim)})
        if claim not in (None, "")
        else cell
        for cell, claim in zip(plan.cells, claims, strict=True)
    ]
    return replace(plan, cells=tuple(cells))
