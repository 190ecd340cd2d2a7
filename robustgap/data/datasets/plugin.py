"""A data set that a user's function returns."""

import inspect
from pathlib import Path
from typing import Any

from robustgap.config import Dataset
from robustgap.data.arrays import ImageStream, Streams
from robustgap.data.validation import canonical_stream, check_classes
from robustgap.errors import Refusal, one_line


def read(dataset: Dataset, _data_dir: Path) -> Streams:
    from robustgap.data.loaders import read_splits  # imports torch
    from robustgap.randomness import seeded

    assert dataset.function is not None
    function, target = dataset.function.load(), dataset.function.target
    takes_path = "path" in inspect.signature(function).parameters
    if dataset.path and not takes_path:
        raise Refusal(
            f"{target} has no argument `path`, so it does not read dataset.path. Remove it."
        )
    try:
        with seeded(0):  # or a random split would differ from one process to the next
            train, test = function(**{"path": Path(dataset.path)} if dataset.path else {})
    except Exception as error:  # anyone's code can raise anything
        raise Refusal(
            f"{target} did not return a training and a test set ({one_line(error)}). Each must be "
            "a pair (images, labels) or a torch dataset."
        ) from error

    def stream(images: Any) -> ImageStream:
        shape = len(images), *images.shape
        return canonical_stream(
            lambda: (x.numpy() for x, _ in images.batches(1024)), shape, images.y.numpy(), target
        )

    train, test = map(stream, read_splits(train, test, "cpu"))
    check_classes(train.y, test.y, target)
    return {"train": train, "test": test}
