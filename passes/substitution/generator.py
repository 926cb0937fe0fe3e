"""Enumerates small graphs, runs them on fixed random integers, and pairs those whose results agree."""

from __future__ import annotations

import hashlib
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import NamedTuple

import numpy as np

from mlcc.ir import Array, DType, TensorType, ops
from mlcc.ir import scalar as sc
from mlcc.passes.substitution.operators import Activation, SeamedType, Sliding, attribute_of, lower
from mlcc.passes.substitution.terms import COMMUTATIVE, SPLITS, Rule, Term, variables

_INTEGERS = DType.INT64  # Their arithmetic is exact, so equal graphs agree in every bit.
_ELEMENT = sc.argument(0, _INTEGERS)

# One value stands for all, and the prover rejects a rule that holds only for this one.
_ATTRIBUTES: dict[str, Hashable] = {
    "s": -7,
    "f": Activation(_ELEMENT * (_ELEMENT + 1) + 1, _INTEGERS),  # Relu's zeros would make unequal graphs agree.
    "p": (Sliding(), Sliding()),
    "q": (ops.Window(3, before=1, after=1),) * 2,
    "n": (3, 3),
}


class Production(NamedTuple):
    """An operator that may be appended to tensors with these roles. The result has the role of the first."""

    operator: str
    attribute: str | int | None
    roles: tuple[str, ...]


class InputSpec(NamedTuple):
    """A tensor that graphs start from, perhaps with a seam across the middle of one axis."""

    name: str
    role: str
    shape: tuple[int, ...]
    seam: int | None = None


def _linear(role: str, *axes: int) -> list[Production]:
    joins = [Production("concat", axis, (role, role)) for axis in axes]
    splits = [Production("split", axis, (role,)) for axis in axes]
    return [Production("add", None, (role, role)), Production("scale", "s", (role,)), *joins, *splits]


def _pointwise(role: str) -> list[Production]:
    return [
        Production("mul", None, (role, role)),
        Production("activate", "f", (role,)),
        Production("bias", None, (role, "vector")),
    ]


PRODUCTIONS = (
    *_linear("vector", -1),
    *_linear("matrix", -1, -2),
    *_pointwise("matrix"),
    Production("transpose", None, ("matrix",)),
    Production("matmul", None, ("matrix", "matrix")),
    Production("matmul", None, ("vector", "matrix")),
    *_linear("filter", 0, -1),
    Production("enlarge", "n", ("filter",)),
    *_linear("image", 0, -1),
    *_pointwise("image"),
    Production("conv", "p", ("image", "filter")),
    Production("maxpool", "q", ("image",)),
    Production("sumpool", "q", ("image",)),
)

# Graphs are enumerated over each family apart, since their number grows with a high power of the number of inputs.
FAMILIES = (
    tuple(InputSpec(name, "matrix", (3, 3)) for name in "ABCD"),
    (
        *(InputSpec(name, "matrix", (3, 3)) for name in "AB"),
        *(InputSpec(name, "vector", (1, 3)) for name in "UV"),
        InputSpec("C", "matrix", (3, 6), seam=-1),
        InputSpec("D", "matrix", (6, 3), seam=-2),
    ),
    (
        *(InputSpec(name, "image", (2, 4, 4, 2)) for name in "XY"),
        *(InputSpec(name, "filter", (2, 3, 3, 2)) for name in "FG"),
        InputSpec("H", "filter", (2, 1, 1, 2)),
        InputSpec("U", "vector", (1, 1, 1, 2)),
    ),
)


@dataclass(frozen=True, eq=False)
class _Evaluated:
    term: Term
    role: str
    seamed: SeamedType
    values: Array
    fingerprint: bytes


def _evaluated(term: Term, role: str, seamed: SeamedType, values: Array) -> _Evaluated:
    digest = hashlib.blake2b(values.tobytes() + repr((values.shape, seamed.seams)).encode(), digest_size=16)
    return _Evaluated(term, role, seamed, values, digest.digest())


class _Application(NamedTuple):
    operands: tuple[_Evaluated, ...]
    results: tuple[_Evaluated, ...]


class Enumeration:
    """All connected graphs of up to `most_operators` over some inputs, by fingerprint.

    A graph's outputs are the tensors that it does not read. Its fingerprint is the sorted list of theirs.
    """

    def __init__(self, inputs: Sequence[InputSpec], most_operators: int) -> None:
        self.buckets: defaultdict[tuple[bytes, ...], list[tuple[Term, ...]]] = defaultdict(list)
        self.fingerprints: dict[Term, bytes] = {}
        self._most_operators = most_operators

        random = np.random.RandomState(0)  # The legacy generator: its stream is the same in every NumPy release.
        tensors: list[_Evaluated] = []
        choices: list[_Application] = []
        for name, role, shape, seam in inputs:
            tensor = TensorType(_INTEGERS, shape)
            seamed = SeamedType.of(tensor) if seam is None else SeamedType.of(tensor, seam, shape[seam] // 2)
            tensors.append(_evaluated(Term(name), role, seamed, random.randint(-99, 100, shape, dtype=np.int64)))
            self._record(tensors[-1:])
            choices += _applications(tensors)
        self._extend(tensors, (), choices, 0)

    def candidates(self) -> Iterator[Rule]:
        """An equation for each two graphs with one fingerprint."""
        for bucket in self.buckets.values():
            for source, target in combinations(bucket, 2):
                yield Rule("", source, target)

    def _extend(
        self, tensors: list[_Evaluated], outputs: tuple[_Evaluated, ...], choices: list[_Application], size: int
    ) -> None:
        """Appends each choice in turn. Only later choices may follow it, so no graph is reached in two orders."""
        known = {tensor.fingerprint for tensor in tensors}
        for place, (operands, results) in enumerate(choices):
            unread = (*(output for output in outputs if output not in operands), *results)
            repeats = any(result.fingerprint in known for result in results)
            if (len(unread) == 1 or not repeats) and _is_connected(unread):
                self._record(unread)
            if size + 1 < self._most_operators and not repeats:
                grown, later = list(tensors), choices[place + 1 :]
                for result in results:
                    grown.append(result)
                    later += _applications(grown)
                self._extend(grown, unread, later, size + 1)

    def _record(self, outputs: Sequence[_Evaluated]) -> None:
        ordered = sorted(outputs, key=lambda output: output.fingerprint)  # Which also pairs the outputs of two graphs.
        self.buckets[tuple(output.fingerprint for output in ordered)].append(tuple(output.term for output in ordered))
        if len(outputs) == 1 or any(output.term.operator in SPLITS for output in outputs):
            self.fingerprints.update((output.term, output.fingerprint) for output in outputs)


def _applications(tensors: Sequence[_Evaluated]) -> Iterator[_Application]:
    """Every legal production that reads the last tensor."""
    *older, newest = tensors
    for production in PRODUCTIONS:
        pairs = [(other, newest) for other in older]  # Never one tensor twice: `add(A, A)` is a scale.
        if production.operator not in COMMUTATIVE:
            pairs += [(newest, other) for other in older]
        for operands in pairs if len(production.roles) == 2 else [(newest,)]:
            roles = tuple(operand.role for operand in operands)
            if roles == production.roles and (results := _apply(production, operands)):
                yield _Application(operands, results)


def _apply(production: Production, operands: Sequence[_Evaluated]) -> tuple[_Evaluated, ...]:
    if production.operator == "concat" and operands[0].seamed.shape != operands[1].seamed.shape:
        return ()  # Unequal parts give no further identities.
    results = []
    for operator in SPLITS if production.operator == "split" else (production.operator,):
        term = Term(operator, production.attribute, tuple(operand.term for operand in operands))
        lowered = lower(operator, attribute_of(term, _ATTRIBUTES), *(operand.seamed for operand in operands))
        if lowered is None:
            return ()
        op, seamed = lowered
        values = op.reference([operand.values for operand in operands], {})
        results.append(_evaluated(term, operands[0].role, seamed, values))
    return tuple(results)


def _is_connected(outputs: Sequence[_Evaluated]) -> bool:
    """Whether shared inputs tie the outputs together. If not, a match would pair unrelated parts of a model."""
    if len(outputs) == 1:
        return True
    reached, *others = (set(variables(output.term)) for output in outputs)
    for _ in others:
        reached = reached.union(*(inputs for inputs in others if inputs & reached))
    return all(inputs <= reached for inputs in others)
