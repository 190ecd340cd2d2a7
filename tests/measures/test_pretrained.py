"""Two real ImageNet models from huggingface.co, on a few smooth random images."""

import copy
import math
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from huggingface_hub import hf_hub_download
from measures.test_evaluate import FEWEST
from pytest import approx
from torch import nn
from torchvision import transforms

import robustgap
from robustgap.external.checkpoint_matching import match_checkpoint

pytestmark = pytest.mark.slow
NORMS = ["num_params", "path_norm", "log_prod_of_fro", "euclid_init_norm"]


def download(repository, file):
    try:
        return hf_hub_download(repository, file)
    except Exception as error:
        pytest.skip(f"{repository} cannot be downloaded: {type(error).__name__}")


def load(net, repository):
    match = match_checkpoint(Path(download(repository, "model.safetensors")), net)
    net.load_state_dict(match.state)
    return net.eval()


def images(count, side):
    torch.manual_seed(0)
    return F.interpolate(torch.rand(count, 3, 6, 6), side, mode="bilinear")


def test_timms_resnet18_gives_all_27():
    import timm

    net = timm.create_model("resnet18")
    model = nn.Sequential(transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]), net)
    init = copy.deepcopy(model.state_dict())
    load(net, "timm/resnet18.a1_in1k")
    x = images(4, 64)
    y = model(x).argmax(1)
    result = robustgap.evaluate(
        model, (x[:2], y[:2]), (x[2:], y[2:]), 2 / 255, init=init, steps=1, settings=FEWEST
    )
    assert len(result) == 27 + 6 + 2 and not result.reasons and result["path_norm"] > 0
    assert result["average_ce"] == approx(F.cross_entropy(model(x[:2]), y[:2]).item(), rel=1e-4)
    # Folding replaces each batch norm's scale and shift with one bias.
    scales = sum(m.num_features for m in net.modules() if isinstance(m, nn.BatchNorm2d))
    assert result["num_params"] == 11_689_512 - scales


def test_googles_vit_counts_its_attention_and_has_no_path_norm():
    from transformers import ViTConfig, ViTForImageClassification

    name = "google/vit-base-patch16-224"
    config = ViTConfig.from_json_file(download(name, "config.json"))
    with torch.device("meta"):  # drawing its random weights would take seconds
        net = ViTForImageClassification(config)
    net.to_empty(device="cpu")
    for tensor in net.state_dict().values():
        tensor.zero_()
    model, x = (
        nn.Sequential(transforms.Normalize([0.5] * 3, [0.5] * 3), load(net, name)),
        images(2, 224),
    )
    with torch.no_grad():
        theirs = ViTForImageClassification.from_pretrained(name)(2 * x[:1] - 1).logits
        torch.testing.assert_close(model(x[:1]).logits, theirs, rtol=1e-4, atol=1e-4)
        # The 12 blocks are alike, so measuring two of them shows as much in a sixth of the time.
        (blocks,) = (module for module in net.modules() if isinstance(module, nn.ModuleList))
        del blocks[2:]
        logits = model(x).logits
    y, matrices = (
        logits.argmax(1),
        {n: p for n, p in model.named_parameters() if n.endswith("weight") and p.dim() > 1},
    )
    init = dict(model.state_dict())
    attention = next(name for name in matrices if "attention" in name)
    init[attention] = init[attention] + 1
    measures = [*NORMS, "average_ce", "average_flat"]
    result = robustgap.evaluate(
        model,
        (x[:1], y[:1]),
        (x[1:], y[1:]),
        2 / 255,
        measures,
        init,
        steps=1,
        settings={"average_flat": {"draws": 1}},
        attack_check=False,
    )
    assert result["average_ce"] == approx(F.cross_entropy(logits[:1], y[:1]).item(), rel=1e-4)
    assert len(matrices) == 2 * 6 + 2 and result["euclid_init_norm"] == approx(768 / 14, rel=1e-5)
    assert result["log_prod_of_fro"] == approx(
        sum(2 * math.log(p.detach().double().norm()) for p in matrices.values())
    )
    assert (
        list(result.reasons) == ["path_norm"]
        and "not sums over paths" in result.reasons["path_norm"]
    )
