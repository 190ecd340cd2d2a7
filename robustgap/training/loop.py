"""The training loop. Stopped at any moment, it goes on from its last whole epoch."""

import logging
import math
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from robustgap import devices
from robustgap.config.identity import derive_seed
from robustgap.config.recipe import Labels, Recipe
from robustgap.config.runtime import Runtime
from robustgap.data.loading import Data
from robustgap.models.frozen import FrozenCopy
from robustgap.store.provenance import provenance
from robustgap.store.run import STATE, Result, Run
from robustgap.training import board, compiling, monitoring
from robustgap.training.batches import epoch_batches
from robustgap.training.checkpoints import Checkpoints
from robustgap.training.setup import new_network
from robustgap.training.step import Step

OnEpoch = Callable[[dict[str, float]], None]
"""Gets each row of the history after its epoch. If it raises, that epoch is stored first."""

log = logging.getLogger(__name__)


@devices.cudnn_benchmark(True)
def train(
    run: Run, recipe: Recipe, labels: Labels, data: Data, runtime: Runtime, on_epoch: OnEpoch
) -> Result:
    """Train or resume. The caller holds the run's lock."""
    device = data.train.device
    model = new_network(recipe, data)
    record = run.record() or _new_record(recipe, labels, data, model)
    step = Step(model, recipe, record["precision_used"], data.train.batch(slice(0, 2))[0])
    checkpoints = Checkpoints(run, recipe, model, step.descent, runtime.checkpoint_every)
    history = checkpoints.restore()
    start = {"epoch": len(history), "device": devices.describe(device), **provenance()}
    start["frozen_copy"] = isinstance(step.frozen, FrozenCopy)
    if record["precision_used"] == "bf16" and not devices.has_bfloat16(device):
        log.warning("This run is in bfloat16, which this device only emulates: it will be slow.")
    start["mode"] = compiling.mode_for(recipe, record["precision_used"], data, runtime)
    if start["mode"] != "eager":
        batch = next(epoch_batches(data.train, data.extra, recipe, 0))
        start |= compiling.speed_up(step, *batch, start["mode"])
    record["starts"].append(start)
    run.save_record(record)

    with board.scalars(run, history, runtime.tensorboard) as to_board, checkpoints:
        for epoch in range(len(history) + 1, recipe.epochs + 1):
            began = time.perf_counter()
            loss = _train_epoch(step, recipe, data, epoch)
            train_seconds = time.perf_counter() - began
            if not math.isfinite(loss) or not _finite(model):
                break
            row = {"epoch": epoch, "lr": recipe.lr_at(epoch), "train_loss": loss}
            row |= monitoring.epoch_errors(model, step.frozen, data, recipe, runtime, epoch)
            row |= {"train_seconds": train_seconds, "seconds": time.perf_counter() - began}
            history.append(row)
            checkpoints.add(history)
            to_board(row)
            on_epoch(row)

    done = len(history) == recipe.epochs
    judged = monitoring.judged_labels(data, recipe, runtime)
    result = Result(
        status="done" if done else "diverged",
        epochs=len(history),
        best_epoch=monitoring.best_epoch(history),
        flags=monitoring.flags(history, judged, bool(recipe.attack)) if done else (),
        train_seconds=sum(row["train_seconds"] for row in history),
        seconds=sum(row["seconds"] for row in history),
    )
    run.save_result(result)
    run.weights(STATE).unlink(missing_ok=True)
    return result


def _train_epoch(
    step: Callable[[Tensor, Tensor, float], Tensor], recipe: Recipe, data: Data, epoch: int
) -> float:
    """The mean loss. Reading it is the epoch's one wait for the device."""
    torch.manual_seed(derive_seed(recipe.seed, "epoch", epoch))  # attacks, dropout
    total, count, lr = torch.zeros((), device=data.train.device), 0, recipe.lr_at(epoch)
    for x, y in epoch_batches(data.train, data.extra, recipe, epoch):
        total.add_(step(x, y, lr), alpha=len(y))
        count += len(y)
    return total.item() / count


def _finite(model: nn.Module) -> bool:
    # The epoch's last update comes after its last loss.
    return bool(torch.stack([t.isfinite().all() for t in model.state_dict().values()]).all())


def _new_record(recipe: Recipe, labels: Labels, data: Data, model: nn.Module) -> dict[str, Any]:
    return {
        "id": recipe.id,
        "recipe": recipe,
        "labels": labels,
        "data_digest": data.digest,
        "extra_data_digest": data.extra_digest,
        "sizes": {"train": len(data.train), "val": len(data.val), "test": len(data.test)},
        "precision_used": devices.choose_precision(recipe.precision, model, data.train.device),
        "device": devices.describe(data.train.device),
        **provenance(),
        "starts": [],
    }
