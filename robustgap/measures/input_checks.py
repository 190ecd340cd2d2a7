"""Signs that a model, its data and its initial weights do not belong together.

None of them is proof, so each gives a warning and a flag, and the measures are still computed.
"""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor, nn

from robustgap.data.images import Images
from robustgap.formatting import join_words
from robustgap.measures.model_copies import unwrapped_key
from robustgap.measures.numerics import wrong
from robustgap.measures.probe import Probe

SAMPLE = 1000  # the number of images behind an accuracy or a pixel statistic
SAME_INIT = (
    "the initial weights are equal to the trained ones. state_dict() does not copy, so keep "
    "copy.deepcopy(model.state_dict()) from before training"
)


def check_inputs(probe: Probe) -> None:
    """Add a note and a flag to the probe for each problem."""
    with probe.seeded("input checks"), torch.no_grad():
        for check in _repeats, _classes, _pixels, _chance:
            for flag, note in check(probe):
                probe.warn(flag, note)


def is_same_as_init(model: nn.Module, init: Mapping[str, object] | None) -> bool:
    initial = {unwrapped_key(key): value for key, value in (init or {}).items()}
    pairs = ((p, initial.get(unwrapped_key(name))) for name, p in model.named_parameters())
    equal = [
        torch.equal(p.detach().to(start), start) for p, start in pairs if isinstance(start, Tensor)
    ]
    return bool(equal) and all(equal)


def _repeats(probe: Probe) -> Iterator[tuple[str, str]]:
    """Real data sets have a few duplicates, so these warnings need a tenth of the images."""

    def hashes(images: Images) -> list[int]:
        batches = (x.cpu().numpy() for x, _ in images.batches(probe.batch_size))
        return [hash(image.tobytes()) for batch in batches for image in batch]

    train, test = hashes(probe.train), hashes(probe.test)
    for split, found in ("training", train), ("test", test):
        if len(set(found)) <= 0.9 * len(found):
            yield (
                "repeated_examples",
                (
                    f"Only {len(set(found)):,} of the {len(found):,} {split} images are different, "
                    "so the standard errors are too small. Give each image once."
                ),
            )
    if (shared := len(set(test) & set(train))) >= 0.1 * len(set(test)):
        yield (
            "test_in_train",
            (
                f"{shared:,} of the {len(test):,} test images are also training images, so the "
                "gap is too small. Give test images that the model was not trained on."
            ),
        )


def _classes(probe: Probe) -> Iterator[tuple[str, str]]:
    train, test = (
        one.y.cpu().bincount(minlength=probe.classes) for one in (probe.train, probe.test)
    )
    for split, counts, other in ("test", test, train), ("training", train, test):
        # The chance that all of a class's images fall into the other split, if both are alike.
        luck = (other.sum() / (other.sum() + counts.sum())) ** other
        absent = ((counts == 0) & (luck * (other > 0).sum() < 1e-3)).nonzero().flatten().tolist()
        if absent:
            yield (
                "classes_differ",
                (
                    f"The {split} images have no class {join_words(map(str, absent), 4)}, "
                    "which is common in the other split. Check that both number their classes "
                    "in the same way."
                ),
            )


def _pixels(probe: Probe) -> Iterator[tuple[str, str]]:
    def moments(x: Tensor, _: Tensor) -> Tensor:
        return torch.cat([x.mean((2, 3)), x.std((2, 3), correction=0)], 1)

    train, test = (probe.map(moments, one.sample(SAMPLE, 0)) for one in (probe.train, probe.test))
    if min(len(train), len(test)) >= 10:
        noise = (train.var(0) / len(train) + test.var(0) / len(test)).sqrt()
        size = train[:, train.shape[1] // 2 :].mean()  # the typical deviation within an image
        if ((train.mean(0) - test.mean(0)).abs() > 5 * noise + size / 5).any():
            yield (
                "pixels_differ",
                (
                    "The training and the test images differ clearly in their mean or contrast. "
                    "Check that both were scaled, and their channels ordered, in the same way."
                ),
            )


def _chance(probe: Probe) -> Iterator[tuple[str, str]]:
    for split, images in ("test", probe.test), ("training", probe.train):
        images = images.sample(SAMPLE, 0)
        accuracy = 1 - float(
            probe.map(lambda x, y: wrong(probe.model(x), y), images).float().mean()
        )
        chance = float(images.y.bincount().max()) / len(images)
        margin = min(0.03 + (chance * (1 - chance) / len(images)) ** 0.5, (1 - chance) / 2)
        if accuracy < chance + margin:
            yield (
                "chance",
                (
                    f"The clean {split} accuracy is {accuracy:.1%}, and always predicting the most "
                    f"common class would give {chance:.1%}, so the model is at chance. Check the "
                    "weights, the normalisation and the order of the classes."
                ),
            )
            return
