import pytest

from mlcc.passes.substitution.terms import load, parse_rule
from tests.support.substitution import holds


@pytest.mark.parametrize("axiom", load("axioms.txt"), ids=lambda axiom: axiom.name)
def test_an_axiom_agrees_with_the_references(axiom):
    assert holds(axiom, trials=12)


@pytest.mark.parametrize(
    "text",
    [
        "negative-scale: maxpool[q](scale[s](X)) = scale[s](maxpool[q](X))",
        "padding: sumpool[q](bias(X, U)) = bias(sumpool[q](X), U)",
        "only-for-one-tap: conv[p](sumpool[q](X), F) = sumpool[q](conv[p](X, F))",
        "any-axis: matmul(A, concat[k](B, C)) = concat[k](matmul(A, B), matmul(A, C))",
    ],
)
def test_a_plausible_false_axiom_is_caught(text):
    assert not holds(parse_rule(text), trials=40)
