"""What Hydra composed, as plain data. Only this module handles a DictConfig."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import hydra
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf

from robustgap.config.arguments import root
from robustgap.config.checks import Settings


@dataclass(frozen=True)
class Composed:
    raw: Settings  # interpolations not yet resolved
    choices: dict[str, Any]  # group: option
    overrides: tuple[str, ...]
    config_name: str

    @property
    def settings(self) -> Settings:
        return resolve(self.raw)

    def given(self, key: str) -> bool:
        """Whether the command line set this very key or group."""
        return any(override.lstrip("+").partition("=")[0] == key for override in self.overrides)

    def touches(self, roots: Sequence[str]) -> list[str]:
        """The command line's overrides at or below these top-level keys."""
        return [override for override in self.overrides if root(override) in roots]


def current(cfg: DictConfig) -> Composed:
    """Inside a Hydra task: that task's settings."""
    return _composed(cfg, HydraConfig.get())


def compose(config_name: str, overrides: Sequence[str]) -> Composed:
    """With Hydra initialised: the settings that other overrides give."""
    cfg = hydra.compose(config_name, list(overrides), return_hydra_config=True)
    return _composed(cfg, cfg.hydra, config_name)


def resolve(raw: Settings) -> Settings:
    """Resolve interpolations. OmegaConf is slow, so it sees only the settings that have one."""
    dynamic = [key for key, value in raw.items() if "${" in repr(value)]
    if not dynamic:
        return raw
    cfg = OmegaConf.create(raw)
    picked = OmegaConf.create({key: f"${{{key}}}" for key in dynamic}, parent=cfg)
    return raw | _plain(picked, resolve=True)


def _composed(cfg: DictConfig, hydra_cfg: Any, config_name: str | None = None) -> Composed:
    raw = _plain(cfg, resolve=False)
    raw.pop("hydra", None)
    sources = hydra_cfg.runtime.config_sources
    given = [source.path for source in sources if source.provider == "command-line"]
    folders = [*raw["import_paths"], *given, hydra_cfg.runtime.cwd]
    raw["import_paths"] = [os.path.abspath(folder) for folder in folders]
    return Composed(
        raw,
        dict(hydra_cfg.runtime.choices),
        tuple(_plain(hydra_cfg.overrides, resolve=False)["task"]),
        config_name or hydra_cfg.job.config_name,
    )


def _plain(cfg: DictConfig, resolve: bool) -> Any:
    return OmegaConf.to_container(cfg, resolve=resolve)
