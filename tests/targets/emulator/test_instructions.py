"""Instructions against NumPy."""

import itertools

import numpy as np
import pytest
from ml_dtypes import bfloat16
from numpy.testing import assert_allclose, assert_array_equal

from tests.targets.emulator.machine import LaunchError


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype(np.float32)


def to_tf32(x, carry=0):
    return ((x.view(np.uint32) + np.uint32(carry)) & np.uint32(0xFFFFE000)).view(np.float32)


def load_box(machine, tensor_map, rank, at, shape, dtype=np.float32):
    out = machine.empty(shape, dtype)
    values = [rank, out.nbytes, *at]
    machine.launch("load_box", out, values=values, maps=[tensor_map], threads=1, shared=out.nbytes + 8)
    return out


def test_conversions_and_approximations(machine):
    x = normal(1024) * np.exp2(np.arange(1024) % 48 - 28, dtype=np.float32)
    x[:10] = [np.nan, np.inf, -np.inf, -0.0, 65519.9, 65520, 1 + 2**-11, 1 + 3 * 2**-11, 1 + 2**-8, 2**-25]
    out = machine.empty((8, 1024))
    machine.launch("numbers", out, machine.array(x), grid=(8,))
    with np.errstate(over="ignore"):
        half, brain = x.astype(np.float16).astype(np.float32), x.astype(bfloat16).astype(np.float32)
    assert_array_equal(out[:7], [half, half, brain, brain, to_tf32(x, 0x1000), np.maximum(x, 1), np.minimum(x, 1)])
    assert 2**-12 < np.abs(out[7, 10:] / np.tanh(x[10:].astype(np.float64)) - 1).max() < 2**-10.99


def test_shuffles_and_votes(machine):
    out, lane = machine.array(np.zeros((7, 64))), np.arange(64) % 32
    machine.launch("warp_functions", out, threads=64)
    up, down = np.where(lane % 16 >= 2, lane - 2, lane), np.where(lane < 27, lane + 5, lane)
    assert_array_equal(out, np.broadcast_arrays(lane // 8 * 8 + 3, up, down, lane ^ 9, 111, 132, lane == 0))


def test_a_5d_box_takes_strides_and_zero_fills(machine):
    x = machine.array(normal(2, 3, 5, 7, 8))
    tensor_map = machine.tensor_map(x, [8, 5, 6, 2, 2], steps=[1, 2, 3, 1, 1])
    padded = np.pad(x, 4)
    expected = padded[5:7, 4:6, 6:12:3, 3:8:2, 0:8]
    assert_array_equal(load_box(machine, tensor_map, 5, [-4, -1, 2, 0, 1], expected.shape), expected)


@pytest.mark.parametrize(("swizzle", "rows_alike"), [(32, 4), (64, 2), (128, 1)])
def test_swizzles_exchange_16_byte_chunks(machine, swizzle, rows_alike):
    chunks = swizzle // 16
    x = machine.array(np.random.default_rng(0).integers(0, 100, (16, swizzle)), np.uint8)
    got = load_box(
        machine, machine.tensor_map(x, [swizzle, 16], swizzle=swizzle), 2, [0, 0], (16, chunks, 16), np.uint8
    )
    for row, chunk in itertools.product(range(16), range(chunks)):
        assert_array_equal(got[row, chunk ^ row // rows_alike % chunks], x[row, 16 * chunk : 16 * chunk + 16])


def test_a_tf32_map_rounds_as_it_loads(machine):
    x = machine.array(normal(64))
    assert_array_equal(load_box(machine, machine.tensor_map(x, [64], kind="tfloat32"), 1, [0], 64), to_tf32(x, 0x1000))


def test_im2col_walks_three_spatial_axes_and_the_batch(machine):
    x = machine.array(normal(2, 3, 4, 5, 4))
    # A 2x3x3 filter, with a padding of 1 on h and w and a stride of 2 on w, at its tap (1, 0, 2).
    tensor_map = machine.tensor_map(x, [4, 48], steps=[1, 2, 1, 1, 1], lower=[-1, -1, 0], upper=[-1, -1, -1])
    pixels = np.pad(x, [(0, 1), (0, 0), (1, 1), (1, 1), (0, 0)])[:, 1:3, 0:4, 2:7:2].reshape(-1, 4)
    assert_array_equal(load_box(machine, tensor_map, -5, [0, 1, 0, 0, 0, 2, 0, 1], (48, 4)), pixels[4:52])


def test_a_store_clips_rows_exactly_and_columns_to_16_bytes(machine):
    whole = machine.array(np.zeros((4, 16)))
    machine.launch("store_box", values=[0, 1], maps=[machine.tensor_map(whole[:3, :5], [16, 4])], threads=1, shared=256)
    assert_array_equal(whole, np.pad(np.ones((2, 8)), [(1, 1), (0, 8)]))


@pytest.mark.parametrize(("rank", "at", "cause"), [(1, [0], "1-D tiled .* 2-D"), (2, [1, 0], "16-byte boundary")])
def test_a_copy_that_hardware_would_refuse_faults(machine, rank, at, cause):
    with pytest.raises(LaunchError, match=cause):
        load_box(machine, machine.tensor_map(machine.empty((4, 8)), [4, 4]), rank, at, 16)


@pytest.mark.parametrize(
    ("view", "box", "options", "cause"),
    [
        (lambda x: x[..., 1:], [4, 1, 1, 1], {}, "aligned to 16"),
        (lambda x: x.reshape(-1)[:36].reshape(6, 6), [4, 1], {}, "stride must be a multiple of 16"),
        (lambda x: x.reshape(1, 1, *x.shape), [4, 1, 1, 1, 1, 1], {}, "rank"),
        (lambda x: x[:0], [4, 1, 1, 1], {}, "each size"),
        (lambda x: x, [4, 257, 1, 1], {}, "1 to 256"),
        (lambda x: x, [6, 1, 1, 1], {}, "multiple of 16 bytes"),
        (lambda x: x, [256, 256, 1, 1], {}, "fit in shared memory"),
        (lambda x: x, [32, 1, 1, 1], {"swizzle": 64}, "exceed the swizzle"),
        (lambda x: x, [4, 1, 1, 1], {"steps": [1, 9, 1, 1]}, "1 to 8"),
        (lambda x: x, [4, 8], {"lower": [-129, 0], "upper": [0, 0]}, "corners"),
        (lambda x: x, [4, 8], {"lower": [0, 0], "upper": [0, -4]}, "not be empty"),
        (lambda x: x, [4, 1025], {"lower": [0, 0], "upper": [0, 0]}, "1 to 1024"),
    ],
)
def test_a_map_that_the_driver_would_refuse_is_refused(fast, view, box, options, cause):
    with pytest.raises(LaunchError, match=f"invalid tensor map: .*{cause}"):
        fast.tensor_map(view(fast.empty((2, 4, 4, 32))), box, **options)


@pytest.mark.parametrize("swizzle", [32, 64, 128])
@pytest.mark.parametrize(
    ("variant", "dtype", "transposed"),
    [(0, np.float16, False), (1, bfloat16, True), (2, np.float16, True), (3, np.float32, False)],
)
def test_wgmma_layouts(machine, swizzle, variant, dtype, transposed):
    k = swizzle // np.dtype(dtype).itemsize
    a, out = machine.array(normal(64, k), dtype), machine.empty((64, 128))
    b = machine.array(normal(k, 128) if transposed else normal(128, k), dtype)
    boxes = [(a, [k, 64]), (b, [k, k if transposed else 128])]
    maps = [machine.tensor_map(array, box, swizzle=swizzle) for array, box in boxes]
    machine.launch("multiply", out, values=[swizzle, variant], maps=maps, shared=25 * 1024)
    left, right = (to_tf32(array.astype(np.float32)).astype(np.float64) for array in (a, b if transposed else b.T))
    assert_allclose(out, left @ right, atol=2e-5)
    assert machine.counters() == (1, 64 * 128 * k, 64 * 128 * k)


@pytest.mark.parametrize(("dtype", "k"), [(bfloat16, 16), (np.float32, 8)])
def test_mma_formats(machine, dtype, k):
    operands, out = machine.array(normal(24, k), dtype), machine.empty((16, 8))
    machine.launch("warp_multiply", out, operands, [k == 8], threads=32, shared=768)
    wide = to_tf32(operands.astype(np.float32)).astype(np.float64)
    assert_allclose(out, wide[:16] @ wide[16:].T, atol=1e-5)
    assert machine.counters() == (1, 16 * 8 * k, 0)


def test_blocks_of_a_cluster_reach_each_other(machine):
    out = machine.empty((6, 2))
    machine.launch("pass_around_cluster", out, values=[3], grid=(6,), cluster=3, shared=16)
    assert_array_equal(out.T, [[2, 0, 1, 2, 0, 1], [2, 0, 1, 5, 3, 4]])


def test_arriving_at_a_named_barrier_releases_its_waiters(machine):
    for seed in range(4):
        out = machine.reset(seed).empty(32)
        machine.launch("hand_over", out, threads=64, shared=128)
        assert_array_equal(out, np.arange(32)[::-1])


def test_a_cooperative_launch_keeps_all_blocks_resident(machine):
    out = machine.empty((2, 132))
    machine.launch("grid_barrier", out, machine.array([0]), grid=(132,), threads=64, cooperative=True)
    assert_array_equal(out[1], (np.arange(132) + 1) % 132)
