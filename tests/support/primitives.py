"""Every primitive, for every type, at awkward values."""

from functools import partial

import numpy as np

from mlcc.ir import DType
from mlcc.ir import scalar as sc
from tests.support.nests import Bench, pairs_of

FUNCTIONS = "floor ceil round sqrt rsqrt exp expm1 log log1p sigmoid erf sin cos tan asin acos atan sinh cosh tanh"
FLOAT_UNARY = [*FUNCTIONS.split(), "asinh", "acosh", "atanh", "is_nan"]
ROUNDINGS = ["round_to_float16", "round_to_bfloat16", "round_to_float8_e4m3fn", "round_to_float8_e5m2"]
UNARY = ["negate", "abs", "sign"]
COMPARISONS = ["equal", "less", "less_equal", "maximum", "minimum"]
ARITHMETIC = ["add", "subtract", "multiply", "divide", "remainder", "power"]
BITWISE = ["bit_and", "bit_or", "bit_xor"]
SHIFTS = ["shift_left", "shift_right"]
INTERFACE_TYPES = [dtype for dtype in DType if not dtype.is_float8]
INTEGERS = [dtype for dtype in DType if dtype.is_integer]


def awkward(dtype):
    if dtype is DType.BOOL:
        return np.array([False, True])
    if dtype.is_integer:
        limits = np.iinfo(dtype.numpy)
        small = np.array([0, 1, 2, 3, 7, 8, 31, 32, 63, 64, 100, -1, -2, -7]).astype(dtype.numpy)
        return np.concatenate([small, np.array([limits.min, limits.min + 1, limits.max], dtype.numpy)])
    finite = np.array([0, 1e-3, 0.3, 0.5, 1, 1.5, 2, 2.5, 3, 7, 20, 60000])
    return np.concatenate([finite, -finite, [np.inf, -np.inf, np.nan]]).astype(dtype.numpy)


def add_primitives(b, dtype, unary, binary, values=None, *, stacked=True):
    """Stacked by type, the results take a few short kernels. Otherwise each is an output, and a vector is all one."""
    sides = pairs_of(awkward(dtype) if values is None else values)
    left, right = (b.tensor(dtype, 1, side.size, make=side.reshape) for side in sides)
    results = [b.call(name, left) for name in unary] + [b.call(name, left, right) for name in binary]
    results.append(b.map(lambda x, y: sc.where(x < y, x, y), left, right))
    if not stacked:
        return b.keep(str(dtype), *results)
    for kind in dict.fromkeys(result.dtype for result in results):
        b.keep(f"{dtype}_to_{kind}", b.concat([result for result in results if result.dtype is kind], 0))


def within(relative, absolute, actual, expected, name):
    if DType.of(expected.dtype).is_float:
        relative = 1e-14 if expected.dtype == np.float64 else relative
        np.testing.assert_allclose(actual.astype(float), expected.astype(float), relative, absolute, err_msg=name)
    else:
        np.testing.assert_array_equal(actual, expected, name)


def every_function(stacked=True):
    b = Bench()
    add = partial(add_primitives, b, stacked=stacked)
    add(DType.FLOAT32, UNARY + FLOAT_UNARY + ROUNDINGS, COMPARISONS + ARITHMETIC)
    add(DType.FLOAT64, UNARY + FLOAT_UNARY, COMPARISONS + ARITHMETIC)
    add(DType.BOOL, ["bit_not"], COMPARISONS + BITWISE)
    for dtype in INTEGERS:
        add(dtype, [*UNARY, "bit_not"], COMPARISONS + ARITHMETIC + BITWISE + SHIFTS)
    b.keep("random", b.call("random", b.tensor(DType.INT64, 50), b.tensor(DType.INT64, 50)))
    return b


def every_quantising():
    """Each float8 goes through memory, with the values halfway between them. So do ties between integers."""
    b = Bench()
    for dtype in (DType.FLOAT8_E4M3, DType.FLOAT8_E5M2):
        levels = np.sort(np.arange(256, dtype=np.uint8).view(dtype.numpy).astype(np.float32))
        values = np.concatenate([levels, levels[1:] / 2 + levels[:-1] / 2, levels * 1.01, [1e9, -1e9]])
        codes = b.map(
            partial(sc.call, f"round_to_{dtype}"), b.tensor(DType.FLOAT32, 769, make=values.reshape), dtype=dtype
        )
        b.keep(str(dtype), b.cast(codes, DType.FLOAT32))
    halves = np.concatenate([np.arange(-40, 40) / 2, [4e6, -4e6]])
    b.keep("integers", b.call("nearest_integer", b.tensor(DType.FLOAT32, 82, make=halves.reshape)))
    return b


def every_cast(stacked=True):
    b = Bench()
    for target in INTERFACE_TYPES:
        parts = []
        for source in INTERFACE_TYPES:
            values = awkward(source)
            if source.is_float and target.is_integer:  # Outside the target's range, the result is undefined.
                values = np.array([0, -0.9, 0.5, 1.5, 2.5, 100.7, *([-3.7] if target.value[0] == "i" else [])])
            values = values if stacked else np.resize(values, 32)
            parts.append(b.cast(b.tensor(source, values.size, make=values.reshape), target))
        b.keep(str(target), *[b.concat(parts, 0)] if stacked else parts)
    return b
