"""Saving a training after each epoch, and taking it up again.

One file, the state, is the commit point. `best`, the kept epochs and history.csv are derived from
it, and derived again on resuming, so a kill between two writes cannot leave them at odds.
"""

import shutil

import torch
from torch import nn

from robustgap.config.recipe import Recipe, kept
from robustgap.store.run import STATE, History, Run
from robustgap.store.tensors import load_tensors, save_tensors
from robustgap.training.descent import Descent
from robustgap.training.monitoring import best_epoch


def commit(run: Run, recipe: Recipe, model: nn.Module, descent: Descent, history: History) -> None:
    save_tensors(run.weights(STATE), model.state_dict() | descent.state, history=history)
    _derive(run, recipe, model, history)


def restore(run: Run, recipe: Recipe, model: nn.Module, descent: Descent) -> History:
    """Bring the model and the optimizer to the last commit, and return the history up to it."""
    history = []
    if run.weights(STATE).exists():
        tensors, notes = load_tensors(run.weights(STATE))
        with torch.no_grad():
            for name, tensor in descent.state.items():
                tensor.copy_(tensors.pop(name))
        model.load_state_dict(tensors)
        history = notes["history"]
    elif run.weights("last").exists() and len(run.history()) == recipe.epochs:
        return run.history()  # finished, and only result.json is gone
    elif run.weights("init").exists():
        model.load_state_dict(load_tensors(run.weights("init"))[0])
    else:
        save_tensors(run.weights("init"), model.state_dict())
    shutil.rmtree(run.folder / "measures", ignore_errors=True)  # any are of earlier weights
    _derive(run, recipe, model, history)
    return history


def _derive(run: Run, recipe: Recipe, model: nn.Module, history: History) -> None:
    epoch = len(history)
    wanted = {
        "best": epoch == best_epoch(history),
        kept(epoch): epoch in (recipe.keep_epochs or ()),
        "last": epoch == recipe.epochs,
    }
    for checkpoint, due in wanted.items():
        if due:
            save_tensors(run.weights(checkpoint), model.state_dict())
    run.save_history(history)
