"""Speeding up the training step with a CUDA graph, torch.compile or both.

Each is tried before training starts. If one fails, the run trains without it. Both apply only to
full batches, so a smaller last batch runs in eager mode.
"""

import gc
import logging
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from robustgap import devices
from robustgap.attacks import Network
from robustgap.config import Recipe, Runtime
from robustgap.data.images import Data
from robustgap.errors import Refusal, one_line, warn_once
from robustgap.formatting import join_words
from robustgap.models.copies import restoring_buffers
from robustgap.randomness import generator_states
from robustgap.store import profiles
from robustgap.training.step import Step
from robustgap.training.train_state import CHANGING

log = logging.getLogger(__name__)


def mode_for(recipe: Recipe, precision: str, data: Data, runtime: Runtime) -> str:
    timing = None
    if runtime.compile == "auto":
        profile = profiles.load(runtime.out, devices.identify(data.train.device))
        timing = profile.timing(recipe, data.train.shape, precision) if profile else None
    on_gpu = data.train.device.type == "cuda"
    return profiles.choose_mode(runtime.compile, on_gpu, timing, recipe, len(data.train))


def speed_up(step: Step, x: Tensor, y: Tensor, mode: str = "compiled") -> dict[str, str]:
    """Speed up `step` for batches like this one. For each technique, return "on" or "off: why"."""
    techniques: dict[str, Callable[[Step, Tensor, Tensor], None]] = {}
    if mode == "compiled":
        techniques["compile"] = _compile
    if x.is_cuda:
        techniques["cuda_graph"] = _capture
    notes = {}
    for name, apply in techniques.items():
        functions = step.trained.call, step.attacked
        try:
            with restoring_buffers(step.model, step.model.parameters()), step.spare_states():
                apply(step, x, y)
            notes[name] = "on"
        except Exception as error:
            step.trained.call, step.attacked = functions
            notes[name] = f"off: {one_line(error)}"
            log.warning("Training continues with %s %s", name, notes[name])
        step.model.zero_grad()
    return notes


def set_mode(step: Step, x: Tensor, y: Tensor, mode: str) -> None:
    """Like `speed_up`, but for a timing, which must not fall back to a slower mode."""
    if mode != "eager":
        for feature, note in speed_up(step, x, y, mode).items():
            if note != "on":
                raise Refusal(f"{feature} is {note}")


def _compile(step: Step, x: Tensor, y: Tensor) -> None:
    # Use the node's local disk, because many jobs writing to one network folder would corrupt it.
    local = os.environ.get("SLURM_TMPDIR") or tempfile.gettempdir()
    os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", f"{local}/robustgap-compile-{os.getuid()}")
    torch.compiler.reset()  # a worker's earlier runs would use up the limit on recompiling

    def for_full_batches(eager: Network) -> Network:
        compiled = torch.compile(eager, dynamic=False)
        return lambda images: (compiled if len(images) == len(x) else eager)(images)

    step.trained.call = for_full_batches(step.trained.call)
    step.attacked = for_full_batches(step.attacked)
    step.backward(x, y)


@contextmanager
def no_draws_on_the_host() -> Iterator[None]:
    """Refuse random draws on the CPU, because a CUDA graph would reuse them for every batch."""
    before = generator_states(torch.device("cpu"))
    yield
    if generator_states(torch.device("cpu")) != before:
        raise Refusal("the step draws random numbers on the CPU")


def _capture(step: Step, x: Tensor, y: Tensor) -> None:
    """Capture `step.backward` in a graph, but not the update, whose learning rate changes."""
    if changing := [name for name in CHANGING if name in step.extras]:
        raise Refusal(f"the loss uses {join_words(changing)}, which a graph would freeze")
    x, y, graph = x.clone(), y.clone(), torch.cuda.CUDAGraph()
    with torch.cuda.device(x.device):
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        try:
            # The first passes let cuDNN choose its kernels. The last raises if the step waits for
            # the GPU, because a capture that fails halfway leaves the random generator unusable.
            for mode in "default", "default", "error":
                torch.cuda.set_sync_debug_mode(mode)
                with torch.cuda.stream(side), no_draws_on_the_host():
                    step.backward(x, y)
                    step.model.zero_grad()
        finally:  # after a failure too, the weights may be restored only when these passes end
            torch.cuda.set_sync_debug_mode("default")
            torch.cuda.current_stream().wait_stream(side)
        gc.collect()  # freeing an earlier run's graph during the capture would break it
        with torch.cuda.graph(graph):
            loss = step.backward(x, y)
    gradients, batch = {p: p.grad for p in step.model.parameters()}, step.batch
    weights = {p: p.data for p in gradients}

    def replay(images: Tensor, labels: Tensor) -> Tensor:
        moved = any(p.data_ptr() != weight.data_ptr() for p, weight in weights.items())
        if moved:  # the graph would read the old memory
            warn_once("The optimizer assigns to `.data`, so training goes on without a CUDA graph.")
        if moved or len(images) != len(x):
            return step.backward(images, labels)
        x.copy_(images)
        y.copy_(labels)
        graph.replay()
        for parameter, gradient in gradients.items():
            parameter.grad = gradient
        step.batch = batch  # its tensors are the graph's, and so now hold this batch
        return loss.clone()

    step.replay = replay
