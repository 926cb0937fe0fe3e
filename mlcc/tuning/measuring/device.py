"""The measuring library, through ctypes."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from ctypes import byref, c_bool, c_char_p, c_int, c_int64, c_size_t, c_uint32, c_uint64, c_void_p
from functools import cache
from pathlib import Path
from typing import Any, Self

import numpy as np

from mlcc.errors import DeviceError
from mlcc.ir import Array
from mlcc.ir import index as ix
from mlcc.ir.evaluate import Sizes
from mlcc.plan.problems import Format
from mlcc.targets.cuda.template import Im2colMap, KernelCode, TensorMap
from mlcc.targets.cuda.toolchain import scratch_folder
from mlcc.targets.gpus import Target
from mlcc.tuning.measuring.builder import Build, measuring_library, symbol_of

_TO_DEVICE, _TO_HOST, _ON_DEVICE = 1, 2, 3  # cudaMemcpyKind
_MAP_FORMATS = (Format.FLOAT16, Format.BFLOAT16, Format.TFLOAT32, Format.FLOAT32)
_MAP_AXES, _MAP_BYTES = 5, 128
_SLACK_BYTES = 256  # A model's buffers are padded too, and a vector load may reach into that.


class _MapLayout(ctypes.Structure):
    """As in the runtime's description.h."""

    _fields_ = (
        ("place", c_int64 * 2),
        ("start", c_int64),
        *((name, c_int) for name in ("format", "rank", "swizzle_bytes")),
        ("is_im2col", c_bool),
        *((name, c_uint64 * _MAP_AXES) for name in ("shape", "strides")),
        *((name, c_uint32 * _MAP_AXES) for name in ("box", "steps")),
        *((name, c_int * _MAP_AXES) for name in ("lower", "upper")),
    )

    @staticmethod
    def of(one: TensorMap | Im2colMap, sizes: Sizes) -> _MapLayout:
        def values(dims: Sequence[ix.Dim]) -> tuple[int, ...]:
            return tuple(ix.concrete(dim, sizes) for dim in dims)

        shape = values(one.shape)
        layout = _MapLayout(format=_MAP_FORMATS.index(one.format), rank=len(shape), swizzle_bytes=one.swizzle_bytes)
        layout.start = ix.concrete(one.start, sizes) if min(shape) > 0 else 0
        layout.shape, layout.strides = tuple(max(extent, 1) for extent in shape), values(one.strides)
        if isinstance(one, TensorMap):
            layout.box, layout.steps = one.box, (1,) * _MAP_AXES
        else:
            layout.is_im2col, layout.box = True, (one.channels, one.pixels)
            layout.steps = (1, *one.steps, *(1,) * _MAP_AXES)[:_MAP_AXES]
            layout.lower, layout.upper = values(one.lower), values(one.upper)
        return layout


class Launch(ctypes.Structure):
    """As in library.cpp."""

    _fields_ = (
        ("kernel", c_void_p),
        ("parameters", c_char_p),
        *((name, c_int) for name in ("parameter_bytes", "blocks", "threads", "shared_bytes", "cluster", "dependent")),
    )


class _Library:
    def __init__(self, path: Path) -> None:
        self._functions = ctypes.CDLL(str(path))
        self.staging, self.staging_bytes = c_void_p(), 0
        self.call("open", ctypes.sizeof(_MapLayout))

    def call(self, name: str, *arguments: Any) -> None:
        """Every integer parameter, addresses included, is a machine word."""
        function = getattr(self._functions, f"measure_{name}")
        function.restype = c_char_p
        if message := function(*(c_size_t(one) if isinstance(one, int) else one for one in arguments)):
            raise DeviceError(message.decode(errors="replace"))


@cache
def open_library(target: Target, emulated: Path | None = None) -> _Library:
    """Starts CUDA, unless this process has already."""
    if emulated:
        return _Library(emulated)
    with scratch_folder({}) as folder:
        (folder / "measuring.so").write_bytes(measuring_library(target))
        return _Library(folder / "measuring.so")


class Device:
    """The GPU or the emulator, for one job. Leaving it frees all that the job took. Addresses are integers."""

    def __init__(self, build: Build, target: Target) -> None:
        self._library, self._build, self._target = open_library(target, build.emulated_library), build, target
        self._call = self._library.call
        self._modules: dict[bytes, int] = {}
        self._taken = ExitStack()
        self.is_emulated = build.emulated_library is not None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with suppress(DeviceError):  # After a kernel's fault every call fails, and the process is replaced.
            self._taken.close()

    def _take(self, name: str, *arguments: Any, undo: str = "") -> int:
        handle = c_void_p()
        self._call(name, *arguments, byref(handle))
        if undo:
            self._taken.callback(self._call, undo, handle)
        return handle.value or 0

    def allocate(self, count: int) -> int:
        return self._take("allocate", count + _SLACK_BYTES, undo="free")

    def fill(self, address: int, byte: int, count: int) -> None:
        self._call("fill", address, byte, count)

    def copy(self, destination: int, source: int, count: int) -> None:
        self._call("copy", destination, source, count, _ON_DEVICE)

    def upload(self, address: int, array: Array, count: int) -> None:
        """Writes `count` bytes: those of the array, over and over."""
        array = np.ascontiguousarray(array)
        self._call("copy", address, array.ctypes.data, min(array.nbytes, count), _TO_DEVICE)
        self.repeat(address, array.nbytes, count)

    def repeat(self, address: int, period: int, count: int) -> None:
        """Fills `count` bytes with copies of the first `period`."""
        while 0 < period < count:
            self.copy(address + period, address, min(period, count - period))
            period *= 2

    def download(self, address: int, count: int) -> Array:
        """Bytes that stay valid until the next download."""
        library = self._library
        if count >= library.staging_bytes:
            library.staging_bytes = 0
            self._call("pin", 2 * count + 1, byref(library.staging))
            library.staging_bytes = 2 * count + 1
        self._call("copy", library.staging, address, count, _TO_HOST)
        return np.ctypeslib.as_array((ctypes.c_uint8 * count).from_address(library.staging.value or 0))

    def launcher(self, code: KernelCode, sizes: Sizes) -> Callable[..., Launch]:
        """Loads a kernel. The result makes a launch from its buffers, whether it overlaps, and what it prefetches."""
        symbol = symbol_of(code)
        image = self._build.images[symbol]
        if image not in self._modules:
            self._modules[image] = self._take("load", image, undo="unload")
        kernel = self._take("kernel", self._modules[image], symbol.encode(), code.shared_bytes, code.cluster)
        layouts = [_MapLayout.of(one, sizes) for one in code.maps]
        values = [ix.concrete(size.expression, sizes) for size in code.sizes]
        shape = ix.concrete(code.blocks, sizes), code.threads, code.shared_bytes, code.cluster

        @cache
        def encode(number: int, address: int) -> bytes:
            encoded = ctypes.create_string_buffer(_MAP_BYTES)
            self._call("encode", byref(layouts[number]), address, encoded)
            return encoded.raw

        def launch(addresses: Sequence[int], overlaps: bool, prefetch: tuple[int, int] = (0, 0)) -> Launch:
            maps = b"".join(encode(number, addresses[one.buffer]) for number, one in enumerate(code.maps))
            overlaps = overlaps and self._target.has_dependent_launch
            parameters = maps + struct.pack(f"={len(addresses) + 1}Q", *addresses, prefetch[0])
            parameters += struct.pack(f"={len(values) + 2}i", *values, prefetch[1], overlaps)
            return Launch(kernel, parameters, len(parameters), *shape, False)

        return launch

    def time(self, chains: Sequence[Sequence[Launch]], rounds: int, flush: tuple[int, int] = (0, 0)) -> Array:
        """The microseconds `[round, chain]` of each chain as a graph, taking turns, after a round to warm up.

        `flush` is the address and size of memory to overwrite before each, which empties the cache.
        """
        with ExitStack() as graphs:
            handles = []
            for chain in chains:
                launches, handle = (Launch * len(chain))(*chain), c_void_p()
                for position in range(1, len(chain)):
                    launches[position].dependent = self._target.has_dependent_launch
                self._call("capture", launches, len(chain), byref(handle))
                graphs.callback(self._call, "destroy", handle)
                handles.append(handle)
            order = handles * (1 if self.is_emulated else 1 + rounds)
            times = np.empty(len(order))
            self._call("time", (c_void_p * len(order))(*order), len(order), *flush, times.ctypes.data)
        return times.reshape(-1, len(chains))[-rounds:]
