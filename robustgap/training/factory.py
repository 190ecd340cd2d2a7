"""A run's data and network, as its recipe gives them."""

import torch
from torch import nn

from robustgap import models
from robustgap.config import Recipe, Runtime, derive_seed
from robustgap.data.images import Data
from robustgap.data.load import load_data
from robustgap.errors import Refusal
from robustgap.models.memory_format import set_memory_format
from robustgap.store.run import Run
from robustgap.store.tensors import load_tensors


def load_run_data(run: Run, recipe: Recipe, runtime: Runtime, device: torch.device) -> Data:
    data = load_data(recipe.dataset, recipe.extra_data, runtime.data_dir, device)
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


def create_model(recipe: Recipe, data: Data) -> nn.Module:
    """Made on the CPU, so that a seed gives the same initial weights on every device."""
    # An induced run starts afresh, not from the weights that its data was made against.
    fresh = [recipe.induced] if recipe.induced else []
    torch.manual_seed(derive_seed(recipe.seed, "init", *fresh))
    net = models.build(recipe.model, data.train.shape, data.classes)
    network = models.with_normalization(net, data.mean, data.std).to(data.train.device)
    set_memory_format(network, channels_last=recipe.model.built_in)
    return network


def load_model(run: Run, checkpoint: str, recipe: Recipe, data: Data) -> nn.Module:
    network = create_model(recipe, data)
    network.load_state_dict(load_tensors(run.weights(checkpoint))[0])
    return network.eval()
