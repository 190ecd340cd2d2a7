"""The resumable training loop and the training methods."""

from robustgap.training.methods import Attacker, at, mart, standard, trades

__all__ = ["Attacker", "at", "mart", "standard", "trades"]
