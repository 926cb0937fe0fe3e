import subprocess
import sys
from importlib.resources import files
from random import Random

import pytest

pytest.importorskip("z3")  # A machine that runs only `make test-gpu` may lack it.
from click.testing import CliRunner

from mlcc.ir import interpret, verify
from mlcc.passes.substitution.__main__ import discover, main
from mlcc.passes.substitution.editing import Edit
from mlcc.passes.substitution.generator import FAMILIES, InputSpec
from mlcc.passes.substitution.matching import Matcher, shipped_rules
from mlcc.passes.substitution.prover import Prover
from mlcc.passes.substitution.pruning import is_instance, most_general
from mlcc.passes.substitution.terms import load, parse_rule
from tests.support.passes import Case, assert_same_outputs
from tests.support.substitution import build, draw, holds

RULES = load("rules.txt")
MERGE = parse_rule(
    "merge: matmul(A, B), matmul(A, C) = head[-1](matmul(A, concat[-1](B, C))), tail[-1](matmul(A, concat[-1](B, C)))"
)


@pytest.fixture(scope="module")
def prover():
    return Prover()


def test_every_shipped_rule_is_proved_again(prover):
    assert len({rule.name for rule in RULES}) == len(RULES) > 100
    assert [rule.name for rule in RULES if not prover.proves(rule)] == []


@pytest.mark.parametrize(
    "text",
    [
        "anything: A = B",
        "commuted: matmul(A, B) = matmul(B, A)",
        "linear-relu: activate[f](add(A, B)) = add(activate[f](A), activate[f](B))",
        "other-window: add(conv[p](A, B), conv[r](A, C)) = conv[p](A, add(B, C))",
        str(MERGE._replace(name="one-half-wrong", target=MERGE.target[:1] * 2)),
        "wrong-axis: concat[-2](matmul(A, B), matmul(A, C)) = matmul(A, concat[-1](B, C))",
    ],
)
def test_a_planted_false_rule_is_rejected(prover, text):
    assert not prover.proves(parse_rule(text))


def test_a_proof_needs_its_axiom():
    assert not Prover([axiom for axiom in load("axioms.txt") if axiom.name != "matmul-columns"]).proves(MERGE)


def test_rules_keep_their_text():
    assert all(parse_rule(str(rule)) == rule for rule in RULES)


@pytest.mark.parametrize("trials", [2, pytest.param(20, marks=pytest.mark.slow)])
def test_every_shipped_rule_holds_on_uneven_shapes(trials):
    """A proof knows no shapes, so this is what shows that the checks on them are enough."""
    assert [rule.name for rule in RULES if not holds(rule, trials)] == []


def test_every_shipped_rule_keeps_the_values_of_a_graph():
    """Runs each rule on a graph that is its own source, through the bridge that real graphs go through."""
    applied = 0
    for rule in shipped_rules():
        case = Case()
        graph = case.graph(*build(case, rule.source, *draw(rule, Random(rule.name))))
        matcher = Matcher(graph)
        if match := next(matcher.matches(rule), None):
            edit = Edit(matcher.bridge)
            edit.apply(match)
            verify(result := edit.finish(), rule.name)
            assert_same_outputs(interpret(result, case.feeds), interpret(graph, case.feeds), 1e-3)
            applied += 1
    assert applied > 0.8 * len(shipped_rules())  # The others need a neighbour, or a sum in another order.


def test_the_generator_finds_the_merge_by_itself():
    inputs = [InputSpec("A", "matrix", (2, 3)), InputSpec("B", "matrix", (3, 4)), InputSpec("C", "matrix", (3, 4))]
    found = discover([inputs], most_operators=3)
    assert any(is_instance(MERGE, rule) for rule in found)
    assert any(is_instance(MERGE, rule) for rule in RULES)


def test_an_equation_that_holds_only_for_the_sampled_window_is_dropped():
    lines = []
    found = discover(FAMILIES[2:], most_operators=2, report=lines.append)
    assert "not proved: conv[p](sumpool[q](A), B) = sumpool[q](conv[p](A, B))" in lines
    assert "conv-to-enlarge-conv" in [rule.name for rule in found]


def test_renamings_and_common_subgraphs_are_pruned(prover):
    texts = [
        ": matmul(matmul(A, A), B) = matmul(A, matmul(A, B))",
        ": matmul(C, matmul(A, B)) = matmul(matmul(C, A), B)",
        ": matmul(matmul(add(A, B), C), D) = matmul(add(A, B), matmul(C, D))",
        ": matmul(matmul(B, C), A) = matmul(B, matmul(C, A))",
    ]
    (kept,), unproved = most_general(map(parse_rule, texts), prover.proves)
    assert unproved == []
    assert all(is_instance(parse_rule(text), kept) for text in texts)


def test_compiling_does_not_import_z3():
    code = "import sys, mlcc.compiler, mlcc.passes.substitution; sys.exit('z3' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


@pytest.mark.slow
def test_the_shipped_file_is_what_the_generator_writes(tmp_path):
    assert CliRunner().invoke(main, [str(tmp_path / "rules.txt")]).exit_code == 0
    assert (tmp_path / "rules.txt").read_bytes() == files("mlcc.passes.substitution").joinpath("rules.txt").read_bytes()
