"""The `model.cpp` of a megakernel: one launch, whose tasks and their buffers are tables among the weights."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from mlcc.errors import ModelError
from mlcc.ir import index as ix
from mlcc.plan.kernels import Buffer, Home, Plan
from mlcc.targets.cuda.host import ModelSource, NamedKernel
from mlcc.targets.cuda.megakernel.block import distinct_parts, megakernel_code
from mlcc.targets.cuda.megakernel.table import Operands, counter_count, task_rows
from mlcc.targets.cuda.megakernel.tasks import Megakernel
from mlcc.targets.cuda.prefetch import plan_prefetches
from mlcc.targets.cuda.source import block
from mlcc.targets.cuda.template import KernelCode, Launch
from mlcc.targets.cuda.weights import WeightWriter
from mlcc.targets.gpus import Target

_MOST_ARGUMENT_BYTES = 32764
_BASE_SHIFT = 48


def _maps_follow_ports(launch: Launch) -> bool:
    """Such maps change with each call, so they are arguments: a run that is already enqueued keeps its own."""
    return any(launch.kernel.buffers[one.buffer].home in (Home.INPUT, Home.OUTPUT) for one in launch.usual.code.maps)


def _argument_maps(launches: Sequence[Launch]) -> int:
    return sum(len(launch.usual.code.maps) for launch in launches if _maps_follow_ports(launch))


def _bases(plan: Plan) -> int:
    return 2 + len(plan.inputs) + len(plan.outputs)


def check_arguments(plan: Plan, launches: Sequence[Launch]) -> None:
    """Refuses a model whose inputs and outputs, with their tensor maps, are more than one launch can take."""
    needed = 128 * _argument_maps(launches) + 8 * _bases(plan) + 128
    if needed > _MOST_ARGUMENT_BYTES:
        raise ModelError(
            "the model has too many inputs and outputs for a megakernel",
            found=f"{needed} bytes of pointers and tensor maps",
            needed=f"at most {_MOST_ARGUMENT_BYTES}",
            hint="compile it with --no-megakernel",
        )


def name_megakernel(plan: Plan, launches: Sequence[Launch], megakernel: Megakernel) -> NamedKernel:
    """The library's only kernel."""
    code = megakernel_code(launches, megakernel.queues, _bases(plan), _argument_maps(launches))
    return NamedKernel(0, *code.named("megakernel"), code)


class MegakernelSource(ModelSource):
    def __init__(
        self,
        plan: Plan,
        launches: Sequence[Launch],
        megakernel: Megakernel,
        kernel: NamedKernel,
        weights: WeightWriter,
        target: Target,
    ) -> None:
        super().__init__(plan, (), {kernel.code.digest: kernel}, weights, target)
        self._bases = {port.buffer: base for base, port in enumerate((*plan.inputs, *plan.outputs), 2)}
        self._parts = {digest: number for number, digest in enumerate(distinct_parts(launches), 1)}
        self._places: list[int] = []
        self._fixed_maps: list[str] = []
        self._argument_maps: list[str] = []
        prefetches = plan_prefetches([launch.kernel for launch in launches], target)
        prefetched = {early: self._weight_bytes(launches[later], slot) for early, (later, slot) in prefetches.items()}
        operands = [self._operands(launch, prefetched.get(number, range(0))) for number, launch in enumerate(launches)]
        rows = task_rows(megakernel, operands)
        queues = np.array([task.queue for task in megakernel.tasks], np.int32)
        self._info = {
            "queue_count": megakernel.queues,
            "counter_count": counter_count(megakernel),
            "task_count": len(rows),
            "tasks_offset": weights.add(rows),
            "queues_offset": weights.add(queues),
            "fixed_map_count": len(self._fixed_maps),
            "fixed_maps": "fixed_maps",
        }
        buffers = [
            *("arena(0)", "weights(0)", *self._ports.values()),
            f"weights({weights.add(np.array(self._places, np.uint64))})",
            *(f"queues(QueueMemory::{name})" for name in ("Tasks", "Counters", "Maps", "Failure")),
        ]
        lists = (buffers, [str(megakernel.patience)], self._argument_maps)
        arguments = "".join(",\n          {" + ",\n           ".join(one) + "}" for one in lists)
        self._launches = [f"to.launch(k_{kernel.symbol}, {megakernel.queues}, Order::AfterPrevious{arguments});"]

    def _weight_bytes(self, launch: Launch, slot: int) -> range:
        offset = self._weights.add_buffer(launch.kernel.buffers[slot], launch.usual.code.packing.get(slot))
        return range(offset, offset + self._weights.lengths[offset])

    def _operands(self, launch: Launch, prefetched: range) -> Operands:
        code, buffers = launch.usual.code, launch.kernel.buffers
        first_place = len(self._places)
        self._places += [self._encoded_place(buffer, code, slot) for slot, buffer in enumerate(buffers)]
        maps = self._argument_maps if _maps_follow_ports(launch) else self._fixed_maps
        first_map = len(maps) if maps is self._fixed_maps else ~len(maps)
        maps += [self._map(one, self._place(buffers[one.buffer], code, one.buffer)) for one in code.maps]
        part, tiles = self._parts[code.digest], ix.concrete(code.blocks)
        return Operands(part, first_place, len(buffers), first_map, len(code.maps), tiles, prefetched)

    def _encoded_place(self, buffer: Buffer, code: KernelCode, slot: int) -> int:
        if buffer.home is Home.WEIGHT:
            return 1 << _BASE_SHIFT | self._weights.add_buffer(buffer, code.packing.get(slot))
        return self._plan.arena.offsets[buffer] if buffer.home is Home.ARENA else self._bases[buffer] << _BASE_SHIFT

    def _launch_all(self) -> Iterator[str]:
        yield from super()._launch_all()
        yield block(
            "void fixed_maps([[maybe_unused]] MapLayout* map)", (f"*map++ = {one};" for one in self._fixed_maps)
        )
        yield block(
            "const MegakernelInfo megakernel =", (f"/* {key} */ {one}," for key, one in self._info.items()), ";"
        )

    def _megakernel(self) -> str:
        return "&megakernel"
