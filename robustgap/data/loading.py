"""The images of one run, split and placed on its device."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from robustgap.config.recipe import Dataset, ExtraData
from robustgap.data.availability import missing
from robustgap.data.images import Images
from robustgap.data.opening import crop_of, open_extra, open_source
from robustgap.data.sources import Source, centre, spans
from robustgap.data.splitting import split
from robustgap.errors import Refusal


@dataclass(frozen=True)
class Data:
    train: Images
    val: Images  # may be empty
    test: Images
    extra: Images | None
    classes: int
    mean: tuple[float, ...]
    std: tuple[float, ...]
    digest: str  # of the whole source, whatever the split
    extra_digest: str | None


def load(dataset: Dataset, extra: ExtraData | None, data_dir: Path, device: torch.device) -> Data:
    """Never downloads: what is missing is refused, with the command that fetches it."""
    if messages := missing(dataset, extra, data_dir):
        raise Refusal("\n".join(messages))
    source = open_source(dataset, data_dir)
    rows = split(dataset, source)
    more = open_extra(dataset, source, extra, data_dir) if extra else None
    mean, std = _normalisation(dataset, source.x["train"], rows.train)

    def place(source: Source, part: str, rows: np.ndarray) -> Images:
        return Images(source.x[part], source.y[part], device, rows=rows, crop=crop_of(dataset))

    return Data(
        train=place(source, "train", rows.train),
        val=place(source, "train", rows.val),
        test=place(source, "test", rows.test),
        extra=place(more[0], "extra", more[1]) if more else None,
        classes=source.classes,
        mean=mean,
        std=std,
        digest=source.digest,
        extra_digest=more[0].digest if more else None,
    )


def _normalisation(
    dataset: Dataset, x: np.ndarray, rows: np.ndarray
) -> tuple[tuple[float, ...], tuple[float, ...]]:
    mean, std = dataset.mean, dataset.std
    if mean is None or std is None:
        crop = crop_of(dataset)
        found_mean, found_std = _moments(x[centre(x.shape, crop)] if crop else x, rows)
        mean, std = found_mean if mean is None else mean, found_std if std is None else std
    for key, values in (("mean", mean), ("std", std)):
        if len(values) != x.shape[1]:
            raise Refusal(
                f"dataset.{key} has {len(values)} values, but the images have {x.shape[1]} "
                "channels. Give one for each, or null to compute them."
            )
    return tuple(mean), tuple(std)


def _moments(x: np.ndarray, rows: np.ndarray) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Each channel's mean and deviation, computed on the host so that every device agrees."""
    total, squares = np.zeros((2, x.shape[1]))
    for span in spans(len(rows), x.shape[1:]):
        chunk = x[rows[span]].astype(np.float64)
        total += chunk.sum((0, 2, 3))
        squares += np.einsum("nchw,nchw->c", chunk, chunk)
    count, scale = len(rows) * x[0, 0].size, 255 if x.dtype == np.uint8 else 1
    mean = total / count
    std = np.sqrt(np.maximum(squares / count - mean**2, 0)) / scale
    # A constant channel is only shifted.
    return tuple((mean / scale).tolist()), tuple(np.where(std < 1e-6, 1.0, std).tolist())
