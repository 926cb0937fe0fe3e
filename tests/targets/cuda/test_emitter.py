"""The instructions that nvcc makes of the emitter's loads, stores and reductions, and the values of its literals.

Whether the loads, stores and reductions are right, the templates' tests check.
"""

import math
import re

import numpy as np
import pytest

from mlcc.ir import Builder, DType
from mlcc.ir import index as ix
from mlcc.ir import scalar as sc
from mlcc.problems import Access, LoopNest, Slot, Store
from mlcc.targets.cuda.codegen import source
from mlcc.targets.cuda.codegen.emitter import Emitter
from mlcc.targets.cuda.kernel import CudaKernel
from mlcc.targets.cuda.toolchain.nvcc import INCLUDE_FOLDER
from mlcc.targets.cuda.toolchain.tools import find_toolchain
from mlcc.targets.toolchain.tools import run_tool, scratch_folder
from tests.support.execution import run_graph

HALF = DType.FLOAT16
CHUNK, LANE = ix.variable("chunk", 10), ix.variable("lane", 8)
POSITION = CHUNK * 8 + LANE


def load(offset, *mask):
    return sc.load(HALF, 0, offset, mask)


def row_reduction(combine, change=lambda value: value):
    return sc.reduction(combine, [1000], lambda at: change(load(at[0] * 80 + POSITION)))


LARGEST = row_reduction("maximum")
STORED = {
    "aligned": [load(POSITION)],
    "shifted": [load(POSITION + 2)],
    "masked_whole": [load(POSITION - 16, POSITION - 16)],
    "masked_tail": [load(POSITION, 76 - POSITION)],
    "strided": [load(POSITION * 2)],
    "broadcast": [load(POSITION // 8)],
    "two_copies": [load(POSITION), load(POSITION + 80)],
    "sum": [row_reduction("add")],
    "sum_and_maximum": [row_reduction("add"), LARGEST],
    "sum_less_maximum": [row_reduction("add", lambda value: value - LARGEST)],
}


def kernel_source(name, values):
    stores = tuple(Store(1, POSITION + 80 * number, value) for number, value in enumerate(values))
    problem = LoopNest((Slot(HALF, Access.READ), Slot(HALF, Access.WRITE)), stores, False, (CHUNK,))
    emitter = Emitter(problem, LANE)
    emitter.stores(stores)

    run = source.method("void run(const Parameters& p, int chunk)", emitter.lines)
    kernel = CudaKernel(problem=problem, header="kernel.cuh", definitions=[run], blocks=1, threads=10)
    space = f"{name}_parts"
    return f"{kernel.body(space)}\n{source.entry_point(name, 10, 1, space, f'{space}::run(p, threadIdx.x);')}\n"


@pytest.fixture(scope="module")
def ptx():
    """Of a kernel for each entry of `STORED`."""
    toolchain, text = find_toolchain(), "".join(kernel_source(*entry) for entry in STORED.items())
    with scratch_folder({"kernels.cu": text}) as folder:
        flags = ["-ptx", "-std=c++17", "-O3", "-arch=sm_80", f"-I{INCLUDE_FOLDER}"]
        run_tool([toolchain.nvcc, "-ccbin", toolchain.gxx, *flags, "kernels.cu"], folder)
        entries = (folder / "kernels.ptx").read_text().split(".entry ")[1:]
    return {entry.partition("(")[0]: entry for entry in entries}


def load_bytes(ptx):
    """Of each instruction that loads from global memory."""
    found = re.findall(r"ld\.global\S*?(?:\.v(\d))?\.[a-z](\d+)\s", ptx)
    return [int(count or 1) * int(bits) // 8 for count, bits in found]


@pytest.mark.parametrize(
    ("name", "expected"),
    [("aligned", [16]), ("shifted", [4] * 4), ("masked_whole", [16]), ("strided", [2] * 8), ("broadcast", [2])],
)
def test_a_load_is_as_wide_as_its_address_allows(name, expected, ptx):
    assert load_bytes(ptx[name]) == expected


def test_a_mask_that_cuts_the_last_vector_leaves_the_others_whole(ptx):
    assert set(load_bytes(ptx["masked_tail"])) == {16, 2}


def test_all_loads_come_before_the_first_store(ptx):
    assert re.findall(r"(ld|st)\.global", ptx["two_copies"]) == ["ld", "ld", "st", "st"]


def test_independent_reductions_share_a_loop_and_its_loads(ptx):
    assert ptx["sum_and_maximum"].count("bra") == ptx["sum"].count("bra")
    assert load_bytes(ptx["sum_and_maximum"]) == load_bytes(ptx["sum"])


def test_what_a_loop_does_not_change_is_computed_before_it(ptx):
    """Each loop's label is followed by its own branch back, so neither is inside the other."""
    first, back, second, back_again = re.findall(r"\$L__\w+", ptx["sum_less_maximum"])
    assert first == back != second == back_again


def test_literals_keep_every_bit():
    literals = {DType.FLOAT32: [0.1, -math.inf], DType.FLOAT64: [-0.0, 0.1], DType.INT64: [-(2**63)]}
    b, outputs, expected = Builder(), {}, {}
    chosen = b.input("chosen", DType.BOOL, [1])
    for dtype, values in literals.items():
        for value in values:
            name, options = f"{dtype} {value}", (sc.literal(value, dtype), sc.literal(1, dtype))
            outputs[name] = b.map(lambda wanted, options=options: sc.where(wanted, *options), chosen, dtype=dtype)
            expected[name] = np.array(value, dtype.numpy).tobytes()

    found = run_graph(b.finish(outputs), {"chosen": np.array([True])}, precision="fp32", level=0)
    assert {name: array.tobytes() for name, array in found.items()} == expected
