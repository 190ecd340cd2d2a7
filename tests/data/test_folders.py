import shutil
import unicodedata

import numpy as np
import pytest
import torch
from data.reading import loaded, pixels
from PIL import Image
from torchvision import transforms

from robustgap.config.recipe import Dataset
from robustgap.data import load
from robustgap.data.augment import CropFlip
from robustgap.data.datasets import imagenet
from robustgap.data.load import prepare_data
from robustgap.errors import Refusal


def save(path, image):
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path)


def plain(mode, colour, size=(5, 4)):
    return Image.new(mode, size, colour)


@pytest.fixture
def root(tmp_path):
    root = tmp_path / "mes données"
    save(root / "train/été/a b.PNG", plain("RGB", (10, 20, 30)))
    save(root / "train/été/b.png", plain("RGBA", (40, 50, 60, 128)))
    save(root / "train/cat/1.JPG", plain("L", 70))
    save(root / "train/cat/2.gif", plain("RGB", (0, 51, 102)).quantize())
    save(root / "train/cat/more/猫.png", Image.fromarray(np.full((4, 5), 80 * 257, np.uint16)))
    # Only the second class has test images, and its name is spelled as macOS does.
    save(root / unicodedata.normalize("NFD", "val/été/x.bmp"), plain("RGB", (1, 2, 3)))
    (root / "train/.ipynb_checkpoints").mkdir()
    for clutter in ("train/.DS_Store", "train/cat/._1.JPG", "train/cat/Thumbs.db", "val/notes.txt"):
        (root / clutter).write_text("no image")
    return root


@pytest.mark.parametrize("large", [False, True])
def test_an_untidy_folder_loads(large, root, tmp_path, monkeypatch):
    if large:
        monkeypatch.setattr(load, "IN_MEMORY_BYTES", 0)
    data = loaded(tmp_path, "folder", root)
    assert (data.train.shape, data.classes) == ((3, 4, 5), 2)
    colours = [[70, 70, 70], [0, 51, 102], [80, 80, 80], [10, 20, 30], [40, 50, 60]]
    assert pixels(data.train)[:, 3, 4].tolist() == colours
    assert (data.train.y.tolist(), data.test.y.tolist()) == ([0, 0, 0, 1, 1], [1])
    assert (tmp_path / "prepared").exists() == large
    save(root / "train/cat/0.png", plain("L", 5))
    assert pixels(loaded(tmp_path, "folder", root).train)[:2, 0, 0, 0].tolist() == [5, 70]


def test_grey_folders_have_one_channel_and_test_comes_before_val(tmp_path):
    for name, level in {"train/a": 1, "train/b": 2, "val/a": 3, "test/b": 4}.items():
        save(tmp_path / name / "x.png", plain("L", level))
    data = loaded(tmp_path, "folder", tmp_path)
    assert data.test.shape == (1, 4, 5) and (pixels(data.test) == 4).all()


def cut_short(file):
    noise = np.random.default_rng(0).integers(256, size=(4, 5, 3), dtype=np.uint8)
    save(file, Image.fromarray(noise))
    file.write_bytes(file.read_bytes()[:70])


@pytest.mark.parametrize(
    ("name", "spoil"),
    [
        ("train/cat/empty.jpg", lambda file: file.touch()),
        ("train/cat/short.png", cut_short),
        ("train/cat/wide.png", lambda file: save(file, plain("RGB", 0, (6, 4)))),
        ("train/cat/float.tif", lambda file: save(file, plain("F", 0.5))),
        ("train/empty", lambda folder: folder.mkdir()),
        ("val/dog", lambda folder: save(folder / "x.png", plain("L", 0))),
        ("", lambda root: shutil.rmtree(root / "val")),
    ],
)
def test_what_cannot_be_used_is_named(name, spoil, root, tmp_path):
    spoil(root / name)
    with pytest.raises(Refusal) as refusal:
        loaded(tmp_path, "folder", root)
    assert str(root / name) in str(refusal.value)


def test_reduced_imagenet_pools_splits_and_crops_as_torchvision_would(tmp_path, monkeypatch):
    random, root, expected = np.random.default_rng(0), tmp_path / "imagenet", {}
    testing = transforms.Compose([transforms.Resize(72), transforms.CenterCrop(64)])
    for label, wnids in enumerate(imagenet.CLASSES.values()):
        for file in (root / part / wnid / "x.JPEG" for wnid in wnids for part in ("train", "val")):
            noise = random.integers(256, size=(*random.integers(50, 110, 2), 3), dtype=np.uint8)
            save(file, Image.fromarray(noise).convert(random.choice(["RGB", "L", "CMYK"])))
            with Image.open(file) as image:
                expected[np.asarray(testing(image.convert("RGB"))).tobytes()] = label
    assert len(expected) == 100
    dataset = Dataset("reduced_imagenet", str(root))
    with pytest.raises(Refusal, match="10 images of the class dog"):
        prepare_data(dataset, None, tmp_path)
    with pytest.raises(Refusal, match="no folder .*val/train/n02107683"):
        prepare_data(Dataset("reduced_imagenet", str(root / "val")), None, tmp_path)

    monkeypatch.setattr(imagenet, "TRAIN_PER_CLASS", 6)
    monkeypatch.setattr(imagenet, "TEST_PER_CLASS", 3)
    assert "60 training and 30 test images, 64x64" in prepare_data(dataset, None, tmp_path)[0]
    shutil.rmtree(root)
    data = loaded(tmp_path, "reduced_imagenet")
    for part, each in ((data.train, 6), (data.test, 3)):
        assert [expected.pop(image.tobytes()) for image in pixels(part)] == part.y.tolist()
        assert part.y.bincount().tolist() == [each] * 10
    assert data.mean == pytest.approx(pixels(data.train).mean((0, 1, 2)) / 255)
    x, _ = data.train.batch(slice(5), CropFlip(8, True), torch.Generator())
    assert x.shape == (5, 3, 64, 64)
