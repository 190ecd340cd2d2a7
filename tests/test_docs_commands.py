"""The commands and Python examples in the README and the docs really work.

The code blocks of each page run in order, in an empty folder. Every command is run, unless
NOT_RUN gives a reason to leave it out.
"""

import csv
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import textwrap
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from helpers import PYTHONPATH, ROOT, run
from PIL import Image

pytestmark = pytest.mark.slow

NOT_RUN = {
    "installs packages": r"\bpip install\b|-m venv\b|\.venv/bin/activate",
    "installs packages, then runs the demo or the checks": r"^make ",
    "needs a download": r"^robustgap prepare\b|\bdataset=cifar10\b",
    "needs SLURM": r"^(?!.*dry_run=true).*(cluster=slurm|submitit_slurm|reproduce_paper\.sh)",
}

# A command gets the overrides of every pattern that it matches. Dry runs and --help get none.
SHRINK = {
    r"^(train|study|measure(?!.*(checkpoint|manifest)=))": (
        "epochs=2 keep_epochs=2 dataset.train_size=48 dataset.val_size=16 dataset.test_size=32"
    ),
    r"^(measure|study)": "probe.examples=32 probe.few_examples=4",
    r"^measure": "probe.steps=2",
    r"^measure.*(checkpoint|manifest)=": "measures=basic",
    r"^(study|analyze)": "bootstrap=100 baseline=null",
    r"^(study|analyze)(?!.*second_target=)": "second_target=null",
    r"^analyze.*(examples/|demo|theirs|zoo)": "scatter=[average_ce]",
    r"^study": "steps=1 device=cpu cluster.workers=1",
    r"^study(?!.*grid\.seed=)": "seed=0",
    r"^study(?!.*(measures=|study=tian_))": "measures=basic scatter=[average_ce]",
    r"^study(?!.*method=).*study=demo": "grid.method=[standard,at]",
    r"^study.*study=(demo|mini)": "optimizer=sgd aug=none early_stop=on",
    r"^study.*study=mini": "method=at batch_size=32 extra_data=none",
    r"^study.*study=cifar_small": "model=tiny_cnn early_stop=on budget.runs=3",
    r"^study.*(study=cifar_small|trajectories=)": "trajectory_measures=[average_ce]",
    r"^study.*study=dispersion_cure": "model.depth=2 budget.runs=3",
    r"^study.*study=recipes": "schedule=cosine averaging=ema label_smoothing=0.1 early_stop=on",
    r"^study.*study=tian_": "induced.epochs=1",
}

BLOCK = re.compile(
    r"(?:^`(?P<file>mine/\S+)`:\n\n)?^ *```(?P<language>\w*)\n(?P<code>.*?)^ *```$",
    re.MULTILINE | re.DOTALL,
)
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def examples(page):
    """The page's shell commands and Python examples, in order, as (language, code)."""
    for block in BLOCK.finditer(page.read_text()):
        code = textwrap.dedent(block["code"])
        if block["language"] == "python" and not block["file"]:
            yield "python", code
        elif block["language"] in ("sh", "bash", "shell"):
            for line in code.replace("\\\n", "").splitlines():
                if command := re.sub(r"(^|\s)#.*", "", line).strip():
                    yield "sh", command.replace("python -m robustgap.", "robustgap ")


def reason_not_to_run(language, code):
    reasons = (reason for reason, pattern in NOT_RUN.items() if re.search(pattern, code))
    return next(reasons, None) if language == "sh" else None


def runnable(page):
    return [example for example in examples(page) if not reason_not_to_run(*example)]


def shrunk(args):
    line = " ".join(args)
    if "dry_run=true" in args or "--help" in args:
        return args
    extra = [overrides for pattern, overrides in SHRINK.items() if re.search(pattern, line)]
    return [*args, *" ".join(extra).split()]


def execute(command, folder):
    """Run a program that must succeed, and return all that it printed."""
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, f"{command}\n{done.stdout}{done.stderr}"
    return done.stdout + done.stderr


def run_command(command, folder):
    """Run one shell command, and check that it did its job."""
    program, *args = shlex.split(command)
    before = {path: path.stat().st_mtime_ns for path in folder.rglob("*")}
    if program == "robustgap":
        output = run(*shrunk(args), cwd=folder)
    else:
        output = execute(["bash", "-c", command], folder)
    written = {path for path in folder.rglob("*") if before.get(path) != path.stat().st_mtime_ns}
    verb = args[0] if program == "robustgap" else None

    if "--help" in args:
        assert f"robustgap {verb} " in output, output
    elif "dry_run=true" in args:
        assert re.search(r"\d trainings", output) and not written, output
    elif "cancel=true" in args:
        assert "no jobs" in output, output
    elif verb == "prune":
        assert ("Removed" if "confirm=true" in args else "Would remove") in output, output
    elif verb == "status":
        assert re.search(r"\d trainings", output), output
    elif verb in ("study", "analyze"):
        report = Path(re.findall(r"^Report: (.*index\.html)", output, re.MULTILINE)[-1])
        assert report in written, output
        assert len(report.with_name("table.csv").read_text().splitlines()) > 2, output
    elif verb in ("train", "measure"):
        assert re.search(r"^ +gap +-?\d", output, re.MULTILINE), output
        assert any(path.suffix == ".json" for path in written), output


# Stand-ins for the files that the pages assume.


def make_npz(path):
    generator = np.random.default_rng(0)
    arrays = {}
    for split, count in ("train", 80), ("test", 40):
        arrays[f"x_{split}"] = generator.integers(256, size=(count, 8, 8, 3), dtype=np.uint8)
        arrays[f"y_{split}"] = np.arange(count) % 10
    np.savez(path, **arrays)


def make_image_folder(path):
    generator = np.random.default_rng(0)
    for split, count in ("train", 80), ("test", 40):
        for index in range(count):
            file = path / split / f"class{index % 2}" / f"{index}.png"
            file.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(generator.integers(256, size=(8, 8, 3), dtype=np.uint8)).save(file)


def make_table(path):
    generator = np.random.default_rng(0)
    rows = [
        (lr, width, dropout, 20, *generator.random(4))
        for lr in (0.01, 0.1)
        for width in (16, 32)
        for dropout in (0, 0.5)
    ]
    header = "lr,width,dropout,epochs,l_train,l_test,param_norm,spec"
    np.savetxt(path, rows, fmt="%g", delimiter=",", header=header, comments="")


def make_checkpoints(path):
    """Three models for my.npz, and the file my_models.py that defines their architecture."""
    import torch

    source = (
        "from torch import nn\n"
        "def net(): return nn.Sequential(nn.Flatten(), nn.Linear(8 * 8 * 3, 10))\n"
    )
    path.with_name("my_models.py").write_text(source)
    path.mkdir()
    generator = torch.Generator().manual_seed(0)
    for index in range(3):
        weights = {"1.weight": torch.randn(10, 192, generator=generator), "1.bias": torch.zeros(10)}
        torch.save(weights, path / f"model{index}.pt")


def make_zoo(manifest):
    """The files that the manifest lists."""
    import torch

    from robustgap import models

    folder = manifest.with_suffix("")
    folder.mkdir()
    for name, make in ("a", models.tiny_cnn), ("b", models.tiny_cnn), ("c", models.tiny_resnet):
        torch.save(make(width=8).state_dict(), folder / f"{name}.pt")
    mlp = runpy.run_path(str(manifest.with_name("my_parts.py")))["mlp"]
    entries = {key: mlp(1, (8, 8), 10).state_dict() for key in ("state_dict", "state_dict_ema")}
    torch.save(entries, folder / "d.pt")


def make_part_of_table(path, rows):
    """Some rows of the real table in examples/."""
    header, *lines = (ROOT / "examples" / path.name).read_text().splitlines()
    path.parent.mkdir(exist_ok=True)
    path.write_text("\n".join([header, *lines[rows]]))


def make_demo_outputs(path):
    """Three runs of the demo, with only the measures that the examples name."""
    args = ["study", "study=demo", "grid.method=[standard,at,trades]", "measures=errors"]
    for name in "average_ce", "path_norm", "local_lip":
        args.append(f"+measures.{name}._target_=robustgap.measures.{name}")
    run(*shrunk(args), cwd=path.parents[2])


STAND_INS = {
    "my.npz": make_npz,
    "cifar10_10k.npz": make_npz,
    "my_images": make_image_folder,
    "models.csv": make_table,
    "mine/zoo.csv": make_zoo,
    "checkpoints": make_checkpoints,
    "examples/mini-models.csv": partial(make_part_of_table, rows=slice(None, None, 200)),
    "examples/cifar-small-models.csv": partial(make_part_of_table, rows=slice(None, None, 25)),
    "examples/cifar-small-trajectories.csv": partial(make_part_of_table, rows=slice(20)),
    "examples/dispersion-cure-trajectories.csv": partial(make_part_of_table, rows=slice(44)),
    "outputs/reports/demo": make_demo_outputs,
    'outputs"': lambda path: make_demo_outputs(path / "reports/demo"),
    "launch": lambda path: path.symlink_to(ROOT / "launch"),
}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """A folder with the docs' `mine/` files, on a machine with no GPU and no SLURM."""
    tools, folder = tmp_path / "bin", tmp_path.resolve() / "work"
    tools.mkdir()
    # Even on a login node, a command that is new in the docs must not reach the real cluster.
    for name in "sbatch", "srun", "squeue", "scancel", "scontrol", "sacct":
        (tools / name).symlink_to(shutil.which("false"))
    path = [str(tools), str(Path(sys.executable).parent), os.environ["PATH"]]
    monkeypatch.setenv("PATH", os.pathsep.join(path))
    monkeypatch.setenv("PYTHON", sys.executable)
    monkeypatch.setenv("PYTHONPATH", PYTHONPATH)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")

    for page in PAGES:
        for block in BLOCK.finditer(page.read_text()):
            if block["file"]:
                (folder / block["file"]).parent.mkdir(parents=True, exist_ok=True)
                (folder / block["file"]).write_text(block["code"])
    return folder


def test_most_commands_are_run_and_every_reason_to_skip_one_is_needed():
    reasons = [reason_not_to_run(*example) for page in PAGES for example in examples(page)]
    assert reasons.count(None) >= max(40, 0.6 * len(reasons))
    assert set(reasons) == {None, *NOT_RUN}


@pytest.mark.parametrize("page", [page for page in PAGES if runnable(page)], ids=lambda p: p.name)
def test_the_examples_of_a_page_work(page, folder):
    text = "\n".join(code for _, code in runnable(page))
    for name, make in STAND_INS.items():
        if re.search(rf'(^|[="]){re.escape(name)}(?!\w)', text, re.MULTILINE):
            make(folder / name)

    for language, code in runnable(page):
        print(code)  # pytest shows this on a failure, so the last one printed is the culprit
        if language == "python":
            code = code.replace("gap > 1", "gap > -99")  # two epochs give no gap
            output = execute([sys.executable, "-c", code], folder)
            assert output or "print(" not in code
        else:
            run_command(code, folder)


def test_the_functions_on_the_extending_page_work_as_plug_ins(folder):
    """The page only defines these functions, so running its examples does not call them."""
    page = ROOT / "docs/extending.md"
    functions = [code for language, code in examples(page) if language == "python"]
    method = """
        def method(model, x, y, attacker):
            adversarial = lower_true_logit(x, y, attacker)
            return lambda: -model(adversarial).log_softmax(1).gather(1, y[:, None]).mean()
    """
    (folder / "mine/shown.py").write_text("\n".join([*functions, textwrap.dedent(method)]))
    (folder / "mine/method/shown.yaml").write_text("_target_: shown.method")
    (folder / "mine/measures/shown.yaml").write_text("confidence: {_target_: shown.confidence}")

    args = "study --config-dir mine study=demo method=shown measures=shown"
    run(*shrunk(args.split()), cwd=folder)

    with (folder / "outputs/reports/demo/table.csv").open() as file:
        (model,) = csv.DictReader(file)
    assert 0.1 <= float(model["confidence"]) <= 1
