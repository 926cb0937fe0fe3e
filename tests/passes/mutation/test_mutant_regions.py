"""The regions that are reported as different, against brute force."""

import math
from dataclasses import replace

import numpy as np
import pytest

from mlcc.ir import DType, interpret
from mlcc.ir import index as ix
from mlcc.passes.mutation.enumeration import MutationSpace, enumerate_mutants
from mlcc.passes.mutation.formulas import agree, formula_of
from mlcc.passes.mutation.patches import Stripes, cover
from mlcc.passes.mutation.regions import RegionComparison, compare, probes
from mlcc.passes.mutation.selection import find_mutants
from mlcc.passes.mutation.steps import build, name_of
from tests.support.mutants import conv_product, random_product
from tests.support.passes import Case

SPACE = MutationSpace(factors=(2, 3), most_verbs=2, budget=3, changes_channels=False)


def brute_force(product, program):
    """Where the program differs from the product, from every element of both in float64."""
    case = Case()
    operands = [case.fed(*shape, dtype=DType.FLOAT64) for shape in product.shapes]
    graph = case.graph(product.build(case, operands, DType.FLOAT64), program(case, operands, DType.FLOAT64))
    expected, actual = interpret(graph, case.feeds).values()
    return np.abs(actual - expected) > 1e-10


def program_of(mutant):
    return lambda builder, operands, dtype: build(builder, mutant, operands, dtype)


def formulas_of(product, mutant):
    return formula_of(product.shapes, product.build), formula_of(product.shapes, program_of(mutant))


def named(product, name):
    rank = len(product.shape) - 2
    mutants = enumerate_mutants(product, SPACE)
    return next(mutant for mutant in mutants if name_of([step.label for step in mutant], rank) == name)


def regions_of(comparison):
    """Each region as an index into the result, and whether it differs."""
    for cell in np.ndindex(comparison.differs.shape):
        yield np.ix_(*(axis[at] for axis, at in zip(comparison.intervals, cell, strict=True))), comparison.differs[cell]


def covered(patches, shape):
    mask = np.zeros(shape, bool)
    for patch in patches:
        mask[np.ix_(*([at for run in stripes.runs for at in range(*run)] for stripes in patch))] = True
    return mask


@pytest.mark.parametrize("seed", range(40))
def test_the_regions_that_differ_are_those_that_brute_force_finds(seed):
    """On any enumerated program, however wrong, and not only on those that are kept."""
    product = random_product(seed)
    mutants = list(enumerate_mutants(product, replace(SPACE, changes_channels=product.is_narrow)))
    for number in np.random.default_rng(seed).permutation(len(mutants))[:4]:
        comparison = compare(*formulas_of(product, mutants[number]), product.shape)
        wrong, visits = brute_force(product, program_of(mutants[number])), np.zeros(product.shape, int)
        for region, differs in regions_of(comparison):
            assert differs == wrong[region].any() == wrong[region].all()
            visits[region] += 1
        assert (visits == 1).all()
        assert comparison.fraction == pytest.approx(wrong.mean())
        np.testing.assert_array_equal(covered(cover(comparison), product.shape), wrong)


@pytest.mark.parametrize("seed", range(100, 112))
def test_what_is_found_on_the_thinned_product_holds_for_the_whole(seed):
    product = random_product(seed)
    for finding in find_mutants(product, 1):
        bare = replace(finding, patches=())
        wrong = brute_force(product, lambda builder, *rest, bare=bare: bare.build(builder, product, *rest))
        np.testing.assert_array_equal(covered(finding.patches, product.shape), wrong)
        assert finding.corrected_fraction == pytest.approx(wrong.mean())


def test_a_padded_convolution_has_nine_regions():
    product = conv_product((2, 10, 12, 4))
    formula = formula_of(product.shapes, product.build)
    comparison = compare(formula, formula, product.shape)
    rows, columns = (range(1), range(1, 9), range(9, 10)), (range(1), range(1, 11), range(11, 12))
    assert comparison.intervals == ((range(2),), rows, columns, (range(8),))
    assert not comparison.differs.any()


def test_an_interleaved_axis_has_strided_regions():
    product = conv_product((1, 400, 4), dilation=2)
    comparison = compare(*formulas_of(product, named(product, "dilation-to-line-2")), product.shape)
    assert [run for run in comparison.intervals[1] if len(run) > 1] == [range(2, 398, 2), range(3, 398, 2)]
    assert cover(comparison) == ((Stripes(0, 1), Stripes(1, 1, count=2, period=397), Stripes(0, 8)),)


def test_a_region_is_tested_at_its_corner_and_one_neighbour_along_each_axis():
    regions, positions = probes([[range(3, 9)], [range(1, 20, 2), range(7, 8)], [range(5)]])
    assert positions[regions == 0].tolist() == [[3, 1, 0], [4, 1, 0], [3, 3, 0], [3, 1, 1]]
    assert positions[regions == 1].tolist() == [[3, 7, 0], [4, 7, 0], [3, 7, 1]]


def test_agreeing_at_the_corner_is_not_enough():
    shapes = [(5, 5)]
    same = formula_of(shapes, lambda builder, operands, _: operands[0])
    transposed = formula_of(shapes, lambda builder, operands, _: builder.transpose(operands[0], (1, 0)))
    assert agree(same, transposed, (5, 5), np.array([[0, 0], [0, 1], [3, 3]])).tolist() == [True, False, True]
    assert compare(same, transposed, (5, 5)).differs.tolist() == [[False, True], [True, True]]


def test_tensors_too_large_for_memory_are_compared():
    product = conv_product((64, 1024, 1024, 512), filters=512)
    assert math.prod(product.shape) == 1 << 35
    comparison = compare(*formulas_of(product, named(product, "batch-to-width-2")), product.shape)
    assert comparison.fraction == 1 / 1024


def test_all_the_seams_along_an_axis_are_one_patch():
    wrong = np.zeros((40, 30), bool)
    wrong[[9, 10, 19, 20, 29, 30], :] = wrong[:, [14, 15]] = True
    intervals = tuple(tuple(range(at, at + 1) for at in range(extent)) for extent in wrong.shape)
    assert set(cover(RegionComparison(intervals, wrong))) == {
        (Stripes(9, 2, count=3, period=10), Stripes(0, 30)),
        (Stripes(0, 40), Stripes(14, 2)),
    }


def test_stripes_locate_their_own_positions():
    stripes, position = Stripes(3, 2, count=3, period=5), ix.variable("i", 20)
    run, offset = stripes.locate(position)
    assert stripes.position(run, offset) == position
    assert stripes.runs == [(3, 5), (8, 10), (13, 15)]
