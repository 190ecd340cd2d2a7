import os
from pathlib import Path

import pytest
from helpers import ROOT, skip_or_fail

# Tiny models gain nothing from threads, and the tests run side by side.
os.environ.setdefault("OMP_NUM_THREADS", "1")


@pytest.fixture(scope="session")
def test_data():
    """The folder of public data and checkpoints that docs/extending.md describes."""
    folder = Path(os.environ.get("ROBUSTGAP_TEST_DATA", ROOT.parent / "shared" / "data"))
    if not folder.is_dir():
        skip_or_fail(f"no public test data at {folder}; set ROBUSTGAP_TEST_DATA")
    return folder.resolve()
