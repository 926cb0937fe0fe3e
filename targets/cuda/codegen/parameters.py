"""The kernel calling convention. It is stated here, and nowhere else.

A kernel takes one struct. Its declaration in CUDA, the values that a megakernel fills it with, and the offsets at which
the launcher (`runtime/launch.h`) writes each argument all come from `KernelSignature.members`.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum

from mlcc.problems import Access, Problem
from mlcc.targets.cuda.codegen.source import C_TYPES, struct


class Role(Enum):
    """What a member is for, in the order of the launcher's `ParameterLayout`. Each has its bytes and alignment."""

    MAPS = "maps", 128, 64
    BUFFERS = "buffers", 8, 8
    PREFETCH = "prefetch", 8, 8
    SIZES = "sizes", 4, 4
    PREFETCH_BYTES = "prefetch_bytes", 4, 4
    OVERLAPS_PREVIOUS = "overlaps_previous", 4, 4

    def __init__(self, label: str, element_bytes: int, alignment: int) -> None:
        self.label, self.element_bytes, self.alignment = label, element_bytes, alignment


@dataclass(frozen=True)
class Member:
    role: Role
    type: str
    name: str
    count: int | None = None  # Of an array.
    remark: str = ""

    def declaration(self, *, borrowed: bool = False) -> str:
        head = f"const {self.type} (&{self.name})" if borrowed else f"{self.type} {self.name}"
        text = f"{head};" if self.count is None else f"{head}[{self.count}];"
        return f"{text}  // {self.remark}" if self.remark else text


@dataclass(frozen=True)
class KernelSignature:
    maps: int
    buffers: tuple[Member, ...]
    sizes: tuple[str, ...]

    @staticmethod
    def of(problem: Problem, maps: int) -> KernelSignature:
        """Buffers are `b0`, `b1`, ... by slot, and sizes are `size0`, `size1`, ... as the problem orders them."""
        buffers = []
        for position, slot in enumerate(problem.slots):
            qualifier = "" if slot.access is Access.WRITE else "const "
            pointer = f"{qualifier}{C_TYPES[slot.dtype]}*"
            buffers.append(Member(Role.BUFFERS, pointer, f"b{position}", remark=slot.access.value))

        sizes = tuple(f"size{position}" for position in range(len(problem.sizes)))
        return KernelSignature(maps, tuple(buffers), sizes)

    def members(self) -> Iterator[Member]:
        if self.maps:
            yield Member(Role.MAPS, "ptx::TensorMap", "maps", self.maps)
        yield from self.buffers
        yield Member(Role.PREFETCH, "const char*", "prefetch", remark="weights to pull into L2 for a later kernel")
        yield from (Member(Role.SIZES, "int", name) for name in self.sizes)
        yield Member(Role.PREFETCH_BYTES, "int", "prefetch_bytes")
        yield Member(Role.OVERLAPS_PREVIOUS, "int", "overlaps_previous")

    def declaration(self, *, borrows_maps: bool = False) -> str:
        """`struct Parameters`. Tensor maps cannot live in registers, so a megakernel's part only refers to its own."""
        lines = (member.declaration(borrowed=borrows_maps and member.role is Role.MAPS) for member in self.members())
        return struct("Parameters", lines)

    def initialiser(self, values: Mapping[Role, Sequence[str]]) -> list[str]:
        """The value of each member, given those of some roles."""
        remaining = {role: iter(given) for role, given in values.items()}
        return [next(remaining[member.role]) if member.role in values else "{}" for member in self.members()]

    def layout(self) -> tuple[int, ...]:
        """A `ParameterLayout`: where each role's first member lies, and then the size of the whole."""
        offsets: dict[Role, int] = {}
        end = 0
        for member in self.members():
            end += -end % member.role.alignment
            offsets.setdefault(member.role, end)
            end += member.role.element_bytes * (member.count or 1)

        alignment = max(role.alignment for role in offsets)
        return *(offsets.get(role, 0) for role in Role), end + -end % alignment
