"""What holds for every measure."""

import logging
import math
import multiprocessing
import os
import random
import signal

import numpy as np
import pytest
import torch
from measures.measuring import KNOWN, columns, linear, probe_of, take
from pytest import approx
from torch import nn

from robustgap.config.component import Component
from robustgap.config.measure_config import MeasureConfig, Sampling
from robustgap.config.parsing import built_in_measures
from robustgap.config.recipe import Attack
from robustgap.measures import Value
from robustgap.measures.runner import compute, run_measures
from robustgap.store import values


def cheap(measure):
    smaller = {"draws": 2, "points": 8, "tolerance": 0.3}
    return Component(measure.target, {k: smaller.get(k, v) for k, v in measure.params.items()})


ALL = {name: cheap(m) for name, m in built_in_measures("errors", "kim2023", "dispersion").items()}


def numbers(probe, measures=ALL):
    return {c: v.value for _, found in compute(probe, measures) for c, v in found.items()}


def own(*names):
    return {name: Component(f"measures.test_guarantees.{name}") for name in names}


def vandal(probe):
    for parameter in probe.model.train().parameters():
        parameter.data.zero_()
    for tensor in probe.logits(), *(probe.init or {}).values():
        tensor.zero_()
    raise ZeroDivisionError("after spoiling the model")


def lottery(probe):
    return torch.rand(len(probe.examples()))


def other_lotteries(probe):
    return {"numpy": np.random.rand(), "python": random.random()}


def several(probe):
    return {"one": 1, "none": math.nan, "own": Value(2.0, n=3), "scalar": torch.tensor(4.0)}


def matrix(probe):
    return probe.logits()


def test_there_are_27_and_the_basic_ones_share_their_settings():
    full, basic = built_in_measures("kim2023"), built_in_measures("basic")
    assert (len(full), sum(name.endswith("_pgd") for name in full), len(basic)) == (27, 9, 8)
    assert basic.items() <= full.items()


@pytest.mark.slow
def test_values_depend_on_neither_batch_size_nor_order(network, data):
    ten = [(x[:10], y[:10]) for x, y in data]

    def probe(size):
        return probe_of(network[0], *ten, examples=8, few=4, init=network[1], batch_size=size)

    expected = numbers(probe(10))
    assert all(map(math.isfinite, expected.values()))
    assert numbers(probe(10), dict(reversed(ALL.items()))) == expected
    for size in 1, 3:
        assert numbers(probe(size)) == approx(expected, rel=1e-3)


def test_errors_ignore_the_sample_size_and_the_seed_picks_the_sample(network, data):
    small, large = (probe_of(network[0], *data, examples=count) for count in (5, 500))
    assert columns(small, "errors") == columns(large, "errors")
    assert torch.allclose(small.logits(pgd=True), large.logits(pgd=True)[:5], atol=1e-4)
    other = probe_of(network[0], *data, examples=5, seed=1)
    assert take(other, "average_ce").value != take(small, "average_ce").value


def test_no_pass_takes_more_than_a_batch_and_the_attack_is_shared(data):
    sizes = []
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 10))
    model.register_forward_hook(lambda _, inputs, logits: sizes.append(len(logits)))
    probe = probe_of(model, *data, batch_size=6)
    numbers(probe, {"errors": ALL["errors"]})
    passes = len(sizes)
    numbers(probe, {name: ALL[name] for name in ("average_ce_pgd", "prob_margin_pgd")})
    assert len(sizes) == passes
    numbers(probe)
    assert max(sizes) == 6


def test_bfloat16_finds_directions_only(network, data):
    exact, low = (probe_of(network[0], *data, precision=p) for p in ("fp32", "bf16"))
    for name in "average_ce", "x_grad_norm", "estimated_sharpness":
        assert take(low, name) == take(exact, name)
    x = low.examples(pgd=True).batch(slice(None))[0]
    assert torch.equal(low.logits(pgd=True), network[0](x))
    assert not torch.equal(low.logits(pgd=True), exact.logits(pgd=True))
    for name in "average_ce_pgd", "local_lip":
        assert take(low, name).value == approx(take(exact, name).value, rel=0.1)


def test_the_callers_autocast_cannot_hide_a_change_of_weights(network, data):
    names = {name: ALL[name] for name in ("estimated_sharpness", "average_flat", "pacbayes_flat")}
    expected = numbers(probe_of(network[0], *data), names)
    with torch.autocast("cpu", torch.bfloat16):
        assert numbers(probe_of(network[0], *data), names) == expected


def test_zero_gradients_are_flagged_and_warned_of(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("robustgap"), "propagate", True)
    model = linear(torch.tensor([[1e4], [-1e4]]), torch.tensor([-5e3, 5e3]))
    x = torch.tensor([0.51, 0.5001]).view(2, 1, 1, 1)
    probe = probe_of(model, (x, torch.tensor([0, 0])), eps=8 / 255, built_in=True)
    found = columns(probe, "errors")
    assert "exactly 0 on 50% of the examples" in caplog.text
    for value in found["test_robust_error"], take(probe, "x_grad_norm"):
        assert (value.flags, value.details) == (("zero_gradients",), {"zero_gradient_share": 0.5})
    assert found["gap"].flags == ("zero_gradients",)
    stuck = probe_of(model, (x[:1], torch.tensor([0])))
    assert "no direction" in take(stuck, "estimated_sharpness").reason
    assert "changed no prediction" in take(stuck, "boundary_thickness").reason


def test_a_diverged_model_has_reasons_and_no_numbers(data):
    model = linear(torch.full((10, 64), math.nan))
    probe = probe_of(model, *data, init=model.state_dict())
    for _, found in compute(probe, {**ALL, "autoattack": KNOWN["gap_autoattack"]}):
        assert all(math.isnan(value.value) and value.reason for value in found.values()), found


def test_a_measure_that_spoils_the_model_and_raises_costs_no_other(network, data):
    after = {name: ALL[name] for name in ("average_ce", "path_norm", "euclid_init_norm")}
    after |= own("lottery", "other_lotteries")
    expected = dict(compute(probe_of(network[0], *data, init=network[1]), after))
    torch.rand(1), np.random.rand(), random.random()
    results = dict(compute(probe_of(network[0], *data, init=network[1]), own("vandal") | after))
    assert isinstance(results.pop("vandal"), ZeroDivisionError)
    assert results == expected


def test_what_a_users_measure_may_return(network, data):
    results = dict(compute(probe_of(network[0], *data), own("several", "lottery", "matrix")))
    assert results["several"].pop("none").reason == "the measure returned NaN"
    assert results["several"] == {"one": Value(1), "own": Value(2, n=3), "scalar": Value(4)}
    assert results["lottery"]["lottery"].stderr == approx((12 * 32) ** -0.5, rel=0.3)
    assert "Tensor of shape (32, 10)" in str(results["matrix"])


def test_only_what_is_missing_changed_or_failed_is_computed(network, data, tmp_path):
    def run(measures, make=lambda: probe_of(network[0], *data)):
        return run_measures(MeasureConfig(measures, Attack.of(0.1)), make, tmp_path)

    first = {name: KNOWN[name] for name in ("euclid_init_norm", "inverse_margin")}
    for _ in range(2):
        with pytest.raises(RuntimeError, match="vandal failed: ZeroDivisionError"):
            run(own("vandal") | first)
    assert run(first, make=lambda: pytest.fail("no probe is needed")) == 0
    changed = Component(KNOWN["inverse_margin"].target, {"percentile": 50})
    assert run(first | {"inverse_margin": changed}) == 1
    stored = values.load_all(tmp_path, MeasureConfig(first, Attack.of(0.1)))
    assert stored["euclid_init_norm"].reason == "no initial weights were given"
    assert stored["inverse_margin"] == take(probe_of(network[0], *data), "inverse_margin")


def five():
    names = "average_ce", "prob_margin", "x_grad_norm", "path_norm"
    measures = [(name, KNOWN[name]) for name in names]
    measures.insert(2, *own("fatal").items())
    return MeasureConfig(dict(measures), Attack.of(0.1), Sampling(32, 16))


def fatal(probe):
    if os.environ.get("DIE"):
        os.kill(os.getpid(), signal.SIGKILL)
    return 1.0


def job(folder):
    data = torch.ones(2, 1, 1, 2), torch.tensor([0, 1])
    return run_measures(five(), lambda: probe_of(linear(torch.eye(2)), data), folder)


def test_a_job_killed_after_two_of_five_computes_three(tmp_path, monkeypatch):
    killed = multiprocessing.get_context("fork").Process(target=job, args=[tmp_path])
    with monkeypatch.context() as patch:
        patch.setenv("DIE", "1")
        killed.start()
    killed.join()
    assert killed.exitcode == -signal.SIGKILL
    assert values.missing(tmp_path, five()) == ["fatal", "x_grad_norm", "path_norm"]
    assert job(tmp_path) == 3
