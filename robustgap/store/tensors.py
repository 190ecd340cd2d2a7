"""Tensors on disk, as safetensors with a checksum."""

import json
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save

from robustgap.errors import Refusal
from robustgap.store.files import damaged, write_bytes
from robustgap.store.run import weights_are_gone

Tensors = dict[str, torch.Tensor]


def save_tensors(path: Path, tensors: Mapping[str, torch.Tensor], **notes: Any) -> None:
    """Store tensors and, in the same atomic write, `notes` as JSON."""
    write_tensors(path, cpu_copy(tensors), **notes)


def cpu_copy(tensors: Mapping[str, torch.Tensor]) -> Tensors:
    """Contiguous CPU copies, because safetensors refuses channels-last and shared memory."""
    return {
        name: tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        for name, tensor in tensors.items()
    }


def write_tensors(path: Path, plain: Tensors, **notes: Any) -> None:
    """Like `save_tensors`, for tensors that `cpu_copy` has already copied."""
    text = json.dumps(notes)
    # The metadata has one entry, because safetensors would write several in a random order.
    write_bytes(path, save(plain, {"robustgap": f"{_checksum(plain, text)} {text}"}))


def load_tensors(path: Path) -> tuple[Tensors, dict[str, Any]]:
    """The tensors and notes that `save_tensors` stored."""
    if not path.exists():
        raise Refusal(weights_are_gone(path.parents[1], [path.stem]))
    try:
        with safe_open(path, "pt") as file:
            checksum, _, text = (file.metadata() or {}).get("robustgap", "").partition(" ")
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except SafetensorError as error:
        raise damaged(path, error) from None
    if checksum != _checksum(tensors, text):
        raise damaged(path, "its checksum does not match")
    return tensors, json.loads(text)


def _checksum(tensors: Tensors, text: str) -> str:
    total = zlib.crc32(text.encode())
    for name in sorted(tensors):
        total = zlib.crc32(name.encode(), total)
        total = zlib.crc32(tensors[name].reshape(-1).view(torch.uint8).numpy().data, total)
    return f"{total:08x}"
