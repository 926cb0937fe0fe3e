"""Writes one rank's procedure: its part of each node, and the exchanges that bring that where its readers want it.

Every rank goes through all the statements in the same order, and each exchange follows its tensor at once. So the two
sides of a message always agree.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace
from itertools import groupby

from mlcc.ir import DType, Node, Procedure, TensorType, ops
from mlcc.ir import index as ix
from mlcc.ir.control import Assign, Branch, Check, Let, Loop, Read, Statement, Step, Steps, with_bodies
from mlcc.ir.mesh import Axis, Rank
from mlcc.ir.ops.base import replaced
from mlcc.ir.state import Share, StateTensor
from mlcc.passes.sharding.costs import ALL_GATHER, ALL_REDUCE, collective_for
from mlcc.passes.sharding.exchanges import RankBuilder
from mlcc.passes.sharding.flow import ancestors
from mlcc.passes.sharding.layouts import PARTIAL, REPLICATED, Layout, Parts, Split, join, shape_of, take
from mlcc.passes.sharding.plan import Placement, Sharding
from mlcc.passes.sharding.strategies import for_parts, gather_own_rows
from mlcc.passes.sharding.timetable import timetable


def procedure_of(plan: Sharding, number: int) -> Procedure:
    """It has the whole model's inputs and outputs, and its own share of the state."""
    return _Writer(plan, plan.mesh.rank(number)).write()


class _Writer:
    def __init__(self, plan: Sharding, rank: Rank) -> None:
        self._plan, self._flow, self._mesh, self._rank = plan, plan.flow, plan.mesh, rank
        self._b = RankBuilder(rank, plan.costs)
        self._shard = Parts.one(rank.shard, self._mesh.shards)
        self._locals = {local: self._own_local(local, fetch) for local, fetch in self._flow.divisible.items()}
        self._assigned: defaultdict[ops.Local, list[Node]] = defaultdict(list)

        self._values: dict[tuple[Node, Layout, Layout, int], Node] = {}  # By batch and tensor layout, and micro-batch.
        self._collected: defaultdict[tuple[Node, Layout], list[Node]] = defaultdict(list)  # Of the micro-batches.
        self._sent: set[tuple[Hashable, int]] = set()  # With the stage.
        self._due: list[Node] = []  # What this turn must compute, though nothing reads it yet.

    def write(self) -> Procedure:
        old, b = self._flow.procedure, self._b
        # What overwrites the state comes last, after all that reads it has been computed and sent.
        early = ancestors([*old.inputs.values(), *old.results, *(x.value for x in self._flow.assigns if not x.is_last)])
        late = [
            x for x in old.steps if (x.is_last if isinstance(x, Assign) else isinstance(x, Node) and x not in early)
        ]
        stored = [node for node in self._flow.nodes if isinstance(node.op, ops.Input | ops.Constant)]
        others = set(old.steps).difference(stored, late)
        late = [step for step in late if not (isinstance(step, Node) and isinstance(step.op, ops.Constant))]

        self._write_steps([*stored, *(step for step in old.steps if step in others)])
        outputs = {name: self._values[node, REPLICATED, REPLICATED, 0] for name, node in old.outputs.items()}
        if any(isinstance(step, Assign) for step in late):
            outputs = {name: self._settled(node) for name, node in outputs.items()}
            b.cut()
            self._write_steps(late)
        b.flush()

        inputs = {name: self._values[node, REPLICATED, REPLICATED, 0] for name, node in old.inputs.items()}
        state = old.state and replace(old.state, tensors=tuple(map(self._own_tensor, old.state.tensors)))
        return replace(
            old,
            inputs=inputs,
            outputs=outputs,
            nodes=tuple(b.nodes),
            steps=tuple(b.steps),
            state=state,
            rank=self._rank,
        )

    def _settled(self, output: Node) -> Node:
        if isinstance(output.op, ops.Fetch) and not output.op.local.is_state:
            return output
        local = ops.Local(output.dtype, ix.upper(output.type.elements))
        self._b.emit(Assign(local, output))
        return self._b.add(ops.Fetch(local, output.shape), output)

    # ---- Steps ----

    def _write_steps(self, steps: Sequence[Statement | Step[Statement]]) -> None:
        for is_stop, group in groupby(steps, lambda step: isinstance(step, Read | Branch | Loop)):
            run = list(group)
            for step in run:
                if isinstance(step, Branch | Loop):
                    self._b.emit(with_bodies(step, self._body))
                elif isinstance(step, Read | Let | Check):
                    self._b.emit(step)
            if not is_stop:
                self._write_stretch([x for x in run if isinstance(x, Assign) or x in self._flow.users])

    def _body(self, steps: Steps[Statement]) -> Steps[Statement]:
        with self._b.body() as written:
            self._write_steps([x for x in steps if not (isinstance(x, Node) and isinstance(x.op, ops.Constant))])
        return tuple(written)

    def _write_stretch(self, statements: Sequence[Node | Assign]) -> None:
        for turn, group in groupby(timetable(self._plan, statements), lambda pair: pair[0]):
            for _, statement in group:
                if isinstance(statement, Assign):
                    self._write_assign(statement)
                else:
                    self._write_node(statement, turn.micro_batch)
            if self._due:
                self._b.cut(self._due)
                self._due = []
            elif turn.is_divided:
                self._b.flush()

    def _write_assign(self, assign: Assign) -> None:
        ((node, want),) = self._plan.inputs(assign)
        if want.is_on(self._rank.stage):
            value = self._values[node, REPLICATED, want.tensor, 0]
            self._assigned[assign.local].append(value)
            self._b.emit(replace(assign, local=self._locals.get(assign.local, assign.local), value=value))

    def _write_node(self, node: Node, micro_batch: int) -> None:
        plan, self._b.origins = self._plan, node.origins
        have = plan.placement(node)
        if have.is_on(self._rank.stage):
            self._values[node, have.batch, have.tensor, micro_batch] = self._own_part(node, micro_batch)
        for want in plan.wanted[node]:
            converts = have.stage == self._rank.stage or (have.stage is None and want.is_on(self._rank.stage))
            if converts and collective_for(have.batch, want.batch):
                self._collect(node, want.tensor, micro_batch)
            for number in self._now_ready(have, want, micro_batch):
                if converts:
                    self._converted(node, want.batch, want.tensor, number)
                self._pass_on(node, want, number)

    def _now_ready(self, have: Placement, want: Placement, micro_batch: int) -> Sequence[int]:
        """The wanted micro-batches that can be made, once this one has been."""
        if have.batch == want.batch:
            return [micro_batch]
        is_complete = have.batch is REPLICATED or micro_batch == self._mesh.micro_batches - 1
        return range(self._plan.runs(want.batch)) if is_complete else ()

    # ---- This rank's part of a node ----

    def _parts(self, micro_batch: int) -> Parts:
        return Parts.one(self._rank.replica * self._mesh.micro_batches + micro_batch, self._mesh.batch_parts)

    def _shape(self, node: Node, batch: Layout, tensor: Layout, micro_batch: int) -> ix.Shape:
        return shape_of(shape_of(node.shape, batch, self._parts(micro_batch)), tensor, self._shard)

    def _own_part(self, node: Node, micro_batch: int) -> Node:
        plan, b, op = self._plan, self._b, node.op
        batch, tensor, _ = plan.placement(node)
        shape, dtype = self._shape(node, batch, tensor, micro_batch), _dtype(node, batch, tensor)
        if isinstance(op, ops.Fetch):
            sources = self._assigned[op.local] if node.inputs else ()
            return b.add(replace(op, local=self._locals.get(op.local, op.local), shape=shape), *sources)
        if isinstance(op, ops.Constant):
            return take(b, b.add(op), tensor, self._shard)

        keys = (
            (x, want.batch, want.tensor, 0 if want.batch is REPLICATED else micro_batch)
            for x, want in plan.inputs(node)
        )
        operands = [self._values[key] for key in keys]
        if any(0 in own.shape and 0 not in whole.shape for own, whole in zip(operands, node.inputs, strict=True)):
            return operands[0] if isinstance(op, ops.Update) else b.full(shape, 0, dtype)
        if 0 in shape and 0 not in node.shape:
            return b.full(shape, 0, dtype)

        whole, shapes = node.shape, [operand.shape for operand in node.inputs]
        for strategy, parts in ((plan.by_batch(node), self._parts(micro_batch)), (plan.by_tensor(node), self._shard)):
            op = for_parts(op, whole, shapes, strategy, parts)
            whole = shape_of(whole, strategy.result, parts)
            shapes = [shape_of(x, layout, parts) for x, layout in zip(shapes, strategy.operands, strict=True)]

        if isinstance(op, ops.Gather) and tensor is PARTIAL and isinstance(rows := plan.by_tensor(node).work, Split):
            first = self._shard.start(rows.extent) * rows.weight
            return gather_own_rows(b, op, operands[0], operands[1], first, node.inputs[0].shape[0])
        return b.cast(b.add(op, *operands), dtype) if op.only_moves_data else b.add(op, *operands, dtype=dtype)

    # ---- Changing a layout ----

    def _converted(self, node: Node, batch: Layout, tensor: Layout, micro_batch: int) -> Node:
        """First among the shards, and then along the batch."""
        key, have = (node, batch, tensor, micro_batch), self._plan.placement(node)
        if key in self._values:
            return self._values[key]
        if batch == have.batch:
            x = self._among_shards(node, self._values[node, batch, have.tensor, micro_batch], have.tensor, tensor)
        elif batch is REPLICATED:
            x = self._whole_batch(node, tensor)
        else:
            x = take(self._b, self._converted(node, REPLICATED, tensor, 0), batch, self._parts(micro_batch))
        self._values[key] = self._b.cast(x, _dtype(node, batch, tensor))
        return self._values[key]

    def _among_shards(self, node: Node, x: Node, have: Layout, want: Layout) -> Node:
        b, shards, collective = self._b, self._mesh.shards, collective_for(have, want)
        if collective is None:
            return take(b, x, want, self._shard)
        if collective == ALL_REDUCE:
            return b.all_reduce(x, Axis.TENSOR)

        is_same_axis = isinstance(have, Split) and isinstance(want, Split) and have.axis == want.axis
        direct = REPLICATED if is_same_axis else want
        whole = replaced(x.shape, have.axis, node.shape[have.axis]) if isinstance(have, Split) else x.shape

        def shape_from(shard: int) -> ix.Shape:
            return shape_of(shape_of(whole, have, Parts.one(shard, shards)), direct, self._shard)

        pieces = [take(b, x, direct, Parts.one(shard, shards)) for shard in range(shards)]
        size = ix.concrete(ix.product(whole)) * x.dtype.bytes
        received = b.all_to_all(ALL_GATHER if is_same_axis else collective, Axis.TENSOR, pieces, shape_from, size)
        joined = join(b, received, have, whole, Parts(0, shards, shards))
        return take(b, joined, want, self._shard) if is_same_axis else joined

    def _collect(self, node: Node, tensor: Layout, micro_batch: int) -> None:
        """A partial sum is added to as each micro-batch ends, so that the micro-batch's activations can go."""
        batch, pieces = self._plan.placement(node).batch, self._collected[node, tensor]
        if len(pieces) == micro_batch:
            x = self._converted(node, batch, tensor, micro_batch)
            pieces.append(self._b.call("add", pieces[-1], x) if batch is PARTIAL and pieces else x)
            self._due += pieces[-1:] if self._mesh.micro_batches > 1 else ()

    def _whole_batch(self, node: Node, tensor: Layout) -> Node:
        b, mesh, have = self._b, self._mesh, self._plan.placement(node).batch
        pieces = self._collected[node, tensor]
        if have is PARTIAL:
            return b.all_reduce(pieces[-1], Axis.DATA) if mesh.replicas > 1 else pieces[-1]

        def parts_of(replica: int) -> Parts:
            return Parts(replica * mesh.micro_batches, mesh.micro_batches, mesh.batch_parts)

        whole = shape_of(node.shape, tensor, self._shard)
        x = join(b, pieces, have, whole, parts_of(self._rank.replica))
        if mesh.replicas == 1:
            return x
        size = ix.concrete(ix.product(whole)) * x.dtype.bytes
        pieces = b.all_to_all(
            ALL_GATHER, Axis.DATA, [x] * mesh.replicas, lambda n: shape_of(whole, have, parts_of(n)), size
        )
        return join(b, pieces, have, whole, Parts(0, mesh.batch_parts, mesh.batch_parts))

    def _pass_on(self, node: Node, want: Placement, micro_batch: int) -> None:
        """To the other stages that want it, and have not been sent it in these layouts already."""
        rank, key = self._rank, (node, want.batch, want.tensor, micro_batch)
        receivers = [x for x in self._plan.receivers(node, want) if (key, x) not in self._sent]
        self._sent.update((key, stage) for stage in receivers)
        if receivers and self._plan.stages[node] == rank.stage:
            self._b.send(self._values[key], [replace(rank, stage=stage) for stage in receivers])
        elif rank.stage in receivers:
            sender = replace(rank, stage=self._plan.stages[node])
            self._values[key] = self._b.receive(sender, self._shape(*key), _dtype(node, want.batch, want.tensor))

    # ---- Locals and the state ----

    def _own_local(self, local: ops.Local, fetch: Node) -> ops.Local:
        _, tensor, _ = placement = self._plan.placement(fetch)
        elements = ix.upper(ix.product(shape_of(fetch.shape, tensor, self._shard)))
        return (
            local
            if placement == Placement()
            else replace(local, elements=elements if placement.is_on(self._rank.stage) else 0)
        )

    def _own_tensor(self, tensor: StateTensor) -> StateTensor:
        """A rank that holds none of it has an empty one, so that all keep the same lengths and rows."""
        local, fetch = self._locals.get(tensor.local, tensor.local), self._flow.divisible.get(tensor.local)
        if local is tensor.local or fetch is None:
            return tensor
        placement = self._plan.placement(fetch)
        if isinstance(split := placement.tensor, Split):
            axis, first, length = split.axis, self._shard.start(split.extent) * split.weight, split.width(self._shard)
        else:
            axis = self._flow.divisible_axes(fetch)[0]
            first, length = 0, tensor.capacity[axis]
        length = length if placement.is_on(self._rank.stage) else 0

        own = TensorType(tensor.type.dtype, replaced(tensor.type.shape, axis, length))
        capacity = tuple(map(ix.upper, replaced(tensor.capacity, axis, length)))
        return replace(
            tensor, type=own, local=local, capacity=capacity, share=Share(axis, ix.upper(first), tensor.capacity[axis])
        )


def _dtype(node: Node, *layouts: Layout) -> DType:
    """Partial sums are not rounded."""
    return node.dtype.arithmetic if PARTIAL in layouts else node.dtype
