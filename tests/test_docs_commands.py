"""The manual's examples work exactly as the reader types them.

A page's code blocks run in order, in a copy of the folder that the tutorial leaves behind. A block
marked `not-run` needs a download, a cluster or minutes. Its commands get one more argument, which
makes them check their settings and stop.
"""

import contextlib
import os
import re
import shlex
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
from forked import Forked
from helpers import PYTHONPATH, ROOT
from manual import PAGES, blocks, commands, page_name

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("manual")]

TUTORIAL = ROOT / "docs/tutorial.md"


@pytest.fixture(scope="module")
def execute(tmp_path_factory):
    """Runs a program that must succeed, on a machine with no GPU and no SLURM."""
    tools = tmp_path_factory.mktemp("bin")
    # Even on a login node, an example must not reach the real cluster.
    for name in "sbatch", "srun", "squeue", "scancel", "scontrol", "sacct":
        (tools / name).symlink_to(shutil.which("false"))
    env = os.environ | {
        "PATH": os.pathsep.join([str(tools), str(Path(sys.executable).parent), os.environ["PATH"]]),
        "PYTHON": sys.executable,
        "PYTHONPATH": PYTHONPATH,
        "CUDA_VISIBLE_DEVICES": "",
        "COLUMNS": "200",
    }

    def shell(folder, line):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        done = subprocess.run(["bash", "-c", line], cwd=folder, env=env, text=True, **pipes)
        return done.returncode, done.stdout

    def execute(folder, line, fresh=False):
        # Bash splits the line into words, and a fork then saves the command its imports.
        if line.startswith(("robustgap ", "python ")) and not fresh:
            program, *words = shell(folder, f"printf '%s\\0' {line}")[1].split("\0")[:-1]
            script = [] if program == "python" else [shutil.which(program, path=env["PATH"])]
            with Forked([*script, *words], folder, env) as process:
                output, status = process.communicate()[0], process.returncode
        else:
            status, output = shell(folder, line)
        assert status == 0 and "` ignores " not in output, f"{line}\n{output}"
        return output

    return execute


def run_command(command, folder, execute):
    """Run one line in a shell, and check that it did its job."""
    before = {path: path.stat().st_mtime_ns for path in folder.rglob("*")}
    output = execute(folder, command)
    written = {path for path in folder.rglob("*") if before.get(path) != path.stat().st_mtime_ns}

    match shlex.split(command, comments=True):
        case [*words] if "dry_run=true" in words:
            assert re.search(r"\d training", output), output
            assert not any("outputs" in path.parts for path in written)
        case ["robustgap", "status", *_]:
            assert re.search(r"\d done", output), output
        case ["robustgap", "prune", *_]:
            assert any(path.suffix == ".safetensors" and not path.exists() for path in before)
        case ["robustgap", "study" | "analyze", *_]:
            report = Path(re.findall(r"^Report: (.*index\.html)", output, re.MULTILINE)[-1])
            assert report in written, output
            assert len(report.with_name("table.csv").read_text().splitlines()) > 2, output
        case ["robustgap", "train" | "measure", *_]:
            assert re.search(r"\bgap\b", output), output
            assert any(path.suffix == ".json" for path in written), output
        case _:
            assert written, command


def check_command(command, folder, execute):
    """Check a command's arguments without doing its work."""
    match words := shlex.split(command, comments=True):
        case [*_, "dry_run=true"]:
            run_command(command, folder, execute)
        case ["robustgap", "study", *_] if "dataset.path=" not in command:  # a dry run reads it
            run_command(shlex.join([*words, "dry_run=true"]), folder, execute)
        case ["robustgap", *_]:
            assert "dataset:" in execute(folder, shlex.join([*words, "--cfg", "job"]))
        case ["make", *_]:
            assert execute(ROOT, shlex.join([*words, "--dry-run"]))
        case _:
            assert words[0] in ("python3", ".", "pip"), f"{command} does more than install"


def follow(page, folder, execute):
    for block in blocks(page):
        if block.file:
            (folder / block.file).parent.mkdir(parents=True, exist_ok=True)
            (folder / block.file).write_text(block.code)
        elif block.language == "python" and block.is_run:
            with contextlib.chdir(folder):  # in this process, which saves importing torch again
                exec(block.code, {})
        for command in commands(block):
            (run_command if block.is_run else check_command)(command, folder, execute)


@pytest.fixture(scope="module")
def tutorial(tmp_path_factory, execute):
    folder = tmp_path_factory.mktemp("tutorial").resolve()
    follow(TUTORIAL, folder, partial(execute, fresh=True))
    return folder


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if page != TUTORIAL and any(map(commands, blocks(page)))],
    ids=page_name,
)
def test_the_examples_of_a_page_work(page, tutorial, tmp_path, execute):
    folder = shutil.copytree(tutorial, tmp_path.resolve() / "clone")
    (folder / "launch").symlink_to(ROOT / "launch")
    follow(page, folder, execute)


def test_the_functions_on_the_extending_page_work():
    """The page only defines these two, so running its examples does not call them."""
    import torch

    import robustgap
    from robustgap.config import Attack

    shown = {}
    for block in blocks(ROOT / "docs/extending.md"):
        if block.language == "python" and not block.file:
            exec(block.code, shown)
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(16, 3))
    x, y = 0.2 + 0.6 * torch.rand(60, 1, 4, 4), torch.arange(60) % 3

    attack = Attack(norm="linf", eps=0.1, steps=10, step_size=0.025)
    attacked = shown["lower_true_logit"](x, y, SimpleNamespace(network=model, attack=attack))
    torch.testing.assert_close(attacked, x - 0.1 * model[1].weight[y].sign().view_as(x))

    splits = (x[:30], y[:30]), (x[30:], y[30:])
    values = robustgap.evaluate(model, *splits, eps=1e-5, measures=[shown["confidence"]])
    clean = model(x[:30]).softmax(1).amax(1).mean().item()
    assert values["confidence"] == pytest.approx(clean, abs=1e-3)
