"""`train` and `study` give their data the checks of `evaluate`."""

import numpy as np
import pytest
from helpers import refused, run, tiny

from robustgap.config.recipe import Dataset, ExtraData
from robustgap.data.warning_signs import recipe_warnings
from robustgap.scheduling.stages import train_task

X = np.random.default_rng(0).integers(256, size=(300, 8, 8), dtype=np.uint8)
Y = np.arange(300) % 3
CLEAN = {"x_train": X[:200], "y_train": Y[:200], "x_test": X[200:], "y_test": Y[200:]}
SMALL = "dataset=npz", "model=tiny_cnn", "dataset.train_size=168", "dataset.test_size=100"


def saved(folder, **changes):
    np.savez(folder / "data.npz", **CLEAN | changes)
    return *SMALL, f"dataset.path={folder / 'data.npz'}"


def flags(folder, extra=None, **changes):
    saved(folder, **changes)
    dataset = Dataset("npz", str(folder / "data.npz"), val_size=32)
    return set(recipe_warnings(dataset, extra, folder).values())


def scaled(change):
    return {"x_train": change(X[:200]), "x_test": change(X[200:])}


@pytest.mark.parametrize(
    "changes, expected",
    [
        ({}, None),
        (scaled(lambda x: (x > 127).astype(np.float32)), None),
        ({"x_test": X[180:280]}, "test_in_train"),
        ({"x_test": np.concatenate([X[:50] / 255, X[250:] / 255.5])}, "test_in_train"),
        ({"x_train": X[:100].repeat(2, 0)}, "repeated_examples"),
        ({"y_test": Y[200:] % 2}, "classes_differ"),
        ({"x_test": X[200:] // 2}, "pixels_differ"),
        (scaled(lambda x: x // 128), "dark_images"),
        (scaled(lambda x: x.astype(int) // 15), "dark_images"),
        (scaled(lambda x: x / 255 / 255), "dark_images"),
    ],
)
def test_each_sign_gives_its_flag_and_no_other(tmp_path, changes, expected):
    assert flags(tmp_path, **changes) == {expected} - {None}


@pytest.mark.parametrize(
    "images, expected",
    [
        (X[:60, ::-1], set()),
        (X[-60:], {"test_in_train"}),
        (X[:60] // 128, {"dark_images", "pixels_differ"}),
    ],
)
def test_extra_data_is_checked_too(tmp_path, images, expected):
    np.savez(tmp_path / "extra.npz", image=images, label=Y[:60])
    assert flags(tmp_path, ExtraData("npz", str(tmp_path / "extra.npz"))) == expected


def test_a_run_keeps_the_flags_of_its_data(tmp_path):
    task, runtime, stored = tiny(tmp_path, *saved(tmp_path, x_test=X[:100]), "epochs=1")
    train_task(task, runtime)
    assert "test_in_train" in stored.result().flags


@pytest.mark.slow
def test_the_commands_check_their_data_first_and_without_torch(tmp_path):
    args = saved(tmp_path, **scaled(lambda x: x // 128))
    assert "brighter than 1/255" in refused("train", *args, cwd=tmp_path)
    (tmp_path / "torch.py").write_text("raise SystemExit('torch was imported')")
    args = *saved(tmp_path, x_test=X[:100]), "name=a", "grid.seed=[0,1]", "dry_run=true"
    said = run("study", *args, cwd=tmp_path, fresh=True)
    assert said.count("of the 100 test images are also training images") == 1
    assert not list(tmp_path.glob("outputs/runs/*"))
