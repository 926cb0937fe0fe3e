"""The CPU's products of bytes, and of floats by quantised weights."""

import numpy as np
import pytest

from mlcc.ir import DType
from mlcc.ir import scalar as sc
from mlcc.problems import Codes, Format, Gemm
from mlcc.targets.cpu import toolchain
from tests.support.cpus import NARROW, WIDE, on_cpus
from tests.support.execution import backend_for
from tests.support.products import LENGTH, check_exactly, sampler_or_best
from tests.support.quantised import (
    QuantisedProducts,
    float8_kinds,
    integer_kinds,
    other_packed_readers,
    packed_kinds,
    stored_bytes,
    tied_embeddings,
)


def gemms_of(program):
    return [kernel.problem for kernel in program.plan.kernels if isinstance(kernel.problem, Gemm)]


@on_cpus(WIDE)
def test_integer_sums_are_exact():
    program = check_exactly(integer_kinds(), sampler_or_best(0, template="gemm"))
    assert [gemm.format for gemm in gemms_of(program)] == [Format.INT8] * 14  # All but the depthwise convolution.


@on_cpus(NARROW)
def test_they_are_exact_without_vnni(monkeypatch):
    monkeypatch.setattr(toolchain, "_KERNEL_FLAGS", (*toolchain._KERNEL_FLAGS, "-D__builtin_cpu_supports(x)=0"))
    check_exactly(integer_kinds(), sampler_or_best(1, template="gemm"))


@on_cpus(WIDE)
@pytest.mark.parametrize(
    ("dtype", "rows"), [(DType.FLOAT32, 1), pytest.param(DType.FLOAT16, 7, marks=pytest.mark.slow)]
)
def test_few_rows_unpack_weights_in_registers(dtype, rows):
    program = check_exactly(packed_kinds(dtype, rows), sampler_or_best(0, unpack="registers"))
    assert [launch.usual.schedule.knobs.get("unpack") for launch in program.launches] == ["registers"] * 9


@on_cpus(NARROW, races=True)
def test_many_rows_share_an_unpacked_panel():
    program = check_exactly(packed_kinds(DType.FLOAT16, LENGTH), sampler_or_best(0, unpack="panel"))
    assert all(isinstance(gemm.right.layout, Codes) for gemm in gemms_of(program))


@on_cpus(WIDE)
def test_batches_convolutions_and_tables_read_packed_weights():
    program = check_exactly(other_packed_readers(DType.FLOAT32), None)
    assert [type(gemm.right.layout) for gemm in gemms_of(program)] == [Codes, Codes]


@on_cpus(WIDE)
def test_tied_embeddings_are_stored_once():
    program = check_exactly(tied_embeddings(DType.FLOAT32, 9), None)
    assert stored_bytes(program, backend_for()) < 1.1 * 1000 * 248 * 4


@on_cpus(NARROW)
def test_float8_is_only_stored():
    program = check_exactly(float8_kinds(), None)
    assert {gemm.format for gemm in gemms_of(program)} == {Format.FLOAT32}


def byte_block_kinds(rows):
    """Every block of a row has 127 as its largest magnitude, so that rounding it to bytes changes nothing."""
    p = QuantisedProducts(DType.FLOAT32)
    encodings = [
        (range(-8, 8), 32, False),
        (range(16), 16, True),
        (range(-128, 128), 64, False),
        (range(256), 32, True),
    ]
    for number, (levels, group, has_zero) in enumerate(encodings):
        peaks = p.b.constant(np.where(np.arange(192) % group == 5, -127, 0), DType.FLOAT32)
        x = p.b.map(lambda x, peak: sc.where(peak < 0, peak, x * 40), p.input(rows, 192), peaks)
        weights = p.packed(levels, (192, (44, 75)[number % 2]), group=group, has_zero=has_zero)
        p.outputs[f"y{number}"] = p.b.matmul(x, weights, byte_block=group)
    return p.finish()


@on_cpus(WIDE, races=True)
@pytest.mark.parametrize("has_vnni", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_blocks_of_bytes_are_multiplied_exactly(has_vnni, monkeypatch):
    if not has_vnni:
        monkeypatch.setattr(toolchain, "_KERNEL_FLAGS", (*toolchain._KERNEL_FLAGS, "-D__builtin_cpu_supports(x)=0"))
    program = check_exactly(byte_block_kinds(LENGTH), sampler_or_best(0, template="byte_blocks"))
    assert [gemm.rounds_to_bytes for gemm in gemms_of(program)] == [backend_for().multiplies_byte_blocks] * 4
