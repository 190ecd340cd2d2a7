import numpy as np
import pytest


@pytest.fixture
def arrays():
    """A small dataset as it is most often saved: uint8 NHWC, not square, with three classes."""
    random = np.random.default_rng(0)
    return {
        "x_train": random.integers(256, size=(40, 6, 7, 3), dtype=np.uint8),
        "y_train": np.arange(40) % 3,
        "x_test": random.integers(256, size=(12, 6, 7, 3), dtype=np.uint8),
        "y_test": np.arange(12) % 3,
    }
