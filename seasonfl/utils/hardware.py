"""Hardware detection, precision selection, and thread and allocator settings."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch

from seasonfl.utils.errors import InputError

# The parameter numbers of glibc's mallopt.
_M_TRIM_THRESHOLD = -1
_M_TOP_PAD = -2
_M_MMAP_THRESHOLD = -3
_MALLOPT_SIZES = {_M_TRIM_THRESHOLD: 2**29, _M_TOP_PAD: 2**26, _M_MMAP_THRESHOLD: 2**25}


class Hardware(NamedTuple):
    device: str
    name: str
    native_bf16: bool

    @property
    def is_gpu(self) -> bool:
        return self.device != "cpu"


def detect_hardware(device: str = "auto") -> Hardware:
    """Resolve `device` (auto, cpu, cuda or cuda:N) to its name and bfloat16 support."""
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cpu":
        capabilities = torch.cpu.get_capabilities()
        name = f"{capabilities.get('cpu_name') or platform.machine()}"
        # Emulated bfloat16 is tens of times slower than float32.
        has_native_bf16 = bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))
        return Hardware(
            "cpu", f"{name} ({torch.backends.cpu.get_cpu_capability()})", has_native_bf16
        )
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    device = "cuda:0" if device == "cuda" and gpus else device
    if device not in gpus:
        raise InputError(f"--device {device}: this machine has {', '.join(['cpu', *gpus])}")
    gpu = torch.cuda.get_device_properties(device)
    return Hardware(device, gpu.name, gpu.major >= 8)


def resolve_precision(requested: str, hardware: Hardware, benefits_from_bf16: bool) -> str:
    """Resolve `requested` to bf16 or fp32. Auto selects bf16 only if it is native and faster."""
    if requested not in ("auto", "bf16", "fp32"):
        raise InputError(f"--precision {requested}: choose auto, bf16 or fp32")
    if requested == "bf16" and not hardware.native_bf16:
        raise InputError(f"--precision bf16: {hardware.name} has no native bfloat16; use fp32")
    if requested == "auto":
        return "bf16" if hardware.native_bf16 and benefits_from_bf16 else "fp32"
    return requested


@contextmanager
def use_single_thread() -> Iterator[None]:
    """Limit torch to one thread in the block, since rounding depends on the thread count."""
    previous_thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(previous_thread_count)


def configure_allocator() -> None:
    """Make glibc retain freed memory. Otherwise page faults double the time of a step."""
    if platform.libc_ver()[0] == "glibc":
        for option, size in _MALLOPT_SIZES.items():
            ctypes.CDLL(None).mallopt(option, size)


def release_free_memory() -> None:
    """Return the freed memory that glibc retains to the operating system."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
