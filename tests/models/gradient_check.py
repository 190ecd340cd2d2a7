"""Compare the gradients of a training step with float64 in the default layout."""

import copy
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from helpers import tiny

from robustgap import attacks
from robustgap.data.images import Images
from robustgap.training.factory import create_model
from robustgap.training.step import Step

torch.set_num_threads(2)
torch.manual_seed(0)
x, y = torch.rand(32, 3, 8, 8), torch.randint(10, (32,))
data = SimpleNamespace(train=Images(x, y), classes=10, mean=[0.5] * 3, std=[0.25] * 3)


def check(found, expected, what):
    error = float((found - expected).norm() / expected.norm())
    assert error < 0.02, f"{what} is off by {error:.2g}"  # rounding can flip a ReLU


for model in "resnet18", "preact_resnet18":
    for width in 2, 3, 4, 8, 16:
        recipe = tiny(Path(), f"model={model}", f"model.width={width}", "method=standard")[0].recipe
        network = create_model(recipe, data)
        exact = copy.deepcopy(network).double()
        step = Step(network, recipe, "fp32", x[:2])
        found = attacks.input_gradient(step.frozen, x, attacks.cross_entropy(y))
        check(
            found, attacks.input_gradient(exact.eval(), x.double(), attacks.cross_entropy(y)), "x"
        )
        step.backward(x, y)
        F.cross_entropy(exact.train()(x.double()), y).backward()
        for (name, ours), theirs in zip(
            network.named_parameters(), exact.parameters(), strict=True
        ):
            check(ours.grad, theirs.grad, f"{name} of {model} at width {width}")
        print(model, width, "agrees")
