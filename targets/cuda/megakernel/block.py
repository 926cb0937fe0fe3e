"""The one kind of block that all of a megakernel's parts share, and the source of its kernel."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

from mlcc.problems import Problem
from mlcc.targets.cuda.codegen import source
from mlcc.targets.cuda.codegen.parameters import KernelSignature, Member, Role
from mlcc.targets.cuda.host.model_source import LibraryKernel
from mlcc.targets.cuda.kernel import CudaKernel
from mlcc.targets.executable import Launch
from mlcc.targets.gpus import Target

CONTROLLER_THREADS = 32

_ALIGNMENT = 16
_TASK_REGISTERS = 8  # For the loops over tasks and tiles.


@dataclass(frozen=True)
class PartLimits:
    """What a part may use. More threads leave each fewer registers."""

    threads: int
    registers: int

    def admit(self, code: CudaKernel, shared_bytes: int) -> bool:
        """A part's pointers are in registers, where a kernel of its own has them in constant memory."""
        registers = code.registers + _TASK_REGISTERS + 2 * min(len(code.problem.slots), 8)
        fits = code.threads <= self.threads and registers <= self.registers and code.shared_bytes <= shared_bytes
        return fits and code.cluster == 1


PART_LIMITS = (PartLimits(384 - CONTROLLER_THREADS, 168), PartLimits(256 - CONTROLLER_THREADS, 255))
LAST_RESORT = PartLimits(1024 - CONTROLLER_THREADS, 1 << 16)  # It may spill.


def part_shared_bytes(problems: Sequence[Problem], target: Target) -> int:
    """The shared memory that is left for the parts."""
    return (target.shared_bytes_per_block - _mailbox_bytes(problems)) // _ALIGNMENT * _ALIGNMENT


def _most_buffers(problems: Sequence[Problem]) -> int:
    return max(len(problem.slots) for problem in problems)


def _mailbox_bytes(problems: Sequence[Problem]) -> int:
    return 8 + 2 * (16 + 8 * _most_buffers(problems))


def distinct_parts(launches: Sequence[Launch[CudaKernel]]) -> dict[str, Launch[CudaKernel]]:
    """The first launch of each kernel, by digest."""
    parts: dict[str, Launch[CudaKernel]] = {}
    for launch in launches:
        parts.setdefault(launch.usual.code.digest, launch)
    return parts


def megakernel_signature(bases: int, argument_maps: int) -> KernelSignature:
    buffers = (
        Member(Role.BUFFERS, "char*", "bases", bases, "the arena, the weights, the inputs and the outputs"),
        Member(Role.BUFFERS, "const uint64_t*", "places", remark="of each launch: a base in 16 bits, and an offset"),
        Member(Role.BUFFERS, "const megakernel::TileTask*", "tasks", remark="[step][block], then two rows of zeros"),
        Member(Role.BUFFERS, "uint32_t*", "counters", remark="first, each block's count of the runs so far"),
        Member(Role.BUFFERS, "const ptx::TensorMap*", "fixed_maps"),
        Member(Role.BUFFERS, "uint32_t*", "failure", remark="in the host's memory"),
    )
    return KernelSignature(argument_maps, buffers, ("patience",))


def megakernel_of(launches: Sequence[Launch[CudaKernel]], bases: int, argument_maps: int) -> LibraryKernel:
    """The kernel that holds all the parts."""
    parts = {
        f"{launch.usual.code.symbol(launch.kernel.name)}_parts": launch.usual.code
        for launch in distinct_parts(launches).values()
    }
    problems = [code.problem for code in parts.values()]
    workers = max(code.threads for code in parts.values())
    threads = workers + CONTROLLER_THREADS

    part_bytes = max(code.shared_bytes for code in parts.values())
    mailbox = part_bytes + -part_bytes % _ALIGNMENT
    shared_bytes = mailbox + _mailbox_bytes(problems)

    signature = megakernel_signature(bases, argument_maps)
    settings = {"WORKERS": workers, "BUFFERS": _most_buffers(problems), "MAILBOX_OFFSET": mailbox}
    config = [*source.constants({**settings, "SHARED_BYTES": shared_bytes}), "using Run = Parameters;"]
    own = ["using namespace mlcc;", signature.declaration(), source.struct("Config", config)]
    bodies = [code.body(space, borrows_maps=True, more=[_part_definition(code)]) for space, code in parts.items()]

    symbol = f"megakernel_{hashlib.sha256(''.join([*bodies, *own]).encode()).hexdigest()[:8]}"
    space = f"{symbol}_parts"
    listed = "".join(f",\n    {part}::Part" for part in parts)
    run = f"mlcc::megakernel::run_queue<{space}::Config{listed}>(p, {'p.maps' if argument_maps else 'nullptr'});"
    entry = source.entry_point(symbol, threads, 1, space, run)
    sections = ["#include <mlcc/megakernel.cuh>", *bodies, source.namespace(space, own), entry]
    return LibraryKernel(symbol, "\n\n".join(sections) + "\n", threads, shared_bytes, 1, signature)


def _part_definition(code: CudaKernel) -> str:
    """What the workers know a kernel by."""
    types = (source.C_TYPES[slot.dtype] for slot in code.problem.slots)
    values = {
        Role.MAPS: [f"maps.from<{len(code.maps)}>(task.first_map)"],
        Role.BUFFERS: [f"task.template buffer<{element}>({slot})" for slot, element in enumerate(types)],
    }
    listed = ",\n        ".join(code.signature.initialiser(values))
    head = "Parameters parameters(const Assignment& task, megakernel::Maps maps)"
    members = [
        "using Body = Kernel;",
        *source.constants({"THREADS": code.threads}),
        "template <class Assignment>",
        source.method(head, [f"return {{{listed}}};"]),
    ]
    return source.struct("Part", members)
