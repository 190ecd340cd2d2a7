"""Input past a limit is refused at once, and small slips get a plain message."""

import io
import resource
import shutil
import signal
import zipfile

import numpy as np
import pytest
from helpers import ROOT, TINY, composed, planned, refused, run, start

from robustgap.config import limits
from robustgap.config.cluster import Local
from robustgap.config.parsing import parse_analysis
from robustgap.config.runtime import Runtime
from robustgap.errors import Refusal
from robustgap.planning import launch, preflight
from robustgap.results.report_check import check_report

THOUSAND = "range(0,1000)"


@pytest.fixture(scope="module")
def demo():
    return planned("study=demo")


def make_files(folder):
    with (folder / "huge.csv").open("wb") as file:
        file.truncate(20 * 10**9)  # sparse, so it takes no space
    with zipfile.ZipFile(folder / "huge.npz", "w") as archive:
        for name in "x_train", "y_train", "x_test", "y_test":
            header, shape = io.BytesIO(), (10**9, 32, 32, 3) if name[0] == "x" else (10**9,)
            description = {"descr": "|u1", "fortran_order": False, "shape": shape}
            np.lib.format.write_array_header_1_0(header, description)
            archive.writestr(f"{name}.npy", header.getvalue())


@pytest.mark.slow
@pytest.mark.parametrize(
    "command, message",
    [
        (
            f"study name=a grid.seed={THOUSAND} grid.epochs={THOUSAND} grid.steps={THOUSAND}",
            "limit",
        ),
        ("train dataset=digits -m seed=range(0,10000000)", "limit is 10,000"),
        ("train dataset=digits epochs=1000000000 keep_epochs=1", "100,000"),
        ("study study=tian_small induced.epochs=1000000000 dry_run=true", "induced.epochs"),
        ("train dataset=digits model.width=1000000", "limit"),
        ("study study=demo bootstrap=1000000000", "100000."),
        ("analyze table=huge.csv", "20,000,000,000 bytes"),
        ("train dataset=npz dataset.path=huge.npz", "huge.npz"),
        (f"study study=demo name={'n' * 300}", "255"),
    ],
    ids=lambda value: value[:40],
)
def test_input_past_a_limit_is_refused_under_a_cap_on_memory(tmp_path, command, message):
    def cap():
        resource.setrlimit(resource.RLIMIT_DATA, (2**31, 2**31))
        resource.setrlimit(resource.RLIMIT_CPU, (60, 60))

    make_files(tmp_path)
    with start(*command.split(), cwd=tmp_path, preexec_fn=cap) as process:
        said = process.communicate()[0]
    assert process.returncode == 2 and message in said and "Traceback" not in said, said
    assert not list(tmp_path.glob("outputs/runs/*/weights"))


def test_the_docs_state_the_limits():
    page = (ROOT / "docs/reference/files.md").read_text().partition("## Limits")[2]
    numbers = {value for name, value in vars(limits).items() if name.isupper()}
    assert len(numbers) > 5 and [n for n in numbers if f"| {n:,} |" not in page] == []


def test_a_range_gives_the_levels_of_a_factor():
    study = "name=a", "dataset=digits"
    assert planned(*study, "grid.seed=range(0,5)") == planned(*study, "grid.seed=[0,1,2,3,4]")


@pytest.mark.parametrize(
    "setting, message",
    [
        ("target=gpa", "'gap'"),
        ("target=gap_autoattack", "gap_autoattack"),
        ("where=methd==at", "'method'"),
        ("factors=[method]", "same factors"),
        ("scatter=[path_nrom]", "path_nrom"),
        ("color_by=lr", "color_by"),
        ("control=nothing", "nothing"),
    ],
)
def test_what_would_fail_the_report_is_refused_before_training(demo, setting, message):
    settings = parse_analysis(composed("study=demo", setting, verb="study").settings)
    with pytest.raises(Refusal, match=f"The report would fail.*{message}"):
        check_report(demo, settings)


@pytest.mark.parametrize(
    "where", ["flags != chance", "gap > 99.9", "epoch < 3", "method == trades and test_error < 5"]
)
def test_a_filter_on_results_is_not_refused_before_they_exist(demo, where):
    settings = parse_analysis(composed("study=demo", f"where='{where}'", verb="study").settings)
    assert check_report(demo, settings) is None


@pytest.mark.slow
def test_the_dry_run_refuses_a_wrong_target_and_a_reserved_column(tmp_path):
    dry = "study", "name=a", "dataset=digits", "grid.seed=[0,1]", "dry_run=true"
    assert "report would fail" in refused(*dry, "target=gpa", cwd=tmp_path)
    for name in "gap", "seed":
        measure = f"+measures.{name}._target_=robustgap.measures.path_norm"
        assert f"'{name}'" in refused(*dry, measure, cwd=tmp_path)


@pytest.mark.parametrize(
    "args, group, label",
    [
        ("model=resnet18 model.depth=34", "model", "resnet18(depth=34)"),
        ("optimizer=awp optimizer.rho=0", "optimizer", "awp(rho=0)"),
        ("optimizer=awp optimizer.rho=0.02", "optimizer", "awp"),
    ],
)
def test_a_label_describes_what_is_trained(args, group, label):
    (task,) = planned("name=a", "dataset=digits", "grid.seed=[0]", *args.split()).tasks
    assert task.labels[group] == label


def test_a_study_that_does_not_fit_on_the_disk_says_so_before_it_starts(
    demo, tmp_path, monkeypatch
):
    usage = shutil.disk_usage(tmp_path)._replace(free=10**5)
    monkeypatch.setattr(preflight.shutil, "disk_usage", lambda _: usage)
    with pytest.raises(Refusal, match="need about .* of disk"):
        launch.run_here(demo, Runtime(tmp_path / "out", device="cpu"), Local(1))
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_a_full_disk_stops_a_study_once(tmp_path):
    source = "def loss(model, x, y, attacker): raise OSError(28, 'No space left on device', 'f')"
    (tmp_path / "full.py").write_text(source)
    args = *TINY, "name=a", "grid.seed=range(0,5)", "method._target_=full.loss", "cluster.workers=1"
    said = run("study", *args, "trial=false", cwd=tmp_path, code=2)
    assert said.count("No space left") == 1 and len(list(tmp_path.glob("outputs/runs/*"))) < 3


@pytest.mark.slow
def test_slips_draw_a_warning_or_a_suggestion(tmp_path):
    assert "ignores epochs" in run("status", "epochs=3", cwd=tmp_path)
    assert "cluster.workers" in refused("study", "study=demo", "workers=1", cwd=tmp_path)
    l2 = "study", "name=a", "grid.seed=[0,1]", "norm=l2", "dry_run=true"
    assert run(*l2, cwd=tmp_path).count("eps=0.5") == 1


@pytest.mark.slow
def test_a_closed_pipe_and_an_early_ctrl_c_give_no_traceback(tmp_path):
    one_recipe = "study=demo", "method=at", "steps=1", "optimizer=sgd", "aug=none"
    seeds = "grid.seed=range(0,400)"  # their status is more than a pipe holds
    with start("status", *one_recipe, seeds, "json=true", cwd=tmp_path, fresh=True) as process:
        process.stdout.readline()
        process.stdout.close()
    assert process.returncode == 141

    (tmp_path / "yaml.py").write_text("import time; print('importing', flush=True); time.sleep(99)")
    with start("status", cwd=tmp_path) as process:
        assert process.stdout.readline() == "importing\n"
        process.send_signal(signal.SIGINT)
        said = process.communicate()[0]
    assert process.returncode == 130 and said.startswith("Stopped.")
