"""The `model.cpp` of a megakernel: one launch, whose tasks and their buffers are tables among the weights."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from mlcc.errors import ModelError
from mlcc.ir import index as ix
from mlcc.plan.kernels import Buffer, Home, Plan
from mlcc.targets.cuda.codegen.source import block
from mlcc.targets.cuda.host.model_source import LibraryKernel, ModelSource
from mlcc.targets.cuda.host.prefetch import plan_prefetches
from mlcc.targets.cuda.kernel import CudaKernel
from mlcc.targets.cuda.megakernel.block import distinct_parts, megakernel_of, megakernel_signature
from mlcc.targets.cuda.megakernel.table import PartOperands, counter_count, task_rows
from mlcc.targets.executable import Executable, Launch, Megakernel
from mlcc.targets.gpus import Target
from mlcc.targets.host.tables import initialised
from mlcc.targets.weights import WeightWriter

_MOST_ARGUMENT_BYTES = 32764
_BASE_SHIFT = 48


def _maps_follow_ports(launch: Launch) -> bool:
    """Such maps change with each call, so they are arguments: a run that is already enqueued keeps its own."""
    mapped = (launch.kernel.buffers[tensor.buffer] for tensor in launch.usual.code.maps)
    return any(buffer.home in (Home.INPUT, Home.OUTPUT) for buffer in mapped)


def _argument_maps(launches: Sequence[Launch]) -> int:
    return sum(len(launch.usual.code.maps) for launch in launches if _maps_follow_ports(launch))


def _bases(plan: Plan) -> int:
    return 2 + len(plan.inputs) + len(plan.outputs)


def check_arguments(plan: Plan, launches: Sequence[Launch]) -> None:
    """Refuses a model whose inputs and outputs, with their tensor maps, are more than one launch can take."""
    needed = megakernel_signature(_bases(plan), _argument_maps(launches)).layout()[-1]
    if needed > _MOST_ARGUMENT_BYTES:
        raise ModelError(
            "the model has too many inputs and outputs for a megakernel",
            found=f"{needed} bytes of pointers and tensor maps",
            needed=f"at most {_MOST_ARGUMENT_BYTES}",
            hint="compile it with --no-megakernel",
        )


def name_megakernel(plan: Plan, launches: Sequence[Launch]) -> LibraryKernel:
    """The library's only kernel."""
    return megakernel_of(launches, _bases(plan), _argument_maps(launches))


class MegakernelSource(ModelSource):
    def __init__(
        self,
        executable: Executable[CudaKernel],
        megakernel: Megakernel,
        kernel: LibraryKernel,
        weights: WeightWriter,
        target: Target,
    ) -> None:
        plan, launches = executable.plan, executable.launches
        super().__init__(plan, (), {kernel.symbol: kernel}, weights, target)
        self._bases = {port.buffer: base for base, port in enumerate((*plan.inputs, *plan.outputs), 2)}
        self._parts = {digest: number for number, digest in enumerate(distinct_parts(launches), 1)}
        self._places: list[int] = []
        self._fixed_maps: list[str] = []
        self._argument_maps: list[str] = []

        prefetches = plan_prefetches([launch.kernel for launch in launches], target)
        prefetched = {early: self._weight_range(launches[later], slot) for early, (later, slot) in prefetches.items()}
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
        arguments = "".join(",\n          {" + ",\n           ".join(items) + "}" for items in lists)
        self._launches = [f"to.launch(k_{kernel.symbol}, {megakernel.queues}, Order::AfterPrevious{arguments});"]
        self._stretches, self._steps = [range(1)], ["launch_from_0(to, size);"]

    def _operands(self, launch: Launch, prefetched: range) -> PartOperands:
        code, buffers = launch.usual.code, launch.kernel.buffers
        first_place = len(self._places)
        self._places += [self._encoded_place(buffer, code, slot) for slot, buffer in enumerate(buffers)]

        if _maps_follow_ports(launch):
            maps, first_map = self._argument_maps, ~len(self._argument_maps)
        else:
            maps, first_map = self._fixed_maps, len(self._fixed_maps)
        maps += [self._map(tensor, self._place(buffers[tensor.buffer], code, tensor.buffer)) for tensor in code.maps]

        part, tiles = self._parts[code.digest], ix.concrete(code.blocks)
        return PartOperands(part, first_place, len(buffers), first_map, len(code.maps), tiles, prefetched)

    def _encoded_place(self, buffer: Buffer, code: CudaKernel, slot: int) -> int:
        if buffer.home is Home.WEIGHT:
            return 1 << _BASE_SHIFT | self.weights.add_buffer(buffer, code.packing.get(slot))
        return self._plan.arena.offsets[buffer] if buffer.home is Home.ARENA else self._bases[buffer] << _BASE_SHIFT

    def _launch_all(self) -> Iterator[str]:
        yield from super()._launch_all()

        assignments = (f"*map++ = {layout};" for layout in self._fixed_maps)
        yield block("void fixed_maps([[maybe_unused]] MapLayout* map)", assignments)
        yield initialised("const MegakernelInfo megakernel", self._info)

    def _megakernel(self) -> str:
        return "&megakernel"
