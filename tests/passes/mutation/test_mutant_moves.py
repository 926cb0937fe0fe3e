"""The mutants that are listed: which, under what names, and that each is right."""

import re
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

from mlcc.ir import DType, interpret, ops, verify
from mlcc.passes.mutation import moves
from mlcc.passes.mutation.listing import mutate
from mlcc.passes.mutation.products import Product, cut
from mlcc.passes.mutation.selection import find_mutants
from mlcc.passes.pipeline import canonicalise
from tests.support.execution import relative_error, run_graph
from tests.support.mutants import by_name, conv_product, graph_of, layer, random_product
from tests.support.passes import SEQUENCE, assert_same_outputs, counts, nodes_of, only
from tests.support.plans import execute, plan_of

SHOWCASES = {
    "batch-to-width-2": conv_product((2, 5, 6, 8)),
    "dilation-to-batch-2x2": conv_product((1, 7, 9, 8), dilation=2),
    "tiles-to-batch-2x2": conv_product((1, 10, 8, 8)),
}


@pytest.mark.parametrize("seed", range(200, 248))
def test_every_listed_mutant_is_right(seed):
    graph, feeds = graph_of(random_product(seed), constant=seed % 3 > 0)
    expected, listed = interpret(graph, feeds), list(moves(graph, effort=2 if seed % 6 == 1 else 1))
    assert len({move.name for move in listed}) == len(listed) <= 12
    for number, move in enumerate(listed):
        mutated = move.apply()
        verify(mutated)
        assert_same_outputs(interpret(mutated, feeds), expected, 1e-4)
        if number == seed % len(listed):  # Also after the passes, fusion and memory planning.
            assert_same_outputs(execute(plan_of(mutated), mutated, feeds), expected, 1e-4)


def test_the_showcases_run_on_the_emulator_and_need_their_corrections(b):
    """One library holds each showcase, and each with a correction left out."""
    lacking = {"batch-to-width-2": SHOWCASES["batch-to-width-2"], "tiles-to-batch-2x2": SHOWCASES["tiles-to-batch-2x2"]}
    lacking["dilation-to-line-2x2"] = conv_product((1, 8, 8, 8), dilation=2)  # Phases in the batch have no seam.
    outputs = [layer(b, product, f"whole{number}") for number, product in enumerate(SHOWCASES.values())]
    outputs += [layer(b, product, f"lacking{number}") for number, product in enumerate(lacking.values())]
    graph = b.graph(*outputs)
    expected = interpret(graph, b.feeds)
    for number, name in enumerate(SHOWCASES):
        graph = by_name(graph)[f"{name}@whole{number}"].apply()
    for number, name in enumerate(lacking):
        node, product = next(pair for pair in cut(graph) if pair[0].origins == (f"lacking{number}",))
        finding = next(found for found in find_mutants(product, 1) if found.name == name)
        graph = mutate(graph, node, product, replace(finding, patches=finding.patches[1:]))
    actual = run_graph(graph, b.feeds, precision="fp32", level=1)
    errors = [relative_error(actual[name], wanted) for name, wanted in expected.items()]
    assert max(errors[:3]) < 1e-5
    assert min(errors[3:]) > 1e-2


def test_images_side_by_side_have_their_seam_corrected():
    move = by_name(graph_of(conv_product((4, 6, 10, 8)))[0])["batch-to-width-2@layer"]
    assert move.regions == (((0, 2), (0, 6), (9, 10), (0, 8)), ((2, 4), (0, 6), (0, 1), (0, 8)))
    assert move.corrected_fraction == pytest.approx(0.1)
    assert [conv.shape for conv in nodes_of(move.apply(), ops.Conv)] == [(2, 6, 1, 8), (2, 6, 1, 8), (2, 6, 20, 8)]


def test_a_gap_between_the_images_needs_no_correction():
    move = by_name(graph_of(conv_product((2, 6, 10, 8)))[0])["batch-spaced-to-width-2@layer"]
    assert (move.regions, only(move.apply(), ops.Conv).inputs[0].shape) == ((), (1, 6, 22, 8))


@pytest.mark.parametrize(
    ("shape", "dilation", "name", "folded"),
    [
        ((1, 14, 14, 8), 2, "2x2", (4, 7, 7, 8)),
        ((2, 13, 9, 8), 2, "2x2", (8, 7, 5, 8)),
        ((1, 25, 25, 8), 6, "6x6", (36, 5, 5, 8)),
        ((3, 10, 8), 3, "3", (9, 4, 8)),
        ((1, 4, 6, 5, 8), 2, "2x2x2", (8, 2, 3, 3, 8)),
    ],
)
def test_a_dilated_convolution_becomes_a_plain_one(shape, dilation, name, folded):
    move = by_name(graph_of(conv_product(shape, dilation=dilation))[0])[f"dilation-to-batch-{name}@layer"]
    conv = only(move.apply(), ops.Conv)
    assert set(conv.op.windows) == {ops.Window(3, before=1, after=1)}
    assert (conv.inputs[0].shape, move.corrected_fraction) == (folded, 0)


def test_phases_side_by_side_are_wrong_where_they_meet():
    move = by_name(graph_of(conv_product((1, 14, 14, 8), dilation=2))[0])["dilation-to-line-2x2@layer"]
    assert move.corrected_fraction == pytest.approx(52 / 196)
    assert {box[1] for box in move.regions} == {(1, 2), (12, 13), (0, 14)}


def test_an_image_is_tiled_into_the_batch():
    move = by_name(graph_of(conv_product((1, 38, 38, 48), 64, taps=5))[0])["tiles-to-batch-2x2@layer"]
    assert {box[1:3] for box in move.regions} == {((17, 21), (0, 38)), ((0, 38), (17, 21))}
    assert nodes_of(move.apply(), ops.Conv)[-1].inputs[0].shape == (4, 19, 19, 48)


def test_a_strided_convolution_of_three_channels_becomes_a_plain_one_of_sixteen():
    graph, _ = graph_of(conv_product((1, 32, 32, 3), taps=7, stride=2))
    conv = only(by_name(graph)["stride-to-channels-2x2+pad-channels-16@layer"].apply(), ops.Conv)
    assert (conv.inputs[1].shape, {window.stride for window in conv.op.windows}) == ((8, 4, 4, 16), {1})


def test_all_three_families_are_listed_when_many_others_apply():
    names = list(by_name(graph_of(conv_product((4, 32, 32, 3), dilation=2))[0]))
    assert names[:3] == ["batch-to-width-2@layer", "dilation-to-batch-2x2@layer", "tiles-to-batch-2x2@layer"]
    assert len(names) == 8


def test_half_types_are_kept(b):
    product = SHOWCASES["batch-to-width-2"]
    graph = b.graph(b.add(product.op, *(b.fed(*shape, dtype=DType.FLOAT16) for shape in product.shapes)))
    for move in moves(graph):
        assert_same_outputs(interpret(move.apply(), b.feeds), interpret(graph, b.feeds), 1e-2)


def test_a_correction_keeps_nan_from_crossing_the_seam():
    graph, feeds = graph_of(SHOWCASES["batch-to-width-2"])
    feeds["x0"][0, :, -1] = np.nan
    result = interpret(by_name(graph)["batch-to-width-2@layer"].apply(), feeds)
    assert_same_outputs(result, interpret(graph, feeds), 1e-5)
    assert np.isfinite(result["y0"][1]).all()


# ---- Fusion ----


def mutated_chain(b, products, names):
    """Convolutions with a Relu after each, mutated one move at a time as the search does it."""
    x = None
    for number, product in enumerate(products):
        x = b.relu(layer(b, product, f"conv{number}", x))

    def run(graph):
        for name in names:
            graph = by_name(canonicalise(graph))[name].apply()
        return canonicalise(graph)

    return b.check(x, run=run, tolerance=1e-3)


@pytest.mark.parametrize("order", [(1, 2), (2, 1)])
def test_two_dilated_convolutions_keep_the_rearranged_layout_between_them(b, order):
    products = [conv_product((2, 8, 12, 8), dilation=dilation) for dilation in (1, 2, 2, 1)]
    graph = mutated_chain(b, products, [f"dilation-to-batch-2x2@conv{number}" for number in order])
    _, first, second, _ = nodes_of(graph, ops.Conv)
    assert second.inputs[0].inputs == (first,)
    assert counts(graph) == {"Conv": 4, "Elementwise": 4, "View": 2}
    assert len(plan_of(graph).kernels) == 4


@pytest.mark.parametrize("name", ["batch-to-width-2", "tiles-to-batch-2x2"])
def test_only_the_corrections_products_are_new_kernels(b, name):
    graph = mutated_chain(b, [conv_product((2, 12, 12, 8))] * 3, [f"{name}@conv1"])
    assert len(plan_of(graph).kernels) == counts(graph)["Conv"] == 5


def test_halves_are_written_in_place():
    graph, _ = graph_of(conv_product((2, 6, 6, 8)))
    assert len(plan_of(by_name(graph)["split-batch@layer"].apply()).kernels) == 2


# ---- Listing ----


def test_names_are_unique_and_safe_and_equal_layers_share_signatures(b):
    product, other = conv_product((2, 6, 6, 8)), conv_product((2, 6, 6, 8), filters=16)
    places = {"/block 1/Conv": product, "block$1;Conv": product, "": product, "wide": other}
    listed = list(moves(b.graph(*(layer(b, product, name) for name, product in places.items()))))
    assert len({move.name for move in listed}) == len(listed)
    assert all(re.fullmatch(r"[a-z][\w+-]*@[\w.-]+", move.name, re.ASCII) for move in listed)
    same = [move for move in listed if move.name.startswith("batch-to-width-2@")]
    assert [move.name.split("@")[1] for move in same] == ["block.1.Conv", "block.1.Conv-2", "conv", "wide"]
    assert [move.signature == same[0].signature for move in same] == [True, True, True, False]
    assert (same[0].kind, same[0].origins) == ("mutation", ("/block 1/Conv",))


def test_equal_layers_are_searched_once(b):
    product = conv_product((2, 9, 7, 8))
    find_mutants.cache_clear()
    list(moves(b.graph(*(layer(b, product, f"conv{number}") for number in range(5)))))
    assert (find_mutants.cache_info().misses, find_mutants.cache_info().hits) == (1, 4)


def test_more_effort_only_adds_mutants():
    graph, _ = graph_of(SHOWCASES["batch-to-width-2"])
    quick, thorough = list(by_name(graph)), list(by_name(graph, effort=2))
    assert thorough[: len(quick)] == quick != thorough


def test_another_process_lists_the_same_mutants():
    script = (
        "from tests.support.mutants import *\n"
        "print([(m.name, m.signature, m.regions) for m in moves(graph_of(conv_product((2, 9, 8, 3), dilation=2))[0])])"
    )
    printed = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    listed = moves(graph_of(conv_product((2, 9, 8, 3), dilation=2))[0])
    assert printed.strip() == str([(move.name, move.signature, move.regions) for move in listed])


def test_variable_empty_and_integer_products_are_declined(b):
    variable = layer(b, Product(ops.MatMul(), ((SEQUENCE, 8), (8, 8))))
    empty = layer(b, Product(ops.MatMul(), ((4, 0), (0, 8))))
    integers = b.matmul(b.fed(4, 8, dtype=DType.INT32), b.fed(8, 8, dtype=DType.INT32))
    assert not list(moves(b.graph(variable, empty, integers)))
