"""The fast attack finds what the float32 attack on the model itself finds."""

import pytest
import torch
from helpers import tiny
from measures import public_models
from measures.measuring import digits, trained

from robustgap import attacks, devices, models
from robustgap.attacks.search import margin
from robustgap.config.recipe import Attack
from robustgap.data.load import load_data
from robustgap.errors import Refusal
from robustgap.models.attack_model import FrozenCopy
from robustgap.training import Attacker
from robustgap.training.factory import choose_precision


def cifar(folder):
    return public_models.load_resnet2b(folder), *public_models.cifar_images(folder, 1000), 2 / 255


def mnist(folder):
    # On 1,000 images, two float32 attacks from different starts differ by up to a point.
    return public_models.load_mnist(folder), *public_models.mnist_images(folder, 4000), 0.3


def batch_norm(_):
    x, y = digits()
    return trained(models.tiny_resnet(), x[:256], y[:256]), x, y, 0.08


@pytest.mark.slow
@pytest.mark.parametrize("case, far", [(cifar, 0.25), (mnist, 2), (batch_norm, 0.5)])
def test_the_bfloat16_attack_is_within_half_a_point(test_data, case, far):
    """`far` is a margin well above that of any image on which the two attacks disagree."""
    torch.manual_seed(0)
    model, x, y, eps = case(test_data)
    model, attack = model.eval().requires_grad_(False), Attack.of(eps)
    start = attacks.uniform_start(x, attack, None)

    def margins(network, rows):
        found = [
            attacks.pgd(network, x[part], attacks.cross_entropy(y[part]), attack, start[part])
            for part in rows.split(100)
        ]
        return margin(model(torch.cat(found)), y[rows])

    exact = margins(model, torch.arange(len(x)))
    assert 0.2 < (exact < 0).double().mean() < 0.95
    # Emulated bfloat16 is slow, so it leaves out the images that are far from a mistake under the
    # float32 attack, and those that are as far on the wrong side without any attack.
    rows = ((exact > -far) & (margin(model(x), y) < far)).nonzero()[:, 0]
    fast = margins(FrozenCopy(model, x, "bf16"), rows)
    assert abs((fast < 0).sum() - (exact[rows] < 0).sum()) <= 0.005 * len(x)


def test_a_one_step_kl_attack_is_made_in_float32():
    model, x, _, eps = batch_norm(None)
    found = []
    for network in model, FrozenCopy(model, x, "bf16"):
        torch.manual_seed(0)
        found.append(Attacker(network, Attack.of(eps, 1), model).kl(x[:64]))
    assert torch.equal(*found)


def test_bfloat16_is_avoided_where_a_strided_conv_meets_a_single_pixel(tmp_path, monkeypatch):
    monkeypatch.setattr(devices, "has_bfloat16", lambda _: True)
    task, runtime, _ = tiny(tmp_path)
    data = load_data(task.recipe.dataset, None, runtime.data_dir, torch.device("cpu"))
    convs = [torch.nn.Conv2d(width, 80, 3, 2, 1) for width in (1, 80, 80, 80)]
    shallow, deep = torch.nn.Sequential(*convs[:3]), torch.nn.Sequential(*convs)
    assert choose_precision(task.recipe, shallow, data) == "bf16"
    assert choose_precision(task.recipe, deep, data) == "fp32"
    with pytest.raises(Refusal, match="single pixel"):
        choose_precision(tiny(tmp_path, "precision=bf16")[0].recipe, deep, data)
