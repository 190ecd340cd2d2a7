"""`measure checkpoint=...` and `measure robustbench=...`."""

import argparse
import copy
import gzip
import logging
import math
import pickle
import shlex
import sys
from importlib.metadata import distributions
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from external.measuring_files import measured
from helpers import ROOT, composed, refused, run
from measures.measuring import digits, randomize_batch_norms, trained
from pytest import approx
from safetensors.torch import save_file
from torch import nn
from torchvision import transforms

import robustgap
from robustgap import models
from robustgap.analysis import read_table
from robustgap.config.parsing import parse_model
from robustgap.errors import Refusal
from robustgap.external import zoo

PUBLIC = ["dataset=npz", "dataset.path=data.npz", f"import_paths=[{ROOT / 'tests/measures'}]"]
UNCHECKED = "attack_check=false"  # where no assertion is about that check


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
        UNCHECKED,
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
    runs = tmp_path / "my runs"
    usual = {"checkpoint": runs / "=a.pt", "eps": 0.1, "dataset.mean": 0.9, "dataset.std": 0.1}
    usual |= {"model": "tiny_cnn", "model.depth": 1, "model.width": 4, "measures": "errors"}
    for name in "average_ce", "euclid_init_norm":
        usual[f"+measures.{name}._target_"] = f"robustgap.measures.{name}"

    def measure(changes=None):
        return measured(tmp_path, *(f"{k}={v}" for k, v in (usual | (changes or {})).items()))

    first = measure()
    assert (first.computed, first.flags) == (4, ())
    assert math.isnan(first.values["euclid_init_norm"].value)
    torch.save(folder["=a.pt"].state_dict(), tmp_path / "rewrapped.pt")
    assert measure({"checkpoint": tmp_path / "rewrapped.pt"}).computed == 0
    with_init = measure({"init": runs / "init.pt"})
    assert with_init.computed == 1 and with_init.values["euclid_init_norm"].value > 0
    assert measure({"eps": 0.2}).computed == 4
    assert measure({"dataset.train_size": 50}).values["train_error"].n == 50
    assert "warning" not in caplog.text

    unnormalised = measure({"dataset.mean": "null", "dataset.std": "null"})
    assert unnormalised.computed == 4 and "check_normalization" in unnormalised.flags
    assert "normalisation" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize(
    "args, message",
    [
        (["checkpoint=m.pt", "steps=20"], "probe.steps"),
        (["checkpoint=m.pt", "run=abc"], "Give one of them"),
        (["robustbench=Standard", "model=wrn28_10"], "remove model=wrn28_10"),
        (["init=m.pt"], "goes with checkpoint"),
        (["run=abc", "cluster=slurm"], "robustgap study"),
    ],
)
def test_settings_that_would_be_ignored_are_refused(args, message, tmp_path):
    assert message in refused("measure", *args, cwd=tmp_path)


class Versioned(nn.Linear):
    """Like torchvision's MNASNet, it loads only a state dict that has its version."""

    def _load_from_state_dict(self, state, prefix, metadata, *rest):
        assert metadata["version"] == 1
        super()._load_from_state_dict(state, prefix, metadata, *rest)


def normalizing_net(buffers):
    first = (models.Normalize if buffers else transforms.Normalize)([0.9], [0.1])
    return nn.Sequential(first, nn.Flatten(), nn.LazyLinear(12), Versioned(12, 10))


@pytest.mark.parametrize("buffers", [True, False])
def test_a_normalisation_that_the_model_applies_is_not_applied_again(folder, tmp_path, buffers):
    net, (x, y) = normalizing_net(buffers), digits()
    loss = nn.functional.cross_entropy(net(x[:96]), y[:96]).item()
    beside = {"mean": torch.tensor([0.9]), "std": torch.tensor([0.1])}
    # The mean and std of this data set are only a default, so the model's own replace them.
    (tmp_path / "dataset").mkdir()
    (tmp_path / "dataset/halves.yaml").write_text("{name: npz, mean: 0.5, std: 0.5}")
    args = f"--config-dir={tmp_path}", "dataset=halves", f"checkpoint={tmp_path / 'm.pt'}"
    args += f"model._target_={__name__}.normalizing_net", f"+model.buffers={buffers}"
    for others in {}, beside:
        torch.save({"net": net.state_dict(), **others}, tmp_path / "m.pt")
        values = measured(tmp_path, *args, "measures=basic", UNCHECKED).values
        assert values["average_ce"].value == approx(loss, rel=1e-5)


@pytest.mark.parametrize("name", ["tiny_cnn", "tiny_vit", "fast_cnn"])
def test_a_runs_weights_in_half_precision_need_only_the_models_name(tmp_path, name):
    x, y = (part[:20] for part in digits())
    x = x.repeat_interleave(4, 2).repeat_interleave(4, 3)
    np.savez(tmp_path / "data.npz", x_train=x[:10], y_train=y[:10], x_test=x[10:], y_test=y[10:])
    net = models.build(parse_model(composed(f"model={name}").settings), x.shape[1:], 10)
    whole = models.with_normalization(randomize_batch_norms(net), [0.3], [0.4]).half()
    save_file(whole.state_dict(), tmp_path / "m.safetensors")
    args = f"checkpoint={tmp_path / 'm.safetensors'}", f"model={name}", "probe.steps=1"
    args += "measures=errors", "+measures.ce._target_=robustgap.measures.average_ce", UNCHECKED
    loss = nn.functional.cross_entropy(whole.float().eval()(x[:10]), y[:10]).item()
    assert measured(tmp_path, *args).values["ce"].value == approx(loss, rel=1e-5)


def test_robustbench_says_what_it_needs(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "robustbench", None)
    with pytest.raises(Refusal, match="cifar10 or cifar100"):
        zoo.load("Standard", (1, 8, 8), 10, "linf", tmp_path)
    with pytest.raises(Refusal, match="pip install"):
        zoo.load("Standard", (3, 32, 32), 10, "linf", tmp_path)


def test_a_zoo_file_that_weights_only_rejects_is_measured(tmp_path, monkeypatch):
    """A stand-in for RobustBench, which calls torch.load in the same way."""
    torch.manual_seed(0)
    x, y = torch.rand(20, 3, 32, 32), torch.arange(20) % 10
    np.savez(tmp_path / "data.npz", x_train=x[:10], y_train=y[:10], x_test=x[10:], y_test=y[10:])
    net, file = models.tiny_cnn(1, 4, 3, (32, 32)).eval(), tmp_path / "Rice.pt"
    torch.save({"state_dict": net.state_dict(), "args": argparse.Namespace(lr=0.1)}, file)
    with pytest.raises(pickle.UnpicklingError):
        torch.load(file, weights_only=True)

    def load_model(name, **_):
        model = models.tiny_cnn(1, 4, 3, (32, 32))
        model.load_state_dict(torch.load(file, map_location="cpu")["state_dict"])
        return model

    stand_in = SimpleNamespace(load_model=load_model, BenchmarkDataset=str, ThreatModel=str)
    stand_in.model_dicts = {"cifar10": {"Linf": ["Rice"]}}
    for name in "autoattack", "robustbench", "robustbench.model_zoo", "robustbench.model_zoo.enums":
        monkeypatch.setitem(sys.modules, name, stand_in)
    values = measured(
        tmp_path, "robustbench=Rice", "measures=basic", "probe.steps=1", UNCHECKED
    ).values
    loss = nn.functional.cross_entropy(net(x[:10]), y[:10]).item()
    assert values["average_ce"].value == approx(loss, rel=1e-5)


def test_a_robustbench_model_loads_from_its_folder(tmp_path):
    # Not by import: torchattacks, which `make benchmark` installs, brings a part of that package.
    if not any(distributions(name="robustbench")):
        pytest.skip("needs the robustbench extra")
    with pytest.raises(Refusal, match="Did you mean 'Wong2020Fast'"):
        zoo.load("wong2020fst", (3, 32, 32), 10, "linf", tmp_path)
    from robustbench.model_zoo import cifar10

    torch.manual_seed(0)
    model, x = cifar10.linf["Wong2020Fast"]["model"]().eval(), torch.rand(1, 3, 32, 32)
    (folder := tmp_path / "robustbench/cifar10/Linf").mkdir(parents=True)
    # `weights_only` rejects these two objects, which some published files have.
    extras = {"args": argparse.Namespace(lr=0.1), "best": np.float64(0.5)}
    torch.save({"state_dict": model.state_dict(), **extras}, folder / "Wong2020Fast.pt")
    assert torch.equal(zoo.load("Wong2020Fast", (3, 32, 32), 10, "linf", tmp_path)(x), model(x))


def test_variants_of_the_preact_resnet_load_and_poor_accuracy_points_to_them(
    tmp_path, caplog, monkeypatch
):
    monkeypatch.setattr(logging.getLogger("robustgap"), "propagate", True)
    x, y = digits()
    np.savez(
        tmp_path / "data.npz", x_train=x[:60], y_train=y[:60], x_test=x[60:200], y_test=y[60:200]
    )
    torch.manual_seed(0)
    net = models.preact_resnet(18, 4, 1, raw_shortcut=True, final_bn=False)
    torch.save(trained(net, x[:200], y[:200], steps=25, lr=0.05).state_dict(), tmp_path / "m.pt")

    def measure(*variant):
        settings = "model=preact_resnet18", "model.width=4", "measures=errors", "probe.steps=1"
        return measured(tmp_path, f"checkpoint={tmp_path / 'm.pt'}", *settings, *variant)

    with pytest.raises(Refusal, match="lacks bn.weight.*model.final_bn=false"):
        measure()
    assert "check_variant" in measure("model.final_bn=false", UNCHECKED).flags
    assert "With model.raw_shortcut=true, the accuracy is" in caplog.text
    right = measure("model.final_bn=false", "model.raw_shortcut=true")
    expected = 100 * (net(x[60:200]).argmax(1) != y[60:200]).double().mean().item()
    assert right.values["test_error"].value == approx(expected) and right.flags == ()


@pytest.mark.slow
def test_a_manifest_of_several_architectures_gives_one_table_and_a_report(folder, tmp_path):
    (x, y), runs = digits(), tmp_path / "my runs"
    mlp = nn.Sequential(nn.Flatten(), nn.Linear(64, 5), nn.ReLU(), nn.Linear(5, 10))
    stale, grey = copy.deepcopy(mlp.state_dict()), {"mean": torch.zeros(3), "std": torch.ones(3)}
    torch.save(
        {"raw": stale, "ema": trained(mlp, x[:96], y[:96]).state_dict(), **grey}, runs / "mlp.pt"
    )
    (runs / "models.csv").write_text(
        "File;Architecture;model.width;settings;init;entry;mean;std;method\n"
        "=a.pt;tiny_cnn;4;model.depth=1;init.pt;;0,9;0,1;at\n"
        "b/last.pth;tiny_cnn;4;model.depth=1;;;0,9;0,1;at\n"
        "mlp.pt;mlp;;model.hidden=5;;;;;trades\n"
        "mlp.pt;mlp;;model.hidden=5;;ema;;;trades\n"
        "mlp.pt;os.mkdir;;model.path=ran;;;;;evil\n"
        "mlp.pt;mlp;;model._target_=os.mkdir;;;;;evil\n"
        "gone away.pt;;;;;;;;\n",
        "utf-8-sig",
    )
    args = "manifest=my runs/models.csv", *PUBLIC, "eps=0.1", "measures=[basic]"
    said = run("measure", *args, "-cd", ROOT / "examples/plugins", cwd=tmp_path, code=2)
    assert (
        "Choose one with entry=raw or entry=ema" in said and "entry 'ema'. Passed over: raw" in said
    )
    assert (
        "mlp.pt and mlp.pt: A manifest cannot name a function" in said
        and not (tmp_path / "ran").exists()
    )
    assert "gone away.pt: Cannot read" in said and "Traceback" not in said

    table = read_table(tmp_path / "outputs/reports/measured-models/table.csv")
    assert list(table.model) == ["tiny_cnn", "tiny_cnn", "mlp"] and list(table.seed) == [0, 1, 0]
    splits = (x[:96], y[:96]), (x[-80:], y[-80:])
    for (_, row), net in zip(
        table.iterrows(), [folder["=a.pt"], folder["b/last.pth"], mlp], strict=True
    ):
        expected = robustgap.evaluate(net, *splits, 0.1, ["average_ce_pgd"])
        assert row[list(expected)].to_dict() == approx(expected, rel=1e-6)
    _, verb, *words = shlex.split(said.partition("For the report, run: ")[2].splitlines()[0])
    assert "Report: " in run(verb, *words, cwd=tmp_path)
    assert (
        "method"
        in (tmp_path / "outputs/reports/measured-models-report/tables/factors.csv").read_text()
    )


def test_a_sweep_over_eps_gives_one_table_with_a_row_for_each(tmp_path):
    x, y = digits()
    np.savez(tmp_path / "data.npz", x_train=x[:50], y_train=y[:50], x_test=x[-50:], y_test=y[-50:])
    torch.manual_seed(0)
    torch.save(trained(models.tiny_cnn(), x[:50], y[:50], 20).state_dict(), tmp_path / "m.pt")
    settings = "checkpoint=m.pt", *PUBLIC[:2], "model=tiny_cnn", "measures=errors", UNCHECKED
    run("measure", "-m", *settings, "eps=2/255,32/255", cwd=tmp_path)
    table = read_table(tmp_path / "outputs/reports/measured-m/table.csv")
    assert list(table.eps) == approx([2 / 255, 32 / 255])
    assert table.test_robust_acc[0] > table.test_robust_acc[1]
    output = run("measure", *settings, "norm=l2", "probe.steps=2", cwd=tmp_path)
    assert output.count("the default for norm=linf") == output.count("less than eps") == 1
