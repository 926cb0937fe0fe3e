"""Asks the NVIDIA driver which GPU there is."""

from __future__ import annotations

import ctypes
from dataclasses import dataclass

from mlcc.errors import DeviceError

_OLDEST_CUDA = 13
_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76


@dataclass(frozen=True)
class Gpu:
    name: str
    capability: int

    @property
    def target(self) -> str:
        return f"sm_{self.capability}"


def find_gpu() -> Gpu:
    """The GPU of the current CUDA context, or else the first one. `DeviceError` says why there is none."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        raise DeviceError("no NVIDIA driver was found: libcuda.so.1 could not be loaded") from error

    def check(result: int) -> None:
        if result:
            reason = ctypes.c_char_p()
            driver.cuGetErrorString(result, ctypes.byref(reason))
            raise DeviceError(f"no usable GPU was found: {(reason.value or b'error %d' % result).decode()}")

    version, device, major, minor = (ctypes.c_int() for _ in range(4))
    check(driver.cuInit(0))
    check(driver.cuDriverGetVersion(ctypes.byref(version)))
    if version.value < _OLDEST_CUDA * 1000:
        found = f"one for CUDA {version.value // 1000}.{version.value % 1000 // 10}"
        raise DeviceError("the NVIDIA driver is too old", found=found, needed=f"one for CUDA {_OLDEST_CUDA}")
    if driver.cuCtxGetDevice(ctypes.byref(device)):
        check(driver.cuDeviceGet(ctypes.byref(device), 0))
    name = ctypes.create_string_buffer(256)
    check(driver.cuDeviceGetName(name, len(name), device))
    check(driver.cuDeviceGetAttribute(ctypes.byref(major), _CAPABILITY_MAJOR, device))
    check(driver.cuDeviceGetAttribute(ctypes.byref(minor), _CAPABILITY_MINOR, device))
    return Gpu(name.value.decode(errors="replace"), major.value * 10 + minor.value)


def has_gpu() -> bool:
    """Whether there is a GPU, with a driver new enough for compiled models."""
    try:
        find_gpu()
    except DeviceError:
        return False
    return True


def native_target() -> str:
    """The name of this machine's architecture, such as `sm_90`."""
    return find_gpu().target
