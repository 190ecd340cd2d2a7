"""Any nested state, such as an optimizer's, as named tensors that safetensors can store."""

import json
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from robustgap.errors import Refusal

LAYOUT = "layout"  # the JSON text of everything but the tensors, as bytes


def pack(state: object) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}

    def describe(value: object) -> object:
        if isinstance(value, Tensor):
            tensors[name := str(len(tensors))] = value
            return {"on_cpu" if value.is_cpu else "on_device": name}
        if isinstance(value, Mapping):
            return {"dict": [[describe(key), describe(item)] for key, item in value.items()]}
        if isinstance(value, list | tuple):
            return {"list" if isinstance(value, list) else "tuple": list(map(describe, value))}
        if value is None or isinstance(value, bool | int | float | str):
            return value
        raise Refusal(
            f"A {type(value).__name__} cannot be stored in a checkpoint. Keep only tensors, "
            "numbers, text, lists and dicts in the state."
        )

    layout = bytearray(json.dumps(describe(state)).encode())
    return tensors | {LAYOUT: torch.frombuffer(layout, dtype=torch.uint8)}


def unpack(tensors: Mapping[str, Tensor], device: torch.device) -> Any:
    def build(node: Any) -> Any:
        if not isinstance(node, dict):
            return node
        ((kind, content),) = node.items()
        if kind == "dict":
            return {build(key): build(item) for key, item in content}
        if kind in ("list", "tuple"):
            return (list if kind == "list" else tuple)(map(build, content))
        # When a run moves to a GPU, only single numbers, such as step counts, stay behind.
        stays = kind == "on_cpu" and not tensors[content].dim()
        return tensors[content].to("cpu" if stays else device, copy=True)

    return build(json.loads(tensors[LAYOUT].numpy().tobytes()))
