"""This machine's processor as the tuner's device, through the measuring library."""

from __future__ import annotations

import ctypes
import mmap
from collections.abc import Sequence
from contextlib import ExitStack
from ctypes import byref, c_int64, c_size_t, c_void_p
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from mlcc.errors import DeviceError
from mlcc.ir import Array
from mlcc.ir import index as ix
from mlcc.targets.cpu.kernel import CpuKernel
from mlcc.targets.cpu.levels import Level
from mlcc.targets.cpu.measuring.builder import SYMBOL, shared_library
from mlcc.targets.cpu.toolchain import BACKEND_FOLDER, find_compiler
from mlcc.targets.host.library import runtime_sources
from mlcc.targets.measuring import Build, Call, Device, Span
from mlcc.targets.toolchain.tools import scratch_folder

_ENOUGH_US, _MOST_ROUNDS = 30_000, 60  # A CPU has other work, so it takes more rounds than a GPU to find a quiet one.
_UNITS = ("library.cpp", "runtime/failure.cpp", "runtime/pool.cpp", "runtime/system.cpp")


def _load(image: bytes) -> ctypes.CDLL:
    with scratch_folder({}) as folder:
        (folder / "measuring.so").write_bytes(image)
        return ctypes.CDLL(str(folder / "measuring.so"))


class _Library:
    def __init__(self, image: bytes) -> None:
        self.functions = _load(image)
        self.functions.measure_error.restype = ctypes.c_char_p
        self.functions.measure_time.restype = ctypes.c_double
        threads = ctypes.c_int()
        self.check(self.functions.measure_threads(byref(threads)))
        self.threads = threads.value

    def check(self, status: int) -> None:
        if status:
            raise DeviceError(self.functions.measure_error().decode(errors="replace"))


@cache
def open_library(level: Level) -> _Library:
    gxx = find_compiler(level)
    files = runtime_sources(BACKEND_FOLDER) | {
        "library.cpp": Path(__file__).with_name("library.cpp").read_text("utf-8")
    }
    return _Library(shared_library(gxx, [gxx.compile(unit, files, ["-O2"]) for unit in _UNITS]))


class CpuDevice(Device[CpuKernel]):
    is_emulated = False

    def __init__(self, build: Build, level: Level) -> None:
        self._library, self._build = open_library(level), build
        self._memory: list[Array] = []
        self._kernels: dict[str, Any] = {}

    def __exit__(self, *exception: object) -> None:
        self._memory.clear()

    # ---- Memory ----

    def allocate(self, count: int) -> int:
        self._memory.append(np.frombuffer(mmap.mmap(-1, count + 1, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS), np.uint8))
        self._memory[-1].fill(0)  # Until they are written, all its pages are one.
        return int(self._memory[-1].ctypes.data)

    def fill(self, address: int, byte: int, count: int) -> None:
        ctypes.memset(address, byte, count)

    def copy(self, destination: int, source: int, count: int) -> None:
        ctypes.memmove(destination, source, count)

    def upload(self, address: int, array: Array) -> None:
        array = np.ascontiguousarray(array)
        self.copy(address, array.ctypes.data, array.nbytes)

    def download(self, address: int, count: int) -> Array:
        return np.frombuffer(ctypes.string_at(address, count), np.uint8)

    # ---- Launching ----

    def _fields(self, call: Call[CpuKernel]) -> tuple[Any, Any, Any]:
        """Those of the library's `Call`."""
        code = call.code
        if code.digest not in self._kernels:
            self._kernels[code.digest] = _load(self._build.images[code.digest])[SYMBOL]
        sizes = [ix.concrete(size.expression, call.sizes) for size in code.problem.sizes]
        return (
            self._kernels[code.digest],
            (c_void_p * len(call.addresses))(*call.addresses),
            (c_int64 * len(sizes))(*sizes),
        )

    def time(self, chains: Sequence[Sequence[Call[CpuKernel]]], rounds: int, flush: Span) -> Array:
        functions, team = self._library.functions, c_void_p()
        codes = [call.code for chain in chains for call in chain]
        scratch = (
            max((code.shared_bytes for code in codes), default=0),
            max((code.thread_bytes for code in codes), default=0),
        )
        fields = [[field for call in chain for field in self._fields(call)] for chain in chains]
        tables = [(c_void_p * len(own))(*(ctypes.cast(field, c_void_p) for field in own)) for own in fields]

        def time_once(table: ctypes.Array[c_void_p]) -> float:
            arguments = c_size_t(len(table) // 3), c_void_p(flush.address), c_size_t(flush.bytes)
            return float(functions.measure_time(team, table, *arguments))

        with ExitStack() as stack:
            self._library.check(functions.measure_open(*map(c_size_t, scratch), byref(team)))
            stack.callback(functions.measure_close, team)
            warming_us = max(sum(map(time_once, tables)) / len(tables), 1)
            rounds = max(rounds, min(round(_ENOUGH_US / warming_us), _MOST_ROUNDS))
            return np.array([list(map(time_once, tables)) for _ in range(rounds)])
