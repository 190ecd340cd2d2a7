"""An example training method, measure and model. Each is a plain function with a YAML file."""

import torch.nn.functional as F
from torch import nn


def logit_pairing(model, x, y, attacker, weight=0.5):
    """Adversarial training that also pulls the clean and the attacked logits together."""
    adversarial = attacker.cross_entropy(x, y)  # attack here, because AWP calls loss() twice

    def loss():
        clean, attacked = model(x), model(adversarial)
        return F.cross_entropy(attacked, y) + weight * F.mse_loss(attacked, clean)

    return loss


def entropy(probe, pgd=False):
    """Return one value per example. robustgap stores the mean, standard error and sample size."""
    log_p = probe.logits(pgd).log_softmax(1)
    return -(log_p.exp() * log_p).sum(1)


def mlp(channels, size, classes, hidden=64):
    """The dataset supplies `channels`, `size` and `classes`. The input is already normalised."""
    inputs = channels * size[0] * size[1]
    return nn.Sequential(
        nn.Flatten(), nn.Linear(inputs, hidden), nn.ReLU(), nn.Linear(hidden, classes)
    )
