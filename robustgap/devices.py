"""The device and the precision that work runs in."""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from importlib.metadata import version
from operator import attrgetter

import torch
from torch import nn

from robustgap.config import Runtime
from robustgap.config.component import add_import_paths
from robustgap.errors import Refusal, first_line
from robustgap.store.profiles import Hardware, processor

SLURM_GPUS = "SLURM_JOB_GPUS", "SLURM_STEP_GPUS", "SLURM_GPUS_ON_NODE"
# The rest of a GPU's free memory is left to the model.
DEVICE_SHARE = 0.2
# Below this, casting costs more than bfloat16 saves.
BFLOAT16_FROM_PARAMETERS = {"cuda": 1_000_000, "cpu": 50_000}


def activate(runtime: Runtime) -> torch.device:
    """Set this process up as `runtime` asks, and return its device."""
    add_import_paths(runtime.import_paths)
    if runtime.threads:
        torch.set_num_threads(runtime.threads)
    device = choose(runtime.device)
    if device.type == "cpu":
        keep_freed_memory()
        return device
    if device.index is not None:
        torch.cuda.set_device(device)  # or each worker would also take memory on the first GPU
    _check_kernel(device)
    return device


def choose(asked: str) -> torch.device:
    """The device that a setting means. It takes no memory on a GPU, so it runs no kernel."""
    count = 0 if asked == "cpu" else torch.cuda.device_count()
    held = any(os.environ.get(name, "") for name in SLURM_GPUS)
    if asked == "cpu" or (asked == "auto" and not count and not held):
        return torch.device("cpu")
    device = torch.device("cuda" if asked == "auto" else asked)
    if (device.index or 0) >= count:
        wish = "This job holds a GPU" if asked == "auto" else f"device={asked} was asked for"
        raise Refusal(
            f"{wish}, but PyTorch sees {count} GPUs here. Use device=cpu, or a machine with that "
            "GPU and a build of PyTorch for it."
        )
    return device


def _check_kernel(device: torch.device) -> None:
    """A GPU is also listed when the driver is too old, or this build has no kernels for it."""
    try:
        torch.ones(1, device=device).add_(1).item()
    except (RuntimeError, AssertionError) as error:
        remedy = (
            "Free its memory, or lower cluster.runs_per_gpu"
            if "out of memory" in str(error)
            else "Install a build of PyTorch that supports this GPU and its driver (see the README)"
        )
        raise Refusal(
            f"PyTorch {torch.__version__} sees a GPU but cannot run a kernel on it "
            f"({first_line(error)}). {remedy}, or give device=cpu."
        ) from None


@cache
def keep_freed_memory() -> None:
    """Left alone, glibc hands freed activations back, and each step pays for new pages."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold, mallopt = -1, -3, ctypes.CDLL(None).mallopt
        mallopt(trim_threshold, 2**28)
        mallopt(mmap_threshold, 2**25)  # the most that it takes


def room(device: torch.device, on_host: int) -> float:
    """The bytes that one set of images or of noise may take on the device."""
    if device.type != "cuda":
        return on_host
    # What an earlier run of this process has freed is still held by torch's allocator.
    reusable = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return DEVICE_SHARE * (torch.cuda.mem_get_info(device)[0] + reusable)


def identify(device: torch.device) -> Hardware:
    if device.type == "cuda":
        name, memory = torch.cuda.get_device_name(device), torch.cuda.mem_get_info(device)[1]
        return Hardware("cuda", name, version("torch"), memory=memory)
    return Hardware("cpu", processor(), version("torch"), torch.get_num_threads())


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
    large = sum(p.numel() for p in model.parameters()) >= BFLOAT16_FROM_PARAMETERS[device.type]
    return "bf16" if large and has_bfloat16(device) else "fp32"


def autocast(device: torch.device, precision: str) -> AbstractContextManager[object]:
    # With its cache on, autocast would go on using weights from before an in-place change.
    return torch.autocast(
        device.type, torch.bfloat16, enabled=precision == "bf16", cache_enabled=False
    )


@contextmanager
def cudnn_benchmark(on: bool) -> Iterator[None]:
    """Timing kernels pays in training. Measures meet many shapes, and must not depend on timing."""
    before, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, on
    try:
        yield
    finally:
        torch.backends.cudnn.benchmark = before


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
