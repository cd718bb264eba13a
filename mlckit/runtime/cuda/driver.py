"""Asks NVIDIA's driver what there is. This needs neither TVM nor the `cuda` extra."""

import ctypes
import sys
from dataclasses import dataclass
from functools import cache
from importlib import metadata

INSTALL = 'In the kit\'s folder, run: pip install ".[cuda]"'
_EXTRA = ("cuda-bindings", "nvidia-cuda-nvrtc", "nvidia-cuda-runtime", "nvidia-cuda-cccl")
_OLDEST_DRIVER = 13000  # the CUDA version that TVM's wheel is built for
_OLDEST_CAPABILITY = (7, 5)
_NO_DEVICE = 100
_CAPABILITY_ATTRIBUTES = (75, 76)  # major, minor


class Unavailable(ValueError):
    """CUDA cannot be used. `cause` is one of a few fixed phrases."""

    def __init__(self, cause: str, advice: str) -> None:
        super().__init__(f"CUDA cannot be used: {cause}. {advice}")
        self.cause, self.advice = cause, advice


@dataclass(frozen=True)
class Device:
    name: str
    arch: str  # such as "sm_90"


def require_extra() -> None:
    try:
        for package in _EXTRA:
            metadata.version(package)
    except metadata.PackageNotFoundError:
        raise Unavailable("the cuda extra is missing", INSTALL) from None


@cache
def find_device() -> Device:
    """The first visible GPU. Raises Unavailable."""
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        raise Unavailable("no GPU", "No NVIDIA driver is installed.") from None

    def ask(function: str, *arguments: int) -> int:
        answer = ctypes.c_int()
        if status := getattr(driver, function)(ctypes.byref(answer), *arguments):
            raise Unavailable("the driver fails", f"{function} gives error {status}.")
        return answer.value

    status = driver.cuInit(0)
    if status == _NO_DEVICE or (not status and not ask("cuDeviceGetCount")):
        raise Unavailable("no GPU", "The NVIDIA driver sees no device. Check CUDA_VISIBLE_DEVICES.")
    if (version := ask("cuDriverGetVersion")) < _OLDEST_DRIVER:
        found = f"{version // 1000}.{version % 1000 // 10}"
        raise Unavailable(
            "the driver is too old", f"It supports CUDA {found}; TVM needs 13.0. Update it."
        )
    if status:
        raise Unavailable(
            "the driver fails", f"cuInit gives error {status}. See what nvidia-smi says."
        )

    device, name = ask("cuDeviceGet", 0), ctypes.create_string_buffer(256)
    driver.cuDeviceGetName(name, len(name), device)
    major, minor = (ask("cuDeviceGetAttribute", which, device) for which in _CAPABILITY_ATTRIBUTES)
    if (major, minor) < _OLDEST_CAPABILITY:
        advice = f"It has compute capability {major}.{minor}; CUDA 13 needs 7.5."
        raise Unavailable("the GPU is too old", advice)
    require_extra()
    return Device(name.value.decode(errors="replace"), f"sm_{major}{minor}")
