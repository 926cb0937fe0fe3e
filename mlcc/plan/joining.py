"""Joins the kernels of a model's blocks into one plan, by giving each local a buffer."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from mlcc.ir.blocks import Block, Parameter, Partition, Place
from mlcc.ir.control import Exchange, Read, expand, sizes_in, walk
from mlcc.ir.ops import Local
from mlcc.plan.arena import plan_arena
from mlcc.plan.collectives import start_and_wait
from mlcc.plan.kernels import Buffer, Home, Kernel, Plan, Port, Window
from mlcc.plan.rebasing import merge_by_rebasing


def join_plans(partition: Partition, plans: Mapping[Block, Plan], alignment: int) -> Plan:
    state = partition.state
    kept = {x: Buffer(Home.ARENA, x.dtype, x.elements, is_state=True) for x in (state.locals if state else ())}
    buffers: dict[Local, Buffer] = dict(kept)

    def ports(parameters: Mapping[str, Parameter], home: Home) -> tuple[Port, ...]:
        buffers.update((port.local, Buffer(home, port.type.dtype, port.type.elements)) for port in parameters.values())
        return tuple(Port(name, port.type, buffers[port.local], port.default) for name, port in parameters.items())

    def buffer_of(local: Local) -> Buffer:
        return buffers.setdefault(local, Buffer(Home.ARENA, local.dtype, local.elements, is_state=local.is_state))

    def buffer_at(place: Place, port: Port) -> Buffer:
        whole = buffer_of(place.local)
        return whole if place.offset == 0 else replace(port.buffer, home=Home.ARENA, window=Window(whole, place.offset))

    def kernels_of(block: Block) -> list[Kernel]:
        plan = plans[block]
        placed = {port.buffer: buffer_at(block.inputs[port.name], port) for port in plan.inputs}
        placed |= {port.buffer: buffer_at(block.outputs[port.name], port) for port in plan.outputs}
        kernels = [replace(kernel, buffers=tuple(placed.get(x, x) for x in kernel.buffers)) for kernel in plan.kernels]
        return merge_by_rebasing(kernels)

    inputs, outputs = ports(partition.inputs, Home.INPUT), ports(partition.outputs, Home.OUTPUT)
    parcels = (parcel for step in walk(partition.steps) if isinstance(step, Exchange) for parcel in step.parcels)
    steps = start_and_wait(expand(partition.steps, kernels_of), {x.local: buffer_of(x.local) for x in parcels})
    reads = {step: buffers[step.local] for step in walk(steps) if isinstance(step, Read)}

    own_sizes = state.sizes if state else ()
    sizes = tuple(size for size in sizes_in(tuple(port.type for port in inputs)) if size not in own_sizes)
    random_state = buffers[partition.random_state] if partition.random_state else None
    arena = plan_arena(steps, alignment, reads, kept.values())
    return Plan(inputs, outputs, sizes, steps, arena, reads, random_state, state, kept, rank=partition.rank)
