"""From the tensors, datasets and loaders that `evaluate` accepts to `Images`."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils import data

from robustgap.data.images import Images
from robustgap.data.spellings import canonical_labels, canonical_stream
from robustgap.errors import Refusal


def as_images(source: Any, name: str, device: str | torch.device) -> Images:
    if isinstance(source, Images):
        return source
    with torch.random.fork_rng([]):  # a loader draws from the caller's generator
        torch.default_generator.manual_seed(0)
        batches = [_arrays(batch, name) for batch in _batches(source, name)]
    if not batches:
        raise Refusal(f"{name} holds no images.")
    if len({x.shape[1:] for x, _ in batches}) > 1:
        raise Refusal(f"The images of {name} differ in size. Resize them to one.")
    images = [x for x, _ in batches]
    y = canonical_labels(np.concatenate([y for _, y in batches]), name)
    shape = (sum(map(len, images)), *images[0].shape[1:])

    def chunks() -> Iterator[np.ndarray]:
        return (x[start : start + 1024] for x in images for start in range(0, len(x), 1024))

    stream = canonical_stream(chunks, shape, y, name)
    return Images(torch.from_numpy(np.concatenate(list(stream.chunks()))), y, device)


def _batches(source: Any, name: str) -> Iterable[Any]:
    if isinstance(source, data.DataLoader):
        return _in_order(source)
    if isinstance(source, tuple | list) and len(source) == 2 and hasattr(source[0], "shape"):
        return [source]
    if isinstance(source, data.Dataset | list):
        return _collated(source, name)
    raise Refusal(
        f"{name} is a {type(source).__name__}. Give (images, labels), a dataset or a loader."
    )


def _collated(dataset: Any, name: str) -> Iterator[Any]:
    def collate(items: list[Any]) -> Any:
        try:
            return data.default_collate(items)
        except (TypeError, RuntimeError) as error:
            raise Refusal(
                f"The items of {name} cannot be batched ({error}). Give the dataset a transform "
                "that makes tensors of one size, such as ToTensor()."
            ) from None

    return iter(data.DataLoader(dataset, 256, collate_fn=collate))


def _in_order(loader: data.DataLoader) -> data.DataLoader:
    """A training loader without its shuffling and `drop_last`, which would change the values."""
    sampler = loader.sampler
    whole = type(sampler) is data.SequentialSampler or (
        type(sampler) is data.RandomSampler
        and not sampler.replacement
        and len(sampler) == len(sampler.data_source)
    )
    if not whole or loader.batch_size is None:
        return loader
    return data.DataLoader(
        loader.dataset,
        loader.batch_size,
        collate_fn=loader.collate_fn,
        num_workers=loader.num_workers,
    )


def _arrays(batch: Any, name: str) -> tuple[np.ndarray, np.ndarray]:
    if not isinstance(batch, tuple | list) or len(batch) < 2:
        raise Refusal(f"{name} yields a {type(batch).__name__}. It must yield (images, labels).")

    def array(part: Any) -> np.ndarray:
        if isinstance(part, Tensor):
            part = part.detach().cpu()
            part = (part.float() if part.dtype == torch.bfloat16 else part).numpy()
        return np.atleast_1d(part)

    return array(batch[0]), array(batch[1])
