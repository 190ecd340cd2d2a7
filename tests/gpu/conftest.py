import os
from pathlib import Path

import pytest
import torch
from gpu.emulator import emulated_gpu
from helpers import ROOT


@pytest.fixture
def counts():
    """The emulated GPU's counts of operations and waits. No real GPU can tell them."""
    with emulated_gpu() as found:
        yield found


@pytest.fixture
def gpu(request):
    if not torch.cuda.is_available():
        request.getfixturevalue("counts")


@pytest.fixture
def gpu_env():
    """The environment in which a command and its workers have a GPU."""
    site = Path(__file__).parent / "site"
    return (
        {} if torch.cuda.is_available() else {"PYTHONPATH": os.pathsep.join(map(str, (site, ROOT)))}
    )
