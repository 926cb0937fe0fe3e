"""What the emitter makes of loads, stores and reductions. Whether that is right, the templates' tests check."""

import math

import pytest

from mlcc.ir import DType
from mlcc.ir import index as ix
from mlcc.ir import scalar as sc
from mlcc.plan.problems import Access, LoopNest, Slot, Store
from mlcc.targets.cuda.emitter import Emitter, spell_literal

HALF = DType.FLOAT16
CHUNK, LANE = ix.variable("chunk", 10), ix.variable("lane", 8)
POSITION = CHUNK * 8 + LANE


def emitted(*values):
    stores = tuple(Store(1, POSITION + 80 * number, value) for number, value in enumerate(values))
    emitter = Emitter(LoopNest((Slot(HALF, Access.READ), Slot(HALF, Access.WRITE)), stores, False, (CHUNK,)), LANE)
    emitter.stores(stores)
    return "\n".join(emitter.lines)


@pytest.mark.parametrize(
    ("offset", "mask", "expected"),
    [
        (POSITION, (), "load<8, 8>(p.b0 + (chunk * 8))"),
        (POSITION + 2, (), "load<8, 2>(p.b0 + (chunk * 8) + 2)"),
        (POSITION - 16, (POSITION - 16,), "load<8, 8>(p.b0 + (chunk * 8) - 16, chunk >= 2)"),
        (POSITION, (76 - POSITION,), "load_first<8, 8>(p.b0 + (chunk * 8), -chunk * 8 + 77)"),
        (POSITION * 2, (), "[lane] = load(p.b0 + (chunk * 16 + lane * 2))"),
        (POSITION // 8, (), "float v0 = load(p.b0 + chunk)"),
    ],
)
def test_a_load_is_as_wide_as_its_address_allows(offset, mask, expected):
    assert expected in emitted(sc.load(HALF, 0, offset, mask))


def test_all_loads_come_before_the_first_store():
    text = emitted(sc.load(HALF, 0, POSITION), sc.load(HALF, 0, POSITION + 80))
    assert text.rindex("load") < text.index("store")


def row_reduction(combine, change=lambda value: value):
    return sc.reduction(combine, [100], lambda at: change(sc.load(HALF, 0, at[0] * 80 + POSITION)))


def test_independent_reductions_share_a_loop_and_its_loads():
    text = emitted(row_reduction("add"), row_reduction("maximum"))
    assert (text.count("for ("), text.count("load")) == (1, 1)


def test_what_a_loop_does_not_change_is_computed_before_it():
    top = row_reduction("maximum")
    text = emitted(row_reduction("add", lambda value: value - top))
    assert [line[:3] for line in text.splitlines() if "for (" in line] == ["for", "for"]


@pytest.mark.parametrize(
    ("value", "dtype", "expected"),
    [
        (0.1, DType.FLOAT32, "0.1f"),
        (-0.0, DType.FLOAT64, "(-0.0)"),
        (-math.inf, DType.FLOAT32, "float(-infinity())"),
        (-(2**63), DType.INT64, "int64_t(9223372036854775808ull)"),
    ],
)
def test_literals(value, dtype, expected):
    assert spell_literal(value, dtype) == expected
