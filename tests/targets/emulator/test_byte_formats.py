"""The twins of the 8-bit tensor-core instructions, against the PTX manual's tables and a model of their sums."""

import math
from fractions import Fraction

import numpy as np
import pytest
from ml_dtypes import float8_e4m3fn
from numpy.testing import assert_array_equal


def mma_registers(a, b):
    """m16n8k32: the elements a0 to a15 and b0 to b7 of each lane."""
    lanes = []
    for group, thread in np.ndindex(8, 4):
        rows = [group if i < 4 or 8 <= i < 12 else group + 8 for i in range(16)]
        lefts = [a[rows[i], thread * 4 + (i & 3) + (16 if i >= 8 else 0)] for i in range(16)]
        lanes.append(lefts + [b[thread * 4 + (i & 3) + (16 if i >= 4 else 0), group] for i in range(8)])
    return np.array(lanes, np.uint8)


def wgmma_image(a, b):
    """K-major rows under the 128-byte swizzle."""
    image = np.zeros((72, 8, 16), np.uint8)
    for row, line in enumerate([*a, *b.T]):
        image[row, [0 ^ row % 8, 1 ^ row % 8]] = line.reshape(2, 16)
    return image


def in_registers(matrix):
    """The accumulators c0 to c3 of each thread."""
    places = np.ndindex(len(matrix) // 16, 8, 4, 4)
    return np.array(
        [matrix[16 * warp + group + 8 * (i >= 2), thread * 2 + (i & 1)] for warp, group, thread, i in places]
    )


def multiplied(machine, a, b, start):
    operands = (mma_registers if len(a) == 16 else wgmma_image)(a.view(np.uint8), b.view(np.uint8))
    out = machine.array(in_registers(start), start.dtype)
    is_float = start.dtype == np.float32
    machine.launch(
        "multiply_bytes", out, machine.array(operands, np.uint8), [is_float], threads=2 * len(a), shared=9216
    )
    return out


@pytest.mark.parametrize("rows", [16, 64])
def test_unsigned_bytes_times_signed_ones_are_exact(machine, rows):
    random = np.random.default_rng(0)
    a, b = random.integers(0, 256, (rows, 32), np.uint8), random.integers(-128, 128, (32, 8), np.int8)
    start = random.integers(-(2**30), 2**30, (rows, 8), np.int32)
    assert_array_equal(multiplied(machine, a, b, start), in_registers(start + a.astype(np.int32) @ b))


def truncated_sum(total, lefts, rights):
    def exponent(x, least=-6):
        return max(math.frexp(x)[1] - 1, least)

    def cut(x, top):
        return math.trunc(Fraction(x) / Fraction(2) ** (top - 13)) * Fraction(2) ** (top - 13)

    pairs = [(float(x), float(y)) for x, y in zip(lefts, rights, strict=True) if x and y]
    top = max([exponent(x) + exponent(y) for x, y in pairs] + [exponent(total, -100)] * bool(total))
    exact = cut(total, top) + sum(cut(x * y, top) for x, y in pairs)
    return float(cut(exact, exponent(exact, -100)))


@pytest.mark.parametrize(("rows", "together"), [(16, 16), (64, 32)])
def test_float8_sums_keep_14_bits(machine, rows, together):
    random = np.random.default_rng(0)
    a, b = ((random.standard_normal(shape) ** 3).astype(float8_e4m3fn) for shape in ((rows, 32), (32, 8)))
    start = random.normal(0, 100, (rows, 8)).astype(np.float32)

    expected = start.copy()
    for first in range(0, 32, together):
        for row, column in np.ndindex(rows, 8):
            terms = a[row, first : first + together], b[first : first + together, column]
            expected[row, column] = truncated_sum(float(expected[row, column]), *terms)
    assert_array_equal(multiplied(machine, a, b, start), in_registers(expected))
    assert not np.allclose(expected, start + a.astype(np.float64) @ b.astype(np.float64), rtol=1e-5)
