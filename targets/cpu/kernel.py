"""What a CPU template generates: one function, with the calling convention of runtime/team.h."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from mlcc.problems import Access, Problem
from mlcc.targets.common.source import C_TYPES, block, braced, namespace, struct
from mlcc.targets.template import KernelCode


@dataclass(frozen=True, kw_only=True)
class CpuKernel(KernelCode):
    """`definitions` can use `Parameters` and all of `header`. The `phases` are classes whose `run` is called in turn.

    The problem may have further slots, which are parts of the shared scratch memory.
    """

    problem: Problem
    header: str
    definitions: Sequence[str]
    phases: Sequence[str]
    scratch_offsets: Mapping[int, int] = field(default_factory=dict)  # In bytes, by slot.
    shared_bytes: int = 0
    thread_bytes: int = 0

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(self.source("kernel").encode()).hexdigest()

    def source(self, symbol: str) -> str:
        members, arguments = zip(*self._parameters(), strict=True)
        parts = ["using namespace mlcc;", struct("Parameters", members), *self.definitions]
        head = (
            f'extern "C" void {symbol}(mlcc::Team& team, void* const* buffers, [[maybe_unused]] const int64_t* sizes)'
        )
        lines = [f"const Parameters p = {braced(arguments)};", *(f"{phase}::run(p, team);" for phase in self.phases)]
        return f"{self.preamble}#include <mlcc/{self.header}>\n\n{namespace('', parts)}\n\n{block(head, lines)}\n"

    def _parameters(self) -> list[tuple[str, str]]:
        """The declaration and the value of each: buffers by slot, and then sizes as the problem orders them."""
        parameters = []
        for position, slot in enumerate(self.problem.slots):
            pointer = f"{'' if slot.access is Access.WRITE else 'const '}{C_TYPES[slot.dtype]}*"
            if position in self.scratch_offsets:
                role, value = "scratch", f"team.shared_scratch + {self.scratch_offsets[position]}"
            else:
                role, value = slot.access.value, f"buffers[{position}]"
            parameters.append((f"{pointer} b{position};  // {role}", f"({pointer})({value})"))
        return [*parameters, *((f"int size{n};", f"int(sizes[{n}])") for n in range(len(self.problem.sizes)))]
