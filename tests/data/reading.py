"""Short ways to load data and to look at all of it."""

import numpy as np
import torch

from robustgap.config.recipe import Dataset
from robustgap.data.load import load_data


def loaded(data_dir, name, path=None, extra=None, **settings):
    dataset = Dataset(name, path and str(path), **{"val_size": 0, **settings})
    return load_data(dataset, extra, data_dir, torch.device("cpu"))


def saved(path, arrays):
    np.savez(path, **arrays)
    return path


def pixels(images):
    """All the images, as uint8 NHWC."""
    return (images.batch(slice(None))[0] * 255).round().byte().permute(0, 2, 3, 1).numpy()
