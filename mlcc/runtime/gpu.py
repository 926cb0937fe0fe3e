"""Asks the NVIDIA driver which GPU there is, and what a stream is doing."""

from __future__ import annotations

import ctypes
from dataclasses import dataclass
from functools import cache

from mlcc.errors import DeviceError

OLDEST_DRIVER = 580  # The first branch that has `_OLDEST_CUDA`.
_OLDEST_CUDA = 13
_MULTIPROCESSOR_COUNT, _CAPABILITY_MAJOR, _CAPABILITY_MINOR = 16, 75, 76
_POINTER_ORDINAL = 9


@dataclass(frozen=True)
class Gpu:
    name: str
    capability: int
    multiprocessors: int | None = None

    @property
    def target(self) -> str:
        return f"sm_{self.capability}"


def _driver() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None


def find_gpu() -> Gpu:
    """The GPU of the current CUDA context, or else the first one. `DeviceError` says why there is none."""
    driver = _driver()
    if driver is None:
        raise DeviceError("no NVIDIA driver was found: libcuda.so.1 could not be loaded")

    def check(result: int) -> None:
        if result:
            reason = ctypes.c_char_p()
            driver.cuGetErrorString(result, ctypes.byref(reason))
            raise DeviceError(f"no usable GPU was found: {(reason.value or b'error %d' % result).decode()}")

    version, device, major, minor, multiprocessors = (ctypes.c_int() for _ in range(5))
    check(driver.cuInit(0))
    check(driver.cuDriverGetVersion(ctypes.byref(version)))
    if version.value < _OLDEST_CUDA * 1000:
        found = f"one for CUDA {version.value // 1000}.{version.value % 1000 // 10}"
        raise DeviceError("the NVIDIA driver is too old", found=found, needed=f"one for CUDA {_OLDEST_CUDA}")

    if driver.cuCtxGetDevice(ctypes.byref(device)):  # It fails if no context is current.
        check(driver.cuDeviceGet(ctypes.byref(device), 0))

    name = ctypes.create_string_buffer(256)
    check(driver.cuDeviceGetName(name, len(name), device))
    check(driver.cuDeviceGetAttribute(ctypes.byref(major), _CAPABILITY_MAJOR, device))
    check(driver.cuDeviceGetAttribute(ctypes.byref(minor), _CAPABILITY_MINOR, device))
    check(driver.cuDeviceGetAttribute(ctypes.byref(multiprocessors), _MULTIPROCESSOR_COUNT, device))
    return Gpu(name.value.decode(errors="replace"), major.value * 10 + minor.value, multiprocessors.value)


_loaded_driver = cache(_driver)


def is_capturing(stream: int) -> bool:
    """Whether the stream is capturing a CUDA graph."""
    driver, status = _loaded_driver(), ctypes.c_int()
    if driver is None or driver.cuStreamIsCapturing(ctypes.c_void_p(stream), ctypes.byref(status)):
        return False
    return status.value != 0


def ordinal_of(pointer: int) -> int:
    """The number of the GPU whose memory this is. An empty array has none, and counts as the first's."""
    driver, ordinal = _loaded_driver(), ctypes.c_int()
    if driver and pointer:
        driver.cuPointerGetAttribute(ctypes.byref(ordinal), _POINTER_ORDINAL, ctypes.c_uint64(pointer))
    return ordinal.value


def count_gpus() -> int:
    driver, count = _loaded_driver(), ctypes.c_int()
    if driver and has_gpu():
        driver.cuDeviceGetCount(ctypes.byref(count))
    return count.value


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
