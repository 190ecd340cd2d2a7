import os
import tracemalloc

import numpy as np
import pytest
from data.reading import loaded, pixels, saved

from robustgap.config.identity import content_digest
from robustgap.config.recipe import Dataset, ExtraData
from robustgap.data import images, load
from robustgap.data.load import prepare_data
from robustgap.errors import Refusal

IMAGES = {
    "NCHW": lambda x: x.transpose(0, 3, 1, 2),
    "float64": lambda x: x / 255,
    "float32 NCHW": lambda x: np.float32(x).transpose(0, 3, 1, 2) * np.float32(1 / 255),
    "float16": lambda x: np.float16(x / 255),
    "big-endian": lambda x: (x / 255).astype(">f4"),
    "int64": np.int64,
    "by column": np.asfortranarray,
}
LABELS = {
    "column": lambda y: y[:, None],
    "one-hot": lambda y: np.eye(3)[y],
    "boolean one-hot": lambda y: np.eye(3, dtype=bool)[y],
    "float": np.float32,
}


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr("robustgap.data.arrays.CHUNK_VALUES", 1000)


def respelled(arrays, kind, spell):
    return {key: spell(value) if key[0] == kind else value for key, value in arrays.items()}


def with_last(array, value):
    array = array.copy()
    array[(-1,) * array.ndim] = value
    return array


@pytest.mark.parametrize("spelling", [*IMAGES, *LABELS])
def test_every_spelling_is_the_same_data(spelling, arrays, tmp_path):
    kind = "x" if spelling in IMAGES else "y"
    other = respelled(arrays, kind, {**IMAGES, **LABELS}[spelling])
    np.savez_compressed(tmp_path / "other.npz", **other)
    data = loaded(tmp_path, "npz", tmp_path / "other.npz")
    for part, got in (("train", data.train), ("test", data.test)):
        assert np.array_equal(pixels(got), arrays[f"x_{part}"])
        assert np.array_equal(got.y, arrays[f"y_{part}"])
    assert (data.classes, len(data.val)) == (3, 0)
    assert data.digest == loaded(tmp_path, "npz", saved(tmp_path / "plain.npz", arrays)).digest


def test_grey_images_need_no_channel_axis(arrays, tmp_path):
    arrays, digests = respelled(arrays, "x", lambda x: x[:, :4, :4, 0]), set()
    for number, spell in enumerate([np.copy, lambda x: x[..., None], lambda x: x[:, None]]):
        path = saved(tmp_path / f"{number}.npz", respelled(arrays, "x", spell))
        data = loaded(tmp_path, "npz", path)
        assert np.array_equal(pixels(data.train)[..., 0], arrays["x_train"])
        digests.add(data.digest)
    assert len(digests) == 1


def test_one_pixel_between_grey_levels_keeps_its_precision(arrays, tmp_path):
    arrays["x_train"] = with_last(np.float32(arrays["x_train"] / 255), 1.01 / 255)
    data = loaded(tmp_path, "npz", saved(tmp_path / "own.npz", arrays))
    assert np.array_equal(data.train.batch(slice(None))[0].permute(0, 2, 3, 1), arrays["x_train"])


@pytest.mark.parametrize(
    ("key", "spoil", "message"),
    [
        ("x_train", lambda x: (x / 255 - 0.5) / 0.25, "not normalised"),
        ("x_test", np.float32, "floats in"),
        ("x_train", lambda x: with_last(x / 255, np.nan), "x_train .* NaN"),
        ("x_train", lambda x: with_last(x / 255, np.inf), "to inf"),
        ("x_train", lambda x: with_last(np.int32(x), 256), "to 256"),
        ("x_train", lambda x: x.reshape(40, -1), "NHWC"),
        ("x_train", lambda x: x[:-1], "39 images but 40 labels"),
        ("x_test", lambda x: x[:0], "no images"),
        ("x_test", lambda x: x[:, 1:], "6x7 .* 5x7"),
        ("x_train", lambda x: x.astype(object), "Python objects"),
        ("y_train", lambda y: y.astype(object), "Cannot read 'y_train'"),
        ("y_train", lambda y: y.astype(str), "class number"),
        ("y_train", lambda y: y - 1, "label -1"),
        ("y_train", lambda y: y + 0.5, "label 0.5"),
        ("y_train", lambda y: with_last(np.float32(y), np.nan), "label nan"),
        ("y_train", lambda y: with_last(y, 255), "up to 255 but no image of class 3"),
        ("y_test", lambda y: with_last(y, 3), "test label 3"),
        ("y_train", lambda y: np.eye(3)[y] * 0.7 + 0.1, "not one-hot"),
    ],
)
def test_bad_arrays_are_refused_with_the_files_name(key, spoil, message, arrays, tmp_path):
    path = saved(tmp_path / "bad.npz", {**arrays, key: spoil(arrays[key])})
    with pytest.raises(Refusal, match=message) as refusal:
        loaded(tmp_path, "npz", path)
    assert str(path) in str(refusal.value)


def test_damaged_files_and_other_keys_are_refused(arrays, tmp_path):
    whole = saved(tmp_path / "whole.npz", arrays).read_bytes()
    flipped = whole[:900] + bytes([whole[900] ^ 1]) + whole[901:]
    for number, content in enumerate([b"", whole[:-100], flipped]):
        (tmp_path / f"{number}.npz").write_bytes(content)
        with pytest.raises(Refusal, match=f"Cannot read .*{number}.npz"):
            loaded(tmp_path, "npz", tmp_path / f"{number}.npz")
    with pytest.raises(Refusal, match="no array 'x_train', only: X"):
        loaded(tmp_path, "npz", saved(tmp_path / "keys.npz", {"X": arrays["x_train"]}))


def test_a_replaced_file_is_never_mistaken_for_the_planned_one(arrays, tmp_path):
    path = saved(tmp_path / "own.npz", arrays)
    planned = content_digest(path)
    before = loaded(tmp_path, "npz", path, digest=planned)
    arrays["y_test"][0] = 1
    os.utime(saved(path, arrays), (1, 1))
    with pytest.raises(Refusal, match="own.npz has changed"):
        loaded(tmp_path, "npz", path, digest=planned)
    after = loaded(tmp_path, "npz", path)
    assert after.test.y[0] == 1 and after.digest != before.digest


def test_extra_data_is_sampled_from_the_whole_file_and_must_match(arrays, tmp_path):
    def with_extra(name, x, y, size=None):
        extra = ExtraData("npz", str(saved(tmp_path / name, {"image": x, "label": y})), size=size)
        return loaded(tmp_path, "npz", path, extra)

    path = saved(tmp_path / "own.npz", arrays)
    y = np.arange(90) // 30
    x = np.broadcast_to(np.uint8(y)[:, None, None, None], (90, 6, 7, 3))
    data = with_extra("good.npz", x, y, size=20)
    assert len(data.extra) == 20 and set(data.extra.y.tolist()) == {0, 1, 2}
    assert np.array_equal(pixels(data.extra)[:, 0, 0, 0], data.extra.y)
    assert data.extra_digest not in (None, data.digest)
    with pytest.raises(Refusal, match="small.npz.* 5x7 .* 6x7"):
        with_extra("small.npz", x[:, 1:], y)
    with pytest.raises(Refusal, match="in 4 classes"):
        with_extra("classes.npz", x, y + 1)


def test_large_data_is_converted_once_and_never_held_whole(arrays, tmp_path, monkeypatch):
    x = np.random.default_rng(0).integers(256, size=(500, 64, 64, 3), dtype=np.uint8)
    y = np.arange(500) % 3
    large = {"x_train": x, "y_train": y, "x_test": x[:9], "y_test": y[:9]}
    path = saved(tmp_path / "large.npz", large)
    monkeypatch.setattr("robustgap.data.arrays.CHUNK_VALUES", 2**16)
    monkeypatch.setattr(load, "IN_MEMORY_BYTES", 2**20)
    monkeypatch.setattr(images, "HOST_BYTES", 2**20)
    tracemalloc.start()
    try:
        data = loaded(tmp_path, "npz", path, ExtraData("heldout"), train_size=300)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < x.nbytes / 3
    assert (len(data.train), len(data.extra)) == (300, 200)
    (file,) = tmp_path.glob("prepared/npz-*/x_train.npy")
    converted = file.stat().st_ino
    assert np.array_equal(pixels(loaded(tmp_path, "npz", path.rename(tmp_path / "b.npz")).train), x)
    assert file.stat().st_ino == converted
    os.truncate(file, 99)
    assert data.digest in prepare_data(Dataset("npz", str(tmp_path / "b.npz")), None, tmp_path)[0]
    monkeypatch.setattr(load, "IN_MEMORY_BYTES", 2**30)
    assert (
        loaded(tmp_path / "unused", "npz", saved(tmp_path / "c.npz", large)).digest == data.digest
    )


def test_real_cifar_images_have_the_known_channel_means(test_data, tmp_path, monkeypatch):
    monkeypatch.undo()
    data = loaded(tmp_path, "npz", test_data / "cifar10_10k.npz", val_size=None)
    assert (len(data.train), len(data.val), len(data.test)) == (9000, 1000, 2000)
    assert data.mean == pytest.approx((0.4914, 0.4822, 0.4465), abs=0.004)
    assert data.test.y[:6].tolist() == [3, 8, 8, 0, 6, 6]


@pytest.mark.parametrize(
    "names", ["train_images train_labels test_images test_labels", "trainX trainY valX valY"]
)
def test_other_usual_names_of_the_arrays_load(tmp_path, names):
    x, y = np.arange(8 * 16, dtype=np.uint8).reshape(8, 4, 4), np.arange(8) % 2
    parts = x, y, x[::-1], y[::-1]
    usual = saved(
        tmp_path / "a.npz",
        dict(zip(("x_train", "y_train", "x_test", "y_test"), parts, strict=True)),
    )
    other = dict(zip(names.split(), parts, strict=True))
    assert (
        loaded(tmp_path, "npz", saved(tmp_path / "b.npz", other)).digest
        == loaded(tmp_path, "npz", usual).digest
    )
    with pytest.raises(Refusal, match="has both"):
        loaded(tmp_path, "npz", saved(tmp_path / "c.npz", other | {"train_data": x}))
