"""What data is missing and how to get it. Quick, and free of torch, for use while planning."""

import re
import shlex
from dataclasses import dataclass
from pathlib import Path

from robustgap.config import checks
from robustgap.config.recipe import Dataset, ExtraData
from robustgap.data import prepared
from robustgap.errors import Refusal, suggest

CARMON_FILE = "ti_500K_pseudo_labeled.pickle"


@dataclass(frozen=True)
class Named:
    train_images: int
    test_images: int
    shape: tuple[int, int, int]  # as a model sees it
    files: str = ""  # what `prepare` downloads, below data_dir
    classes: int = 10


NAMED = {
    "cifar10": Named(50_000, 10_000, (3, 32, 32), "cifar-10-python.tar.gz"),
    "cifar100": Named(50_000, 10_000, (3, 32, 32), "cifar-100-python.tar.gz", 100),
    "mnist": Named(60_000, 10_000, (1, 28, 28), "MNIST/raw/{train,t10k}-*-ubyte.gz"),
    "fashion_mnist": Named(60_000, 10_000, (1, 28, 28), "FashionMNIST/raw/{train,t10k}-*-ubyte.gz"),
    "svhn": Named(73_257, 26_032, (3, 32, 32), "{train,test}_32x32.mat"),
    "reduced_imagenet": Named(50_000, 2_500, (3, 64, 64)),
    "digits": Named(1_152, 645, (1, 8, 8)),
}
OWN = ("npz", "folder")
EXTRA = ("carmon", "npz", "heldout")


def missing(dataset: Dataset, extra: ExtraData | None, data_dir: Path) -> list[str]:
    """One message for each thing that `load` would not find."""
    check_names(dataset, extra)
    messages = missing_own(dataset, extra)
    if dataset.name not in (*OWN, "digits") and not prepared.exists(data_dir, dataset.name):
        messages.insert(0, unprepared(dataset, data_dir))
    if extra and extra.name == "carmon" and not prepared.exists(data_dir, extra.name):
        messages.append(unprepared_carmon(dataset, extra, data_dir))
    return messages


def check_names(dataset: Dataset, extra: ExtraData | None) -> None:
    if dataset.name not in (known := (*NAMED, *OWN)):
        raise Refusal(f"There is no dataset '{dataset.name}'. {suggest(dataset.name, known)}")
    if extra and extra.name not in EXTRA:
        raise Refusal(f"There is no extra data '{extra.name}'. {suggest(extra.name, EXTRA)}")
    # SVHN has the shape and the number of classes of CIFAR-10, so no later check would notice.
    if extra and extra.name == "carmon" and dataset.name not in ("cifar10", *OWN):
        raise Refusal(
            f"extra_data=carmon has the classes of CIFAR-10, not those of {dataset.name}. "
            "Use extra_data=none, heldout or npz."
        )


def missing_own(dataset: Dataset, extra: ExtraData | None) -> list[str]:
    """The messages for a user's own files, which `prepare` cannot fetch."""
    messages = []
    for group, data in (("dataset", dataset), ("extra_data", extra)):
        if data is None or data.name not in OWN:
            continue
        kind, there = ("file", Path.is_file) if data.name == "npz" else ("folder", Path.is_dir)
        if not data.path:
            messages.append(f"{group}={data.name} needs {group}.path={kind.upper()}.")
        elif not there(path := checks.path(data.path)):
            arguments = f"{group}={data.name} {group}.path={kind.upper()}"
            if data is extra:
                arguments = f"{_arguments(dataset)} {arguments}"
            messages.append(
                f"There is no {kind} {path}. Put it there or correct {group}.path, "
                f"then check it with: python -m robustgap.prepare {arguments}"
            )
    return messages


def carmon_pickle(extra: ExtraData, data_dir: Path) -> Path:
    return checks.path(extra.path) if extra.path else data_dir.absolute() / CARMON_FILE


def command(data_dir: Path, *data: Dataset | ExtraData) -> str:
    """The command that prepares the data, ready to paste into a shell."""
    words = [*map(_arguments, data), _path("data_dir", data_dir)]
    return f"python -m robustgap.prepare {' '.join(words)}"


def unprepared_carmon(dataset: Dataset, extra: ExtraData, data_dir: Path) -> str:
    pickle = carmon_pickle(extra, data_dir)
    fetch = (
        f"Convert {pickle} with"
        if pickle.is_file()
        else f"Download {CARMON_FILE} by the link in the README of the GitHub repository "
        f"yaircarmon/semisup-adv, save it as {pickle}, and run"
    )
    return (
        f"{_absent('carmon', data_dir)} {fetch}: {command(data_dir, dataset, extra)}\n"
        "Or do without it: extra_data=none for a run, 'grid.extra_data=[none]' for a study."
    )


def unprepared(dataset: Dataset, data_dir: Path) -> str:
    files = NAMED[dataset.name].files
    how = (
        f"This downloads it, or uses {data_dir.absolute() / files} if that is there"
        if files
        else "This builds it from your ImageNet folder, with train/<wnid>/ and val/<wnid>/"
    )
    return f"{_absent(dataset.name, data_dir)} {how}: {command(data_dir, dataset)}"


def _absent(name: str, data_dir: Path) -> str:
    return f"{name} is not prepared: there is no {prepared.manifest_path(data_dir, name)}."


def _arguments(data: Dataset | ExtraData) -> str:
    group = "dataset" if isinstance(data, Dataset) else "extra_data"
    words = f"{group}={data.name}"
    if data.path:
        return f"{words} {_path(f'{group}.path', checks.path(data.path))}"
    return f"{words} dataset.path=FOLDER" if data.name == "reduced_imagenet" else words


def _path(key: str, path: Path) -> str:
    """An override that survives both the shell and Hydra's grammar."""
    text = str(path.absolute())
    if not re.fullmatch(r"[\w/.+-]+", text, re.ASCII):
        text = '"' + text.replace('"', r"\"") + '"'
    return shlex.quote(f"{key}={text}")
