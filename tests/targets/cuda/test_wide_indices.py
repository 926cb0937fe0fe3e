"""Indices past 32 bits. The tensors are huge, but a test touches only a few of their pages."""

from dataclasses import replace

import numpy as np
import pytest

from mlcc.errors import ModelError
from mlcc.ir import Builder, DType, interpret, ops
from mlcc.ir import index as ix
from mlcc.ir import scalar as sc
from mlcc.options import Options, Precision
from mlcc.targets.cuda.codegen.source import namespace
from mlcc.targets.cuda.toolchain.nvcc import compile_kernels
from tests.support.backends import lower_for
from tests.support.execution import backend_for, load_executable, load_graph, relative_error, run_graph
from tests.support.nests import preferring
from tests.support.products import best_of

pytestmark = pytest.mark.numerical
F16 = DType.FLOAT16
FP16 = Options(Precision.FP16)
ROWS, WIDTH, PITCH = 40, 64, 2**26  # The last eight rows start past 2^31.


def untouched(context, shape, dtype):
    """Device memory that, on the emulator, takes room only where it is used."""
    return context._new_array(tuple(shape), np.dtype(dtype), None)


def write(array, offset, values):
    values = np.ascontiguousarray(values, array.dtype)
    array._library.call("device_copy", array.pointer + offset * values.itemsize, values.ctypes.data, values.nbytes, 0)


def read_end(array, shape):
    values = np.empty(shape, array.dtype)
    array._library.call(
        "device_copy", values.ctypes.data, array.pointer + array.nbytes - values.nbytes, values.nbytes, 0
    )
    return values


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape).astype(np.float16)


def attend(b, x):
    x = b.with_rank(x, 3)
    return b.add(ops.Attention(sc.argument(0, DType.FLOAT32) / 64), x, x, x)


def convolve(b, x):
    windows = (ops.Window(3, before=1, after=1),) * 2
    return b.add(ops.Conv(windows, 1), b.reshape(x, (ROWS, 2, 2, 16)), b.constant(normal(16, 3, 3, 16)))


READERS = {
    "elementwise": ("loop_nest", lambda b, x: b.call("tanh", x)),
    "gather": ("loop_nest", lambda b, x: b.take(x, b.constant(np.array([39, 2, -3, 33])), 0)),
    "softmax": ("row_nest", lambda b, x: b.softmax(x)),
    "scan": ("scan", lambda b, x: b.add(ops.Scan("maximum", 0), x)),
    "sort": ("sort", lambda b, x: b.add(ops.Sort(0, 3, True), x)),
    "mma": ("mma", lambda b, x: b.matmul(x, b.constant(normal(WIDTH, 32)))),
    "transposed_mma": ("mma", lambda b, x: b.matmul(b.transpose(x, (1, 0)), x)),
    "wgmma": ("wgmma", lambda b, x: b.matmul(x, b.constant(normal(WIDTH, 32)))),
    "convolution": ("mma", convolve),
    "mma_attention": ("mma_attention", attend),
    "wgmma_attention": ("wgmma_attention", attend),
}
QUICK = ("softmax", "mma", "mma_attention")


def reading(name, pitch):
    b = Builder()
    return b.finish({"y": READERS[name][1](b, b.slice(b.input("x", F16, (ROWS, pitch)), 1, 0, WIDTH))})


@pytest.mark.parametrize(
    "name", [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in READERS]
)
def test_rows_that_start_past_32_bits_are_read(name):
    template, rows = READERS[name][0], normal(ROWS, WIDTH)
    if template.startswith("wgmma") and not backend_for().architecture.has_wgmma:
        pytest.skip("this GPU has no wgmma")
    model, program = load_graph(reading(name, PITCH), precision="fp16", choose=best_of(template), strict=False)
    assert [launch.usual.schedule.template for launch in program.launches] == [template]

    with model, model.context() as context:
        x = untouched(context, (ROWS, PITCH), np.float16)
        for number, row in enumerate(rows):
            write(x, number * PITCH, row)
        found = context.run(None, {"x": x})[0].get()
    assert relative_error(found, interpret(reading(name, WIDTH), {"x": rows})["y"]) < 2e-3


def last_tiles_of(launch, count):
    """The launch without all but its last tiles."""
    code = launch.usual.code
    shifted = f"""struct Kernel {{
      template <class Hooks>
      static DEVICE void run(const Parameters& p, int tile, unsigned char* shared, Hooks& hooks) {{
        whole::Kernel::run(p, tile + {code.blocks - count}, shared, hooks);
      }}
    }};"""
    code = replace(code, definitions=[namespace("whole", code.definitions), shifted], blocks=count)
    return replace(launch, variants=(replace(launch.usual, code=code),))


def run_the_end(graph, choose, input_end, output_shape):
    """The end of the output, from the last tiles of each kernel."""
    program = lower_for(graph, FP16, backend_for(), choose=choose)
    shortened = replace(program, launches=tuple(last_tiles_of(launch, 8) for launch in program.launches))
    with load_executable(shortened, backend_for(), strict=False) as model, model.context() as context:
        x = untouched(context, graph.inputs["x"].shape, input_end.dtype)
        write(x, graph.inputs["x"].type.elements - input_end.size, input_end)
        return read_end(context.run(None, {"x": x})[0], output_shape)


def padded_gemm(rows):
    """Between its two kernels, each row of 12 is padded to 16."""
    b = Builder()
    return b.finish({"y": b.matmul(b.call("tanh", b.input("x", F16, (rows, 12))), b.constant(normal(12, 8)))})


def test_padding_may_take_rows_past_32_bits():
    end = normal(16, 12)
    found = run_the_end(padded_gemm(170_000_000), best_of("mma"), end, (16, 8))
    assert relative_error(found, interpret(padded_gemm(16), {"x": end})["y"]) < 2e-3


@pytest.mark.gpu
def test_all_of_a_gemm_whose_padded_rows_pass_32_bits():
    block = normal(17, 12)
    feeds = {"x": np.tile(block, (10_000_000, 1))}
    found = run_graph(padded_gemm(170_000_000), feeds, precision="fp16")["y"].reshape(-1, 17, 8)
    assert relative_error(found[0], interpret(padded_gemm(17), {"x": block})["y"]) < 2e-3
    assert (found == found[0]).all()


@pytest.mark.parametrize("reduces", [False, True], ids=["loop_nest", "row_nest"])
def test_tasks_are_counted_past_32_bits(reduces):
    shape, b = (5, 2**30 + 3), Builder()
    places = b.generate((*shape, 40 if reduces else 1), lambda *at: sc.index_value(ix.flatten(at[:2], shape) + at[2]))
    total = b.map(lambda place, x: place + sc.cast(x, DType.INT64), places, b.input("x", DType.INT8, (1, 1, 1)))
    total = b.reduce("maximum", total, [2]) if reduces else total
    graph = b.finish({"y": b.cast(b.map(lambda value: sc.call("remainder", value, 101), total), DType.INT8)})

    found = run_the_end(graph, preferring(width=1, tile=1, members=1), np.int8([7]), (50,))
    np.testing.assert_array_equal(found, (np.arange(-50, 0) + 5 * shape[1] + 7 + 39 * reduces) % 101)


def test_an_index_of_a_small_result_may_be_wide():
    b, steps = Builder(), np.arange(100)

    def formula(at):
        far = (at - 50) * (2**33 + 7)
        return sc.where(sc.holds([far + 2**38]), sc.index_value(far // 1001 + far % 77 + ix.minimum(far, 5)), 0)

    graph = b.finish({"y": b.call("add", b.generate([100], formula), b.input("x", DType.INT64, [100]))})
    found = run_graph(graph, {"x": steps}, level=0)["y"]
    np.testing.assert_array_equal(found, interpret(graph, {"x": steps})["y"])


def spelled_out_attention(heads, tokens):
    b = Builder()
    q, k, v = (b.input(name, F16, (heads, tokens, 64)) for name in "qkv")
    causal = b.generate((1, tokens, tokens), lambda _, row, column: sc.holds([row - column]))
    scores = b.map(lambda dot, seen: sc.where(seen, dot / 8, -np.inf), b.matmul(q, b.move_axis(k, -1, -2)), causal)
    return b.finish({"y": b.matmul(b.softmax(scores), v)})


@pytest.mark.parametrize(("heads", "tokens"), [(32, 8192), (8, 32768)])
def test_scores_that_are_never_stored_may_be_huge(heads, tokens):
    assert lower_for(spelled_out_attention(heads, tokens), FP16, backend_for()).plan.arena.bytes == 0


def test_what_no_kernel_can_do_is_refused():
    b = Builder()
    x = b.input("x", DType.INT8, (3, 2**30, 32))
    with pytest.raises(ModelError, match="up to 3,221,225,472 along its row axis"):
        lower_for(b.finish({"y": b.add(ops.Scan("maximum", 2), x)}), FP16, backend_for())
    with pytest.raises(ModelError, match="too large for a GPU's memory"):
        lower_for(b.finish({"y": b.cast(x, DType.INT64)}), FP16, backend_for())


@pytest.mark.slow
def test_nvcc_accepts_wide_kernels():
    backend = backend_for()
    programs = [lower_for(reading(name, PITCH), FP16, backend, choose=best_of(READERS[name][0])) for name in READERS]
    sources = [launch.usual.code.source("kernel") for program in programs for launch in program.launches]
    assert all(kernel.image for kernel in compile_kernels(sources, backend.architecture))
