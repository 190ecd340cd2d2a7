import argparse
import collections
import os
import pickle
import sys
import types
import warnings

import numpy as np
import pytest
import torch
from measures.measuring import randomize_batch_norms
from safetensors.torch import save_file

from robustgap import models
from robustgap.errors import Refusal
from robustgap.models.checkpoint_import import match_state_dict, read_state_dict, weights_digest


def new(depth=10):
    return randomize_batch_norms(models.wide_resnet(depth, 1))


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    return new()


def prefixed(state, prefix):
    return {prefix + key: tensor for key, tensor in state.items()}


def loaded(path, model):
    """Check that the file gives `model`'s logits, and return the normalisation that it states."""
    net, x = new(), torch.rand(2, 3, 8, 8)
    state, normalization = match_state_dict(read_state_dict(path), net, path)
    net.load_state_dict(state, strict=False)
    assert torch.equal(net(x), model(x))
    assert weights_digest(net.state_dict()) == weights_digest(model.state_dict())
    return normalization


@pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod.module.", "model."])
def test_the_same_weights_in_any_wrapping_give_the_same_logits(model, prefix, tmp_path):
    state, path = prefixed(model.state_dict(), prefix), tmp_path / "m.pt"
    save_file(state, path)
    assert loaded(path, model) is None
    torch.save(state, path, _use_new_zipfile_serialization=False)
    loaded(path, model)
    for wrapper in "state_dict", "model", "model_state_dict", "net", "rmodel":
        others = {"args": argparse.Namespace(lr=1), "best": torch.tensor(1.0), "log": np.ones(2)}
        others["counts"] = collections.defaultdict(list, a=[collections.deque([1])])
        torch.save({wrapper: state, **others}, path, pickle_protocol=len(wrapper) % 3 + 2)
        loaded(path, model)


def test_mairs_files_load_without_mair(model, tmp_path, monkeypatch):
    manager = type("RecordManager", (), {"__module__": "mair_records"})
    monkeypatch.setitem(sys.modules, "mair_records", types.SimpleNamespace(RecordManager=manager))
    records = manager()
    records.best = {"PGD": 1.0}
    state = prefixed(model.state_dict(), "model.module.")
    state |= {"n_classes": torch.tensor(10), "mean": torch.full([3], 0.5), "std": torch.ones(3) / 4}
    torch.save({"rmodel": state, "rm": records}, tmp_path / "best.pth")
    monkeypatch.undo()
    assert loaded(tmp_path / "best.pth", model) == ((0.5,) * 3, (0.25,) * 3)


def test_our_own_weights_state_their_normalisation(model, tmp_path):
    whole = models.with_normalization(model, [0.5, 0.25, 0], [1, 1, 0.5])
    save_file(whole.state_dict(), tmp_path / "best.safetensors")
    assert loaded(tmp_path / "best.safetensors", model) == ((0.5, 0.25, 0), (1, 1, 0.5))


def test_only_weights_known_to_be_unused_are_passed_over(model, tmp_path):
    state, path = model.state_dict(), tmp_path / "m.pt"
    torch.save(state | prefixed(model.block1.state_dict(), "sub_block1."), path)
    loaded(path, model)
    incomplete = {key: t for key, t in state.items() if key != "block2.layer.0.conv1.weight"}
    for other, message in [
        (incomplete, r"is missing block2.layer.0.conv1.weight\."),
        (new(16).state_dict(), "has block1.layer.1.* but the model does not"),
        (state | {"fc.bias": torch.ones(100)}, r"fc.bias of shape \(100,\)"),
    ]:
        torch.save(other, path)
        with pytest.raises(Refusal, match=message):
            loaded(path, model)


def test_other_weights_have_another_digest(model):
    state = model.state_dict()
    changed = state | {"bn1.running_var": state["bn1.running_var"] + 1e-6}
    assert weights_digest(changed) != weights_digest(state)


def test_what_is_no_checkpoint_is_refused(model, tmp_path):
    path = tmp_path / "m.pt"
    torch.save(model.state_dict(), path)
    cut_short = path.read_bytes()[:5000]
    with warnings.catch_warnings(action="ignore"):
        program = torch.jit.script(torch.nn.Linear(1, 1))
    for save, message in [
        (lambda: path.write_text("\n<!DOCTYPE html><title>Quota exceeded</title>"), "web page"),
        (lambda: path.write_text("version https://git-lfs.github.com/spec/v1"), "git lfs pull"),
        (lambda: path.write_bytes(b""), "cannot be read"),
        (lambda: path.write_bytes(cut_short), "cannot be read"),
        (lambda: program.save(path), "TorchScript"),
        (lambda: torch.save(model, path), "pickled object"),
        (lambda: torch.save({"ema": model.state_dict(), "epoch": 3}, path), "holds ema, epoch"),
    ]:
        save()
        with pytest.raises(Refusal, match=message):
            read_state_dict(path)


def test_a_function_that_a_pickle_names_is_never_called(model, tmp_path):
    path, trace = tmp_path / "m.pt", tmp_path / "called"

    class Call:
        def __reduce__(self):
            return os.mkdir, (str(trace),)

    for zipped in True, False:
        content = {"net": model.state_dict(), "note": Call()}
        torch.save(content, path, _use_new_zipfile_serialization=zipped)
        loaded(path, model)
    path.write_bytes(pickle.dumps(Call()))
    with pytest.raises(Refusal, match="cannot be read"):
        read_state_dict(path)
    assert not trace.exists()
    pickle.loads(path.read_bytes())
    assert trace.exists()  # so the file does call it, given the chance
