"""The sort template: a bitonic sort in shared memory, which keeps only the best if the row is longer."""

from __future__ import annotations

from collections.abc import Iterator

from mlcc.ir import index as ix
from mlcc.ir.evaluate import Sizes
from mlcc.problems import SortProblem, extent_of
from mlcc.targets.cuda.kernel import CudaKernel
from mlcc.targets.cuda.templates import costs
from mlcc.targets.cuda.templates.base import CudaTemplate
from mlcc.targets.cuda.templates.nests.per_thread import power_of_two_above
from mlcc.targets.cuda.templates.nests.warp_costs import WarpWork, footprint, time_us
from mlcc.targets.cuda.templates.occupancy import WARP
from mlcc.targets.cuda.templates.sequences.common import counts, sequence_kernel
from mlcc.targets.template import Knobs

_LARGEST_SORT_BYTES = 64 * 1024
SORT_ITEMS = 8  # Loads in flight in each thread, as in the header.
READING = WarpWork(16 * SORT_ITEMS, SORT_ITEMS, 128 * SORT_ITEMS, 1, costs.BARRIER_CYCLES, 2 * SORT_ITEMS)


def sorting_work(size: int, threads: int, times: int) -> WarpWork:
    """That of running the bitonic network over `size` entries, so many times."""
    stages = size.bit_length() * (size.bit_length() - 1) // 2
    pairs = -(-size // (2 * threads))
    stage = WarpWork(8 + 16 * pairs, 8 * pairs * min(size / (2 * threads), 1), stall_cycles=costs.BARRIER_CYCLES)
    return WarpWork().then(stage, times * stages)


class SortTemplate(CudaTemplate[SortProblem]):
    """Knobs: the `capacity` of the buffer in entries, and `threads` in a block."""

    name = "sort"
    solves = SortProblem

    @staticmethod
    def _entry_bytes(problem: SortProblem) -> int:
        return 2 * max(problem.term.dtype.bytes, 4)

    def candidates(self, problem: SortProblem, sizes: Sizes) -> Iterator[Knobs]:
        _, sources, columns = counts(problem, sizes)
        most_entries = _LARGEST_SORT_BYTES // self._entry_bytes(problem)
        largest = min(power_of_two_above(ix.upper(extent_of(problem.source))), most_entries)
        wishes = (max(64, 2 * columns), max(256, 4 * columns), max(1024, 8 * columns))
        for capacity in dict.fromkeys(min(power_of_two_above(wish), largest) for wish in wishes):
            useful = (threads for threads in (128, 512) if threads < sources)
            yield from ({"capacity": capacity, "threads": threads} for threads in (WARP, *useful))

    def estimate(self, problem: SortProblem, knobs: Knobs, sizes: Sizes) -> float:
        capacity, threads = int(knobs["capacity"]), int(knobs["threads"])
        rows, sources, columns = counts(problem, sizes)
        batches = 1 if sources <= capacity else -(-2 * columns // capacity)

        # In random order, each sort of a full buffer lets it see `capacity / kept` times as much of the row.
        sorts, seen = 1, float(capacity)
        while seen < sources:
            sorts, seen = sorts + 1, seen * capacity / max(min(columns, capacity // 2), 1)

        work = sorting_work(min(capacity, power_of_two_above(sources)), threads, batches * sorts)
        work = work.then(READING, batches * -(-sources // (threads * SORT_ITEMS)))
        return time_us(work, rows, threads, footprint(problem, sizes), self.target)

    def generate(self, problem: SortProblem, knobs: Knobs) -> CudaKernel:
        capacity, threads = int(knobs["capacity"]), int(knobs["threads"])
        constants = {"THREADS": threads, "CAPACITY": capacity, "DESCENDING": problem.descending}
        shared_bytes = capacity * self._entry_bytes(problem) + 4
        return sequence_kernel(problem, "Sort", constants, (), blocks=extent_of(problem.row), shared_bytes=shared_bytes)


TEMPLATES = (SortTemplate,)
