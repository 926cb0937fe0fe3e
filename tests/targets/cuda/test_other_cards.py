"""Cards other than a target's usual one, and the rarer architectures."""

import ctypes
import re
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from mlcc.errors import DeviceError
from mlcc.ir import DType, interpret
from mlcc.ir import index as ix
from mlcc.library import write_library
from mlcc.options import Options
from mlcc.runtime import Model
from mlcc.targets.backend import find_backend
from mlcc.targets.cuda.backend import CudaBackend
from mlcc.targets.cuda.toolchain.nvcc import compile_kernels
from mlcc.targets.emulator.build import build_emulated
from mlcc.targets.gpus import TARGETS
from tests.support.backends import lower_for
from tests.support.products import Products, feeds_for, same

SMALL_CARD = replace(TARGETS["sm_90"], multiprocessors=3)
PROBE = Path(__file__).parents[2] / "runtime"

BULK_COPIES = """#include <mlcc/ptx.cuh>
extern "C" __global__ void copy(const char* source) {
  unsigned char* shared = ptx::shared_base();
  uint64_t* barrier = reinterpret_cast<uint64_t*>(shared + 1024);
  ptx::bulk_load(shared, source, 16, barrier);
  ptx::bulk_load_streaming(shared, source, 16, barrier);
  ptx::tma_load<2>(shared, source, barrier, {0, 0});
}
"""


def persistent_schedule(problem, ranked):
    return next(
        schedule for schedule in ranked if schedule.template == "stem" or schedule.knobs.get("order") == "persistent"
    )


@pytest.fixture(scope="module")
def persistent(tmp_path_factory):
    """A GEMM and a stem whose blocks take several tiles each, with a probe that sees their grids."""
    products = Products(DType.FLOAT16)
    products.matmul("gemm", products.input(1400, 64), products.weights(64, 128))
    products.conv("stem", products.planar(16, 40, 40, 3), 16, [same(3), same(3)])
    graph = products.finish()
    backend = CudaBackend(SMALL_CARD)
    program = lower_for(graph, Options(), backend, choose=persistent_schedule)

    folder = tmp_path_factory.mktemp("persistent") / "build"
    write_library(folder, "model", program, backend, {}, link=False)
    for name in ("probe.h", "probe.cpp"):
        shutil.copy(PROBE / name, folder / "src/runtime")
    header = folder / "src/runtime/device.h"
    header.write_text('#include "probe.h"\n' + header.read_text())
    return graph, [launch.usual.code for launch in program.launches], folder


@pytest.mark.parametrize("multiprocessors", [2, 3, 4])
def test_persistent_grids_follow_the_card(multiprocessors, persistent):
    graph, codes, folder = persistent
    library = build_emulated(folder / "src", target=replace(SMALL_CARD, multiprocessors=multiprocessors))
    feeds = feeds_for(graph, {})
    with Model(library) as model:
        for found, expected in zip(model.run(None, feeds), interpret(graph, feeds).values(), strict=True):
            np.testing.assert_array_equal(found, expected)

    take_grids = ctypes.CDLL(library).probe_take_grids
    take_grids.restype = ctypes.c_char_p
    grids = list(map(int, take_grids().split()))
    assert grids == [code.grid.resident * multiprocessors for code in codes]
    assert grids == [ix.concrete(code.fitted(multiprocessors).blocks) for code in codes]  # What the tuner measures.


@pytest.mark.parametrize("name", ["sm_87", "sm_103", "sm_121"])
def test_native_is_a_target_on_every_supported_gpu(name, monkeypatch):
    monkeypatch.setattr("mlcc.runtime.gpu.native_target", lambda: name)
    assert find_backend("native").architecture is find_backend(name).architecture is TARGETS[name]


def test_native_on_an_unsupported_gpu_names_it(monkeypatch):
    monkeypatch.setattr("mlcc.runtime.gpu.native_target", lambda: "sm_70")
    with pytest.raises(DeviceError, match="this GPU, which is sm_70"):
        find_backend("native")


@pytest.mark.parametrize("name", ["sm_120", "sm_121"])
def test_bulk_copies_make_no_call_into_the_driver(name):
    (kernel,) = compile_kernels([BULK_COPIES], TARGETS[name])
    assert b".text.copy" in kernel.image
    assert not re.search(rb"__cuda_syscall\w+", kernel.image)
