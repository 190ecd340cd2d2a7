"""Timing one model in eager mode: its steps, its validation, its measures and its overheads.

Each part starts small and grows while its time lasts, so that a slow device still gives figures.
"""

import dataclasses
import resource
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch

from robustgap import devices
from robustgap.calibration import workload
from robustgap.calibration.workload import seconds
from robustgap.config import ERRORS, Plan, Recipe, Runtime, Sampling, Task
from robustgap.data.datasets import dataset_sizes
from robustgap.data.images import Images
from robustgap.measures.probe import Probe
from robustgap.measures.runner import compute
from robustgap.scheduling import cost, flops
from robustgap.store import values
from robustgap.store.profiles import Mode, Timing, step_kind
from robustgap.store.run import Run
from robustgap.training import metrics, trainer
from robustgap.training.factory import load_model
from robustgap.training.step import Step

TURN = 0.15  # seconds for which one thing is timed at a stretch
ROUNDS = 3


def time_eager(
    runtime: Runtime,
    device: torch.device,
    tasks: Sequence[Task],
    reference: Recipe,
    scratch: Path,
    budget: float,
) -> Iterator[Timing]:
    began = time.monotonic()

    def fits(share: float) -> Callable[[float], bool]:
        return lambda cost: time.monotonic() + cost < began + share * budget

    data = workload.batches_of(reference, 2, device)
    step = workload.new_step(reference, data)
    timing = Timing(
        workload.precision_of(reference, step.model, data),
        step_kind(reference),
        flops.passes(reference),
        reference.batch_size,
        modes={"eager": Mode()},
    )
    recipes = [task.recipe for task in tasks]

    def parts(step: Step) -> Iterator[None]:
        with devices.cudnn_benchmark(True):
            yield from _steps(timing, step, recipes, device, fits(0.4))
            yield from _validation(timing, step, runtime, device, fits(0.5))
        del step
        run = Run(scratch / reference.id)
        _overheads(timing, run, reference, runtime, device)
        for task in {repr(task.measuring): task for task in tasks[::-1]}.values():
            task = dataclasses.replace(task, recipe=reference)
            yield from _measures(timing, task, run, runtime, device, fits(1))

    progress = parts(step)
    del step
    for _ in progress:  # the trial may be ended at any moment, and keeps what it has yielded
        timing.memory = _memory(recipes, timing, runtime, device)
        yield timing


def _steps(
    timing: Timing,
    step: Step,
    recipes: Sequence[Recipe],
    device: torch.device,
    fits: Callable[[float], bool],
) -> Iterator[None]:
    """The reference kind at every batch size, then every kind at one batch size."""
    wanted, curve = sorted({recipe.batch_size for recipe in recipes}), timing.modes["eager"].steps
    data = workload.batches_of(step.recipe, max(2, wanted[-1]), device)
    turns: dict[int, Callable[[], object]] = {}
    first = last = 0.0
    for size in sorted({*(size for size in (2, 8) if size < wanted[0]), *wanted}):
        if curve and not fits(2 * last * size / max(turns)):
            break
        turns[size] = workload.stepping(step, data, max(2, size))
        first = seconds(turns[size], device)  # cuDNN chooses its kernels
        last = curve[str(size)] = seconds(turns[size], device, TURN)
        yield
    size = timing.batch_size = max(size for size in turns if size <= timing.batch_size)
    samples = [curve[str(size)]]

    # A machine's speed drifts, so each kind takes turns with the reference.
    kinds = {step_kind(recipe): recipe for recipe in recipes}
    timing.kinds[timing.reference] = 1.0
    for kind, recipe in sorted(kinds.items(), key=lambda item: -flops.passes(item[1])):
        if kind == timing.reference or not fits(3 * ROUNDS * max(TURN, curve[str(size)])):
            continue
        other = workload.stepping(workload.new_step(recipe, data), data, max(2, size))
        other()
        pairs = [[seconds(f, device, TURN) for f in (other, turns[size])] for _ in range(ROUNDS)]
        timing.kinds[kind] = statistics.median(ours / usual for ours, usual in pairs)
        samples += [usual for _, usual in pairs]
        yield
    shapes = defaultdict(list)
    for _ in range(ROUNDS):
        if fits(max(first, sum(curve.values()) + len(curve) * TURN)):
            found = {size: seconds(turn, device, TURN) for size, turn in turns.items()}
            samples.append(found[size])
            for each, elapsed in found.items():
                shapes[each].append(elapsed / found[size])
    usual = statistics.mean(samples)
    curve |= {str(each): usual * statistics.median(ratios) for each, ratios in shapes.items()}
    yield


def _validation(
    timing: Timing,
    step: Step,
    runtime: Runtime,
    device: torch.device,
    fits: Callable[[float], bool],
) -> Iterator[None]:
    recipe = step.recipe
    wanted = {
        flops.validation_images(recipe),
        min(runtime.history_size, dataset_sizes(recipe.dataset).train),
    }
    each = 0.0
    for count in sorted({2, 8, 32, *wanted} - {0}):
        if len(timing.validation) > 1 and not fits(2 * each * count):
            return
        images = workload.batches_of(recipe, count, device).train
        work = partial(
            metrics.split_errors, step.model, step.frozen, images, recipe, runtime.eval_batch_size
        )
        seconds(work, device)
        timing.validation[str(count)] = seconds(work, device, ROUNDS * TURN)
        each = timing.validation[str(count)] / count
        yield


def _overheads(
    timing: Timing, run: Run, recipe: Recipe, runtime: Runtime, device: torch.device
) -> None:
    """What a run spends outside its steps and its validation, on epochs of two images."""
    recipe = dataclasses.replace(recipe, batch_size=2, epochs=2, keep_epochs=None, extra_data=None)
    runtime = dataclasses.replace(runtime, compile=False, tensorboard=False)
    data, ends = workload.batches_of(recipe, 2, device), []
    began = time.perf_counter()
    result = trainer.train(
        run,
        recipe,
        {},
        data,
        runtime,
        lambda row: ends.append((time.perf_counter(), row["seconds"])),
    )
    outside = time.perf_counter() - began - result.seconds
    timing.overhead["epoch"] = max(0, ends[-1][0] - ends[0][0] - ends[-1][1])
    timing.overhead["run"] = max(0, outside - recipe.epochs * timing.overhead["epoch"])


def _measures(
    timing: Timing,
    task: Task,
    run: Run,
    runtime: Runtime,
    device: torch.device,
    fits: Callable[[float], bool],
) -> Iterator[None]:
    known, sampling, last = dataset_sizes(task.recipe.dataset), task.measuring.sampling, 0.0
    few = min(sampling.few_examples, sampling.examples, known.train)
    samples: dict[tuple[str, float], list[float]] = defaultdict(list)
    parts = [part for part in (256, 64, 16, 4) if few // part >= 3] + [1] * ROUNDS
    for before, part in zip([parts[0], *parts], parts, strict=False):
        if samples and not fits(last * before / part):
            return
        began = time.perf_counter()
        scaled = dataclasses.replace(
            known, train=-(-known.train // part), test=-(-known.test // part)
        )
        fewer = Sampling(-(-sampling.examples // part), -(-sampling.few_examples // part))
        measuring = dataclasses.replace(task.measuring, sampling=fewer)
        measures = {
            name: dataclasses.replace(
                m, params=m.params | {"examples": -(-m.params["examples"] // part)}
            )
            if m.built_in and m.params.get("examples")
            else m
            for name, m in measuring.measures.items()
        }
        data = workload.synthetic_data(dataclasses.replace(scaled, val=0), device)
        start = time.perf_counter()
        model = load_model(run, "init", task.recipe, data)
        probe = Probe(
            model,
            data.train,
            data.test,
            workload.tiny(measuring.attack),
            fewer,
            init=model.state_dict(),
            training_attack=task.recipe.attack,
            batch_size=runtime.eval_batch_size,
            precision=timing.precision,
        )
        timing.overhead["probe"] = time.perf_counter() - start
        _label_as_predicted(probe, probe.train)
        start = time.perf_counter()
        for name, result in compute(probe, measures):
            if isinstance(result, Exception):
                raise result
            values.save(run.measures("init"), measuring, name, result)
            passes = flops.measure_passes(measures[name], measuring, task.recipe, scaled)
            key = cost.measure_key(task.measuring.measures[name])
            samples[key, passes].append(time.perf_counter() - start)
            timing.measures.setdefault(key, {})[str(passes)] = statistics.median(
                samples[key, passes]
            )
            yield
            start = time.perf_counter()
        last = time.perf_counter() - began


@torch.no_grad()
def _label_as_predicted(probe: Probe, images: Images) -> None:
    """As for a trained model, noise must have something to spoil, or a search would end at once."""
    images.y = probe.map(lambda x, _: probe.model(x).argmax(1), images)


def _memory(
    recipes: Sequence[Recipe], timing: Timing, runtime: Runtime, device: torch.device
) -> dict[str, float]:
    largest = max(recipes, key=lambda recipe: recipe.batch_size)
    flops.count_model_size(largest)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )
    host = peak + 2 * (flops.state_bytes(largest) or 0)  # states that wait for a slow disk
    if device.type == "cuda":
        return {"host": host, "device": workload.device_bytes(device)}
    if str(largest.batch_size) not in timing.modes["eager"].steps:
        host = max(host, flops.host_bytes(largest, runtime.eval_batch_size, True) or 0)
    return {"host": host}


MODELS = 64  # beyond these, a report is a negligible share


def time_report(runtime: Runtime, device: object, plan: Plan, scratch: Path) -> Iterator[float]:
    began = time.perf_counter()
    import pandas as pd

    from robustgap.report import write_report

    table = pd.DataFrame([cell.levels for cell in plan.cells[:MODELS]])
    measures = [name for name in plan.tasks[0].measuring.measures if name != ERRORS]
    columns = [*measures, "gap", "train_robust_error", "test_robust_error"]
    table[columns] = np.random.default_rng(0).random((len(table), len(columns)))
    write_report(table, scratch / "report", measures=measures)
    yield time.perf_counter() - began
