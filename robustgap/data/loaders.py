"""Reading the tensors, datasets and loaders that `evaluate` accepts into memory."""

import copy
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils import data

from robustgap.data.arrays import chunks_of
from robustgap.data.images import Images
from robustgap.data.validation import canonical_labels, canonical_stream, check_pixel_ranges
from robustgap.errors import Refusal, one_line
from robustgap.randomness import seeded

Batch = tuple[np.ndarray, np.ndarray]


def read_splits(train: Any, test: Any, val: Any = None, share: bool = False) -> list[Batch]:
    """The images and labels of each split that is given, checked and in the canonical form."""
    others = {"test": test} | ({} if val is None else {"val": val})
    for name, source in others.items():
        names = [_class_names(one) for one in (train, source)]
        if all(names) and names[0] != names[1]:
            raise Refusal(
                f"train and {name} number their classes differently: their `class_to_idx` are not "
                "equal. Give both the same class folders."
            )
    with seeded(0):  # a dataset or a loader would change the caller's random state
        splits = [_read(one, name, share) for name, one in ({"train": train} | others).items()]
    x_train = splits[0][0]
    for name, (x, _) in zip(others, splits[1:], strict=True):
        if x_train.shape[1:] != x.shape[1:]:
            raise Refusal(
                f"train has {x_train.shape[1:]} images, but {name} has {x.shape[1:]}. Resize them."
            )
        check_pixel_ranges(x_train, x)
    return splits


def read_test(test: Any) -> Batch:
    """An array that needs no conversion is not copied."""
    with seeded(0):
        return _read(test, "test", share=True)


def _class_names(source: Any) -> object:
    """torchvision's mapping of classes to labels, through any loaders and subsets."""
    while isinstance(source, data.DataLoader | data.Subset):
        source = source.dataset
    return getattr(source, "class_to_idx", None)


def _read(source: Any, name: str, share: bool) -> Batch:
    if isinstance(source, Images):  # such as `probe.train`
        source = source.batch(slice(None))
    if isinstance(source, tuple | list) and len(source) == 2 and hasattr(source[0], "shape"):
        batches = [_arrays(source, name)]
    else:
        try:
            batches = _read_twice(_loader(source, name), name)
        except Refusal:
            raise
        except Exception as error:  # anyone's dataset can raise anything
            raise Refusal(
                f"Reading {name} failed ({one_line(error)}). Each of its items must be an image "
                "tensor and a label. Give the dataset a transform that returns tensors of the same "
                "size, such as ToTensor()."
            ) from error
    if not batches:
        raise Refusal(f"{name} holds no images.")
    if len({x.shape[1:] for x, _ in batches}) > 1:
        raise Refusal(f"The images of {name} differ in size. Resize them to the same size.")
    images = [x for x, _ in batches]
    y = canonical_labels(np.concatenate([y for _, y in batches]), name)
    shape = (sum(map(len, images)), *images[0].shape[1:])
    stream, x = canonical_stream(lambda: chunks_of(*images), shape, y, name), images[0]
    is_plain = len(images) == 1 and x.flags.c_contiguous and x.flags.writeable
    if share and is_plain and np.may_share_memory(next(iter(stream.chunks())), x):
        return x.reshape(-1, *stream.shape), y
    return np.concatenate(list(stream.chunks())), y


def _read_twice(loader: data.DataLoader, name: str) -> list[Batch]:
    batches = [_arrays(batch, name) for batch in loader]
    first, second = _count_examples(batches), _count_examples(_arrays(b, name) for b in loader)
    if second and second != first:  # a stream that can be read only once cannot be compared
        raise Refusal(
            f"Reading {name} twice gave different examples, so it augments or samples them at "
            "random. That would change the errors and the gap. Give a dataset whose transform is "
            "not random, such as the one that you use for testing."
        )
    if isinstance(loader.dataset, data.IterableDataset):
        repeats = loader.num_workers > 1 and min(first.values(), default=0) > 1
    else:
        batched = () if loader.batch_sampler is None else loader.batch_sampler
        indices = [str(index) for batch in batched for index in batch]
        repeats = len(set(indices)) < len(indices)
    if repeats:
        raise Refusal(
            f"{name} yields the same examples several times, through its sampler or because each "
            "of its workers reads the complete stream. Give its dataset instead of the loader."
        )
    return batches


def _count_examples(batches: Iterable[Batch]) -> Counter[int]:
    pairs = (pair for x, y in batches for pair in zip(x, y, strict=False))
    return Counter(hash((image.tobytes(), label.tobytes())) for image, label in pairs)


def _loader(source: Any, name: str) -> data.DataLoader:
    if isinstance(source, data.DataLoader):
        return _for_evaluation(source)
    is_indexed = hasattr(source, "__getitem__") and hasattr(source, "__len__")
    is_container = isinstance(source, tuple | str | Mapping | Tensor | np.ndarray)
    if isinstance(source, data.Dataset) or (is_indexed and not is_container):
        return data.DataLoader(source, 256)
    raise Refusal(
        f"{name} is a {type(source).__name__}. Give (images, labels), a dataset or a loader."
    )


def _for_evaluation(loader: data.DataLoader) -> data.DataLoader:
    """The loader without `drop_last`, and without a sampler that shuffles, weights or shards."""
    dataset = loader.dataset
    options = {key: getattr(loader, key) for key in ("collate_fn", "num_workers", "worker_init_fn")}
    if loader.batch_size is None and loader.batch_sampler is not None:
        batches = _in_order(loader.batch_sampler, dataset)
        return data.DataLoader(dataset, batch_sampler=batches, **options)
    is_stream = isinstance(dataset, data.IterableDataset)
    sampler = None if is_stream else _in_order(loader.sampler, dataset)
    return data.DataLoader(dataset, loader.batch_size, sampler=sampler, **options)


def _in_order(sampler: Any, dataset: Any) -> Any:
    """For one of torch's samplers, one that gives each of its examples once."""
    if type(sampler) is data.BatchSampler:
        return data.BatchSampler(_in_order(sampler.sampler, dataset), sampler.batch_size, False)
    if type(sampler) is data.WeightedRandomSampler and len(sampler.weights) == len(dataset):
        return sampler.weights.nonzero().flatten().tolist()
    if type(sampler) is data.DistributedSampler:
        return range(len(dataset))
    if type(sampler) is data.RandomSampler:
        return range(len(sampler.data_source))
    with suppress(TypeError):  # some attributes cannot be copied
        # A copy, so that the caller's sampler keeps its generator's state and its place.
        return copy.deepcopy(sampler, {id(dataset): dataset})
    return sampler


def _arrays(batch: Any, name: str) -> Batch:
    if not isinstance(batch, tuple | list) or len(batch) < 2:
        raise Refusal(f"{name} yields a {type(batch).__name__}. It must yield (images, labels).")
    return _to_numpy(batch[0]), _to_numpy(batch[1])


def _to_numpy(part: Any) -> np.ndarray:
    if isinstance(part, Tensor):
        part = part.detach().cpu()
        part = (part.float() if part.dtype == torch.bfloat16 else part).numpy()
    return np.atleast_1d(part)
