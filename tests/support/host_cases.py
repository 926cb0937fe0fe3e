"""Small models for testing the library writer, the host runtime and the loader."""

import functools

import numpy as np

from mlcc.ir import Builder, DType
from mlcc.ir import index as ix
from mlcc.library import write_library
from mlcc.options import Options, Precision
from tests.support.backends import BACKEND, lower_for

WIDTH = 8


def affine_graph(scale=1.0, names=("x", "shift", "y", "total", "rows")):
    """`y = x * weights + shift` and `total = sum(z)`, for 0 to 100 rows. `shift` is optional, and 1 by default."""
    x_name, shift_name, y_name, total_name, rows_name = names
    builder, rows = Builder(), ix.size(rows_name, 0, 4, 100)
    x = builder.input(x_name, DType.FLOAT32, (rows, WIDTH))
    z = builder.input("z", DType.INT32, (rows, 3))
    shift = builder.input(shift_name, DType.FLOAT32, (WIDTH,), np.ones(WIDTH, np.float32))
    y = builder.call("add", builder.call("multiply", x, builder.constant(affine_weights(scale))), shift)
    return builder.finish({y_name: y, total_name: builder.reshape(builder.reduce("add", z, (0, 1)), ())})


def affine_weights(scale=1.0):
    return np.arange(WIDTH, dtype=np.float32) * np.float32(scale)


def affine_feeds(rows, seed=0):
    """Small integers, so that every result is exact."""
    random = np.random.default_rng(seed)
    x = random.integers(-9, 9, (rows, WIDTH)).astype(np.float32)
    return {"x": x, "z": random.integers(0, 9, (rows, 3), np.int32)}


def check_affine(outputs, feeds, scale=1.0):
    y, total = map(np.asarray, outputs)
    np.testing.assert_array_equal(y, feeds["x"] * affine_weights(scale) + feeds.get("shift", 1), strict=True)
    np.testing.assert_array_equal(total, np.array(feeds["z"].sum(), np.int32), strict=True)


def product_graph():
    """Two float16 GEMMs, whose kernels reach the input through a tensor map. Returns the graph and its weights."""
    builder = Builder()
    weights = np.random.default_rng(0).integers(-1, 2, (2, 64, 64)).astype(np.float16)
    x = builder.input("x", DType.FLOAT16, (ix.size("rows", 0, 128, 256), 64))
    y = builder.matmul(
        builder.call("abs", builder.matmul(x, builder.constant(weights[0]))), builder.constant(weights[1])
    )
    return builder.finish({"y": y}), weights


@functools.cache
def affine_program(scale=1.0, backend=BACKEND):
    return lower_for(affine_graph(scale), Options(precision=Precision.FP32), backend)


def write_affine(folder, name="model", scale=1.0, backend=BACKEND, manifest=None, **keywords):
    write_library(folder, name, affine_program(scale, backend), backend, manifest or {}, **keywords)
    return folder


def contents(folder):
    """Every file's bytes, by its relative path."""
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
