"""An exponential moving average of the weights."""

from typing import Any

import torch
from torch import nn

from robustgap.models.copies import copy_all, copy_model


class MovingAverage:
    def __init__(self, live: nn.Module, decay: float) -> None:
        self.live, self.decay, self.updates = live, decay, 0
        self.model = copy_model(live).requires_grad_(False)

    @torch.no_grad()
    def update(self) -> None:
        # A short memory at first, or the random initial weights would linger.
        decay = min(self.decay, (1 + self.updates) / (10 + self.updates))
        torch._foreach_lerp_(list(self.model.parameters()), list(self.live.parameters()), 1 - decay)
        copy_all(self.model.buffers(), self.live.buffers())
        self.updates += 1

    def state_dict(self) -> dict[str, Any]:
        """The average itself is saved as the evaluated model."""
        return {"live": dict(self.live.state_dict()), "updates": self.updates}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.live.load_state_dict(state["live"])
        self.updates = state["updates"]
