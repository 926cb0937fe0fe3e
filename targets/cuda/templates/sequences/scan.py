"""The scan template: a team of threads walks each row, with a prefix scan across its members."""

from __future__ import annotations

from collections.abc import Iterator

from mlcc.ir import index as ix
from mlcc.ir.evaluate import Sizes
from mlcc.problems import ScanProblem, extent_of
from mlcc.targets.cuda.kernel import CudaKernel
from mlcc.targets.cuda.templates import costs
from mlcc.targets.cuda.templates.base import CudaTemplate
from mlcc.targets.cuda.templates.nests.warp_costs import WarpWork, footprint, time_us
from mlcc.targets.cuda.templates.occupancy import WARP
from mlcc.targets.cuda.templates.sequences.common import columns_are_adjacent, combining, counts, sequence_kernel
from mlcc.targets.template import Knobs


class ScanTemplate(CudaTemplate[ScanProblem]):
    """Knobs: `members` of the team that walks a row, and adjacent `items` that each member takes at a time."""

    name = "scan"
    solves = ScanProblem

    def candidates(self, problem: ScanProblem, sizes: Sizes) -> Iterator[Knobs]:
        return ({"members": members, "items": items} for members in (1, WARP, 128, 512) for items in (1, 4, 8))

    def estimate(self, problem: ScanProblem, knobs: Knobs, sizes: Sizes) -> float:
        members, items = int(knobs["members"]), int(knobs["items"])
        rows, _, columns = counts(problem, sizes)
        threads = max(members, 128)

        lines_per_access: float = WARP
        if columns_are_adjacent(problem) == (members > 1):  # The warp's accesses coalesce.
            lines_per_access = (items if members > 1 else 1) * problem.term.dtype.bytes / 4
        lines = 2 * items * lines_per_access

        one_pass = WarpWork(14 * items + members // 10, lines, 32 * lines, round_trips=1, registers=2 * items)
        if members > 1:
            one_pass = one_pass.then(WarpWork(20, stall_cycles=7 * costs.SHUFFLE_CYCLES))
        if members > WARP:
            one_pass = one_pass.then(WarpWork(stall_cycles=costs.BARRIER_CYCLES))

        work = WarpWork().then(one_pass, -(-columns // (members * items)))
        return time_us(work, -(-rows * members // threads), threads, footprint(problem, sizes), self.target)

    def generate(self, problem: ScanProblem, knobs: Knobs) -> CudaKernel:
        members = int(knobs["members"])
        threads = max(members, 128)
        return sequence_kernel(
            problem,
            "Scan",
            {"THREADS": threads, "MEMBERS": members, "ITEMS": int(knobs["items"])},
            combining(problem.combine, problem.term.dtype),
            blocks=ix.ceil_divide(extent_of(problem.row), threads // members),
            shared_bytes=2 * (members // WARP) * problem.term.dtype.bytes,
        )


TEMPLATES = (ScanTemplate,)
