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
from mlcc.passes.substitution.operators import Activation, Layout, Sliding, attribute_of, lower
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


class Step(NamedTuple):
    """An operator that may be appended to tensors with these roles. The result has the role of the first."""

    operator: str
    attribute: str | int | None
    roles: tuple[str, ...]


class Input(NamedTuple):
    """A tensor that graphs start from, perhaps with a seam across the middle of one axis."""

    name: str
    role: str
    shape: tuple[int, ...]
    seam: int | None = None


def _linear(role: str, *axes: int) -> list[Step]:
    joins = [Step("concat", axis, (role, role)) for axis in axes] + [Step("split", axis, (role,)) for axis in axes]
    return [Step("add", None, (role, role)), Step("scale", "s", (role,)), *joins]


def _pointwise(role: str) -> list[Step]:
    return [Step("mul", None, (role, role)), Step("activate", "f", (role,)), Step("bias", None, (role, "vector"))]


STEPS = (
    *_linear("vector", -1),
    *_linear("matrix", -1, -2),
    *_pointwise("matrix"),
    Step("transpose", None, ("matrix",)),
    Step("matmul", None, ("matrix", "matrix")),
    Step("matmul", None, ("vector", "matrix")),
    *_linear("filter", 0, -1),
    Step("enlarge", "n", ("filter",)),
    *_linear("image", 0, -1),
    *_pointwise("image"),
    Step("conv", "p", ("image", "filter")),
    Step("maxpool", "q", ("image",)),
    Step("sumpool", "q", ("image",)),
)

# Graphs are enumerated over each family apart, since their number grows with a high power of the number of inputs.
FAMILIES = (
    tuple(Input(name, "matrix", (3, 3)) for name in "ABCD"),
    (
        *(Input(name, "matrix", (3, 3)) for name in "AB"),
        *(Input(name, "vector", (1, 3)) for name in "UV"),
        Input("C", "matrix", (3, 6), seam=-1),
        Input("D", "matrix", (6, 3), seam=-2),
    ),
    (
        *(Input(name, "image", (2, 4, 4, 2)) for name in "XY"),
        *(Input(name, "filter", (2, 3, 3, 2)) for name in "FG"),
        Input("H", "filter", (2, 1, 1, 2)),
        Input("U", "vector", (1, 1, 1, 2)),
    ),
)


@dataclass(frozen=True, eq=False)
class _Tensor:
    term: Term
    role: str
    layout: Layout
    values: Array
    fingerprint: bytes


def _tensor(term: Term, role: str, layout: Layout, values: Array) -> _Tensor:
    digest = hashlib.blake2b(values.tobytes() + repr((values.shape, layout.seams)).encode(), digest_size=16)
    return _Tensor(term, role, layout, values, digest.digest())


class _Application(NamedTuple):
    operands: tuple[_Tensor, ...]
    results: tuple[_Tensor, ...]


class Enumeration:
    """All connected graphs of up to `most_operators` over some inputs, by fingerprint.

    A graph's outputs are the tensors that it does not read. Its fingerprint is the sorted list of theirs.
    """

    def __init__(self, inputs: Sequence[Input], most_operators: int) -> None:
        self.buckets: defaultdict[tuple[bytes, ...], list[tuple[Term, ...]]] = defaultdict(list)
        self.fingerprints: dict[Term, bytes] = {}
        self._most_operators = most_operators
        random = np.random.RandomState(0)  # The legacy generator: its stream is the same in every NumPy release.
        tensors: list[_Tensor] = []
        choices: list[_Application] = []
        for name, role, shape, seam in inputs:
            layout = Layout.of(TensorType(_INTEGERS, shape), seam or 0, None if seam is None else shape[seam] // 2)
            tensors.append(_tensor(Term(name), role, layout, random.randint(-99, 100, shape, dtype=np.int64)))
            self._record(tensors[-1:])
            choices += _applications(tensors)
        self._extend(tensors, (), choices, 0)

    def candidates(self) -> Iterator[Rule]:
        """An equation for each two graphs with one fingerprint."""
        for bucket in self.buckets.values():
            for source, target in combinations(bucket, 2):
                yield Rule("", source, target)

    def _extend(
        self, tensors: list[_Tensor], outputs: tuple[_Tensor, ...], choices: list[_Application], size: int
    ) -> None:
        """Appends each choice in turn. Only later choices may follow it, so no graph is reached in two orders."""
        known = {one.fingerprint for one in tensors}
        for place, (operands, results) in enumerate(choices):
            unread = (*(one for one in outputs if one not in operands), *results)
            repeats = any(one.fingerprint in known for one in results)
            if (len(unread) == 1 or not repeats) and _is_connected(unread):
                self._record(unread)
            if size + 1 < self._most_operators and not repeats:
                grown, later = list(tensors), choices[place + 1 :]
                for result in results:
                    grown.append(result)
                    later += _applications(grown)
                self._extend(grown, unread, later, size + 1)

    def _record(self, outputs: Sequence[_Tensor]) -> None:
        ordered = sorted(outputs, key=lambda one: one.fingerprint)  # Which also pairs the outputs of two graphs.
        self.buckets[tuple(one.fingerprint for one in ordered)].append(tuple(one.term for one in ordered))
        if len(outputs) == 1 or any(one.term.operator in SPLITS for one in outputs):
            self.fingerprints.update((one.term, one.fingerprint) for one in outputs)


def _applications(tensors: Sequence[_Tensor]) -> Iterator[_Application]:
    """Every legal step that reads the last tensor."""
    *older, newest = tensors
    for step in STEPS:
        pairs = [(one, newest) for one in older]  # Never one tensor twice: `add(A, A)` is a scale.
        if step.operator not in COMMUTATIVE:
            pairs += [(newest, one) for one in older]
        for operands in pairs if len(step.roles) == 2 else [(newest,)]:
            if tuple(one.role for one in operands) == step.roles and (results := _apply(step, operands)):
                yield _Application(operands, results)


def _apply(step: Step, operands: Sequence[_Tensor]) -> tuple[_Tensor, ...]:
    if step.operator == "concat" and operands[0].layout.shape != operands[1].layout.shape:
        return ()  # Unequal parts give no further identities.
    results = []
    for operator in SPLITS if step.operator == "split" else (step.operator,):
        term = Term(operator, step.attribute, tuple(one.term for one in operands))
        if (lowered := lower(operator, attribute_of(term, _ATTRIBUTES), *(one.layout for one in operands))) is None:
            return ()
        op, layout = lowered
        results.append(_tensor(term, operands[0].role, layout, op.reference([one.values for one in operands], {})))
    return tuple(results)


def _is_connected(outputs: Sequence[_Tensor]) -> bool:
    """Whether shared inputs tie the outputs together. If not, a match would pair unrelated parts of a model."""
    if len(outputs) == 1:
        return True
    reached, *others = (set(variables(one.term)) for one in outputs)
    for _ in others:
        reached = reached.union(*(one for one in others if one & reached))
    return all(one <= reached for one in others)
