"""A method, a measure and a model of your own. Each is a plain function with a YAML file."""

import torch.nn.functional as F
from torch import nn


def logit_pairing(model, x, y, attacker, weight=0.5):
    """Adversarial training that also pulls the clean and the attacked logits together."""
    adversarial = attacker.cross_entropy(x, y)  # attack once, outside the loss

    def loss():
        clean, attacked = model(x), model(adversarial)
        return F.cross_entropy(attacked, y) + weight * F.mse_loss(attacked, clean)

    return loss


def entropy(probe, pgd=False):
    """One value an example: robustgap adds the mean, its standard error and the sample size."""
    log_p = probe.logits(pgd).log_softmax(1)
    return -(log_p.exp() * log_p).sum(1)


def mlp(channels, size, classes, hidden=64):
    """`channels`, `size` and `classes` come from the data. The input is already normalised."""
    inputs = channels * size[0] * size[1]
    return nn.Sequential(
        nn.Flatten(), nn.Linear(inputs, hidden), nn.ReLU(), nn.Linear(hidden, classes)
    )
