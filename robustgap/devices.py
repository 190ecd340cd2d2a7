"""The device and the precision that work runs in."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from operator import attrgetter

import torch
from torch import nn

from robustgap.config import component
from robustgap.config.runtime import Runtime
from robustgap.errors import Refusal

# Below this, casting costs more than bfloat16 saves.
BFLOAT16_FROM_PARAMETERS = 1_000_000


def activate(runtime: Runtime) -> torch.device:
    """Set this process up as `runtime` asks, and return its device."""
    component.search(runtime.import_paths)
    if runtime.threads:
        torch.set_num_threads(runtime.threads)
    if runtime.device == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    device = torch.device(runtime.device)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise Refusal(
            f"device={runtime.device} was asked for, but PyTorch sees "
            f"{torch.cuda.device_count()} GPUs here. Use device=cpu, or a machine with that GPU."
        )
    if device.type == "cuda" and device.index is not None:
        torch.cuda.set_device(device)  # or each worker would also take memory on the first GPU
    return device


def describe(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{device.type}, {torch.get_num_threads()} threads"


def has_bfloat16(device: torch.device) -> bool:
    """Whether the hardware computes in bfloat16. Emulating it is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    return device.type == "cpu" and _cpu_has_bfloat16()


@cache
def _cpu_has_bfloat16() -> bool:
    try:
        with open("/proc/cpuinfo") as file:
            return not {"avx512_bf16", "amx_bf16", "bf16"}.isdisjoint(file.read().split())
    except OSError:
        return False


def choose_precision(asked: str, model: nn.Module, device: torch.device) -> str:
    if asked != "auto":
        return asked
    large = sum(p.numel() for p in model.parameters()) >= BFLOAT16_FROM_PARAMETERS
    return "bf16" if large and has_bfloat16(device) else "fp32"


def autocast(device: torch.device, precision: str) -> AbstractContextManager[object]:
    # With its cache on, autocast would go on using weights from before an in-place change.
    return torch.autocast(
        device.type, torch.bfloat16, enabled=precision == "bf16", cache_enabled=False
    )


@contextmanager
def exact_float32(device: torch.device) -> Iterator[None]:
    """True float32 for reported values: no TF32, and no autocast of the caller's."""
    backends = torch.backends
    exact: str | bool
    switches: tuple[object, ...]
    if hasattr(backends, "fp32_precision"):  # from torch 2.9, which raises if the two are mixed
        name, exact = "fp32_precision", "ieee"
        switches = attrgetter("cuda.matmul", "cudnn.conv", "mkldnn.matmul", "mkldnn.conv")(backends)
    else:
        name, exact, switches = "allow_tf32", False, (backends.cuda.matmul, backends.cudnn)
    before = [getattr(switch, name) for switch in switches]
    try:
        for switch in switches:
            setattr(switch, name, exact)
        with autocast(device, "fp32"):
            yield
    finally:
        for switch, value in zip(switches, before, strict=True):
            setattr(switch, name, value)
