"""Time the whole report on a synthetic study of the paper's shape.

    python benchmarks/report.py            # 1,344 and 13,440 rows
    python benchmarks/report.py 50 1344 --against ../other  # also time another checkout
    python benchmarks/report.py 13440 --open  # also the page's size, and its time to open
    python benchmarks/report.py 672 --log --open  # a log of that many runs, with 200 epochs each
    python benchmarks/report.py 56 --full-font  # without the small font of report/fonts.py
    python benchmarks/report.py 56 --one-process  # without the fork of report/background.py
    python benchmarks/report.py 48 --keep outputs/synthetic
    python benchmarks/report.py --coverage  # instead: how often intervals contain the true tau

Each size runs in its own process, so that its peak memory is measured separately.
"""

import argparse
import itertools
import multiprocessing
import os
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from robustgap.analysis import AnalysisSettings, psi, total_tau, write_report
from robustgap.formatting import format_bytes
from robustgap.report import background, fonts
from robustgap.results.columns import FACTORS
from robustgap.results.study_table import StudyInfo

PLAIN = "num_params path_norm log_prod_of_spec log_prod_of_fro euclid_init_norm"
PLAIN += " boundary_thickness kl_divergence local_lip average_flat"
PAIRED = "average_ce inverse_margin prob_margin pacbayes_flat pacbayes_mag_flat"
PAIRED += " estimated_sharpness estimated_inv_sharpness x_grad_norm w_grad_norm"
MEASURES = [*PLAIN.split(), *(name + end for name in PAIRED.split() for end in ("", "_pgd"))]
METHODS = [("standard", None), *itertools.product(("at", "trades", "mart"), (1, 10))]
# The last factors vary fastest, so that a small study is a small grid.
GRID = [
    (32, 64, 128, 256),
    ("none", "carmon"),
    ("sgd", "awp"),
    ("none", "crop_flip"),
    ("resnet18", "wrn28_10", "wrn34_10"),
    METHODS,
]


def synthetic_study(rows: int, epochs: int = 200) -> tuple[pd.DataFrame, StudyInfo]:
    """Random results with two checkpoints per run, and as many seeds as `rows` needs."""
    rng = np.random.default_rng(0)
    cells = ((seed, *cell) for seed in itertools.count() for cell in itertools.product(*GRID))
    records, histories = [], {}
    for run, (seed, batch, extra, optimizer, aug, model, (method, steps)) in enumerate(
        itertools.islice(cells, rows // 2)
    ):
        size = GRID[4].index(model)
        fit = 14 + 5 * size + 9 * (aug == "none") - 6 * (optimizer == "awp") + rng.normal(0, 4)
        floor = 97 if steps is None else 46 + 8 * (steps == 1) + rng.normal(0, 1.5)
        t = np.arange(1, epochs + 1) / epochs
        start, late = (100 - floor) * np.exp(-8 * t), np.clip(2 * t - 1, 0, 1)
        gap = np.maximum(fit, 1) * (0.05 if steps is None else 1) * (0.4 * t + late)
        test = floor + start + 0.15 * gap * late + rng.normal(0, 0.3, epochs)
        test = np.minimum(test, 100)
        gap = np.minimum(gap, test - 0.1)
        run_id = f"{run:012x}"
        histories[run_id] = pd.DataFrame(
            {"epoch": range(1, epochs + 1), "train_robust_error": test - gap}
            | {"val_robust_error": test + rng.normal(0, 0.5, epochs)}
        )
        for checkpoint, stop, at in (("best", "on", epochs * 11 // 20), ("last", "off", -1)):
            levels = (model, method, steps, optimizer, batch, aug, extra, stop)
            records.append(
                {"run_id": run_id, "checkpoint": checkpoint}
                | dict(zip(FACTORS, levels, strict=True))
                | {"seed": seed, "eps": 8 / 255, "test_size": 10_000, "gap": round(gap[at], 2)}
                | {"test_robust_error": round(test[at], 2), "num_params": 1e7 * (1 + size)}
            )
    table = pd.DataFrame(records)
    table["train_robust_error"] = table["test_robust_error"] - table["gap"]
    table["test_robust_acc"] = 100 - table["test_robust_error"]
    table["gap_autoattack"] = 0.9 * table["gap"] + rng.normal(0, 1, len(table))
    signal = (table["gap"] - table["gap"].mean()) / table["gap"].std()
    for name in MEASURES[1:]:
        table[name] = rng.uniform(-1.5, 1.5) * signal + rng.normal(0, 1, len(table))
    table["path_norm"] = np.exp(3 * table["path_norm"])
    table["log_prod_of_fro"] += table["num_params"] / 1e6
    table["average_ce_pgd"] = table["train_robust_error"] / 40 + rng.normal(0, 0.03, len(table))
    rule = "the best epoch and the last"
    return table, StudyInfo(FACTORS, len(table), "synthetic data", False, "none", rule, histories)


def synthetic_log(runs: int) -> pd.DataFrame:
    """The same study's last models, with every measure at every epoch."""
    table, study = synthetic_study(2 * runs)
    last = table[table["checkpoint"] == "last"].filter(["run_id", *FACTORS[:-1], "seed", *MEASURES])
    log = pd.concat(study.histories, names=["run_id", None]).reset_index("run_id").merge(last)
    log = log.rename(columns={"val_robust_error": "test_robust_error"})
    log["test_robust_error"] = log["test_robust_error"].clip(upper=100)
    log["gap"] = log["test_robust_error"] - log["train_robust_error"]
    log[MEASURES] *= np.random.default_rng(0).lognormal(0, 0.3, (len(log), len(MEASURES)))
    return log


def cpu_seconds() -> float:
    """Of this process, and of the children that it has waited for."""
    return sum(os.times()[:4])


def measure(rows: int, folder: Path, options: argparse.Namespace) -> str:
    if options.full_font:
        fonts.families = lambda: [fonts.FULL]
    if options.one_process:
        background.CAN_FORK = False
    table, study = (synthetic_log(rows), None) if options.log else synthetic_study(rows)
    settings = AnalysisSettings(bootstrap=options.bootstrap)
    wall, cpu, own = time.perf_counter(), cpu_seconds(), time.process_time()
    write_report(table, folder, settings, name="synthetic", measures=MEASURES, study=study)
    wall, cpu, own = time.perf_counter() - wall, cpu_seconds() - cpu, time.process_time() - own
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    peak /= 2**20 if sys.platform == "darwin" else 2**10
    return (
        f"{len(table):>6,} rows: {wall:6.1f} s wall, {cpu:6.1f} s CPU, of which {own:.1f} s and "
        f"{peak:.0f} MiB in this process"
    )


def time_to_open(page: Path) -> str:
    """Until the scripts have run and the page is painted: the best of three, in Chromium."""
    from playwright.sync_api import sync_playwright

    painted = """new Promise((done) =>
        requestAnimationFrame(() => setTimeout(() => done(performance.now() / 1000))))"""
    times = []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        for _ in range(3):
            tab = browser.new_page()
            tools = tab.context.new_cdp_session(tab)
            tools.send("Performance.enable")
            tab.goto(page.resolve().as_uri(), timeout=0)
            wall = tab.evaluate(painted)
            metrics = {
                m["name"]: m["value"] for m in tools.send("Performance.getMetrics")["metrics"]
            }
            times.append((wall, metrics["ThreadTime"]))
            tab.close()
    wall, cpu = np.min(times, axis=0)
    size = format_bytes(page.stat().st_size)
    return (
        f"The page has {size}, and opens in {wall:.1f} s, with {cpu:.1f} s CPU in its main thread"
    )


def coverage(runs: int, rho: float, studies: int = 500) -> str:
    """A measure and a gap are normal with correlation rho, so every tau is 2 asin(rho) / pi."""
    rng, run = np.random.default_rng(runs), np.repeat(np.arange(runs), 2)
    design = {"run_id": run, "model": run % 3, "early_stop": [0, 1] * runs, "seed": run // 3}
    truth, hits = 2 * np.arcsin(rho) / np.pi, []
    for _ in range(studies):
        # The two checkpoints of a run share 80% of their variance.
        shared, own = rng.normal(size=(2, runs))[:, run], rng.normal(size=(2, 2 * runs))
        gap, other = 0.8**0.5 * shared + 0.2**0.5 * own
        table = pd.DataFrame(design | {"gap": gap, "m": rho * gap + (1 - rho**2) ** 0.5 * other})
        results = pd.concat([total_tau(table), psi(table)])
        hits.append((results["ci_low"] <= truth) & (truth <= results["ci_high"]))
    total, three, two = np.mean(hits, axis=0)
    return (
        f"{runs:>3} runs, tau {truth:.2f}: total {total:.1%}, psi of 3 levels {three:.1%}, "
        f"psi of 2 levels {two:.1%}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description="Time the report on a synthetic study.")
    parser.add_argument("rows", nargs="*", type=int, default=[1344, 13440])
    parser.add_argument("--keep", type=Path, help="keep the reports in this folder")
    parser.add_argument("--against", type=Path, help="also run this checkout's benchmark")
    parser.add_argument("--log", action="store_true")
    parser.add_argument("--open", action="store_true")
    parser.add_argument("--bootstrap", type=int, default=1000)
    parser.add_argument("--full-font", action="store_true")
    parser.add_argument("--one-process", action="store_true")
    parser.add_argument("--coverage", action="store_true")
    options = parser.parse_args()
    if options.coverage:
        for runs, rho in itertools.product((24, 150), (0.5, 0.9)):
            print(coverage(runs, rho), flush=True)
        return
    with tempfile.TemporaryDirectory() as scratch:
        for rows in options.rows:
            folder, before = (options.keep or Path(scratch)) / str(rows), cpu_seconds()
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                print(pool.submit(measure, rows, folder, options).result(), flush=True)
            if options.against:
                middle = cpu_seconds()
                print(f"in {options.against}:", flush=True)
                other = options.against / "benchmarks/report.py"
                subprocess.run([sys.executable, other, str(rows)], check=True)
                here, there = middle - before, cpu_seconds() - middle
                print(f"CPU with imports and children: {here:.1f} s here, {there:.1f} s there")
            if options.open:
                print(time_to_open(folder / "index.html"), flush=True)


if __name__ == "__main__":
    main()
