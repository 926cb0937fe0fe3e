"""A builder of one rank's steps, with the collectives as its operations."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from mlcc.ir import Builder, DType, Node, ops
from mlcc.ir import index as ix
from mlcc.ir.control import Assign, Cut, Exchange, Parcel, Statement, Step, Verb
from mlcc.ir.mesh import Axis, Rank
from mlcc.passes.sharding.costs import ALL_REDUCE, RECEIVE, SEND, Costs

_BUCKET_BYTES = 25 << 20  # As in PyTorch. A smaller one starts sooner, and a larger one has fewer latencies.


class RankBuilder(Builder):
    """Exchanges of one kind collect in a bucket. That goes when it is full, or when a step needs one of its results."""

    def __init__(self, rank: Rank, costs: Costs) -> None:
        super().__init__()
        self.rank, self._costs = rank, costs
        self.steps: list[Statement | Step[Statement]] = []
        self._parcels: list[Parcel] = []
        self._kind: tuple[str, int] = "", 1  # The bucket's collective, and among how many.
        self._bytes = 0.0  # Of its whole tensors.
        self._waiting: dict[Node, None] = {}  # The nodes that depend on it.

    def add(self, op: ops.Op, *inputs: Node, dtype: DType | None = None) -> Node:
        node = super().add(op, *inputs, dtype=dtype)
        if any(operand in self._waiting for operand in inputs):
            self._waiting[node] = None
        else:
            self.steps.append(node)
        return node

    def emit(self, step: Statement | Step[Statement]) -> None:
        if not isinstance(step, Assign) or step.value in self._waiting:
            self.flush()
        self.steps.append(step)

    def cut(self, nodes: Sequence[Node] = ()) -> None:
        ready = tuple(node for node in nodes if node not in self._waiting)
        self.steps.append(Cut(ready))
        self.flush()

    @contextmanager
    def body(self) -> Iterator[list[Statement | Step[Statement]]]:
        """Collects the steps of a branch or a loop."""
        self.flush()
        outer, self.steps = self.steps, []
        yield self.steps
        self.flush()
        self.steps = outer

    def flush(self) -> None:
        if self._parcels:
            collective, devices = self._kind
            self.steps.append(
                Exchange(collective, tuple(self._parcels), self._costs.link_us(collective, self._bytes, devices))
            )
        self.steps += self._waiting
        self._parcels, self._bytes, self._waiting = [], 0, {}

    # ---- Collectives ----

    def all_reduce(self, x: Node, axis: Axis) -> Node:
        if 0 in x.shape:
            return x
        x = self.cast(x, x.dtype.arithmetic)
        with self._in_bucket(ALL_REDUCE, len(self.rank.group(axis)), [x], _bytes(x.shape, x.dtype)):
            return self._result(self._post(Verb.SUM, axis, x), x.shape, x)

    def all_to_all(
        self, collective: str, axis: Axis, pieces: Sequence[Node], shape_from: Callable[[int], ix.Shape], size: float
    ) -> list[Node]:
        """Gives each of the group its piece, and returns what each of those gives this rank.

        All-gather and reduce-scatter are this too. Unlike a library's own, it takes pieces of unequal sizes.
        """
        group, results = self.rank.group(axis), []
        sent: dict[Node, ops.Local] = {}
        with self._in_bucket(collective, len(group), pieces, size):
            own = pieces[group.index(self.rank)]
            for number, (peer, piece) in enumerate(zip(group, pieces, strict=True)):
                if peer != self.rank and 0 not in piece.shape:
                    sent[piece] = self._post(Verb.SEND, peer.number, piece, sent.get(piece))
                results.append(own if peer == self.rank else self._receive(peer, shape_from(number), own.dtype, own))
        return results

    def send(self, x: Node, peers: Sequence[Rank]) -> None:
        local = None
        with self._in_bucket(SEND, 2, [x], _bytes(x.shape, x.dtype) * len(peers)):
            for peer in peers if 0 not in x.shape else ():
                local = self._post(Verb.SEND, peer.number, x, local)

    def receive(self, peer: Rank, shape: ix.Shape, dtype: DType) -> Node:
        with self._in_bucket(RECEIVE, 2, [], _bytes(shape, dtype)):
            return self._receive(peer, shape, dtype)

    @contextmanager
    def _in_bucket(self, collective: str, devices: int, sent: Sequence[Node], size: float) -> Iterator[None]:
        if self._kind != (collective, devices) or any(x in self._waiting for x in sent):
            self.flush()
        self._kind, self._bytes = (collective, devices), self._bytes + size
        yield
        if self._bytes >= _BUCKET_BYTES:
            self.flush()

    def _post(self, verb: Verb, peer: int, x: Node, local: ops.Local | None = None) -> ops.Local:
        if local is None:
            local = ops.Local(x.dtype, ix.upper(x.type.elements))
            self.steps.append(Assign(local, x))
        self._parcels.append(Parcel(verb, peer, local, x.type.elements))
        return local

    def _receive(self, peer: Rank, shape: ix.Shape, dtype: DType, *like: Node) -> Node:
        if 0 in shape:
            return self.full(shape, 0, dtype)
        local = ops.Local(dtype, ix.upper(ix.product(shape)))
        self._parcels.append(Parcel(Verb.RECEIVE, peer.number, local, ix.product(shape)))
        return self._result(local, shape, *like)

    def _result(self, local: ops.Local, shape: ix.Shape, *like: Node) -> Node:
        """The analyses take its values to be `like` this rank's own."""
        node = super().add(ops.Fetch(local, shape), *like)
        self._waiting[node] = None
        return node


def _bytes(shape: ix.Shape, dtype: DType) -> int:
    return ix.concrete(ix.product(shape)) * dtype.bytes
