"""An example optimizer, schedule, augmentation, regulariser, data set and method with state."""

import torch
import torch.nn.functional as F


def rmsprop(params, lr, alpha=0.99):
    return torch.optim.RMSprop(params, lr=lr, alpha=alpha)


def polynomial(progress, power=2):
    """`progress` goes from 0 to 1 over the run. The result is multiplied by `lr`."""
    return (1 - progress) ** power


def noise(x, sigma=0.05):
    return (x + sigma * torch.randn_like(x)).clamp(0, 1)


def logit_squeezing(model, x, y, attack, weight=0.05):
    return lambda: weight * model(x).square().mean()


def stripes(images=600, side=8):
    """Noise with one brighter row. The row's number is the class."""
    generator = torch.Generator().manual_seed(0)
    y = torch.arange(images) % side
    x = 0.7 * torch.rand(images, 1, side, side, generator=generator)
    x[torch.arange(images), 0, y] += 0.3
    cut = images * 2 // 3
    return (x[:cut], y[:cut]), (x[cut:], y[cut:])


def running_targets(model, x, y, attacker, state, indices, examples, epoch, start=2, decay=0.9):
    """From epoch `start` on, each example's target drifts towards the model's prediction."""
    adversarial = attacker.cross_entropy(x, y)
    with torch.no_grad():
        predicted = attacker.network(x).softmax(1)
    if not state:
        state["drift"] = predicted.new_zeros(examples, predicted.shape[1])
    labels = torch.zeros_like(predicted).scatter(1, y[:, None], 1.0)
    drift = state["drift"][indices]
    if epoch >= start:  # update the state here, because AWP calls loss() twice
        state["drift"][indices] = drift = decay * drift + (1 - decay) * (predicted - labels)
    return lambda: F.cross_entropy(model(adversarial), labels + drift)
