"""Times one model in eager mode: its training steps, validation, measures and overheads.

Each part starts with little work and adds more while there is time, so a slow device gets results.
"""

import resource
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from math import ceil
from pathlib import Path

import torch

from robustgap import devices
from robustgap.config import MeasureConfig, Recipe, Runtime, Sampling, Task
from robustgap.data.datasets import Sizes, dataset_sizes
from robustgap.measures.probe import Probe
from robustgap.measures.runner import compute
from robustgap.planning import cost, flops
from robustgap.planning.calibration import workload
from robustgap.planning.calibration.workload import seconds
from robustgap.scheduling.stages import run_probe
from robustgap.store import values
from robustgap.store.profiles import Mode, Timing, step_kind
from robustgap.store.run import Run
from robustgap.training import metrics, trainer

TURN = 0.15  # the least number of seconds for one timing
ROUNDS = 3
# The share of the time budget that may be used up by the end of each part.
STEPS_SHARE, VALIDATION_SHARE = 0.4, 0.5


def time_eager(
    runtime: Runtime,
    device: torch.device,
    tasks: Sequence[Task],
    reference: Recipe,
    scratch: Path,
    budget: float,
) -> Iterator[Timing]:
    """Yield the timing after each addition, because the trial may be stopped at any moment."""
    timer = _Timer(runtime, device, reference, budget)
    for _ in timer.time_all(tasks, Run(scratch / reference.id)):
        timer.timing.memory = timer.peak_memory([task.recipe for task in tasks])
        yield timer.timing


class _Timer:
    """Fills in `timing`. Its generators yield each time that they have added a result."""

    def __init__(self, runtime: Runtime, device: torch.device, recipe: Recipe, budget: float):
        self.runtime, self.device, self.reference = runtime, device, recipe
        self.began, self.budget = time.monotonic(), budget
        data = workload.batches_of(recipe, 2, device)
        self.step = workload.new_step(recipe, data)
        precision = devices.choose_precision(recipe.precision, self.step.model, device)
        self.timing = Timing(precision, step_kind(recipe), flops.passes(recipe), recipe.batch_size)
        self.timing.modes["eager"] = Mode()

    def fits(self, duration: float, share: float = 1) -> bool:
        """Whether work of this duration would end within the first `share` of the budget."""
        return time.monotonic() + duration < self.began + share * self.budget

    def time_all(self, tasks: Sequence[Task], run: Run) -> Iterator[None]:
        with devices.cudnn_benchmark(True):
            yield from self.time_steps([task.recipe for task in tasks])
            yield from self.time_validation()
        del self.step  # so that it does not add to the peak memory of the next parts
        workload.warm_up(partial(self.time_overheads, run), self.device)
        for task in {repr(task.measuring): task for task in tasks[::-1]}.values():
            yield from self.time_measures(task.measuring, run)

    def time_steps(self, recipes: Sequence[Recipe]) -> Iterator[None]:
        """Time the reference step at every batch size, then each other kind of step at one size."""
        timing, device, fits = self.timing, self.device, partial(self.fits, share=STEPS_SHARE)
        wanted, curve = sorted({r.batch_size for r in recipes}), timing.modes["eager"].steps
        data = workload.batches_of(self.step.recipe, max(2, wanted[-1]), device)
        steps: dict[int, Callable[[], object]] = {}
        warm_up = last = 0.0
        for size in sorted({*(size for size in (2, 8) if size < wanted[0]), *wanted}):
            if curve and not fits(2 * last * size / max(steps)):
                break
            steps[size] = workload.stepping(self.step, data, max(2, size))
            warm_up = workload.warm_up(steps[size], device)
            last = curve[str(size)] = seconds(steps[size], device, TURN)
            yield
        size = timing.batch_size = max(size for size in steps if size <= timing.batch_size)
        samples = [curve[str(size)]]

        # A machine's speed drifts, so each kind of step is timed in alternation with the reference.
        kinds = {step_kind(recipe): recipe for recipe in recipes}
        timing.kinds[timing.reference] = 1.0
        for kind, recipe in sorted(kinds.items(), key=lambda item: -flops.passes(item[1])):
            if kind == timing.reference or not fits(3 * ROUNDS * max(TURN, curve[str(size)])):
                continue
            other = workload.stepping(workload.new_step(recipe, data), data, max(2, size))
            workload.warm_up(other, device)
            both = other, steps[size]
            pairs = [[seconds(step, device, TURN) for step in both] for _ in range(ROUNDS)]
            timing.kinds[kind] = statistics.median(elapsed / base for elapsed, base in pairs)
            samples += [base for _, base in pairs]
            yield
        ratios = defaultdict(list)
        for _ in range(ROUNDS):
            if fits(max(warm_up, sum(curve.values()) + len(curve) * TURN)):
                times = {n: seconds(step, device, TURN) for n, step in steps.items()}
                samples.append(times[size])
                for n, elapsed in times.items():
                    ratios[n].append(elapsed / times[size])
        curve |= {str(n): statistics.mean(samples) * statistics.median(ratios[n]) for n in ratios}
        yield

    def time_validation(self) -> Iterator[None]:
        recipe, curve, per_image = self.step.recipe, self.timing.validation, 0.0
        history_size = min(self.runtime.history_size, dataset_sizes(recipe.dataset).train)
        errors = partial(metrics.split_errors, self.step.model, self.step.frozen)
        for count in sorted({2, 8, 32, flops.validation_images(recipe), history_size} - {0}):
            if len(curve) > 1 and not self.fits(2 * per_image * count, VALIDATION_SHARE):
                return
            images = workload.batches_of(recipe, count, self.device).train
            work = partial(errors, images, recipe, self.runtime.eval_batch_size)
            workload.warm_up(work, self.device)
            curve[str(count)] = seconds(work, self.device, ROUNDS * TURN)
            per_image = curve[str(count)] / count
            yield

    def time_overheads(self, run: Run) -> None:
        """Time what a run does besides its steps and validation, using epochs of two images."""
        recipe = replace(self.reference, batch_size=2, epochs=2, keep_epochs=None, extra_data=None)
        runtime = replace(self.runtime, compile=False, tensorboard=False)
        data, ends = workload.batches_of(recipe, 2, self.device), []

        def on_epoch(row: dict[str, float]) -> None:
            ends.append((time.perf_counter(), row["seconds"]))

        began, overhead = time.perf_counter(), self.timing.overhead
        result = trainer.train(run, recipe, {}, data, runtime, on_epoch)
        outside = time.perf_counter() - began - result.seconds
        overhead["epoch"] = max(0, ends[-1][0] - ends[0][0] - ends[-1][1])
        overhead["run"] = max(0, outside - recipe.epochs * overhead["epoch"])

    def time_measures(self, config: MeasureConfig, run: Run) -> Iterator[None]:
        """Time the measures on a growing fraction of the examples."""
        config = config.only(n for n, m in config.measures.items() if cost.timed_as(n, config) == m)
        recipe, sizes, last = self.reference, dataset_sizes(self.reference.dataset), 0.0
        few = min(config.sampling.few_examples, config.sampling.examples, sizes.train)
        samples: dict[tuple[str, float], list[float]] = defaultdict(list)
        divisors = [divisor for divisor in (256, 64, 16, 4) if few // divisor >= 3] + [1] * ROUNDS
        for previous, divisor in pairwise([divisors[0], *divisors]):
            if samples and not self.fits(last * previous / divisor):
                return
            began, reduced = time.perf_counter(), _with_fewer_examples(config, divisor)
            train, test = ceil(sizes.train / divisor), ceil(sizes.test / divisor)
            scaled = replace(sizes, train=train, test=test)
            probe = self.time_probe(reduced, replace(scaled, val=0), run)
            start = time.perf_counter()
            for name, result in compute(probe, reduced.measures):
                if isinstance(result, Exception):
                    raise result
                values.save(run.measures("init"), reduced, name, result)
                passes = flops.measure_passes(reduced.measures[name], reduced, recipe, scaled)
                key = cost.measure_key(config.measures[name])
                samples[key, passes].append(time.perf_counter() - start)
                curve = self.timing.measures.setdefault(key, {})
                curve[str(passes)] = statistics.median(samples[key, passes])
                yield
                start = time.perf_counter()
            last = time.perf_counter() - began

    def time_probe(self, config: MeasureConfig, sizes: Sizes, run: Run) -> Probe:
        """Create a probe on synthetic images, and record how long that takes."""
        data, start = workload.synthetic_data(sizes, self.device), time.perf_counter()
        task = Task(self.reference, {}, (), replace(config, attack=workload.tiny(config.attack)))
        probe = run_probe(run, "init", task, lambda: data, self.runtime)
        self.timing.overhead["probe"] = time.perf_counter() - start
        # Use the predictions as labels. With no accuracy to lose, a noise search would end at once.
        with torch.no_grad():
            for images in probe.train, probe.test:
                images.y = probe.map(lambda x, _: probe.model(x).argmax(1), images)
        return probe

    def peak_memory(self, recipes: Sequence[Recipe]) -> dict[str, float]:
        largest = max(recipes, key=lambda recipe: recipe.batch_size)
        flops.count_model_size(largest)
        unit = 1 if sys.platform == "darwin" else 1024
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
        host = peak + 2 * flops.state_bytes(largest)  # checkpoints that wait for a slow disk
        if self.device.type == "cuda":
            earlier = self.timing.memory.get("device", 0)
            return {"host": host, "device": max(earlier, workload.device_bytes(self.device))}
        if str(largest.batch_size) not in self.timing.modes["eager"].steps:
            host = max(host, flops.host_bytes(largest, self.runtime.eval_batch_size, True))
        return {"host": host}


def _with_fewer_examples(config: MeasureConfig, divisor: int) -> MeasureConfig:
    counts = config.sampling.examples, config.sampling.few_examples
    sampling, measures = Sampling(*(ceil(n / divisor) for n in counts)), dict(config.measures)
    for name, measure in config.measures.items():
        if measure.built_in and (examples := measure.params.get("examples")):
            params = measure.params | {"examples": ceil(examples / divisor)}
            measures[name] = replace(measure, params=params)
    return replace(config, sampling=sampling, measures=measures)
