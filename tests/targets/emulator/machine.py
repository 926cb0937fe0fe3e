"""Builds this folder's test kernels into an emulated library, and drives it from Python."""

import ctypes
import shutil
import struct
from pathlib import Path

import numpy as np

from mlcc.targets.emulator.build import build_emulated
from mlcc.targets.gpus import TARGETS

HERE = Path(__file__).parent
HOPPER = TARGETS["sm_90"]
MAP_TYPES = {"uint8": 0, "float16": 6, "float32": 7, "bfloat16": 9, "tfloat32": 11}
SWIZZLES = {0: 0, 32: 1, 64: 2, 128: 3}


class LaunchError(Exception):
    pass


def write_source(folder, *kernels):
    """Lays out `folder` as a compiled model's `src`."""
    for subfolder, names in {"kernels": kernels, "include": ["arguments.cuh"], "": ["launcher.cpp"]}.items():
        (folder / subfolder).mkdir(parents=True, exist_ok=True)
        for name in names:
            shutil.copy(HERE / name, folder / subfolder)
    return folder


def c_array(kind, values):
    return None if values is None else (kind * max(len(values), 1))(*values)


def address(array):
    return ctypes.c_void_p(array.ctypes.data)


def arguments(out=None, source=None, values=(), maps=()):
    """The bytes of `Arguments`."""
    pointers = [0 if array is None else array.ctypes.data for array in (out, source)]
    return b"".join(maps).ljust(256, b"\0") + struct.pack("2P12i", *pointers, *values, *[0] * (12 - len(values)))


class Machine:
    def __init__(self, folder, *, strict, target=HOPPER):
        self.library = ctypes.CDLL(str(build_emulated(folder, strict=strict, target=target)))
        self.library.mlcc_emulator_malloc.restype = ctypes.c_void_p
        self.reset()

    def reset(self, seed=0):
        self.library.mlcc_emulator_clear_fault()
        self.library.mlcc_emulator_reset_counters()
        self.library.mlcc_emulator_set_seed(ctypes.c_uint64(seed))
        return self

    def call(self, name, *values):
        function = self.library[name]
        function.restype = ctypes.c_char_p
        if error := function(*values):
            raise LaunchError(error.decode())

    def empty(self, shape, dtype=np.float32):
        """An array in fresh device memory."""
        size = int(np.prod(shape)) * np.dtype(dtype).itemsize
        pointer = self.library.mlcc_emulator_malloc(ctypes.c_size_t(size))
        return np.frombuffer((ctypes.c_char * size).from_address(pointer), dtype).reshape(shape)

    def array(self, values, dtype=np.float32):
        result = self.empty(np.shape(values), dtype)
        result[...] = values
        return result

    def launch(
        self, name, *parts, grid=(1,), threads=128, shared=0, cluster=1, dependent=False, cooperative=False, **more
    ):
        """`parts` and `more` go to `arguments`."""
        blocks = c_array(ctypes.c_uint, [*grid, 1, 1])
        packed = arguments(*parts, **more)
        self.call("launch", name.encode(), blocks, threads, shared, cluster, dependent, cooperative, packed)

    def tensor_map(self, array, box, *, kind=None, swizzle=0, steps=None, lower=None, upper=None):
        """All but `array` are innermost first."""
        place = self.empty(128, np.uint8)
        self.call(
            "encode",
            *(address(place), MAP_TYPES[kind or array.dtype.name], array.ndim, address(array)),
            c_array(ctypes.c_uint64, array.shape[::-1]),
            c_array(ctypes.c_uint64, array.strides[::-1][1:]),
            c_array(ctypes.c_uint32, box),
            c_array(ctypes.c_uint32, steps or [1] * array.ndim),
            *(SWIZZLES[swizzle], c_array(ctypes.c_int, lower), c_array(ctypes.c_int, upper)),
        )
        return place.tobytes()

    def counters(self):
        values = (ctypes.c_uint64 * 3)()
        self.library.mlcc_emulator_counters(values)
        return tuple(values)
