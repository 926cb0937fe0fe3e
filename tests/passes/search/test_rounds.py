"""The search itself, on hand-written moves."""

from dataclasses import replace

import pytest

from mlcc.errors import InternalError
from mlcc.ir import interpret
from mlcc.ir.printer import format_graph
from mlcc.options import Options, Precision
from mlcc.passes import substitution
from mlcc.passes.search.costs import Gain
from mlcc.passes.search.moves import Move
from mlcc.passes.search.rounds import search, tidy
from tests.support.backends import BACKEND, lower_for
from tests.support.execution import relative_error
from tests.support.search import BUDGET, FakeKernel, Named, priced, products, widen


def searched(b, outputs, sources, cost, budget=BUDGET):
    """The outcome, whose graph has been checked against the original."""
    outcomes = []

    def run(graph):
        outcomes.append(search(tidy(graph), sources, cost, BACKEND, budget))
        return outcomes[0].graph

    b.check(*outputs, run=run)
    return outcomes[0]


def by_width(times, **more):
    return priced(lambda shape: FakeKernel(shape, times.get(shape[1], 100.0), **more))


def chain(b, length):
    x = b.fed(4, 8)
    for _ in range(length):
        x = b.layer(x, 8)
    return x


def test_a_win_that_needs_an_uphill_step():
    """x W + (x A) B, by the shipped rules: multiplying A and B out costs time, but then W can absorb them."""
    b = Named()
    x = b.layer(b.fed(4, 64), 64)
    output = b.layer(b.call("tanh", b.call("add", b.product(x, 64), b.product(b.product(x, 8), 64))), 64)
    cost = priced(lambda shape: FakeKernel(shape, 2 + shape[0] * shape[1] / 1400))

    def unconcatenated(graph):
        return (move for move in substitution.moves(graph) if "concat" not in move.name)

    outcome = searched(b, [output], [unconcatenated], cost)
    uphill, downhill = (rewrite.gain_us for rewrite in outcome.rewrites)
    assert uphill < 0 < uphill + downhill
    assert len(products(outcome.graph)) == 3
    assert searched(b, [output], [unconcatenated], cost, replace(BUDGET, uphill=1.0)).rewrites == ()


def test_the_default_level_beats_level_one_where_it_clearly_can():
    """A block of RepVGG before its branches are folded together."""
    b = Named()
    x = b.relu(b.convolution(b.fed(1, 28, 28, 64), 64, 3))
    graph = b.graph(b.convolution(b.relu(b.call("add", b.convolution(x, 64, 1), b.convolution(x, 64, 3))), 64, 3))
    plain, default = (lower_for(graph, Options(Precision.FP16, level)) for level in (1, 2))
    plain_us, default_us = (sum(launch.usual.time_us for launch in built.launches) for built in (plain, default))
    assert len(default.launches) < len(plain.launches)
    assert plain_us - default_us == pytest.approx(sum(rewrite.gain_us for rewrite in default.rewrites), abs=0.01)
    assert "search" in [record.name for record in default.passes]
    expected, actual = (interpret(version, b.feeds)["y0"] for version in (graph, default.graph))
    assert relative_error(actual, expected) < 1e-2
    chosen = lower_for(graph, Options(Precision.FP16), choose=lambda _, schedules: schedules[0])
    assert chosen.rewrites == ()


@pytest.mark.parametrize(("hill", "gains"), [(10.4, [-0.4, 5.4]), (10.6, [])])
def test_a_hill_may_be_five_percent_high(hill, gains):
    b = Named()
    outcome = searched(b, [chain(b, 1)], [widen], by_width({8: 10.0, 9: hill, 10: 5.0}))
    assert [rewrite.gain_us for rewrite in outcome.rewrites] == gains


def test_repeated_layers_are_searched_once_and_all_rewritten():
    def costings(length):
        b, calls, cost = Named(), [], by_width({8: 10.0, 9: 5.0})
        outcome = searched(b, [chain(b, length)], [widen], lambda graph: calls.append(graph) or cost(graph))
        assert [node.shape[1] for node in products(outcome.graph)] == [9] * length
        assert len({rewrite.name for rewrite in outcome.rewrites}) == len(outcome.rewrites) == length
        return len(calls)

    assert costings(12) == costings(36)


def test_the_budget_is_counted_in_steps_and_the_result_repeats():
    def run(steps):
        b, tried = Named(), []

        def counted(graph):
            return (replace(move, apply=lambda move=move: tried.append(1) or move.apply()) for move in widen(graph))

        budget = replace(BUDGET, steps=steps * 3 // 2 + 1, depth=100, rounds=1)
        outcome = searched(
            b, [chain(b, 1)], [counted], priced(lambda shape: FakeKernel(shape, 0.5 ** shape[1] * 1e4)), budget
        )
        return len(tried), format_graph(outcome.graph)

    assert run(9) == run(9)
    assert (run(9)[0], run(18)[0]) == (3 + 3, 6 + 6)  # Each needs a new estimate, and the winner is replayed.


def test_a_window_that_is_too_large_is_never_costed():
    b, calls = Named(), []
    x = b.fed(4, 8)
    graph = tidy(b.graph(b.concat([b.layer(x, 8) for _ in range(20)], 0)))
    assert search(graph, [widen], calls.append, BACKEND, replace(BUDGET, most_nodes=32)).graph is graph
    assert calls == []


def test_a_graph_that_was_seen_is_not_costed_again():
    b, calls, cost = Named(), [], by_width({8: 10.0, 9: 10.0})

    def twice(graph):
        return [replace(move, signature=move.signature + copy) for move in widen(graph) for copy in "ab"]

    searched(b, [chain(b, 1)], [twice], lambda graph: calls.append(products(graph)[0].shape[1]) or cost(graph))
    assert calls == [8, 9, 10]


@pytest.mark.parametrize(
    ("before", "after", "source"),
    [
        (FakeKernel(0, 10.0), FakeKernel(1, 9.0), None),
        (FakeKernel(0, 10.0), FakeKernel(1, 7.0), "predicted"),
        (FakeKernel(0, 10.0, measured=True), FakeKernel(1, 2.0), None),
        (FakeKernel(0, 10.0, measured=True), FakeKernel(1, 9.5, measured=True, estimate=11.0), "measured"),
        (FakeKernel(0, 10.0, measured=True), FakeKernel(1, 10.5, measured=True, estimate=2.0), None),
    ],
    ids=["within the error", "clear", "a hope against a record", "measured faster", "measured slower"],
)
def test_what_counts_as_a_win(before, after, source):
    b = Named()
    cost = priced(lambda shape: {8: before, 9: after}.get(shape[1], FakeKernel(shape, 100.0)))
    outcome = searched(b, [chain(b, 1)], [widen], cost)
    assert [rewrite.gain_source for rewrite in outcome.rewrites] == ([source] if source else [])
    assert [products(graph)[0].shape[1] for graph in outcome.alternatives[:2]] == [8, 9]


def test_a_kernel_that_ran_beside_another_saves_little():
    def gain(overlaps):
        return Gain.between([FakeKernel(0, 4.0), FakeKernel(1, 4.0, overlaps=overlaps)], [FakeKernel(2, 6.0)])

    assert gain(False).is_clear
    assert not gain(True).is_clear


@pytest.mark.parametrize("measured", [False, True])
def test_more_launches_win_only_when_measured(measured):
    before, after = [FakeKernel(0, 20.0, measured)], [FakeKernel(1, 4.0, measured), FakeKernel(2, 4.0, measured)]
    assert Gain.between(before, after).is_clear == measured


def test_the_whole_graph_has_the_last_word():
    b, cost = Named(), by_width({8: 10.0, 9: 5.0})

    def spoiled(graph):
        is_changed_whole = "y0" in graph.outputs and any(node.shape[1] == 9 for node in products(graph))
        return [*cost(graph), *[FakeKernel("copy", 50.0)] * is_changed_whole]

    graph = tidy(b.graph(chain(b, 4)))
    outcome = search(graph, [widen], spoiled, BACKEND, BUDGET)
    assert outcome.graph is graph
    assert outcome.rewrites == ()


def test_a_faulty_move_is_left_out_with_a_warning(caplog):
    def fail():
        raise InternalError("no template")

    def faulty(graph):
        return [Move("mutation", "broken", products(graph)[0].origins, "broken", fail)]

    b = Named()
    outcome = searched(b, [chain(b, 1)], [faulty, widen], by_width({8: 10.0, 9: 5.0}))
    assert len(outcome.rewrites) == 1
    assert "left out the rewrite broken: no template" in caplog.text
