"""torchvision's own code, run on small files of the real formats from a server on this machine."""

import gzip
import hashlib
import io
import os
import pickle
import struct
import tarfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
from data.reading import loaded, pixels
from scipy.io import savemat
from torchvision import datasets

from robustgap.config.recipe import Dataset
from robustgap.data import cache, download
from robustgap.data.load import missing_data, prepare_data
from robustgap.errors import Refusal

X = np.random.default_rng(0).integers(256, size=(30, 32, 32, 3), dtype=np.uint8)
Y = np.arange(30) % 10
PARTS = {"train": slice(20), "test": slice(20, 30)}
CIFAR, ARCHIVE = Dataset("cifar10"), "cifar-10-python.tar.gz"


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.send_response(200 if self.path[1:] in self.server.files else 404)
        self.end_headers()

    def do_GET(self):
        # torchvision first looks for redirects, with a GET that it marks by this header.
        if "Method" not in self.headers:
            self.server.fetched.append(self.path[1:])
        self.do_HEAD()
        with suppress(ConnectionError):
            self.wfile.write(self.server.files.get(self.path[1:], b""))
        self.server.answering.wait()

    def log_message(self, *_):
        pass


def md5(content):
    return hashlib.md5(content).hexdigest()


def cifar_files(kind, url, patch):
    def batch(rows):
        planes = X[rows].transpose(0, 3, 1, 2).reshape(-1, 3072)
        key = "labels" if kind is datasets.CIFAR10 else "fine_labels"
        return pickle.dumps({"data": planes, key: Y[rows].tolist()}, 2)

    names = [name for name, _ in kind.train_list]
    pieces = np.array_split(np.arange(20), len(names))
    members = {name: batch(rows) for name, rows in zip(names, pieces, strict=True)}
    members[kind.test_list[0][0]] = batch(PARTS["test"])
    members[kind.meta["filename"]] = pickle.dumps({kind.meta["key"]: list("abcdefghij")})
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz", compresslevel=1) as archive:
        for name, content in members.items():
            info = tarfile.TarInfo(f"{kind.base_folder}/{name}")
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))
    for key in ("train_list", "test_list"):
        patch(kind, key, [[name, md5(members[name])] for name, _ in getattr(kind, key)])
    patch(kind, "meta", {**kind.meta, "md5": md5(members[kind.meta["filename"]])})
    patch(kind, "url", url + kind.filename)
    patch(kind, "tgz_md5", md5(buffer.getvalue()))
    return {kind.filename: buffer.getvalue()}


def idx(array):
    header = struct.pack(f">{1 + array.ndim}i", 0x800 + array.ndim, *array.shape)
    return gzip.compress(header + np.uint8(array).tobytes(), 1)


def mnist_files(kind, url, patch):
    files = {}
    for prefix, rows in zip(("train", "t10k"), PARTS.values(), strict=True):
        files[f"{prefix}-images-idx3-ubyte.gz"] = idx(X[rows, :28, :28, 0])
        files[f"{prefix}-labels-idx1-ubyte.gz"] = idx(Y[rows])
    patch(kind, "mirrors", [url + "closed/", url])
    patch(kind, "resources", [(name, md5(content)) for name, content in files.items()])
    return files


def svhn_files(kind, url, patch):
    files, splits = {}, {}
    for part, rows in PARTS.items():
        name, buffer = f"{part}_32x32.mat", io.BytesIO()
        zero_as_ten = np.where(Y[rows], Y[rows], 10)[:, None]
        savemat(buffer, {"X": X[rows].transpose(1, 2, 3, 0), "y": zero_as_ten})
        files[name] = buffer.getvalue()
        splits[part] = [url + name, name, md5(files[name])]
    patch(kind, "split_list", splits)
    return files


FORMATS = {
    "cifar10": (datasets.CIFAR10, cifar_files),
    "cifar100": (datasets.CIFAR100, cifar_files),
    "mnist": (datasets.MNIST, mnist_files),
    "fashion_mnist": (datasets.FashionMNIST, mnist_files),
    "svhn": (datasets.SVHN, svhn_files),
}


@pytest.fixture
def serve(monkeypatch):
    """`serve(name)` points torchvision at the local server, and returns the server."""
    monkeypatch.setenv("no_proxy", "*")
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.fetched, server.answering = [], threading.Event()
    server.answering.set()
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()

    def serve(name):
        kind, build = FORMATS[name]
        server.files = build(kind, f"http://127.0.0.1:{server.server_port}/", monkeypatch.setattr)
        return server

    yield serve
    server.answering.set()
    server.shutdown()
    server.server_close()


def assert_intact(data_dir, name):
    data = loaded(data_dir, name)
    x = X[:, :28, :28, :1] if "mnist" in name else X
    for images, rows in zip((data.train, data.test), PARTS.values(), strict=True):
        assert np.array_equal(pixels(images), x[rows]) and np.array_equal(images.y, Y[rows])


def visible_and_temporary(folder):
    return {file.name for file in folder.rglob("*") if file.is_file() and file.suffix != ".lock"}


@pytest.mark.parametrize("name", FORMATS)
def test_a_dataset_is_downloaded_once_and_repaired_from_its_archive(name, serve, tmp_path):
    server = serve(name)
    assert "20 training and 10 test images" in prepare_data(Dataset(name), None, tmp_path)[0]
    assert_intact(tmp_path, name)
    converted = {f"{kind}_{part}.npy" for kind in "xy" for part in PARTS}
    assert visible_and_temporary(tmp_path) == {*server.files, *converted, "manifest.json"}
    assert "Already prepared" in prepare_data(Dataset(name), None, tmp_path)[0]
    os.truncate(tmp_path / "prepared" / name / "x_test.npy", 200)
    prepare_data(Dataset(name), None, tmp_path)
    assert_intact(tmp_path, name)
    assert sorted(server.fetched) == sorted(server.files)


@pytest.mark.parametrize("name", ["cifar10", "mnist", "svhn"])
@pytest.mark.parametrize("elsewhere", [False, True])
def test_files_that_are_already_there_are_used(name, elsewhere, serve, tmp_path):
    server = serve(name)
    for file, content in server.files.items():
        (tmp_path / file).write_bytes(content)
    data_dir = tmp_path / "data" if elsewhere else tmp_path
    prepare_data(Dataset(name, str(tmp_path) if elsewhere else None), None, data_dir)
    assert_intact(data_dir, name)
    assert not server.fetched


def test_cifar_that_is_already_unpacked_is_used(serve, tmp_path):
    server = serve("cifar10")
    with tarfile.open(fileobj=io.BytesIO(server.files.pop(ARCHIVE))) as archive:
        (tmp_path / "cifar-10-batches-py").mkdir()
        for member in archive:
            (tmp_path / member.name).write_bytes(archive.extractfile(member).read())
    prepare_data(CIFAR, None, tmp_path)
    assert_intact(tmp_path, "cifar10")


@pytest.mark.parametrize("cause", ["404", "truncated", "timed out"])
def test_a_failed_download_says_what_to_do_and_keeps_nothing(cause, serve, tmp_path, monkeypatch):
    server = serve("cifar10")
    whole = server.files.pop(ARCHIVE)
    if cause != "404":
        server.files[ARCHIVE] = whole[:999]
    with monkeypatch.context() as patch:
        if cause == "timed out":
            patch.setattr(download, "TIMEOUT_SECONDS", 0.1)
            server.answering.clear()
        with pytest.raises(Refusal, match=cause) as refusal:
            prepare_data(CIFAR, None, tmp_path)
    assert str(tmp_path / ARCHIVE) in str(refusal.value)
    assert "python -m robustgap.prepare dataset=cifar10" in str(refusal.value)
    assert not visible_and_temporary(tmp_path) and missing_data(CIFAR, None, tmp_path)
    server.answering.set()
    server.files[ARCHIVE] = whole
    prepare_data(CIFAR, None, tmp_path)
    assert_intact(tmp_path, "cifar10")


def test_a_truncated_archive_is_never_used(serve, tmp_path):
    server = serve("cifar10")
    whole = server.files.pop(ARCHIVE)
    (tmp_path / ARCHIVE).write_bytes(whole[:-1])
    with pytest.raises(Refusal, match=f"{ARCHIVE} is truncated"):
        prepare_data(CIFAR, None, tmp_path)
    server.files[ARCHIVE] = whole
    prepare_data(CIFAR, None, tmp_path)
    assert (tmp_path / ARCHIVE).read_bytes() == whole


def test_an_interrupted_conversion_does_not_count(serve, tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    serve("cifar10")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(cache, "write_json", interrupt)
        prepare_data(CIFAR, None, tmp_path)
    assert missing_data(CIFAR, None, tmp_path)
    leftover = tmp_path / "prepared/cifar10/.x_train.npy.0.tmp"  # as a kill would leave it
    leftover.touch()
    prepare_data(CIFAR, None, tmp_path)
    assert_intact(tmp_path, "cifar10")
    assert not leftover.exists()


def test_of_several_at_once_only_one_downloads(serve, tmp_path):
    server = serve("cifar10")
    with ThreadPoolExecutor(3) as pool:
        lines = list(pool.map(lambda _: prepare_data(CIFAR, None, tmp_path)[0], range(3)))
    assert sum("Already" in line for line in lines) == 2 and server.fetched == [ARCHIVE]
    assert_intact(tmp_path, "cifar10")


def test_the_real_mnist_test_set_is_recognised_packed_or_not(serve, test_data, tmp_path):
    serve("mnist")  # for the training part
    images, labels = (file.read_bytes() for file in sorted(test_data.glob("mnist/t10k-*.gz")))
    (tmp_path / "t10k-images-idx3-ubyte.gz").write_bytes(images)
    (tmp_path / "t10k-labels-idx1-ubyte.gz").write_bytes(labels[:99])
    (tmp_path / "t10k-labels-idx1-ubyte").write_bytes(gzip.decompress(labels))
    prepare_data(Dataset("mnist"), None, tmp_path)
    test = loaded(tmp_path, "mnist").test
    assert len(test) == 10_000 and test.y[:8].tolist() == [7, 2, 1, 0, 4, 1, 4, 9]
    assert test.batch(slice(None))[0].mean() == pytest.approx(0.1325, abs=1e-4)
