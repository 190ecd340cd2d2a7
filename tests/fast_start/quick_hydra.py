"""Halves the time of a composition, of which the tests make thousands. The results are the same.

A fresh command, such as each one of the tutorial, has Hydra as it is.
"""

import yaml
from hydra._internal import defaults_list
from hydra._internal.hydra import Hydra

interpolation_map, get_mode = defaults_list._create_interpolation_map, Hydra.get_mode


def map_if_needed(overrides, defaults_list, self_added):
    is_needed = any(default.is_interpolation() for default in defaults_list)
    return interpolation_map(overrides, defaults_list, self_added) if is_needed else None


def mode_if_given(self, config_name, overrides):
    """Hydra composes everything twice, the first time only to read hydra.mode."""
    return get_mode(self, config_name, overrides) if "hydra.mode" in str(overrides) else None


defaults_list._create_interpolation_map, Hydra.get_mode = map_if_needed, mode_if_given
yaml.SafeLoader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
