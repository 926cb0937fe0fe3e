"""What all the CPU's templates share."""

from __future__ import annotations

from mlcc.targets.cpu.kernel import CpuKernel
from mlcc.targets.cpu.levels import Level
from mlcc.targets.template import Solved, Template


class CpuTemplate(Template[Solved, CpuKernel]):
    def __init__(self, level: Level) -> None:
        self.level, self.lanes = level, level.lanes
