"""The errors and the robust generalization gap, in percent, on whole splits."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from robustgap.config.schema import PositiveInt, validated
from robustgap.data.images import Images
from robustgap.errors import Refusal
from robustgap.measures import numerics
from robustgap.measures.numerics import Undefined, mean, wrong
from robustgap.measures.probe import Probe
from robustgap.store.values import Value, Values

COLUMNS = (
    "train_error",
    "test_error",
    "train_robust_error",
    "test_robust_error",
    "test_robust_acc",
    "gap",
)
CLEAN_COLUMNS = "train_error", "test_error", "clean_gap"


def errors(probe: Probe) -> Values:
    try:
        train, train_robust = _errors(probe, "train")
        test, test_robust = _errors(probe, "test")
    except Undefined as reason:
        return dict.fromkeys(COLUMNS, Value.absent(str(reason)))
    accuracy = replace(test_robust, value=100 - test_robust.value)
    values = train, test, train_robust, test_robust, accuracy, gap(train_robust, test_robust)
    return dict(zip(COLUMNS, values, strict=True))


def clean_errors(probe: Probe) -> Values:
    """The errors with no attack, for data that is attacked already."""
    try:
        train, test = _clean_error(probe, probe.train), _clean_error(probe, probe.test)
    except Undefined as reason:
        return dict.fromkeys(CLEAN_COLUMNS, Value.absent(str(reason)))
    return dict(zip(CLEAN_COLUMNS, (train, test, gap(train, test)), strict=True))


def percent(mistakes: Tensor) -> Value:
    return mean(100 * mistakes.double())


def gap(train: Value, test: Value) -> Value:
    """The difference of two independent means. Its `n` is that of the test split."""
    stderr = None
    if train.stderr is not None and test.stderr is not None:
        stderr = math.hypot(train.stderr, test.stderr)
    flags = tuple(dict.fromkeys(train.flags + test.flags))
    return Value(test.value - train.value, stderr, test.n, flags=flags)


def _clean_error(probe: Probe, images: Images) -> Value:
    return percent(probe.map(lambda x, y: wrong(probe.forward(x), y), images))


def _errors(probe: Probe, split: str) -> tuple[Value, Value]:
    images, order = getattr(probe, split), probe.order(split)
    clean, robust = _clean_error(probe, images), []
    if split == "train":  # the `_pgd` measures share this part of the attack
        robust.append(wrong(probe.logits(pgd=True), probe.examples().y))
        order = order[probe.sampling.examples :]
    for index in probe.split(order):
        robust.append(wrong(probe.forward(probe.adversarial(split, index)), images.y[index]))
    norms = probe.map(
        lambda x, y: numerics.input_gradient_norms(probe.networks.quick, x, y), images
    )
    return clean, numerics.flag_zero_gradients(percent(torch.cat(robust)), norms)


AUTOATTACK_COLUMNS = "train_autoattack_error", "test_autoattack_error", "gap_autoattack"


@validated
def gap_autoattack(probe: Probe, examples: PositiveInt | None = None) -> Values:
    """On the first `examples` of each shuffled split; by default, `few_examples`."""
    count = examples or probe.sampling.few_examples
    try:
        train, test = (
            _autoattack_error(probe, "train", count),
            _autoattack_error(probe, "test", count),
        )
    except Undefined as reason:
        return dict.fromkeys(AUTOATTACK_COLUMNS, Value.absent(str(reason)))
    return dict(zip(AUTOATTACK_COLUMNS, (train, test, gap(train, test)), strict=True))


def _autoattack_error(probe: Probe, split: str, count: int) -> Value:
    try:
        from pyautoattack import AutoAttack
    except ImportError:
        raise Refusal(
            "gap_autoattack needs the pyautoattack package: pip install 'robustgap[autoattack]'."
        ) from None
    if probe.classes < 10:
        raise Undefined(f"AutoAttack needs 10 classes or more, and the model has {probe.classes}")
    images = getattr(probe, split).take(probe.order(split)[:count])
    probe.map(lambda x, _: probe.forward(x), images)  # NaN logits would pass for predictions
    adversary = AutoAttack(
        probe.model,
        device=probe.device,
        eps=probe.attack.eps,
        norm="Linf" if probe.attack.norm == "linf" else "L2",
        seed=probe.generator("autoattack", split).initial_seed() % 2**31,
    )
    x, y = images.batch(slice(None))
    if probe.attack.eps > 0:
        x = adversary.run_standard_evaluation(x, y, batch_size=probe.batch_size)[0]
    logits = torch.cat([probe.forward(part) for part in probe.split(x)])
    return percent(wrong(logits, y))
