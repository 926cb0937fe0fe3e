"""The one kind of block that all of a megakernel's parts share, and the source of its kernel."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from mlcc.plan.problems import Problem
from mlcc.targets.cuda import source
from mlcc.targets.cuda.template import SYMBOL, KernelCode, Launch
from mlcc.targets.gpus import Target

CONTROLLER_THREADS = 32

_ALIGNMENT = 16
_TASK_REGISTERS = 8  # For the loops over tasks and tiles.


@dataclass(frozen=True)
class Room:
    """What a part may use. Each of a multiprocessor's four schedulers has 512 registers for each lane."""

    threads: int
    registers: int

    def holds(self, problem: Problem, code: KernelCode, shared_bytes: int) -> bool:
        """A part's pointers are in registers, where a kernel of its own has them in constant memory."""
        registers = code.registers + _TASK_REGISTERS + 2 * min(len(problem.slots), 8)
        return code.threads <= self.threads and registers <= self.registers and code.shared_bytes <= shared_bytes


ROOMS = (Room(384 - CONTROLLER_THREADS, 168), Room(256 - CONTROLLER_THREADS, 255))
LAST_RESORT = Room(1024 - CONTROLLER_THREADS, 1 << 16)  # It may spill.


def part_shared_bytes(problems: Sequence[Problem], target: Target) -> int:
    """The shared memory that is left for the parts."""
    return (target.shared_bytes_per_block - _desk_bytes(problems)) // _ALIGNMENT * _ALIGNMENT


def _most_buffers(problems: Sequence[Problem]) -> int:
    return max(len(problem.slots) for problem in problems)


def _desk_bytes(problems: Sequence[Problem]) -> int:
    return 8 + 2 * (16 + 8 * _most_buffers(problems))


def distinct_parts(launches: Sequence[Launch]) -> dict[str, Launch]:
    """The first launch of each kernel, by digest."""
    parts: dict[str, Launch] = {}
    for launch in launches:
        parts.setdefault(launch.usual.code.digest, launch)
    return parts


def megakernel_code(launches: Sequence[Launch], blocks: int, bases: int, argument_maps: int) -> KernelCode:
    """The kernel that holds all the parts. Its arguments are `argument_maps` tensor maps and a `Run<bases>`."""
    parts = list(distinct_parts(launches).values())
    problems = [part.kernel.problem for part in parts]
    workers = max(part.usual.code.threads for part in parts)
    desk = -(-max(part.usual.code.shared_bytes for part in parts) // _ALIGNMENT) * _ALIGNMENT
    shared_bytes = desk + _desk_bytes(problems)
    config = {"WORKERS": workers, "BASES": bases, "BUFFERS": _most_buffers(problems), "DESK_OFFSET": desk}
    maps = [f"ptx::TensorMap maps[{argument_maps}];"] if argument_maps else []
    symbols, texts = zip(*map(_part, parts), strict=True)
    space, listed = f"{SYMBOL}_parts", "".join(f",\n    {symbol}_parts::Part" for symbol in symbols)
    sections = [
        "#include <mlcc/megakernel.cuh>",
        *texts,
        f"namespace {space} {{",
        source.struct("Config", source.constants({**config, "SHARED_BYTES": shared_bytes})),
        source.struct("Arguments", [*maps, "mlcc::megakernel::Run<Config::BASES> run;"]),
        f"}}  // namespace {space}",
        source.entry_point(
            workers + CONTROLLER_THREADS,
            1,
            f"{space}::Arguments",
            f"mlcc::megakernel::run_queue<{space}::Config{listed}>(p.run, {'p.maps' if maps else 'nullptr'});",
        ),
    ]
    return KernelCode("\n\n".join(sections) + "\n", blocks, workers + CONTROLLER_THREADS, (), shared_bytes)


def _part(launch: Launch) -> tuple[str, str]:
    """A kernel's symbol, and its definitions followed by the `Part` that the workers know it by."""
    code = launch.usual.code
    symbol, text = code.named(launch.kernel.name)
    values = [f"maps.from<{len(code.maps)}>(task.first_map)"] if code.maps else []
    for position, slot in enumerate(launch.kernel.problem.slots):
        values.append(f"task.template buffer<{source.C_TYPES[slot.dtype]}>({position})")
    members = [
        f"using Kernel = {symbol}_parts::Kernel;",
        *source.constants({"THREADS": code.threads}),
        "template <class Assignment>",
        source.method(
            "Parameters parameters(const Assignment& task, megakernel::Maps maps)",
            ["return {" + ",\n        ".join(values) + "};"],
        ),
    ]
    return symbol, f"{source.as_part(text)}namespace {symbol}_parts {{\n{source.struct('Part', members)}\n}}"
