"""The dry run: what a study would do and cost. It writes nothing."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from robustgap.config.analysis import AnalysisSettings
from robustgap.config.cluster import Local, Slurm
from robustgap.config.plan import Plan
from robustgap.config.runtime import Runtime
from robustgap.scheduling import estimates, local, preflight, summary
from robustgap.scheduling.slurm import commands, layout, sending, submitting
from robustgap.scheduling.slurm.ledger import Queue, read_queue
from robustgap.scheduling.survey import Standing, survey
from robustgap.store.run import Run
from robustgap.wording import many

PATIENCE = 3  # seconds; the plan is of use without a cluster too
BASES = {
    "same model": "from this study's finished runs of the same model",
    "other models": "from operation counts, at the rate of this study's finished runs",
    "measured": (
        "at the rates measured on one core of a 2.0 GHz Xeon (for a GPU, give device=cuda)"
    ),
    "assumed": (
        f"from operation counts, at an assumed {estimates.GPU_FLOP_PER_SECOND / 1e12:g} "
        "TFLOP/s on a GPU (not measured; small models and batches reach far less)"
    ),
    "unknown": "unknown, and left out until one run of their model has finished",
}


def preview(
    plan: Plan, runtime: Runtime, site: Local | Slurm, analysis: AnalysisSettings
) -> Iterator[str]:
    on_slurm = isinstance(site, Slurm)
    queue = read_queue(runtime.out, always_ask=on_slurm, seconds=PATIENCE)
    standings = survey(plan.tasks, runtime.out, queue)
    pending = [task for task, s in zip(plan.tasks, standings, strict=True) if s.stage]
    untrained = sum(standing.stage == "train" for standing in standings)
    ids = {task.id for task in pending}
    yield summary.headline(plan, standings)
    yield from summary.damaged(standings)
    yield (
        f"Left: {many(untrained, 'training')}, and the measures of "
        f"{many(sum(cell.run_id in ids for cell in plan.cells), 'model')}."
    )
    yield _disk(plan, standings)
    if untrained:
        on_cpu = runtime.device == "cpu" if on_slurm else local.has_no_gpu(runtime)
        yield from _compute(plan, standings, runtime.out, on_cpu)
    yield from preflight.missing_data(pending, runtime) or ["No data is missing."]
    if isinstance(site, Slurm) and pending:
        yield from _scripts(plan, standings, queue, runtime.out, site, analysis)
    yield "This was a dry run: nothing was written."


def _disk(plan: Plan, standings: Sequence[Standing]) -> str:
    sizes = [estimates.disk(task.recipe) for task in plan.tasks]
    if not any(sizes):
        return "Disk: unknown for these models."
    whole = sum(size or 0 for size in sizes)
    left = sum(size or 0 for size, s in zip(sizes, standings, strict=True) if s.stage == "train")
    text = f"Disk: about {_bytes(whole)} of weights, {_bytes(left)} of it for the trainings left."
    return f"{text} Unknown for {sizes.count(None):,} more trainings." if None in sizes else text


def _compute(plan: Plan, standings: Sequence[Standing], out: Path, on_cpu: bool) -> Iterator[str]:
    left, timed = [], []
    for task, standing in zip(plan.tasks, standings, strict=True):
        if standing.stage == "train":
            left.append((task.recipe, task.recipe.epochs - (standing.epoch or 0)))
        elif standing.state not in ("damaged", "diverged"):
            result = Run.at(out, task.id).result()
            timed += [(task.recipe, result.seconds)] if result else []
    time = estimates.time_left(left, timed, on_cpu)
    flop = sum((estimates.flop(recipe) or 0) * epochs / recipe.epochs for recipe, epochs in left)
    if set(time.basis) == {"unknown"}:
        yield "Compute: unknown for these models, until one run of each has finished."
        return
    counted = f" ({flop:.1e} FLOP)" if flop else ""
    yield f"Compute: about {_duration(time.seconds)} for one worker{counted}, without the measures."
    yield from (f"  {many(n, 'training')}: {BASES[basis]}." for basis, n in time.basis.items())


def _scripts(
    plan: Plan,
    standings: Sequence[Standing],
    queue: Queue,
    out: Path,
    site: Slurm,
    analysis: AnalysisSettings,
) -> Iterator[str]:
    limit = site.max_array or commands.DEFAULT_ARRAY_LIMIT
    if queue.error:
        yield f"SLURM cannot be asked ({queue.error}), so arrays are split at {limit:,} jobs."
    elif site.max_array is None:
        limit = commands.array_limit(PATIENCE)
    batches = layout.lay_out(plan.tasks, standings, queue, site, limit)
    if len(batches) == 1:
        yield "There is nothing to submit."
        return
    yield f"Jobs: {sum(len(batch.packs) for batch in batches):,}, in {len(batches):,} submissions."
    shown = set()
    for number, batch in enumerate(batches, 1):
        batch.id = f"ID{number}"
        yield f"\n{batch.id}: {many(len(batch.packs), batch.stage + ' job')}"
        if (batch.stage, batch.request) in shown:
            yield f"As above, with the dependency {batch.dependency() or 'left out'}."
            continue
        shown.add((batch.stage, batch.request))
        array = submitting.record(batch, plan, analysis)
        yield sending.script(batch, array.name, array.folder(out), site)


def _bytes(count: float) -> str:
    return f"{count / 1e9:,.0f} GB" if count >= 1e10 else f"{count / 1e6:,.0f} MB"


def _duration(seconds: float) -> str:
    if seconds >= 7200:
        return f"{seconds / 3600:,.0f} hours"
    return f"{seconds / 60:.0f} min" if seconds >= 120 else f"{max(seconds, 1):.0f} s"
