"""The modes of a step: eager, one CUDA graph, or torch.compile and, on a GPU, a graph too.

Each means is rehearsed before training starts, so a failure costs nothing but the speed. Both serve
full batches only; an epoch's short last batch runs eagerly.
"""

import gc
import logging
import os
import random
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from robustgap import devices
from robustgap.attacks import Network
from robustgap.config import Recipe, Runtime
from robustgap.data.images import Data
from robustgap.errors import Refusal, one_line
from robustgap.store import profiles
from robustgap.training.step import Step

log = logging.getLogger(__name__)


def mode_for(recipe: Recipe, precision: str, data: Data, runtime: Runtime) -> str:
    timing = None
    if runtime.compile == "auto":
        profile = profiles.load(runtime.out, devices.identify(data.train.device))
        timing = profile.timing(recipe, data.train.shape, precision) if profile else None
    on_gpu = data.train.device.type == "cuda"
    return profiles.choose_mode(runtime.compile, on_gpu, timing, recipe, len(data.train))


def speed_up(step: Step, x: Tensor, y: Tensor, mode: str = "compiled") -> dict[str, str]:
    """Make `step` quicker on batches like this one. Says of each means if it is on, or why not."""
    means: dict[str, Callable[[Step, Tensor, Tensor], None]] = {}
    if mode == "compiled":
        means["compile"] = _compile
    if x.is_cuda:
        means["cuda_graph"] = _capture
    notes = {}
    for name, apply in means.items():
        try:
            with _rehearsal(step):
                apply(step, x, y)
            notes[name] = "on"
        except Exception as error:
            notes[name] = f"off: {one_line(error)}"
            log.warning("Training goes on with %s %s", name, notes[name])
    return notes


@contextmanager
def _rehearsal(step: Step) -> Iterator[None]:
    """Leave no trace in the model and, after a failure, none in the step."""
    functions = step.trained.call, step.attacked
    state = list(step.model.state_dict().values())
    saved = [tensor.clone() for tensor in state]
    try:
        yield
    except Exception:
        step.trained.call, step.attacked = functions
        raise
    finally:
        step.model.zero_grad()
        for tensor, before in zip(state, saved, strict=True):
            tensor.copy_(before)


def _compile(step: Step, x: Tensor, y: Tensor) -> None:
    # On the node's own disk: many jobs compiling into one network folder corrupt it.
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
    """A graph would replay a random number drawn on the CPU, the same for every batch."""

    def states() -> object:
        numpy = [np.asarray(part).tolist() for part in np.random.get_state()]
        return torch.get_rng_state().tolist(), numpy, random.getstate()

    before = states()
    yield
    if states() != before:
        raise Refusal("the step draws random numbers on the CPU")


def _capture(step: Step, x: Tensor, y: Tensor) -> None:
    """Record the attack and the gradient. The update stays outside, as its rate changes."""
    x, y, graph = x.clone(), y.clone(), torch.cuda.CUDAGraph()
    with torch.cuda.device(x.device):
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            # The first passes let cuDNN choose its kernels. The last raises if the step waits for
            # the GPU, since a recording that fails halfway leaves the generator unusable.
            for mode in "default", "default", "error":
                torch.cuda.set_sync_debug_mode(mode)
                try:
                    with no_draws_on_the_host():
                        step.backward(x, y)
                finally:
                    torch.cuda.set_sync_debug_mode("default")
                step.model.zero_grad()
        torch.cuda.current_stream().wait_stream(side)
        gc.collect()  # freeing an earlier run's graph during the recording would spoil it
        with torch.cuda.graph(graph):
            loss = step.backward(x, y)
    gradients = {p: p.grad for p in step.model.parameters()}

    def replay(images: Tensor, labels: Tensor) -> Tensor:
        if len(images) != len(x):
            return step.backward(images, labels)
        x.copy_(images)
        y.copy_(labels)
        graph.replay()
        for parameter, gradient in gradients.items():
            parameter.grad = gradient
        return loss.clone()

    step.replay = replay
