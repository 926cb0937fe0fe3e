"""Control flow: a tree of steps around straight-line work.

The host takes the steps, and all that it knows are sizes. So a condition, a trip count and a length that comes from
data are all `Size`s, which steps define and kernels take as arguments. The same steps serve every stage. Only the
work between them changes: nodes and assignments after import, then blocks, and in the plan kernels.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, fields, is_dataclass, replace
from enum import Enum
from typing import Any, Generic, NamedTuple, TypeAlias, TypeVar

from mlcc.ir import index as ix
from mlcc.ir import scalar as sc
from mlcc.ir.graph import Graph, Node
from mlcc.ir.index import Dim, Size
from mlcc.ir.mesh import Rank
from mlcc.ir.ops import Fetch, Local
from mlcc.ir.state import State
from mlcc.ir.types import TensorType

Work = TypeVar("Work")
Other = TypeVar("Other")
Message: TypeAlias = "tuple[str | Dim, ...]"  # Text, with the values that sizes have when it is shown.

# What a `Let` may use. These round in just one way, so any host gets the file's own result.
HOST_PRIMITIVES = frozenset({
    "add", "subtract", "multiply", "divide", "negate", "abs", "sqrt", "floor", "ceil", "round", "cast", "minimum",
    "maximum", "equal", "less", "less_equal", "where",
})  # fmt: skip


@dataclass(frozen=True, eq=False)
class Read:
    """Waits for the device, and takes a size from an int64 local. Outside the size's range, the run fails."""

    size: Size
    local: Local
    complaint: Message


@dataclass(frozen=True, eq=False)
class Let:
    """Defines a size by a formula of others. With no complaint, it is known to be within its range."""

    size: Size
    value: sc.Scalar
    complaint: Message = ()


@dataclass(frozen=True, eq=False)
class Check:
    """Fails the run unless the difference is 0. The work around it was compiled on that assumption."""

    difference: Dim
    complaint: Message


@dataclass(frozen=True, eq=False)
class Branch(Generic[Work]):
    condition: Dim  # True unless it is 0.
    taken: Steps[Work]
    otherwise: Steps[Work]
    plans: tuple[str, str] | None = None  # If the compiler made it: what to call each side.


class Carried(NamedTuple):
    """A size that a loop changes. After each trip, all such sizes take their `following` values at once."""

    size: Size
    first: Dim
    following: Dim


@dataclass(frozen=True, eq=False)
class Loop(Generic[Work]):
    """Repeats the body while the conditions hold. The carried sizes keep their last values afterwards."""

    carried: tuple[Carried, ...]
    conditions: sc.Conditions
    body: Steps[Work]


class Verb(Enum):
    """As the C interface's `mlcc_verb`."""

    SEND = "send"
    RECEIVE = "receive"
    SUM = "sum"  # An all-reduce, in place.


class Parcel(NamedTuple):
    """The first elements of a local. `peer` is another rank, or for a sum the axis of the mesh that it runs along."""

    verb: Verb
    peer: int
    local: Local
    elements: Dim


@dataclass(frozen=True, eq=False)
class Exchange:
    """One rank's part in a collective. All ranks take theirs in the same order, so none waits for ever."""

    title: str
    parcels: tuple[Parcel, ...]
    time_us: float  # Predicted.


Step: TypeAlias = Read | Let | Check | Exchange | Branch[Work] | Loop[Work]
Steps: TypeAlias = tuple[Work | Step[Work], ...]


@dataclass(frozen=True, eq=False)
class Assign:
    """Stores a tensor densely, `offset` elements into a local."""

    local: Local
    value: Node
    offset: Dim = 0
    is_last: bool = False  # It overwrites what the run reads, so it waits for all other work.


@dataclass(frozen=True, eq=False)
class Cut:
    """Ends a block, by which time these nodes have been computed."""

    nodes: tuple[Node, ...] = ()


Statement: TypeAlias = Node | Assign | Cut


@dataclass(frozen=True, eq=False)
class Procedure(Graph):
    """A graph with steps. `nodes` has those of every branch and loop, which is enough for an analysis.

    No pass rewrites a procedure: `partition` cuts it into plain graphs first. Constants need not be among the steps.
    """

    steps: Steps[Statement]
    interface: Mapping[str, TensorType]  # The input nodes' own types already use what is assumed.
    random_state: Local | None = None
    state: State | None = None
    rank: Rank | None = None  # If it is one device's share of a model.

    @property
    def declared(self) -> Mapping[str, TensorType]:
        return self.interface


def as_procedure(graph: Graph) -> Procedure:
    if isinstance(graph, Procedure):
        return graph
    return Procedure(graph.inputs, graph.outputs, graph.nodes, graph.nodes, graph.declared)


# ---- Traversal -----------------------------------------------------------------------------------------------


def bodies(step: Work | Step[Work]) -> tuple[Steps[Work], ...]:
    if isinstance(step, Branch):
        return step.taken, step.otherwise
    return (step.body,) if isinstance(step, Loop) else ()


def with_bodies(step: Branch[Work] | Loop[Work], change: Callable[[Steps[Work]], Steps[Other]]) -> Step[Other]:
    if isinstance(step, Branch):
        return Branch(step.condition, change(step.taken), change(step.otherwise), step.plans)
    return Loop(step.carried, step.conditions, change(step.body))


def walk(steps: Iterable[Work | Step[Work]]) -> Iterator[Work | Step[Work]]:
    """Every step and all work, in reading order."""
    for step in steps:
        yield step
        for body in bodies(step):
            yield from walk(body)


def work_in(steps: Iterable[Work | Step[Work]]) -> list[Work]:
    return [step for step in walk(steps) if not isinstance(step, Read | Let | Check | Exchange | Branch | Loop)]


def expand(steps: Steps[Work], change: Callable[[Work], Iterable[Other]]) -> Steps[Other]:
    """The same tree, with each piece of work replaced by any number of others."""
    expanded: list[Other | Step[Other]] = []
    for step in steps:
        if isinstance(step, Branch | Loop):
            expanded.append(with_bodies(step, lambda body: expand(body, change)))
        else:
            expanded += [step] if isinstance(step, Read | Let | Check | Exchange) else change(step)
    return tuple(expanded)


# ---- Sizes ---------------------------------------------------------------------------------------------------


def defined_by(step: object) -> tuple[Size, ...]:
    """The sizes that the step itself sets, apart from those in its bodies."""
    if isinstance(step, Loop):
        return tuple(carried.size for carried in step.carried)
    return (step.size,) if isinstance(step, Read | Let) else ()


def used_by(step: Statement | Step[Any]) -> dict[Size, None]:
    """The sizes that the step itself needs, apart from those in its bodies."""
    match step:
        case Node():
            return sizes_in((step.type, step.op))
        case Assign():
            return sizes_in(step.offset)
        case Let():
            return sizes_in(step.value)
        case Check():
            return sizes_in((step.difference, step.complaint))
        case Exchange():
            return sizes_in(tuple(parcel.elements for parcel in step.parcels))
        case Branch():
            return sizes_in(step.condition)
        case Loop():
            return sizes_in((step.carried, step.conditions))
    return {}


def sizes_in(value: object) -> dict[Size, None]:
    """The sizes that a dimension, a formula, an operator or a tuple of them mentions, in order."""
    if isinstance(value, ix.Expression | sc.Scalar):
        return {leaf: None for leaf in value.leaves if isinstance(leaf, Size)}
    if isinstance(value, Size):
        return {value: None}
    if is_dataclass(value):
        value = tuple(getattr(value, field.name) for field in fields(value))
    return {size: None for part in value for size in sizes_in(part)} if isinstance(value, tuple) else {}


def split_prelude(steps: Steps[Work], given: Iterable[Size]) -> tuple[tuple[Let | Check, ...], Steps[Work]]:
    """The steps that the given sizes alone decide, which are taken when those are set; and the rest."""
    known = set(given)
    prelude: dict[Let | Check, None] = {}
    for step in steps:
        if isinstance(step, Let | Check) and known.issuperset(used_by(step)):
            prelude[step] = None
            known.update(defined_by(step))
    return tuple(prelude), tuple(step for step in steps if step not in prelude)


# ---- Dead steps ----------------------------------------------------------------------------------------------


def without_dead_steps(procedure: Procedure) -> Procedure:
    """Afterwards every step and node serves an output, the state or a check. So an unused size costs no wait."""
    live = _live_steps(procedure)

    def kept(steps: Steps[Statement]) -> Steps[Statement]:
        remaining = (step for step in steps if step in live)
        return tuple(with_bodies(step, kept) if isinstance(step, Branch | Loop) else step for step in remaining)

    nodes = tuple(node for node in procedure.nodes if node in live)
    return replace(procedure, nodes=nodes, steps=kept(procedure.steps))


def _live_steps(procedure: Procedure) -> set[Statement | Step[Statement]]:
    everything: list[Statement | Step[Statement]] = list(walk(procedure.steps))
    parents = {inner: step for step in everything for body in bodies(step) for inner in body}
    setters: dict[Size | Local, list[Statement | Step[Statement]]] = {}
    for step in everything:
        for target in (step.local,) if isinstance(step, Assign) else defined_by(step):
            setters.setdefault(target, []).append(step)

    pending: list[Statement | Step[Statement]] = [*procedure.inputs.values(), *procedure.outputs.values()]
    pending += [step for step in procedure.steps if isinstance(step, Check)]
    live: set[Statement | Step[Statement]] = set()
    while pending:
        if (step := pending.pop()) in live:
            continue
        live.add(step)

        needed: list[Size | Local | None] = [*used_by(step), _local_read_by(step)]
        pending += [setter for target in needed if target for setter in setters.get(target, ())]
        pending += step.inputs if isinstance(step, Node) else [step.value] if isinstance(step, Assign) else []
        pending += [inner for body in bodies(step) for inner in body if isinstance(inner, Check)]
        if step in parents and not isinstance(step, Node):
            pending.append(parents[step])
    return live


def _local_read_by(step: Statement | Step[Statement]) -> Local | None:
    if isinstance(step, Node):
        return step.op.local if isinstance(step.op, Fetch) else None
    return step.local if isinstance(step, Read) else None
