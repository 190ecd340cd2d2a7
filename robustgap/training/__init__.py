"""One resumable training loop, and the methods that it can follow."""

from robustgap.training.methods import Attacker, at, mart, standard, trades

__all__ = ["Attacker", "at", "mart", "standard", "trades"]
