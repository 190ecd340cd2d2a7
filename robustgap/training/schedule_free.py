"""The evaluated model of an optimizer with `train()` and `eval()`, such as a schedule-free one.

Such an optimizer takes its gradients at other weights than those that are evaluated. So the batch
norm statistics of training do not fit the evaluated weights, and are computed again.
"""

from contextlib import ExitStack
from itertools import islice

import torch
from torch.nn.modules.batchnorm import _BatchNorm

from robustgap.config import derive_seed
from robustgap.data.images import Data
from robustgap.models.copies import copy_all, restoring_buffers
from robustgap.randomness import seed_all
from robustgap.training.batches import epoch_batches
from robustgap.training.logged_numbers import BatchLog
from robustgap.training.step import AutocastModel, Step

BATCHES = 20  # about as many as batch norm's usual momentum of 0.1 remembers


def prepare_evaluation(step: Step, data: Data, epoch: int) -> None:
    """Bring the evaluated model up to date. Nothing that training goes on from is changed."""
    state, live, recipe = step.state, step.model, step.recipe
    if not (recipe.averaging and recipe.averaging.decay):
        state.update_average()
    norms = [m for m in live.modules() if isinstance(m, _BatchNorm) and m.track_running_stats]
    if not norms:
        return
    seed_all(derive_seed(recipe.seed, "batch norm", epoch))
    batches = epoch_batches(data.train, data.extra, recipe, epoch, state.augmentation)
    uncompiled = AutocastModel(live, step.frozen.precision)
    with ExitStack() as stack:
        stack.enter_context(restoring_buffers(live, live.parameters()))
        stack.enter_context(step.spare_states())
        with torch.no_grad():
            copy_all(live.parameters(), state.eval_model.parameters())
        for norm in norms:
            stack.callback(setattr, norm, "momentum", norm.momentum)
            norm.momentum = None  # a plain mean over the batches
            norm.get_buffer("num_batches_tracked").zero_()
        # The method makes the passes, so that the statistics are those of its kind of images.
        for x, y, indices in islice(batches, BATCHES):
            step.context |= {"epoch": epoch, "indices": indices}
            step.attack(step.transformed(x, BatchLog(len(x))), y, uncompiled).loss()
        copy_all(state.eval_model.buffers(), live.buffers())
    live.zero_grad()
