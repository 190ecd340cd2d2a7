from collections import OrderedDict

import pytest
import torch
from measures.measuring import digits, trained
from torch import nn

from robustgap import models
from robustgap.models.resnets import PreActBlock


@pytest.fixture(scope="session")
def data():
    x, y = digits()
    return (x[:48], y[:48]), (x[-24:], y[-24:])


@pytest.fixture(scope="session")
def network():
    """A briefly trained pre-activation net, so with both kinds of batch norm, and its start."""
    torch.manual_seed(0)
    net = nn.Sequential(
        OrderedDict(
            stem=nn.Conv2d(1, 4, 3, 2, 1, bias=False),
            layer1=PreActBlock(4, 8, 1),
            bn=nn.BatchNorm2d(8),
            head=nn.Sequential(nn.ReLU(), nn.Flatten(), nn.Linear(128, 10)),
        )
    )
    model = models.with_normalization(net, [0.3], [0.37])
    init = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    x, y = digits()
    return trained(model, x[:128], y[:128]), init
