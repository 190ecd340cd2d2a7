"""The public datasets: torchvision knows their addresses, checksums and formats."""

import gzip
import hashlib
import shutil
import socket
import zlib
from collections.abc import Sequence
from contextlib import suppress
from http.client import HTTPException
from pathlib import Path

import numpy as np
from torchvision import datasets
from torchvision.datasets.utils import check_integrity, download_url, extract_archive

from robustgap.config import checks
from robustgap.config.recipe import Dataset
from robustgap.data import prepared
from robustgap.data.availability import command
from robustgap.data.sources import Stream, Streams
from robustgap.errors import Refusal
from robustgap.store.files import atomic

# A cluster's firewall often drops packets, and the download would then wait for ever.
TIMEOUT_SECONDS = 60

# Copies of these sets are often unpacked or packed anew, and torchvision knows only the checksums
# of the original archives.
UNPACKED_MD5 = {
    ("mnist", "train-images-idx3-ubyte"): "6bbc9ace898e44ae57da46a324031adb",
    ("mnist", "train-labels-idx1-ubyte"): "a25bea736e30d166cdddb491f175f624",
    ("mnist", "t10k-images-idx3-ubyte"): "2646ac647ad5339dbf082846283269ea",
    ("mnist", "t10k-labels-idx1-ubyte"): "27ae3e4e09519cfbb04c329615203637",
    ("fashion_mnist", "train-images-idx3-ubyte"): "f4a8712d7a061bf5bd6d2ca38dc4d50a",
    ("fashion_mnist", "train-labels-idx1-ubyte"): "9018921c3c673c538a1fc5bad174d6f9",
    ("fashion_mnist", "t10k-images-idx3-ubyte"): "8181f5470baa50b63fa0f6fddb340f0a",
    ("fashion_mnist", "t10k-labels-idx1-ubyte"): "15d484375f8d13e6eb1aabb0c3f46965",
}


def read(dataset: Dataset, data_dir: Path) -> Streams:
    """Fetch what is not there yet. The caller holds the dataset's lock."""
    data_dir = data_dir.absolute()
    scratch = prepared.location(data_dir, f".{dataset.name}.unpacked")
    reader = {"cifar10": _cifar, "cifar100": _cifar, "svhn": _svhn}.get(dataset.name, _mnist)
    try:
        return reader(dataset, data_dir, scratch)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _cifar(dataset: Dataset, data_dir: Path, scratch: Path) -> Streams:
    kind = datasets.CIFAR10 if dataset.name == "cifar10" else datasets.CIFAR100

    def unpickle(root: Path) -> Streams:
        # torchvision unpickles a file only if it has the published checksum.
        parts = {"train": kind(root, train=True), "test": kind(root, train=False)}
        return {
            name: Stream.of(part.data.transpose(0, 3, 1, 2), part.targets)
            for name, part in parts.items()
        }

    for root in _places(dataset, data_dir):
        with suppress(RuntimeError):  # not unpacked here, or not whole
            return unpickle(root)
    archive = _fetch(dataset, data_dir, data_dir / kind.filename, kind.tgz_md5, [kind.url])
    extract_archive(archive, scratch)
    return unpickle(scratch)


def _mnist(dataset: Dataset, data_dir: Path, scratch: Path) -> Streams:
    kind = datasets.MNIST if dataset.name == "mnist" else datasets.FashionMNIST
    raw = Path(kind.__name__, "raw")
    (scratch / raw).mkdir(parents=True, exist_ok=True)
    for name, md5 in kind.resources:
        target = data_dir / raw / name
        content = _unpacked_copy(dataset, data_dir, target)
        if content is None:
            urls = [mirror + name for mirror in kind.mirrors]
            content = gzip.decompress(_fetch(dataset, data_dir, target, md5, urls).read_bytes())
        (scratch / raw / target.stem).write_bytes(content)
    parts = {"train": kind(scratch, train=True), "test": kind(scratch, train=False)}
    return {
        name: Stream.of(part.data.numpy()[:, np.newaxis], part.targets.numpy())
        for name, part in parts.items()
    }


def _unpacked_copy(dataset: Dataset, data_dir: Path, target: Path) -> bytes | None:
    """What the archive `target` should hold, from any intact copy, packed or not."""
    for name in (target, target.with_suffix("")):
        for copy in _copies(dataset, data_dir, name):
            with suppress(gzip.BadGzipFile, EOFError, zlib.error):
                content = gzip.decompress(copy.read_bytes()) if copy.suffix else copy.read_bytes()
                md5 = hashlib.md5(content, usedforsecurity=False).hexdigest()
                if md5 == UNPACKED_MD5[dataset.name, target.stem]:
                    return content
    return None


def _svhn(dataset: Dataset, data_dir: Path, _scratch: Path) -> Streams:
    streams = {}
    for split in ("train", "test"):
        url, name, md5 = datasets.SVHN.split_list[split]
        file = _fetch(dataset, data_dir, data_dir / name, md5, [url])
        part = datasets.SVHN(file.parent, split)
        streams[split] = Stream.of(part.data, part.labels)
    return streams


def _places(dataset: Dataset, data_dir: Path) -> list[Path]:
    """The folders in which a user may have put the files."""
    places = [data_dir, data_dir / dataset.name]
    if dataset.path:
        path = checks.path(dataset.path)
        if not path.exists():
            raise Refusal(f"There is no {path}. Correct dataset.path, or leave it out to download.")
        places.insert(0, path if path.is_dir() else path.parent)
    return places


def _copies(dataset: Dataset, data_dir: Path, target: Path) -> list[Path]:
    """The files that may be the one which torchvision keeps as `target`."""
    usual = target.relative_to(data_dir)
    paths = [place / name for place in _places(dataset, data_dir) for name in (usual, usual.name)]
    return [path for path in dict.fromkeys(paths) if path.is_file()]


def _fetch(dataset: Dataset, data_dir: Path, target: Path, md5: str, urls: Sequence[str]) -> Path:
    """A file with this checksum. A download takes the name `target` only once it is verified."""
    copies = _copies(dataset, data_dir, target)
    for copy in copies:
        if check_integrity(copy, md5):
            return copy
    for leftover in target.parent.glob(f".{target.name}.*.tmp"):
        leftover.unlink()
    causes = []
    for url in urls:
        try:
            _download(url, target, md5)
            return target
        except RuntimeError:
            causes.append(f"{url}: it arrived truncated or altered")
        except (OSError, HTTPException) as error:
            causes.append(f"{url}: {error}")
    unusable = f"{copies[0]} is truncated or is another file. " if copies else ""
    raise Refusal(
        f"{unusable}Could not download {target.name} ({'; '.join(causes)}).\n"
        f"Try again on a machine with internet access, or save the file as {target}. "
        f"Then run: {command(data_dir, dataset)}"
    )


def _download(url: str, target: Path, md5: str) -> None:
    before = socket.getdefaulttimeout()
    socket.setdefaulttimeout(TIMEOUT_SECONDS)
    try:
        with atomic(target) as temporary:
            download_url(url, temporary.parent, temporary.name, md5)
    finally:
        socket.setdefaulttimeout(before)
