"""Generates, prunes and proves the rules, and writes them to a file. `make rules` runs this."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path

import click

from mlcc.passes.substitution.generator import FAMILIES, Enumeration, InputSpec
from mlcc.passes.substitution.prover import Prover
from mlcc.passes.substitution.pruning import has_common_ending, most_general
from mlcc.passes.substitution.terms import Rule

_HEADER = """\
# Written by `make rules` from graphs of up to {operators} operators. Do not edit.
# z3 has proved each rule from axioms.txt. operators.py says what each operator means.
# From right to left, a rule goes by its name with `-reversed` appended.

"""


def discover(
    families: Sequence[Sequence[InputSpec]], most_operators: int, report: Callable[[str], None] = lambda line: None
) -> list[Rule]:
    """The proved rules between graphs over each family of inputs."""
    candidates: list[Rule] = []
    for inputs in families:
        graphs = Enumeration(inputs, most_operators)
        pairs = list(graphs.candidates())
        kept = [rule for rule in pairs if not has_common_ending(rule, graphs.fingerprints)]
        count = sum(map(len, graphs.buckets.values()))
        report(f"{count} graphs, {len(pairs)} pairs with one fingerprint, {len(kept)} without a common ending")
        candidates += kept
    proved, unproved = most_general(candidates, Prover().proves)
    for rule in unproved:
        report(f"not proved{rule}")
    report(f"{len(proved)} rules proved, {len(unproved)} candidates dropped without a proof")
    return proved


@click.command()
@click.option("--operators", default=3, type=click.IntRange(1, 4), help="The most operators on each side of a rule.")
@click.argument("output", type=click.Path(dir_okay=False, path_type=Path))
def main(operators: int, output: Path) -> None:
    """Writes the proved substitution rules to OUTPUT."""
    rules = discover(FAMILIES, operators, lambda line: click.echo(line, err=True))
    output.write_text(_HEADER.format(operators=operators) + "".join(f"{rule}\n" for rule in rules), encoding="utf-8")


if __name__ == "__main__":
    main()
