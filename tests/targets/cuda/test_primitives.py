"""Every primitive's device function, for every type, against its NumPy reference at awkward values."""

from functools import partial

import pytest

from mlcc.ir import DType
from mlcc.ir.primitives import REFERENCES
from mlcc.options import Precision
from tests.support.nests import Bench, preferring
from tests.support.primitives import (
    ARITHMETIC,
    BITWISE,
    COMPARISONS,
    FLOAT_UNARY,
    ROUNDINGS,
    SHIFTS,
    UNARY,
    add_primitives,
    awkward,
    every_cast,
    every_function,
    every_quantising,
    within,
)

SCALAR = preferring(width=1, tile=1)


def test_no_primitive_is_left_out():
    listed = {*FLOAT_UNARY, *ROUNDINGS, *UNARY, *COMPARISONS, *ARITHMETIC, *BITWISE, *SHIFTS, "to_bits", "from_bits"}
    assert set(REFERENCES) - listed == {"bit_not", "where", "cast", "random", "unfused_multiply", "nearest_integer"}


@pytest.mark.parametrize("target", ["sm_80", "sm_90"])  # Only the second has instructions for e4m3.
def test_quantising_rounds_ties_to_even_and_saturates(target):
    every_quantising().check(compare=partial(within, 0, 0), level=0, target=target)


def test_exact_functions():
    every_function().check(SCALAR, compare=partial(within, 5e-7, 0))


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
    every_cast().check(SCALAR, compare=partial(within, 0, 0))
