"""The 8-bit formats, and quantised weights, in the GPU's GEMM templates."""

import numpy as np
import pytest

from mlcc.description.kernel_forms import forms_of as forms_of_launch
from mlcc.ir import DType
from mlcc.ir.quantisation import Dequantised
from mlcc.options import Options
from mlcc.problems import Codes, Format, Gemm
from tests.support.backends import lower_for
from tests.support.execution import backend_for, relative_error, run_graph
from tests.support.products import LENGTH, best_of, check_exactly, same, sampler_or_best, spills_of
from tests.support.quantised import (
    E4M3,
    QuantisedProducts,
    float8_kinds,
    integer_kinds,
    other_packed_readers,
    packed_kinds,
    stored_bytes,
    tied_embeddings,
)

slow = pytest.mark.slow


def gemm_launches(program):
    return [launch for launch in program.launches if isinstance(launch.kernel.problem, Gemm)]


def forms_of(program):
    return {(launch.usual.schedule.template, launch.kernel.problem.format) for launch in gemm_launches(program)}


@pytest.mark.parametrize(
    ("target", "wanted"),
    [
        ("sm_90", {"template": "wgmma", "split_k": 1}),
        ("sm_80", {"template": "mma"}),
        pytest.param("sm_90", {"template": "wgmma", "split_k": 2}, marks=slow),
    ],
    ids=str,
)
def test_integer_sums_are_exact(target, wanted):
    program = check_exactly(integer_kinds(), sampler_or_best(0, **wanted), target=target)
    assert (wanted["template"], Format.INT8) in forms_of(program)


def test_a_few_rows_of_bytes_stream_and_a_stem_multiplies_halves():
    p = QuantisedProducts(DType.UINT8)
    p.matmul("vector", p.fed(3, 4104, zero=9), p.bytes(4104, 44))
    p.integer_conv("stem", p.fed(2, 9, 21, 3, zero=114), 32, [same(7, 2)] * 2)
    program = check_exactly(p.finish(), lambda _, schedules: min(schedules, key=lambda x: x.template[:2] != "st"))
    assert forms_of(program) == {("stream", Format.INT8), ("stem", Format.FLOAT16)}


@pytest.mark.parametrize(("target", "template"), [("sm_90", "wgmma"), ("sm_89", "mma")])
def test_float8_products(target, template):
    program = check_exactly(float8_kinds(), sampler_or_best(0, template=template), target=target)
    assert (template, Format.FLOAT8) in forms_of(program)


@pytest.mark.parametrize(("template", "rows"), [("wgmma", 64), ("mma", 64), ("stream", 2)])
def test_float8_sums_are_promoted(template, rows):
    """Left in the tensor core, these sums would be 7% short."""
    p, depth = QuantisedProducts(DType.FLOAT32), 4096
    x, weights = (p.random.uniform(0, 8, shape).astype(E4M3.numpy) for shape in ((rows, depth), (depth, 32)))
    codes = p.b.map(lambda value: value, p.input(rows, depth), dtype=E4M3), p.b.constant(weights)
    one, zero = p.b.constant(1, DType.FLOAT32), p.b.constant(0, E4M3)
    p.matmul("y", *(Dequantised(operand, one, zero, DType.FLOAT32).build(p.b) for operand in codes))

    found = run_graph(p.finish(), {"x0": x.astype(np.float32)}, choose=best_of(template))["y"]
    assert 0 < relative_error(found, x.astype(np.float64) @ weights.astype(np.float64)) < 1e-3


@pytest.mark.parametrize(
    ("dtype", "precision", "rows", "copy"),
    [
        (DType.FLOAT16, "tf32", 1, "bulk"),
        (DType.FLOAT32, "fp32", 3, "async"),
        pytest.param(DType.FLOAT32, "tf32", 9, "bulk", marks=slow),
        pytest.param(DType.BFLOAT16, "tf32", 16, "async", marks=slow),
    ],
)
def test_a_gemv_unpacks_its_weights(dtype, precision, rows, copy):
    program = check_exactly(packed_kinds(dtype, rows), sampler_or_best(0, copy=copy), precision=precision)
    assert [launch.usual.schedule.template for launch in program.launches] == ["stream"] * 8  # Siblings share one.


@pytest.mark.parametrize("dtype", [DType.FLOAT16, DType.FLOAT32, pytest.param(DType.BFLOAT16, marks=slow)])
def test_a_tiled_gemm_unpacks_its_weights(dtype):
    program = check_exactly(packed_kinds(dtype, LENGTH), sampler_or_best(0, template="mma"))
    assert all(isinstance(launch.kernel.problem.right.layout, Codes) for launch in gemm_launches(program))


def test_both_read_one_packing():
    few, many = (check_exactly(other_rows(rows), None).launches[0].usual for rows in (1, 100))
    assert (few.schedule.template, many.schedule.template) == ("stream", "mma")
    assert list(few.code.packing.values()) == list(many.code.packing.values())


@pytest.mark.parametrize(("template", "rows"), [("stream", 9), ("mma", 40), ("wgmma", 40)])
def test_tied_embeddings_are_stored_once(template, rows):
    program = check_exactly(tied_embeddings(DType.FLOAT16, rows), best_of(template))
    assert stored_bytes(program, backend_for()) < 1.3 * 1000 * 248 * 2


def test_packed_weights_are_a_form_of_their_own():
    (launch,) = lower_for(other_rows(1), Options()).launches
    assert forms_of_launch("sm_90", launch, in_megakernel=False) == ["sm_90 stream Float16 packed copy=bulk"]


def other_rows(rows):
    p = QuantisedProducts(DType.FLOAT16)
    p.wide_matmul("y", p.input(rows, 576), p.packed(range(-8, 8), (576, 2048), group=32))
    return p.finish()


@pytest.mark.parametrize(("dtype", "precision"), [(DType.FLOAT16, "tf32"), (DType.FLOAT32, "fp32")])
def test_batches_convolutions_and_tables_read_packed_weights(dtype, precision):
    program = check_exactly(other_packed_readers(dtype), None, precision=precision)
    assert [type(launch.kernel.problem.right.layout) for launch in gemm_launches(program)] == [Codes, Codes]


@pytest.mark.parametrize(
    ("graph", "template", "target"),
    [
        pytest.param(integer_kinds, "wgmma", "sm_90", marks=slow),
        pytest.param(integer_kinds, "mma", "sm_80", marks=slow),
        pytest.param(float8_kinds, "mma", "sm_89", marks=slow),
        (float8_kinds, "wgmma", "sm_90"),
        pytest.param(lambda: packed_kinds(DType.FLOAT16, 2), "stream", "sm_90", marks=slow),
        pytest.param(lambda: packed_kinds(DType.FLOAT32, LENGTH), "mma", "sm_86", marks=slow),
    ],
)
def test_the_best_schedules_compile_without_spills(graph, template, target):
    assert set(spills_of(graph(), template, target)) == {0}
