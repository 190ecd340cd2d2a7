"""The trials of a faster mode of the training step, and of several runs on one device."""

import gc
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import cache, partial

import torch
from torch import Tensor

from robustgap import attacks, devices
from robustgap.config import Recipe, Runtime
from robustgap.data.images import Data
from robustgap.errors import Refusal
from robustgap.interrupts import exit_with_parent
from robustgap.planning.calibration import workload
from robustgap.planning.calibration.workload import difference, seconds
from robustgap.scheduling.child import spawn_context
from robustgap.store.profiles import Curve, Mode, Timing, interpolate
from robustgap.training.compile import set_mode
from robustgap.training.step import Step

TURN = 0.5  # the least number of seconds for one timing
ROUNDS = 4


def try_mode(
    runtime: Runtime,
    device: torch.device,
    recipe: Recipe,
    timing: Timing,
    name: str,
    batch_sizes: Sequence[int],
) -> Iterator[Mode]:
    """Time the mode at each batch size, after checking that its gradients match eager mode."""
    mode = Mode()
    for size in batch_sizes:
        data = workload.batches_of(recipe, 2 * size, device)
        with devices.cudnn_benchmark(True):
            began = time.perf_counter()
            fast = _step_in_mode(recipe, data, size, name)
            mode.setup_seconds = max(mode.setup_seconds, time.perf_counter() - began)
            if device.type == "cuda":  # the capture has emptied the cache, so this is the graph
                mode.device_bytes = max(mode.device_bytes, workload.device_bytes(device))
            eager = workload.new_step(recipe, data)
            _verify(fast, eager, data, size)
            calls = [workload.stepping(step, data, size) for step in (fast, eager)]
            pairs = [[seconds(call, device, TURN) for call in calls] for _ in range(ROUNDS)]
        ratio = statistics.median(fast_time / eager_time for fast_time, eager_time in pairs)
        mode.steps[str(size)] = ratio * interpolate(timing.modes["eager"].steps, size)
        yield mode
        del fast, eager, calls
        gc.collect()  # a step and its graph form a cycle
        torch.cuda.empty_cache()


def _step_in_mode(recipe: Recipe, data: Data, size: int, name: str) -> Step:
    step = workload.new_step(recipe, data)
    set_mode(step, *data.train.batch(slice(size)), name)
    return step


def _verify(fast: Step, eager: Step, data: Data, size: int) -> None:
    """Compare the gradients on new images and weights, to catch a mode that reuses old ones."""
    x, y = data.train.batch(slice(size, 2 * size))

    def gradients(step: Step) -> tuple[list[Tensor], list[Tensor]]:
        torch.manual_seed(0)
        with torch.no_grad():
            for p in step.model.parameters():
                p.mul_(1 + 0.3 * torch.randn(p.shape).to(p.device))
        (step.replay or step.backward)(x, y)
        weight_grads = [p.grad.clone() for p in step.model.parameters() if p.grad is not None]
        step.model.zero_grad()
        return [attacks.input_gradient(step.attacked, x, attacks.cross_entropy(y))], weight_grads

    with devices.exact_float32(x.device):
        exact = gradients(workload.new_step(eager.recipe, data, "fp32"))
    sides = gradients(fast), gradients(eager), exact
    for what, actual, expected, unrounded in zip(("input", "weight"), *sides, strict=True):
        # The difference between eager mode and exact float32 shows this model's rounding error.
        allowed = min(0.5, 0.02 + 2 * difference(expected, unrounded))
        if not (error := difference(actual, expected)) <= allowed:
            raise Refusal(
                f"its {what} gradient differs from eager's by {error:.1%}, and rounding explains "
                f"at most {allowed:.1%}"
            )


def try_sharing(
    runtime: Runtime, device: torch.device, recipe: Recipe, mode: str, counts: Sequence[int]
) -> Iterator[Curve]:
    """How much longer a step takes when each of `counts` processes takes steps at once."""
    context, samples = spawn_context(), defaultdict(list)
    with ExitStack() as stack:
        settings = 1, context, exit_with_parent
        runs = [stack.enter_context(ProcessPoolExecutor(*settings)) for _ in range(max(counts))]

        def together(count: int) -> float:
            futures = [run.submit(_step_seconds, runtime, recipe, mode) for run in runs[:count]]
            return statistics.mean(future.result() for future in futures)

        together(len(runs))  # set-up and warm-up
        for _ in range(ROUNDS):
            alone = together(1)
            for count in counts:
                samples[str(count)].append(together(count) / alone if count > 1 else 1.0)
            yield {count: max(1, statistics.median(ratios)) for count, ratios in samples.items()}


def _step_seconds(runtime: Runtime, recipe: Recipe, mode: str) -> float:
    return _timer(runtime, recipe, mode)()


@cache  # each process of `try_sharing` keeps its step
def _timer(runtime: Runtime, recipe: Recipe, mode: str) -> Callable[[], float]:
    torch.backends.cudnn.benchmark = True
    device, size = devices.activate(runtime), max(2, recipe.batch_size)
    data = workload.batches_of(recipe, size, device)
    call = workload.stepping(_step_in_mode(recipe, data, size, mode), data, size)
    return partial(seconds, call, device, TURN)
