"""Loop nests, reductions, sequences and recurrences, against the interpreter."""

from functools import partial

import numpy as np
import pytest

from mlcc.ir import DType
from mlcc.ir import index as ix
from tests.support import loop_cases, row_cases, sequence_cases
from tests.support.cpus import NARROW, WIDE, on_cpus
from tests.support.nests import Bench, above, preferring, sampling
from tests.support.primitives import every_cast, every_function, every_quantising, within
from tests.support.recurrences import Layers, one_stage, two_stages

VECTORS, SCALARS = preferring(width=above(1), items=above(1)), preferring(width=1)
CHOICES = [VECTORS, *(pytest.param(choose, marks=pytest.mark.slow) for choose in (None, SCALARS, sampling(0)))]


@on_cpus(NARROW)
@pytest.mark.parametrize("choose", CHOICES)
def test_loop_nests(choose):
    loop_cases.static_cases().check(choose)
    loop_cases.variable_cases().check(choose, loop_cases.VARIABLE_SIZES)


@on_cpus(WIDE)
def test_transposes_and_padding_along_the_lanes():
    b, n = Bench(), ix.size("n", 1, 40, 90)
    b.keep(
        "transposed",
        b.call("add", b.transpose(b.tensor(DType.FLOAT32, 3, n, 37), (0, 2, 1)), b.tensor(DType.FLOAT32, n)),
    )
    for dtype in (DType.FLOAT32, DType.INT16):
        b.keep("padded", b.pad(b.tensor(dtype, 5, n), [(1, 0), (19, 3)], 2))
    b.check(preferring(width=above(1)), [{"n": 1}, {"n": 16}, {"n": 83}])


@on_cpus(WIDE)
@pytest.mark.parametrize("choose", CHOICES)
def test_reductions(choose):
    row_cases.static_cases().check(choose)
    row_cases.variable_cases().check(choose, row_cases.VARIABLE_SIZES)


def in_passes(problem, schedules):
    return min(schedules, key=lambda schedule: schedule.template != "long_rows")


@on_cpus(WIDE)
def test_long_rows():
    b, n = row_cases.long_cases(), ix.size("n", 0, 300, 9000)
    b.keep("group_norm", row_cases.norm(b, b.tensor(DType.FLOAT32, 2, 211, 7, 3), [1, 3]))
    b.keep("transposed", b.transpose(row_cases.norm(b, b.tensor(DType.FLOAT16, n, 20), [0]), (1, 0)))
    b.keep("everything", b.reduce("add", b.tensor(DType.INT64, 3, n), [0, 1]))
    b.keep("any", b.reduce("maximum", b.map(lambda value: value > 3, b.tensor(DType.FLOAT32, n, 5)), [0]))
    b.check(in_passes, [{"n": n} for n in (0, 1, 33, 2049)])


@on_cpus(NARROW)
def test_a_long_sum_does_not_drift():
    b = Bench()
    x = b.tensor(DType.FLOAT32, 4_000_003, make=lambda shape: np.full(shape, 0.1))
    b.keep("sum", b.reduce("add", x, [0]))
    b.check(compare=lambda found, _, name: np.testing.assert_allclose(found, 400_000.3, 1e-7, err_msg=name))


@on_cpus(WIDE)
def test_sequences():
    b = Bench()
    smallest_normal = np.finfo(np.float32).tiny
    for family in (sequence_cases.scans, sequence_cases.searches, sequence_cases.scatters):
        family(b)
    sequence_cases.sorts(b, smallest_normal)
    b.keep("sparse", sequence_cases.suppression(b, 2, 3, 700, 40, limit=37, eligible=0.06))
    b.keep("dense", sequence_cases.suppression(b, 1, 1, sequence_cases.LENGTH, sequence_cases.LENGTH))
    b.check(None, sequence_cases.SIZES)


@on_cpus(NARROW, races=True)
def test_recurrences():
    b = Layers()
    b.layer(one_stage, DType.FLOAT32, 150, (False, True))
    b.layer(two_stages, DType.FLOAT16, 19, (True,), fed_weights=True)
    b.layer(two_stages, DType.FLOAT64, 5, (False,))
    b.check(sampling(0), [{"steps": steps, "rows": rows} for steps, rows in ((0, 2), (3, 0), (1, 1), (7, 9))])


@on_cpus(WIDE)
@pytest.mark.parametrize("choose", [VECTORS, pytest.param(SCALARS, marks=pytest.mark.slow)])
def test_every_primitive_and_cast(choose):
    every_function(stacked=False).check(choose, compare=partial(within, 5e-7, 1e-37))
    every_quantising().check(choose, compare=partial(within, 0, 0), level=0)
    every_cast(stacked=False).check(choose, compare=partial(within, 0, 0))


def ulps(most, found, expected, name):
    assert np.array_equal(np.isfinite(found), np.isfinite(expected)), name
    error = np.abs(found.astype(np.float64) - expected)[np.isfinite(expected)]
    assert (error / np.spacing(np.abs(expected[np.isfinite(expected)]))).max() <= most, name


@on_cpus(NARROW)
def test_vector_functions_are_good_to_a_few_units_in_the_last_place():
    b, magnitudes = Bench(), np.geomspace(1e-6, 1, 50_000)
    reaches = {"exp": 86, "sigmoid": 80, "tanh": 12, "erf": 6, "sin": 3e6, "cos": 1e5}
    samples = {
        name: np.concatenate([magnitudes, -magnitudes, np.linspace(-1, 1, 50_000)]) * reach
        for name, reach in reaches.items()
    }
    samples["log"] = np.concatenate([np.geomspace(2e-38, 3e38, 100_000), np.linspace(0.5, 2, 50_000)])
    for name, values in samples.items():
        b.keep(name, b.call(name, b.tensor(DType.FLOAT32, values.size, make=values.reshape)))
    b.check(VECTORS, compare=partial(ulps, 7))
