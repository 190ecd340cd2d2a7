"""Choosing and setting up the device and the precision."""

import ctypes
import os
import platform
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from importlib.metadata import version
from operator import attrgetter
from pathlib import Path

import torch
from torch import nn

from robustgap.config import Runtime
from robustgap.config.component import add_import_paths
from robustgap.errors import Refusal, first_line
from robustgap.store.profiles import Hardware

SLURM_GPUS = "SLURM_JOB_GPUS", "SLURM_STEP_GPUS", "SLURM_GPUS_ON_NODE"
DEVICE_SHARE = 0.2  # of a GPU's free memory, for images or noise. The rest is left for the model.
# For a model with fewer parameters, casting costs more time than bfloat16 saves.
BFLOAT16_FROM_PARAMETERS = {"cuda": 1_000_000, "cpu": 50_000}


def activate(runtime: Runtime) -> torch.device:
    """Apply the settings of `runtime` to this process, and return the device."""
    add_import_paths(runtime.import_paths)
    if runtime.threads:
        torch.set_num_threads(runtime.threads)
    device = choose(runtime.device)
    if device.type == "cpu":
        keep_freed_memory()
        return device
    if device.index is not None:
        torch.cuda.set_device(device)  # otherwise every worker would also use memory on GPU 0
    _check_kernel(device)
    return device


def choose(asked: str) -> torch.device:
    """The device for the setting `device=`. No kernel is run, so no GPU memory is used."""
    count = 0 if asked == "cpu" else torch.cuda.device_count()
    job_has_gpu = any(os.environ.get(name) for name in SLURM_GPUS)
    if asked == "cpu" or (asked == "auto" and not count and not job_has_gpu):
        return torch.device("cpu")
    device = torch.device("cuda" if asked == "auto" else asked)
    if (device.index or 0) >= count:
        need = "This job holds a GPU" if asked == "auto" else f"You gave device={asked}"
        raise Refusal(
            f"{need}, but PyTorch sees {count} GPUs here. Use device=cpu, or a machine that has "
            "that GPU and a build of PyTorch that supports it."
        )
    return device


def _check_kernel(device: torch.device) -> None:
    """PyTorch lists a GPU even if the driver is too old or this build has no kernels for it."""
    try:
        torch.ones(1, device=device).add_(1).item()
    except (RuntimeError, AssertionError) as error:
        remedy = "Install a build of PyTorch that supports this GPU and its driver (see the README)"
        if "out of memory" in str(error):
            remedy = "Free its memory, or lower cluster.runs_per_gpu"
        elif "busy or unavailable" in str(error):
            remedy = (
                "A GPU in exclusive-process mode takes one process, and cannot be shared without "
                "NVIDIA's MPS. End its other processes and set cluster.runs_per_gpu=1, start MPS"
            )
        raise Refusal(
            f"PyTorch {torch.__version__} sees a GPU but cannot run a kernel on it "
            f"({first_line(error)}). {remedy}, or give device=cpu."
        ) from None


@cache
def keep_freed_memory() -> None:
    """Stop glibc from returning freed memory to the system, or each step would need new pages."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max, mallopt = -1, -4, ctypes.CDLL(None).mallopt
        mallopt(trim_threshold, 2**31 - 1)
        mallopt(mmap_max, 0)  # a ResNet's activations are too large for any mmap threshold


def room(device: torch.device, on_host: int) -> float:
    """How many bytes one set of images or noise may use. On a CPU, the limit is `on_host`."""
    if device.type != "cuda":
        return on_host
    # Torch's allocator still holds the memory that earlier runs in this process have freed.
    reusable = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return DEVICE_SHARE * (torch.cuda.mem_get_info(device)[0] + reusable)


def identify(device: torch.device) -> Hardware:
    if device.type == "cuda":
        name, memory = torch.cuda.get_device_name(device), torch.cuda.mem_get_info(device)[1]
        return Hardware("cuda", name, version("torch"), memory=memory)
    model = re.search(r"model name\s*: (.+)", _cpu_info())
    name = model[1].strip() if model else platform.processor() or platform.machine()
    return Hardware("cpu", name, version("torch"), torch.get_num_threads())


def describe(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{device.type}, {torch.get_num_threads()} threads"


def has_bfloat16(device: torch.device) -> bool:
    """Whether the hardware supports bfloat16. Emulated bfloat16 is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    flags = {"avx512_bf16", "amx_bf16", "bf16"}
    return device.type == "cpu" and not flags.isdisjoint(_cpu_info().split())


@cache
def _cpu_info() -> str:
    try:
        return Path("/proc/cpuinfo").read_text()
    except OSError:
        return ""


def choose_precision(asked: str, model: nn.Module, device: torch.device) -> str:
    if asked != "auto":
        return asked
    large = sum(p.numel() for p in model.parameters()) >= BFLOAT16_FROM_PARAMETERS[device.type]
    return "bf16" if large and has_bfloat16(device) else "fp32"


def autocast(device: torch.device, precision: str) -> AbstractContextManager[object]:
    # With its cache enabled, autocast would keep using the old weights after an in-place change.
    return torch.autocast(
        device.type, torch.bfloat16, enabled=precision == "bf16", cache_enabled=False
    )


@contextmanager
def cudnn_benchmark(on: bool) -> Iterator[None]:
    """On for training. Off for measures, which see many shapes and must not depend on timing."""
    before, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, on
    try:
        yield
    finally:
        torch.backends.cudnn.benchmark = before


@contextmanager
def exact_float32(device: torch.device) -> Iterator[None]:
    """Compute reported values in true float32: turn off TF32 and the caller's autocast."""
    backends, cudnn = torch.backends, torch.backends.cudnn
    switches: list[tuple[object, str, object, object]]  # owner, name, exact value, present value
    if hasattr(backends, "fp32_precision"):
        # From torch 2.9 on, `cudnn.flags()` raises unless the old and the new switches agree.
        names = "cudnn.conv", "cudnn.rnn", "cuda.matmul", "mkldnn.matmul", "mkldnn.conv"
        owners = attrgetter(*names)(backends)
        switches = [(cudnn, "allow_tf32", False, owners[0].fp32_precision == "tf32")]
        switches += [(one, "fp32_precision", "ieee", one.fp32_precision) for one in owners]
    else:
        switches = [(o, "allow_tf32", False, o.allow_tf32) for o in (backends.cuda.matmul, cudnn)]
    try:
        for owner, name, exact, _ in switches:
            setattr(owner, name, exact)
        with autocast(device, "fp32"):
            yield
    finally:
        for owner, name, _, before in switches:
            setattr(owner, name, before)
