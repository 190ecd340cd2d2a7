import os
from pathlib import Path

import pytest
from helpers import ROOT

# Tiny models gain nothing from threads, and the tests run side by side.
os.environ.setdefault("OMP_NUM_THREADS", "1")


@pytest.fixture(scope="session")
def test_data():
    """The folder of public data and checkpoints that docs/extending.md describes."""
    named = os.environ.get("ROBUSTGAP_TEST_DATA")
    folder = Path(named or ROOT.parent / "shared" / "data")
    if not folder.is_dir():
        (pytest.fail if named else pytest.skip)(f"no test data at {folder} (ROBUSTGAP_TEST_DATA)")
    return folder.resolve()
