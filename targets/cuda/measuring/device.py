"""The measuring library, through ctypes."""

from __future__ import annotations

import ctypes
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress
from ctypes import byref, c_char_p, c_int64, c_size_t, c_void_p
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from mlcc.errors import DeviceError
from mlcc.ir import Array
from mlcc.ir import index as ix
from mlcc.targets.cuda.kernel import CudaKernel
from mlcc.targets.cuda.measuring.builder import measuring_library, symbol_of
from mlcc.targets.gpus import Target
from mlcc.targets.measuring import Build, Call, Device, Span
from mlcc.targets.toolchain.tools import scratch_folder

_TO_DEVICE, _TO_HOST, _ON_DEVICE = 1, 2, 3  # cudaMemcpyKind
_SLACK_BYTES = 256  # A model's buffers are padded too, and a vector load may reach into that.


def _numbers(values: Iterable[int]) -> ctypes.Array[c_int64]:
    """A list for the library: its length, and then its items."""
    items = list(values)
    return (c_int64 * (len(items) + 1))(len(items), *items)


class _Library:
    def __init__(self, path: Path) -> None:
        self._functions = ctypes.CDLL(str(path))
        self.staging, self.staging_bytes = c_void_p(), 0
        self.call("open")

    def call(self, name: str, *arguments: Any) -> None:
        """Every integer parameter, addresses included, is a machine word."""
        function = getattr(self._functions, f"measure_{name}")
        function.restype = c_char_p
        if message := function(*(c_size_t(value) if isinstance(value, int) else value for value in arguments)):
            raise DeviceError(message.decode(errors="replace"))


@cache
def open_library(target: Target, emulated: Path | None = None) -> _Library:
    """Starts CUDA, unless this process has already."""
    if emulated:
        return _Library(emulated)
    with scratch_folder({}) as folder:
        (folder / "measuring.so").write_bytes(measuring_library(target))
        return _Library(folder / "measuring.so")


class CudaDevice(Device[CudaKernel]):
    def __init__(self, build: Build, target: Target) -> None:
        self._library, self._build, self._target = open_library(target, build.emulated_library), build, target
        self._call = self._library.call
        self._taken = ExitStack()
        self._modules: dict[bytes, int] = {}
        self._kernels: dict[str, int] = {}
        self._calls: dict[Call[CudaKernel], int] = {}
        self.is_emulated = build.emulated_library is not None

    def __exit__(self, *exception: object) -> None:
        with suppress(DeviceError):  # After a kernel's fault every call fails, and the process is replaced.
            self._taken.close()

    def _take(self, name: str, *arguments: Any, undo: str, until: ExitStack | None = None) -> int:
        """A handle, which is given back when `until` closes, or else with the device."""
        handle = c_void_p()
        self._call(name, *arguments, byref(handle))
        (until or self._taken).callback(self._call, undo, handle)
        return handle.value or 0

    # ---- Memory ----

    def allocate(self, count: int) -> int:
        return self._take("allocate", count + _SLACK_BYTES, undo="free")

    def fill(self, address: int, byte: int, count: int) -> None:
        self._call("fill", address, byte, count)

    def copy(self, destination: int, source: int, count: int) -> None:
        self._call("copy", destination, source, count, _ON_DEVICE)

    def upload(self, address: int, array: Array) -> None:
        array = np.ascontiguousarray(array)
        self._call("copy", address, array.ctypes.data, array.nbytes, _TO_DEVICE)

    def download(self, address: int, count: int) -> Array:
        library = self._library
        if count >= library.staging_bytes:
            library.staging_bytes = 0
            self._call("pin", 2 * count + 1, byref(library.staging))
            library.staging_bytes = 2 * count + 1
        self._call("copy", library.staging, address, count, _TO_HOST)
        return np.ctypeslib.as_array((ctypes.c_uint8 * count).from_address(library.staging.value or 0))

    # ---- Launching ----

    def _kernel(self, code: CudaKernel) -> int:
        if code.digest not in self._kernels:
            image = self._build.images[code.digest]
            if image not in self._modules:
                self._modules[image] = self._take("load", image, undo="unload")
            block = code.threads, code.shared_bytes, code.cluster
            info = symbol_of(code).encode(), *block, _numbers(code.signature.layout())
            self._kernels[code.digest] = self._take("kernel", self._modules[image], *info, undo="drop_kernel")
        return self._kernels[code.digest]

    def _bound(self, call: Call[CudaKernel]) -> int:
        """The runtime's `KernelCall`."""
        if call not in self._calls:
            code = call.code

            def evaluated(dims: Iterable[ix.Dim]) -> list[int]:
                return [ix.concrete(dim, call.sizes) for dim in dims]

            blocks = ix.concrete(code.fitted(self._build.processors).blocks, call.sizes)
            sizes = evaluated(size.expression for size in code.problem.sizes)
            prefetch = call.prefetch.address, call.prefetch.bytes // 16 * 16
            arguments = blocks, call.overlaps_previous, _numbers(call.addresses), _numbers(sizes), *prefetch
            handle = self._calls[call] = self._take("call", self._kernel(code), *arguments, undo="drop_call")

            if code.product:
                self._call("offload", handle, _numbers(evaluated(code.product)))
            for tensor in code.maps:
                start = ix.concrete(tensor.start, call.sizes)
                lists = [_numbers(evaluated(dims)) for dims in tensor.lists]
                self._call("add_map", handle, tensor.buffer, start, tensor.format.value.encode(), *lists)
        return self._calls[call]

    def time(self, chains: Sequence[Sequence[Call[CudaKernel]]], rounds: int, flush: Span) -> Array:
        with ExitStack() as graphs:
            is_dependent = self._target.has_dependent_launch
            handles = []
            for chain in chains:
                calls = _numbers(map(self._bound, chain))
                handles.append(self._take("capture", calls, is_dependent, undo="destroy", until=graphs))

            order = handles * (1 if self.is_emulated else 1 + rounds)
            times = np.empty(len(order))
            self._call("time", (c_void_p * len(order))(*order), len(order), *flush, times.ctypes.data)
        return times.reshape(-1, len(chains))[-rounds:]
