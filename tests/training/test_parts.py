import copy
import dataclasses
import math
from functools import partial

import pytest
import torch
from helpers import tiny
from safetensors.torch import load_file, save_file
from torch import nn

from robustgap import training
from robustgap.data.images import Images
from robustgap.errors import Refusal
from robustgap.store.nested_state import pack, unpack
from robustgap.training.batches import epoch_batches
from robustgap.training.optimizers import WeightUpdate
from robustgap.training.schedules import create_schedule


@pytest.mark.parametrize("images, size", [(10, 4), (9, 4), (3, 8), (7, 3)])
def test_batches_cover_the_data_and_extra_data_fills_half(tmp_path, images, size):
    recipe = dataclasses.replace(tiny(tmp_path)[0].recipe, batch_size=size, aug=None)
    train = Images(torch.zeros(images, 1, 2, 2), torch.arange(images))
    extra = Images(torch.ones(2, 1, 2, 2), torch.tensor([100, 101]))
    plain = [y for _, y, _ in epoch_batches(train, None, recipe, 1)]
    mixed = list(epoch_batches(train, extra, recipe, 1))
    assert len(plain) == len(mixed) == math.ceil(images / size)
    assert set(torch.cat(plain).tolist()) == set(range(images))
    for x, y, indices in mixed:
        assert torch.equal(indices, torch.where(y >= 100, y - 100 + images, y))
        assert torch.equal(x[:, 0, 0, 0] == 1, y >= 100)
        assert (y >= 100).sum() == len(y) // 2
    assert not torch.equal(plain[0], next(epoch_batches(train, None, recipe, 2))[1])


@pytest.mark.parametrize("share, expected", [(0.7, 7), (0.25, 2), (0.9, 9)])
def test_extra_data_fills_its_share_of_a_batch(tmp_path, share, expected):
    args = "extra_data=heldout", f"extra_data.share={share}", "batch_size=10", "aug=none"
    train = Images(torch.zeros(40, 1, 2, 2), torch.zeros(40, dtype=torch.long))
    extra = Images(torch.ones(5, 1, 2, 2), torch.ones(5, dtype=torch.long))
    batches = epoch_batches(train, extra, tiny(tmp_path, *args)[0].recipe, 1)
    assert [(len(y), int(y.sum())) for _, y, _ in batches] == [(10, expected)] * 4


@pytest.mark.parametrize(
    "args, expected",
    [
        ((), {0: 1, 0.499: 1, 0.5: 0.1, 0.749: 0.1, 0.75: 0.01, 0.999: 0.01}),
        (("epochs=1",), {0.9: 1}),
        (("schedule.warmup=0.1",), {0: 0, 0.05: 0.5, 0.1: 1, 0.5: 0.1}),
        (("schedule=constant", "schedule.warmup=0.2"), {0.05: 0.25, 0.2: 1, 0.99: 1}),
        (("schedule=cosine",), {0: 1, 1 / 3: 0.75, 0.5: 0.5, 1: 0}),
        (("schedule=cosine", "schedule.warmup=0.2"), {0.1: 0.5, 0.2: 1, 0.6: 0.5, 1: 0}),
        (("schedule=one_cycle",), {0: 0, 0.1: 0.25, 0.4: 1, 0.7: 0.5, 1: 0}),
    ],
)
def test_schedules_have_their_closed_forms(tmp_path, args, expected):
    schedule = create_schedule(tiny(tmp_path, "epochs=200", "lr=0.3", *args)[0].recipe)
    assert {at: schedule(at) / 0.3 for at in expected} == pytest.approx(expected)


@pytest.mark.parametrize(
    "args, reference",
    [
        ((), partial(torch.optim.SGD, momentum=0.9)),
        (("optimizer.nesterov=true",), partial(torch.optim.SGD, momentum=0.9, nesterov=True)),
        (("optimizer=adam",), torch.optim.Adam),
        (("optimizer=adamw",), torch.optim.AdamW),
    ],
)
@pytest.mark.parametrize("clip, decay_norms", [("null", True), (0.5, False)])
def test_optimizers_follow_those_of_torch(tmp_path, args, reference, clip, decay_norms):
    torch.manual_seed(0)
    ours = nn.Sequential(nn.Linear(3, 4), nn.LayerNorm(4), nn.Linear(4, 2)).double()
    theirs = copy.deepcopy(ours)
    args += f"optimizer.clip={clip}", f"optimizer.decay_norms={decay_norms}"
    update = WeightUpdate(ours, tiny(tmp_path, *args, "optimizer.weight_decay=0.1")[0].recipe)
    optimizer = reference(
        {"params": p, "weight_decay": 0.1 * (decay_norms or name in ("0.weight", "2.weight"))}
        for name, p in theirs.named_parameters()
    )
    for lr in 0.0, 0.1, 0.1, 0.01:
        gradients = [torch.randn_like(p) for p in ours.parameters()]
        norm = torch.cat([g.flatten() for g in gradients]).norm()
        for a, b, g in zip(ours.parameters(), theirs.parameters(), gradients, strict=True):
            a.grad, b.grad = g.clone(), g * (1 if clip == "null" else min(1, clip / norm))
        for group in optimizer.param_groups:
            group["lr"] = lr
        update.step(lr)
        optimizer.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=1e-5, atol=1e-6)


def test_cutout_zeroes_one_square_of_half_the_side_anywhere():
    torch.manual_seed(0)
    holes = training.cutout(torch.ones(400, 2, 8, 10)) == 0
    assert torch.equal(holes[:, 0], holes[:, 1])
    corners = set()
    for hole in holes[:, 0]:
        top, left = hole.nonzero()[0].tolist()
        assert hole.sum() == 16 and hole[top : top + 4, left : left + 4].sum() == 16
        corners.add((top, left))
    assert len(corners) == 5 * 7


def test_nested_state_comes_back_from_a_file(tmp_path):
    state = {"a": {0: torch.arange(3), "b": (1, 0.1, None)}, "c": [True, "text", torch.ones(())]}
    save_file(pack(state), tmp_path / "file")
    assert repr(unpack(load_file(tmp_path / "file"), torch.device("cpu"))) == repr(state)
    with pytest.raises(Refusal, match="A set cannot be stored"):
        pack({"a": {1}})
