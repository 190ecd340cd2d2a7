"""The gap under AutoAttack (Croce and Hein 2020), as in appendix A.4 of Kim et al."""

import torch

from robustgap.config import checks
from robustgap.errors import Refusal
from robustgap.measures.error_rates import gap, percent
from robustgap.measures.numerics import Undefined, wrong
from robustgap.measures.probe import Probe
from robustgap.store.values import Value, Values

COLUMNS = "train_autoattack_error", "test_autoattack_error", "gap_autoattack"


def gap_autoattack(probe: Probe, examples: int | None = None) -> Values:
    """On the first `examples` of each shuffled split; by default, `few_examples`."""
    count = checks.optional_whole("examples", examples) or probe.sampling.few_examples
    try:
        train, test = _error(probe, "train", count), _error(probe, "test", count)
    except Undefined as reason:
        return dict.fromkeys(COLUMNS, Value.absent(str(reason)))
    return dict(zip(COLUMNS, (train, test, gap(train, test)), strict=True))


def _error(probe: Probe, split: str, count: int) -> Value:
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
