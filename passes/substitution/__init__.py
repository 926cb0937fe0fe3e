"""Graph substitutions that are generated and proved rather than written by hand, after TASO.

`make rules` runs `generator`, `pruning` and `prover`, and writes rules.txt. A compilation only reads that file:
`bridge` and `matching` find where a rule applies, `editing` applies it, and `greedy` and `offers` say where it should.
"""

from mlcc.passes.substitution.offers import moves

__all__ = ["moves"]
