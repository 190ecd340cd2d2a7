"""From Hydra to frozen, validated dataclasses. Nothing here imports torch."""
