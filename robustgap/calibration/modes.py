"""Trying a faster mode of a step, and trying several runs at once."""

import gc
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack

import torch
from torch import Tensor

from robustgap import attacks, devices
from robustgap.calibration import workload
from robustgap.calibration.workload import difference, seconds
from robustgap.config import Recipe, Runtime
from robustgap.data.images import Data
from robustgap.errors import Refusal
from robustgap.scheduling.worker import exit_with_parent, spawn_context
from robustgap.store.profiles import Curve, Mode, Timing, interpolate
from robustgap.training.compile import speed_up
from robustgap.training.step import Step

TURN = 0.5  # seconds
ROUNDS = 4


def try_mode(
    runtime: Runtime,
    device: torch.device,
    recipe: Recipe,
    timing: Timing,
    name: str,
    batch_sizes: Sequence[int],
) -> Iterator[Mode]:
    """Nothing is yielded unless the mode's gradients agree with eager's."""
    mode = Mode()
    for size in batch_sizes:
        data = workload.batches_of(recipe, 2 * size, device)
        with devices.cudnn_benchmark(True):
            began = time.perf_counter()
            fast = _in_mode(recipe, data, size, name)
            mode.setup_seconds = max(mode.setup_seconds, time.perf_counter() - began)
            if device.type == "cuda":  # a graph keeps memory of its own
                mode.device_bytes = max(mode.device_bytes, workload.device_bytes(device))
            plain = workload.new_step(recipe, data)
            _verify(fast, plain, data, size)
            turns = [workload.stepping(step, data, size) for step in (fast, plain)]
            pairs = [[seconds(turn, device, TURN) for turn in turns] for _ in range(ROUNDS)]
        ratio = statistics.median(ours / usual for ours, usual in pairs)
        mode.steps[str(size)] = ratio * interpolate(timing.modes["eager"].steps, size)
        yield mode
        del fast, plain, turns
        gc.collect()  # a step and its graph form a cycle
        torch.cuda.empty_cache()


def _in_mode(recipe: Recipe, data: Data, size: int, name: str) -> Step:
    step = workload.new_step(recipe, data)
    if name != "eager":
        for means, note in speed_up(step, *data.train.batch(slice(size)), name).items():
            if note != "on":
                raise Refusal(f"{means} is {note}")
    return step


def _verify(fast: Step, plain: Step, data: Data, size: int) -> None:
    """On other images and weights than the mode was set up with, so that stale ones show."""
    x, y = data.train.batch(slice(size, 2 * size))

    def gradients(step: Step) -> tuple[list[Tensor], list[Tensor]]:
        torch.manual_seed(0)
        with torch.no_grad():
            for p in step.model.parameters():
                p.mul_(1 + 0.3 * torch.randn(p.shape).to(p.device))
        (step.replay or step.backward)(x, y)
        of_weights = [p.grad.clone() for p in step.model.parameters() if p.grad is not None]
        step.model.zero_grad()
        return [attacks.input_gradient(step.attacked, x, attacks.cross_entropy(y))], of_weights

    with devices.exact_float32(x.device):
        exact = gradients(workload.new_step(plain.recipe, data, "fp32"))
    sides = gradients(fast), gradients(plain), exact
    for what, found, expected, unrounded in zip(("input", "weight"), *sides, strict=True):
        # Eager's own distance from true float32 shows what rounding does to this model.
        allowed = min(0.5, 0.02 + 2 * difference(expected, unrounded))
        if not (off := difference(found, expected)) <= allowed:
            raise Refusal(
                f"its {what} gradient differs from eager's by {off:.1%}, and rounding explains "
                f"at most {allowed:.1%}"
            )


def try_sharing(
    runtime: Runtime, device: torch.device, recipe: Recipe, mode: str, counts: Sequence[int]
) -> Iterator[Curve]:
    """How much longer a step takes when each of `counts` processes takes steps at once."""
    context, samples = spawn_context(), defaultdict(list)
    with ExitStack() as stack:
        settings = 1, context, _prepare, (runtime, recipe, mode)
        runs = [stack.enter_context(ProcessPoolExecutor(*settings)) for _ in range(max(counts))]

        def together(count: int) -> float:
            turns = [run.submit(_take_turn) for run in runs[:count]]
            return statistics.mean(turn.result() for turn in turns)

        together(len(runs))  # waits until all have started
        for _ in range(ROUNDS):
            alone = together(1)
            for count in counts:
                samples[str(count)].append(together(count) / alone if count > 1 else 1.0)
            yield {count: max(1, statistics.median(found)) for count, found in samples.items()}


_take: Callable[[], float]


def _prepare(runtime: Runtime, recipe: Recipe, mode: str) -> None:
    global _take
    exit_with_parent()
    torch.backends.cudnn.benchmark = True
    device, size = devices.activate(runtime), max(2, recipe.batch_size)
    data = workload.batches_of(recipe, size, device)
    turn = workload.stepping(_in_mode(recipe, data, size, mode), data, size)

    def take() -> float:
        return seconds(turn, device, TURN)

    _take = take


def _take_turn() -> float:
    return _take()
