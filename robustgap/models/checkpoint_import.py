"""Reading checkpoints that other code saved, whichever wrapper keys and prefixes they use."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor, nn

from robustgap.config.identity import visible_files
from robustgap.errors import Refusal, one_line
from robustgap.formatting import join_words
from robustgap.models import safe_pickle

StateDict = dict[str, Tensor]
Normalization = tuple[tuple[float, ...], tuple[float, ...]]  # mean and std

SUFFIXES = (".pt", ".pth", ".safetensors", ".ckpt", ".bin", ".tar")
WRAPPERS = ("state_dict", "model_state_dict", "model", "net", "rmodel")
PREFIXES = re.compile(r"^((module|_orig_mod|model)\.)+")
# Ignored: MAIR's class count, a block that TRADES' WRN never calls, and batch norm's counter.
HARMLESS = re.compile(r"n_classes|sub_block1\..*|(.*\.)?num_batches_tracked")


def find_checkpoints(path: Path) -> dict[str, Path]:
    """The file `path`, or all checkpoints in the folder `path`, keyed by their relative paths."""
    if not path.exists():
        raise Refusal(f"{path} does not exist. Give a checkpoint file, or a folder of them.")
    if not path.is_dir():
        return {path.name: path}
    files = [file for file in visible_files(path) if file.suffix.lower() in SUFFIXES]
    if not files:
        raise Refusal(f"{path} contains no checkpoint: no file ends in {', '.join(SUFFIXES)}.")
    return {file.relative_to(path).as_posix(): file for file in files}


def read_state_dict(path: Path) -> StateDict:
    """The state dict in a safetensors or torch file."""
    if not path.is_file():
        raise Refusal(f"{path} is not a file. Give a safetensors or torch checkpoint.")
    with path.open("rb") as file:
        start = file.read(64)
    if start.lstrip(b"\xef\xbb\xbf \t\r\n").lower().startswith((b"<!", b"<html", b"<?xml")):
        raise Refusal(f"{path} is a web page, not a checkpoint. Download the file itself.")
    if start.startswith(b"version https://git-lfs"):
        raise Refusal(f"{path} is a Git LFS pointer, not a checkpoint. Run `git lfs pull`.")
    try:
        load = safetensors.torch.load_file if start[8:9] == b"{" else safe_pickle.load
        content = load(path)
    except Exception as error:  # a broken pickle can raise anything
        raise Refusal(
            f"{path} cannot be read as a safetensors or torch file ({one_line(error)}). "
            "Download it again, or save the model's state_dict() with torch.save."
        ) from None
    if state := _unwrapped(content):
        return state
    if isinstance(content, dict):
        problem = f"holds {', '.join(map(str, list(content)[:6])) or 'nothing'}, but no state dict"
    else:
        problem = "holds a pickled object, which cannot be loaded without running its code"
    raise Refusal(
        f"{path} {problem}. Save the model's state_dict(), alone or under {', '.join(WRAPPERS)}."
    )


def match_state_dict(
    state: StateDict, net: nn.Module, path: Path
) -> tuple[StateDict, Normalization | None]:
    """Rename the keys of `state` to those of `net`. Also return its mean and std, if it has them.

    Missing and extra weights are both refused. Otherwise the file of a deeper network would load.
    """
    keys_by_name = defaultdict(list)
    for key in state:
        keys_by_name[PREFIXES.sub("", key)].append(key)
    matched, unused, missing = {}, dict(state), []
    for name, wanted in net.state_dict().items():
        keys = keys_by_name[PREFIXES.sub("", name)]
        if not keys:
            if not name.endswith("num_batches_tracked"):
                missing.append(name)
            continue
        key = min(keys, key=lambda key: (not key.endswith(name), len(key)))
        if state[key].shape != wanted.shape:
            raise Refusal(
                f"{path} has {key} of shape {tuple(state[key].shape)}, where the model has "
                f"{tuple(wanted.shape)}. Check model= and dataset=."
            )
        matched[name] = state[key].to(wanted.dtype)
        unused.pop(key, None)
    if missing:
        names = join_words(missing, 3)
        raise Refusal(f"{path} is missing {names}. Check model=, or give model._target_.")
    rest = {PREFIXES.sub("", key): tensor for key, tensor in unused.items()}
    normalization = _pop_normalization(rest)
    if extra := [key for key in rest if not HARMLESS.fullmatch(key)]:
        raise Refusal(f"{path} has {join_words(extra, 3)}, but the model does not. Check model=.")
    return matched, normalization


def weights_digest(state: Mapping[str, Tensor]) -> str:
    """A hash of the weights, which does not depend on the format of their file."""
    digest = hashlib.sha256()
    for name in sorted(state):
        if not name.endswith("num_batches_tracked"):
            tensor = state[name].detach().cpu().contiguous()
            digest.update(f"{name} {tuple(tensor.shape)}".encode())
            digest.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()[:12]


def _unwrapped(content: object, depth: int = 3) -> StateDict:
    if not isinstance(content, dict) or depth == 0:  # a pickle may contain itself
        return {}
    for wrapper in WRAPPERS:
        if state := _unwrapped(content.get(wrapper), depth - 1):
            stats = {k: content[k] for k in ("mean", "std") if isinstance(content.get(k), Tensor)}
            return stats | state
    tensors = {str(key): item for key, item in content.items() if isinstance(item, Tensor)}
    return tensors if any(tensor.dim() for tensor in tensors.values()) else {}


def _pop_normalization(state: StateDict) -> Normalization | None:
    for prefix in "", "normalize.":
        if {f"{prefix}mean", f"{prefix}std"} <= state.keys():
            mean, std = (state.pop(prefix + key).flatten().tolist() for key in ("mean", "std"))
            return tuple(mean), tuple(std)
    return None
