"""Counts of kernel launches and syncs, and host memory. A network's width changes no count."""

import subprocess
import sys
from collections import Counter

import pytest
import torch
from attacks.broken_defences import DEFENCES, Defended
from helpers import ROOT, tiny
from torch import nn

from robustgap import models
from robustgap.config.parsing import built_in_measures
from robustgap.config.recipe import Attack
from robustgap.data.images import Images
from robustgap.measures import gradients
from robustgap.measures.auditor import Auditor
from robustgap.measures.probe import Probe
from robustgap.measures.runner import compute
from robustgap.models.memory_format import set_memory_format
from robustgap.training.step import Step


def resnet():
    torch.manual_seed(0)
    model = models.with_normalization(models.resnet(18, 4), [0.5] * 3, [0.25] * 3).cuda()
    set_memory_format(model, channels_last=True)
    return model


def counted(counts, work):
    before = Counter(counts)
    work()
    return counts - before


@pytest.mark.parametrize("method, most", [("at", 393), ("trades", 730)])
def test_the_launches_of_a_step_with_one_attack_step(tmp_path, counts, method, most):
    recipe = tiny(tmp_path, f"method={method}", "steps=1")[0].recipe
    x, y = torch.rand(4, 3, 32, 32).cuda(), torch.arange(4).cuda()
    step = Step(resnet(), recipe, "bf16", x)
    step(x, y, 0.1)
    found = counted(counts, lambda: step(x, y, 0.1))
    assert 200 < found["ops"] <= most and found["syncs"] == 0
    assert 20 < counted(counts, step.frozen.refresh)["ops"] <= 60


def waits(counts, name, examples=16):
    model, x = resnet().eval(), torch.rand(examples, 3, 16, 16).cuda()
    images = Images(x, model(x).argmax(1))
    probe = Probe(model, images, images, Attack.of(8 / 255, 1))
    results = {}
    found = counted(counts, lambda: results.update(compute(probe, {name: MEASURES[name]})))
    assert results[name][name].value > 0 and not results[name][name].flags
    return found["syncs"]


MEASURES = built_in_measures("kim2023")


@pytest.mark.slow
@pytest.mark.parametrize(
    "name, most", [("pacbayes_flat", 200), ("pacbayes_mag_flat", 200), ("average_flat", 40)]
)
def test_the_waits_of_a_flatness_measure_on_one_batch(counts, name, most):
    assert 10 <= waits(counts, name) <= most


def test_w_grad_norm_waits_once_a_batch(counts, monkeypatch):
    monkeypatch.setattr(gradients, "VMAP_MAX_PARAMETERS", 0)
    assert waits(counts, "w_grad_norm", 12) == waits(counts, "w_grad_norm", 3)


MEMORY = """
import dataclasses, re, torch
from robustgap import devices, models
from robustgap.config.parsing import built_in_measures
from robustgap.config.recipe import Attack
from robustgap.data.images import Images
from robustgap.measures.probe import Probe
from robustgap.measures.runner import compute

def memory(key):
    return 1024 * int(re.search(key + r":\\s*(\\d+)", open("/proc/self/status").read())[1])

devices.keep_freed_memory()
x, measures = torch.rand(2, 3, 4, 4), built_in_measures("kim2023")
model = models.wide_resnet(34, 10).eval()
images, before = Images(x, model(x).argmax(1)), memory("VmRSS")
probe = Probe(model, images, images, Attack.of(8 / 255, 1), init=model.state_dict())
# Three draws of noise are already too large to be kept, like the usual ten.
cheaper = {"pacbayes_mag_flat": {"highest": 2e-5, "draws": 3}, "average_flat": {"draws": 1}}
chosen = {
    name: dataclasses.replace(measures[name], params=measures[name].params | cheaper.get(name, {}))
    for name in ("average_ce_pgd", "path_norm", *cheaper, "estimated_inv_sharpness", "w_grad_norm")
}
assert not any(isinstance(result, Exception) for _, result in compute(probe, chosen))
print(memory("VmHWM") - before)
"""


@pytest.mark.slow
def test_measuring_a_wrn_34_10_takes_at_most_1_gb_on_top_of_the_model():
    # On the CPU, where the copies that a GPU would hold count too. Tiny images hide activations.
    peak = subprocess.check_output([sys.executable, "-c", MEMORY], cwd=ROOT, text=True)
    assert 2e8 < int(peak) <= 1e9


@pytest.mark.slow
@pytest.mark.parametrize("defence", [None, "rounded input"])
def test_an_audit_waits_only_every_few_steps(counts, defence):
    torch.manual_seed(0)
    net = nn.Sequential(nn.Flatten(), nn.Sequential(nn.Linear(16, 8), nn.Tanh(), nn.Linear(8, 3)))
    model, x = Defended(DEFENCES[defence], *net) if defence else net, torch.randn(24, 1, 4, 4)
    net[1][0].weight.data *= 10
    test, effort = (x.sigmoid(), net(x.sigmoid()).argmax(1)), "quick" if defence else "standard"
    probe = Probe(model, *[Images(*test, "cuda")] * 2, Attack.of(0.03), for_audit=True)
    auditor, calls, chunks = Auditor(probe, effort), [], []
    auditor.check()
    auditor.report = calls.append  # before each call of the model
    found = counted(counts, lambda: chunks.append(auditor.attack("test", slice(0, 24))))
    assert found["syncs"] < (2 if defence else 0.5) * len(calls)
    assert bool(auditor.flags) == bool(defence)
    assert 0 < chunks[0].robust.sum() <= chunks[0].pgd.sum() - 3 * bool(defence)
    assert chunks[0].robust.sum() < 24
