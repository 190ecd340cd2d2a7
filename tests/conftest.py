import gc
import itertools
import os
import shutil
import signal
from pathlib import Path

import fast_start.quick_hydra  # noqa: F401
import numpy as np
import pandas as pd
import pytest
from helpers import skip_or_fail

# Tiny models gain nothing from threads, and the tests run side by side.
os.environ.setdefault("OMP_NUM_THREADS", "1")
gc.set_threshold(50_000)  # Hydra and the imports make many objects, and little garbage
# A shell's background job ignores SIGINT, and would pass that on to the commands under test.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_finish():
    gc.freeze()  # or every full collection walks through all the imported modules


@pytest.fixture(scope="session")
def test_data():
    """The folder of public data and checkpoints that docs/development.md describes."""
    named = os.environ.get("ROBUSTGAP_TEST_DATA")
    folder = Path(named or Path(__file__).resolve().parents[2] / "shared" / "data")
    if not folder.is_dir():
        (pytest.fail if named else skip_or_fail)(f"no test data at {folder} (ROBUSTGAP_TEST_DATA)")
    return folder.resolve()


@pytest.fixture
def no_figures(monkeypatch):
    """Drawing takes most of a report's time, and many tests read only its text."""
    monkeypatch.setattr("robustgap.report.background.CAN_FORK", False)
    monkeypatch.setattr("robustgap.report.page.render", lambda figure: ({"png": b""}, set()))
    monkeypatch.setenv("NO_FIGURES", "1")  # for the commands that command_server.py forks


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium:
        skip_or_fail("needs Chromium on the PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu"])


@pytest.fixture
def open_page(browser):
    """Opens a folder's page, offline. It must raise no error and request no other file."""
    tabs, errors, requests = {}, [], set()

    def open_page(folder, **options):
        tab = browser.new_page(offline=True, **options)
        tab.set_default_timeout(300_000)  # in ms; a busy machine needs more than the usual 30 s
        tab.on("pageerror", lambda error: errors.append(error))
        tab.on("request", lambda request: requests.add(request.url))
        tabs[tab] = (folder / "index.html").as_uri()
        tab.goto(tabs[tab])
        return tab

    yield open_page
    for tab in tabs:
        tab.close()
    assert not errors
    assert {url for url in requests if not url.startswith(("data:", "blob:"))} == {*tabs.values()}


METHODS = [("standard", np.nan), ("at", 1), ("at", 10), ("trades", 1), ("trades", 10)]


@pytest.fixture(scope="session")
def study_table():
    """Makes a study's table with a planted answer.

    `planted` follows the gap, `model_only` knows the architecture and nothing else, and `noise`
    knows nothing. The two checkpoints of a run share most of their luck.
    """

    def make(seeds=1, seed=0):
        rng = np.random.default_rng(seed)
        cells = itertools.product(["small", "medium", "wide"], METHODS, ["none", "flip"])
        rows = []
        for run, ((model, (method, steps), aug), repeat) in enumerate(
            itertools.product(cells, range(seeds))
        ):
            width = ["small", "medium", "wide"].index(model)
            luck = rng.normal(0, 2)
            for checkpoint, stop in (("best", "on"), ("last", "off")):
                gap = 8 + 12 * width + 4 * (aug == "none") + 3 * (stop == "off") + luck
                gap = round(gap + rng.normal(0, 0.5), 2)
                test = round((90 if method == "standard" else 50) + rng.normal(0, 3), 2)
                rows.append(
                    {"run_id": f"{run:03d}e5", "checkpoint": checkpoint, "model": model}
                    | {"method": method, "steps": steps, "aug": aug, "early_stop": stop}
                    | {"seed": repeat, "dataset": "digits", "eps": 8 / 255, "attack": "PGD-10"}
                    | {"selected_on": "val", "epoch": 5, "test_size": 10_000, "flags": None}
                    | {"train_robust_error": test - gap, "test_robust_error": test}
                    | {"test_robust_acc": 100 - test, "gap": gap}
                    | {"noise": rng.normal(), "model_only": width + rng.normal(0, 0.01)}
                    | {"planted": -gap + rng.normal(0, 0.7)}
                    | {"average_ce_pgd": (3 if method == "standard" else 0.5) + rng.random() / 2}
                )
        return pd.DataFrame(rows)

    return make
