"""`measure checkpoint=...` and `measure robustbench=...`."""

import copy
import gzip
import logging
import math
import sys
from dataclasses import replace
from importlib.metadata import distributions
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import refused, run
from measures.measuring import KNOWN, digits, trained
from pytest import approx

import robustgap
from robustgap import models
from robustgap.analysis import read_table
from robustgap.config.component import Component
from robustgap.config.identity import content_digest
from robustgap.config.measure_config import MeasureConfig
from robustgap.config.measure_sources import ExternalModels
from robustgap.config.recipe import Attack, Dataset
from robustgap.config.runtime import Runtime
from robustgap.errors import Refusal
from robustgap.measures.external import measure_external
from robustgap.models import zoo

PUBLIC = ["dataset=npz", "dataset.path=data.npz", f"import_paths=[{Path(__file__).parent}]"]


@pytest.mark.slow
def test_the_public_cifar_checkpoint_gives_the_reference_accuracies(test_data, tmp_path):
    output = run(
        "measure",
        f"checkpoint={test_data / 'checkpoints' / 'cifar10_resnet2b.pth'}",
        *PUBLIC,
        f"dataset.path={test_data / 'cifar10_10k.npz'}",
        "dataset.train_size=50",
        "dataset.mean=[0.4914,0.4822,0.4465]",
        "dataset.std=[0.2471,0.2435,0.2616]",
        *["model._target_=public_models.ResNet2b", "eps=2/255", "measures=errors"],
        cwd=tmp_path,
    )
    assert output.startswith("cifar10_resnet2b.pth: clean accuracy 69.85% on 2000 test images")
    assert "warning" not in output
    row = read_table(tmp_path / "outputs/reports/measured-cifar10_resnet2b/table.csv").iloc[0]
    assert 100 - row.test_error == approx(69.85, abs=1e-9)
    assert row.test_robust_acc == approx(56.8, abs=1)


@pytest.mark.slow
def test_the_public_mnist_checkpoint_gives_the_reference_accuracies(test_data, tmp_path):
    def read(pattern, header):
        content = gzip.decompress(next((test_data / "mnist").glob(pattern)).read_bytes())
        return np.frombuffer(content, np.uint8, offset=header)

    x, y = read("t10k-images*", 16).reshape(-1, 28, 28), read("t10k-labels*", 8)
    np.savez(
        tmp_path / "data.npz", x_train=x[-99:], y_train=y[-99:], x_test=x[:1000], y_test=y[:1000]
    )
    run(
        "measure",
        f"checkpoint={test_data / 'checkpoints' / 'mnist_pgd_madry.pth'}",
        *PUBLIC,
        *["model._target_=public_models.mnist", "eps=0.3", "measures=errors", "name=madry"],
        cwd=tmp_path,
    )
    row = read_table(tmp_path / "outputs/reports/madry/table.csv").iloc[0]
    assert 100 - row.test_error == approx(99.2, abs=1e-9)
    assert row.test_robust_acc == approx(90, abs=1)


@pytest.fixture
def folder(tmp_path):
    """Images, and a model before and after two rounds of training on normalised input."""
    x, y = digits()
    np.savez(tmp_path / "data.npz", x_train=x[:96], y_train=y[:96], x_test=x[-80:], y_test=y[-80:])
    torch.manual_seed(0)
    net, nets = models.tiny_cnn(depth=1, width=4), {}
    (tmp_path / "my runs" / "b").mkdir(parents=True)
    for name in "init.pt", "=a.pt", "b/last.pth":
        torch.save({"net": net.state_dict()}, tmp_path / "my runs" / name)
        nets[name] = models.with_normalization(copy.deepcopy(net), [0.9], [0.1])
        trained(net.train(), (x[:96] - 0.9) / 0.1, y[:96], steps=30)
    return nets


@pytest.mark.slow
def test_a_folder_becomes_a_table_though_one_file_is_bad(folder, tmp_path):
    (tmp_path / "my runs" / "a-page.pt").write_text("<html>")
    output = run(
        "measure",
        *["checkpoint=my runs", "init=my runs/init.pt", *PUBLIC, "eps=0.1", "probe.few_examples=4"],
        *[
            "model=tiny_cnn",
            "model.depth=1",
            "model.width=4",
            "dataset.mean=0.9",
            "dataset.std=0.1",
        ],
        cwd=tmp_path,
        code=2,
    )
    assert "a-page.pt is a web page" in output and "Traceback" not in output
    path = tmp_path / "outputs/reports/measured-my_runs/table.csv"
    table = read_table(path)
    assert list(table.checkpoint) == ["=a.pt", "b/last.pth"] and ",'=a.pt," in path.read_text()
    assert table.run_id.is_unique and list(table.test_size) == [80, 80]
    (x, y), init = digits(), folder["init.pt"].state_dict()
    splits = (x[:96], y[:96]), (x[-80:], y[-80:])
    expected = robustgap.evaluate(folder["b/last.pth"], *splits, 0.1, init=init, few_examples=4)
    assert table.iloc[1][list(expected)].to_dict() == approx(expected, rel=1e-6)


def test_results_are_kept_by_weights_data_and_settings(folder, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("robustgap"), "propagate", True)
    measures = {name: KNOWN[name] for name in ("errors", "average_ce", "euclid_init_norm")}
    dataset = Dataset("npz", str(tmp_path / "data.npz"), val_size=0, mean=(0.9,), std=(0.1,))
    dataset = replace(dataset, digest=content_digest(tmp_path / "data.npz"))
    model = Component("robustgap.models.tiny_cnn", {"depth": 1, "width": 4})
    file, measuring = tmp_path / "my runs" / "=a.pt", MeasureConfig(measures, Attack.of(0.1))
    request = ExternalModels(file, (), None, model, dataset, measuring, "fp32")

    def measure(**changes):
        (result,) = measure_external(replace(request, **changes), Runtime(tmp_path, device="cpu"))
        return SimpleNamespace(
            **result.row(request), computed=result.measured.computed, values=result.measured.values
        )

    first = measure()
    assert (first.computed, first.flags) == (3, "")
    assert math.isnan(first.values["euclid_init_norm"].value)
    torch.save(folder["=a.pt"].state_dict(), tmp_path / "rewrapped.pt")
    assert measure(checkpoint=tmp_path / "rewrapped.pt").computed == 0
    with_init = measure(init=file.with_name("init.pt"))
    assert with_init.computed == 1 and with_init.values["euclid_init_norm"].value > 0
    assert measure(measuring=replace(measuring, attack=Attack.of(0.2))).computed == 3
    assert measure(dataset=replace(dataset, train_size=50)).values["train_error"].n == 50
    assert "warning" not in caplog.text

    unnormalised = measure(dataset=replace(dataset, mean=None, std=None))
    assert unnormalised.computed == 3 and "check_normalization" in unnormalised.flags
    assert "normalisation" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize(
    "args, message",
    [
        (["checkpoint=m.pt", "steps=20"], "probe.steps"),
        (["checkpoint=m.pt", "run=abc"], "Give one of them"),
        (["robustbench=Standard", "model=wrn28_10"], "remove model=wrn28_10"),
        (["init=m.pt"], "goes with checkpoint"),
    ],
)
def test_settings_that_would_be_ignored_are_refused(args, message, tmp_path):
    assert message in refused("measure", *args, cwd=tmp_path)


def test_robustbench_says_what_it_needs(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "robustbench", None)
    with pytest.raises(Refusal, match="cifar10 or cifar100"):
        zoo.load("Standard", (1, 8, 8), 10, "linf", tmp_path)
    with pytest.raises(Refusal, match="pip install"):
        zoo.load("Standard", (3, 32, 32), 10, "linf", tmp_path)


def test_a_robustbench_model_loads_from_its_folder(tmp_path):
    # Not by import: torchattacks, which `make benchmark` installs, brings a part of that package.
    if not any(distributions(name="robustbench")):
        pytest.skip("needs the robustbench extra")
    with pytest.raises(Refusal, match="Did you mean 'Wong2020Fast'"):
        zoo.load("wong2020fst", (3, 32, 32), 10, "linf", tmp_path)
    from robustbench.model_zoo import cifar10

    torch.manual_seed(0)
    model, x = cifar10.linf["Wong2020Fast"]["model"]().eval(), torch.rand(1, 3, 32, 32)
    (tmp_path / "cifar10" / "Linf").mkdir(parents=True)
    torch.save(model.state_dict(), tmp_path / "cifar10" / "Linf" / "Wong2020Fast.pt")
    assert torch.equal(zoo.load("Wong2020Fast", (3, 32, 32), 10, "linf", tmp_path)(x), model(x))
