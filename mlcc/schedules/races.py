"""Records of which form of a whole model was faster: a launch for each kernel, or one megakernel."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, order=True)
class Race:
    """Both forms, timed side by side. `megakernel_us` is 0 if the megakernel failed, as `detail` says."""

    target: str
    plan: str  # The model's `plan_key`.
    generation: int  # Each race of a model outranks those that it knew of.
    launches_us: float
    megakernel_us: float
    card: str
    detail: str = ""

    @staticmethod
    def parse(content: dict[str, Any]) -> Race:
        times = float(content["launches_us"]), float(content["megakernel_us"])
        if not all(0 <= time_us < math.inf for time_us in times):
            raise ValueError(content)
        names = str(content["target"]), str(content["plan"])
        return Race(*names, int(content["generation"]), *times, str(content["card"]), str(content["detail"]))

    def content(self) -> dict[str, Any]:
        return {
            "race": {
                "target": self.target,
                "plan": self.plan,
                "generation": self.generation,
                "launches_us": self.launches_us,
                "megakernel_us": self.megakernel_us,
                "card": self.card,
                "detail": self.detail,
            }
        }

    @property
    def megakernel_won(self) -> bool:
        return 0 < self.megakernel_us < self.launches_us
