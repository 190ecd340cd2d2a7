import os
import re
import shlex
import shutil
import subprocess
import sys

import numpy as np
import pytest
from data.reading import loaded, pixels, saved
from data.standin import write_standin
from helpers import ROOT, composed, refused, run

from robustgap.config.recipe import Dataset, ExtraData
from robustgap.data.datasets import Sizes, dataset_sizes
from robustgap.data.load import missing_data, prepare_data
from robustgap.errors import Refusal

DIGITS = {"train_size": 512, "val_size": 128, "test_size": 645}
HELDOUT = ExtraData("heldout")


def members(images):
    x, y = images.batch(slice(None))
    return {(image.tobytes(), label) for image, label in zip(x.numpy(), y.tolist(), strict=True)}


def test_the_four_parts_of_the_digits_are_exactly_scikit_learns_images(tmp_path):
    from sklearn.datasets import load_digits

    data = loaded(tmp_path, "digits", extra=HELDOUT, **DIGITS)
    parts = [data.train, data.val, data.test, data.extra]
    assert [len(part) for part in parts] == [512, 128, 645, 512]
    x, y = load_digits(return_X_y=True)
    expected = {(np.float32(row / 16).tobytes(), label) for row, label in zip(x, y, strict=True)}
    assert set().union(*map(members, parts)) == expected and len(expected) == 1797
    assert (data.classes, data.train.shape) == (10, (1, 8, 8))


def test_the_digest_and_the_split_are_pinned(tmp_path):
    # Finished runs depend on both.
    data = loaded(tmp_path, "digits", **DIGITS)
    assert data.digest == "0d85a171ab6dc375"
    assert [part.y[:8].tolist() for part in (data.train, data.val, data.test)] == [
        [1, 4, 2, 3, 4, 8, 0, 5],
        [9, 9, 8, 3, 0, 6, 4, 4],
        [1, 2, 3, 5, 7, 8, 0, 5],
    ]


def test_splits_depend_on_the_split_seed_and_sizes_alone(tmp_path):
    base = loaded(tmp_path, "digits", **DIGITS)
    with_extra = loaded(tmp_path, "digits", extra=ExtraData("heldout", size=100), **DIGITS)
    assert np.array_equal(pixels(base.train), pixels(with_extra.train))
    assert len(members(with_extra.extra) - members(base.train) - members(base.val)) == 100
    smaller = loaded(tmp_path, "digits", train_size=100, val_size=128, test_size=50)
    assert members(smaller.train) < members(base.train)
    assert members(smaller.val) == members(base.val)
    assert members(smaller.test) < members(base.test)
    other = loaded(tmp_path, "digits", split_seed=1, **DIGITS)
    assert members(other.train) != members(base.train)
    assert members(other.test) == members(base.test)
    assert other.digest == smaller.digest == base.digest


def test_default_sizes_are_known_without_reading(tmp_path):
    data = loaded(tmp_path, "digits", val_size=None)
    assert (len(data.train), len(data.val), len(data.test)) == (1037, 115, 645)
    assert dataset_sizes(Dataset("digits")) == Sizes(1037, 115, 645, (1, 8, 8), 10)
    assert dataset_sizes(Dataset("cifar10", limit=20_000)) == Sizes(
        20_000, 1024, 10_000, (3, 32, 32), 10
    )
    assert dataset_sizes(Dataset("reduced_imagenet", train_size=9)).shape == (3, 64, 64)


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"train_size": 1100, "val_size": 53}, "dataset.train_size"),
        ({"train_size": 0}, "dataset.train_size"),
        ({"val_size": 1152}, "dataset.val_size"),
        ({"val_size": -1}, "dataset.val_size"),
        ({"test_size": 646}, "dataset.test_size=646"),
        ({"extra": HELDOUT}, "Lower dataset.train_size"),
        ({"extra": ExtraData("heldout", size=513), **DIGITS}, "extra_data.size=513"),
        ({"mean": (0.5, 0.5, 0.5)}, "dataset.mean has 3 values"),
        ({"extra": ExtraData("carmon")}, "classes of CIFAR-10"),
        ({"extra": ExtraData("heldot")}, "Did you mean 'heldout'"),
    ],
)
def test_settings_that_do_not_fit_are_refused(settings, named, tmp_path):
    with pytest.raises(Refusal, match=named):
        loaded(tmp_path, "digits", **settings)


def test_normalisation_comes_from_the_training_split_unless_given(arrays, tmp_path):
    arrays["x_train"][..., 2] = 51
    path = saved(tmp_path / "own.npz", arrays)
    data = loaded(tmp_path, "npz", path, train_size=15, val_size=9)
    x = pixels(data.train).reshape(-1, 3) / 255
    assert data.mean == pytest.approx(x.mean(0))
    assert data.std == pytest.approx([*x.std(0)[:2], 1])
    given = loaded(tmp_path, "npz", path, train_size=15, val_size=9, std=(0.1, 0.2, 0.3))
    assert (given.mean, given.std) == (data.mean, (0.1, 0.2, 0.3))


def test_missing_data_names_the_file_and_the_command(tmp_path):
    data_dir = tmp_path / "my data, 2"
    cifar, carmon = missing_data(Dataset("cifar10"), ExtraData("carmon"), data_dir)
    assert f"{data_dir}/cifar-10-python.tar.gz" in cifar
    pasted = composed(*shlex.split(cifar.split("python -m robustgap.prepare")[1]), verb="prepare")
    assert (pasted.choices["dataset"], pasted.settings["data_dir"]) == ("cifar10", str(data_dir))
    for words in (
        f"{data_dir}/ti_500K_pseudo_labeled.pickle",
        "yaircarmon/semisup-adv",
        "robustgap.prepare dataset=cifar10 extra_data=carmon",
        "'grid.extra_data=[none]'",
    ):
        assert words in carmon
    with pytest.raises(Refusal) as refusal:
        loaded(data_dir, "cifar10", extra=ExtraData("carmon"))
    assert str(refusal.value) == f"{cifar}\n{carmon}"
    assert not data_dir.exists()
    write_standin(data_dir, images=20)
    assert missing_data(Dataset("cifar10"), ExtraData("carmon"), data_dir) == []


def test_missing_files_of_ones_own_are_named(tmp_path):
    folder, extra = missing_data(Dataset("folder", str(tmp_path / "a")), ExtraData("npz"), tmp_path)
    assert f"no folder {tmp_path}/a" in folder and "robustgap.prepare" in folder
    assert "extra_data.path=FILE" in extra
    assert "dataset.path=FOLDER" in missing_data(Dataset("reduced_imagenet"), None, tmp_path)[0]


def test_planning_imports_neither_torch_nor_scikit_learn(tmp_path):
    code = (
        "import sys, pathlib; from robustgap.data.load import Dataset, prepare_data;"
        "prepare_data(Dataset('digits'), None, pathlib.Path('.'));"
        "print({'torch', 'sklearn'} & set(sys.modules))"
    )
    output = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True)
    assert output == "set()\n"


def overwrite_a_pixel(file):
    np.load(file, mmap_mode="r+")[7, 0, 0, 0] ^= 1
    os.utime(file, (1, 1))


@pytest.mark.parametrize(
    ("file", "harm"),
    [
        ("x_train.npy", lambda file: os.truncate(file, 1000)),
        ("x_train.npy", overwrite_a_pixel),
        ("y_test.npy", os.remove),
        ("y_test.npy", lambda file: file.write_bytes(bytes(file.stat().st_size))),
        ("manifest.json", lambda file: os.truncate(file, 10)),
    ],
)
def test_damaged_prepared_data_is_refused_even_after_a_good_load(file, harm, tmp_path):
    write_standin(tmp_path, ["cifar10"], images=20)
    loaded(tmp_path, "cifar10")
    harm(tmp_path / "prepared" / "cifar10" / file)
    with pytest.raises(Refusal, match="prepared/cifar10 is damaged.*prepare dataset=cifar10"):
        loaded(tmp_path, "cifar10")


def test_prepared_data_can_be_copied_and_is_then_hashed_only_until_prepared(tmp_path, monkeypatch):
    write_standin(tmp_path / "a", ["cifar10"], images=20)
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    os.utime(tmp_path / "b/prepared/cifar10/x_test.npy", (1, 1))
    digest = loaded(tmp_path / "a", "cifar10").digest
    assert loaded(tmp_path / "b", "cifar10").digest == digest
    assert "Already prepared" in prepare_data(Dataset("cifar10"), None, tmp_path / "b")[0]
    monkeypatch.delattr("robustgap.data.cache._digest")
    assert loaded(tmp_path / "b", "cifar10").digest == digest


@pytest.mark.slow
def test_a_new_dataset_is_one_module_and_one_yaml_file(tmp_path):
    shutil.copytree(ROOT / "robustgap", tmp_path / "robustgap")
    shutil.copytree(ROOT / "conf", tmp_path / "conf")
    page = (ROOT / "docs/development.md").read_text()
    for name, content in re.findall(
        r"^`(\S+)`:\n\n```\w+\n(.*?)```", page, re.MULTILINE | re.DOTALL
    ):
        (tmp_path / name).write_text(content)
    args = "dataset=stripes", "epochs=2", "device=cpu"  # `python -m` imports the copy in its cwd
    assert "prepare dataset=stripes" in refused("train", *args, cwd=tmp_path)
    assert "200 training and 100 test images" in run("prepare", args[0], cwd=tmp_path)
    assert re.search(r"test_error +0 .*n=100", run("train", *args, cwd=tmp_path))
