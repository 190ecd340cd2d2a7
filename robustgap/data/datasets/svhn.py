"""Street View House Numbers (Netzer et al. 2011)."""

from pathlib import Path

from robustgap.config import Dataset
from robustgap.data import download
from robustgap.data.arrays import ImageStream, Streams
from robustgap.data.datasets import DatasetInfo, Sizes


def read(dataset: Dataset, data_dir: Path) -> Streams:
    from torchvision.datasets import SVHN

    streams = {}
    for split in ("train", "test"):
        url, name, md5 = SVHN.split_list[split]
        part = SVHN(download.fetch(dataset, data_dir, data_dir / name, md5, [url]).parent, split)
        streams[split] = ImageStream.of(part.data, part.labels)
    return streams


SIZES = Sizes(73_257, 0, 26_032, (3, 32, 32), 10)
DATASETS = {"svhn": DatasetInfo(read, SIZES, download.source("{train,test}_32x32.mat"))}
