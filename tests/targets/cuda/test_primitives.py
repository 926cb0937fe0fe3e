"""Every primitive's device function, for every type, against its NumPy reference at awkward values."""

from functools import partial

import numpy as np
import pytest

from mlcc.ir import DType
from mlcc.ir import scalar as sc
from mlcc.ir.primitives import REFERENCES
from mlcc.options import Precision
from tests.support.nests import Bench, pairs_of, preferring

FUNCTIONS = "floor ceil round sqrt rsqrt exp expm1 log log1p sigmoid erf sin cos tan asin acos atan sinh cosh tanh"
FLOAT_UNARY = [*FUNCTIONS.split(), "asinh", "acosh", "atanh", "is_nan"]
ROUNDINGS = ["round_to_float16", "round_to_bfloat16"]
UNARY = ["negate", "abs", "sign"]
COMPARISONS = ["equal", "less", "less_equal", "maximum", "minimum"]
ARITHMETIC = ["add", "subtract", "multiply", "divide", "remainder", "power"]
BITWISE = ["bit_and", "bit_or", "bit_xor"]
SHIFTS = ["shift_left", "shift_right"]
INTEGERS = [dtype for dtype in DType if dtype.is_integer]
SCALAR = preferring(width=1, tile=1)


def awkward(dtype):
    if dtype is DType.BOOL:
        return np.array([False, True])
    if dtype.is_integer:
        limits = np.iinfo(dtype.numpy)
        small = np.array([0, 1, 2, 3, 7, 8, 31, 32, 63, 64, 100, -1, -2, -7]).astype(dtype.numpy)
        return np.concatenate([small, np.array([limits.min, limits.min + 1, limits.max], dtype.numpy)])
    finite = np.array([0, 1e-3, 0.3, 0.5, 1, 1.5, 2, 2.5, 3, 7, 20, 60000])
    return np.concatenate([finite, -finite, [np.inf, -np.inf, np.nan]]).astype(dtype.numpy)


def add_primitives(b, dtype, unary, binary, values=None):
    """The results are stacked by type, so that a few kernels compute them all."""
    sides = pairs_of(awkward(dtype) if values is None else values)
    left, right = (b.tensor(dtype, 1, side.size, make=side.reshape) for side in sides)
    results = [b.call(name, left) for name in unary] + [b.call(name, left, right) for name in binary]
    results.append(b.map(lambda x, y: sc.where(x < y, x, y), left, right))
    for kind in dict.fromkeys(result.dtype for result in results):
        b.keep(f"{dtype}_to_{kind}", b.concat([result for result in results if result.dtype is kind], 0))


def within(relative, absolute, actual, expected, name):
    if DType.of(expected.dtype).is_float:
        relative = 1e-14 if expected.dtype == np.float64 else relative
        np.testing.assert_allclose(actual.astype(float), expected.astype(float), relative, absolute, err_msg=name)
    else:
        np.testing.assert_array_equal(actual, expected, name)


def test_no_primitive_is_left_out():
    listed = {*FLOAT_UNARY, *ROUNDINGS, *UNARY, *COMPARISONS, *ARITHMETIC, *BITWISE, *SHIFTS, "to_bits", "from_bits"}
    assert set(REFERENCES) - listed == {"bit_not", "where", "cast", "random", "unfused_multiply"}


def test_exact_functions():
    b = Bench()
    add_primitives(b, DType.FLOAT32, UNARY + FLOAT_UNARY + ROUNDINGS, COMPARISONS + ARITHMETIC)
    add_primitives(b, DType.FLOAT64, UNARY + FLOAT_UNARY, COMPARISONS + ARITHMETIC)
    add_primitives(b, DType.BOOL, ["bit_not"], COMPARISONS + BITWISE)
    for dtype in INTEGERS:
        add_primitives(b, dtype, [*UNARY, "bit_not"], COMPARISONS + ARITHMETIC + BITWISE + SHIFTS)
    b.keep("random", b.call("random", b.tensor(DType.INT64, 50), b.tensor(DType.INT64, 50)))
    b.check(SCALAR, compare=partial(within, 5e-7, 0))


@pytest.mark.parametrize(
    ("dtype", "relative", "absolute"),
    [(DType.FLOAT32, 4e-6, 0), (DType.FLOAT16, 2e-3, 1e-7), (DType.BFLOAT16, 8e-3, 0)],
)
def test_fast_functions(dtype, relative, absolute):
    b = Bench()
    add_primitives(b, dtype, ["exp", "rsqrt", "sigmoid", "erf", "tanh"], ["divide"])
    b.check(SCALAR, precision=Precision.TF32, compare=partial(within, relative, absolute))


def test_the_bits_of_floats():
    b = Bench()
    for dtype, whole in ((DType.FLOAT32, DType.INT32), (DType.FLOAT64, DType.INT64)):
        values = awkward(dtype)
        b.keep(str(whole), b.call("to_bits", b.tensor(dtype, values.size, make=values.reshape)))
        b.keep(str(dtype), b.call("from_bits", b.tensor(whole, values.size, make=values.view(whole.numpy).reshape)))
    b.check(SCALAR, compare=partial(within, 0, 0))


def test_casts_between_all_types():
    b = Bench()
    for target in DType:
        parts = []
        for source in DType:
            values = awkward(source)
            if source.is_float and target.is_integer:  # Outside the target's range, the result is undefined.
                values = np.array([0, -0.9, 0.5, 1.5, 2.5, 100.7, *([-3.7] if target.value[0] == "i" else [])])
            parts.append(b.cast(b.tensor(source, values.size, make=values.reshape), target))
        b.keep(str(target), b.concat(parts, 0))
    b.check(SCALAR, compare=partial(within, 0, 0))
