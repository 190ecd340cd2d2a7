"""A run's data and network, as its recipe gives them."""

import torch
from torch import nn

from robustgap import models
from robustgap.config.identity import derive_seed
from robustgap.config.recipe import Recipe
from robustgap.config.runtime import Runtime
from robustgap.data.loading import Data, load
from robustgap.errors import Refusal
from robustgap.models.layout import set_layout
from robustgap.store.run import Run
from robustgap.store.tensors import load_tensors


def source_data(run: Run, recipe: Recipe, runtime: Runtime, device: torch.device) -> Data:
    data = load(recipe.dataset, recipe.extra_data, runtime.data_dir, device)
    check_digests(run, data, runtime)
    return data


def check_digests(run: Run, data: Data, runtime: Runtime) -> None:
    """Refuse data that is not what the run began with."""
    record = run.record() or {}
    for key, found in ("data_digest", data.digest), ("extra_data_digest", data.extra_digest):
        if found and record.get(key, found) != found:
            raise Refusal(
                f"Run {run.id} began with other data: its {key} is {record[key]}, and that of the "
                f"data under {runtime.data_dir} is {found}. Restore the data, or use another out."
            )


def new_network(recipe: Recipe, data: Data) -> nn.Module:
    """Made on the CPU, so that a seed gives the same initial weights on every device."""
    # An induced run starts afresh, not from the weights that its data was made against.
    fresh = [recipe.induced] if recipe.induced else []
    torch.manual_seed(derive_seed(recipe.seed, "init", *fresh))
    net = models.build(recipe.model, data.train.shape, data.classes)
    network = models.with_normalization(net, data.mean, data.std).to(data.train.device)
    set_layout(network, channels_last=recipe.model.built_in)
    return network


def stored_network(run: Run, checkpoint: str, recipe: Recipe, data: Data) -> nn.Module:
    network = new_network(recipe, data)
    network.load_state_dict(load_tensors(run.weights(checkpoint))[0])
    return network.eval()
